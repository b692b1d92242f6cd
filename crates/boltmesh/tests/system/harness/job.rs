//! A test's side of a job. Processes are numbered as they are started, which is usually by rank.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use boltmesh::ErrorKind;
use boltmesh_fabric::{DeviceReport, Fabric, Report, Settings, Wire};
use rustix::net::{self, AddressFamily, SocketType};
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::rank::{self, Fault, Reply, Task};
use super::{Setup, show};

const SECRET: &str = "a test's secret";

pub struct Job {
    setup: Setup,
    pub coordinator: String,
    fabric: Option<Fabric>,
    processes: Vec<Process>,
    directory: tempfile::TempDir,
    deadline: Instant,
    /// When the test last did something to a rank.
    acted: Instant,
    _port: Option<OwnedFd>,
}

struct Process {
    child: Child,
    replies: Receiver<(Reply, Instant)>,
    replied: Instant,
}

impl Job {
    /// Starts no rank yet.
    pub fn new(setup: Setup) -> Self {
        let fabric = (setup.device.as_ref())
            .map(|settings| Fabric::create(&setup.matrix, &settings.parse().unwrap()).unwrap());
        let (address, port) = reserve_port();
        let job = Self {
            coordinator: address.to_string(),
            fabric,
            processes: Vec::new(),
            directory: tempfile::tempdir().unwrap(),
            deadline: Instant::now() + setup.limit,
            acted: Instant::now(),
            _port: port,
            setup,
        };
        job.file("matrix", &serde_json::to_string(&job.setup.matrix).unwrap());
        job
    }

