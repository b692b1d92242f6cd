//! Macs and the cables between them, worked out from what each Mac sees through its ports.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;

use crate::jaccl::Compatibility;
use crate::macos::Mac;
use crate::macos::network::Interface;
use crate::macos::thunderbolt::{FULL_SPEED_GBPS, Peer, Port};
use crate::text::{command_on, list, shell_word};
use crate::{Finding, Host, Hostfile, Matrix, Severity, matrix};

/// One end of a cable.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct End {
    /// The Mac's position in [`Cluster::macs`].
    pub rank: usize,
    /// N of its hardware port "Thunderbolt N".
    pub port: u32,
    /// That port's network interface.
    pub interface: String,
}

impl End {
    /// The port's RDMA device.
    pub fn device(&self) -> String {
        format!("rdma_{}", self.interface)
    }
}

/// A link between two Macs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cable {
    /// Its ends, the lower rank first.
    pub ends: [End; 2],
    /// The lower of the speeds that its ends report.
    pub speed_gbps: Option<u32>,
    /// The dock or display that it passes through.
    pub via: Option<String>,
}

impl Cable {
    /// Whether it is below Thunderbolt 5's speed.
    pub fn is_slow(&self) -> bool {
        self.speed_gbps.is_some_and(|gbps| gbps < FULL_SPEED_GBPS)
    }
}

/// Macs in rank order, and their cables.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// The Macs, those that did not answer included.
    pub macs: Vec<Mac>,
    /// The cables, ordered by ranks and then by port.
    pub cables: Vec<Cable>,
    /// Why Macs did not answer, and what was plugged in but is no usable cable.
    pub findings: Vec<Finding>,
}

impl Cluster {
    /// Pairs the Macs' ports up. `findings` says why any Mac did not answer.
    pub fn new(mut macs: Vec<Mac>, mut findings: Vec<Finding>) -> Self {
        let uuids = |mac: &Mac| {
            mac.ports
                .iter()
                .filter_map(|port| port.uuid.clone())
                .collect::<Vec<_>>()
        };
        for rank in 1..macs.len() {
            let own = uuids(&macs[rank]);
            if let Some(twin) = macs[..rank]
                .iter()
                .find(|other| uuids(other).iter().any(|uuid| own.contains(uuid)))
            {
                let name = macs[rank].name.clone();
                let cause = format!("{} and {name} are the same Mac", twin.name);
                findings.push(Finding::error("host-twice", cause, "list each Mac once").on(&name));
                macs[rank] = Mac::silent(&name);
            }
        }
        let cables = find_cables(&macs, &mut findings);
        Self {
            macs,
            cables,
            findings,
        }
    }

    /// Whether every Mac answered.
    pub fn is_complete(&self) -> bool {
        self.macs.iter().all(|mac| mac.answered)
    }

    /// Whether jobs on these Macs must go by TCP, because one can never do RDMA.
    pub fn needs_tcp(&self) -> bool {
        self.macs.iter().any(Mac::is_thunderbolt_4)
    }

    /// The Macs' names, as the value of `--hosts`.
    pub(crate) fn hosts_word(&self) -> String {
        let names: Vec<String> = self.macs.iter().map(|mac| shell_word(&mac.name)).collect();
        names.join(",")
    }

    /// "studio-a en2".
    pub fn label(&self, end: &End) -> String {
        format!("{} {}", self.macs[end.rank].name, end.interface)
    }

    /// The interface at one end of a cable.
    pub fn interface(&self, end: &End) -> Option<&Interface> {
        self.macs[end.rank].interface(&end.interface)
    }

    /// Its IPv4 addresses.
    pub fn addresses(&self, end: &End) -> &[Ipv4Net] {
        self.interface(end).map_or(&[], |interface| &interface.ipv4)
    }

    /// A `boltmesh discover` command for these Macs.
    pub fn discover_command(&self, options: &str) -> String {
        format!("boltmesh discover --hosts {} {options}", self.hosts_word())
    }

