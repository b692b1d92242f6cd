//! A cable's framing. The peer knows the connection's key, so its lies pass the trailer's hash.
#![no_main]

#[path = "../../crates/core/transport/src/cable/wire.rs"]
#[allow(dead_code)]
mod wire;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use boltmesh_engine::link::{Link, Lossy, MAX_MESSAGE_BYTES, Payload};
use boltmesh_transport::cable::{
    Arena, Cable, Completed, FRAME_BYTES, Geometry, Keys, Lane, Memory, Queues, SendPool,
};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use wire::{Cut, FlowControl, Kind, Mode, Trailer};

const SEGMENT_BYTES: usize = 16 << 10;

#[derive(Default)]
struct State {
    /// By lane, the addresses and lengths of the posted receives.
    posted: [VecDeque<(usize, usize)>; 2],
    completed: Completed,
}

#[derive(Clone, Default)]
struct Device(Arc<Mutex<State>>);

impl Queues for Device {
    unsafe fn post_sends(&mut self, lane: Lane, _: usize, units: &[*mut u8]) -> Result<(), String> {
        self.0.lock().unwrap().completed.sends[lane as usize] += units.len();
        Ok(())
    }

    unsafe fn post_receives(
        &mut self,
        lane: Lane,
        bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String> {
        let posted = &mut self.0.lock().unwrap().posted[lane as usize];
        for unit in units.iter().map(|unit| unit.expose_provenance()) {
            assert!(
                posted.iter().all(|it| it.0 != unit),
                "a receive is posted twice"
            );
            assert!(
                posted.iter().all(|it| it.1 == bytes),
                "receives differ in size"
            );
            posted.push_back((unit, bytes));
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<Completed, String> {
        Ok(std::mem::take(&mut self.0.lock().unwrap().completed))
    }
}

struct Peer {
    device: Device,
    sent: [u64; 2],
    sequence: u64,
    wish: Mode,
}

impl Peer {
    /// Delivers a unit that ends in `word`, if a receive is posted.
    fn deliver(&mut self, lane: usize, word: u64) -> Option<*mut u8> {
        self.sent[lane] += 1;
        let state = &mut *self.device.0.lock().unwrap();
        let (address, bytes) = state.posted[lane].pop_front()?;
        let unit = std::ptr::with_exposed_provenance_mut::<u8>(address);
        state.completed.receives[lane] += 1;
        // SAFETY: the unit is a posted receive of this lane.
        unsafe { unit.add(bytes - 8).cast::<u64>().write(word) };
        Some(unit)
    }

    /// Sends a message, a probe or a notice, any field of which may be false.
    fn send(&mut self, input: &mut Unstructured) -> Result<()> {
        let kind = *input.choose(&[Kind::Message, Kind::Probe, Kind::Notice])?;
        let (len, uses_bulk) = (
            input.int_in_range(0..=MAX_MESSAGE_BYTES)?,
            input.arbitrary()?,
        );
        let packed = self.wish.is_packed() && input.arbitrary()?;
        let len = if packed { len % SEGMENT_BYTES } else { len };
        let cut = match kind {
            _ if packed => Cut::default(),
            Kind::Message => Cut::of(len, SEGMENT_BYTES * usize::from(uses_bulk)),
            _ => Cut::default(),
        };
        let (sentinel, mut digest) = (self.sequence + 1, 0);
        for (lane, count) in [cut.body_frames, cut.segments].into_iter().enumerate() {
            for index in 1..=count {
                let word = if index == count { sentinel } else { 0 };
                self.deliver(lane, word);
                digest = wire::fold(digest, word);
            }
        }
        let frames = if packed {
            self.wish.0.into()
        } else {
            cut.body_frames as u64
        };
        let trailer = Trailer {
            kind,
            urgent: input.arbitrary()?,
            uses_bulk,
            body_frames: about(frames, input)? as u8,
            wish: Mode(about(self.wish.0.into(), input)? as u8),
            place: about(0, input)? as u8,
            len: about(len as u64, input)? as usize,
            header: [0; 5],
            sequence: about(self.sequence, input)?,
            sent: [about(self.sent[0], input)?, about(self.sent[1], input)?],
            flow_control: FlowControl {
                closing: input.arbitrary()?,
                limits: pair(input)?,
                mode: Mode(about(0, input)? as u8),
                to_drain: input.int_in_range(0..=3)?,
                run: pair(input)?,
            },
            sentinel: about(sentinel, input)?,
            digest,
        };
        self.sequence += u64::from(kind != Kind::Notice);
        if let Some(unit) = self.deliver(packed.into(), sentinel) {
            let words = if packed {
                Trailer::of_packed(unit, 0)
            } else {
                Trailer::of_frame(unit)
            };
            // SAFETY: the cable does not look at the unit before its next poll.
            unsafe { trailer.write(words, wire::scramble(0)) };
        }
        Ok(())
    }
}

/// The truth, a number near it, or any number.
fn about(truth: u64, input: &mut Unstructured) -> Result<u64> {
    Ok(match input.arbitrary::<u8>()? {
        ..200 => truth,
        200..240 => truth.wrapping_add_signed(input.arbitrary::<i8>()?.into()),
        _ => input.arbitrary()?,
    })
}

fn pair(input: &mut Unstructured) -> Result<[u64; 2]> {
    Ok([about(0, input)?, about(0, input)?])
}

fn run(input: &mut Unstructured) -> Result<()> {
    thread_local!(static MEMORY: Arc<Memory> = Arc::new(Memory::new(geometry().arena_bytes()).unwrap()));
    let arena = Arena {
        memory: MEMORY.with(Arc::clone),
        offset: 0,
    };
    let (pool, device) = (SendPool::new(1, 1, 0).unwrap(), Device::default());
    let keys = Keys { ours: 1, theirs: 0 };
    // SAFETY: one cable at a time uses the memory.
    let mut cable = unsafe { Cable::new(device.clone(), geometry(), arena, pool, keys) }.unwrap();
    let (mut peer, mut held) = (
        Peer {
            device,
            sent: [0; 2],
            sequence: 0,
            wish: Mode::SEGMENTS,
        },
        0,
    );
    for id in 0..200 {
        match input.bytes(1)?[0] % 18 {
            0..4 => peer.send(input)?,
            4 => (0..input.arbitrary::<u8>()?).for_each(|_| _ = peer.deliver(0, 0)),
            5 => {
                _ = peer.deliver(
                    1,
                    wire::probe_segment_word(about(peer.sent[1], input)?, wire::scramble(0)),
                )
            }
            6 => peer.sent[input.choose_index(2)?] += 1,
            7 if held > 0 => {
                held -= 1;
                cable.release();
            }
            8 => cable.on_ack_range(pair(input)?),
            9 => cable.probe(),
            10 => cable.flush(),
            11 => _ = cable.take_lost(),
            12 => {
                let len = input.int_in_range(0..=MAX_MESSAGE_BYTES)?;
                if let Some(slot) = cable.reserve(len) {
                    // SAFETY: the payload is the slot that was just reserved.
                    unsafe {
                        cable.send(
                            &[0; 5],
                            Payload {
                                start: slot.as_ptr(),
                                len,
                                id,
                                more: false,
                            },
                        )
                    };
                }
            }
            13 => {
                cable.drain();
                let [frames, segments] = pair(input)?;
                cable.fill([frames, segments, about(0, input)?]);
            }
            14 => peer.wish = Mode(input.int_in_range(0..=4)?),
            _ => {
                if let Some(arrival) = cable.poll() {
                    // SAFETY: it was just polled.
                    unsafe { boltmesh_fuzz::inspect(&arrival) };
                    held += 1;
                }
            }
        }
    }
    Ok(())
}

fn geometry() -> Geometry {
    Geometry::for_depth(1, Some(SEGMENT_BYTES))
}

// An error only means that the input has run out.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = run(&mut Unstructured::new(bytes));
});