    pub fn size(&self) -> usize {
        self.setup.matrix.len()
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.size()).collect()
    }

    pub fn all_but(&self, rank: usize) -> Vec<usize> {
        (0..self.size()).filter(|&other| other != rank).collect()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn file(&self, name: &str, text: &str) -> PathBuf {
        fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    pub fn spawn_all(&mut self, adjust: impl Fn(usize, &mut Command)) {
        for rank in self.all() {
            self.spawn(rank, |command| adjust(rank, command));
        }
    }

    pub fn spawn(&mut self, rank: usize, adjust: impl FnOnce(&mut Command)) {
        let mut command = Command::new(std::env::current_exe().unwrap());
        for (name, _) in std::env::vars_os() {
            let ours = |start| name.to_string_lossy().starts_with(start);
            if ["BOLTMESH_", "MLX_", "JACCL_"].into_iter().any(ours) {
                command.env_remove(name);
            }
        }
        let lifetime = self.setup.limit.as_secs() + 10;
        command
            .env(rank::LIFETIME_VARIABLE, lifetime.to_string())
            .env("MLX_RANK", rank.to_string())
            .env("MLX_IBV_DEVICES", self.path("matrix"))
            .env("MLX_JACCL_COORDINATOR", &self.coordinator)
            .env("BOLTMESH_SECRET", SECRET)
            .env("RUST_BACKTRACE", "0")
            .envs(self.setup.env.iter().cloned());
        if let Some(fabric) = &self.fabric {
            let library = boltmesh_fabric::library_path().unwrap();
            command
                .envs(fabric.env(rank))
                .env("BOLTMESH_VERBS_LIB", library);
        }
        adjust(&mut command);
        let log = File::create(self.path(&format!("{}.log", self.processes.len()))).unwrap();
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log);
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            let parse = |line: String| (serde_json::from_str(&line).unwrap(), Instant::now());
            let mut replies = lines.map_while(Result::ok).map(parse);
            replies.try_for_each(|reply| sender.send(reply)).is_ok()
        });
        self.acted = Instant::now();
        let replied = self.acted;
        self.processes.push(Process {
            child,
            replies,
            replied,
        });
    }

    pub fn await_joining(&mut self) {
        for size in self.results(&self.all()) {
            assert_eq!(size, self.size());
        }
    }

    /// Has these ranks begin a task.
    pub fn start<A, R>(&mut self, ranks: &[usize], argument: A, task: Task<A, R>)
    where
        A: Serialize + DeserializeOwned,
        R: Serialize,
    {
        let line = rank::encode(task, &argument);
        self.acted = Instant::now();
        for &rank in ranks {
            let input = self.processes[rank].child.stdin.as_mut().unwrap();
            input.write_all(line.as_bytes()).unwrap();
        }
    }

    /// Has every rank do a task, which must succeed.
    pub fn run<A, R>(&mut self, argument: A, task: Task<A, R>) -> Vec<Value>
    where
        A: Serialize + DeserializeOwned,
        R: Serialize,
    {
        self.start(&self.all(), argument, task);
        self.results(&self.all())
    }

    pub fn reply(&mut self, rank: usize) -> Reply {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let process = &mut self.processes[rank];
        let reply = process.replies.recv_timeout(left);
        let (reply, at) = reply.unwrap_or_else(|why| panic!("rank {rank} did not reply: {why}"));
        process.replied = at;
        reply
    }

    pub fn results(&mut self, ranks: &[usize]) -> Vec<Value> {
        let result = |&rank: &usize| match self.reply(rank) {
            Ok(value) => value,
            Err(Fault { text, .. }) => panic!("rank {rank} failed: {text}"),
        };
        ranks.iter().map(result).collect()
    }

    /// Each of these ranks must fail, blaming `blamed` by name, with all the `words`.
    /// Returns how long after the test's last act the slowest of them did.
    #[track_caller]
    pub fn fails(
        &mut self,
        ranks: &[usize],
        kind: ErrorKind,
        blamed: impl Into<Option<usize>>,
        words: &[&str],
    ) -> Duration {
        let (blamed, mut slowest, mut text) = (blamed.into(), Duration::ZERO, String::new());
        let name = blamed.map_or(String::new(), |blamed| format!("rank {blamed}"));
        for &rank in ranks {
            let Err(fault) = self.reply(rank) else {
                panic!("rank {rank} did not fail");
            };
            text = fault.text;
            assert_eq!(
                (fault.kind, fault.blamed),
                (kind, blamed),
                "on rank {rank}: {text}"
            );
            assert!(
                text.lines().next().unwrap().contains(&name),
                "on rank {rank}: {text}"
            );
            for word in words.iter().chain(&["\n  next: "]) {
                assert!(
                    text.contains(word),
                    "rank {rank} does not say {word:?}: {text}"
                );
            }
            slowest = slowest.max(self.processes[rank].replied - self.acted);
        }
        show(&format!(
            "after {slowest:.2?}, at {}:\n{text}",
            std::panic::Location::caller()
        ));
        slowest
    }

    /// What a process has written to standard error.
    pub fn log(&self, rank: usize) -> String {
        fs::read_to_string(self.path(&format!("{rank}.log"))).unwrap()
    }

    pub fn logs(&self) -> String {
        (0..self.processes.len())
            .map(|rank| self.log(rank))
            .collect()
    }

    #[track_caller]
    pub fn until(&self, what: &str, mut is_so: impl FnMut(&Self) -> bool) {
        while !is_so(self) {
            assert!(Instant::now() < self.deadline, "timed out before {what}");
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn await_warning(&self, rank: usize, words: &str) {
        let is_it = |line: &str| line.starts_with("boltmesh: warning: ") && line.contains(words);
        self.until(words, |job| job.log(rank).lines().any(is_it));
    }

    pub fn status(&self) -> boltmesh::Result<Vec<boltmesh::RankStatus>> {
        boltmesh::status(&self.coordinator, Some(SECRET.as_bytes()))
    }

    /// Waits until rank 0 has heard that these ranks are waiting in a call.
    pub fn await_calls(&self, ranks: &[usize]) {
        self.until("the ranks made their calls", |job| {
            let status = job.status().unwrap();
            let waits = |rank: usize| status[rank].waiting.iter().any(|w| w.contains("for rank"));
            ranks.iter().all(|&rank| waits(rank))
        });
    }

    pub fn wire(&self, from: usize, to: usize, cable: usize) -> Wire<'_> {
        self.fabric.as_ref().unwrap().wire(from, to, cable).unwrap()
    }

    pub fn report(&self) -> Report {
        self.fabric.as_ref().unwrap().report()
    }

    /// Checks something of every virtual device.
    #[track_caller]
    pub fn assert_devices(&self, is_right: impl Fn(&DeviceReport) -> bool) {
        let devices = self.report().devices;
        assert!(devices.iter().all(is_right), "{devices:#?}");
    }

    pub fn pid(&self, rank: usize) -> u32 {
        self.processes[rank].child.id()
    }

    pub fn signal(&mut self, rank: usize, signal: Signal) {
        let child = &mut self.processes[rank].child;
        // Once it has been waited for, its id may be another's.
        assert!(child.try_wait().unwrap().is_none(), "rank {rank} has ended");
        self.acted = Instant::now();
        kill_process(Pid::from_child(child), signal).unwrap();
    }

    /// For a rank that is to be killed: nobody can fill the receives on its cables.
    pub fn excuse(&self, rank: usize) {
        self.fabric.iter().for_each(|fabric| fabric.excuse(rank));
    }

    pub fn kill(&mut self, rank: usize) {
        self.excuse(rank);
        self.signal(rank, Signal::KILL);
        assert_eq!(self.await_exit(rank).signal(), Some(libc::SIGKILL));
    }

    /// Has a rank return from `main` once its tasks are done.
    pub fn dismiss(&mut self, rank: usize) {
        self.acted = Instant::now();
        self.processes[rank].child.stdin = None;
    }

    /// Waits for a process to end, which must leave the device's rules unbroken.
    pub fn await_exit(&mut self, rank: usize) -> ExitStatus {
        loop {
            if let Some(status) = self.processes[rank].child.try_wait().unwrap() {
                self.check_device();
                return status;
            }
            assert!(Instant::now() < self.deadline, "rank {rank} did not exit");
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn check_device(&self) {
        if let Some(report) = self.fabric.as_ref().map(Fabric::report) {
            assert!(report.breaches.is_empty(), "{:#?}", report.breaches);
            let settings: Settings = self.setup.device.as_ref().unwrap().parse().unwrap();
            let most = if settings.mr_size_cap.is_some() { 3 } else { 2 };
            self.assert_devices(|device| device.peak_regions <= most);
        }
    }

    /// Has the remaining processes return from `main`. Gives all that any wrote to standard error.
    pub fn end(mut self) -> String {
        let mut running: Vec<_> = (0..self.processes.len()).collect();
        running.retain(|&rank| self.processes[rank].child.try_wait().unwrap().is_none());
        running.iter().for_each(|&rank| self.dismiss(rank));
        for rank in running {
            let status = self.await_exit(rank);
            assert!(status.success(), "rank {rank} ended with {status}");
        }
        self.check_device();
        show(&self.logs());
        // A crowded machine can starve a rank for that long.
        let is_due = |line: &&str| !line.contains("has been silent for 2 s");
        self.logs().split_inclusive('\n').filter(is_due).collect()
    }

    /// [`Self::end`], for a job that has nothing to warn of.
    #[track_caller]
    pub fn end_quietly(self) {
        assert_eq!(self.end(), "");
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if thread::panicking() {
            let Setup {
                matrix,
                device,
                env,
                ..
            } = &self.setup;
            let (ranks, logs) = (matrix.len(), self.logs());
            eprintln!("the job of {ranks} ranks, device {device:?} and {env:?} wrote:\n{logs}");
        }
        for Process { child, .. } in &mut self.processes {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }
}

/// On Linux a bound socket that does not listen keeps the port from others, but not from rank 0.
fn reserve_port() -> (SocketAddr, Option<OwnedFd>) {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC).unwrap();
    net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let address = net::getsockname(&socket).unwrap().try_into().unwrap();
    (address, cfg!(target_os = "linux").then_some(socket))
}
