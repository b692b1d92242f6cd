//! Rank 0's side of the bootstrap.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use boltmesh_base::MAX_RANKS;
use boltmesh_base::text::list;

use crate::acceptor::Acceptor;
use crate::agreement::{dispute, name};
use crate::coordinator::Coordinator;
use crate::handshake::Answer;
use crate::listener::{Listener, already_running};
use crate::message::{Caller, Claim, JobId, Lane, Notice, Reached, Reply, Request, plain_host};
use crate::wire::{Wire, malformed};
use crate::{BootstrapError, Bootstrapped, GRACE, Pair, REPLY_TIMEOUT, system};

/// How long a rank may take over one round of calls.
pub const ROUND_TIMEOUT: Duration = REPLY_TIMEOUT.saturating_mul(2);

struct Member {
    claim: Claim,
    listening: SocketAddr,
    control: Wire,
    data: Option<Wire>,
    /// Its answer in this round of calls.
    reached: Option<Reached>,
}

struct Host {
    claim: Claim,
    job: JobId,
    acceptor: Acceptor,
    members: BTreeMap<usize, Member>,
    /// When the least patient rank stops waiting for the others to arrive.
    deadline: Instant,
    /// Whether all have arrived and agree, after which a newcomer cannot spoil the job.
    complete: bool,
    /// Ranks that know of a fault without being members.
    told: BTreeSet<usize>,
}

/// Pairs that are connected, as (caller, listener).
type Calls = BTreeSet<(usize, usize)>;

pub fn bootstrap(
    coordinator: &Coordinator,
    claim: Claim,
    deadline: Instant,
) -> Result<Bootstrapped, BootstrapError> {
    let mut host = Host {
        acceptor: open(coordinator, &claim)?,
        job: system::random().map_err(|error| system::failure(0, error))?,
        claim,
        members: BTreeMap::new(),
        deadline,
        complete: false,
        told: BTreeSet::new(),
    };
    match host.gather().and_then(|()| host.connect()) {
        Ok(calls) => host.finish(&calls).map_err(|e| system::failure(0, e)),
        Err(error) => Err(host.fail(error)),
    }
}

/// Listens. If the address is taken or another machine's, a second rank 0 may be there to tell.
fn open(coordinator: &Coordinator, claim: &Claim) -> Result<Acceptor, BootstrapError> {
    let error = match coordinator.listen() {
        Ok(acceptor) => return Ok(acceptor),
        Err(error) => error,
    };
    if let ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable = error.kind() {
        let mut request = |stream: &TcpStream| {
            Ok(Request::Join {
                claim: claim.clone(),
                listening: stream.local_addr()?,
                time_left_ms: 0,
            })
        };
        if let Ok((_, Reply::Fault(error))) = coordinator.call(Instant::now() + GRACE, &mut request)
        {
            return Err(error.tidied());
        }
    }
    // Whatever had the port may have been on its way out.
    let acceptor = coordinator.listen();
    acceptor.map_err(|error| coordinator.explain_listening(&error, &claim.host))
}

/// Answers every caller with `error`, until the deadline or until all of `awaited` have called.
pub fn turn_away(
    acceptor: &mut Acceptor,
    error: &BootstrapError,
    mut awaited: Option<BTreeSet<usize>>,
    deadline: Instant,
) {
    loop {
        for (request, caller) in acceptor.step() {
            if let (Some(awaited), Some(rank)) = (&mut awaited, rank_of(&request)) {
                awaited.remove(&rank);
            }
            acceptor.dismiss(caller, &Reply::Fault(error.clone()));
        }
        if awaited.as_ref().is_some_and(BTreeSet::is_empty) || Instant::now() >= deadline {
            return;
        }
        acceptor.wait(Vec::new(), Some(deadline));
    }
}

fn rank_of(request: &Request) -> Option<usize> {
    match request {
        Request::Join { claim, .. } => Some(claim.rank),
        Request::Refuse(error) => error.rank,
        _ => None,
    }
}

impl Host {
    fn claims(&self) -> Vec<&Claim> {
        let members = self.members.values().map(|member| &member.claim);
        [&self.claim].into_iter().chain(members).collect()
    }

    /// The ranks that anyone expects and that have not joined.
    fn missing(&self) -> BTreeSet<usize> {
        let size = self.claims().iter().map(|claim| claim.size).max();
        let ranks = 1..size.unwrap_or(0);
        ranks.filter(|r| !self.members.contains_key(r)).collect()
    }

