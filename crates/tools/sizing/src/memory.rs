//! The memory that a Mac needs for its part of a model.

use serde::Serialize;

use crate::model::{Block, Portion};
use crate::{FastSync, Layout, Model};

/// MLX's own buffers and compiled kernels.
const RUNTIME_BYTES: f64 = 512e6;
/// The tensors of a token's width that a prefill step has alive at once.
const LIVE_ACTIVATIONS: f64 = 24.0;
/// mlx-lm's server reads this many prompts at a time.
const PROMPTS_AT_ONCE: u64 = 8;

/// What the model is asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Job {
    /// Tokens in each sequence.
    pub context: u64,
    /// Sequences decoded together; at least 1.
    pub batch: u64,
    /// Prompt tokens read in one step; at least 1.
    pub prefill_step_size: u64,
    /// `None` leaves the choice to the loader.
    pub fast_sync: Option<FastSync>,
}

impl Job {
    pub(crate) fn prompts_at_once(&self) -> u64 {
        self.batch.min(PROMPTS_AT_ONCE)
    }

    /// As the loader sees it, which knows of one sequence.
    pub(crate) fn in_one_sequence(&self) -> Self {
        Self {
            context: (self.context * self.batch).clamp(1, 1 << 30),
            batch: 1,
            ..*self
        }
    }
}

/// What one Mac must wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Memory {
    /// Its share of the weights.
    pub weights_bytes: u64,
    /// Its share of the KV cache and of any recurrent state.
    pub kv_cache_bytes: u64,
    /// An estimate of the activations of a prefill step.
    pub working_bytes: u64,
    /// What passes through it while a split model loads, before there is any cache.
    pub loading_bytes: u64,
}

impl Memory {
    /// The weights, and the more of what loading and running add.
    pub fn total_bytes(&self) -> u64 {
        let running = self.kv_cache_bytes.saturating_add(self.working_bytes);
        (self.weights_bytes).saturating_add(running.max(self.loading_bytes))
    }
}

impl Model {
    /// Twice the largest layer or table: the whole, and its slices on their way to other Macs.
    pub(crate) fn loading_bytes(&self) -> f64 {
        let tables = self.ends.iter().filter(|end| end.is_split());
        let layers = (0..self.layers.len()).map(|layer| self.layer_bytes(layer));
        2.0 * (layers.chain(tables.map(|end| end.tensor.bytes))).fold(0.0, f64::max)
    }

    pub(crate) fn cache_bytes(&self, block: &Block, portions: &[Portion], job: &Job) -> f64 {
        let portion = Portion::first(portions);
        let own = block
            .attention
            .iter()
            .filter(|attention| !attention.borrowed);
        let cached = own.map(|attention| {
            // mlx-lm keeps values for the indexer too, though it never reads them.
            let index = attention.indexer.map_or(0, |indexer| 2 * indexer.width);
            (attention.cached(portion) + index as f64) * attention.kept(job.context)
                + attention.summary_elements * job.context as f64
        });
        (cached.sum::<f64>() * self.element_bytes + block.state_bytes * portion.heads)
            * job.batch as f64
    }

    /// For a Mac that has these portions of these blocks.
    pub(crate) fn working_bytes<'a>(
        &self,
        blocks: impl Iterator<Item = (&'a Block, &'a [Portion])>,
        job: &Job,
    ) -> f64 {
        let scores = blocks.filter_map(|(block, portions)| {
            let attention = block.attention.as_ref()?;
            let heads = attention.heads as f64 * Portion::first(portions).heads;
            (attention.holds_scores).then(|| heads * attention.kept(job.context))
        });
        let elements = LIVE_ACTIVATIONS * self.hidden as f64 + scores.fold(0.0, f64::max);
        let tokens = job.context.min(job.prefill_step_size) * job.prompts_at_once();
        RUNTIME_BYTES + tokens as f64 * elements * self.element_bytes
    }
}

impl Layout<'_> {
    /// What each Mac must wire.
    pub(crate) fn memory(&self, job: &Job) -> Vec<Memory> {
        let model = self.model;
        let loading_bytes = match self.macs.len() {
            1 => 0,
            _ => model.loading_bytes() as u64,
        };
        let of = |place| {
            let cache = |(block, portions)| model.cache_bytes(block, portions, job);
            Memory {
                weights_bytes: self.weights_bytes(place).round() as u64,
                kv_cache_bytes: self.blocks(place).map(cache).sum::<f64>().round() as u64,
                working_bytes: model.working_bytes(self.blocks(place), job) as u64,
                loading_bytes,
            }
        };
        (0..self.macs.len()).map(of).collect()
    }

    /// `limits` has one for each Mac.
    pub(crate) fn fits(&self, job: &Job, limits: &[u64]) -> bool {
        let mut needs = self.memory(job).into_iter().zip(limits);
        needs.all(|(memory, &limit)| memory.total_bytes() <= limit)
    }

    /// The longest context, up to the model's own, that stays within every limit.
    pub(crate) fn longest_context(&self, job: &Job, limits: &[u64]) -> u64 {
        let most = self.model.max_context.unwrap_or(u64::MAX).min(1 << 30);
        let (mut fitting, mut beyond) = (0, most + 1);
        while beyond - fitting > 1 {
            let context = fitting.midpoint(beyond);
            match self.fits(&Job { context, ..*job }, limits) {
                true => fitting = context,
                false => beyond = context,
            }
        }
        fitting
    }
}
