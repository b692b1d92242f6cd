//! `boltmesh plan`.

mod commands;
mod macs;
mod others;
mod report;

use std::path::PathBuf;

use anyhow::{Context, Result};
use boltmesh_hub::checkpoint::Checkpoint;
use boltmesh_hub::read;
use boltmesh_launch::split::tokens;
use boltmesh_output::{print, usage};
use boltmesh_sizing::{FastSync, Job, Measured, Model, Plan, Precision};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;

use self::macs::{MacArgs, Macs};

/// What mlx-lm's commands use unless told otherwise.
const DEFAULT_PREFILL_STEP: u64 = 2048;

/// Say what fits on some Macs, how fast it should run, and how to run it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  boltmesh plan --model config.json --bits 4 --nodes 2 --chip m3-ultra --memory 512
  boltmesh plan --model models/Qwen3-235B-8bit --chip m3-ultra,m4-pro --memory 256,64
  boltmesh plan --model mlx-community/Qwen3-32B-4bit --hostfile hosts.json --measured trace.json")]
pub struct Args {
    /// A config.json, a model's folder, or a Hugging Face name
    #[arg(long, value_name = "FILE|FOLDER|NAME")]
    model: String,
    /// Bits for each weight [default: as the checkpoint has them]
    #[arg(long, value_parser = one_of(&["2", "3", "4", "5", "6", "8", "16", "32"]))]
    bits: Option<u64>,
    /// Weights that share a scale [default: the checkpoint's, or 64]
    #[arg(long, value_name = "N", requires = "bits", value_parser = one_of(&["32", "64", "128"]))]
    group_size: Option<u64>,
    /// Tokens in each sequence, prompt and answer together, such as 8000 or 32k
    #[arg(long, value_name = "TOKENS", default_value_t = 4096, value_parser = tokens)]
    context: u64,
    /// Sequences decoded together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=1 << 16))]
    batch: u64,
    /// Prompt tokens read in one step, as in mlx-lm
    #[arg(long, value_name = "TOKENS", default_value_t = DEFAULT_PREFILL_STEP, value_parser = value_parser!(u64).range(1..=1 << 20))]
    prefill_step_size: u64,
    /// When MLX uses its fast fence, as for run [default: decode for a tensor split over cables, or else off]
    #[arg(long, value_name = "WHEN")]
    fast_sync: Option<FastSync>,
    /// Narrow the ranges with what `bench --json` or `trace --json` printed
    #[arg(long, value_name = "FILE")]
    measured: Option<PathBuf>,
    /// What one collective costs on these Macs, MLX's hand-off included
    #[arg(long, value_name = "MICROSECONDS", conflicts_with = "measured", value_parser = between(0.1, 1e6))]
    collective_us: Option<f64>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    macs: MacArgs,
}

fn one_of(numbers: &'static [&'static str]) -> impl TypedValueParser<Value = u64> {
    PossibleValuesParser::new(numbers).try_map(|text| text.parse())
}

fn between(low: f64, high: f64) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text
            .trim()
            .parse()
            .ok()
            .filter(|number| (low..=high).contains(number));
        number.ok_or(format!("give a number from {low} to {high}"))
    }
}

/// The question and its answer.
struct Advice {
    checkpoint: Checkpoint,
    precision: Option<Precision>,
    model: Model,
    macs: Macs,
    job: Job,
    measured: Option<Measured>,
    plan: Plan,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if self.group_size.is_some() && self.bits > Some(8) {
            return Err(usage("--group-size is for 8 bits or fewer"));
        }
        let macs = self.macs.resolve()?;
        let checkpoint = Checkpoint::find(&self.model)?;
        let precision = self.bits.map(|bits| Precision {
            bits,
            group: self.group_size,
        });
        let model = checkpoint.model(precision)?;
        let job = Job {
            context: self.context,
            batch: self.batch,
            prefill_step_size: self.prefill_step_size,
            fast_sync: self.fast_sync,
        };
        let measured = match &self.measured {
            Some(path) => Some(Measured::read(&read(path)?).with_context(|| format!("{path:?}"))?),
            None => self
                .collective_us
                .map(|us| Measured::collective(us, macs.cluster.macs.len().max(2))),
        };
        let mut plan = Plan::new(&model, &macs.cluster, &job, measured.as_ref())?;
        plan.notes.splice(0..0, checkpoint.notes.clone());
        let advice = Advice {
            checkpoint,
            precision,
            model,
            macs,
            job,
            measured,
            plan,
        };
        match self.json {
            true => print(format!("{:#}\n", advice.json())),
            false => advice.page().print(),
        }
    }
}
