//! A device as a job uses it: one context, one protection domain, and regions for an arena and
//! the send pool.

use std::ffi::c_int;
use std::mem;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use super::sys::{Context, Domain, Library, Region, abi};
use super::{CableSpec, advice};
use crate::Diagnostic;
use crate::cable::{Memory, PAGE_BYTES, SendPool};

/// The deepest queue of Apple's device, in frames.
const MAX_QUEUE_FRAMES: usize = 4095;

/// The most completions that a queue is assumed to hold.
const MAX_COMPLETIONS: usize = 4096;

/// Regions are made smaller only while they are larger than this.
const SMALL_REGION_BYTES: usize = 4 << 20;

/// An open device whose port is up and has an address.
pub(super) struct Port {
    pub name: String,
    pub context: Arc<Context>,
    pub lid: u16,
    pub gid_index: u8,
    pub address: Ipv4Addr,
    pub max_queue_frames: usize,
    pub max_queue_pairs: usize,
    pub max_completions: usize,
    pub max_message_bytes: usize,
    pub max_region_bytes: usize,
    pub max_regions: usize,
}

impl Port {
    pub fn open(library: &Arc<Library>, rank: usize, spec: &CableSpec) -> Result<Self, Diagnostic> {
        let unusable = |error| advice::unusable(rank, &spec.device, &error);
        let context = Context::open(library, &spec.device)
            .ok_or_else(|| advice::no_device(rank, spec, library.device_names()))?
            .map_err(unusable)?;
        let port = context.port().map_err(unusable)?;
        if port.state != abi::PORT_ACTIVE {
            return Err(advice::port_down(rank, spec));
        }
        let (gid_index, address) =
            find_address(&context, port.gid_tbl_len).ok_or_else(|| advice::no_gid(rank, spec))?;
        let limits = context.limits().map_err(unusable)?;
        // A device that states no limit is given the benefit of the doubt.
        let within = |stated: i64, most: usize| match stated {
            ..=0 => most,
            _ => most.min(stated as usize),
        };
        Ok(Self {
            name: spec.device.clone(),
            context,
            lid: port.lid,
            gid_index,
            address,
            max_queue_frames: within(limits.max_qp_wr.into(), MAX_QUEUE_FRAMES),
            max_queue_pairs: within(limits.max_qp.into(), usize::MAX),
            max_completions: within(limits.max_cqe.into(), MAX_COMPLETIONS),
            max_message_bytes: within(port.max_msg_sz.into(), usize::MAX),
            max_region_bytes: within(limits.max_mr_size as i64, usize::MAX),
            max_regions: within(limits.max_mr.into(), usize::MAX),
        })
    }
}

/// Finds the IPv4-mapped GID by value. A self-assigned address serves only if there is no other.
pub fn find_address(context: &Context, table_len: c_int) -> Option<(u8, Ipv4Addr)> {
    let mut self_assigned = None;
    // An address handle has 8 bits for the index.
    for index in (0..=u8::MAX).take_while(|&index| table_len <= 0 || c_int::from(index) < table_len)
    {
        let gid = context.gid(index).map(Ipv6Addr::from);
        match gid.ok().and_then(|gid| gid.to_ipv4_mapped()) {
            Some(address) if address.is_link_local() => {
                self_assigned.get_or_insert((index, address));
            }
            Some(address) if !address.is_unspecified() => return Some((index, address)),
            _ => {}
        }
    }
    self_assigned
}

/// A port with the rank's memory registered.
pub(super) struct Device {
    /// Those of the arena, then those of the send pool. Like the domain, released before the context.
    regions: Vec<Region>,
    pub domain: Arc<Domain>,
    pub port: Port,
    /// The access flags that the driver took.
    pub access: c_int,
}

impl Device {
    /// `is_boundary` says at which offsets a region of the arena may end.
    pub fn new(
        port: Port,
        rank: usize,
        pool: &SendPool,
        arena_bytes: usize,
        is_boundary: impl Fn(usize) -> bool,
    ) -> Result<Arc<Self>, Diagnostic> {
        let arena = Memory::new(arena_bytes).map_err(|error| advice::no_memory(rank, &error))?;
        let domain = Domain::new(&port.context)
            .map_err(|error| advice::out_of(rank, &port.name, "protection domain", &error))?;
        let mut device = Self {
            regions: Vec::new(),
            domain,
            port,
            access: abi::ACCESS_ALL,
        };
        device.register(rank, &Arc::new(arena), is_boundary)?;
        device.register(rank, pool.memory(), |offset| pool.is_boundary(offset))?;
        Ok(Arc::new(device))
    }

    /// Registers memory as one region or, if that is refused, as several that end on boundaries.
    fn register(
        &mut self,
        rank: usize,
        memory: &Arc<Memory>,
        is_boundary: impl Fn(usize) -> bool,
    ) -> Result<(), Diagnostic> {
        let (mut start, mut most_bytes) = (0, memory.bytes());
        while start < memory.bytes() {
            let limit = memory.bytes().min(start + most_bytes);
            let mut ends = (start + PAGE_BYTES..limit + 1).step_by(PAGE_BYTES);
            let end = ends.rfind(|&end| end == memory.bytes() || is_boundary(end));
            let end = end.expect("boundaries are closer together than half a small region");
            let part = |end, access| Region::of_part(&self.domain, memory, start..end, access);
            let error = match part(end, self.access) {
                Ok(region) => {
                    self.regions.push(region);
                    start = end;
                    continue;
                }
                Err(error) => error,
            };
            // Drivers give no useful errno, so a single page shows which limit was hit.
            let takes_a_page = |access| part(start + PAGE_BYTES, access).is_ok();
            let (bytes, stated) = (end - start, self.port.max_region_bytes);
            if !takes_a_page(self.access) {
                let may_change = self.regions.is_empty() && self.access == abi::ACCESS_ALL;
                if !(may_change && takes_a_page(abi::ACCESS_LOCAL_WRITE)) {
                    return Err(advice::out_of_regions(
                        rank,
                        &self.port,
                        self.regions.len(),
                        &error,
                    ));
                }
                self.access = abi::ACCESS_LOCAL_WRITE;
            } else if (SMALL_REGION_BYTES / 2..bytes).contains(&stated) {
                most_bytes = stated;
            } else if bytes > SMALL_REGION_BYTES {
                most_bytes = bytes / 2;
            } else {
                let held = self.regions.iter().map(|region| region.addresses().len());
                return Err(advice::out_of_bytes(
                    rank,
                    &self.port.name,
                    bytes,
                    held.sum(),
                    &error,
                ));
            }
        }
        Ok(())
    }

    pub fn arena(&self) -> &Arc<Memory> {
        self.regions[0].memory()
    }

    pub fn regions(&self) -> usize {
        self.regions.len()
    }

    /// The key for an address in the arena or the pool.
    #[inline]
    pub fn key(&self, address: *const u8) -> u32 {
        let holds = |region: &&Region| region.addresses().contains(&address.addr());
        self.regions
            .iter()
            .find(holds)
            .expect("units lie in registered memory")
            .key()
    }

    pub fn is_up(&self) -> bool {
        (self.port.context.port()).is_ok_and(|port| port.state == abi::PORT_ACTIVE)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // Releasing a protection domain while the link is lost has hung the kernel.
        if !self.is_up() {
            mem::forget((mem::take(&mut self.regions), self.domain.clone()));
        }
    }
}
