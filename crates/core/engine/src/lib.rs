//! The executor, peer channels and control plane, as state machines fed with events and the time.
//! Internal to boltmesh: no part of it is stable.
//!
//! One [`Engine`] is one rank. It owns no socket, thread or clock: its owner starts calls, steps it,
//! carries [`Segment`]s of control messages between engines, and says what time it is.

mod call;
mod channel;
mod control;
mod control_stream;
mod engine;
mod executor;
mod failure;
mod fast_path;
mod group;
mod header;
mod history;
pub mod limits;
pub mod link;
mod outbox;
mod rank;
mod router;

pub use call::{Kind, Record, Request, Signature};
pub use channel::{Path, Traffic};
pub use control::{Control, Status, Wait};
pub use control_stream::Segment;
pub use engine::{CallId, Engine, RankState, RankView, Settings};
pub use executor::Workers;
pub use failure::{Failure, FailureKind};
pub use group::GroupId;
pub use rank::{GroupRank, WorldRank};
