//! What a rank must know to join a job, and how the environment says it.

use std::cell::RefCell;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use boltmesh_base::{Diagnostic, Matrix};
use boltmesh_trace::format::{DEFAULT_SLOTS, SLOTS};

use crate::{Error, Result};

const RANK: [&str; 2] = ["MLX_RANK", "JACCL_RANK"];
const DEVICES: [&str; 2] = ["MLX_IBV_DEVICES", "JACCL_IBV_DEVICES"];
const COORDINATOR: [&str; 2] = ["MLX_JACCL_COORDINATOR", "JACCL_COORDINATOR"];

/// Far more than the matrix of 64 ranks takes, so that a wrong path is refused quickly.
const MAX_MATRIX_BYTES: u64 = 4 << 20;

/// Gives the value of a variable.
type Source<'a> = &'a dyn Fn(&'static str) -> Option<OsString>;

/// One rank's settings. Each field names the variable from which [`Config::from_env`] reads it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// This rank: `MLX_RANK` or `JACCL_RANK`.
    pub rank: usize,
    /// `devices[i][j]` lists rank i's devices that are cabled to rank j, and is the same on every
    /// rank: the JSON file at `MLX_IBV_DEVICES` or `JACCL_IBV_DEVICES`.
    pub devices: Vec<Vec<Vec<String>>>,
    /// The `address:port` where rank 0 listens: `MLX_JACCL_COORDINATOR` or `JACCL_COORDINATOR`.
    pub coordinator: String,
    /// What ranks prove that they know, in order to get in: `BOLTMESH_SECRET`.
    pub secret: Option<Vec<u8>>,
    /// The verbs library, if not the system's: `BOLTMESH_VERBS_LIB`.
    pub verbs_library: Option<PathBuf>,
    /// Whether to checksum every message that this rank sends: `BOLTMESH_CHECKSUM=1`.
    pub checksum: bool,
    /// Whether ranks on one machine use TCP in place of shared memory: `BOLTMESH_LINK=tcp`.
    pub tcp_only: bool,
    /// The messages of 256 KiB that may be in flight on a cable: `BOLTMESH_DEPTH`.
    pub depth: usize,
    /// How long a rank may be silent, or ranks wait for each other: `BOLTMESH_TIMEOUT`, in seconds.
    /// Joining waits six times as long for the last rank.
    pub timeout: Duration,
    /// How long the program may wait for any one call: `BOLTMESH_DEADLINE`, in seconds.
    pub deadline: Option<Duration>,
    /// Extra threads for bulk copying and adding; by default as free cores allow: `BOLTMESH_WORKERS`.
    pub workers: Option<usize>,
    /// Whether to print [`crate::Stats`] to standard error on closing: `BOLTMESH_STATS=1`.
    pub print_stats: bool,
    /// A directory in which to record every call, for `boltmesh trace`: `BOLTMESH_TRACE`.
    pub trace: Option<PathBuf>,
    /// How many of its latest calls a rank's trace has room for: `BOLTMESH_TRACE_CALLS`.
    pub trace_calls: usize,
}

impl Config {
    /// The default settings for a rank.
    pub fn new(
        rank: usize,
        devices: Vec<Vec<Vec<String>>>,
        coordinator: impl Into<String>,
    ) -> Self {
        Self {
            rank,
            devices,
            coordinator: coordinator.into(),
            secret: None,
            verbs_library: None,
            checksum: false,
            tcp_only: false,
            depth: boltmesh_transport::verbs::DEFAULT_DEPTH,
            timeout: boltmesh_engine::limits::DEFAULT_TIMEOUT,
            deadline: None,
            workers: None,
            print_stats: false,
            trace: None,
            trace_calls: DEFAULT_SLOTS,
        }
    }

