//! The user's files: read with a bound, and written whole or not at all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use boltmesh_base::{Diagnostic, MAX_FILE_BYTES};

/// Reads no more of a hostfile or matrix than the parsers need to see that it is too large.
pub fn read_bounded(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

/// Expands a leading `~`.
pub fn from_home(path: &Path) -> Result<PathBuf> {
    let Ok(rest) = path.strip_prefix("~") else {
        return Ok(path.into());
    };
    let home = std::env::home_dir();
    let home = home.ok_or_else(|| Diagnostic::new("there is no home directory", "set HOME"))?;
    Ok(home.join(rest))
}

/// A failed write, with the next step.
pub fn cannot_write(path: &Path, error: &io::Error) -> anyhow::Error {
    let next = "give a path in a folder that exists and that you may write to";
    crate::cannot(format_args!("write {}", path.display()), error, next)
}

/// A file that is checked before a long job and written after it.
pub struct Destination(PathBuf);

impl Destination {
    pub fn check(path: &Path) -> Result<Self> {
        let destination = Self(fs::canonicalize(path).unwrap_or_else(|_| path.into()));
        ensure!(
            !path.is_dir(),
            "cannot write {}: it is a directory",
            path.display()
        );
        if !destination.is_special() {
            destination
                .draft()
                .map_err(|error| cannot_write(&destination.0, &error))?;
        }
        Ok(destination)
    }

    pub fn write(&self, contents: &str) -> Result<()> {
        let write = || {
            if self.is_special() {
                return fs::write(&self.0, contents);
            }
            let mut draft = self.draft()?;
            if let Ok(old) = self.0.metadata() {
                // Some file systems keep none.
                let _ = draft.as_file().set_permissions(old.permissions());
            }
            draft.as_file_mut().write_all(contents.as_bytes())?;
            draft
                .persist(&self.0)
                .map(drop)
                .map_err(|failed| failed.error)
        };
        write().map_err(|error| cannot_write(&self.0, &error))
    }

    /// A pipe or a device, which must not be replaced.
    fn is_special(&self) -> bool {
        self.0.metadata().is_ok_and(|metadata| !metadata.is_file())
    }

    fn draft(&self) -> io::Result<tempfile::NamedTempFile> {
        tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o666))
            .tempfile_in(self.0.parent().unwrap_or(Path::new(".")))
            .map_err(|error| match error.kind() {
                ErrorKind::NotFound => io::Error::other("its folder does not exist"),
                // The error itself would name the draft.
                kind => kind.into(),
            })
    }
}

#[test]
fn a_file_that_is_replaced_keeps_its_permissions_and_the_links_to_it() {
    let folder = tempfile::tempdir().unwrap();
    let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
    fs::write(&file, "old").unwrap();
    fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();
    Destination::check(&link).unwrap().write("new").unwrap();
    assert_eq!(fs::read_to_string(&file).unwrap(), "new");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(link.is_symlink());
}
