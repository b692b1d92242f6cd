//! Reads a directory of ranks' files.

use std::fmt::Display;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use boltmesh_cluster::Diagnostic;
use boltmesh_cluster::text::{printable, shell_word};
use boltmesh_launch::launcher::left_behind;
use boltmesh_trace::format::{self, Fault, Reader};
use boltmesh_trace::{Builder, Timeline};

const RECORD: &str = "record a trace with boltmesh run --trace DIR";

/// Returns the trace, and a note on each file that is missing or incomplete.
pub fn directory(directory: &Path) -> Result<(Timeline, Vec<String>)> {
    let shown = printable(&directory.to_string_lossy());
    let entries = fs::read_dir(directory).map_err(|error| {
        let (cause, next) = match error.kind() {
            ErrorKind::NotFound => (
                "it does not exist".into(),
                format!("check its name, or {RECORD}"),
            ),
            ErrorKind::NotADirectory => (
                "it is a file".into(),
                "name the directory that was given to boltmesh run --trace".into(),
            ),
            _ => (error.to_string(), "check its permissions".into()),
        };
        Diagnostic::new(format!("cannot read the directory {shown}: {cause}"), next)
    })?;
    let mut ranks: Vec<_> = entries
        .filter_map(|entry| format::rank_of(entry.ok()?.file_name().to_str()?))
        .collect();
    ranks.sort_unstable();
    let fetch = |rank| {
        let place = shell_word(&left_behind(directory, rank)?);
        Some(printable(&format!(
            "scp {place} {}",
            shell_word(&directory.to_string_lossy())
        )))
    };

    let (mut builder, mut faults, mut cut_short) = (Builder::default(), Vec::new(), Vec::new());
    for &rank in &ranks {
        let name = format::file_name(rank);
        let refusal =
            |fault: &dyn Display, next| Diagnostic::new(format!("{shown}/{name} {fault}"), next);
        let file = open(&directory.join(&name));
        if let Ok(Reader { header, .. }) = &file {
            let first = builder.headers().first().unwrap_or(header);
            ensure!(
                (header.job, header.ranks, header.rank) == (first.job, first.ranks, rank),
                refusal(
                    &format!("is not rank {rank} of the job that the other files are from"),
                    "keep each job's files in a directory of their own, under their own names"
                )
            );
        }
        match file.and_then(|mut file| builder.add(&mut file).map(|()| file.is_cut_short())) {
            Ok(is_cut_short) => cut_short.extend(is_cut_short.then_some(rank)),
            Err(fault @ Fault::Unreadable(ErrorKind::OutOfMemory)) => bail!(refusal(
                &fault,
                "a trace needs about as much memory as its files take on disk; record fewer calls with --trace-calls"
            )),
            Err(fault @ Fault::Unreadable(_)) => {
                bail!(refusal(&fault, "check the file and its permissions"))
            }
            Err(fault @ Fault::Version(_)) => bail!(refusal(&fault, "upgrade boltmesh")),
            Err(fault) => faults.push(format!("{name} {fault}")),
        }
    }
    let Some(first) = builder.headers().first() else {
        let fetches: Vec<_> = (0..boltmesh_cluster::MAX_RANKS).filter_map(fetch).collect();
        bail!(match faults.first() {
            Some(fault) => Diagnostic::new(format!("{shown}/{fault}"), RECORD),
            None if fetches.is_empty() =>
                Diagnostic::new(format!("{shown} holds no trace"), RECORD),
            None => Diagnostic::new(
                format!("the traces for {shown} are still on the ranks' machines"),
                fetches.join("; ")
            ),
        });
    };

    let left_out = "waiting for that rank counts as transfer";
    let mut notes: Vec<_> = faults
        .iter()
        .map(|fault| format!("{fault}, so {left_out}."))
        .collect();
    notes.extend(
        (0..first.ranks)
            .filter(|rank| !ranks.contains(rank))
            .map(|rank| {
                let remedy = fetch(rank).map(|command| format!(" Fetch it with: {command}"));
                format!(
                    "Rank {rank}'s file is missing, so {left_out}.{}",
                    remedy.unwrap_or_default()
                )
            }),
    );
    let note = |rank| format!("Rank {rank}'s file is cut short, so some calls are left out.");
    notes.extend(cut_short.into_iter().map(note));
    Ok((builder.finish(), notes))
}

fn open(path: &Path) -> Result<Reader<fs::File>, Fault> {
    match path.metadata()?.is_file() {
        true => Reader::open(fs::File::open(path)?),
        false => Err(Fault::Foreign),
    }
}
