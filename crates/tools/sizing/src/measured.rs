//! What the user's own measurements say that a collective costs.

use boltmesh_schedule::Graph;
use serde_json::Value;

use crate::speed::{Constants, Decode, Range, SPREAD, Wire};
use crate::{Diagnostic, Fence, Job, Layout, Mac, Model, Result, json};

/// How far a cost measured through MLX may be from that in another run.
const MEASURED_SPREAD: f64 = 1.1;
/// What we take the library's share of the published costs to be. The rest is MLX's hand-off.
const PUBLISHED_LIBRARY_US: f64 = 15.0;
/// How far the size of a timed all-reduce may be from a token's.
const SIZE_TOLERANCE: f64 = 8.0;

/// A measurement.
#[derive(Clone, Debug, PartialEq)]
pub struct Measured {
    ranks: usize,
    /// The kinds of path that carried the data.
    source: String,
    figures: Figures,
    /// Microseconds for a collective through MLX on the GPU, with the slow fence and with the fast.
    through_mlx_us: [Option<f64>; 2],
}

#[derive(Clone, Debug, PartialEq)]
enum Figures {
    /// Microseconds for a collective, MLX's hand-off included.
    Given(f64),
    /// Bytes and microseconds of all-reduces outside MLX.
    Bench(Vec<(f64, f64)>),
    Trace {
        all_reduce_us: f64,
        collectives_per_token: f64,
        token_us: f64,
    },
}

/// The cost of a collective with each fence.
pub(crate) struct Costs([Cost; 2]);

impl Costs {
    pub fn new(
        measured: Option<&Measured>,
        model: &Model,
        macs: &[Mac],
        job: &Job,
    ) -> Result<Self> {
        let cost = |fence| match measured {
            Some(measured) => measured.cost(model, macs, job, fence),
            None => Ok(Cost::published(fence)),
        };
        Ok(Self([cost(Fence::Slow)?, cost(Fence::Fast)?]))
    }

    /// As `--collective-us` gives it for a cluster of so many Macs.
    pub fn given(us: f64, ranks: usize) -> Self {
        Self([Fence::Slow, Fence::Fast].map(|fence| Cost::whole(us, ranks, fence, String::new())))
    }

    pub fn with(&self, fence: Fence) -> &Cost {
        &self.0[fence as usize]
    }
}

/// The cost of a collective on any number of Macs.
pub(crate) struct Cost {
    fence: Fence,
    /// The Macs measured on, and what was found.
    known: Option<(usize, Range)>,
    /// Where it comes from, in words.
    pub basis: String,
}

impl Cost {
    fn published(fence: Fence) -> Self {
        Self {
            fence,
            known: None,
            basis: "from published speeds".into(),
        }
    }

    fn whole(us: f64, ranks: usize, fence: Fence, basis: String) -> Self {
        Self {
            fence,
            known: Some((ranks, Range::around(us, MEASURED_SPREAD))),
            basis,
        }
    }

    /// In a pipeline of `stages` groups of `width` Macs.
    pub fn among(&self, width: usize, stages: usize) -> Range {
        self.on(if width > 1 { width } else { stages })
    }

    pub fn on(&self, ranks: usize) -> Range {
        let published = |ranks| Constants::FITTED.collective(ranks, self.fence);
        let Some((measured_ranks, Range { low, mid, high })) = self.known else {
            return published(ranks);
        };
        let scale = published(ranks).mid / published(measured_ranks).mid;
        let doubt = if ranks == measured_ranks {
            1.0
        } else {
            MEASURED_SPREAD
        };
        Range {
            low: low * scale / doubt,
            mid: mid * scale,
            high: high * scale * doubt,
        }
    }
}

fn positive(value: &Value) -> Option<f64> {
    value
        .as_f64()
        .filter(|&number| number > 0.0 && number < 1e15)
}

impl Measured {
    /// The whole cost of a collective on so many Macs, as the user gives it.
    pub fn collective(us: f64, ranks: usize) -> Self {
        Self {
            ranks,
            source: "rdma".into(),
            figures: Figures::Given(us),
            through_mlx_us: [None; 2],
        }
    }

