//! What a job says of itself: one rank's counts, and every rank's flight recorder.

use std::fmt::Write;

use boltmesh_base::text::count;
use boltmesh_engine::{Engine, RankState};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// What one rank has done.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The collectives, sends and receives that it has started.
    pub calls: u64,
    /// What it has sent: an entry for each cable, and for each other path that it has used.
    pub traffic: Vec<PathStats>,
    /// Its RDMA devices.
    pub devices: Vec<DeviceStats>,
}

/// What a rank has sent to one peer by one path.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PathStats {
    /// The rank of the job that was sent to.
    pub peer: usize,
    /// The cable's device, `shm`, `tcp`, or `tcp-control` for what was relayed or sent again.
    pub path: String,
    /// The bytes of payload.
    pub bytes: u64,
    /// How many of those were on their way between two ranks that share no cable, whether this
    /// rank is the first of them or lies between. `peer` is then the next hop.
    pub forwarded_bytes: u64,
}

/// What a rank uses of one RDMA device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceStats {
    /// The device.
    pub name: String,
    /// The memory regions registered with it.
    pub regions: usize,
    /// The size of its bulk requests, unless only single frames passed the self-test.
    pub bulk_segment_bytes: Option<usize>,
}

impl Stats {
    pub(crate) const NONE: Self = Self {
        calls: 0,
        traffic: Vec::new(),
        devices: Vec::new(),
    };

    pub(crate) fn new(engine: &Engine, devices: Vec<DeviceStats>) -> Self {
        let traffic = engine.traffic().into_iter().map(|traffic| PathStats {
            peer: traffic.peer,
            path: traffic.path.to_string(),
            bytes: traffic.bytes,
            forwarded_bytes: traffic.forwarded_bytes,
        });
        Self {
            calls: engine.calls(),
            traffic: traffic.collect(),
            devices,
        }
    }

    pub(crate) fn describe(&self, rank: usize) -> String {
        let calls = count(self.calls as usize, "collective call");
        let mut text = format!("rank {rank} made {calls}");
        for PathStats {
            peer,
            path,
            bytes,
            forwarded_bytes,
        } in &self.traffic
        {
            let device = self.devices.iter().find(|device| device.name == *path);
            let regions = device.map(|device| format!(", {} memory regions", device.regions));
            let regions = regions.unwrap_or_default();
            let forwarded = match forwarded_bytes {
                0 => String::new(),
                bytes => format!("; {bytes} of the bytes were forwarded"),
            };
            write!(
                text,
                "\n  to rank {peer} on {path}: {bytes} bytes{regions}{forwarded}"
            )
            .expect("a string takes any text");
        }
        text
    }
}

/// One rank of a live job, as rank 0 last heard from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankStatus {
    /// The rank.
    pub rank: usize,
    /// Its machine's name.
    pub host: String,
    /// `computing`, `in a call`, `silent`, `left` or `dead`.
    pub state: String,
    /// Its calls that are under way, and whom each waits for.
    pub waiting: Vec<String>,
    /// The time since any of its calls started or made progress.
    pub still_ms: u64,
    /// The calls that it started last, oldest first.
    pub recent: Vec<String>,
    /// The time since the ranks met.
    #[serde(default)]
    pub up_ms: u64,
    /// The time since it started a call of more than two elements. An idle server makes no such call.
    #[serde(default)]
    pub idle_ms: u64,
    /// The time since anything was heard from it.
    #[serde(default)]
    pub silent_ms: u64,
    /// The cables that the device matrix gives it.
    #[serde(default)]
    pub cables: usize,
    /// How many of them carry traffic.
    #[serde(default)]
    pub working_cables: usize,
    /// The memory that its process holds; on a Mac, the GPU's too.
    #[serde(default)]
    pub memory_bytes: u64,
}

impl RankStatus {
    /// [`Self::state`] as a value.
    #[doc(hidden)]
    pub fn kind(&self) -> Option<RankState> {
        let named = RankState::NAMES
            .iter()
            .find(|(_, name)| *name == self.state);
        named.map(|&(state, _)| state)
    }
}

/// Rank 0's answer to [`status`].
pub(crate) fn answer(engine: &Engine, hosts: &[String]) -> String {
    let ranks = engine.view::<Vec<_>>().into_iter().zip(hosts).enumerate();
    let ranks = ranks.map(|(rank, (view, host))| {
        let named = RankState::NAMES.iter().find(|(it, _)| *it == view.state);
        let (_, state) = *named.expect("every state has a name");
        let waiting = view.status.waits.iter().map(|wait| match wait.on {
            Some(on) => format!("{}, for rank {on}", wait.call),
            None => wait.call.to_string(),
        });
        RankStatus {
            rank,
            host: host.clone(),
            state: state.into(),
            waiting: waiting.collect(),
            still_ms: view.status.still_ms
                + view.silent_for.as_millis() as u64 * u64::from(view.state == RankState::Silent),
            up_ms: engine.age().as_millis() as u64,
            idle_ms: view.status.idle_ms,
            silent_ms: view.silent_for.as_millis() as u64,
            cables: view.cables,
            working_cables: view.status.working_cables,
            memory_bytes: view.status.memory_bytes,
            recent: view.status.recent.iter().map(ToString::to_string).collect(),
        }
    });
    serde_json::to_string(&ranks.collect::<Vec<_>>()).expect("statuses are plain data")
}

/// Asks the live job whose rank 0 listens at `coordinator` what each rank is doing.
pub fn status(coordinator: &str, secret: Option<&[u8]>) -> Result<Vec<RankStatus>> {
    let answer = boltmesh_bootstrap::observe(coordinator, secret).map_err(Error::from_bootstrap)?;
    serde_json::from_str(&answer).map_err(|error| {
        let cause = format!("the job's status cannot be read: {error}");
        Error::setup(None, cause, "ask with the boltmesh that the job runs")
    })
}
