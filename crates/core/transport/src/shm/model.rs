//! The queue under loom, with two cells and two blocks so that both are soon reused.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use boltmesh_engine::link::MAX_MESSAGE_BYTES;
use loom::{cell::UnsafeCell, sync::Arc, thread};

use super::queue::{Body, Consumer, PAYLOAD_BYTES, Producer, Queue, TINY_BYTES, TINY_WORDS};
use super::shared_slots::{SHARED_SLOT_BYTES, SHARED_SLOTS, SharedSlots};

const HALF: usize = MAX_MESSAGE_BYTES / 2;

/// Passes messages of these lengths. One tracked word stands for each half of a block, so loom
/// reports any access to a slot that is not ordered after the one before.
fn pass(lens: &'static [usize]) {
    let mut model = loom::model::Builder::new();
    // Seconds instead of many minutes. `LOOM_MAX_PREEMPTIONS` raises it.
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let halves: HashMap<_, _> = (0..PAYLOAD_BYTES)
            .step_by(HALF)
            .map(|offset| (offset, UnsafeCell::new(0)))
            .collect();
        let shared = Arc::new((Queue::new(), halves));
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            let (queue, halves) = &*theirs;
            let mut producer = Producer::default();
            for (n, &len) in (1..).zip(lens) {
                while !producer.make_room(queue, len).unwrap() {
                    thread::yield_now();
                }
                if len <= TINY_BYTES {
                    producer.push_tiny(queue, &[n; 5], len, &[n; TINY_WORDS]);
                    continue;
                }
                for offset in (producer.slot()..producer.slot() + len).step_by(HALF) {
                    // SAFETY: loom checks that no other access races with this one.
                    halves[&offset].with_mut(|word| unsafe { *word = n });
                }
                producer.push_slot(queue, &[n; 5], len);
            }
        });
        let (queue, halves) = &*shared;
        let mut consumer = Consumer::default();
        for (n, &len) in (1..).zip(lens) {
            let message = loop {
                match consumer.pop(queue).unwrap() {
                    Some(message) => break message,
                    None => thread::yield_now(),
                }
            };
            assert_eq!((message.header, message.len), ([n; 5], len));
            match message.body {
                Body::Tiny(words) => assert_eq!(words[len / 8 - 1].load(Relaxed), n),
                Body::Slot(slot) => {
                    for offset in (slot..slot + len).step_by(HALF) {
                        // SAFETY: as above.
                        assert_eq!(halves[&offset].with(|word| unsafe { *word }), n);
                    }
                }
                Body::SharedSlot(_) => panic!("none was sent"),
            }
            consumer.release(queue);
        }
        sender.join().unwrap();
    });
}

#[test]
fn cells_are_reused() {
    pass(&[8, TINY_BYTES, 16, 8]);
}

#[test]
fn blocks_are_reused() {
    pass(&[MAX_MESSAGE_BYTES; 4]);
}

#[test]
fn sizes_mix() {
    pass(&[HALF, 8, HALF, MAX_MESSAGE_BYTES, HALF]);
}

#[test]
fn shared_slots_change_hands() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(|| {
        let words = [(); SHARED_SLOTS].map(|()| UnsafeCell::new(0));
        let shared = Arc::new(([Queue::new(), Queue::new()], words));
        let end = move |side: usize| {
            let (queues, words) = &*shared;
            let (ours, theirs) = (&queues[side], &queues[1 - side]);
            let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
            let mut shared_slots = SharedSlots::new(side == 0);
            for n in 1..=2 {
                assert_eq!(producer.make_room(ours, 0), Ok(true));
                let shared_slot = shared_slots.next(SHARED_SLOT_BYTES).unwrap();
                // SAFETY: loom checks that no other access races with this one.
                words[usize::from(shared_slot)].with_mut(|word| unsafe { *word = 2 * n + side });
                shared_slots.depart(shared_slot);
                producer.push_shared_slot(ours, &[0; 5], SHARED_SLOT_BYTES, shared_slot);
                let shared_slot = loop {
                    match consumer.pop(theirs).unwrap().map(|message| message.body) {
                        Some(Body::SharedSlot(shared_slot)) => break shared_slot,
                        Some(_) => panic!("only shared slots were sent"),
                        None => thread::yield_now(),
                    }
                };
                let shared_slot = shared_slots.arrive(shared_slot, SHARED_SLOT_BYTES).unwrap();
                // SAFETY: as above.
                let word = words[usize::from(shared_slot)].with(|word| unsafe { *word });
                assert_eq!(word, 2 * n + 1 - side);
                shared_slots.unload(shared_slot);
                consumer.release(theirs);
            }
        };
        let other = end.clone();
        let other = thread::spawn(move || other(1));
        end(0);
        other.join().unwrap();
    });
}
