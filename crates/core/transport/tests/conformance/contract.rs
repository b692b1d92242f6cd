//! What every link must do.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use boltmesh_engine::link::{Arrival, MAX_MESSAGE_BYTES};

use crate::allocations;
use crate::messages::*;

const SOME_SIZES: [usize; 7] = [0, 8, 100, 4096, 16 << 10, 140_001, MAX_MESSAGE_BYTES];

/// Every small size, and those round each frame, with and without room for a header.
fn boundary_sizes() -> BTreeSet<usize> {
    let mut sizes: BTreeSet<_> = (0..=520).collect();
    sizes.extend(4096 - 130..=4096 + 130);
    for edge in (1024..4096).step_by(1024) {
        sizes.extend(edge - 1..=edge + 1);
    }
    for edge in (8192..=MAX_MESSAGE_BYTES).step_by(4096) {
        for short in [0, 8, 48, 64, 128] {
            sizes.extend(edge - short - 1..=edge - short + 1);
        }
    }
    sizes.retain(|&len| len <= MAX_MESSAGE_BYTES);
    sizes
}

/// The length of message `n`: any size, with each power of two as likely as the next.
fn random_len(n: usize) -> usize {
    let mut rng = fastrand::Rng::with_seed(n as u64);
    let most = MAX_MESSAGE_BYTES >> rng.u32(0..16);
    rng.usize(0..=most)
}

pub fn a_fresh_link_is_idle(mesh: Mesh) {
    let (mut a, mut b) = pair(mesh);
    for end in [&mut a, &mut b] {
        idle(end);
        assert!(!end.is_nearly_full() && end.settled());
        assert!(end.reserve(MAX_MESSAGE_BYTES).is_some());
    }
}

pub fn every_size_arrives_from_a_slot(mesh: Mesh) {
    let (mut a, mut b) = pair(mesh);
    for (n, len) in boundary_sizes().into_iter().enumerate() {
        pass(&mut a, &mut b, n, len, Source::Slot);
    }
}

/// The sender's memory is overwritten as soon as `send` returns.
pub fn every_size_arrives_from_other_memory(mesh: Mesh) {
    let (mut b, mut a) = pair(mesh);
    for (n, len) in boundary_sizes().into_iter().enumerate() {
        while_idle(&mut a, &mut b, |a| a.reserve(len));
        let mut memory = bytes(n, len).to_vec();
        // SAFETY: the room is reserved and the payload readable.
        unsafe { a.send(&header(n), payload(memory.as_ptr(), len)) };
        std::hint::black_box(&mut memory).fill(0);
        check(&receive(&mut a, &mut b), n, len);
        b.release();
    }
}

pub fn a_reservation_commits_to_nothing(mesh: Mesh) {
    let (mut a, mut b) = pair(mesh);
    for n in 0..600 {
        let len = random_len(n + 1000);
        fill(while_idle(&mut a, &mut b, |a| a.reserve(len)), n + 1, len);
        if n % 3 == 0 {
            idle(&mut b);
            idle(&mut a);
        }
        pass(&mut a, &mut b, n, random_len(n), Source::by_turns(n));
    }
}

/// The payload lies in the caller's memory, or in the slot of the first, middle or last link.
pub fn one_payload_reaches_several_peers(mesh: Mesh) {
    let mut ranks = mesh(4);
    let (ours, theirs) = ranks.split_first_mut().unwrap();
    // A cable packs a size that repeats.
    let repeated = [14 << 10, 16 << 10].into_iter().flat_map(|len| [len; 60]);
    for (n, len) in SOME_SIZES
        .into_iter()
        .cycle()
        .take(280)
        .chain(repeated)
        .enumerate()
    {
        let slots: Vec<_> = until(|| {
            theirs.iter_mut().for_each(|links| idle(&mut links[0]));
            ours.iter_mut().for_each(idle);
            ours.iter_mut().map(|link| link.reserve(len)).collect()
        });
        let mut shared = match slots.get(n % 4) {
            Some(&slot) => fill(slot, n, len),
            None => payload(bytes(n, len).as_ptr(), len),
        };
        for (peer, link) in ours.iter_mut().enumerate() {
            let mut header = header(n);
            header[3] = peer as u64;
            shared.more = peer < 2;
            // SAFETY: room and slots last through sends of the same payload.
            unsafe { link.send(&header, shared) };
        }
        ours[..2].iter_mut().for_each(|link| link.post());
        for (peer, (link, links)) in ours.iter_mut().zip(&mut *theirs).enumerate() {
            let mut arrival = receive(link, &mut links[0]);
            assert_eq!(std::mem::take(&mut arrival.header[3]), peer as u64);
            check(&arrival, n, len);
            links[0].release();
        }
    }
}

/// Messages that were polled and not released, checked again as they are given back.
#[derive(Default)]
struct Held {
    arrivals: VecDeque<Arrival>,
    released: usize,
}

impl Held {
    fn polled(&self) -> usize {
        self.released + self.arrivals.len()
    }

