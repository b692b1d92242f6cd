//! A report in words, as blocks that the terminal and the Markdown each lay out in their own way.

use std::fmt;

use boltmesh_base::text::exact_size;
use boltmesh_output::table::Table;

use crate::questions::says;
use crate::report::{
    Cable, Cause, Count, Counts, Device, End, Finding, Machine, QueuePairs, Regions, Report, Scope,
    Source,
};
use crate::survey::OWN_REGIONS;

/// A part of a report.
pub enum Block {
    /// The name of what follows.
    Heading(String),
    /// Sentences, each with its topic.
    Facts(Vec<(&'static str, String)>),
    /// Rows of words.
    Table(Table),
}

pub(crate) fn size(bytes: usize) -> String {
    exact_size(bytes as u64)
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let granted = self.granted;
        match &self.end {
            End::Stopped => write!(f, "{granted}, all that were asked"),
            End::Refused(_) => write!(f, "{granted}, then refused"),
            End::Crashed(how) => write!(f, "{granted}, then a crash ({how})"),
            End::Hung => write!(f, "{granted}, then a hang"),
        }
    }
}

/// The whole report. With `evidence`, it has every trial too.
pub fn blocks(report: &Report, evidence: bool) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut told: Vec<(usize, Vec<_>)> = Vec::new();
    for (rank, machine) in report.machines.iter().enumerate() {
        let who = if report.machines.len() == 1 {
            "This machine".into()
        } else {
            format!("Rank {rank}")
        };
        blocks.push(Block::Heading(format!(
            "{who}: {}, {}",
            machine.system,
            source(machine.source)
        )));
        blocks.push(devices(&machine.devices));
        let facts = diagnosis(machine);
        if let Some((earlier, _)) = told.iter().find(|(_, known)| *known == facts) {
            blocks.push(Block::Facts(vec![(
                "diagnosis",
                format!("the same as rank {earlier}'s"),
            )]));
        } else if let Some(regions) = &machine.regions {
            blocks.push(Block::Facts(facts.clone()));
            told.push((rank, facts));
            if evidence {
                let heading = format!("trial on {}", regions.device);
                blocks.push(table(machine.trials.iter().map(|trial| {
                    [
                        (&*heading, trial.what.clone()),
                        ("granted", trial.result.clone()),
                    ]
                })));
            }
        }
    }
    blocks.push(Block::Heading(
        "Regions that a library needs on each device".into(),
    ));
    let needs = report.needs.iter().map(|need| {
        let fits = need
            .fits
            .map_or("cannot tell", |fits| if fits { "yes" } else { "no" });
        [
            ("library", need.library.clone()),
            ("regions", need.regions.to_string()),
            ("fits", fits.into()),
        ]
    });
    blocks.push(table(needs));
    if !report.cables.is_empty() {
        blocks.push(Block::Heading("Cables".into()));
        let row = |cable| [("cable", name(cable)), ("result", state(cable))];
        blocks.push(table(report.cables.iter().map(row)));
    }
    if let Some(messages) = &report.messages {
        let (largest, advertised) = (
            size(messages.largest_bytes),
            size(messages.advertised_bytes),
        );
        let text =
            format!("{largest} measured on the first cable that works, {advertised} advertised");
        blocks.push(Block::Facts(vec![("largest message", text)]));
    }
    blocks.extend(questions(report));
    blocks
}

fn questions(report: &Report) -> Vec<Block> {
    let (mut tried, mut untried) = (Vec::new(), Vec::new());
    for question in &report.questions {
        let text = ("question", question.question.clone());
        match &question.finding {
            Finding::Settled { answer, detail } => {
                let answer = format!("{}: {detail}", answer.replace('-', " "));
                tried.push([text, ("answer", answer)])
            }
            Finding::Inconclusive { detail } => {
                tried.push([text, ("answer", format!("cannot tell: {detail}"))])
            }
            Finding::Untried { detail } => untried.push([text, ("why", detail.clone())]),
        }
    }
    vec![
        Block::Heading("Where public reports disagree".into()),
        table(tried),
        Block::Heading("Left untried".into()),
        table(untried),
    ]
}

