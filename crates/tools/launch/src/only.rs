//! `--only`: some of a hostfile's hosts, and the cables among them.

use anyhow::Result;
use boltmesh_base::Diagnostic;
use boltmesh_base::text::{count, list, printable, quoted};
use boltmesh_cluster::{Host, Matrix};
use boltmesh_output::usage;
use boltmesh_schedule::Graph;

/// The hosts that `names` picks, in that order, and their part of `matrix`.
pub fn choose(names: &[String], hosts: &[Host], matrix: &Matrix) -> Result<(Vec<Host>, Matrix)> {
    let mut members: Vec<usize> = Vec::new();
    for name in names {
        let entries = entries_named(name, hosts);
        if let Some(&entry) = entries.iter().find(|entry| !members.contains(entry)) {
            members.push(entry);
            continue;
        }
        let (name, known) = (quoted(name), hosts.iter().map(|host| printable(&host.ssh)));
        return Err(usage(match entries.len() {
            0 => Diagnostic::new(
                format!("--only names {name}, which is not in the hostfile"),
                format!("choose from {}", list(known)),
            ),
            ranks => Diagnostic::new(
                format!(
                    "--only names {name} too often, as the hostfile has {} there",
                    count(ranks, "rank")
                ),
                "name a host once for each of its entries",
            ),
        }));
    }
    let cables = |i: usize, j: usize| matrix.devices(members[i], members[j]).len();
    if matrix.has_cables() && !Graph::from_fn(members.len(), cables).is_connected() {
        let names = list(names.iter().map(|name| printable(name)));
        return Err(usage(Diagnostic::new(
            format!("--only names {names}, which the cables among them do not connect"),
            "add the hosts that lie between them, or give --link tcp",
        )));
    }
    let chosen = members.iter().map(|&entry| hosts[entry].clone());
    Ok((chosen.collect(), matrix.among(&members)?))
}

/// `studio` also finds `me@studio`, unless a host has just that name.
fn entries_named(name: &str, hosts: &[Host]) -> Vec<usize> {
    let is_exact = hosts.iter().any(|host| host.ssh == name);
    let matches = |ssh: &str| match ssh.rsplit_once('@') {
        Some((_, machine)) if !is_exact => machine == name,
        _ => ssh == name,
    };
    (0..hosts.len())
        .filter(|&entry| matches(&hosts[entry].ssh))
        .collect()
}
