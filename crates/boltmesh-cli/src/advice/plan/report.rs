//! A plan as text and as JSON.

use std::io;

use boltmesh_cluster::text::{count, list};
use boltmesh_output::byte_size;
use boltmesh_output::table::figure;
use boltmesh_sizing::cabling::cable_count;
use boltmesh_sizing::speed::Range;
use boltmesh_sizing::{BreakEven, Choice, MLX_LM_VERSION, Risk, SizedFrom, Strategy};
use serde_json::{Value, json};

use super::Advice;
use super::commands::{ORIGINAL, PLACEHOLDER};
use super::others::Conversion;
use crate::macs::report::Page;

/// No Mac has more.
const MOST_PORTS: usize = 6;

fn range(Range { low, mid, high }: Range) -> String {
    let round = |value: f64| format!("{value:.*}", usize::from(mid < 100.0));
    format!("{} ({}-{})", round(mid), round(low), round(high))
}

fn option_row(option: &Choice) -> [(&'static str, String); 8] {
    let fits = match (option.fits, option.fits_with_raised_limit) {
        (true, _) => "yes",
        (false, true) => "if limit raised",
        (false, false) => "no",
    };
    let or_dash = |is_known: bool, text: String| if is_known { text } else { "-".into() };
    let if_it_runs = |text| or_dash(option.fits_with_raised_limit, text);
    let fullness = |share: &&boltmesh_sizing::Share| {
        share.memory.total_bytes() as f64 / share.wired_limit_bytes as f64
    };
    let fullest = option
        .shares
        .iter()
        .max_by(|a, b| fullness(a).total_cmp(&fullness(b)))
        .expect("there is a Mac");
    let reads = option.shares.iter().map(|share| share.read_bytes);
    let uneven = if option.uneven { ", uneven" } else { "" };
    let [needed, limit] = [fullest.memory.total_bytes(), fullest.wired_limit_bytes].map(byte_size);
    let context = or_dash(option.max_context > 0, option.max_context.to_string());
    let read = if_it_runs(byte_size(reads.max().unwrap_or(0)));
    [
        ("Macs", option.nodes.to_string()),
        ("split", format!("{}{uneven}", option.split)),
        ("fullest Mac", format!("{needed} of {limit}")),
        ("fits", fits.into()),
        ("max context", context),
        ("read per token", read),
        ("decode tok/s", if_it_runs(range(option.decode_tok_s))),
        ("prefill tok/s", if_it_runs(range(option.prefill_tok_s))),
    ]
}

impl Advice {
    fn chosen(&self) -> Option<(&Choice, &str)> {
        let recommendation = self.plan.recommendation.as_ref()?;
        Some((
            &self.plan.options[recommendation.option],
            &recommendation.reason,
        ))
    }

    /// Where the cost of a collective would change the choice, and to what.
    fn break_evens(&self) -> impl Iterator<Item = (&BreakEven, &Choice)> {
        let all = (self.plan.recommendation.iter()).flat_map(|chosen| &chosen.break_evens);
        all.map(|point| (point, &self.plan.options[point.option]))
    }

    /// The cables among the chosen Macs that the speeds assume.
    fn cables(&self, choice: &Choice) -> usize {
        let macs: Vec<_> = choice.shares.iter().map(|share| share.mac).collect();
        let graph = self.macs.cluster.cables.as_ref();
        graph.map_or(0, |graph| cable_count(&graph.induced(&macs)))
    }

    pub(super) fn json(&self) -> Value {
        let model = &self.model;
        let mac = |(rank, mac)| {
            let mut entry = json!(mac);
            entry["ssh"] = json!(self.macs.host(rank));
            entry
        };
        let recommendation = self.chosen().map(|(choice, reason)| {
            let commands = self.commands(choice);
            let break_even = |(point, other): (&BreakEven, &Choice)| {
                json!({
                    "collective_us": point.collective_us,
                    "side": if point.or_less { "below" } else { "above" },
                    "split": other.split,
                    "nodes": other.nodes,
                })
            };
            json!({
                "strategy": choice.strategy,
                "split": choice.split,
                "nodes": choice.nodes,
                "macs": choice.shares.iter().map(|share| share.mac).collect::<Vec<_>>(),
                "cables": self.cables(choice),
                "reason": reason,
                "break_even": self.break_evens().map(break_even).collect::<Vec<_>>(),
                "prepare": commands.prepare,
                "command": commands.server,
                "generate_command": commands.generate,
            })
        });
        let conversion = |copy: Conversion| {
            let summary = |choice: Choice| json!({"split": choice.split, "nodes": choice.nodes, "decode_tok_s": choice.decode_tok_s});
            json!({
                "bits": copy.bits,
                "weights_bytes": copy.weights_bytes,
                "recommendation": copy.choice.map(summary),
                "remedy": copy.remedy,
            })
        };
        // Scripts find an option by its strategy and its nodes, which do not tell grids apart.
        let (grids, options): (Vec<_>, Vec<_>) =
            (self.plan.options.iter()).partition(|option| option.strategy == Strategy::Grid);
        json!({
            "version": 1,
            "weights_bytes": model.weights_bytes(),
            "sized_from": model.sized_from,
            "model": {
                "model_type": model.model_type,
                "quantisation": model.quantisation,
                "parameters": model.parameters(),
                "active_parameters": model.active_parameters(),
                "layers": model.layer_count(),
                "head_bytes": model.head_bytes(),
                "collectives_per_token": model.collectives_per_token(),
            },
            "mlx_lm": MLX_LM_VERSION,
            "macs": self.macs.cluster.macs.iter().enumerate().map(mac).collect::<Vec<_>>(),
            "job": self.job,
            "fast_sync": self.plan.fast_sync,
            "collective_us": self.plan.collective_us,
            "collective_basis": self.plan.collective_basis,
            "options": options,
            "grids": grids,
            "remedies": if recommendation.is_none() { self.remedies() } else { Vec::new() },
            "recommendation": recommendation,
            "conversions": self.conversions().into_iter().map(conversion).collect::<Vec<_>>(),
            "notes": self.plan.notes,
        })
    }

    pub(super) fn page(&self) -> Page {
        let mut page = Page::for_stream(&io::stdout());
        self.question(&mut page);
        let valid = self.plan.options.iter().filter(|option| option.valid);
        page.table(valid.map(option_row));
        self.obstacles(&mut page);
        match self.chosen() {
            Some((choice, reason)) => self.recommendation(choice, reason, &mut page),
            None => {
                page.line("Nothing fits, even with raised wired limits.");
                let remedies = self.remedies();
                page.line(&match remedies.is_empty() {
                    true => "  next: choose a smaller model, or Macs with more memory".into(),
                    false => format!("  next: it would run with {}", remedies.join(", or with ")),
                });
            }
        }
        page.gap();
        self.smaller_copies(&mut page);
        page.line("Speeds are predictions for the whole batch. Each shows the best guess, then the range.");
        if self
            .plan
            .options
            .iter()
            .any(|option| option.valid && option.strategy == Strategy::Tensor)
        {
            let (cost, basis) = (range(self.plan.collective_us), &self.plan.collective_basis);
            let (collectives, fast_sync) = (
                self.model.collectives_per_token(),
                self.plan.fast_sync.name(),
            );
            page.line(&format!("A tensor split needs {collectives} collectives for each token. With --fast-sync {fast_sync}, each takes {cost} us ({basis})."));
        }
        for note in &self.plan.notes {
            page.line(&format!("note: {note}"));
        }
        page
    }

    fn question(&self, page: &mut Page) {
        let (model, macs) = (&self.model, &self.macs.cluster.macs);
        let billions = |parameters: u64| figure(parameters as f64 / 1e9);
        let active = match model.has_experts() {
            true => format!(" ({} B active)", billions(model.active_parameters())),
            false => String::new(),
        };
        let layers = count(model.layer_count(), "layer");
        page.line(&format!(
            "model    {}: {}, {layers}, {} B parameters{active}",
            self.checkpoint.name,
            model.model_type,
            billions(model.parameters())
        ));
        let basis = match model.sized_from {
            SizedFrom::Headers => "from the files' headers",
            SizedFrom::Index => "from the index and the config",
            SizedFrom::Config => "worked out from the config",
        };
        page.line(&format!(
            "weights  {} at {}; {basis}",
            byte_size(model.weights_bytes()),
            model.quantisation
        ));
        page.line(&format!(
            "job      {} tokens of context, batch {}",
            self.job.context, self.job.batch
        ));
        for (index, alike) in macs.chunk_by(|a, b| a == b).enumerate() {
            let (mac, title) = (&alike[0], if index == 0 { "Macs" } else { "" });
            let chip = &mac.chip;
            page.line(&format!(
                "{title:8} {} x {} with {}: {} GB/s, {} TFLOP/s",
                alike.len(),
                chip.name,
                byte_size(mac.memory_bytes),
                chip.bandwidth_gb_s,
                chip.tflops
            ));
            page.line(&format!("{:8} {}", "", chip.source));
        }
        page.gap();
    }

    /// The splits that cannot be made, with those that fail alike on one line.
    fn obstacles(&self, page: &mut Page) {
        for strategy in [Strategy::Tensor, Strategy::Pipeline] {
            let invalid = self
                .plan
                .options
                .iter()
                .filter(|option| !option.valid && option.strategy == strategy);
            let invalid: Vec<_> = invalid.collect();
            for alike in invalid.chunk_by(|a, b| a.reasons == b.reasons) {
                let nodes = list(alike.iter().map(|option| option.nodes));
                page.line(&format!(
                    "no {} split on {nodes}: {}",
                    alike[0].split, alike[0].reasons[0]
                ));
            }
        }
        page.gap();
    }

    fn smaller_copies(&self, page: &mut Page) {
        let row = |conversion: Conversion| {
            let (advice, rate) = match (conversion.choice, conversion.remedy) {
                (Some(choice), _) if choice.fits => (choice.name(), range(choice.decode_tok_s)),
                (Some(choice), _) => (choice.name() + ", limit raised", range(choice.decode_tok_s)),
                (None, Some(macs)) => (format!("needs {macs}"), "-".into()),
                (None, None) => ("does not fit".into(), "-".into()),
            };
            [
                ("bits", conversion.bits.to_string()),
                ("weights", byte_size(conversion.weights_bytes)),
                ("use", advice),
                ("decode tok/s", rate),
            ]
        };
        let rows: Vec<_> = self.conversions().into_iter().map(row).collect();
        if !rows.is_empty() {
            page.line("Most people run a quantised MLX copy of a checkpoint like this. --bits plans for one:");
            page.table(rows);
        }
    }

    /// Which Macs to join, and how, where there is no hostfile yet.
    fn joining(&self, choice: &Choice, page: &mut Page) {
        let (nodes, ports) = (choice.nodes, (choice.nodes - 1).min(MOST_PORTS));
        let which = match nodes == self.macs.cluster.macs.len() {
            true => "these Macs".into(),
            false => format!(
                "only {},",
                list(choice.shares.iter().map(|share| self.macs.name(share.mac)))
            ),
        };
        page.line(&format!(
            "hosts.json lists {which} in this order; boltmesh discover writes it."
        ));
        page.line(&format!(
            "The speeds assume {}, one for each pair. To place cables: boltmesh cabling --nodes {nodes} --ports {ports}",
            count(self.cables(choice), "Thunderbolt 5 cable")
        ));
    }

    fn recommendation(&self, choice: &Choice, reason: &str, page: &mut Page) {
        page.line(&format!("Use {}. {reason}", choice.name()));
        if self.break_evens().next().is_some() {
            let cost = range(self.plan.collective_us);
            page.line(&format!(
                "This advice assumes that one collective takes {cost} us. It changes with that time:"
            ));
        }
        for (point, other) in self.break_evens() {
            let side = if point.or_less { "less" } else { "more" };
            page.line(&format!(
                "  at {} us or {side}, use {}",
                point.collective_us,
                other.name()
            ));
        }
        page.gap();
        page.table(choice.shares.iter().map(|share| {
            let memory = share.memory;
            [
                ("", self.macs.name(share.mac)),
                ("layers", share.layers.to_string()),
                ("weights", byte_size(memory.weights_bytes)),
                ("KV cache", byte_size(memory.kv_cache_bytes)),
                ("working", byte_size(memory.working_bytes)),
                ("loading", byte_size(memory.loading_bytes)),
                ("total", byte_size(memory.total_bytes())),
                ("wired limit", byte_size(share.wired_limit_bytes)),
            ]
        }));
        let commands = self.commands(choice);
        let all = commands.prepare.iter().chain([&commands.server]);
        page.paragraph(all.map(|command| format!("  {command}")));
        page.paragraph(["Or, for one answer in place of a server:"]);
        page.paragraph([format!("  {}", commands.generate)]);
        if self.needs_original() {
            page.line(&format!(
                "{ORIGINAL} stands for the unquantised model that this one was made from."
            ));
        } else if self.checkpoint.location.is_none() {
            page.line(&format!(
                "{PLACEHOLDER} stands for the model's folder or hub name."
            ));
        }
        if choice.nodes > 1 && self.macs.hostfile.is_none() {
            self.joining(choice, page);
        }
        let (step, timeout) = (self.job.prefill_step_size, choice.timeout);
        if timeout.risk != Risk::Low {
            let wait = figure(timeout.wait_s);
            page.line(&format!("In a prefill step of {step} tokens a GPU would wait {wait} s for another Mac. Metal may end the job for that, and smaller steps do not cure it."));
        } else if let Some(safe) = timeout.safe_prefill_step_size.filter(|&safe| safe < step) {
            page.line(&format!("The command and the prefill speed use steps of {safe} tokens, because in larger steps a GPU might wait longer than Metal allows."));
        }
    }
}
