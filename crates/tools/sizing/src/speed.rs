//! How long a token takes.
//!
//! Decoding reads weights and cache from memory, launches kernels, and waits for collectives.
//! Prefill multiplies matrices. [`Decode`] counts the work, and [`Constants`] price it.

use boltmesh_schedule::{Collective, Costs, Graph, Shape, lower_bound_ns};
use serde::Serialize;

use crate::model::{Block, Portion, Tensor};
use crate::{Chip, Fence, Job, Layout, Model};

/// The cheapest collective among the speeds that count as the slow fence's: MLX's pull request 3094.
const CHEAPEST_SLOW_US: f64 = 45.0;
/// How much dearer than the fit a collective with the fast fence may be. Few speeds lie behind it.
const FAST_SPREAD: f64 = 2.5;
/// How far one Mac's time may be from the prediction, either way.
pub(crate) const SPREAD: f64 = 1.2;
/// The same for batches and for prefill, where there is little to check against.
const WIDE_SPREAD: f64 = 1.4;
/// A range that spanned every published cost of a collective would tell nobody anything, so its
/// ends are cut at these multiples of the middle, which are just under 2 times apart.
const SLOWEST: f64 = 0.8;
const FASTEST: f64 = 1.59;
/// The fixed costs of a smaller chip against an Ultra's, from mlx-lm's BENCHMARKS.md.
const SMALL_CHIP_OVERHEAD: f64 = 0.6;
/// Experts' products against dense ones, from published prefill rates of Kimi-K2.5 and Qwen3.
const EXPERT_EFFICIENCY: f64 = 0.7;
/// A large all-reduce inside a model against the bound of its cables, from the same.
const WIRE_SLOWDOWN: f64 = 2.0;

/// What is fitted to published decode speeds, by `examples/evaluate`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Constants {
    /// The share of peak memory bandwidth that kernels reach.
    pub bandwidth_share: f64,
    /// The same for reading weights on an M5 Ultra.
    pub m5_ultra_share: f64,
    /// The share of the matrix rate that attention reaches with one query.
    pub attention_share: f64,
    /// Launching one matrix product, and the small kernels around it.
    pub launch_us: f64,
    /// Choosing and combining the experts of a layer.
    pub routing_us: f64,
    /// One collective on two Macs, with MLX's slow fence.
    pub collective_us: f64,
    /// What each doubling of the Macs adds to that.
    pub doubling_us: f64,
    /// One collective on two Macs, with the fast fence. More Macs add in the same proportion.
    pub fast_collective_us: f64,
    /// Passing a token to the next stage of a pipeline.
    pub hand_over_us: f64,
}

impl Constants {
    /// The fit to all the published figures.
    pub const FITTED: Self = Self {
        bandwidth_share: 0.83,
        m5_ultra_share: 0.97,
        attention_share: 0.28,
        launch_us: 10.8,
        routing_us: 34.0,
        collective_us: 215.0,
        doubling_us: 48.0,
        fast_collective_us: 19.0,
        hand_over_us: 1360.0,
    };

    /// The cost of a collective in microseconds, where nobody has measured it.
    pub fn collective(&self, ranks: usize, fence: Fence) -> Range {
        let slow_us = self.collective_us + self.doubling_us * (ranks as f64 / 2.0).log2().max(0.0);
        let fast_us = self.fast_collective_us * slow_us / self.collective_us;
        match fence {
            Fence::Slow => Range {
                low: CHEAPEST_SLOW_US.min(slow_us),
                ..Range::around(slow_us, WIDE_SPREAD)
            },
            Fence::Fast => Range {
                high: fast_us * FAST_SPREAD,
                ..Range::around(fast_us, WIDE_SPREAD)
            },
        }
    }
}

/// A prediction.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Range {
    /// The least to expect.
    pub low: f64,
    /// The best guess.
    pub mid: f64,
    /// The most to expect.
    pub high: f64,
}

impl Range {
    /// From `mid / spread` to `mid * spread`.
    pub(crate) fn around(mid: f64, spread: f64) -> Self {
        Self {
            low: mid / spread,
            mid,
            high: mid * spread,
        }
    }
}

