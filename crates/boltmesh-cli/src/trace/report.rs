//! A summary in words and tables, which the terminal and the HTML page both show.

use boltmesh_cluster::text::{count, list, printable};
use boltmesh_output::byte_size;
use boltmesh_output::table::{Table, percent, time};
use boltmesh_trace::{Awaited, Decode, Method, Row, Shares, Summary};
use serde::Serialize;

use super::origin::{Machine, Origin};

/// The rows of each phase that are shown. A server sees hundreds of prompt lengths.
const MAX_ROWS: usize = 12;

const HAND_OFF: &str = "MLX's hand-off between GPU and CPU happens outside these calls, so it counts as time outside. \
    boltmesh bench --decode --mlx measures it.";

/// All that is told of a trace. Its fields are the keys of `--json`.
#[derive(Serialize)]
pub struct Report<'a> {
    pub version: u32,
    pub recorded: Option<String>,
    pub job: Option<Origin>,
    pub conclusions: Vec<String>,
    #[serde(flatten)]
    pub summary: &'a Summary,
    pub notes: Vec<String>,
}

pub struct Section {
    pub heading: &'static str,
    pub lines: Vec<String>,
    pub table: Option<Table>,
}

/// What a reader must know about the figures.
pub fn notes(summary: &Summary) -> Vec<String> {
    let unfinished = summary.unfinished.iter().map(|call| {
        let size = byte_size(call.bytes);
        format!(
            "Rank {} never finished {} #{} ({size}).",
            call.rank, call.operation, call.number
        )
    });
    let mut notes: Vec<_> = unfinished.take(boltmesh_cluster::MAX_RANKS).collect();
    if summary.overwritten_calls > 0 {
        let calls = count(summary.overwritten_calls as usize, "call");
        notes.push(format!(
            "The trace has lost its first {calls}; run --trace-calls keeps more."
        ));
    }
    if summary.clock.shares_a_machine {
        notes.push("Ranks shared a machine, so transfer includes any time that one spent waiting for a core.".into());
    }
    if summary.source.contains("virtual") {
        notes.push("The virtual device is software: its figures are not Thunderbolt's.".into());
    }
    notes.push(HAND_OFF.into());
    notes
}

impl Report<'_> {
    pub fn sections(&self) -> Vec<Section> {
        let summary = self.summary;
        let section = |heading, lines: Vec<String>, table| Section {
            heading,
            lines: lines.iter().map(|line| printable(line)).collect(),
            table,
        };
        let job = format!(
            "{} on {}, {} in {}",
            count(summary.ranks, "rank"),
            summary.source,
            count(summary.calls, "call"),
            time(summary.duration_us)
        );
        let mut lines = Vec::new();
        if let Some(origin) = &self.job {
            lines.push(format!("command: {}", origin.command));
            lines.extend(origin.model.iter().map(|model| format!("model: {model}")));
        }
        let version = self
            .job
            .as_ref()
            .map(|origin| format!(" by boltmesh {}", origin.boltmesh));
        lines.extend(self.recorded.iter().map(|date| {
            let date = date.replace('T', " at ").replace('Z', " UTC");
            format!(
                "recorded on {date}{}",
                version.as_deref().unwrap_or_default()
            )
        }));
        lines.extend([job, clock(summary)]);
        let mut sections = vec![section("Job", lines, None)];
        sections.extend(
            self.job
                .iter()
                .map(|origin| section("Machines", Vec::new(), Some(machines(origin)))),
        );
        sections.push(section("Conclusion", self.conclusions.clone(), None));
        if summary.calls > 0 {
            let none = || vec!["no repeating step was found".into()];
            sections.push(section(
                "Decode",
                summary.decode.as_ref().map_or_else(none, decode),
                None,
            ));
            sections.extend(summary.prefill.iter().map(|prefill| {
                let (prompts, calls) = (
                    count(prefill.prompts, "prompt"),
                    count(prefill.calls, "call"),
                );
                let total = format!("{prompts}, {calls} in {}", time(prefill.total_us));
                section(
                    "Prefill",
                    [total]
                        .into_iter()
                        .chain(shares(&prefill.shares, "it"))
                        .collect(),
                    None,
                )
            }));
            let (table, hidden) = operations(summary);
            let more = (hidden > 0).then(|| {
                format!(
                    "--json has {} more, of less total time",
                    count(hidden, "row")
                )
            });
            sections.push(section("Calls", more.into_iter().collect(), Some(table)));
            sections.push(section("Ranks", Vec::new(), Some(ranks(summary))));
        }
        sections.push(section("Notes", self.notes.clone(), None));
        sections
    }
}

fn machines(origin: &Origin) -> Table {
    let row = |machine: &Machine| {
        let inventory = &machine.inventory;
        [
            ("<host", Some(machine.host.clone())),
            ("<ranks", Some(list(&machine.ranks))),
            ("<chip", inventory.chip.clone()),
            ("memory", inventory.memory_bytes.map(byte_size)),
            ("<system", inventory.system.clone()),
            ("<MLX", inventory.mlx.clone()),
            ("<mlx-lm", inventory.mlx_lm.clone()),
        ]
        .map(|(name, cell)| (name, cell.unwrap_or_default()))
    };
    Table::new(origin.machines.iter().map(row)).without_empty_columns()
}

