//! Messages of a size that repeats take one request, over the strict queues in `model`.

use boltmesh_engine::link::MAX_MESSAGE_BYTES;
use boltmesh_transport::verbs::DEFAULT_DEPTH;

use crate::messages::*;
use crate::model::{self, Shared};
use crate::protocol::{KIB, close, units_sent, usual};
use crate::traffic::lossy;

/// Both ends send and then receive, as in a sum, and neither ever polls in vain.
fn sum(ends: &mut [End; 2], calls: usize, len: usize) {
    for n in 0..calls {
        for end in &mut *ends {
            assert!(try_send(end, n, len, Source::by_turns(n)));
        }
        for end in &mut *ends {
            check(&end.poll().unwrap(), n, len);
            end.release();
        }
    }
}

/// The requests and the frames that one end sends during `work`.
fn cost(model: &Shared, work: impl FnOnce()) -> (usize, usize) {
    let totals = || {
        let lanes = &model.lock().paths[0];
        let [frames, bulk] = lanes.each_ref().map(|it| (it.units_sent, it.frames_sent));
        (frames.0 + bulk.0, frames.1 + bulk.1)
    };
    let before = totals();
    work();
    let after = totals();
    (after.0 - before.0, after.1 - before.1)
}

fn warm(len: usize) -> ([End; 2], Shared) {
    let (mut ends, model) = model::pair(usual(), DEFAULT_DEPTH, 1);
    sum(&mut ends, 30, len);
    (ends, model)
}

#[test]
fn a_warm_sum_is_one_request_and_adds_no_frame() {
    let (mut ends, model) = model::pair(usual(), DEFAULT_DEPTH, 1);
    for (kib, frames) in [(8, 3), (14, 4), (16, 5), (32, 9), (4, 2), (48, 13)] {
        sum(&mut ends, 30, kib * KIB);
        let cost = cost(&model, || sum(&mut ends, 200, kib * KIB));
        assert_eq!(cost, (200, 200 * frames), "{kib} KiB");
    }
    close(ends, &model);
}

#[test]
fn the_logits_of_each_token_leave_its_sums_packed() {
    let (mut ends, model) = warm(16 * KIB);
    for _ in 0..5 {
        sum(&mut ends, 1, 8);
        sum(&mut ends, 2, MAX_MESSAGE_BYTES);
        assert_eq!(cost(&model, || sum(&mut ends, 64, 16 * KIB)).0, 64);
    }
}

#[test]
fn large_messages_get_their_segments_back() {
    let (mut ends, model) = warm(16 * KIB);
    sum(&mut ends, 10, MAX_MESSAGE_BYTES);
    assert_eq!(cost(&model, || sum(&mut ends, 1, MAX_MESSAGE_BYTES)).0, 5);
}

#[test]
fn sizes_that_change_as_soon_as_they_are_packed_cause_little_padding() {
    let (mut ends, model) = model::pair(usual(), DEFAULT_DEPTH, 1);
    let sizes = [(8, 3), (16, 5), (64, 17), (24, 7), (32, 9), (128, 33)];
    let mut round = || sizes.map(|(kib, _)| sum(&mut ends, 20, kib * KIB));
    (0..5).for_each(|_| _ = round());
    let (_, frames) = cost(&model, || (0..20).for_each(|_| _ = round()));
    let needed: usize = sizes.map(|(_, frames)| 20 * 20 * frames).iter().sum();
    assert!(frames < needed + needed / 20, "{frames} for {needed}");
}

#[test]
fn a_probe_finds_the_loss_of_the_last_packed_message() {
    let ([mut a, mut b], model) = warm(16 * KIB);
    idle(&mut b);
    idle(&mut a);
    model.lock().paths[0][1].to_lose = 1;
    assert!(try_send(&mut a, 7, 16 * KIB, Source::Slot) && try_send(&mut a, 8, 10, Source::Slot));
    assert!(b.poll().is_none(), "the lost one may only be late");
    lossy(&mut a).probe();
    check(&b.poll().unwrap(), 8, 10);
    b.release();
    idle(&mut b);
    idle(&mut a);
    let lost = (header(7), bytes(7, 16 * KIB).to_vec());
    assert!(lossy(&mut a).take_lost() == Some(lost));
    close([a, b], &model);
}

