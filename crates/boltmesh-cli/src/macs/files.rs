//! Reading and writing files, with failures as findings.

use std::path::Path;

use boltmesh_cluster::{Diagnostic, Finding};
use boltmesh_output::diagnose;
use boltmesh_output::files::{Destination, read_bounded};

pub fn read(path: &Path) -> Result<Vec<u8>, Box<Finding>> {
    let next = "check the path; boltmesh discover --output-hostfile FILE writes a hostfile";
    read_bounded(path).map_err(|error| failure(&error, next))
}

pub fn write(path: &Path, text: &str) -> Result<(), Box<Finding>> {
    let next = "name a file";
    Destination::check(path)
        .and_then(|file| file.write(text))
        .map_err(|error| failure(&error, next))
}

fn failure(error: &anyhow::Error, next: &str) -> Box<Finding> {
    let Diagnostic { cause, next } = diagnose(error, next);
    Box::new(Finding::error("file", cause, next))
}
