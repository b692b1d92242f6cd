//! What a sweep has measured so far, and the folder that keeps it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use boltmesh_cluster::Diagnostic;
use boltmesh_cluster::text::list;
use boltmesh_output::files::{Destination, cannot_write};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::strategy::Strategy;

const FILE: &str = "sweep.json";
const VERSION: u32 = 1;

/// What splits the model for `tensor` and `pipeline`.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loader {
    Boltmesh,
    /// A sweep that was begun before boltmesh had a loader goes on with mlx-lm's.
    #[default]
    Stock,
}

/// One way to load the model.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Configuration {
    pub nodes: usize,
    pub strategy: Strategy,
    /// How many just like it come before.
    pub copy: usize,
}

impl fmt::Display for Configuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.strategy {
            Strategy::Single => write!(f, "single")?,
            strategy => write!(f, "{strategy} on {}", self.nodes)?,
        }
        if self.copy > 0 {
            write!(f, " (copy {})", self.copy + 1)?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub prompt_tokens: usize,
    pub batch: usize,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prompt {}, batch {}", self.prompt_tokens, self.batch)
    }
}

/// What must be the same for a sweep to be resumed.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub model: String,
    pub configurations: Vec<Configuration>,
    pub workloads: Vec<Workload>,
    pub tokens: usize,
    pub prefill_step_size: usize,
    pub hosts: Vec<String>,
    pub source: String,
    pub cabling: Vec<Vec<Vec<String>>>,
    pub variables: BTreeMap<String, String>,
}

impl Settings {
    /// The ranks that a configuration of this size runs on: the first ones that cables connect.
    pub fn members(&self, nodes: usize) -> Vec<usize> {
        let mut members = vec![0];
        while members.len() < nodes {
            let mut others = (0..self.hosts.len()).filter(|rank| !members.contains(rank));
            let is_cabled = |&rank: &usize| {
                members
                    .iter()
                    .any(|&member| !self.cabling[member][rank].is_empty())
            };
            let next = others.clone().find(is_cabled).or(others.next());
            members.push(next.expect("a configuration has no more nodes than the cluster"));
        }
        members.sort_unstable();
        members
    }
}

/// One rank's load.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Loaded {
    pub seconds: f64,
    pub weights_bytes: u64,
    pub peak_bytes: u64,
}

/// One rank's run of a workload.
#[derive(Clone, Serialize, Deserialize)]
pub struct Timed {
    pub prefill_s: f64,
    pub first_token_s: f64,
    pub decode_s: f64,
    pub peak_bytes: u64,
    /// A checksum of the batch's tokens at each of the first steps. The first release kept none.
    #[serde(default)]
    pub token_digests: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Load {
    pub configuration: Configuration,
    /// 0 is the warm-up.
    pub round: usize,
    pub ranks: Vec<Loaded>,
    /// What the loader said of the split.
    #[serde(default)]
    pub messages: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Trial {
    pub configuration: Configuration,
    pub workload: Workload,
    pub round: usize,
    pub ranks: Vec<Timed>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    pub impossible: bool,
    pub reason: String,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    version: u32,
    #[serde(default)]
    pub loader: Loader,
    pub settings: Settings,
    /// Each host's hardware and software, once for each state in which it was seen.
    pub machines: BTreeSet<BTreeMap<String, String>>,
    pub loads: Vec<Load>,
    pub trials: Vec<Trial>,
    /// Not kept, so that a sweep tries again when it is resumed.
    #[serde(skip)]
    pub failures: Vec<(Configuration, Workload, Failure)>,
}

impl Record {
    pub fn new(settings: Settings) -> Self {
        Self {
            version: VERSION,
            loader: Loader::Boltmesh,
            settings,
            machines: BTreeSet::new(),
            loads: Vec::new(),
            trials: Vec::new(),
            failures: Vec::new(),
        }
    }

    pub fn failure(&self, configuration: Configuration, workload: Workload) -> Option<&Failure> {
        let found = self
            .failures
            .iter()
            .find(|failed| (failed.0, failed.1) == (configuration, workload));
        found.map(|failed| &failed.2)
    }

    pub fn trials_of(
        &self,
        configuration: Configuration,
        workload: Workload,
    ) -> impl Iterator<Item = &Trial> {
        self.trials
            .iter()
            .filter(move |trial| (trial.configuration, trial.workload) == (configuration, workload))
    }

    pub fn loads_of(&self, configuration: Configuration) -> impl Iterator<Item = &Load> + Clone {
        self.loads
            .iter()
            .filter(move |load| load.configuration == configuration)
    }

    fn is_sound(&self) -> bool {
        let is_time = |seconds: f64| seconds > 0.0 && seconds < 1e9;
        let loads = self.loads.iter().all(|load| {
            load.ranks.len() == load.configuration.nodes
                && load.ranks.iter().all(|rank| is_time(rank.seconds))
        });
        loads
            && self.trials.iter().all(|trial| {
                let mut times = trial
                    .ranks
                    .iter()
                    .flat_map(|rank| [rank.prefill_s, rank.first_token_s, rank.decode_s]);
                trial.ranks.len() == trial.configuration.nodes && times.all(is_time)
            })
    }
}

/// The output directory, which only one sweep at a time may use.
pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let lock = fs::create_dir_all(path).and_then(|()| File::open(path));
        let lock = lock.map_err(|error| cannot_write(path, &error))?;
        // A file system that has no locks is no reason to stop.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            let cause = format!("another sweep is running in {}", path.display());
            let next = "wait for it, or give another --output";
            bail!(Diagnostic::new(cause, next));
        }
        Destination::check(&path.join(FILE))?;
        Ok(Self {
            path: path.into(),
            _lock: lock,
        })
    }

    /// The record that is there, or else an empty one.
    pub fn resume(&self, settings: Settings) -> Result<Record> {
        let path = self.path.join(FILE);
        let name = path.display();
        let next = "give another --output, or delete that file to start again";
        let unusable = |fault: &str| Diagnostic::new(format!("{name} {fault}"), next);
        let stored = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Record::new(settings)),
            read => read.with_context(|| format!("cannot read {name}"))?,
        };
        let stored: Value = serde_json::from_slice(&stored).unwrap_or_default();
        let is_later = stored["version"]
            .as_u64()
            .is_some_and(|version| version > VERSION.into());
        ensure!(!is_later, unusable("is from a later version of boltmesh"));
        let record = Record::deserialize(&stored).ok().filter(Record::is_sound);
        let record = record.ok_or_else(|| unusable("is damaged"))?;
        if record.trials.is_empty() {
            return Ok(Record::new(settings));
        }
        let wanted = json!(settings);
        let differing = wanted
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, value)| stored["settings"][key] != **value);
        let differing: Vec<_> = differing.map(|(key, _)| key.replace('_', " ")).collect();
        let fault = format!("holds a sweep that differs in its {}", list(&differing));
        ensure!(differing.is_empty(), unusable(&fault));
        Ok(record)
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        self.write(FILE, &serde_json::to_string(record)?)
    }

    pub fn write(&self, name: &str, contents: &str) -> Result<()> {
        Destination::check(&self.path.join(name))?.write(contents)
    }
}
