//! The requests that run or wait, and what becomes of each when the engine fails.
//!
//! Every request ends in [`Piece::Done`] or [`Piece::Error`], unless its client goes first.

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use serde::Deserialize;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::health::Counts;
use crate::protocol;

/// The status of a request that was running at a failure.
pub const CUT: u16 = 502;
pub const UNAVAILABLE: u16 = 503;

#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Piece {
    /// One whole event of a stream.
    Event(String),
    /// The end of a stream, or all of an answer that is not streamed.
    Done(String),
    Error(u16, String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Its body is still coming.
    Arriving,
    /// For an engine.
    Waiting,
    /// The engine has it, and has not begun.
    Sent,
    Running,
}

struct Request {
    stage: Stage,
    since: Instant,
    /// What the engine is sent. It is kept until the engine has begun.
    order: Vec<u8>,
    client: UnboundedSender<Piece>,
}

pub struct Requests {
    all: BTreeMap<u64, Request>,
    last_id: u64,
    /// The engine that takes requests, or why there is none.
    engine: Result<Sender<Vec<u8>>, String>,
    is_closed: bool,
    last_end: Instant,
    counts: Counts,
}

impl Requests {
    pub fn new() -> Self {
        Self {
            all: BTreeMap::new(),
            last_id: 0,
            engine: Err("the model is still loading".into()),
            is_closed: false,
            last_end: Instant::now(),
            counts: Counts::default(),
        }
    }

    /// Gives a request its place, unless `limit` of them have one.
    pub fn admit(&mut self, limit: usize) -> Option<(u64, UnboundedReceiver<Piece>)> {
        if self.all.len() >= limit {
            self.counts.refused += 1;
            return None;
        }
        let (client, pieces) = unbounded_channel();
        let request = Request {
            stage: Stage::Arriving,
            since: Instant::now(),
            order: Vec::new(),
            client,
        };
        self.last_id += 1;
        self.all.insert(self.last_id, request);
        Some((self.last_id, pieces))
    }

    pub fn submit(&mut self, id: u64, path: &str, body: &[u8]) {
        if let Some(request) = self.all.get_mut(&id) {
            request.order = protocol::request(id, path, body);
            request.stage = Stage::Waiting;
        }
        self.dispatch();
    }

    /// The client has gone, or has all its answer.
    pub fn leave(&mut self, id: u64) {
        let Some(request) = self.all.remove(&id) else {
            return;
        };
        self.last_end = Instant::now();
        if let (Stage::Sent | Stage::Running, Ok(engine)) = (request.stage, &self.engine) {
            let _ = engine.send(protocol::cancel(id));
        }
    }

    pub fn open(&mut self, engine: Sender<Vec<u8>>) {
        if !self.is_closed {
            self.engine = Ok(engine);
            self.last_end = Instant::now();
            self.dispatch();
        }
    }

    pub fn taken(&mut self, id: u64) {
        if let Some(request) = self.all.get_mut(&id) {
            (request.stage, request.order) = (Stage::Running, Vec::new());
        }
        if let Err(cause) = self.engine.clone() {
            self.cut(&cause);
        }
    }

    /// Passes on what the engine has for a request.
    pub fn deliver(&mut self, id: u64, piece: Piece) {
        let Some(request) = self.all.get(&id) else {
            return;
        };
        let count = match piece {
            Piece::Event(_) => None,
            Piece::Done(_) => Some(&mut self.counts.answered),
            Piece::Error(..500, _) => Some(&mut self.counts.refused),
            Piece::Error(..) => Some(&mut self.counts.failed),
        };
        let _ = request.client.send(piece);
        if let Some(count) = count {
            *count += 1;
            self.all.remove(&id);
            self.last_end = Instant::now();
        }
    }

    /// The engine takes no more. What it is working on ends in an error, and is never replayed:
    /// it may be the cause.
    pub fn cut(&mut self, cause: &str) {
        self.engine = Err(cause.into());
        let message = format!("the answer was cut short: {cause}");
        self.fail(CUT, &message, |request| request.stage == Stage::Running);
    }

