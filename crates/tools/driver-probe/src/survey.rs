//! A whole survey: each machine, each cable, and then the open questions.

use std::time::Duration;

use boltmesh_base::Diagnostic;
use boltmesh_transport::verbs::sys::abi::ACCESS_ALL;

use crate::connection::{Shape, Side, with_proven};
use crate::machine::{self, deepest_frames};
use crate::protocol::{Machines, Process, Reply, Request};
use crate::questions::{self, Subject};
use crate::report::{Cable, Counts, Device, Machine, Need, Port, Report, VERSION};
use crate::session::Session;

/// The regions that boltmesh registers with a device.
pub const OWN_REGIONS: usize = 2;

/// The regions that each library registers with a device. JACCL's were counted by running its source
/// of August 2026 over a software model of the device.
const NEEDS: [(&str, usize); 4] = [
    ("boltmesh", OWN_REGIONS),
    ("JACCL on a ring", 32),
    ("JACCL on a mesh", 64),
    ("JACCL on a mesh at pipeline depth 4", 128),
];

/// The trials that must be asked for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Whether to make those that can leave a Mac's RDMA unusable until it reboots.
    pub risky: bool,
    /// How long to leave a queue pair idle, to see whether it dies.
    pub idle: Option<Duration>,
}

/// Surveys the ranks of `matrix`, in which `[i][j]` lists rank i's devices that are cabled to rank
/// j. A rank with no cables has all its devices measured, and any other only those named.
///
/// The ranks take turns, since some may share a machine. An error carries its own next step.
pub fn survey(
    machines: &mut dyn Machines,
    matrix: &[Vec<Vec<String>>],
    options: &Options,
) -> Result<Report, String> {
    let mut session = Session::new(machines);
    let report = conduct(&mut session, matrix, options);
    for rank in 0..matrix.len() {
        session.tell(rank, Process::Main, Request::Quit);
    }
    session.abandoned.map_or(report, Err)
}

fn conduct(
    session: &mut Session,
    matrix: &[Vec<Vec<String>>],
    options: &Options,
) -> Result<Report, String> {
    let machines = (0..matrix.len()).map(|rank| {
        describe(session, rank, &matrix[rank].concat()).map_err(|why| match matrix.len() {
            1 => why,
            _ => format!("on rank {rank}: {why}"),
        })
    });
    let mut machines: Vec<_> = machines.collect::<Result<_, _>>()?;
    for (rank, machine) in machines.iter_mut().enumerate() {
        machine::measure(session, rank, machine);
    }
    let (mut cables, mut subject) = (Vec::new(), None);
    for ends in cable_ends(matrix) {
        let mut dead_queue_pairs = 0;
        let tested = prepare(&machines, &ends).and_then(|prepared| {
            with_proven(
                session,
                &prepared.sides,
                Shape::SMALL,
                &mut dead_queue_pairs,
                |_| Ok(()),
            )?;
            subject.get_or_insert(prepared);
            Ok(())
        });
        cables.push(Cable {
            ends,
            dead_queue_pairs,
            failure: tested.err(),
        });
    }
    let subject = subject.as_ref().ok_or(match cables.is_empty() {
        true => "it needs a cable; give --hostfile",
        false => "no cable works",
    });
    let (questions, messages) = questions::settle(session, &machines, subject, options);
    for (rank, machine) in machines.iter_mut().enumerate() {
        machine.hung = session.hung.contains(&rank);
        for device in &mut machine.devices {
            device.domains_taken = session
                .domains
                .remove(&(rank, device.name.clone()))
                .unwrap_or(0);
        }
    }
    Ok(Report {
        version: VERSION,
        boltmesh: env!("CARGO_PKG_VERSION").into(),
        needs: needs(&machines),
        machines,
        cables,
        messages,
        questions,
        receives_left: session.receives_left,
    })
}

