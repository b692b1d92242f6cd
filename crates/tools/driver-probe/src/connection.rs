//! A pair of queue pairs across one cable, with both ends driven from here.
//!
//! A receive that stays posted can hang a Mac's kernel. So few are posted at a time, a doubtful
//! send goes before its receive where it can, and a receive whose message failed is filled with another.

use std::fmt;

use crate::FRAME_BYTES;
use crate::protocol::Process::Main;
use crate::protocol::{Progress, Reply, Request};
use crate::session::Session;

/// Waits are counted in polls of about 5 ms, so a probe that gets no processor time is not taken
/// for a dead cable. These are for a message to arrive, and for a send with no receive to fail.
const ARRIVAL_POLLS: usize = 300;
const WAITING_POLLS: usize = 30;

/// A longer message gets one more poll for each of these.
const BYTES_PER_POLL: usize = 16 << 10;

/// How many queue pairs are tried, since a fresh one is sometimes dead one way.
const ATTEMPTS: usize = 3;

/// How often a frame is sent again on a fresh queue pair, which may lose its first sends.
const RESENDS: usize = 20;

/// What a queue pair that is dead one way may still pass.
pub const SHORT_BYTES: usize = 64;

/// One end of a cable.
#[derive(Clone)]
pub struct Side {
    pub rank: usize,
    pub device: String,
    pub access: i32,
}

/// The queue pairs to make.
#[derive(Clone, Copy)]
pub struct Shape {
    pub buffer_bytes: usize,
    pub depth_frames: u32,
}

impl Shape {
    pub const SMALL: Self = Self {
        buffer_bytes: FRAME_BYTES,
        depth_frames: 16,
    };

    pub const TWO_FRAMES: Self = Self {
        buffer_bytes: 2 * FRAME_BYTES,
        ..Self::SMALL
    };
}

#[derive(Clone, Copy)]
pub struct Message {
    /// The side that sends, 0 or 1.
    pub from: usize,
    pub bytes: usize,
    pub late_region: bool,
}

impl Message {
    pub fn new(from: usize, bytes: usize) -> Self {
        Self {
            from,
            bytes,
            late_region: false,
        }
    }
}

/// What became of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Delivery {
    Arrived,
    Refused(String),
    SendFailed(u32),
    ReceiveFailed(u32),
    Damaged,
    /// The send completed, and its receive did not.
    Lost,
    /// The send completed before any receive was posted, and none was posted afterwards.
    Unawaited,
    /// Neither completed.
    Stuck,
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |status: &u32| match status {
            1 => "LOC_LEN_ERR".into(),
            4 => "LOC_PROT_ERR".into(),
            5 => "WR_FLUSH_ERR".into(),
            _ => format!("status {status}"),
        };
        match self {
            Self::Arrived => f.write_str("arrived intact"),
            Self::Refused(why) => write!(f, "was refused: {why}"),
            Self::SendFailed(status) => write!(f, "failed at the sender with {}", name(status)),
            Self::ReceiveFailed(status) => {
                write!(f, "failed at the receiver with {}", name(status))
            }
            Self::Damaged => f.write_str("arrived damaged"),
            Self::Lost => f.write_str("was sent and never arrived"),
            Self::Unawaited => f.write_str("completed with no receive posted"),
            Self::Stuck => f.write_str("never completed"),
        }
    }
}

/// An error is a fault of a probe or of the set-up, and says nothing about the message.
pub type Outcome<T> = Result<T, String>;

pub struct Connection<'a, 'b> {
    pub session: &'a mut Session<'b>,
    sides: &'a [Side; 2],
    progress: [Progress; 2],
    seed: u32,
    /// The depths that both ends were granted.
    pub message_frames: usize,
    /// The depth of side 1's receive queue.
    pub receive_frames: usize,
}

