//! A record's figures and conclusions. Their names are the keys of the JSON report.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::record::{
    Configuration, Failure, Load, Loader, Record, Settings, Timed, Trial, Workload,
};
use super::statistics::{Conclusion, Estimate, repeats_needed};
use super::summary;

#[derive(Serialize)]
pub struct Figures<'a> {
    version: u32,
    pub loader: Loader,
    pub settings: &'a Settings,
    pub machines: &'a BTreeSet<BTreeMap<String, String>>,
    pub summary: Vec<String>,
    pub loading: Vec<Loading>,
    pub cells: Vec<Cell<'a>>,
    pub comparisons: Vec<Comparison>,
}

/// A configuration that was loaded.
#[derive(Serialize)]
pub struct Loading {
    #[serde(flatten)]
    pub configuration: Configuration,
    /// Ranks of the whole cluster.
    pub members: Vec<usize>,
    pub cables: usize,
    /// The warm-up, which may have read the disk or the network.
    pub first_load_s: f64,
    pub load_s: Option<Estimate>,
    /// These two for each rank.
    pub weights_bytes: Vec<u64>,
    pub peak_loading_bytes: Vec<u64>,
    /// What the loader said of the split.
    pub messages: Vec<String>,
}

/// A configuration under a workload.
#[derive(Serialize)]
pub struct Cell<'a> {
    #[serde(flatten)]
    pub configuration: Configuration,
    #[serde(flatten)]
    pub workload: Workload,
    pub repeats: usize,
    pub first_token_s: Option<Estimate>,
    pub prefill_tok_s: Option<Estimate>,
    pub decode_tok_s: Option<Estimate>,
    /// For each rank.
    pub peak_running_bytes: Vec<u64>,
    /// None if it kept no tokens.
    pub tokens: Option<Agreement>,
    /// Why it has fewer repeats than were asked for.
    pub failure: Option<&'a Failure>,
}

/// How far all of a cell's ranks and repeats generate what the first run of its workload did.
#[derive(Clone, Copy, Serialize)]
pub struct Agreement {
    pub against: Configuration,
    pub checked_steps: usize,
    /// Those before the first difference.
    pub same_steps: usize,
}

