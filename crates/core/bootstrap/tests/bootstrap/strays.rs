//! Callers and listeners that do not belong to the job.

use crate::*;

const GREETING: &[u8] = b"boltmesh\x02\0\0\0................................";

#[test]
fn a_wrong_secret_is_told_so_and_disturbs_nobody() {
    let job = Job::new(2);
    let host = job.start(0);
    for secret in [None, Some(b"guess".to_vec())] {
        let rank = job.start_with(1, |i| i.secret = secret);
        failed([rank], Some(1), &["rank 1", "secret"]);
    }
    boltmesh_bootstrap::refuse(Some(1), &job.coordinator, None, "stop", "stop");
    connected(vec![host, job.start(1)]);
}

#[test]
fn a_time_out_mentions_a_caller_with_the_wrong_secret() {
    let job = Job::new(3);
    let host = job.start(0);
    failed([job.start_with(1, |i| i.secret = None)], Some(1), &[]);
    let hasty = job.start_with(2, |i| i.timeout = Duration::from_secs(1));
    failed(
        [host, hasty],
        Some(1),
        &["rank 1 did not", "another secret"],
    );
}

#[test]
fn silent_slow_and_malformed_callers_disturb_nobody() {
    let job = Job::new(3);
    let host = job.start(0);
    let mut rng = fastrand::Rng::with_seed(3);
    let strays: Vec<_> = (0..700)
        .filter_map(|n| {
            let mut noise = vec![0; rng.usize(..300)];
            rng.fill(&mut noise);
            let bytes = match n % 7 {
                0 | 1 => Vec::new(),
                2 => GREETING[..rng.usize(..GREETING.len())].to_vec(),
                3 => noise,
                4 => [GREETING, &noise].concat(),
                5 => [GREETING, &(noise.len() as u32).to_le_bytes(), &noise].concat(),
                _ => [GREETING, &1000u32.to_le_bytes(), &noise].concat(),
            };
            let mut stray = job.call();
            let _ = stray.write_all(&bytes);
            (n % 10 != 0).then_some(stray)
        })
        .collect();
    connected(vec![host, job.start(1), job.start(2)]);
    drop(strays);
}

#[test]
fn a_caller_of_another_version_is_sent_ours() {
    let job = Job::new(2);
    let host = job.start(0);
    let (mut caller, mut stable) = (job.call(), [0; 12]);
    caller.write_all(b"boltmesh\x07\0\0\0anything").unwrap();
    caller.read_exact(&mut stable).unwrap();
    assert_eq!(stable, GREETING[..12]);
    connected(vec![host, job.start(1)]);
}

#[test]
fn a_listener_that_is_not_this_jobs_is_not_believed_or_given_the_secret() {
    let unproved = [GREETING, &49u32.to_le_bytes(), &[0; 49]].concat();
    for (answer, blamed, words) in [
        (
            &b"HTTP/1.1 400 Bad Request\r\n"[..],
            None,
            "another program",
        ),
        (b"boltmesh\x07\0\0\0", Some(1), "wire versions 2 and 7"),
        (&unproved, Some(1), "secret"),
    ] {
        let (listener, job) = impostor();
        let rank = job.start(1);
        let (mut caller, mut heard) = (listener.accept().unwrap().0, Vec::new());
        caller.write_all(answer).unwrap();
        failed([rank], blamed, &["rank 1", words]);
        let _ = caller.read_to_end(&mut heard);
        let secret = SECRET.unwrap();
        assert!(!heard.windows(secret.len()).any(|window| window == secret));
    }
}

#[test]
fn garbage_from_a_listener_is_an_error() {
    let (listener, job) = impostor();
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..200 {
        let mut noise = vec![0; rng.usize(..100)];
        rng.fill(&mut noise);
        let len = [noise.len() as u32, rng.u32(..)][rng.usize(..2)];
        let answer = [
            &GREETING[..rng.usize(..90).min(44)],
            &len.to_le_bytes(),
            &noise,
        ]
        .concat();
        thread::scope(|scope| {
            let observer = scope.spawn(|| observe(&job.coordinator, SECRET));
            let mut caller = listener.accept().unwrap().0;
            let _ = caller.write_all(&answer);
            let _ = caller.shutdown(std::net::Shutdown::Write);
            assert!(observer.join().unwrap().is_err());
        });
    }
}