/// Lists a rank's devices, which takes no protection domain.
fn describe(session: &mut Session, rank: usize, named: &[String]) -> Result<Machine, String> {
    let described = session.ask(rank, Process::Main, Request::Describe);
    let Reply::Machine(mut machine) = described.map_err(|fault| fault.to_string())? else {
        return Err("a probe answered out of turn".into());
    };
    if machine.devices.is_empty() {
        let next = "RDMA needs Thunderbolt 5 and macOS 26.2 or later; on macOS 26, start the Mac \
                    in Recovery and run `rdma_ctl enable`; on macOS 27, turn it on in System Settings, under Privacy & Security, \
                    and restart. Without one, try `boltmesh limits -n 2 --link virtual`";
        return Err(Diagnostic::new("there is no RDMA device", next).to_string());
    }
    if !named.is_empty() {
        machine
            .devices
            .retain(|device| named.contains(&device.name));
    } else if !machine.devices.iter().any(|device| device.active) {
        let state = |device: &Device| match &device.failure {
            Some(why) => format!("{}: {why}", device.name),
            None => format!("{} is down", device.name),
        };
        let states: Vec<_> = machine.devices.iter().map(state).collect();
        let cause = format!(
            "no RDMA port is active ({}), and a port that is down cannot be measured",
            states.join(", ")
        );
        let next =
            "cable this Mac to another that has RDMA enabled; `boltmesh doctor` checks both ends";
        return Err(Diagnostic::new(cause, next).to_string());
    }
    Ok(*machine)
}

/// A pair's k-th device on one side meets its k-th on the other.
fn cable_ends(matrix: &[Vec<Vec<String>>]) -> impl Iterator<Item = [Port; 2]> {
    let ports = |rank: usize, peer: usize| {
        matrix[rank][peer].iter().map(move |device| Port {
            rank,
            device: device.clone(),
        })
    };
    let pairs =
        (0..matrix.len()).flat_map(|low| (low + 1..matrix.len()).map(move |high| (low, high)));
    pairs.flat_map(move |(low, high)| ports(low, high).zip(ports(high, low)).map(Into::into))
}

fn prepare(machines: &[Machine], ends: &[Port; 2]) -> Result<Subject, String> {
    let find = |Port { rank, device }: &Port| match machines[*rank]
        .devices
        .iter()
        .find(|found| found.name == *device)
    {
        None => Err(format!("rank {rank} has no such device")),
        Some(Device {
            failure: Some(why), ..
        }) => Err(format!("on rank {rank}, {why}")),
        Some(Device { active: false, .. }) => Err(format!("the port on rank {rank} is down")),
        Some(found) => Ok(found),
    };
    let devices = [find(&ends[0])?, find(&ends[1])?];
    let is_26_2 = |end: &Port| {
        ["macOS 26.2 ", "macOS 26.2."]
            .iter()
            .any(|name| machines[end.rank].system.starts_with(name))
    };
    Ok(Subject {
        sides: [0, 1].map(|side| Side {
            rank: ends[side].rank,
            device: ends[side].device.clone(),
            access: devices[side]
                .access_flags
                .first()
                .copied()
                .unwrap_or(ACCESS_ALL),
        }),
        deepest_frames: deepest_frames(devices[0]).min(deepest_frames(devices[1])),
        advertised_bytes: devices[0]
            .advertised
            .max_msg_sz
            .min(devices[1].advertised.max_msg_sz),
        frames_only: ends.iter().any(is_26_2),
    })
}

fn needs(machines: &[Machine]) -> Vec<Need> {
    let devices = machines.iter().flat_map(|machine| &machine.devices);
    let fewest = devices
        .filter_map(|device| Some(device.regions.as_ref()?.granted))
        .min();
    // The libraries' regions are not of the size that was counted.
    let mut diagnoses = machines
        .iter()
        .filter_map(|machine| machine.regions.as_ref());
    let counts_bytes =
        diagnoses.any(|regions| matches!(regions.counts, Counts::Bytes | Counts::Both));
    let fewest = fewest.filter(|_| !counts_bytes);
    let need = |(library, regions): (&str, usize)| Need {
        library: library.into(),
        regions,
        fits: fewest.map(|free| free >= regions),
    };
    NEEDS.map(need).into()
}
