//! The machines of a survey, each reached through the launcher's agent.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use boltmesh_cluster::Diagnostic;
use boltmesh_driver_probe::{Answer, Fault, Machines, Process, Request};
use boltmesh_launch::launcher::{self, Job, connection};
use boltmesh_launch::options::Cluster;
use boltmesh_launch::virtual_device::VirtualDevice;
use boltmesh_launch::wire::{Order, Program, Report, Stream};
use boltmesh_output::{rank_name, tell};

use super::agent::{self, News};

/// What an agent and its connection get, beyond the time for which it may wait on a probe.
const SLACK: Duration = Duration::from_secs(10);

pub struct Ranks {
    ranks: Vec<Rank>,
    /// Gives the exit code once a signal has asked the survey to stop.
    stopped: Box<dyn Fn() -> Option<u8>>,
}

impl Ranks {
    /// Starts an agent on each rank. The inner error is an exit code, whose cause has been told.
    pub fn start(cluster: &Cluster, device: Option<&VirtualDevice>) -> Result<Result<Self, u8>> {
        let timeout = cluster.timeout.as_secs_f64().to_string();
        let job = Job::new(Program::Boltmesh, vec![agent::AGENT.into(), timeout.into()]);
        let connections = match launcher::prepare(cluster, &job, device, &[], tell)? {
            Ok((connections, _)) => connections,
            Err(code) => return Ok(Err(code)),
        };
        let stopped = Box::new(launcher::stop_signal()?);
        let start = |(rank, connection): (usize, connection::Connection)| {
            let (sender, reports) = mpsc::channel();
            let (orders, process) = connection.listen(move |report| drop(sender.send(report)));
            // Agents do not meet.
            let _ = orders.send(Order::Start {
                coordinator: String::new(),
            });
            let host = cluster.hosts[rank].as_ref().map(|host| host.ssh.as_str());
            Rank {
                name: rank_name(rank, host),
                orders,
                reports,
                process,
                unread: VecDeque::new(),
                timeout: 2 * cluster.timeout + SLACK,
                lost: None,
            }
        };
        let ranks = connections.into_iter().enumerate().map(start).collect();
        Ok(Ok(Self { ranks, stopped }))
    }

    /// Waits for the agents to end. Returns the exit code if a signal cut the survey short.
    pub fn dismiss(mut self) -> Option<u8> {
        for rank in &self.ranks {
            rank.order(Order::Dismiss);
            rank.order(if rank.lost.is_some() {
                Order::End
            } else {
                Order::InputEnd
            });
        }
        let deadline = Instant::now() + SLACK;
        for rank in &mut self.ranks {
            let left = || deadline.saturating_duration_since(Instant::now());
            while let Ok(Ok(report)) = rank.reports.recv_timeout(left()) {
                let _ = rank.take(report);
            }
            rank.process.kill();
        }
        (self.stopped)()
    }
}

impl Machines for Ranks {
    fn ask(&mut self, rank: usize, process: Process, request: &Request) -> Result<Answer, String> {
        let rank = &mut self.ranks[rank];
        rank.order(Order::Input(agent::line(&(process, request))));
        let answer = Answer::gather(|| rank.news());
        let Some(why) = &rank.lost else {
            return Ok(answer);
        };
        let next = "check that the Mac is up, and reboot it if its driver has hung";
        Err(Diagnostic::new(format!("{} was lost: {why}", rank.name), next).to_string())
    }

    fn interrupted(&self) -> bool {
        (self.stopped)().is_some()
    }
}

struct Rank {
    name: String,
    orders: Sender<Order>,
    reports: Receiver<Result<Report, String>>,
    process: connection::Process,
    /// The agent's output.
    unread: VecDeque<u8>,
    timeout: Duration,
    /// Why it answers no more.
    lost: Option<String>,
}

impl Rank {
    /// A connection that has ended says so among the reports.
    fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    fn news(&mut self) -> News {
        while self.lost.is_none() {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=end).collect();
                match serde_json::from_slice(&line) {
                    Ok(news) => return news,
                    Err(error) => self.lost = Some(format!("its answer cannot be read ({error})")),
                }
            } else {
                let silent = |_| format!("no answer within {} s", self.timeout.as_secs());
                let report = self
                    .reports
                    .recv_timeout(self.timeout)
                    .map_err(silent)
                    .flatten();
                self.lost = report.and_then(|report| self.take(report)).err();
            }
        }
        Err(Fault::Hung)
    }

    fn take(&mut self, report: Report) -> Result<(), String> {
        match report {
            Report::Output(stream, bytes) => {
                match stream {
                    Stream::Stdout => self.unread.extend(bytes),
                    Stream::Stderr => drop(io::stderr().write_all(&bytes)),
                }
                self.order(Order::Printed(stream));
                Ok(())
            }
            Report::Refused(refusal) => Err(refusal.cause),
            Report::Exited(exit) => Err(format!("its agent ended with code {}", exit.code())),
            _ => Ok(()),
        }
    }
}
