//! The protocol of one cable: ordered messages over queues that carry fixed-size units, never
//! acknowledge and may lose. It does no I/O and reads no clock, so it runs over any [`Queues`].
//!
//! A message is some frames of pure payload and then a *trailer* frame, which says how many frames
//! were sent before it. If that count runs as far ahead of the receiver's as it did at the trailer
//! before, no frame is missing. Most of a large payload goes as segments on a second lane, where a
//! sentinel after the payload does the same job. While one small size repeats, that lane carries
//! *packed* messages instead, each in one request. `docs/rdma.md` has the whole picture.

mod choice;
mod geometry;
mod inbound;
mod memory;
mod outbound;
mod pool;
mod receives;
mod unacked;
mod wire;

use std::ptr::NonNull;
use std::sync::Arc;

use boltmesh_engine::link::{AckRange, Arrival, Link, Lossy, Payload, RawHeader, Remaining};

pub use geometry::{Depths, FRAME_BYTES, Geometry, MAX_CHAIN, MAX_DEPTH, MIN_QUEUE_FRAMES};
use inbound::Inbound;
pub use memory::{Memory, PAGE_BYTES};
use outbound::Outbound;
pub use pool::SendPool;
use wire::FlowControl;
pub(crate) use wire::scramble;

/// One of a cable's two pairs of queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Carries units of [`FRAME_BYTES`].
    Frame = 0,
    /// Carries units of [`Geometry::segment_bytes`], or smaller ones. The receives that are posted at
    /// any time have one size, and each direction has its own.
    Bulk = 1,
}

/// How many more requests have completed, indexed by [`Lane`]. Each queue completes in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Completed {
    /// Sends whose memory may be used again, whether or not they arrive.
    pub sends: [usize; 2],
    /// Receives whose memory now holds a unit.
    pub receives: [usize; 2],
}

