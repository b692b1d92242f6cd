//! Fits the decode model's constants to measured speeds, and gives its error on each model when
//! that model is left out of the fit.
//!
//!     cargo run -p boltmesh-sizing --example evaluate -- measurements.json
//!
//! The file is a list of [`Row`]s.

#[cfg(test)]
mod apple;

use std::collections::BTreeSet;
use std::error::Error;

use boltmesh_schedule::Graph;
use boltmesh_sizing::speed::{Constants, Decode, Range, Wire};
use boltmesh_sizing::{Chip, Fence, GIB, Job, Layout, Mac, Model, Precision};
use serde::Deserialize;

/// One speed, measured with mlx-lm's own loader at batch 1 on a mesh.
#[derive(Deserialize)]
struct Row {
    /// Rows of one name are left out together.
    model: String,
    /// The path of its config.
    config: String,
    /// None for the checkpoint as its config describes it.
    bits: Option<u64>,
    group_size: Option<u64>,
    /// One for each Mac.
    chips: Vec<String>,
    /// `single`, `tensor` or `pipeline`.
    strategy: String,
    /// Each Mac's layers, in a pipeline with unequal shares.
    layers: Option<Vec<usize>>,
    context: u64,
    fence: Fence,
    decode_tok_s: f64,
}

struct Case {
    row: Row,
    decode: Decode,
}

impl Case {
    fn new(row: Row, config: &[u8]) -> Result<Self, Box<dyn Error>> {
        let group = row.group_size;
        let mut model = Model::read(config, row.bits.map(|bits| Precision { bits, group }))?;
        if model.model_type == "muse_spark" {
            model = model.with_cut_latent_projections();
        }
        let macs = row
            .chips
            .iter()
            .map(|name| Chip::named(name).map(|chip| Mac::new(chip, 512 * GIB)));
        let macs = macs.collect::<Result<Vec<_>, _>>()?;
        let layout = stock_layout(&row, &model, &macs)?;
        let job = Job {
            context: row.context,
            batch: 1,
            prefill_step_size: 2048,
            fast_sync: None,
        };
        Ok(Self {
            decode: Decode::new(&layout, Wire::new(&Graph::mesh(macs.len(), 1)), &job),
            row,
        })
    }

    fn predict(&self, constants: &Constants) -> Range {
        self.decode.tok_s(
            constants,
            constants.collective(self.row.chips.len(), self.row.fence),
        )
    }
}

/// mlx-lm gives equal shares, puts the last layers on rank 0, and seldom splits the output head.
fn stock_layout<'a>(row: &Row, model: &'a Model, macs: &'a [Mac]) -> Result<Layout<'a>, String> {
    let (layers, ranks) = (model.layer_count(), macs.len());
    let even = |rank| layers / ranks + usize::from(rank < layers % ranks);
    let counts = match row.strategy.as_str() {
        "single" | "tensor" => vec![layers],
        "pipeline" => (row.layers.clone()).unwrap_or_else(|| (0..ranks).map(even).collect()),
        other => return Err(format!("{other:?} is no strategy")),
    };
    let mut bounds = vec![0];
    for (stage, count) in counts.iter().rev().enumerate() {
        bounds.push(bounds[stage] + count);
    }
    let layout = Layout::new(
        model,
        macs.iter().rev().collect(),
        &bounds,
        &vec![1.0; ranks],
    );
    let splits_head = ["qwen3_5", "muse_spark"]
        .iter()
        .any(|name| model.model_type.starts_with(name));
    Ok(match row.strategy == "tensor" && splits_head {
        true => layout,
        false => layout.with_whole_tables(),
    })
}

type Knob = fn(&mut Constants) -> &mut f64;

/// Fits in two steps, each from round guesses, so that nothing of a model left out gets in. The
/// speeds with the fast fence are few, and would count for nothing beside the others.
fn fit(cases: &[&Case]) -> Constants {
    let knobs: [Knob; 7] = [
        |c| &mut c.bandwidth_share,
        |c| &mut c.attention_share,
        |c| &mut c.launch_us,
        |c| &mut c.routing_us,
        |c| &mut c.collective_us,
        |c| &mut c.doubling_us,
        |c| &mut c.hand_over_us,
    ];
    let guess = Constants {
        bandwidth_share: 0.8,
        attention_share: 0.5,
        launch_us: 10.0,
        routing_us: 10.0,
        collective_us: 100.0,
        doubling_us: 10.0,
        hand_over_us: 100.0,
        ..Constants::FITTED
    };
    let (slow, fast): (Vec<_>, Vec<_>) =
        cases.iter().partition(|case| case.row.fence == Fence::Slow);
    fit_fast(&fast, descend(&slow, &knobs, guess))
}

