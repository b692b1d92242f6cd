//! What the commands print and write: messages, tables, charts and files. Internal to boltmesh.
#![allow(missing_docs, reason = "only the command uses these")]

pub mod chart;
pub mod files;
pub mod table;

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::Context;
use boltmesh_base::Diagnostic;
use boltmesh_base::text::printable;

/// An error that makes the command exit with 2.
pub fn usage(message: impl Display) -> anyhow::Error {
    clap::Error::raw(
        clap::error::ErrorKind::ValueValidation,
        format!("{message}\n"),
    )
    .into()
}

/// The next step where the system has run out of something.
fn shortage(error: &io::Error) -> Option<&'static str> {
    match (error.kind(), error.raw_os_error()) {
        (ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => {
            Some("the disk is full; make room there and run the same command again")
        }
        (_, Some(libc::EMFILE | libc::ENFILE)) => {
            Some("raise the limit on open files, as with ulimit -n 4096")
        }
        _ => None,
    }
}

/// A failure to do `what`. `next` is the advice unless the system has run out of something.
pub fn cannot(what: impl Display, error: &io::Error, next: &str) -> anyhow::Error {
    let next = shortage(error).unwrap_or(next);
    Diagnostic::new(format!("cannot {what}: {error}"), next).into()
}

/// An error's causes in one line, and its next step, which is `otherwise` if it gives none.
pub fn diagnose(error: &anyhow::Error, otherwise: &str) -> Diagnostic {
    let own = error.downcast_ref::<Diagnostic>();
    // One that was added as a context cannot be downcast from the chain.
    let causes = error
        .chain()
        .map(ToString::to_string)
        .map(|text| match own {
            Some(own) if text == own.to_string() => own.cause.clone(),
            _ => text,
        });
    let next = error
        .chain()
        .find_map(|cause| shortage(cause.downcast_ref()?));
    let next = next.or(own.map(|own| &*own.next)).unwrap_or(otherwise);
    Diagnostic::new(causes.collect::<Vec<_>>().join(": "), next)
}

/// An error as text.
pub fn explain(error: &anyhow::Error) -> String {
    match diagnose(error, "") {
        Diagnostic { cause, next } if next.is_empty() => cause,
        diagnostic => diagnostic.to_string(),
    }
}

/// Writes to stdout. A reader that has gone is no error.
pub fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout
        .write_all(text.as_ref())
        .and_then(|()| stdout.flush())
    {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Writes a line to stderr, if it can be written.
pub fn tell(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn warn(warning: impl Display) {
    tell(format_args!("boltmesh: warning: {warning}"));
}

/// `rank 2 (studio-c)`, or `rank 2` on this machine.
pub fn rank_name(rank: usize, host: Option<&str>) -> String {
    match host {
        Some(host) => format!("rank {rank} ({})", printable(host)),
        None => format!("rank {rank}"),
    }
}

/// Bytes for secrets and for names that must not collide.
pub fn random<const N: usize>() -> anyhow::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("no random numbers: {error}"))?;
    Ok(bytes)
}

/// `512 B`, `16 KiB`, `1.5 MiB`.
pub fn byte_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let figure = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!("{} {unit}", figure.trim_end_matches(".0"))
}
