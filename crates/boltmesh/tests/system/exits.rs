//! However a rank ends, no receive stays posted. The harness asks the device after every exit.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use boltmesh::events::Event;
use boltmesh::{ErrorKind, Group, Op, Result};
use rustix::process::Signal;

use crate::harness::cabling::{line, mesh, pair};
use crate::harness::case::Case;
use crate::harness::rank::OWNED_VARIABLE;
use crate::harness::{Job, MIB, Setup};

tests![
    one_rank_ends_in_each_way_while_others_wait,
    all_ranks_end_in_each_way_at_once,
    ranks_end_one_by_one,
    a_huge_reason_is_cut_and_still_arrives,
    signals_in_the_middle_of_traffic,
    a_hosts_own_signal_handler_is_left_alone,
    a_default_that_the_host_puts_back_still_closes,
    a_signal_ends_a_rank_that_is_stuck_in_the_driver,
    a_panic_in_a_call_fails_the_job_and_leaves_the_buffers,
    the_launcher_hears_of_a_failure_before_the_program,
    exit_while_another_thread_is_in_a_call,
    closing_ends_calls_and_can_be_repeated,
    what_a_rank_sent_outlives_it,
    exit_handlers_may_still_make_calls,
    a_forked_child_is_no_rank_and_closes_nothing,
    a_forked_child_does_not_hide_its_parents_death,
];

/// Each way, what the others report, and the exit code or else the signal.
const WAYS: [(&str, ErrorKind, Option<i32>, Option<c_int>); 9] = [
    ("return", ErrorKind::Left, Some(0), None),
    ("drop", ErrorKind::Left, Some(0), None),
    ("close", ErrorKind::Left, Some(5), None),
    ("exit", ErrorKind::Left, Some(3), None),
    ("panic", ErrorKind::Left, Some(101), None),
    ("abort", ErrorKind::Aborted, Some(4), None),
    ("SIGTERM", ErrorKind::Aborted, None, Some(libc::SIGTERM)),
    ("SIGINT", ErrorKind::Aborted, None, Some(libc::SIGINT)),
    ("SIGHUP", ErrorKind::Aborted, None, Some(libc::SIGHUP)),
];

fn busy_job(mut setup: Setup, way: &str) -> Job {
    if way == "drop" {
        setup = setup.env(OWNED_VARIABLE, "1");
    }
    let mut job = setup.join();
    job.run((), |world, ()| Case::sum(MIB, 0).sparse(true).check(world));
    job
}

fn leave(job: &mut Job, rank: usize, way: &str) {
    match way {
        "return" | "drop" => job.dismiss(rank),
        "SIGTERM" => job.signal(rank, Signal::TERM),
        "SIGINT" => job.signal(rank, Signal::INT),
        "SIGHUP" => job.signal(rank, Signal::HUP),
        _ => job.start(&[rank], way.to_owned(), |world, way| -> Result<()> {
            match &*way {
                "close" => {
                    world.close()?;
                    // SAFETY: it ends the process, running no handler that might close for us.
                    unsafe { libc::_exit(5) }
                }
                "abort" => {
                    world.abort("the model is missing");
                    std::process::exit(4)
                }
                "exit" => std::process::exit(3),
                _ => panic!("as the test asked"),
            }
        }),
    }
}

fn one_rank_ends_in_each_way_while_others_wait() {
    for (index, (way, kind, code, signal)) in WAYS.into_iter().enumerate() {
        for setup in [
            Setup::cabled(mesh(3)),
            Setup::cabled(line(3)).device("harsh"),
        ] {
            let (mut job, departed) = (busy_job(setup, way), index % 3);
            let others = job.all_but(departed);
            job.start(&others, (), |world, ()| Case::sum(8 * MIB, 1).check(world));
            leave(&mut job, departed, way);
            let status = job.await_exit(departed);
            assert_eq!((status.code(), status.signal()), (code, signal), "{way}");
            let words = match way {
                "abort" => "the model is missing",
                "SIGTERM" | "SIGINT" | "SIGHUP" => way,
                _ => "exited",
            };
            job.fails(&others, kind, departed, &[words]);
            job.end();
        }
    }
}

