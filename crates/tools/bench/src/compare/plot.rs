//! The figures as bars: a row of panels for each workload, and a bar for each configuration.

use boltmesh_cluster::text::{printable, quoted};
use boltmesh_output::chart::{self, Axis, COLOURS, Panel, WIDTH, decimal, line, text};
use boltmesh_output::table::figure;
use svg::node::element::Group;
use svg::{Document, Node};

use super::figures::{Cell, Figures};
use super::record::Configuration;
use super::statistics::Estimate;
use super::strategy::Strategy;

const LEFT: f64 = 150.0;
const TOP: f64 = 100.0;
const ROW_HEIGHT: f64 = 24.0;
const PANEL_WIDTH: f64 = 205.0;
const PANEL_PITCH: f64 = 268.0;
/// Between rows of panels.
const GAP: f64 = 80.0;

type Speed = fn(&Cell<'_>) -> Option<Estimate>;
/// The panels of a row.
const SPEEDS: [(&str, Speed); 3] = [
    ("Decode, tok/s", |cell| cell.decode_tok_s),
    ("Prefill, tok/s", |cell| cell.prefill_tok_s),
    ("Time to first token, s", |cell| cell.first_token_s),
];

/// Each plot's file name and contents. None if nothing was measured.
pub fn all(figures: &Figures<'_>) -> Vec<(&'static str, String)> {
    if figures.cells.iter().all(|cell| cell.repeats == 0) {
        return Vec::new();
    }
    [
        ("speed.svg", speed(figures)),
        ("memory.svg", memory(figures)),
    ]
    .map(|(name, drawing)| (name, format!("{drawing}\n")))
    .into()
}

fn sheet(figures: &Figures<'_>, height: f64, subtitle: &str) -> Document {
    let model = figures
        .settings
        .model
        .trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or_default();
    let title = format!("boltmesh compare, {}", quoted(model).trim_matches('"'));
    let subtitle = printable(&format!("Source: {}. {subtitle}", figures.settings.source));
    chart::titled_sheet(height, 20.0, &title, &subtitle)
}

fn colour(configuration: Configuration) -> &'static str {
    match configuration.strategy {
        Strategy::Single => "#999999",
        Strategy::Tensor => COLOURS[5],
        Strategy::Pipeline => COLOURS[4],
        Strategy::Grid { .. } => COLOURS[2],
        Strategy::StockTensor | Strategy::StockPipeline => COLOURS[3],
        Strategy::JacclTensor | Strategy::JacclPipeline => COLOURS[1],
    }
}

fn speed(figures: &Figures<'_>) -> Document {
    let pitch = ROW_HEIGHT * figures.settings.configurations.len() as f64 + GAP;
    let height = TOP + pitch * figures.settings.workloads.len() as f64 - GAP / 2.0;
    let mut sheet = sheet(
        figures,
        height,
        "Lines are 95% confidence intervals, cut at the panel's edge.",
    );
    for (index, cells) in figures
        .cells
        .chunk_by(|a, b| a.workload == b.workload)
        .enumerate()
    {
        let top = TOP + pitch * index as f64;

        sheet.append(
            text(&cells[0].workload.to_string(), 20.0, top - 32.0, "start")
                .set("font-weight", "bold"),
        );
        for (column, (heading, estimate)) in (0..).zip(SPEEDS) {
            let estimates: Vec<_> = cells.iter().map(estimate).collect();
            sheet.append(bars(cells, (column, top), heading, &estimates));
        }
    }
    sheet
}

fn bars(
    cells: &[Cell<'_>],
    (column, top): (u8, f64),
    heading: &str,
    estimates: &[Option<Estimate>],
) -> Group {
    let reach = estimates.iter().flatten().map(|estimate| {
        estimate
            .high
            .unwrap_or(estimate.mean)
            .min(1.5 * estimate.mean)
    });
    let label = |cell: &Cell<'_>| {
        if column == 0 {
            cell.configuration.to_string()
        } else {
            String::new()
        }
    };
    let short = |value: f64| {
        if value >= 1e4 {
            decimal(value / 1e3) + "k"
        } else {
            decimal(value)
        }
    };
    let is_empty = estimates.iter().all(Option::is_none);
    let panel = Panel {
        corner: (LEFT + PANEL_PITCH * f64::from(column), top),
        size: (PANEL_WIDTH, ROW_HEIGHT * cells.len() as f64),
        across: Axis::from_zero(reach.chain(is_empty.then_some(1.0)), short),
        up: Axis::rows(cells.iter().map(label)),
    };
    let mut group = panel.frame(heading, "");
    for (row, (cell, estimate)) in cells.iter().zip(estimates).enumerate() {
        let at = |value| panel.at(value, row as f64);
        let (x, y) = at(0.0);
        let Some(estimate) = estimate else {
            let why = cell.failure.map_or("not run", |failure| {
                if failure.impossible {
                    "impossible"
                } else {
                    "failed"
                }
            });
            group.append(text(why, x + 4.0, y + 4.0, "start").set("font-style", "italic"));
            continue;
        };
        group.append(panel.bar(row, (0.0, estimate.mean), colour(cell.configuration)));
        if let Some((low, high)) = estimate.interval() {
            group.append(line(at(low), at(high), "black").set("stroke-width", 1.5));
        }
        group.append(text(
            &figure(estimate.mean),
            x + PANEL_WIDTH + 6.0,
            y + 4.0,
            "start",
        ));
    }
    group
}

fn memory(figures: &Figures<'_>) -> Document {
    let kinds = [
        ("weights", COLOURS[0]),
        ("peak while loading", COLOURS[3]),
        ("peak while running", COLOURS[2]),
    ];
    let bytes = figures.loading.iter().map(|loading| {
        let cells = figures
            .cells
            .iter()
            .filter(|cell| cell.configuration == loading.configuration);
        let running: Vec<_> = cells
            .flat_map(|cell| cell.peak_running_bytes.clone())
            .collect();
        [
            &loading.weights_bytes,
            &loading.peak_loading_bytes,
            &running,
        ]
        .map(|ranks| ranks.iter().copied().max())
    });
    let most = bytes.clone().flatten().flatten().max().unwrap_or(0);
    let (unit, name) = if most >> 30 > 0 {
        (f64::from(1 << 30), "GiB")
    } else {
        (f64::from(1 << 20), "MiB")
    };
    let panel = Panel {
        corner: (LEFT, TOP),
        size: (
            WIDTH - LEFT - 70.0,
            2.2 * ROW_HEIGHT * figures.loading.len() as f64,
        ),
        across: Axis::from_zero([most as f64 / unit].into_iter(), decimal),
        up: Axis::rows(
            figures
                .loading
                .iter()
                .map(|loading| loading.configuration.to_string()),
        ),
    };
    let mut sheet = sheet(
        figures,
        TOP + panel.size.1 + 50.0,
        "The fullest rank, under the heaviest workload.",
    )
    .add(panel.frame("Memory of a rank", name))
    .add(chart::legend(&kinds, WIDTH - 70.0, TOP - 14.0));
    for (row, bytes) in bytes.enumerate() {
        for ((bytes, (_, colour)), shift) in bytes.into_iter().zip(kinds).zip([-0.27, 0.0, 0.27]) {
            let Some(size) = bytes.map(|bytes| bytes as f64 / unit) else {
                continue;
            };
            let middle = row as f64 + shift;
            let (x, y) = panel.at(size, middle);
            sheet.append(panel.block((0.0, size), (middle - 0.12, middle + 0.12), colour));
            sheet.append(text(&figure(size), x + 5.0, y + 4.0, "start"));
        }
    }
    sheet
}
