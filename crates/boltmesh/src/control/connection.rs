//! Addressed frames over one TCP connection, without ever blocking.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;

use boltmesh_bootstrap::Wire;
use boltmesh_engine::limits::MAX_CONTROL_BYTES;

use crate::process::Unshared;

/// The sender and the receiver, which begin each frame.
const ADDRESS_BYTES: usize = 2;
/// One call stops reading after this much, so that a busy peer cannot starve the others.
const READ_BYTES: usize = 1 << 20;

pub(super) struct Frame {
    pub from: usize,
    pub to: usize,
    pub body: Vec<u8>,
}

pub(super) struct Connection {
    _unshared: Unshared,
    pub wire: Wire,
    hung_up: bool,
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        Ok(Self {
            _unshared: Unshared::new(stream.as_raw_fd()),
            wire: Wire::connected(stream)?,
            hung_up: false,
        })
    }

    pub fn queue(&mut self, from: usize, to: usize, body: &[u8]) {
        if !self.hung_up {
            self.wire.queue_frame(&[&[from as u8, to as u8], body]);
        }
    }

    /// Writes what the kernel takes. A broken connection shows when it is read, after its last frames.
    pub fn flush(&mut self) {
        self.wire.flush();
        if self.wire.write_error().is_some_and(is_network_fault) {
            // Frames are lost, so reading must end too. It fails only if that has happened already.
            let _ = self.wire.stream().shutdown(Shutdown::Both);
        }
    }

    /// Ends our direction, if all has been written.
    pub fn hang_up(&mut self) {
        if self.wire.flush() && !std::mem::replace(&mut self.hung_up, true) {
            // It fails only on a connection that has ended already.
            let _ = self.wire.stream().shutdown(Shutdown::Write);
        }
    }

    /// Adds the frames that have arrived. An error ends the connection.
    pub fn read(&mut self, frames: &mut Vec<Frame>) -> io::Result<()> {
        let mut bytes = 0;
        while bytes < READ_BYTES
            && let Some(frame) = self.wire.take_frame(ADDRESS_BYTES + MAX_CONTROL_BYTES)?
        {
            bytes += frame.len();
            let (&[from, to], body) = frame.split_first_chunk().ok_or(ErrorKind::InvalidData)?;
            let (from, to, body) = (from.into(), to.into(), body.to_vec());
            frames.push(Frame { from, to, body });
        }
        Ok(())
    }
}

/// A connection times out in a long outage, and macOS ends it at once when its address goes.
pub(super) fn is_network_fault(error: &io::Error) -> bool {
    use ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
    let kinds = [
        AddrNotAvailable,
        HostUnreachable,
        NetworkDown,
        NetworkUnreachable,
        TimedOut,
    ];
    let codes = [libc::EHOSTDOWN, libc::ECONNABORTED].map(Some);
    kinds.contains(&error.kind()) || codes.contains(&error.raw_os_error())
}
