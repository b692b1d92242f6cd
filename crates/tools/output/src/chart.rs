//! The parts of a plot in SVG. Text is escaped as it is added.

use svg::node::element::{Group, Line, Polyline, Rectangle, Text};
use svg::{Document, Node};

pub const WIDTH: f64 = 960.0;
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub const COLOURS: [&str; 7] = [
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000",
];
const GRID: &str = "#e2e2e2";

/// A span of values, and the labelled ticks in it.
#[derive(Clone)]
pub struct Axis {
    span: (f64, f64),
    ticks: Vec<(f64, String)>,
    logarithmic: bool,
}

impl Axis {
    fn between_ticks(ticks: Vec<(f64, String)>, logarithmic: bool) -> Self {
        let span = (ticks[0].0, ticks[ticks.len() - 1].0);
        Self {
            span,
            ticks,
            logarithmic,
        }
    }

    /// Powers of `base` that span the values, every so many that there are at most seven.
    pub fn logarithmic(
        values: impl Iterator<Item = f64> + Clone,
        base: f64,
        label: impl Fn(f64) -> String,
    ) -> Self {
        let powers = values.map(|value| value.log2() / base.log2());
        let low = powers.clone().fold(f64::INFINITY, f64::min).floor() as i32;
        let span = (powers.fold(f64::NEG_INFINITY, f64::max).ceil() as i32 - low).max(1) as u32;
        let step = span.div_ceil(7);
        let values = (0..=span.div_ceil(step)).map(|index| base.powi(low + (index * step) as i32));
        Self::between_ticks(values.map(|value| (value, label(value))).collect(), true)
    }

    pub fn from_zero(values: impl Iterator<Item = f64>, label: impl Fn(f64) -> String) -> Self {
        let top = values.fold(1e-6, f64::max);
        let decade = 10f64.powf((top / 6.0).log10().floor());
        let step = [1.0, 2.0, 5.0]
            .into_iter()
            .find(|step| 6.0 * step * decade >= top)
            .unwrap_or(10.0)
            * decade;
        let values = (0..=(top / step).ceil() as u32).map(|index| f64::from(index) * step);
        Self::between_ticks(values.map(|value| (value, label(value))).collect(), false)
    }

    /// Ends at `top`, which may be short of the last tick.
    pub fn up_to(mut self, top: f64) -> Self {
        self.span.1 = top;
        self.ticks.retain(|(value, _)| *value <= top);
        self
    }

    /// Rows 0, 1 and so on, from the top down.
    pub fn rows(labels: impl Iterator<Item = String>) -> Self {
        let ticks: Vec<_> = (0..).map(f64::from).zip(labels).collect();
        Self {
            span: (ticks.len() as f64 - 0.5, -0.5),
            ticks,
            logarithmic: false,
        }
    }

    fn is_rows(&self) -> bool {
        self.span.0 > self.span.1
    }

    /// From 0 at one end to 1 at the other.
    fn fraction(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.logarithmic { value.ln() } else { value };
        let (low, high) = (scale(self.span.0), scale(self.span.1));
        ((scale(value) - low) / (high - low)).clamp(0.0, 1.0)
    }
}

/// A rectangle of the picture, and what its two directions stand for.
pub struct Panel {
    pub corner: (f64, f64),
    pub size: (f64, f64),
    pub across: Axis,
    pub up: Axis,
}

impl Panel {
    pub fn at(&self, across: f64, up: f64) -> (f64, f64) {
        let tenths = |pixels: f64| (10.0 * pixels).round() / 10.0;
        (
            tenths(self.corner.0 + self.size.0 * self.across.fraction(across)),
            tenths(self.corner.1 + self.size.1 * (1.0 - self.up.fraction(up))),
        )
    }

