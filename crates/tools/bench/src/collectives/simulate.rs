//! `--simulate`: figures from the simulator, with no rank started.

use anyhow::{Result, bail};
use boltmesh::Op;
use boltmesh_cluster::{Diagnostic, Matrix};
use boltmesh_output::{byte_size, usage};
use boltmesh_schedule::{self as schedule, Costs, Graph};
use boltmesh_simulator::{TimingError, Workload};

use super::case::{Case, Collective};
use super::report::Figure;

/// The options that only real ranks heed.
pub const CONFLICTS: [&str; 14] = [
    "hosts",
    "iterations",
    "seconds",
    "device_settings",
    "device_report",
    "env",
    "grace",
    "timeout",
    "fast_sync",
    "deadline",
    "depth",
    "workers",
    "checksum",
    "stats",
];

/// The matrix's cables, if all the cases can be simulated on them.
pub fn graph(matrix: &Matrix, cases: &[Case]) -> Result<Graph> {
    let graph = Graph::from_fn(matrix.ranks(), |i, j| matrix.devices(i, j).len());
    if graph.ranks() < 2 {
        return Err(usage("--simulate needs two ranks or more"));
    }
    if cases.iter().any(|case| case.op != Op::Sum) {
        return Err(usage(
            "the simulator charges every reduction as a sum; leave --op out",
        ));
    }
    if !matrix.has_cables() {
        bail!(Diagnostic::new(
            "the file names no RDMA devices, so there are no cables to simulate",
            "write one with boltmesh discover, or give a shape such as -n 4 --topology ring"
        ));
    }
    let sends = |case: &Case| case.collective == Collective::SendRecv;
    if graph.cables(0, 1) == 0 && cases.iter().any(sends) {
        bail!(Diagnostic::new(
            "send-recv runs between ranks 0 and 1, which share no cable",
            "leave send-recv out, or put two cabled Macs first in the file"
        ));
    }
    Ok(graph)
}

/// Times one call. A wrong result is an error.
pub fn figure(graph: &Graph, case: Case) -> Result<Figure> {
    let workload = workload(case.collective);
    let timing = boltmesh_simulator::time(graph, Costs::CABLE, workload, case.dtype, case.count);
    let timing = timing.map_err(|error| {
        let next = match error {
            TimingError::TooLarge => "give smaller --sizes, or fewer ranks or cables",
            _ => "report this as a bug, with the command",
        };
        let (title, size) = (case.title(), byte_size(case.bytes()));
        Diagnostic::new(format!("cannot simulate {title} of {size}: {error}"), next)
    })?;
    let time_us = timing.time_ns as f64 / 1e3;
    Ok(Figure {
        case,
        source: "simulated".into(),
        iterations: 1,
        median_us: time_us,
        p99_us: time_us,
        lower_bound_us: Some(timing.lower_bound_ns as f64 / 1e3),
        wrong_elements: 0,
    })
}

fn workload(collective: Collective) -> Workload {
    let root = 0;
    Workload::Collective(match collective {
        Collective::AllReduce => schedule::Collective::AllReduce,
        Collective::AllGather => schedule::Collective::AllGather,
        Collective::ReduceScatter => schedule::Collective::ReduceScatter,
        Collective::Broadcast => schedule::Collective::Broadcast { root },
        Collective::Reduce => schedule::Collective::Reduce { root },
        Collective::Gather => schedule::Collective::Gather { root },
        Collective::Scatter => schedule::Collective::Scatter { root },
        Collective::AllToAll => schedule::Collective::AllToAll,
        Collective::Barrier => schedule::Collective::Barrier,
        Collective::SendRecv => return Workload::Transfer { from: 0, to: 1 },
    })
}
