//! The model that is timed unless another is named.

use anyhow::{Context, Result};
use inferrum_model::{Config, KvDtype, ModelPlan, Quantization};
use serde_json::json;

pub fn llama_3_1_8b(quantization: Option<Quantization>, kv_dtype: KvDtype) -> Result<ModelPlan> {
    let config = json!({
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096,
        "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 500_000,
    });
    Config::parse(config.as_object().context("a config is an object")?)?
        .with_quantization(quantization)
        .with_kv_dtype(kv_dtype)
        .dummy_plan()
}
