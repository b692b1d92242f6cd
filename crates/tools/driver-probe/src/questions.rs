//! The points on which public reports about Apple's device disagree, and a trial for each.

use std::thread;
use std::time::{Duration, Instant};

use crate::connection::{
    Connection, Delivery, Message, Outcome, SHORT_BYTES, Shape, Side, with_proven,
};
use crate::machine::{SINGLE_BYTES, stated_region_bytes};
use crate::protocol::{Process, Reply, Request};
use crate::report::{Counts, Device, End, Finding, Machine, Messages, Question, Scope};
use crate::session::Session;
use crate::summary::size;
use crate::survey::Options;
use crate::{FRAME_BYTES, MAX_DEPTH_FRAMES};

/// The sizes of message that are tried, in frames. Reports disagree from 16 KiB on.
const LADDER_FRAMES: [usize; 9] = [2, 4, 8, 16, 32, 128, 256, 1024, MAX_DEPTH_FRAMES as usize];
const DISPUTED_BYTES: usize = 16 << 10;

/// The longest message that is tried where each frame takes a receive, as JACCL's is.
const BY_FRAME_FRAMES: u32 = 128;

/// The lengths of chain that are tried. Nobody is known to have posted the last on a Mac.
const CHAINS: [usize; 4] = [2, 16, 64, 256];

/// The most protection domains that are cycled through in search of a leak.
const MOST_DOMAINS: usize = 64;

/// A cable that works, and what its ends allow.
pub struct Subject {
    pub sides: [Side; 2],
    pub deepest_frames: u32,
    pub advertised_bytes: usize,
    /// Whether an end runs macOS 26.2, where only single frames are known to be safe.
    pub frames_only: bool,
}

fn settled(answer: &str, detail: impl Into<String>) -> Finding {
    Finding::Settled {
        answer: answer.into(),
        detail: detail.into(),
    }
}

pub fn says(finding: &Finding, wanted: &str) -> bool {
    matches!(finding, Finding::Settled { answer, .. } if answer == wanted)
}

fn inconclusive(detail: impl Into<String>) -> Finding {
    Finding::Inconclusive {
        detail: detail.into(),
    }
}

fn untried(detail: &str) -> Finding {
    Finding::Untried {
        detail: detail.into(),
    }
}

