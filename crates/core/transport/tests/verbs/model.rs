//! Queues in memory that panic at any violation of the device's rules, and can lose and damage units.

use std::collections::VecDeque;
use std::slice;
use std::sync::{Arc, Mutex, MutexGuard};

use boltmesh_transport::cable::{
    Arena, Cable, Completed, Depths, FRAME_BYTES, Geometry, Keys, Lane, MAX_CHAIN, Memory, Queues,
    SendPool,
};
use fastrand::Rng;

use crate::messages::End;

/// What befalls units on their way.
#[derive(Clone, Copy, Default)]
pub struct Weather {
    /// The chance that a unit starts a burst of losses, of up to `burst` units.
    pub loss: f64,
    pub burst: usize,
    pub damage: f64,
    /// The chance that a unit is overtaken by the next, as on RoCE.
    pub swap: f64,
    /// Whether units take a random number of polls to arrive.
    pub slow: bool,
}

/// One lane in one direction.
pub struct Path {
    most_bytes: usize,
    depths: Depths,
    /// Addresses and lengths of posted sends, each with a hash of what it held.
    sends: VecDeque<(usize, usize, u64)>,
    receives: VecDeque<(usize, usize)>,
    sends_done: usize,
    receives_done: usize,
    /// How many of the next units are lost.
    pub to_lose: usize,
    /// Which of the next units are lost, lowest bit first.
    pub loss_mask: u64,
    /// Whether a loss runs from the last frame of the next unit to the last frame of the one after.
    pub splices: bool,
    pub send_calls: usize,
    pub units_sent: usize,
    pub frames_sent: usize,
}

pub struct Model {
    /// By sender, then lane.
    pub paths: [[Path; 2]; 2],
    pub weather: Weather,
    /// By end, what the device answers from now on.
    pub errors: [Option<String>; 2],
    pub calls: [usize; 2],
    pub released: [bool; 2],
    rng: Rng,
    memory: Vec<Arc<Memory>>,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<Model>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Model> {
        self.0.lock().unwrap()
    }
}

struct ModelQueues {
    model: Shared,
    side: usize,
}

fn fingerprint(address: usize, bytes: usize) -> u64 {
    // SAFETY: the address was checked to lie in memory that the model keeps alive.
    let words = unsafe { slice::from_raw_parts(address as *const u64, bytes / 8) };
    words.iter().fold(0, |sum, word| sum ^ word)
}

impl Model {
    fn enter(&mut self, side: usize, units: &[*mut u8], unit_bytes: usize) -> Result<(), String> {
        self.calls[side] += 1;
        assert!(units.len() <= MAX_CHAIN);
        for &unit in units {
            let last = unit.wrapping_add(unit_bytes - 1);
            assert!(unit.addr().is_multiple_of(FRAME_BYTES));
            assert!((self.memory.iter()).any(|all| all.contains(unit) && all.contains(last)));
        }
        self.errors[side].clone().map_or(Ok(()), Err)
    }

    fn carry(&mut self) {
        let Self { weather, rng, .. } = self;
        for path in self.paths.iter_mut().flatten() {
            let mut count = path.sends.len();
            if weather.slow {
                count = if rng.bool() { 0 } else { rng.usize(0..=count) };
            }
            for left in (0..count).rev() {
                if left > 0 && rng.f64() < weather.swap {
                    path.sends.swap(0, 1);
                }
                let (from, bytes, posted_as) = path.sends.pop_front().unwrap();
                let changed = fingerprint(from, bytes) != posted_as;
                assert!(!changed, "a send's memory changed before it completed");
                path.sends_done += 1;
                if rng.f64() < weather.loss {
                    path.to_lose = rng.usize(1..=weather.burst.max(1));
                }
                path.to_lose += (path.loss_mask & 1) as usize;
                path.loss_mask >>= 1;
                if path.to_lose > 0 {
                    path.to_lose -= 1;
                    continue;
                }
                let Some((to, _)) = path.receives.pop_front_if(|receive| receive.1 == bytes) else {
                    assert!(weather.swap > 0.0, "a send found no receive of its size");
                    continue;
                };
                // SAFETY: both units lie in memory that the model keeps alive.
                let unit = unsafe {
                    (to as *mut u8).copy_from(from as *const u8, bytes);
                    slice::from_raw_parts_mut(to as *mut u8, bytes)
                };
                if std::mem::take(&mut path.splices) {
                    let (next, last) = (path.sends[0].0 as *const u8, bytes - FRAME_BYTES);
                    // SAFETY: the next send lies in memory that the model keeps alive, and is as long.
                    unsafe {
                        unit[last..]
                            .as_mut_ptr()
                            .copy_from(next.add(last), FRAME_BYTES)
                    };
                    path.to_lose = 1;
                }
                if rng.f64() < weather.damage {
                    // Half of the damage goes where trailers and sentinels are.
                    let within = [0..bytes, 0..bytes, bytes - 160..bytes, 0..136];
                    let within = rng.choice(within).unwrap();
                    unit[rng.usize(within)] ^= 1 << rng.u8(..8);
                }
                path.receives_done += 1;
            }
        }
    }
}