fn table<'a, const N: usize>(rows: impl IntoIterator<Item = [(&'a str, String); N]>) -> Block {
    Block::Table(Table::new(rows).aligned_left())
}

fn source(source: Source) -> &'static str {
    match source {
        Source::System => "the system's verbs library",
        Source::Virtual => "the virtual device (software, not Apple's driver)",
        Source::Custom => "the library that BOLTMESH_VERBS_LIB names",
    }
}

fn devices(devices: &[Device]) -> Block {
    let row = |device: &Device| {
        let count = |count: &Option<Count>| count.as_ref().map_or("-".into(), Count::to_string);
        let port = if device.active { "active" } else { "down" };
        let domains = format!("{} of {}", device.domains_taken, device.advertised.max_pd);
        [
            ("device", device.name.clone()),
            ("port", port.into()),
            ("max_mr", device.advertised.max_mr.to_string()),
            ("regions of 512 KiB", count(&device.regions)),
            ("max_qp", device.advertised.max_qp.to_string()),
            ("queue pairs", count(&device.queue_pairs)),
            ("domains used", domains),
        ]
    };
    table(devices.iter().map(row))
}

fn diagnosis(machine: &Machine) -> Vec<(&'static str, String)> {
    let Some(regions) = &machine.regions else {
        return Vec::new();
    };
    let mut facts = vec![("region cap", region_cap(regions))];
    if regions.end != End::Stopped {
        let counts = match regions.counts {
            Counts::Regions => "regions, whatever their size".into(),
            Counts::Bytes => format!("bytes, about {} MiB", regions.measured.div_ceil(2)),
            Counts::Both => {
                "both regions and bytes: small regions meet one cap, and large ones another".into()
            }
            Counts::Unknown => "cannot tell".into(),
        };
        facts.extend([
            ("it counts", counts),
            ("its scope", scope(regions.scope).into()),
        ]);
        facts.push((
            "its cause",
            format!("{}: {}", cause(regions.cause), regions.because),
        ));
        if !matches!(regions.cause, Cause::Driver | Cause::LockedMemory) {
            facts.push((
                "to be sure",
                "reboot, and run this before any other RDMA program".into(),
            ));
        }
    }
    let studied = machine
        .devices
        .iter()
        .find(|device| device.name == regions.device);
    if let (Some(bytes), Some(device)) = (regions.largest_bytes, studied) {
        let advertised = match device.advertised.max_mr_size {
            u64::MAX => "no limit".into(),
            bytes => format!("{bytes} bytes"),
        };
        facts.push((
            "one region",
            format!("{} was granted; max_mr_size says {advertised}", size(bytes)),
        ));
    }
    facts.extend(
        machine
            .queue_pairs
            .as_ref()
            .map(|pairs| ("queue pairs", queue_pairs(pairs))),
    );
    facts
}

pub(crate) fn region_cap(regions: &Regions) -> String {
    against(regions.measured, regions.advertised, &regions.end)
}

fn against(measured: usize, advertised: usize, end: &End) -> String {
    let next = match end {
        End::Stopped => {
            return format!(
                "no cap up to {measured}, where the probe stops; {advertised} advertised"
            );
        }
        End::Refused(why) => format!("is refused: {why}"),
        End::Crashed(how) => format!("crashes the process ({how})"),
        End::Hung => "hangs the process".into(),
    };
    let claim = match measured.cmp(&advertised) {
        std::cmp::Ordering::Less => format!("lower than the {advertised} advertised"),
        std::cmp::Ordering::Equal => "as advertised".into(),
        std::cmp::Ordering::Greater => format!("more than the {advertised} advertised"),
    };
    format!("{measured}, {claim}; the next {next}")
}