    /// Reads what `bench --json` or `trace --json` printed.
    pub fn read(bytes: &[u8]) -> Result<Self> {
        let refuse = |cause: &str| {
            Diagnostic::new(
                cause,
                "give the output of boltmesh bench --json, or of boltmesh trace --json for a job that decodes with tensor parallelism",
            )
        };
        let root = json::parse(bytes)
            .map_err(|error| refuse(&format!("the measurement is not JSON: {error}")))?;
        if root.get("version").is_some_and(|version| version != 1) {
            return Err(refuse(
                "the measurement comes from another version of boltmesh",
            ));
        }
        let ranks = root["ranks"]
            .as_u64()
            .filter(|&ranks| ranks > 1)
            .ok_or_else(|| refuse("the measurement is not of 2 or more ranks"))?
            as usize;
        let source = |of: &Value| {
            of["source"]
                .as_str()
                .unwrap_or("an unnamed link")
                .to_owned()
        };

        let decode = ["all_reduce_us", "collectives_per_token", "token_us"]
            .map(|key| positive(&root["decode"][key]));
        if let [
            Some(all_reduce_us),
            Some(collectives_per_token),
            Some(token_us),
        ] = decode
        {
            let figures = Figures::Trace {
                all_reduce_us,
                collectives_per_token,
                token_us,
            };
            return Ok(Self {
                ranks,
                source: source(&root),
                figures,
                through_mlx_us: [None; 2],
            });
        }
        let loops = ["loops", "fast_fence_loops"].map(|key| root[key].as_array());
        let loops = || loops.into_iter().flatten().flatten();
        if let Some(row) = loops().find(|row| row["path"] == "native")
            && let Some(timed) = positive(&root["bytes"]).zip(positive(&row["all_reduce_us"]))
        {
            // Only a loop on the GPU pays for MLX's hand-off. Our own back end is the one that will run.
            let through_mlx = |fence: Fence| {
                let has_fence =
                    |row: &&Value| row["fence"].as_str().unwrap_or("slow") == fence.name();
                let on_gpu = loops()
                    .filter(|row| row["device"] == "gpu")
                    .filter(has_fence);
                positive(&on_gpu.min_by_key(|row| row["backend"] != "boltmesh")?["all_reduce_us"])
            };
            return Ok(Self {
                ranks,
                source: source(row),
                figures: Figures::Bench(vec![timed]),
                through_mlx_us: [Fence::Slow, Fence::Fast].map(through_mlx),
            });
        }
        let rows = root["results"].as_array().into_iter().flatten();
        let rows: Vec<_> = rows
            .filter(|row| row["collective"] == "all-reduce")
            .collect();
        let timed = |row: &&Value| positive(&row["bytes"]).zip(positive(&row["median_us"]));
        let sizes: Vec<_> = rows.iter().filter_map(timed).collect();
        if sizes.is_empty() {
            return Err(refuse(
                "the measurement has no timed all-reduce and no decoded tokens",
            ));
        }
        Ok(Self {
            ranks,
            source: source(rows[0]),
            figures: Figures::Bench(sizes),
            through_mlx_us: [None; 2],
        })
    }

    /// What a reader must know, if it was not made on cables.
    pub(crate) fn caveat(&self) -> Option<String> {
        let source = json::shown(&self.source.as_str().into());
        (!self.source.split('+').any(|path| path == "rdma")).then(|| {
            format!(
                "the measurement was made over {source}, so it says nothing of Thunderbolt RDMA"
            )
        })
    }

    fn cost(&self, model: &Model, macs: &[Mac], job: &Job, fence: Fence) -> Result<Cost> {
        let ranks = self.ranks;
        let whole = |us, basis| Cost::whole(us, ranks, fence, basis);
        if let Some(us) = self.through_mlx_us[fence as usize] {
            return Ok(whole(us, "from bench --decode through MLX".into()));
        }
        let in_library = |us: f64, by| {
            let published = Constants::FITTED.collective(ranks, fence);
            let with = |total_us: f64| (total_us - PUBLISHED_LIBRARY_US).max(0.0) + us;
            let range = Range {
                low: with(published.low),
                mid: with(published.mid),
                high: with(published.mid * SPREAD),
            };
            let basis = format!(
                "{us:.1} us by {by} on {ranks} ranks, and MLX's hand-off from published speeds"
            );
            Cost {
                fence,
                known: Some((ranks, range)),
                basis,
            }
        };
        Ok(match self.figures {
            Figures::Given(us) => whole(us, "your figure".into()),
            Figures::Bench(ref sizes) => {
                let wanted = model.hidden as f64 * model.element_bytes;
                let distance = |size: &&(f64, f64)| (size.0 / wanted).max(wanted / size.0);
                let nearest = sizes
                    .iter()
                    .min_by(|a, b| distance(a).total_cmp(&distance(b)));
                let refuse = || {
                    Diagnostic::new(
                        format!("the measurement has no all-reduce near a token's {wanted} bytes"),
                        "run boltmesh bench --json with its default sizes",
                    )
                };
                in_library(
                    nearest
                        .filter(|size| distance(size) <= SIZE_TOLERANCE)
                        .ok_or_else(refuse)?
                        .1,
                    "bench",
                )
            }
            Figures::Trace {
                all_reduce_us,
                collectives_per_token,
                token_us,
            } => {
                let collectives = model.collectives_per_token() as f64;
                // A server adds a collective or two of its own to each token.
                if (collectives_per_token - collectives).abs() > 2.0 || ranks > macs.len() {
                    return Ok(in_library(
                        all_reduce_us,
                        "a trace of another model or cluster",
                    ));
                }
                let macs: Vec<_> = macs[..ranks].iter().collect();
                let shares: Vec<_> = macs.iter().map(|mac| mac.chip.bandwidth_gb_s).collect();
                let layout = Layout::new(model, macs, &[0, model.layers.len()], &shares);
                let busy_us = Decode::new(&layout, Wire::new(&Graph::mesh(ranks, 1)), job)
                    .busy_s(&Constants::FITTED)
                    * 1e6;
                let us = ((token_us - busy_us) / collectives).max(all_reduce_us);
                whole(
                    us,
                    format!(
                        "from a trace of {:.1} ms a token on {ranks} ranks",
                        token_us / 1e3
                    ),
                )
            }
        })
    }
}
