//! `boltmesh status`.

use std::fmt::Write;
use std::io::ErrorKind;
use std::net::{TcpStream, ToSocketAddrs};
use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use boltmesh::clock::local_time;
use boltmesh::{RankState, RankStatus};
use boltmesh_cluster::Diagnostic;
use boltmesh_cluster::text::{list, printable};
use boltmesh_launch::registry::{self, Kind, Record};
use boltmesh_launch::{environment, in_parallel};
use boltmesh_output::table::lined_up;
use boltmesh_output::{byte_size, print};
use boltmesh_serve::status::Status;
use serde::Serialize;

/// A job that has moved no data for this long is idle, and a rank in a call is held up.
const IDLE_MS: u64 = 2000;

const EXAMPLES: &str = "Examples:
  boltmesh status
  BOLTMESH_SECRET=... boltmesh status --coordinator studio-a.local:32323 --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Ask the job whose rank 0 listens here, with BOLTMESH_SECRET if it has a secret
    /// [default: every job and server that you started on this machine]
    #[arg(long, value_name = "ADDRESS:PORT")]
    coordinator: Option<String>,
    /// Also list each rank's last calls
    #[arg(long)]
    calls: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Job {
    coordinator: String,
    /// The launcher's, like the program, if the job is in the registry.
    pid: Option<u32>,
    program: Option<String>,
    ranks: Vec<RankStatus>,
    /// Why there are no ranks to show.
    error: Option<String>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let servers = match args.coordinator {
        Some(_) => Vec::new(),
        None => boltmesh_serve::status::ask_all()?,
    };
    let jobs = match args.coordinator {
        Some(coordinator) => {
            let mut records = registry::live(Kind::Job).unwrap_or_default().into_iter();
            let record = records.find(|record| record.coordinator == coordinator);
            let secret = std::env::var_os(environment::SECRET).filter(|secret| !secret.is_empty());
            let secret = secret.map(|secret| secret.into_encoded_bytes());
            vec![ask(coordinator, secret, record.as_ref())]
        }
        None => in_parallel(registry::live(Kind::Job)?, |record| {
            ask(record.coordinator.clone(), None, Some(&record))
        }),
    };
    let texts = jobs.iter().map(|job| describe(job, args.calls));
    let texts: Vec<_> = servers.iter().map(Status::describe).chain(texts).collect();
    print(match args.json {
        true => format!(
            "{:#}\n",
            serde_json::json!({"version": 1, "jobs": jobs, "servers": servers})
        ),
        false => texts.join("\n"),
    })?;
    ensure!(
        !jobs.is_empty() || !servers.is_empty(),
        Diagnostic::new(
            "no job that you started on this machine is running",
            "for a job from another launcher or machine, give --coordinator ADDRESS:PORT"
        )
    );
    let is_lost =
        |rank: &RankStatus| matches!(rank.kind(), Some(RankState::Silent | RankState::Dead));
    let has_problem = jobs
        .iter()
        .any(|job| job.error.is_some() || job.ranks.iter().any(is_lost));
    Ok(ExitCode::from(u8::from(
        has_problem || !servers.iter().all(Status::is_ready),
    )))
}

fn ask(coordinator: String, secret: Option<Vec<u8>>, record: Option<&Record>) -> Job {
    let secret = secret.or_else(|| record.map(|record| record.secret.clone().into_bytes()));
    let answer = match record {
        Some(record) if record.ranks == 1 => Ok(Vec::new()),
        _ => boltmesh::status(&coordinator, secret.as_deref()),
    };
    let error = answer.as_ref().err().map(|error| match record {
        Some(_) if is_refused(&coordinator) => {
            let cause = "rank 0 is not listening: it has yet to join, or has left";
            Diagnostic::new(cause, "ask again in a moment").to_string()
        }
        _ => error.to_string(),
    });
    Job {
        coordinator,
        pid: record.map(|record| record.pid),
        program: record.map(|record| record.program.clone()),
        ranks: answer.unwrap_or_default(),
        error,
    }
}

