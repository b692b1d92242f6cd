//! Memory that a device can register.

use std::io;

use memmap2::{MmapOptions, MmapRaw};

/// The page size of Apple silicon, to which a region is aligned on every system.
pub const PAGE_BYTES: usize = 16 << 10;

/// A region that crosses a multiple of this address receives data in the wrong place.
const WINDOW_BYTES: usize = 4 << 30;

/// Zeroed, page-aligned memory that crosses no 4 GiB address boundary. A forked child has none of it.
#[derive(Debug)]
pub struct Memory {
    map: MmapRaw,
    offset: usize,
    bytes: usize,
}

impl Memory {
    /// Maps at least `bytes`, which may be up to 2 GiB.
    pub fn new(bytes: usize) -> io::Result<Self> {
        if bytes > WINDOW_BYTES / 2 {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let bytes = bytes.max(1).next_multiple_of(PAGE_BYTES);
        // Twice the size has room on one side of any boundary. The rest is never touched.
        let map = MmapRaw::from(MmapOptions::new().len(2 * bytes + PAGE_BYTES).map_anon()?);
        keep_from_children(&map)?;
        let offset = place(map.as_ptr().addr(), bytes) - map.as_ptr().addr();
        Ok(Self { map, offset, bytes })
    }

    /// The first byte.
    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.offset)
    }

    /// The size, a whole number of pages.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether `address` lies inside.
    pub fn contains(&self, address: *const u8) -> bool {
        address.addr().wrapping_sub(self.start().addr()) < self.bytes
    }
}

/// Otherwise `fork` may make the pages copy-on-write, and the parent's next write would move it to a
/// page that the device does not know.
#[cfg(target_os = "linux")]
fn keep_from_children(map: &MmapRaw) -> io::Result<()> {
    map.advise(memmap2::Advice::DontFork)
}

#[cfg(target_os = "macos")]
fn keep_from_children(map: &MmapRaw) -> io::Result<()> {
    use std::ffi::{c_int, c_void};
    const VM_INHERIT_NONE: c_int = 2;
    unsafe extern "C" {
        fn minherit(start: *mut c_void, len: usize, inherit: c_int) -> c_int;
    }
    // SAFETY: the range is the mapping, and nothing about it changes in this process.
    match unsafe { minherit(map.as_mut_ptr().cast(), map.len(), VM_INHERIT_NONE) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The first page from `address` on at which `bytes` stay inside one window.
fn place(address: usize, bytes: usize) -> usize {
    let start = address.next_multiple_of(PAGE_BYTES);
    if start % WINDOW_BYTES + bytes <= WINDOW_BYTES {
        start
    } else {
        start.next_multiple_of(WINDOW_BYTES)
    }
}

/// Equal units side by side, numbered without end: unit `count` is unit 0 again.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    pub start: *mut u8,
    pub unit_bytes: usize,
    pub count: u64,
}

impl Ring {
    pub fn unit(&self, position: u64) -> *mut u8 {
        let index = (position % self.count) as usize;
        self.start.wrapping_add(index * self.unit_bytes)
    }

    /// The addresses of `count` units from `first` on, as runs before and after the ring wraps.
    pub fn runs(&self, first: u64, count: u64) -> [(*mut u8, usize); 2] {
        let before = count.min(self.count - first % self.count);
        [
            (self.unit(first), before as usize * self.unit_bytes),
            (self.start, (count - before) as usize * self.unit_bytes),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forked_child_shares_no_page() {
        let memory = Memory::new(PAGE_BYTES).unwrap();
        // SAFETY: it changes no memory, and fails on a range that is not mapped.
        let is_mapped =
            || unsafe { libc::msync(memory.start().cast(), PAGE_BYTES, libc::MS_ASYNC) == 0 };
        let mut status = -1;
        // SAFETY: the child makes only system calls.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(is_mapped().into()),
                child => libc::waitpid(child, &raw mut status, 0),
            };
        }
        assert_eq!((is_mapped(), status), (true, 0));
    }

    #[test]
    fn a_region_never_crosses_a_boundary_or_leaves_its_mapping() {
        let bytes = 5 * PAGE_BYTES;
        for address in (3 * WINDOW_BYTES - 2 * bytes..3 * WINDOW_BYTES + bytes).step_by(4096) {
            let start = place(address, bytes);
            assert_eq!(start % PAGE_BYTES, 0);
            assert_eq!(start / WINDOW_BYTES, (start + bytes - 1) / WINDOW_BYTES);
            assert!(start >= address && start + bytes <= address + 2 * bytes + PAGE_BYTES);
        }
    }
}