impl Queues for ModelQueues {
    unsafe fn post_sends(
        &mut self,
        lane: Lane,
        unit_bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String> {
        let mut model = self.model.lock();
        assert!(unit_bytes <= model.paths[self.side][lane as usize].most_bytes);
        model.enter(self.side, units, unit_bytes)?;
        let in_order = model.weather.swap == 0.0;
        let path = &mut model.paths[self.side][lane as usize];
        assert!(!units.is_empty());
        for unit in units.iter().map(|unit| unit.expose_provenance()) {
            path.sends
                .push_back((unit, unit_bytes, fingerprint(unit, unit_bytes)));
        }
        path.send_calls += 1;
        path.units_sent += units.len();
        path.frames_sent += units.len() * unit_bytes / FRAME_BYTES;
        assert!(path.sends.len() + path.sends_done <= path.depths.sends);
        let early = path.sends.len() > path.receives.len();
        assert!(!(early && in_order), "a send came before its receive");
        Ok(())
    }

    unsafe fn post_receives(
        &mut self,
        lane: Lane,
        unit_bytes: usize,
        units: &[*mut u8],
    ) -> Result<(), String> {
        let mut model = self.model.lock();
        model.enter(self.side, units, unit_bytes)?;
        let path = &mut model.paths[1 - self.side][lane as usize];
        assert!(!units.is_empty());
        assert!(path.receives.iter().all(|receive| receive.1 == unit_bytes));
        (path.receives).extend(
            units
                .iter()
                .map(|unit| (unit.expose_provenance(), unit_bytes)),
        );
        assert!(path.receives.len() + path.receives_done <= path.depths.receives);
        Ok(())
    }

    fn poll(&mut self) -> Result<Completed, String> {
        let mut model = self.model.lock();
        model.enter(self.side, &[], 0)?;
        model.carry();
        let mut completed = Completed::default();
        for lane in 0..2 {
            completed.sends[lane] = std::mem::take(&mut model.paths[self.side][lane].sends_done);
            completed.receives[lane] =
                std::mem::take(&mut model.paths[1 - self.side][lane].receives_done);
        }
        Ok(completed)
    }

    fn release(&mut self) {
        let mut model = self.model.lock();
        for lane in 0..2 {
            assert!(model.paths[self.side][lane].sends.is_empty());
            assert!(model.paths[1 - self.side][lane].receives.is_empty());
        }
        model.released[self.side] = true;
    }
}

/// Joins two ranks, given their pools.
pub fn join(geometry: Geometry, pools: [&Arc<SendPool>; 2], seed: u64) -> ([End; 2], Shared) {
    let arenas = [(); 2].map(|()| Arc::new(Memory::new(geometry.arena_bytes()).unwrap()));
    let path = |most_bytes, depths: Depths| Path {
        most_bytes,
        depths,
        sends: VecDeque::with_capacity(depths.sends),
        receives: VecDeque::with_capacity(depths.receives),
        sends_done: 0,
        receives_done: 0,
        to_lose: 0,
        loss_mask: 0,
        splices: false,
        send_calls: 0,
        units_sent: 0,
        frames_sent: 0,
    };
    let lanes = |()| {
        let segments = path(geometry.segment_bytes.unwrap_or(0), geometry.segments);
        [path(FRAME_BYTES, geometry.frames), segments]
    };
    let memory = arenas.iter().chain(pools.map(|pool| pool.memory()));
    let model = Shared(Arc::new(Mutex::new(Model {
        paths: [(); 2].map(lanes),
        weather: Weather::default(),
        errors: [None, None],
        calls: [0; 2],
        released: [false; 2],
        rng: Rng::with_seed(seed),
        memory: memory.cloned().collect(),
    })));
    let ends = [0, 1].map(|side| {
        let queues = ModelQueues {
            model: model.clone(),
            side,
        };
        let arena = Arena {
            memory: arenas[side].clone(),
            offset: 0,
        };
        let keys = Keys {
            ours: 2 * seed + side as u64,
            theirs: 2 * seed + 1 - side as u64,
        };
        // SAFETY: the arena is this cable's alone.
        let cable = unsafe { Cable::new(queues, geometry, arena, pools[side].clone(), keys) };
        Box::new(cable.unwrap()) as End
    });
    (ends, model)
}

/// Two ranks with one cable.
pub fn pair(geometry: Geometry, depth: usize, seed: u64) -> ([End; 2], Shared) {
    let pools = [0, 1].map(|side| SendPool::new(1, depth, 2 * seed + side).unwrap());
    join(geometry, pools.each_ref(), seed)
}

/// A full mesh: for each rank, its links to the others in rank order.
pub fn mesh(size: usize, geometry: Geometry, depth: usize) -> Vec<Vec<End>> {
    let pool = |rank| SendPool::new(size - 1, depth, rank as u64).unwrap();
    let pools: Vec<_> = (0..size).map(pool).collect();
    let mut ranks: Vec<Vec<End>> = (0..size).map(|_| Vec::new()).collect();
    for low in 0..size {
        for high in low + 1..size {
            let ([a, b], _) = join(
                geometry,
                [&pools[low], &pools[high]],
                (low * size + high) as u64,
            );
            ranks[low].push(a);
            ranks[high].push(b);
        }
    }
    ranks
}
