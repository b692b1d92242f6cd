//! Bootstraps on loopback, with ranks as threads.

mod faults;
mod joining;
mod strays;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use boltmesh_bootstrap::{BootstrapConfig, BootstrapError, Bootstrapped, bootstrap, observe};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

const SECRET: Option<&[u8]> = Some(b"open sesame");
const LONG: Duration = Duration::from_secs(60);

type Rank = JoinHandle<Result<Bootstrapped, BootstrapError>>;

struct Job {
    coordinator: String,
    size: usize,
    /// Bound but not listening, so that no other test is given the port.
    _port: Socket,
}

impl Job {
    fn new(size: usize) -> Self {
        Self::at("127.0.0.1:0", size).unwrap()
    }

    fn at(address: &str, size: usize) -> std::io::Result<Self> {
        // All ranks share this process's descriptors.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let current = Some(maximum.unwrap_or(u64::MAX).min(10_240));
        setrlimit(Resource::Nofile, Rlimit { current, maximum })?;

        let address: std::net::SocketAddr = address.parse().unwrap();
        let mut port = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        port.set_reuse_address(true)?;
        port.bind(&address.into())?;
        let coordinator = port.local_addr()?.as_socket().unwrap().to_string();
        if cfg!(not(target_os = "linux")) {
            // Elsewhere rank 0 could not share it.
            port = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        }
        Ok(Self {
            coordinator,
            size,
            _port: port,
        })
    }

    fn start(&self, rank: usize) -> Rank {
        self.start_with(rank, |_| {})
    }

    fn start_with(&self, rank: usize, change: impl FnOnce(&mut BootstrapConfig)) -> Rank {
        let mut config = BootstrapConfig {
            rank,
            size: self.size,
            coordinator: self.coordinator.clone(),
            secret: SECRET.map(Vec::from),
            terms: vec![("version".into(), "1.0".into())],
            timeout: LONG,
        };
        change(&mut config);
        thread::spawn(move || bootstrap(&config))
    }

    fn start_all(&self) -> Vec<Rank> {
        (0..self.size).map(|rank| self.start(rank)).collect()
    }

    /// Waits until rank 0 lacks exactly these ranks.
    fn await_missing(&self, ranks: &str) {
        until(|| {
            let error = observe(&self.coordinator, SECRET).unwrap_err();
            let expected = format!("waiting for {ranks}");
            error.diagnostic.cause.ends_with(&expected).then_some(())
        });
    }

    fn call(&self) -> TcpStream {
        until(|| TcpStream::connect(&self.coordinator).ok())
    }
}

fn until<T>(mut step: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + LONG;
    loop {
        if let Some(value) = step() {
            return value;
        }
        assert!(Instant::now() < deadline, "no progress");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A listener that plays some other program, and a job that takes it for rank 0.
fn impostor() -> (TcpListener, Job) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut job = Job::new(2);
    job.coordinator = listener.local_addr().unwrap().to_string();
    (listener, job)
}

/// Checks that the ranks connected, and that each connection leads to the right rank and lane.
fn connected(ranks: Vec<Rank>) -> Vec<Bootstrapped> {
    let size = ranks.len();
    let all = ranks.into_iter().map(|rank| rank.join().unwrap().unwrap());
    let all: Vec<_> = all.collect();
    for (rank, bootstrapped) in all.iter().enumerate() {
        assert_eq!(
            (bootstrapped.hosts.len(), bootstrapped.peers.len()),
            (size, size)
        );
        assert_eq!(bootstrapped.listener.is_some(), rank == 0);
        assert!(bootstrapped.peers[rank].is_none());
        for peer in (0..size).filter(|&peer| peer != rank) {
            let ours = bootstrapped.peers[peer].as_ref().unwrap();
            let theirs = all[peer].peers[rank].as_ref().unwrap();
            let lanes = [(&ours.control, &theirs.control), (&ours.data, &theirs.data)];
            for (lane, (mut from, mut to)) in lanes.into_iter().enumerate() {
                let (sent, mut got) = ([rank as u8, peer as u8, lane as u8], [0; 3]);
                from.write_all(&sent).unwrap();
                to.set_read_timeout(Some(LONG)).unwrap();
                to.read_exact(&mut got).unwrap();
                assert_eq!(got, sent);
            }
        }
    }
    all
}

/// Checks that every rank fails, blames `blamed`, and says all of `words`.
#[track_caller]
fn failed(ranks: impl IntoIterator<Item = Rank>, blamed: Option<usize>, words: &[&str]) {
    for rank in ranks {
        let error = rank.join().unwrap().unwrap_err();
        assert_eq!(error.rank, blamed, "{error}");
        let cause = &error.diagnostic.cause;
        assert!(words.iter().all(|word| cause.contains(word)), "{error}");
        assert!(!error.diagnostic.next.is_empty());
    }
}
