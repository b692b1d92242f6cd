//! Numbered messages whose every byte can be checked.

use std::ptr::NonNull;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use boltmesh_engine::link::{Arrival, Link, MAX_MESSAGE_BYTES, Payload, RawHeader};

pub const TIMEOUT: Duration = Duration::from_secs(60);

pub type End = Box<dyn Link>;
/// Makes a full mesh: for each rank, its links to the others in rank order.
pub type Mesh = fn(usize) -> Vec<Vec<End>>;

pub fn pair(mesh: Mesh) -> (End, End) {
    let mut ends = mesh(2).into_iter().flatten();
    (ends.next().unwrap(), ends.next().unwrap())
}

const STARTS: usize = 65_521;
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; STARTS + MAX_MESSAGE_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// The payload of message `n`, at any alignment.
pub fn bytes(n: usize, len: usize) -> &'static [u8] {
    &NOISE[n * 7919 % STARTS..][..len]
}

pub fn header(n: usize) -> RawHeader {
    let n = n as u64;
    [n, !n, u64::MAX, 0, n.wrapping_mul(0x9e37_79b9_7f4a_7c15)]
}

pub fn payload(start: *const u8, len: usize) -> Payload {
    static IDS: AtomicU64 = AtomicU64::new(1);
    let id = IDS.fetch_add(1, Ordering::Relaxed);
    Payload {
        start,
        len,
        id,
        more: false,
    }
}

/// Where a payload is when it is sent.
#[derive(Clone, Copy)]
pub enum Source {
    Slot,
    Elsewhere,
}

impl Source {
    pub fn by_turns(n: usize) -> Self {
        [Self::Slot, Self::Elsewhere][n % 2]
    }
}

/// Writes message `n` into a slot that was reserved for `len` bytes.
pub fn fill(slot: NonNull<u8>, n: usize, len: usize) -> Payload {
    // SAFETY: the slot is that long.
    unsafe { slot.as_ptr().copy_from(bytes(n, len).as_ptr(), len) };
    payload(slot.as_ptr(), len)
}

/// Sends message `n` if there is room.
pub fn try_send(link: &mut End, n: usize, len: usize, source: Source) -> bool {
    let Some(slot) = link.reserve(len) else {
        return false;
    };
    let payload = match source {
        Source::Slot => fill(slot, n, len),
        Source::Elsewhere => payload(bytes(n, len).as_ptr(), len),
    };
    // SAFETY: the room is reserved and the payload readable.
    unsafe { link.send(&header(n), payload) };
    true
}

/// Checks that an unreleased arrival is message `n`, and that its pieces follow the rules.
pub fn check(arrival: &Arrival, n: usize, len: usize) {
    assert_eq!((arrival.header, arrival.len), (header(n), len));
    let mut rest = bytes(n, len);
    for piece in arrival.pieces {
        assert!(piece.len > 0 || rest.is_empty(), "unused pieces come last");
        // SAFETY: the message is not released.
        let got = unsafe { std::slice::from_raw_parts(piece.start, piece.len) };
        assert!(rest.starts_with(got), "message {n} of {len} bytes differs");
        rest = &rest[piece.len..];
        assert!(rest.is_empty() || piece.len.is_multiple_of(8));
    }
    assert!(rest.is_empty());
}

/// Repeats `step` until it gives a value.
#[track_caller]
pub fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TIMEOUT;
    for tries in 0.. {
        if let Some(value) = step() {
            return value;
        }
        assert!(Instant::now() < deadline, "no progress");
        if tries > 100 {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
    unreachable!()
}

/// Moves along an end that expects no message.
pub fn idle(link: &mut End) {
    assert!(link.poll().is_none(), "a message that was never sent");
    link.flush();
    assert_eq!(link.fault(), None);
}

/// Waits for the next message from `from`.
pub fn receive(from: &mut End, to: &mut End) -> Arrival {
    until(|| {
        to.poll().or_else(|| {
            to.flush();
            idle(from);
            None
        })
    })
}

/// Sends message `n` over an empty link, and checks and releases it.
pub fn pass(from: &mut End, to: &mut End, n: usize, len: usize, source: Source) {
    while_idle(from, to, |from| {
        try_send(from, n, len, source).then_some(())
    });
    check(&receive(from, to), n, len);
    to.release();
}

/// Repeats `step` on one end of an empty link until it gives a value.
pub fn while_idle<T>(
    from: &mut End,
    to: &mut End,
    mut step: impl FnMut(&mut End) -> Option<T>,
) -> T {
    until(|| {
        step(from).or_else(|| {
            idle(to);
            idle(from);
            None
        })
    })
}
