//! Builds the parts of a plan that lie outside its layers, as Llama has them.

use std::cell::RefCell;

use anyhow::{Result, bail, ensure};

use super::layer::Layer;
use super::rope::{RopeFindings, RopeParameters};
use crate::fields::{Fields, MAX_SIZE};
use crate::plan::{
    Activation, Heads, LayerPlan, Linear, MlpSpec, ModelPlan, MoeSpec, Norm, NormSpec, Rope,
};
use crate::weights::{EMBEDDING, FINAL_NORM, HEAD, LAYERS, TensorSource};

/// These are far more than any model has, and few enough to list.
const MAX_LAYERS: usize = 4096;
const MAX_EXPERTS_IN_A_LAYER: usize = 4096;
const MAX_EXPERTS: usize = 1 << 18;

pub(crate) struct Builder<'a> {
    pub config: Fields<'a>,
    pub num_layers: usize,
    pub hidden_size: usize,
    pub heads: Heads,
    norm: NormSpec,
    max_positions: usize,
    max_len: Option<usize>,
    source: &'a dyn TensorSource,
    rope_findings: RefCell<RopeFindings>,
}

impl<'a> Builder<'a> {
    pub fn new(
        config: Fields<'a>,
        source: &'a dyn TensorSource,
        max_len: Option<usize>,
    ) -> Result<Self> {
        for name in ["mlp_bias", "dual_chunk_attention_config", "llama_4_scaling"] {
            config.refuse(name)?;
        }
        ensure!(config.get("is_causal")? != Some(false), "is_causal must not be false");
        let num_layers = config.size("num_hidden_layers", None)?;
        ensure!(
            num_layers <= MAX_LAYERS,
            "num_hidden_layers must be at most {MAX_LAYERS}, not {num_layers}"
        );
        let hidden_size = config.size("hidden_size", None)?;
        let epsilon = config.positive("rms_norm_eps", Some(1e-6))?;
        Ok(Self {
            config,
            num_layers,
            hidden_size,
            heads: heads(config, hidden_size)?,
            norm: NormSpec { width: hidden_size, epsilon },
            max_positions: config.size("max_position_embeddings", Some(2048))?,
            max_len,
            source,
            rope_findings: RefCell::default(),
        })
    }

    /// The config's one RoPE, over whole heads.
    pub fn rope(&self) -> Result<Rope> {
        self.rope_of(&RopeParameters::of(self.config)?)
    }

    /// A RoPE over whole heads.
    pub fn rope_of(&self, parameters: &RopeParameters) -> Result<Rope> {
        let share = parameters.partial_rotary_factor()?;
        ensure!(
            share == 1.0,
            "partial_rotary_factor {share} is not supported in this architecture"
        );
        self.partial_rope_of(parameters)
    }

    /// A RoPE over as much of a head as `partial_rotary_factor` says.
    pub fn partial_rope_of(&self, parameters: &RopeParameters) -> Result<Rope> {
        let max_len = self.max_len.unwrap_or(self.max_positions);
        let findings = &mut self.rope_findings.borrow_mut();
        parameters.build(self.heads.dim, self.max_positions, max_len, findings)
    }

    /// The config's `sliding_window`, for families in which `use_sliding_window` turns it on.
    pub fn window_if_used(&self) -> Result<Option<usize>> {
        if self.config.flag("use_sliding_window")? { self.window() } else { Ok(None) }
    }

    pub fn window(&self) -> Result<Option<usize>> {
        self.config.optional_size("sliding_window")
    }

    /// The gated form of the activation that the field `name` gives.
    pub fn activation(&self, name: &str) -> Result<Activation> {
        match self.config.get::<String>(name)?.as_deref() {
            None | Some("silu") => Ok(Activation::Swiglu),
            Some("gelu_pytorch_tanh") => Ok(Activation::Geglu),
            Some(other) => {
                bail!("{name} {other} is not supported, only silu and gelu_pytorch_tanh")
            }
        }
    }

    pub fn mlp_spec(&self) -> Result<MlpSpec> {
        Ok(MlpSpec {
            intermediate_size: self.config.size("intermediate_size", None)?,
            activation: self.activation("hidden_act")?,
        })
    }

