//! Cable graphs and the schedules of collectives. Internal to boltmesh: no part of it is stable.
//!
//! A [`Planner`] finds trees and paths in a [`Graph`], strings them into cluster-wide schedules
//! that know no size, lets the cost model choose a schedule and its segments for a [`Shape`], and
//! lowers one rank's share to a [`Program`]. Only integers and fixed tie-breaks are used, so every
//! rank makes the same choice alone.

mod bound;
mod candidates;
mod check;
mod costs;
mod flow;
mod graph;
mod lower;
mod pipeline;
mod planner;
mod profile;
mod program;
mod schedule;
mod shape;
mod shortest;
mod spanning;
mod tree;

pub use boltmesh_base::MAX_RANKS;
pub use bound::lower_bound_ns;
pub use check::{Fault, Problem, Report, check, check_all_to_all};
pub use costs::Costs;
pub use graph::{Graph, members};
pub use planner::Planner;
pub use program::{
    MAX_MESSAGE_BYTES, MESSAGE_CHARGE_BYTES, PROGRAM_WINDOW_BYTES, Place, Program, Source, Step,
};
pub use shape::{Collective, RANK_ORDER_BYTES, Shape};
