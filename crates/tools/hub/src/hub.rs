//! A model's files on the Hugging Face hub, under the variables that the hub's own client reads.
//!
//! They are fetched by `curl`, which macOS ships and which knows the Mac's proxies and certificates.
//! Nothing is stored.

use std::ffi::{OsStr, OsString};
use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use boltmesh_cluster::Diagnostic;
use boltmesh_cluster::text::printable;
use boltmesh_output::files::from_home;
use serde_json::Value;

use crate::MAX_FILE_BYTES;

pub const BY_HAND: &str = "download its config.json and give that file's path";

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_true(value: &str) -> bool {
    ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str())
}

/// Puts the home for `~`, and then values for `$NAME` and `${NAME}`, as Python's `os.path` does.
/// A variable that is not set stays as it is written.
fn expand(path: &Path) -> Result<PathBuf> {
    let path = from_home(path)?;
    let (mut rest, mut expanded) = (path.as_os_str().as_bytes(), Vec::new());
    while let Some((&byte, after)) = rest.split_first() {
        let is_word = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
        let (name, length) = match (after.first(), after.iter().position(|&byte| byte == b'}')) {
            _ if byte != b'$' => (&after[..0], 0),
            (Some(b'{'), Some(end)) => (&after[1..end], end + 1),
            _ => {
                let length = after.iter().take_while(is_word).count();
                (&after[..length], length)
            }
        };
        let value = (!name.is_empty()).then(|| std::env::var_os(OsStr::from_bytes(name)));
        let value = value.flatten();
        expanded.extend(
            value
                .as_ref()
                .map_or(&rest[..=length], |value| value.as_bytes()),
        );
        rest = &after[length..];
    }
    Ok(OsString::from_vec(expanded).into())
}

/// A path in the hub client's home, unless one of these variables puts it elsewhere.
fn place(variables: &[&str], path: &str) -> Result<PathBuf> {
    let set = |name: &str| std::env::var_os(name).map(PathBuf::from);
    if let Some(own) = variables.iter().find_map(|name| set(name)) {
        return expand(&own);
    }
    let home = set("HF_HOME").unwrap_or_else(|| {
        set("XDG_CACHE_HOME")
            .unwrap_or("~/.cache".into())
            .join("huggingface")
    });
    expand(&expand(&home)?.join(path))
}

/// Where the hub's client keeps models.
pub fn cache() -> Result<PathBuf> {
    place(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], "hub")
}

/// Whether it has the form `owner/model`, and is not more likely a mistyped path.
pub fn is_name(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    !text.ends_with(".json")
        && text
            .split_once('/')
            .is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

/// The variable that forbids asking the hub, if one does.
pub fn offline() -> Option<&'static str> {
    let mut names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter();
    let (name, value) = names.find_map(|name| Some((name, variable(name)?)))?;
    is_true(&value).then_some(name)
}

/// The model's folder in the cache.
pub fn snapshot(model: &str) -> Option<PathBuf> {
    let folder = cache()
        .ok()?
        .join(format!("models--{}", model.replace('/', "--")));
    let commit = std::fs::read_to_string(folder.join("refs/main")).ok()?;
    Some(folder.join("snapshots").join(commit.trim()))
}

fn token() -> Option<String> {
    if variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(|value| is_true(&value)) {
        return None;
    }
    let word = |text: String| text.split_whitespace().next().map(str::to_owned);
    let stored = || std::fs::read_to_string(place(&["HF_TOKEN_PATH"], "token").ok()?).ok();
    let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    given.and_then(word).or_else(|| word(stored()?))
}

pub fn denied(status: &str) -> Diagnostic {
    Diagnostic::new(
        format!("the hub gives no files for that name (HTTP {status})"),
        "check the spelling; for a gated or private model, run hf auth login or set HF_TOKEN",
    )
}

/// All of a file; `None` if the hub has no such file.
pub fn file(model: &str, name: &str, most_bytes: u64) -> Result<Option<Vec<u8>>> {
    match get(&address(model, name), most_bytes + 1, false)? {
        Some(bytes) if bytes.len() as u64 > most_bytes => {
            let cause = format!("the hub's {name} is larger than {} MiB", most_bytes >> 20);
            bail!(Diagnostic::new(cause, "check the model's name"))
        }
        bytes => Ok(bytes),
    }
}

/// At most so many of a file's first bytes, by a range request.
pub fn start(model: &str, name: &str, bytes: u64) -> Result<Option<Vec<u8>>> {
    get(&address(model, name), bytes, true)
}

/// The names of a model's files.
pub fn listing(model: &str) -> Result<Vec<String>> {
    let answer = get(&format!("api/models/{model}"), MAX_FILE_BYTES, false)?;
    let answer: Value = serde_json::from_slice(&answer.unwrap_or_default()).unwrap_or_default();
    let files = answer["siblings"].as_array().into_iter().flatten();
    Ok((files.filter_map(|file| file["rfilename"].as_str().map(str::to_owned))).collect())
}

fn address(model: &str, name: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    format!(
        "{model}/resolve/main/{}",
        String::from_iter(name.bytes().map(escape))
    )
}

/// Stops after `most_bytes`, so that a server which ignores the range does not send all the weights.
fn get(path: &str, most_bytes: u64, is_range: bool) -> Result<Option<Vec<u8>>> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = format!("{}/{path}", endpoint.trim_end_matches('/'));
    let range = ["--range", &format!("0-{}", most_bytes - 1)];
    let mut curl = Command::new("curl")
        .args(["--silent", "--show-error", "--fail"])
        .args(["--location", "--globoff"])
        .args(["--connect-timeout", "30"])
        .args(["--speed-limit", "1000", "--speed-time", "30"])
        .args(["--write-out", "%{stderr}\n%{http_code}"])
        .args(range.iter().filter(|_| is_range))
        // Headers go by stdin, since everyone can see a process's arguments.
        .args(["--header", "@-", "--url", &url])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context(Diagnostic::new(
            "curl cannot be run to ask the hub",
            BY_HAND,
        ))?;
    if let (Some(mut stdin), Some(token)) = (curl.stdin.take(), token()) {
        // A curl that has ended already says why below.
        let _ = writeln!(stdin, "Authorization: Bearer {token}");
    }
    let mut body = Vec::new();
    let stdout = curl.stdout.take().context("curl has no output")?;
    let read = stdout.take(most_bytes).read_to_end(&mut body);
    let is_full = body.len() as u64 == most_bytes;
    if is_full || read.is_err() {
        let _ = curl.kill();
    }
    let output = curl.wait_with_output()?;
    read.context("cannot read from curl")?;
    let said = String::from_utf8_lossy(&output.stderr);
    let (complaint, status) = said.rsplit_once('\n').unwrap_or((&said, ""));
    let (cause, next) = match status {
        _ if is_full => return Ok(Some(body)),
        "200" | "206" if output.status.success() => return Ok(Some(body)),
        "404" => return Ok(None),
        "401" | "403" => bail!(denied(status)),
        "" | "000" | "200" | "206" | "302" | "307" => (
            format!("the hub cannot be reached: {}", printable(complaint.trim())),
            "check the network",
        ),
        _ => (format!("the hub answered HTTP {status}"), "try again later"),
    };
    bail!(Diagnostic::new(cause, format!("{next}, or {BY_HAND}")))
}
