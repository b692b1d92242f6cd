//! Decides which rank ended a job, and puts that into words.

use std::time::{Duration, Instant};

use boltmesh::ErrorKind;
use boltmesh::events::Event;
use boltmesh_base::text::list;
use boltmesh_base::{Diagnostic, Host};
use boltmesh_output::rank_name;

use crate::wire::{Exit, Refusal};

/// Ends this close together may have been noticed in either order.
const SAME_MOMENT: Duration = Duration::from_millis(500);
const TAIL_BYTES: usize = 16 << 10;

/// How a rank ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Exited(Exit),
    /// Its program could not be started.
    Refused(Refusal),
    /// Its agent or its connection went first, with these last words.
    Lost(String),
    /// Its connection was lost with the network, and it went on over its cables.
    Detached,
}

impl End {
    pub fn code(&self) -> u8 {
        match self {
            Self::Exited(exit) => exit.code(),
            Self::Refused(refusal) => refusal.code,
            Self::Lost(_) => 1,
            Self::Detached => 0,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Ending {
    pub how: End,
    pub at: Instant,
    /// Whether the launcher had already signalled it.
    pub signalled: bool,
}

/// What is known of a rank.
#[derive(Default)]
pub struct History {
    pub host: Option<String>,
    pub ending: Option<Ending>,
    pub imported_mlx: bool,
    pub joined: bool,
    /// How the library failed the job on this rank, and the rank that it blamed.
    pub blame: Option<(ErrorKind, usize)>,
    /// The outages of the network that it has told of.
    pub outages: usize,
    stderr_tail: Vec<u8>,
}

impl History {
    pub fn on(host: &Option<Host>) -> Self {
        Self {
            host: host.as_ref().map(|host| host.ssh.clone()),
            ..Self::default()
        }
    }

    pub fn note_stderr(&mut self, bytes: &[u8]) {
        self.stderr_tail.extend_from_slice(bytes);
        self.stderr_tail
            .drain(..self.stderr_tail.len().saturating_sub(TAIL_BYTES));
    }

    pub fn note_event(&mut self, event: &Event) {
        match *event {
            Event::Imported => self.imported_mlx = true,
            Event::Joined => self.joined = true,
            Event::Failed { kind, rank } => {
                self.blame = self.blame.or(rank.map(|rank| (kind, rank)))
            }
            Event::NetworkLost { .. } => self.outages += 1,
        }
    }

    pub fn name(&self, rank: usize) -> String {
        rank_name(rank, self.host.as_deref())
    }

    pub fn is_detached(&self) -> bool {
        (self.ending.as_ref()).is_some_and(|ending| ending.how == End::Detached)
    }

    /// Its end, unless that was good or the launcher's own doing.
    fn failure(&self) -> Option<&Ending> {
        self.ending.as_ref().filter(|ending| match &ending.how {
            End::Exited(exit) if ending.signalled && exit.is_signal(&["SIGTERM", "SIGKILL"]) => {
                false
            }
            how => how.code() != 0,
        })
    }

    fn blames(&self) -> Option<usize> {
        self.blame.map(|(_, rank)| rank)
    }
}

/// The rank whose failure came first. A rank that the library ends for another's fault exits with
/// 1, and may well be quicker about it, so that code gives way to the rank that it blames, or to
/// another kind of failure at the same moment.
pub fn failed_rank(ranks: &[History]) -> Option<usize> {
    let mut failures: Vec<_> = (0..ranks.len())
        .filter_map(|rank| Some((rank, ranks[rank].failure()?)))
        .collect();
    failures.sort_by_key(|(_, ending)| ending.at);
    let &(first, ending) = failures.first()?;
    let may_be_echo = |ending: &Ending| ending.how == End::Exited(Exit::Code(1));
    if !may_be_echo(ending) {
        return Some(first);
    }
    let blamed = ranks[first].blames();
    let cause = failures
        .iter()
        .find(|(rank, _)| Some(*rank) == blamed)
        .or_else(|| {
            failures
                .iter()
                .find(|(_, other)| !may_be_echo(other) && other.at <= ending.at + SAME_MOMENT)
        });
    Some(cause.map_or(first, |(rank, _)| *rank))
}

/// The ranks that were killed, or that others found frozen or cut off, and so could not close.
pub fn unclosed(ranks: &[History]) -> impl Iterator<Item = usize> {
    let was_killed = |history: &History| match history.ending.as_ref().map(|ending| &ending.how) {
        Some(End::Exited(exit @ Exit::Signal { .. })) => !exit.is_signal(&["SIGTERM", "SIGINT"]),
        Some(End::Exited(_) | End::Refused(_) | End::Detached) => false,
        Some(End::Lost(_)) | None => true,
    };
    (0..ranks.len()).filter(move |&rank| was_killed(&ranks[rank]) || was_silent(rank, ranks))
}

/// The ranks of the job that still run, once none has ended for `timeout`.
pub fn stragglers(ranks: &[History], now: Instant, timeout: Duration) -> Vec<usize> {
    let attached = ranks.iter().filter(|rank| !rank.is_detached());
    let last_end = attached
        .filter_map(|rank| Some(rank.ending.as_ref()?.at))
        .max();
    let is_late = last_end.is_some_and(|at| now - at >= timeout);
    let runs = |&rank: &usize| is_late && ranks[rank].ending.is_none() && ranks[rank].joined;
    (0..ranks.len()).filter(runs).collect()
}

pub fn was_silent(rank: usize, ranks: &[History]) -> bool {
    let silence = Some((ErrorKind::Silent, rank));
    ranks.iter().any(|history| history.blame == silence)
}

/// The error for a job that `rank` ended. `alike` are the ranks that printed its last traceback.
pub fn describe(rank: usize, ranks: &[History], alike: &[usize], uses_rdma: bool) -> String {
    let (history, name) = (&ranks[rank], ranks[rank].name(rank));
    let end_of = |rank: usize| ranks[rank].ending.as_ref().map(|ending| &ending.how);
    let how = end_of(rank).expect("a failed rank has ended");
    let alike: Vec<_> = alike
        .iter()
        .filter(|&&other| end_of(other) == Some(how))
        .collect();
    let is_mutual = |other: &History| other.blame == Some((ErrorKind::Silent, rank));
    let what = match how {
        End::Exited(Exit::Code(code)) => match history.blames() {
            Some(other) if other != rank && ranks.get(other).is_some_and(is_mutual) => {
                format!("{name} and {} lost each other", ranks[other].name(other))
            }
            Some(other) if *code == 1 && other != rank && other < ranks.len() => {
                format!("{} failed the job, as said above", ranks[other].name(other))
            }
            _ if alike.len() > 1 => {
                let who = match alike.len() == ranks.len() {
                    true => "every rank".into(),
                    false => format!("ranks {}", list(alike)),
                };
                format!("{who} raised the exception above, and exited with code {code}")
            }
            _ => format!("{name} exited with code {code}"),
        },
        End::Exited(Exit::Signal { name: signal, .. }) => format!("{name} was killed by {signal}"),
        End::Refused(refusal) => return format!("{name}: {}", refusal.cause),
        End::Detached => unreachable!("it has not failed"),
        End::Lost(words) if history.host.is_some() => {
            let cause = format!("lost the connection to {name}: {words}");
            let next = "check that the Mac is awake and on the network, with boltmesh doctor";
            return Diagnostic::new(cause, next).to_string();
        }
        End::Lost(words) => return format!("the agent of {name} ended before it: {words}"),
    };
    let stderr = String::from_utf8_lossy(&history.stderr_tail);
    match known_death(&stderr, how, uses_rdma) {
        Some((why, next)) => format!("{what}\n  {}", Diagnostic::new(why, next)),
        None => what,
    }
}

/// The cause and the next step, for deaths that Mac clusters are known for.
fn known_death(stderr: &str, how: &End, uses_rdma: bool) -> Option<(&'static str, &'static str)> {
    let says = |signs: &[&str]| signs.iter().any(|sign| stderr.contains(sign));
    let died_of = |names: &[&str]| matches!(how, End::Exited(exit) if exit.is_signal(names));
    Some(
        if says(&[
            "kIOGPUCommandBufferCallbackErrorTimeout",
            "GPU Timeout Error",
        ]) {
            (
                "Metal's watchdog ended it: the GPU waited some seconds for another rank, as happens in a long prefill",
                "use a smaller --prefill-step-size, or split by tensor rather than by pipeline; if it was generating tokens, try --fast-sync off",
            )
        } else if says(&["kIOGPUCommandBufferCallbackErrorHang", "GPU Hang Error"]) {
            (
                "its GPU hung, which MLX's fast fence is reported to cause",
                "restart that Mac if its GPU stays busy, and run with --fast-sync off",
            )
        } else if says(&["kIOGPUCommandBufferCallbackErrorOutOfMemory"]) {
            (
                "the GPU ran out of the memory that it may wire",
                "use a smaller model or context, or raise iogpu.wired_limit_mb; boltmesh doctor shows it",
            )
        } else if says(&["errno 65", "Errno 65", "os error 65", "error: 65"]) {
            (
                "errno 65 is \"no route to host\"; if ping works, macOS's Local Network privacy is the likely cause",
                "allow the program in System Settings > Privacy & Security > Local Network on that Mac",
            )
        } else if died_of(&["SIGSEGV", "SIGBUS"]) && !uses_rdma {
            (
                "the program crashed; for Python, the stack of each thread is printed above",
                "try the program on one rank, to see whether it crashes there too",
            )
        } else if died_of(&["SIGSEGV", "SIGBUS"]) {
            (
                "if the program runs well alone, suspect Apple's RDMA driver, which can crash when a cable is pulled or its memory regions run out",
                "look for libthunderboltrdma in the newest report in ~/Library/Logs/DiagnosticReports, and run boltmesh doctor",
            )
        } else if died_of(&["SIGKILL"]) {
            (
                "boltmesh did not send it; the system does when memory runs out",
                "if nobody killed it, check that the model fits",
            )
        } else {
            return None;
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank's exit code, when it came in milliseconds, and whom the library blamed there.
    fn failed_of(ends: &[(u8, u64, Option<usize>)]) -> Option<usize> {
        let start = Instant::now();
        let history = |&(code, ms, blamed): &(u8, u64, Option<usize>)| History {
            ending: Some(Ending {
                how: End::Exited(Exit::Code(code)),
                at: start + Duration::from_millis(ms),
                signalled: false,
            }),
            blame: blamed.map(|rank| (ErrorKind::Left, rank)),
            ..History::default()
        };
        failed_rank(&ends.iter().map(history).collect::<Vec<_>>())
    }

    #[test]
    fn the_first_failure_counts() {
        assert_eq!(failed_of(&[(0, 0, None), (0, 1, None)]), None);
        assert_eq!(
            failed_of(&[(0, 0, None), (4, 20, None), (3, 10, None)]),
            Some(2)
        );
        assert_eq!(failed_of(&[(1, 0, None), (7, 900, None)]), Some(0));
    }

    #[test]
    fn a_rank_that_ended_for_another_names_it() {
        let history = |_| History {
            ending: Some(Ending {
                how: End::Exited(Exit::Code(1)),
                at: Instant::now(),
                signalled: false,
            }),
            blame: Some((ErrorKind::Silent, 2)),
            ..History::default()
        };
        let said = |rank| describe(rank, &[(); 3].map(history), &[], false);
        assert!(said(0).starts_with("rank 2 failed the job"));
        assert_eq!(said(2), "rank 2 exited with code 1");
        let mut ranks = [(); 3].map(history);
        ranks[2].blame = Some((ErrorKind::Silent, 0));
        assert_eq!(
            describe(2, &ranks, &[], false),
            "rank 2 and rank 0 lost each other"
        );
    }

    #[test]
    fn only_a_job_on_real_cables_suspects_the_driver() {
        let (number, name) = (11, "SIGSEGV".into());
        let crash = End::Exited(Exit::Signal { number, name });
        let suspects = |uses_rdma| {
            known_death("", &crash, uses_rdma)
                .unwrap()
                .0
                .contains("RDMA")
        };
        assert!(suspects(true) && !suspects(false));
    }

    #[test]
    fn an_echo_gives_way_to_its_cause() {
        assert_eq!(failed_of(&[(1, 0, None), (7, 100, None)]), Some(1));
        let blame = Some(2);
        assert_eq!(
            failed_of(&[(1, 0, blame), (9, 1, None), (1, 2000, None)]),
            Some(2)
        );
        assert_eq!(
            failed_of(&[(1, 0, blame), (1, 1, blame), (0, 2, None)]),
            Some(0)
        );
    }
}
