//! The flight recorder: what this rank tells others of itself, and shows people of all ranks.

use std::cmp::Reverse;
use std::time::Duration;

use super::Engine;
use crate::channel::Channel;
use crate::control::{Status, Wait};
use crate::failure::{partitions, rank_list};
use crate::group::Group;
use crate::limits::{IDLE_ELEMENTS, RECORDER_CALLS, STATUS_ENTRIES};
use crate::rank::WorldRank;

/// The calls of each rank that a failure shows.
const CALLS_SHOWN: usize = 3;

/// How a rank seems from here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankState {
    /// Alive, and in no call.
    Computing,
    /// Alive, and in a call.
    InCall,
    /// Its heartbeats are overdue.
    Silent,
    /// It ended in good order.
    Left,
    /// Its connection ended without a goodbye.
    Dead,
}

impl RankState {
    /// Each state, and its name in reports.
    pub const NAMES: [(Self, &str); 5] = [
        (Self::Computing, "computing"),
        (Self::InCall, "in a call"),
        (Self::Silent, "silent"),
        (Self::Left, "left"),
        (Self::Dead, "dead"),
    ];
}

/// What this rank knows of one rank.
#[derive(Clone, Debug)]
pub struct RankView {
    /// How it seems.
    pub state: RankState,
    /// The time since anything came from it.
    pub silent_for: Duration,
    /// The cables that were declared for it.
    pub cables: usize,
    /// Its last heartbeat.
    pub status: Status,
}

impl Engine {
    /// The time since any call started or made progress.
    pub(super) fn still(&self) -> Duration {
        if self.work_seen.0 == self.work {
            self.now - self.work_seen.1
        } else {
            Duration::ZERO
        }
    }

    pub(super) fn note_activity(&mut self) {
        let latest = (self.busy_seen.0 + 1..=self.serial).rev();
        let mut new_calls = latest.take(RECORDER_CALLS).map(|at| self.recorded(at));
        if new_calls.any(|call| call.signature.count > IDLE_ELEMENTS) {
            self.busy_seen.1 = self.now;
        }
        self.busy_seen.0 = self.serial;
    }

    /// Says how much memory this process holds, for the heartbeats.
    pub fn set_memory_bytes(&mut self, bytes: u64) {
        self.memory_bytes = bytes;
    }

    /// The time since this engine was made, as of the last tick.
    pub fn age(&self) -> Duration {
        self.clock
    }

    /// The groups that other ranks are told of.
    pub(super) fn latest_groups(&self) -> impl Iterator<Item = &Group> {
        let mut groups: Vec<&Group> = self.groups.iter().flatten().collect();
        groups.sort_by_key(|group| Reverse(group.used));
        groups.into_iter().take(STATUS_ENTRIES)
    }

    pub(super) fn status(&self) -> Status {
        // Those who stay must know which calls a leaving rank has not finished, awaited or not.
        let waiting = self.is_waiting() || self.ending.is_some();
        let mut waits = Vec::from_iter(self.calls.iter().filter(|call| waiting && !call.queued));
        // Blame follows the first, so that must not be a receive that was merely posted early.
        waits.sort_by_cached_key(|call| {
            let mut awaited = self.calls.iter().filter(|other| other.awaited);
            !awaited.any(|other| (other.group, other.lane) == (call.group, call.lane))
        });
        let waits = waits.into_iter().take(STATUS_ENTRIES).map(|call| Wait {
            call: call.record,
            on: call.blocked_on,
        });
        let first = self.serial.saturating_sub(RECORDER_CALLS as u64) + 1;
        let recent = (first..=self.serial).map(|at| self.recorded(at));
        let channels = &self.machine.channels;
        let is_unsettled = |rank| !self.has_departed(rank) && !channels[rank].is_settled();
        Status {
            groups: self.latest_groups().map(|it| it.history.mark()).collect(),
            waits: waits.collect(),
            still_ms: self.still().as_millis() as u64,
            idle_ms: (self.now - self.busy_seen.1).as_millis() as u64,
            working_cables: channels.iter().map(Channel::working_cables).sum(),
            memory_bytes: self.memory_bytes,
            finishing: self.finishing,
            unacked: self.has_unacked() || self.others().any(is_unsettled),
            cables_only: self.cables_only(),
            recent: recent.collect(),
        }
    }

    /// Every rank as it seems from here, in rank order.
    pub fn view<Views: FromIterator<RankView>>(&self) -> Views {
        let view = |rank: WorldRank| {
            let peer = &self.peers[rank];
            let own = rank == self.settings.rank;
            let status = if own {
                self.status()
            } else {
                peer.status.clone()
            };
            let silent_for = self.silent_for(rank) * u32::from(!own);
            let state = if self.has_left(rank) {
                RankState::Left
            } else if peer.gone_at.is_some() {
                RankState::Dead
            } else if silent_for > self.settings.timeout / 4 {
                RankState::Silent
            } else if status.waits.is_empty() {
                RankState::Computing
            } else {
                RankState::InCall
            };
            let cables = (0..self.peers.len()).map(|to| self.settings.cabling.cables(rank.0, to));
            RankView {
                state,
                silent_for,
                cables: cables.sum(),
                status,
            }
        };
        self.peers.ranks().map(view).collect()
    }

    /// The last calls of every rank, as lines for a failure.
    pub(super) fn recorder_lines(&self) -> Vec<String> {
        let last_calls = self.view::<Vec<_>>().into_iter().map(|view| {
            let mut recent = view.status.recent;
            recent.split_off(recent.len().saturating_sub(CALLS_SHOWN))
        });
        let partitions = partitions(self.peers.ranks().zip(last_calls));
        if partitions.iter().all(|(calls, _)| calls.is_empty()) {
            return Vec::new();
        }
        let lines = partitions.into_iter().map(|(calls, ranks)| {
            let calls: Vec<_> = calls.iter().map(ToString::to_string).collect();
            let calls = if calls.is_empty() {
                "none".into()
            } else {
                calls.join(", ")
            };
            format!("  {}: {calls}", rank_list(&ranks))
        });
        let heading = "last calls, as of each rank's last heartbeat:".to_owned();
        std::iter::once(heading).chain(lines).collect()
    }

    /// `rank 2 (studio-c)`.
    pub(super) fn name(&self, rank: WorldRank) -> String {
        match self.settings.hosts.get(rank.0) {
            Some(host) if !host.is_empty() => format!("rank {rank} ({host})"),
            _ => format!("rank {rank}"),
        }
    }

    /// `in all_reduce #7 (…)`: where this rank is, for a failure that concerns `rank`.
    pub(super) fn whereabouts(&self, rank: WorldRank) -> String {
        let waiting = self.calls.iter().find(|call| call.blocked_on == Some(rank));
        match waiting.or(self.calls.first()) {
            Some(call) => format!("in {}", call.record),
            None if self.serial == 0 => "before the first call".into(),
            None => format!("after {}", self.recorded(self.serial)),
        }
    }
}
