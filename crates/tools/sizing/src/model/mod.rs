//! A model as mlx-lm holds it: tensors and caches, layer by layer.

mod block;
mod config;
mod ends;
mod exempt;
mod family;
mod feed_forward;
mod from_headers;
mod from_index;
mod mixers;
mod modules;
mod place;
mod quantisation;
mod structure;
mod vision;

use serde::Serialize;

use crate::json::{self, Fields};
use crate::{Diagnostic, Headers, Index, Result};
pub(crate) use block::{Block, Cut, Part, Portion, Tensor, gcd};
use config::Config;
pub(crate) use ends::{End, Lookup};
pub use family::MLX_LM_VERSION;
use family::{Family, Quirk, Tied};
pub use quantisation::Precision;
use quantisation::Scheme;

const MAX_LAYERS: u64 = 1024;
/// As in the loader's `fence.py`. `tests/plan/test_against_loader.py` holds the two together.
const REPORTED_TO_HANG: [&str; 2] = ["gpt_oss", "nemotron_h"];

/// What attention keeps and does for each token of context.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attention {
    pub heads: u64,
    /// The cache serves all heads, so every Mac holds it whole.
    pub latent: bool,
    /// Over all heads.
    pub cached_elements: u64,
    /// How often a decoded token reads the cache.
    pub passes: u64,
    /// The cache is another layer's.
    pub borrowed: bool,
    /// Multiplications for each head, in decode and in prefill.
    pub decode_width: u64,
    pub prefill_width: u64,
    /// Prefill holds every score of a step at once.
    pub holds_scores: bool,
    /// The most tokens kept.
    pub window: Option<u64>,
    pub indexer: Option<Indexer>,
    /// What is kept of each token beside the window, however old it is.
    pub summary_elements: f64,
}

impl Attention {
    /// The tokens of a context that are still in the cache.
    pub fn kept(&self, context: u64) -> f64 {
        self.window.map_or(context, |window| window.min(context)) as f64
    }

    /// The elements that a Mac with this portion caches for each token.
    pub fn cached(&self, portion: Portion) -> f64 {
        self.cached_elements as f64 * if self.latent { 1.0 } else { portion.groups }
    }
}

/// Picks the tokens that sparse attention looks at. Every Mac runs all of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Indexer {
    pub heads: u64,
    pub width: u64,
    pub picks: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub blocks: Vec<Block>,
    /// Norms and other vectors, which every Mac of a tensor group holds.
    pub small_bytes: f64,
}

impl Layer {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.blocks.iter().flat_map(|block| &block.tensors)
    }
}

/// What can be had of a checkpoint without reading its weights.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// `config.json`.
    pub config: Vec<u8>,
    /// `hf_quant_config.json`, where NVIDIA's tools record the format.
    pub quant_config: Option<Vec<u8>>,
    /// The best account of the tensors, if there is any.
    pub weights: Option<Weights>,
}

/// An account of a checkpoint's tensors.
#[derive(Clone, Debug)]
pub enum Weights {
    /// Of all its files.
    Headers(Headers),
    /// For want of those.
    Index(Index),
}

/// Where a model's sizes come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SizedFrom {
    /// Each tensor's own.
    Headers,
    /// The config's shapes, with the index's formats and total.
    Index,
    /// The config and the table of architectures.
    Config,
}

/// A language model, sized.
#[derive(Clone, Debug)]
pub struct Model {
    /// The config's `model_type`.
    pub model_type: String,
    /// How the weights are stored, in words.
    pub quantisation: String,
    /// Whether that differs from the checkpoint which the config describes.
    pub needs_converting: bool,
    /// Whether that checkpoint is known to have been made for MLX.
    pub is_mlx: bool,
    /// Where the sizes come from.
    pub sized_from: SizedFrom,
    /// The longest context that the config declares.
    pub max_context: Option<u64>,
    /// What a reader of the plan should know about this model.
    pub notes: Vec<String>,
    /// How often a token passes through the layers.
    pub(crate) loops: u64,
    pub(crate) hidden: u64,
    /// Of activations, caches and unquantised weights.
    pub(crate) element_bytes: f64,
    pub(crate) layers: Vec<Layer>,
    /// The embeddings and the output head.
    pub(crate) ends: Vec<End>,
    vision_bytes: f64,
}

/// What every part of a layer is built from.
struct Reader<'a> {
    fields: Fields<'a>,
    family: Family,
    hidden: u64,
    layers: u64,
    element_bytes: f64,
}