    /// The engine has gone. What it never began waits for the next one. Only if all its reports
    /// have come is that known.
    pub fn reclaim(&mut self, cause: &str, is_all_heard: bool) {
        for request in self.all.values_mut().filter(|it| it.stage == Stage::Sent) {
            request.stage = if is_all_heard {
                Stage::Waiting
            } else {
                Stage::Running
            };
        }
        self.cut(cause);
    }

    /// Ends the requests that have waited for an engine for `limit`.
    pub fn expire(&mut self, limit: Duration) {
        if let Err(cause) = &self.engine {
            let message = format!("no answer within {} s: {cause}", limit.as_secs_f32());
            let is_late = |it: &Request| it.stage != Stage::Arriving && it.since.elapsed() >= limit;
            self.fail(UNAVAILABLE, &message, is_late);
        }
    }

    /// There will be no other engine.
    pub fn close(&mut self, cause: &str) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.reclaim(cause, false);
            self.dispatch();
        }
    }

    /// Whether the last request ended at least so long ago.
    pub fn is_idle_for(&self, time: Duration) -> bool {
        self.all.is_empty() && self.last_end.elapsed() >= time
    }

    pub fn counts(&self) -> Counts {
        let running = self
            .all
            .values()
            .filter(|it| it.stage == Stage::Running)
            .count() as u64;
        let waiting = self.all.len() as u64 - running;
        Counts {
            running,
            waiting,
            ..self.counts
        }
    }

    fn dispatch(&mut self) {
        match &self.engine {
            Ok(engine) => {
                for request in self
                    .all
                    .values_mut()
                    .filter(|it| it.stage == Stage::Waiting)
                {
                    let _ = engine.send(request.order.clone());
                    request.stage = Stage::Sent;
                }
            }
            Err(cause) if self.is_closed => self.fail(UNAVAILABLE, &cause.clone(), |_| true),
            Err(_) => {}
        }
    }

    fn fail(&mut self, status: u16, message: &str, applies: impl Fn(&Request) -> bool) {
        let failed = self.all.iter().filter(|(_, request)| applies(request));
        for id in failed.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.deliver(id, Piece::Error(status, message.into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use super::*;

    fn open(requests: &mut Requests) -> Receiver<Vec<u8>> {
        let (engine, orders) = channel();
        requests.open(engine);
        orders
    }

    fn ask(requests: &mut Requests) -> (u64, UnboundedReceiver<Piece>) {
        let (id, pieces) = requests.admit(8).unwrap();
        requests.submit(id, "/", b"{}");
        (id, pieces)
    }

    #[test]
    fn only_a_request_that_is_known_not_to_have_begun_goes_to_the_next_engine() {
        for is_all_heard in [true, false] {
            let mut requests = Requests::new();
            let _first = open(&mut requests);
            let [mut running, mut late, mut sent] = [(); 3].map(|()| ask(&mut requests));
            requests.taken(running.0);
            requests.cut("rank 1 died");
            requests.taken(late.0);
            let new = ask(&mut requests);
            requests.reclaim("rank 1 died", is_all_heard);
            let cut = || {
                Ok(Piece::Error(
                    CUT,
                    "the answer was cut short: rank 1 died".into(),
                ))
            };
            assert_eq!([running.1.try_recv(), late.1.try_recv()], [cut(), cut()]);
            assert_eq!(sent.1.try_recv() == cut(), !is_all_heard);
            let again = [sent.0, new.0].map(|id| protocol::request(id, "/", b"{}"));
            let orders: Vec<_> = open(&mut requests).try_iter().collect();
            assert_eq!(orders, again[usize::from(!is_all_heard)..]);
        }
    }

    #[test]
    fn waiting_is_bounded_in_number_and_in_time() {
        let mut requests = Requests::new();
        let (_, mut pieces) = ask(&mut requests);
        assert!(requests.admit(1).is_none());
        requests.expire(Duration::from_secs(3600));
        assert!(pieces.try_recv().is_err());
        requests.expire(Duration::ZERO);
        assert!(matches!(
            pieces.try_recv(),
            Ok(Piece::Error(UNAVAILABLE, _))
        ));
        requests.close("stopping");
        let refusal = Piece::Error(UNAVAILABLE, "stopping".into());
        assert_eq!(ask(&mut requests).1.try_recv(), Ok(refusal));
    }
}