    /// Reads the variables that `boltmesh run` and `mlx.launch --backend jaccl` set.
    pub fn from_env() -> Result<Self> {
        let rank = required(RANK)?;
        let rank = rank.trim().parse().map_err(|_| {
            let cause = format!("{} is {rank:?}, which is not a rank", RANK[0]);
            Error::setup(None, cause, "number the ranks from 0")
        })?;
        Self::from_env_for(rank).map_err(|error| cannot_start(rank, error.0.diagnostic))
    }

    /// Whether any of the variables that describe a job is set.
    #[doc(hidden)]
    pub fn is_in_env() -> bool {
        let mut names = [RANK, DEVICES, COORDINATOR].into_iter().flatten();
        names.any(|name| text(name).is_some())
    }

    fn from_env_for(rank: usize) -> Result<Self> {
        let matrix = read_matrix(Path::new(&required(DEVICES)?))?;
        let mut config = Self::new(rank, matrix.rows().to_vec(), required(COORDINATOR)?);
        config.read(&|name| env::var_os(name))?;
        Ok(config)
    }

    /// Changes one setting, given by the name and the text of its `BOLTMESH_` variable.
    #[doc(hidden)]
    pub fn set(&mut self, name: &str, value: &OsStr) -> Result<()> {
        let known = RefCell::new(Vec::new());
        let outcome = self.read(&|asked| {
            known.borrow_mut().push(asked);
            (asked == name).then(|| value.into())
        });
        outcome
            .map_err(|error| Error::usage(error.0.diagnostic.cause, &error.0.diagnostic.next))?;
        let known = known.into_inner();
        if !known.contains(&name) {
            let next = format!("name one of {}", known.join(", "));
            return Err(Error::usage(format!("{name:?} is not a setting"), &next));
        }
        Ok(())
    }

    /// Takes on the settings for which `source` has a value.
    fn read(&mut self, source: Source<'_>) -> Result<()> {
        self.secret = secret(source).or(self.secret.take());
        let library = given(source, "BOLTMESH_VERBS_LIB").map(PathBuf::from);
        self.verbs_library = library.or(self.verbs_library.take());
        self.checksum = switch(source, "BOLTMESH_CHECKSUM")?.unwrap_or(self.checksum);
        self.print_stats = switch(source, "BOLTMESH_STATS")?.unwrap_or(self.print_stats);
        let is_tcp = |link: &str| (link == "tcp").then_some(true);
        self.tcp_only |= optional(source, "BOLTMESH_LINK", "tcp", is_tcp)?.is_some();
        self.depth = number(source, "BOLTMESH_DEPTH")?.unwrap_or(self.depth);
        self.workers = number(source, "BOLTMESH_WORKERS")?.or(self.workers);
        self.timeout = seconds(source, "BOLTMESH_TIMEOUT")?.unwrap_or(self.timeout);
        self.deadline = seconds(source, "BOLTMESH_DEADLINE")?.or(self.deadline);
        let trace = given(source, "BOLTMESH_TRACE").map(PathBuf::from);
        self.trace = trace.or(self.trace.take());
        self.trace_calls = number(source, "BOLTMESH_TRACE_CALLS")?.unwrap_or(self.trace_calls);
        Ok(())
    }

    /// Checks the settings, and returns the matrix.
    pub(crate) fn validate(&self) -> Result<Matrix> {
        let refusal = |diagnostic| cannot_start(self.rank, diagnostic);
        let refuse = |what: String, next: &str| Err(refusal(Diagnostic::new(what, next)));
        let matrix = Matrix::new(self.devices.clone()).map_err(refusal)?;
        if self.rank >= matrix.ranks() {
            let (ranks, last) = (matrix.ranks(), matrix.ranks() - 1);
            let what = format!("it is out of range, as the device matrix has {ranks} ranks");
            return refuse(what, &format!("number the ranks from 0 to {last}"));
        }
        if self.depth == 0 {
            return refuse("its depth is 0".into(), "set BOLTMESH_DEPTH to 1 or more");
        }
        if !(0.1..=1e7).contains(&self.timeout.as_secs_f64()) {
            let what = format!("its time-out is {:?}", self.timeout);
            return refuse(what, "set BOLTMESH_TIMEOUT to between 0.1 and 10000000");
        }
        if let Some(workers @ 65..) = self.workers {
            let what = format!("it is to have {workers} workers");
            return refuse(what, "set BOLTMESH_WORKERS to at most 64");
        }
        if !SLOTS.contains(&self.trace_calls) {
            let what = format!("its trace is to hold {} calls", self.trace_calls);
            let (least, most) = SLOTS.into_inner();
            let next = format!("set BOLTMESH_TRACE_CALLS to between {least} and {most}");
            return refuse(what, &next);
        }
        Ok(matrix)
    }
}

