//! Runs programs. Only this and [`crate::fast_path`] touch a caller's buffers.

use std::rc::Rc;

use boltmesh_reduce::Kernel;
use boltmesh_schedule::{MAX_MESSAGE_BYTES, MAX_RANKS, Place, Program, Source, Step};

use crate::call::{Label, Record, Request};
use crate::channel::{Channel, Room};
use crate::group::Group;
use crate::limits::{BULK_BYTES, STEP_BUDGET_BYTES};
use crate::link::{Payload, piece_at};
use crate::outbox::Outbox;
use crate::rank::{GroupRank, PerRank, WorldRank, ranks_in};
use crate::router::Router;

/// Threads that share out bulk copying and adding.
pub trait Workers: Send {
    /// Has the effect of `kernel(out, inputs, bytes)`, which may be run on any parts that start
    /// at multiples of 64 bytes.
    ///
    /// # Safety
    /// As for the kernel.
    unsafe fn run(&mut self, kernel: Kernel, out: *mut u8, inputs: &[*const u8], bytes: usize);
}

/// What all calls of a rank share.
pub(crate) struct Machine {
    pub channels: PerRank<Channel>,
    pub outbox: Outbox,
    pub router: Router,
    pub workers: Option<Box<dyn Workers>>,
    checksum: bool,
    payloads: u64,
    /// A bit for each channel that may have a backlog.
    backlog: u64,
    pub inputs: [*const u8; MAX_RANKS],
    rooms: Vec<Room>,
    /// For a result that goes to several peers and is not stored.
    staging: Vec<u8>,
}

impl Machine {
    pub fn new(channels: PerRank<Channel>, router: Router, checksum: bool) -> Self {
        Self {
            channels,
            router,
            outbox: Outbox::default(),
            workers: None,
            checksum,
            payloads: 0,
            backlog: 0,
            inputs: [std::ptr::null(); MAX_RANKS],
            rooms: Vec::with_capacity(MAX_RANKS),
            staging: vec![0; MAX_MESSAGE_BYTES],
        }
    }

    /// Pushes out what earlier steps could not.
    #[inline]
    pub fn pump(&mut self) {
        for peer in ranks_in(self.backlog) {
            self.channels[peer].pump(&mut self.payloads, &mut self.outbox);
            if !self.channels[peer].has_backlog() {
                self.backlog &= !peer.bit();
            }
        }
        if self.router.is_awake() || !self.outbox.packets.is_empty() {
            self.forward(self.router.is_awake());
        }
    }

    /// Moves forwarded messages on, and with `poll` looks on every cable for more. Returns whether
    /// any was for this rank.
    #[inline(never)]
    pub fn forward(&mut self, poll: bool) -> bool {
        let (channels, outbox) = (&mut self.channels, &mut self.outbox);
        let delivered = (self.router).run(poll, channels, &mut self.payloads, outbox);
        ranks_in(self.router.take_used_hops()).for_each(|hop| self.note_backlog(hop));
        delivered
    }

    /// Finds new routes, after the router has been told of a change.
    pub fn reroute(&mut self) {
        self.router.reroute(&mut self.channels, &mut self.outbox);
    }

    /// Sends the datagrams that the cables have room for.
    pub fn send_datagrams(&mut self) {
        for peer in self.channels.ranks() {
            self.channels[peer].send_datagrams(&mut self.payloads);
            self.note_backlog(peer);
        }
    }

    /// Lets a message go that was sent with [`Payload::more`].
    #[inline]
    pub fn post(&mut self, peer: WorldRank, room: Room) {
        if self.channels[peer].post(room) {
            self.note_backlog(peer);
        }
    }

    #[inline]
    pub fn note_backlog(&mut self, peer: WorldRank) {
        self.backlog |= u64::from(self.channels[peer].has_backlog()) << peer.0;
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.backlog != 0 || !self.outbox.packets.is_empty()
    }

    /// The id of a new payload.
    #[inline]
    pub fn next_payload(&mut self) -> u64 {
        self.payloads += 1;
        self.payloads
    }

