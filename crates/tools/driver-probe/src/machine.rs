//! The experiments that need only one machine.
//!
//! Some drivers never give a protection domain back, and have six a device. A crash costs one, so
//! once a driver has crashed at its cap it is taken there again only to find the scope.

use boltmesh_transport::cable::PAGE_BYTES;
use boltmesh_transport::verbs::sys::abi::{ACCESS_ALL, ACCESS_LOCAL_WRITE};

use crate::protocol::Process::{self, Main, Second};
use crate::protocol::{Fault, Reply, Request};
use crate::report::{Count, Counts, Device, Machine, QueuePairs, Regions, Scope, Trial};
use crate::session::Session;
use crate::summary::size;
use crate::{FRAME_BYTES, MAX_DEPTH_FRAMES, diagnosis};

/// The size of JACCL's largest buffers.
const REGION_BYTES: usize = 512 << 10;
const SMALL_BYTES: usize = 16 << 10;
const LARGE_BYTES: usize = 2 << 20;

/// The sizes that one region is tried at, besides the advertised size and a page more.
pub const SINGLE_BYTES: [usize; 3] = [8 << 20, 32 << 20, 256 << 20];

/// How far counting goes, since every region is wired memory: to the first, or past an advertised
/// cap of up to the second.
const MOST_REGIONS: [usize; 2] = [1024, 4096];
const MOST_QUEUE_PAIRS: usize = 80;
const SHALLOW_FRAMES: u32 = 16;

/// Measures each active device, and then seeks the nature of the caps on one of them.
pub fn measure(session: &mut Session, rank: usize, machine: &mut Machine) {
    let mut bench = Bench {
        session,
        rank,
        fatal_at: None,
        trials: Vec::new(),
    };
    for device in machine.devices.iter_mut().filter(|device| device.active) {
        device.failure = bench.measure(device).err().map(|fault| fault.to_string());
    }
    let rated = machine
        .devices
        .iter()
        .rev()
        .filter_map(|device| Some((device, device.regions.as_ref()?)));
    if let Some((subject, count)) =
        rated.max_by_key(|(_, count)| (count.is_capped(), count.granted))
    {
        machine.queue_pairs = bench.queue_pairs(subject, &machine.devices);
        machine.regions = Some(bench.regions(subject, count, &machine.devices));
        machine.trials = bench.trials;
    }
    session.tell(rank, Second, Request::Quit);
}

struct Bench<'a, 'b> {
    session: &'a mut Session<'b>,
    rank: usize,
    /// The count of regions past which the driver did not return.
    fatal_at: Option<usize>,
    trials: Vec<Trial>,
}

fn regions(device: &Device, bytes: usize, most: usize) -> Request {
    let access = device.access_flags.first().copied().unwrap_or(ACCESS_ALL);
    Request::Regions {
        device: device.name.clone(),
        second_domain: false,
        bytes,
        access,
        most,
    }
}

fn with_access(device: &Device, access: i32, most: usize) -> Request {
    Request::Regions {
        device: device.name.clone(),
        second_domain: false,
        bytes: REGION_BYTES,
        access,
        most,
    }
}

fn queue_pairs(device: &Device, depth_frames: u32, most: usize) -> Request {
    Request::QueuePairs {
        device: device.name.clone(),
        depth_frames,
        most,
    }
}

/// The greatest depth that it is proper to ask of a device.
pub fn deepest_frames(device: &Device) -> u32 {
    match device.advertised.max_qp_wr {
        0 => MAX_DEPTH_FRAMES,
        stated => MAX_DEPTH_FRAMES.min(stated as u32),
    }
}

/// The advertised size of a region, in whole pages.
pub fn stated_region_bytes(device: &Device) -> usize {
    device.advertised.max_mr_size as usize / PAGE_BYTES * PAGE_BYTES
}

impl Bench<'_, '_> {
    /// Counts, and then releases all that the process holds.
    fn count(&mut self, process: Process, request: Request) -> Result<Count, Fault> {
        let count = self.session.count(self.rank, process, request);
        self.session.tell(self.rank, process, Request::Release);
        count
    }

    /// Counts and records. What was granted stays held.
    fn hold(&mut self, what: String, process: Process, request: Request) -> Option<Count> {
        let count = self.session.count(self.rank, process, request);
        let result = count
            .as_ref()
            .map_or_else(Fault::to_string, Count::to_string);
        self.trials.push(Trial { what, result });
        count.ok()
    }

