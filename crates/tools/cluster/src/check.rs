//! Judges a hostfile or device matrix by itself: the rules that the parsers enforce, and then
//! everything that is well formed but cannot be what the writer meant.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv6Addr};

use serde::Serialize;

use crate::hostfile::Names;
use crate::jaccl::Compatibility;
use crate::json::{Node, Source};
use crate::text::{list, quoted};
use crate::{Finding, MAX_RANKS, Matrix, Severity, hostfile, matrix};

/// More findings than this only say that the file is something else altogether.
const MAX_FINDINGS: usize = 50;
const DISCOVER: &str = "boltmesh discover writes the right value";

/// The library that is to use the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Target {
    /// Any connected cabling
    Boltmesh,
    /// Stock JACCL: an even mesh, or a ring if the file's back end is jaccl-ring
    Jaccl,
    /// Stock JACCL as a ring in rank order
    JacclRing,
}

/// What a file holds and what is wrong with it.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// "hostfile" or "matrix", once the JSON could be read.
    pub kind: Option<&'static str>,
    /// The number of ranks, if the file's shape is sound.
    pub ranks: Option<usize>,
    /// The number of cables, likewise.
    pub cables: Option<usize>,
    /// What stock JACCL could do with them, likewise.
    pub jaccl: Option<Compatibility>,
    /// Errors first, and then by position.
    pub findings: Vec<Finding>,
}

/// Judges a file's bytes.
pub fn check(bytes: &[u8], target: Target) -> Report {
    let source = match Source::decode(bytes) {
        Ok(source) => source,
        Err(finding) => {
            return Report {
                findings: vec![*finding],
                ..Report::default()
            };
        }
    };
    let mut report = match source.parse() {
        Ok(root) => judge(&root, target),
        Err(finding) => Report {
            findings: vec![*finding],
            ..Report::default()
        },
    };
    let mut findings = report.findings;
    if let Some(encoding) = source.odd_encoding {
        let cause = format!("the file is {encoding}, which boltmesh reads but mlx.launch does not");
        let severity = strict_for(target, Severity::Warning);
        findings.push(
            Finding::error("encoding", cause, "save it as plain UTF-8").with_severity(severity),
        );
    }
    findings.sort_by_key(|finding| (finding.severity, finding.offset_bytes));
    findings.truncate(MAX_FINDINGS);
    report.findings = findings
        .into_iter()
        .map(|finding| source.locate(finding))
        .collect();
    report
}

fn strict_for(target: Target, otherwise: Severity) -> Severity {
    if target == Target::Boltmesh {
        otherwise
    } else {
        Severity::Error
    }
}

fn judge(root: &Node, target: Target) -> Report {
    let mut findings = Vec::new();
    let first = root.as_list().and_then(<[Node]>::first);
    let bare = first.is_some_and(|row| row.as_list().is_some());
    let entries = hostfile::host_nodes(root).filter(|entries| entries.len() <= MAX_RANKS);
    let entries = entries.unwrap_or_default();
    let (matrix, rows): (_, Vec<Option<&Node>>) = if bare {
        (
            matrix::read_document(root, &mut findings),
            entries.iter().map(Some).collect(),
        )
    } else {
        let file = hostfile::read_document(root, &mut findings);
        settings(root, &mut findings);
        hosts(entries, &mut findings);
        (
            file.map(|file| file.matrix),
            entries.iter().map(|host| host.get("rdma")).collect(),
        )
    };
    let cells = |rank: usize| rows[rank].and_then(Node::as_list).unwrap_or_default();
    let names = Names(entries);
    for rank in 0..rows.len() {
        let who = names.rank(rank);
        let devices = cells(rank).iter().flat_map(matrix::names_in);
        findings.extend(devices.filter_map(|device| device_name(&who, device)));
        let is_empty_list = |cell: &&Node| cell.as_list().is_some_and(<[Node]>::is_empty);
        if let Some(cell) = cells(rank)
            .get(rank)
            .filter(is_empty_list)
            .filter(|_| !bare)
        {
            let cause = format!("{who} has [] for itself, which mlx.launch refuses");
            let finding = Finding::error("diagonal", cause, "write null").at(cell.offset_bytes);
            findings.push(finding.with_severity(strict_for(target, Severity::Warning)));
        }
    }
    let jaccl = matrix.as_ref().map(|matrix| {
        let backend = root.get("backend").and_then(Node::as_str);
        let as_ring = target == Target::JacclRing || backend == Some("jaccl-ring");
        let jaccl = Compatibility::of(matrix);
        if let Some((finding, [i, j])) = cabling(matrix, &jaccl, as_ring, names) {
            let finding = finding.with_severity(strict_for(target, Severity::Note));
            findings.push(match cells(i).get(j) {
                Some(cell) => finding.at(cell.offset_bytes),
                None => finding,
            });
        } else if !as_ring && matrix.devices(0, 1).len() > 1 {
            findings.push(Finding::note(
                "several-cables",
                "pairs have several cables; on a mesh, stock JACCL before MLX 0.32.5 uses only \
                 the first",
                "nothing for boltmesh, which uses them all",
            ));
        }
        jaccl
    });
    Report {
        kind: Some(if bare { "matrix" } else { "hostfile" }),
        ranks: matrix.as_ref().map(Matrix::ranks),
        cables: matrix.map(|matrix| matrix.rows().iter().flatten().flatten().count() / 2),
        jaccl,
        findings,
    }
}

