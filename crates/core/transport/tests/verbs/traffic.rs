//! Drives both ends of a lossy link as a channel would, and accounts for every message.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Mutex;
use std::time::Duration;
use std::{slice, thread};

use boltmesh_engine::link::{AckRange, Arrival, Lossy, MAX_MESSAGE_BYTES};
use fastrand::Rng;

use crate::messages::{End, Source, bytes, check, header, try_send, until};

pub fn lossy(end: &mut End) -> &mut dyn Lossy {
    end.lossy().expect("a cable can lose messages")
}

/// Any size, with each power of two as likely as the next, and often a round one. From message 100
/// on come runs of one size, as in decoding, with a few others among them.
pub fn len_of(n: usize) -> usize {
    let mut rng = Rng::with_seed(n as u64);
    let run = [4 << 10, 14 << 10, 0, 8 << 10, 40_000, 100][n / 50 % 6];
    if n >= 100 && run > 0 && (n % 50 < 20 || rng.u8(..8) > 0) {
        return run;
    }
    let most = MAX_MESSAGE_BYTES >> rng.u32(0..10);
    if rng.u8(..4) == 0 {
        most
    } else {
        rng.usize(0..=most)
    }
}

/// Whether an unreleased arrival's payload is `rest`.
pub fn holds(arrival: &Arrival, mut rest: &[u8]) -> bool {
    arrival.pieces.iter().all(|piece| {
        // SAFETY: the message is not released.
        let got = unsafe { slice::from_raw_parts(piece.start, piece.len) };
        rest.split_off(..got.len()) == Some(got)
    }) && rest.is_empty()
}

/// One end's view of a run.
#[derive(Default)]
pub struct Tally {
    sent: usize,
    /// What the link handed back to this end.
    pub lost: BTreeSet<usize>,
    /// What this end received intact.
    pub received: BTreeSet<usize>,
    /// How many messages this end received damaged, and rejected.
    pub rejected: usize,
    held: VecDeque<Option<(usize, Arrival)>>,
    idle_steps: usize,
    delivered: u64,
}

impl Tally {
    fn step(&mut self, end: &mut End, count: usize, rng: &mut Rng) {
        for _ in 0..rng.u8(..4) {
            let n = self.sent;
            self.sent += usize::from(n < count && try_send(end, n, len_of(n), Source::by_turns(n)));
        }
        while let Some(arrival) = end.poll() {
            let n = arrival.header[0] as usize;
            assert_eq!((arrival.header, arrival.len), (header(n), len_of(n)));
            assert!(
                self.received.last() < Some(&n),
                "message {n} is out of order"
            );
            if holds(&arrival, bytes(n, len_of(n))) {
                self.received.insert(n);
                self.held.push_back(Some((n, arrival)));
            } else {
                lossy(end).reject();
                self.rejected += 1;
                self.held.push_back(None);
            }
        }
        while !self.held.is_empty() && (end.is_nearly_full() || rng.u8(..3) == 0) {
            if let Some((n, arrival)) = self.held.pop_front().unwrap() {
                check(&arrival, n, len_of(n));
            }
            end.release();
        }
        if rng.u8(..8) == 0 {
            end.flush();
        }
        assert_eq!(end.fault(), None);
        self.take_lost(end);
        let delivered = lossy(end).delivered();
        assert!(delivered >= self.delivered);
        let stalled = lossy(end).waiting() && delivered == self.delivered;
        self.idle_steps = if stalled { self.idle_steps + 1 } else { 0 };
        self.delivered = delivered;
    }

    fn is_done(&self, end: &End, count: usize) -> bool {
        self.sent == count && end.settled()
    }

    /// Probes if it is time to, and says whether it is time to give the link up.
    fn worry(&self, end: &mut End, probe_after: usize, ack_range: AckRange) -> bool {
        if self.idle_steps % probe_after == probe_after - 1 {
            lossy(end).on_ack_range(ack_range);
            lossy(end).probe();
        }
        self.idle_steps > 50 * probe_after
    }

    fn take_lost(&mut self, end: &mut End) {
        while let Some((lost_header, payload)) = lossy(end).take_lost() {
            let n = lost_header[0] as usize;
            assert!(lost_header == header(n) && payload == bytes(n, len_of(n)));
            assert!(self.lost.insert(n), "message {n} was handed back twice");
        }
    }
}

