//! An installation of the command in a directory of its own, and jobs to watch.

use std::env::consts::DLL_SUFFIX;
use std::fs;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Far longer than anything takes, and shorter than the sleeps that stand for "for ever".
const TIMEOUT: Duration = Duration::from_secs(50);

/// macOS sometimes kills a fresh hard link. Linux refuses to run a copy while any fork has it open.
fn install(from: &Path, to: &Path) {
    match cfg!(target_os = "macos") {
        true => fs::copy(from, to).map(drop).unwrap(),
        false => fs::hard_link(from, to).unwrap(),
    }
}

/// `bin` holds the command and its libraries; `home`, `tmp` and `work` are the user's.
pub struct Site(tempfile::TempDir);

impl Site {
    pub fn new() -> Self {
        let site = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        for name in ["bin", "home", "tmp", "work"] {
            fs::create_dir(site.path(name)).unwrap();
        }
        let built = Path::new(env!("CARGO_BIN_EXE_boltmesh"));
        install(built, &site.path("bin/boltmesh"));
        let device = format!("libboltmesh_virtual{DLL_SUFFIX}");
        let library = built.with_file_name("deps").join(&device);
        install(&library, &site.path("bin").join(device));
        // No program here is MLX, so none loads it.
        fs::write(site.mpi_library(), "stands for the library").unwrap();
        site
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(relative)
    }

    pub fn mpi_library(&self) -> PathBuf {
        self.path(&format!("bin/libboltmesh_mpi{DLL_SUFFIX}"))
    }

    /// The command with `words`, split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(self.path("bin/boltmesh"));
        command
            .args(words.split_whitespace())
            .env("HOME", self.path("home"))
            .env("TMPDIR", self.path("tmp"))
            .current_dir(self.path("work"))
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        // The tests themselves may run under `nohup`, or in the background of a script.
        let heed_signals = || {
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
                // SAFETY: installs no code.
                unsafe { libc::signal(signal, libc::SIG_DFL) };
            }
            Ok(())
        };
        // SAFETY: `signal` may be called between fork and exec.
        unsafe { command.pre_exec(heed_signals) };
        command
    }

    /// `boltmesh run OPTIONS -- sh -c SCRIPT`.
    pub fn shell(&self, options: &str, script: &str) -> Command {
        let mut command = self.command(&format!("run {options} -- sh -c"));
        command.arg(script);
        command
    }

    /// What the command with `words` reports as JSON, in silence.
    #[track_caller]
    pub fn json(&self, words: &str) -> serde_json::Value {
        let output = self.command(&format!("{words} --json")).finish().output();
        serde_json::from_str(&output).unwrap()
    }

    pub fn files_in(&self, directory: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(directory)).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// Waits for a line in a file of `work`.
    pub fn line_in(&self, name: &str) -> String {
        let read = || fs::read_to_string(self.path("work").join(name)).unwrap_or_default();
        eventually(name, || read().ends_with('\n'));
        read().trim().to_owned()
    }

    pub fn pid_in(&self, name: &str) -> i32 {
        self.line_in(name).parse().unwrap()
    }
}

#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn expect(self, code: i32, complaint: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(complaint),
            "{self:#?}"
        );
        self
    }

    /// Asserts success in silence, and returns the output.
    #[track_caller]
    pub fn output(self) -> String {
        assert!(self.code == Some(0) && self.stderr.is_empty(), "{self:#?}");
        self.stdout
    }
}

pub trait Launch {
    fn start(&mut self) -> Running;

    fn finish(&mut self) -> Finished {
        self.start().finish()
    }
}

impl Launch for Command {
    fn start(&mut self) -> Running {
        Running::watch(self.spawn().unwrap())
    }
}

pub struct Running {
    pub child: Child,
    outputs: [Arc<Mutex<Vec<u8>>>; 2],
    readers: Vec<JoinHandle<()>>,
}

impl Running {
    /// Collects whichever output pipes have not been taken.
    pub fn watch(mut child: Child) -> Self {
        fn collect(
            mut pipe: impl Read + Send + 'static,
            into: Arc<Mutex<Vec<u8>>>,
        ) -> JoinHandle<()> {
            std::thread::spawn(move || {
                let mut buffer = [0; 8192];
                while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                    into.lock().unwrap().extend(&buffer[..length]);
                }
            })
        }
        let outputs: [Arc<Mutex<_>>; 2] = Default::default();
        let stdout = child
            .stdout
            .take()
            .map(|pipe| collect(pipe, outputs[0].clone()));
        let stderr = child
            .stderr
            .take()
            .map(|pipe| collect(pipe, outputs[1].clone()));
        Self {
            child,
            outputs,
            readers: stdout.into_iter().chain(stderr).collect(),
        }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.outputs[0].lock().unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.outputs[1].lock().unwrap()).into_owned()
    }

    pub fn finish(mut self) -> Finished {
        eventually("the command's end", || {
            self.child.try_wait().unwrap().is_some()
        });
        self.readers
            .drain(..)
            .for_each(|reader| reader.join().unwrap());
        Finished {
            code: self.child.wait().unwrap().code(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Signals a process, or the group `-target`.
pub fn signal(target: i32, signal: i32) {
    // SAFETY: takes only numbers.
    assert_eq!(unsafe { libc::kill(target, signal) }, 0);
}

/// One column of `ps`; empty if there is no such process.
pub fn ps(pid: i32, column: &str) -> String {
    let output = Command::new("ps")
        .args(["-ww", "-o", &format!("{column}="), "-p", &pid.to_string()])
        .output();
    String::from_utf8_lossy(&output.unwrap().stdout)
        .trim()
        .to_owned()
}

pub fn is_alive(pid: i32) -> bool {
    !matches!(ps(pid, "stat").chars().next(), None | Some('Z'))
}

/// A shell command by which a rank tells its launcher of an event, as the library does.
pub fn emit(event: &str) -> String {
    format!(r#"echo '{{"version":1,"event":{event}}}' >> "$MLX_IBV_DEVICES.events""#)
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}
