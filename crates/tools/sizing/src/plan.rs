//! Every way to run a model on some Macs, and the one to choose.

use crate::measured::Costs;
use crate::speed::Range;
use crate::{Choice, Cluster, FastSync, Fence, Job, Measured, Model, Result, Strategy};

/// The gain in decoding that more Macs must promise.
const WORTHWHILE: f64 = 1.15;

/// What to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Recommendation {
    /// An index into [`Plan::options`].
    pub option: usize,
    /// Why, as a sentence.
    pub reason: String,
    /// Where the choice changes within the range of a collective's cost: downwards, then upwards.
    pub break_evens: Vec<BreakEven>,
}

/// A cost of a collective at which another option is the one to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BreakEven {
    /// As `--collective-us` takes it.
    pub collective_us: u64,
    /// Whether the other option is for this cost and less, or for this and more.
    pub or_less: bool,
    /// An index into [`Plan::options`].
    pub option: usize,
}

/// The answer.
#[derive(Clone, Debug)]
pub struct Plan {
    /// One Mac, then every split for each number of Macs.
    pub options: Vec<Choice>,
    /// `None` if no valid option fits, even with raised limits.
    pub recommendation: Option<Recommendation>,
    /// What the speeds of tensor splits assume.
    pub fast_sync: FastSync,
    /// The cost of a collective on all the Macs, in a decode step with that setting.
    pub collective_us: Range,
    /// Where that comes from.
    pub collective_basis: String,
    /// What a reader should know.
    pub notes: Vec<String>,
}

impl Plan {
    /// Fails only if the measurement says nothing about this model.
    pub fn new(
        model: &Model,
        cluster: &Cluster,
        job: &Job,
        measured: Option<&Measured>,
    ) -> Result<Self> {
        let macs = cluster.macs.len();
        let costs = Costs::new(measured, model, &cluster.macs, job)?;
        let choice = |grid| Choice::new(model, cluster, job, &costs, &grid);
        let merit = |single: &Choice| {
            let speed_or_room = if single.fits {
                single.decode_tok_s.mid
            } else {
                single.shares[0].wired_limit_bytes as f64
            };
            (single.fits, speed_or_room)
        };
        let singles = cluster.singles().map(choice);
        let mut options = Vec::from_iter(singles.reduce(|best, next| {
            if merit(&next) > merit(&best) {
                next
            } else {
                best
            }
        }));
        options.extend(cluster.grids().map(choice));
        // Two Macs are the likeliest to be joined by Thunderbolt 5.
        let tensor = options
            .iter()
            .find(|option| option.strategy == Strategy::Tensor);
        let fast_sync = tensor.map_or(FastSync::Off, |option| option.fast_sync);
        let cost = costs.with(fast_sync.in_decode());
        let collective_us = cost.on(macs.max(2));
        let recommendation = recommend(&options, cluster, &costs, collective_us);

        let mut notes = model.notes.clone();
        if let loops @ 2.. = model.loops {
            notes.push(format!("a token passes this model's layers {loops} times, and the figures are for one pass: expect speeds about {loops} times lower, and a larger KV cache"));
        }
        notes.extend(measured.and_then(Measured::caveat));
        if let Some(most) = model.max_context.filter(|&most| job.context > most) {
            notes.push(format!(
                "the config declares a context of at most {most} tokens"
            ));
        }
        if macs > 1 && !cluster.has_rdma(0..macs) {
            notes.push("not all these Macs are joined by Thunderbolt 5, which the speeds assume; tensor parallelism over TCP can be several times slower".into());
        } else if let Some(chosen) = &recommendation
            && fast_sync == FastSync::Off
        {
            notes.extend(forgone(&options, &options[chosen.option], &costs));
        }
        if macs > 1 && model.hangs_with_fast_fence() {
            let name = &model.model_type;
            notes.push(format!("{name} is reported to hang GPUs with the fast fence, so run leaves that off unless --fast-sync asks for it"));
        }
        Ok(Self {
            options,
            recommendation,
            fast_sync,
            collective_us,
            collective_basis: cost.basis.clone(),
            notes,
        })
    }
}

