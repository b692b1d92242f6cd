//! Runs a Python program of ours on every rank, in whatever environment has MLX there.
//!
//! The program goes as an argument, so nothing has to be installed. Its request is JSON in
//! `sys.argv[1]`, and it reports by printing [`MARK`] and JSON on a line.

use std::ffi::OsString;

use anyhow::Result;
use boltmesh_cluster::text::printable;
use boltmesh_output::tell;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::launcher::{self, Outcome, user_program};
use crate::options::Cluster;

const MARK: &str = "boltmesh-report ";
/// With `-c`, files in the working directory would shadow modules.
const PRELUDE: &str = "import sys; sys.path[:] = filter(None, sys.path)\n";

#[derive(clap::Args)]
#[group(skip)]
pub struct Python {
    /// The Python that has MLX, on every host [default: python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<OsString>,
}

impl Python {
    pub fn name(&self) -> OsString {
        self.python.clone().unwrap_or("python3".into())
    }

    pub fn arguments(source: &str, request: &impl Serialize) -> Result<Vec<OsString>> {
        let words = [
            "-c".into(),
            [PRELUDE, source].concat(),
            serde_json::to_string(request)?,
        ];
        Ok(words.map(OsString::from).into())
    }

    /// The report in a line of output. Anything else that the ranks print goes to stderr.
    pub fn report<T: DeserializeOwned>(line: &str) -> Result<Option<T>> {
        let Some((_, json)) = line.split_once(MARK) else {
            tell(printable(line));
            return Ok(None);
        };
        Ok(Some(serde_json::from_str(json)?))
    }

    pub fn run<T: DeserializeOwned>(
        &self,
        cluster: &Cluster,
        (source, request): (&str, &impl Serialize),
        mut hear: impl FnMut(T) -> Result<()> + Send,
    ) -> Result<Outcome> {
        let program = (
            user_program(cluster, self.name()),
            Self::arguments(source, request)?,
        );
        launcher::listen(cluster, program, Vec::new(), |line| {
            Self::report(line)?.map_or(Ok(()), &mut hear)
        })
    }
}
