//! `--sync-python`: gives each Mac that lacks the launcher's Python environment one like it.
//!
//! A job before the real one runs `provide.sh` on every Mac. A variable then tells the agents of the
//! Macs that needed an environment to take their program from it. No existing one is ever changed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use boltmesh_base::Diagnostic;
use boltmesh_cluster::Matrix;
use boltmesh_cluster::text::{count, list, printable};
use boltmesh_output::{tell, warn};
use xxhash_rust::xxh3::xxh3_64;

use crate::environment::{ENVIRONMENT, HOST};
use crate::options::{Cluster, Link};
use crate::wire::{Program, value_of};
use crate::{agent, generate, launcher};

const DESCRIBE: &str = include_str!("describe.py");
const PROVIDE: &str = include_str!("provide.sh");
/// From each Mac's home folder.
const STORE: &str = ".cache/boltmesh/environments";
/// For which a Mac may install without a word from the launcher, while the others have finished.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
#[command(next_help_heading = "Ranks")]
pub struct SyncOptions {
    /// Give each Mac that lacks this Python environment one with the same versions, through uv
    #[arg(long)]
    sync_python: bool,
}

impl SyncOptions {
    /// Prepares the Macs for `program`, if that was asked for. Returns an exit code if it was stopped.
    pub fn apply(&self, cluster: &mut Cluster, program: &OsStr) -> Result<Option<u8>> {
        if !self.sync_python || cluster.hosts.iter().all(Option::is_none) {
            return Ok(None);
        }
        let find = |name: &OsStr| agent::find_program(name, value_of(&cluster.env, "PATH")).ok();
        let python = (find(program).and_then(python_of))
            .or_else(|| find("python3".as_ref()))
            .context(Diagnostic::new(
                "--sync-python found no Python on this machine",
                "activate the environment that has mlx-lm",
            ))?;
        let wanted = Wanted::of(python)?;
        let mut states = wanted.provide(cluster, None)?;
        let uv = find(wanted.python.with_file_name("uv").as_ref()).or_else(|| find("uv".as_ref()));
        if let Some(uv) = uv.filter(|_| states.as_ref().is_ok_and(|it| it.contains_key("lacks-uv")))
        {
            let bytes =
                std::fs::read(&uv).with_context(|| format!("cannot read {}", uv.display()))?;
            states = wanted.provide(cluster, Some(bytes))?;
        }
        let states = match states {
            Ok(states) => states,
            Err(code) => return Ok(Some(code)),
        };
        if let Some(hosts) = states.get("lacks-uv") {
            bail!(Diagnostic::new(
                format!(
                    "uv is not on {}, and this machine has none that runs there",
                    printable(&list(hosts))
                ),
                "install it there; on a Mac, `pip install uv` here is enough",
            ));
        }
        if let Some(hosts) = states.get("provided") {
            if !wanted.left_out.is_empty() {
                warn(format_args!(
                    "the environment on {} lacks what was installed here from local files: {}",
                    printable(&list(hosts)),
                    printable(&list(&wanted.left_out))
                ));
            }
            let value = format!("{} {}", wanted.folder(), hosts.join(" "));
            cluster.env.push((ENVIRONMENT.into(), value.into()));
        }
        Ok(None)
    }
}

/// The Python that is this program, or that installed it.
fn python_of(program: PathBuf) -> Option<PathBuf> {
    if generate::is_python(program.file_name()?.to_str()?) {
        return Some(program);
    }
    // Installers of tools put links to their commands on the PATH.
    let python = program.canonicalize().ok()?.with_file_name("python3");
    let prefix = python.parent()?.parent()?;
    (["pyvenv.cfg", "conda-meta"]
        .iter()
        .any(|sign| prefix.join(sign).exists()))
    .then_some(python)
}

/// The launcher's environment.
struct Wanted {
    python: PathBuf,
    /// Python's version, and then a requirement on each line.
    lines: Vec<String>,
    /// The packages that no other Mac can fetch.
    left_out: Vec<String>,
}

/// The hosts that ended in each of the script's states, or the exit code of a job that was stopped.
type States = Result<BTreeMap<String, Vec<String>>, u8>;

