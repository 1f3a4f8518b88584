//! The small models that `gpu-check` runs, with random weights.
//!
//! Between them they have every head size and every operation. Their GQA ratios divide no tile, are
//! 1, or exceed a warp's queries. Their widths leave threads idle or need a second turn, and their
//! vocabularies fill no vector. The quantized ones have every code, type of scale and length of group.

use anyhow::{Context, Result};
use inferrum_model::{
    Activation, Code, Config, Dtype, Ffn, Groups, KvDtype, KvScales, Linear, ModelPlan, Moe,
    Packing, QkNorm, QueryScaling, Rank, Rope, ScaleType, Tensor,
};
use serde_json::{Value, json};

pub(super) struct Shape {
    pub name: &'static str,
    pub plan: ModelPlan,
    /// The only kernels to check, where another shape covers the rest.
    pub only: Option<&'static [&'static str]>,
}

impl Shape {
    fn new(name: &'static str, plan: ModelPlan) -> Self {
        Self { name, plan, only: None }
    }

    fn only(self, kernels: &'static [&'static str]) -> Self {
        Self { only: Some(kernels), ..self }
    }
}

pub(super) fn all() -> Result<Vec<Shape>> {
    let llama = json!({"model_type": "llama"});
    Ok(vec![
        Shape::new("Llama", two_layers([6, 2, 64, 72, 2056, 66_003], llama.clone())?),
        Shape::new("Llama", two_layers([11, 11, 128, 2056, 40, 77], llama)?),
        Shape::new("Qwen3Moe", qwen3_moe()?),
        with_experts()?,
        Shape::new("Mixed", mixed()?),
        Shape::new("Packed", packed()?).only(&["embed_packed", "packed_gemm", "experts"]),
        Shape::new("MXFP4", mxfp4()?).only(&["embed_packed", "packed_gemm", "experts"]),
        Shape::new("FP8", fp8()?).only(&["fp8_gemm", "rope_and_store", "attention", "last block"]),
        Shape::new("FP8 KV", with_fp8_kv(mixed()?)).only(&["rope_and_store", "attention"]),
    ])
}

/// One layer is dense, and the other has experts.
fn qwen3_moe() -> Result<ModelPlan> {
    let config = json!({
        "model_type": "qwen3_moe", "num_experts": 5, "num_experts_per_tok": 4,
        "moe_intermediate_size": 72, "mlp_only_layers": [0], "use_sliding_window": true,
        "sliding_window": 150,
    });
    two_layers([18, 1, 128, 136, 88, 1001], config)
}

/// It has enough experts for a node's ranks.
pub(super) fn with_experts() -> Result<Shape> {
    let config = json!({
        "model_type": "gpt_oss", "num_local_experts": 37, "num_experts_per_tok": 3,
        "sliding_window": 41, "swiglu_limit": 1.5,
    });
    Ok(Shape::new("GptOss", two_layers([5, 1, 64, 200, 104, 301], config)?))
}

/// Layers of no one family. Two have Gemma's wide heads, norms and GELU. Two have heads of 96, and
/// are small enough to share a page of the cache.
fn mixed() -> Result<ModelPlan> {
    let llama = |head_dim| two_layers([2, 1, head_dim, 72, 40, 77], json!({"model_type": "llama"}));
    let qk_norm = |head_dim: usize| {
        Some(QkNorm { epsilon: 1e-6, weights: Tensor::random("qk_norm", &[2 * head_dim]).into() })
    };

    let mut plan = ModelPlan { embedding_scale: 1.5, residual_scale: 0.75, ..llama(256)? };
    plan.layers[0].attention.window = Some(37);
    for layer in &mut plan.layers {
        layer.attention.qk_norm = qk_norm(256);
        layer.norms.after_attention = Some(layer.norms.before_ffn.clone());
        layer.norms.after_ffn = Some(layer.norms.before_attention.clone());
        if let Ffn::Mlp(mlp) = &mut layer.ffn {
            mlp.spec.activation = Activation::Geglu;
        }
    }

    let mut narrow = llama(96)?.layers;
    let frequencies = (0..24).map(|pair| 0.7_f32.powi(pair)).collect();
    narrow[0].attention.rope = Some(Rope { frequencies, amplitude: 1.2 });
    narrow[1].attention.rope = None;
    narrow[1].attention.qk_norm = qk_norm(96);
    narrow[1].attention.query_scaling = Some(QueryScaling { beta: 0.2, interval: 15 });
    plan.layers.extend(narrow);
    Ok(plan)
}

