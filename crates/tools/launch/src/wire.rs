//! What a launcher and a rank's agent say to each other, over pipes or through ssh.
//!
//! The agent prints [`GREETING`]; after that, each message is a length and a postcard value.
//! Both kinds of data wait for credit, so a full pipe never stands in the way of a signal or an exit.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use boltmesh::events::Event;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Marks the end of whatever a login shell printed. Both sides must be of one version.
pub const GREETING: &str = concat!("boltmesh agent ", env!("CARGO_PKG_VERSION"));
/// How the greeting begins, and each line of the script that comes before a remote agent.
pub const LINE_START: &str = "boltmesh agent ";
/// The most data in one message.
pub const CHUNK_BYTES: usize = 64 << 10;
/// How many chunks of one output stream may be on their way to the screen.
pub const OUTPUT_WINDOW_CHUNKS: usize = 4;
/// How often a launcher with nothing to say sends [`Order::Beat`].
pub const BEAT: Duration = Duration::from_secs(1);
/// A connection that ends after this much silence was ended by the network, and not on purpose.
pub const OUT_OF_REACH: Duration = Duration::from_secs(3);
const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// What a rank runs.
#[derive(Clone, Serialize, Deserialize)]
pub enum Program {
    /// A user's program. `found` is where the launcher's own `PATH` has it.
    User {
        name: OsString,
        found: Option<PathBuf>,
    },
    /// The agent's own executable.
    Boltmesh,
}

/// All that an agent needs to prepare its rank.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    pub rank: usize,
    pub program: Program,
    pub args: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// Whether MLX is pointed at boltmesh.
    pub uses_library: bool,
    /// The directory to start in; without one, the agent's own.
    pub directory: Option<PathBuf>,
    /// Whether to refuse, rather than warn, if the directory is missing.
    pub needs_directory: bool,
    pub matrix_json: String,
    /// From SIGTERM to SIGKILL.
    pub grace: Duration,
    /// How long a silent launcher is believed to be alive.
    pub idle_timeout: Option<Duration>,
    pub has_cables: bool,
    pub trace: Option<Trace>,
    /// Whether the rank's input and output are a terminal, and of what size.
    pub terminal: Option<Window>,
}

/// The value that a list of variables gives to one of them: later entries override earlier ones.
pub fn value_of(env: &[(OsString, OsString)], name: &str) -> Option<OsString> {
    Some(env.iter().rfind(|(key, _)| key == name)?.1.clone())
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Window {
    pub rows: u16,
    pub columns: u16,
}

/// What becomes of a rank's trace.
#[derive(Clone, Serialize, Deserialize)]
pub enum Trace {
    /// The rank writes it in this directory.
    Into(PathBuf),
    /// The agent sends it when the job has ended.
    Sent,
}

/// How a trace that is sent comes, in this order.
#[derive(Clone, Serialize, Deserialize)]
pub enum TraceNews {
    /// Where the rank writes it.
    At(PathBuf),
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    End,
}

/// From the launcher.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Prepare(Box<Spec>),
    Start {
        coordinator: String,
    },
    /// The job has cables, and a rank on the launcher's machine. However the job ends, this rank
    /// learns of it over them, so its agent need never give the launcher up for silence.
    Anchored,
    /// One chunk at a time: the next waits for [`Report::InputTaken`].
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    InputEnd,
    /// Returns the credit for one chunk of output.
    Printed(Stream),
    Interrupt,
    /// SIGTERM now, and SIGKILL after the grace. The end of the connection means the same.
    End,
    Kill,
    /// Every rank has exited.
    Dismiss,
    Pause,
    Resume,
    Beat,
}

/// From an agent, which exits once the job is ending and all its rank's processes have gone.
#[derive(Clone, Serialize, Deserialize)]
pub enum Report {
    Ready(Ready),
    Refused(Refusal),
    Started {
        pid: i32,
        scratch: PathBuf,
    },
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    InputTaken,
    /// The rank will read no more.
    InputClosed,
    /// The rank has told of this. Those that came before its exit are reported before it.
    Event(Event),
    Exited(Exit),
    /// The grace ran out.
    Killed,
    Trace(TraceNews),
    /// The answer to [`Order::Beat`].
    Beat,
}

/// Why a rank cannot start, and the exit code that says so.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    pub code: u8,
    pub cause: String,
}

impl<E: Into<anyhow::Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self {
            code: 1,
            cause: boltmesh_output::explain(&error.into()),
        }
    }
}

/// The answer to [`Order::Prepare`].
#[derive(Clone, Serialize, Deserialize)]
pub struct Ready {
    /// From rank 0: a port that is kept free for the coordinator.
    pub port: Option<u16>,
    /// The addresses of the launcher and of the agent, as sshd sees them.
    pub ssh_ends: Option<(String, String)>,
    /// From rank 0: its addresses that are on a VPN, each after its interface.
    pub tunnels: Vec<(String, IpAddr)>,
    pub warning: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

/// How a rank ended. Signals carry their names because systems number them differently.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal { number: u8, name: String },
}

impl Exit {
    /// The code that a shell would give.
    pub fn code(&self) -> u8 {
        match self {
            Self::Code(code) => *code,
            Self::Signal { number, .. } => number.saturating_add(128),
        }
    }

    pub fn is_signal(&self, names: &[&str]) -> bool {
        matches!(self, Self::Signal { name, .. } if names.contains(&name.as_str()))
    }
}

pub fn write(to: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    to.write_all(&frame)
}

pub fn read<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "an oversized message",
        ));
    }
    let mut frame = vec![0; length];
    from.read_exact(&mut frame)?;
    postcard::from_bytes(&frame).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Writes messages on a thread of its own, and `beat` when there are none, until the senders go.
/// The thread returns whether it wrote them all.
pub fn writer<T: Serialize + Clone + Send + 'static>(
    mut to: impl Write + Send + 'static,
    beat: Option<T>,
) -> (Sender<T>, JoinHandle<bool>) {
    let (sender, messages) = mpsc::channel();
    let thread = std::thread::spawn(move || {
        loop {
            let message = match &beat {
                None => messages.recv().ok(),
                Some(beat) => match messages.recv_timeout(BEAT) {
                    Err(RecvTimeoutError::Timeout) => Some(beat.clone()),
                    received => received.ok(),
                },
            };
            match message {
                Some(message) if write(&mut to, &message).is_ok() => {}
                unsent => return unsent.is_none(),
            }
        }
    });
    (sender, thread)
}
