//! What the GPU can do at best, and how much of that a model and each of its kernels get.

mod by_kernel;
mod ceilings;
mod cost;
mod figures;
mod host;
mod model;
mod noise;
mod trace;
mod workload;

use anyhow::{Context, Result};
use inferrum_model::Config;
use serde_json::json;

pub use self::ceilings::{Ceilings, ceilings};
pub use self::figures::{Figures, KernelFigures, Timing, Work};
pub use self::host::HostOnly;
pub use self::model::{Benchmark, fits};
pub use self::workload::{DEFAULT_WORKLOADS, Workload};
pub use crate::driver::launch::Gemm;

pub fn llama_3_1_8b() -> Result<Config> {
    let config = json!({
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096,
        "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 500_000,
    });
    Config::parse(config.as_object().context("a config is an object")?)
}
