//! Checks that a rank can start on this machine, and starts it.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use boltmesh_base::Diagnostic;
use boltmesh_output::random;
use tempfile::TempDir;

use super::events::Events;
use super::hook;
use super::terminal::Terminal;
use crate::wire::{Program, Ready, Refusal, Spec, value_of};
use crate::{build, environment, sync, sys};

/// Below the ports that Linux and macOS hand out by themselves, so no connection takes ours by chance.
const PORTS: Range<u16> = 20000..32768;

/// How the names of VPNs' interfaces begin.
const TUNNELS: [&str; 6] = ["utun", "ipsec", "ppp", "tun", "tailscale", "wg"];

pub struct Prepared<'a> {
    spec: &'a Spec,
    command: Command,
    _reservation: Option<UdpSocket>,
}

/// A rank that runs. Its files go with `scratch`.
pub struct Started {
    pub child: Child,
    pub scratch: TempDir,
    pub events: Events,
    pub terminal: Option<Terminal>,
}

impl<'a> Prepared<'a> {
    pub fn new(spec: &'a Spec) -> Result<(Self, Ready), Refusal> {
        let executable = build::executable()?;
        let warning = enter_directory(spec)?;
        let provided = sync::provided_programs(&spec.env);
        let mut command = match &spec.program {
            Program::Boltmesh => Command::new(executable),
            Program::User { name, found } => {
                let known = (provided.as_ref())
                    .and_then(|programs| sync::counterpart(programs, name))
                    .or_else(|| found.clone().filter(|path| is_executable(path)));
                let search = || find_program(name, variable(spec, "PATH"));
                Command::new(
                    (known.map_or_else(search, Ok)).map_err(|error| cannot_run(name, error))?,
                )
            }
        };
        for (name, _) in std::env::vars_os().filter(|(name, _)| environment::is_job_wide(name)) {
            command.env_remove(name);
        }
        command.args(&spec.args).envs(spec.env.iter().cloned());
        if let Some(programs) = provided {
            if !is_executable(&programs.join("python")) {
                let cause = format!("{} has gone since it was made", programs.display());
                return Err(Diagnostic::new(cause, "start again, so that it is made anew").into());
            }
            let rest = variable(spec, "PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
            command.env("PATH", [programs.into_os_string(), rest].join(":".as_ref()));
        }
        if spec.uses_library {
            command.env("MLX_MPI_LIBNAME", build::mpi_library()?);
        }
        // Python would hold its lines back, since it sees a pipe, and would crash without a word.
        for name in ["PYTHONUNBUFFERED", "PYTHONFAULTHANDLER"] {
            if variable(spec, name).is_none() {
                command.env(name, "1");
            }
        }
        if spec.directory.is_some() {
            command.env("PWD", std::env::current_dir()?);
        }
        let (port, _reservation) = (spec.rank == 0).then(reserve_port).transpose()?.unzip();
        let ready = Ready {
            port,
            ssh_ends: ssh_ends(),
            tunnels: (spec.rank == 0).then(tunnels).unwrap_or_default(),
            warning,
        };
        let prepared = Self {
            spec,
            command,
            _reservation,
        };
        Ok((prepared, ready))
    }

    /// Starts the rank in a process group of its own.
    pub fn spawn(&mut self, coordinator: &str, trace: Option<&Path>) -> Result<Started, Refusal> {
        let (scratch, events) = self.write_files().map_err(|error| {
            let (place, why) = (std::env::temp_dir(), error.kind());
            let cause = format!("cannot write temporary files in {}: {why}", place.display());
            Diagnostic::new(
                cause,
                "set TMPDIR to a directory that you can write to and that has room",
            )
        })?;
        self.command
            .env("MLX_RANK", self.spec.rank.to_string())
            .env("MLX_JACCL_COORDINATOR", coordinator)
            .envs(trace.map(|directory| ("BOLTMESH_TRACE", directory)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        sys::bind_descendants(&mut self.command);
        let attach = |window| Terminal::attach(&mut self.command, window);
        let terminal = (self.spec.terminal.map(attach).transpose()).context(Diagnostic::new(
            "cannot get a terminal for rank 0",
            "close some terminal windows, or redirect the input",
        ))?;
        let child = self.command.spawn();
        Ok(Started {
            child: child.map_err(|error| cannot_run(self.command.get_program(), error))?,
            scratch,
            events,
            terminal,
        })
    }

    fn write_files(&mut self) -> io::Result<(TempDir, Events)> {
        // A colon would split the directory's entry in PYTHONPATH.
        let parent = Some(std::path::absolute(std::env::temp_dir())?)
            .filter(|path| !path.as_os_str().as_encoded_bytes().contains(&b':'));
        let scratch = tempfile::Builder::new()
            .prefix("boltmesh-rank-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(parent.unwrap_or_else(|| "/tmp".into()))?;
        let matrix = scratch.path().join("devices.json");
        std::fs::write(&matrix, &self.spec.matrix_json)?;
        let events = Events::create(&matrix)?;
        hook::write_into(scratch.path())?;
        let mut python_path = OsString::from(scratch.path());
        if let Some(rest) = variable(self.spec, "PYTHONPATH").filter(|rest| !rest.is_empty()) {
            python_path.push(":");
            python_path.push(rest);
        }
        self.command
            .env("MLX_IBV_DEVICES", matrix)
            .env("PYTHONPATH", python_path);
        Ok((scratch, events))
    }
}

/// The value that the rank would see.
fn variable(spec: &Spec, name: &str) -> Option<OsString> {
    value_of(&spec.env, name).or_else(|| std::env::var_os(name))
}

fn enter_directory(spec: &Spec) -> Result<Option<String>, Refusal> {
    let Some(directory) = &spec.directory else {
        return Ok(None);
    };
    let Err(error) = std::env::set_current_dir(directory) else {
        return Ok(None);
    };
    let cause = format!("cannot enter {}: {}", directory.display(), error.kind());
    match spec.needs_directory {
        true => Err(Diagnostic::new(cause, "create it, or give another --cwd").into()),
        false => Ok(Some(format!("{cause}; starting in the home directory"))),
    }
}

/// Finds a program as a shell does, in `path` or else in this process's `PATH`.
pub fn find_program(name: &OsStr, path: Option<OsString>) -> io::Result<PathBuf> {
    let candidates: Vec<PathBuf> = if name.as_encoded_bytes().contains(&b'/') {
        vec![name.into()]
    } else {
        let path = path
            .or_else(|| std::env::var_os("PATH"))
            .unwrap_or_else(|| "/usr/bin:/bin".into());
        let files = std::env::split_paths(&path).map(|directory| directory.join(name));
        files.filter(|path| path.is_file()).collect()
    };
    match candidates.iter().find(|path| is_executable(path)) {
        Some(path) => std::path::absolute(path),
        None if candidates.iter().any(|path| path.exists()) => {
            Err(ErrorKind::PermissionDenied.into())
        }
        None => Err(ErrorKind::NotFound.into()),
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn cannot_run(name: &OsStr, error: io::Error) -> Refusal {
    let path = Path::new(name);
    let is_python = path.extension().is_some_and(|extension| extension == "py");
    let (code, cause, next) = match error.kind() {
        ErrorKind::NotFound if is_executable(path) => (
            127,
            "its interpreter was not found".into(),
            "correct its first line",
        ),
        ErrorKind::NotFound => (
            127,
            "program not found".into(),
            "install it there, or give its path; if it is in your Python environment, run --sync-python installs it",
        ),
        ErrorKind::PermissionDenied => (
            126,
            "it is not executable".into(),
            "make it so with chmod +x",
        ),
        _ if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            return anyhow::Error::from(error)
                .context(format!("cannot run {name:?}"))
                .into();
        }
        _ => (126, error.to_string(), "check that it runs by itself"),
    };
    let next = if is_python {
        "name the interpreter, as in -- python script.py"
    } else {
        next
    };
    Refusal {
        code,
        cause: Diagnostic::new(format!("cannot run {name:?}: {cause}"), next).to_string(),
    }
}

/// Finds a free TCP port. Holding the UDP port of the same number keeps other jobs off it during
/// the seconds before rank 0 listens.
fn reserve_port() -> Result<(u16, UdpSocket)> {
    let count = PORTS.len() as u16;
    let first = u16::from_ne_bytes(random()?) % count;
    let reserve = |port: u16| {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
        Some((port, socket))
    };
    (0..count)
        .find_map(|step| reserve(PORTS.start + (first + step) % count))
        .context(Diagnostic::new(
            "no port is free for the coordinator",
            "check that the loopback interface is up",
        ))
}

fn ssh_ends() -> Option<(String, String)> {
    let connection = std::env::var("SSH_CONNECTION").ok()?;
    let mut words = connection.split(' ').map(str::to_owned);
    Some((words.next()?, words.nth(1)?))
}

fn tunnels() -> Vec<(String, IpAddr)> {
    let is_tunnel = |name: &str| TUNNELS.iter().any(|kind| name.starts_with(kind));
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten();
    let tunnels = interfaces.filter(|interface| is_tunnel(&interface.name));
    tunnels
        .map(|interface| (interface.name.clone(), interface.ip()))
        .collect()
}
