//! A cable's queue pairs and their completion queue, behind [`Queues`].

use std::sync::Arc;
use std::{io, mem};

use super::claim::Claim;
use super::device::Device;
use super::sys::{Barrier, CompletionQueue, QueuePair, Refusal, abi};
use crate::cable::{Completed, FRAME_BYTES, Lane, MAX_CHAIN, Queues};

/// A request's id is its queue's tag above a count of this many bits. It stays within 31 bits.
/// The tag's lowest bit is set for receives, and the next for the bulk lane.
const COUNT_BITS: u32 = 24;

/// Completions that abandoned self-tests may yet add to the queue.
const SPARE_COMPLETIONS: usize = 32;

/// The longest chain that is known to work on a Mac.
const LONGEST_CHAIN: usize = 64;

/// What a lane carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Unit {
    /// The length of each send, in bytes that make whole frames.
    pub bytes: usize,
    /// Whether each of its frames takes a receive, of which all but the last complete with
    /// `LOC_LEN_ERR`. Otherwise one receive takes it whole.
    pub by_frame: bool,
}

impl Unit {
    pub const FRAME: Self = Self::whole(FRAME_BYTES);

    pub const fn whole(bytes: usize) -> Self {
        Self {
            bytes,
            by_frame: false,
        }
    }

    pub const fn by_frame(bytes: usize) -> Self {
        Self {
            bytes,
            by_frame: true,
        }
    }

    pub fn receive_bytes(self) -> usize {
        if self.by_frame {
            FRAME_BYTES
        } else {
            self.bytes
        }
    }

    /// How many receives it takes.
    pub fn receives(self) -> usize {
        if self.by_frame {
            self.bytes / FRAME_BYTES
        } else {
            1
        }
    }
}

/// The requests of one direction of a queue pair.
struct Tally {
    tag: u64,
    posted: u64,
    completed: u64,
    /// How many make up a unit.
    per_unit: u64,
    /// Whether any completed with an error.
    failed: bool,
}

impl Tally {
    fn id(&self, count: u64) -> u64 {
        self.tag << COUNT_BITS | (count % (1 << COUNT_BITS))
    }

    /// Counts a completion, and says whether it ends a unit.
    #[inline]
    fn complete(&mut self, completion: &abi::Wc) -> Result<bool, String> {
        let due = completion.wr_id == self.id(self.completed) && self.completed < self.posted;
        if due && completion.status == abi::WC_SUCCESS && self.per_unit == 1 {
            self.completed += 1;
            return Ok(true);
        }
        self.complete_unusual(completion, due)
    }

    #[inline(never)]
    fn complete_unusual(&mut self, completion: &abi::Wc, due: bool) -> Result<bool, String> {
        // An abandoned queue pair may still add completions.
        if completion.wr_id >> COUNT_BITS != self.tag {
            return Ok(false);
        }
        self.completed = self.posted.min(self.completed + 1);
        let ends_unit = self.completed.is_multiple_of(self.per_unit);
        let what = ["send", "receive"][self.tag as usize & 1];
        match completion.status {
            abi::WC_SUCCESS if due && ends_unit => Ok(true),
            abi::WC_LOC_LEN_ERR if due && !ends_unit => Ok(false),
            abi::WC_SUCCESS if due => Err("a segment arrived with frames missing".into()),
            abi::WC_SUCCESS => Err(format!("a {what} completed out of turn")),
            status => {
                // Requests are flushed because of an earlier error, which may have been a send's.
                self.failed |= status != abi::WC_WR_FLUSH_ERR;
                Err(format!("a {what} failed with {}", status_name(status)))
            }
        }
    }

    /// Posts requests in chains of at most `longest`, which a refused chain lowers to 1 for good.
    #[inline]
    fn post<T>(
        &mut self,
        mut requests: &mut [T],
        longest: &mut usize,
        post: impl Fn(&mut [T]) -> Result<(), Refusal>,
    ) -> io::Result<()> {
        while !requests.is_empty() {
            let len = requests.len().min(*longest);
            let posted = match post(&mut requests[..len]) {
                Ok(()) => len,
                Err(refusal) if len == 1 => return Err(refusal.error),
                Err(refusal) => {
                    *longest = 1;
                    refusal.posted
                }
            };
            self.posted += posted as u64;
            requests = &mut requests[posted..];
        }
        Ok(())
    }
}

struct Pair {
    raw: QueuePair,
    unit: Unit,
    sends: Tally,
    receives: Tally,
}

/// Work requests, made once so that posting allocates nothing.
struct Scratch {
    entries: [abi::Sge; MAX_CHAIN],
    sends: [abi::SendWr; MAX_CHAIN],
    receives: [abi::RecvWr; MAX_CHAIN],
    completions: [abi::Wc; 64],
}

