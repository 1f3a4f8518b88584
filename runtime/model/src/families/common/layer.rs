//! Builds the parts of one layer, from tensors with Llama's names.

use anyhow::Result;

use crate::plan::{
    Attention, Expert, Ffn, Heads, KvDtype, KvScales, Linear, Mlp, MlpSpec, MoeSpec, Norm,
    NormSpec, Norms, QkNorm, Rope, Vector,
};
use crate::weights::{Tensor, TensorSource};

/// The names that its methods take are relative to the layer, such as `mlp.down_proj`.
pub(crate) struct Layer<'a> {
    pub index: usize,
    prefix: String,
    norm: NormSpec,
    heads: Heads,
    source: &'a dyn TensorSource,
}

impl<'a> Layer<'a> {
    pub(super) fn new(
        index: usize,
        prefix: String,
        norm: NormSpec,
        heads: Heads,
        source: &'a dyn TensorSource,
    ) -> Self {
        Self { index, prefix, norm, heads, source }
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.source.tensor(&format!("{}{name}", self.prefix), shape)
    }

    pub fn mxfp4(&self, name: &str, shape: [usize; 3]) -> Result<Tensor> {
        self.source.mxfp4(&format!("{}{name}", self.prefix), shape)
    }

    pub fn weight(&self, module: &str, shape: &[usize]) -> Result<Tensor> {
        self.tensor(&format!("{module}.weight"), shape)
    }

    pub fn bias(&self, module: &str, outputs: usize) -> Result<Tensor> {
        self.tensor(&format!("{module}.bias"), &[outputs])
    }

    /// A projection of the hidden state.
    pub fn projection(&self, module: &str, outputs: usize) -> Result<Linear> {
        self.weight(module, &[outputs, self.hidden_size()]).map(Linear::from)
    }

    /// A projection back to the hidden state.
    pub fn output_projection(&self, module: &str, inputs: usize) -> Result<Linear> {
        self.weight(module, &[self.hidden_size(), inputs]).map(Linear::from)
    }

    pub fn norm(&self, module: &str) -> Result<Norm> {
        Ok(Norm { spec: self.norm, weight: self.weight(module, &[self.norm.width])?.into() })
    }

    /// One norm before each block.
    pub fn norms(&self) -> Result<Norms> {
        Ok(Norms {
            before_attention: self.norm("input_layernorm")?,
            after_attention: None,
            before_ffn: self.norm("post_attention_layernorm")?,
            after_ffn: None,
        })
    }

    /// Plain GQA over all earlier tokens.
    pub fn attention(&self, rope: &Rope) -> Result<Attention> {
        let parts = self.qkv_modules().into_iter();
        let parts = parts.map(|(module, width)| self.weight(module, &[width, self.hidden_size()]));
        self.attention_with(Linear { parts: parts.collect::<Result<_>>()? }, rope)
    }

    /// The same, with the caller's projection to queries, keys and values.
    pub fn attention_with(&self, qkv: Linear, rope: &Rope) -> Result<Attention> {
        Ok(Attention {
            heads: self.heads,
            window: None,
            score_scale: (self.heads.dim as f32).sqrt().recip(),
            rope: Some(rope.clone()),
            query_scaling: None,
            qkv,
            qkv_bias: None,
            qk_norm: None,
            sinks: None,
            kv_dtype: KvDtype::Auto,
            kv_scales: KvScales::ONE,
            out: self.output_projection("self_attn.o_proj", self.heads.q_width())?,
            out_bias: None,
        })
    }

    /// Plain GQA, with a bias on each projection if the config's `attention_bias` is set.
    pub fn attention_with_bias(&self, rope: &Rope, attention_bias: bool) -> Result<Attention> {
        let mut attention = self.attention(rope)?;
        if attention_bias {
            attention.qkv_bias = Some(self.qkv_bias()?);
            attention.out_bias = Some(self.bias("self_attn.o_proj", self.hidden_size())?.into());
        }
        Ok(attention)
    }

    pub fn qkv_bias(&self) -> Result<Vector> {
        let parts = self.qkv_modules().into_iter().map(|(module, width)| self.bias(module, width));
        parts.collect::<Result<_>>().map(Vector::new)
    }

    pub fn qk_norm(&self) -> Result<QkNorm> {
        let query = self.weight("self_attn.q_norm", &[self.heads.dim])?;
        let key = self.weight("self_attn.k_norm", &[self.heads.dim])?;
        Ok(QkNorm { epsilon: self.norm.epsilon, weights: Vector::new(vec![query, key]) })
    }

    pub fn mlp(&self, spec: MlpSpec) -> Result<Ffn> {
        let Expert { gate_up, down, .. } =
            self.gated_weights("mlp", ["gate_proj", "up_proj", "down_proj"], spec)?;
        Ok(Ffn::Mlp(Mlp { spec, gate_up, down }))
    }

    /// Experts that are stored one by one, as `MODULE.0.GATE.weight` and so on.
    pub fn experts(&self, module: &str, names: [&str; 3], spec: MoeSpec) -> Result<Vec<Expert>> {
        let expert = |index| self.gated_weights(&format!("{module}.{index}"), names, spec.expert);
        (0..spec.num_experts).map(expert).collect()
    }

    fn gated_weights(&self, module: &str, names: [&str; 3], spec: MlpSpec) -> Result<Expert> {
        let [gate, up, down] = names.map(|name| format!("{module}.{name}"));
        let shape = [spec.intermediate_size, self.hidden_size()];
        let gate_up =
            Linear { parts: vec![self.weight(&gate, &shape)?, self.weight(&up, &shape)?] };
        Ok(Expert::without_biases(gate_up, self.output_projection(&down, spec.intermediate_size)?))
    }

    /// Each with the width of its output.
    fn qkv_modules(&self) -> [(&'static str, usize); 3] {
        [
            ("self_attn.q_proj", self.heads.q_width()),
            ("self_attn.k_proj", self.heads.kv_width()),
            ("self_attn.v_proj", self.heads.kv_width()),
        ]
    }

    fn hidden_size(&self) -> usize {
        self.norm.width
    }
}
