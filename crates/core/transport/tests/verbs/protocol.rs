//! The cable protocol over the strict queues in `model`.

use boltmesh_engine::link::MAX_MESSAGE_BYTES;
use boltmesh_transport::cable::{Depths, Geometry, MAX_CHAIN, MIN_QUEUE_FRAMES, SendPool};
use boltmesh_transport::verbs::DEFAULT_DEPTH;
use fastrand::Rng;

use crate::messages::*;
use crate::model::{self, Shared, Weather};
use crate::traffic::{self, close_step, lossy};

pub const KIB: usize = 1024;

pub fn usual() -> Geometry {
    Geometry::for_depth(DEFAULT_DEPTH, Some(64 * KIB))
}

fn smallest() -> Geometry {
    Geometry {
        frames: Depths {
            ring: MAX_CHAIN + MIN_QUEUE_FRAMES,
            receives: MIN_QUEUE_FRAMES,
            sends: MIN_QUEUE_FRAMES,
        },
        segment_bytes: None,
        segments: Depths::default(),
    }
}

mod at_the_default_depth {
    crate::conformance!(|size| crate::model::mesh(size, super::usual(), super::DEFAULT_DEPTH));
}

mod with_the_smallest_queues {
    crate::conformance!(|size| crate::model::mesh(size, super::smallest(), 1), || (); contract:
        every_size_arrives_from_a_slot,
        one_payload_reaches_several_peers,
        held_messages_stay_intact_until_nearly_full,
        both_directions_run_at_once
    );
}

mod with_small_segments_at_depth_one {
    use super::*;

    crate::conformance!(|size| model::mesh(size, Geometry::for_depth(1, Some(16 * KIB)), 1), || (); contract:
        every_size_arrives_from_a_slot,
        held_messages_stay_intact_until_nearly_full
    );
}

/// Two ends with a geometry drawn from the seed, mostly a cramped one.
fn random_pair(seed: u64, weather: Weather) -> ([End; 2], Shared) {
    let mut rng = Rng::with_seed(seed);
    let mut depths = |ring: usize, least: usize| Depths {
        ring,
        receives: [rng.usize(least..=ring), ring][rng.usize(..2)],
        sends: rng.usize(least..=ring),
    };
    let geometry = Geometry {
        frames: depths(
            MAX_CHAIN + MIN_QUEUE_FRAMES + (seed as usize * 37) % 200,
            MIN_QUEUE_FRAMES,
        ),
        segments: depths(1 + (seed as usize * 11) % 40, 1),
        segment_bytes: [None, Some(8 * KIB), Some(16 * KIB), Some(64 * KIB)][seed as usize % 4],
    };
    let (ends, model) = model::pair(geometry, rng.usize(1..=8), seed);
    model.lock().weather = Weather {
        slow: true,
        ..weather
    };
    (ends, model)
}

fn seeds() -> std::ops::Range<u64> {
    let count = std::env::var("CABLE_SEEDS").map_or(60, |count| count.parse().unwrap());
    0..count
}

pub fn close(mut ends: [End; 2], model: &Shared) {
    assert!(
        (0..10_000).any(|_| close_step(ends.each_mut())),
        "never emptied"
    );
    drop(ends);
    assert_eq!(model.lock().released, [true; 2]);
}

pub fn units_sent(model: &Shared, side: usize) -> [usize; 2] {
    model.lock().paths[side]
        .each_ref()
        .map(|path| path.units_sent)
}

#[test]
fn a_healthy_cable_loses_nothing_in_any_geometry() {
    for seed in seeds() {
        let (mut ends, model) = random_pair(seed, Weather::default());
        // Half of the runs probe often, as a channel does when its peer is slow.
        let probe_after = [100_000, 12][seed as usize / 4 % 2];
        let outcome = traffic::run(&mut ends, 400, seed, probe_after);
        assert!(!outcome.retired, "seed {seed}");
        assert_eq!((outcome.lost(), outcome.rejected()), (0, 0), "seed {seed}");
        close(ends, &model);
    }
}

/// Runs every seed in the given weather, then closes in fair weather. Returns the messages that were
/// handed back and rejected.
fn weather_out(weather: Weather) -> (usize, usize) {
    let (mut lost, mut rejected, mut retired) = (0, 0, 0);
    for seed in seeds() {
        let (mut ends, model) = random_pair(seed, weather);
        let outcome = traffic::run(&mut ends, 400, seed, 40);
        (lost, rejected) = (lost + outcome.lost(), rejected + outcome.rejected());
        retired += u64::from(outcome.retired);
        if !outcome.retired && weather.swap == 0.0 {
            let mut locked = model.lock();
            locked.weather = Weather::default();
            (locked.paths.iter_mut().flatten()).for_each(|path| path.to_lose = 0);
            drop(locked);
            close(ends, &model);
        }
    }
    // A burst can swallow the whole reserve of a cramped cable.
    assert!(retired <= seeds().end / 10, "{retired} cables gave out");
    (lost, rejected)
}