impl Wanted {
    fn of(python: PathBuf) -> Result<Self> {
        let failure = || {
            let cause = format!("{} cannot list its packages", python.display());
            Diagnostic::new(cause, "use an environment of Python 3.9 or later")
        };
        let mut describe = Command::new(&python);
        describe
            .args(["-E", "-c", DESCRIBE])
            .stderr(Stdio::inherit());
        let output = describe.output().with_context(failure)?;
        ensure!(
            output.status.success() && !output.stdout.is_empty(),
            failure()
        );
        let (mut lines, mut left_out) = (Vec::new(), Vec::new());
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            match line.strip_prefix("# ") {
                Some(name @ ("mlx" | "mlx-lm")) => bail!(Diagnostic::new(
                    format!(
                        "{name} was installed here from local files, which other Macs cannot fetch"
                    ),
                    "install it from an index or a git URL, or prepare each Mac yourself",
                )),
                Some(name) => left_out.push(name.to_owned()),
                None => lines.push(line.to_owned()),
            }
        }
        Ok(Self {
            python,
            lines,
            left_out,
        })
    }

    /// Its name on other Macs. A new layout of the store would take a new version.
    fn folder(&self) -> String {
        format!("v1-{:016x}", xxh3_64(self.lines.join("\n").as_bytes()))
    }

    /// Runs the script on every Mac, with the `uv` program as its input if that is given.
    fn provide(&self, cluster: &Cluster, uv: Option<Vec<u8>>) -> Result<States> {
        let plain = Cluster {
            matrix: Matrix::uncabled(cluster.hosts.len()),
            link: Some(Link::Tcp),
            timeout: cluster.timeout.max(TIMEOUT),
            stats: false,
            ..cluster.clone()
        };
        let args: [OsString; 8] = [
            "-c".into(),
            PROVIDE.into(),
            "sync-python".into(),
            self.python.clone().into(),
            DESCRIBE.into(),
            self.lines.join("\n").into(),
            format!("{STORE}/{}", self.folder()).into(),
            if uv.is_some() { "sent" } else { "" }.into(),
        ];
        let shell = Program::User {
            name: "/bin/sh".into(),
            found: None,
        };
        let mut states = BTreeMap::new();
        let outcome = launcher::listen(
            &plain,
            (shell, args.into()),
            uv.unwrap_or_default(),
            |line| {
                let said = line
                    .split_once(' ')
                    .and_then(|(rank, state)| Some((rank.parse().ok()?, state)));
                let (rank, state): (usize, _) =
                    said.context("a Mac gave an answer that makes no sense")?;
                if state == "installing" {
                    tell(format_args!(
                        "boltmesh: installing Python {} and {} on {}, in ~/{STORE}",
                        self.lines[0],
                        count(self.lines.len() - 1, "package"),
                        printable(&cluster.names[rank])
                    ));
                }
                states.insert(rank, state.to_owned());
                Ok(())
            },
        )?;
        if outcome.code != 0 {
            let is_install = states.values().any(|state| state == "installing");
            ensure!(
                outcome.code > 128 || !is_install,
                Diagnostic::new(
                    "uv could not make the Python environment, as it says above",
                    "check that the Mac can reach your package index, or prepare it yourself",
                )
            );
            return Ok(Err(outcome.code));
        }
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        for (rank, state) in states {
            hosts
                .entry(state)
                .or_default()
                .push(cluster.names[rank].clone());
        }
        Ok(Ok(hosts))
    }
}

/// The `bin` of the environment that was provided for the rank that has these variables.
pub(crate) fn provided_programs(env: &[(OsString, OsString)]) -> Option<PathBuf> {
    let (value, host) = (value_of(env, ENVIRONMENT)?, value_of(env, HOST)?);
    let mut words = value.to_str()?.split(' ');
    let folder = words.next()?;
    words.find(|name| host == *name)?;
    let home = value_of(env, "HOME").or_else(|| std::env::var_os("HOME"))?;
    Some(Path::new(&home).join(STORE).join(folder).join("bin"))
}

/// What stands in `programs` for a command of the launcher's environment, given by name or by path.
pub(crate) fn counterpart(programs: &Path, name: &OsStr) -> Option<PathBuf> {
    let (folder, file) = (Path::new(name).parent()?, Path::new(name).file_name()?);
    let is_command = folder.as_os_str().is_empty() || folder.ends_with("bin");
    Some(programs.join(file)).filter(|path| is_command && path.exists())
}
