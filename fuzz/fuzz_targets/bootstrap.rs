//! The bootstrap's handshake, frames and messages.
#![no_main]

#[path = "../../crates/core/bootstrap/src/handshake.rs"]
#[allow(dead_code)]
mod handshake;
#[path = "../../crates/core/bootstrap/src/message.rs"]
#[allow(dead_code)]
mod message;
#[path = "../../crates/core/bootstrap/src/wire.rs"]
#[allow(dead_code)]
mod wire;

/// Stands in for the system's random numbers, so that an input repeats.
mod system {
    pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
        Ok([7; N])
    }
}

use boltmesh_bootstrap::BootstrapError;
use handshake::{Answer, Key};
use message::{MAX_REQUEST_BYTES, Notice, Reached, Reply, Request, encode};

const REPLY_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

/// A message is refused, or is no larger than what came.
fn decode<T: serde::Serialize + serde::de::DeserializeOwned>(bytes: &[u8]) {
    if let Ok(message) = wire::decode::<T>(bytes) {
        assert!(encode(&message).len() <= bytes.len());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    decode::<Request>(bytes);
    decode::<Reply>(bytes);
    decode::<Notice>(bytes);
    decode::<Reached>(bytes);
    boltmesh_fuzz::over_tcp(bytes, |stream| {
        let mut wire = wire::Wire::new(stream).unwrap();
        while let Ok(frame) = wire.take_frame(MAX_REQUEST_BYTES) {
            assert!(frame.is_none_or(|frame| frame.len() + 4 <= bytes.len()));
        }
    });
    boltmesh_fuzz::over_tcp(bytes, |stream| {
        let mut answer = Answer::new(wire::Wire::new(stream).unwrap());
        while let Ok(request) = answer.step(Key::new(Some(b"secret"))) {
            assert!(request.is_none(), "a caller got in without the secret");
        }
    });
});