pub struct Outcome {
    pub tallies: [Tally; 2],
    /// Whether the link stopped answering probes, and was retired.
    pub retired: bool,
}

impl Outcome {
    pub fn lost(&self) -> usize {
        self.tallies.iter().map(|tally| tally.lost.len()).sum()
    }

    pub fn rejected(&self) -> usize {
        self.tallies.iter().map(|tally| tally.rejected).sum()
    }
}

/// Sends `count` messages each way, and checks that each arrives, in order, or is handed back.
/// The ends take turns in an order drawn from the seed; one that has waited `probe_after` turns probes.
pub fn run(ends: &mut [End; 2], count: usize, seed: u64, probe_after: usize) -> Outcome {
    let (mut rng, mut tallies) = (Rng::with_seed(seed), [Tally::default(), Tally::default()]);
    let (mut retired, mut steps) = (false, 0);
    while !retired && (0..2).any(|side| !tallies[side].is_done(&ends[side], count)) {
        steps += 1;
        assert!(steps < 10_000_000, "seed {seed} hangs without waiting");
        let side = rng.usize(..2);
        tallies[side].step(&mut ends[side], count, &mut rng);
        let ack_range = lossy(&mut ends[1 - side]).ack_range();
        retired = tallies[side].worry(&mut ends[side], probe_after, ack_range);
    }
    account(ends, tallies, retired, seed)
}

/// The same with a thread for each end.
pub fn run_on_threads(ends: &mut [End; 2], count: usize, probe_after: usize) -> Outcome {
    // For each end, its ack range and whether it is done; and whether either has given up.
    let board = Mutex::new(([([0; 2], false); 2], false));
    let drive = |side: usize, end: &mut End| {
        let (mut rng, mut tally) = (Rng::with_seed(side as u64), Tally::default());
        until(|| {
            let before = tally.sent + tally.received.len();
            tally.step(end, count, &mut rng);
            if tally.sent + tally.received.len() == before {
                thread::sleep(Duration::from_millis(1));
            }
            let (states, retired) = &mut *board.lock().unwrap();
            states[side] = (lossy(end).ack_range(), tally.is_done(end, count));
            *retired |= tally.worry(end, probe_after, states[1 - side].0);
            (*retired || states.iter().all(|&(_, done)| done)).then_some(())
        });
        tally.held.drain(..).for_each(|_| end.release());
        (tally.lost, tally.received, tally.rejected)
    };
    let [a, b] = ends;
    let results = thread::scope(|scope| {
        let other = scope.spawn(|| drive(1, b));
        [drive(0, a), other.join().unwrap()]
    });
    let tallies = results.map(|(lost, received, rejected)| Tally {
        sent: count,
        lost,
        received,
        rejected,
        ..Tally::default()
    });
    assert!(!board.lock().unwrap().1, "the link stopped answering");
    account(ends, tallies, false, 0)
}

fn account(ends: &mut [End; 2], mut tallies: [Tally; 2], retired: bool, seed: u64) -> Outcome {
    for (end, tally) in ends.iter_mut().zip(&mut tallies) {
        if retired {
            lossy(end).retire();
            tally.take_lost(end);
        }
        tally.held.drain(..).for_each(|_| end.release());
    }
    for side in 0..2 {
        let (ours, theirs) = (&tallies[side], &tallies[1 - side]);
        for n in 0..ours.sent {
            let known = ours.lost.contains(&n) || theirs.received.contains(&n);
            assert!(known, "seed {seed}: message {n} vanished");
        }
    }
    Outcome { tallies, retired }
}

/// One round of closing, as two control threads would do it. Says whether both ends are emptied.
pub fn close_step([a, b]: [&mut End; 2]) -> bool {
    let remaining = [lossy(a).drain(), lossy(b).drain()];
    lossy(a).fill(remaining[1]);
    lossy(b).fill(remaining[0]);
    assert!(a.poll().is_none() && b.poll().is_none());
    assert_eq!((a.fault(), b.fault()), (None, None));
    lossy(a).emptied() && lossy(b).emptied()
}
