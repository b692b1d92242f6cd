//! Faults of a cable or of the ports at its ends.

use std::collections::HashMap;

use super::macs::rdma_obstacle;
use crate::macos::rdma::Device;
use crate::setup::addresses::Claims;
use crate::text::{command_on, count, list};
use crate::{Cable, Cluster, End, Finding};

fn name(cluster: &Cluster, cable: &Cable) -> String {
    format!(
        "the cable from {} to {}",
        cluster.label(&cable.ends[0]),
        cluster.label(&cable.ends[1])
    )
}

fn blame<'a>(
    cluster: &Cluster,
    finding: Finding,
    ends: impl IntoIterator<Item = &'a End>,
) -> Finding {
    let mut ranks: Vec<usize> = ends.into_iter().map(|end| end.rank).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks.into_iter().fold(finding, |finding, rank| {
        finding.on(&cluster.macs[rank].name)
    })
}

fn has_old_hardware(cluster: &Cluster, cable: &Cable) -> bool {
    cable
        .ends
        .iter()
        .any(|end| cluster.macs[end.rank].is_thunderbolt_4())
}

/// Links that may work, but badly.
pub(super) fn quality(cluster: &Cluster, cable: &Cable) -> Vec<Finding> {
    if has_old_hardware(cluster, cable) {
        return Vec::new();
    }
    let mut findings = Vec::new();
    let mut warn = |code, cause: String, next: &str, ends: &[End]| {
        findings.push(blame(cluster, Finding::warning(code, cause, next), ends));
    };
    let name = name(cluster, cable);
    let speed = cable
        .speed_gbps
        .map_or(String::new(), |gbps| format!(" at {gbps} Gb/s"));
    if let Some(dock) = &cable.via {
        let cause = format!(
            "{name} runs{speed} through a dock or display ({dock}), where RDMA may not work"
        );
        warn("dock", cause, "join the two Macs directly", &cable.ends);
    } else if cable.is_slow() {
        let cause = format!("{name} is a slow link: it runs{speed}, not 80");
        let next = "plug it in again; if that does not help, replace it with a Thunderbolt 5 cable";
        warn("slow-link", cause, next, &cable.ends);
    }
    for end in &cable.ends {
        if cluster.macs[end.rank].model == "Mac Studio" && end.interface == "en2" {
            let cause = format!(
                "{} is the Mac Studio port beside Ethernet, which the exo project reports \
                 cannot do RDMA",
                cluster.label(end)
            );
            let next = "use another port if one is free";
            warn("studio-port", cause, next, std::slice::from_ref(end));
        }
    }
    findings
}

/// The bridge that forwards this port's traffic. One that is down, as MLX's own tool leaves it,
/// does not.
fn live_bridge<'a>(cluster: &'a Cluster, end: &End) -> Option<&'a str> {
    let bridge = cluster.macs[end.rank].bridge_of(&end.interface)?;
    bridge.up.then_some(&bridge.name)
}

/// The error for cables that join bridges in a cycle.
pub fn bridge_loop(cluster: &Cluster) -> Option<Finding> {
    let bridge = |end: &End| Some((end.rank, live_bridge(cluster, end)?));
    let mut bridged: Vec<_> = cluster
        .cables
        .iter()
        .filter_map(|cable| Some((cable, [bridge(&cable.ends[0])?, bridge(&cable.ends[1])?])))
        .collect();
    // Pruning dead ends until there are none leaves only cycles, and paths between cycles.
    loop {
        let mut degree = HashMap::new();
        for node in bridged.iter().flat_map(|(_, nodes)| *nodes) {
            *degree.entry(node).or_insert(0) += 1;
        }
        let before = bridged.len();
        bridged.retain(|(_, nodes)| nodes.iter().all(|node| degree[node] > 1));
        if bridged.len() == before {
            break;
        }
    }
    let ends = bridged.iter().flat_map(|(cable, _)| &cable.ends);
    let mut finding = blame(
        cluster,
        Finding::error("bridge-loop", "", cluster.discover_command("--auto-setup")),
        ends,
    );
    finding.diagnostic.cause = format!(
        "{} and the Thunderbolt Bridge on {} form a loop, which can flood the network \
         and cut a Mac off",
        count(bridged.len(), "cable"),
        list(&finding.hosts)
    );
    (!bridged.is_empty()).then_some(finding)
}

