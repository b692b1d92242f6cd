//! Takes many callers through the handshake at once, so that none can hold up another.

use std::io::ErrorKind;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use socket2::SockRef;

use crate::REPLY_TIMEOUT;
use crate::handshake::{Answer, Failure, Key, WIRE_VERSION};
use crate::message::{Reply, Request};
use crate::wire::{self, Wire};

/// The most callers in the handshake at once: twice what the largest job needs.
pub const MAX_CALLERS: usize = 256;
/// New callers in one step; few enough that each is heard before it can be pushed out.
const ACCEPTS_PER_STEP: usize = 32;
/// The most last replies being written at once.
const MAX_LEAVING: usize = 8;

pub struct Acceptor {
    listeners: Vec<TcpListener>,
    key: Key,
    /// Oldest first, each with its deadline.
    callers: Vec<(Answer, Instant)>,
    leaving: Vec<(Wire, Instant)>,
    /// Set while accepting fails, which would otherwise wake `wait` at once.
    resume_at: Option<Instant>,
    /// The last boltmesh process to be turned away, which may be a rank that is missed later.
    pub turned_away: Option<String>,
}

impl Acceptor {
    pub fn new(listeners: Vec<TcpListener>, key: Key) -> Self {
        Self {
            listeners,
            key,
            callers: Vec::new(),
            leaving: Vec::new(),
            resume_at: None,
            turned_away: None,
        }
    }

    /// Does what can be done without waiting. Returns the callers that have proved the secret.
    pub fn step(&mut self) -> Vec<(Request, Answer)> {
        let now = Instant::now();
        self.accept(now);
        self.leaving
            .retain_mut(|(wire, deadline)| !wire.flush() && now < *deadline);
        let mut proved = Vec::new();
        for (mut caller, deadline) in std::mem::take(&mut self.callers) {
            match caller.step(self.key) {
                Ok(Some(request)) => proved.push((request, caller)),
                Ok(None) if now < deadline => self.callers.push((caller, deadline)),
                Err(Failure::Secret) => self.remember(&caller, "had another secret"),
                Err(Failure::Version(version)) => {
                    let why = format!("spoke wire version {version}, not {WIRE_VERSION}");
                    self.remember(&caller, &why);
                }
                Ok(None) | Err(_) => {}
            }
        }
        while self.callers.len() > MAX_CALLERS {
            self.push_one_out();
        }
        proved
    }

    fn remember(&mut self, caller: &Answer, why: &str) {
        let from = caller.wire.stream().peer_addr();
        let from = from.map_or(String::new(), |from| format!(" from {}", from.ip()));
        self.turned_away = Some(format!("a caller{from} {why}"));
    }

    /// Silent callers go first. A rank that is pushed out calls again.
    fn push_one_out(&mut self) {
        if !self.callers.is_empty() {
            let older = &self.callers[..self.callers.len().div_ceil(2)];
            let silent = older.iter().position(|(caller, _)| !caller.greeted());
            self.callers.remove(silent.unwrap_or(0));
        }
    }

    fn accept(&mut self, now: Instant) {
        self.resume_at = None;
        for listener in &self.listeners {
            for _ in 0..ACCEPTS_PER_STEP {
                match SockRef::from(listener).accept() {
                    Ok((socket, _)) => {
                        let caller = Wire::new(socket.into()).map(Answer::new);
                        self.callers
                            .extend(caller.map(|c| (c, now + REPLY_TIMEOUT)));
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    // A caller that has already left; macOS may call that invalid.
                    Err(error)
                        if matches!(
                            error.kind(),
                            ErrorKind::ConnectionAborted | ErrorKind::InvalidInput
                        ) => {}
                    Err(_) => {
                        self.resume_at = Some(now + Duration::from_millis(20));
                        break;
                    }
                }
            }
        }
        if self.resume_at.is_some() {
            self.push_one_out();
        }
    }

    /// Gives a caller its reply, and hangs up when that is written.
    pub fn dismiss(&mut self, caller: Answer, reply: &Reply) {
        let mut wire = caller.reply(reply);
        if !wire.flush() {
            if self.leaving.len() == MAX_LEAVING {
                self.leaving.remove(0);
            }
            self.leaving.push((wire, Instant::now() + REPLY_TIMEOUT));
        }
    }

    /// Sleeps until there is something to step, one of `others` is ready, or the deadline comes.
    pub fn wait<'a>(&'a self, mut others: Vec<PollFd<'a>>, deadline: Option<Instant>) {
        if self.resume_at.is_none() {
            others.extend(self.listeners.iter().map(|l| PollFd::new(l, PollFlags::IN)));
        }
        others.extend(self.callers.iter().map(|(c, _)| c.wire.interest()));
        let leaving = self.leaving.iter();
        others.extend(leaving.map(|(wire, _)| PollFd::new(wire.stream(), PollFlags::OUT)));
        let deadlines = [
            deadline,
            self.resume_at,
            self.callers.first().map(|caller| caller.1),
            self.leaving.first().map(|wire| wire.1),
        ];
        wire::wait(others, deadlines.into_iter().flatten().min());
    }
}
