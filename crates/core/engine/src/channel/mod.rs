//! Reliable messages to one peer over all the links to it, shared by all groups.

mod datagrams;
mod direct_receive;
mod forwarding;
mod health;
mod recovery;
mod route;
mod stream;

use std::collections::{BTreeMap, HashMap};
use std::ptr::NonNull;
use std::time::Duration;

use boltmesh_schedule::MAX_MESSAGE_BYTES;

use crate::call::Label;
use crate::control::Control;
use crate::header::{Envelope, Header, intact};
use crate::link::{Arrival, Link, Payload, RawHeader};
use crate::outbox::Outbox;
use crate::rank::WorldRank;
pub(crate) use direct_receive::{DirectReceive, Received};
use forwarding::Unacked;
use route::Route;
pub use route::{Path, Traffic};
pub(crate) use stream::Message;
use stream::{Admission, Home, Stream};

/// Room for one message.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    /// `None` for the router, for the control plane, and for a rank's messages to itself.
    route: Option<usize>,
    /// Where the payload may be written, to save a copy.
    pub slot: Option<NonNull<u8>>,
}

impl Room {
    pub const NO_LINK: Self = Self {
        route: None,
        slot: None,
    };
}

/// Bytes that go to one peer only. `next_id` is the rank's counter of payloads.
fn new_payload(bytes: &[u8], next_id: &mut u64) -> Payload {
    *next_id += 1;
    let (start, len, id) = (bytes.as_ptr(), bytes.len(), *next_id);
    Payload {
        start,
        len,
        id,
        more: false,
    }
}

#[derive(Default)]
pub(crate) struct Channel {
    rank: WorldRank,
    peer: WorldRank,
    /// The ranks in the job.
    ranks: usize,
    /// The cables in the pair's order, then the fallback, if there is one.
    routes: Vec<Route>,
    cables: usize,
    streams: Vec<Stream>,
    stream_index: HashMap<u64, usize>,
    last_stream: usize,
    /// Places in `streams` that are not in use.
    spare_streams: Vec<usize>,
    /// For each forgotten stream that had messages, the next place: a late copy may yet arrive.
    forgotten: HashMap<u64, u32>,
    /// Streams that owe credit, and have found no room to send it.
    owing: Vec<usize>,
    /// A link may hold bytes that only our polling moves on.
    backed_up: bool,
    /// Whether the peer takes more messages.
    open: bool,
    pub sent_messages: u64,
    pub received_messages: u64,
    control_bytes: u64,
    control_forwarded_bytes: u64,
    /// Whether other ranks forward what we send, so that the fallback is not used.
    forwarded: bool,
    /// By stream, the messages that may not have arrived and that no cable keeps.
    unacked: BTreeMap<u64, Unacked>,
    said_stranded: bool,
    /// Whether this rank has any cable.
    is_cabled: bool,
    /// Whether the network has failed between the two, so that no payload is trusted to it again.
    avoids_network: bool,
    used_connection: bool,
    /// Whether the user knows that traffic leaves the cables.
    said_fallback: bool,
    said_control: bool,
    fallback_arrivals: u64,
    fallback_heard: (u64, Duration),
}

impl Channel {
    /// `expect_cables` makes it warn when it first sends by anything else.
    pub fn new(rank: WorldRank, peer: WorldRank, ranks: usize, expect_cables: bool) -> Self {
        Self {
            rank,
            peer,
            ranks,
            owing: Vec::with_capacity(4),
            open: true,
            is_cabled: expect_cables,
            said_fallback: !expect_cables,
            ..Self::default()
        }
    }

