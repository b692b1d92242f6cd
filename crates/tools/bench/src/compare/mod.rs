//! `boltmesh compare`. A sweep fills a [`Record`]; all reports are made from that alone.

mod figures;
mod markdown;
mod plot;
mod record;
mod statistics;
mod strategy;
mod summary;
mod sweep;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use boltmesh_cluster::text::count;
use boltmesh_cluster::{Diagnostic, MAX_RANKS};
use boltmesh_launch::options::{Cluster, Link, RankOptions, up_to};
use boltmesh_launch::python::Python;
use boltmesh_launch::split::ShareOptions;
use boltmesh_output::{print, tell, usage};
use clap::builder::RangedU64ValueParser;

use self::figures::Figures;
use self::record::{Configuration, Folder, Record, Settings, Workload};
use self::strategy::Strategy;

const EXAMPLES: &str = "Examples:
  boltmesh compare --hostfile hosts.json --model mlx-community/Qwen2.5-32B-Instruct-4bit
  boltmesh compare --hostfile hosts.json --model MODEL --nodes 2,4 --prompt-tokens 128,8192 --batch 1,8
  boltmesh compare --hostfile hosts.json --model MODEL --strategies tensor,2x2,jaccl-tensor
  boltmesh compare -n 2 --model MODEL --strategies tensor,tensor --output noise";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A model's folder or its hub name
    #[arg(long)]
    model: String,
    /// How to split it: single, tensor, pipeline, TxP, or with mlx-lm's own loader stock-tensor, stock-pipeline, jaccl-tensor, jaccl-pipeline; one that is named twice is compared with itself
    #[arg(
        long,
        value_name = "NAME,..",
        value_delimiter = ',',
        default_value = "single,tensor,pipeline"
    )]
    strategies: Vec<Strategy>,
    /// Numbers of ranks to split it over [default: all]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = up_to(MAX_RANKS))]
    nodes: Vec<usize>,
    /// Lengths of the prompt
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "512", value_parser = from_two())]
    prompt_tokens: Vec<usize>,
    /// Numbers of sequences decoded together
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1", value_parser = up_to(4096))]
    batch: Vec<usize>,
    /// Tokens to generate for each sequence
    #[arg(long, value_name = "N", default_value = "64", value_parser = from_two())]
    tokens: usize,
    /// Prompt tokens in each step of prefill
    #[arg(long, value_name = "N", default_value = "2048", value_parser = up_to(1 << 24))]
    prefill_step_size: usize,
    /// Times to load and time each configuration
    #[arg(long, value_name = "N", default_value = "5", value_parser = up_to(statistics::MAX_REPEATS))]
    repeats: usize,
    /// Let mlx-lm run the Python files that come with the model
    #[arg(long)]
    trust_remote_code: bool,
    /// Where the reports go; a sweep that is already there is resumed
    #[arg(long, value_name = "DIR", default_value = "boltmesh-compare")]
    output: PathBuf,
    /// Report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    python: Python,
    #[command(flatten)]
    ranks: RankOptions,
    #[command(flatten)]
    shares: ShareOptions,
}

fn from_two() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(2..=1 << 24)
}