impl Model {
    /// Reads a `config.json` on its own.
    pub fn read(config: &[u8], precision: Option<Precision>) -> Result<Self> {
        let files = Files {
            config: config.into(),
            ..Files::default()
        };
        Self::measure(&files, precision)
    }

    /// Without a `precision`, weights are as mlx-lm loads that checkpoint.
    pub fn measure(files: &Files, precision: Option<Precision>) -> Result<Self> {
        let outer = config::object("the config", &files.config)?;
        let side = |bytes: &Vec<u8>| config::object("hf_quant_config.json", bytes);
        let side = files.quant_config.as_ref().map(side).transpose()?;
        let config = Config::new(Fields::new(&outer), side.as_ref().map(Fields::new))?;
        match &files.weights {
            Some(Weights::Headers(headers)) => Self::from_headers(&config, headers, precision),
            Some(Weights::Index(index)) => Self::from_index(&config, index, precision),
            None => Self::from_config(&config, precision),
        }
    }

    fn from_config(config: &Config, precision: Option<Precision>) -> Result<Self> {
        let family = config.family()?.ok_or_else(|| {
            Diagnostic::new(
                format!("the architecture {} is not one that plan understands from a config alone", json::shown(&config.model_type.into())),
                "give the model's hub name, or a folder with all its weight files, and plan measures those",
            )
        })?;
        let reader = Reader::new(config, family)?;
        reader.model(
            config,
            &Scheme::read(config, precision, reader.element_bytes)?,
        )
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.layers.iter().flat_map(|layer| &layer.blocks)
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        (self.layers.iter().flat_map(Layer::tensors)).chain(self.ends.iter().map(|end| &end.tensor))
    }

    pub(crate) fn layer_bytes(&self, layer: usize) -> f64 {
        let matrices = self.layers[layer].tensors().map(|tensor| tensor.bytes);
        matrices.sum::<f64>() + self.layers[layer].small_bytes
    }

    /// The part of a layer that every Mac of a tensor group holds.
    pub(crate) fn whole_bytes(&self, layer: usize) -> f64 {
        let blocks = self.layers[layer].blocks.iter().map(Block::whole_bytes);
        blocks.sum::<f64>() + self.layers[layer].small_bytes
    }

    /// The size of the output head.
    pub fn head_bytes(&self) -> u64 {
        let heads = self.ends.iter().filter(|end| end.is_head);
        heads.map(|end| end.tensor.bytes as u64).sum()
    }

    /// What mlx-lm loads: the text model.
    pub(crate) fn loaded_bytes(&self) -> u64 {
        let matrices: f64 = self.tensors().map(|tensor| tensor.bytes).sum();
        let small: f64 = self.layers.iter().map(|layer| layer.small_bytes).sum();
        (matrices + small).round() as u64
    }

    /// The size of an MLX checkpoint, with any vision tower.
    pub fn weights_bytes(&self) -> u64 {
        self.loaded_bytes().saturating_add(self.vision_bytes as u64)
    }

    /// The parameters of the text model.
    pub fn parameters(&self) -> u64 {
        self.tensors()
            .map(|tensor| tensor.elements() * tensor.experts as f64)
            .sum::<f64>() as u64
    }

    /// Those that one token is multiplied by.
    pub fn active_parameters(&self) -> u64 {
        self.tensors()
            .map(|tensor| tensor.elements() * tensor.active as f64)
            .sum::<f64>() as u64
    }

    /// Whether users have reported that it hangs GPUs with MLX's fast fence.
    pub(crate) fn hangs_with_fast_fence(&self) -> bool {
        REPORTED_TO_HANG.contains(&&*self.model_type)
    }

    /// With the projections into and out of the experts' narrower width cut too, each for one more
    /// sum. mlx-lm's own loader does that for `muse_spark`, and ours keeps them whole.
    pub fn with_cut_latent_projections(mut self) -> Self {
        for block in self.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
            for tensor in block
                .tensors
                .iter_mut()
                .filter(|tensor| tensor.name.ends_with("_latent_proj"))
            {
                tensor.part = Part::Heads;
                block.inner_sums += 1;
            }
        }
        self
    }

    /// Whether any layer routes tokens to experts.
    pub fn has_experts(&self) -> bool {
        self.blocks().any(Block::is_routed)
    }

    /// Whether the weights are stored in fewer than 16 bits.
    pub fn is_quantised(&self) -> bool {
        self.tensors().any(|tensor| tensor.group > 1)
    }

    /// The number of layers.
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// The width of a token, in elements.
    pub fn hidden_size(&self) -> u64 {
        self.hidden
    }

    /// The size of one element of a token.
    pub fn element_bytes(&self) -> u64 {
        self.element_bytes as u64
    }

    /// The all-reduces of one token under tensor parallelism.
    pub fn all_reduces_per_token(&self) -> u64 {
        self.blocks().map(Block::all_reduces).sum()
    }

    /// The collectives of one token under tensor parallelism.
    pub fn collectives_per_token(&self) -> u64 {
        let tables = self.ends.iter().filter(|end| end.is_split());
        self.all_reduces_per_token() + tables.map(End::collectives).sum::<u64>()
    }
}

