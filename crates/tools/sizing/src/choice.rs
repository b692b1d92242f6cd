//! One way to run a model on some Macs, with all its figures.

use serde::Serialize;

use crate::cluster::Grid;
use crate::measured::Costs;
use crate::shares::Dealer;
use crate::speed::{Constants, Decode, Prefill, Range, Wire};
use crate::{Cluster, FastSync, Fence, Job, Layout, Mac, Memory, Model};

/// How long Metal lets the GPU wait, by most reports.
const WATCHDOG_S: f64 = 5.0;
/// Prefill in smaller steps than this is mostly overhead.
const SMALLEST_STEP: u64 = 16;
/// The tokens for which the loader keeps room unless it is told otherwise.
const LOADERS_CONTEXT: u64 = 4096;

/// How a model is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Strategy {
    /// One Mac holds it all.
    Single,
    /// Every Mac holds a slice of every layer.
    Tensor,
    /// Every Mac holds some whole layers.
    Pipeline,
    /// A pipeline whose stages are tensor groups.
    Grid,
}

/// How likely Metal is to end the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Risk {
    /// The whole range of the wait is within the watchdog's time.
    Low,
    /// The range spans it.
    Possible,
    /// The whole range is beyond it.
    High,
}

/// Metal ends a job whose GPU waits too long for another Mac. Only a tensor group's GPUs wait.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Timeout {
    /// With the command's prefill step: the safe one, or else the job's.
    pub risk: Risk,
    /// The longest wait in prefill, with that step.
    pub wait_s: f64,
    /// The job's step, halved until the risk is low; `None` if it never is.
    pub safe_prefill_step_size: Option<u64>,
}

/// One Mac's part.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Share {
    /// Its position in the cluster.
    pub mac: usize,
    /// Its stage of a pipeline, where 0 has the first layers.
    pub stage: usize,
    /// The layers that it holds, whole or sliced.
    pub layers: usize,
    /// What it must wire.
    #[serde(flatten)]
    pub memory: Memory,
    /// The weights that it reads to decode one token.
    pub read_bytes: u64,
    /// What it may wire.
    pub wired_limit_bytes: u64,
}

/// One way to run the model. Its figures are worked out even if it is not valid or does not fit.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Choice {
    /// How the model is divided.
    pub strategy: Strategy,
    /// The same as `--split` spells it, or `single`.
    pub split: String,
    /// Among how many Macs.
    pub nodes: usize,
    /// In how many stages.
    pub stages: usize,
    /// Whether the loader can divide it so.
    pub valid: bool,
    /// Why not.
    pub reasons: Vec<String>,
    /// Whether every Mac stays within its wired limit.
    pub fits: bool,
    /// Whether it would, with the highest limits that are safe.
    pub fits_with_raised_limit: bool,
    /// Whether the Macs have unequal shares.
    pub uneven: bool,
    /// Each rank's part.
    pub shares: Vec<Share>,
    /// What `run` needs as `--shares`, if the loader would not choose these parts by itself.
    pub run_shares: Option<Vec<u64>>,
    /// What it needs as `--context`, if anything.
    pub run_context: Option<u64>,
    /// What it needs as `--fast-sync`, if the loader would choose otherwise.
    pub run_fast_sync: Option<FastSync>,
    /// What the speeds assume.
    pub fast_sync: FastSync,
    /// The longest context that fits the present limits, up to the model's own.
    pub max_context: u64,
    /// The weights that a token waits for: the largest slice of each block, one after another.
    pub awaited_bytes: u64,
    /// Over the whole batch.
    pub decode_tok_s: Range,
    /// Over the whole batch, with the command's prefill step.
    pub prefill_tok_s: Range,
    /// The risk of Metal's time-out.
    pub timeout: Timeout,
    #[serde(skip)]
    decode: Decode,
}

impl Timeout {
    fn new(layout: &Layout, wire: Wire, job: &Job, collective_us: f64) -> Self {
        let wait_s = |prefill_step_size| {
            Prefill::new(
                layout,
                wire,
                &Job {
                    prefill_step_size,
                    ..*job
                },
                collective_us,
            )
            .wait_s
        };
        let mut steps = std::iter::successors(Some(job.prefill_step_size), |step| {
            Some(step / 2).filter(|&half| half >= SMALLEST_STEP)
        });
        let safe_prefill_step_size = steps.find(|&step| wait_s(step).high < WATCHDOG_S);
        let wait = wait_s(safe_prefill_step_size.unwrap_or(job.prefill_step_size));
        Self {
            risk: match wait {
                Range { high, .. } if high < WATCHDOG_S => Risk::Low,
                Range { low, .. } if low < WATCHDOG_S => Risk::Possible,
                _ => Risk::High,
            },
            wait_s: wait.mid,
            safe_prefill_step_size,
        }
    }
}

