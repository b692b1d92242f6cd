//! The self-test of a connected queue pair: patterns go both ways until nothing is left posted, so
//! that even a queue pair that fails can be destroyed.
//!
//! Numbered frames go first, since a new queue pair may lose its first sends. A frame that arrives
//! shows that those missing before it are lost, and as many are sent again. While none arrives, the
//! receiver posts one more receive each round. So no frame is ever sent without a receive for it.
//!
//! The bulk lane then passes one segment. Some drivers give each frame of it a receive of its own,
//! so a receive for each is posted behind the segment's. More numbered frames fill what is left.

use std::{iter, slice};

use serde::{Deserialize, Serialize};

use super::queues::{DeviceQueues, Unit};
use crate::cable::{FRAME_BYTES, Keys, Lane, Queues, scramble};

/// The longest segment. Scratch memory starts on a multiple of this in its arena.
pub(super) const LONGEST_BYTES: usize = 64 << 10;

/// The memory of one test: what is sent, the segment that is received, and the frames that are.
pub(super) const SCRATCH_BYTES: usize = 2 * LONGEST_BYTES + RECEIVE_FRAMES * FRAME_BYTES;

const RECEIVE_FRAMES: usize = 48;

/// A queue pair that is dead one way may still pass less than this many frames.
const FIRST_FRAMES: usize = 4;

/// Receives are added while fewer than this are posted, which outlasts 20 lost sends.
const MOST_RECEIVES: usize = 28;

/// The rounds without an arrival after which frames are given up, once they have left.
const ROUNDS_IN_FLIGHT: u32 = 30;

/// The rounds for which a stage may last, whatever happens.
const MOST_ROUNDS: u32 = 80;

/// A segment that has left is sent again after this many rounds, and this many times in all. Some
/// drivers never carry segments, and every job on them waits that long for each size.
const SEGMENT_ROUNDS: u32 = 3;
const SEGMENT_TRIES: u32 = 4;

/// The number of the segment's pattern. Frames count from 1.
const SEGMENT: u64 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    FirstFrames,
    Segment,
    LastFrames,
}

/// What one end tells the other after each round.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The requests that have not completed.
    sends: usize,
    receives: usize,
    /// How many receives have completed.
    arrived: usize,
    /// The number of the latest frame to arrive intact.
    latest: u64,
    /// Whether the receives for the segment are posted and untouched.
    awaits_segment: bool,
    /// Whether those were refused, or completed with an error.
    long_receive_failed: bool,
    fault: Option<String>,
}

pub(super) enum Outcome {
    Passed,
    Failed {
        why: String,
        /// Whether either end refused or failed the segment's receive.
        long_receive: bool,
    },
}

/// One end of a test.
pub(super) struct PatternTest {
    lane: Lane,
    unit: Unit,
    scratch: *mut u8,
    keys: Keys,
    /// This rank and the peer.
    ranks: [usize; 2],
    /// What each queue holds.
    depth_frames: usize,
    stage: Stage,
    /// The buffers of all receives so far, and how many of them have been looked at.
    posted: Vec<*mut u8>,
    examined: usize,
    frames_posted: usize,
    frames_sent: u64,
    latest: u64,
    /// Where the segment's first receive is in `posted`, if it was accepted.
    segment_at: Option<usize>,
    segments_sent: u32,
    long_receive_failed: bool,
    fault: Option<String>,
    /// The rounds of this stage, and how many of the last had no arrival and no send outstanding.
    rounds: u32,
    quiet_rounds: u32,
    /// The arrivals at both ends, as of the last notes.
    arrived: [usize; 2],
}

impl PatternTest {
    /// A queue holds `depth_frames`, which is at least 8 frames and 3 units.
    ///
    /// # Safety
    /// [`SCRATCH_BYTES`] from `scratch` are in the arena, and are left to this test while anything
    /// of it is posted.
    pub unsafe fn new(
        lane: Lane,
        unit: Unit,
        scratch: *mut u8,
        keys: Keys,
        ranks: [usize; 2],
        depth_frames: usize,
    ) -> Self {
        Self {
            lane,
            unit,
            scratch,
            keys,
            ranks,
            depth_frames,
            stage: Stage::FirstFrames,
            posted: Vec::new(),
            examined: 0,
            frames_posted: 0,
            frames_sent: 0,
            latest: 0,
            segment_at: None,
            segments_sent: 0,
            long_receive_failed: false,
            fault: None,
            rounds: 0,
            quiet_rounds: 0,
            arrived: [0; 2],
        }
    }

    pub fn begin(&mut self, queues: &mut DeviceQueues) {
        self.receive_frames(queues, FIRST_FRAMES);
    }

