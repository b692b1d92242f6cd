//! Chooses the address at which all ranks reach rank 0.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use boltmesh_base::Diagnostic;
use boltmesh_base::text::printable;

use crate::options::Cluster;
use crate::wire::Ready;

/// The hostfile's address, or else one that ssh used.
pub fn coordinator(cluster: &Cluster, answers: &[Ready]) -> Result<String> {
    let port = (answers[0].port).context("rank 0's agent named no port")?;
    if cluster.hosts.iter().all(Option::is_none) {
        return Ok(format!("127.0.0.1:{port}"));
    }
    let ranks = cluster.hosts.iter().zip(answers);
    let ends: Vec<_> = ranks
        .map(|(host, ready)| host.as_ref().and(ready.ssh_ends.as_ref()))
        .collect();
    let name = cluster.hosts[0].as_ref().map(|host| host.ssh.as_str());
    let address = cluster.address.as_deref().or_else(|| seen(name, &ends));
    let address = address.context(Diagnostic::new(
        "cannot tell at which address the other hosts reach rank 0",
        "give it in a hostfile, under \"ips\"",
    ))?;
    Ok(match address.contains(':') {
        true => format!("[{address}]:{port}"),
        false => format!("{address}:{port}"),
    })
}

/// Heartbeats, and all traffic that no cable carries, go the way by which the ranks bootstrap.
pub fn tunnel_warning(coordinator: &str, rank_0: &Ready) -> Option<String> {
    let address = coordinator.parse::<SocketAddr>().ok()?.ip();
    let (interface, _) = rank_0.tunnels.iter().find(|it| it.1 == address)?;
    Some(format!(
        "the ranks meet at {address}, which is on {}, a VPN; \
         to use the local network, put rank 0's address on it first in the hostfile's \"ips\"",
        printable(interface)
    ))
}

/// `ends` has, for each rank behind ssh, the launcher's address and its own; `name` is rank 0's.
fn seen<'a>(name: Option<&'a str>, ends: &[Option<&'a (String, String)>]) -> Option<&'a str> {
    // A link-local IPv6 address does not parse: it names an interface, and only its owner's.
    let travels = |address: &&String| address.parse().is_ok_and(|ip: IpAddr| !ip.is_loopback());
    let is_here = |(launcher, host): &(String, String)| launcher == host;
    let own = ends[0].map(|(_, host)| host);
    let launcher = (ends.iter().flatten().map(|(launcher, _)| launcher)).find(travels);
    let mut outward = (ends.iter().flatten()).filter(|ends| !is_here(ends));
    let name = name.and_then(|name| name.rsplit('@').next());
    // ssh went by several networks, perhaps the cables. Bonjour tells each Mac an address on its own.
    if name.is_some_and(|name| name.ends_with(".local"))
        && outward.any(|(other, _)| Some(other) != launcher)
    {
        return name;
    }
    let launcher = launcher.filter(|_| name.is_none() || ends[0].is_some_and(is_here));
    let all_here = ends.iter().all(|ends| ends.is_none_or(is_here));
    let on_loopback = ends.iter().flatten().next().filter(|_| all_here);
    let address = own.filter(travels).or(launcher);
    let address = address.or(on_loopback.map(|(_, host)| host));
    address.map(String::as_str).or(name)
}

#[test]
fn rank_0_is_sought_at_an_address_that_the_others_can_use() {
    let choose = |name, ends: [&str; 2]| {
        let ends = ends.map(|ends| ends.split_once(' ').map(|(a, b)| (a.into(), b.into())));
        seen(name, &[ends[0].as_ref(), ends[1].as_ref()]).map(str::to_owned)
    };
    let other = "192.0.2.1 192.0.2.11";
    for (name, ends, address) in [
        (Some("a"), ["192.0.2.1 192.0.2.10", other], "192.0.2.10"),
        (
            Some("a.local"),
            ["192.0.2.1 192.0.2.10", other],
            "192.0.2.10",
        ),
        (Some("me@a.local"), ["10.0.0.1 10.0.0.2", other], "a.local"),
        (
            Some("a.local"),
            ["10.0.0.1 10.0.0.2", "fe80::1%en0 fe80::2%en0"],
            "a.local",
        ),
        (None, ["", other], "192.0.2.1"),
        (Some("a"), ["::1 ::1", other], "192.0.2.1"),
        (Some("a"), ["fe80::1%lo0 fe80::1%lo0", other], "192.0.2.1"),
        (Some("me@a"), ["fe80::1%en0 fe80::2%en0", other], "a"),
        (Some("a"), ["127.0.0.1 127.0.0.1"; 2], "127.0.0.1"),
        (None, ["", "::1 ::1"], "::1"),
        (Some("a"), ["", ""], "a"),
    ] {
        assert_eq!(choose(name, ends).as_deref(), Some(address), "{ends:?}");
    }
}
