//! What a survey found. Its JSON form is the command's `--json`.

use serde::{Deserialize, Serialize};

/// The version of the JSON and Markdown forms.
pub const VERSION: u32 = 1;

/// The results of a survey. It holds no host name, address, GUID or path.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub(crate) version: u32,
    pub(crate) boltmesh: String,
    /// By rank.
    pub(crate) machines: Vec<Machine>,
    pub(crate) needs: Vec<Need>,
    pub(crate) cables: Vec<Cable>,
    pub(crate) messages: Option<Messages>,
    pub(crate) questions: Vec<Question>,
    /// Receives that no message could be made to fill.
    pub(crate) receives_left: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Machine {
    /// The operating system and the model.
    pub system: String,
    pub source: Source,
    pub devices: Vec<Device>,
    pub regions: Option<Regions>,
    pub queue_pairs: Option<QueuePairs>,
    /// The evidence for those two.
    pub trials: Vec<Trial>,
    /// Whether a probe hung, after which the machine was left alone.
    pub hung: bool,
}

/// Whose verbs library answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    System,
    Virtual,
    /// Another that `BOLTMESH_VERBS_LIB` named.
    Custom,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub active: bool,
    pub advertised: Advertised,
    /// The access flags that registration took, of 7 and 1.
    pub access_flags: Vec<i32>,
    pub regions: Option<Count>,
    pub queue_pairs: Option<Count>,
    /// The protection domains that the survey took, which some drivers never give back.
    pub domains_taken: usize,
    /// Why it could not be measured.
    pub failure: Option<String>,
}

/// The device's own figures, under their verbs names.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Advertised {
    pub max_mr: usize,
    pub max_mr_size: u64,
    pub max_qp: usize,
    pub max_qp_wr: usize,
    pub max_pd: usize,
    pub max_msg_sz: usize,
}

/// How many objects the driver gave, and why there were no more.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub granted: usize,
    #[serde(flatten)]
    pub end: End,
}

impl Count {
    /// Whether the driver ended it.
    pub fn is_capped(&self) -> bool {
        self.end != End::Stopped
    }

    /// Whether asking for one more cost the process.
    pub fn is_fatal(&self) -> bool {
        matches!(self.end, End::Crashed(_) | End::Hung)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "end", content = "reason")]
pub enum End {
    /// No more were asked for.
    Stopped,
    Refused(String),
    Crashed(String),
    Hung,
}

/// One experiment on the device that a diagnosis names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub what: String,
    pub result: String,
}

/// The diagnosis of a machine's memory regions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Regions {
    /// Where size, flags, process and protection domain were varied.
    pub device: String,
    pub advertised: usize,
    /// The most regions of 512 KiB that any device gave.
    pub measured: usize,
    /// The fewest that any gave.
    pub fewest: usize,
    /// What met the next one.
    #[serde(flatten)]
    pub end: End,
    pub counts: Counts,
    pub scope: Scope,
    pub cause: Cause,
    /// The evidence for the cause.
    pub because: String,
    /// The largest single region that was granted, of up to 256 MiB.
    pub largest_bytes: Option<usize>,
}

/// What a cap counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Counts {
    Regions,
    Bytes,
    /// There is a cap on each.
    Both,
    Unknown,
}

/// Who shares a cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    Machine,
    Device,
    Process,
    ProtectionDomain,
    Unknown,
}

/// Why a probe got no more than it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Driver,
    LikelyDriver,
    /// Something else was holding some.
    Held,
    LikelyHeld,
    /// The system's limit on a process's locked memory, it seems.
    LockedMemory,
    Unknown,
}

/// The diagnosis of a machine's queue pairs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueuePairs {
    pub advertised: usize,
    pub measured: usize,
    #[serde(flatten)]
    pub end: End,
    /// How many there were at the greatest depth.
    pub measured_deep: Option<usize>,
    pub scope: Scope,
    pub cause: Cause,
}

/// What a library takes of each device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Need {
    pub library: String,
    pub regions: usize,
    /// Whether every measured device had that many free.
    pub fits: Option<bool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cable {
    pub ends: [Port; 2],
    /// The queue pairs that connected and did not carry the pattern.
    pub dead_queue_pairs: usize,
    /// `None` if it carried the pattern both ways.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub rank: usize,
    pub device: String,
}

/// The sizes of message that a cable carried both ways.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Messages {
    pub advertised_bytes: usize,
    pub largest_bytes: usize,
    /// The next size, if it was tried.
    pub failed_bytes: Option<usize>,
}

/// A point on which the public reports about Apple's device disagree, or are silent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub id: String,
    pub question: String,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "status")]
pub enum Finding {
    Settled { answer: String, detail: String },
    Inconclusive { detail: String },
    Untried { detail: String },
}