/// Runs `test` on queue pairs that have just carried a pattern both ways, and counts in `dead`
/// those that did not.
pub fn with_proven<T>(
    session: &mut Session,
    sides: &[Side; 2],
    shape: Shape,
    dead: &mut usize,
    test: impl FnOnce(&mut Connection) -> Outcome<T>,
) -> Outcome<T> {
    let mut first_failure = None;
    for _ in 0..ATTEMPTS {
        let mut connection = Connection::new(session, sides);
        if let Err(why) = connection.connect(shape, false) {
            return Err(first_failure.unwrap_or(why));
        }
        let Some((from, delivery)) = connection.prove()? else {
            return test(&mut connection);
        };
        *dead += 1;
        let (from, to) = (sides[from].rank, sides[1 - from].rank);
        first_failure.get_or_insert(format!("a frame from rank {from} to rank {to} {delivery}"));
        // Nothing leaves this port, so another try would only strand another receive.
        if delivery == Delivery::Stuck {
            break;
        }
    }
    Err(first_failure.unwrap_or_default())
}

impl<'a, 'b> Connection<'a, 'b> {
    pub fn new(session: &'a mut Session<'b>, sides: &'a [Side; 2]) -> Self {
        Self {
            session,
            sides,
            progress: Default::default(),
            seed: 0,
            message_frames: usize::MAX,
            receive_frames: 0,
        }
    }

    fn ask(&mut self, side: usize, request: Request) -> Outcome<Reply> {
        let rank = self.sides[side].rank;
        self.session
            .ask(rank, Main, request)
            .map_err(|fault| format!("on rank {rank}, {fault}"))
    }

    /// Asks for a post, and returns the driver's refusal if there is one.
    fn post(&mut self, side: usize, request: Request) -> Outcome<Option<String>> {
        let is_send = matches!(request, Request::Send { .. });
        if let Reply::Refused(why) = self.ask(side, request)? {
            return Ok(Some(why));
        }
        match is_send {
            true => self.progress[side].sends_posted += 1,
            false => self.progress[side].receives_posted += 1,
        }
        Ok(None)
    }

    /// With `early_receive`, side 1 tries to post a frame's receive before RTS; its refusal is returned.
    pub fn connect(&mut self, shape: Shape, early_receive: bool) -> Outcome<Option<String>> {
        let mut addresses = Vec::new();
        for (side, Side { device, access, .. }) in self.sides.iter().cloned().enumerate() {
            let Shape {
                buffer_bytes,
                depth_frames,
            } = shape;
            let opened = self.ask(
                side,
                Request::Open {
                    device,
                    buffer_bytes,
                    depth_frames,
                    access,
                },
            )?;
            let Reply::Opened {
                address,
                send_frames,
                receive_frames,
            } = opened
            else {
                return Err("a probe answered out of turn".into());
            };
            self.message_frames = self
                .message_frames
                .min(send_frames.min(receive_frames) as usize);
            self.receive_frames = receive_frames as usize;
            addresses.push(address);
        }
        self.ask(
            0,
            Request::Connect {
                peer: addresses[1],
                early_receive: false,
            },
        )?;
        let request = Request::Connect {
            peer: addresses[0],
            early_receive,
        };
        if early_receive {
            self.post(1, request)
        } else {
            self.ask(1, request).map(|_| None)
        }
    }

    /// Passes 16 KiB each way as single frames. Returns the sender and delivery of one that fails.
    fn prove(&mut self) -> Outcome<Option<(usize, Delivery)>> {
        for (index, from) in [0, 1].repeat(4).into_iter().enumerate() {
            self.seed += 1;
            let delivery = match self.receive(1 - from, FRAME_BYTES)? {
                Some(why) => Delivery::Refused(why),
                None if index < 2 => self.deliver_first(from)?,
                None => self.deliver(Message::new(from, FRAME_BYTES))?,
            };
            if delivery != Delivery::Arrived {
                return Ok(Some((from, delivery)));
            }
        }
        Ok(None)
    }

    /// Sends a side's first frame to a receive that is posted, again while it is lost.
    pub fn deliver_first(&mut self, from: usize) -> Outcome<Delivery> {
        let frame = Message::new(from, FRAME_BYTES);
        for lost in 0..=RESENDS {
            let delivery = match self.send(frame)? {
                Some(why) => Delivery::Refused(why),
                None => self.await_arrival_within(frame, WAITING_POLLS)?,
            };
            if delivery == Delivery::Arrived {
                self.session.early_losses.push(lost);
            }
            if delivery != Delivery::Lost {
                return Ok(delivery);
            }
        }
        Ok(Delivery::Lost)
    }

