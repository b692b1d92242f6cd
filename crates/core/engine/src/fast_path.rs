//! The fast path through a decode's all-reduce, whose program is two steps: send the input to every
//! peer, then add all inputs in rank order.
//!
//! It reads each message where its link has it, and the call never joins the engine's list. It
//! handles nothing unusual: at a full link, a stray message or a late peer it leaves the rest of the
//! same program to the executor.

use boltmesh_reduce::Kernel;
use boltmesh_schedule::{Place, Program, Source};

use crate::call::{Label, Signature};
use crate::channel::{DirectReceive, Received, Room};
use crate::executor::{Machine, Resume};
use crate::group::Member;
use crate::limits::BULK_BYTES;
use crate::link::{Payload, piece_at};
use crate::rank::{GroupRank, PerRank, WorldRank};

struct Peer {
    member: GroupRank,
    rank: WorldRank,
    stream: usize,
    room: Room,
    received: Received,
}

pub(crate) struct FastPath {
    own: GroupRank,
    /// From the next rank round, so that the ranks do not all send to one first.
    peers: Box<[Peer]>,
    /// The call that it is set up for, with its kernel and its bytes.
    call: Option<(Signature, Kernel, usize)>,
}

impl FastPath {
    pub fn new(members: &PerRank<Member, GroupRank>, own: GroupRank) -> Self {
        let peer = |member: GroupRank| Peer {
            member,
            rank: members[member].rank,
            stream: members[member].streams[0],
            room: Room::NO_LINK,
            received: Received::default(),
        };
        let others = (own.0 + 1..members.len()).chain(0..own.0);
        Self {
            own,
            peers: others.map(GroupRank).map(peer).collect(),
            call: None,
        }
    }

    #[inline]
    pub fn is_set_for(&self, signature: Signature) -> bool {
        self.call.is_some_and(|call| call.0 == signature)
    }

    /// Sets it up for a call, and says whether that call's program is one that it can run.
    pub fn set_for(&mut self, signature: Signature, kernel: Kernel, program: &Program) -> bool {
        let [send, add] = &program.steps[..] else {
            return false;
        };
        let input = Source::Local(Place::Input(0));
        let source = |member| match member == self.own.0 {
            true => input,
            false => Source::Peer(member),
        };
        let fits = program.rounds == 1
            && (1..BULK_BYTES as u64).contains(&add.bytes)
            && (send.bytes, send.store) == (add.bytes, None)
            && send.sources == [input]
            && send.sends.len() == self.peers.len()
            && (add.sources.iter().copied()).eq((0..=self.peers.len()).map(source))
            && add.store == Some(Place::Output(0))
            && add.sends.is_empty();
        if fits {
            self.call = Some((signature, kernel, add.bytes as usize));
        }
        fits
    }

    /// Runs the call that it is set for, giving up after `polls` have found nothing.
    ///
    /// # Safety
    /// The buffers are those of that call, and no other call is under way.
    #[inline]
    pub unsafe fn run(
        &mut self,
        number: u64,
        (input, output): (*const u8, *mut u8),
        polls: u32,
        machine: &mut Machine,
    ) -> Result<(), Resume> {
        let (signature, kernel, len) = self.call.expect("it is set for the call");
        let label = (number as u32, signature);
        for peer in &mut self.peers {
            let room = machine.channels[peer.rank].reserve(peer.stream, len);
            peer.room = room.ok_or(Resume::default())?;
        }
        // SAFETY: the input is `len` bytes long.
        let crc = unsafe { machine.crc(input, len) };
        let mut payload = Payload {
            start: input,
            len,
            id: machine.next_payload(),
            more: true,
        };
        let mut resume = Resume {
            step: 1,
            sent_to: 0,
        };
        for (index, peer) in self.peers.iter().enumerate() {
            payload.more = index + 1 < self.peers.len();
            let (channel, outbox) = (&mut machine.channels[peer.rank], &mut machine.outbox);
            // SAFETY: since the rooms were reserved, only this payload has been sent.
            unsafe { channel.send(peer.stream, peer.room, label, payload, crc, outbox) };
            machine.note_backlog(peer.rank);
            resume.sent_to |= peer.rank.bit();
        }
        for peer in self.peers.iter().rev().skip(1) {
            machine.post(peer.rank, peer.room);
        }
        if machine.has_backlog() || !self.receive_all((label, len), polls, machine) {
            return Err(resume);
        }
        let inputs = &mut machine.inputs[..=self.peers.len()];
        let mut done = 0;
        while done < len {
            let mut run = len - done;
            inputs[self.own.0] = input.wrapping_add(done);
            for peer in &self.peers {
                let piece = piece_at(&peer.received.arrival.pieces, done);
                (inputs[peer.member.0], run) = (piece.start, run.min(piece.len));
            }
            // SAFETY: the output is the input or apart from it, and pieces part between elements.
            unsafe { kernel(output.add(done), inputs, run) };
            done += run;
        }
        for peer in &self.peers {
            machine.channels[peer.rank].consume_received(peer.stream, &peer.received);
        }
        Ok(())
    }

    /// Receives every peer's message, or none: those that have come then go to their inboxes.
    #[inline]
    fn receive_all(
        &mut self,
        wanted: (Label, usize),
        mut polls: u32,
        machine: &mut Machine,
    ) -> bool {
        let mut count = 0;
        while let Some(peer) = self.peers.get_mut(count) {
            let (channel, outbox) = (&mut machine.channels[peer.rank], &mut machine.outbox);
            match channel.receive_direct(peer.stream, wanted, &mut peer.received, outbox) {
                DirectReceive::Received => count += 1,
                DirectReceive::Nothing if polls > 0 => {
                    polls -= 1;
                    std::hint::spin_loop();
                }
                DirectReceive::Nothing | DirectReceive::Other => {
                    for peer in &self.peers[..count] {
                        machine.channels[peer.rank]
                            .keep_received(&peer.received, &mut machine.outbox);
                    }
                    return false;
                }
            }
        }
        true
    }
}
