//! Carries a plan out, and asks the Macs again to see that it took.

use boltmesh_cluster::setup::{self, Plan, Step};
use boltmesh_cluster::{Cluster, Finding};
use boltmesh_launch::ssh::Reply;

use super::sudo::Sudo;
use super::survey::Survey;

/// macOS reacts to changes by making some of its own, so what is left over gets another try.
const MAX_ROUNDS: usize = 3;
const RESUME: &str =
    "what was done so far stays: run this again to finish, or with --undo to put everything back";

/// What was done to each rank, and what still needs doing.
pub struct Changes {
    pub done: Vec<Vec<Step>>,
    pub left: Plan,
}

impl Changes {
    pub fn planned(plan: Plan) -> Self {
        Self {
            done: vec![Vec::new(); plan.steps.len()],
            left: plan,
        }
    }
}

/// Changes the Macs until `plan` finds nothing more to do, and leaves `cluster` up to date.
pub fn converge(
    survey: &Survey,
    cluster: &mut Cluster,
    plan: impl Fn(&Cluster) -> Plan,
) -> Changes {
    let mut changes = Changes::planned(plan(cluster));
    let mut findings = Vec::new();
    let mut failures: Vec<Option<String>> = vec![None; survey.names.len()];
    let mut sudo = Sudo::default();
    for _ in 0..MAX_ROUNDS {
        let steps = &changes.left.steps;
        let busy: Vec<usize> = (0..steps.len())
            .filter(|&rank| !steps[rank].is_empty())
            .collect();
        if busy.is_empty() {
            break;
        }
        let rooted = busy
            .iter()
            .copied()
            .filter(|&rank| steps[rank].iter().any(Step::needs_root));
        if let Err(finding) = sudo.unlock(survey, rooted.collect()) {
            changes.left.findings.push(*finding);
            return changes;
        }
        let script = |rank: usize| setup::script(&steps[rank], sudo.password(rank));
        for (rank, reply) in survey.run(&busy, script) {
            failures[rank] = account(
                &survey.names[rank],
                &steps[rank],
                &reply,
                &mut changes.done[rank],
                &mut findings,
            );
        }
        let before = std::mem::replace(cluster, survey.ask_again(cluster));
        if before
            .macs
            .iter()
            .zip(&cluster.macs)
            .any(|(before, now)| before.answered && !now.answered)
        {
            changes.left.steps.fill(Vec::new());
            findings.push(Finding::error(
                "setup-failed",
                "a Mac stopped answering while ports were being changed",
                RESUME,
            ));
            break;
        }
        let tried = std::mem::replace(&mut changes.left, plan(cluster));
        if tried.steps == changes.left.steps {
            break;
        }
    }
    for ((name, left), failure) in survey.names.iter().zip(&changes.left.steps).zip(failures) {
        if let Some(step) = left.first() {
            let cause = failure.unwrap_or_else(|| {
                format!("on {name}, `{step}` reports success but does not last")
            });
            findings.push(Finding::error("setup-failed", cause, RESUME).on(name));
        }
    }
    changes.left.findings.extend(findings);
    changes
}

/// Adds the steps that worked to `done`, and returns why the script stopped early, if it did.
fn account(
    name: &str,
    steps: &[Step],
    reply: &Reply,
    done: &mut Vec<Step>,
    warnings: &mut Vec<Finding>,
) -> Option<String> {
    let worked = setup::finished_steps(&reply.stdout);
    for (step, &worked) in steps.iter().zip(&worked) {
        if worked {
            done.push(step.clone());
            continue;
        }
        let cause = format!("on {name}, `{step}` failed; the cables work without it");
        let warning = Finding::warning("setup-step", cause, "run it by hand to see why").on(name);
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }
    let step = steps.get(worked.len())?;
    Some(format!("on {name}, `{step}` failed: {}", reply.complaint()))
}