fn distinct(values: &[usize]) -> Vec<usize> {
    let mut values = values.to_vec();
    values.sort_unstable();
    values.dedup();
    values
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut cluster = args.ranks.resolve()?;
    args.shares.apply(&mut cluster)?;
    if source(&cluster) != "rdma"
        && args
            .strategies
            .iter()
            .any(|strategy| strategy.is_on_jaccl())
    {
        return Err(usage(Diagnostic::new(
            "JACCL runs only on Thunderbolt cables",
            "give a --hostfile that names them, or compare stock-tensor and stock-pipeline",
        )));
    }
    let is_local = cluster.hosts.iter().all(Option::is_none);
    if is_local && !Path::new(&args.model).is_dir() && !boltmesh_hub::hub::is_name(&args.model) {
        let cause = format!("there is no folder {:?}", args.model);
        let next = "give a model's folder, or a hub name such as mlx-community/Qwen3-32B-4bit";
        bail!(Diagnostic::new(cause, next));
    }
    let batches = distinct(&args.batch);
    let workloads = distinct(&args.prompt_tokens)
        .into_iter()
        .flat_map(|prompt_tokens| {
            batches.iter().map(move |&batch| Workload {
                prompt_tokens,
                batch,
            })
        });
    let settings = Settings {
        model: args.model,
        configurations: configurations(&args.strategies, &args.nodes, cluster.hosts.len())?,
        workloads: workloads.collect(),
        tokens: args.tokens,
        prefill_step_size: args.prefill_step_size,
        hosts: cluster
            .hosts
            .iter()
            .map(|host| host.as_ref().map_or("localhost", |host| &host.ssh).into())
            .collect(),
        source: source(&cluster).into(),
        cabling: cluster.matrix.rows().to_vec(),
        variables: cluster
            .env
            .iter()
            .filter_map(|(name, value)| {
                let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
                // Others may hold secrets, and reports get published.
                (name.starts_with("MLX_") || name.starts_with("BOLTMESH_"))
                    .then(|| (name.into(), value.into()))
            })
            .collect(),
    };

    let folder = Folder::open(&args.output)?;
    let mut record = folder.resume(settings)?;
    let runner = sweep::Runner {
        cluster: &cluster,
        python: &args.python,
        shares: &args.shares,
        trust_remote_code: args.trust_remote_code,
        folder: &folder,
    };
    let stopped = runner.run(&mut record, args.repeats)?;
    let figures = write_reports(&folder, &record)?;
    if let Some(code) = stopped {
        let cause = format!("interrupted after {}", count(record.trials.len(), "trial"));
        let next = "run the same command to go on";
        tell(format_args!("boltmesh: {}", Diagnostic::new(cause, next)));
        return Ok(code.into());
    }
    print(if args.json {
        figures.json()
    } else {
        markdown::report(&figures, &[])
    })?;
    Ok(u8::from(figures.has_failed()).into())
}

fn configurations(
    strategies: &[Strategy],
    nodes: &[usize],
    ranks: usize,
) -> Result<Vec<Configuration>> {
    let nodes = distinct(if nodes.is_empty() {
        std::slice::from_ref(&ranks)
    } else {
        nodes
    });
    if let Some(many) = nodes.last().filter(|&&many| many > ranks) {
        return Err(usage(format!(
            "--nodes has {many}, but the cluster has {}",
            count(ranks, "rank")
        )));
    }
    let mut found: Vec<Configuration> = Vec::new();
    for &strategy in strategies {
        let splits = nodes.iter().copied().filter(|&nodes| nodes > 1);
        let counts = match strategy.nodes() {
            Some(many) if many > ranks => {
                return Err(usage(format!(
                    "{strategy} needs {many} ranks, but the cluster has {ranks}"
                )));
            }
            Some(nodes) => vec![nodes],
            None => splits.collect(),
        };
        for nodes in counts {
            let copy = found
                .iter()
                .filter(|other| (other.strategy, other.nodes) == (strategy, nodes))
                .count();
            found.push(Configuration {
                strategy,
                nodes,
                copy,
            });
        }
    }
    if found.is_empty() {
        return Err(usage(
            "tensor and pipeline parallelism need two ranks or more",
        ));
    }
    found.sort();
    Ok(found)
}

fn source(cluster: &Cluster) -> &'static str {
    match cluster.link {
        Some(Link::Virtual) => "virtual",
        _ if cluster.matrix.has_cables() => "rdma",
        Some(Link::Tcp) => "tcp",
        _ if cluster.hosts.iter().all(|host| *host == cluster.hosts[0]) => "shm",
        _ => "tcp",
    }
}

fn write_reports<'a>(folder: &Folder, record: &'a Record) -> Result<Figures<'a>> {
    let figures = Figures::new(record);
    let plots = plot::all(&figures);
    for (name, drawing) in &plots {
        folder.write(name, drawing)?;
    }
    let names: Vec<_> = plots.iter().map(|(name, _)| *name).collect();
    folder.write("report.md", &markdown::report(&figures, &names))?;
    folder.write("report.json", &figures.json())?;
    Ok(figures)
}
