//! Length-prefixed frames on a socket that never blocks, for the bootstrap and the control plane.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use serde::{Serialize, de::DeserializeOwned};

use crate::message::{MAX_NOTICE_BYTES, encode};

/// It reads no byte beyond what is asked for, so the stream can be handed on between frames.
pub struct Wire {
    stream: TcpStream,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
    may_be_connecting: bool,
    /// Reported only when reading ends, because the peer's last words may say why it left.
    write_error: Option<io::Error>,
}

impl Wire {
    /// On a stream that is connected.
    pub fn connected(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            inbox: Vec::new(),
            outbox: VecDeque::new(),
            may_be_connecting: false,
            write_error: None,
        })
    }

    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let mut wire = Self::connected(stream)?;
        wire.may_be_connecting = true;
        Ok(wire)
    }

    /// On macOS a socket that is still connecting says `NotConnected`, and one that is short of
    /// buffers for the moment says `NOBUFS`.
    fn is_passing(&self, error: &io::Error) -> bool {
        matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
            || self.may_be_connecting && error.kind() == ErrorKind::NotConnected
            || Errno::from_io_error(error) == Some(Errno::NOBUFS)
    }

    /// The socket.
    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Why frames were dropped, until reading reports it.
    pub fn write_error(&self) -> Option<&io::Error> {
        self.write_error.as_ref()
    }

    /// The stream, blocking again, with everything written to it.
    pub(crate) fn into_stream(mut self) -> io::Result<TcpStream> {
        self.stream.set_nonblocking(false)?;
        if !self.outbox.is_empty() {
            self.stream.set_write_timeout(Some(crate::REPLY_TIMEOUT))?;
            self.stream.write_all(self.outbox.make_contiguous())?;
            self.stream.set_write_timeout(None)?;
        }
        Ok(self.stream)
    }

    pub(crate) fn put(&mut self, bytes: &[u8]) {
        self.outbox.extend(bytes);
        self.flush();
    }

    /// Adds one frame, made of these parts, to what is to be written.
    pub fn queue_frame(&mut self, parts: &[&[u8]]) {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        self.outbox.extend((len as u32).to_le_bytes());
        parts.iter().for_each(|&part| self.outbox.extend(part));
    }

    pub(crate) fn put_frame(&mut self, body: &[u8]) {
        self.queue_frame(&[body]);
        self.flush();
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) {
        self.put_frame(&encode(message));
    }

    /// Writes what the socket takes, and returns whether nothing is left.
    pub fn flush(&mut self) -> bool {
        while !self.outbox.is_empty() {
            match self.stream.write(self.outbox.as_slices().0) {
                Ok(len) => drop(self.outbox.drain(..len)),
                Err(error) if self.is_passing(&error) => return false,
                Err(error) => {
                    self.outbox.clear();
                    self.write_error.get_or_insert(error);
                }
            }
        }
        true
    }

    /// The next `len` bytes once they have come, without consuming them.
    pub(crate) fn peek(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        self.flush();
        let mut wanted = (&self.stream).take(len.saturating_sub(self.inbox.len()) as u64);
        let ended = match wanted.read_to_end(&mut self.inbox) {
            Ok(_) if self.inbox.len() >= len => return Ok(Some(&self.inbox[..len])),
            Ok(_) => io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed"),
            Err(error) if self.is_passing(&error) && self.write_error.is_none() => return Ok(None),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Err(error),
            Err(error) => error,
        };
        Err(self.write_error.take().unwrap_or(ended))
    }

    pub(crate) fn take(&mut self, len: usize) -> io::Result<Option<Vec<u8>>> {
        let whole = self.peek(len)?.is_some();
        Ok(whole.then(|| self.inbox.drain(..len).collect()))
    }

    /// The next frame once it has come. A longer one than `max_bytes` is an error.
    pub fn take_frame(&mut self, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
        let Some(&[a, b, c, d]) = self.peek(4)? else {
            return Ok(None);
        };
        let len = u32::from_le_bytes([a, b, c, d]) as usize;
        if len > max_bytes {
            return Err(malformed());
        }
        Ok(self.take(4 + len)?.map(|mut frame| frame.split_off(4)))
    }

    pub(crate) fn recv<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let frame = self.take_frame(MAX_NOTICE_BYTES)?;
        frame.map(|frame| decode(&frame)).transpose()
    }

    /// What to wait for before reading again.
    pub fn interest(&self) -> PollFd<'_> {
        let mut flags = PollFlags::IN;
        flags.set(PollFlags::OUT, !self.outbox.is_empty());
        PollFd::new(&self.stream, flags)
    }
}

pub fn malformed() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a malformed message came")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|_| malformed())
}

/// Sleeps until a socket is ready or the deadline comes. It may wake early.
pub fn wait(mut sockets: Vec<PollFd<'_>>, deadline: Option<Instant>) {
    // macOS counts the time-out in an int of milliseconds.
    let hour = std::time::Duration::from_secs(3600);
    let left = deadline.map(|at| at.saturating_duration_since(Instant::now()).min(hour));
    let timeout = left.and_then(|left| Timespec::try_from(left).ok());
    if poll(&mut sockets, timeout.as_ref()).is_err() {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

#[test]
fn frames_survive_any_cut_and_only_lasting_errors_end_a_connection() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let bytes = b"\x02\0\0\0hi\0\0\0\0\xff\xff\xff\xff";
    for cut in 0..10 {
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut wire = Wire::connected(listener.accept().unwrap().0).unwrap();
        sender.write_all(&bytes[..cut]).unwrap();
        let mut frames = Vec::from_iter(std::iter::from_fn(|| wire.take_frame(2).unwrap()));
        sender.write_all(&bytes[cut..]).unwrap();
        while frames.len() < 2 {
            frames.extend(wire.take_frame(2).unwrap());
        }
        assert!(frames == [&b"hi"[..], b""] && wire.inbox.is_empty());
        let error = std::iter::repeat_with(|| wire.take_frame(2)).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::InvalidData);
        let errors = [Errno::AGAIN, Errno::NOBUFS, Errno::PIPE, Errno::NOTCONN];
        let passing = errors.map(|errno| wire.is_passing(&errno.into()));
        assert_eq!(passing, [true, true, false, false]);
    }
}