fn cannot_start(rank: usize, Diagnostic { cause, next }: Diagnostic) -> Error {
    let cause = format!("rank {rank} cannot start: {cause}");
    Error::setup(Some(rank), cause, &next)
}

/// As much of the rank, the coordinator and the secret as can be read from a faulty environment.
pub(crate) fn address_from_env() -> (Option<usize>, Option<String>, Option<Vec<u8>>) {
    let rank = required(RANK)
        .ok()
        .and_then(|rank| rank.trim().parse().ok());
    let secret = secret(&|name| env::var_os(name));
    (rank, required(COORDINATOR).ok(), secret)
}

fn given(source: Source<'_>, name: &'static str) -> Option<OsString> {
    source(name).filter(|value| !value.is_empty())
}

fn secret(source: Source<'_>) -> Option<Vec<u8>> {
    given(source, "BOLTMESH_SECRET").map(OsString::into_vec)
}

fn text(name: &str) -> Option<String> {
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

fn required([name, alias]: [&str; 2]) -> Result<String> {
    match (text(name), text(alias)) {
        (Some(one), Some(other)) if one != other => Err(Error::setup(
            None,
            format!("{name} is {one:?} but {alias}, its other name, is {other:?}"),
            "unset one of them",
        )),
        (Some(value), _) | (_, Some(value)) => Ok(value),
        (None, None) => Err(Error::setup(
            None,
            format!("{name} is not set, so this process is not a rank of a job"),
            "start it with `boltmesh run -n 2 -- PROGRAM`, or with `mlx.launch --backend jaccl`",
        )),
    }
}

fn optional<T>(
    source: Source<'_>,
    name: &'static str,
    expected: &str,
    read: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let read = |value: OsString| {
        read(value.to_string_lossy().trim()).ok_or_else(|| {
            let next = format!("set it to {expected}, or unset it");
            Error::setup(None, format!("{name} is {value:?}"), &next)
        })
    };
    given(source, name).map(read).transpose()
}

fn switch(source: Source<'_>, name: &'static str) -> Result<Option<bool>> {
    let read = |value: &str| matches!(value, "0" | "1").then(|| value == "1");
    optional(source, name, "1", read)
}

fn number(source: Source<'_>, name: &'static str) -> Result<Option<usize>> {
    optional(source, name, "a whole number", |value| value.parse().ok())
}

fn seconds(source: Source<'_>, name: &'static str) -> Result<Option<Duration>> {
    optional(source, name, "a number of seconds above 0", |value| {
        let time = Duration::try_from_secs_f64(f64::from_str(value).ok()?).ok()?;
        (!time.is_zero()).then_some(time)
    })
}

fn read_matrix(path: &Path) -> Result<Matrix> {
    let fault = |why: String, next: &str| {
        Error::setup(None, format!("the device matrix {path:?} {why}"), next)
    };
    let check_path = "set MLX_IBV_DEVICES to the path of the matrix's JSON file";
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_MATRIX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| fault(format!("cannot be read: {error}"), check_path))?;
    if bytes.len() as u64 > MAX_MATRIX_BYTES {
        return Err(fault("is too large to be one".into(), check_path));
    }
    Matrix::parse(&bytes).map_err(|error| fault(format!("is faulty: {}", error.cause), &error.next))
}
