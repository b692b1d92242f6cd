//! Model sizing, speed prediction and the choice of cables. Internal to boltmesh: no part of it is
//! stable.
//!
//! A [`Model`] is the list of tensors and caches that mlx-lm builds from a checkpoint. A [`Layout`]
//! deals them to Macs as the loader does. Memory and speed are sums over what each Mac was dealt.

pub mod cabling;
mod chip;
mod choice;
mod cluster;
mod json;
mod layout;
mod measured;
mod memory;
mod model;
mod plan;
mod portions;
pub mod replay;
mod safetensors;
mod shares;
pub mod speed;

pub use boltmesh_base::Diagnostic;
pub use boltmesh_cluster::{FastSync, Fence};
pub use chip::{Chip, GIB, Mac};
pub use choice::{Choice, Risk, Share, Strategy, Timeout};
pub use cluster::Cluster;
pub use layout::Layout;
pub use measured::Measured;
pub use memory::{Job, Memory};
pub use model::{Files, MLX_LM_VERSION, Model, Precision, SizedFrom, Weights};
pub use plan::{BreakEven, Plan, Recommendation};
pub use safetensors::{Headers, Index};

type Result<T> = std::result::Result<T, Diagnostic>;