/// What keeps stock JACCL from this cabling, and a cell that shows it.
fn cabling(
    matrix: &Matrix,
    jaccl: &Compatibility,
    as_ring: bool,
    names: Names,
) -> Option<(Finding, [usize; 2])> {
    let ranks = matrix.ranks();
    let note = |code, cause: &str, next: &str, cell| Some((Finding::note(code, cause, next), cell));
    if ranks == 1 {
        let cause = "there is only one rank, which boltmesh runs but stock JACCL refuses";
        return note("one-rank", cause, "list the other Macs too", [0, 0]);
    }
    if !matrix.has_cables() {
        let cause = "no RDMA devices are listed: boltmesh will use TCP, which is much slower, and \
             stock JACCL cannot run";
        return note(
            "no-cables",
            cause,
            "boltmesh discover finds the Thunderbolt cables",
            [0, 1],
        );
    }
    let next = match &jaccl.ring_order {
        Some(_) if jaccl.ring => {
            "nothing for boltmesh; stock JACCL can use these cables with the jaccl-ring back end"
                .to_owned()
        }
        Some(order) => format!(
            "nothing for boltmesh; for stock JACCL, use jaccl-ring with the ranks in the order {}",
            list(order)
        ),
        None => "nothing for boltmesh; for stock JACCL, add the cables that are lacking".to_owned(),
    };
    if as_ring {
        let cables = |i: usize| matrix.devices(i, (i + 1) % ranks).len();
        let most = (0..ranks).map(cables).max().unwrap_or(0).max(1);
        let i = (0..ranks).find(|&i| cables(i) < most)?;
        let j = (i + 1) % ranks;
        let cause = format!(
            "stock JACCL cannot use this as a ring: it needs equally many cables between \
             all neighbours, and {} has {} to {}",
            names.rank(i),
            cables(i),
            names.rank(j)
        );
        return note("not-a-ring", &cause, &next, [i, j]);
    }
    let obstacle = jaccl.mesh_obstacle(|rank| names.rank(rank))?;
    let cause = format!("stock JACCL cannot use this as a mesh: {obstacle}");
    match (jaccl.missing.first(), jaccl.uneven.first()) {
        (None, Some(&cell)) => note("unequal-cables", &cause, &next, cell),
        (cell, _) => note("not-a-mesh", &cause, &next, *cell.unwrap_or(&[0, 0])),
    }
}

fn is_placeholder(text: &str) -> bool {
    let lower = text.to_lowercase();
    let words = ["x", "xx", "xxx"];
    let dotted: Vec<&str> = lower.split('.').collect();
    (text.contains('<') && text.contains('>'))
        || [
            "${",
            "{{",
            "...",
            "\u{2026}",
            "changeme",
            "change_me",
            "placeholder",
        ]
        .iter()
        .any(|mark| lower.contains(mark))
        || ["your_", "your-", "replace_", "replace-"]
            .iter()
            .any(|mark| lower.starts_with(mark))
        || ["todo", "tbd", "fixme", "rdma_enx", "rdma_enn"].contains(&lower.as_str())
        || (dotted.len() == 4 && words.contains(&dotted[3]))
}