/// One end of a cable, as the protocol sees the device. An error breaks the cable for good.
///
/// A lane delivers each unit into the oldest posted receive, or loses it and leaves that receive
/// posted. The lanes keep no order between them.
pub trait Queues: Send {
    /// Posts a chain of at most [`MAX_CHAIN`] sends, each of one unit.
    ///
    /// # Safety
    /// Each unit lies in the cable's arena or send pool, and is left unchanged until it completes.
    unsafe fn post_sends(
        &mut self,
        lane: Lane,
        unit_bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String>;

    /// Posts one send on the bulk lane. Without `needs_barrier`, the unit has not been written since
    /// this thread posted such a send on another cable.
    ///
    /// # Safety
    /// As for [`Self::post_sends`].
    unsafe fn post_packed(
        &mut self,
        bytes: usize,
        unit: *mut u8,
        _needs_barrier: bool,
    ) -> Result<(), String> {
        // SAFETY: passed on to the caller.
        unsafe { self.post_sends(Lane::Bulk, bytes, &[unit]) }
    }

    /// Posts a chain of at most [`MAX_CHAIN`] receives, each of one unit.
    ///
    /// # Safety
    /// Each unit lies in the cable's arena, and is left alone until it completes.
    unsafe fn post_receives(
        &mut self,
        lane: Lane,
        unit_bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String>;

    /// Collects completions.
    fn poll(&mut self) -> Result<Completed, String>;

    /// Called just before they are dropped, if nothing is left posted. Otherwise, queues that may
    /// still touch the arena or the pool must keep that [`Memory`] alive themselves.
    fn release(&mut self) {}
}

/// Where a cable keeps its rings: [`Geometry::arena_bytes`] of `memory`, from `offset`.
#[derive(Clone, Debug)]
pub struct Arena {
    /// The memory, which cables on one device share.
    pub memory: Arc<Memory>,
    /// A multiple of [`FRAME_BYTES`].
    pub offset: usize,
}

/// Random numbers that mark one connection's trailers. One end's `ours` is the other's `theirs`.
#[derive(Clone, Copy, Debug)]
pub struct Keys {
    /// Marks what this end sends.
    pub ours: u64,
    /// Marks what this end receives.
    pub theirs: u64,
}

/// One end of a cable.
pub struct Cable<Q: Queues> {
    queues: Q,
    inbound: Inbound,
    outbound: Outbound,
    /// The segments posted up to the last keep-alive.
    kept_alive_segments: u64,
    closing: bool,
    fault: Option<String>,
    _arena: Arena,
}

// SAFETY: the raw pointers inside lead only into the arena and the pool, which the cable keeps alive
// and which belong to no thread.
unsafe impl<Q: Queues> Send for Cable<Q> {}

impl<Q: Queues> Cable<Q> {
    /// Makes one end and posts its receives. Both ends take the same geometry, and neither may be
    /// used until both are made.
    ///
    /// # Safety
    /// Nothing else uses this cable's part of the arena, and the cables of one pool are made and
    /// used by one thread at a time.
    pub unsafe fn new(
        queues: Q,
        geometry: Geometry,
        arena: Arena,
        pool: Arc<SendPool>,
        keys: Keys,
    ) -> Result<Self, String> {
        geometry.check()?;
        let rings = geometry.carve(&arena)?;
        let mut cable = Self {
            queues,
            inbound: Inbound::new(&geometry, &rings, scramble(keys.theirs)),
            outbound: Outbound::new(&geometry, &rings, pool, scramble(keys.ours))?,
            kept_alive_segments: 0,
            closing: false,
            fault: None,
            _arena: arena,
        };
        cable.inbound.repost(&mut cable.queues, true)?;
        cable.inbound.told();
        Ok(cable)
    }

    /// Runs a step that calls into the device, unless the cable is broken; an error breaks it.
    #[inline]
    fn guarded<T: Default>(&mut self, step: impl FnOnce(&mut Self) -> Result<T, String>) -> T {
        if self.fault.is_some() {
            return T::default();
        }
        step(self).unwrap_or_else(|cause| {
            self.fault = Some(cause);
            T::default()
        })
    }

    /// Takes in completions, and says whether there were any.
    fn reap(&mut self) -> Result<bool, String> {
        let completed = self.queues.poll()?;
        if completed == Completed::default() {
            return Ok(false);
        }
        self.outbound.on_completed(completed.sends)?;
        self.inbound.on_completed(completed.receives)?;
        while let Some(flow_control) = self.inbound.read_frames(self.closing)? {
            self.outbound.on_flow_control(&flow_control);
        }
        while let Some(flow_control) = self.inbound.read_packed(self.closing)? {
            self.outbound.on_flow_control(&flow_control);
        }
        self.outbound.free_slots();
        // A trailer must count the padding, so that the peer knows it to be nobody's.
        if self.outbound.is_draining() && !self.closing && self.outbound.pad(&mut self.queues)? {
            self.inbound.urge();
        }
        Ok(true)
    }

    /// Posts what is left of a message, if any is.
    #[inline]
    fn push(&mut self) -> Result<(), String> {
        if self
            .outbound
            .push(&mut self.queues, || self.inbound.flow_control())?
        {
            self.inbound.told();
        }
        Ok(())
    }

    /// Reposts receives, moves sending along, and tells the peer what it cannot wait for.
    fn tend(&mut self) -> Result<(), String> {
        let pressing = self.inbound.pressing();
        self.inbound.repost(&mut self.queues, pressing)?;
        self.push()?;
        if self.inbound.must_tell() {
            let (flow_control, grants) =
                (self.inbound.flow_control(), self.inbound.grants_frames());
            if self.outbound.tell(&mut self.queues, flow_control, grants)? {
                self.inbound.told();
            }
        }
        Ok(())
    }

    fn send_probe(&mut self, with_probe_segment: bool) {
        if self.closing {
            return;
        }
        self.guarded(|cable| {
            cable.inbound.repost(&mut cable.queues, true)?;
            let flow_control = cable.inbound.flow_control();
            if cable
                .outbound
                .probe(&mut cable.queues, flow_control, with_probe_segment)?
            {
                cable.inbound.told();
            }
            Ok(())
        });
    }

    fn send_padding(&mut self) -> Result<(), String> {
        let (flow_control, awaits_segments) =
            (self.inbound.flow_control(), self.inbound.awaits_segments());
        self.outbound
            .fill(&mut self.queues, flow_control, awaits_segments)
    }

    fn is_open(&self) -> bool {
        !self.closing && self.fault.is_none()
    }
}

impl<Q: Queues> Link for Cable<Q> {
    fn reserve(&mut self, len: usize) -> Option<NonNull<u8>> {
        self.is_open().then(|| self.outbound.reserve(len))?
    }

    unsafe fn send(&mut self, header: &RawHeader, payload: Payload) {
        // The message is kept even if the cable has just broken, so that it can be handed back.
        // SAFETY: the caller has reserved room, and vouches for the payload.
        unsafe { (self.outbound).accept(header, payload, self.inbound.flow_control()) };
        if !payload.more {
            self.post();
        }
    }

    #[inline]
    fn post(&mut self) {
        if !self.closing {
            self.guarded(Self::push);
        }
    }

    fn poll_into(&mut self, place: &mut Arrival) -> bool {
        self.guarded(|cable| {
            if cable.closing {
                while cable.reap()? {}
                cable.inbound.discard();
                return cable.send_padding().map(|()| false);
            }
            while cable.inbound.next_message(place).is_none() {
                if !cable.reap()? {
                    return cable.tend().map(|()| false);
                }
            }
            Ok(true)
        })
    }

    fn release(&mut self) {
        self.inbound.release();
        // Receives are normally reposted by an idle poll, but a busy receiver never has one.
        if !self.closing && (self.inbound.is_overdue() || self.inbound.pressing()) {
            self.guarded(Self::tend);
        }
    }

    fn is_nearly_full(&self) -> bool {
        self.is_open() && self.inbound.is_nearly_full()
    }

    fn flush(&mut self) {
        if !self.closing {
            self.inbound.hurry();
            self.guarded(Self::tend);
        }
    }

    fn backed_up(&self) -> bool {
        self.is_open() && self.outbound.is_part_way()
    }

    fn settled(&self) -> bool {
        self.outbound.settled()
    }

    fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    fn lossy(&mut self) -> Option<&mut dyn Lossy> {
        Some(self)
    }
}

impl<Q: Queues> Lossy for Cable<Q> {
    fn waiting(&self) -> bool {
        self.outbound.unacknowledged()
            || self.is_open() && (self.outbound.lacks_room() || self.outbound.is_draining())
    }

    fn delivered(&self) -> u64 {
        self.outbound.delivered()
    }

    fn ack_range(&self) -> AckRange {
        self.inbound.flow_control().run
    }

    fn on_ack_range(&mut self, ack_range: AckRange) {
        self.outbound.on_ack_range(ack_range);
        self.outbound.free_slots();
    }

    fn probe(&mut self) {
        self.send_probe(true);
    }

    fn keep_alive(&mut self) {
        self.send_probe(self.outbound.segments_posted() == self.kept_alive_segments);
        self.kept_alive_segments = self.outbound.segments_posted();
    }

    fn give_up(&mut self) {
        self.outbound.give_up();
    }

    fn take_lost(&mut self) -> Option<(RawHeader, Vec<u8>)> {
        self.outbound.take_lost()
    }

    fn reject(&mut self) {
        self.inbound.reject();
    }

    fn retire(&mut self) {
        self.fault
            .get_or_insert_with(|| "the cable was taken out of use".into());
        self.give_up();
    }

    fn drain(&mut self) -> Remaining {
        if !std::mem::replace(&mut self.closing, true) {
            self.guarded(|cable| cable.inbound.restore_closing_credit(&mut cable.queues));
        }
        let FlowControl { limits, mode, .. } = self.inbound.flow_control();
        [limits[0], limits[1], mode.0.into()]
    }

    fn is_peer_closing(&self) -> bool {
        self.outbound.is_peer_closing()
    }

    fn fill(&mut self, remaining: Remaining) {
        if self.closing {
            self.guarded(|cable| {
                cable.outbound.fill_to(remaining);
                cable.send_padding()
            });
        }
    }

    fn emptied(&self) -> bool {
        self.fault.is_none() && self.outbound.filled() && self.inbound.emptied()
    }
}

impl<Q: Queues> Drop for Cable<Q> {
    fn drop(&mut self) {
        if self.emptied() {
            self.queues.release();
        }
    }
}
