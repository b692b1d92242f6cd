//! Ranks that cannot be called, which the public interface has no way to arrange.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use super::*;
use crate::host;

#[derive(Clone, Copy, PartialEq)]
enum Listener {
    Open,
    Closed,
    /// Takes connections and says nothing, as some firewalls do.
    Mute,
}

/// `machine` gives each rank's host name and boot identifier.
fn meet_with(listeners: &[Listener], machine: fn(usize) -> (String, u8)) -> Vec<Bootstrapped> {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr();
    let deadline = Instant::now() + Duration::from_secs(60);
    let coordinator = Coordinator::find(&port.unwrap().to_string(), None, String::new(), deadline);
    let coordinator = &coordinator.unwrap();
    let run = |rank: usize| {
        let claim = Claim {
            rank,
            size: listeners.len(),
            terms: Vec::new(),
            host: machine(rank).0,
            boot: [machine(rank).1; 16],
        };
        if rank == 0 {
            return host::bootstrap(coordinator, claim, deadline);
        }
        let mut member = join(coordinator, claim, deadline)?;
        let _unserved = (listeners[rank] != Listener::Open)
            .then(|| std::mem::replace(&mut member.acceptor, Acceptor::new(Vec::new(), member.key)))
            .filter(|_| listeners[rank] == Listener::Mute);
        member.run(deadline)
    };
    thread::scope(|scope| {
        let ranks = (0..listeners.len()).map(|rank| scope.spawn(move || run(rank)));
        let ranks: Vec<_> = ranks.collect();
        let meetings = ranks.into_iter().map(|rank| rank.join().unwrap().unwrap());
        meetings.collect()
    })
}

#[test]
fn a_pair_connects_if_either_end_can_be_called_and_both_ends_agree() {
    use Listener::{Closed, Mute, Open};
    let listeners = [Open, Closed, Mute, Open, Mute];
    let meetings = meet_with(&listeners, |rank| (format!("mac\x07{rank}"), 0));
    assert_eq!(meetings[1].hosts, ["mac0", "mac1", "mac2", "mac3", "mac4"]);
    for (a, b) in (0..5).flat_map(|a| (0..5).map(move |b| (a, b))) {
        let expected = a != b && (listeners[a] == Open || listeners[b] == Open);
        assert_eq!(meetings[a].peers[b].is_some(), expected, "{a} and {b}");
        if let (Some(ours), Some(theirs)) = (&meetings[a].peers[b], &meetings[b].peers[a]) {
            let mut got = [0];
            (&ours.data).write_all(&[a as u8]).unwrap();
            theirs.data.set_read_timeout(Some(REPLY_TIMEOUT)).unwrap();
            (&theirs.data).read_exact(&mut got).unwrap();
            assert_eq!(got, [a as u8]);
        }
    }
}

#[test]
fn macs_of_one_name_are_not_one_machine() {
    let meetings = meet_with(&[Listener::Open; 4], |rank| {
        ("mac".into(), [1, 2, 1, 3][rank])
    });
    let here: Vec<_> = meetings
        .iter()
        .map(|bootstrapped| bootstrapped.ranks_here)
        .collect();
    assert_eq!(here, [2, 1, 2, 1]);
}
