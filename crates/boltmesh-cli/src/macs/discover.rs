//! `boltmesh discover`.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use boltmesh_cluster::jaccl::Compatibility;
use boltmesh_cluster::macos::Depth;
use boltmesh_cluster::setup::{self, Plan, Step};
use boltmesh_cluster::text::{count, shell_word};
use boltmesh_cluster::{Cluster, End, Finding, Hostfile, Severity, doctor, draw};

use boltmesh_output::{print, tell};
use serde_json::{Value, json};

use super::apply::{self, Changes};
use super::files;
use super::report::{self, Page};
use super::survey::{MacArgs, Survey};

/// Find the Thunderbolt cables, set their ports up and write the hostfile
#[derive(clap::Args)]
#[command(after_help = "Examples:
  boltmesh discover --hosts studio-a,studio-b
  boltmesh discover --hosts studio-a,studio-b --output-hostfile hosts.json --auto-setup --persist
  boltmesh discover --hostfile hosts.json --undo")]
pub struct Args {
    #[command(flatten)]
    macs: MacArgs,
    /// Write the hostfile here
    #[arg(long, value_name = "FILE")]
    output_hostfile: Option<PathBuf>,
    /// Also put the hostfile at the same path on every Mac
    #[arg(long, requires = "output_hostfile")]
    copy: bool,
    /// Run the commands that set the ports up, with sudo, instead of printing them
    #[arg(long)]
    auto_setup: bool,
    /// Install a launch daemon that repeats the set-up after a restart
    #[arg(long, requires = "auto_setup")]
    persist: bool,
    /// Put back what --auto-setup and --persist changed
    #[arg(long, conflicts_with_all = ["auto_setup", "persist", "output_hostfile", "copy"])]
    undo: bool,
    /// Print the cabling as Graphviz DOT; the report goes to standard error
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    /// Write a picture of the cabling here
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

/// All that a run has to report.
struct Outcome {
    cluster: Cluster,
    changes: Changes,
    hostfile: Option<Hostfile>,
    findings: Vec<Finding>,
    /// What became of the files, a sentence each.
    files: Vec<String>,
}

impl Args {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let survey = self.macs.resolve(self.json)?;
        let mut cluster = survey.ask(Depth::Cables);
        let changes = if self.undo {
            apply::converge(&survey, &mut cluster, Plan::undo)
        } else if cluster.matrix().is_none() {
            // A silent Mac's networks are unknown, so no subnet could be called free.
            Changes::planned(Plan::nothing(&cluster, Vec::new()))
        } else if self.auto_setup {
            let before = cluster.clone();
            let mut changes = apply::converge(&survey, &mut cluster, |cluster| {
                Plan::set_up(cluster, self.persist)
            });
            let renumbering = doctor::renumbering(&before, &cluster, self.persist);
            changes.left.findings.extend(renumbering);
            changes
        } else if cluster.needs_tcp() && doctor::bridge_loop(&cluster).is_none() {
            Changes::planned(Plan::nothing(&cluster, Vec::new()))
        } else {
            Changes::planned(Plan::set_up(&cluster, false))
        };
        let hostfile = cluster
            .hostfile(self.envs_to_keep(&survey))
            .filter(|_| !self.undo);
        let findings = self.findings(&cluster, &changes, hostfile.as_ref());
        let mut outcome = Outcome {
            cluster,
            changes,
            hostfile,
            findings,
            files: Vec::new(),
        };
        self.write_files(&survey, &mut outcome);
        outcome.findings.sort_by_key(|finding| finding.severity);

        if self.json {
            report::print_json(outcome.to_json()?, &outcome.findings)?;
        } else if self.dot {
            print(draw::dot(&outcome.cluster))?;
            let page = Page::for_stream(&io::stderr());
            tell(self.describe(&outcome, page).text());
        } else {
            let page = Page::for_stream(&io::stdout());
            self.describe(&outcome, page).print()?;
        }
        Ok(report::exit_code(&outcome.findings))
    }