    fn gather(&mut self) -> Result<(), BootstrapError> {
        let start = Instant::now();
        loop {
            self.step()?;
            let (missing, disputed) = (self.missing(), dispute(&self.claims()));
            let now = Instant::now();
            let late = now >= self.deadline;
            match disputed {
                Some(error) if late || missing.is_empty() => return Err(error),
                // The ranks still to come decide who is in the minority.
                Some(_) => self.deadline = self.deadline.min(now + GRACE),
                None if missing.is_empty() => return Ok(()),
                None if late => return Err(self.absent(&missing, start.elapsed())),
                None => {}
            }
            self.wait(self.deadline);
        }
    }

    fn absent(&self, missing: &BTreeSet<usize>, waited: Duration) -> BootstrapError {
        let ranks = list(missing.iter().map(|rank| format!("rank {rank}")));
        let mut cause = format!(
            "{ranks} did not arrive in the {:.1} s that rank 0 waited",
            waited.as_secs_f64()
        );
        if let Some(hint) = &self.acceptor.turned_away {
            cause += &format!("; {hint}");
        }
        let next = "see whether every rank started, with the same coordinator address and secret";
        BootstrapError::new(missing.first().copied(), cause, next)
    }

    /// Has each rank call those below it, then tries the failed pairs the other way round.
    fn connect(&mut self) -> Result<Calls, BootstrapError> {
        self.complete = true;
        let ranks = 0..self.claim.size;
        let downward = ranks.flat_map(|from| (0..from).map(move |to| (from, to)));
        let downward: Calls = downward.collect();
        let mut made = self.round(&downward)?;
        for (&rank, member) in &self.members {
            if member.data.is_none() || !made.contains(&(rank, 0)) {
                let cause = format!(
                    "{} could not call rank 0 a second time",
                    name(&member.claim)
                );
                let next = "check its `ulimit -n`, and the firewall of rank 0's machine";
                return Err(BootstrapError::new(rank, cause, next));
            }
        }
        let upward: Calls = downward.difference(&made).map(|&(a, b)| (b, a)).collect();
        if !upward.is_empty() {
            made.extend(self.round(&upward)?);
        }
        Ok(made)
    }

    /// Orders these calls, and returns those that were made.
    fn round(&mut self, calls: &Calls) -> Result<Calls, BootstrapError> {
        let members = self.members.iter();
        let addresses: BTreeMap<_, _> = members.map(|(&r, m)| (r, m.listening)).collect();
        for (&rank, member) in &mut self.members {
            let targets = calls.range((rank, 0)..(rank + 1, 0));
            let targets = targets.map(|&(_, to)| (to, addresses.get(&to).copied()));
            member.reached = None;
            member.control.send(&Notice::Call(targets.collect()));
        }
        let deadline = Instant::now() + ROUND_TIMEOUT;
        loop {
            self.step()?;
            let Some(slow) = self.members.values().find(|m| m.reached.is_none()) else {
                break;
            };
            if Instant::now() >= deadline {
                let who = name(&slow.claim);
                let cause = format!("{who} stopped answering while the ranks were connecting");
                let next = "see whether it is suspended, or its machine asleep or off the network";
                return Err(BootstrapError::new(slow.claim.rank, cause, next));
            }
            self.wait(deadline);
        }
        let made = |&(from, to): &(usize, usize)| {
            let reached = self.members[&from].reached.as_ref();
            reached.is_some_and(|reached| reached.contains(&to))
        };
        Ok(calls.iter().copied().filter(made).collect())
    }

    fn wait(&self, deadline: Instant) {
        let members = self.members.values().map(|m| m.control.interest());
        self.acceptor.wait(members.collect(), Some(deadline));
    }

    /// Hears new callers and the members.
    fn step(&mut self) -> Result<(), BootstrapError> {
        let mut outcome: Result<(), BootstrapError> = Ok(());
        for (request, caller) in self.acceptor.step() {
            self.told.extend(rank_of(&request));
            match &outcome {
                Ok(()) => outcome = self.admit(request, caller),
                Err(error) => self.acceptor.dismiss(caller, &Reply::Fault(error.clone())),
            }
        }
        outcome?;
        for (&rank, member) in &mut self.members {
            let error = match member.control.recv() {
                Ok(None) => continue,
                Ok(reached) if self.complete && member.reached.is_none() => {
                    member.reached = reached;
                    continue;
                }
                Ok(_) => malformed(),
                Err(error) => error,
            };
            let who = name(&member.claim);
            let cause = format!("{who} left while the ranks were joining: {error}");
            let next = "look at its output for why";
            return Err(BootstrapError::new(rank, cause, next));
        }
        Ok(())
    }

