//! Figures as a picture: time and bus bandwidth against size.

use boltmesh_cluster::text::list;
use boltmesh_output::byte_size;
use boltmesh_output::chart::{Axis, COLOURS, Panel, decimal, duration, line, text, titled_sheet};
use svg::Node;
use svg::node::element::{Circle, Group};

use super::report::{Figure, Report};

const LEFT: f64 = 75.0;
const LEGEND_TOP: f64 = 435.0;
const LEGEND_COLUMNS: usize = 3;

fn curve(
    panel: &Panel,
    series: &[&Figure],
    value: fn(&Figure) -> f64,
    colour: &str,
    dashed: bool,
) -> Group {
    let points = series
        .iter()
        .map(|figure| (figure.case.bytes() as f64, value(figure)));
    let stroke = panel.curve(points.clone(), colour);
    let (stroke, radius) = match dashed {
        true => (stroke.set("stroke-dasharray", "4 3"), 1.5),
        false => (stroke.set("stroke-width", 2), 3.0),
    };
    points.fold(Group::new().add(stroke), |curve, (bytes, value)| {
        let (x, y) = panel.at(bytes, value);
        curve.add(
            Circle::new()
                .set("cx", x)
                .set("cy", y)
                .set("r", radius)
                .set("fill", colour),
        )
    })
}

/// At least one figure has a size.
pub fn draw(report: &Report) -> String {
    let figures: Vec<_> = report
        .figures
        .iter()
        .filter(|figure| figure.case.bytes() > 0)
        .collect();
    let all_series: Vec<_> = figures
        .chunk_by(|a, b| a.case.title() == b.case.title())
        .collect();
    let sizes = figures.iter().map(|figure| figure.case.bytes() as f64);
    let sizes = Axis::logarithmic(sizes, 2.0, |bytes| byte_size(bytes as u64));
    let times = figures
        .iter()
        .flat_map(|figure| [figure.median_us, dashed_us(figure)]);
    let panel = |left, up| Panel {
        corner: (left, 90.0),
        size: (380.0, 280.0),
        across: sizes.clone(),
        up,
    };
    let time = panel(LEFT, Axis::logarithmic(times, 10.0, duration));
    let rates = figures.iter().map(|figure| figure.bus_gb_s());
    let bandwidth = panel(540.0, Axis::from_zero(rates, decimal));

    let height = LEGEND_TOP + 20.0 * all_series.len().div_ceil(LEGEND_COLUMNS) as f64;
    let source = format!(
        "Source: {}. {}",
        list(report.sources()),
        report.caveat().unwrap_or_default()
    );
    let heading = match figures[0].lower_bound_us {
        Some(_) => "Time of a call, and its lower bound dashed",
        None => "Time of a call: median, and p99 dashed",
    };
    let title = format!("boltmesh bench, {}", report.cluster());
    let mut document = titled_sheet(height, LEFT, &title, source.trim_end())
        .add(time.frame(heading, "size"))
        .add(bandwidth.frame("Bus bandwidth, GB/s", "size"));
    for (index, series) in all_series.into_iter().enumerate() {
        let colour = COLOURS[index % COLOURS.len()];
        let mut series = series.to_vec();
        series.sort_by_key(|figure| figure.case.bytes());
        document.append(curve(&time, &series, dashed_us, colour, true));
        document.append(curve(
            &time,
            &series,
            |figure| figure.median_us,
            colour,
            false,
        ));
        document.append(curve(&bandwidth, &series, Figure::bus_gb_s, colour, false));
        let x = LEFT + 290.0 * (index % LEGEND_COLUMNS) as f64;
        let y = LEGEND_TOP + 20.0 * (index / LEGEND_COLUMNS) as f64;
        let is_wrong = series.iter().any(|figure| figure.wrong_elements > 0);
        let label = series[0].case.title() + if is_wrong { " (wrong results)" } else { "" };
        document.append(line((x, y - 4.0), (x + 22.0, y - 4.0), colour).set("stroke-width", 3));
        document.append(text(&label, x + 30.0, y, "start").set("font-size", 12));
    }
    format!("{document}\n")
}

fn dashed_us(figure: &Figure) -> f64 {
    figure.lower_bound_us.unwrap_or(figure.p99_us)
}