fn all_ranks_end_in_each_way_at_once() {
    for (way, _, code, signal) in WAYS {
        let mut job = busy_job(Setup::cabled(mesh(4)), way);
        job.all()
            .into_iter()
            .for_each(|rank| leave(&mut job, rank, way));
        for rank in job.all() {
            let status = job.await_exit(rank);
            assert_eq!((status.code(), status.signal()), (code, signal), "{way}");
        }
        job.assert_devices(|device| device.queue_pairs == 0);
        assert!(!job.end().contains("boltmesh: "), "{way}");
    }
}

fn ranks_end_one_by_one() {
    for setup in [Setup::cabled(mesh(4)), Setup::shm(4), Setup::tcp(4)] {
        let mut job = setup.join();
        for departed in [0, 3] {
            job.dismiss(departed);
            assert!(job.await_exit(departed).success());
        }
        // Longer than the time after which a death would be reported.
        std::thread::sleep(Duration::from_millis(1300));
        job.start(&[1], (), |world, ()| world.send(&vec![7_u8; 5 * MIB], 2));
        job.start(&[2], (), |world, ()| {
            world.recv(&mut vec![0_u8; 5 * MIB], 1)
        });
        job.results(&[1, 2]);
        job.end_quietly();
    }
}

fn a_huge_reason_is_cut_and_still_arrives() {
    let mut job = Setup::shm(2).join();
    job.start(&[0], (), |world, ()| -> Result<()> {
        Err(world.abort(&"€".repeat(MIB)))
    });
    job.start(&[1], (), |world, ()| world.barrier());
    job.fails(&[0, 1], ErrorKind::Aborted, 0, &["gave up (€", "€...)"]);
    job.end();
}

fn signals_in_the_middle_of_traffic() {
    for settings in ["", "harsh"] {
        let mut job = Setup::cabled(mesh(4)).device(settings).join();
        job.keep_busy();
        job.signal(1, Signal::TERM);
        assert_eq!(job.await_exit(1).signal(), Some(libc::SIGTERM));
        job.fails(&[0, 2, 3], ErrorKind::Aborted, 1, &["stopped by SIGTERM"]);
        job.end();

        // Ctrl-C reaches every rank.
        let mut job = Setup::cabled(mesh(4)).device(settings).join();
        job.keep_busy();
        job.all()
            .into_iter()
            .for_each(|rank| job.signal(rank, Signal::INT));
        for rank in job.all() {
            assert_eq!(job.await_exit(rank).signal(), Some(libc::SIGINT));
        }
    }
}

fn a_hosts_own_signal_handler_is_left_alone() {
    static CAUGHT: AtomicBool = AtomicBool::new(false);
    extern "C" fn catch(_: c_int) {
        CAUGHT.store(true, SeqCst);
    }
    let mut job = Setup::cabled(pair(1)).join();
    job.run((), |world, ()| {
        // SAFETY: the handler only sets a flag.
        unsafe {
            libc::signal(
                libc::SIGTERM,
                catch as extern "C" fn(c_int) as libc::sighandler_t,
            );
            libc::raise(libc::SIGTERM);
        }
        assert!(CAUGHT.load(SeqCst));
        std::thread::sleep(Duration::from_millis(200));
        Case::sum(100, 0).check(world)
    });
    job.end_quietly();
}

fn a_default_that_the_host_puts_back_still_closes() {
    let mut job = Setup::cabled(pair(1)).join();
    job.start(&[0], (), |_, ()| {
        // SAFETY: zeroes are a valid action, which is only written to.
        unsafe {
            libc::signal(libc::SIGTERM, libc::SIG_DFL);
            let mut action: libc::sigaction = std::mem::zeroed();
            while action.sa_sigaction == libc::SIG_DFL {
                std::thread::sleep(Duration::from_millis(5));
                libc::sigaction(libc::SIGTERM, std::ptr::null(), &raw mut action);
            }
        }
        Ok(())
    });
    job.results(&[0]);
    job.signal(0, Signal::TERM);
    assert_eq!(job.await_exit(0).signal(), Some(libc::SIGTERM));
    job.end();
}