    fn admit(&mut self, request: Request, caller: Answer) -> Result<(), BootstrapError> {
        let (error, fatal) = match request {
            Request::Connect {
                job,
                from,
                to,
                lane,
            } => {
                let ours = job == self.job && to == 0 && lane == Lane::Data;
                if let Some(member) = self.members.get_mut(&from).filter(|_| ours) {
                    member.data = Some(caller.reply(&Reply::Welcome(job)));
                }
                return Ok(());
            }
            Request::Observe => {
                let ranks = list(self.missing().iter().map(|rank| format!("rank {rank}")));
                let cause = match ranks.as_str() {
                    "" => "the job's ranks are still connecting".into(),
                    _ => format!("the job has not started: it is waiting for {ranks}"),
                };
                (BootstrapError::new(None, cause, "ask again later"), false)
            }
            _ if self.complete => (already_running(&request, &self.hosts()), false),
            Request::Refuse(error) => (error.tidied(), true),
            Request::Join {
                mut claim,
                listening,
                time_left_ms,
            } => {
                claim.host = plain_host(&claim.host);
                let Some(error) = self.objection(&claim) else {
                    let time_left = Duration::from_millis(time_left_ms);
                    let theirs = Instant::now().checked_add(time_left);
                    self.deadline = self.deadline.min(theirs.unwrap_or(self.deadline));
                    let member = Member {
                        claim,
                        listening,
                        control: caller.reply(&Reply::Welcome(self.job)),
                        data: None,
                        reached: None,
                    };
                    self.members.insert(member.claim.rank, member);
                    return Ok(());
                };
                (error, true)
            }
        };
        self.acceptor.dismiss(caller, &Reply::Fault(error.clone()));
        if fatal { Err(error) } else { Ok(()) }
    }

    fn objection(&self, claim: &Claim) -> Option<BootstrapError> {
        let Claim {
            rank, size, host, ..
        } = claim;
        let cause = if rank >= size || *size > MAX_RANKS {
            format!("{} is out of range in a job of {size}", name(claim))
        } else {
            let first = &self.claims().into_iter().find(|c| c.rank == *rank)?.host;
            format!("rank {rank} is claimed twice, on {first} and on {host}")
        };
        let next = "give each process its own rank, and each job its own coordinator port";
        Some(BootstrapError::new(*rank, cause, next))
    }

    fn hosts(&self) -> Vec<String> {
        self.claims().iter().map(|c| c.host.clone()).collect()
    }

    /// Tells the members, and those who come within the grace.
    fn fail(mut self, error: BootstrapError) -> BootstrapError {
        for member in self.members.values_mut() {
            member.control.send(&Notice::Fault(error.clone()));
        }
        let awaited = Some(&self.missing() - &self.told);
        turn_away(&mut self.acceptor, &error, awaited, Instant::now() + GRACE);
        error
    }

    fn finish(self, calls: &Calls) -> io::Result<Bootstrapped> {
        let (hosts, claims) = (self.hosts(), self.claims());
        let beside = |one: &&Claim| {
            let is_there = |other: &&&Claim| (&other.host, other.boot) == (&one.host, one.boot);
            claims.iter().filter(is_there).count()
        };
        let together: Vec<_> = claims.iter().map(beside).collect();
        let mut peers = vec![None];
        for (rank, mut member) in self.members {
            let caller = |peer| match calls.contains(&(rank, peer)) {
                true => Some(Caller::You),
                false => calls.contains(&(peer, rank)).then_some(Caller::Peer),
            };
            let roster = hosts.iter().cloned().zip((0..).map(caller));
            member
                .control
                .send(&Notice::Done(roster.collect(), together[rank]));
            peers.push(Some(Pair {
                control: member.control.into_stream()?,
                data: member.data.ok_or_else(malformed)?.into_stream()?,
            }));
        }
        let listener = Some(Listener::new(self.acceptor, hosts.clone())?);
        Ok(Bootstrapped {
            hosts,
            ranks_here: together[0],
            peers,
            listener,
        })
    }
}