    /// The error for Macs that no path of cables reaches. A silent Mac may be the missing link,
    /// so there is none unless all answered. Nor does TCP need cables.
    pub fn disconnection(&self) -> Option<Finding> {
        let joined = |i: usize, j: usize| {
            let pair = [i.min(j), i.max(j)];
            self.cables
                .iter()
                .any(|cable| cable.ends.each_ref().map(|end| end.rank) == pair)
        };
        let apart = matrix::unreachable_from_first(self.macs.len(), joined);
        let names = apart.iter().map(|&rank| self.macs[rank].name.as_str());
        (self.is_complete() && !self.needs_tcp() && !apart.is_empty()).then(|| {
            let cause = format!(
                "no path of Thunderbolt cables leads from {} to {}",
                self.macs[0].name,
                list(names.clone())
            );
            let left_out = self
                .findings
                .iter()
                .any(|finding| finding.severity == Severity::Warning);
            let next = match left_out {
                true => "see the warnings: they name cables that are plugged in but cannot be used",
                false => {
                    "plug in a Thunderbolt 5 cable, port to port (a USB-C cable or port will \
                     not do), or leave those Macs out"
                }
            };
            names.fold(Finding::error("disconnected", cause, next), Finding::on)
        })
    }

    /// The device matrix, if all Macs answered and the cables connect them. It lists no devices
    /// for Macs that need TCP.
    pub fn matrix(&self) -> Option<Matrix> {
        let mut rows = Matrix::uncabled(self.macs.len()).rows().to_vec();
        for Cable { ends: [a, b], .. } in self.cables.iter().filter(|_| !self.needs_tcp()) {
            rows[a.rank][b.rank].push(a.device());
            rows[b.rank][a.rank].push(b.device());
        }
        Matrix::new(rows)
            .ok()
            .filter(|_| self.is_complete() && self.disconnection().is_none())
    }

    /// The hostfile, on the same terms as [`Self::matrix`].
    pub fn hostfile(&self, envs: Vec<String>) -> Option<Hostfile> {
        let matrix = self.matrix()?;
        let jaccl = Compatibility::of(&matrix);
        let backend = if self.needs_tcp() {
            "ring"
        } else if jaccl.ring && !jaccl.mesh {
            "jaccl-ring"
        } else {
            "jaccl"
        };
        let host = |mac: &Mac| Host {
            ssh: mac.name.clone(),
            ips: self
                .meeting_address(mac)
                .iter()
                .map(IpAddr::to_string)
                .collect(),
        };
        let hosts = self.macs.iter().map(host).collect();
        Some(Hostfile {
            hosts,
            envs,
            backend: Some(backend.to_owned()),
            matrix,
        })
    }

    /// The address at which the others can best reach a Mac: on a network that most of them share,
    /// not over a VPN or a cable if there is a choice, and where ssh arrived if that is as good.
    fn meeting_address(&self, mac: &Mac) -> Option<IpAddr> {
        let sharers = |network: &Ipv4Net| {
            let neighbour =
                |other: &Ipv4Net| network.contains(&other.addr()) && other.addr() != network.addr();
            let on_it = |other: &&Mac| {
                other
                    .interfaces
                    .iter()
                    .flat_map(|interface| &interface.ipv4)
                    .any(neighbour)
            };
            self.macs.iter().filter(on_it).count()
        };
        let usable = |address: Ipv4Addr| !address.is_loopback() && !address.is_link_local();
        let candidates = mac
            .interfaces
            .iter()
            .filter(|interface| {
                interface.up && interface.active != Some(false) && !mac.is_thunderbolt(interface)
            })
            .flat_map(|interface| {
                interface
                    .ipv4
                    .iter()
                    .map(move |network| (interface, network))
            })
            .filter(|(_, network)| usable(network.addr()));
        let best = candidates.rev().max_by_key(|(interface, network)| {
            (
                sharers(network),
                mac.ssh_server == Some(network.addr().into()),
                interface.name.starts_with("en"),
            )
        });
        let fallback = mac.primary_address.filter(|&address| usable(address));
        best.map(|(_, network)| network.addr())
            .or(fallback)
            .map(IpAddr::V4)
            .or(mac.ssh_server)
    }