    /// The `envs` of the hostfile that was read, or else of the one about to be replaced.
    fn envs_to_keep(&self, survey: &Survey) -> Vec<String> {
        let replaced = || {
            let path = self
                .output_hostfile
                .as_deref()
                .filter(|path| path.is_file())?;
            Hostfile::parse(&files::read(path).ok()?).ok()
        };
        survey
            .hostfile
            .clone()
            .or_else(replaced)
            .map(|file| file.envs)
            .unwrap_or_default()
    }

    fn findings(
        &self,
        cluster: &Cluster,
        changes: &Changes,
        hostfile: Option<&Hostfile>,
    ) -> Vec<Finding> {
        let mut findings = if self.undo {
            cluster.findings.clone()
        } else {
            doctor::cabling(cluster)
        };
        findings.extend(changes.left.findings.iter().map(|finding| {
            match self.auto_setup || self.undo {
                true => finding.clone(),
                false => finding.clone().with_severity(Severity::Warning),
            }
        }));
        if let Some(found) = doctor::bridge_loop(cluster) {
            let mut warning = found.with_severity(Severity::Warning);
            if self.undo {
                warning.diagnostic.next =
                    "unplug cables until no loop is left, or set the ports up again".to_owned();
            }
            findings.push(warning);
        }
        if let Some(first) = hostfile
            .map(|file| &file.hosts[0])
            .filter(|host| host.ips.is_empty())
        {
            let cause = format!(
                "{} has no address at which the other ranks could meet it",
                first.ssh
            );
            findings.push(
                Finding::error(
                    "coordinator",
                    cause,
                    "connect the Macs to one Ethernet or Wi-Fi network",
                )
                .on(&first.ssh),
            );
        }
        findings
    }

    fn write_files(&self, survey: &Survey, outcome: &mut Outcome) {
        if let Some(path) = &self.svg {
            outcome.write(path, &draw::svg(&outcome.cluster));
        }
        let Some(path) = &self.output_hostfile else {
            return;
        };
        let Some(text) = outcome.hostfile.as_ref().map(Hostfile::to_json) else {
            return outcome
                .files
                .push(format!("Did not write {}.", path.display()));
        };
        if outcome.write(path, &text) && self.copy {
            let failures = copy(survey, path, &text);
            let copies = survey.names.len().saturating_sub(failures.len());
            outcome.files.push(format!(
                "Copied it to the same path on {}.",
                count(copies, "Mac")
            ));
            outcome.findings.extend(failures);
        }
    }

    fn describe(&self, outcome: &Outcome, mut page: Page) -> Page {
        let Outcome {
            cluster, changes, ..
        } = outcome;
        if !self.undo {
            page.paragraph(draw::terminal(cluster).lines());
            page.table(cluster.cables.iter().map(|cable| {
                let end = |end: &End| format!("{} (port {})", cluster.label(end), end.port);
                let [from, to] = cable.ends.each_ref().map(end);
                [("from", from), ("to", to), ("speed", report::speed(cable))]
            }));
        }
        let changing = self.auto_setup || self.undo;
        steps(&mut page, cluster, "Changed:", &changes.done);
        let pending = if changing {
            "Still to do:"
        } else {
            "To set the ports up, add --auto-setup, or run these yourself:"
        };
        steps(&mut page, cluster, pending, &changes.left.steps);
        page.findings(&outcome.findings, "");
        if changes.done.iter().all(Vec::is_empty) && changing {
            page.line(match (report::is_ok(&outcome.findings), self.undo) {
                (true, true) => "There was nothing to undo.",
                (true, false) => "The ports were already set up; nothing was changed.",
                (false, _) => "Nothing was changed.",
            });
        }
        if let Some(hostfile) = &outcome.hostfile {
            page.line(&jaccl_sentence(
                cluster,
                &Compatibility::of(hostfile.matrix()),
            ));
        }
        outcome
            .files
            .iter()
            .for_each(|sentence| page.line(sentence));
        page.line(&report::totals(cluster, &outcome.findings));
        page
    }
}

