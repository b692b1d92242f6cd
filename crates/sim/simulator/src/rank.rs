//! One rank as the library runs it: callers that step and sweep, and a control thread that ticks.
//! While it forwards, its progress thread steps as a waiting caller does.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use boltmesh_engine::{CallId, Engine, Failure, GroupId, GroupRank, Kind, Path, WorldRank, limits};

use crate::buffers::Buffers;
use crate::net::Time;
use crate::script::{Action, Call, Ending};
use crate::world::Shared;
use crate::{MS, NEVER, Ns, SECOND, US};

const TICK: Ns = limits::TICK.as_nanos() as Ns;
/// The library ticks this fast for as long as a close lasts. Here only [`BRISK_TICKS`] are.
const CLOSING_TICK: Ns = MS;
const BRISK_TICKS: u32 = 16;
const SWEEP_EVERY: Ns = 200 * US;
const SLEEP_AFTER: Ns = 5 * MS;
const STEP: Ns = 30;
/// From ringing for the control thread to its running.
const WAKING: Ns = 20 * US;

/// What a rank did, and when.
#[derive(Clone, Debug, Default)]
pub(crate) struct Life {
    pub failure: Option<(Ns, Failure)>,
    /// When its program ended.
    pub ended_at: Option<Ns>,
    /// When it was killed, frozen or told to stop, or ended without closing.
    pub struck_at: Option<Ns>,
    pub closed_at: Option<Ns>,
    pub warnings: Vec<String>,
    /// Each call's id and start.
    pub starts: Vec<(usize, Ns)>,
    /// The calls that ended as they started.
    pub fast_path_calls: u64,
}

enum State {
    /// Goes on to its next action at this time.
    Due(Ns),
    /// Its next action waits for another thread or rank.
    Held,
    InCall(CallId, Box<Buffers>),
    Done,
}

struct Thread {
    next: usize,
    state: State,
}

/// What a control connection brings.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mail {
    Segment(Vec<u8>),
    HangUp,
    /// The connection has failed at this end.
    Error,
}

/// Mail from a rank. It arrives in order of time, then of sending.
pub(crate) type Letter = Reverse<(Ns, u64, usize, Mail)>;
pub(crate) type Mailbox = BinaryHeap<Letter>;

pub(crate) struct Rank {
    id: usize,
    /// `None` once the process has ended.
    engine: Option<Engine>,
    threads: Vec<Thread>,
    groups: Vec<Option<GroupId>>,
    /// It does nothing before this time.
    pub busy_until: Ns,
    /// When the callers' wait began, and how long it had lasted at their last sweep.
    wait: (Ns, Ns),
    /// Whether a step, and a sweep, may find something to do.
    stale: (bool, bool),
    /// Whether the progress thread is awake to forward, and the messages forwarded at its last step.
    forwarding: (bool, u64),
    ticked: Ns,
    brisk_ticks: u32,
    woken_at: Ns,
    /// When it closes or vanishes.
    leaves_at: Ns,
    work: usize,
    pub life: Life,
}

impl Rank {
    pub fn new(id: usize, engine: Engine, shared: &Shared<'_>) -> Self {
        let threads = shared.script.programs[id].threads.iter();
        let mut groups = vec![None; shared.script.groups.len()];
        groups[0] = Some(GroupId::WORLD);
        let thread = |_| Thread {
            next: 0,
            state: State::Due(0),
        };
        Self {
            id,
            engine: Some(engine),
            threads: threads.map(thread).collect(),
            groups,
            busy_until: 0,
            wait: (0, 0),
            stale: (false, false),
            forwarding: (false, 0),
            ticked: 0,
            brisk_ticks: 0,
            // Ranks' ticks are out of phase.
            woken_at: shared.net.lock().rng.u64(..TICK),
            leaves_at: NEVER,
            work: 0,
            life: Life::default(),
        }
    }