    /// Whether one of our ssh connections ends on this interface, so that changing it would cut us off.
    pub fn carries_ssh(&self, rank: usize, interface: &Interface) -> bool {
        let holds = |interface: &Interface, address: Option<IpAddr>| {
            address.is_some_and(|address| interface.addresses.contains(&address))
        };
        // The command may be running on one of the Macs, and reach another through a cable.
        let leaves_by_it = |other: &Mac| {
            holds(interface, other.ssh_client)
                && other
                    .interfaces
                    .iter()
                    .any(|far| holds(far, other.ssh_server) && other.is_thunderbolt(far))
        };
        holds(interface, self.macs[rank].ssh_server) || self.macs.iter().any(leaves_by_it)
    }
}

fn find_cables(macs: &[Mac], findings: &mut Vec<Finding>) -> Vec<Cable> {
    let ports = || {
        macs.iter()
            .enumerate()
            .flat_map(|(rank, mac)| mac.ports.iter().map(move |port| (rank, port)))
    };
    let by_uuid: HashMap<&str, (usize, &Port)> = ports()
        .filter_map(|(rank, port)| Some((port.uuid.as_deref()?, (rank, port))))
        .collect();
    let complete = macs.iter().all(|mac| mac.answered);
    let mut seen = HashSet::new();
    let mut taken = HashSet::new();
    let mut cables = Vec::new();
    for (rank, port, peer) in
        ports().flat_map(|(rank, port)| port.peers.iter().map(move |peer| (rank, port, peer)))
    {
        let name = &macs[rank].name;
        let here = format!("Thunderbolt port {} of {name}", port.number);
        let Some(&(far_rank, far_port)) = peer.uuid.as_deref().and_then(|uuid| by_uuid.get(uuid))
        else {
            findings.extend(complete.then(|| stranger(&here, peer).on(name)));
            continue;
        };
        let mut pair = [(rank, port.number), (far_rank, far_port.number)];
        pair.sort_unstable();
        if !seen.insert(pair) {
            continue;
        }
        let there = format!("port {} of {}", far_port.number, macs[far_rank].name);
        let mut unusable = |code, fault: &str, next: &str| {
            let cause = format!("{here} leads to {there}, {fault}; that cable is left out");
            findings.push(Finding::warning(code, cause, next).on(name));
        };
        let back = far_port.peers.iter().find(|back| back.uuid == port.uuid);
        if far_rank == rank {
            unusable(
                "self-cable",
                "the same Mac",
                "unplug it, or move one end to another Mac",
            );
        } else if back.is_none() {
            unusable(
                "one-ended",
                "which does not see it back",
                "unplug it at both ends, plug it in again and wait a few seconds",
            );
        } else if pair.iter().any(|end| taken.contains(end)) {
            unusable(
                "shared-port",
                "but a hub joins one of them to another Mac too",
                "give each link a cable of its own, port to port",
            );
        } else if let (Some(near), Some(far)) = (&port.interface, &far_port.interface) {
            taken.extend(pair);
            let end = |rank, port: &Port, interface: &String| End {
                rank,
                port: port.number,
                interface: interface.clone(),
            };
            let mut ends = [end(rank, port, near), end(far_rank, far_port, far)];
            ends.sort();
            cables.push(Cable {
                ends,
                speed_gbps: port.speed_gbps.into_iter().chain(far_port.speed_gbps).min(),
                via: peer.via.clone().or_else(|| back?.via.clone()),
            });
        } else {
            let lacking = if port.interface.is_none() {
                name
            } else {
                &macs[far_rank].name
            };
            let next = command_on(lacking, "sudo networksetup -detectnewhardware");
            unusable(
                "no-interface",
                &format!("but networksetup on {lacking} lists no interface for its port"),
                &next,
            );
        }
    }
    cables.sort_by_key(|Cable { ends: [a, b], .. }| (a.rank, b.rank, a.port));
    cables
}

fn stranger(port: &str, peer: &Peer) -> Finding {
    let via = peer
        .via
        .as_ref()
        .map_or(String::new(), |dock| format!(", through {dock},"));
    let leads = format!("{port} leads{via} to a {}", peer.model);
    match peer.uuid {
        Some(_) => Finding::note(
            "stranger",
            format!("{leads} that is not among the hosts"),
            "add it to --hosts if it belongs to the cluster",
        ),
        None => Finding::warning(
            "no-uuid",
            format!(
                "{leads} for which system_profiler gives no domain UUID, so the far port is unknown"
            ),
            "unplug the cable, plug it in again and wait a few seconds",
        ),
    }
}
