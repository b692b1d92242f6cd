//! An open device, and the objects that queue pairs are made from.

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::library::{checked, created};
use super::{Library, abi};
use crate::cable::Memory;

/// A Thunderbolt device has one verbs port.
pub(super) const PORT: u8 = 1;

/// Which of this thread's earlier memory accesses must come before the device's later ones.
#[derive(Clone, Copy)]
pub enum Barrier {
    /// Before a send, so that the device reads what was written.
    Stores,
    /// After a completion, so that nothing is read before the device has written it.
    Loads,
    /// Before a receive, so that the device overwrites nothing that is still in use.
    All,
}

impl Barrier {
    /// It is not known whether Apple's library does this itself. These are `dmb`, as in rdma-core, but
    /// for the whole system. A `dsb` would also wait until the last doorbell had reached the device.
    #[inline(always)]
    pub fn run(self) {
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a barrier changes no state.
        unsafe {
            match self {
                Self::Stores => std::arch::asm!("dmb st", options(nostack, preserves_flags)),
                Self::Loads => std::arch::asm!("dmb ld", options(nostack, preserves_flags)),
                Self::All => std::arch::asm!("dmb sy", options(nostack, preserves_flags)),
            }
        }
        #[cfg(not(target_arch = "aarch64"))]
        std::sync::atomic::fence(Ordering::AcqRel);
    }
}

/// An open device.
pub struct Context {
    pub(super) library: Arc<Library>,
    raw: NonNull<abi::Context>,
    node_type: c_int,
}

impl Context {
    /// Opens the device of that name; `None` if there is none.
    pub fn open(library: &Arc<Library>, name: &str) -> Option<io::Result<Arc<Self>>> {
        library.with_devices(|devices| {
            let &(_, device) = devices.iter().find(|(found, _)| found == name)?;
            // SAFETY: the device is valid while the list is.
            let (node_type, raw) = unsafe {
                (
                    (*device).node_type,
                    created(|| (library.open_device)(device)),
                )
            };
            Some(raw.map(|raw| {
                Arc::new(Self {
                    library: library.clone(),
                    raw,
                    node_type,
                })
            }))
        })
    }

    /// Whether the device says that it is Apple's.
    pub fn is_thunderbolt(&self) -> bool {
        self.node_type == abi::NODE_THUNDERBOLT
    }

    /// The limits that the device claims.
    pub fn limits(&self) -> io::Result<abi::DeviceAttr> {
        let mut limits = abi::DeviceAttr::default();
        // SAFETY: the context is open, and the structure has the size that the library expects.
        checked(unsafe { (self.library.query_device)(self.raw.as_ptr(), &raw mut limits) })?;
        Ok(limits)
    }

    /// The state of the port.
    pub fn port(&self) -> io::Result<abi::PortAttr> {
        // Newer versions of rdma-core have a longer structure.
        let mut port = [abi::PortAttr::default(); 2];
        // SAFETY: the context is open, and the buffer is zeroed and large enough.
        checked(unsafe { (self.library.query_port)(self.raw.as_ptr(), PORT, port.as_mut_ptr()) })?;
        Ok(port[0])
    }

    /// One entry of the port's table of GIDs.
    pub fn gid(&self, index: u8) -> io::Result<[u8; 16]> {
        let (mut gid, context) = (abi::Gid::default(), self.raw.as_ptr());
        // SAFETY: the context is open, and the structure has the size that the library expects.
        checked(unsafe { (self.library.query_gid)(context, PORT, index.into(), &raw mut gid) })?;
        Ok(gid.raw)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything made from the context held it, and so is gone.
        unsafe { (self.library.close_device)(self.raw.as_ptr()) };
    }
}

/// A protection domain.
pub struct Domain {
    pub(super) context: Arc<Context>,
    pub(super) raw: NonNull<abi::Pd>,
    pub(super) queue_pairs: AtomicUsize,
}

