//! Runs shell scripts on many hosts at once, through the `ssh` on `PATH`, or directly on `localhost`.
//!
//! A script travels on standard input to the host's `sh`. So the login shell, whichever it is,
//! parses none of it, and no process list shows it.

use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use boltmesh_cluster::text::shell_word;
use boltmesh_cluster::{Finding, Host};

const CONNECT_TIMEOUT_S: u64 = 10;
const POLL: Duration = Duration::from_millis(10);
/// How long output may trail ssh's exit. A proxy or a shared connection can keep the pipes open
/// for ever.
const DRAIN: Duration = Duration::from_secs(2);
const MAX_OUTPUT_BYTES: u64 = 16 << 20;

/// A [`command`] that ends when its host has not answered for about `timeout`.
pub fn watchful_command(host: &str, timeout: Duration) -> io::Result<Command> {
    let interval = format!("ServerAliveInterval={}", timeout.as_secs().div_ceil(6));
    command(host, &["-o", &interval, "-o", "ServerAliveCountMax=5"])
}

/// An `ssh` to one host's `sh`, which never prompts and has no terminal.
fn command(host: &str, options: &[&str]) -> io::Result<Command> {
    Host::validate_name(host)
        .map_err(|fault| io::Error::new(io::ErrorKind::InvalidInput, fault))?;
    let mut ssh = Command::new("ssh");
    ssh.args(["-T", "-o", "BatchMode=yes", "-o"])
        .arg(format!("ConnectTimeout={CONNECT_TIMEOUT_S}"))
        .args(options)
        .args([host, "sh -s"]);
    Ok(ssh)
}

/// How a script ended.
#[derive(Debug)]
pub enum Status {
    /// The script's own exit status.
    Exited(i32),
    /// ssh could not connect, or lost the connection.
    Disconnected,
    /// We gave up after this long, and ended ssh.
    TimedOut(Duration),
    /// ssh could not be run.
    NotStarted(io::Error),
}

/// What one host answered, complete or not.
#[derive(Debug)]
pub struct Reply {
    pub status: Status,
    pub stdout: String,
    pub stderr: String,
}

impl Reply {
    pub fn succeeded(&self) -> bool {
        matches!(self.status, Status::Exited(0))
    }

    /// The last line of complaint, or else the status.
    pub fn complaint(&self) -> String {
        let line = self
            .stderr
            .lines()
            .map(str::trim)
            .rfind(|line| !line.is_empty());
        match (&self.status, line) {
            (Status::TimedOut(limit), _) => format!("no answer within {} s", limit.as_secs()),
            (Status::NotStarted(error), _) => format!("ssh could not be run: {error}"),
            (_, Some(line)) => line.chars().take(300).collect(),
            (Status::Exited(status), None) => format!("exit status {status}"),
            (Status::Disconnected, None) => "ssh failed without a message".to_owned(),
        }
    }

    /// Explains a failure as one of the connection.
    pub fn unreachable(&self, host: &str) -> Finding {
        let next = match self.status {
            Status::NotStarted(_) => "put OpenSSH's ssh on PATH".to_owned(),
            _ => advice(host, &self.stderr),
        };
        Finding::error(
            "unreachable",
            format!("{host} is unreachable over ssh: {}", self.complaint()),
            next,
        )
        .on(host)
    }
}

/// What to do about an ssh to `host` that failed with this complaint.
pub fn advice(host: &str, stderr: &str) -> String {
    let word = shell_word(host);
    let said = |text| stderr.contains(text);
    if said("Host key verification failed") {
        format!("connect once by hand, and check its host key: ssh {word}")
    } else if said("Permission denied") {
        format!("allow login without a password: ssh-copy-id {word}")
    } else if said("Could not resolve") || said("invalid characters") {
        "check the name; a Mac shows its own in System Settings > General > Sharing".to_owned()
    } else if said("Connection refused") {
        "on that Mac, turn on System Settings > General > Sharing > Remote Login".to_owned()
    } else {
        format!("check that it is awake and on the network, then try: ssh {word} true")
    }
}

/// Runs each POSIX shell script on its host, all at once, and waits at most about `timeout`.
/// Replies are in the order of `jobs`.
pub fn run_all<'a>(
    jobs: impl IntoIterator<Item = (&'a str, String)>,
    timeout: Duration,
) -> Vec<Reply> {
    // One after another: on macOS a pipe made during another thread's fork can leak into its child.
    let started = jobs.into_iter().map(|(host, script)| (start(host), script));
    crate::in_parallel(started, |(child, script)| finish(child, &script, timeout))
}

fn start(host: &str) -> io::Result<Child> {
    let mut shell = command(host, &[])?;
    if Host::is_local(host) {
        shell = Command::new("/bin/sh");
        // Where a login starts, so that no file of the working directory shadows a Python module.
        let home = std::env::home_dir().filter(|home| home.is_dir());
        shell.arg("-s").current_dir(home.unwrap_or("/".into()));
    }
    shell
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
}

fn finish(started: io::Result<Child>, script: &str, timeout: Duration) -> Reply {
    let mut child = match started {
        Ok(child) => child,
        Err(error) => {
            return Reply {
                status: Status::NotStarted(error),
                stdout: String::new(),
                stderr: String::new(),
            };
        }
    };
    // The braces make sh read all of the script before it runs any, so half a script does nothing.
    let script = format!("{{\n{script}\n}} </dev/null\n");
    let mut stdin = child.stdin.take().expect("stdin is piped");
    // A failed write means that ssh has gone, which its status tells.
    thread::spawn(move || stdin.write_all(script.as_bytes()));
    let stdout = read_in_background(child.stdout.take().expect("stdout is piped"));
    let stderr = read_in_background(child.stderr.take().expect("stderr is piped"));
    let status = wait(&mut child, timeout);
    let deadline = Instant::now() + DRAIN;
    Reply {
        status,
        stdout: collect(&stdout, deadline),
        stderr: collect(&stderr, deadline),
    }
}

fn wait(child: &mut Child, timeout: Duration) -> Status {
    let start = Instant::now();
    while start.elapsed() < timeout {
        match child
            .try_wait()
            .map(|status| status.map(|status| status.code()))
        {
            Ok(None) => thread::sleep(POLL),
            Ok(Some(Some(status))) if status != 255 => return Status::Exited(status),
            _ => return Status::Disconnected,
        }
    }
    // Either call fails only if the child has already gone.
    let _ = child.kill();
    let _ = child.wait();
    Status::TimedOut(timeout)
}

fn read_in_background(pipe: impl Read + Send + 'static) -> Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut pipe = pipe.take(MAX_OUTPUT_BYTES);
        let mut buffer = [0; 8192];
        while let Ok(length @ 1..) = pipe.read(&mut buffer)
            && sender.send(buffer[..length].to_vec()).is_ok()
        {}
    });
    receiver
}

fn collect(chunks: &Receiver<Vec<u8>>, deadline: Instant) -> String {
    let mut bytes = Vec::new();
    while let Ok(chunk) = chunks.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
        bytes.extend(chunk);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
