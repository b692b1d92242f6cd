//! The control connections to all ranks. A pair with no connection of its own goes through rank 0.

use std::collections::HashMap;
use std::io;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::connection::{Connection, Frame, is_network_fault};

/// How long the last frames have to get out, and the other ends to hang up too.
const HANG_UP: Duration = Duration::from_millis(300);

pub(super) enum Event {
    Message(usize, Vec<u8>),
    Gone(usize),
    /// The connection has ended by a fault of the network, so the rank may still be there.
    Unreachable(usize),
}

pub(super) struct ControlMesh {
    pub rank: usize,
    /// `None` for this rank, for one that has gone, and for one that is relayed.
    lines: Vec<Option<Connection>>,
    relayed: Vec<bool>,
    /// On rank 0: when each pair's last frame was passed on.
    passed: HashMap<(usize, usize), Instant>,
}

impl ControlMesh {
    pub fn new(rank: usize, peers: Vec<Option<TcpStream>>) -> io::Result<Self> {
        let relayed = peers.iter().enumerate();
        let relayed = relayed.map(|(peer, stream)| peer != rank && stream.is_none());
        Ok(Self {
            rank,
            relayed: relayed.collect(),
            lines: (peers.into_iter())
                .map(|stream| stream.map(Connection::new).transpose())
                .collect::<io::Result<_>>()?,
            passed: HashMap::new(),
        })
    }

    pub fn send(&mut self, to: usize, body: &[u8]) {
        let via = if self.relayed[to] { 0 } else { to };
        if let Some(line) = &mut self.lines[via] {
            line.queue(self.rank, to, body);
        }
    }

    pub fn flush(&mut self) {
        self.lines.iter_mut().flatten().for_each(Connection::flush);
    }

    /// Waits up to `pause` for anything to happen, `wakeups` included, and moves what can be moved.
    pub fn exchange(&mut self, wakeups: Option<&UnixStream>, pause: Duration) -> Vec<Event> {
        let mut events = Vec::new();
        for peer in self.wait(wakeups, pause) {
            let line = self.lines[peer].as_mut().expect("it was polled");
            let mut frames = Vec::new();
            let outcome = line.read(&mut frames);
            for frame in frames {
                self.route(peer, frame, &mut events);
            }
            if let Err(error) = outcome {
                self.drop_line(peer, is_network_fault(&error), &mut events);
            }
        }
        self.flush();
        events
    }

    /// Returns the ranks whose lines have something to read.
    fn wait(&self, wakeups: Option<&UnixStream>, pause: Duration) -> Vec<usize> {
        let lines = self.lines.iter().enumerate();
        let (peers, mut polled): (Vec<_>, Vec<_>) = lines
            .filter_map(|(peer, line)| Some((peer, line.as_ref()?.wire.interest())))
            .unzip();
        polled.extend(wakeups.map(|wakeups| PollFd::new(wakeups, PollFlags::IN)));
        let pause = Timespec::try_from(pause).expect("pauses are short");
        // A signal only ends the wait early.
        let _ = poll(&mut polled, Some(&pause));
        let ready = peers.into_iter().zip(&polled);
        let ready = ready.filter(|(_, polled)| !(polled.revents() - PollFlags::OUT).is_empty());
        ready.map(|(peer, _)| peer).collect()
    }

    fn route(&mut self, peer: usize, Frame { from, to, body }: Frame, events: &mut Vec<Event>) {
        let through_rank_0 = peer == 0 && self.relayed.get(from) == Some(&true);
        if from != peer && !through_rank_0 {
            return;
        }
        if to == self.rank {
            // No control message is empty; an empty frame is rank 0 saying that `from` has gone.
            events.push(match body[..] {
                [] => Event::Gone(from),
                _ => Event::Message(from, body),
            });
        } else if let (0, Some(Some(line))) = (self.rank, self.lines.get_mut(to)) {
            line.queue(from, to, &body);
            self.passed.insert((from, to), Instant::now());
        }
    }

    fn drop_line(&mut self, peer: usize, is_unreachable: bool, events: &mut Vec<Event>) {
        self.lines[peer] = None;
        let event = match is_unreachable {
            true => Event::Unreachable,
            false => Event::Gone,
        };
        events.push(event(peer));
        for (other, line) in self.lines.iter_mut().enumerate() {
            if let (0, Some(line), false) = (self.rank, line, is_unreachable) {
                // Those with a line of their own to it ignore this.
                line.queue(peer, other, &[]);
            } else if peer == 0 && self.relayed[other] {
                events.push(event(other));
            }
        }
    }

    /// Whether two ranks that are still here have talked through this one `within` this time.
    pub fn is_relaying(&self, within: Duration) -> bool {
        self.passed.iter().any(|(&(from, to), at)| {
            self.lines[from].is_some() && self.lines[to].is_some() && at.elapsed() < within
        })
    }

    /// Ends every connection. Closing one with unread data would reset it, and lose our last frames.
    pub fn hang_up(&mut self) {
        let until = Instant::now() + HANG_UP;
        while self.lines.iter().any(Option::is_some) && Instant::now() < until {
            let lines = self.lines.iter_mut().flatten();
            lines.for_each(Connection::hang_up);
            self.exchange(None, HANG_UP / 10);
        }
        self.lines.fill_with(|| None);
    }
}