    fn release(&mut self, link: &mut End, len_of: impl Fn(usize) -> usize) {
        let oldest = self.arrivals.pop_front().expect("a message is held");
        check(&oldest, self.released, len_of(self.released));
        link.release();
        self.released += 1;
    }
}

/// A receiver that releases no more than it must never stops the sender.
pub fn held_messages_stay_intact_until_nearly_full(mesh: Mesh) {
    let rare_giant = |n| if n % 97 == 96 { MAX_MESSAGE_BYTES } else { 90 };
    let patterns: [&dyn Fn(usize) -> usize; 6] = [
        &|_| 0,
        &|_| 16 << 10,
        &|_| 140_001,
        &|_| MAX_MESSAGE_BYTES,
        &random_len,
        &rare_giant,
    ];
    let (mut a, mut b) = pair(mesh);
    for len_of in patterns {
        let (mut sent, mut held) = (0, Held::default());
        while held.released < 200 {
            let arrival = until(|| {
                if try_send(&mut a, sent, len_of(sent), Source::by_turns(sent)) {
                    sent += 1;
                }
                idle(&mut a);
                b.flush();
                b.poll()
            });
            held.arrivals.push_back(arrival);
            assert!(held.arrivals.len() < 1 << 20, "never nearly full");
            while b.is_nearly_full() {
                held.release(&mut b, len_of);
            }
        }
        while held.released < sent {
            if held.arrivals.is_empty() {
                held.arrivals.push_back(receive(&mut a, &mut b));
            }
            held.release(&mut b, len_of);
        }
        assert!(!b.is_nearly_full());
    }
}

pub fn a_full_link_pushes_back_and_recovers(mesh: Mesh) {
    let (mut a, mut b) = pair(mesh);
    for len in [1000, 16 << 10, MAX_MESSAGE_BYTES - 3] {
        let mut sent = 0;
        while_idle(&mut a, &mut b, |a| a.reserve(len));
        while try_send(&mut a, sent, len, Source::by_turns(sent)) {
            idle(&mut a);
            sent += 1;
            assert!(sent * len < 256 << 20, "the link takes without limit");
        }
        assert_eq!(a.fault(), None);
        // The other direction is not held up.
        until(|| try_send(&mut b, 7, len, Source::Slot).then_some(()));
        let reply = until(|| {
            b.flush();
            a.poll()
        });
        check(&reply, 7, len);
        a.release();
        for n in 0..sent {
            check(&receive(&mut a, &mut b), n, len);
            b.release();
        }
        pass(&mut a, &mut b, sent, len, Source::Slot);
    }
}

pub fn both_directions_run_at_once(mesh: Mesh) {
    const MESSAGES: usize = 3000;
    let finished = AtomicUsize::new(0);
    let run = |link: &mut End, seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut sent, mut held) = (0, Held::default());
        while sent < MESSAGES || held.released < MESSAGES {
            until(|| {
                let before = sent + held.polled();
                if sent < MESSAGES && try_send(link, sent, random_len(sent), Source::by_turns(sent))
                {
                    sent += 1;
                }
                held.arrivals.extend(link.poll());
                while !held.arrivals.is_empty()
                    && (link.is_nearly_full() || held.polled() == MESSAGES || rng.u8(..8) == 0)
                {
                    held.release(link, random_len);
                }
                link.flush();
                assert_eq!(link.fault(), None);
                (sent + held.polled() > before).then_some(())
            });
        }
        finished.fetch_add(1, Ordering::Relaxed);
        until(|| {
            idle(link);
            (finished.load(Ordering::Relaxed) == 2).then_some(())
        });
    };
    let (mut a, mut b) = pair(mesh);
    thread::scope(|scope| {
        scope.spawn(|| run(&mut a, 1));
        run(&mut b, 2);
    });
}

pub fn what_is_settled_arrives_without_the_sender(mesh: Mesh) {
    let (mut a, mut b) = pair(mesh);
    let (mut sent, mut held) = (0, Held::default());
    while try_send(&mut a, sent, 100_000, Source::by_turns(sent)) {
        sent += 1;
    }
    until(|| {
        idle(&mut a);
        a.settled().then_some(()).or_else(|| {
            if let Some(arrival) = b.poll() {
                held.arrivals.push_back(arrival);
                held.release(&mut b, |_| 100_000);
            }
            b.flush();
            None
        })
    });
    drop(a);
    while held.released < sent {
        held.arrivals.push_back(until(|| b.poll()));
        held.release(&mut b, |_| 100_000);
    }
}

pub fn a_warm_link_allocates_nothing(mesh: Mesh) {
    let (mut a, mut b) = pair(mesh);
    let mut round = || {
        let before = allocations::count();
        for n in 0..350 {
            let len = SOME_SIZES[n % SOME_SIZES.len()];
            pass(&mut a, &mut b, n, len, Source::by_turns(n));
            pass(&mut b, &mut a, n, len, Source::by_turns(n));
        }
        allocations::count() - before
    };
    round();
    assert_eq!(round(), 0);
}