/// What the cables add to the fixed cost of an all-reduce.
#[derive(Clone, Copy, Debug)]
pub struct Wire {
    byte_s: f64,
    /// Where Macs must pass messages on.
    forwarding_s: f64,
}

impl Wire {
    /// `graph` is connected.
    pub fn new(graph: &Graph) -> Self {
        // The bound grows in proportion, so one size gives its slope.
        const SAMPLE_BYTES: u64 = 1 << 30;
        let shape = Shape {
            collective: Collective::AllReduce,
            count: SAMPLE_BYTES,
            element_bytes: 1,
        };
        let bound_s = lower_bound_ns(graph, shape, &Costs::CABLE) as f64 * 1e-9;
        Self {
            byte_s: WIRE_SLOWDOWN * bound_s / SAMPLE_BYTES as f64,
            forwarding_s: graph.diameter().saturating_sub(1) as f64
                * Costs::CABLE.latency_ns as f64
                * 1e-9,
        }
    }

    /// The slowest among stages of `width` consecutive Macs. A stage that its own cables do not
    /// connect uses the others too.
    pub(crate) fn in_stages(graph: &Graph, width: usize) -> Self {
        let places: Vec<_> = (0..graph.ranks()).collect();
        let stages = places.chunks(width).map(|stage| graph.induced(stage));
        let wires =
            stages.map(|stage| Self::new(if stage.is_connected() { &stage } else { graph }));
        (wires.max_by(|a, b| a.byte_s.total_cmp(&b.byte_s))).expect("there is a stage")
    }

    fn time_s(&self, bytes: f64) -> f64 {
        self.forwarding_s + bytes * self.byte_s
    }
}

fn hop_s(bytes: f64) -> f64 {
    bytes / (Costs::CABLE.bandwidth_bytes_per_us as f64 * 1e6)
}

/// The expected bytes read, and the operations for each token, when `tokens` go through a fraction
/// of a matrix.
fn product(tensor: &Tensor, fraction: f64, tokens: f64) -> (f64, f64) {
    let efficiency = if tensor.experts > 1 {
        EXPERT_EFFICIENCY
    } else {
        1.0
    };
    (
        tensor.read_bytes(tokens) * fraction,
        2.0 * tensor.elements() * tensor.active as f64 * fraction / efficiency,
    )
}

/// A part of a decode step, with times at the chip's peak.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Work {
    weights_s: f64,
    /// In place of that, on an M5 Ultra.
    m5_ultra_weights_s: f64,
    /// The arithmetic for all sequences but the first, whose own hides behind the reading.
    batch_s: f64,
    cache_s: f64,
    attention_s: f64,
    launches: f64,
    routings: f64,
}

impl Work {
    fn of_matrices<'a>(
        slices: impl Iterator<Item = (&'a Tensor, f64)>,
        chip: &Chip,
        job: &Job,
    ) -> Self {
        let (mut work, batch) = (Self::default(), job.batch as f64);
        for (tensor, fraction) in slices {
            let (bytes, flop) = product(tensor, fraction, batch);
            let reading_s = bytes / (chip.bandwidth_gb_s * 1e9);
            match chip.name.starts_with("m5-ultra") {
                true => work.m5_ultra_weights_s += reading_s,
                false => work.weights_s += reading_s,
            }
            work.batch_s += flop * (batch - 1.0) / (chip.tflops * 1e12);
            work.launches += overhead(chip);
        }
        work
    }

    fn of_block(
        model: &Model,
        block: &Block,
        portions: &[Portion],
        chip: &Chip,
        job: &Job,
    ) -> Self {
        let (bytes, flop) = Self::mixing(model, block, Portion::first(portions), job.context);
        Self {
            cache_s: job.batch as f64 * bytes / (chip.bandwidth_gb_s * 1e9),
            attention_s: job.batch as f64 * flop / (chip.tflops * 1e12),
            routings: if block.is_routed() {
                overhead(chip)
            } else {
                0.0
            },
            ..Self::of_matrices(block.slices(portions), chip, job)
        }
    }