impl<'a> Reader<'a> {
    fn new(config: &Config<'a>, family: Family) -> Result<Self> {
        let fields = Fields {
            defaults: family.defaults,
            ..config.text
        };
        let layers = match family.has(Quirk::Blocks) {
            true => mixers::blocks(fields)?.len() as u64,
            false if family.has(Quirk::Paired) => 2 * fields.size("num_layers")?,
            false => fields.size("num_hidden_layers")?,
        };
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(fields.wrong("num_hidden_layers", &format!("1 to {MAX_LAYERS}")));
        }
        let dtype = [fields, config.outer]
            .iter()
            .find_map(|fields| fields.get("dtype").or(fields.get("torch_dtype")));
        Ok(Self {
            fields,
            family,
            hidden: fields.size("hidden_size")?,
            layers,
            element_bytes: if dtype.is_some_and(|dtype| dtype == "float32") {
                4.0
            } else {
                2.0
            },
        })
    }

    fn model(&self, config: &Config, scheme: &Scheme) -> Result<Model> {
        scheme.check_rules()?;
        let mut ends = self.ends(config.outer)?;
        ends.iter_mut()
            .for_each(|end| scheme.store(&mut end.tensor, None));
        let mut layers = Vec::new();
        for index in 0..self.layers {
            let mut layer = self.layer(index)?;
            (layer.blocks.iter_mut())
                .flat_map(|block| &mut block.tensors)
                .for_each(|tensor| scheme.store(tensor, Some(index)));
            layers.push(layer);
        }
        Ok(Model {
            model_type: config.model_type.to_owned(),
            quantisation: scheme.describe(),
            needs_converting: scheme.converted,
            is_mlx: scheme.is_mlx,
            sized_from: SizedFrom::Config,
            max_context: config.max_context(),
            notes: Vec::from_iter(scheme.note.clone()),
            loops: config.loops(),
            hidden: self.hidden,
            element_bytes: self.element_bytes,
            layers,
            ends,
            vision_bytes: vision::parameters(config.outer, self.hidden) * self.element_bytes,
        })
    }

    fn per_layer_input(&self) -> Result<Option<u64>> {
        let width = self.fields.optional(&["hidden_size_per_layer_input"])?;
        Ok(width.filter(|_| self.family.has(Quirk::Gemma4)))
    }

    fn layer(&self, index: u64) -> Result<Layer> {
        let mut blocks = Vec::new();
        if self.family.has(Quirk::Blocks) {
            blocks.push(self.block(index)?);
        } else {
            blocks.push(self.mixer(index)?);
            blocks.extend(self.feed_forward(index)?);
        }
        if let Some(width) = self.per_layer_input()? {
            blocks.push(Block {
                tensors: vec![
                    Tensor::new("per_layer_input_gate", width, self.hidden, Part::Whole),
                    Tensor::new("per_layer_projection", self.hidden, width, Part::Whole),
                ],
                ..Block::default()
            });
        }
        // Two norms. Biases and smaller norms, about 0.1% of a model, are left out.
        let mut small_bytes = 2.0 * self.hidden as f64 * self.element_bytes;
        if self.family.has(Quirk::Compressed) {
            // Two matrices in f32 that mix the copies of the residual stream.
            let copies = self.fields.size("hc_mult")? as f64;
            small_bytes += 8.0 * (2.0 + copies) * copies * copies * self.hidden as f64;
        }
        Ok(Layer {
            blocks,
            small_bytes,
        })
    }

    /// Whether the layer reads an earlier layer's cache.
    fn borrows_cache(&self, index: u64) -> Result<bool> {
        Ok(self.family.has(Quirk::Gemma4)
            && index + self.fields.size_or("num_kv_shared_layers", 0)? >= self.layers)
    }

    /// Whether the next layer of this one's kind borrows its cache, so that no slice would do.
    fn lends_cache(&self, index: u64) -> Result<bool> {
        if !self.borrows_cache(self.layers - 1)? {
            return Ok(false);
        }
        for later in index + 1..self.layers {
            if self.window(later)? == self.window(index)? {
                return self.borrows_cache(later);
            }
        }
        Ok(false)
    }
}
