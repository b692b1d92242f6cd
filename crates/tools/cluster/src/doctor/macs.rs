//! Faults of a Mac itself.

use std::collections::BTreeMap;

use crate::macos::Mac;
use crate::text::{command_on, list, shell_word};
use crate::{Cluster, Finding, Host};

/// The error for Macs that can never do RDMA.
pub(super) fn thunderbolt_4(cluster: &Cluster) -> Option<Finding> {
    let old = cluster.macs.iter().filter(|mac| mac.is_thunderbolt_4());
    let names: Vec<&str> = old.map(|mac| mac.name.as_str()).collect();
    let cause = format!(
        "{} {} Thunderbolt 4 or older (up to 40 Gb/s), and RDMA needs Thunderbolt 5; no setting \
         helps, even if rdma_ctl says enabled",
        list(&names),
        if names.len() == 1 { "has" } else { "have" }
    );
    let mut next = format!(
        "use TCP, which is slower: boltmesh run --hosts {} --link tcp -- PROGRAM",
        cluster.hosts_word()
    );
    if cluster.macs.len() > names.len() + 1 {
        next += &format!(
            "\nor leave out {}, so that the others can use RDMA",
            list(&names)
        );
    }
    let finding = Finding::error("thunderbolt-4", cause, next);
    (!names.is_empty()).then(|| names.into_iter().fold(finding, Finding::on))
}

pub(super) fn is_too_old(mac: &Mac) -> bool {
    mac.os.as_ref().is_some_and(|os| !os.at_least(26, 2))
}

fn how_to_enable_rdma(mac: &Mac) -> String {
    const IN_SETTINGS: &str = "turn RDMA on in System Settings > Privacy & Security, and restart";
    const IN_RECOVERY: &str = "shut down, hold the power button to start Recovery, open \
        Utilities > Terminal, run `rdma_ctl enable` and restart; ssh cannot do this";
    match &mac.os {
        Some(os) if os.at_least(27, 0) => format!("at that Mac, {IN_SETTINGS}"),
        Some(_) => format!("at that Mac, {IN_RECOVERY}"),
        None => format!("on macOS 27, {IN_SETTINGS}\non macOS 26, {IN_RECOVERY}"),
    }
}

/// Why a Mac that might do RDMA has none: the first reason only, since each hides those after it.
pub(super) fn rdma_obstacle(mac: &Mac) -> Option<Finding> {
    if mac.is_thunderbolt_4() {
        return None;
    }
    let name = &mac.name;
    let list_devices = command_on(name, "ibv_devices");
    let device_count = mac
        .device_names
        .as_ref()
        .map(Vec::len)
        .or(mac.devices.as_ref().map(Vec::len));
    let mut finding = if let Some(os) = mac.os.as_ref().filter(|_| is_too_old(mac)) {
        Finding::error(
            "macos-old",
            format!(
                "{name} runs macOS {}, and RDMA needs 26.2 or later",
                os.product
            ),
            "update it in System Settings > General > Software Update",
        )
    } else if mac.rdma_enabled == Some(false)
        || (mac.rdma_enabled.is_none() && device_count == Some(0))
    {
        Finding::error(
            "rdma-off",
            format!("RDMA is disabled on {name}"),
            how_to_enable_rdma(mac),
        )
    } else if device_count == Some(0) {
        Finding::error(
            "no-devices",
            format!("RDMA is enabled on {name}, yet it has no RDMA devices"),
            format!("restart it, then look again: {list_devices}"),
        )
    } else if mac.answered && device_count.is_none() {
        Finding::warning(
            "rdma-unknown",
            format!("ibv_devices gave no answer on {name}, so its RDMA devices are unconfirmed"),
            format!("see what it says: {list_devices}"),
        )
    } else {
        return None;
    };
    if finding.is_error() && mac.has_only_slow_ports() {
        finding.diagnostic.next += "\nbut no port runs above 40 Gb/s: if this Mac has Thunderbolt 4, it \
                         cannot do RDMA, so run with --link tcp";
    }
    Some(finding.on(name))
}

/// Rivals and settings.
pub(super) fn health(macs: &[Mac]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for mac in macs {
        let own = [
            exo_on_boltmesh(mac),
            exo(mac),
            leftover_ranks(mac),
            sleep(mac),
            wired_limit(mac),
            first_release(mac),
        ];
        findings.extend(
            own.into_iter()
                .flatten()
                .map(|finding| finding.on(&mac.name)),
        );
    }
    findings.extend(default_wired_limits(macs));
    findings
}

fn kill_command(mac: &Mac, exo: bool) -> Option<String> {
    let processes = mac.processes.iter().filter(|process| process.is_exo == exo);
    let pids: Vec<String> = processes.map(|process| process.pid.to_string()).collect();
    (!pids.is_empty()).then(|| command_on(&mac.name, &format!("kill {}", pids.join(" "))))
}

/// A note for an exo that `boltmesh enable` has moved to boltmesh, and so is wanted.
fn exo_on_boltmesh(mac: &Mac) -> Option<Finding> {
    let mut exos = mac.processes.iter().filter(|process| process.is_exo);
    exos.find(|process| mac.enabled_pids.contains(&process.pid))?;
    Some(Finding::note(
        "exo",
        format!(
            "exo is running on {}, in an environment that uses boltmesh",
            mac.name
        ),
        "restart it if it is older than `boltmesh enable`, and quit it before you start a job of your own",
    ))
}

