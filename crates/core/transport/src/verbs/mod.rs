//! Links over RDMA verbs: a [`Cable`] on real queue pairs, set up by the rules in `docs/rdma.md`.

mod advice;
mod claim;
mod device;
mod host;
mod pattern;
mod queues;
mod self_test;
pub mod sys;

use std::path::Path;
use std::sync::Arc;

use boltmesh_engine::link::Link;

use crate::cable::{Arena, Cable, Geometry, Lane, MAX_DEPTH, SendPool};
use crate::{Diagnostic, OutOfBand};
use claim::Claim;
pub use device::find_address;
use device::{Device, Port};
pub use host::{Neighbours, greet_neighbours};
use pattern::{LONGEST_BYTES, SCRATCH_BYTES};
use queues::{DeviceQueues, Unit};
use self_test::{Agreed, Failure};
use sys::Library;

/// How many of the largest messages a cable can hold unreleased. This many make a program's window.
pub const DEFAULT_DEPTH: usize = 8;

/// How many queue pairs are tried for the frame lane, since a fresh one is sometimes dead.
const FRAME_SELF_TESTS: usize = 3;

/// What is tried on the bulk lane, best first.
const SEGMENTS: [Unit; 4] = [
    Unit::whole(LONGEST_BYTES),
    Unit::whole(16 << 10),
    Unit::by_frame(LONGEST_BYTES),
    Unit::by_frame(16 << 10),
];

/// This rank's end of a cable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CableSpec {
    /// The rank at the far end. A pair's k-th cable on one side meets its k-th on the other.
    pub peer: usize,
    /// The verbs device, such as `rdma_en3`.
    pub device: String,
}

/// A cable that is ready for use.
pub struct Connected {
    /// The link, which is [lossy](boltmesh_engine::link::Lossy).
    pub link: Box<dyn Link>,
    /// The memory regions registered with the cable's device.
    pub regions: usize,
    /// The size that passed the bulk lane's self-test; `None` if everything goes as frames.
    pub bulk_segment_bytes: Option<usize>,
}

/// A cable on its way to being connected.
struct End<'a> {
    rank: usize,
    spec: &'a CableSpec,
    depth: usize,
    queues: DeviceQueues,
    /// The part of the device's arena that is for this cable's rings.
    arena: Arena,
    /// Memory for self-tests. An abandoned queue pair keeps its own, since it may still write there.
    scratch: Vec<*mut u8>,
    /// Whether either end has refused or failed a receive of more than a frame.
    long_receives_fail: bool,
    /// By lane, the queue pair that passed its self-test.
    lanes: [Option<Agreed>; 2],
    /// Why there is no frame lane.
    failure: Option<Failure>,
}

/// Lists the devices of a verbs library, or of the system's.
pub fn devices(library: Option<&Path>) -> Result<Vec<String>, Diagnostic> {
    Ok(load(library, "this machine")?.device_names())
}

/// Connects this rank's cables, and returns them in the same order.
///
/// Every rank of the job calls it, also one with no cables. A rank that gets an error must make the
/// waits of the others fail; unless a rank dies meanwhile, they then have no receive posted.
pub fn connect(
    library: Option<&Path>,
    cables: &[CableSpec],
    depth: usize,
    out_of_band: &mut dyn OutOfBand,
) -> Result<Vec<Connected>, Diagnostic> {
    let (rank, depth) = (out_of_band.rank(), depth.clamp(1, MAX_DEPTH));
    // Protection domains may leak until reboot, so none is taken until every port is seen to be up.
    let ports = open_ports(library, rank, cables)?;
    out_of_band.barrier()?;
    let pool = SendPool::new(cables.len(), depth, random(rank)?)
        .map_err(|error| advice::no_memory(rank, &error))?;
    let mut ends = register(ports, rank, cables, depth, &pool)?;
    out_of_band.barrier()?;

    choose_lanes(&mut ends, out_of_band)?;
    // An error would cut the self-tests of other ranks short, so it waits until they are over.
    out_of_band.barrier()?;
    if let Some(failure) = ends.iter_mut().find_map(|end| end.failure.take()) {
        return Err(failure.into());
    }
    out_of_band.barrier()?;

    let connected = ends.into_iter().map(|end| end.start(&pool));
    let connected = connected.collect::<Result<_, _>>()?;
    // Each end begins with credit for all of the other's receives.
    out_of_band.barrier()?;
    Ok(connected)
}

fn load(library: Option<&Path>, who: &str) -> Result<Arc<Library>, Diagnostic> {
    let path = library.unwrap_or(Path::new(sys::DEFAULT_LIBRARY));
    Library::load(path).map_err(|error| advice::no_library(who, library.is_some(), &error))
}

fn random(rank: usize) -> Result<u64, Diagnostic> {
    getrandom::u64().map_err(|error| Diagnostic {
        cause: format!("rank {rank} cannot get random numbers: {error}"),
        next: "run it outside any sandbox that blocks the system's random source".into(),
    })
}