/// Tries each question that `options` allow, the harmless ones first. `subject` is the cable to
/// use, or why there is none.
pub fn settle(
    session: &mut Session,
    machines: &[Machine],
    subject: Result<&Subject, &str>,
    options: &Options,
) -> (Vec<Question>, Option<Messages>) {
    let mut on_cable = |trial: &mut dyn FnMut(&mut Inquiry) -> Outcome<Finding>| match subject {
        Ok(subject) => trial(&mut Inquiry { session, subject }).unwrap_or_else(inconclusive),
        Err(why) => untried(why),
    };
    let early_send = on_cable(&mut |inquiry| inquiry.early_send(false));
    let (sends_wait, sends_complete) = (
        says(&early_send, "waits"),
        says(&early_send, "does-not-wait"),
    );
    let early_receive = on_cable(&mut |inquiry| inquiry.early_receive());
    let short_send = on_cable(&mut |inquiry| inquiry.doubtful(Message::new(0, SHORT_BYTES)));
    let late = Message {
        late_region: true,
        ..Message::new(0, FRAME_BYTES)
    };
    let late_region = on_cable(&mut |inquiry| inquiry.doubtful(late));
    let chains = on_cable(&mut |inquiry| inquiry.chains(options.risky));
    let frames_only = subject.is_ok_and(|subject| subject.frames_only) && !options.risky;
    let mut with_long_sends =
        |trial: &mut dyn FnMut(&mut Inquiry) -> Outcome<Finding>| match frames_only {
            true => untried("macOS 26.2 is trusted only with single frames; --risky tries more"),
            false => on_cable(trial),
        };
    let long_receive = with_long_sends(&mut |inquiry| inquiry.long_receive());
    let by_frame = says(&long_receive, "fails");
    let long_send = with_long_sends(&mut |inquiry| match by_frame || options.risky {
        true => inquiry.long_send(),
        false => Ok(untried(
            "it breaks Apple's rules, and matters only where long receives fail; --risky tries it",
        )),
    });
    let mut messages = None;
    let large_messages = with_long_sends(&mut |inquiry| {
        let (sizes, finding) = inquiry.message_sizes(match (by_frame, sends_wait) {
            (true, _) => Order::ByFrame,
            (false, true) => Order::SendFirst,
            (false, false) => Order::ReceiveFirst,
        })?;
        messages = Some(sizes);
        Ok(finding)
    });
    let idle = match options.idle {
        Some(time) => on_cable(&mut |inquiry| inquiry.idle(time)),
        None => untried(
            "it takes 25 minutes, and a dead queue pair strands a receive; --idle 1500 tries it",
        ),
    };
    let overfill = match options.risky {
        true => on_cable(&mut |inquiry| inquiry.overfill()),
        false => untried("it may corrupt the driver's queues; --risky tries it"),
    };
    let early_send = match options.risky && sends_complete {
        true => on_cable(&mut |inquiry| inquiry.early_send(true)),
        false => early_send,
    };
    let first_send = match subject {
        Ok(_) => first_send(&session.early_losses),
        Err(why) => untried(why),
    };
    let domain_leak = match options.risky {
        true => domain_leak(session, machines),
        false => untried(
            "if they do, finding out leaves the device unusable until a reboot; --risky tries it",
        ),
    };
    let questions = [
        (
            "region-scope",
            "Who shares the cap on memory regions?",
            region_scope(machines),
        ),
        (
            "access-flags",
            "Which access flags does registration take?",
            access_flags(machines),
        ),
        (
            "region-size",
            "Is max_mr_size a cap on a region?",
            region_size(machines),
        ),
        (
            "queue-pairs",
            "Can all advertised queue pairs be made?",
            queue_pairs(machines),
        ),
        (
            "first-send",
            "Does a new queue pair's first send arrive?",
            first_send,
        ),
        (
            "early-send",
            "Does a send with no receive posted wait?",
            early_send,
        ),
        (
            "early-receive",
            "May a receive be posted before RTS?",
            early_receive,
        ),
        (
            "short-send",
            "Does a send shorter than a frame work?",
            short_send,
        ),
        (
            "late-region",
            "Does a region registered after connecting work?",
            late_region,
        ),
        ("chains", "Do chains of 64 requests work?", chains),
        (
            "long-receive",
            "Does a receive over 4 KiB work?",
            long_receive,
        ),
        (
            "long-send",
            "Does a long send fill consecutive 4 KiB receives?",
            long_send,
        ),
        (
            "large-messages",
            "Do messages over 16 KiB work?",
            large_messages,
        ),
        ("idle", "Does an idle queue pair die?", idle),
        ("overfill", "Is a post to a full queue refused?", overfill),
        ("domain-leak", "Do protection domains leak?", domain_leak),
        (
            "barriers",
            "Are barriers needed round posting and polling?",
            untried("no run can show that they are not; boltmesh always uses them"),
        ),
        (
            "cable-pull",
            "What does the device report when a cable is pulled?",
            untried("it needs a hand on the cable, and has crashed both Macs' processes"),
        ),
    ];
    let question = |(id, text, finding): (&str, &str, _)| Question {
        id: id.into(),
        question: text.into(),
        finding,
    };
    (questions.map(question).into(), messages)
}

/// The one value on which all that have any agree.
fn consensus<T: PartialEq>(mut values: impl Iterator<Item = T>) -> Result<T, Finding> {
    let first = values
        .next()
        .ok_or_else(|| inconclusive("no device gave an answer"))?;
    match values.all(|value| value == first) {
        true => Ok(first),
        false => Err(inconclusive("the devices disagree")),
    }
}

fn region_scope(machines: &[Machine]) -> Finding {
    let scopes = machines
        .iter()
        .filter_map(|machine| Some(machine.regions.as_ref()?.scope));
    match consensus(scopes.filter(|&scope| scope != Scope::Unknown)) {
        Ok(Scope::Machine) => settled(
            "machine",
            "neither a second process nor a second device got any",
        ),
        Ok(Scope::Device) => settled(
            "device",
            "a second process, with its own protection domain, got none",
        ),
        Ok(Scope::Process) => settled(
            "process",
            "a second process got its own; a second protection domain did not",
        ),
        Ok(_) => settled(
            "protection-domain",
            "a second protection domain got as many again",
        ),
        Err(finding) => finding,
    }
}