    /// Takes in completions, and says whether more can come before the next notes.
    pub fn poll(&mut self, queues: &mut DeviceQueues) -> bool {
        let before = queues.outstanding(self.lane);
        if let Err(fault) = queues.poll() {
            self.long_receive_failed |=
                self.stage == Stage::Segment && queues.receive_failed(self.lane);
            self.fault.get_or_insert(fault);
        }
        let [sends, receives] = queues.outstanding(self.lane);
        let awaits = match self.stage {
            // The peer sends nothing before it has heard of the receives.
            _ if self.rounds == 0 => false,
            Stage::Segment if self.fault.is_none() => !self.segment_is_here(queues),
            _ => receives > 0,
        };
        sends > 0 || awaits || before != [sends, receives]
    }

    /// Looks at what has arrived, and makes room for another frame if nothing has.
    pub fn report(&mut self, queues: &mut DeviceQueues) -> Progress {
        let arrived = self.completed(queues);
        let waiting = self.posted.len() - arrived;
        // Until a frame arrives, the segment's receive may be there too.
        let has_room =
            waiting + self.unit.bytes / FRAME_BYTES <= self.depth_frames && waiting < MOST_RECEIVES;
        if self.stage != Stage::Segment
            && self.rounds > 0
            && arrived == self.examined
            && waiting > 0
            && has_room
        {
            self.receive_frames(queues, 1);
        }
        if self.stage == Stage::Segment {
            if self.segment_is_here(queues) && !self.holds(self.segment(), self.unit.bytes, SEGMENT)
            {
                self.fault.get_or_insert_with(changed);
            }
        } else {
            (self.examined..arrived).for_each(|index| self.examine_frame(self.posted[index]));
        }
        self.examined = arrived;
        let [sends, receives] = queues.outstanding(self.lane).map(|count| count as usize);
        Progress {
            sends,
            receives,
            arrived,
            latest: self.latest,
            awaits_segment: self.segment_at == Some(arrived),
            long_receive_failed: self.long_receive_failed,
            fault: (self.fault.as_ref()).map(|fault| format!("on rank {}, {fault}", self.ranks[0])),
        }
    }