fn queue_pairs(pairs: &QueuePairs) -> String {
    let mut text = against(pairs.measured, pairs.advertised, &pairs.end);
    if let Some(deep) = pairs.measured_deep.filter(|&deep| deep < pairs.measured) {
        text += &format!("; only {deep} at the greatest depth");
    }
    if pairs.scope != Scope::Unknown {
        text += &format!("; {}", scope(pairs.scope));
    }
    if pairs.end != End::Stopped {
        text += &format!("; {}", cause(pairs.cause));
    }
    text
}

fn scope(scope: Scope) -> &'static str {
    match scope {
        Scope::Machine => "per machine, shared by all devices and processes",
        Scope::Device => "per device, shared by all processes",
        Scope::Process => "per process",
        Scope::ProtectionDomain => "per protection domain",
        Scope::Unknown => "cannot tell",
    }
}

fn cause(cause: Cause) -> &'static str {
    match cause {
        Cause::Driver => "the driver's own limit",
        Cause::LikelyDriver => "probably the driver's own limit",
        Cause::Held => "something else was holding some",
        Cause::LikelyHeld => "probably something else was holding some",
        Cause::LockedMemory => "probably the system's limit on locked memory",
        Cause::Unknown => "cannot tell the driver's limit from other programs' use",
    }
}

fn name(
    Cable {
        ends: [near, far], ..
    }: &Cable,
) -> String {
    format!(
        "rank {} {} - rank {} {}",
        near.rank, near.device, far.rank, far.device
    )
}

fn state(cable: &Cable) -> String {
    match (&cable.failure, cable.dead_queue_pairs) {
        (Some(why), _) => format!("FAILED: {why}"),
        (None, 0) => "works both ways".into(),
        (None, dead) => format!(
            "works both ways, on queue pair {}; those before it were dead",
            dead + 1
        ),
    }
}

/// What would keep boltmesh from running, or needs a reboot. A cap in itself is not among them.
pub fn problems(report: &Report) -> Vec<boltmesh_base::Finding> {
    let free_it = "stop other RDMA programs, such as exo; if there are none, reboot that Mac";
    let mut problems = Vec::new();
    let mut add = |code, cause: String, next: &str| {
        problems.push(boltmesh_base::Finding::error(code, cause, next))
    };
    for (rank, machine) in report.machines.iter().enumerate() {
        let on = if report.machines.len() == 1 {
            String::new()
        } else {
            format!(" on rank {rank}")
        };
        if machine.hung {
            let next = "reboot that Mac; if it was only busy, raise --timeout";
            add(
                "hung",
                format!("a probe hung in the driver{on}, so the rest were left out"),
                next,
            );
            continue;
        }
        for device in &machine.devices {
            let regions = device.regions.as_ref().map(|count| count.granted);
            let queue_pairs = device.queue_pairs.as_ref().map_or(0, |count| count.granted);
            let (code, fault) = match (&device.failure, regions) {
                (Some(why), _) => ("device", format!("cannot be measured: {why}")),
                (_, Some(free)) if free < OWN_REGIONS => (
                    "regions",
                    format!("has {free} regions free, and boltmesh needs {OWN_REGIONS}"),
                ),
                _ if device.active && queue_pairs == 0 => (
                    "queue-pairs",
                    "gives no queue pair, and boltmesh needs one".into(),
                ),
                _ => continue,
            };
            add(code, format!("{}{on} {fault}", device.name), free_it);
        }
    }
    for cable in &report.cables {
        if let Some(why) = &cable.failure {
            let next = "`boltmesh doctor` checks both ports, their addresses, and that the hostfile pairs them rightly";
            add(
                "cable",
                format!("the cable {} does not work: {why}", name(cable)),
                next,
            );
        }
    }
    if report.receives_left > 0 {
        let cause = format!(
            "receives were left posted on queue pairs that carried nothing: {}",
            report.receives_left
        );
        add(
            "receives-left",
            cause,
            "that has hung Macs' drivers; reboot before running a job",
        );
    }
    let mut questions = report.questions.iter();
    if questions.any(|question| says(&question.finding, "leak")) {
        add(
            "domain-leak",
            "protection domains leak, and the trial used up one device's".into(),
            "reboot before running a job",
        );
    }
    problems
}