#[test]
fn lost_units_cost_whole_messages_and_never_splice_them() {
    for (loss, burst) in [(0.01, 1), (0.002, 12)] {
        let (lost, rejected) = weather_out(Weather {
            loss,
            burst,
            ..Weather::default()
        });
        assert!(lost > 0 && rejected == 0);
    }
}

#[test]
fn damage_never_reaches_a_header_and_a_rejected_message_is_handed_back() {
    let (lost, rejected) = weather_out(Weather {
        damage: 0.01,
        ..Weather::default()
    });
    assert!(lost > rejected && rejected > 0);
}

#[test]
fn units_that_change_places_count_as_lost() {
    let (lost, rejected) = weather_out(Weather {
        swap: 0.005,
        ..Weather::default()
    });
    assert!(lost > 0 && rejected == 0);
}

/// Every unit ends in the same word, so only counting can tell whose it is.
#[test]
fn no_pattern_of_losses_makes_a_message_from_the_units_of_others() {
    let geometry = Geometry::for_depth(2, Some(16 * KIB));
    // Three messages of three units each, on either lane.
    for (lane, len) in [(0, 8 * KIB), (1, 48 * KIB - 64)] {
        let body = |n: usize| -> Vec<u8> {
            (0..len)
                .map(|at| if at % 4096 == 0 { n as u8 } else { 0 })
                .collect()
        };
        let bodies = [0, 1, 2].map(body);
        for loss_mask in 0..1 << 9 {
            let ([mut a, mut b], model) = model::pair(geometry, 2, loss_mask);
            model.lock().paths[0][lane].loss_mask = loss_mask;
            for (n, body) in bodies.iter().enumerate() {
                a.reserve(len).unwrap();
                // SAFETY: the room is reserved and the payload readable.
                unsafe { a.send(&header(n), payload(body.as_ptr(), len)) };
            }
            let mut arrived = [false; 3];
            while let Some(arrival) = b.poll() {
                let n = arrival.header[0] as usize;
                assert!(traffic::holds(&arrival, &bodies[n]), "{lane} {loss_mask:b}");
                arrived[n] = true;
            }
            for (n, arrived) in arrived.into_iter().enumerate() {
                // The last unit of the message before is what shows where this one starts.
                let needed = (0b1111 << (3 * n)) >> 1;
                assert_eq!(arrived, loss_mask & needed == 0, "{lane} {loss_mask:b} {n}");
            }
        }
    }
}

#[test]
fn a_probe_finds_the_loss_of_the_last_message() {
    for (lane, len, units) in [(0, 100, 1), (0, 16 * KIB, 5), (1, MAX_MESSAGE_BYTES, 4)] {
        let ([mut a, mut b], model) = model::pair(usual(), DEFAULT_DEPTH, 1);
        model.lock().paths[0][lane].to_lose = units;
        assert!(try_send(&mut a, 7, len, Source::Slot));
        idle(&mut b);
        idle(&mut a);
        assert!(lossy(&mut a).waiting() && lossy(&mut a).take_lost().is_none());

        lossy(&mut a).probe();
        assert!(b.poll().is_none());
        let ack_range = lossy(&mut b).ack_range();
        lossy(&mut a).on_ack_range(ack_range);
        assert!(lossy(&mut a).delivered() > 0 && !a.settled());
        assert_eq!(
            lossy(&mut a).take_lost(),
            Some((header(7), bytes(7, len).to_vec()))
        );
        assert!(a.settled() && !lossy(&mut a).waiting());
        pass(&mut a, &mut b, 8, len, Source::Slot);
        close([a, b], &model);
    }
}

#[test]
fn closing_makes_up_for_lost_padding() {
    let (ends, model) = model::pair(usual(), DEFAULT_DEPTH, 1);
    (model.lock().paths.iter_mut().flatten()).for_each(|path| path.to_lose = 20);
    close(ends, &model);
}

#[test]
fn closing_works_in_the_middle_of_traffic() {
    for seed in seeds() {
        let (mut ends, model) = random_pair(seed, Weather::default());
        // The second end goes on sending after the first has begun to drain.
        for n in 0..60 {
            if n == seed as usize % 60 {
                lossy(&mut ends[0]).drain();
            }
            for end in &mut ends {
                try_send(end, n, traffic::len_of(n + 2 * seed as usize), Source::Slot);
                end.poll();
            }
        }
        assert!(ends[0].reserve(0).is_none() && !lossy(&mut ends[0]).emptied());
        close(ends, &model);
    }
}

#[test]
fn the_largest_message_is_four_segments_and_a_frame() {
    let ([mut a, mut b], model) = model::pair(usual(), DEFAULT_DEPTH, 1);
    pass(&mut a, &mut b, 0, MAX_MESSAGE_BYTES, Source::Slot);
    assert_eq!(units_sent(&model, 0), [1, 4]);
}

