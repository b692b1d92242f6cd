//! Gets an agent running on another machine, and puts boltmesh there if it is missing.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use boltmesh_base::Diagnostic;
use boltmesh_base::text::{printable, shell_word};

use super::connection::Connection;
use crate::build::Build;
use crate::options::Cluster;
use crate::{ssh, wire};

const BOOTSTRAP: &str = include_str!("bootstrap.sh");
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What all the hosts of a job are sent.
pub struct Remote {
    build: Build,
    script: String,
    /// For each answer before the ranks start.
    answer_time: Duration,
    /// For a connection that has gone quiet.
    idle_timeout: Duration,
}

impl Remote {
    pub fn new(cluster: &Cluster) -> Result<Self> {
        let build = Build::own()?;
        let length = |path: &Path| path.metadata().map(|file| file.len().to_string());
        let library = build.library.file_name().unwrap_or_default();
        let variables = [
            ("build", build.name.clone()),
            ("launcher", build.command.to_string_lossy().into()),
            ("library", library.to_string_lossy().into()),
            ("library_bytes", length(&build.library)?),
            ("command_bytes", length(&build.command)?),
        ];
        let variables = variables.map(|(name, value)| format!("{name}={}\n", shell_word(&value)));
        Ok(Self {
            // The braces make sh read all of it first, which leaves its input to the agent.
            script: format!("{{\n{}{BOOTSTRAP}}}\n", variables.concat()),
            build,
            answer_time: (3 * cluster.timeout).max(Duration::from_secs(5)),
            idle_timeout: cluster.idle_timeout(),
        })
    }

    pub fn connect(&self, host: &str) -> Result<Connection> {
        let mut ssh = ssh::watchful_command(host, self.idle_timeout)?;
        Connection::spawn(&mut ssh, self.answer_time).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                let cause = format!("ssh could not be run: {error}");
                Diagnostic::new(cause, "put OpenSSH's ssh on PATH").into()
            }
            _ => anyhow::Error::from(error).context("ssh could not be run"),
        })
    }

    /// Talks to the script until an agent has taken its place.
    pub fn bootstrap(&self, host: &str, mut connection: Connection) -> Result<Connection> {
        let mut sent = connection.send(self.script.as_bytes());
        loop {
            let line = match sent {
                Err(error) if error.kind() == ErrorKind::TimedOut => Err(error),
                // A script that stopped reading may have said why.
                _ => connection.next_line_of_ours(),
            };
            let line = match line {
                Ok(line) if line == wire::GREETING => return Ok(connection),
                Ok(line) => line,
                Err(error) => return Err(self.silent(host, &error, connection).into()),
            };
            let path = match line.strip_prefix(wire::LINE_START).unwrap_or_default() {
                "wants library" => &self.build.library,
                "wants command" => &self.build.command,
                failure => return Err(not_installed(failure, connection).into()),
            };
            let file =
                File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
            sent = connection.send(file);
        }
    }

    fn silent(&self, host: &str, error: &io::Error, connection: Connection) -> Diagnostic {
        let (words, seconds) = (connection.last_words(), self.answer_time.as_secs());
        let cause = match error.kind() {
            ErrorKind::TimedOut => format!("no answer over ssh within {seconds} s"),
            _ => format!("ssh failed: {}", printable(&words)),
        };
        Diagnostic::new(cause, ssh::advice(host, &words))
    }
}

fn not_installed(failure: &str, connection: Connection) -> Diagnostic {
    let words = printable(&connection.last_words());
    match failure.strip_prefix("cannot run on ").map(printable) {
        Some(platform) => Diagnostic::new(
            format!(
                "boltmesh {VERSION} is not installed, and this machine's copy does not run there ({platform})"
            ),
            "install that version there, on the PATH that ssh gives or in ~/.local/bin",
        ),
        None => Diagnostic::new(
            format!("cannot put boltmesh in ~/.cache/boltmesh: {words}"),
            "make room there, or install the same boltmesh at the same path as here",
        ),
    }
}