#[test]
fn a_packed_message_that_ends_as_another_is_lost_with_it() {
    for len in [4 * KIB, 14 * KIB, 32 * KIB, 48 * KIB] {
        let ([mut a, mut b], model) = warm(len);
        idle(&mut b);
        idle(&mut a);
        model.lock().paths[0][1].splices = true;
        assert!((7..10).all(|n| try_send(&mut a, n, len, Source::Slot)));
        check(&b.poll().unwrap(), 9, len);
        b.release();
        idle(&mut b);
        idle(&mut a);
        for n in [7, 8] {
            assert!(lossy(&mut a).take_lost() == Some((header(n), bytes(n, len).to_vec())));
        }
        close([a, b], &model);
    }
}

#[test]
fn a_change_of_size_loses_nothing_while_a_message_waits_for_credit() {
    let mut geometry = usual();
    geometry.frames = geometry.frames.within(24, 24);
    let (mut ends, model) = model::pair(geometry, DEFAULT_DEPTH, 1);
    sum(&mut ends, 15, 8 * KIB);
    let [mut a, mut b] = ends;
    idle(&mut b);
    idle(&mut a);
    assert!(try_send(&mut a, 15, 8 * KIB, Source::Slot));
    assert!(try_send(&mut a, 16, 124 * KIB, Source::Slot));
    for (n, len) in [(15, 8 * KIB), (16, 124 * KIB)] {
        let arrival = (0..20).find_map(|_| {
            assert!(a.poll().is_none());
            b.poll()
        });
        check(&arrival.unwrap(), n, len);
        b.release();
    }
    close([a, b], &model);
}

#[test]
fn frames_go_on_when_the_bulk_lane_loses_everything() {
    let ([mut a, mut b], model) = warm(16 * KIB);
    model.lock().paths[0][1].to_lose = usize::MAX;
    assert!(try_send(&mut a, 7, 16 * KIB, Source::Slot) && try_send(&mut a, 8, 10, Source::Slot));
    (0..3).for_each(|_| lossy(&mut a).probe());
    check(&b.poll().unwrap(), 8, 10);
}

#[test]
fn a_change_of_size_survives_the_loss_of_any_of_its_padding() {
    for (spared, lost) in (0..16).flat_map(|spared| [(spared, 1), (spared, 3), (spared, 8)]) {
        let (mut ends, model) = warm(16 * KIB);
        model.lock().paths[0][1].loss_mask = ((1 << lost) - 1) << spared;
        sum(&mut ends, 16, 8 * KIB);
        for _ in 0..40 {
            if lossy(&mut ends[0]).waiting() {
                lossy(&mut ends[0]).probe();
            }
            ends.iter_mut().for_each(idle);
        }
        model.lock().paths[0][1].loss_mask = 0;
        let before = units_sent(&model, 0)[0];
        sum(&mut ends, 20, 8 * KIB);
        assert_eq!(units_sent(&model, 0)[0], before, "{spared} {lost}");
        close(ends, &model);
    }
}

#[test]
fn closing_works_at_every_step_of_a_change_whichever_padding_was_lost() {
    for (steps, lost) in (0..6).flat_map(|steps| (0..16).map(move |lost| (steps, lost))) {
        let (mut ends, model) = warm(16 * KIB);
        model.lock().paths[0][1].loss_mask = 1 << lost;
        sum(&mut ends, 16, 8 * KIB);
        (0..steps).for_each(|_| ends.iter_mut().for_each(idle));
        model.lock().paths[0][1].loss_mask = 0;
        close(ends, &model);
    }
}