    /// Cables come first, in the pair's order.
    pub fn attach(&mut self, path: Path, link: Box<dyn Link>) {
        assert_eq!(
            self.routes.len(),
            self.cables,
            "nothing follows the fallback"
        );
        let is_cable = matches!(path, Path::Cable(_));
        let is_first_choice = is_cable || self.cables == 0 && !self.forwarded;
        let mut route = Route::new(path, link, is_first_choice);
        route.keeps_copies = self.is_cabled && route.path == Path::Tcp;
        route.usable = !(self.forwarded || route.keeps_copies && self.avoids_network);
        self.routes.push(route);
        self.cables += usize::from(is_cable);
    }

    /// The index of a stream, which is made if it is new: a peer may use a group before we do.
    #[inline]
    pub fn stream(&mut self, id: u64) -> usize {
        self.known_stream(id).unwrap_or_else(|| self.add_stream(id))
    }

    #[inline]
    fn known_stream(&mut self, id: u64) -> Option<usize> {
        if self.streams.get(self.last_stream).map(|last| last.id) != Some(id) {
            self.last_stream = *self.stream_index.get(&id)?;
        }
        Some(self.last_stream)
    }

    #[cold]
    fn add_stream(&mut self, id: u64) -> usize {
        let index = self.spare_streams.pop().unwrap_or_else(|| {
            self.streams.push(Stream::default());
            self.streams.len() - 1
        });
        self.streams[index] = Stream::new(id, self.forgotten.remove(&id).unwrap_or(0));
        self.stream_index.insert(id, index);
        index
    }

    /// Gives up the memory of a freed group's stream, unless it holds a message.
    pub fn forget(&mut self, index: usize) {
        // The first is the whole job's, which is never freed.
        let Some(next) = self.streams[index].next_if_empty().filter(|_| index > 0) else {
            return;
        };
        let id = std::mem::take(&mut self.streams[index]).id;
        self.stream_index.remove(&id);
        if next != 0 {
            self.forgotten.insert(id, next);
        }
        self.owing.retain(|&owing| owing != index);
        self.spare_streams.push(index);
        self.last_stream = 0;
    }

    #[inline]
    pub fn front(&self, stream: usize) -> Option<&Message> {
        self.streams[stream].front()
    }

    /// Polls until the stream's next message is here, or nothing more is.
    #[inline]
    pub fn fetch(&mut self, stream: usize, outbox: &mut Outbox) -> Option<&Message> {
        let mut route = 0;
        while self.front(stream).is_none() {
            if !self.routes.get(route)?.listened {
                route += 1;
            } else if !self.poll(route, outbox) {
                self.spill_if_full(route);
                route += 1;
            }
        }
        self.front(stream)
    }

    /// Is done with the stream's next message.
    #[inline]
    pub fn consume(&mut self, stream: usize) {
        if let Home::Link { route, ticket } = self.streams[stream].consume() {
            self.routes[route].finish(ticket);
        }
        if self.streams[stream].owes_credit() && !self.owing.contains(&stream) {
            self.owing.push(stream);
        }
    }

    /// Finds room in the stream's window and on a link. See [`Link::reserve`] for how long it lasts.
    #[inline]
    pub fn reserve(&mut self, stream: usize, len: usize) -> Option<Room> {
        if self.streams[stream].has_room(len) {
            self.reserve_route(len)
        } else {
            None
        }
    }

    #[inline]
    fn reserve_route(&mut self, len: usize) -> Option<Room> {
        if !self.open {
            return None;
        }
        match self.routes.first_mut() {
            Some(Route {
                link: Some(link),
                usable: true,
                ..
            }) if self.cables <= 1 => Some(Room {
                route: Some(0),
                slot: Some(link.reserve(len)?),
            }),
            _ => self.choose_route(len),
        }
    }

