//! Runs the jobs of a sweep. Each round starts every configuration afresh, in a rotating order, so
//! that heat and other slow changes fall on all alike, and repeats are independent.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use boltmesh_cluster::jaccl::Compatibility;
use boltmesh_cluster::text::printable;
use boltmesh_launch::launcher;
use boltmesh_launch::options::Cluster;
use boltmesh_launch::python::Python;
use boltmesh_launch::split::{SHARES, SPLIT, ShareOptions, Split};
use boltmesh_output::warn;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use serde_json::json;

use super::record::{
    Configuration, Failure, Folder, Load, Loaded, Loader, Record, Timed, Trial, Workload,
};

const RANK_PROGRAM: &str = include_str!("rank.py");
const MAX_REASON_CHARS: usize = 400;

#[derive(Deserialize)]
struct Report {
    rank: usize,
    #[serde(flatten)]
    news: News,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum News {
    Machine(BTreeMap<String, String>),
    /// A line from the loader.
    Said {
        text: String,
    },
    Loaded(Loaded),
    /// The next workload.
    Timed(Timed),
    Failed(Failure),
}

pub struct Runner<'a> {
    pub cluster: &'a Cluster,
    pub python: &'a Python,
    pub shares: &'a ShareOptions,
    pub trust_remote_code: bool,
    pub folder: &'a Folder,
}

/// One job.
struct Visit {
    configuration: Configuration,
    round: usize,
    workloads: Vec<Workload>,
}

/// The jobs that are still to run, in order. Round 0 only loads: it fills the disk's cache.
fn pending(record: &Record, repeats: usize) -> impl Iterator<Item = Visit> {
    let all = &record.settings.configurations;
    let order = (0..=repeats).flat_map(move |round| {
        (0..all.len()).map(move |turn| (round, all[(round + turn) % all.len()]))
    });
    order.filter_map(move |(round, configuration)| {
        let mut workloads = record.settings.workloads.clone();
        workloads.retain(|&workload| {
            let is_done = record
                .trials_of(configuration, workload)
                .any(|trial| trial.round == round);
            !is_done && record.failure(configuration, workload).is_none()
        });
        let is_warm = round == 0 && record.loads_of(configuration).next().is_some();
        (!is_warm && !workloads.is_empty()).then(|| Visit {
            configuration,
            round,
            workloads: if round == 0 { Vec::new() } else { workloads },
        })
    })
}

fn steps_left(record: &Record, repeats: usize) -> u64 {
    pending(record, repeats)
        .map(|visit| 1 + visit.workloads.len() as u64)
        .sum()
}

