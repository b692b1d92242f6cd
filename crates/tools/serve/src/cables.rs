//! Which cables work while a job runs.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use boltmesh::RankStatus;
use boltmesh_base::Matrix;
use boltmesh_launch::registry::Record;

use crate::health::Phase;
use crate::state::Server;

const PERIOD: Duration = Duration::from_secs(2);

/// Asks the library which cables work, until the result is dropped.
pub fn watch(server: Arc<Server>, job: Record, members: Vec<usize>, matrix: Matrix) -> Sender<()> {
    let (watching, ended) = mpsc::channel();
    std::thread::spawn(move || {
        while ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
            let health = server.health();
            if health.state != Phase::Ready || health.cables.is_empty() || members.len() == 1 {
                continue;
            }
            let ranks =
                boltmesh::status(&job.coordinator, Some(job.secret.as_bytes())).unwrap_or_default();
            let end = |mac: usize| ranks.get(members.iter().position(|&member| member == mac)?);
            let lost = |rank: &RankStatus| rank.cables.saturating_sub(rank.working_cables);
            let health = &mut server.state().health;
            for cable in health
                .cables
                .iter_mut()
                .filter(|_| health.state == Phase::Ready)
            {
                // Ranks only count their cables, so one is taken as lost where both its ends lack one.
                cable.working = end(cable.macs[0]).zip(end(cable.macs[1])).map(|(a, b)| {
                    let given = matrix.devices(a.rank, b.rank).len();
                    given.saturating_sub(lost(a).min(lost(b)))
                });
            }
        }
    });
    watching
}