    /// The usable cable that has carried least and has room; with none usable, the fallback.
    #[inline(never)]
    fn choose_route(&mut self, len: usize) -> Option<Room> {
        let usable = |&route: &usize| self.routes[route].usable;
        let lightest = (0..self.cables)
            .filter(usable)
            .min_by_key(|&route| self.routes[route].load_bytes);
        let (first, choices) = match lightest {
            Some(first) => (first, 0..self.cables),
            None if self.routes.get(self.cables).is_some_and(|last| last.usable) => {
                (self.cables, 0..0)
            }
            None => return Some(Room::NO_LINK),
        };
        let others = choices.filter(|&route| route != first);
        std::iter::once(first).chain(others).find_map(|index| {
            let route = &mut self.routes[index];
            let link = route.link.as_mut().filter(|_| route.usable)?;
            Some(Room {
                route: Some(index),
                slot: Some(link.reserve(len)?),
            })
        })
    }

    /// # Safety
    /// `room` is still reserved for this payload, which is readable.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        stream: usize,
        room: Room,
        label: Label,
        payload: Payload,
        crc: Option<u32>,
        outbox: &mut Outbox,
    ) {
        let header = self.streams[stream].next_header(label, payload.len);
        self.sent_messages += 1;
        if room.route == Some(self.cables) && !self.said_fallback {
            self.say_fallback(outbox);
        }
        // SAFETY: passed on from the caller.
        unsafe { self.transmit(room, header.encode(crc), payload, outbox) }
    }

    #[inline(always)]
    unsafe fn transmit(
        &mut self,
        room: Room,
        header: RawHeader,
        payload: Payload,
        outbox: &mut Outbox,
    ) {
        let Some(route) = room.route else {
            // SAFETY: the caller's payload is readable.
            let bytes = unsafe { std::slice::from_raw_parts(payload.start, payload.len) };
            return self.send_without_link(header, bytes.to_vec(), outbox);
        };
        if self.routes[route].keeps_copies {
            // SAFETY: the caller's payload is readable.
            let bytes = unsafe { std::slice::from_raw_parts(payload.start, payload.len) };
            self.keep_copy(header, bytes);
        }
        // Only cables share their send memory.
        let more = payload.more && route < self.cables;
        let route = &mut self.routes[route];
        let link = route.link.as_mut().expect("room is reserved on it");
        // SAFETY: the caller reserved the room.
        unsafe { link.send(&header, Payload { more, ..payload }) };
        route.relayed_last = false;
        route.sent_bytes += payload.len as u64;
        route.load_bytes += payload.len as u64 + 4096;
        self.backed_up |= !more && link.backed_up();
    }

    /// Lets a message go that a cable has held back, and says whether some of it is still here.
    #[inline]
    pub fn post(&mut self, room: Room) -> bool {
        let cable = room.route.filter(|&route| route < self.cables);
        if let Some(link) = cable.and_then(|cable| self.routes[cable].link.as_mut()) {
            link.post();
            self.backed_up |= link.backed_up();
        }
        self.backed_up
    }

    #[cold]
    fn send_without_link(&mut self, header: RawHeader, payload: Vec<u8>, outbox: &mut Outbox) {
        if self.peer == self.rank {
            return self.on_data(header, payload, outbox);
        }
        if self.forwarded {
            return self.send_by_router(header, payload, outbox);
        }
        let (rank, peer) = (self.rank, self.peer);
        outbox.warn_once(&mut self.said_control, || {
            format!("rank {rank} cannot reach rank {peer} directly, so their traffic goes over TCP through rank 0, which is slow")
        });
        self.send_by_control(header, payload, outbox);
    }

    fn send_by_control(&mut self, header: RawHeader, payload: Vec<u8>, outbox: &mut Outbox) {
        self.control_bytes += payload.len() as u64;
        if Envelope::of(&header).is_some() {
            self.control_forwarded_bytes += payload.len() as u64;
        }
        outbox.tell(self.peer, Control::Data { header, payload });
    }

    #[cold]
    fn say_fallback(&mut self, outbox: &mut Outbox) {
        let (rank, peer) = (self.rank, self.peer);
        let way = match self.routes[self.cables].path {
            Path::SharedMemory => "through shared memory",
            _ => "over TCP, which is slower",
        };
        outbox.warn_once(&mut self.said_fallback, || {
            format!("rank {rank} has no cable to rank {peer}, so their own traffic goes {way}")
        });
    }

    /// Whether [`Self::pump`] has work.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.backed_up || !self.owing.is_empty()
    }

    /// Whether bytes that we sent would wait for our next step.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.backed_up
    }

    /// Whether those may be a call's. The router sees to its own, and their receiver may have left.
    pub fn holds_up_calls(&self) -> bool {
        let mut own = self
            .routes
            .iter()
            .filter(|it| it.usable && !it.relayed_last);
        self.backed_up && own.any(|it| it.link.as_ref().is_some_and(|link| link.backed_up()))
    }

    /// Pushes out credit and half-written messages. `next_id` is the rank's counter of payloads.
    pub fn pump(&mut self, next_id: &mut u64, outbox: &mut Outbox) {
        while let Some(&stream) = self.owing.last() {
            if self.open && self.streams[stream].owes_credit() {
                let Some(room) = self.reserve_route(0) else {
                    break;
                };
                let payload = new_payload(&[], next_id);
                let header = self.streams[stream].credit().encode(None);
                // SAFETY: the room was just reserved, and the payload is empty.
                unsafe { self.transmit(room, header, payload, outbox) };
            }
            self.owing.pop();
        }
        if self.has_backlog() {
            self.relieve(outbox);
            let usable = self.routes.iter().filter(|route| route.usable);
            let mut links = usable.filter_map(|route| route.link.as_ref());
            self.backed_up = links.any(|link| link.backed_up());
        }
    }

    /// Takes in whatever has arrived, which also lets the links return credit.
    pub fn poll_all(&mut self, outbox: &mut Outbox) {
        for route in 0..self.routes.len() {
            while self.routes[route].listened && self.poll(route, outbox) {}
        }
    }

    /// Takes in whatever has arrived, and makes sure that the peer can send more.
    pub fn relieve(&mut self, outbox: &mut Outbox) {
        self.poll_all(outbox);
        for route in 0..self.routes.len() {
            self.spill_if_full(route);
        }
    }

    #[inline]
    fn spill_if_full(&mut self, route: usize) {
        let link = self.routes[route].link.as_ref();
        if link.is_some_and(|link| link.is_nearly_full()) {
            self.spill(route);
        }
    }

    /// Copies out every message that lies in the link. The windows bound what this stores.
    #[cold]
    fn spill(&mut self, route: usize) {
        self.routes[route].vacate(|stream, sequence| {
            let message = self.streams[stream].get_mut(sequence);
            message.expect("a held message is in its inbox").spill();
        });
    }

    /// Takes in one message, if the link has one.
    #[inline]
    fn poll(&mut self, route: usize, outbox: &mut Outbox) -> bool {
        let link = self.routes[route].link.as_mut();
        let mut arrival = Arrival::NONE;
        if !link.is_some_and(|link| link.poll_into(&mut arrival)) {
            return false;
        }
        self.fallback_arrivals += u64::from(route == self.cables);
        self.take_in(route, &arrival, outbox);
        true
    }

    /// Takes in the message that the route's link has just returned.
    fn take_in(&mut self, route: usize, arrival: &Arrival, outbox: &mut Outbox) {
        // SAFETY: the link keeps the pieces until we release them.
        if unsafe { intact(&arrival.header, &arrival.pieces) } {
            self.keep(route, arrival, outbox);
        } else {
            self.on_damage(route, outbox);
        }
    }

    #[inline]
    fn keep(&mut self, route: usize, arrival: &Arrival, outbox: &mut Outbox) {
        let ticket = self.routes[route].next_ticket();
        match self.admit(arrival, Home::Link { route, ticket }, outbox) {
            Some((stream, sequence)) => self.routes[route].hold(stream, sequence),
            None => self.routes[route].discard(),
        }
    }

    /// Takes in a message that came by the control plane.
    pub fn on_data(&mut self, header: RawHeader, payload: Vec<u8>, outbox: &mut Outbox) {
        let arrival = Arrival::whole(header, payload.as_ptr(), payload.len());
        // SAFETY: the one piece is `payload`.
        if payload.len() <= MAX_MESSAGE_BYTES && unsafe { intact(&header, &arrival.pieces) } {
            self.admit(&arrival, Home::Heap(payload), outbox);
        } else {
            outbox.corrupt(self.peer, "failed its checksum");
        }
    }

    /// Returns the stream and sequence number of a message that is kept.
    #[inline]
    fn admit(
        &mut self,
        arrival: &Arrival,
        home: Home,
        outbox: &mut Outbox,
    ) -> Option<(usize, u32)> {
        if let Some(envelope) = Envelope::of(&arrival.header) {
            self.pass_to_router(envelope, arrival, outbox);
            return None;
        }
        self.admit_own(arrival, home, outbox)
    }

    /// [`Self::admit`], for a message that the peer itself has sent to this rank.
    #[inline]
    fn admit_own(
        &mut self,
        arrival: &Arrival,
        home: Home,
        outbox: &mut Outbox,
    ) -> Option<(usize, u32)> {
        let header = Header::decode(&arrival.header);
        let is_old = |next: &u32| header.sequence.wrapping_sub(*next).cast_signed() < 0;
        let index = match self.known_stream(header.stream) {
            Some(index) => index,
            None if header.is_credit() => return None,
            None if self.forgotten.get(&header.stream).is_some_and(is_old) => return None,
            None => self.add_stream(header.stream),
        };
        let stream = &mut self.streams[index];
        stream.on_credit(header.consumed_bytes);
        if header.is_credit() {
            return None;
        }
        match stream.admit(header.sequence, Message::new(&header, arrival, home)) {
            Admission::Kept => {
                self.received_messages += 1;
                return Some((index, header.sequence));
            }
            Admission::Duplicate => {}
            Admission::BeyondWindow => outbox.corrupt(self.peer, "lies beyond its window"),
        }
        None
    }

    /// The bytes sent by each path that has carried any, and by every cable.
    pub fn traffic(&self) -> impl Iterator<Item = Traffic> {
        let routes = self.routes.iter();
        routes
            .map(|route| (route.path.clone(), route.sent_bytes, route.forwarded_bytes))
            .chain([(
                Path::Control,
                self.control_bytes,
                self.control_forwarded_bytes,
            )])
            .filter(|(path, bytes, _)| *bytes > 0 || matches!(path, Path::Cable(_)))
            .map(|(path, bytes, forwarded_bytes)| Traffic {
                peer: self.peer.0,
                path,
                bytes,
                forwarded_bytes,
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::call::Signature;

    #[test]
    fn forgotten_streams_are_reused_and_still_know_a_late_copy() {
        let mut channel = Channel::new(WorldRank(0), WorldRank(1), 2, false);
        let mut outbox = Outbox::default();
        channel.stream(0);
        let mut offer = |channel: &mut Channel, stream, sequence| {
            let header = Header {
                stream,
                sequence,
                signature: Signature { word: 1, count: 0 },
                ..Header::default()
            };
            channel.on_data(header.encode(None), Vec::new(), &mut outbox);
        };
        for id in 2..100 {
            offer(&mut channel, id, 0);
            let index = channel.stream(id);
            channel.forget(index);
            assert!(channel.front(index).is_some(), "an unread message is kept");
            channel.consume(index);
            channel.forget(index);
            offer(&mut channel, id, 0);
        }
        assert_eq!((channel.streams.len(), channel.received_messages), (2, 98));
        offer(&mut channel, 7, 1);
        let index = channel.stream(7);
        assert!(channel.front(index).is_some(), "a new message is no copy");
    }
}