    fn in_call(&self) -> bool {
        let mut states = self.threads.iter().map(|thread| &thread.state);
        states.any(|state| matches!(state, State::InCall(..)))
    }

    /// When a caller next does anything that matters.
    pub fn callers_due(&self, time: &Time) -> Ns {
        let due = self.threads.iter().map(|thread| match thread.state {
            State::Due(at) => at,
            State::InCall(..) => self.step_due(time),
            State::Held | State::Done => NEVER,
        });
        let forwarding = self.forwarding.0.then(|| self.step_due(time));
        (due.chain(forwarding).fold(NEVER, Ns::min)).max(self.busy_until)
    }

    fn step_due(&self, time: &Time) -> Ns {
        let (since, swept) = self.wait;
        let step = if self.stale.0 {
            self.busy_until
        } else {
            time.next_nudge(self.id)
        };
        let sweep = self.stale.1.then(|| since + swept + SWEEP_EVERY);
        let at = step.min(sweep.unwrap_or(NEVER));
        match at.saturating_sub(since) {
            ..SLEEP_AFTER => at,
            waited => at.saturating_add((waited / 64).min(TICK)),
        }
    }

    fn tick_due(&self, shared: &Shared<'_>) -> Ns {
        self.ticked
            + match self.brisk_ticks {
                1..BRISK_TICKS => CLOSING_TICK,
                _ if self.in_call() => shared.script.busy_tick,
                _ => TICK,
            }
    }

    /// When the control thread next runs.
    pub fn control_due(&self, shared: &Shared<'_>) -> Ns {
        let mail = shared.mailboxes[self.id].peek();
        (mail.map_or(NEVER, |letter| letter.0.0))
            .min(self.tick_due(shared))
            .min(self.woken_at)
            .min(self.leaves_at)
            .max(self.busy_until)
    }

    pub fn is_running(&self) -> bool {
        self.busy_until != NEVER
    }

    /// Lets threads that wait for others look again.
    pub fn rouse(&mut self, at: Ns) {
        for thread in &mut self.threads {
            if matches!(thread.state, State::Held) {
                thread.state = State::Due(at);
            }
        }
    }

    pub fn run_callers(&mut self, shared: &mut Shared<'_>) {
        let now = shared.now();
        for index in 0..self.threads.len() {
            while matches!(self.threads[index].state, State::Due(at) if at <= now) {
                self.threads[index].state = self.act(index, shared);
            }
        }
        if self.in_call() || self.forwarding.0 {
            self.step(shared);
        }
        let mut threads = self.threads.iter();
        if self.life.ended_at.is_none() && threads.all(|it| matches!(it.state, State::Done)) {
            self.end(shared.script.programs[self.id].ending, shared);
        }
        self.observe(shared);
    }

    /// Takes a thread's next action.
    fn act(&mut self, index: usize, shared: &mut Shared<'_>) -> State {
        let (now, thread) = (shared.now(), &mut self.threads[index]);
        let actions = &shared.script.programs[self.id].threads[index];
        let Some(&action) = actions.get(thread.next) else {
            return State::Done;
        };
        let held = match action {
            Action::Call(call) => self.groups[call.group].is_none(),
            Action::ComputeUntilDone(id) => shared.unfinished[id] > 0,
            _ => false,
        };
        if held {
            return State::Held;
        }
        thread.next += 1;
        shared.log(self.id, || format!("thread {index}: {action:?}"));
        match action {
            Action::Call(call) => return self.start(call, shared),
            Action::Compute(time) => return State::Due(now + time),
            Action::ComputeUntilDone(_) => {}
            Action::Together => {
                shared.gathered += 1;
                return State::Held;
            }
            Action::Mute(muted) => {
                let wires = &mut shared.net.lock().wires;
                let own = wires.iter_mut().filter(|wire| wire.from == self.id);
                own.for_each(|wire| wire.muted = muted);
            }
            Action::Arm(after, fault) => shared.faults.push((now + after, fault)),
        }
        State::Due(now)
    }