    /// A payload's checksum, if the job wants them.
    ///
    /// # Safety
    /// The bytes are readable, and nothing writes them now.
    #[inline]
    pub unsafe fn crc(&self, start: *const u8, len: usize) -> Option<u32> {
        // SAFETY: passed on from the caller.
        let bytes = || unsafe { std::slice::from_raw_parts(start, len) };
        self.checksum.then(|| crc32fast::hash(bytes()))
    }
}

/// Why a call has stopped short of its end.
pub(crate) enum Halt {
    /// It has had its share of this step.
    Yielded,
    /// It needs this rank to send or to make room.
    Blocked(WorldRank),
    /// The next message from this rank belongs to another call.
    Mismatch(WorldRank, Label),
}

/// Where in its first round a program is taken up.
#[derive(Clone, Copy, Default)]
pub(crate) struct Resume {
    pub step: usize,
    /// A bit for each rank of the job that earlier steps have sent to.
    pub sent_to: u64,
}

/// One call on its way through its program.
pub(crate) struct Run {
    program: Rc<Program>,
    cursor: Cursor,
}

struct Cursor {
    round: u64,
    step: usize,
    input: *const u8,
    output: *mut u8,
    kernel: Option<Kernel>,
    label: Label,
    /// Which of a member's streams it uses.
    stream: usize,
    /// A bit for each rank of the job that it has sent to.
    sent_to: u64,
    /// Attempts in a row that found no room to send.
    refusals: u32,
}

/// One segment of a step.
#[derive(Clone, Copy)]
struct Segment {
    index: u64,
    offset: u64,
    len: usize,
}

impl Run {
    #[inline]
    pub fn new(request: &Request<'_>, record: &Record, program: Rc<Program>, at: Resume) -> Self {
        let kernel = |op| boltmesh_reduce::kernel(request.dtype, op);
        Self {
            program,
            cursor: Cursor {
                round: 0,
                step: at.step,
                input: request.input,
                output: request.output,
                kernel: request.op.map(kernel),
                label: (record.number as u32, record.signature.on_wire()),
                stream: record.signature.is_point_to_point().into(),
                sent_to: at.sent_to,
                refusals: 0,
            },
        }
    }

    /// Goes as far as it can without waiting, and adds what it has done to `work`.
    ///
    /// # Safety
    /// The request's buffers are valid, and no other collective of the group is part-way through.
    #[inline]
    pub unsafe fn advance(
        &mut self,
        group: &mut Group,
        machine: &mut Machine,
        work: &mut usize,
    ) -> Result<(), Halt> {
        let (program, at) = (&*self.program, &mut self.cursor);
        if group.scratch.len() < program.scratch_bytes {
            group.scratch = vec![0; program.scratch_bytes];
        }
        let budget = *work + STEP_BUDGET_BYTES;
        while at.round < program.rounds {
            while let Some(step) = program.steps.get(at.step) {
                if let Some(segment) = segment_in_round(step, at.round) {
                    if *work > budget {
                        return Err(Halt::Yielded);
                    }
                    let run = at.await_sources(step, segment, group, machine)?;
                    at.await_room(step, segment.len, group, machine)?;
                    // SAFETY: the buffers are valid, the sources are here, and there is room.
                    unsafe { at.execute(step, (segment, run), group, machine) };
                    *work += segment.len + 256;
                }
                at.step += 1;
            }
            at.step = 0;
            at.round += 1;
        }
        // Bytes left in a link's own buffer would wait for this rank's next call.
        let mut doubtful = ranks_in(machine.backlog & at.sent_to);
        let slow = doubtful.find(|&peer| machine.channels[peer].holds_up_calls());
        slow.map_or(Ok(()), |peer| Err(Halt::Blocked(peer)))
    }
}

#[inline]
fn segment_in_round(step: &Step, round: u64) -> Option<Segment> {
    let index = round.checked_sub(step.lag)?;
    let offset = index * step.segment_bytes as u64;
    (index == 0 || offset < step.bytes).then(|| Segment {
        index,
        offset,
        len: (step.bytes - offset).min(step.segment_bytes as u64) as usize,
    })
}