/// A buffer whose page fault never returns keeps the engine's lock for ever, as a stuck post would.
fn a_signal_ends_a_rank_that_is_stuck_in_the_driver() {
    extern "C" fn never_return(_: c_int) {
        eprintln!("stuck");
        loop {
            std::thread::sleep(Duration::from_secs(60));
        }
    }
    let mut job = Setup::cabled(pair(1)).timeout(10).join();
    job.start(&[0], (), |world, ()| {
        let handler = never_return as extern "C" fn(c_int) as libc::sighandler_t;
        // SAFETY: the page is mapped, and the first read of it never ends.
        unsafe {
            libc::signal(libc::SIGSEGV, handler);
            libc::signal(libc::SIGBUS, handler);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
            let page = libc::mmap(std::ptr::null_mut(), 4096, libc::PROT_NONE, flags, -1, 0).cast();
            let send = boltmesh::Operation::Send { to: 1 };
            world.call(send, boltmesh::DType::U8, 64, page, std::ptr::null_mut())
        }
    });
    job.until("the rank was stuck", |job| job.log(0).contains("stuck"));
    job.excuse(0);
    job.signal(0, Signal::TERM);
    assert_eq!(job.await_exit(0).signal(), Some(libc::SIGTERM));
}

fn a_panic_in_a_call_fails_the_job_and_leaves_the_buffers() {
    static mut OUTPUT: [u8; 4] = [7; 4];
    let mut job = Setup::cabled(pair(1)).join();
    job.start(&[0], (), |world, ()| {
        boltmesh::set_interrupt_check(Some(Box::new(|| panic!("as the test asked"))));
        // SAFETY: this rank has one task at a time.
        let sum = || world.all_reduce(&[1; 4], unsafe { &mut *{ &raw mut OUTPUT } }, Op::Sum);
        Ok(std::panic::catch_unwind(std::panic::AssertUnwindSafe(sum)).is_err())
    });
    assert_eq!(job.results(&[0]), [true]);
    job.start(&[1], (), |world, ()| {
        world.all_reduce_in_place(&mut [1_u8; 4], Op::Sum)?;
        world.barrier()
    });
    job.fails(&[1], ErrorKind::Aborted, 0, &["panicked"]);
    // SAFETY: as above.
    job.start(&[0], (), |_, ()| Ok(unsafe { OUTPUT } == [7; 4]));
    assert_eq!(job.results(&[0]), [true]);
    job.end();
}

fn the_launcher_hears_of_a_failure_before_the_program() {
    let mut job = Job::new(Setup::shm(3));
    let file = job.file("matrix.events", "");
    job.spawn_all(|_, _| {});
    job.await_joining();
    let events = || {
        let lines = std::fs::read_to_string(&file).unwrap();
        Vec::from_iter(
            lines
                .lines()
                .filter_map(|line| Event::parse(line.as_bytes())),
        )
    };
    assert_eq!(events(), vec![Event::Joined; 3]);
    let (kind, rank) = (ErrorKind::Aborted, Some(1));
    job.start(&[1], (), |world, ()| -> Result<()> {
        Err(world.abort("no reason"))
    });
    job.fails(&[1], kind, rank, &[]);
    assert_eq!(events()[3], Event::Failed { kind, rank });
    // The others are in no call.
    job.until("all had told", |_| events().len() == 6);
    assert_eq!(events()[3..], vec![Event::Failed { kind, rank }; 3]);
    job.end();
}

fn exit_while_another_thread_is_in_a_call() {
    let mut job = Setup::cabled(mesh(3)).join();
    job.start(&job.all(), (), |world, ()| -> Result<()> {
        let work = |world: Group| loop {
            Case::sum(MIB, 0).check(&world)?;
        };
        if world.rank() != 1 {
            return work(world.clone());
        }
        let clone = world.clone();
        std::thread::spawn(move || work(clone));
        while world.stats().calls < 5 {
            std::thread::sleep(Duration::from_millis(1));
        }
        std::process::exit(3)
    });
    assert_eq!(job.await_exit(1).code(), Some(3));
    job.fails(&[0, 2], ErrorKind::Left, 1, &[]);
    job.end_quietly();
}