    /// Counts, records and releases.
    fn trial(&mut self, what: String, process: Process, request: Request) -> Option<Count> {
        let count = self.hold(what, process, request);
        self.session.tell(self.rank, process, Request::Release);
        count
    }

    fn most_regions(&self, device: &Device) -> usize {
        let ([usual, greatest], advertised) = (MOST_REGIONS, device.advertised.max_mr);
        match self.fatal_at {
            Some(count) => count.max(advertised.min(greatest)),
            None if advertised <= greatest => usual.max(advertised + 1),
            None => usual,
        }
    }

    fn measure(&mut self, device: &mut Device) -> Result<(), Fault> {
        device.queue_pairs =
            match self.count(Main, queue_pairs(device, SHALLOW_FRAMES, MOST_QUEUE_PAIRS)) {
                Ok(count) => Some(count),
                // Regions need no completion queue, which may be all that was lacking.
                Err(Fault::Failed(_)) => None,
                Err(fault) => return Err(fault),
            };
        for access in [ACCESS_ALL, ACCESS_LOCAL_WRITE] {
            let one = self.count(Main, with_access(device, access, 1))?;
            if !one.is_capped() {
                device.access_flags.push(access);
                continue;
            }
            let is_fatal = one.is_fatal();
            device.regions.get_or_insert(one);
            if is_fatal {
                break;
            }
        }
        if !device.access_flags.is_empty() {
            device.regions = None;
            let count = self.count(
                Main,
                regions(device, REGION_BYTES, self.most_regions(device)),
            )?;
            if count.is_fatal() {
                self.fatal_at = self.fatal_at.max(Some(count.granted));
            }
            device.regions = Some(count);
        }
        Ok(())
    }

    fn queue_pairs(&mut self, device: &Device, all: &[Device]) -> Option<QueuePairs> {
        let first = device.queue_pairs.clone()?;
        let (mut deep, mut scope) = (None, Scope::Unknown);
        if first.is_capped() && first.granted > 0 {
            let (most, frames) = (first.granted, deepest_frames(device));
            let what = format!("queue pairs {frames} frames deep");
            deep = self.trial(what, Main, queue_pairs(device, frames, most));
            let what = format!("queue pairs {SHALLOW_FRAMES} frames deep, kept for the next trial");
            let held = self.hold(what, Main, queue_pairs(device, SHALLOW_FRAMES, most));
            if held.is_some_and(|held| !held.is_capped()) {
                let what = "queue pairs in a second process".into();
                let second = self.trial(what, Second, queue_pairs(device, SHALLOW_FRAMES, most));
                scope = match diagnosis::is_shared(second.as_ref()) {
                    Some(true) => Scope::Device,
                    Some(false) => Scope::Process,
                    None => Scope::Unknown,
                };
            }
            self.session.tell(self.rank, Main, Request::Release);
        }
        self.depths(device);
        Some(QueuePairs {
            advertised: device.advertised.max_qp,
            measured: first.granted,
            measured_deep: deep.map(|count| count.granted),
            scope,
            cause: diagnosis::queue_pair_cause(device, all, scope),
            end: first.end,
        })
    }

    /// Records what depth is granted, which can differ from what was asked.
    fn depths(&mut self, device: &Device) {
        let Some(&access) = device.access_flags.first() else {
            return;
        };
        for depth_frames in [256.min(deepest_frames(device)), deepest_frames(device)] {
            let open = Request::Open {
                device: device.name.clone(),
                buffer_bytes: FRAME_BYTES,
                depth_frames,
                access,
            };
            let result = match self.session.ask(self.rank, Main, open) {
                Ok(Reply::Opened {
                    send_frames,
                    receive_frames,
                    ..
                }) => {
                    format!("{send_frames} for sends, {receive_frames} for receives")
                }
                Ok(_) => continue,
                Err(fault) => fault.to_string(),
            };
            self.session.tell(self.rank, Main, Request::Close);
            self.trials.push(Trial {
                what: format!("depth granted when {depth_frames} is asked"),
                result,
            });
        }
    }

