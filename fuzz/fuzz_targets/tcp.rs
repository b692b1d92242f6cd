//! The framing of TCP links and of control connections.
#![no_main]

#[path = "../../crates/boltmesh/src/control/connection.rs"]
#[allow(dead_code)]
mod connection;

/// Stands in for the library's care of forked children.
mod process {
    pub struct Unshared;

    impl Unshared {
        pub fn new(_: std::os::fd::RawFd) -> Self {
            Self
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    boltmesh_fuzz::over_tcp(bytes, |stream| {
        let mut link = boltmesh_transport::tcp::link(stream).unwrap();
        let mut total = 0;
        while link.fault().is_none() {
            if let Some(arrival) = link.poll() {
                // SAFETY: it was just polled.
                unsafe { boltmesh_fuzz::inspect(&arrival) };
                total += arrival.len;
                link.release();
            }
        }
        assert!(total <= bytes.len());
    });
    boltmesh_fuzz::over_tcp(bytes, |stream| {
        let mut connection = connection::Connection::new(stream).unwrap();
        let mut frames = Vec::new();
        while connection.read(&mut frames).is_ok() {}
        let total: usize = frames.iter().map(|frame| frame.body.len()).sum();
        assert!(total <= bytes.len());
    });
});