impl Runner<'_> {
    /// Returns the exit code if a signal cut the sweep short.
    pub fn run(&self, record: &mut Record, repeats: usize) -> Result<Option<u8>> {
        let stop = launcher::stop_signal()?;
        // It draws only on a terminal.
        let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(
            "{bar:24} {percent:>3}% {elapsed:>4}, {eta} left  {wide_msg}",
        )?);
        bar.enable_steady_tick(Duration::from_secs(1));
        while stop().is_none() {
            bar.set_length(bar.position() + steps_left(record, repeats));
            let Some(visit) = pending(record, repeats).next() else {
                break;
            };
            bar.set_message(match visit.round {
                0 => format!("warm-up: {}", visit.configuration),
                round => format!("round {round} of {repeats}: {}", visit.configuration),
            });
            let failed = self.visit(&visit, record, &bar)?;
            if let Some((workloads, failure)) = failed.filter(|_| stop().is_none()) {
                if !failure.impossible {
                    bar.suspend(|| {
                        warn(format_args!(
                            "{} failed: {}",
                            visit.configuration, failure.reason
                        ))
                    });
                }
                let cells = workloads
                    .into_iter()
                    .map(|workload| (visit.configuration, workload, failure.clone()));
                record.failures.extend(cells);
            }
        }
        bar.finish_and_clear();
        Ok(stop())
    }

    /// Records each result as soon as all ranks have it. Returns the workloads that failed, if any.
    fn visit(
        &self,
        visit: &Visit,
        record: &mut Record,
        bar: &ProgressBar,
    ) -> Result<Option<(Vec<Workload>, Failure)>> {
        let Visit {
            configuration,
            round,
            ..
        } = *visit;
        let (settings, nodes) = (&record.settings, configuration.nodes);
        let strategy = configuration.strategy;
        let split = match record.loader {
            Loader::Boltmesh => strategy.split(),
            Loader::Stock => Split::Stock,
        };
        let request = json!({
            "model": settings.model, "strategy": strategy.kind(), "stock": split == Split::Stock,
            "backend": if strategy.is_on_jaccl() { "jaccl" } else { "any" }, "nodes": nodes, "workloads": visit.workloads,
            "tokens": settings.tokens, "prefill_step_size": settings.prefill_step_size, "trust_remote_code": self.trust_remote_code,
        });
        let members = settings.members(nodes);
        let mut cluster = self.cluster.among(&members)?;
        cluster.env.retain(|(name, _)| name != SPLIT);
        // The program asks for these two itself, so an mlx-lm that our loader does not know still runs.
        if !matches!(split, Split::Tensor | Split::Pipeline) {
            cluster.env.push(split.variable());
        }
        match split {
            Split::Stock => cluster.env.retain(|(name, _)| name != SHARES),
            _ => cluster.env.extend(self.shares.variable_for(members)),
        }
        if strategy.is_on_jaccl()
            && let Err(failure) = hand_to_jaccl(&mut cluster)
        {
            return Ok(Some((settings.workloads.clone(), failure)));
        }
        let mut messages = Vec::new();
        let (mut loads, mut timings) = (vec![None; nodes], vec![Vec::new(); nodes]);
        let (mut is_loaded, mut done, mut failure) = (false, 0, None);
        let mut saved = Ok(());
        let outcome = self.python.run(
            &cluster,
            (RANK_PROGRAM, &request),
            |Report { rank, news }| {
                anyhow::ensure!(rank < nodes, "a report came from rank {rank} of {nodes}");
                match news {
                    News::Machine(mut machine) => {
                        machine.insert("boltmesh".into(), env!("CARGO_PKG_VERSION").into());
                        record.machines.insert(machine);
                    }
                    News::Said { text } => messages.push(printable(&text)),
                    News::Loaded(loaded) => loads[rank] = Some(loaded),
                    News::Timed(timed) => timings[rank].push(timed),
                    News::Failed(mut failed) => {
                        if !failed.impossible && nodes > 1 {
                            failed.reason = format!("rank {rank}: {}", failed.reason);
                        }
                        failure.get_or_insert(failed);
                    }
                }
                if let Some(ranks) = loads
                    .iter()
                    .copied()
                    .collect::<Option<_>>()
                    .filter(|_| !is_loaded)
                {
                    record.loads.push(Load {
                        configuration,
                        round,
                        ranks,
                        messages: std::mem::take(&mut messages),
                    });
                    is_loaded = true;
                } else if let Some(ranks) = timings
                    .iter()
                    .map(|timings| timings.get(done).cloned())
                    .collect()
                    && let Some(&workload) = visit.workloads.get(done)
                {
                    record.trials.push(Trial {
                        configuration,
                        workload,
                        round,
                        ranks,
                    });
                    done += 1;
                } else {
                    return Ok(());
                }
                bar.inc(1);
                saved = self.folder.save(record);
                Ok(())
            },
        )?;
        saved?;
        let failed = match visit.workloads.get(done) {
            _ if !is_loaded => record.settings.workloads.clone(),
            Some(&workload) => vec![workload],
            // Figures from a job that ended badly, as by breaking the device's rules, are suspect.
            None if outcome.code != 0 => record.settings.workloads.clone(),
            None => return Ok(None),
        };
        let mut failure = failure.unwrap_or_else(|| Failure {
            impossible: false,
            reason: outcome
                .cause
                .unwrap_or_else(|| format!("the job ended with code {}", outcome.code)),
        });
        let words: Vec<_> = failure.reason.split_whitespace().collect();
        failure.reason = printable(&words.join(" "))
            .chars()
            .take(MAX_REASON_CHARS)
            .collect();
        Ok(Some((failed, failure)))
    }
}

/// Takes boltmesh out of a job, and tells JACCL which of its two shapes the cables have.
fn hand_to_jaccl(cluster: &mut Cluster) -> Result<(), Failure> {
    let cabling = Compatibility::of(&cluster.matrix);
    if !cabling.mesh && !cabling.ring {
        let reason = "JACCL needs a full mesh of up to 8, or a ring in rank order, \
            with equally many cables between its pairs";
        return Err(Failure {
            impossible: true,
            reason: reason.into(),
        });
    }
    cluster.uses_library = false;
    if !cabling.mesh {
        cluster.env.push(("MLX_JACCL_RING".into(), "1".into()));
    }
    Ok(())
}