    /// The bytes and operations with which one token looks at its context.
    fn mixing(model: &Model, block: &Block, portion: Portion, context: u64) -> (f64, f64) {
        let Some(attention) = &block.attention else {
            return (2.0 * block.state_bytes * portion.heads, 0.0);
        };
        let (mut seen, mut elements, mut flop) = (attention.kept(context), 0.0, 0.0);
        if let Some(indexer) = attention.indexer.filter(|indexer| context > indexer.picks) {
            elements += seen * indexer.width as f64;
            flop += seen * 2.0 * (indexer.heads * indexer.width) as f64;
            seen = indexer.picks as f64;
        }
        elements += seen * attention.cached(portion) * attention.passes as f64;
        flop += seen * 2.0 * attention.heads as f64 * portion.heads * attention.decode_width as f64;
        (elements * model.element_bytes, flop)
    }

    /// Of parts that run side by side, the one that the others wait for.
    fn slowest(parts: impl Iterator<Item = Self>) -> Self {
        let time_s = |work: &Self| work.time_s(&Constants::FITTED);
        (parts.max_by(|a, b| time_s(a).total_cmp(&time_s(b)))).unwrap_or_default()
    }

    fn then(self, next: Self) -> Self {
        Self {
            weights_s: self.weights_s + next.weights_s,
            m5_ultra_weights_s: self.m5_ultra_weights_s + next.m5_ultra_weights_s,
            batch_s: self.batch_s + next.batch_s,
            cache_s: self.cache_s + next.cache_s,
            attention_s: self.attention_s + next.attention_s,
            launches: self.launches + next.launches,
            routings: self.routings + next.routings,
        }
    }

    fn time_s(&self, constants: &Constants) -> f64 {
        // Attention's reading and arithmetic overlap, though not fully.
        let attention_s = (self.cache_s / constants.bandwidth_share)
            .hypot(self.attention_s / constants.attention_share);
        let fixed_us = self.launches * constants.launch_us + self.routings * constants.routing_us;
        let weights_s = self.weights_s / constants.bandwidth_share
            + self.m5_ultra_weights_s / constants.m5_ultra_share;
        weights_s + self.batch_s + attention_s + fixed_us * 1e-6
    }
}

fn overhead(chip: &Chip) -> f64 {
    if chip.name.contains("ultra") {
        1.0
    } else {
        SMALL_CHIP_OVERHEAD
    }
}

/// The work of decoding one token of every sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct Decode {
    stages: Vec<Work>,
    /// Every Mac runs its part of the output head, all at the same time.
    head: Work,
    collectives: f64,
    wire_s: f64,
    batch: f64,
}

impl Decode {
    /// `wire` joins the Macs of a stage.
    pub fn new(layout: &Layout, wire: Wire, job: &Job) -> Self {
        let model = layout.model;
        let stages = layout.stages.iter().map(|stage| {
            let blocks =
                stage.blocks.iter().map(|(block, members)| {
                    let macs = layout.macs[stage.places.clone()].iter().zip(members);
                    Work::slowest(macs.map(|(mac, portions)| {
                        Work::of_block(model, block, portions, &mac.chip, job)
                    }))
                });
            blocks.fold(Work::default(), Work::then)
        });
        let heads = layout.macs.iter().enumerate().map(|(place, mac)| {
            let slices = (model.ends.iter()).map(|end| (&end.tensor, layout.rows(end, place)));
            Work::of_matrices(slices, &mac.chip, job)
        });
        let bytes = model.hidden as f64 * model.element_bytes * job.batch as f64;
        Self {
            stages: stages.collect(),
            head: Work::slowest(heads),
            collectives: layout.collectives() as f64,
            wire_s: sums(layout, model.layers.len()) * wire.time_s(bytes)
                + (layout.stages.len() - 1) as f64 * hop_s(bytes),
            batch: job.batch as f64,
        }
    }

    /// Everything but the fixed cost of the collectives.
    pub(crate) fn busy_s(&self, constants: &Constants) -> f64 {
        let parts = self.stages.iter().chain([&self.head]);
        let hand_overs_s = (self.stages.len() - 1) as f64 * constants.hand_over_us * 1e-6;
        parts.map(|work| work.time_s(constants)).sum::<f64>() + hand_overs_s + self.wire_s
    }

