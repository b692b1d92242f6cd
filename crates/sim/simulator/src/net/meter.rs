//! Charges a rank's clock for the bytes that it moves through a link.
//!
//! Each payload is read and written once on its way into a send slot, whatever the number of peers,
//! once when it is copied or added out of a receive slot, and once more if it is spilled.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use boltmesh_engine::link::{Arrival, Link, Lossy, Payload, RawHeader};

use super::Net;

pub(crate) struct Metered<L> {
    link: L,
    net: Net,
    /// The id of the rank's latest payload.
    latest: Arc<AtomicU64>,
    /// The lengths of the messages that are not released.
    held: VecDeque<usize>,
}

impl<L> Metered<L> {
    pub fn new(link: L, net: &Net, latest: &Arc<AtomicU64>) -> Box<Self> {
        Box::new(Self {
            link,
            net: net.clone(),
            latest: latest.clone(),
            held: VecDeque::new(),
        })
    }

    fn charge_copy(&self, bytes: usize) {
        let net = &mut *self.net.lock();
        net.time.now += 2 * bytes as u64 * 1000 / net.costs.memory_bytes_per_us;
    }
}

impl<L: Link> Link for Metered<L> {
    fn reserve(&mut self, len: usize) -> Option<NonNull<u8>> {
        self.link.reserve(len)
    }

    unsafe fn send(&mut self, header: &RawHeader, payload: Payload) {
        if self.latest.swap(payload.id, Relaxed) != payload.id {
            self.charge_copy(payload.len);
        }
        // SAFETY: passed on from the caller.
        unsafe { self.link.send(header, payload) }
    }

    fn post(&mut self) {
        self.link.post();
    }

    fn poll_into(&mut self, place: &mut Arrival) -> bool {
        let arrived = self.link.poll_into(place);
        if arrived {
            self.charge_copy(place.len);
            self.held.push_back(place.len);
        }
        arrived
    }

    fn release(&mut self) {
        self.held.pop_front();
        self.link.release();
    }

    /// A channel spills all that it holds whenever this is true.
    fn is_nearly_full(&self) -> bool {
        let is_full = self.link.is_nearly_full();
        if is_full {
            let bytes = self.held.iter().sum();
            self.charge_copy(bytes);
            self.net.lock().spilled_bytes += bytes as u64;
        }
        is_full
    }

    fn flush(&mut self) {
        self.link.flush();
    }

    fn backed_up(&self) -> bool {
        self.link.backed_up()
    }

    fn settled(&self) -> bool {
        self.link.settled()
    }

    fn fault(&self) -> Option<&str> {
        self.link.fault()
    }

    fn lossy(&mut self) -> Option<&mut dyn Lossy> {
        self.link.lossy()
    }
}
