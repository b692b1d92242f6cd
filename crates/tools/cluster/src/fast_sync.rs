//! `--fast-sync`, which `run` obeys and `plan` predicts, and the two fences that it chooses from.

use serde::{Deserialize, Serialize};

/// When MLX uses its fast fence between the GPU and the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum FastSync {
    /// Only for a split model's steps of up to 8 tokens
    Decode,
    /// Always, also for loading and prompts, where it has hung GPUs most often
    On,
    /// Never
    Off,
}

impl FastSync {
    /// As the flag spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Decode => "decode",
            Self::On => "on",
            Self::Off => "off",
        }
    }

    /// The fence of a decode step.
    pub fn in_decode(self) -> Fence {
        match self {
            Self::Decode | Self::On => Fence::Fast,
            Self::Off => Fence::Slow,
        }
    }

    /// The fence of a step that reads a prompt.
    pub fn in_prefill(self) -> Fence {
        match self {
            Self::On => Fence::Fast,
            Self::Decode | Self::Off => Fence::Slow,
        }
    }
}

/// How a collective passes from the GPU to the CPU and back, which is most of its cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fence {
    /// MLX's default.
    Slow,
    /// Both sides spin.
    Fast,
}

impl Fence {
    /// As reports spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Slow => "slow",
            Self::Fast => "fast",
        }
    }
}