/// The kernel of a step with one source.
unsafe fn copy(out: *mut u8, inputs: &[*const u8], bytes: usize) {
    if inputs[0] != out {
        // SAFETY: a kernel's output is one of its inputs, or overlaps none.
        unsafe { out.copy_from_nonoverlapping(inputs[0], bytes) };
    }
}

impl Cursor {
    /// The rank that a program means by `member`, and our stream to it.
    #[inline]
    fn line(&self, group: &Group, member: usize) -> (WorldRank, usize) {
        let member = &group.members[GroupRank(member)];
        (member.rank, member.streams[self.stream])
    }

    /// Points `machine.inputs` at the start of every source, and returns how far all run on.
    #[inline]
    fn await_sources(
        &self,
        step: &Step,
        segment: Segment,
        group: &mut Group,
        machine: &mut Machine,
    ) -> Result<usize, Halt> {
        let mut run = segment.len;
        for (source, input) in step.sources.iter().zip(&mut machine.inputs) {
            *input = match *source {
                Source::Local(place) => self.address(place, step, segment, group),
                Source::Peer(member) => {
                    let (peer, stream) = self.line(group, member);
                    let message = machine.channels[peer].fetch(stream, &mut machine.outbox);
                    let message = message.ok_or(Halt::Blocked(peer))?;
                    if message.label != self.label || message.len != segment.len {
                        return Err(Halt::Mismatch(peer, message.label));
                    }
                    run = run.min(message.pieces[0].len);
                    message.pieces[0].start
                }
            };
        }
        Ok(run)
    }

    #[inline]
    fn await_room(
        &mut self,
        step: &Step,
        len: usize,
        group: &Group,
        machine: &mut Machine,
    ) -> Result<(), Halt> {
        machine.rooms.clear();
        for &member in &step.sends {
            let (peer, stream) = self.line(group, member);
            let Some(room) = machine.channels[peer].reserve(stream, len) else {
                self.seek_room(peer, machine);
                return Err(Halt::Blocked(peer));
            };
            machine.rooms.push(room);
        }
        self.refusals = 0;
        Ok(())
    }

    /// Looks for credit. If none comes, the ranks may all be sending into full links, or another
    /// peer's acknowledgement may hold the shared send memory: so it serves every channel.
    #[cold]
    fn seek_room(&mut self, peer: WorldRank, machine: &mut Machine) {
        self.refusals = self.refusals.wrapping_add(1);
        machine.channels[peer].poll_all(&mut machine.outbox);
        if self.refusals.is_multiple_of(16) {
            for channel in machine.channels.iter_mut() {
                channel.relieve(&mut machine.outbox);
            }
        }
    }

    #[inline]
    fn address(&self, place: Place, step: &Step, segment: Segment, group: &mut Group) -> *mut u8 {
        let (base, offset) = match place {
            Place::Input(start) => (self.input.cast_mut(), start + segment.offset),
            Place::Output(start) => (self.output, start + segment.offset),
            Place::Scratch { offset, slots } => {
                let slot = segment.index % slots;
                let offset = offset as u64 + slot * step.segment_bytes as u64;
                (group.scratch.as_mut_ptr(), offset)
            }
        };
        base.wrapping_add(offset as usize)
    }

    /// Moves `machine.inputs` on by `moved` to byte `done`, and returns how far all run on from there.
    fn next_run(
        &self,
        step: &Step,
        (moved, done): (usize, usize),
        group: &Group,
        machine: &mut Machine,
    ) -> usize {
        let mut run = usize::MAX;
        for (source, input) in step.sources.iter().zip(&mut machine.inputs) {
            *input = input.wrapping_add(moved);
            if let Source::Peer(member) = *source {
                let (peer, stream) = self.line(group, member);
                let message = machine.channels[peer].front(stream);
                let piece = piece_at(&message.expect("it was awaited").pieces, done);
                (*input, run) = (piece.start, run.min(piece.len));
            }
        }
        run
    }