    /// Tokens a second over the whole batch, given what a collective costs.
    pub fn tok_s(&self, constants: &Constants, collective_us: Range) -> Range {
        let spread = if self.batch > 1.0 {
            WIDE_SPREAD
        } else {
            SPREAD
        };
        let busy_s = Range::around(self.busy_s(constants), spread);
        let time_s = busy_s.mid + self.collectives * collective_us.mid * 1e-6;
        // The two errors are independent, so they add in squares.
        let error_s = |other_s: f64, each_us: f64| {
            (other_s - busy_s.mid).hypot(self.collectives * (each_us - collective_us.mid) * 1e-6)
        };
        let mid = self.batch / time_s;
        Range {
            low: (self.batch / (time_s + error_s(busy_s.high, collective_us.high)))
                .max(mid * SLOWEST.min(1.0 / spread)),
            mid,
            high: (self.batch / (time_s - error_s(busy_s.low, collective_us.low)))
                .min(mid * FASTEST),
        }
    }
}

/// Reading the prompts.
pub(crate) struct Prefill {
    pub tok_s: Range,
    /// The longest that a GPU waits for another Mac. Stages wait for each other on the CPU.
    pub wait_s: Range,
}

impl Prefill {
    pub fn new(layout: &Layout, wire: Wire, job: &Job, collective_us: f64) -> Self {
        let model = layout.model;
        let context = job.context.max(1);
        let steps = context.div_ceil(job.prefill_step_size) as f64;
        let prompts = job.prompts_at_once() as f64;
        let tokens = context as f64 / steps * prompts;
        let longest = context.min(job.prefill_step_size);
        let bytes = tokens * model.hidden as f64 * model.element_bytes;
        let wire_s = wire.time_s(bytes);
        let (mut through_s, mut slowest_s, mut wait_s) = (0.0, 0.0_f64, 0.0_f64);
        for stage in &layout.stages {
            let times = |tokens, seen| {
                (stage.places.clone()).map(move |place| step_s(layout, place, tokens, seen))
            };
            let sums = sums(layout, stage.layers.len());
            // The average step sees half of the prompt, and the last nearly all of it.
            let average_s = times(tokens, context.div_ceil(2)).fold(0.0, f64::max)
                + sums * (wire_s + collective_us * 1e-6);
            through_s += average_s;
            slowest_s = slowest_s.max(average_s);
            if sums > 0.0 {
                let last = times(longest as f64 * prompts, context - longest / 2);
                let lead_s = last.clone().fold(0.0, f64::max) - last.fold(f64::INFINITY, f64::min);
                wait_s = wait_s.max(wire_s + lead_s / sums);
            }
        }
        // A stage starts its next step while the later ones finish this one.
        let hops_s = (layout.stages.len() - 1) as f64 * hop_s(bytes);
        let total_s = through_s + hops_s + (steps - 1.0) * slowest_s;
        Self {
            tok_s: Range::around(context as f64 * prompts / total_s, WIDE_SPREAD),
            wait_s: Range::around(wait_s, WIDE_SPREAD),
        }
    }
}

/// The all-reduces of whole hidden states in so many layers.
fn sums(layout: &Layout, layers: usize) -> f64 {
    if layout.width() > 1 {
        2.0 * layers as f64
    } else {
        0.0
    }
}

/// One Mac's time for a prefill step of `tokens`, each with `seen` tokens before it.
fn step_s(layout: &Layout, place: usize, tokens: f64, seen: u64) -> f64 {
    let chip = &layout.macs[place].chip;
    let (mut bytes, mut flop) = (0.0, 0.0);
    for (block, portions) in layout.blocks(place) {
        for (tensor, fraction) in block.slices(portions) {
            let (read, each) = product(tensor, fraction, tokens);
            bytes += read;
            flop += each;
        }
        if let Some(attention) = &block.attention {
            // mlx-lm's sparse attention masks scores in prefill, so it still computes them all.
            let index_width = attention
                .indexer
                .map_or(0, |indexer| indexer.heads * indexer.width);
            let heads = attention.heads as f64 * Portion::first(portions).heads;
            let width = heads * attention.prefill_width as f64 + index_width as f64;
            flop += 2.0 * width * attention.kept(seen);
        }
    }
    let reading_s = bytes / (chip.bandwidth_gb_s * 1e9 * Constants::FITTED.bandwidth_share);
    reading_s.hypot(tokens * flop / (chip.tflops * 1e12))
}
