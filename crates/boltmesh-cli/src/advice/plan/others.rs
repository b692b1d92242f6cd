//! What else the user could ask: other bits, a smaller job, or other Macs.

use boltmesh_cluster::text::count;
use boltmesh_output::byte_size;
use boltmesh_sizing::{Choice, Cluster, Job, Model, Plan, Precision};

use super::Advice;

const MOST_SUGGESTED_MACS: usize = 16;
/// The bits that MLX copies usually have.
const USUAL_BITS: [u64; 3] = [4, 6, 8];

/// A copy that `mlx_lm.convert` could make.
pub struct Conversion {
    pub bits: u64,
    pub weights_bytes: u64,
    /// What `--bits` would recommend.
    pub choice: Option<Choice>,
    /// If that is nothing, the Macs that would do.
    pub remedy: Option<String>,
}

impl Advice {
    /// The usual copies that are smaller, for a checkpoint that is not MLX's and is planned as it is.
    pub(super) fn conversions(&self) -> Vec<Conversion> {
        if self.precision.is_some() || self.model.is_mlx {
            return Vec::new();
        }
        let convert = |bits| {
            let model = self
                .checkpoint
                .model(Some(Precision { bits, group: None }))
                .ok();
            let model = model.filter(|model| model.weights_bytes() < self.model.weights_bytes())?;
            let (cluster, measured) = (&self.macs.cluster, self.measured.as_ref());
            let mut plan = Plan::new(&model, cluster, &self.job, measured).ok()?;
            let choice =
                (plan.recommendation).map(|chosen| plan.options.swap_remove(chosen.option));
            Some(Conversion {
                bits,
                weights_bytes: model.weights_bytes(),
                remedy: choice.is_none().then(|| self.fewest_macs(&model)).flatten(),
                choice,
            })
        };
        USUAL_BITS.into_iter().filter_map(convert).collect()
    }

    /// How many Macs like the roomiest would run the model.
    fn fewest_macs(&self, model: &Model) -> Option<String> {
        let roomiest = (self.macs.cluster.macs.iter()).max_by_key(|mac| mac.memory_bytes)?;
        let suffice =
            |&macs: &usize| Cluster::mesh(vec![roomiest.clone(); macs]).can_run(model, &self.job);
        let macs = (1..=MOST_SUGGESTED_MACS).find(suffice)?;
        let memory = byte_size(roomiest.memory_bytes);
        Some(format!("{} of {memory}", count(macs, "Mac")))
    }

    /// Changes, each of which alone would let the model run.
    pub(super) fn remedies(&self) -> Vec<String> {
        let (cluster, job) = (&self.macs.cluster, &self.job);
        let fewer_bits = [8, 6, 5, 4, 3, 2].into_iter().find(|&bits| {
            let model = self.checkpoint.model(Some(Precision { bits, group: None }));
            model.is_ok_and(|model| cluster.can_run(&model, job))
        });
        let runs = |job| cluster.can_run(&self.model, &job);
        let halves = std::iter::successors(Some(job.context / 2), |context| Some(context / 2));
        let shorter = halves
            .take_while(|&context| context >= 512)
            .find(|&context| runs(Job { context, ..*job }));
        let alone = runs(Job { batch: 1, ..*job });
        [
            fewer_bits.map(|bits| format!("--bits {bits}")),
            shorter.map(|context| format!("--context {context}")),
            alone.then(|| "--batch 1".to_owned()),
            self.fewest_macs(&self.model),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}