fn region_size(machines: &[Machine]) -> Finding {
    let sizes = machines.iter().filter_map(|machine| {
        let regions = machine.regions.as_ref()?;
        let device = machine
            .devices
            .iter()
            .find(|device| device.name == regions.device)?;
        // A cap on all bytes together refuses a large region too.
        let is_plain = !matches!(regions.counts, Counts::Bytes | Counts::Both);
        Some((
            regions.largest_bytes.filter(|_| is_plain)?,
            stated_region_bytes(device),
        ))
    });
    let (largest, stated) = match consensus(sizes) {
        Ok(sizes) => sizes,
        Err(finding) => return finding,
    };
    let granted = format!("{} was granted", size(largest));
    if stated == 0 {
        inconclusive(format!("{granted}, and no size is advertised"))
    } else if largest > stated {
        settled(
            "not-a-cap",
            format!("{granted}, of {} advertised", size(stated)),
        )
    } else if SINGLE_BYTES.last() == Some(&largest) {
        inconclusive(format!(
            "{granted}, and the advertised size is too large to try"
        ))
    } else if largest == stated {
        settled("a-cap", format!("{granted}, and a page more was not"))
    } else {
        settled(
            "a-lower-cap",
            format!("{granted}, and the advertised {} was not", size(stated)),
        )
    }
}

fn queue_pairs(machines: &[Machine]) -> Finding {
    let counts = machines
        .iter()
        .filter_map(|machine| machine.queue_pairs.as_ref());
    let counts = counts.map(|pairs| (pairs.measured, pairs.advertised, pairs.end == End::Stopped));
    match consensus(counts) {
        Ok((made, advertised, stopped)) => {
            let detail = format!("{made} were made, of {advertised} advertised");
            match (made >= advertised, stopped) {
                (true, _) => settled("all", detail),
                (false, false) => settled("fewer", detail),
                (false, true) => inconclusive(format!("{detail}, and no more were asked for")),
            }
        }
        Err(finding) => finding,
    }
}

fn first_send(early_losses: &[usize]) -> Finding {
    let lost = early_losses.iter().filter(|&&lost| lost > 0).count();
    let (all, most) = (early_losses.len(), early_losses.iter().max().unwrap_or(&0));
    let detail = format!("{lost} of {all} were lost, with up to {most} in a row");
    match lost {
        0 => settled("arrives", format!("all {all} did")),
        _ if lost == all => settled("lost", detail),
        _ => settled("sometimes-lost", detail),
    }
}

fn access_flags(machines: &[Machine]) -> Finding {
    let devices = machines.iter().flat_map(|machine| &machine.devices);
    match consensus(
        devices
            .map(|device| &device.access_flags[..])
            .filter(|flags| !flags.is_empty()),
    ) {
        Ok([only]) => settled(
            &format!("only-{only}"),
            "of 1 (local write) and 7 (also remote read and write)",
        ),
        Ok(_) => settled("both", "1 (local write) and 7 (also remote read and write)"),
        Err(finding) => finding,
    }
}

/// Takes more protection domains than a device has, one at a time: first releasing each, and then
/// leaving each to the end of its process.
fn domain_leak(session: &mut Session, machines: &[Machine]) -> Finding {
    let devices = machines
        .iter()
        .enumerate()
        .flat_map(|(rank, machine)| machine.devices.iter().map(move |device| (rank, device)));
    let Some((
        rank,
        Device {
            name, advertised, ..
        },
    )) = devices
        .into_iter()
        .find(|(_, device)| device.regions.is_some())
    else {
        return inconclusive("no device could be used");
    };
    if !(1..MOST_DOMAINS).contains(&advertised.max_pd) {
        return untried("the device advertises too many for a leak to show");
    }
    let rounds = advertised.max_pd + 1;
    for (release, how) in [
        (true, "each released at once"),
        (false, "each in a process that then ended"),
    ] {
        for taken in 0..rounds {
            let reply = session.ask(
                rank,
                Process::Second,
                Request::Domain {
                    device: name.clone(),
                    release,
                },
            );
            session.tell(rank, Process::Second, Request::Quit);
            match reply {
                Ok(Reply::Refused(_)) if taken == 0 => {
                    return inconclusive("none was free to begin with");
                }
                Ok(Reply::Refused(_)) => {
                    return settled(
                        "leak",
                        format!("none was left after {taken}, {how}; reboot rank {rank}"),
                    );
                }
                Ok(_) => {}
                Err(fault) => return inconclusive(fault.to_string()),
            }
        }
    }
    settled(
        "no-leak",
        format!(
            "{rounds} were released in turn, and as many left to exit, of {} advertised",
            advertised.max_pd
        ),
    )
}

/// How a long message and its receives are posted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    SendFirst,
    ReceiveFirst,
    /// A receive for each frame, and then the send.
    ByFrame,
}

struct Inquiry<'a, 'b> {
    session: &'a mut Session<'b>,
    subject: &'a Subject,
}

impl Inquiry<'_, '_> {
    /// Each trial gets queue pairs of its own, since it may be the end of them.
    fn fresh<T>(
        &mut self,
        shape: Shape,
        test: impl FnOnce(&mut Connection) -> Outcome<T>,
    ) -> Outcome<T> {
        with_proven(self.session, &self.subject.sides, shape, &mut 0, test)
    }