fn closing_ends_calls_and_can_be_repeated() {
    let mut job = Setup::cabled(pair(1)).join();
    job.start(&[0], (), |world, ()| {
        let clone = world.clone();
        let waiter = std::thread::spawn(move || clone.recv(&mut [0], 1));
        while world.stats().calls == 0 {
            std::thread::yield_now();
        }
        world.close()?;
        assert_eq!(
            waiter.join().unwrap().unwrap_err().kind(),
            ErrorKind::Closed
        );
        world.close()?;
        world.barrier()
    });
    job.fails(
        &[0],
        ErrorKind::Closed,
        None,
        &["rank 0 has closed the job"],
    );
    job.until("both ends released their devices", |job| {
        job.report()
            .devices
            .iter()
            .all(|device| device.regions + device.queue_pairs == 0)
    });
    job.end_quietly();
}

fn what_a_rank_sent_outlives_it() {
    for setup in [
        Setup::cabled(pair(2)).env("BOLTMESH_DEPTH", "1"),
        Setup::shm(2),
        Setup::tcp(2),
    ] {
        let mut job = setup.join();
        job.start(&[0], (), |world, ()| {
            world.send(&vec![7_u8; MIB], 1)?;
            world.broadcast(&mut vec![9_u8; MIB], 0)
        });
        job.dismiss(0);
        assert!(job.await_exit(0).success());
        job.start(&[1], (), |world, ()| {
            let mut data = vec![0_u8; 2 * MIB];
            world.broadcast(&mut data[..MIB], 0)?;
            world.recv(&mut data[MIB..], 0)?;
            assert!(data == [vec![9; MIB], vec![7; MIB]].concat());
            world.recv(&mut data, 0)
        });
        job.fails(&[1], ErrorKind::Left, 0, &["recv #2"]);
        job.end_quietly();
    }
}

fn exit_handlers_may_still_make_calls() {
    extern "C" fn last_call() {
        Case::sum(MIB, 0).check(&boltmesh::init().unwrap()).unwrap();
        eprintln!("served");
    }
    let mut job = Setup::cabled(pair(1)).join();
    job.run((), |world, ()| {
        // SAFETY: the handler lives as long as the process.
        unsafe { libc::atexit(last_call) };
        world.set_finishing(true);
        Ok(())
    });
    assert_eq!(job.end(), "served\nserved\n");
}

fn a_forked_child_is_no_rank_and_closes_nothing() {
    for setup in [Setup::cabled(pair(1)), Setup::shm(2), Setup::tcp(2)] {
        let mut job = setup.join();
        job.run((), |world, ()| {
            world.barrier()?;
            for signal in [0, libc::SIGTERM] {
                let mut status = 0;
                // SAFETY: the child takes no lock but the allocator's, which is safe across a fork.
                unsafe {
                    let child = libc::fork();
                    if child == 0 {
                        let refused = world.barrier().is_err_and(|e| e.kind() == ErrorKind::Usage)
                            && world.stats().calls == 0;
                        libc::raise(signal);
                        libc::exit(if refused && world.close().is_ok() {
                            0
                        } else {
                            1
                        });
                    }
                    libc::waitpid(child, &raw mut status, 0);
                }
                assert_eq!(status, signal);
            }
            Case::sum(MIB, 0).check(world)
        });
        job.end_quietly();
    }
}

fn a_forked_child_does_not_hide_its_parents_death() {
    let mut job = Setup::cabled(pair(1)).join();
    job.start(&[0], (), |_, ()| {
        // SAFETY: the child only waits for the end of its input, which comes with the test's.
        unsafe {
            if libc::fork() == 0 {
                libc::read(0, [0_u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        }
        Ok(())
    });
    job.results(&[0]);
    job.start(&[1], (), |world, ()| world.barrier());
    job.kill(0);
    job.fails(&[1], ErrorKind::Died, 0, &[]);
    job.end();
}