/// An error about a string: that it is a placeholder if it looks like one, or else `fault`.
fn bad_value(code: &'static str, what: &str, node: &Node, fault: &str, next: &str) -> Finding {
    let text = node.as_str().unwrap_or_default();
    let (code, fault, next) = match is_placeholder(text) {
        true => ("placeholder", "is a placeholder", "fill in the real value"),
        false => (code, fault, next),
    };
    Finding::error(code, format!("{what}, {}, {fault}", quoted(text)), next).at(node.offset_bytes)
}

fn device_name(who: &str, node: &Node) -> Option<Finding> {
    let name = node.as_str().filter(|name| !name.is_empty())?;
    let numbered = |prefix| {
        let number = name.strip_prefix(prefix);
        number.is_some_and(|number| {
            !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit())
        })
    };
    if numbered("rdma_en") {
        return None;
    }
    let next = match name {
        _ if numbered("en") => format!("that is the network interface; write \"rdma_{name}\""),
        "null" | "None" => "write null without quotes".to_owned(),
        _ => "a Mac's devices are named like rdma_en2; ibv_devices lists them".to_owned(),
    };
    Some(bad_value(
        "device-name",
        &format!("a device of {who}"),
        node,
        "is not an RDMA device name",
        &next,
    ))
}

fn is_host_name(ssh: &str) -> bool {
    let (user, host) = ssh.rsplit_once('@').unwrap_or(("user", ssh));
    let plain = |text: &str| {
        !text.is_empty()
            && !text.contains("..")
            && text
                .chars()
                .all(|c| c.is_alphanumeric() || "._-@+".contains(c))
    };
    let numeric = host.contains('.') && host.chars().all(|c| c.is_ascii_digit() || c == '.');
    let (address, zone) = host.split_once('%').unwrap_or((host, "en0"));
    plain(user)
        && (host.parse::<IpAddr>().is_ok()
            || (address.parse::<Ipv6Addr>().is_ok() && plain(zone))
            || (plain(host) && !numeric && !host.starts_with("rdma_en")))
}

fn hosts(hosts: &[Node], findings: &mut Vec<Finding>) {
    let machine = |host: &Node| {
        Some(
            host.get("ssh")?
                .as_str()?
                .rsplit('@')
                .next()?
                .to_lowercase(),
        )
    };
    let machines: HashSet<_> = hosts.iter().filter_map(machine).collect();
    let mut first_rank = HashMap::new();
    let mut owners = HashMap::new();
    for (rank, host) in hosts.iter().enumerate() {
        let who = Names(hosts).rank(rank);
        keys(host, &["ssh", "ips", "rdma"], findings);
        let Some(ssh) = host.get("ssh") else { continue };
        let (Some(name), Some(machine)) = (ssh.as_str(), machine(host)) else {
            continue;
        };
        let first = *first_rank.entry(machine).or_insert(rank);
        if crate::Host::validate_name(name).is_ok() && (!is_host_name(name) || is_placeholder(name))
        {
            let next = "write NAME or USER@NAME; ports and other options go in ~/.ssh/config";
            findings.push(bad_value(
                "host-name",
                &format!("the host of rank {rank}"),
                ssh,
                "is not a host name",
                next,
            ));
        } else if first != rank {
            let cause = format!("rank {first} and rank {rank} are both on {}", quoted(name));
            let cells = host.get("rdma").and_then(Node::as_list).unwrap_or_default();
            let cabled = cells.iter().any(|cell| !matrix::names_in(cell).is_empty());
            let finding =
                Finding::error("host-twice", cause, "list each Mac once").at(ssh.offset_bytes);
            findings.push(finding.with_severity(if cabled {
                Severity::Error
            } else {
                Severity::Warning
            }));
        }
        let ips = host.get("ips").map_or(Some(&[][..]), Node::as_list);
        if rank == 0 && ips.is_some_and(<[Node]>::is_empty) {
            let cause = format!("{who} has no address in \"ips\", so the others cannot find it");
            let next =
                "add its address on the network that all the Macs share (ipconfig getifaddr en0)";
            findings.push(
                Finding::error("coordinator", cause, next)
                    .at(host.get("ips").unwrap_or(host).offset_bytes),
            );
        }
        for (index, node) in ips.unwrap_or_default().iter().enumerate() {
            let Some(text) = node.as_str() else { continue };
            let Ok(address) = text.parse::<IpAddr>() else {
                let next = "write only the numbers, as ipconfig getifaddr en0 prints them";
                findings.push(bad_value(
                    "address",
                    &format!("an address of {who}"),
                    node,
                    "is not an IP address",
                    next,
                ));
                continue;
            };
            let finding = match owners.insert(address, first) {
                None if rank == 0 && index == 0 => coordinator(&who, address, machines.len() > 1),
                Some(other) if other != first => {
                    let cause = format!(
                        "{} and {who} both have the address {address}",
                        Names(hosts).rank(other)
                    );
                    Some(Finding::warning("address-twice", cause, DISCOVER))
                }
                Some(_) if first == rank => {
                    let cause = format!("{who} lists {address} twice, which is harmless");
                    Some(Finding::note("address-twice", cause, "delete one"))
                }
                _ => None,
            };
            findings.extend(finding.map(|finding| finding.at(node.offset_bytes)));
        }
    }
}