fn exo(mac: &Mac) -> Option<Finding> {
    match kill_command(mac, true).filter(|_| exo_on_boltmesh(mac).is_none()) {
        Some(kill) => Some(Finding::error(
            "exo",
            format!(
                "exo is running on {}; it holds RDMA queue pairs and rewrites the network \
                 settings",
                mac.name
            ),
            format!(
                "quit it: {kill}\nor, to run it on boltmesh, give its Python to: boltmesh enable --python"
            ),
        )),
        None => mac.exo_daemon.then(|| {
            Finding::warning(
                "exo",
                format!(
                    "exo's network daemon is installed on {}, and may rewrite the ports' \
                     settings",
                    mac.name
                ),
                format!(
                    "uninstall exo, or: {}",
                    command_on(
                        &mac.name,
                        "sudo launchctl bootout system/io.exo.networksetup"
                    )
                ),
            )
        }),
    }
}

fn leftover_ranks(mac: &Mac) -> Option<Finding> {
    let kill = kill_command(mac, false)?;
    let ranks = mac.processes.iter().filter(|process| !process.is_exo);
    let ranks = list(ranks.map(|process| format!("{} (pid {})", process.program, process.pid)));
    Some(Finding::warning(
        "leftover-ranks",
        format!(
            "{} is running what may be leftover ranks, which hold memory and queue pairs: {ranks}",
            mac.name
        ),
        format!(
            "unless that job is wanted: {kill}  (not kill -9, which can leave memory wired \
             until a restart)"
        ),
    ))
}

fn sleep(mac: &Mac) -> Option<Finding> {
    let minutes = mac.sleep_minutes.filter(|&minutes| minutes > 0)?;
    Some(Finding::warning(
        "sleep",
        format!(
            "{} goes to sleep after {minutes} min idle, which would end a job",
            mac.name
        ),
        command_on(&mac.name, "sudo pmset -a sleep 0"),
    ))
}

fn first_release(mac: &Mac) -> Option<Finding> {
    mac.os
        .as_ref()
        .filter(|os| os.at_least(26, 2) && !os.at_least(26, 3))?;
    Some(Finding::note(
        "macos-26.2",
        format!(
            "{} runs macOS 26.2, whose first RDMA driver is trusted only with 4 KiB messages",
            mac.name
        ),
        "update to 26.3 or later for faster large transfers",
    ))
}

/// A wired-memory limit that leaves macOS an eighth of RAM, and at least 8 GiB.
pub fn generous_limit_mib(memory_mib: u64) -> u64 {
    memory_mib.saturating_sub((memory_mib / 8).max(8 << 10))
}

fn set_limit_command(limit_mib: u64) -> String {
    format!("sudo sysctl iogpu.wired_limit_mb={limit_mib}")
}

fn wired_limit(mac: &Mac) -> Option<Finding> {
    let (memory_mib, limit_mib) = (
        mac.memory_mib?,
        mac.wired_limit_mib.filter(|&limit| limit > 0)?,
    );
    let fault = if limit_mib.saturating_add((memory_mib / 32).max(2 << 10)) > memory_mib {
        "so little is left for macOS that a growing cache can panic the Mac"
    } else if limit_mib < memory_mib / 3 * 2 {
        "that is below the default, and weights that are not wired run many times slower"
    } else {
        return None;
    };
    let better_mib =
        Some(generous_limit_mib(memory_mib)).filter(|&limit| limit > memory_mib / 4 * 3);
    Some(Finding::warning(
        "wired-limit",
        format!(
            "the wired-memory limit of {} is {limit_mib} of {memory_mib} MiB; {fault}",
            mac.name
        ),
        command_on(&mac.name, &set_limit_command(better_mib.unwrap_or(0))),
    ))
}

fn default_wired_limits(macs: &[Mac]) -> Option<Finding> {
    let mut by_limit: BTreeMap<u64, Vec<&str>> = BTreeMap::new();
    for mac in macs.iter().filter(|mac| mac.wired_limit_mib == Some(0)) {
        let memory_mib = mac.memory_mib.unwrap_or(0);
        let limit_mib = generous_limit_mib(memory_mib);
        if limit_mib > memory_mib / 4 * 3 {
            by_limit.entry(limit_mib).or_default().push(&mac.name);
        }
    }
    let names: Vec<&str> = by_limit.values().flatten().copied().collect();
    let cause = format!(
        "the wired-memory limit is the default, about three quarters of RAM, on {}",
        list(&names)
    );
    let mut next = "for a model that needs more, raise it until the next restart:".to_owned();
    for (&limit_mib, names) in &by_limit {
        let command = set_limit_command(limit_mib);
        let remote = names.iter().filter(|name| !Host::is_local(name));
        let words: Vec<String> = remote.map(|name| shell_word(name)).collect();
        if words.len() < names.len() {
            next += &format!("\n{command}");
        }
        if !words.is_empty() {
            let words = words.join(" ");
            next += &format!("\nfor mac in {words}; do ssh -t \"$mac\" {command}; done");
        }
    }
    let note = Finding::note("wired-limit", cause, next);
    (!names.is_empty()).then(|| names.into_iter().fold(note, Finding::on))
}
