//! This user's servers, for `boltmesh status`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result};
use boltmesh_base::Diagnostic;
use boltmesh_base::text::{count, printable};
use boltmesh_launch::in_parallel;
use boltmesh_launch::registry::{self, Kind, Record};
use boltmesh_output::byte_size;
use boltmesh_output::table::lined_up;
use serde::Serialize;

use crate::health::{Health, Mac, Phase, word};

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub struct Status {
    url: String,
    pid: u32,
    health: Option<Health>,
    /// Why there is no health to show.
    error: Option<String>,
}

pub fn ask_all() -> Result<Vec<Status>> {
    Ok(in_parallel(registry::live(Kind::Server)?, |record| {
        let answer = ask(&record).map_err(|error| {
            let next = format!("if it stays so, end it with: kill {}", record.pid);
            Diagnostic::new(format!("the server does not answer: {error}"), next).to_string()
        });
        Status {
            url: format!("http://{}", record.coordinator),
            pid: record.pid,
            error: answer.as_ref().err().cloned(),
            health: answer.ok(),
        }
    }))
}

fn ask(record: &Record) -> Result<Health> {
    let mut socket = TcpStream::connect_timeout(&record.coordinator.parse()?, TIMEOUT)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    // The answer to HTTP/1.0 is never chunked, and ends with the connection.
    let request = format!(
        "GET /health HTTP/1.0\r\nAuthorization: Bearer {}\r\n\r\n",
        record.secret
    );
    socket.write_all(request.as_bytes())?;
    let mut answer = String::new();
    socket.take(16 << 20).read_to_string(&mut answer)?;
    let (_, body) = answer
        .split_once("\r\n\r\n")
        .context("it closed the connection")?;
    Ok(serde_json::from_str(body)?)
}

impl Status {
    pub fn is_ready(&self) -> bool {
        (self.health.as_ref()).is_some_and(|health| health.state == Phase::Ready)
    }

    pub fn describe(&self) -> String {
        let head = format!("server at {}, process {}", self.url, self.pid);
        let Some(health) = &self.health else {
            return format!(
                "{head}\nerror: {}\n",
                self.error.as_deref().unwrap_or_default()
            );
        };
        let mut text = format!(
            "{head}: {}\n  {}, {:.1} tokens a second, {} running and {} waiting, {}\n",
            printable(&health.model),
            word(health.state),
            health.tokens_per_second,
            count(health.requests.running as usize, "request"),
            health.requests.waiting,
            count(health.restarts as usize, "restart"),
        );
        let row = |mac: &Mac| {
            let rank = mac.rank.map_or("-".into(), |rank| rank.to_string());
            let state = word(mac.state).replace('_', " ");
            let [share, memory] = [mac.weights_bytes, mac.memory_bytes].map(byte_size);
            vec![String::new(), rank, mac.host.clone(), state, share, memory]
        };
        let heading = ["", "rank", "host", "state", "share", "memory"].map(String::from);
        let rows = [heading.into()]
            .into_iter()
            .chain(health.macs.iter().map(row));
        text += &lined_up(rows.collect());
        if let Some(failure) = health.failures.first() {
            let next =
                (failure.next.as_ref()).map_or(String::new(), |next| format!("\n  next: {next}"));
            let lines = format!("last failure, at {}: {}{next}", failure.time, failure.cause);
            text.extend(lines.lines().map(|line| format!("  {}\n", printable(line))));
        }
        text
    }
}
