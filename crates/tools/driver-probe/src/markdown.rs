//! The report for Apple's Feedback Assistant.

use crate::report::{End, Report, Source};
use crate::summary::{self, Block};

const REPRODUCTION: &str = include_str!("reproduce.c");

/// The report as Markdown, with a C program that shows the cap. It names no host, user, address,
/// GUID or path.
pub fn markdown(report: &Report) -> String {
    let report = anonymous(report);
    let mut parts = vec![
        format!(
            "<!-- boltmesh limits report, version {} -->",
            report.version
        ),
        "# RDMA over Thunderbolt: the cap on memory regions".into(),
        format!(
            "Measured by `boltmesh limits` {}, with each probe in a child process.",
            report.boltmesh
        ),
    ];
    if !report
        .machines
        .iter()
        .all(|machine| machine.source == Source::System && machine.system.starts_with("macOS"))
    {
        parts.push("**These figures are not from macOS's own verbs library, so do not file them as Apple's.**".into());
    }
    parts.extend(request(&report));
    let problems = summary::problems(&report);
    if !problems.is_empty() {
        parts.push("## Problems found".into());
        parts.push(lines(
            problems
                .iter()
                .map(|problem| format!("- {}", problem.diagnostic.cause)),
        ));
    }
    parts.extend(summary::blocks(&report, true).iter().map(block));
    parts.push("## Steps to reproduce".into());
    parts.push(
        "1. Enable RDMA on two Macs, and join them with a Thunderbolt 5 cable.\n\
         2. Save the program below as `regions.c` on one of them.\n\
         3. Run `cc regions.c -lrdma -o regions && ./regions`."
            .into(),
    );
    parts.push(format!("```c\n{REPRODUCTION}```\n"));
    parts.join("\n\n")
}

/// What was expected and what happened, as the form asks.
fn request(report: &Report) -> Vec<String> {
    let diagnoses = report
        .machines
        .iter()
        .filter_map(|machine| machine.regions.as_ref());
    let Some(regions) =
        diagnoses.min_by_key(|regions| (regions.end == End::Stopped, regions.measured))
    else {
        return Vec::new();
    };
    let mut expected = "`ibv_reg_mr` should grant the regions that `max_mr` advertises, and \
                        return NULL beyond them."
        .to_owned();
    if report.needs.iter().any(|need| need.fits == Some(false)) {
        expected += " The cap should leave room for the libraries below; JACCL, MLX's RDMA \
                     back end, registers each of its buffers as a region.";
    }
    let actual = format!(
        "Regions of 512 KiB on one device: {}.",
        summary::region_cap(regions)
    );
    vec!["## Expected".into(), expected, "## Actual".into(), actual]
}

/// Renames the devices that are not named as Apple's are, since Linux can name one after its GUID.
fn anonymous(report: &Report) -> Report {
    let mut report = report.clone();
    let mut seen: Vec<String> = Vec::new();
    let mut rename = |name: &mut String| {
        let number = name
            .strip_prefix("rdma_en")
            .and_then(|number| number.parse::<u8>().ok());
        if number.is_none() {
            if !seen.contains(name) {
                seen.push(name.clone());
            }
            *name = format!(
                "device{}",
                seen.iter().take_while(|other| *other != name).count()
            );
        }
    };
    for machine in &mut report.machines {
        machine
            .devices
            .iter_mut()
            .for_each(|device| rename(&mut device.name));
        machine
            .regions
            .iter_mut()
            .for_each(|regions| rename(&mut regions.device));
    }
    report
        .cables
        .iter_mut()
        .flat_map(|cable| &mut cable.ends)
        .for_each(|end| rename(&mut end.device));
    report
}

fn block(block: &Block) -> String {
    match block {
        Block::Heading(text) => format!("## {text}"),
        Block::Facts(facts) => lines(
            facts
                .iter()
                .map(|(topic, text)| format!("- **{topic}:** {text}")),
        ),
        Block::Table(table) => table.markdown().trim_end().into(),
    }
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}