fn is_refused(coordinator: &str) -> bool {
    let mut addresses = coordinator.to_socket_addrs().into_iter().flatten();
    addresses.any(|address| {
        let connection = TcpStream::connect_timeout(&address, Duration::from_secs(1));
        connection.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    })
}

fn describe(job: &Job, with_calls: bool) -> String {
    let mut text = format!("job at {}", printable(&job.coordinator));
    if let (Some(pid), Some(program)) = (job.pid, &job.program) {
        let _ = write!(text, ": {}, launched by process {pid}", printable(program));
    }
    if let Some(error) = &job.error {
        return format!("{text}\nerror: {error}\n");
    }
    if job.ranks.is_empty() {
        return format!("{text}\n  one rank, which waits for nobody\n");
    }
    let up = Duration::from_millis(job.ranks[0].up_ms);
    let since = local_time(SystemTime::now().checked_sub(up).unwrap_or(UNIX_EPOCH));
    let idle_ms = job.ranks.iter().map(|rank| rank.idle_ms).min().unwrap_or(0);
    let activity = match idle_ms {
        ..IDLE_MS => "busy".into(),
        _ => format!("idle for {}", span(idle_ms)),
    };
    let up = span(job.ranks[0].up_ms);
    let _ = writeln!(text, "\n  up since {since} ({up}), {activity}");
    // The empty column indents the rest.
    let cells = |rank: &RankStatus| {
        let state = match rank.kind() {
            Some(RankState::Silent) => format!("silent for {}", span(rank.silent_ms)),
            _ if is_held_up(rank) => format!("{} for {}", rank.state, span(rank.still_ms)),
            _ => rank.state.clone(),
        };
        let mut cables = format!("{} of {}", rank.working_cables, rank.cables);
        if rank.cables == 0 {
            cables = "none".into();
        }
        [
            String::new(),
            rank.rank.to_string(),
            rank.host.clone(),
            state,
            cables,
            byte_size(rank.memory_bytes),
            if is_held_up(rank) {
                rank.waiting.join("; ")
            } else {
                String::new()
            },
        ]
    };
    let is_waiting = job.ranks.iter().any(is_held_up);
    let waiting = if is_waiting { "waiting in" } else { "" };
    let heading = ["", "rank", "host", "state", "cables", "memory", waiting].map(String::from);
    let rows = [heading].into_iter().chain(job.ranks.iter().map(cells));
    text += lined_up(rows.map(Vec::from).collect()).trim_end();
    if with_calls || is_waiting {
        text += &last_calls(job);
    }
    text + "\n"
}

fn is_held_up(rank: &RankStatus) -> bool {
    !rank.waiting.is_empty() && rank.still_ms >= IDLE_MS
}

/// `4.2 s`, `12 min`, `3 h 5 min`.
fn span(ms: u64) -> String {
    match ms / 60_000 {
        ..2 => format!("{:.1} s", ms as f64 / 1e3),
        minutes @ ..60 => format!("{minutes} min"),
        minutes => format!("{} h {} min", minutes / 60, minutes % 60),
    }
}

fn last_calls(job: &Job) -> String {
    let mut text = String::new();
    // Ranks in step have made the same calls, so one that differs stands out.
    for (index, rank) in job.ranks.iter().enumerate() {
        let same = |other: &&RankStatus| other.recent == rank.recent;
        if rank.recent.is_empty() || job.ranks[..index].iter().any(|other| same(&other)) {
            continue;
        }
        let ranks: Vec<_> = job.ranks.iter().filter(same).map(|it| it.rank).collect();
        let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
        let _ = write!(text, "\nlast calls of {noun} {}:", list(ranks));
        for call in &rank.recent {
            let _ = write!(text, "\n  {}", printable(call));
        }
    }
    text
}
