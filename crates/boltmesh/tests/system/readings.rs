//! Each reading of the reports about Apple's driver and system, alone and all together.

use std::process::Command;

use boltmesh::{ErrorKind, Group, Result};

use crate::harness::cabling::{mesh, pair};
use crate::harness::case::{Case, pass_on};
use crate::harness::{Job, KIB, MIB, Setup};
use crate::results::{assert_paths, each_collective};

tests![
    each_reading_on_two_macs,
    all_readings_on_five_macs,
    a_warm_sum_is_one_request_a_peer,
    heavy_each_reading_on_five_and_seven_macs,
    a_cable_is_pulled_and_replugged_by_the_settings,
    linux_a_dead_rank_is_named_where_sockets_refuse_options,
];

const READINGS: [&str; 10] = [
    "max_qp=3,qp_cap=2",
    "mr_size_cap=16384000",
    "max_chain=64",
    "max_chain=1",
    "max_chain=1,long_chain=reject",
    "lost_sends=1",
    "long_recv=fails",
    "long_recv=reject",
    "macos27",
    "harsh,macos27,max_message=65536,pd_leak=false,max_chain=1,long_recv=reject",
];

/// A server's sums: a prefill, and then decode steps whose batch changes at every step.
fn prefill_and_decode(world: &Group) -> Result<()> {
    for batches in [[4, 1, 2], [3, 8, 1]] {
        (0..5).try_for_each(|seed| Case::sum(300 * KIB, seed).check(world))?;
        for batch in batches {
            (0..24).try_for_each(|seed| Case::sum(batch * 4 * KIB, seed).check(world))?;
        }
    }
    Ok(())
}

/// The results are right, come over the cables with no warning, and leave nothing on any device.
fn works(ranks: usize, reading: &str) {
    let settings = format!("{reading},wire_kib=512");
    let mut job = Setup::cabled(mesh(ranks)).device(&settings).join();
    job.run((), |world, ()| {
        each_collective(world, &[3, 14 * KIB, 70_001], false)?;
        Case::sum(4 * MIB + 2, 1).check(world)?;
        prefill_and_decode(world)?;
        pass_on(world, 0, 3 * MIB, 2)
    });
    assert_paths(&mut job, "rdma_");
    job.run((), |world, ()| world.close());
    job.until("every object was released", |job| {
        (job.report().devices.iter())
            .all(|it| it.regions + it.queue_pairs + it.completion_queues + it.domains == 0)
    });
    job.end_quietly();
}

fn each_reading_on_two_macs() {
    READINGS.iter().for_each(|reading| works(2, reading));
}

fn all_readings_on_five_macs() {
    works(5, "macos27");
}

fn a_warm_sum_is_one_request_a_peer() {
    const CALLS: u64 = 200;
    for reading in ["max_qp=3,qp_cap=2", "macos27"] {
        let mut job = Setup::cabled(mesh(3)).device(reading).join();
        for kib in [8, 14, 16, 32] {
            let [cold, warm] = [(); 2].map(|()| {
                job.run(kib, |world, kib| {
                    (0..CALLS).try_for_each(|seed| Case::sum(kib * KIB, seed).check(world))
                });
                job.report().cables[0].ends[0].send_requests
            });
            // A rank that waits for a core acknowledges in a frame of its own. As frames, a sum takes 3 or more.
            let requests = warm - cold;
            assert!(requests < 5 * CALLS / 2, "{reading}, {kib} KiB: {requests}");
        }
        job.end_quietly();
    }
}

fn heavy_each_reading_on_five_and_seven_macs() {
    for ranks in [5, 7] {
        READINGS.iter().for_each(|reading| works(ranks, reading));
    }
}

fn a_cable_is_pulled_and_replugged_by_the_settings() {
    let settings = "pull=1:rdma_en3,pull_ms=4000,replug_ms=100";
    let mut job = Setup::cabled(pair(2)).device(settings).join();
    job.keep_busy();
    job.await_warning(0, "lost the cable on rdma_en3");
    job.until("it is plugged in again", |job| !job.report().cables[1].down);
    job.stop_being_busy();
    job.run((), |world, ()| Case::sum(MIB, 0).check(world));
    assert!(!job.end().contains("rdma_en2"));
}

/// Darwin refuses every option on a connection that was reset. Here each connection acts so from
/// the moment that the bootstrap has set its option.
const REFUSES_OPTIONS: &str = "
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
int setsockopt(int fd, int level, int name, const void *value, socklen_t size) {
    int (*next)(int, int, int, const void *, socklen_t) = dlsym(RTLD_NEXT, \"setsockopt\");
    int met = 0;
    socklen_t met_size = sizeof met;
    if (getsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &met, &met_size) == 0 && met) {
        errno = EINVAL;
        return -1;
    }
    return next(fd, level, name, value, size);
}
";

fn linux_a_dead_rank_is_named_where_sockets_refuse_options() {
    let mut job = Job::new(Setup::tcp(3));
    let (source, library) = (job.file("refuse.c", REFUSES_OPTIONS), job.path("refuse.so"));
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o"])
        .args([&library, &source])
        .arg("-ldl");
    assert!(cc.status().unwrap().success());
    job.spawn_all(|_, command| _ = command.env("LD_PRELOAD", &library));
    job.await_joining();
    job.kill(2);
    job.start(&[0, 1], (), |world, ()| world.barrier());
    job.fails(&[0, 1], ErrorKind::Died, 2, &[]);
    job.end();
}