    /// Posts a receive for each frame, and then sends. All but the last may complete with an error.
    pub fn pass_by_frame(&mut self, message: Message) -> Outcome<Delivery> {
        self.seed += 1;
        for offset in (0..message.bytes).step_by(FRAME_BYTES) {
            let request = Request::Receive {
                offset,
                bytes: FRAME_BYTES,
                seed: self.seed,
            };
            if let Some(why) = self.post(1 - message.from, request)? {
                return Ok(Delivery::Refused(why));
            }
        }
        if let Some(why) = self.send(message)? {
            return Ok(Delivery::Refused(why));
        }
        let mut delivery = self.await_arrival(message)?;
        while self.progress[1 - message.from].receives_posted > 0 {
            match delivery {
                Delivery::Damaged | Delivery::ReceiveFailed(_) => {
                    match self.await_arrival(message)? {
                        Delivery::Lost => break,
                        next => delivery = next,
                    }
                }
                _ => break,
            }
        }
        Ok(delivery)
    }

    /// Sends two frames to a receive of two, and returns the delivery that the receive shows. Single
    /// frames' receives wait behind it, so the send ends even if each frame takes one.
    pub fn pass_to_long_receive(&mut self) -> Outcome<Delivery> {
        let message = Message::new(0, 2 * FRAME_BYTES);
        for bytes in [message.bytes, FRAME_BYTES, FRAME_BYTES] {
            if let Some(why) = self.receive(1, bytes)? {
                return Ok(Delivery::Refused(why));
            }
        }
        if let Some(why) = self.send(message)? {
            return Err(format!("a send of two frames was refused: {why}"));
        }
        let (posted, mut status) = (self.progress[1].receives_posted, None);
        let mut polls = ARRIVAL_POLLS;
        while polls > 0 {
            let (sender, receiver) = (self.poll(0)?, self.poll(1)?);
            if sender.sends_posted == 0 && sender.send_status != 0 {
                return Ok(Delivery::SendFailed(sender.send_status));
            }
            if receiver.receives_posted < posted {
                // A poll takes one completion, so the first seen is the long receive's.
                status.get_or_insert(receiver.receive_status);
                polls = polls.min(WAITING_POLLS);
            }
            polls -= 1;
        }
        Ok(match status {
            None => Delivery::Lost,
            Some(0) => Delivery::Arrived,
            Some(status) => Delivery::ReceiveFailed(status),
        })
    }

    /// Posts a chain of receives and one of sends. Says whether both were taken whole, and arrived.
    pub fn pass_chain(&mut self, count: usize) -> Outcome<bool> {
        let mut taken = count;
        for (side, sends) in [(1, false), (0, true)] {
            if taken > 0
                && let Reply::Posted(posted) = self.ask(
                    side,
                    Request::Chain {
                        sends,
                        count: taken,
                    },
                )?
            {
                match sends {
                    true => self.progress[side].sends_posted = posted,
                    false => self.progress[side].receives_posted = posted,
                }
                taken = posted;
            }
        }
        let (left, mut is_clean) = (self.progress[1].receives_posted - taken, true);
        for _ in 0..ARRIVAL_POLLS + taken {
            let (sender, receiver) = (self.poll(0)?, self.poll(1)?);
            is_clean &= (sender.send_status, receiver.receive_status) == (0, 0);
            if (sender.sends_posted, receiver.receives_posted) == (0, left) {
                return Ok(is_clean && taken == count);
            }
        }
        Ok(false)
    }

    /// Posts a receive, and then sends.
    pub fn pass(&mut self, message: Message) -> Outcome<Delivery> {
        self.seed += 1;
        match self.receive(1 - message.from, message.bytes)? {
            Some(why) => Ok(Delivery::Refused(why)),
            None => self.deliver(message),
        }
    }

