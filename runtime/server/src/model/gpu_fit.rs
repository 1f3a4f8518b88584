//! Whether a model's weights fit the GPUs, judged from its plan alone, and what would make them fit.
//!
//! Buffers and graphs are left out, since only loading shows their size. So this refuses no model
//! that could start.

use anyhow::{Result, bail, ensure};
use indicatif::HumanBytes;
use inferrum_model::{LoadError, ModelPlan, Rank};

/// More than any node has.
const MOST_GPUS: usize = 64;

#[derive(Clone, Copy)]
pub struct GpuMemory {
    pub total: u64,
    pub free: u64,
    /// `--gpu-memory-utilization`, or 1 where `--kv-cache-memory-bytes` takes its place.
    pub utilization: f64,
}

impl GpuMemory {
    fn usable(self) -> u64 {
        self.free.min((self.total as f64 * self.utilization) as u64)
    }
}

/// The most memory that the weights leave on each of `ranks` GPUs. `cache_bytes` is the size of a
/// useful KV cache, for which the advice leaves room.
pub fn room_for_cache(
    plan: &ModelPlan,
    ranks: usize,
    memory: GpuMemory,
    cache_bytes: u64,
) -> Result<u64> {
    let weights = weights_on_each(plan, ranks);
    if weights < memory.usable() {
        return Ok(memory.usable() - weights);
    }
    let GpuMemory { total, free, utilization } = memory;
    let mut remedies = Vec::new();
    let needed = weights.saturating_add(cache_bytes);
    if needed <= free {
        remedies.push(format!("a --gpu-memory-utilization above {utilization}"));
    }
    if needed <= (GpuMemory { free: total, ..memory }).usable() {
        remedies.push("this GPU to itself".to_owned());
    }
    let fits = |&more: &usize| {
        plan.ranks(more).is_ok()
            && weights_on_each(plan, more).saturating_add(cache_bytes) <= memory.usable()
    };
    if let Some(more) = (ranks + 1..=MOST_GPUS).find(fits) {
        remedies.push(format!("at least {more} such GPUs (--attention-dp {more})"));
    }
    let larger = HumanBytes((needed as f64 / utilization) as u64);
    let more_gpus = if plan.has_experts() { "" } else { " (each GPU holds all of a dense model)" };
    remedies.push(format!("a GPU of at least {larger}{more_gpus}"));
    bail!(LoadError::Memory(format!(
        "the weights need {}, and the GPU has {} free of {}; the model needs {}",
        HumanBytes(weights),
        HumanBytes(free),
        HumanBytes(total),
        remedies.join(", or ")
    )))
}

/// The most that a rank's cache can have of that `room`. `requested` is `--kv-cache-memory-bytes`.
pub fn cache_bytes(requested: Option<u64>, room: u64) -> Result<u64> {
    let bytes = requested.unwrap_or(room);
    ensure!(
        bytes <= room,
        LoadError::Memory(format!(
            "--kv-cache-memory-bytes is {}, but the GPU has {} free beside the weights",
            HumanBytes(bytes),
            HumanBytes(room)
        ))
    );
    Ok(bytes)
}

/// The last rank is one of those with the most experts.
fn weights_on_each(plan: &ModelPlan, ranks: usize) -> u64 {
    plan.weight_bytes(Rank { index: ranks - 1, count: ranks }) as u64
}

#[cfg(test)]
mod tests {
    use inferrum_model::Config;
    use serde_json::{Value, json};

    use super::*;

    const GIB: u64 = 1 << 30;
    const H100: GpuMemory = GpuMemory { total: 80 * GIB, free: 79 * GIB, utilization: 0.9 };

    /// With the shapes of Mixtral 8x7B, or of a dense model as wide.
    fn plan(model_type: &str, layers: usize) -> ModelPlan {
        let config: Value = json!({
            "model_type": model_type, "vocab_size": 32000, "hidden_size": 4096,
            "intermediate_size": 14336, "num_hidden_layers": layers, "num_attention_heads": 32,
            "num_key_value_heads": 8, "num_local_experts": 8,
        });
        Config::parse(config.as_object().unwrap()).unwrap().random_plan().unwrap()
    }

    fn advice(plan: &ModelPlan, memory: GpuMemory) -> String {
        let error = room_for_cache(plan, 1, memory, GIB).unwrap_err().to_string();
        error.split_once("; the model needs ").unwrap().1.to_owned()
    }

    #[test]
    fn experts_that_do_not_fit_are_offered_the_fewest_gpus_on_which_they_do() {
        let mixtral = plan("mixtral", 32);
        let wanted = "at least 2 such GPUs (--attention-dp 2), or a GPU of at least 97.77 GiB";
        assert_eq!(advice(&mixtral, H100), wanted);
        assert_eq!(room_for_cache(&mixtral, 2, H100, GIB).unwrap() / GIB, 27);
    }

    #[test]
    fn a_dense_model_is_never_offered_more_gpus() {
        let wanted = "a GPU of at least 146.10 GiB (each GPU holds all of a dense model)";
        assert_eq!(advice(&plan("llama", 320), H100), wanted);
    }

    #[test]
    fn a_low_share_and_a_busy_gpu_are_named_where_they_are_the_cause() {
        let small = plan("llama", 32);
        let low_share = advice(&small, GpuMemory { utilization: 0.1, ..H100 });
        assert!(
            low_share.starts_with("a --gpu-memory-utilization above 0.1, or a GPU"),
            "{low_share}"
        );
        let busy = advice(&small, GpuMemory { free: 10 * GIB, ..H100 });
        assert!(busy.starts_with("this GPU to itself, or a GPU"), "{busy}");
    }
}
