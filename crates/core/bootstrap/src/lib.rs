//! How the ranks of a job find and recognise each other over TCP.
//! Internal to boltmesh: no part of it is stable.
//!
//! 1. Every rank calls rank 0 at the coordinator address, and says who it is and where it listens.
//! 2. When all have come and agree, rank 0 has each call the ranks below it. Pairs that fail are
//!    tried again the other way round.
//! 3. Rank 0 tells both ends of each pair which connections count.
//!
//! Any fault goes through rank 0, so all ranks report the same cause. Every connection starts with
//! a handshake that proves the job's secret both ways. Nothing after it is encrypted or signed, and
//! without a secret anyone who can reach the coordinator can join, refuse or observe the job.

mod acceptor;
mod agreement;
mod coordinator;
mod handshake;
mod host;
mod listener;
mod member;
mod message;
mod system;
mod wire;

use std::fmt;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use boltmesh_base::{Diagnostic, MAX_RANKS};
use serde::{Deserialize, Serialize};

use coordinator::Coordinator;
pub use listener::{Listener, ListenerGuard};
use message::{Claim, MAX_TERMS_BYTES, Reply, Request, plain};
pub use wire::Wire;

/// How long a fault is kept on offer for ranks that have not yet arrived.
const GRACE: Duration = Duration::from_secs(2);
/// How long a process that is known to be there may take to answer.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// What one rank knows of the job that it is to join.
#[derive(Clone)]
pub struct BootstrapConfig {
    /// This rank.
    pub rank: usize,
    /// How many ranks the job has.
    pub size: usize,
    /// The `address:port` at which rank 0 listens. The address may be a name, or IPv6 in brackets.
    pub coordinator: String,
    /// What every rank must know. It is never sent.
    pub secret: Option<Vec<u8>>,
    /// Named values that must be equal on all ranks; 8 KiB in all.
    pub terms: Vec<(String, String)>,
    /// How long to wait for the other ranks to arrive.
    pub timeout: Duration,
}

/// The ranks of a job, connected.
#[derive(Debug)]
pub struct Bootstrapped {
    /// Each rank's host name, without control characters.
    pub hosts: Vec<String>,
    /// How many ranks are on this one's machine, itself included. Macs may share a name.
    pub ranks_here: usize,
    /// The connections to each rank. `None` for this rank, and at both ends of a pair that cannot
    /// connect. Rank 0 has a pair with everyone.
    pub peers: Vec<Option<Pair>>,
    /// Rank 0's listener. A job of one rank uses no network, and has none.
    pub listener: Option<Listener>,
}

/// Two connections to one rank: blocking, `TCP_NODELAY`, with nothing of the handshake unread.
#[derive(Debug)]
pub struct Pair {
    /// For the control plane.
    pub control: TcpStream,
    /// For messages.
    pub data: TcpStream,
}

/// Why the ranks could not connect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootstrapError {
    /// What happened, and what to do.
    pub diagnostic: Diagnostic,
    /// The rank at fault, if one is known. It may be a claim that is out of range.
    pub rank: Option<usize>,
}

impl BootstrapError {
    fn new(rank: impl Into<Option<usize>>, cause: String, next: &str) -> Self {
        Self {
            diagnostic: Diagnostic::new(cause, next),
            rank: rank.into(),
        }
    }

    /// Makes an error from the wire fit to print.
    fn tidied(self) -> Self {
        let tidy = |text: &str| {
            let lines: Vec<_> = text.lines().take(16).map(|l| plain(l, 1000)).collect();
            let mut text = lines.join("\n");
            text.truncate(text.floor_char_boundary(4000));
            text
        };
        let Diagnostic { cause, next } = &self.diagnostic;
        Self::new(self.rank, tidy(cause), &tidy(next))
    }
}

impl fmt::Display for BootstrapError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.diagnostic.fmt(f)
    }
}

impl std::error::Error for BootstrapError {}

