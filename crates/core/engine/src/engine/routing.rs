//! Keeps the router up with the ranks and cables that are left, and says when it needs a thread.

use super::Engine;
use crate::control::Control;
use crate::header::Envelope;
use crate::rank::WorldRank;

impl Engine {
    /// Whether other ranks' messages have lately passed through this one, or its own are queued.
    /// Some thread should then keep stepping, whatever the program does.
    pub fn is_forwarding(&self) -> bool {
        self.ending.is_none() && self.machine.router.is_awake()
    }

    /// Whether [forwarding](Self::is_forwarding) has begun since the last call.
    pub fn take_wake(&mut self) -> bool {
        std::mem::take(&mut self.machine.outbox.wake) && self.is_forwarding()
    }

    /// Grows whenever a forwarded message is sent on its way.
    pub fn forwarded_messages(&self) -> u64 {
        self.machine.router.forwarded_messages()
    }

    /// Whether a rank neither passes messages on nor wants any.
    pub(super) fn has_departed(&self, rank: WorldRank) -> bool {
        let peer = &self.peers[rank];
        peer.leaving.is_some() || peer.parted_at.is_some() || peer.gone_at.is_some()
    }

    /// Whether a forwarded message of this rank's may not have reached a rank that is still here.
    pub(super) fn has_unacked(&self) -> bool {
        let unacked = |rank| !self.has_departed(rank) && self.machine.channels[rank].has_unacked();
        self.others().any(unacked)
    }

    /// Whether this rank holds a forwarded message that its receiver may still need from it.
    pub(super) fn has_forwarded_under_way(&self) -> bool {
        self.machine.router.holds_packets() || self.has_unacked()
    }

    pub(super) fn ask_after_forwarded(&mut self) {
        for rank in self.others() {
            if !self.has_departed(rank) {
                self.machine.channels[rank].ask_streams(&mut self.machine.outbox);
            }
        }
    }

    /// Routes round the ranks that have departed, and the cables that this rank has lost.
    pub(super) fn follow_routes(&mut self) {
        let own = self.settings.rank;
        let mut departed = 0;
        for peer in self.others() {
            departed |= u64::from(self.has_departed(peer)) << peer.0;
            if self.machine.channels[peer].has_lost_its_cables() && self.cut([own, peer]) {
                self.tell_all(&Control::LinkDown { peer });
            }
        }
        let Some(stranded) = self.machine.router.avoid(departed) else {
            return;
        };
        self.machine.reroute();
        for Envelope { from, to } in stranded {
            if from == own {
                self.on_stranded(to);
            } else {
                self.machine.outbox.tell(from, Control::Stranded { to });
            }
        }
    }

    fn cut(&mut self, pair: [WorldRank; 2]) -> bool {
        let is_news = self.machine.router.cut(pair);
        if is_news {
            self.machine.reroute();
        }
        is_news
    }

    pub(super) fn on_link_down(&mut self, from: WorldRank, peer: WorldRank) {
        // Of our own cables we learn first hand.
        if self.is_other(peer) {
            self.cut([from, peer]);
        }
    }

    pub(super) fn on_stranded(&mut self, to: WorldRank) {
        if self.is_other(to) && !self.has_departed(to) && self.failure().is_none() {
            self.machine.channels[to].on_stranded(&mut self.machine.outbox);
        }
    }
}
