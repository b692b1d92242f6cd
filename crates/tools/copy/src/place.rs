//! Where the source and the destination are, on the machine that asks.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail};
use boltmesh_cluster::Diagnostic;
use boltmesh_hub::hub;
use boltmesh_output::files::from_home;
use serde::{Deserialize, Serialize};

use crate::{cannot, shown};

const RANK: &[u8] = b"{rank}";
const MODEL_FOLDER: &str = "models--";

/// What the user named. Paths are `OsString`s, which serde carries even if they are not UTF-8.
#[derive(Serialize, Deserialize)]
pub struct Places {
    path: OsString,
    /// The source as a folder of the Hugging Face cache, if it could be a model's name.
    model: Option<String>,
    /// Absolute, or starting with `~`.
    destination: Option<OsString>,
}

/// Tells whether two processes see one file, and not just one path.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity(u64, u64, i64, i64);

impl Identity {
    pub fn of(path: impl AsRef<Path>) -> Option<Self> {
        let file = path.as_ref().metadata().ok()?;
        Some(Self(
            file.dev(),
            file.ino(),
            file.mtime(),
            file.mtime_nsec(),
        ))
    }
}

/// The source, as found by the rank that reads it.
#[derive(Serialize, Deserialize)]
pub struct Source {
    /// The folder, or the one that holds `file`.
    pub root: OsString,
    /// The name of a source that is one file.
    pub file: Option<OsString>,
    pub identity: Identity,
    /// Its folder in a cache, if it was named as a model.
    model: Option<String>,
    /// Whether it is part of a Hugging Face cache, however it was named.
    pub is_cached: bool,
}

impl Places {
    pub fn new(source: &Path, destination: Option<&Path>) -> Result<Self> {
        let is_name = |part: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
        };
        let name = source
            .to_str()
            .filter(|name| name.splitn(2, '/').all(is_name));
        let destination = destination.map(|path| match path.starts_with("~") {
            true => Ok(path.into()),
            false => absolute(path),
        });
        Ok(Self {
            path: absolute(source)?.into(),
            model: name.map(|name| format!("{MODEL_FOLDER}{}", name.replace('/', "--"))),
            destination: destination.transpose()?.map(PathBuf::into_os_string),
        })
    }

    pub fn source(&self) -> Result<Source> {
        let mut path = PathBuf::from(&self.path);
        let model = self.model.clone().filter(|_| !path.exists());
        if let Some(folder) = &model {
            path = cache()?.join(folder);
        }
        let Some(identity) = Identity::of(&path) else {
            let asked = shown(&self.path);
            let (cause, next) = match model {
                Some(_) => (
                    format!(
                        "there is no {asked}, and no model of that name in {}",
                        shown(cache()?)
                    ),
                    "check the name, fetch the model with hf download",
                ),
                None => (format!("cannot find {asked}"), "check the path"),
            };
            let next = format!("{next}, or give --from RANK for a source on another Mac");
            bail!(Diagnostic::new(cause, next));
        };
        let is_model = |folder: &&Path| {
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with(MODEL_FOLDER) && folder.join("snapshots").is_dir()
        };
        let snapshots = path.parent().filter(|parent| parent.ends_with("snapshots"));
        let whole = snapshots.and_then(Path::parent).filter(is_model);
        // A snapshot that keeps its path needs the rest of its model, where its links lead.
        if let Some(whole) = whole.filter(|_| self.destination.is_none()) {
            return Self::new(whole, None)?.source();
        }
        let file = path.file_name().filter(|_| !path.is_dir());
        Ok(Source {
            root: file.and(path.parent()).unwrap_or(&path).into(),
            file: file.map(Into::into),
            identity,
            model,
            is_cached: path.ancestors().any(|folder| is_model(&folder)),
        })
    }

    /// The folder that this rank fills, or `None` if that is the source's own.
    pub fn destination(&self, source: &Source, rank: usize) -> Result<Option<PathBuf>> {
        let mut folder = match (&self.destination, &source.model) {
            (Some(pattern), _) => from_home(&with_rank(pattern.as_encoded_bytes(), rank))?,
            (None, Some(_)) => cache()?,
            (None, None) => source.root.clone().into(),
        };
        folder.extend(&source.model);
        let holds_source = |folder: &Path| {
            let path = folder.join(source.file.as_deref().unwrap_or_default());
            Identity::of(path) == Some(source.identity)
        };
        if holds_source(&folder) {
            return Ok(None);
        }
        if source.file.is_none() && holds_source(source.root.as_ref()) {
            let (source, destination) = (resolved(source.root.as_ref()), resolved(&folder));
            if destination.starts_with(&source) || source.starts_with(&destination) {
                let [source, destination] = [source, destination].map(shown);
                bail!(Diagnostic::new(
                    format!("{source} and {destination} lie one inside the other"),
                    "name a destination beside the source; it gets the source's contents"
                ));
            }
        }
        Ok(Some(folder))
    }
}

/// A path that means the same on a machine that lacks the current directory.
fn absolute(path: &Path) -> Result<PathBuf> {
    let whole = std::path::absolute(path).map_err(cannot("resolve", path))?;
    let mut path = PathBuf::new();
    for part in whole.components() {
        if part == Component::ParentDir {
            path = resolved(&path);
            path.pop();
        } else {
            path.push(part);
        }
    }
    Ok(path)
}

/// Resolves the links in as much of the path as exists.
fn resolved(path: &Path) -> PathBuf {
    let through = |start: &Path| {
        Some(
            start
                .canonicalize()
                .ok()?
                .join(path.strip_prefix(start).ok()?),
        )
    };
    let path = path.ancestors().find_map(through).unwrap_or(path.into());
    path.components().collect()
}

fn with_rank(mut pattern: &[u8], rank: usize) -> PathBuf {
    let mut path = Vec::new();
    while let Some(at) = pattern.windows(RANK.len()).position(|bytes| bytes == RANK) {
        path.extend([&pattern[..at], rank.to_string().as_bytes()].concat());
        pattern = &pattern[at + RANK.len()..];
    }
    path.extend(pattern);
    OsString::from_vec(path).into()
}

fn cache() -> Result<PathBuf> {
    absolute(&hub::cache()?)
}
