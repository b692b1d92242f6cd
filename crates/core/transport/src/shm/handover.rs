//! Passes a pair's memory over a Unix socket, to the process that shows the pair's token.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use memmap2::MmapRaw;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};

use super::region;
use crate::tcp::{NO_SIGPIPE, forbid_sigpipe};

/// The random part of a socket's address. Other users of the machine can see it.
pub type Name = [u8; 16];
/// What a peer shows to be given its memory.
pub type Token = [u8; 16];

/// Connections that have not yet spoken. Beyond this the oldest is dropped; a rank calls again.
const MAX_SILENT: usize = 32;
const TIMEOUT: Duration = Duration::from_secs(30);

#[cfg(target_os = "linux")]
fn address(name: Name) -> io::Result<SocketAddr> {
    use std::os::linux::net::SocketAddrExt;
    SocketAddr::from_abstract_name(format!("boltmesh-{:032x}", u128::from_be_bytes(name)))
}

/// Not under `TMPDIR`, which may differ between ranks and be too long for a socket's address.
#[cfg(not(target_os = "linux"))]
fn address(name: Name) -> io::Result<SocketAddr> {
    SocketAddr::from_pathname(format!("/tmp/boltmesh-{:032x}", u128::from_be_bytes(name)))
}

/// Where the peers on this machine collect their memory.
pub struct Counter {
    listener: UnixListener,
    address: SocketAddr,
}

impl Counter {
    pub fn open(name: Name) -> io::Result<Self> {
        let address = address(name)?;
        let listener = UnixListener::bind_addr(&address)?;
        let counter = Self { listener, address };
        counter.listener.set_nonblocking(true)?;
        Ok(counter)
    }

    /// Serves until `stop` is readable. Returns the memory given out for each token.
    pub fn serve(self, tokens: &[Token], stop: &UnixStream) -> io::Result<Vec<Option<MmapRaw>>> {
        let mut regions: Vec<_> = tokens.iter().map(|_| None).collect();
        let mut silent: VecDeque<UnixStream> = VecDeque::new();
        loop {
            let mut watched: Vec<_> = [stop.as_fd(), self.listener.as_fd()]
                .into_iter()
                .chain(silent.iter().map(AsFd::as_fd))
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            retry_on_intr(|| poll(&mut watched, None))?;
            if !watched[0].revents().is_empty() {
                return Ok(regions);
            }
            silent.extend(self.accept()?);
            for mut caller in std::mem::take(&mut silent) {
                // A token is written at once, so it arrives whole.
                let mut shown = Token::default();
                match caller.read(&mut shown) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => silent.push_back(caller),
                    Ok(len) if len == shown.len() => {
                        let same =
                            |t: &Token| u128::from_ne_bytes(*t) == u128::from_ne_bytes(shown);
                        if let Some(index) = tokens.iter().position(same) {
                            let memory = region::create()?;
                            if give(&caller, &memory).is_ok() {
                                regions[index] = Some(region::map(&memory)?);
                            }
                        }
                    }
                    _ => {}
                }
            }
            if silent.len() > MAX_SILENT {
                silent.pop_front();
            }
        }
    }

    fn accept(&self) -> io::Result<Option<UnixStream>> {
        use ErrorKind::{ConnectionAborted, WouldBlock};
        match self.listener.accept() {
            Ok((caller, _)) => {
                let ready = caller.set_nonblocking(true).is_ok() && forbid_sigpipe(&caller).is_ok();
                Ok(ready.then_some(caller))
            }
            Err(error) if matches!(error.kind(), WouldBlock | ConnectionAborted) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        if let Some(path) = self.address.as_pathname() {
            let _ = std::fs::remove_file(path);
        }
    }
}

fn give(caller: &UnixStream, memory: &OwnedFd) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let descriptors = [memory.as_fd()];
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(caller, &[IoSlice::new(&[0])], &mut control, NO_SIGPIPE)?;
    Ok(())
}

/// Collects a pair's memory; `None` if the counter is not on this machine.
pub fn collect(name: Name, token: Token) -> io::Result<Option<MmapRaw>> {
    use ErrorKind::{ConnectionRefused, NotFound};
    let address = address(name)?;
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let error = match UnixStream::connect_addr(&address) {
            Ok(counter) => match ask(&counter, token) {
                Ok(memory) => return region::map(&memory).map(Some),
                Err(error) => error,
            },
            // macOS also refuses when the backlog is full, but then the path exists.
            Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => {
                if !address.as_pathname().is_some_and(|path| path.exists()) {
                    return Ok(None);
                }
                error
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => error,
            Err(error) => return Err(error),
        };
        if Instant::now() >= deadline {
            return Err(error);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn ask(counter: &UnixStream, token: Token) -> io::Result<OwnedFd> {
    #[cfg(target_os = "linux")]
    const FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    const FLAGS: RecvFlags = RecvFlags::empty();

    forbid_sigpipe(counter)?;
    counter.set_read_timeout(Some(TIMEOUT))?;
    retry_on_intr(|| net::send(counter, &token, NO_SIGPIPE))?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let mut buffers = [IoSliceMut::new(&mut byte)];
    retry_on_intr(|| net::recvmsg(counter, &mut buffers, &mut control, FLAGS))?;
    let memory = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let memory = memory.ok_or_else(|| io::Error::other("no descriptor arrived"))?;
    fcntl_setfd(&memory, FdFlags::CLOEXEC)?;
    Ok(memory)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::shm::random;

    #[test]
    fn only_the_token_gets_the_memory_however_many_strays_call() {
        let (name, token) = (random().unwrap(), random().unwrap());
        let counter = Counter::open(name).unwrap();
        let (stop, stopped) = UnixStream::pair().unwrap();
        let server = std::thread::spawn(move || counter.serve(&[[1; 16], token], &stopped));
        let call = || UnixStream::connect_addr(&address(name).unwrap()).unwrap();

        let _silent: Vec<_> = (0..2 * MAX_SILENT).map(|_| call()).collect();
        call().write_all(b"GET /").unwrap();
        assert!(ask(&call(), [2; 16]).is_err());
        assert!(collect(name, token).unwrap().is_some());

        drop(stop);
        let regions = server.join().unwrap().unwrap();
        assert!(regions[0].is_none() && regions[1].is_some());
        assert!(collect(name, token).unwrap().is_none());
    }
}
