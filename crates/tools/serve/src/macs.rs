//! Which Macs are fit to take a rank, and the cluster that some of them make.

use std::time::Duration;

use anyhow::Result;
use boltmesh_base::text::{command_on, count, list};
use boltmesh_base::{Diagnostic, Matrix};
use boltmesh_cluster::doctor::generous_limit_mib;
use boltmesh_cluster::macos::vitals::Vitals;
use boltmesh_launch::options::Cluster;
use boltmesh_launch::split::{SHARES, SPLIT, Split};
use boltmesh_launch::ssh;
use boltmesh_launch::wire::value_of;
use boltmesh_output::byte_size;

use crate::health::MacState;
use crate::state::Server;

/// Longer than ssh takes to give up on a Mac that is switched off.
const PROBE: Duration = Duration::from_secs(20);
/// What macOS may wire for reasons of its own.
const WIRED_SLACK_BYTES: u64 = 2 << 30;
const GPU_STUCK_PERCENT: u32 = 99;

/// What has been seen of one Mac.
#[derive(Clone, Default)]
pub struct Mac {
    pub name: String,
    /// As it was with no rank.
    at_rest: Option<Vitals>,
    /// The most memory that a rank has held, until the Mac is seen to be free of it.
    pub held_bytes: Option<u64>,
    /// Its RDMA devices that have no link.
    pub down: Vec<String>,
    /// Why it can have no rank now.
    pub obstacle: Option<(MacState, Diagnostic)>,
}

impl Mac {
    pub fn named(name: String) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }

    /// What a rank that has gone left behind, which only a restart clears.
    fn leftover(&self, now: &Vitals) -> Option<String> {
        let (name, held, before) = (&self.name, self.held_bytes?, self.at_rest.as_ref()?);
        let wired = now.wired_bytes.zip(before.wired_bytes);
        let extra = wired.map_or(0, |(now, before)| now.saturating_sub(before));
        let is_busy = |vitals: &Vitals| vitals.gpu_percent >= Some(GPU_STUCK_PERCENT);
        if extra > WIRED_SLACK_BYTES.max(held / 2) {
            Some(format!(
                "{name} still has {} of memory wired, though its rank has ended",
                byte_size(extra)
            ))
        } else if is_busy(now) && !is_busy(before) {
            Some(format!(
                "the GPU of {name} is still fully busy, though its rank has ended"
            ))
        } else {
            None
        }
    }

    fn note(&mut self, reply: &ssh::Reply) {
        if !reply.succeeded() {
            let finding = reply.unreachable(&self.name);
            self.obstacle = Some((MacState::Away, finding.diagnostic));
            return;
        }
        let vitals = Vitals::parse(&reply.stdout);
        self.down = vitals.down.clone();
        self.obstacle = self.leftover(&vitals).map(|cause| {
            let restart = command_on(&self.name, "sudo shutdown -r now");
            let next =
                format!("unless another program uses its GPU, it needs a restart: {restart}");
            (MacState::NeedsRestart, Diagnostic::new(cause, next))
        });
        if self.obstacle.is_none() {
            (self.at_rest, self.held_bytes) = (Some(vitals), None);
        }
    }

    /// The wired limit in MiB that it should have, if it has less.
    fn better_limit(&self) -> Option<u64> {
        let vitals = self.at_rest.as_ref()?;
        let better = generous_limit_mib(vitals.memory_bytes? >> 20);
        (better << 20 > vitals.wired_limit_bytes()?).then_some(better)
    }
}

/// Asks these Macs how they are. None of them may have a rank.
pub fn probe(server: &Server, macs: &mut [Mac], which: &[usize]) {
    let mut names: Vec<_> = which
        .iter()
        .map(|&index| macs[index].name.clone())
        .collect();
    names.sort();
    names.dedup();
    let replies = ssh::run_all(names.iter().map(|name| (&**name, Vitals::script())), PROBE);
    for (name, reply) in names.iter().zip(&replies) {
        for &index in which {
            let mac = &mut macs[index];
            if mac.name == *name {
                mac.note(reply);
                let shown = &mut server.state().health.macs[index];
                shown.state = mac.obstacle.as_ref().map_or(MacState::Unused, |it| it.0);
                shown.wired_limit_bytes = mac.at_rest.as_ref().and_then(Vitals::wired_limit_bytes);
            }
        }
    }
}

fn limit_command(mib: u64) -> String {
    format!("sysctl iogpu.wired_limit_mb={mib}")
}

pub fn suggest_wired_limits(server: &Server, macs: &[Mac]) {
    let command = |mac: &Mac| {
        Some(command_on(
            &mac.name,
            &format!("sudo {}", limit_command(mac.better_limit()?)),
        ))
    };
    let mut commands: Vec<_> = macs.iter().filter_map(command).collect();
    commands.dedup();
    if !commands.is_empty() {
        server.log.say(format_args!(
            "note: for a larger model or context, raise the wired limit with --set-wired-limit, or by hand:\n  {}",
            commands.join("\n  ")
        ));
    }
}

/// macOS forgets the limit when it restarts, so this comes before every start.
pub fn set_wired_limits(server: &Server, macs: &[Mac], members: &[usize]) {
    let low = members
        .iter()
        .filter_map(|&index| Some((index, macs[index].better_limit()?)));
    let low: Vec<_> = low.collect();
    let job = |&(index, mib): &(usize, u64)| {
        (
            &*macs[index].name,
            format!("sudo -n {}", limit_command(mib)),
        )
    };
    for (&(index, mib), reply) in low.iter().zip(ssh::run_all(low.iter().map(job), PROBE)) {
        let name = &macs[index].name;
        if reply.succeeded() {
            server.state().health.macs[index].wired_limit_bytes = Some(mib << 20);
            server
                .log
                .say(format_args!("the wired limit of {name} is now {mib} MiB"));
        } else {
            let cause = format!(
                "cannot set the wired limit of {name}: {}",
                reply.complaint()
            );
            let next = command_on(name, &format!("sudo {}", limit_command(mib)));
            server
                .log
                .say(format_args!("warning: {}", Diagnostic::new(cause, next)));
        }
    }
}