/// Waits for all ranks of a job, in whatever order they start, and connects them.
///
/// After a fault, rank 0 stays for up to 2 s to tell the ranks that are still on their way.
pub fn bootstrap(config: &BootstrapConfig) -> Result<Bootstrapped, BootstrapError> {
    let year = Duration::from_secs(365 * 24 * 3600);
    let deadline = Instant::now() + config.timeout.min(year);
    let secret = config.secret.as_deref();
    if let Err(error) = check(config) {
        let Diagnostic { cause, next } = &error.diagnostic;
        refuse(Some(config.rank), &config.coordinator, secret, cause, next);
        return Err(error);
    }
    let claim = Claim {
        rank: config.rank,
        size: config.size,
        terms: config.terms.clone(),
        host: system::host_name(),
        boot: system::boot_id(),
    };
    if claim.size == 1 {
        return Ok(Bootstrapped {
            hosts: vec![claim.host],
            ranks_here: 1,
            peers: vec![None],
            listener: None,
        });
    }
    let who = format!("rank {}", claim.rank);
    let resolved_by = deadline.max(Instant::now() + GRACE);
    let coordinator = Coordinator::find(&config.coordinator, secret, who, resolved_by)?;
    match claim.rank {
        0 => host::bootstrap(&coordinator, claim, deadline),
        _ => member::bootstrap(&coordinator, claim, deadline),
    }
}

fn check(config: &BootstrapConfig) -> Result<(), BootstrapError> {
    let BootstrapConfig { rank, size, .. } = *config;
    let terms = config.terms.iter();
    let terms_bytes: usize = terms.map(|(k, v)| k.len() + v.len() + 4).sum();
    let (cause, next) = if !(1..=MAX_RANKS).contains(&size) {
        (
            format!("rank {rank} was told that the job has {size} ranks"),
            format!("start from 1 to {MAX_RANKS} ranks"),
        )
    } else if rank >= size {
        (
            format!("rank {rank} is out of range in a job of {size}"),
            format!("number the ranks from 0 to {}", size - 1),
        )
    } else if terms_bytes > MAX_TERMS_BYTES {
        (
            format!("rank {rank} has {terms_bytes} bytes of settings to compare"),
            format!("keep them within {MAX_TERMS_BYTES} bytes"),
        )
    } else {
        return system::allow_descriptors(rank, size);
    };
    Err(BootstrapError::new(rank, cause, &next))
}

/// Tells the other ranks that this one cannot join, so that they need not wait for it.
///
/// It returns within about 2 s, whether or not anyone was told. `rank` is `None` if that is the
/// setting which is bad. The others see `cause` with the rank in front, unless it starts with it.
pub fn refuse(
    rank: Option<usize>,
    coordinator: &str,
    secret: Option<&[u8]>,
    cause: &str,
    next: &str,
) {
    let deadline = Instant::now() + GRACE;
    let who = match rank {
        Some(rank) => format!("rank {rank}"),
        None => "a rank".into(),
    };
    let cause = match cause.strip_prefix(&who) {
        Some(rest) if !rest.starts_with(|c: char| c.is_ascii_digit()) => cause.into(),
        _ => format!("{who} ({}) cannot join: {cause}", system::host_name()),
    };
    let error = BootstrapError::new(rank, cause, next).tidied();
    let Ok(coordinator) = Coordinator::find(coordinator, secret, who, deadline) else {
        return;
    };
    let tell = |deadline| {
        let request = |_: &_| Ok(Request::Refuse(error.clone()));
        coordinator.call_until(deadline, request).is_ok()
    };
    // A rank that does not know its number may be rank 0, if nobody else turns out to be.
    if rank.is_none() && tell(deadline - GRACE / 2) {
        return;
    }
    if rank.unwrap_or(0) == 0
        && let Ok(mut acceptor) = coordinator.listen()
    {
        host::turn_away(&mut acceptor, &error, None, deadline);
    } else {
        tell(deadline);
    }
}

/// Asks a running job for what its rank 0 passed to [`Listener::serve`].
pub fn observe(coordinator: &str, secret: Option<&[u8]>) -> Result<String, BootstrapError> {
    let deadline = Instant::now() + REPLY_TIMEOUT;
    let coordinator = Coordinator::find(coordinator, secret, "this command".into(), deadline)?;
    match coordinator.call(deadline, &mut |_| Ok(Request::Observe)) {
        Ok((_, Reply::Status(status))) => Ok(status),
        Ok((_, Reply::Fault(error))) => Err(error.tidied()),
        Ok(_) => Err(coordinator.explain(handshake::Failure::Stranger)),
        Err(handshake::Failure::Io(error))
            if error.kind() == std::io::ErrorKind::ConnectionRefused =>
        {
            let cause = format!("no job is running at {coordinator}");
            let next = "check the address and port";
            Err(BootstrapError::new(None, cause, next))
        }
        Err(failure) => Err(coordinator.explain(failure)),
    }
}