/// The warning for ports that set-up has given another address than they had `before`.
pub fn renumbering(before: &Cluster, after: &Cluster, persists: bool) -> Option<Finding> {
    let is_renumbered = |end: &&End| {
        let (old, new) = (before.addresses(end), after.addresses(end));
        old.iter().any(|address| !address.addr().is_link_local())
            && new.first().is_some_and(|address| !old.contains(address))
    };
    let ends = after.cables.iter().flat_map(|cable| &cable.ends);
    let ends: Vec<&End> = ends.filter(is_renumbered).collect();
    let cause = format!(
        "the address of {} was replaced, which users report can break RDMA until a restart",
        list(ends.iter().map(|end| after.label(end)))
    );
    let mut next = "if a job cannot connect (errno 60), restart those Macs".to_owned();
    if !persists {
        let set_up = after.discover_command("--auto-setup --persist");
        next += &format!("; so that they keep the new addresses, first run `{set_up}`");
    }
    (!ends.is_empty()).then(|| blame(after, Finding::warning("renumbered", cause, next), ends))
}

/// Whether the ports of these cables are fit for RDMA.
pub(super) fn ports(cluster: &Cluster, cables: &[&Cable]) -> Vec<Finding> {
    let cables: Vec<&Cable> = cables
        .iter()
        .copied()
        .filter(|cable| !has_old_hardware(cluster, cable))
        .collect();
    let set_up = cluster.discover_command("--auto-setup --persist");
    let mut findings = Vec::new();

    // After a restart every port is in one of these states, so each makes one finding for all.
    let ends = || cables.iter().flat_map(|cable| &cable.ends);
    let bridged = |end: &End| live_bridge(cluster, end).is_some();
    let addressed = |end: &End| !cluster.addresses(end).is_empty();
    let looped = bridge_loop(cluster)
        .map(|finding| finding.hosts)
        .unwrap_or_default();
    let in_loop = |end: &End| looped.contains(&cluster.macs[end.rank].name);
    let mut report = |code, fault: &str, at_fault: &dyn Fn(&End) -> bool| {
        let mut ends: Vec<&End> = ends().filter(|end| at_fault(end)).collect();
        ends.sort();
        let by_mac = ends.chunk_by(|a, b| a.rank == b.rank).map(|ends| {
            format!(
                "{} {}",
                cluster.macs[ends[0].rank].name,
                list(ends.iter().map(|end| &end.interface))
            )
        });
        let cause = format!("{fault}: {}", by_mac.collect::<Vec<_>>().join("; "));
        findings.extend(
            (!ends.is_empty()).then(|| blame(cluster, Finding::error(code, cause, &set_up), ends)),
        );
    };
    report(
        "no-address",
        "still in the Thunderbolt Bridge, with no IPv4 address and so no GID for RDMA",
        &|end| bridged(end) && !addressed(end),
    );
    report(
        "no-address",
        "no IPv4 address, and so no GID for RDMA",
        &|end| !bridged(end) && !addressed(end),
    );
    report(
        "bridged",
        "still in the Thunderbolt Bridge, which takes their traffic",
        &|end| bridged(end) && addressed(end) && !in_loop(end),
    );

    let claims = Claims::of(cluster);
    for cable in cables {
        if let Some(finding) = link_down(cluster, cable) {
            findings.push(finding);
        } else {
            let ready = cable
                .ends
                .iter()
                .filter(|end| addressed(end) && !bridged(end));
            findings.extend(ready.filter_map(|end| gid(cluster, end)));
        }
        if cable.ends.iter().all(addressed) {
            findings.extend(
                subnet(cluster, &claims, cable, &set_up)
                    .map(|finding| blame(cluster, finding, &cable.ends)),
            );
        }
    }
    for mac in cluster.macs.iter().filter(|mac| {
        mac.answered
            && mac.devices.is_none()
            && !mac.is_thunderbolt_4()
            && rdma_obstacle(mac).is_none()
    }) {
        let cause = format!(
            "ibv_devinfo gave no answer on {}, so its ports' states and GIDs are unchecked",
            mac.name
        );
        let next = format!(
            "see what it says: {}",
            command_on(&mac.name, "ibv_devinfo -v")
        );
        findings.push(Finding::warning("rdma-unknown", cause, next).on(&mac.name));
    }
    findings
}

fn device<'a>(cluster: &'a Cluster, end: &End) -> Option<&'a Device> {
    cluster.macs[end.rank].device(&end.device())
}