    /// The grid and its labels, with a heading above and a caption below.
    pub fn frame(&self, heading: &str, caption: &str) -> Group {
        let (left, top) = self.corner;
        let (right, bottom) = (left + self.size.0, top + self.size.1);
        let mut frame = Group::new()
            .add(text(heading, left, top - 14.0, "start").set("font-size", 13))
            .add(text(caption, left.midpoint(right), bottom + 38.0, "middle"));
        for (value, label) in &self.across.ticks {
            let (x, _) = self.at(*value, self.up.span.0);
            frame.append(line((x, top), (x, bottom), GRID));
            frame.append(text(label, x, bottom + 18.0, "middle"));
        }
        for (value, label) in &self.up.ticks {
            let (_, y) = self.at(self.across.span.0, *value);
            if !self.up.is_rows() {
                frame.append(line((left, y), (right, y), GRID));
            }
            frame.append(text(label, left - 8.0, y + 4.0, "end"));
        }
        frame
    }

    /// Covers a span in each direction.
    pub fn block(&self, across: (f64, f64), up: (f64, f64), colour: &str) -> Rectangle {
        let (a, b) = (self.at(across.0, up.0), self.at(across.1, up.1));
        let length = |pixels: f64| format!("{:.1}", pixels.abs());
        Rectangle::new()
            .set("x", a.0.min(b.0))
            .set("y", a.1.min(b.1))
            .set("width", length(b.0 - a.0))
            .set("height", length(b.1 - a.1))
            .set("fill", colour)
    }

    /// A bar in one of [`Axis::rows`].
    pub fn bar(&self, row: usize, across: (f64, f64), colour: &str) -> Rectangle {
        self.block(across, (row as f64 - 0.35, row as f64 + 0.35), colour)
    }

    pub fn curve(&self, points: impl Iterator<Item = (f64, f64)>, colour: &str) -> Polyline {
        let points = points.map(|(across, up)| self.at(across, up));
        let path: Vec<_> = points.map(|(x, y)| format!("{x},{y}")).collect();
        Polyline::new()
            .set("points", path.join(" "))
            .set("fill", "none")
            .set("stroke", colour)
    }
}

/// A white sheet.
pub fn sheet(height: f64) -> Document {
    Document::new()
        .set("viewBox", (0.0, 0.0, WIDTH, height))
        .set("width", WIDTH)
        .set("height", height)
        .set("font-family", "Helvetica, Arial, sans-serif")
        .set("font-size", 11)
        .add(
            Rectangle::new()
                .set("width", "100%")
                .set("height", "100%")
                .set("fill", "white"),
        )
}

/// A sheet with a title, and a smaller line under it.
pub fn titled_sheet(height: f64, left: f64, title: &str, subtitle: &str) -> Document {
    sheet(height)
        .add(text(title, left, 28.0, "start").set("font-size", 17))
        .add(text(subtitle, left, 47.0, "start").set("font-size", 12))
}

/// Labelled patches of colour in a row, which ends at `right`.
pub fn legend(entries: &[(&str, &str)], right: f64, y: f64) -> Group {
    let width = |label: &str| 32.0 + 6.0 * label.len() as f64;
    let mut x = right - entries.iter().map(|(label, _)| width(label)).sum::<f64>();
    let mut legend = Group::new();
    for (label, colour) in entries {
        legend
            .append(line((x + 14.0, y - 4.0), (x + 26.0, y - 4.0), colour).set("stroke-width", 12));
        legend.append(text(label, x + 31.0, y, "start"));
        x += width(label);
    }
    legend
}

pub fn text(words: &str, x: f64, y: f64, anchor: &str) -> Text {
    Text::new(words)
        .set("x", x)
        .set("y", y)
        .set("text-anchor", anchor)
        .set("fill", "#222222")
}

pub fn line((x1, y1): (f64, f64), (x2, y2): (f64, f64), colour: &str) -> Line {
    Line::new()
        .set("x1", x1)
        .set("y1", y1)
        .set("x2", x2)
        .set("y2", y2)
        .set("stroke", colour)
}

pub fn duration(us: f64) -> String {
    match us {
        0.0 => "0".into(),
        1e6.. => format!("{} s", decimal(us / 1e6)),
        1e3.. => format!("{} ms", decimal(us / 1e3)),
        _ => format!("{} µs", decimal(us)),
    }
}

pub fn decimal(value: f64) -> String {
    format!("{value:.7}")
        .trim_end_matches('0')
        .trim_end_matches('.')
        .to_owned()
}
