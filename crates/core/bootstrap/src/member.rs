//! The side of the bootstrap of every rank but 0.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::acceptor::Acceptor;
use crate::coordinator::Coordinator;
use crate::handshake::{Call, Failure, Key};
use crate::host::ROUND_TIMEOUT;
use crate::message::{Caller, Claim, JobId, Lane, Notice, Reached, Reply, Request, plain_host};
use crate::wire::{Wire, malformed};
use crate::{BootstrapError, Bootstrapped, Pair, REPLY_TIMEOUT, system};

/// Calls to ranks other than 0 are given up when none of them has advanced for this long.
const SILENCE: Duration = Duration::from_millis(1500);
/// How often a call is made again after the listener hung up, as a crowded one may.
const REDIALS: u8 = 8;

/// The connections with each peer, by [`Lane`].
type Lanes = BTreeMap<usize, [Option<Wire>; 2]>;

/// A call to a peer that is under way.
struct Attempt {
    call: Call,
    target: Target,
}

#[derive(Clone, Copy)]
struct Target {
    rank: usize,
    address: SocketAddr,
    lane: Lane,
    redials_left: u8,
}

struct Member {
    claim: Claim,
    job: JobId,
    key: Key,
    acceptor: Acceptor,
    /// To rank 0.
    control: Wire,
    /// The calls of this round, until it has been reported.
    attempts: Option<Vec<Attempt>>,
    advanced_at: Instant,
    called: Lanes,
    answered: Lanes,
}

pub fn bootstrap(
    coordinator: &Coordinator,
    claim: Claim,
    deadline: Instant,
) -> Result<Bootstrapped, BootstrapError> {
    join(coordinator, claim, deadline)?.run(deadline + REPLY_TIMEOUT)
}

fn join(
    coordinator: &Coordinator,
    claim: Claim,
    deadline: Instant,
) -> Result<Member, BootstrapError> {
    let rank = claim.rank;
    let mut listener = None;
    let joined = coordinator.call_until(deadline, |stream| {
        let mut local = stream.local_addr()?;
        local.set_port(0);
        let time_left = deadline.saturating_duration_since(Instant::now());
        Ok(Request::Join {
            claim: claim.clone(),
            listening: listener.insert(system::listen(local)?).local_addr()?,
            time_left_ms: time_left.as_millis() as u64,
        })
    });
    let (control, job) = match joined {
        Ok((control, Reply::Welcome(job))) => (control, job),
        Ok((_, Reply::Fault(error))) => return Err(error.tidied()),
        Ok(_) => return Err(coordinator.explain(Failure::Stranger)),
        Err(failure @ (Failure::Secret | Failure::Version(_))) => {
            let mut error = coordinator.explain(failure);
            error.rank = Some(rank);
            return Err(error);
        }
        Err(failure) => return Err(coordinator.explain(failure)),
    };
    Ok(Member {
        claim,
        job,
        key: coordinator.key,
        acceptor: Acceptor::new(Vec::from_iter(listener), coordinator.key),
        control,
        attempts: None,
        advanced_at: Instant::now(),
        called: Lanes::new(),
        answered: Lanes::new(),
    })
}

fn host_left(error: io::Error) -> BootstrapError {
    let cause = format!("rank 0 left while the ranks were joining: {error}");
    BootstrapError::new(0, cause, "look at its output for why")
}

impl Member {
    /// Does as rank 0 says. Rank 0 keeps the time, so `deadline` is only for its falling silent.
    fn run(mut self, mut deadline: Instant) -> Result<Bootstrapped, BootstrapError> {
        loop {
            match self.control.recv().map_err(host_left)? {
                Some(Notice::Call(targets)) => {
                    deadline = Instant::now() + ROUND_TIMEOUT + REPLY_TIMEOUT;
                    self.start_round(targets).map_err(host_left)?;
                }
                Some(Notice::Done(roster, here)) => {
                    return self.finish(roster, here).map_err(host_left);
                }
                Some(Notice::Fault(error)) => return Err(error.tidied()),
                None if Instant::now() >= deadline => {
                    let cause = "rank 0 stopped answering while the ranks were joining".into();
                    let next =
                        "see whether it is suspended, or its machine asleep or off the network";
                    return Err(BootstrapError::new(0, cause, next));
                }
                None => {}
            }
            self.answer();
            let wake_at = self.advance_round().map_or(deadline, |at| at.min(deadline));
            let attempts = self.attempts.iter().flatten();
            let wires = attempts.map(|a| &a.call.wire).chain([&self.control]);
            let sockets = wires.map(Wire::interest).collect();
            self.acceptor.wait(sockets, Some(wake_at));
        }
    }

