//! `--install` and `--uninstall`: the server as a launchd daemon that runs as the user.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use boltmesh_base::Diagnostic;
use boltmesh_base::text::{quoted, shell_word};
use boltmesh_launch::agent::find_program;
use boltmesh_launch::{build, environment};
use boltmesh_output::files::{cannot_write, from_home};
use boltmesh_output::{print, usage};

use crate::options::Settings;

/// What the service needs of the shell that installs it, beyond the ranks' settings.
const INHERITED: [&str; 7] = [
    "HOME",
    "PATH",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "XDG_CACHE_HOME",
];

fn label(port: u16) -> String {
    format!("boltmesh.serve.{port}")
}

fn path(port: u16) -> String {
    format!("/Library/LaunchDaemons/{}.plist", label(port))
}

pub fn install(settings: &Settings, own_log: Option<&Path>, dry_run: bool) -> Result<ExitCode> {
    let port = settings.address.port();
    if port == 0 {
        return Err(usage(Diagnostic::new(
            "a service needs a fixed port",
            "give another --port",
        )));
    }
    // A service that cannot open its log could not say so.
    if let Some(log) = own_log {
        let folder = std::path::absolute(log)?.with_file_name(".");
        std::fs::metadata(folder).map_err(|error| cannot_write(log, &error))?;
    }
    let logs = from_home(Path::new("~/Library/Logs/boltmesh"))?;
    let log = own_log
        .is_none()
        .then(|| logs.join(format!("serve-{port}.log")));
    let plist = plist(settings, log.as_deref())?;
    let (path, service) = (path(port), format!("system/{}", label(port)));
    let unload = ["launchctl", "bootout", &service];
    let load = ["launchctl", "bootstrap", "system", &path];
    if dry_run {
        let steps = format!("{}\n{}\n", as_typed(&unload), as_typed(&load));
        print(format!(
            "--install would write {path}:\n{plist}and run:\n{steps}"
        ))?;
        return Ok(ExitCode::SUCCESS);
    }
    need_launchd()?;
    if log.is_some() {
        std::fs::create_dir_all(&logs).map_err(|error| cannot_write(&logs, &error))?;
    }
    let mut draft = tempfile::NamedTempFile::new()?;
    draft.write_all(plist.as_bytes())?;
    // Only root can read it, since --env may hold a token.
    sudo(&[
        "install",
        "-m",
        "600",
        &draft.path().to_string_lossy(),
        &path,
    ])?;
    try_sudo(&unload);
    sudo(&load)?;
    let log = log.map_or(String::new(), |log| {
        format!("Its log is {}.\n", log.display())
    });
    print(format!(
        "The server at http://{} is starting, and will start with this Mac.\n{log}",
        settings.own_address()
    ))?;
    Ok(ExitCode::SUCCESS)
}

pub fn uninstall(port: u16, dry_run: bool) -> Result<ExitCode> {
    let (path, service) = (path(port), format!("system/{}", label(port)));
    let (unload, remove) = (["launchctl", "bootout", &service], ["rm", &path]);
    if dry_run {
        print(format!(
            "--uninstall would run:\n{}\n{}\n",
            as_typed(&unload),
            as_typed(&remove)
        ))?;
        return Ok(ExitCode::SUCCESS);
    }
    need_launchd()?;
    try_sudo(&unload);
    sudo(&remove).map_err(|_| {
        let cause = format!("cannot remove a service on port {port}");
        Diagnostic::new(
            cause,
            "give its --port; ls /Library/LaunchDaemons/boltmesh.serve.* lists them",
        )
    })?;
    print(format!(
        "The service on port {port} is stopped and removed. Its log is kept.\n"
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn need_launchd() -> Result<(), Diagnostic> {
    let cause = "there is no launchctl here, and only macOS has launchd";
    let found = find_program("launchctl".as_ref(), None);
    found
        .map(drop)
        .map_err(|_| Diagnostic::new(cause, "run this on the Mac that is to serve"))
}

fn as_typed(words: &[&str]) -> String {
    let words: Vec<_> = words.iter().map(|word| shell_word(word)).collect();
    format!("sudo {}", words.join(" "))
}

fn sudo(words: &[&str]) -> Result<(), Diagnostic> {
    let why = match Command::new("sudo").args(words).status() {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    let next = "run this again in a terminal, as an administrator";
    Err(Diagnostic::new(
        format!("`{}` failed: {why}", as_typed(words)),
        next,
    ))
}

/// For unloading a service, which fails if it is not loaded.
fn try_sudo(words: &[&str]) {
    let _ = Command::new("sudo")
        .args(words)
        .stderr(Stdio::null())
        .status();
}

/// The service runs the command that was typed, where it was typed.
fn plist(settings: &Settings, log: Option<&Path>) -> Result<String> {
    let mut own: Vec<_> = std::env::args_os().skip(1).collect();
    let for_engine = own.split_off(
        own.iter()
            .position(|word| word == "--")
            .unwrap_or(own.len()),
    );
    own.retain(|word| word != "--install" && word != "--dry-run");
    own.insert(0, build::executable()?.into());
    own.push("--as-service".into());
    own.extend(log.into_iter().flat_map(|log| ["--log".into(), log.into()]));
    let mut arguments = String::new();
    for word in own.into_iter().chain(for_engine) {
        arguments += &format!("    <string>{}</string>\n", xml(word)?);
    }
    let inherited = std::env::vars_os().filter(|(name, _)| INHERITED.iter().any(|it| name == it));
    let mut variables = String::new();
    for (name, value) in inherited.chain(environment::forwarded()) {
        variables += &format!(
            "    <key>{}</key><string>{}</string>\n",
            xml(name)?,
            xml(value)?
        );
    }
    let user = Command::new("id")
        .arg("-un")
        .output()
        .context("cannot run id")?;
    let user = xml(String::from_utf8_lossy(&user.stdout).trim())?;
    let (label, directory) = (
        label(settings.address.port()),
        xml(std::env::current_dir()?)?,
    );
    // launchd sends SIGKILL after this, which can leave memory wired.
    let exit_seconds = settings.cluster.grace.as_secs() + 20;
    Ok(format!(
        r#"<?xml version="1.0" encoding="UTF-8"?>
<plist version="1.0">
<dict>
  <key>Label</key><string>{label}</string>
  <key>UserName</key><string>{user}</string>
  <key>WorkingDirectory</key><string>{directory}</string>
  <key>ProgramArguments</key>
  <array>
{arguments}  </array>
  <key>EnvironmentVariables</key>
  <dict>
{variables}  </dict>
  <key>RunAtLoad</key><true/>
  <key>KeepAlive</key><dict><key>SuccessfulExit</key><false/></dict>
  <key>ThrottleInterval</key><integer>30</integer>
  <key>ExitTimeOut</key><integer>{exit_seconds}</integer>
  <key>ProcessType</key><string>Interactive</string>
</dict>
</plist>
"#
    ))
}

fn xml(text: impl Into<OsString>) -> Result<String> {
    let text = text.into();
    let is_allowed = |text: &&str| !text.contains(|c: char| c.is_control() && !"\n\t".contains(c));
    let Some(text) = text.to_str().filter(is_allowed) else {
        let cause = format!(
            "a service cannot be given {}",
            quoted(&text.to_string_lossy())
        );
        return Err(usage(Diagnostic::new(
            cause,
            "use only printable characters",
        )));
    };
    Ok(text
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;"))
}