#[test]
fn polling_alone_keeps_a_one_way_stream_going() {
    for (geometry, depth) in [(usual(), DEFAULT_DEPTH), (smallest(), 1)] {
        for len in [0, 16 * KIB, MAX_MESSAGE_BYTES] {
            let ([mut a, mut b], _model) = model::pair(geometry, depth, 1);
            let mut sent = 0;
            for n in 0..200 {
                let arrival = (0..1000).find_map(|_| {
                    sent += usize::from(try_send(&mut a, sent, len, Source::Slot));
                    assert!(a.poll().is_none());
                    b.poll()
                });
                check(&arrival.expect("the stream stalled"), n, len);
                b.release();
            }
        }
    }
}

#[test]
fn idle_ends_fall_silent() {
    for seed in seeds() {
        let (mut ends, model) = random_pair(seed, Weather::default());
        traffic::run(&mut ends, 10 + 3 * (seed % 60) as usize, seed, 100_000);
        lossy(&mut ends[0]).probe();
        let mut after_a_while = || {
            (0..200).for_each(|_| ends.iter_mut().for_each(idle));
            [units_sent(&model, 0), units_sent(&model, 1)]
        };
        assert_eq!(after_a_while(), after_a_while(), "seed {seed}");
        assert!(
            ends.iter_mut().all(|end| !lossy(end).waiting()),
            "seed {seed}"
        );
    }
}

#[test]
fn a_silent_peer_does_not_starve_the_others_of_slots() {
    let pools = [2, 1, 1].map(|cables| SendPool::new(cables, 1, cables as u64).unwrap());
    let ([mut to_silent, _silent], _) = model::join(usual(), [&pools[0], &pools[1]], 1);
    let ([mut to_live, mut live], _) = model::join(usual(), [&pools[0], &pools[2]], 2);
    for len in [100, MAX_MESSAGE_BYTES] {
        while try_send(&mut to_silent, 0, len, Source::Slot) {}
        (0..50).for_each(|n| pass(&mut to_live, &mut live, n, len, Source::Slot));
    }
}

#[test]
fn a_device_error_breaks_the_cable_and_its_messages_can_be_taken_back() {
    let ([mut a, _b], model) = model::pair(usual(), DEFAULT_DEPTH, 1);
    assert!(try_send(&mut a, 0, 5000, Source::Slot));
    model.lock().errors[0] = Some("gone".into());
    assert!(try_send(&mut a, 1, 100_000, Source::Elsewhere));
    assert_eq!(a.fault(), Some("gone"));
    assert!(a.reserve(0).is_none() && a.poll().is_none());
    lossy(&mut a).give_up();
    for (n, len) in [(0, 5000), (1, 100_000)] {
        assert_eq!(
            lossy(&mut a).take_lost(),
            Some((header(n), bytes(n, len).to_vec()))
        );
    }
    assert_eq!(lossy(&mut a).take_lost(), None);
}

#[test]
fn a_retired_cable_never_calls_the_device_again() {
    let ([mut a, mut b], model) = model::pair(usual(), DEFAULT_DEPTH, 1);
    assert!(try_send(&mut a, 0, 10, Source::Slot) && try_send(&mut b, 1, 10, Source::Slot));
    let held = a.poll().unwrap();
    lossy(&mut a).retire();
    let calls = model.lock().calls[0];
    check(&held, 1, 10);
    a.release();
    a.flush();
    lossy(&mut a).probe();
    lossy(&mut a).drain();
    lossy(&mut a).fill(lossy(&mut b).drain());
    assert!(a.poll().is_none() && !lossy(&mut a).emptied());
    assert_eq!(lossy(&mut a).take_lost().unwrap().0, header(0));
    drop(a);
    let model = model.lock();
    assert_eq!((model.calls[0], model.released[0]), (calls, false));
}

#[test]
fn impossible_values_from_the_peer_do_no_harm() {
    let ([mut a, _b], model) = model::pair(usual(), DEFAULT_DEPTH, 1);
    assert!(try_send(&mut a, 0, 10, Source::Slot));
    for ack_range in [[0, 2], [1, 0], [u64::MAX; 2]] {
        lossy(&mut a).on_ack_range(ack_range);
    }
    assert!(lossy(&mut a).waiting() && lossy(&mut a).delivered() == 0);

    let ([mut a, _b], second) = model::pair(usual(), DEFAULT_DEPTH, 2);
    lossy(&mut a).drain();
    lossy(&mut a).fill([u64::MAX, u64::MAX, 0]);
    (0..100).for_each(|_| idle(&mut a));
    // Two frames are kept until the peer has filled this end's bulk lane.
    assert_eq!(
        units_sent(&second, 0),
        [usual().frames.receives - 2, usual().segments.receives]
    );
    assert_eq!(units_sent(&model, 0), [1, 0]);
}

#[test]
fn a_cable_takes_under_32_mib_at_the_default_depth() {
    let pool = SendPool::new(1, DEFAULT_DEPTH, 0).unwrap();
    assert!(pool.memory().bytes() + usual().arena_bytes() < 32 << 20);
}
