//! What each rank of a benchmark does. The cases come on stdin; rank 0 prints a figure for each.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use boltmesh::{Group, Op, Operation};
use boltmesh_cluster::Diagnostic;
use boltmesh_launch::environment;
use boltmesh_output::{byte_size, print, tell};
use serde::{Deserialize, Serialize};

use super::case::{Case, Collective};
use super::pattern::Pattern;
use super::report::Figure;

/// The hidden subcommand.
pub const COMMAND: &str = "__bench";

const MIN_CALLS: usize = 3;
const MAX_CALLS: usize = 100_000;
const SOURCES: [&str; 4] = ["rdma", "virtual", "shm", "tcp"];

/// How much of each case is timed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Length {
    Calls(usize),
    Time(Duration),
    /// Each sample is the time of several calls in a row.
    Bursts {
        count: usize,
        calls: usize,
    },
}

impl Length {
    fn burst(self) -> usize {
        match self {
            Self::Bursts { calls, .. } => calls,
            Self::Calls(_) | Self::Time(_) => 1,
        }
    }
}

pub fn run() -> Result<ExitCode> {
    let (cases, length): (Vec<Case>, Length) = serde_json::from_reader(std::io::stdin().lock())
        .context("this command is for boltmesh's own use")?;
    let world = boltmesh::init()?;
    let mut all_right = true;
    for case in cases {
        let mut trial =
            Trial::new(&world, case).map_err(|error| world.abort(&error.to_string()))?;
        let figure = trial.measure(length)?;
        all_right &= trial.wrong_elements == 0;
        if world.rank() == 0 {
            print(serde_json::to_string(&figure)? + "\n")?;
        }
    }
    world.close()?;
    Ok(ExitCode::from(u8::from(!all_right)))
}

struct Trial<'a> {
    world: &'a Group,
    case: Case,
    input: Vec<u8>,
    output: Vec<u8>,
    wrong_elements: u64,
}

impl<'a> Trial<'a> {
    fn new(world: &'a Group, case: Case) -> Result<Self> {
        let buffer = |bytes: usize| -> Result<_> {
            let mut buffer = Vec::new();
            (buffer.try_reserve_exact(bytes).ok()).with_context(|| {
                format!(
                    "there is no memory for a buffer of {}",
                    byte_size(bytes as u64)
                )
            })?;
            buffer.resize(bytes, 0);
            Ok(buffer)
        };
        let pattern = Pattern::new(case, 0);
        Ok(Self {
            world,
            case,
            input: buffer(if case.in_place {
                0
            } else {
                pattern.input_bytes(world.rank())
            })?,
            output: buffer(pattern.output_bytes(world.rank()))?,
            wrong_elements: 0,
        })
    }

    fn measure(&mut self, length: Length) -> Result<Figure> {
        let before = self.bytes_by_source();
        self.checked_call(0)?;
        let after = self.bytes_by_source();
        let calls = self.warm_up(length)?;
        let pattern = self.load(1);
        let mut times_ns = self.time(calls, length.burst())?;
        // Sums of sums have no simple answer, so in place only the calls on either side are checked.
        if !self.case.in_place {
            self.check(&pattern);
        }
        self.checked_call(2)?;

        let mut totals: Vec<u64> = after
            .iter()
            .zip(before)
            .map(|(after, before)| after - before)
            .collect();
        totals.push(self.wrong_elements);
        self.world.all_reduce_in_place(&mut totals, Op::Sum)?;
        let used: Vec<_> = SOURCES
            .iter()
            .zip(&totals)
            .filter(|(_, bytes)| **bytes > 0)
            .map(|(name, _)| *name)
            .collect();
        times_ns.sort_unstable();
        let hops = if self.case.collective == Collective::SendRecv {
            2.0
        } else {
            1.0
        };
        let percentile_us = |percent: usize| {
            times_ns[(calls * percent).div_ceil(100) - 1].max(1) as f64 / hops / 1e3
        };
        Ok(Figure {
            case: self.case,
            source: if used.is_empty() {
                "local".into()
            } else {
                used.join("+")
            },
            iterations: calls,
            median_us: percentile_us(50),
            p99_us: percentile_us(99),
            lower_bound_us: None,
            wrong_elements: totals[SOURCES.len()],
        })
    }

    /// Returns how many calls to time. All ranks decide alike, since they decide on the same times.
    fn warm_up(&mut self, length: Length) -> Result<usize> {
        let budget = match length {
            Length::Calls(count) | Length::Bursts { count, .. } => {
                return self.time(count.div_ceil(10), length.burst()).map(|_| count);
            }
            Length::Time(budget) => budget,
        };
        let mut batch = 1;
        loop {
            let start = Instant::now();
            self.time(batch, 1)?;
            let mut elapsed_s = [start.elapsed().as_secs_f64()];
            self.world.all_reduce_in_place(&mut elapsed_s, Op::Max)?;
            let calls = (batch as f64 * budget.as_secs_f64() / elapsed_s[0]) as usize;
            if calls <= 10 * batch || 10 * batch >= MAX_CALLS {
                return Ok(calls.clamp(MIN_CALLS, MAX_CALLS));
            }
            batch *= 4;
        }
    }

