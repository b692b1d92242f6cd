//! The control thread. It carries the engine's control messages, tells it the time, and steps it while
//! the program computes, so that no other rank ever waits on this one's program for protocol work.

mod connection;
mod mesh;

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use boltmesh_bootstrap::ListenerGuard;
use boltmesh_engine::limits::TICK;
use boltmesh_engine::{Engine, WorldRank};

use crate::job::{Job, Stage};
use crate::{Config, events, memory, process, threads};
use mesh::{ControlMesh, Event};

/// While callers step the engine themselves, it is disturbed only this often.
const BUSY_TICK: Duration = Duration::from_millis(50);
const WEIGH_EVERY: Duration = Duration::from_secs(1);
const CLOSING_TICK: Duration = Duration::from_millis(1);

struct Thread {
    job: Arc<Job>,
    mesh: ControlMesh,
    wakeups: UnixStream,
    born: Instant,
    ticked: Instant,
}

/// Starts the thread, which ends when the job has closed. `peers` are the direct connections.
pub(crate) fn spawn(
    job: Arc<Job>,
    config: &Config,
    peers: Vec<Option<TcpStream>>,
    wakeups: UnixStream,
    listener: Option<ListenerGuard>,
) -> io::Result<()> {
    let (rank, timeout, print_stats) = (config.rank, config.timeout, config.print_stats);
    let mut thread = Thread {
        job: job.clone(),
        mesh: ControlMesh::new(rank, peers)?,
        wakeups,
        born: Instant::now(),
        ticked: Instant::now(),
    };
    let body = move || {
        let job = thread.job.clone();
        if catch_unwind(AssertUnwindSafe(|| thread.serve())).is_err() {
            // Callers must not wait for a thread that has gone; the other ranks see it as a death.
            let next = "report this as a bug in boltmesh, with the message above";
            job.lock().abort("hit an internal error", next);
            job.changed.notify_all();
        }
        drop(listener);
        if print_stats {
            say(&job.stats().describe(rank));
        }
        if job.lock().failure().is_none() {
            thread.relay(timeout);
        }
        thread.mesh.hang_up();
        job.woken.store(true, Relaxed);
        process::discharge(&job);
        job.set_stage(Stage::Done);
    };
    process::enrol(&job)?;
    let spawned = threads::spawn("control", body).map(drop);
    spawned.inspect_err(|_| process::discharge(&job))
}

/// Prints in one write, so that ranks' lines do not mix. A closed stream is no reason to fail.
pub(crate) fn say(text: &str) {
    let _ = io::stderr().write_all(format!("boltmesh: {text}\n").as_bytes());
}

impl Thread {
    fn serve(&mut self) {
        let job = self.job.clone();
        let (mut pause, mut weigh_at) = (Duration::ZERO, Instant::now());
        loop {
            let events = self.mesh.exchange(Some(&self.wakeups), pause);
            let woken = self.take_wakeup();
            let stop = job.close_wanted.load(Relaxed) || process::stop_signal().is_some();
            let since = self.ticked.elapsed();
            let due = stop
                || pause < TICK
                || since >= BUSY_TICK
                || since >= TICK && !job.stepped.swap(false, Relaxed);
            if events.is_empty() && !woken && !due {
                continue;
            }
            let held_bytes = (Instant::now() >= weigh_at).then(|| {
                weigh_at = Instant::now() + WEIGH_EVERY;
                memory::held_bytes().unwrap_or(0)
            });
            let mut engine = job.lock();
            held_bytes.inspect(|&bytes| engine.set_memory_bytes(bytes));
            feed(&mut engine, events);
            if let Some(signal) = process::stop_signal().filter(|_| engine.ending().is_none()) {
                let next = "if nobody meant to stop it, find out what sent the signal";
                engine.abort(&format!("was stopped by {signal}"), next);
            } else if stop {
                engine.close();
            }
            if due {
                self.ticked = Instant::now();
                engine.tick(self.ticked - self.born);
            }
            while let Some((to, segment)) = engine.next_segment() {
                self.mesh.send(to.0, &segment);
            }
            // `Job::finish` takes an empty outbox to mean that the kernel has it all.
            self.mesh.flush();
            let warnings: Vec<_> = std::iter::from_fn(|| engine.next_warning()).collect();
            let outage = engine.take_outage_warning();
            job.run_hook(&engine);
            pause = if engine.is_draining() {
                CLOSING_TICK
            } else {
                TICK
            };
            let (closed, wake) = (engine.is_closed(), engine.take_wake());
            drop(engine);
            if wake {
                job.progress.wake(&job);
            }
            job.changed.notify_all();
            for warning in warnings {
                say(&format!("warning: {warning}"));
            }
            if let Some(warning) = outage {
                // All ranks know of it. A launcher that listens says it once, from whichever it hears.
                let line = format!("warning: {warning}");
                if !(events::Event::NetworkLost { warning }).emit() && self.mesh.rank == 0 {
                    say(&line);
                }
            }
            if closed {
                return;
            }
        }
    }

    fn take_wakeup(&mut self) -> bool {
        // Emptied before the flag is cleared: a wake-up in between finds the flag set, and is served now.
        let _ = self.wakeups.read(&mut [0; 64]);
        self.job.woken.swap(false, Relaxed)
    }

    /// Rank 0 stays for as long as ranks that cannot reach each other talk through it.
    fn relay(&mut self, timeout: Duration) {
        while self.mesh.is_relaying(timeout) && process::stop_signal().is_none() {
            self.job.set_stage(Stage::Relaying);
            self.mesh.exchange(None, TICK);
        }
    }
}

fn feed(engine: &mut Engine, events: Vec<Event>) {
    for event in events {
        match event {
            Event::Message(from, bytes) => engine.on_segment(WorldRank(from), &bytes),
            Event::Unreachable(rank) => engine.on_network_error(WorldRank(rank)),
            Event::Gone(rank) => engine.on_disconnect(WorldRank(rank)),
        }
    }
}
