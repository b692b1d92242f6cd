//! Jobs that start, and their listener.

use rustix::io::{FdFlags, fcntl_getfd};

use crate::*;

#[test]
fn ranks_start_in_any_order() {
    let job = Job::new(8);
    let mut ranks: Vec<_> = (1..8).rev().map(|rank| job.start(rank)).collect();
    thread::sleep(Duration::from_millis(100));
    ranks.push(job.start(0));
    ranks.reverse();
    for bootstrapped in connected(ranks) {
        assert!(bootstrapped.hosts.iter().all(|host| !host.is_empty()));
        for pair in bootstrapped.peers.iter().flatten() {
            for stream in [&pair.control, &pair.data] {
                assert!(fcntl_getfd(stream).unwrap().contains(FdFlags::CLOEXEC));
                assert!(stream.nodelay().unwrap());
            }
        }
    }
}

#[test]
fn sixty_four_ranks_meet() {
    let job = Job::new(64);
    connected(job.start_all());
}

#[test]
fn one_rank_needs_no_coordinator() {
    let rank = Job::new(1).start_with(0, |i| i.coordinator.clear());
    let bootstrapped = rank.join().unwrap().unwrap();
    assert!(bootstrapped.hosts.len() == 1 && bootstrapped.peers[0].is_none());
}

#[test]
fn the_coordinator_may_be_a_name_and_the_secret_and_time_limit_absent() {
    let job = Job::new(3);
    let change = |config: &mut BootstrapConfig| {
        config.coordinator = job.coordinator.replace("127.0.0.1", "localhost");
        config.secret = None;
        config.timeout = Duration::MAX;
    };
    connected((0..3).map(|rank| job.start_with(rank, change)).collect());
}

#[test]
fn the_coordinator_may_be_ipv6() {
    match Job::at("[::1]:0", 3) {
        Ok(job) => drop(connected(job.start_all())),
        Err(error) => eprintln!("skipped: no IPv6 loopback: {error}"),
    }
}

#[test]
fn the_listener_answers_observers_refuses_latecomers_and_frees_the_port() {
    let job = Job::new(2);
    let status = "é".repeat(1 << 20);
    let answer = status.clone();
    let listener = connected(job.start_all())[0].listener.take().unwrap();
    let guard = listener.serve(move || answer.clone());

    let _silent = job.call();
    assert!(observe(&job.coordinator, SECRET).unwrap() == status);
    let error = observe(&job.coordinator, None).unwrap_err();
    assert!(error.diagnostic.cause.contains("secret"), "{error}");
    failed([job.start(1)], Some(1), &["rank 1 is claimed twice"]);
    failed([job.start(0)], Some(0), &["rank 0 is claimed twice"]);
    let beyond = job.start_with(2, |i| i.size = 3);
    failed([beyond], Some(2), &["rank 2", "already running"]);

    drop(guard);
    let error = observe(&job.coordinator, SECRET).unwrap_err();
    assert!(error.diagnostic.cause.contains("no job"), "{error}");
    connected(job.start_all());
}