    fn regions(&mut self, device: &Device, first: &Count, all: &[Device]) -> Regions {
        let (mut counts, mut scope, mut again) = (Counts::Unknown, Scope::Unknown, None);
        let has_cap = first.is_capped() && first.granted > 0;
        // Going past the cap again shows whether it has moved, where that is harmless.
        let most = if first.is_fatal() {
            first.granted
        } else {
            self.most_regions(device)
        };
        if has_cap {
            let what = format!(
                "regions of {} again, after releasing all",
                size(REGION_BYTES)
            );
            again = self
                .trial(what, Main, regions(device, REGION_BYTES, most))
                .map(|count| count.granted);
        }
        let is_steady = again == Some(first.granted);
        if is_steady {
            counts = self.vary_size(device, first, most);
            if let Some(&access) = device.access_flags.get(1) {
                let what = format!("regions with access flags {access}");
                self.trial(what, Main, with_access(device, access, most));
            }
        }
        // Where a cap on bytes is fatal, a large region is one more crash.
        let may_grow = first.granted > 0 && (!first.is_fatal() || counts == Counts::Regions);
        let largest_bytes = may_grow.then(|| self.largest_region(device)).flatten();
        if is_steady {
            scope = self.find_scope(device, first.granted, all);
            self.session.tell(self.rank, Main, Request::Release);
        }
        diagnosis::regions(
            device,
            first,
            all,
            diagnosis::Evidence {
                counts,
                scope,
                again,
                largest_bytes,
            },
        )
    }

    fn vary_size(&mut self, device: &Device, first: &Count, most: usize) -> Counts {
        let what = |bytes| format!("regions of {}", size(bytes));
        let large = self.trial(what(LARGE_BYTES), Main, regions(device, LARGE_BYTES, most));
        let is_plain = first.is_fatal() && large.as_ref().is_some_and(|large| !large.is_capped());
        let most = if first.is_fatal() { 2 * most } else { most };
        let small = (!is_plain)
            .then(|| self.trial(what(SMALL_BYTES), Main, regions(device, SMALL_BYTES, most)));
        diagnosis::counts(
            first.granted,
            small.flatten().as_ref(),
            large.as_ref(),
            REGION_BYTES / SMALL_BYTES,
        )
    }

    fn largest_region(&mut self, device: &Device) -> Option<usize> {
        let mut sizes = SINGLE_BYTES.to_vec();
        let stated = stated_region_bytes(device);
        if (1..SINGLE_BYTES[2]).contains(&stated) {
            sizes.extend([stated, stated + PAGE_BYTES]);
            sizes.sort_unstable();
        }
        let is_granted = |&bytes: &usize| {
            let count = self.trial(
                format!("one region of {}", size(bytes)),
                Main,
                regions(device, bytes, 1),
            );
            count.is_some_and(|count| !count.is_capped())
        };
        sizes.into_iter().take_while(is_granted).last()
    }

    /// Takes all `cap` regions, and sees who else can have any. Each step is made only if those
    /// before it leave the answer open, since most cost a protection domain.
    fn find_scope(&mut self, device: &Device, cap: usize, all: &[Device]) -> Scope {
        let fill = || regions(device, REGION_BYTES, cap);
        let what = format!(
            "regions of {}, kept for the trials below",
            size(REGION_BYTES)
        );
        if self
            .hold(what, Main, fill())
            .is_none_or(|held| held.is_capped())
        {
            return Scope::Unknown;
        }
        let second = self.trial("regions in a second process".into(), Second, fill());
        let Some(across_processes) = diagnosis::is_shared(second.as_ref()) else {
            return Scope::Unknown;
        };
        let mut others = all.iter().filter(|other| other.name != device.name);
        let other = others.find_map(|other| {
            Some((
                other,
                other.regions.as_ref().filter(|count| count.granted > 0)?,
            ))
        });
        let elsewhere = other.and_then(|(other, count)| {
            let request = regions(other, REGION_BYTES, count.granted.min(cap));
            self.hold(
                "regions on a second device, in the same process".into(),
                Main,
                request,
            )
        });
        let across_devices = elsewhere.as_ref().is_some_and(|count| count.granted == 0);
        match (across_processes, across_devices) {
            (true, true) => return Scope::Machine,
            (true, false) => return Scope::Device,
            (false, true) => return Scope::Process,
            (false, false) if elsewhere.is_some_and(|count| count.is_fatal()) => {
                return Scope::Unknown;
            }
            (false, false) => {}
        }
        let mut request = fill();
        if let Request::Regions { second_domain, .. } = &mut request {
            *second_domain = true;
        }
        let beside = self.hold(
            "regions in a second protection domain".into(),
            Main,
            request,
        );
        match diagnosis::is_shared(beside.as_ref()) {
            Some(true) => Scope::Process,
            Some(false) => Scope::ProtectionDomain,
            None => Scope::Unknown,
        }
    }
}
