//! Tables of figures, for a terminal and in Markdown.

use boltmesh_base::text::printable;

pub struct Table {
    /// A name that starts with `<` heads a column of words, which is aligned to the left.
    head: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// Each cell comes with its column's name, so a table without rows has no columns.
    pub fn new<'a, const N: usize>(rows: impl IntoIterator<Item = [(&'a str, String); N]>) -> Self {
        let mut rows = rows.into_iter().peekable();
        let first = rows.peek().into_iter().flatten();
        let head = first.map(|(name, _)| printable(name)).collect();
        let rows = rows.map(|row| row.map(|(_, cell)| printable(&cell)).into());
        let rows = rows.collect();
        Self { head, rows }
    }

    /// For a table in which every column holds words.
    pub fn aligned_left(mut self) -> Self {
        self.head.iter_mut().for_each(|name| name.insert(0, '<'));
        self
    }

    pub fn without_empty_columns(mut self) -> Self {
        for column in (0..self.head.len()).rev() {
            if self.rows.iter().all(|row| row[column].is_empty()) {
                self.head.remove(column);
                self.rows.iter_mut().for_each(|row| _ = row.remove(column));
            }
        }
        self
    }

    /// Each column's name, and whether it holds words.
    pub fn columns(&self) -> impl Iterator<Item = (&str, bool)> {
        self.head
            .iter()
            .map(|name| (name.trim_start_matches('<'), name.starts_with('<')))
    }

    /// The head and the rows, with the cells of each column padded alike.
    fn padded(&self, cell: impl Fn(&str) -> String) -> Vec<Vec<String>> {
        let head: Vec<_> = self.columns().map(|(name, _)| name.to_owned()).collect();
        let head = (!head.is_empty()).then_some(head);
        let rows = self
            .rows
            .iter()
            .map(|row| row.iter().map(|text| cell(text)).collect());
        let mut lines: Vec<Vec<String>> = head.into_iter().chain(rows).collect();
        pad(&mut lines, self.columns().map(|(_, is_words)| is_words));
        lines
    }

    /// Nothing if there are no rows.
    pub fn text(&self) -> String {
        joined(&self.padded(str::to_owned))
    }

    /// Nothing if there are no rows.
    pub fn markdown(&self) -> String {
        if self.rows.is_empty() {
            return String::new();
        }
        let mut lines = self.padded(markdown_text);
        let rule = lines[0]
            .iter()
            .zip(self.columns())
            .map(|(name, (_, is_words))| {
                "-".repeat(name.len() - 1) + if is_words { "-" } else { ":" }
            });
        lines.insert(1, rule.collect());
        lines
            .iter()
            .map(|cells| format!("| {} |\n", cells.join(" | ")))
            .collect()
    }
}

/// Rows of equal length, printable and lined up to the left.
pub fn lined_up(mut rows: Vec<Vec<String>>) -> String {
    rows.iter_mut()
        .flatten()
        .for_each(|cell| *cell = printable(cell));
    let columns = rows.first().map_or(0, Vec::len);
    pad(&mut rows, std::iter::repeat_n(true, columns));
    joined(&rows)
}

fn pad(lines: &mut [Vec<String>], to_the_left: impl Iterator<Item = bool>) {
    for (column, is_left) in to_the_left.enumerate() {
        let width = lines
            .iter()
            .map(|line| line[column].chars().count())
            .max()
            .unwrap_or(0);
        for cell in lines.iter_mut().map(|line| &mut line[column]) {
            *cell = if is_left {
                format!("{cell:width$}")
            } else {
                format!("{cell:>width$}")
            };
        }
    }
}

fn joined(lines: &[Vec<String>]) -> String {
    let line = |cells: &Vec<String>| cells.join("  ").trim_end().to_owned() + "\n";
    lines.iter().map(line).collect()
}

/// Text that Markdown shows as it is.
pub fn markdown_text(text: &str) -> String {
    let chars: Vec<_> = printable(text).chars().collect();
    let is_letter = |index: usize| chars.get(index).is_some_and(|c| c.is_alphanumeric());
    let mut escaped = String::new();
    for (index, &c) in chars.iter().enumerate() {
        let is_in_word = is_letter(index.wrapping_sub(1)) && is_letter(index + 1);
        if "\\`*[]<>|&~#$".contains(c) || c == '_' && !is_in_word {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

/// Three significant digits, or all those before the point.
pub fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        0.09995.. => 2 + usize::from(value.abs() < 0.9995),
        _ => 4,
    };
    format!("{value:.decimals$}")
}

/// `3.14 us`, `27.2 ms`, `141 s`.
pub fn time(us: f64) -> String {
    match us {
        999_500.0.. => format!("{} s", figure(us / 1e6)),
        999.5.. => format!("{} ms", figure(us / 1e3)),
        1.0.. | 0.0 => format!("{} us", figure(us)),
        _ => format!("{us:.2} us"),
    }
}

pub fn percent(share: f64) -> String {
    match 100.0 * share {
        percent @ (0.0 | 9.95..) => format!("{percent:.0}%"),
        percent @ 0.095.. => format!("{percent:.1}%"),
        percent => format!("{percent:.2}%"),
    }
}