    fn start(&mut self, call: Call, shared: &Shared<'_>) -> State {
        let engine = self.engine.as_mut().expect("it is running");
        let group = self.groups[call.group].expect("it was awaited");
        let mut buffers = Box::new(Buffers::new(shared.script, call, self.id));
        // SAFETY: the buffers fit the request, and are kept until it has an outcome.
        let Ok(id) =
            (unsafe { engine.start(group, &buffers.request(), shared.script.spins, |_| ()) })
        else {
            return State::Done;
        };
        self.wait = (shared.now(), 0);
        self.life.starts.push((call.id, self.wait.0));
        State::InCall(id, buffers)
    }

    /// Stands for all the steps that spinning callers make until something changes.
    fn step(&mut self, shared: &mut Shared<'_>) {
        let engine = self.engine.as_mut().expect("it is running");
        let before = {
            let time = &mut shared.net.lock().time;
            time.now += STEP;
            self.stale.1 |= time.take_nudges(self.id);
            time.activity
        };
        let moved = (0..=shared.script.spins).any(|_| engine.step());
        let now = shared.now();
        let forwarded = std::mem::replace(&mut self.forwarding.1, engine.forwarded_messages());
        if moved || self.forwarding.0 && forwarded != self.forwarding.1 {
            self.wait = (now, 0);
        } else if now - self.wait.0 >= self.wait.1 + SWEEP_EVERY {
            engine.sweep();
            (self.wait.1, self.stale.1) = (now - self.wait.0, false);
        }
        self.stale.0 = moved || shared.net.lock().time.activity != before;
        self.stale.1 |= self.stale.0;
        for index in 0..self.threads.len() {
            self.collect(index, shared);
        }
    }

    /// Ends a thread's call, if it has an outcome.
    fn collect(&mut self, index: usize, shared: &mut Shared<'_>) {
        let (engine, script) = (self.engine.as_mut().expect("it is running"), shared.script);
        let State::InCall(id, buffers) = &self.threads[index].state else {
            return;
        };
        let Some(outcome) = engine.outcome(*id) else {
            return;
        };
        if outcome.is_err() {
            self.threads[index].state = State::Done;
            return;
        }
        let (call, now) = (buffers.call, shared.now());
        shared.on_result(self.id, &call, buffers.verify(script));
        let mut groups = script.groups.iter();
        let made =
            groups.position(|it| it.made_by == Some(call.id) && it.members.contains(&self.id));
        if let (Kind::Split, Some(made), Some(parent)) = (call.kind, made, self.groups[call.group])
        {
            let (old, new) = (&script.groups[call.group], &script.groups[made]);
            let place = |rank| old.members.iter().position(|it| it == rank).map(GroupRank);
            let members: Vec<_> = new.members.iter().filter_map(place).collect();
            self.groups[made] = Some(engine.split(parent, *id, made as u32, &members));
            self.rouse(now);
        }
        self.threads[index].state = State::Due(now);
    }

    /// Ends the program.
    pub fn end(&mut self, ending: Ending, shared: &mut Shared<'_>) {
        let (engine, now) = (self.engine.as_mut().expect("it is running"), shared.now());
        shared.log(self.id, || format!("ends: {ending:?}"));
        self.life.ended_at.get_or_insert(now);
        // A signal can end it during a pause, which is no hang.
        shared.progress_at = shared.progress_at.max(now);
        match ending {
            Ending::Close => self.leaves_at = now + WAKING,
            Ending::Finish(linger) => {
                engine.set_finishing(true);
                self.leaves_at = now + linger;
            }
            Ending::Vanish => {
                engine.set_finishing(true);
                self.leaves_at = now + SECOND;
            }
            Ending::Stay => shared.staying += 1,
        }
    }

