//! One try at a lane, on many cables at once: connect a fresh queue pair, then pass a pattern both
//! ways.
//!
//! After each step the two ends trade results, so they stay in step and reach the same outcome.
//! Every note is sent before any is awaited, so no ring of ranks can wait on itself.

use std::net::Ipv6Addr;
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::pattern::{Outcome, PatternTest, Progress};
use super::queues::Unit;
use super::sys::Address;
use super::{End, advice, host, random};
use crate::cable::{Depths, FRAME_BYTES, Geometry, Keys, Lane, MIN_QUEUE_FRAMES};
use crate::{Diagnostic, OutOfBand};

/// How long the ends poll before they compare notes. Waits are counted in these rounds, not by the
/// clock, so a rank that gets no processor time is not taken for a dead cable.
const ROUND: Duration = Duration::from_millis(50);

/// A lane that works, as both ends see it.
#[derive(Clone, Copy)]
pub(super) struct Agreed {
    pub unit_bytes: usize,
    pub depths: Depths,
    pub keys: Keys,
}

pub(super) enum Failure {
    /// The driver would not make or connect the queue pair; trying again does harm.
    Refused(Diagnostic),
    /// The pattern did not come through, which another queue pair may cure.
    Dead(Diagnostic),
}

impl From<Failure> for Diagnostic {
    fn from(failure: Failure) -> Self {
        let (Failure::Refused(error) | Failure::Dead(error)) = failure;
        error
    }
}

/// A step's result as it travels: an error is its cause and its next step.
type Note<T> = Result<T, (String, String)>;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Offer {
    address: Address,
    key: u64,
    ring: usize,
    sends: usize,
    receives: usize,
}

struct SelfTest<'a, 'b> {
    end: &'a mut End<'b>,
    lane: Lane,
    unit: Unit,
    /// Ours and the peer's.
    offers: Option<[Offer; 2]>,
    /// Begun once both queue pairs are connected.
    test: Option<PatternTest>,
    outcome: Option<Result<Agreed, Failure>>,
}

/// Tries a lane on each of `ends`, whose far ends do the same. The queue pairs that pass stay in
/// place, with nothing posted.
pub(super) fn run(
    ends: &mut [&mut End],
    lane: Lane,
    unit: Unit,
    out_of_band: &mut dyn OutOfBand,
) -> Result<Vec<Result<Agreed, Failure>>, Diagnostic> {
    let self_tests = ends.iter_mut().map(|end| SelfTest::new(end, lane, unit));
    let mut self_tests: Vec<_> = self_tests.collect();
    step(
        &mut self_tests,
        out_of_band,
        SelfTest::offer,
        |self_test, offers| self_test.offers = Some(offers),
    )?;
    if lane == Lane::Frame {
        host::greet_neighbours(self_tests.iter().filter_map(SelfTest::neighbours));
    }
    step(
        &mut self_tests,
        out_of_band,
        SelfTest::connect,
        |self_test, _| self_test.begin(),
    )?;
    while self_tests
        .iter()
        .any(|self_test| self_test.outcome.is_none())
    {
        step(
            &mut self_tests,
            out_of_band,
            SelfTest::report,
            SelfTest::advance,
        )?;
        poll_for_a_round(&mut self_tests);
    }
    let outcomes = self_tests.into_iter().filter_map(|self_test| {
        if let Some(Err(_)) = self_test.outcome
            && self_test.end.queues.remove(lane)
        {
            self_test.end.scratch.pop();
        }
        self_test.outcome
    });
    Ok(outcomes.collect())
}

/// Takes a step on each undecided cable and trades the results. `then` gets ours and the peer's,
/// unless either is an error, which decides the self-test.
fn step<'a, 'b, T: Serialize + DeserializeOwned>(
    self_tests: &mut [SelfTest<'a, 'b>],
    out_of_band: &mut dyn OutOfBand,
    act: impl Fn(&mut SelfTest<'a, 'b>) -> Result<T, Diagnostic>,
    then: impl Fn(&mut SelfTest<'a, 'b>, [T; 2]),
) -> Result<(), Diagnostic> {
    let mut told = Vec::new();
    for self_test in self_tests
        .iter_mut()
        .filter(|self_test| self_test.outcome.is_none())
    {
        let ours: Note<T> = act(self_test).map_err(|error| (error.cause, error.next));
        out_of_band.tell(self_test.end.spec.peer, &ours);
        told.push((self_test, ours));
    }
    for (self_test, ours) in told {
        match (ours, out_of_band.hear::<Note<T>>(self_test.end.spec.peer)?) {
            (Ok(ours), Ok(theirs)) => then(self_test, [ours, theirs]),
            (Err((cause, next)), _) | (_, Err((cause, next))) => {
                self_test.outcome = Some(Err(Failure::Refused(Diagnostic { cause, next })));
            }
        }
    }
    Ok(())
}

fn poll_for_a_round(self_tests: &mut [SelfTest]) {
    let start = Instant::now();
    loop {
        let (waited, mut busy) = (start.elapsed(), false);
        for self_test in self_tests
            .iter_mut()
            .filter(|self_test| self_test.outcome.is_none())
        {
            if let Some(test) = &mut self_test.test {
                busy |= test.poll(&mut self_test.end.queues);
            }
        }
        if !busy || waited >= ROUND {
            return;
        }
        thread::sleep((waited / 4).clamp(Duration::from_micros(20), Duration::from_millis(2)));
    }
}

impl<'a, 'b> SelfTest<'a, 'b> {
    fn new(end: &'a mut End<'b>, lane: Lane, unit: Unit) -> Self {
        Self {
            end,
            lane,
            unit,
            offers: None,
            test: None,
            outcome: None,
        }
    }

