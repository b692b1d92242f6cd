//! Which ranks are joined, and by how many cables.

use crate::MAX_RANKS;

/// An undirected multigraph of 1 to [`MAX_RANKS`] ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Graph {
    cables: Vec<usize>,
    neighbours: Vec<u64>,
}

impl Graph {
    /// Asks `cables(i, j)` once for each pair with `i < j`.
    ///
    /// # Panics
    /// If `ranks` is 0 or above [`MAX_RANKS`]; so does every other constructor.
    pub fn from_fn(ranks: usize, mut cables: impl FnMut(usize, usize) -> usize) -> Self {
        assert!(
            (1..=MAX_RANKS).contains(&ranks),
            "a graph has 1 to {MAX_RANKS} ranks, not {ranks}"
        );
        let mut graph = Self {
            cables: vec![0; ranks * ranks],
            neighbours: vec![0; ranks],
        };
        for i in 0..ranks {
            for j in i + 1..ranks {
                let count = cables(i, j);
                for (from, to) in [(i, j), (j, i)] {
                    graph.cables[from * ranks + to] = count;
                    graph.neighbours[from] |= u64::from(count > 0) << to;
                }
            }
        }
        graph
    }

    fn uniform(ranks: usize, cables: usize, joined: impl Fn(usize, usize) -> bool) -> Self {
        Self::from_fn(ranks, |i, j| if joined(i, j) { cables } else { 0 })
    }

    /// Every pair is joined.
    pub fn mesh(ranks: usize, cables: usize) -> Self {
        Self::uniform(ranks, cables, |_, _| true)
    }

    /// Each rank is joined to the next, and the last to the first. A ring of two is one pair.
    pub fn ring(ranks: usize, cables: usize) -> Self {
        Self::torus(1, ranks, cables)
    }

    /// Each rank is joined to the next.
    pub fn line(ranks: usize, cables: usize) -> Self {
        Self::uniform(ranks, cables, |i, j| j == i + 1)
    }

    /// Rank 0 is joined to every other.
    pub fn star(ranks: usize, cables: usize) -> Self {
        Self::uniform(ranks, cables, |i, _| i == 0)
    }

    /// `2^dimensions` ranks, joined where their numbers differ in one bit.
    pub fn cube(dimensions: usize, cables: usize) -> Self {
        Self::uniform(1 << dimensions.min(16), cables, |i, j| {
            (i ^ j).is_power_of_two()
        })
    }

    /// A grid, numbered row by row, in which every row and column is a ring.
    pub fn torus(rows: usize, cols: usize, cables: usize) -> Self {
        let adjacent = |a: usize, b: usize, len| a.abs_diff(b) == 1 || a.abs_diff(b) + 1 == len;
        Self::uniform(rows.saturating_mul(cols), cables, |i, j| {
            (i / cols == j / cols && adjacent(i % cols, j % cols, cols))
                || (i % cols == j % cols && adjacent(i / cols, j / cols, rows))
        })
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.neighbours.len()
    }

    /// The number of cables between two ranks; 0 from a rank to itself.
    pub fn cables(&self, i: usize, j: usize) -> usize {
        self.cables[i * self.ranks()..][..self.ranks()][j]
    }

    /// The cables among `members`, with `members[i]` renumbered `i`.
    pub fn induced(&self, members: &[usize]) -> Self {
        Self::from_fn(members.len(), |i, j| self.cables(members[i], members[j]))
    }

    /// Whether cables lead from every rank to every other.
    pub fn is_connected(&self) -> bool {
        !self.distances(0).contains(&usize::MAX)
    }

    /// Whether every pair has at least one cable.
    pub fn is_mesh(&self) -> bool {
        let others = self.ranks() as u32 - 1;
        self.neighbours.iter().all(|set| set.count_ones() == others)
    }

    /// The most hops between two ranks that can reach each other.
    pub fn diameter(&self) -> usize {
        (0..self.ranks())
            .map(|rank| self.eccentricity(rank))
            .fold(0, usize::max)
    }

    /// Takes away all cables between two ranks.
    pub fn cut(&mut self, i: usize, j: usize) {
        let ranks = self.ranks();
        for (from, to) in [(i, j), (j, i)] {
            self.cables[from * ranks + to] = 0;
            self.neighbours[from] &= !(1 << to);
        }
    }

    /// The neighbour of `from` that begins a shortest path to another rank, passing through none
    /// of the set `avoided`. Different destinations take different ones of several such paths.
    pub fn next_hop(&self, from: usize, to: usize, avoided: u64) -> Option<usize> {
        let (mut seen, mut frontier) = (avoided | 1 << from, 1u64 << to);
        while frontier != 0 {
            let hops = frontier & self.neighbours[from];
            if hops != 0 {
                return members(hops).nth((from + to) % hops.count_ones() as usize);
            }
            seen |= frontier;
            frontier = members(frontier).fold(0, |set, rank| set | self.neighbours[rank]) & !seen;
        }
        None
    }

    /// The most hops from `rank` to a rank that it can reach.
    pub(crate) fn eccentricity(&self, rank: usize) -> usize {
        let reachable = self.distances(rank).into_iter();
        reachable.filter(|&d| d != usize::MAX).fold(0, usize::max)
    }

    /// The hops from `from` to each rank, or `usize::MAX`.
    pub(crate) fn distances(&self, from: usize) -> Vec<usize> {
        distances(&self.neighbours, from)
    }

    /// The set of ranks joined to `rank`.
    pub fn neighbours(&self, rank: usize) -> u64 {
        self.neighbours[rank]
    }

    /// The largest number that divides every pair's cable count.
    pub(crate) fn common_cables(&self) -> usize {
        let fewest = self.pairs().map(|(i, j)| self.cables(i, j)).min();
        let divides = |&unit: &usize| self.cables.iter().all(|count| count.is_multiple_of(unit));
        (1..=fewest.unwrap_or(1)).rfind(divides).unwrap_or(1)
    }

    /// Every joined pair, lower rank first.
    pub(crate) fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.ranks())
            .flat_map(|j| members(self.neighbours[j] & ((1 << j) - 1)).map(move |i| (i, j)))
    }
}

/// The ranks in a set, lowest first.
pub fn members(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let rank = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        rank
    })
}

/// Breadth-first distances over sets of neighbours; `usize::MAX` where there is no way.
pub(crate) fn distances(neighbours: &[u64], from: usize) -> Vec<usize> {
    let mut distances = vec![usize::MAX; neighbours.len()];
    let (mut seen, mut frontier, mut hops) = (0, 1u64 << from, 0);
    while frontier != 0 {
        seen |= frontier;
        let mut next = 0;
        for rank in members(frontier) {
            distances[rank] = hops;
            next |= neighbours[rank];
        }
        frontier = next & !seen;
        hops += 1;
    }
    distances
}
