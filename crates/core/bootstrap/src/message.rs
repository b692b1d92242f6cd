//! What ranks say to each other. Any change here needs a new wire version.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::BootstrapError;

pub const MAX_TERMS_BYTES: usize = 8 << 10;
/// The most that a caller can make a listener hold before it has proved anything.
pub const MAX_REQUEST_BYTES: usize = 16 << 10;
pub const MAX_NOTICE_BYTES: usize = 128 << 10;
pub const MAX_STATUS_BYTES: usize = 4 << 20;

/// Chosen at random by rank 0, so that no connection can end up in another job.
pub type JobId = [u8; 16];

/// Differs from machine to machine, and from one start of a machine to the next.
pub type BootId = [u8; 16];

/// Who a rank says it is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Claim {
    pub rank: usize,
    pub size: usize,
    pub terms: Vec<(String, String)>,
    pub host: String,
    /// Tells machines of one name apart.
    pub boot: BootId,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lane {
    Control,
    Data,
}

/// What a caller wants. It travels in the handshake.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// To rank 0. The connection becomes the control lane.
    Join {
        claim: Claim,
        listening: SocketAddr,
        /// How much longer this rank waits. Rank 0 gives up first, as it knows who is missing.
        time_left_ms: u64,
    },
    Connect {
        job: JobId,
        from: usize,
        to: usize,
        lane: Lane,
    },
    Refuse(BootstrapError),
    Observe,
}

/// The answer to a request, which ends the handshake.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Welcome(JobId),
    Fault(BootstrapError),
    Status(String),
}

/// From rank 0 to a rank that has joined.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// Call these ranks, and answer with a [`Reached`]. Rank 0 is called where it was found.
    Call(Vec<(usize, Option<SocketAddr>)>),
    /// The last word. For each rank: its host, and who made the connections with it that count.
    /// Then how many ranks are on the receiver's machine.
    Done(Vec<(String, Option<Caller>)>, usize),
    Fault(BootstrapError),
}

/// The ranks that welcomed every call.
pub type Reached = Vec<usize>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Caller {
    You,
    Peer,
}

/// Someone else's text, short and without characters that steer a terminal.
pub fn plain(text: &str, max_chars: usize) -> String {
    let printable = text.chars().filter(|c| !c.is_control());
    printable.take(max_chars).collect()
}

pub fn plain_host(name: &str) -> String {
    plain(name, 255)
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("messages are plain data")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_loses_its_control_characters() {
        assert_eq!(plain_host("stu\x1b[2Jdio\r\n\u{9b}é"), "stu[2Jdioé");
    }

    /// Damaged messages are rejected, or decode to no more than came.
    #[test]
    fn damage_never_panics_or_inflates() {
        fn decodes<T: Serialize + for<'a> Deserialize<'a>>(bytes: &[u8]) -> bool {
            let decoded = postcard::from_bytes::<T>(bytes);
            decoded.is_ok_and(|value| {
                assert!(encode(&value).len() <= bytes.len());
                true
            })
        }
        let listening = "[::1]:9".parse().unwrap();
        let claim = Claim {
            rank: 1,
            size: 2,
            terms: vec![("version".into(), "1".into())],
            host: "a".into(),
            boot: [7; 16],
        };
        let samples = [
            encode(&Request::Join {
                claim,
                listening,
                time_left_ms: 9000,
            }),
            encode(&Reply::Fault(BootstrapError::new(3, "why".into(), "what"))),
            encode(&Notice::Call(vec![(0, None), (1, Some(listening))])),
            encode(&Notice::Done(vec![("a".into(), Some(Caller::You))], 1)),
        ];
        let mut rng = fastrand::Rng::with_seed(7);
        let mut accepted = 0;
        for round in 0..50_000 {
            let mut bytes = samples[round % samples.len()].clone();
            for _ in 0..rng.u8(1..4) {
                let at = rng.usize(..bytes.len());
                match rng.u8(..3) {
                    0 => bytes[at] = rng.u8(..),
                    1 => bytes.truncate(at + 1),
                    _ => drop(bytes.splice(at..at, vec![0xff; rng.usize(..10)])),
                }
            }
            accepted += usize::from(
                decodes::<Request>(&bytes)
                    | decodes::<Reply>(&bytes)
                    | decodes::<Notice>(&bytes)
                    | decodes::<Reached>(&bytes),
            );
        }
        assert!((1000..49_000).contains(&accepted), "{accepted}");
    }
}
