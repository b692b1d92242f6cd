//! An unreliable connected queue pair, the only kind that Thunderbolt has.

use std::ffi::c_int;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::library::{checked, created};
use super::objects::{Barrier, PORT};
use super::{CompletionQueue, Domain, abi};

/// What the far end needs in order to connect to a queue pair.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Address {
    /// The queue pair's number.
    pub number: u32,
    /// Its first packet sequence number, of 24 bits.
    pub psn: u32,
    /// The port's LID.
    pub lid: u16,
    /// The port's IPv4-mapped GID.
    pub gid: [u8; 16],
}

/// Why a chain was not posted to its end.
#[derive(Debug)]
pub struct Refusal {
    /// How many of its requests were posted.
    pub posted: usize,
    /// What the driver said of the next.
    pub error: io::Error,
}

impl From<Refusal> for io::Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}

/// A queue pair. Dropping one that has receives posted can hang a Mac: forget it instead.
pub struct QueuePair {
    domain: Arc<Domain>,
    _completions: Arc<CompletionQueue>,
    raw: NonNull<abi::Qp>,
}

impl QueuePair {
    /// Makes one, asking for `depth_frames` in each direction.
    pub fn new(
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        depth_frames: u32,
    ) -> io::Result<Self> {
        let mut wanted = abi::QpInitAttr {
            send_cq: completions.raw.as_ptr(),
            recv_cq: completions.raw.as_ptr(),
            cap: abi::QpCap {
                max_send_wr: depth_frames,
                max_recv_wr: depth_frames,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: abi::QPT_UC,
            ..Default::default()
        };
        let create = domain.context.library.create_qp;
        // SAFETY: the domain and the queue are valid, and the pair keeps them so.
        let raw = created(|| unsafe { create(domain.raw.as_ptr(), &raw mut wanted) })?;
        domain.queue_pairs.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            raw,
            domain: domain.clone(),
            _completions: completions.clone(),
        })
    }

    /// The number by which the far end addresses it.
    pub fn number(&self) -> u32 {
        // SAFETY: the pair is valid.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    /// The depths that were granted, which may be more or less than was asked.
    pub fn granted(&self) -> io::Result<abi::QpCap> {
        let (mut now, mut initial) = (abi::QpAttr::default(), abi::QpInitAttr::default());
        let (query, pair) = (self.domain.context.library.query_qp, self.raw.as_ptr());
        // SAFETY: the pair is valid, and the structures have the sizes that the library expects.
        checked(unsafe { query(pair, &raw mut now, abi::MASK_CAP, &raw mut initial) })?;
        Ok(if now.cap.max_recv_wr > 0 {
            now.cap
        } else {
            initial.cap
        })
    }

    /// Moves it to INIT. All memory must be registered by now.
    pub fn initialise(&self, access: c_int) -> io::Result<()> {
        let attributes = abi::QpAttr {
            qp_state: abi::QPS_INIT,
            port_num: PORT,
            qp_access_flags: access as u32,
            ..Default::default()
        };
        self.modify(attributes, abi::MASK_INIT)
    }

    /// Moves it to RTR, towards `peer` and from the GID at `gid_index`.
    pub fn ready_to_receive(&self, peer: &Address, gid_index: u8) -> io::Result<()> {
        let attributes = abi::QpAttr {
            qp_state: abi::QPS_RTR,
            path_mtu: abi::MTU_4096,
            rq_psn: peer.psn,
            dest_qp_num: peer.number,
            ah_attr: abi::AhAttr {
                grh: abi::GlobalRoute {
                    dgid: abi::Gid { raw: peer.gid },
                    sgid_index: gid_index,
                    hop_limit: 1,
                    ..Default::default()
                },
                dlid: peer.lid,
                is_global: 1,
                port_num: PORT,
                ..Default::default()
            },
            ..Default::default()
        };
        self.modify(attributes, abi::MASK_RTR)
    }

    /// Moves it to RTS, with the sequence number that the far end was given.
    pub fn ready_to_send(&self, psn: u32) -> io::Result<()> {
        let attributes = abi::QpAttr {
            qp_state: abi::QPS_RTS,
            sq_psn: psn,
            ..Default::default()
        };
        self.modify(attributes, abi::MASK_RTS)
    }

    fn modify(&self, mut attributes: abi::QpAttr, mask: c_int) -> io::Result<()> {
        let modify = self.domain.context.library.modify_qp;
        // SAFETY: the pair is valid, and the structure has the size that the library expects.
        checked(unsafe { modify(self.raw.as_ptr(), &raw mut attributes, mask) })
    }

    /// Posts sends as one chain, which it links up. There must be at least one.
    ///
    /// # Safety
    /// The requests are well formed, their memory stays registered and unchanged until they
    /// complete, and no other thread is using the device.
    pub unsafe fn post_send(&self, chain: &mut [abi::SendWr]) -> Result<(), Refusal> {
        Barrier::Stores.run();
        // SAFETY: passed on to the caller.
        unsafe { self.post_written(chain) }
    }

    /// [`Self::post_send`], for memory that was written before this thread's last [`Barrier::Stores`].
    ///
    /// # Safety
    /// The same.
    #[inline]
    pub unsafe fn post_written(&self, chain: &mut [abi::SendWr]) -> Result<(), Refusal> {
        // SAFETY: the pair is valid and so is its context; the caller vouches for the rest.
        unsafe {
            let post = (*(*self.raw.as_ptr()).context).post_send;
            self.post(post, chain, |request, next| (*request).next = next)
        }
    }

    /// Posts receives as one chain, which it links up. There must be at least one.
    ///
    /// # Safety
    /// The requests are well formed, their memory stays registered and unused until they complete,
    /// and no other thread is using the device.
    pub unsafe fn post_recv(&self, chain: &mut [abi::RecvWr]) -> Result<(), Refusal> {
        Barrier::All.run();
        // SAFETY: the pair is valid and so is its context; the caller vouches for the rest.
        unsafe {
            let post = (*(*self.raw.as_ptr()).context).post_recv;
            self.post(post, chain, |request, next| (*request).next = next)
        }
    }

    #[inline]
    unsafe fn post<T>(
        &self,
        post: Option<unsafe extern "C" fn(*mut abi::Qp, *mut T, *mut *mut T) -> c_int>,
        chain: &mut [T],
        link: impl Fn(*mut T, *mut T),
    ) -> Result<(), Refusal> {
        let (len, first, mut refused) = (chain.len(), chain.as_mut_ptr(), ptr::null_mut());
        let request = |index| {
            if index < len {
                first.wrapping_add(index)
            } else {
                ptr::null_mut()
            }
        };
        (0..len).for_each(|index| link(request(index), request(index + 1)));
        let result = match post {
            // SAFETY: passed on to the caller.
            Some(post) => checked(unsafe { post(self.raw.as_ptr(), first, &raw mut refused) }),
            None => Err(io::ErrorKind::Unsupported.into()),
        };
        result.map_err(|error| Refusal {
            // A driver that names no request has refused the chain as a whole.
            posted: (0..len)
                .position(|index| request(index) == refused)
                .unwrap_or(0),
            error,
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the pair is valid, and is not used again.
        unsafe { (self.domain.context.library.destroy_qp)(self.raw.as_ptr()) };
        self.domain.queue_pairs.fetch_sub(1, Ordering::Relaxed);
    }
}