    /// The time of each burst of calls on the rank where it took longest.
    fn time(&mut self, bursts: usize, calls: usize) -> Result<Vec<u64>> {
        use Collective::{Broadcast, Gather, Reduce, Scatter};
        // In these a rank may only send, and would run ahead as far as the buffers let it.
        let one_way = matches!(self.case.collective, Broadcast | Reduce | Gather | Scatter);
        // Rank 0 sees each round trip from its start to its end.
        let counts = self.case.collective != Collective::SendRecv || self.world.rank() == 0;
        let mut times_ns = vec![0; bursts];
        self.world.barrier()?;
        for time_ns in &mut times_ns {
            if one_way {
                self.world.barrier()?;
            }
            let start = Instant::now();
            for _ in 0..calls {
                self.call()?;
            }
            *time_ns = if counts {
                start.elapsed().as_nanos() as u64
            } else {
                0
            };
        }
        self.world.all_reduce_in_place(&mut times_ns, Op::Max)?;
        Ok(times_ns)
    }

    fn call(&mut self) -> boltmesh::Result<()> {
        let (op, root, rank) = (self.case.op, 0, self.world.rank());
        let operations: &[_] = match self.case.collective {
            Collective::AllReduce => &[Operation::AllReduce(op)],
            Collective::AllGather => &[Operation::AllGather],
            Collective::ReduceScatter => &[Operation::ReduceScatter(op)],
            Collective::Broadcast => &[Operation::Broadcast { root }],
            Collective::Reduce => &[Operation::Reduce { op, root }],
            Collective::Gather => &[Operation::Gather { root }],
            Collective::Scatter => &[Operation::Scatter { root }],
            Collective::AllToAll => &[Operation::AllToAll],
            Collective::Barrier => &[Operation::Barrier],
            Collective::SendRecv if rank == 0 => {
                &[Operation::Send { to: 1 }, Operation::Recv { from: 1 }]
            }
            Collective::SendRecv if rank == 1 => {
                &[Operation::Recv { from: 0 }, Operation::Send { to: 0 }]
            }
            Collective::SendRecv => &[],
        };
        let output = self.output.as_mut_ptr();
        let input = if self.case.in_place {
            output.cast_const()
        } else {
            self.input.as_ptr()
        };
        operations.iter().try_for_each(|&operation| {
            // SAFETY: the pattern sized both buffers for this operation, count and rank.
            unsafe {
                self.world
                    .call(operation, self.case.dtype, self.case.count, input, output)
            }
        })
    }

    fn checked_call(&mut self, round: u64) -> Result<()> {
        let pattern = self.load(round);
        self.call()?;
        self.check(&pattern);
        Ok(())
    }

    fn load(&mut self, round: u64) -> Pattern {
        let (pattern, rank) = (Pattern::new(self.case, round), self.world.rank());
        if self.case.in_place {
            pattern.fill_input(rank, &mut self.output);
        } else {
            pattern.fill_input(rank, &mut self.input);
            pattern.spoil_output(rank, &mut self.output);
        }
        pattern
    }

    fn check(&mut self, pattern: &Pattern) {
        let rank = self.world.rank();
        let Err(mismatch) = pattern.check_output(rank, &self.output) else {
            return;
        };
        if self.wrong_elements == 0 {
            let (title, size) = (self.case.title(), byte_size(self.case.bytes()));
            let cause = format!(
                "rank {rank} got a wrong result from {title} of {size}, first at element {}",
                mismatch.first
            );
            let next = "run again with --checksum, which finds messages damaged on a cable";
            tell(format_args!("error: {}", Diagnostic::new(cause, next)));
        }
        self.wrong_elements += mismatch.elements;
    }

    /// What this rank has sent so far, in the order of [`SOURCES`].
    fn bytes_by_source(&self) -> [u64; SOURCES.len()] {
        let library = std::env::var_os(environment::VERBS_LIB).unwrap_or_default();
        let device = if library.to_string_lossy().contains("boltmesh_virtual") {
            "virtual"
        } else {
            "rdma"
        };
        let stats = self.world.stats();
        SOURCES.map(|source| {
            let is_source = |path: &str| match path {
                "shm" => source == "shm",
                "tcp" | "tcp-control" => source == "tcp",
                _ => source == device,
            };
            stats
                .traffic
                .iter()
                .filter(|traffic| is_source(&traffic.path))
                .map(|traffic| traffic.bytes)
                .sum()
        })
    }
}