impl Choice {
    pub(crate) fn new(
        model: &Model,
        cluster: &Cluster,
        job: &Job,
        costs: &Costs,
        grid: &Grid,
    ) -> Self {
        let (macs, width, stages) = (cluster.macs_of(grid), grid.width, grid.depth());
        let limits = |limit: fn(&Mac) -> u64| macs.iter().map(|mac| limit(mac)).collect::<Vec<_>>();
        let (present, raised) = (
            limits(|mac| mac.wired_limit_bytes),
            limits(Mac::highest_limit_bytes),
        );
        let deal_within = |limits| {
            let dealer = Dealer {
                model,
                macs: &macs,
                width,
                limits,
            };
            dealer.deal(job)
        };
        let mut deal = deal_within(&present);
        let fits = deal.layout.fits(job, &present);
        if !fits {
            deal = deal_within(&raised);
        }
        let layout = &deal.layout;

        let wire = Wire::in_stages(&cluster.graph().induced(&grid.members), width);
        let is_cabled_tensor =
            width > 1 && stages == 1 && cluster.has_rdma(grid.members.iter().copied());
        let usual = match is_cabled_tensor && !model.hangs_with_fast_fence() {
            true => FastSync::Decode,
            false => FastSync::Off,
        };
        let fast_sync = job.fast_sync.filter(|_| macs.len() > 1).unwrap_or(usual);
        let collective_us = |fence| costs.with(fence).among(width, stages);
        let prefill_us = collective_us(fast_sync.in_prefill()).mid;
        let decode = Decode::new(layout, wire, job);
        let memory = layout.memory(job);
        let mut places: Vec<_> = (0..macs.len()).collect();
        places.sort_by_key(|&place| grid.members[place]);
        let share = |&place: &usize| Share {
            mac: grid.members[place],
            stage: place / width,
            layers: layout.stage_of(place).layers.len(),
            memory: memory[place],
            read_bytes: layout.read_bytes(place) as u64,
            wired_limit_bytes: present[place],
        };
        let (strategy, split) = match (width, stages) {
            (1, 1) => (Strategy::Single, "single".into()),
            (_, 1) => (Strategy::Tensor, "tensor".into()),
            (1, _) => (Strategy::Pipeline, "pipeline".into()),
            _ => (Strategy::Grid, format!("{width}x{stages}")),
        };
        let reasons = grid.obstacles(model);
        let timeout = Timeout::new(layout, wire, job, prefill_us);
        let as_commanded = Job {
            prefill_step_size: (timeout.safe_prefill_step_size).unwrap_or(job.prefill_step_size),
            ..*job
        };
        Self {
            strategy,
            split,
            nodes: macs.len(),
            stages,
            valid: reasons.is_empty(),
            reasons,
            fits,
            fits_with_raised_limit: layout.fits(job, &raised),
            uneven: is_uneven(layout),
            shares: places.iter().map(share).collect(),
            run_shares: (deal.given.as_ref())
                .map(|given| places.iter().map(|&place| given[place]).collect()),
            run_context: context_to_give(layout, job),
            run_fast_sync: Some(fast_sync).filter(|&asked| asked != usual),
            fast_sync,
            max_context: layout.longest_context(job, &present),
            awaited_bytes: layout.awaited_bytes() as u64,
            decode_tok_s: decode.tok_s(&Constants::FITTED, collective_us(fast_sync.in_decode())),
            prefill_tok_s: Prefill::new(layout, wire, &as_commanded, prefill_us).tok_s,
            timeout,
            decode,
        }
    }

    /// What it would decode if collectives had these costs.
    pub(crate) fn tok_s(&self, costs: &Costs) -> Range {
        self.tok_s_with(costs, self.fast_sync.in_decode())
    }

    pub(crate) fn tok_s_with(&self, costs: &Costs, fence: Fence) -> Range {
        let cost = costs.with(fence);
        let collective_us = cost.among(self.nodes / self.stages, self.stages);
        self.decode.tok_s(&Constants::FITTED, collective_us)
    }

    /// "one Mac", "tensor parallelism on 4 Macs".
    pub fn name(&self) -> String {
        let (nodes, stages) = (self.nodes, self.stages);
        match self.strategy {
            Strategy::Single => "one Mac".into(),
            Strategy::Tensor => format!("tensor parallelism on {nodes} Macs"),
            Strategy::Pipeline => format!("a pipeline of {nodes} Macs"),
            Strategy::Grid => format!("a pipeline of {stages} stages of {} Macs", nodes / stages),
        }
    }

    pub(crate) fn can_run(&self) -> bool {
        self.valid && self.fits_with_raised_limit
    }

    /// What stands between it and a job that simply runs, the worst first.
    pub(crate) fn drawbacks(&self, cluster: &Cluster) -> [bool; 3] {
        let over_tcp = self.nodes > self.stages
            && !cluster.has_rdma(self.shares.iter().map(|share| share.mac));
        [
            self.timeout.safe_prefill_step_size.is_none(),
            over_tcp,
            // One command on one Mac is less trouble than a second Mac.
            !self.fits && self.nodes > 1,
        ]
    }
}

fn is_uneven(layout: &Layout) -> bool {
    let first = &layout.stages[0];
    layout.stages.iter().any(|stage| {
        let shares = &layout.shares[stage.places.clone()];
        stage.layers.len().abs_diff(first.layers.len()) > 1
            || shares.iter().any(|&share| share != shares[0])
    })
}

/// The context makes no difference to the loader while every cache is smaller than what loading needs.
fn context_to_give(layout: &Layout, job: &Job) -> Option<u64> {
    let job = job.in_one_sequence();
    let longer = Job {
        context: job.context.max(LOADERS_CONTEXT),
        ..job
    };
    let counts = |memory: &Memory| memory.kv_cache_bytes > memory.loading_bytes;
    let matters = layout.macs.len() > 1 && layout.memory(&longer).iter().any(counts);
    (matters && job.context != LOADERS_CONTEXT).then_some(job.context)
}
