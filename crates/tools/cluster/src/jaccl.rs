//! What stock JACCL can do with a cabling: it takes a full mesh of up to eight or a ring in rank
//! order, and needs the same number of cables between all the pairs that it uses.

use serde::Serialize;

use crate::Matrix;
use crate::text::{count, list};

const MAX_MESH_RANKS: usize = 8;
/// Finding a ring is exponential in the worst case; real cablings need a few hundred steps.
const MAX_SEARCH_STEPS: usize = 1_000_000;

/// Whether stock JACCL could use a cabling, and what it lacks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Compatibility {
    /// It works with `--backend jaccl`.
    pub mesh: bool,
    /// It works with `--backend jaccl-ring`, in the present rank order.
    pub ring: bool,
    /// An order of the ranks in which it would work as a ring.
    pub ring_order: Option<Vec<usize>>,
    /// Pairs of ranks with no cable.
    pub missing: Vec<[usize; 2]>,
    /// Pairs that have cables, but fewer than another pair.
    pub uneven: Vec<[usize; 2]>,
    #[serde(skip)]
    ranks: usize,
}

impl Compatibility {
    /// Judges a matrix.
    pub fn of(matrix: &Matrix) -> Self {
        let ranks = matrix.ranks();
        let cables = |[i, j]: [usize; 2]| matrix.devices(i, j).len();
        let pairs = (0..ranks).flat_map(|i| (i + 1..ranks).map(move |j| [i, j]));
        let most = pairs.clone().map(cables).max().unwrap_or(0);
        let (missing, uneven): (Vec<_>, Vec<_>) = pairs
            .filter(|&pair| cables(pair) < most.max(1))
            .partition(|&pair| cables(pair) == 0);
        let ring = (1..=most).any(|each| (0..ranks).all(|i| cables([i, (i + 1) % ranks]) == each));
        let ring_order = match ring {
            true => Some((0..ranks).collect()),
            false => (1..=most).find_map(|each| {
                let (mut path, mut steps_left) = (vec![0], MAX_SEARCH_STEPS);
                let joined = |i, j| cables([i, j]) == each;
                close_ring(&mut path, ranks, &joined, &mut steps_left).then_some(path)
            }),
        };
        let mesh = (2..=MAX_MESH_RANKS).contains(&ranks) && missing.is_empty() && uneven.is_empty();
        Self {
            mesh,
            ring,
            ring_order,
            missing,
            uneven,
            ranks,
        }
    }

    /// Why this is no mesh for JACCL, as a clause, with ranks called by `name`.
    pub fn mesh_obstacle(&self, name: impl Fn(usize) -> String) -> Option<String> {
        const SHOWN: usize = 10;
        let pairs = |pairs: &[[usize; 2]]| {
            let shown = pairs
                .iter()
                .take(SHOWN)
                .map(|&[i, j]| format!("{} to {}", name(i), name(j)));
            let more = (pairs.len() > SHOWN).then(|| format!("{} more", pairs.len() - SHOWN));
            list(shown.chain(more))
        };
        if !(2..=MAX_MESH_RANKS).contains(&self.ranks) {
            return Some(format!(
                "its mesh has 2 to {MAX_MESH_RANKS} ranks, not {}",
                self.ranks
            ));
        }
        let mut clauses = Vec::new();
        if !self.missing.is_empty() {
            let cables = count(self.missing.len(), "cable");
            clauses.push(format!(
                "a full mesh lacks {cables} ({})",
                pairs(&self.missing)
            ));
        }
        if !self.uneven.is_empty() {
            clauses.push(format!(
                "cable counts are unequal (fewer from {})",
                pairs(&self.uneven)
            ));
        }
        (!clauses.is_empty()).then(|| clauses.join(", and "))
    }
}

fn close_ring(
    path: &mut Vec<usize>,
    ranks: usize,
    joined: &impl Fn(usize, usize) -> bool,
    steps_left: &mut usize,
) -> bool {
    let last = path[path.len() - 1];
    if path.len() == ranks {
        return joined(last, 0);
    }
    for next in 1..ranks {
        if *steps_left > 0 && joined(last, next) && !path.contains(&next) {
            *steps_left -= 1;
            path.push(next);
            if close_ring(path, ranks, joined, steps_left) {
                return true;
            }
            path.pop();
        }
    }
    false
}
