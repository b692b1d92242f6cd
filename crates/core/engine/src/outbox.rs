//! What an engine has to say, until its owner or its router fetches it.

use std::collections::VecDeque;

use crate::control::Control;
use crate::rank::WorldRank;
use crate::router::Packet;

#[derive(Default)]
pub(crate) struct Outbox {
    pub controls: VecDeque<(WorldRank, Control)>,
    /// Control messages as they go over the network.
    pub segments: VecDeque<(WorldRank, Vec<u8>)>,
    /// The control segments that have come by cable, for any rank.
    pub datagrams: VecDeque<Packet>,
    pub warnings: VecDeque<String>,
    /// What the channels have for the router.
    pub packets: VecDeque<Packet>,
    /// Forwarding has begun, and needs a thread to step the engine.
    pub wake: bool,
    /// The first peer whose message broke the protocol, and how.
    pub corruption: Option<(WorldRank, &'static str)>,
}

impl Outbox {
    pub fn tell(&mut self, peer: WorldRank, control: Control) {
        self.controls.push_back((peer, control));
    }

    /// Warns unless `said` is set, and sets it.
    pub fn warn_once(&mut self, said: &mut bool, text: impl FnOnce() -> String) {
        if !std::mem::replace(said, true) {
            self.warnings.push_back(text());
        }
    }

    #[cold]
    pub fn corrupt(&mut self, peer: WorldRank, how: &'static str) {
        self.corruption.get_or_insert((peer, how));
    }
}
