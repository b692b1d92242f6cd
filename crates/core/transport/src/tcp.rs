//! Links over TCP.
//!
//! A frame is a 48-byte prefix (a marker, the payload's length and the header, little-endian), then
//! the payload, padded to 16 bytes. Both buffers are mappings, so an idle link costs no memory.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::{self, NonNull};
use std::slice;

use boltmesh_engine::link::{Arrival, Link, MAX_MESSAGE_BYTES, Payload, Piece, RawHeader};
use memmap2::{MmapMut, MmapRaw};
use rustix::io::{Errno, readv, retry_on_intr};
use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags};

const MARKER: u64 = u32::from_le_bytes(*b"bolt") as u64;
const PREFIX_BYTES: usize = size_of::<Prefix>();
const ALIGN_BYTES: usize = 16;
const MAX_FRAME_BYTES: usize = frame_bytes(MAX_MESSAGE_BYTES);
/// One frame of any size, and small ones behind it. A second large payload is better left with
/// the caller until the socket can take it without a copy.
const OUTBOX_BYTES: usize = MAX_FRAME_BYTES + (64 << 10);
const INBOX_BYTES: usize = 2 << 20;
/// Up to this length, a copy costs less than the kernel's handling of a vector.
const COPY_BYTES: usize = 256;

type Prefix = [u64; 6];

const fn frame_bytes(len: usize) -> usize {
    PREFIX_BYTES + len.next_multiple_of(ALIGN_BYTES)
}

/// With [`forbid_sigpipe`], makes a write to a closed socket an error and not a signal.
#[cfg(not(target_vendor = "apple"))]
pub(crate) const NO_SIGPIPE: SendFlags = SendFlags::NOSIGNAL;
#[cfg(target_vendor = "apple")]
pub(crate) const NO_SIGPIPE: SendFlags = SendFlags::empty();