/// What the fast fence would gain over the chosen option, if that is worth knowing.
fn forgone(options: &[Choice], chosen: &Choice, costs: &Costs) -> Option<String> {
    let (best, tok_s) = (options.iter())
        .filter(|option| option.can_run() && option.strategy == Strategy::Tensor)
        .map(|option| (option, option.tok_s_with(costs, Fence::Fast).mid))
        .filter(|&(option, tok_s)| {
            tok_s
                > option
                    .decode_tok_s
                    .mid
                    .max(WORTHWHILE * chosen.decode_tok_s.mid)
        })
        .max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(format!(
        "with --fast-sync decode, {} would decode {tok_s:.1} tok/s",
        best.name()
    ))
}

/// An option, and its index.
type Rival<'a> = (usize, &'a Choice);

/// The fewest Macs that come close to the fastest, if collectives cost this.
fn choose<'a>(rivals: &[Rival<'a>], costs: &Costs) -> Rival<'a> {
    let rates: Vec<_> = rivals
        .iter()
        .map(|(_, option)| option.tok_s(costs))
        .collect();
    let fastest = rates.iter().map(|rate| rate.mid).fold(0.0, f64::max);
    let close = (rivals.iter().zip(rates)).filter(|(_, rate)| rate.mid * WORTHWHILE >= fastest);
    let order = |(_, option): &Rival| (option.nodes, option.timeout.risk);
    // A tensor split's range reaches further up than down, which breaks a near tie.
    let expected = |Range { low, mid, high }: Range| low + mid + high;
    let best = close
        .min_by(|a, b| (order(a.0).cmp(&order(b.0))).then(expected(b.1).total_cmp(&expected(a.1))));
    best.map_or(rivals[0], |(&rival, _)| rival)
}

/// The first and the last change in the number of Macs, from the best guess at the cost to either end of its range.
fn break_evens(rivals: &[Rival], chosen: &Choice, cost_us: Range, macs: usize) -> Vec<BreakEven> {
    let Range { low, mid, high } = cost_us;
    let step = ((high - low) / 500.0).max(1.0) as usize;
    let mut down = (low.ceil() as u64..mid.ceil() as u64).rev().step_by(step);
    let mut up = (mid as u64 + 1..=high as u64).step_by(step);
    let sides: [(bool, &mut dyn Iterator<Item = u64>); 2] = [(true, &mut down), (false, &mut up)];
    let mut found = Vec::new();
    for (or_less, costs) in sides {
        let (mut nodes, earlier) = (chosen.nodes, found.len());
        for collective_us in costs {
            let (option, choice) = choose(rivals, &Costs::given(collective_us as f64, macs));
            if std::mem::replace(&mut nodes, choice.nodes) != choice.nodes {
                found.truncate(earlier + 1);
                found.push(BreakEven {
                    collective_us,
                    or_less,
                    option,
                });
            }
        }
    }
    found
}

/// The best of the options with the fewest drawbacks.
fn recommend(
    options: &[Choice],
    cluster: &Cluster,
    costs: &Costs,
    cost_us: Range,
) -> Option<Recommendation> {
    let runnable = options
        .iter()
        .enumerate()
        .filter(|(_, option)| option.can_run());
    let least = runnable
        .clone()
        .map(|(_, option)| option.drawbacks(cluster))
        .min()?;
    let rivals: Vec<_> = runnable
        .filter(|(_, option)| option.drawbacks(cluster) == least)
        .collect();
    let speed = |option: &Choice| option.decode_tok_s.mid;
    let (option, chosen) = choose(&rivals, costs);

    let margin = (WORTHWHILE - 1.0) * 100.0;
    let mut reason = match rivals[0].1 {
        _ if options.len() == 1 => "There is no other.".into(),
        _ if options[1..].iter().all(|option| !option.valid) => {
            "This model cannot be split among these Macs.".into()
        }
        _ if rivals.len() == 1 && chosen.fits => {
            "It is the only option that fits and runs well.".into()
        }
        _ if rivals.len() == 1 => {
            "It is the only option that comes near to fitting and runs well.".into()
        }
        first if first.nodes < chosen.nodes => format!(
            "It should decode {:.1} times as fast as {}.",
            speed(chosen) / speed(first),
            first.name()
        ),
        _ if rivals.iter().all(|(_, rival)| rival.nodes == chosen.nodes) => {
            "No other split promises more, and fewer Macs do not suffice.".into()
        }
        _ => {
            format!("The model fits, and more Macs are not expected to decode {margin:.0}% faster.")
        }
    };
    if !chosen.fits {
        reason += " The wired limit must be raised first.";
    }
    Some(Recommendation {
        option,
        reason,
        break_evens: break_evens(&rivals, chosen, cost_us, cluster.macs.len().max(2)),
    })
}