    /// Sends to a receive that is posted.
    pub fn deliver(&mut self, message: Message) -> Outcome<Delivery> {
        match self.send(message)? {
            Some(why) => Ok(Delivery::Refused(why)),
            None => self.await_arrival(message),
        }
    }

    /// Sends, and posts the receive only if the send is seen to wait for it.
    pub fn pass_send_first(&mut self, message: Message) -> Outcome<Delivery> {
        self.seed += 1;
        if let Some(why) = self.send(message)? {
            return Ok(Delivery::Refused(why));
        }
        for _ in 0..WAITING_POLLS {
            match self.poll(message.from)? {
                Progress {
                    sends_posted: 1.., ..
                } => {}
                Progress { send_status: 0, .. } => return Ok(Delivery::Unawaited),
                Progress { send_status, .. } => return Ok(Delivery::SendFailed(send_status)),
            }
        }
        self.collect(message)
    }

    /// Posts the receive for a message that has been sent.
    pub fn collect(&mut self, message: Message) -> Outcome<Delivery> {
        match self.receive(1 - message.from, message.bytes)? {
            Some(why) => Ok(Delivery::Refused(why)),
            None => self.await_arrival(message),
        }
    }

    /// Posts a receive, and returns the driver's refusal if there is one.
    pub fn receive(&mut self, side: usize, bytes: usize) -> Outcome<Option<String>> {
        self.post(
            side,
            Request::Receive {
                offset: 0,
                bytes,
                seed: self.seed,
            },
        )
    }

    fn send(
        &mut self,
        Message {
            from,
            bytes,
            late_region,
        }: Message,
    ) -> Outcome<Option<String>> {
        self.post(
            from,
            Request::Send {
                bytes,
                seed: self.seed,
                late_region,
            },
        )
    }

    fn poll(&mut self, side: usize) -> Outcome<Progress> {
        if let Reply::Progress(progress) = self.ask(side, Request::Poll)? {
            self.progress[side] = progress;
        }
        Ok(self.progress[side])
    }

    fn await_arrival(&mut self, message: Message) -> Outcome<Delivery> {
        self.await_arrival_within(message, usize::MAX)
    }

    /// Waits no more than `polls` once the message has left.
    fn await_arrival_within(
        &mut self,
        Message { from, bytes, .. }: Message,
        mut polls: usize,
    ) -> Outcome<Delivery> {
        let posted = self.progress[1 - from].receives_posted;
        let mut delivery = Delivery::Stuck;
        for _ in 0..ARRIVAL_POLLS + bytes / BYTES_PER_POLL {
            let sender = self.poll(from)?;
            if sender.sends_posted == 0 && sender.send_status != 0 {
                return Ok(Delivery::SendFailed(sender.send_status));
            }
            let receiver = self.poll(1 - from)?;
            if sender.sends_posted > 0 {
                continue;
            } else if receiver.receives_posted < posted {
                return Ok(match receiver.receive_status {
                    0 if receiver.intact => Delivery::Arrived,
                    0 => Delivery::Damaged,
                    status => Delivery::ReceiveFailed(status),
                });
            }
            (delivery, polls) = (Delivery::Lost, polls - 1);
            if polls == 0 {
                break;
            }
        }
        Ok(delivery)
    }

    /// Uses up a side's receives. A frame does that to a longer one too, if with an error.
    fn drain(&mut self, side: usize) -> Outcome<()> {
        for bytes in [FRAME_BYTES, SHORT_BYTES] {
            while let posted @ 1.. = self.progress[side].receives_posted {
                self.deliver(Message::new(1 - side, bytes))?;
                if self.progress[side].receives_posted >= posted {
                    break;
                }
            }
        }
        Ok(())
    }
}

impl Drop for Connection<'_, '_> {
    fn drop(&mut self) {
        for side in 0..2 {
            // What cannot be drained is counted and reported.
            let _ = self.drain(side);
            self.session.receives_left += self.progress[side].receives_posted;
        }
        for side in self.sides {
            self.session.tell(side.rank, Main, Request::Close);
        }
    }
}
