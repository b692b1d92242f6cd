//! Carries messages between ranks that share no cable, hop by hop along a shortest path.
//!
//! A packet is taken off its cable at once and queued for the next, so no hop waits for another and
//! no cycle of cables can block. The windows of the streams bound the queues, since they count from
//! end to end. Each hop recovers its own losses. Only a rank that leaves can take packets with it:
//! whoever handed them to it then tells their sources, which have kept copies.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use boltmesh_schedule::Graph;

use crate::channel::Channel;
use crate::header::Envelope;
use crate::limits::FORWARDING_LINGER;
use crate::link::RawHeader;
use crate::outbox::Outbox;
use crate::rank::{PerRank, WorldRank, ranks_in};

/// A forwarded message.
#[derive(Clone)]
pub(crate) struct Packet {
    /// What the header says.
    pub envelope: Envelope,
    pub header: RawHeader,
    /// At the source it is shared with the copy that is kept.
    pub payload: Rc<Vec<u8>>,
}

/// What goes to one rank as the next hop.
struct Hop {
    /// Packets for which its links have had no room.
    queue: VecDeque<Packet>,
    /// By source, the set of destinations for which it has been given packets to pass on.
    entrusted: PerRank<u64>,
}

/// Sets of ranks have a bit for each.
pub(crate) struct Router {
    rank: WorldRank,
    /// The declared cables, less those that are lost.
    graph: Graph,
    /// The ranks to which cables were declared.
    neighbours: u64,
    /// The ranks that have left, or are leaving.
    departed: u64,
    /// The ranks to which the network is not trusted, so that cables stand in for a lost cable.
    offline: u64,
    /// The ranks to which cables lead.
    reachable: u64,
    /// By destination. Where no cables lead it is the destination itself, by its fallback.
    next_hop: PerRank<WorldRank>,
    hops: PerRank<Hop>,
    /// The hops whose queues are not empty.
    queued: u64,
    used_hops: u64,
    forwarded_messages: u64,
    awake: bool,
    /// When it goes to sleep; `None` if it has had work since the last tick.
    sleeps_at: Option<Duration>,
}

impl Router {
    pub fn new(rank: WorldRank, graph: Graph, channels: &mut PerRank<Channel>) -> Self {
        let hop = |_| Hop {
            queue: VecDeque::new(),
            entrusted: channels.ranks().map(|_| 0).collect(),
        };
        let mut router = Self {
            rank,
            neighbours: graph.neighbours(rank.0),
            graph,
            departed: 0,
            offline: 0,
            reachable: 0,
            next_hop: channels.ranks().collect(),
            hops: channels.ranks().map(hop).collect(),
            queued: 0,
            used_hops: 0,
            forwarded_messages: 0,
            awake: false,
            sleeps_at: None,
        };
        router.find_routes(channels);
        router
    }

    fn find_routes(&mut self, channels: &mut PerRank<Channel>) {
        for to in channels.ranks().filter(|&to| to != self.rank) {
            let hop = self.graph.next_hop(self.rank.0, to.0, self.departed);
            self.next_hop[to] = hop.map_or(to, WorldRank);
            self.reachable = self.reachable & !to.bit() | u64::from(hop.is_some()) << to.0;
            let is_cut_off = self.offline & !self.graph.neighbours(self.rank.0) & to.bit() != 0;
            if self.neighbours & to.bit() == 0 || is_cut_off {
                channels[to].set_forwarded(hop.is_some());
            }
        }
    }

    /// Follows each change below. Ranks hear of one at different times, so a packet may go to and
    /// fro until all have.
    pub fn reroute(&mut self, channels: &mut PerRank<Channel>, outbox: &mut Outbox) {
        self.find_routes(channels);
        for hop in ranks_in(std::mem::take(&mut self.queued)) {
            outbox.packets.append(&mut self.hops[hop].queue);
        }
    }

    /// Forgets the cables of a pair. Returns whether that is news.
    pub fn cut(&mut self, [WorldRank(i), WorldRank(j)]: [WorldRank; 2]) -> bool {
        let is_news = self.graph.cables(i, j) > 0;
        self.graph.cut(i, j);
        is_news
    }

