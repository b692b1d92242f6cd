//! The report for people. Its tables are padded, so it reads in a terminal too.

use boltmesh_cluster::text::{count, list};
use boltmesh_output::byte_size;
use boltmesh_output::table::{Table, figure, markdown_text};

use super::figures::{Cell, Comparison, Figures, Measure};
use super::record::{Loader, Workload};
use super::statistics::{Conclusion, Estimate, MAX_REPEATS};

const METHOD: &str = "Each figure is a geometric mean over fresh jobs, with its 95% confidence interval. Rates count all of a batch.
A conclusion gives the ratio of speeds. Its interval is wider, so that all conclusions together have 95% confidence.";

/// `plots` are files beside the report.
pub fn report(figures: &Figures<'_>, plots: &[&str]) -> String {
    let settings = figures.settings;
    let mut parts = vec![
        format!("# {}\n", markdown_text(&settings.model)),
        format!("{METHOD}\n"),
    ];
    if settings
        .hosts
        .iter()
        .enumerate()
        .any(|(rank, host)| settings.hosts[..rank].contains(host))
    {
        parts.push(
            "Ranks shared a machine, so these figures do not show what more machines would do.\n"
                .into(),
        );
    }
    if figures.loader == Loader::Stock {
        parts.push(
            "This sweep was begun with mlx-lm's own loader, so every split here is stock's.\n"
                .into(),
        );
    }
    let bullet = |sentence: &String| format!("- {}\n", markdown_text(sentence));
    parts.extend([
        "## Summary\n".into(),
        figures.summary.iter().map(bullet).collect(),
    ]);
    for cells in figures.cells.chunk_by(|a, b| a.workload == b.workload) {
        parts.push(format!(
            "## Prompt {}, batch {}\n",
            cells[0].workload.prompt_tokens, cells[0].workload.batch
        ));
        parts.extend([
            speeds(cells),
            failures(cells),
            conclusions(figures, Some(cells[0].workload)),
        ]);
    }
    if !figures.loading.is_empty() {
        parts.extend([
            "## Loading\n".into(),
            loading(figures),
            messages(figures),
            conclusions(figures, None),
        ]);
    }
    parts.extend(
        plots
            .iter()
            .map(|name| format!("![{}]({name})\n", name.trim_end_matches(".svg"))),
    );
    parts.extend(["## Set-up\n".into(), set_up(figures), machines(figures)]);
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn estimate(estimate: Option<Estimate>) -> String {
    let Some(estimate) = estimate else {
        return String::new();
    };
    let interval = estimate
        .interval()
        .map(|(low, high)| format!(" ({} to {})", bounded(low), bounded(high)));
    figure(estimate.mean) + &interval.unwrap_or_default()
}

/// Two repeats can give ends of any size.
fn bounded(end: f64) -> String {
    if (1e-4..1e8).contains(&end) {
        figure(end)
    } else {
        format!("{end:.0e}")
    }
}

/// One size if all ranks have it, and otherwise each rank's.
fn sizes(bytes: &[u64]) -> String {
    let mut sizes: Vec<_> = bytes.iter().map(|&bytes| byte_size(bytes)).collect();
    if sizes.iter().all(|size| *size == sizes[0]) {
        sizes.truncate(1);
    }
    sizes.join(", ")
}

fn speeds(cells: &[Cell<'_>]) -> String {
    let rows = cells.iter().filter(|cell| cell.repeats > 0).map(|cell| {
        [
            ("<configuration", cell.configuration.to_string()),
            ("repeats", cell.repeats.to_string()),
            ("first token, s", estimate(cell.first_token_s)),
            ("prefill, tok/s", estimate(cell.prefill_tok_s)),
            ("decode, tok/s", estimate(cell.decode_tok_s)),
            ("peak memory of a rank", sizes(&cell.peak_running_bytes)),
        ]
    });
    Table::new(rows).markdown()
}

fn failures(cells: &[Cell<'_>]) -> String {
    let line = |cell: &Cell<'_>| {
        let failure = cell.failure?;
        let what = if failure.impossible {
            "is impossible"
        } else {
            "failed"
        };
        Some(format!(
            "- {} {what}: {}\n",
            cell.configuration,
            markdown_text(&failure.reason)
        ))
    };
    cells.iter().filter_map(line).collect()
}

fn conclusions(figures: &Figures<'_>, workload: Option<Workload>) -> String {
    let mut comparisons: Vec<_> = figures
        .comparisons
        .iter()
        .filter(|comparison| comparison.workload == workload)
        .collect();
    comparisons.sort_by_key(|comparison| (comparison.of, comparison.against));
    let row = |comparison: &Comparison| {
        let measure = match comparison.measure {
            Measure::Load => "load",
            Measure::FirstToken => "first token",
            Measure::Prefill => "prefill",
            Measure::Decode => "decode",
        };
        let conclusion = match comparison.conclusion {
            Conclusion::Faster => "faster".into(),
            Conclusion::Slower => "slower".into(),
            Conclusion::NoMeasurableDifference => "no measurable difference".into(),
            Conclusion::TooNoisy => match comparison.repeats_needed {
                Some(repeats) => format!("too noisy; about {repeats} repeats"),
                None => format!("too noisy; over {MAX_REPEATS} repeats"),
            },
            Conclusion::TooFewRepeats => "too few repeats to tell".into(),
        };
        [
            ("<configuration", comparison.of.to_string()),
            ("<against", comparison.against.to_string()),
            ("<in", measure.into()),
            ("speed ratio", estimate(Some(comparison.speed_ratio))),
            ("<conclusion", conclusion),
        ]
    };
    Table::new(comparisons.into_iter().map(row)).markdown()
}

fn loading(figures: &Figures<'_>) -> String {
    let rows = figures.loading.iter().map(|loading| {
        let members: Vec<_> = loading.members.iter().map(usize::to_string).collect();
        [
            ("<configuration", loading.configuration.to_string()),
            ("<ranks", members.join(",")),
            ("cables", loading.cables.to_string()),
            ("first load, s", figure(loading.first_load_s)),
            ("load, s", estimate(loading.load_s)),
            ("weights of a rank", sizes(&loading.weights_bytes)),
            ("peak memory of a rank", sizes(&loading.peak_loading_bytes)),
        ]
    });
    Table::new(rows).markdown()
}

fn messages(figures: &Figures<'_>) -> String {
    let lines = figures.loading.iter().flat_map(|loading| {
        let line =
            |text: &String| format!("- {}: {}\n", loading.configuration, markdown_text(text));
        loading.messages.iter().map(line)
    });
    lines.collect()
}

fn set_up(figures: &Figures<'_>) -> String {
    let settings = figures.settings;
    let pairs =
        (0..settings.hosts.len()).flat_map(|i| (i + 1..settings.hosts.len()).map(move |j| (i, j)));
    let cables = pairs.filter_map(|(i, j)| match settings.cabling[i][j].len() {
        0 => None,
        1 => Some(format!("{i}-{j}")),
        several => Some(format!("{i}-{j} ({several} cables)")),
    });
    let variables = settings
        .variables
        .iter()
        .map(|(name, value)| format!("{name}={value}"));
    let or_none = |text: String| if text.is_empty() { "none".into() } else { text };
    let lines = [
        format!(
            "{} generated; prefill in steps of {}",
            count(settings.tokens, "token"),
            settings.prefill_step_size
        ),
        format!("hosts by rank: {}", settings.hosts.join(", ")),
        format!(
            "link: {}; cables: {}",
            settings.source,
            or_none(list(cables))
        ),
        format!("variables: {}", or_none(list(variables))),
    ];
    lines
        .iter()
        .map(|line| format!("- {}\n", markdown_text(line)))
        .collect()
}

fn machines(figures: &Figures<'_>) -> String {
    let rows = figures.machines.iter().map(|machine| {
        let names = [
            "<host",
            "<chip",
            "<memory",
            "<system",
            "<device",
            "<Python",
            "<MLX",
            "<mlx-lm",
            "<boltmesh",
        ];
        let key = |name: &str| name[1..].to_lowercase().replace('-', "_");
        names.map(|name| (name, machine.get(&key(name)).cloned().unwrap_or_default()))
    });
    Table::new(rows).markdown()
}