fn link_down(cluster: &Cluster, cable: &Cable) -> Option<Finding> {
    let macs = cable.ends.each_ref().map(|end| &cluster.macs[end.rank]);
    // A port is active only when both Macs have RDMA.
    if macs
        .iter()
        .filter_map(|mac| rdma_obstacle(mac))
        .any(|obstacle| obstacle.is_error())
    {
        return None;
    }
    for (end, mac) in cable.ends.iter().zip(macs) {
        if cluster
            .interface(end)
            .is_some_and(|interface| !interface.up)
        {
            let cause = format!(
                "{} is switched off (down), so its port is not PORT_ACTIVE",
                cluster.label(end)
            );
            return Some(
                Finding::error(
                    "port-down",
                    cause,
                    command_on(&mac.name, &format!("sudo ifconfig {} up", end.interface)),
                )
                .on(&mac.name),
            );
        }
        if mac
            .device_names
            .as_ref()
            .is_some_and(|names| !names.contains(&end.device()))
        {
            let cause = format!(
                "{} has no RDMA device {} for {}",
                mac.name,
                end.device(),
                name(cluster, cable)
            );
            return Some(
                Finding::error(
                    "no-device",
                    cause,
                    "move the cable to another port, or restart that Mac",
                )
                .on(&mac.name),
            );
        }
    }
    let fault = |end: &End| match device(cluster, end).filter(|device| !device.is_active()) {
        Some(device) => Some(format!(
            "{} on {} is {}",
            device.name, cluster.macs[end.rank].name, device.state
        )),
        None => (cluster.interface(end)?.active == Some(false))
            .then(|| format!("{} is inactive", cluster.label(end))),
    };
    let faults: Vec<String> = cable.ends.iter().filter_map(fault).collect();
    (!faults.is_empty()).then(|| {
        let cause = format!(
            "{} is not PORT_ACTIVE: {}",
            name(cluster, cable),
            list(&faults)
        );
        let next = "with no job running, unplug that cable and plug it in again; if it stays down, \
             restart both Macs";
        blame(
            cluster,
            Finding::error("port-down", cause, next),
            &cable.ends,
        )
    })
}

fn gid(cluster: &Cluster, end: &End) -> Option<Finding> {
    let gids = device(cluster, end)
        .filter(|device| device.is_active())?
        .ipv4_gids
        .as_ref()?;
    let (mac, addresses) = (&cluster.macs[end.rank], cluster.addresses(end));
    let device = format!("{} on {}", end.device(), mac.name);
    let finding = match gids
        .iter()
        .find(|(_, gid)| addresses.iter().any(|address| address.addr() == *gid))
    {
        Some((1, _)) => return None,
        Some((index, _)) => Finding::note(
            "gid-index",
            format!("{device} has its IPv4 GID at index {index}, where stock JACCL does not look"),
            "nothing for boltmesh, which finds it by value",
        ),
        None => Finding::error(
            "no-gid",
            format!(
                "{device} has no GID ::ffff:{} for its address, so connecting fails with errno 22",
                addresses[0].addr()
            ),
            format!(
                "{}; if it stays missing, restart that Mac",
                command_on(
                    &mac.name,
                    &format!(
                        "sudo ifconfig {0} down && sudo ifconfig {0} up",
                        end.interface
                    )
                )
            ),
        ),
    };
    Some(finding.on(&mac.name))
}

fn subnet(cluster: &Cluster, claims: &Claims, cable: &Cable, set_up: &str) -> Option<Finding> {
    let name = name(cluster, cable);
    let pairs = claims.matching(cable);
    let Some(first) = pairs.first() else {
        let [a, b] = cable.ends.each_ref().map(|end| cluster.addresses(end)[0]);
        let cause = format!(
            "the ends of {name} cannot reach each other: {a} and {b} are not two addresses \
             of one subnet"
        );
        return Some(Finding::error("subnet-mismatch", cause, set_up));
    };
    if pairs.iter().any(|pair| claims.is_sound(cable, pair)) {
        return None;
    }
    let cause = match first
        .iter()
        .find_map(|network| claims.conflict(cable, network))
    {
        Some(other) if !first[0].addr().is_link_local() => format!(
            "the subnet {} of {name} overlaps {} on {} {}, so traffic can take the wrong way",
            first[0].trunc(),
            other.network.trunc(),
            cluster.macs[other.rank].name,
            other.interface
        ),
        _ => format!(
            "{name} has self-assigned addresses, whose subnet overlaps that of every other \
             such port"
        ),
    };
    Some(Finding::warning("subnet-overlap", cause, set_up))
}
