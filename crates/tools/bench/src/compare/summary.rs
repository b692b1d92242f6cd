//! What a sweep shows, in a few sentences.

use boltmesh_cluster::text::{count, list};
use boltmesh_output::table::figure;

use super::figures::{Cell, Comparison, Measure};
use super::record::Configuration;
use super::statistics::Conclusion;

pub fn sentences(cells: &[Cell<'_>], comparisons: &[Comparison]) -> Vec<String> {
    let mut sentences = Vec::from_iter(tokens(cells));
    for cells in cells.chunk_by(|a, b| a.workload == b.workload) {
        let measures = [Measure::Decode, Measure::FirstToken];
        sentences.extend(
            measures
                .into_iter()
                .filter_map(|measure| leader(cells, comparisons, measure)),
        );
    }
    sentences.extend(noise(comparisons));
    let failed = cells.iter().filter(|cell| cell.failure.is_some());
    let mut failed: Vec<_> = failed.map(|cell| cell.configuration).collect();
    failed.sort();
    failed.dedup();
    if !failed.is_empty() {
        sentences.push(format!(
            "Figures are missing for {}; the reasons are below.",
            list(failed)
        ));
    }
    if sentences.is_empty() {
        sentences.push("Nothing has been measured.".into());
    }
    sentences
}

/// Whether the configurations generate the same tokens, without which their speeds mean little.
fn tokens(cells: &[Cell<'_>]) -> Option<String> {
    let ran = cells.iter().filter(|cell| cell.repeats > 0);
    let checked = ran.clone().filter_map(|cell| Some((cell, cell.tokens?)));
    let differing = checked
        .clone()
        .filter(|(_, tokens)| tokens.same_steps < tokens.checked_steps);
    let differing: Vec<_> = differing
        .map(|(cell, tokens)| {
            let other = match tokens.against == cell.configuration {
                true => "its own first run".into(),
                false => tokens.against.to_string(),
            };
            let step = tokens.same_steps + 1;
            format!(
                "{} departs from {other} at token {step} ({})",
                cell.configuration, cell.workload
            )
        })
        .collect();
    if !differing.is_empty() {
        return Some(format!(
            "The tokens differ: {}. Rounding can tip a close choice, more so in 16 bits; if they \
             differ from the start, suspect the split and try it on a real prompt.",
            differing.join("; ")
        ));
    }
    if ran.clone().any(|cell| cell.tokens.is_none()) {
        return Some(
            "The tokens were not compared, as some samples were taken without them.".into(),
        );
    }
    let mut others = checked.filter(|(cell, tokens)| tokens.against != cell.configuration);
    let steps = count(others.next()?.1.checked_steps, "step");
    Some(format!(
        "All configurations that ran give the same tokens, in the {steps} compared."
    ))
}

/// The best configuration under one workload, and how sure its lead over the others is.
fn leader(cells: &[Cell<'_>], comparisons: &[Comparison], measure: Measure) -> Option<String> {
    let decoding = measure == Measure::Decode;
    let means = cells.iter().filter_map(|cell| {
        let estimate = if decoding {
            cell.decode_tok_s
        } else {
            cell.first_token_s
        };
        Some((cell.configuration, estimate?.mean))
    });
    let sign = if decoding { 1.0 } else { -1.0 };
    let (best, mean) = means.max_by(|a, b| (sign * a.1).total_cmp(&(sign * b.1)))?;
    let workload = cells[0].workload;
    let mut sentence = match decoding {
        true => format!(
            "For {workload}, {best} decoded fastest, at {} tok/s.",
            figure(mean)
        ),
        false => format!(
            "For {workload}, {best} gave the first token soonest, in {} s.",
            figure(mean)
        ),
    };
    let rivals = |conclusions: &[Conclusion]| {
        let rival = |comparison: &Comparison| -> Option<Configuration> {
            let pair = [comparison.of, comparison.against];
            let counts = (comparison.measure, comparison.workload) == (measure, Some(workload))
                && conclusions.contains(&comparison.conclusion)
                && pair.contains(&best);
            pair.into_iter().find(|&other| counts && other != best)
        };
        list(comparisons.iter().filter_map(rival))
    };
    for (lead, names) in [
        ("is real", rivals(&[Conclusion::Faster, Conclusion::Slower])),
        (
            "is too small to measure",
            rivals(&[Conclusion::NoMeasurableDifference]),
        ),
        (
            "may be noise",
            rivals(&[Conclusion::TooNoisy, Conclusion::TooFewRepeats]),
        ),
    ] {
        if !names.is_empty() {
            sentence += &format!(" Its lead over {names} {lead}.");
        }
    }
    Some(sentence)
}

fn noise(comparisons: &[Comparison]) -> Option<String> {
    let noisy = comparisons
        .iter()
        .filter(|comparison| comparison.conclusion == Conclusion::TooNoisy);
    let mut needed: Vec<_> = noisy.map(|comparison| comparison.repeats_needed).collect();
    needed.sort_by_key(|repeats| repeats.unwrap_or(usize::MAX));
    let next = match needed.get(needed.len() / 2)? {
        Some(repeats) => {
            format!("The same command with --repeats {repeats} should settle at least half of them")
        }
        None => "More repeats would hardly help: stop other work on the Macs, or time longer runs"
            .into(),
    };
    Some(format!(
        "Noise hides the answer in {} of {}. {next}.",
        needed.len(),
        count(comparisons.len(), "comparison")
    ))
}