    fn offers(&self) -> [Offer; 2] {
        self.offers.expect("offers are traded first")
    }

    /// Makes the queue pair, and says what it can do.
    fn offer(&mut self) -> Result<Offer, Diagnostic> {
        let End {
            rank,
            spec,
            depth,
            queues,
            scratch,
            ..
        } = &mut *self.end;
        let (rank, name, unit_frames) = (*rank, &spec.device, self.unit.bytes / FRAME_BYTES);
        let geometry = Geometry::for_depth(*depth, Some(self.unit.bytes));
        let (wanted, least) = match self.lane {
            Lane::Frame => (geometry.frames, MIN_QUEUE_FRAMES),
            // Two segments are held in reserve, so a third is the first of any use.
            Lane::Bulk => (geometry.segments, 3),
        };
        let port = &queues.device().port;
        let (lid, gid) = (port.lid, port.address.to_ipv6_mapped().octets());
        let requests = wanted
            .ring
            .min(queues.most_requests(self.lane) / self.unit.receives());
        let frames = (requests * unit_frames).min(port.max_queue_frames);
        let single_frames_only = port.context.is_thunderbolt() && host::sends_single_frames_only();
        if self.unit.bytes > port.max_message_bytes || (unit_frames > 1 && single_frames_only) {
            return Err(advice::too_shallow(rank, name, 1));
        }
        if scratch.is_empty() {
            return Err(advice::dead_cable(
                rank,
                spec,
                "too many queue pairs were dead",
            ));
        }

        let access = queues.device().access;
        if let Err(error) = queues.create(self.lane, frames.max(1)) {
            let device = queues.device();
            return Err(advice::out_of_queue_pairs(
                rank,
                &device.port,
                device.domain.queue_pairs(),
                &error,
            ));
        }
        let pair = queues.pair(self.lane).expect("it was just made");
        let unusable = |error| advice::unusable(rank, name, &error);
        let granted = pair.granted().map_err(unusable)?;
        let [sends, receives] = [granted.max_send_wr, granted.max_recv_wr]
            .map(|granted| frames.min(granted as usize) / unit_frames);
        if sends.min(receives) < least {
            return Err(advice::too_shallow(rank, name, sends.min(receives)));
        }
        (pair.initialise(access).or_else(|_| pair.initialise(0))).map_err(unusable)?;
        Ok(Offer {
            address: Address {
                number: pair.number(),
                psn: random(rank)? as u32 & 0xff_ffff,
                lid,
                gid,
            },
            key: random(rank)?,
            ring: wanted.ring,
            sends,
            receives,
        })
    }

    /// The addresses at the two ends, if this is a Thunderbolt cable.
    fn neighbours(&self) -> Option<host::Neighbours> {
        let port = &self.end.queues.device().port;
        let theirs = Ipv6Addr::from(self.offers?[1].address.gid).to_ipv4_mapped()?;
        let ours = port.address;
        (port.context.is_thunderbolt()).then_some(host::Neighbours { ours, theirs })
    }

    fn connect(&mut self) -> Result<(), Diagnostic> {
        let (
            End {
                rank, spec, queues, ..
            },
            [ours, theirs],
        ) = (&*self.end, self.offers());
        let pair = queues.pair(self.lane).expect("the offer made one");
        (pair.ready_to_receive(&theirs.address, queues.device().port.gid_index))
            .map_err(|error| advice::not_connected(*rank, spec, &theirs.address, &error))?;
        (pair.ready_to_send(ours.address.psn))
            .map_err(|error| advice::unusable(*rank, &spec.device, &error))
    }

    fn begin(&mut self) {
        let (
            End {
                rank,
                spec,
                scratch,
                ..
            },
            agreed,
        ) = (&*self.end, self.agreed());
        let scratch = *scratch.last().expect("the offer found some");
        let Depths {
            sends, receives, ..
        } = agreed.depths;
        let depth_frames = sends.min(receives) * (self.unit.bytes / FRAME_BYTES);
        let ranks = [*rank, spec.peer];
        // SAFETY: the memory is in the arena, and no other queue pair has anything posted on it.
        let mut test = unsafe {
            PatternTest::new(
                self.lane,
                self.unit,
                scratch,
                agreed.keys,
                ranks,
                depth_frames,
            )
        };
        test.begin(&mut self.end.queues);
        self.test = Some(test);
    }

    fn report(&mut self) -> Result<Progress, Diagnostic> {
        let test = self.test.as_mut().expect("it is begun first");
        Ok(test.report(&mut self.end.queues))
    }

    fn advance(&mut self, notes: [Progress; 2]) {
        let test = self.test.as_mut().expect("it is begun first");
        self.outcome = test
            .advance(&mut self.end.queues, notes)
            .map(|outcome| match outcome {
                Outcome::Passed => {
                    self.end.queues.set_unit(self.lane, self.unit);
                    Ok(self.agreed())
                }
                Outcome::Failed { why, long_receive } => {
                    self.end.long_receives_fail |= long_receive;
                    Err(Failure::Dead(advice::dead_cable(
                        self.end.rank,
                        self.end.spec,
                        &why,
                    )))
                }
            });
    }

    fn agreed(&self) -> Agreed {
        let [ours, theirs] = self.offers();
        Agreed {
            unit_bytes: self.unit.bytes,
            depths: Depths {
                ring: ours.ring.min(theirs.ring),
                receives: ours.receives.min(theirs.receives),
                sends: ours.sends.min(theirs.sends),
            },
            keys: Keys {
                ours: ours.key,
                theirs: theirs.key,
            },
        }
    }
}