/// Fields are released in the order that the device wants.
pub(super) struct DeviceQueues {
    lanes: [Option<Pair>; 2],
    completions: Arc<CompletionQueue>,
    device: Arc<Device>,
    scratch: Box<Scratch>,
    next_tag: u64,
    /// Whether nothing may be released, because the cable is in use or was lost.
    held: bool,
    longest_chain: usize,
    /// Given up even if the device's objects are not, since nothing posts to those any more.
    _claim: Arc<Claim>,
}

// SAFETY: the pointers in the scratch space are written afresh for each call.
unsafe impl Send for DeviceQueues {}

impl DeviceQueues {
    pub fn new(device: &Arc<Device>, claim: &Arc<Claim>) -> io::Result<Self> {
        Ok(Self {
            lanes: [None, None],
            completions: CompletionQueue::new(&device.port.context, device.port.max_completions)?,
            device: device.clone(),
            scratch: Box::new(Scratch {
                entries: [abi::Sge::default(); _],
                sends: [abi::SendWr::default(); _],
                receives: [abi::RecvWr::default(); _],
                completions: [abi::Wc::default(); _],
            }),
            next_tag: 4,
            held: false,
            longest_chain: LONGEST_CHAIN,
            _claim: claim.clone(),
        })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How many sends, and as many receives, a lane may have posted without the completion queue
    /// ever overflowing.
    pub fn most_requests(&self, lane: Lane) -> usize {
        let eighth = (self.device.port.max_completions).saturating_sub(SPARE_COMPLETIONS) / 8;
        match lane {
            Lane::Frame => 3 * eighth,
            Lane::Bulk => eighth,
        }
    }

    /// Gives a lane that has none a new queue pair, which carries frames.
    pub fn create(&mut self, lane: Lane, frames: usize) -> io::Result<&QueuePair> {
        let most = self.device.port.max_queue_pairs;
        if self.device.domain.queue_pairs() >= most {
            return Err(io::Error::other(format!("all {most} are in use")));
        }
        let raw = QueuePair::new(&self.device.domain, &self.completions, frames as u32)?;
        let [sends, receives] = [0, 1].map(|offset| Tally {
            tag: self.next_tag + 2 * lane as u64 + offset,
            posted: 0,
            completed: 0,
            per_unit: 1,
            failed: false,
        });
        self.next_tag += 4;
        let pair = self.lanes[lane as usize].insert(Pair {
            raw,
            unit: Unit::FRAME,
            sends,
            receives,
        });
        Ok(&pair.raw)
    }

    /// Changes what a lane's receives take from now on.
    pub fn set_unit(&mut self, lane: Lane, unit: Unit) {
        if let Some(pair) = &mut self.lanes[lane as usize] {
            pair.unit = unit;
            pair.receives.per_unit = unit.receives() as u64;
            // A receive's place in its unit is read from these counts.
            if pair.receives.posted == pair.receives.completed {
                (pair.receives.posted, pair.receives.completed) = (0, 0);
            }
        }
    }

    pub fn pair(&self, lane: Lane) -> Option<&QueuePair> {
        self.lanes[lane as usize].as_ref().map(|pair| &pair.raw)
    }

    /// How many of a lane's sends and receives have not completed.
    pub fn outstanding(&self, lane: Lane) -> [u64; 2] {
        self.lanes[lane as usize].as_ref().map_or([0; 2], |pair| {
            [&pair.sends, &pair.receives].map(|tally| tally.posted - tally.completed)
        })
    }

    /// Whether one of a lane's receives has completed with an error of its own.
    pub fn receive_failed(&self, lane: Lane) -> bool {
        (self.lanes[lane as usize].as_ref()).is_some_and(|pair| pair.receives.failed)
    }

    /// Takes a lane's queue pair away. It is destroyed if that is safe, and otherwise abandoned
    /// together with all that it could touch. Says whether it was abandoned.
    pub fn remove(&mut self, lane: Lane) -> bool {
        let busy = self.held || self.outstanding(lane) != [0; 2];
        if let Some(pair) = self.lanes[lane as usize].take()
            && (busy || !self.device.is_up())
        {
            mem::forget((pair, self.device.clone()));
            return true;
        }
        false
    }

    /// From now on, nothing is released unless [`Queues::release`] allows it.
    pub fn hold(&mut self) {
        self.held = true;
    }
}

fn entry(device: &Device, start: *mut u8, bytes: usize) -> abi::Sge {
    abi::Sge {
        addr: start.expose_provenance() as u64,
        length: bytes as u32,
        lkey: device.key(start),
    }
}

#[cold]
fn refused(what: &str, error: io::Error) -> String {
    format!("the device refused a {what}: {error}")
}

impl DeviceQueues {
    /// Fills in the requests for a chain of sends, and posts them. The caller sees to the barrier.
    #[inline(always)]
    unsafe fn post_written(
        &mut self,
        lane: Lane,
        bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String> {
        let Scratch { entries, sends, .. } = &mut *self.scratch;
        let pair = (self.lanes[lane as usize].as_mut()).ok_or("the lane has no queue pair")?;
        let (entries, requests) = (entries.as_mut_ptr(), &mut sends[..units.len()]);
        for (index, (request, &unit)) in requests.iter_mut().zip(units).enumerate() {
            request.wr_id = pair.sends.id(pair.sends.posted + index as u64);
            (request.sg_list, request.num_sge) = (entries.wrapping_add(index), 1);
            (request.opcode, request.send_flags) = (abi::WR_SEND, abi::SEND_SIGNALED);
            // SAFETY: there are as many entries as requests.
            unsafe { request.sg_list.write(entry(&self.device, unit, bytes)) };
        }
        // SAFETY: the caller vouches for the units, and a rank's links are used by one thread at a time.
        let post = |chain: &mut [_]| unsafe { pair.raw.post_written(chain) };
        let posted = match requests {
            [_] => post(requests)
                .map(|()| pair.sends.posted += 1)
                .map_err(io::Error::from),
            _ => pair.sends.post(requests, &mut self.longest_chain, post),
        };
        posted.map_err(|error| refused("send", error))
    }
}

impl Queues for DeviceQueues {
    unsafe fn post_sends(
        &mut self,
        lane: Lane,
        unit_bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String> {
        Barrier::Stores.run();
        // SAFETY: passed on to the caller.
        unsafe { self.post_written(lane, unit_bytes, units) }
    }

    #[inline]
    unsafe fn post_packed(
        &mut self,
        bytes: usize,
        unit: *mut u8,
        needs_barrier: bool,
    ) -> Result<(), String> {
        if needs_barrier {
            Barrier::Stores.run();
        }
        // SAFETY: passed on to the caller.
        unsafe { self.post_written(Lane::Bulk, bytes, &[unit]) }
    }

    unsafe fn post_receives(
        &mut self,
        lane: Lane,
        unit_bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String> {
        if let Some(Pair { unit, .. }) = self.lanes[lane as usize]
            && unit.bytes != unit_bytes
        {
            self.set_unit(
                lane,
                Unit {
                    bytes: unit_bytes,
                    ..unit
                },
            );
        }
        let Scratch {
            entries, receives, ..
        } = &mut *self.scratch;
        let pair = (self.lanes[lane as usize].as_mut()).ok_or("the lane has no queue pair")?;
        let (entries, bytes) = (entries.as_mut_ptr(), pair.unit.receive_bytes());
        let per_unit = pair.unit.receives();
        for units in units.chunks(LONGEST_CHAIN / per_unit) {
            let mut count = 0;
            for &unit in units {
                let mut part = entry(&self.device, unit, bytes);
                for _ in 0..per_unit {
                    let request = &mut receives[count];
                    request.wr_id = pair.receives.id(pair.receives.posted + count as u64);
                    (request.sg_list, request.num_sge) = (entries.wrapping_add(count), 1);
                    // SAFETY: there are as many entries as requests.
                    unsafe { request.sg_list.write(part) };
                    (count, part.addr) = (count + 1, part.addr + bytes as u64);
                }
            }
            // SAFETY: as for sends.
            let post = |chain: &mut [_]| unsafe { pair.raw.post_recv(chain) };
            (pair
                .receives
                .post(&mut receives[..count], &mut self.longest_chain, post))
            .map_err(|error| refused("receive", error))?;
        }
        Ok(())
    }

    #[inline]
    fn poll(&mut self) -> Result<Completed, String> {
        let completions = (self.completions.poll(&mut self.scratch.completions))
            .map_err(|error| format!("the device cannot be polled: {error}"))?;
        let (mut completed, mut failure) = (Completed::default(), None);
        for completion in completions {
            let tag = (completion.wr_id >> COUNT_BITS) as usize;
            let lane = tag >> 1 & 1;
            let (tally, units) = match &mut self.lanes[lane] {
                Some(pair) if tag & 1 == 0 => (&mut pair.sends, &mut completed.sends[lane]),
                Some(pair) => (&mut pair.receives, &mut completed.receives[lane]),
                None => continue,
            };
            match tally.complete(completion) {
                Ok(ends_unit) => *units += usize::from(ends_unit),
                Err(cause) => failure = failure.or(Some(cause)),
            }
        }
        failure.map_or(Ok(completed), Err)
    }

    fn release(&mut self) {
        self.held = false;
    }
}

impl Drop for DeviceQueues {
    fn drop(&mut self) {
        self.remove(Lane::Bulk);
        self.remove(Lane::Frame);
    }
}

fn status_name(status: u32) -> String {
    let name = match status {
        1 => "LOC_LEN_ERR",
        2 => "LOC_QP_OP_ERR",
        4 => "LOC_PROT_ERR",
        5 => "WR_FLUSH_ERR",
        8 => "LOC_ACCESS_ERR",
        19 => "FATAL_ERR",
        21 => "GENERAL_ERR",
        _ => return format!("status {status}"),
    };
    format!("status {status} ({name})")
}
