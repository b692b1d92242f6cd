//! One link of a channel, and the messages that still lie in it.

use std::collections::VecDeque;
use std::fmt;

use super::health::LinkHealth;
use crate::link::Link;
use crate::router::Packet;

/// A way by which bytes reach a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Path {
    /// The cable on this device of ours.
    Cable(String),
    /// Shared memory.
    SharedMemory,
    /// A TCP connection of its own.
    Tcp,
    /// The control plane's TCP connections, through rank 0 if there is no direct one.
    Control,
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cable(device) => device,
            Self::SharedMemory => "shm",
            Self::Tcp => "tcp",
            Self::Control => "tcp-control",
        })
    }
}

/// The payload bytes that this rank has sent to one peer by one path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Traffic {
    /// The rank of the job that is sent to.
    pub peer: usize,
    /// The path.
    pub path: Path,
    /// The bytes.
    pub bytes: u64,
    /// How many of them were on their way between two ranks that share no cable.
    pub forwarded_bytes: u64,
}

pub(super) struct Route {
    pub path: Path,
    /// `None` once it is closed or lost.
    pub link: Option<Box<dyn Link>>,
    /// Whether new messages may go this way.
    pub usable: bool,
    /// Whether a waiting call polls it. An idle fallback is left to the ticks, as it costs a system call.
    pub listened: bool,
    pub sent_bytes: u64,
    pub forwarded_bytes: u64,
    /// Whether the latest message was the router's.
    pub relayed_last: bool,
    /// What striping evens out.
    pub load_bytes: u64,
    pub health: LinkHealth,
    /// On a cable: the datagrams that wait for room.
    pub datagrams: VecDeque<Packet>,
    /// On TCP in a job with cables: messages are kept, so that cables can stand in if the network fails.
    pub keeps_copies: bool,
    /// The stream and sequence number of each unreleased message, or `None` if it is done with.
    held: VecDeque<Option<(usize, u32)>>,
    released: u64,
}

impl Route {
    pub fn new(path: Path, link: Box<dyn Link>, listened: bool) -> Self {
        Self {
            path,
            link: Some(link),
            usable: true,
            listened,
            sent_bytes: 0,
            forwarded_bytes: 0,
            relayed_last: false,
            load_bytes: 0,
            health: LinkHealth::default(),
            datagrams: VecDeque::new(),
            keeps_copies: false,
            held: VecDeque::with_capacity(16),
            released: 0,
        }
    }

    #[inline]
    pub fn holds_nothing(&self) -> bool {
        self.held.is_empty()
    }

    /// The ticket of the next message to be held.
    #[inline]
    pub fn next_ticket(&self) -> u64 {
        self.released + self.held.len() as u64
    }

    #[inline]
    pub fn hold(&mut self, stream: usize, sequence: u32) {
        self.held.push_back(Some((stream, sequence)));
    }

    /// Is done at once with the message that was just polled.
    pub fn discard(&mut self) {
        self.held.push_back(None);
        self.release_done();
    }

    /// Is done with one message. The link gets its slots back in order.
    #[inline]
    pub fn finish(&mut self, ticket: u64) {
        self.held[(ticket - self.released) as usize] = None;
        self.release_done();
    }

    /// Is done with every message, once `save` has seen each.
    pub fn vacate(&mut self, mut save: impl FnMut(usize, u32)) {
        for (stream, sequence) in self.held.iter_mut().filter_map(Option::take) {
            save(stream, sequence);
        }
        self.release_done();
    }

    #[inline]
    fn release_done(&mut self) {
        while let Some(None) = self.held.front() {
            self.held.pop_front();
            self.released += 1;
            if let Some(link) = &mut self.link {
                link.release();
            }
        }
    }
}