    pub fn run_control(&mut self, shared: &mut Shared<'_>) {
        let now = shared.now();
        let leaves = self.leaves_at <= now;
        let ticks = leaves || self.tick_due(shared) <= now || self.ticked == 0;
        let engine = self.engine.as_mut().expect("it is running");
        let mailbox = |shared: &mut Shared<'_>| {
            let mailbox = &mut shared.mailboxes[self.id];
            mailbox.peek().filter(|letter| letter.0.0 <= now)?;
            mailbox.pop()
        };
        while let Some(Reverse((_, _, from, mail))) = mailbox(shared) {
            match mail {
                Mail::Segment(bytes) => engine.on_segment(WorldRank(from), &bytes),
                Mail::HangUp => engine.on_disconnect(WorldRank(from)),
                Mail::Error => engine.on_network_error(WorldRank(from)),
            }
        }
        if leaves {
            self.leaves_at = NEVER;
            engine.close();
        }
        // While a close lasts, the library ticks whenever its control thread wakes.
        if ticks || self.brisk_ticks > 0 {
            self.ticked = now.max(1);
            engine.tick(Duration::from_nanos(now));
        }
        let mut has_sent = false;
        while let Some((WorldRank(to), segment)) = engine.next_segment() {
            shared.post(self.id, to, Mail::Segment(segment));
            has_sent = true;
        }
        if has_sent && engine.traffic().iter().any(|it| it.path == Path::Control) {
            shared.net.lock().left_cables_at.get_or_insert(now);
        }
        while let Some(warning) = engine
            .next_warning()
            .or_else(|| engine.take_outage_warning())
        {
            shared.log(self.id, || format!("warning: {warning}"));
            self.life.warnings.push(warning);
        }
        if engine.take_wake() {
            (self.forwarding.0, self.wait) = (true, (now, 0));
        }
        self.forwarding.0 &= engine.is_forwarding();
        self.brisk_ticks = match engine.is_draining() {
            true => self.brisk_ticks + u32::from(ticks || self.brisk_ticks == 0),
            false => 0,
        };
        shared.net.lock().time.take_nudges(self.id);
        (self.woken_at, self.stale) = (NEVER, (true, true));
        let vanishes = shared.script.programs[self.id].ending == Ending::Vanish
            && self.life.ended_at.is_some()
            && engine.ending().is_none()
            && engine.is_settled();
        let closed = engine.is_closed();
        self.observe(shared);
        if closed {
            self.life.closed_at = Some(now);
            self.exit(shared);
        } else if vanishes {
            self.life.struck_at = Some(now);
            self.exit(shared);
        }
    }

    pub fn abort(&mut self, shared: &mut Shared<'_>) {
        let engine = self.engine.as_mut().expect("it is running");
        if engine.ending().is_none() {
            engine.abort("was stopped by SIGTERM", "find out what sent the signal");
        }
        self.observe(shared);
    }

    /// Ends the process.
    pub fn exit(&mut self, shared: &mut Shared<'_>) {
        shared.log(self.id, || "exits".into());
        (self.engine, self.busy_until) = (None, NEVER);
        for to in (0..shared.mailboxes.len()).filter(|&to| to != self.id) {
            shared.post(self.id, to, Mail::HangUp);
        }
    }

    /// Notes what the engine has done, after anything that may have changed it.
    fn observe(&mut self, shared: &mut Shared<'_>) {
        let (engine, now) = (self.engine.as_ref().expect("it is running"), shared.now());
        self.busy_until = self.busy_until.max(now);
        self.life.fast_path_calls = engine.fast_path_calls();
        if engine.has_output() {
            self.woken_at = self.woken_at.min(now + WAKING);
        }
        if std::mem::replace(&mut self.work, engine.work()) != self.work {
            shared.progress_at = now;
        }
        if let (None, Some(failure)) = (&self.life.failure, engine.failure()) {
            shared.log(self.id, || format!("fails: {}", failure.diagnostic));
            shared.still_since.get_or_insert(shared.progress_at);
            self.life.failure = Some((now, failure.clone()));
        }
    }
}
