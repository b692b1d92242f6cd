//! Maximum flows, and the directed trees that they prove can be packed.

use crate::graph::members;
use crate::tree::Tree;
use crate::{Graph, MAX_RANKS};

/// How many more trees each directed pair may carry.
#[derive(Clone)]
pub(crate) struct Network {
    capacity: Vec<u32>,
    /// For each rank, the ranks from which capacity is left.
    feeders: Vec<u64>,
}

impl Network {
    /// Gives each direction of a pair `capacity(cables)`.
    pub fn new(graph: &Graph, capacity: impl Fn(usize) -> usize) -> Self {
        let ranks = graph.ranks();
        let mut network = Self {
            capacity: vec![0; ranks * ranks],
            feeders: vec![0; ranks],
        };
        for (i, j) in graph.pairs() {
            let capacity = capacity(graph.cables(i, j)) as i32;
            network.add(i, j, capacity);
            network.add(j, i, capacity);
        }
        network
    }

    fn add(&mut self, from: usize, to: usize, amount: i32) {
        let capacity = &mut self.capacity[from * self.feeders.len() + to];
        *capacity = capacity.strict_add_signed(amount);
        self.feeders[to] = self.feeders[to] & !(1 << from) | u64::from(*capacity > 0) << from;
    }

    /// Moves as much as it can of each rank's `supply` to `sink`. Returns how much, and the set of
    /// ranks on the sink's side of a least cut.
    pub fn max_flow(&self, supply: &[u32], sink: usize) -> (u32, u64) {
        let ranks = self.feeders.len();
        let (mut left, mut supply) = (self.clone(), supply.to_vec());
        let mut sources =
            (0..ranks).fold(0u64, |set, rank| set | u64::from(supply[rank] > 0) << rank);
        let (mut next, mut queue) = ([0; MAX_RANKS], [sink; MAX_RANKS]);
        let mut moved = 0;
        loop {
            // Search backwards from the sink for the nearest rank with something left to send.
            let (mut seen, mut head, mut tail) = (1u64 << sink, 0, 1);
            while seen & sources == 0 && head < tail {
                let rank = queue[head];
                head += 1;
                let mut fresh = left.feeders[rank] & !seen;
                if fresh & sources != 0 {
                    fresh = 1 << (fresh & sources).trailing_zeros();
                }
                for feeder in members(fresh) {
                    (next[feeder], queue[tail]) = (rank, feeder);
                    tail += 1;
                }
                seen |= fresh;
            }
            let Some(source) = members(seen & sources).next() else {
                return (moved, seen);
            };
            let way = std::iter::successors(Some(source), |&rank| Some(next[rank]))
                .take_while(|&rank| rank != sink);
            let amount = (way.clone())
                .map(|rank| left.capacity[rank * ranks + next[rank]])
                .fold(supply[source], u32::min);
            for rank in way {
                left.add(rank, next[rank], -(amount as i32));
                left.add(next[rank], rank, amount as i32);
            }
            moved += amount;
            supply[source] -= amount;
            sources &= !(u64::from(supply[source] == 0) << source);
        }
    }

    /// The least that any one rank can receive of `supply`. By Edmonds' branching theorem, if that
    /// is all of it, there is room for `supply[r]` trees from each rank `r`.
    pub fn least_flow(&self, supply: &[u32]) -> u32 {
        (0..supply.len())
            .map(|sink| self.max_flow(supply, sink).0)
            .fold(u32::MAX, u32::min)
    }

    /// Packs a tree for each of `roots`, for which there must be room.
    ///
    /// Lovász's construction: grow one tree breadth first, taking only edges that leave room for
    /// the trees still to come.
    pub fn pack(mut self, roots: &[usize]) -> Vec<Tree> {
        let ranks = self.feeders.len();
        let mut supply = vec![0; ranks];
        roots.iter().for_each(|&root| supply[root] += 1);
        let grow = |&root: &usize| {
            supply[root] -= 1;
            let to_come: u32 = supply.iter().sum();
            let mut neighbours = vec![0u64; ranks];
            let (mut reached, mut head) = (vec![root], 0);
            while let Some(&from) = reached.get(head) {
                head += 1;
                for to in (1..ranks).map(|step| (from + step) % ranks) {
                    if neighbours[to] != 0 || self.feeders[to] >> from & 1 == 0 {
                        continue;
                    }
                    self.add(from, to, -1);
                    if self.max_flow(&supply, to).0 == to_come {
                        neighbours[from] |= 1 << to;
                        neighbours[to] |= 1 << from;
                        reached.push(to);
                    } else {
                        self.add(from, to, 1);
                    }
                }
            }
            assert_eq!(reached.len(), ranks, "the network has room for every tree");
            Tree::rooted(&neighbours, root)
        };
        roots.iter().map(grow).collect()
    }
}

/// About the most trees from one root: beyond this, slices get too thin to gain anything.
const MOST_TREES: u32 = 64;

/// Trees from `root` that together fill the narrowest cut round any rank.
pub(crate) fn trees_from_one(graph: &Graph, root: usize) -> Vec<Tree> {
    let mut supply = vec![0; graph.ranks()];
    supply[root] = u32::MAX;
    // A tree takes `unit` cables, and more only where there would be too many trees.
    let mut unit = graph.common_cables();
    loop {
        let network = Network::new(graph, |cables| cables.div_ceil(unit));
        let trees = network.least_flow(&supply);
        if trees <= MOST_TREES {
            return network.pack(&vec![root; trees as usize]);
        }
        unit *= 2;
    }
}

/// `each` trees from every rank, in the order `0, 1, .., 0, 1, ..`, with the busiest cable as idle
/// as it can be.
pub(crate) fn trees_from_all(graph: &Graph, each: usize) -> Vec<Tree> {
    let ranks = graph.ranks();
    let supply = vec![each as u32; ranks];
    // Trees to a cable, in twelfths, so that pairs with several cables fill evenly.
    let network = |twelfths: usize| Network::new(graph, |cables| cables * twelfths / 12);
    let levels: Vec<_> = (1..=12 * each * ranks).collect();
    let enough =
        levels.partition_point(|&level| network(level).least_flow(&supply) < (each * ranks) as u32);
    let roots: Vec<_> = (0..each * ranks).map(|tree| tree % ranks).collect();
    network(levels[enough]).pack(&roots)
}