fn clock(summary: &Summary) -> String {
    let clock = summary.clock;
    match (clock.method, clock.error_us.zip(clock.worst_error_us)) {
        (Method::Shared, _) => "the ranks read one clock, so aligning them adds no error".into(),
        (_, Some((typical, worst))) => {
            format!(
                "clocks are aligned to within {}, and {} in the worst stretch",
                time(typical),
                time(worst)
            )
        }
        (_, None) => {
            "too few calls to align the clocks, so waiting and transfer may be confused".into()
        }
    }
}

fn decode(decode: &Decode) -> Vec<String> {
    let kinds = [
        (decode.all_reduces_per_token, "all-reduce"),
        (
            decode
                .collectives_per_token
                .saturating_sub(decode.all_reduces_per_token),
            "other collective",
        ),
        (decode.sends_per_token, "send"),
    ];
    let kinds = kinds
        .into_iter()
        .filter(|(number, _)| *number > 0)
        .map(|(number, noun)| match decode.all_reduces_per_token {
            0 => count(number, noun.trim_start_matches("other ")),
            _ => count(number, noun),
        });
    let mut lines = vec![
        format!("{}, {} a token", count(decode.tokens, "token"), list(kinds)),
        format!("the median token takes {}", time(decode.token_us)),
    ];
    lines.extend(decode.all_reduce_us.map(|us| {
        format!(
            "the median all-reduce takes {} once all ranks have arrived",
            time(us)
        )
    }));
    lines.extend(shares(&decode.shares, "a token"));
    lines
}

fn shares(shares: &Shares, whole: &str) -> impl Iterator<Item = String> {
    let split = format!(
        "communication is {} of {whole}: {} transfer, {} waiting",
        percent(shares.communication_share),
        percent(shares.transfer_share),
        percent(shares.wait_share)
    );
    let slowest = shares.slowest_rank.zip(shares.slowest_share);
    let slowest = slowest
        .map(|(rank, share)| format!("rank {rank} causes {} of the waiting", percent(share)));
    let turn = (shares.turn_share > 0.0).then(|| {
        format!(
            "the average rank awaits its turn in the pipeline for {} of {whole}",
            percent(shares.turn_share)
        )
    });
    [split].into_iter().chain(turn).chain(slowest)
}

/// `decode all_reduce of 14 KiB bf16`.
pub fn title(row: &Row) -> String {
    let name = format!("{} {}", row.phase.name(), row.operation);
    let name = name.trim_start_matches("other ");
    match row.bytes {
        0 => name.into(),
        _ => format!("{name} of {}", size(row)),
    }
}

fn size(row: &Row) -> String {
    match row.operation {
        "barrier" => String::new(),
        _ => format!("{} {}", byte_size(row.bytes), row.dtype),
    }
}

/// With the table comes the number of rows left out.
fn operations(summary: &Summary) -> (Table, usize) {
    let phases = summary.operations.chunk_by(|a, b| a.phase == b.phase);
    let limit = if summary.decode.is_some() {
        MAX_ROWS
    } else {
        3 * MAX_ROWS
    };
    let rows = phases.flat_map(|rows| rows.iter().take(limit)).map(|row| {
        let awaited = match (row.awaited, row.slowest_rank.zip(row.slowest_share)) {
            (Awaited::Turn, _) => "its turn".into(),
            (Awaited::Request, _) => "a request".into(),
            (Awaited::Rank, Some((rank, share))) => format!("rank {rank}, {}", percent(share)),
            (Awaited::Rank, None) => String::new(),
        };
        [
            ("<phase", row.phase.name().into()),
            ("<operation", row.operation.into()),
            ("size", size(row)),
            ("count", row.count.to_string()),
            ("call p50", time(row.time.p50_us)),
            ("p99", time(row.time.p99_us)),
            ("transfer p50", time(row.transfer.p50_us)),
            ("p99", time(row.transfer.p99_us)),
            ("waiting p50", time(row.wait.p50_us)),
            ("p99", time(row.wait.p99_us)),
            ("<waiting for", awaited),
        ]
    });
    let table = Table::new(rows);
    let hidden = summary.operations.len() - table.rows.len();
    (table, hidden)
}

fn ranks(summary: &Summary) -> Table {
    let if_any = |us| if us > 0.0 { time(us) } else { String::new() };
    let rows = summary.shares.by_rank.iter().map(|rank| {
        let host = summary.hosts[rank.rank].clone().unwrap_or_default();
        [
            ("rank", rank.rank.to_string()),
            ("<host", host),
            ("transfer", time(rank.transfer_us)),
            ("waiting", time(rank.wait_us)),
            ("kept others waiting", time(rank.caused_wait_us)),
            ("awaiting its turn", if_any(rank.turn_us)),
        ]
    });
    Table::new(rows).without_empty_columns()
}

pub fn text(sections: &[Section]) -> String {
    let section = |section: &Section| {
        let table = section.table.as_ref().map(Table::text).unwrap_or_default();
        let lines = table
            .lines()
            .chain(section.lines.iter().map(String::as_str));
        lines.fold(format!("{}\n", section.heading), |text, line| {
            text + "  " + line + "\n"
        })
    };
    sections.iter().map(section).collect::<Vec<_>>().join("\n")
}
