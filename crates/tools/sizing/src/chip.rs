//! Apple's chips, and the Macs made of them.

use boltmesh_cluster::doctor::generous_limit_mib;
use serde::Serialize;

use crate::{Diagnostic, Result};

/// Apple's "GB" of memory.
pub const GIB: u64 = 1 << 30;

/// Name, GPU cores and GB/s, from Apple's technical specifications. The full chip comes first.
const CHIPS: &[(&str, u32, f64)] = &[
    ("m1", 8, 68.0),
    ("m1-pro", 16, 200.0),
    ("m1-max", 32, 400.0),
    ("m1-ultra", 64, 800.0),
    ("m2", 10, 100.0),
    ("m2-pro", 19, 200.0),
    ("m2-max", 38, 400.0),
    ("m2-ultra", 76, 800.0),
    ("m3", 10, 100.0),
    ("m3-pro", 18, 150.0),
    ("m3-max", 40, 400.0),
    ("m3-max", 30, 300.0),
    ("m3-ultra", 80, 819.0),
    ("m4", 10, 120.0),
    ("m4-pro", 20, 273.0),
    ("m4-max", 40, 546.0),
    ("m4-max", 32, 410.0),
    ("m5", 10, 153.0),
    ("m5-pro", 20, 307.0),
    ("m5-max", 40, 614.0),
    ("m5-max", 32, 460.0),
    ("m5-ultra", 80, 1200.0),
];

/// What a GPU core sustains in MLX's matrix products, and how we know.
fn core_tflops(name: &str) -> (f64, &'static str) {
    match &name[..2] {
        "m1" | "m2" => (0.25, "estimated from the M3 Ultra's"),
        "m3" => (
            0.275,
            "from M3 Ultra prefill rates in guruswami-ai/mlx-benchmarks",
        ),
        "m4" => (0.32, "from M4 Max prefill rates in mlx-lm's BENCHMARKS.md"),
        _ => (
            0.96,
            "estimated as 3 times an M4 core, where Apple claims a peak of over 4 times",
        ),
    }
}

/// What the speed of a Mac depends on.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Chip {
    /// As `--chip` takes it.
    #[serde(rename = "chip")]
    pub name: String,
    /// Peak memory bandwidth.
    pub bandwidth_gb_s: f64,
    /// Sustained in large matrix products.
    pub tflops: f64,
    /// Whether Macs with this chip have the ports that RDMA needs.
    pub thunderbolt_5: bool,
    /// Where the figures come from.
    pub source: String,
}

impl Chip {
    /// Reads `m4-max`, `Apple M4 Max`, `m4-max-32` for 32 GPU cores, or `custom:GB_S:TFLOPS`.
    pub fn named(text: &str) -> Result<Self> {
        let name = text.trim().to_lowercase().replace([' ', '_'], "-");
        let name = name.strip_prefix("apple-").unwrap_or(&name);
        let chip = match name.strip_prefix("custom:") {
            Some(figures) => Self::custom(figures),
            None => Self::listed(name),
        };
        chip.ok_or_else(|| {
            let mut names: Vec<_> = CHIPS.iter().map(|chip| chip.0).collect();
            names.dedup();
            Diagnostic::new(
                format!("there are no figures for the chip {text:?}"),
                format!(
                    "give --chip one of {}; or your own figures, as custom:GB_S:TFLOPS",
                    names.join(", ")
                ),
            )
        })
    }

    /// The bandwidth that the loader takes it to have, which is the full chip's.
    pub(crate) fn listed_gb_s(&self) -> Option<f64> {
        let family = self
            .name
            .rsplit_once('-')
            .filter(|(_, cores)| cores.parse::<u32>().is_ok());
        let full = Self::listed(family.map_or(&self.name, |(family, _)| family))?;
        Some(full.bandwidth_gb_s)
    }

    fn custom(figures: &str) -> Option<Self> {
        let (bandwidth, tflops) = figures.split_once(':')?;
        let figure = |text: &str| {
            text.parse()
                .ok()
                .filter(|figure| (0.1..1e6).contains(figure))
        };
        Some(Self {
            name: format!("custom:{figures}"),
            bandwidth_gb_s: figure(bandwidth)?,
            tflops: figure(tflops)?,
            thunderbolt_5: true,
            source: "your figures".into(),
        })
    }

    fn listed(name: &str) -> Option<Self> {
        let binned = name
            .rsplit_once('-')
            .and_then(|(family, cores)| Some((family, Some(cores.parse::<u32>().ok()?))));
        let (family, cores) = binned.unwrap_or((name, None));
        let mut bins = CHIPS.iter().filter(|chip| chip.0 == family);
        let full = bins.clone().next()?;
        let cores = cores.unwrap_or(full.1);
        let bin = bins.rfind(|bin| bin.1 >= cores && cores >= bin.1 / 2)?;
        let (core_tflops, origin) = core_tflops(family);
        Some(Self {
            name: if cores == full.1 {
                family.to_owned()
            } else {
                format!("{family}-{cores}")
            },
            bandwidth_gb_s: bin.2,
            tflops: (f64::from(cores) * core_tflops * 10.0).round() / 10.0,
            thunderbolt_5: family == "m3-ultra" || (family >= "m4" && family.contains('-')),
            source: format!("bandwidth from Apple's specifications; arithmetic {origin}"),
        })
    }
}

/// One machine.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Mac {
    /// Its chip.
    #[serde(flatten)]
    pub chip: Chip,
    /// All of its memory.
    pub memory_bytes: u64,
    /// What the GPU may wire.
    pub wired_limit_bytes: u64,
}

impl Mac {
    /// With the limit that macOS sets by itself: about three quarters of memory.
    pub fn new(chip: Chip, memory_bytes: u64) -> Self {
        // Apple sells these sizes only with the smaller Max.
        let binned = match (chip.name.as_str(), memory_bytes / GIB) {
            ("m3-max", 36 | 96) => Chip::listed("m3-max-30"),
            (name @ ("m4-max" | "m5-max"), 36) => Chip::listed(&format!("{name}-32")),
            _ => None,
        };
        Self {
            chip: binned.unwrap_or(chip),
            memory_bytes,
            wired_limit_bytes: memory_bytes / 4 * 3,
        }
    }

    /// The highest limit that we would suggest. One too near all of memory has panicked Macs.
    pub fn highest_limit_bytes(&self) -> u64 {
        (generous_limit_mib(self.memory_bytes >> 20) << 20).max(self.wired_limit_bytes)
    }
}