/// The second step: what only the speeds with the fast fence show, among them all of the M5 Ultra.
fn fit_fast(cases: &[&Case], others: Constants) -> Constants {
    let guess = Constants {
        m5_ultra_share: 0.8,
        fast_collective_us: 100.0,
        ..others
    };
    let knobs: [Knob; 2] = [|c| &mut c.m5_ultra_share, |c| &mut c.fast_collective_us];
    descend(cases, &knobs, guess)
}

/// Coordinate descent on the absolute error of logarithms, which outliers hardly move.
fn descend(cases: &[&Case], knobs: &[Knob], mut best: Constants) -> Constants {
    let loss = |constants: &Constants| -> f64 {
        cases
            .iter()
            .map(|case| {
                (case.predict(constants).mid / case.row.decode_tok_s)
                    .ln()
                    .hypot(0.03)
            })
            .sum()
    };
    let mut least = loss(&best);
    for round in 0..400 {
        let step = 1.0 + 0.3 * 0.985_f64.powi(round);
        for (knob, factor) in knobs
            .iter()
            .flat_map(|knob| [(knob, step), (knob, 1.0 / step)])
        {
            let mut tried = best;
            *knob(&mut tried) *= factor;
            let tried_loss = loss(&tried);
            if tried_loss < least && tried.bandwidth_share.max(tried.m5_ultra_share) <= 1.0 {
                (best, least) = (tried, tried_loss);
            }
        }
    }
    best
}

fn summarise(name: &str, results: &[(&Row, Range)], keep: impl Fn(&Row) -> bool) {
    let kept: Vec<_> = results.iter().filter(|(row, _)| keep(row)).collect();
    let mut errors: Vec<_> = kept
        .iter()
        .map(|(row, range)| (range.mid / row.decode_tok_s - 1.0).abs() * 100.0)
        .collect();
    errors.sort_by(f64::total_cmp);
    let Some(worst) = errors.last() else { return };
    let inside = kept
        .iter()
        .filter(|(row, range)| (range.low..=range.high).contains(&row.decode_tok_s))
        .count();
    let widest = kept
        .iter()
        .map(|(_, range)| range.high / range.low)
        .fold(0.0, f64::max);
    let median = errors[(kept.len() - 1) / 2].midpoint(errors[kept.len() / 2]);
    println!(
        "{name:32} {:3} figures, error median {median:4.1}% worst {worst:3.0}%, {inside:3} in range, widest {widest:.2}",
        kept.len()
    );
}

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args()
        .nth(1)
        .ok_or("usage: evaluate MEASUREMENTS.json")?;
    let rows: Vec<Row> = serde_json::from_slice(&std::fs::read(path)?)?;
    let cases = rows
        .into_iter()
        .map(|row| {
            let config = std::fs::read(&row.config)?;
            Case::new(row, &config)
        })
        .collect::<Result<Vec<_>, _>>()?;
    println!(
        "fitted to all: {:.3?}",
        fit(&cases.iter().collect::<Vec<_>>())
    );
    let mut results = Vec::new();
    for model in cases
        .iter()
        .map(|case| &case.row.model)
        .collect::<BTreeSet<_>>()
    {
        let (left_out, others): (Vec<_>, Vec<_>) =
            cases.iter().partition(|case| case.row.model == *model);
        let constants = fit(&others);
        results.extend(
            left_out
                .iter()
                .map(|case| (&case.row, case.predict(&constants))),
        );
        summarise(model, &results, |row| row.model == *model);
    }
    for strategy in ["single", "tensor", "pipeline"] {
        summarise(strategy, &results, |row| row.strategy == strategy);
    }
    summarise("fast fence", &results, |row| row.fence == Fence::Fast);
    summarise("all", &results, |_| true);
    for (row, Range { low, high, .. }) in results
        .iter()
        .filter(|(row, range)| !(range.low..=range.high).contains(&row.decode_tok_s))
    {
        println!(
            "missed: {}, {} bits, {} on {}, context {}: {} against {low:.1}-{high:.1}",
            row.model,
            row.bits.map_or("its own".into(), |bits| bits.to_string()),
            row.strategy,
            row.chips.len(),
            row.context,
            row.decode_tok_s
        );
    }
    Ok(())
}
