//! The list of the tests that every link must pass.

/// Runs the whole contract on the links that `$mesh` makes, and calls `$after` after each test.
macro_rules! conformance {
    ($mesh:expr) => {
        crate::conformance!($mesh, || ());
    };
    ($mesh:expr, $after:expr) => {
        crate::conformance!($mesh, $after; contract:
            a_fresh_link_is_idle,
            every_size_arrives_from_a_slot,
            every_size_arrives_from_other_memory,
            a_reservation_commits_to_nothing,
            one_payload_reaches_several_peers,
            held_messages_stay_intact_until_nearly_full,
            a_full_link_pushes_back_and_recovers,
            both_directions_run_at_once,
            what_is_settled_arrives_without_the_sender,
            a_warm_link_allocates_nothing
        );
    };
    ($mesh:expr, $after:expr; $suite:ident: $($test:ident),+) => {
        $(#[test]
        fn $test() {
            crate::$suite::$test($mesh);
            $after();
        })+
    };
}
pub(crate) use conformance;