    /// Forwards to a neighbour too, should the pair lose its cables.
    pub fn avoid_network(&mut self, to: WorldRank) {
        self.offline |= to.bit();
    }

    /// Forgets a set of ranks. If any is news, returns the pairs whose packets those may have taken.
    pub fn avoid(&mut self, departed: u64) -> Option<Vec<Envelope>> {
        let news = departed & !self.departed;
        self.departed |= news;
        let entrusted = |hop| self.hops.ranks().zip(&*self.hops[hop].entrusted);
        let pairs = |(from, &set)| ranks_in(set).map(move |to| Envelope { from, to });
        (news != 0).then(|| ranks_in(news).flat_map(entrusted).flat_map(pairs).collect())
    }

    /// The neighbour that is given what goes to a rank, or that rank itself if no cables lead there.
    pub fn next_hop(&self, to: WorldRank) -> WorldRank {
        self.next_hop[to]
    }

    pub fn has_path(&self, to: WorldRank) -> bool {
        self.reachable & to.bit() != 0
    }

    /// Whether cables would lead to a rank, if the ranks on the way had not left.
    pub fn has_lost_path(&self, to: WorldRank) -> bool {
        !self.has_path(to) && self.graph.next_hop(self.rank.0, to.0, 0).is_some()
    }

    pub fn has_neighbours(&self) -> bool {
        self.neighbours != 0
    }

    /// Sends what there is room for, and takes the outbox's packets; with `poll`, those on every
    /// cable too. Returns whether any was for this rank. `next_id` is the rank's counter of payloads.
    pub fn run(
        &mut self,
        poll: bool,
        channels: &mut PerRank<Channel>,
        next_id: &mut u64,
        outbox: &mut Outbox,
    ) -> bool {
        // Queues go before the poll, so this rank's own calls get a turn at the room that it frees.
        for hop in ranks_in(self.queued) {
            self.flush(hop, &mut channels[hop], next_id, outbox);
        }
        if poll {
            ranks_in(self.neighbours).for_each(|hop| channels[hop].relieve(outbox));
        }
        let mut delivered = false;
        while let Some(packet) = outbox.packets.pop_front() {
            let Envelope { from, to } = packet.envelope;
            if to == self.rank {
                channels[from].deliver(packet, outbox);
                delivered = true;
            } else if self.departed & to.bit() == 0 {
                let hop = self.next_hop[to];
                self.hops[hop].entrusted[from] |= u64::from(hop != to) << to.0;
                self.hops[hop].queue.push_back(packet);
                if self.queued & hop.bit() == 0 {
                    self.flush(hop, &mut channels[hop], next_id, outbox);
                }
                if from != self.rank {
                    self.stir(outbox);
                }
            }
        }
        delivered
    }

    fn flush(
        &mut self,
        hop: WorldRank,
        channel: &mut Channel,
        next_id: &mut u64,
        outbox: &mut Outbox,
    ) {
        let queue = &mut self.hops[hop].queue;
        while (queue.pop_front_if(|packet| channel.relay(packet, next_id, outbox))).is_some() {
            self.forwarded_messages += 1;
            self.used_hops |= hop.bit();
        }
        self.queued = self.queued & !hop.bit() | u64::from(!queue.is_empty()) << hop.0;
        if !queue.is_empty() || channel.is_backed_up() {
            self.stir(outbox);
        }
    }

    /// The device has no events to wake a thread, so one polls for as long as more is likely.
    fn stir(&mut self, outbox: &mut Outbox) {
        self.sleeps_at = None;
        outbox.wake |= !std::mem::replace(&mut self.awake, true);
    }

    pub fn tick(&mut self, now: Duration) {
        self.awake &= now < *self.sleeps_at.get_or_insert(now + FORWARDING_LINGER);
    }

    /// Whether it has lately had other ranks' packets, or more than the links took.
    #[inline]
    pub fn is_awake(&self) -> bool {
        self.awake
    }

    pub fn holds_packets(&self) -> bool {
        self.queued != 0
    }

    /// The set of hops that have been sent to since the last call.
    pub fn take_used_hops(&mut self) -> u64 {
        std::mem::take(&mut self.used_hops)
    }

    pub fn forwarded_messages(&self) -> u64 {
        self.forwarded_messages
    }
}