/// Opens each device once, however many cables name it.
fn open_ports(
    library: Option<&Path>,
    rank: usize,
    cables: &[CableSpec],
) -> Result<Vec<(Port, Arc<Claim>)>, Diagnostic> {
    let mut ports: Vec<(Port, _)> = Vec::new();
    if !cables.is_empty() {
        let library = load(library, &format!("rank {rank}"))?;
        for spec in cables {
            if ports.iter().all(|(port, _)| port.name != spec.device) {
                let claim =
                    Claim::take(&spec.device).ok_or_else(|| advice::in_use(rank, &spec.device))?;
                ports.push((Port::open(&library, rank, spec)?, claim));
            }
        }
    }
    Ok(ports)
}

/// Registers all memory, which must come before any queue pair is connected.
fn register<'a>(
    ports: Vec<(Port, Arc<Claim>)>,
    rank: usize,
    cables: &'a [CableSpec],
    depth: usize,
    pool: &SendPool,
) -> Result<Vec<End<'a>>, Diagnostic> {
    let largest = Geometry::for_depth(depth, Some(LONGEST_BYTES));
    let rings_bytes = largest.arena_bytes().next_multiple_of(LONGEST_BYTES);
    let cable_bytes = rings_bytes + FRAME_SELF_TESTS * SCRATCH_BYTES;
    let is_boundary = |offset: usize| {
        offset.is_multiple_of(LONGEST_BYTES) && offset % cable_bytes >= largest.blank_bytes()
    };
    let mut ends = Vec::new();
    for (port, claim) in ports {
        let on_port = (0..cables.len()).filter(|&index| cables[index].device == port.name);
        let on_port: Vec<usize> = on_port.collect();
        let device = Device::new(port, rank, pool, on_port.len() * cable_bytes, is_boundary)?;
        for (place, index) in on_port.into_iter().enumerate() {
            let scratch = device
                .arena()
                .start()
                .wrapping_add(place * cable_bytes + rings_bytes);
            let end = End {
                rank,
                spec: &cables[index],
                depth,
                queues: DeviceQueues::new(&device, &claim).map_err(|error| {
                    advice::out_of(rank, &device.port.name, "completion queue", &error)
                })?,
                arena: Arena {
                    memory: device.arena().clone(),
                    offset: place * cable_bytes,
                },
                scratch: (0..FRAME_SELF_TESTS)
                    .map(|self_test| scratch.wrapping_add(self_test * SCRATCH_BYTES))
                    .collect(),
                long_receives_fail: false,
                lanes: [None; 2],
                failure: None,
            };
            ends.push((index, end));
        }
    }
    ends.sort_by_key(|&(index, _)| index);
    Ok(ends.into_iter().map(|(_, end)| end).collect())
}

/// Tries queue pairs on all cables at once. Both ends of a cable reach the same outcomes.
fn choose_lanes(ends: &mut [End], out_of_band: &mut dyn OutOfBand) -> Result<(), Diagnostic> {
    for _ in 0..FRAME_SELF_TESTS {
        let wanted = |end: &&mut End| {
            end.lanes[0].is_none() && !matches!(end.failure, Some(Failure::Refused(_)))
        };
        let mut trying: Vec<_> = ends.iter_mut().filter(wanted).collect();
        let outcomes = self_test::run(&mut trying, Lane::Frame, Unit::FRAME, out_of_band)?;
        for (end, outcome) in trying.into_iter().zip(outcomes) {
            end.lanes[0] = outcome.as_ref().ok().copied();
            // If no further queue pair can be had, the cause is still that the first one was dead.
            end.failure = outcome.err().map(|now| match (end.failure.take(), now) {
                (Some(first), Failure::Refused(_)) => Failure::Refused(first.into()),
                (_, now) => now,
            });
        }
    }
    for unit in SEGMENTS {
        // Apple's rules forbid a send longer than its receive, so that is tried only on evidence.
        let wanted = |end: &&mut End| {
            end.lanes[0].is_some()
                && end.lanes[1].is_none()
                && (end.long_receives_fail || !unit.by_frame)
        };
        let mut trying: Vec<_> = ends.iter_mut().filter(wanted).collect();
        let outcomes = self_test::run(&mut trying, Lane::Bulk, unit, out_of_band)?;
        for (end, outcome) in trying.into_iter().zip(outcomes) {
            end.lanes[1] = outcome.ok();
        }
    }
    Ok(())
}

impl End<'_> {
    /// Posts the receives, after which the device is released only by a clean close.
    fn start(mut self, pool: &Arc<SendPool>) -> Result<Connected, Diagnostic> {
        let [frames, segments] = self.lanes;
        let frames = frames.expect("a cable with no frame lane has a failure");
        let geometry = Geometry {
            frames: frames.depths,
            segment_bytes: segments.map(|lane| lane.unit_bytes),
            segments: segments.map(|lane| lane.depths).unwrap_or_default(),
        };
        let regions = self.queues.device().regions();
        self.queues.hold();
        // SAFETY: this cable's part of the arena is its own, and has room for its rings.
        let cable =
            unsafe { Cable::new(self.queues, geometry, self.arena, pool.clone(), frames.keys) };
        Ok(Connected {
            link: Box::new(
                cable.map_err(|cause| advice::dead_cable(self.rank, self.spec, &cause))?,
            ),
            regions,
            bulk_segment_bytes: geometry.segment_bytes,
        })
    }
}
