//! What a server says of itself: the JSON of `/health`, from which the page, `/metrics` and `status` are made.

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Health {
    pub version: u32,
    pub state: Phase,
    /// Why a request would not be answered now.
    pub cause: Option<String>,
    pub restarts: u64,
    /// The processes that run now.
    pub ranks: Vec<Rank>,
    pub model: String,
    /// The most tokens of a prompt and its answer.
    pub context: Option<u64>,
    pub progress: Option<Progress>,
    /// All that were given, in use or not.
    pub macs: Vec<Mac>,
    pub cables: Vec<Cable>,
    pub tokens: u64,
    pub tokens_per_second: f64,
    pub requests: Counts,
    /// The latest first.
    pub failures: Vec<Failure>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Loading,
    Ready,
    /// The ranks run, and make no progress.
    Stalled,
    Restarting,
    /// For a Mac.
    Waiting,
    Stopping,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rank {
    pub rank: usize,
    pub host: String,
    pub pid: i32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    pub task: String,
    pub bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Mac {
    pub host: String,
    pub state: MacState,
    pub rank: Option<usize>,
    pub weights_bytes: u64,
    /// What MLX holds there, weights included.
    pub memory_bytes: u64,
    pub wired_limit_bytes: Option<u64>,
    pub has_files: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MacState {
    /// It answers, and has no rank.
    #[default]
    Unused,
    Loading,
    Serving,
    Silent,
    Failed,
    Away,
    NeedsRestart,
}

/// All the cables between two Macs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Cable {
    /// Places in [`Health::macs`].
    pub macs: [usize; 2],
    pub count: usize,
    /// Unknown while either Mac is not serving.
    pub working: Option<usize>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Counts {
    pub running: u64,
    pub waiting: u64,
    pub answered: u64,
    pub refused: u64,
    pub failed: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    pub time: String,
    pub cause: String,
    pub next: Option<String>,
}

/// A state as the JSON spells it.
pub fn word(state: impl Serialize) -> String {
    let value = serde_json::to_value(state).unwrap_or_default();
    value.as_str().unwrap_or_default().into()
}
