//! The shell commands that carry a choice out.

use std::path::Path;

use boltmesh_cluster::Host;
use boltmesh_cluster::text::shell_word;
use boltmesh_sizing::Choice;

use super::{Advice, DEFAULT_PREFILL_STEP};

/// Stands for the model where only its config is known.
pub const PLACEHOLDER: &str = "MODEL";

/// Stands for the model from which a quantised checkpoint was made.
pub const ORIGINAL: &str = "ORIGINAL";

pub struct Commands {
    /// What must be done first, in order.
    pub prepare: Vec<String>,
    pub server: String,
    /// In place of the server, for one answer.
    pub generate: String,
}

/// A path that no program takes for an option.
fn path_word(path: &str) -> String {
    shell_word(&format!(
        "{}{path}",
        if path.starts_with('-') { "./" } else { "" }
    ))
}

impl Advice {
    pub(super) fn commands(&self, choice: &Choice) -> Commands {
        let mut commands = self.raise_limits(choice);
        let mut model = path_word(self.checkpoint.location.as_deref().unwrap_or(PLACEHOLDER));
        if let Some(precision) = self.precision.filter(|_| self.model.needs_converting) {
            let location = self
                .checkpoint
                .location
                .as_deref()
                .and_then(|location| Path::new(location).file_name()?.to_str());
            let copy = path_word(&format!(
                "{}-{}bit",
                location.unwrap_or(PLACEHOLDER),
                precision.bits
            ));
            let how = match (precision.bits, precision.group) {
                (16, _) => "--dequantize --dtype bfloat16".to_owned(),
                (32, _) => "--dequantize --dtype float32".to_owned(),
                (bits, None) => format!("-q --q-bits {bits}"),
                (bits, Some(group)) => format!("-q --q-bits {bits} --q-group-size {group}"),
            };
            if self.needs_original() {
                model = ORIGINAL.into();
            }
            commands.push(format!(
                "mlx_lm.convert --hf-path {model} --mlx-path {copy} {how}"
            ));
            model = copy;
        }

        let mut flags = format!("--model {model}");
        let step = choice
            .timeout
            .safe_prefill_step_size
            .unwrap_or(self.job.prefill_step_size);
        if step != DEFAULT_PREFILL_STEP {
            flags += &format!(" --prefill-step-size {step}");
        }
        let launcher = self.launcher(choice);
        let mut server = format!("{launcher}mlx_lm.server {flags}");
        if self.job.batch > 1 {
            server += &format!(" --decode-concurrency {}", self.job.batch);
        }
        Commands {
            prepare: commands,
            server,
            generate: format!("{launcher}mlx_lm.generate {flags} --prompt Hello"),
        }
    }

    /// What comes before the program, with no option that the loader can do without.
    fn launcher(&self, choice: &Choice) -> String {
        let hosts = (choice.shares.iter()).filter_map(|share| self.macs.host(share.mac));
        let hosts = hosts.map(shell_word).collect::<Vec<_>>().join(",");
        let mut line = match &self.macs.hostfile {
            None if choice.nodes == 1 => return String::new(),
            None => "boltmesh run --hostfile hosts.json".to_owned(),
            Some(_) if choice.nodes == 1 => format!("boltmesh run --hosts {hosts}"),
            Some((path, file)) => {
                let path = path_word(&path.to_string_lossy());
                match choice.nodes == file.hosts.len() {
                    true => format!("boltmesh run --hostfile {path}"),
                    false => format!("boltmesh run --hostfile {path} --only {hosts}"),
                }
            }
        };
        if choice.stages > 1 {
            line += &format!(" --split {}", choice.split);
        }
        if let Some(shares) = &choice.run_shares {
            let shares: Vec<_> = shares.iter().map(u64::to_string).collect();
            line += &format!(" --shares {}", shares.join(","));
        }
        if let Some(tokens) = choice.run_context {
            line += &format!(" --context {tokens}");
        }
        if let Some(fast_sync) = choice.run_fast_sync {
            line += &format!(" --fast-sync {}", fast_sync.name());
        }
        line + " -- "
    }

    /// mlx-lm does not quantise what is quantised already.
    pub(super) fn needs_original(&self) -> bool {
        let is_quantised = self
            .checkpoint
            .model(None)
            .map_or(true, |own| own.is_quantised());
        self.model.needs_converting && self.model.is_quantised() && is_quantised
    }

    /// On all the chosen Macs, because the loader divides the model by the limits that it finds.
    fn raise_limits(&self, choice: &Choice) -> Vec<String> {
        let low = choice.shares.iter().filter(|share| {
            let highest = self.macs.cluster.macs[share.mac].highest_limit_bytes();
            !choice.fits && share.wired_limit_bytes < highest
        });
        let command = |mac: usize| {
            let limit_mib = self.macs.cluster.macs[mac].highest_limit_bytes() >> 20;
            let sysctl = format!("sudo sysctl iogpu.wired_limit_mb={limit_mib}");
            match self.macs.host(mac).filter(|host| !Host::is_local(host)) {
                Some(host) => format!("ssh -t {} {sysctl}", shell_word(host)),
                None => format!("{sysctl}  # on {}", self.macs.name(mac)),
            }
        };
        low.map(|share| command(share.mac)).collect()
    }
}