impl Agreement {
    fn new(record: &Record, configuration: Configuration, workload: Workload) -> Option<Self> {
        let runs = |configuration| {
            let ranks = record
                .trials_of(configuration, workload)
                .flat_map(|trial| &trial.ranks);
            ranks
                .map(|rank| &rank.token_digests)
                .filter(|digests| !digests.is_empty())
        };
        let mut configurations = record.settings.configurations.iter();
        let (against, first) =
            configurations.find_map(|&other| Some((other, runs(other).next()?)))?;
        let same = |run: &Vec<u32>| run.iter().zip(first).take_while(|(a, b)| a == b).count();
        Some(Self {
            against,
            checked_steps: first.len(),
            same_steps: runs(configuration).map(same).min()?,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Load,
    FirstToken,
    Prefill,
    Decode,
}

#[derive(Serialize)]
pub struct Comparison {
    pub measure: Measure,
    /// None for loading.
    pub workload: Option<Workload>,
    pub of: Configuration,
    pub against: Configuration,
    /// Above 1 if `of` is the faster.
    pub speed_ratio: Estimate,
    #[serde(rename = "verdict")]
    pub conclusion: Conclusion,
    /// About how many would settle it, if it is too noisy and a sweep can have so many.
    pub repeats_needed: Option<usize>,
}

impl<'a> Figures<'a> {
    pub fn new(record: &'a Record) -> Self {
        let settings = &record.settings;
        let cells = settings.workloads.iter().flat_map(|&workload| {
            settings
                .configurations
                .iter()
                .map(move |&configuration| Cell::new(record, configuration, workload))
        });
        let (cells, comparisons): (Vec<_>, _) = (cells.collect(), comparisons(record));
        Self {
            version: 1,
            summary: summary::sentences(&cells, &comparisons),
            loader: record.loader,
            settings,
            machines: &record.machines,
            loading: settings
                .configurations
                .iter()
                .filter_map(|&configuration| Loading::new(record, configuration))
                .collect(),
            cells,
            comparisons,
        }
    }

    /// Whether something possible failed, or nothing was measured.
    pub fn has_failed(&self) -> bool {
        let mut failures = self.cells.iter().filter_map(|cell| cell.failure);
        failures.any(|failure| !failure.impossible)
            || self.cells.iter().all(|cell| cell.repeats == 0)
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("plain data") + "\n"
    }
}

/// The slowest rank's.
fn load_s(load: &Load) -> f64 {
    load.ranks
        .iter()
        .map(|rank| rank.seconds)
        .fold(0.0, f64::max)
}

/// One for each repeat: seconds for loading and the first token, and otherwise tokens a second.
fn samples(
    record: &Record,
    configuration: Configuration,
    workload: Workload,
    measure: Measure,
) -> Vec<f64> {
    let each = |tokens: Option<usize>, time: fn(&Timed) -> f64| {
        let slowest = |trial: &Trial| trial.ranks.iter().map(time).fold(0.0, f64::max);
        let in_unit = |seconds: f64| {
            tokens.map_or(seconds, |tokens| (workload.batch * tokens) as f64 / seconds)
        };
        record
            .trials_of(configuration, workload)
            .map(slowest)
            .map(in_unit)
            .collect()
    };
    match measure {
        Measure::Load => record
            .loads_of(configuration)
            .filter(|load| load.round > 0)
            .map(load_s)
            .collect(),
        Measure::FirstToken => each(None, |timed| timed.first_token_s),
        // The step that takes the prompt's last token and gives the first new one is in neither.
        Measure::Prefill => each(Some(workload.prompt_tokens - 1), |timed| timed.prefill_s),
        Measure::Decode => each(Some(record.settings.tokens - 1), |timed| timed.decode_s),
    }
}

/// Each rank's highest.
fn peaks(runs: impl Iterator<Item = Vec<u64>>) -> Vec<u64> {
    let higher = |a: Vec<u64>, b: Vec<u64>| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect();
    runs.reduce(higher).unwrap_or_default()
}

impl Loading {
    fn new(record: &Record, configuration: Configuration) -> Option<Self> {
        let (settings, loads) = (&record.settings, record.loads_of(configuration));
        let first = loads.clone().next()?;
        let members = settings.members(configuration.nodes);
        let ends = members
            .iter()
            .flat_map(|&i| members.iter().map(move |&j| settings.cabling[i][j].len()));
        Some(Self {
            configuration,
            cables: ends.sum::<usize>() / 2,
            members,
            first_load_s: load_s(first),
            messages: first.messages.clone(),
            load_s: Estimate::of(&samples(
                record,
                configuration,
                settings.workloads[0],
                Measure::Load,
            )),
            weights_bytes: first.ranks.iter().map(|rank| rank.weights_bytes).collect(),
            peak_loading_bytes: peaks(
                loads.map(|load| load.ranks.iter().map(|rank| rank.peak_bytes).collect()),
            ),
        })
    }
}

impl<'a> Cell<'a> {
    fn new(record: &'a Record, configuration: Configuration, workload: Workload) -> Self {
        let estimate = |measure| Estimate::of(&samples(record, configuration, workload, measure));
        let trials = || record.trials_of(configuration, workload);
        Self {
            configuration,
            workload,
            repeats: trials().count(),
            first_token_s: estimate(Measure::FirstToken),
            prefill_tok_s: estimate(Measure::Prefill),
            decode_tok_s: estimate(Measure::Decode),
            peak_running_bytes: peaks(
                trials().map(|trial| trial.ranks.iter().map(|rank| rank.peak_bytes).collect()),
            ),
            tokens: Agreement::new(record, configuration, workload),
            failure: record.failure(configuration, workload),
        }
    }
}

/// Each configuration against the first that ran, against the others on as many nodes, and against
/// its own strategy on the next fewer nodes.
fn comparisons(record: &Record) -> Vec<Comparison> {
    let settings = &record.settings;
    let under_load = settings.workloads.iter().flat_map(|&workload| {
        [Measure::FirstToken, Measure::Prefill, Measure::Decode].map(|measure| (measure, workload))
    });
    let mut pairs = Vec::new();
    for (measure, workload) in [(Measure::Load, settings.workloads[0])]
        .into_iter()
        .chain(under_load)
    {
        let sampled = settings.configurations.iter().map(|&configuration| {
            (
                configuration,
                samples(record, configuration, workload, measure),
            )
        });
        let ran: Vec<_> = sampled.filter(|(_, samples)| !samples.is_empty()).collect();
        for (index, of) in ran.iter().enumerate() {
            let earlier = &ran[..index];
            let smaller = earlier
                .iter()
                .rposition(|other| other.0.strategy == of.0.strategy);
            for (place, against) in earlier.iter().enumerate() {
                if place == 0 || against.0.nodes == of.0.nodes || Some(place) == smaller {
                    pairs.push((measure, workload, of.clone(), against.clone()));
                }
            }
        }
    }
    let comparisons = pairs.iter().map(|(measure, workload, of, against)| {
        let (above, below) = match measure {
            Measure::Load | Measure::FirstToken => (&against.1, &of.1),
            Measure::Prefill | Measure::Decode => (&of.1, &against.1),
        };
        let speed_ratio = Estimate::ratio(above, below, pairs.len());
        let conclusion = Conclusion::of(&speed_ratio);
        Comparison {
            measure: *measure,
            workload: (*measure != Measure::Load).then_some(*workload),
            of: of.0,
            against: against.0,
            conclusion,
            repeats_needed: (conclusion == Conclusion::TooNoisy)
                .then(|| repeats_needed(above, below, pairs.len()))
                .flatten(),
            speed_ratio,
        }
    });
    comparisons.collect()
}
