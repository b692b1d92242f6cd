//! Findings, tables and clusters as text and as JSON.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use boltmesh_cluster::text::{count, printable};
use boltmesh_cluster::{Cable, Cluster, End, Finding, Severity};
use boltmesh_output::print;
use boltmesh_output::table::Table;
use serde_json::{Value, json};

/// Text for a person. Whatever is added is made printable, since much of it came from outside.
pub struct Page {
    text: String,
    colour: bool,
}

impl Page {
    pub fn for_stream(stream: &impl IsTerminal) -> Self {
        let colour = stream.is_terminal()
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self {
            text: String::new(),
            colour,
        }
    }

    pub fn line(&mut self, line: &str) {
        self.text.extend([printable(line).trim_end(), "\n"]);
    }

    /// Ends a paragraph, if one is open.
    pub fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// Nothing if there are no rows.
    pub fn table<'a, const N: usize>(
        &mut self,
        rows: impl IntoIterator<Item = [(&'a str, String); N]>,
    ) {
        self.paragraph(Table::new(rows).aligned_left().text().lines());
    }

    pub fn paragraph(&mut self, lines: impl IntoIterator<Item = impl AsRef<str>>) {
        lines.into_iter().for_each(|line| self.line(line.as_ref()));
        self.gap();
    }

    /// `path` is the file that the findings' positions refer to.
    pub fn findings(&mut self, findings: &[Finding], path: &str) {
        for finding in findings {
            self.gap();
            let (word, colour) = match finding.severity {
                Severity::Error => ("error", 31),
                Severity::Warning => ("warning", 33),
                Severity::Note => ("note", 36),
            };
            self.text += &if self.colour {
                format!("\x1b[1;{colour}m{word}\x1b[0m")
            } else {
                word.to_owned()
            };
            self.line(&format!(": {}", finding.diagnostic.cause));
            if let Some(place) = &finding.place {
                self.line(&format!("  at {path}:{}:{}", place.line, place.column));
                self.line(&format!("  | {}", place.excerpt));
                self.line(&format!("  | {}^", " ".repeat(place.excerpt_column)));
            }
            for (index, line) in finding.diagnostic.next.lines().enumerate() {
                self.line(&format!(
                    "  {:5} {line}",
                    if index == 0 { "next:" } else { "" }
                ));
            }
        }
        self.gap();
    }

    pub fn text(&self) -> &str {
        self.text.trim_end()
    }

    pub fn print(&self) -> Result<()> {
        print(format!("{}\n", self.text()))
    }
}

/// Prints the object `report`, with `ok` and `findings` added.
pub fn print_json(mut report: Value, findings: &[Finding]) -> Result<()> {
    report["ok"] = json!(is_ok(findings));
    report["findings"] = json!(findings);
    print(format!("{report:#}\n"))
}

pub fn is_ok(findings: &[Finding]) -> bool {
    !findings.iter().any(Finding::is_error)
}

pub fn exit_code(findings: &[Finding]) -> ExitCode {
    if is_ok(findings) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// "ok", "ok, with 1 warning" or "2 errors".
pub fn tally(findings: &[Finding]) -> String {
    let number = |severity| {
        findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .count()
    };
    match (number(Severity::Error), number(Severity::Warning)) {
        (0, 0) => "ok".to_owned(),
        (0, warnings) => format!("ok, with {}", count(warnings, "warning")),
        (errors, 0) => count(errors, "error"),
        (errors, warnings) => format!("{}, {}", count(errors, "error"), count(warnings, "warning")),
    }
}

/// "4 Macs, 6 cables: ok".
pub fn totals(cluster: &Cluster, findings: &[Finding]) -> String {
    let macs = count(cluster.macs.len(), "Mac");
    let cables = count(cluster.cables.len(), "cable");
    format!("{macs}, {cables}: {}", tally(findings))
}

pub fn speed(cable: &Cable) -> String {
    cable
        .speed_gbps
        .map_or("?".to_owned(), |gbps| format!("{gbps} Gb/s"))
}

/// An object with `hosts` and `cables`.
pub fn cluster_json(cluster: &Cluster) -> Value {
    let hosts = cluster.macs.iter().enumerate().map(|(rank, mac)| {
        json!({
            "rank": rank,
            "ssh": mac.name,
            "answered": mac.answered,
            "model": mac.answered.then_some(&mac.model),
            "macos": mac.os.as_ref().map(|os| &os.product),
            "rdma_enabled": mac.rdma_enabled,
        })
    });
    let end = |end: &End| {
        let mac = &cluster.macs[end.rank];
        json!({
            "rank": end.rank,
            "ssh": mac.name,
            "port": end.port,
            "interface": end.interface,
            "device": (!mac.is_thunderbolt_4()).then(|| end.device()),
            "addresses": cluster.addresses(end),
            "bridge": mac.bridge_of(&end.interface).map(|bridge| &bridge.name),
            "state": mac.device(&end.device()).map(|device| &device.state),
        })
    };
    let cables = cluster.cables.iter().map(|cable| {
        let ends = cable.ends.each_ref().map(end);
        json!({"ends": ends, "speed_gbps": cable.speed_gbps, "via": cable.via})
    });
    json!({"hosts": hosts.collect::<Value>(), "cables": cables.collect::<Value>()})
}