/// `salt` tells apart matrices that share a name.
fn pack(linear: &mut Linear, packing: Packing, salt: usize) {
    for part in &mut linear.parts {
        let name = format!("{} {salt}", part.name);
        *part = Tensor::random_packed(&name, &[part.rows, part.columns], packing);
    }
}

fn pack_experts(moe: &mut Moe, gate_up: Packing, down: Packing) {
    let mut experts = moe.experts_on(Rank::ALONE).to_vec();
    for (index, expert) in experts.iter_mut().enumerate() {
        pack(&mut expert.gate_up, gate_up, index);
        pack(&mut expert.down, down, index);
    }
    *moe = Moe::new(moe.spec, moe.router.clone(), moe.router_bias.clone(), experts);
}

fn in_groups(code: Code, size: usize) -> Packing {
    Packing { code, groups: Some(Groups::of(size, ScaleType::Float(Dtype::F16))) }
}

fn in_blocks(side: usize) -> Packing {
    let groups = Groups { block_rows: side, ..Groups::of(side, ScaleType::Float(Dtype::F32)) };
    Packing { code: Code::E4m3, groups: Some(groups) }
}

/// Hardly two matrices are packed alike, and none in a way that cuBLASLt takes.
fn packed() -> Result<ModelPlan> {
    let mut asymmetric = in_groups(Code::Int4, 48);
    asymmetric.groups.iter_mut().for_each(|groups| groups.has_zero_points = true);
    let mut plan = qwen3_moe()?;
    pack(&mut plan.embedding, in_groups(Code::Int8, 32), 0);
    plan.head.iter_mut().for_each(|head| pack(head, Packing::NVFP4, 0));
    pack(&mut plan.layers[0].attention.qkv, in_groups(Code::Int4, 32), 0);
    pack(&mut plan.layers[0].attention.out, asymmetric, 0);
    for layer in &mut plan.layers {
        match &mut layer.ffn {
            Ffn::Mlp(mlp) => pack(&mut mlp.gate_up, Packing::INT8_BY_ROW, 0),
            Ffn::Moe(moe) => {
                pack(&mut moe.router, Packing::FP8_BY_ROW, 0);
                pack_experts(moe, asymmetric, in_blocks(64));
            }
        }
    }
    Ok(plan)
}

fn mxfp4() -> Result<ModelPlan> {
    let mut plan = with_experts()?.plan;
    for layer in &mut plan.layers {
        if let Ffn::Moe(moe) = &mut layer.ffn {
            pack_experts(moe, Packing::MXFP4, Packing::MXFP4);
        }
    }
    Ok(plan)
}

/// One layer's projections are scaled by row, and the other's by block.
fn fp8() -> Result<ModelPlan> {
    let llama = |sizes| two_layers(sizes, json!({"model_type": "llama"}));
    let mut plan = llama([4, 2, 64, 384, 4224, 77])?;
    plan.layers[1] = llama([2, 1, 128, 384, 128, 77])?.layers.remove(1);
    let kinds = [(Packing::FP8_BY_ROW, Activation::Swiglu), (in_blocks(128), Activation::Geglu)];
    for (layer, (packing, activation)) in plan.layers.iter_mut().zip(kinds) {
        pack(&mut layer.attention.qkv, packing, 0);
        pack(&mut layer.attention.out, packing, 0);
        if let Ffn::Mlp(mlp) = &mut layer.ffn {
            mlp.spec.activation = activation;
            pack(&mut mlp.gate_up, packing, 0);
            pack(&mut mlp.down, packing, 0);
        }
    }
    Ok(with_fp8_kv(plan))
}

fn with_fp8_kv(mut plan: ModelPlan) -> ModelPlan {
    for (layer, factor) in plan.layers.iter_mut().zip([0.05, 0.3, 1.7].into_iter().cycle()) {
        layer.attention.kv_dtype = KvDtype::Fp8;
        layer.attention.kv_scales = KvScales { key: factor, value: 0.1 / factor };
    }
    plan
}

/// Adds the sizes to the rest of a config.json.
fn two_layers(sizes: [usize; 6], mut config: Value) -> Result<ModelPlan> {
    let names = [
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "hidden_size",
        "intermediate_size",
        "vocab_size",
    ];
    names.into_iter().zip(sizes).for_each(|(name, size)| config[name] = size.into());
    config["num_hidden_layers"] = 2.into();
    Config::parse(config.as_object().context("a config is an object")?)?.random_plan()
}