    /// Acts on our note and the peer's. Stages and outcomes depend on nothing but the notes, so both
    /// ends decide alike.
    pub fn advance(
        &mut self,
        queues: &mut DeviceQueues,
        [ours, theirs]: [Progress; 2],
    ) -> Option<Outcome> {
        let (sent, arrived) = (
            ours.sends + theirs.sends == 0,
            [ours.arrived, theirs.arrived],
        );
        let is_quiet = sent && arrived == self.arrived && self.rounds > 0;
        self.quiet_rounds = if is_quiet { self.quiet_rounds + 1 } else { 0 };
        (self.rounds, self.arrived) = (self.rounds + 1, arrived);
        let fault = ours.fault.clone().or(theirs.fault.clone());
        let failed = |why| {
            let long_receive = ours.long_receive_failed || theirs.long_receive_failed;
            Some(Outcome::Failed { why, long_receive })
        };

        if self.stage == Stage::Segment {
            let is_due = self.rounds == 1 || self.quiet_rounds == SEGMENT_ROUNDS;
            let awaited = ours.awaits_segment || theirs.awaits_segment;
            let may_try =
                self.segments_sent == 0 || (fault.is_none() && self.segments_sent < SEGMENT_TRIES);
            if awaited && is_due && may_try {
                (self.segments_sent, self.quiet_rounds) = (self.segments_sent + 1, 0);
                if theirs.awaits_segment {
                    self.send(queues, self.unit, self.scratch, SEGMENT);
                }
                return None;
            }
            // After a fault, frames of the segment may still be on their way to the other receives.
            let is_here = |end: &Progress| end.receives == self.unit.bytes / FRAME_BYTES;
            let passed = sent && fault.is_none() && is_here(&ours) && is_here(&theirs);
            let most_quiet_rounds = if fault.is_some() { 1 } else { SEGMENT_ROUNDS };
            if passed || self.quiet_rounds >= most_quiet_rounds || self.rounds > MOST_ROUNDS {
                if !passed {
                    self.fault
                        .get_or_insert_with(|| "a segment never arrived".into());
                }
                queues.set_unit(self.lane, Unit::FRAME);
                self.enter(Stage::LastFrames);
            }
            return None;
        }

        if sent && ours.receives + theirs.receives == 0 {
            return match fault {
                Some(why) => failed(why),
                None if self.lane == Lane::Bulk && self.stage == Stage::FirstFrames => {
                    self.receive_segment(queues);
                    self.enter(Stage::Segment);
                    None
                }
                None => Some(Outcome::Passed),
            };
        }
        if self.quiet_rounds >= ROUNDS_IN_FLIGHT || self.rounds > MOST_ROUNDS {
            let [rank, peer] = self.ranks;
            return failed(
                fault.unwrap_or_else(|| match (ours.receives, theirs.receives) {
                    (0, 0) => "a send never completed".into(),
                    (_, 0) => format!("nothing came through from rank {peer} to rank {rank}"),
                    (0, _) => format!("nothing came through from rank {rank} to rank {peer}"),
                    _ => "nothing came through either way".into(),
                }),
            );
        }
        if ours.sends == 0 {
            let on_the_way = self.frames_sent.saturating_sub(theirs.latest) as usize;
            let credit = theirs.receives.saturating_sub(on_the_way);
            for index in 0..credit
                .min(self.depth_frames)
                .min(LONGEST_BYTES / FRAME_BYTES)
            {
                self.frames_sent += 1;
                let frame = self.scratch.wrapping_add(index * FRAME_BYTES);
                self.send(queues, Unit::FRAME, frame, self.frames_sent);
            }
        }
        None
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.rounds, self.quiet_rounds) = (stage, 0, 0);
    }

    fn completed(&self, queues: &DeviceQueues) -> usize {
        self.posted.len() - queues.outstanding(self.lane)[1] as usize
    }

    fn segment(&self) -> *mut u8 {
        self.scratch.wrapping_add(LONGEST_BYTES)
    }

    fn segment_is_here(&self, queues: &DeviceQueues) -> bool {
        (self.segment_at).is_some_and(|at| self.completed(queues) >= at + self.unit.receives())
    }

    /// Posts the receives for one unit, and says whether all were accepted.
    fn receive(&mut self, queues: &mut DeviceQueues, unit: Unit, start: *mut u8) -> bool {
        let before = queues.outstanding(self.lane)[1];
        queues.set_unit(self.lane, unit);
        // SAFETY: the unit is in the scratch memory, and is not read before it has arrived.
        let result = unsafe { queues.post_receives(self.lane, unit.bytes, &[start]) };
        let accepted = (queues.outstanding(self.lane)[1] - before) as usize;
        (self.posted).extend((0..accepted).map(|index| start.wrapping_add(index * FRAME_BYTES)));
        result
            .map_err(|fault| self.fault.get_or_insert(fault))
            .is_ok()
    }

    fn receive_frames(&mut self, queues: &mut DeviceQueues, count: usize) {
        // A segment's worth of the memory is kept for the receives behind it.
        let kept = if self.stage == Stage::FirstFrames {
            LONGEST_BYTES / FRAME_BYTES
        } else {
            0
        };
        for _ in 0..count.min(RECEIVE_FRAMES - kept - self.frames_posted) {
            let offset = 2 * LONGEST_BYTES + self.frames_posted * FRAME_BYTES;
            self.frames_posted += 1;
            self.receive(queues, Unit::FRAME, self.scratch.wrapping_add(offset));
        }
    }

    fn receive_segment(&mut self, queues: &mut DeviceQueues) {
        let at = self.posted.len();
        if self.receive(queues, self.unit, self.segment()) {
            (self.stage, self.segment_at) = (Stage::Segment, Some(at));
            self.receive_frames(queues, self.unit.bytes / FRAME_BYTES);
            queues.set_unit(self.lane, self.unit);
        } else {
            self.long_receive_failed = true;
        }
    }

    /// Nothing that was sent from `start` is outstanding.
    fn send(&mut self, queues: &mut DeviceQueues, unit: Unit, start: *mut u8, number: u64) {
        // SAFETY: the unit is in the part of the scratch memory that is for sending.
        let words = unsafe { slice::from_raw_parts_mut(start.cast::<u64>(), unit.bytes / 8) };
        for (word, value) in words.iter_mut().zip(pattern(self.keys.ours, number)) {
            *word = value;
        }
        // SAFETY: it is not written again until every send has completed.
        if let Err(fault) = unsafe { queues.post_sends(self.lane, unit.bytes, &[start]) } {
            self.fault.get_or_insert(fault);
        }
    }

    fn examine_frame(&mut self, frame: *mut u8) {
        // SAFETY: its receive has completed.
        let number = unsafe { frame.cast::<u64>().read() } ^ self.keys.theirs;
        if self.holds(frame, FRAME_BYTES, number) {
            self.latest = self.latest.max(number);
        } else {
            self.fault.get_or_insert_with(changed);
        }
    }

    /// Whether the memory of completed receives holds the peer's pattern of that number.
    fn holds(&self, start: *mut u8, bytes: usize, number: u64) -> bool {
        // SAFETY: it is scratch memory with which the device has done.
        let words = unsafe { slice::from_raw_parts(start.cast::<u64>(), bytes / 8) };
        (words.iter().copied()).eq(pattern(self.keys.theirs, number).take(words.len()))
    }
}

fn changed() -> String {
    "the test pattern arrived changed, or from another cable".into()
}

/// The number, and then words that differ with their place, the number and the sender.
fn pattern(key: u64, number: u64) -> impl Iterator<Item = u64> {
    let seed = scramble(key).wrapping_add(number << 32);
    iter::once(key ^ number).chain((1..).map(move |index| scramble(seed.wrapping_add(index))))
}