fn coordinator(who: &str, address: IpAddr, several_machines: bool) -> Option<Finding> {
    let next = "put first its address on the network that all the Macs share";
    let broadcast = matches!(address, IpAddr::V4(v4) if v4.is_broadcast());
    if address.is_unspecified()
        || address.is_multicast()
        || broadcast
        || (address.is_loopback() && several_machines)
    {
        let cause = format!("the other Macs cannot reach {who} at the address {address}");
        return Some(Finding::error("coordinator", cause, next));
    }
    matches!(address, IpAddr::V4(v4) if v4.is_link_local()).then(|| {
        let cause = format!(
            "the address {address} of {who} is self-assigned, and may change at the next boot"
        );
        Finding::warning("coordinator", cause, next)
    })
}

fn settings(root: &Node, findings: &mut Vec<Finding>) {
    const BACKENDS: [&str; 6] = ["", "jaccl", "jaccl-ring", "ring", "mpi", "nccl"];
    if root.get("hosts").is_some() {
        keys(root, &["backend", "envs", "hosts"], findings);
    }
    if let Some(node) = root.get("backend")
        && node.as_str().is_some_and(|name| !BACKENDS.contains(&name))
    {
        let next = format!("mlx.launch knows {}", list(&BACKENDS[1..]));
        findings.push(bad_value(
            "backend",
            "the back end",
            node,
            "is unknown",
            &next,
        ));
    }
    for node in root.get("envs").and_then(Node::as_list).unwrap_or_default() {
        let Some(setting) = node.as_str() else {
            continue;
        };
        let name = setting.split_once('=').map_or("", |(name, _)| name);
        let valid = name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !valid {
            findings.push(bad_value(
                "env",
                "an entry of \"envs\"",
                node,
                "is not a setting",
                "write NAME=value",
            ));
        } else if setting == "MLX_METAL_FAST_SYNCH=1" {
            let cause = "MLX_METAL_FAST_SYNCH=1 makes each collective cheaper, but has left GPUs stuck \
                 until a reboot";
            findings.push(
                Finding::note("env", cause, "remove it: boltmesh run then uses the fast fence for decode steps only, as --fast-sync decode")
                    .at(node.offset_bytes),
            );
        }
    }
}

fn keys(object: &Node, known: &[&str], findings: &mut Vec<Finding>) {
    let mut seen = HashSet::new();
    for (key, node) in object.entries() {
        let (cause, next) = if !known.contains(&key.as_str()) {
            let next = format!(
                "the keys here are {}",
                list(known.iter().map(|key| quoted(key)))
            );
            (
                format!("the key {} means nothing and is ignored", quoted(key)),
                next,
            )
        } else if !seen.insert(key) {
            (
                format!(
                    "the key {} is given twice, and only the last counts",
                    quoted(key)
                ),
                "delete one".to_owned(),
            )
        } else {
            continue;
        };
        findings.push(Finding::warning("key", cause, next).at(node.offset_bytes));
    }
}
