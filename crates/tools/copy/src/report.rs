//! What the user sees of a copy.

use std::io::{IsTerminal, Write};
use std::time::Instant;

use boltmesh_cluster::Diagnostic;
use boltmesh_cluster::text::{count, list};
use boltmesh_output::{byte_size, rank_name, tell};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::writer::Tally;

const NAMES_SHOWN: usize = 5;

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub source: String,
    pub from: usize,
    /// Links included.
    pub files: usize,
    pub bytes: u64,
    pub seconds: f64,
    pub ranks: Vec<Outcome>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// `None` if it would be the source itself.
    pub destination: Option<String>,
    /// The rank that filled this destination for both.
    pub shared_with: Option<usize>,
    /// Of drafts that were of no more use.
    pub discarded_bytes: u64,
    pub tally: Tally,
}

/// One line on a terminal, which goes when this does.
#[derive(Default)]
pub struct Progress {
    first: Option<(Instant, u64)>,
}

impl Progress {
    pub fn show(&mut self, done: u64, total: u64) {
        if !std::io::stderr().is_terminal() {
            return;
        }
        let (start, before) = *self.first.get_or_insert((Instant::now(), done));
        let percent = 100.0 * done as f64 / total as f64;
        let mut line = format!("{percent:.0}%  {} of {}", byte_size(done), byte_size(total));
        if done == total {
            line += "  flushing to disk";
        } else if done > before {
            let rate = (done - before) as f64 / start.elapsed().as_secs_f64();
            let left_s = (total - done) as f64 / rate;
            line += &format!("  {}/s  {left_s:.0} s left", byte_size(rate as u64));
        }
        redraw(&line);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.first.is_some() {
            redraw("");
        }
    }
}

/// Leaves the cursor at the start, where a message can take the line over.
fn redraw(line: &str) {
    let _ = std::io::stderr().write_all(format!("\x1b[K{line}\r").as_bytes());
}

pub fn text(summary: &Summary, hosts: &[Option<String>]) -> String {
    let mut text = format!(
        "{} on {}: {}, {}\n",
        summary.source,
        name(summary.from, hosts),
        count(summary.files, "file"),
        byte_size(summary.bytes)
    );
    for (rank, outcome) in summary.ranks.iter().enumerate() {
        let tally = &outcome.tally;
        let what = match (&outcome.destination, outcome.shared_with) {
            (None, _) => "holds the source".to_owned(),
            (Some(folder), Some(other)) => format!("{folder}: the same folder as rank {other}'s"),
            (Some(folder), None) => format!(
                "{folder}: {} copied ({} written), {} already there{}",
                tally.copied,
                byte_size(tally.written_bytes),
                tally.skipped,
                match tally.differing.len() {
                    0 => String::new(),
                    differing => format!(", {differing} differing"),
                }
            ),
        };
        text += &format!("  {}  {what}\n", name(rank, hosts));
    }
    text + &match summary.ranks.iter().all(|rank| rank.destination.is_none()) {
        true => {
            "Nothing to copy. To give each rank a folder, name one such as '/tmp/copy-{rank}'.\n"
                .into()
        }
        false => format!("Took {:.1} s.\n", summary.seconds),
    }
}

/// A copy that was stopped by an error has no summary.
pub fn json(
    summary: Option<&Summary>,
    errors: &[(usize, String)],
    hosts: &[Option<String>],
) -> String {
    let row = |(rank, outcome): (usize, &Outcome)| {
        json!({
            "rank": rank,
            "host": hosts[rank],
            "destination": outcome.destination,
            "shared_with": outcome.shared_with,
            "copied": outcome.tally.copied,
            "skipped": outcome.tally.skipped,
            "differing": outcome.tally.differing,
            "written_bytes": outcome.tally.written_bytes,
            "discarded_bytes": outcome.discarded_bytes,
        })
    };
    let mut report = summary.map_or(json!({}), |summary| {
        json!({
            "source": summary.source,
            "from": summary.from,
            "files": summary.files,
            "bytes": summary.bytes,
            "seconds": summary.seconds,
            "ranks": summary.ranks.iter().enumerate().map(row).collect::<Vec<_>>(),
        })
    });
    let error = |(rank, cause): &(usize, String)| json!({"rank": rank, "cause": cause});
    report["version"] = 1.into();
    report["ok"] = errors.is_empty().into();
    report["errors"] = errors.iter().map(error).collect();
    format!("{report:#}\n")
}

/// An error for each rank that kept something other than the source has.
pub fn differences(summary: &Summary) -> Vec<(usize, String)> {
    let error = |(rank, outcome): (usize, &Outcome)| {
        let paths = &outcome.tally.differing;
        let more =
            (paths.len() > NAMES_SHOWN).then(|| format!("{} more", paths.len() - NAMES_SHOWN));
        let names = list(paths.iter().take(NAMES_SHOWN).chain(&more));
        let verbs = if paths.len() == 1 {
            "differs from the source and was"
        } else {
            "differ from the source and were"
        };
        let next = "to replace files, run again with --replace; a folder in a file's place must be moved by hand";
        let error = Diagnostic::new(format!("{names} {verbs} left alone"), next);
        (!paths.is_empty()).then(|| (rank, error.to_string()))
    };
    summary.ranks.iter().enumerate().filter_map(error).collect()
}

/// Prints each error once, with all the ranks that have it.
pub fn complain(errors: &[(usize, String)], hosts: &[Option<String>]) {
    for (index, (_, cause)) in errors.iter().enumerate() {
        if errors[..index].iter().all(|(_, earlier)| earlier != cause) {
            let ranks = errors.iter().filter(|(_, other)| other == cause);
            let ranks = list(ranks.map(|(rank, _)| name(*rank, hosts)));
            tell(format_args!("error: on {ranks}: {cause}"));
        }
    }
}

fn name(rank: usize, hosts: &[Option<String>]) -> String {
    rank_name(rank, hosts[rank].as_deref())
}