    /// Experts of the shape `expert`, without biases, whose chosen weights add up to 1.
    pub fn moe_spec(&self, expert: MlpSpec) -> Result<MoeSpec> {
        let name = if self.config.has("num_experts") { "num_experts" } else { "num_local_experts" };
        let num_experts = self.config.size(name, None)?;
        let most = MAX_EXPERTS_IN_A_LAYER.min(MAX_EXPERTS / self.num_layers);
        ensure!(num_experts <= most, "{name} must be at most {most}, not {num_experts}");
        let top_k = self.config.size("num_experts_per_tok", None)?;
        ensure!(
            top_k <= num_experts,
            "num_experts_per_tok ({top_k}) is more than {name} ({num_experts})"
        );
        let hidden_size = self.hidden_size;
        Ok(MoeSpec {
            hidden_size,
            num_experts,
            top_k,
            renormalize: true,
            has_biases: false,
            expert,
        })
    }

    /// A whole model, with the layers that `plan_layer` builds.
    pub fn plan(&self, plan_layer: impl Fn(&Layer) -> Result<LayerPlan>) -> Result<ModelPlan> {
        let vocab_size = self.config.size("vocab_size", None)?;
        let (embedding, head) = self.embedding_and_head(vocab_size)?;
        let RopeFindings { reach, kv_choices, notes } = self.rope_findings.take();
        let max_positions = self.max_positions.max(reach);
        let mut layers = Vec::new();
        for index in 0..self.num_layers {
            let prefix = format!("{LAYERS}.{index}.");
            let layer = Layer::new(index, prefix, self.norm, self.heads, self.source);
            let mut layer = plan_layer(&layer)?;
            // A window that no sequence can outgrow is none.
            layer.attention.window.take_if(|&mut window| window >= max_positions);
            layers.push(layer);
        }
        let final_norm =
            self.source.tensor(&format!("{FINAL_NORM}.weight"), &[self.hidden_size])?;
        Ok(ModelPlan {
            vocab_size,
            hidden_size: self.hidden_size,
            max_positions,
            eos_tokens: self.config.token_ids("eos_token_id")?,
            embedding,
            embedding_scale: 1.0,
            layers,
            residual_scale: 1.0,
            final_norm: Norm { spec: self.norm, weight: final_norm.into() },
            head,
            kv_choices,
            notes,
        })
    }

    /// The head is absent if it is the same matrix as the embedding.
    fn embedding_and_head(&self, vocab_size: usize) -> Result<(Linear, Option<Linear>)> {
        let [embedding, head] = [EMBEDDING, HEAD].map(|module| format!("{module}.weight"));
        let table = |name: &str| self.source.tensor(name, &[vocab_size, self.hidden_size]);
        let is_tied = self.config.flag("tie_word_embeddings")?;
        // A tied matrix is usually saved once, under either name.
        if is_tied && !self.source.has_matrix(HEAD) {
            return Ok((table(&embedding)?.into(), None));
        }
        if is_tied && !self.source.has_matrix(EMBEDDING) {
            return Ok((table(&head)?.into(), None));
        }
        // As in transformers, a head that differs is used even if the config calls it tied.
        let embedding = table(&embedding)?;
        let head = table(&head)?;
        let is_copy = is_tied && head.has_values_of(&embedding)?;
        Ok((embedding.into(), (!is_copy).then(|| head.into())))
    }
}

fn heads(config: Fields, hidden_size: usize) -> Result<Heads> {
    let query = config.size("num_attention_heads", None)?;
    let kv = config.size("num_key_value_heads", Some(query))?;
    let dim = config.size("head_dim", Some(hidden_size / query))?;
    ensure!(
        query.is_multiple_of(kv),
        "num_attention_heads ({query}) is not a multiple of num_key_value_heads ({kv})"
    );
    ensure!(query * dim <= MAX_SIZE, "num_attention_heads × head_dim must be at most {MAX_SIZE}");
    Ok(Heads { query, kv, dim })
}