impl Domain {
    /// Allocates one, which fails if the port is down.
    pub fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = created(|| unsafe { (context.library.alloc_pd)(context.raw.as_ptr()) })?;
        Ok(Arc::new(Self {
            context: context.clone(),
            raw,
            queue_pairs: AtomicUsize::new(0),
        }))
    }

    /// How many queue pairs it has, forgotten ones included.
    pub fn queue_pairs(&self) -> usize {
        self.queue_pairs.load(Ordering::Relaxed)
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: everything made from the domain held it, and so is gone.
        unsafe { (self.context.library.dealloc_pd)(self.raw.as_ptr()) };
    }
}

/// Registered memory.
pub struct Region {
    domain: Arc<Domain>,
    memory: Arc<Memory>,
    addresses: Range<usize>,
    raw: NonNull<abi::Mr>,
}

impl Region {
    /// Registers all of `memory`, with the given access flags.
    pub fn new(domain: &Arc<Domain>, memory: &Arc<Memory>, access: c_int) -> io::Result<Self> {
        Self::of_part(domain, memory, 0..memory.bytes(), access)
    }

    /// Registers the bytes of `memory` at these offsets.
    pub fn of_part(
        domain: &Arc<Domain>,
        memory: &Arc<Memory>,
        part: Range<usize>,
        access: c_int,
    ) -> io::Result<Self> {
        assert!(part.end <= memory.bytes());
        let (register, start) = (
            domain.context.library.reg_mr,
            memory.start().wrapping_add(part.start),
        );
        // SAFETY: the domain is valid, and the region keeps the memory mapped.
        let raw =
            created(|| unsafe { register(domain.raw.as_ptr(), start.cast(), part.len(), access) })?;
        Ok(Self {
            domain: domain.clone(),
            memory: memory.clone(),
            addresses: start.addr()..start.addr() + part.len(),
            raw,
        })
    }

    /// The addresses that are registered.
    pub fn addresses(&self) -> &Range<usize> {
        &self.addresses
    }

    /// The key by which requests name the region.
    pub fn key(&self) -> u32 {
        // SAFETY: the region is registered.
        unsafe { (*self.raw.as_ptr()).lkey }
    }

    /// The memory of which all or part is registered.
    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the region is registered, and whoever posted requests on it has seen them end.
        unsafe { (self.domain.context.library.dereg_mr)(self.raw.as_ptr()) };
    }
}

/// A completion queue.
pub struct CompletionQueue {
    context: Arc<Context>,
    pub(super) raw: NonNull<abi::Cq>,
}

impl CompletionQueue {
    /// Makes one with room for at least `entries` completions.
    pub fn new(context: &Arc<Context>, entries: usize) -> io::Result<Arc<Self>> {
        let entries = c_int::try_from(entries).map_err(io::Error::other)?;
        let (create, null) = (context.library.create_cq, ptr::null_mut());
        // SAFETY: the context is open.
        let raw = created(|| unsafe { create(context.raw.as_ptr(), entries, null, null, 0) })?;
        let context = context.clone();
        Ok(Arc::new(Self { context, raw }))
    }

    /// Moves completions into the start of `buffer`, and returns that part.
    #[inline]
    pub fn poll<'a>(&self, buffer: &'a mut [abi::Wc]) -> io::Result<&'a [abi::Wc]> {
        let (queue, room) = (self.raw.as_ptr(), buffer.len().min(1 << 16));
        // SAFETY: the queue is valid and so is its context; the buffer holds `room` completions.
        let count = unsafe {
            let poll = (*(*queue).context)
                .poll_cq
                .ok_or(io::ErrorKind::Unsupported)?;
            poll(queue, room as c_int, buffer.as_mut_ptr())
        };
        checked(count.min(0))?;
        if count > 0 {
            Barrier::Loads.run();
        }
        Ok(&buffer[..room.min(count as usize)])
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: every queue pair that used the queue held it, and so is gone.
        unsafe { (self.context.library.destroy_cq)(self.raw.as_ptr()) };
    }
}

macro_rules! shared_between_threads {
    ($($object:ty),*) => {$(
        // SAFETY: verbs objects belong to no thread.
        unsafe impl Send for $object {}
        // SAFETY: verbs calls are thread-safe. Apple's posts are not, and those are `unsafe`.
        unsafe impl Sync for $object {}
    )*};
}

shared_between_threads!(Context, Domain, Region, CompletionQueue, super::QueuePair);