    /// Computes the segment's result and returns where it lies, and where the first send reads it.
    #[inline]
    unsafe fn combine(
        &self,
        step: &Step,
        (segment, mut run): (Segment, usize),
        group: &mut Group,
        machine: &mut Machine,
    ) -> (*const u8, *const u8) {
        let len = segment.len;
        // A lone rank reduces its one input too, which makes NaN and bool canonical.
        let reduces = step.sources.len() > 1 || group.members.len() == 1;
        let kernel = self.kernel.filter(|_| reduces);
        let slot = machine.rooms.first().and_then(|room| room.slot);
        let slot = slot.map(|slot| slot.as_ptr());
        let out = match (step.store, slot) {
            (Some(place), _) => Some(self.address(place, step, segment, group)),
            (None, _) if kernel.is_none() && run == len => None,
            (None, Some(slot)) if step.sends.len() == 1 => Some(slot),
            (None, _) => Some(machine.staging.as_mut_ptr()),
        };
        let result = out.map_or(machine.inputs[0], <*mut u8>::cast_const);
        if let Some(out) = out {
            let kernel = kernel.unwrap_or(copy);
            let mut done = 0;
            loop {
                let (out, inputs) = (
                    out.wrapping_add(done),
                    &machine.inputs[..step.sources.len()],
                );
                // SAFETY: programs keep within their buffers, and store only over a whole source or
                // apart from all; pieces part between elements.
                unsafe {
                    match machine.workers.as_mut().filter(|_| run >= BULK_BYTES) {
                        Some(workers) => workers.run(kernel, out, inputs, run),
                        None => kernel(out, inputs, run),
                    }
                }
                done += run;
                if done == len {
                    break;
                }
                run = self.next_run(step, (run, done), group, machine);
            }
        }
        if let (Some(workers), Some(slot), true) = (&mut machine.workers, slot, len >= BULK_BYTES) {
            // SAFETY: the slot has room for the result, and is the result or apart from it.
            unsafe { workers.run(copy, slot, &[result], len) };
            return (result, slot);
        }
        (result, result)
    }

    #[inline]
    unsafe fn execute(
        &mut self,
        step: &Step,
        (segment, run): (Segment, usize),
        group: &mut Group,
        machine: &mut Machine,
    ) {
        let len = segment.len;
        let (result, mut start) = if len == 0 {
            (std::ptr::dangling(), std::ptr::dangling())
        } else {
            // SAFETY: passed on from the caller.
            unsafe { self.combine(step, (segment, run), group, machine) }
        };
        if !step.sends.is_empty() {
            // SAFETY: the result is `len` bytes long, and nothing writes it now.
            let crc = unsafe { machine.crc(result, len) };
            let id = machine.next_payload();
            for (index, &member) in step.sends.iter().enumerate() {
                let (peer, stream) = self.line(group, member);
                let more = index + 1 < step.sends.len();
                let (room, payload) = (
                    machine.rooms[index],
                    Payload {
                        start,
                        len,
                        id,
                        more,
                    },
                );
                let (channel, outbox) = (&mut machine.channels[peer], &mut machine.outbox);
                // SAFETY: since the rooms were reserved, only this payload has been sent.
                unsafe { channel.send(stream, room, self.label, payload, crc, outbox) };
                machine.note_backlog(peer);
                self.sent_to |= peer.bit();
                start = result;
            }
            for (index, &member) in step.sends.iter().enumerate().rev().skip(1) {
                machine.post(self.line(group, member).0, machine.rooms[index]);
            }
        }
        for source in &step.sources {
            if let Source::Peer(member) = *source {
                let (peer, stream) = self.line(group, member);
                machine.channels[peer].consume(stream);
                machine.note_backlog(peer);
                if len >= BULK_BYTES {
                    // Credit must flow back while this rank is the slower end.
                    machine.channels[peer].poll_all(&mut machine.outbox);
                }
            }
        }
        if len >= BULK_BYTES {
            machine.pump();
        }
    }
}
