//! Rank 0's listener while the job runs.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::{fmt, process};

use rustix::event::{PollFd, PollFlags};

use crate::BootstrapError;
use crate::acceptor::Acceptor;
use crate::message::{MAX_STATUS_BYTES, Reply, Request};

/// Rank 0's listener. Callers wait until it is served; dropping it frees the port.
pub struct Listener {
    acceptor: Acceptor,
    hosts: Vec<String>,
    stop: UnixStream,
    stopped: UnixStream,
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").finish_non_exhaustive()
    }
}

impl Listener {
    pub(crate) fn new(acceptor: Acceptor, hosts: Vec<String>) -> io::Result<Self> {
        let (stop, stopped) = UnixStream::pair()?;
        stopped.set_nonblocking(true)?;
        Ok(Self {
            acceptor,
            hosts,
            stop,
            stopped,
        })
    }

    /// Starts a thread that turns late ranks away, and gives observers the first 4 MiB of what
    /// `answer` returns. If no thread can be started, the port is freed and the job goes on.
    pub fn serve(self, answer: impl Fn() -> String + Send + Sync + 'static) -> ListenerGuard {
        let Self {
            mut acceptor,
            hosts,
            stop,
            mut stopped,
        } = self;
        let serve = move || {
            while stopped.read(&mut [0]).is_err() {
                for (request, caller) in acceptor.step() {
                    let reply = match request {
                        Request::Observe => {
                            let mut status = answer();
                            status.truncate(status.floor_char_boundary(MAX_STATUS_BYTES));
                            Reply::Status(status)
                        }
                        _ => Reply::Fault(already_running(&request, &hosts)),
                    };
                    acceptor.dismiss(caller, &reply);
                }
                acceptor.wait(vec![PollFd::new(&stopped, PollFlags::IN)], None);
            }
        };
        let builder = thread::Builder::new().name("boltmesh-listen".into());
        ListenerGuard {
            thread: builder.spawn(serve).ok(),
            stop,
            process: process::id(),
        }
    }
}

/// The answer to a rank that comes when the job has all its ranks.
pub fn already_running(request: &Request, hosts: &[String]) -> BootstrapError {
    let rank = match request {
        Request::Join { claim, .. } => Some(claim.rank),
        _ => None,
    };
    let job = format!(
        "a job of {} ranks is already running at that port",
        hosts.len()
    );
    let cause = match rank.map(|rank| (rank, hosts.get(rank))) {
        Some((rank, Some(host))) => {
            format!("rank {rank} is claimed twice: {job}, and has its rank {rank} on {host}")
        }
        Some((rank, None)) => format!("rank {rank} is out of range: {job}"),
        None => job,
    };
    let next = "end that job, or give this one another coordinator port";
    BootstrapError::new(rank, cause, next)
}

/// Keeps a [`Listener`] served. Dropping it waits for the thread to end, and frees the port.
#[derive(Debug)]
#[must_use = "dropping the guard frees the port"]
pub struct ListenerGuard {
    thread: Option<JoinHandle<()>>,
    stop: UnixStream,
    process: u32,
}

impl Drop for ListenerGuard {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else {
            return;
        };
        // A forked child has no such thread, and shares the socket that would stop its parent's.
        if process::id() != self.process {
            return std::mem::forget(thread);
        }
        let _ = self.stop.shutdown(Shutdown::Both);
        // `answer` may have held the last reference to whatever owns this guard.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}
