//! Tests of how ranks wait, and of what they say meanwhile.

use boltmesh_schedule::Graph;

use super::forwarding::{add_sum, run};
use crate::judge::FatalFault;
use crate::script::{Action, Fault, Script};
use crate::{MS, SECOND, US};

/// As the wait ends, rank 3 hears that rank 1 is through while rank 2 still seems to wait for it.
#[test]
fn a_wait_is_mentioned_once_however_raggedly_it_ends() {
    let mut script = Script::new(0, Graph::line(4, 1));
    let starve = Action::Arm(0, Fault::Starve(2, 600 * MS));
    script.programs[0].threads[0] = vec![Action::Compute(21 * SECOND), starve];
    add_sum(&mut script, 14 << 10, true);
    for life in &run(&script, &FatalFault::None, 0).lives[1..] {
        assert!(
            matches!(&life.warnings[..], [only] if only.contains("20 s for rank 0,")),
            "{:?}",
            life.warnings
        );
    }
}

#[test]
fn an_awaited_rank_that_is_silent_is_named_before_metal_would_end_the_others() {
    let mut script = Script::new(0, Graph::line(3, 1));
    let starve = Action::Arm(0, Fault::Starve(0, 4 * SECOND));
    script.programs[0].threads[0] = vec![starve, Action::Compute(MS)];
    add_sum(&mut script, 14 << 10, true);
    for life in &run(&script, &FatalFault::None, 0).lives[1..] {
        let named = "rank 0 has been silent for 2 s";
        let warnings = &life.warnings;
        assert!(
            matches!(&warnings[..], [only] if only.starts_with(named)),
            "{warnings:?}"
        );
    }
}

/// The other ranks of an idle server wait in a sum for as long as rank 0 has no request.
#[test]
fn an_idle_server_says_nothing() {
    let mut script = Script::new(0, Graph::mesh(3, 1));
    script.programs[0].threads[0].push(Action::Compute(15 * SECOND));
    add_sum(&mut script, 4, false);
    let lives = run(&script, &FatalFault::None, 0).lives;
    assert!(lives.iter().all(|life| life.warnings.is_empty()));
}

#[test]
fn a_small_sum_whose_inputs_have_come_ends_as_it_starts() {
    let mut script = Script::new(0, Graph::mesh(4, 1));
    script.programs[0].threads[0].push(Action::Compute(20 * US));
    add_sum(&mut script, 16 << 10, false);
    let lives = run(&script, &FatalFault::None, 0).lives;
    let fast_path_calls: Vec<_> = lives.iter().map(|life| life.fast_path_calls).collect();
    assert_eq!(fast_path_calls, [1, 0, 0, 0]);
}
