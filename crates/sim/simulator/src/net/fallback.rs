//! A TCP connection: reliable, with a kernel buffer that fills and a link's own buffer behind it.

use std::collections::VecDeque;
use std::ptr::NonNull;

use boltmesh_engine::link::{Arrival, Link, MAX_MESSAGE_BYTES, Payload, RawHeader};
use boltmesh_schedule::Costs;

use super::{Net, State};
use crate::Ns;

/// What the kernel takes before the receiver reads, and what the receiver reads before it releases.
const BUFFER_BYTES: usize = 2 * MAX_MESSAGE_BYTES;

type Message = (RawHeader, Vec<u8>);

fn weight(payload: &[u8]) -> usize {
    payload.len() + 64
}

/// One direction of a connection.
#[derive(Default)]
pub(crate) struct Pipe {
    from: usize,
    to: usize,
    messages: VecDeque<(Ns, Message)>,
    bytes: usize,
    busy_until: Ns,
    /// When the receiver can see that the sender has gone.
    ended_at: Option<Ns>,
}

/// One end of a connection: it sends on `pipe`, and receives from `pipe ^ 1`.
pub(crate) struct Fallback {
    net: Net,
    pipe: usize,
    slot: Vec<u8>,
    unsent: Option<Message>,
    held: VecDeque<Vec<u8>>,
    held_bytes: usize,
    ended: bool,
}

impl Fallback {
    /// The ends that belong to ranks `a` and `b`.
    pub fn pair(net: &Net, a: usize, b: usize) -> [Self; 2] {
        [(a, b), (b, a)].map(|(from, to)| {
            let pipes = &mut net.lock().pipes;
            pipes.push(Pipe {
                from,
                to,
                ..Pipe::default()
            });
            Self {
                net: net.clone(),
                pipe: pipes.len() - 1,
                slot: Vec::new(),
                unsent: None,
                held: VecDeque::new(),
                held_bytes: 0,
                ended: false,
            }
        })
    }
}

impl Link for Fallback {
    fn reserve(&mut self, len: usize) -> Option<NonNull<u8>> {
        if self.ended || self.unsent.is_some() {
            return None;
        }
        self.slot.resize(len, 0);
        NonNull::new(self.slot.as_mut_ptr())
    }

    unsafe fn send(&mut self, header: &RawHeader, payload: Payload) {
        let mut bytes = std::mem::take(&mut self.slot);
        // SAFETY: the slot was reserved for this length, and the payload is readable.
        unsafe { bytes.as_mut_ptr().copy_from(payload.start, payload.len) };
        let mut net = self.net.lock();
        if !bytes.is_empty() {
            net.left_cables_at = net.left_cables_at.or(Some(net.time.now));
        }
        drop(net);
        self.unsent = Some((*header, bytes));
        self.flush();
    }

    fn poll_into(&mut self, place: &mut Arrival) -> bool {
        self.flush();
        let State { time, pipes, .. } = &mut *self.net.lock();
        let pipe = &mut pipes[self.pipe ^ 1];
        self.ended = pipe.messages.is_empty() && pipe.ended_at.is_some_and(|at| at <= time.now);
        let readable = |(at, _): &mut (Ns, _)| *at <= time.now && self.held_bytes < BUFFER_BYTES;
        let Some((_, (header, payload))) = pipe.messages.pop_front_if(readable) else {
            return false;
        };
        if pipe.bytes >= BUFFER_BYTES {
            time.nudge(pipe.from, time.now);
        }
        time.note(self.pipe as u64);
        pipe.bytes -= weight(&payload);
        self.held_bytes += weight(&payload);
        *place = Arrival::whole(header, payload.as_ptr(), payload.len());
        self.held.push_back(payload);
        true
    }

    fn release(&mut self) {
        let payload = self.held.pop_front().expect("it was polled");
        self.held_bytes -= weight(&payload);
    }

    fn is_nearly_full(&self) -> bool {
        self.held_bytes >= BUFFER_BYTES
    }

    fn flush(&mut self) {
        if self.unsent.is_none() {
            return;
        }
        let net = &mut *self.net.lock();
        let departure = net.departure(net.pipes[self.pipe].from, net.pipes[self.pipe].to);
        let State { time, pipes, .. } = net;
        let (pipe, costs) = (&mut pipes[self.pipe], Costs::TCP);
        if let Some(message) = self.unsent.take_if(|_| pipe.bytes < BUFFER_BYTES) {
            let bytes = weight(&message.1);
            pipe.bytes += bytes;
            pipe.busy_until = pipe.busy_until.max(departure)
                + costs.request_ns
                + bytes as u64 * 1000 / costs.bandwidth_bytes_per_us;
            let at = pipe.busy_until + costs.latency_ns;
            pipe.messages.push_back((at, message));
            time.note(bytes as u64);
            time.nudge(pipe.to, at);
        }
    }

    fn backed_up(&self) -> bool {
        self.unsent.is_some() && !self.ended
    }

    fn settled(&self) -> bool {
        self.unsent.is_none()
    }

    fn fault(&self) -> Option<&str> {
        self.ended.then_some("the peer closed the connection")
    }
}

impl Drop for Fallback {
    fn drop(&mut self) {
        let net = &mut *self.net.lock();
        let departure = net.departure(net.pipes[self.pipe].from, net.pipes[self.pipe].to);
        net.pipes[self.pipe].ended_at = Some(departure + Costs::TCP.latency_ns);
    }
}