pub(crate) fn forbid_sigpipe(_socket: impl AsFd) -> io::Result<()> {
    #[cfg(target_vendor = "apple")]
    match net::sockopt::set_socket_nosigpipe(_socket, true) {
        // Darwin refuses every option on a connection that was reset. The next read reports that.
        Ok(()) | Err(Errno::INVAL) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

/// Makes a link of a connection that has `TCP_NODELAY` set, and from which nothing is left to read.
pub fn link(stream: TcpStream) -> io::Result<Box<dyn Link>> {
    stream.set_nonblocking(true)?;
    forbid_sigpipe(&stream)?;
    Ok(Box::new(TcpLink {
        stream,
        outbox: Outbox {
            memory: MmapMut::map_anon(OUTBOX_BYTES)?.into(),
            written: 0,
            end: 0,
        },
        inbox: Inbox {
            memory: MmapMut::map_anon(INBOX_BYTES)?.into(),
            released: 0,
            delivered: 0,
            received: 0,
        },
        write_error: None,
        fault: None,
    }))
}

/// Frames that the socket has not yet taken: the bytes from `written` to `end`.
struct Outbox {
    memory: MmapRaw,
    written: usize,
    end: usize,
}

impl Outbox {
    fn at(&self, offset: usize) -> *mut u8 {
        self.memory.as_mut_ptr().wrapping_add(offset)
    }

    fn slot(&self) -> *mut u8 {
        self.at(self.end + PREFIX_BYTES)
    }

    fn unwritten(&self, end: usize) -> &[u8] {
        // SAFETY: callers pass an `end` from `written` up to the end of reserved room.
        unsafe { slice::from_raw_parts(self.at(self.written), end - self.written) }
    }

    /// Appends a frame, and writes what the socket takes.
    ///
    /// # Safety
    /// The frame fits after `end`, and the payload is readable.
    unsafe fn send(
        &mut self,
        stream: &TcpStream,
        header: &RawHeader,
        Payload { start, len, .. }: Payload,
    ) -> Result<(), Errno> {
        let (slot, slot_offset) = (self.slot(), self.end + PREFIX_BYTES);
        let padding = &[0; ALIGN_BYTES][..len.next_multiple_of(ALIGN_BYTES) - len];
        let mut prefix: Prefix = [MARKER | (len as u64) << 32; 6];
        prefix[1..].copy_from_slice(header);
        let prefix_place = self.at(self.end).cast::<Prefix>();
        // SAFETY: the frame fits, and frames are aligned.
        unsafe { prefix_place.write(prefix.map(u64::to_le)) };
        self.end += frame_bytes(len);

        let vectored = len > COPY_BYTES && !ptr::eq(start, slot);
        let mut taken = 0;
        if vectored {
            // SAFETY: the payload is readable.
            let payload = unsafe { slice::from_raw_parts(start, len) };
            let parts = [self.unwritten(slot_offset), payload, padding].map(IoSlice::new);
            let control = &mut SendAncillaryBuffer::default();
            let written = attempt(|| net::sendmsg(stream, &parts, control, NO_SIGPIPE))?;
            self.written += written.unwrap_or(0);
            taken = self.written.saturating_sub(slot_offset).min(len);
        }
        if self.written < self.end {
            // SAFETY: the slot has room for the payload and its padding, and `taken <= len`.
            unsafe {
                if !ptr::eq(start, slot) {
                    ptr::copy(start.add(taken), slot.add(taken), len - taken);
                }
                slot.add(len).write_bytes(0, padding.len());
            }
        }
        if vectored {
            self.rewind();
            return Ok(());
        }
        self.write(stream)
    }

    fn write(&mut self, stream: &TcpStream) -> Result<(), Errno> {
        if self.written < self.end {
            let written = attempt(|| net::send(stream, self.unwritten(self.end), NO_SIGPIPE))?;
            self.written += written.unwrap_or(0);
            self.rewind();
        }
        Ok(())
    }

    fn rewind(&mut self) {
        if self.written == self.end {
            (self.written, self.end) = (0, 0);
        }
    }
}

/// A ring of received bytes. The three positions count bytes since it was last empty.
struct Inbox {
    memory: MmapRaw,
    released: usize,
    delivered: usize,
    received: usize,
}

impl Inbox {
    fn at(&self, position: usize) -> *mut u8 {
        let memory = self.memory.as_mut_ptr();
        memory.wrapping_add(position % INBOX_BYTES)
    }

    /// The lengths of a run's parts before and after the end of the ring.
    fn split(position: usize, len: usize) -> (usize, usize) {
        let before = len.min(INBOX_BYTES - position % INBOX_BYTES);
        (before, len - before)
    }

    /// A word of the prefix of the frame at `frame`.
    fn word(&self, frame: usize, index: usize) -> u64 {
        // SAFETY: frames are aligned, so a word is aligned and never straddles the ring's end.
        u64::from_le(unsafe { self.at(frame + 8 * index).cast::<u64>().read() })
    }

    fn next(&mut self) -> Result<Option<Arrival>, String> {
        let (frame, ready_bytes) = (self.delivered, self.received - self.delivered);
        if ready_bytes < PREFIX_BYTES {
            return Ok(None);
        }
        let first = self.word(frame, 0);
        let len = (first >> 32) as usize;
        if first & 0xffff_ffff != MARKER || len > MAX_MESSAGE_BYTES {
            return Err("the TCP connection carried bytes that are not a message".into());
        }
        if ready_bytes < frame_bytes(len) {
            return Ok(None);
        }
        self.delivered += frame_bytes(len);
        let header = std::array::from_fn(|index| self.word(frame, index + 1));
        let (before, after) = Self::split(frame + PREFIX_BYTES, len);
        let mut arrival = Arrival::whole(header, self.at(frame + PREFIX_BYTES), before);
        if after > 0 {
            arrival.len = len;
            arrival.pieces[1] = Piece {
                start: self.at(0),
                len: after,
            };
        }
        Ok(Some(arrival))
    }

    fn free_bytes(&self) -> usize {
        INBOX_BYTES - (self.received - self.released)
    }

    /// Reads as much as fits, and returns whether anything came. There must be free room.
    fn read(&mut self, stream: &TcpStream) -> Result<bool, String> {
        let (before, after) = Self::split(self.received, self.free_bytes());
        // SAFETY: these are the free parts of the ring, apart from each other and every message.
        let (front, back) = unsafe {
            (
                slice::from_raw_parts_mut(self.at(self.received), before),
                slice::from_raw_parts_mut(self.at(0), after),
            )
        };
        let read = if after == 0 || before >= MAX_FRAME_BYTES {
            attempt(|| Ok(net::recv(stream, &mut *front, RecvFlags::empty())?.0))
        } else {
            let mut parts = [front, back].map(IoSliceMut::new);
            attempt(|| readv(stream, &mut parts))
        };
        match read.map_err(failed)? {
            None => Ok(false),
            Some(0) if self.received > self.delivered => {
                Err("the peer closed the TCP connection in the middle of a message".into())
            }
            Some(0) => Err("the peer closed the TCP connection".into()),
            Some(len) => {
                self.received += len;
                Ok(true)
            }
        }
    }

    fn release(&mut self) {
        debug_assert!(self.released < self.delivered, "no message is held");
        self.released += frame_bytes((self.word(self.released, 0) >> 32) as usize);
        if self.released == self.received {
            // The start of the ring is the part that is in cache.
            (self.released, self.delivered, self.received) = (0, 0, 0);
        }
    }
}

/// Makes a call on a non-blocking socket; `None` if it would block.
fn attempt(call: impl FnMut() -> Result<usize, Errno>) -> Result<Option<usize>, Errno> {
    match retry_on_intr(call) {
        Ok(len) => Ok(Some(len)),
        // macOS reports a passing shortage of network buffers as an error.
        Err(Errno::AGAIN | Errno::NOBUFS) => Ok(None),
        Err(errno) => Err(errno),
    }
}

fn failed(errno: Errno) -> String {
    format!("the TCP connection failed: {errno}")
}

/// Whether the peer's kernel has everything that was written. Until then it can be lost, because
/// a process that ends with input unread resets the connection.
fn acknowledged(stream: &TcpStream) -> bool {
    let (fd, mut bytes) = (stream.as_raw_fd(), 0 as libc::c_int);
    #[cfg(not(target_vendor = "apple"))]
    // SAFETY: this request writes one int.
    let status = unsafe { libc::ioctl(fd, libc::TIOCOUTQ, &raw mut bytes) };
    #[cfg(target_vendor = "apple")]
    // SAFETY: this option writes one int, and `size` says that there is room for one.
    let status = unsafe {
        let mut size = size_of::<libc::c_int>() as libc::socklen_t;
        let value = (&raw mut bytes).cast();
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_NWRITE, value, &raw mut size)
    };
    // A system that cannot tell must not keep its caller waiting for ever.
    status != 0 || bytes == 0
}

struct TcpLink {
    stream: TcpStream,
    outbox: Outbox,
    inbox: Inbox,
    /// Becomes the fault once everything that was received has been delivered.
    write_error: Option<Errno>,
    fault: Option<String>,
}

impl TcpLink {
    fn can_write(&self) -> bool {
        self.write_error.is_none() && self.fault.is_none()
    }

    fn receive(&mut self) -> Result<Option<Arrival>, String> {
        loop {
            if let Some(arrival) = self.inbox.next()? {
                return Ok(Some(arrival));
            }
            if self.inbox.free_bytes() == 0 {
                return Ok(None);
            }
            if !self.inbox.read(&self.stream)? {
                return self.write_error.map_or(Ok(None), |e| Err(failed(e)));
            }
        }
    }
}

impl Link for TcpLink {
    fn reserve(&mut self, len: usize) -> Option<NonNull<u8>> {
        let fits = len <= MAX_MESSAGE_BYTES && self.outbox.end + frame_bytes(len) <= OUTBOX_BYTES;
        NonNull::new(self.outbox.slot()).filter(|_| fits && self.can_write())
    }

    unsafe fn send(&mut self, header: &RawHeader, payload: Payload) {
        // SAFETY: the caller has reserved the room, and vouches for the payload.
        if let Err(errno) = unsafe { self.outbox.send(&self.stream, header, payload) } {
            self.write_error = Some(errno);
        }
    }

    fn poll_into(&mut self, place: &mut Arrival) -> bool {
        if self.fault.is_some() {
            return false;
        }
        match self.receive() {
            Ok(Some(arrival)) => {
                *place = arrival;
                return true;
            }
            Ok(None) => self.flush(),
            Err(fault) => self.fault = Some(fault),
        }
        false
    }

    fn release(&mut self) {
        self.inbox.release();
    }

    fn is_nearly_full(&self) -> bool {
        self.inbox.delivered - self.inbox.released > INBOX_BYTES - MAX_FRAME_BYTES
    }

    fn flush(&mut self) {
        if self.can_write() {
            self.write_error = self.outbox.write(&self.stream).err();
        }
    }

    fn backed_up(&self) -> bool {
        self.outbox.end != 0 && self.fault.is_none()
    }

    fn settled(&self) -> bool {
        self.outbox.end == 0 && acknowledged(&self.stream)
    }

    fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }
}