impl Outcome {
    /// Writes a file, and says whether that worked.
    fn write(&mut self, path: &Path, text: &str) -> bool {
        let written = files::write(path, text);
        self.files.extend(
            written
                .is_ok()
                .then(|| format!("Wrote {}.", path.display())),
        );
        written
            .map_err(|finding| self.findings.push(*finding))
            .is_ok()
    }

    fn to_json(&self) -> serde_json::Result<Value> {
        let changes = self
            .cluster
            .macs
            .iter()
            .zip(&self.changes.done)
            .zip(&self.changes.left.steps);
        let setup = changes.map(|((mac, done), left)| {
            let (done, left) = (commands(done), commands(left));
            json!({"ssh": mac.name, "done": done, "to_do": left})
        });
        let mut report = report::cluster_json(&self.cluster);
        report["setup"] = setup.collect();
        report["jaccl"] = json!(
            self.hostfile
                .as_ref()
                .map(|file| Compatibility::of(file.matrix()))
        );
        report["hostfile"] = self.hostfile.as_ref().map_or(Ok(Value::Null), |file| {
            serde_json::from_str(&file.to_json())
        })?;
        Ok(report)
    }
}

fn commands(steps: &[Step]) -> Vec<String> {
    steps
        .iter()
        .filter(|step| step.needs_root())
        .map(Step::to_string)
        .collect()
}

fn steps(page: &mut Page, cluster: &Cluster, heading: &str, steps: &[Vec<Step>]) {
    let by_mac = cluster
        .macs
        .iter()
        .zip(steps)
        .map(|(mac, steps)| (mac, commands(steps)));
    for (index, (mac, commands)) in by_mac
        .filter(|(_, commands)| !commands.is_empty())
        .enumerate()
    {
        if index == 0 {
            page.line(heading);
        }
        page.line(&format!("  # on {}", mac.name));
        commands
            .iter()
            .for_each(|command| page.line(&format!("  {command}")));
    }
    page.gap();
}

fn jaccl_sentence(cluster: &Cluster, jaccl: &Compatibility) -> String {
    if cluster.needs_tcp() {
        return "The hostfile lists no RDMA devices, so boltmesh will use TCP. Stock JACCL cannot \
                run on these Macs."
            .to_owned();
    }
    let Some(obstacle) = jaccl.mesh_obstacle(|rank| cluster.macs[rank].name.clone()) else {
        return "Stock JACCL could use this cabling too, as a full mesh.".to_owned();
    };
    match &jaccl.ring_order {
        Some(_) if jaccl.ring => {
            format!("Stock JACCL could use this cabling only as a ring: {obstacle}.")
        }
        Some(order) => {
            let names: Vec<String> = order
                .iter()
                .map(|&rank| shell_word(&cluster.macs[rank].name))
                .collect();
            format!(
                "Stock JACCL could use this cabling only as a ring, with --hosts {}: {obstacle}.",
                names.join(",")
            )
        }
        None => format!("boltmesh can use this cabling, but stock JACCL cannot: {obstacle}."),
    }
}

/// Puts the hostfile at the same absolute path on every Mac, and returns a finding for each that fails.
fn copy(survey: &Survey, path: &Path, text: &str) -> Vec<Finding> {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    let failure = |name: &str, why: &str| {
        let cause = format!(
            "cannot copy the hostfile to {} on {name}: {why}",
            path.display()
        );
        Finding::error(
            "copy",
            cause,
            "choose a path that every Mac can write, such as /Users/Shared/hosts.json",
        )
        .on(name)
    };
    let Some(word) = path.to_str().map(shell_word) else {
        return survey
            .names
            .iter()
            .map(|name| failure(name, "macOS takes only UTF-8 paths"))
            .collect();
    };
    let script = setup::write_file_script(&word, text);
    let replies = survey.run(&Vec::from_iter(0..survey.names.len()), |_| script.clone());
    let failed = replies.iter().filter(|(_, reply)| !reply.succeeded());
    let failures = failed.map(|(rank, reply)| failure(&survey.names[*rank], &reply.complaint()));
    failures.collect()
}
