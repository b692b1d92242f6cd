//! What the hardware would do in the background: move messages, lose them, and complete them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use boltmesh_fabric::{EarlySend, LongRecv, OnCut, Oversize};

use crate::{
    abi, breach,
    device::{Objects, Table},
    queue::{CompletionQueue, QueuePair, Work, frames},
};

/// The clock that all processes share. Reading it does not enter the kernel.
pub fn now_ns() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the pointer is to a `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Objects {
    /// Advances every queue pair that this process has on the device.
    pub fn progress(&mut self) {
        for qp in self.qps.iter_mut() {
            if let Some(peer) = &mut qp.peer {
                peer.mutual = peer.mutual || peer.slot.peer_qpn.load(Acquire) == qp.qpn;
                qp.transmit();
                qp.complete_sends(&mut self.cqs);
                qp.receive(&mut self.cqs);
            }
        }
    }
}

impl QueuePair {
    fn transmit(&mut self) {
        let Some(peer) = self
            .peer
            .as_ref()
            .filter(|_| self.sends_left < self.sends.work.len())
        else {
            return;
        };
        let (peer_slot, reader) = (peer.slot, peer.mutual.then_some(peer.slot));
        self.writer.rewind(reader);
        while let Some(mut work) = self.sends.work.get(self.sends_left).copied() {
            if self.port.cuts() != self.cuts {
                if self.port.settings().on_cut != OnCut::Lose {
                    return;
                }
                self.dead = true;
                self.send_offset = None;
            } else if !peer_slot.is_live() {
                return;
            }
            if work.status == abi::WC_SUCCESS && self.send_offset.is_none() {
                self.send_offset = self.launch(&mut work).then_some(0);
            }
            self.sends.work[self.sends_left] = work;
            if let Some(offset) = self
                .send_offset
                .as_mut()
                .filter(|_| work.status == abi::WC_SUCCESS)
            {
                // SAFETY: the status says that the buffer is registered memory.
                if !unsafe { self.writer.write(&work, offset, reader) } {
                    return;
                }
                self.sent += self.receives_for(&work);
                self.slot.sent.store(self.sent, Release);
                self.writer.publish();
                self.sends.work[self.sends_left].needs_receives = self.sent;
            }
            self.send_offset = None;
            self.sends_left += 1;
        }
    }

    /// Decides what becomes of a send whose turn has come: true if it goes on the wire.
    fn launch(&mut self, work: &mut Work) -> bool {
        let (port, settings) = (self.port, self.port.settings());
        let (counters, faults) = (&port.state().counters, &port.state().faults);
        let oversize = work.bytes > settings.max_message;
        if oversize && settings.oversize == Oversize::Error {
            self.slot.failed.store(1, Relaxed);
            work.status = abi::WC_LOC_LEN_ERR;
            return false;
        }
        let message = counters.messages.fetch_add(1, Relaxed) + 1;
        counters.sent_bytes.fetch_add(work.bytes.into(), Relaxed);

        self.check_idle();
        let lost =
            if self.dead || oversize || (self.born_dead && work.bytes > settings.dead_qp_passes) {
                self.slot.failed.store(1, Relaxed);
                true
            } else if self.early_losses > 0 {
                self.early_losses -= 1;
                true
            } else if faults.drops(message) {
                port.mark_troubled();
                true
            } else {
                self.lost_for_want_of_a_receive(work)
            };
        if lost {
            counters.lost.fetch_add(1, Relaxed);
            return false;
        }
        if let Some(offset) = faults.corrupts(message) {
            port.mark_troubled();
            work.damage = Some(offset);
        }
        if work.damage.is_some() {
            counters.corrupted.fetch_add(1, Relaxed);
        }
        true
    }

    /// Traffic either way keeps a queue pair alive. A dead one stops its clock, so its peer dies too.
    fn check_idle(&mut self) {
        let (Some(idle_ms), Some(peer)) = (self.port.settings().idle_ms, &self.peer) else {
            return;
        };
        let active_ns = self
            .slot
            .active_ns
            .load(Relaxed)
            .max(peer.slot.active_ns.load(Relaxed));
        let now_ns = now_ns();
        if now_ns.saturating_sub(active_ns) > u64::from(idle_ms) * 1_000_000 {
            self.dead = true;
            self.port.mark_troubled();
        } else if !self.dead {
            self.slot.active_ns.store(now_ns, Relaxed);
        }
    }

    fn receives_by_frame(&self) -> bool {
        self.port.settings().long_recv != LongRecv::Works
    }

    /// How many receives a send uses up.
    fn receives_for(&self, send: &Work) -> u64 {
        if self.receives_by_frame() {
            frames(send.bytes).into()
        } else {
            1
        }
    }

    fn lost_for_want_of_a_receive(&mut self, send: &Work) -> bool {
        if self.peer_has_posted(self.sent + self.receives_for(send)) {
            return false;
        }
        self.port.state().counters.early_sends.fetch_add(1, Relaxed);
        if self.port.settings().early_send == EarlySend::Lose {
            breach!(
                self.port,
                EarlySend,
                "a send found no receive posted; that direction is now dead"
            );
            self.dead = true;
        }
        self.dead
    }

    fn peer_has_posted(&mut self, receives: u64) -> bool {
        let Some(peer) = &mut self.peer else {
            return false;
        };
        if peer.recvs_posted < receives && peer.mutual {
            peer.recvs_posted = peer.slot.recvs_posted.load(Acquire);
        }
        peer.recvs_posted >= receives
    }

    /// A send that waits for its receive is already on the wire; only its completion is held back.
    fn complete_sends(&mut self, cqs: &mut Table<CompletionQueue>) {
        while self.sends_left > 0 && self.peer_has_posted(self.sends.work[0].needs_receives) {
            self.sends_left -= 1;
            if let (Some(work), Ok(cq)) = (self.sends.work.pop_front(), cqs.get(self.sends.cq)) {
                cq.complete(self, &work, abi::WC_SEND, work.bytes);
            }
        }
    }

    fn receive(&mut self, cqs: &mut Table<CompletionQueue>) {
        let Some(peer) = self.peer.as_mut().filter(|peer| peer.mutual) else {
            return;
        };
        if self.recvs.work.is_empty() || !peer.reader.refresh() {
            return;
        }
        let by_frame = self.receives_by_frame();
        while let (Some(peer), Some(work)) = (&mut self.peer, self.recvs.work.front_mut()) {
            let Some(piece) = peer.reader.peek() else {
                return;
            };
            let part = if by_frame {
                piece.frame()
            } else {
                0..piece.message_bytes
            };
            let bytes = part.end - part.start;
            if work.status == abi::WC_SUCCESS
                && (frames(bytes) != frames(work.bytes) || bytes > work.bytes)
            {
                // Nothing else can use up a receive whose own message the device would not carry.
                if peer.slot.failed.load(Relaxed) == 0 {
                    breach!(
                        self.port,
                        FrameMismatch,
                        "a send of {bytes} bytes met a receive of {}",
                        work.bytes
                    );
                }
                work.status = abi::WC_LOC_LEN_ERR;
            }
            let fits = work.status == abi::WC_SUCCESS;
            // SAFETY: the status says that the buffer is registered memory, and the part fits it.
            // The writer ends a piece with each frame where a receive takes only one.
            unsafe { peer.reader.consume(piece, fits.then_some(work), part.start) };
            if piece.end() == part.end
                && let (Some(mut work), Ok(cq)) =
                    (self.recvs.work.pop_front(), cqs.get(self.recvs.cq))
            {
                if fits && !piece.is_last() {
                    work.status = abi::WC_LOC_LEN_ERR;
                }
                cq.complete(self, &work, abi::WC_RECV, if fits { bytes } else { 0 });
            }
        }
    }
}
