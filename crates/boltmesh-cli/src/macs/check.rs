//! `boltmesh check`.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use boltmesh_cluster::check::{Report, Target, check};
use boltmesh_cluster::text::count;

use super::files;
use super::report::{self, Page};

/// Judge a hostfile or device matrix, without contacting any Mac
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  boltmesh check hosts.json\n  boltmesh check hosts.json --for jaccl"
)]
pub struct Args {
    /// A hostfile in either of MLX's forms, or a bare device matrix
    hostfile: PathBuf,
    /// The library that is to use the file
    #[arg(
        long = "for",
        value_enum,
        value_name = "LIBRARY",
        default_value = "boltmesh"
    )]
    library: Target,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let checked = match files::read(&self.hostfile) {
            Ok(bytes) => check(&bytes, self.library),
            Err(finding) => Report {
                findings: vec![*finding],
                ..Report::default()
            },
        };
        if self.json {
            report::print_json(serde_json::to_value(&checked)?, &checked.findings)?;
        } else {
            let path = self.hostfile.to_string_lossy();
            let size = checked
                .ranks
                .zip(checked.cables)
                .map_or(String::new(), |(ranks, cables)| {
                    format!("{}, {}: ", count(ranks, "rank"), count(cables, "cable"))
                });
            let mut page = Page::for_stream(&io::stdout());
            page.findings(&checked.findings, &path);
            page.line(&format!(
                "{path}: {size}{}",
                report::tally(&checked.findings)
            ));
            page.print()?;
        }
        Ok(report::exit_code(&checked.findings))
    }
}