    fn answer(&mut self) {
        for (request, caller) in self.acceptor.step() {
            if let Request::Connect {
                job,
                from,
                to,
                lane,
            } = request
                && (job, to) == (self.job, self.claim.rank)
                && from < self.claim.size
            {
                let wire = caller.reply(&Reply::Welcome(job));
                self.answered.entry(from).or_default()[lane as usize] = Some(wire);
            }
        }
    }

    fn start_round(&mut self, targets: Vec<(usize, Option<SocketAddr>)>) -> io::Result<()> {
        if targets.len() >= self.claim.size {
            return Err(malformed());
        }
        let stream = self.control.stream();
        let (local, host) = (stream.local_addr()?, stream.peer_addr()?);
        let mut attempts = Vec::new();
        for (rank, address) in targets {
            let (address, lanes) = match address {
                Some(address) => (
                    as_seen_from(local, address),
                    &[Lane::Control, Lane::Data][..],
                ),
                None => (host, &[Lane::Data][..]),
            };
            attempts.extend(lanes.iter().filter_map(|&lane| {
                self.dial(Target {
                    rank,
                    address,
                    lane,
                    redials_left: REDIALS,
                })
            }));
        }
        self.attempts = Some(attempts);
        self.advanced_at = Instant::now();
        Ok(())
    }

    fn dial(&self, target: Target) -> Option<Attempt> {
        let request = Request::Connect {
            job: self.job,
            from: self.claim.rank,
            to: target.rank,
            lane: target.lane,
        };
        let wire = system::start_connecting(target.address).and_then(Wire::new);
        let call = Call::start(wire.ok()?, self.key, &request).ok()?;
        Some(Attempt { call, target })
    }

    /// Moves the calls along, and reports when they are over. Until then, returns when to give up.
    fn advance_round(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let mut open = Vec::new();
        for Attempt {
            mut call,
            mut target,
        } in self.attempts.take()?
        {
            let was_greeted = call.greeted();
            match call.step() {
                Ok(None) => {
                    if call.greeted() != was_greeted {
                        self.advanced_at = now;
                    }
                    open.push(Attempt { call, target });
                }
                Ok(Some(Reply::Welcome(job))) if job == self.job => {
                    let lanes = self.called.entry(target.rank).or_default();
                    lanes[target.lane as usize] = Some(call.wire);
                    self.advanced_at = now;
                }
                Err(Failure::Io(error))
                    if error.kind() != ErrorKind::ConnectionRefused && target.redials_left > 0 =>
                {
                    target.redials_left -= 1;
                    open.extend(self.dial(target));
                }
                Ok(Some(_)) | Err(_) => {}
            }
        }
        // Rank 0 is known to be reachable, and so is a rank that has greeted.
        let hopeful = open.iter().any(|a| a.target.rank == 0 || a.call.greeted());
        let give_up_at = self.advanced_at + if hopeful { REPLY_TIMEOUT } else { SILENCE };
        if !open.is_empty() && now < give_up_at {
            self.attempts = Some(open);
            return Some(give_up_at);
        }
        self.called
            .retain(|&rank, [control, data]| data.is_some() && (control.is_some() || rank == 0));
        let reached: Reached = self.called.keys().copied().collect();
        self.control.send(&reached);
        None
    }

    fn finish(
        mut self,
        roster: Vec<(String, Option<Caller>)>,
        ranks_here: usize,
    ) -> io::Result<Bootstrapped> {
        if roster.len() != self.claim.size || !(1..=roster.len()).contains(&ranks_here) {
            return Err(malformed());
        }
        self.called.entry(0).or_default()[Lane::Control as usize] = Some(self.control);
        let (mut hosts, mut peers) = (Vec::new(), Vec::new());
        for (rank, (host, caller)) in roster.into_iter().enumerate() {
            let lanes = caller.map(|caller| match caller {
                Caller::You => self.called.remove(&rank),
                Caller::Peer => self.answered.remove(&rank),
            });
            hosts.push(plain_host(&host));
            peers.push(match lanes {
                None if rank != 0 => None,
                Some(Some([Some(control), Some(data)])) => Some(Pair {
                    control: control.into_stream()?,
                    data: data.into_stream()?,
                }),
                _ => return Err(malformed()),
            });
        }
        Ok(Bootstrapped {
            hosts,
            ranks_here,
            peers,
            listener: None,
        })
    }
}

/// A link-local IPv6 address needs an interface of this machine: the one that reached rank 0.
fn as_seen_from(local: SocketAddr, mut address: SocketAddr) -> SocketAddr {
    if let (SocketAddr::V6(local), SocketAddr::V6(address)) = (local, &mut address)
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(local.scope_id());
    }
    address
}

#[cfg(test)]
mod tests;
