//! What a kind of link charges for a message.

/// The cost model's view of a link. All ranks of a group must use the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Costs {
    /// From a byte's leaving one rank to its arrival at the next.
    pub latency_ns: u64,
    /// What one cable carries each way. 1,000 is 1 GB/s.
    pub bandwidth_bytes_per_us: u64,
    /// What each request adds to a cable's time.
    pub request_ns: u64,
    /// A message travels as one header frame and whole frames of this size. 0: there are no
    /// frames, and a message is one request.
    pub frame_bytes: u64,
    /// Multiples of this go as one request each, and the rest as one request a frame.
    pub bulk_bytes: u64,
    /// What a rank reads or writes while copying and adding.
    pub memory_bytes_per_us: u64,
    /// The longest segment. Shorter ones are used where they are faster.
    pub segment_bytes: usize,
    /// How many rounds, for each cable of a pair, a stage would like to run behind the one before.
    pub lag_rounds: u64,
}

impl Costs {
    /// A Thunderbolt 5 cable, fitted to what users of Apple's driver have published: 8.9 GB/s,
    /// 4.6 µs for one frame, and 45.8 Gb/s in single frames. The memory figure is an estimate.
    pub const CABLE: Self = Self {
        latency_ns: 3_900,
        bandwidth_bytes_per_us: 8_900,
        request_ns: 250,
        frame_bytes: 4 << 10,
        bulk_bytes: 64 << 10,
        memory_bytes_per_us: 150_000,
        segment_bytes: 256 << 10,
        lag_rounds: 2,
    };

    /// Shared memory, where copying is the cost. Estimates.
    pub const SHARED_MEMORY: Self = Self {
        latency_ns: 500,
        bandwidth_bytes_per_us: 100_000,
        request_ns: 100,
        frame_bytes: 0,
        bulk_bytes: 0,
        memory_bytes_per_us: 20_000,
        segment_bytes: 64 << 10,
        lag_rounds: 1,
    };

    /// TCP, where the system calls are the cost. Fitted on loopback.
    pub const TCP: Self = Self {
        latency_ns: 10_000,
        bandwidth_bytes_per_us: 10_000,
        request_ns: 15_000,
        frame_bytes: 0,
        bulk_bytes: 0,
        memory_bytes_per_us: 10_000,
        segment_bytes: 256 << 10,
        lag_rounds: 1,
    };

    /// TCP within one machine. The cores move the bytes themselves, so sending ahead overlaps
    /// nothing, and only pushes data out of the cache.
    pub const LOOPBACK: Self = Self {
        lag_rounds: 0,
        ..Self::TCP
    };

    /// What a cable carries for a message, with its header and padding.
    pub(crate) fn wire_bytes(&self, payload_bytes: u64) -> u64 {
        payload_bytes.next_multiple_of(self.frame_bytes.max(1)) + self.frame_bytes
    }

    /// The time for `bytes` to leave over one cable.
    pub(crate) fn wire_ns(&self, bytes: u64) -> u64 {
        bytes * 1000 / self.bandwidth_bytes_per_us.max(1)
    }

    /// How long a message occupies a cable.
    pub(crate) fn message_ns(&self, payload_bytes: u64) -> u64 {
        let mut requests = 1;
        if self.frame_bytes > 0 {
            let bulk_bytes = self.bulk_bytes.max(self.frame_bytes);
            requests += payload_bytes / bulk_bytes;
            requests += (payload_bytes % bulk_bytes).div_ceil(self.frame_bytes);
        }
        self.wire_ns(self.wire_bytes(payload_bytes)) + requests * self.request_ns
    }

    /// The time to read or write `bytes`.
    pub(crate) fn memory_ns(&self, bytes: u64) -> u64 {
        bytes * 1000 / self.memory_bytes_per_us.max(1)
    }
}