/// The devices of Mac `a` whose cables to Mac `b` are up at both ends.
fn working(matrix: &Matrix, macs: &[Mac], a: usize, b: usize) -> Vec<String> {
    let cables = matrix.devices(a, b).iter().zip(matrix.devices(b, a));
    let up =
        cables.filter(|(near, far)| !macs[a].down.contains(near) && !macs[b].down.contains(far));
    up.map(|(near, _)| near.clone()).collect()
}

/// The largest set of `wanted` Macs that are fit, that working cables connect, and that `suits`.
pub fn largest_group(
    matrix: &Matrix,
    macs: &[Mac],
    wanted: impl Fn(usize) -> bool,
    suits: impl Fn(&[usize]) -> bool,
) -> Option<Vec<usize>> {
    let present: Vec<_> = (0..macs.len())
        .filter(|&it| wanted(it) && macs[it].obstacle.is_none())
        .collect();
    let joined = |a, b| !matrix.has_cables() || !working(matrix, macs, a, b).is_empty();
    let around = |&first: &usize| {
        let mut group = vec![first];
        while let Some(&next) = (present.iter())
            .find(|&it| !group.contains(it) && group.iter().any(|&own| joined(own, *it)))
        {
            group.push(next);
        }
        group.sort_unstable();
        group
    };
    present
        .iter()
        .rev()
        .map(around)
        .filter(|group| suits(group))
        .max_by_key(Vec::len)
}

/// Counts the Macs as away that no working cable joins to the largest group that `suits`.
pub fn mark_cut_off(server: &Server, macs: &mut [Mac], suits: impl Fn(&[usize]) -> bool) {
    let Some(group) = largest_group(&server.settings.cluster.matrix, macs, |_| true, suits) else {
        return;
    };
    let others = names(macs, group.iter().copied());
    for (index, mac) in macs.iter_mut().enumerate() {
        if mac.obstacle.is_none() && !group.contains(&index) {
            let cause = format!("no working cable leads from {} to {others}", mac.name);
            let next = "check its cables, with boltmesh doctor";
            mac.obstacle = Some((MacState::Away, Diagnostic::new(cause, next)));
            server.state().health.macs[index].state = MacState::Away;
        }
    }
}

/// The cluster of some of the Macs and their working cables, with the options that count ranks made to fit.
pub fn cluster_of(server: &Server, macs: &[Mac], members: &[usize]) -> Result<Cluster> {
    let all = &server.settings.cluster;
    let mut cluster = all.among(members)?;
    let row = |&a: &usize| {
        members
            .iter()
            .map(|&b| working(&all.matrix, macs, a, b))
            .collect()
    };
    cluster.matrix = Matrix::new(members.iter().map(row).collect())?;
    for cable in server.health().cables {
        let [a, b] = cable.macs;
        let lost = cable.count - working(&all.matrix, macs, a, b).len();
        if lost > 0 && members.contains(&a) && members.contains(&b) {
            let (cables, ends) = (count(lost, "cable"), names(macs, cable.macs));
            server.log.say(format_args!(
                "warning: going on without {cables} between {ends}, whose ports are down"
            ));
        }
    }
    if members.len() == all.hosts.len() {
        return Ok(cluster);
    }
    if members[0] != 0 {
        cluster.address = (cluster.hosts[0].as_ref()).and_then(|host| host.ips.first().cloned());
    }
    let setting = |name| value_of(&all.env, name).and_then(|value| value.into_string().ok());
    if let Some(shares) = setting(SHARES) {
        let shares: Vec<_> = shares.split(',').collect();
        let kept: Vec<_> = members
            .iter()
            .filter_map(|&index| shares.get(index).copied())
            .collect();
        cluster.env.push((SHARES.into(), kept.join(",").into()));
    }
    if let Some(Ok(Split::Grid { .. })) = setting(SPLIT).map(|split| split.parse()) {
        cluster.env.push(Split::Pipeline.variable());
    }
    Ok(cluster)
}

pub fn names(macs: &[Mac], which: impl IntoIterator<Item = usize>) -> String {
    let mut names: Vec<_> = which.into_iter().map(|index| &macs[index].name).collect();
    names.dedup();
    list(names)
}

#[test]
fn what_is_left_of_a_line_is_its_longest_part_that_suits() {
    let cable =
        |a: usize, b: usize| Vec::from_iter((a.abs_diff(b) == 1).then(|| format!("rdma_en{b}")));
    let line = Matrix::new(
        (0..5)
            .map(|a| (0..5).map(|b| cable(a, b)).collect())
            .collect(),
    )
    .unwrap();
    let mut macs = vec![Mac::default(); 5];
    macs[1].obstacle = Some((MacState::Away, Diagnostic::new("off", "on")));
    let with =
        |macs: &[Mac], member| largest_group(&line, macs, |_| true, |it| it.contains(&member));
    assert_eq!(
        largest_group(&line, &macs, |_| true, |_| true),
        Some(vec![2, 3, 4])
    );
    assert_eq!([with(&macs, 0), with(&macs, 1)], [Some(vec![0]), None]);
    macs[4].down.push("rdma_en3".into());
    assert_eq!(with(&macs, 2), Some(vec![2, 3]));
    let over_tcp = largest_group(&Matrix::uncabled(5), &macs, |_| true, |_| true);
    assert_eq!(over_tcp, Some(vec![0, 2, 3, 4]));
}