    /// With `pursue`, looks for a frame that did not wait, at the risk of stranding the receive.
    fn early_send(&mut self, pursue: bool) -> Outcome<Finding> {
        let frame = Message::new(0, FRAME_BYTES);
        self.fresh(Shape::SMALL, |connection| {
            Ok(match connection.pass_send_first(frame)? {
                Delivery::Arrived => settled("waits", "it completed, and arrived intact, once a receive was posted"),
                Delivery::Unawaited if !pursue => settled(
                    "does-not-wait",
                    "it completed with none posted; looking for the frame could strand a receive, so only --risky does",
                ),
                Delivery::Unawaited => match connection.collect(frame)? {
                    Delivery::Arrived => settled("buffered", "it completed at once, and arrived when a receive was posted"),
                    _ => match connection.deliver(frame)? {
                        Delivery::Arrived => settled("lost", "it never arrived, but the next send did"),
                        _ => settled("lost-and-dead", "it never arrived, and nor did the next send"),
                    },
                },
                delivery @ (Delivery::SendFailed(_) | Delivery::Refused(_)) => settled("fails", format!("it {delivery}")),
                delivery => inconclusive(format!("it waited, and with a receive posted it {delivery}")),
            })
        })
    }

    fn early_receive(&mut self) -> Outcome<Finding> {
        let mut connection = Connection::new(self.session, &self.subject.sides);
        if let Some(why) = connection.connect(Shape::SMALL, true)? {
            return Ok(settled("rejected", format!("in RTR: {why}")));
        }
        Ok(match connection.deliver_first(0)? {
            Delivery::Arrived => settled("accepted", "one posted in RTR got its frame"),
            delivery => inconclusive(format!("one was accepted in RTR, and its frame {delivery}")),
        })
    }

    /// Tries a send that may fail at the sender, which shows without any receive being posted.
    fn doubtful(&mut self, message: Message) -> Outcome<Finding> {
        let mut delivery = self.fresh(Shape::SMALL, |connection| {
            connection.pass_send_first(message)
        })?;
        if delivery == Delivery::Unawaited {
            delivery = self.fresh(Shape::SMALL, |connection| connection.pass(message))?;
        }
        let answer = if delivery == Delivery::Arrived {
            "works"
        } else {
            "fails"
        };
        Ok(settled(
            answer,
            format!("a send of {} {delivery}", size(message.bytes)),
        ))
    }

    fn chains(&mut self, risky: bool) -> Outcome<Finding> {
        let tried = &CHAINS[..CHAINS.len() - usize::from(!risky)];
        let depth_frames = self.subject.deepest_frames.min(CHAINS[3] as u32);
        self.fresh(
            Shape {
                depth_frames,
                ..Shape::SMALL
            },
            |connection| {
                let (mut longest, mut failed) = (1, None);
                for &count in tried {
                    if count > connection.message_frames {
                        break;
                    } else if !connection.pass_chain(count)? {
                        failed = Some(count);
                        break;
                    }
                    longest = count;
                }
                let passed = format!("{longest} sends and as many receives passed");
                let detail = failed.map_or(passed.clone(), |count| {
                    format!("{passed}, and {count} did not")
                });
                Ok(match (longest, failed) {
                    (64.., _) => settled("work", detail),
                    (_, None) => inconclusive(format!("{passed}, and the queues hold no more")),
                    (1, _) => settled("fail", "not even a chain of 2 passed"),
                    _ => settled("short", detail),
                })
            },
        )
    }

    fn long_receive(&mut self) -> Outcome<Finding> {
        let delivery = self.fresh(Shape::TWO_FRAMES, |connection| {
            connection.pass_to_long_receive()
        })?;
        Ok(match delivery {
            Delivery::Arrived => settled("works", "one of 8 KiB completed"),
            Delivery::Refused(_) | Delivery::ReceiveFailed(_) => {
                settled("fails", format!("one of 8 KiB {delivery}"))
            }
            _ => inconclusive(format!("its send of 8 KiB {delivery}")),
        })
    }

    fn long_send(&mut self) -> Outcome<Finding> {
        let message = Message::new(0, 2 * FRAME_BYTES);
        let delivery = self.fresh(Shape::TWO_FRAMES, |connection| {
            connection.pass_by_frame(message)
        })?;
        let answer = if delivery == Delivery::Arrived {
            "fills-them"
        } else {
            "fails"
        };
        Ok(settled(
            answer,
            format!("a send of 8 KiB to two receives {delivery}"),
        ))
    }

