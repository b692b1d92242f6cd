//! The messages of the control plane, which travel reliably and in order between each pair of ranks.

use serde::{Deserialize, Serialize};

use crate::call::Record;
use crate::failure::Failure;
use crate::history::CallRun;
use crate::link::{AckRange, RawHeader, Remaining};
use crate::rank::WorldRank;

/// A message from one engine to another. Cables are numbered within the pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant's comment covers its fields")]
pub enum Control {
    /// The sender is alive, and this is what it is doing.
    Heartbeat(Status),
    /// The job has failed.
    Abort(Failure),
    /// A channel's message that was lost, or has no other way to go.
    Data {
        header: RawHeader,
        #[serde(with = "serde_bytes")]
        payload: Vec<u8>,
    },
    /// Poll this cable and answer with an ack range; and with a probe on it, if `probe` is set.
    Ask { cable: usize, probe: bool },
    /// The answer to `Ask`.
    Answer { cable: usize, ack_range: AckRange },
    /// The sender has given this cable up for good.
    Retire { cable: usize },
    /// The sender has lost its last cable to this rank: forward nothing that way.
    LinkDown { peer: WorldRank },
    /// A rank has left that may have held the receiver's messages for rank `to`.
    Stranded { to: WorldRank },
    /// The sender has given up a TCP connection that may have held anybody's messages.
    ConnectionLost,
    /// Answer with how much of this forwarded stream has arrived.
    AskStream { stream: u64 },
    /// The answer to `AskStream`: the first message that has not arrived.
    AckStream { stream: u64, next: u32 },
    /// Ranks of this group are out of step: answer with its latest collectives.
    DesyncCheck { group: u64 },
    /// The answer to `DesyncCheck`. It also precedes `Leaving`, for desync checks that open later.
    CallHistory(Vec<CallRun>),
    /// The sender makes no more calls, and has sent the receiver this many messages in all.
    Leaving { messages: u64, status: Status },
    /// The answer to `Leaving`, once those messages have come or are not wanted.
    CloseAck(Status),
    /// Fill these receives of the sender's.
    Drain { cable: usize, remaining: Remaining },
    /// The sender has no receive left on this cable, and will ask for no more filling.
    Drained { cable: usize },
    /// A note for the set-up of links, which the engine only keeps.
    Note(#[serde(with = "serde_bytes")] Vec<u8>),
}

impl Control {
    /// The bytes for the wire; never none.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("control messages are plain data")
    }

    /// Reads what `encode` wrote. It allocates in proportion to `bytes`, whatever they claim.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

/// What a rank is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The groups that it used last.
    pub(crate) groups: Vec<GroupMark>,
    /// Its calls that are under way.
    pub waits: Vec<Wait>,
    /// The time since any of its calls started or made progress.
    pub still_ms: u64,
    /// The time since it started a call of more than a few elements. An idle server makes only those.
    pub idle_ms: u64,
    /// Its cables that carry traffic.
    pub working_cables: usize,
    /// The memory that its process holds.
    pub memory_bytes: u64,
    /// Whether its program has said that it is ending.
    pub(crate) finishing: bool,
    /// Whether messages that it has sent may still be on their way, or have to be sent again.
    pub(crate) unacked: bool,
    /// The set of ranks that it hears over the cables, and not over the network.
    pub(crate) cables_only: u64,
    /// Its flight recorder: the calls that it started last, oldest first.
    pub recent: Vec<Record>,
}

/// How far a rank has come in one group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GroupMark {
    pub group: u64,
    pub calls: u64,
    /// A hash of the signatures of all those calls.
    pub hash: u64,
}

/// A call that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    /// The call.
    pub call: Record,
    /// The rank that it cannot go on without, if any.
    pub on: Option<WorldRank>,
}