    /// Returns the largest size that passed both ways, and the next with its delivery.
    fn climb(&mut self, shape: Shape, order: Order) -> Outcome<(usize, Option<(usize, Delivery)>)> {
        let advertised_bytes = Some(self.subject.advertised_bytes).filter(|&bytes| bytes > 0);
        self.fresh(shape, |connection| {
            let most_bytes = (connection.message_frames * FRAME_BYTES)
                .min(shape.buffer_bytes)
                .min(advertised_bytes.unwrap_or(usize::MAX));
            let mut largest = FRAME_BYTES;
            for bytes in LADDER_FRAMES.map(|frames| most_bytes.min(frames * FRAME_BYTES)) {
                if bytes <= largest {
                    break;
                }
                for message in [0, 1].map(|from| Message::new(from, bytes)) {
                    let delivery = match order {
                        Order::SendFirst => connection.pass_send_first(message)?,
                        Order::ReceiveFirst => connection.pass(message)?,
                        Order::ByFrame => connection.pass_by_frame(message)?,
                    };
                    if delivery != Delivery::Arrived {
                        return Ok((largest, Some((bytes, delivery))));
                    }
                }
                largest = bytes;
            }
            Ok((largest, None))
        })
    }

    fn message_sizes(&mut self, order: Order) -> Outcome<(Messages, Finding)> {
        let shape = |depth_frames: u32| Shape {
            buffer_bytes: depth_frames as usize * FRAME_BYTES,
            depth_frames,
        };
        let (mut deepest, stranded) = (self.subject.deepest_frames, self.session.receives_left);
        if order == Order::ByFrame {
            deepest = deepest.min(BY_FRAME_FRAMES);
        }
        let climb = |inquiry: &mut Self| {
            // A device may hold to its `max_mr_size`, which is less than its largest message.
            (inquiry.climb(shape(deepest), order))
                .or_else(|_| inquiry.climb(shape(deepest.min(1024)), order))
        };
        let mut best = climb(self)?;
        // The fault may be one queue pair's, so a failure has to happen twice.
        if best.1.is_some()
            && self.session.receives_left == stranded
            && let Ok(second) = climb(self)
            && second.0 > best.0
        {
            best = second;
        }
        let (largest_bytes, failure) = best;
        let how = if order == Order::ByFrame {
            ", in receives of 4 KiB"
        } else {
            ""
        };
        let passed = format!("up to {} passed both ways{how}", size(largest_bytes));
        let answer = if largest_bytes > DISPUTED_BYTES {
            "work"
        } else {
            "fail"
        };
        let finding = match &failure {
            Some((bytes, delivery)) => {
                settled(answer, format!("{passed}; {} {delivery}", size(*bytes)))
            }
            None if largest_bytes > DISPUTED_BYTES => settled(answer, passed),
            None => inconclusive(format!("{passed}, and the queues hold no more")),
        };
        let (advertised_bytes, failed_bytes) = (
            self.subject.advertised_bytes,
            failure.map(|(bytes, _)| bytes),
        );
        Ok((
            Messages {
                advertised_bytes,
                largest_bytes,
                failed_bytes,
            },
            finding,
        ))
    }

    fn idle(&mut self, time: Duration) -> Outcome<Finding> {
        self.fresh(Shape::SMALL, |connection| {
            let start = Instant::now();
            while start.elapsed() < time {
                if connection.session.is_abandoned() {
                    return Ok(untried("the survey was given up"));
                }
                thread::sleep(Duration::from_millis(100));
            }
            let after = format!("after {} s", time.as_secs_f64());
            for from in [0, 1] {
                match connection.pass(Message::new(from, FRAME_BYTES))? {
                    Delivery::Arrived => {}
                    delivery => return Ok(settled("dies", format!("{after}, a frame {delivery}"))),
                }
            }
            Ok(settled(
                "survives",
                format!("{after}, a frame passed each way"),
            ))
        })
    }

    /// Receives, unlike sends, stay in their queue, so it is known to be full.
    fn overfill(&mut self) -> Outcome<Finding> {
        self.fresh(Shape::SMALL, |connection| {
            let depth = connection.receive_frames;
            if depth > MAX_DEPTH_FRAMES as usize {
                return Ok(untried("the queue is too deep to fill"));
            }
            for posted in 0..=depth {
                if let Some(why) = connection.receive(1, FRAME_BYTES)? {
                    return Ok(settled(
                        "refused",
                        format!("receive {} in a queue of {depth}: {why}", posted + 1),
                    ));
                }
            }
            Ok(settled(
                "accepted",
                format!("a queue of {depth} took {} receives", depth + 1),
            ))
        })
    }
}
