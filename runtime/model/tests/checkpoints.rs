//! Checkpoints whose tensors differ from what their config.json calls for.

use std::fs;
use std::path::Path;

use inferrum_model::{Checkpoint, Config, Weights, read_text};
use inferrum_testing::{SHARDS, copy_of, copy_of_tiny_model, edit_json};
use safetensors::SafeTensors;
use serde_json::{Value, json};

fn find_weights(folder: &Path) -> anyhow::Result<Weights> {
    Weights::find(&Config::load(folder)?, &Checkpoint::open(folder)?)
}

#[track_caller]
fn refused(model: &str, changes: Value, cause: &str) {
    let model = copy_of(model);
    let config = model.path().join("config.json");
    // One family's file starts with a byte order mark, which this drops.
    fs::write(&config, read_text(&config).unwrap()).unwrap();
    edit_json(&config, changes);
    let error = format!("{:#}", find_weights(model.path()).err().expect(cause));
    assert!(error.contains(cause), "{error} does not say {cause}");
}

#[test]
fn a_layer_or_a_width_that_does_not_match_is_named() {
    for (changes, cause) in [
        (json!({"num_hidden_layers": 1}), "model.layers.1.input_layernorm.weight, for which"),
        (json!({"num_hidden_layers": 3}), "model.layers.2.input_layernorm.weight is missing"),
        (
            json!({"intermediate_size": 71}),
            "has the shape [70, 40], but config.json calls for [71, 40]",
        ),
    ] {
        refused("tiny-llama", changes, cause);
    }
}

#[test]
fn a_familys_tensor_that_is_missing_misshapen_or_left_over_is_named() {
    for (family, changes, cause) in [
        ("mixtral", json!({"num_local_experts": 6}), "block_sparse_moe.gate.weight has the shape"),
        ("qwen3-moe", json!({"moe_intermediate_size": 32}), "experts.0.gate_proj.weight has the"),
        ("qwen3-moe", json!({"mlp_only_layers": []}), "layers.1.mlp.gate.weight is missing"),
        ("qwen3", json!({"architectures": ["LlamaForCausalLM"]}), "k_norm.weight, for which"),
        ("qwen2", json!({"architectures": ["MistralForCausalLM"]}), "k_proj.bias, for which"),
        ("granite-moe", json!({"intermediate_size": 8}), "input_linear.weight has the shape"),
        ("gpt-oss-mxfp4", json!({"quantization_config": null}), "gate_up_proj is missing"),
        ("gpt-oss-mxfp4", json!({"intermediate_size": 64}), "gate_up_proj_blocks has the shape"),
    ] {
        refused(&format!("families/{family}"), changes, cause);
    }
}

#[test]
fn a_head_that_is_called_tied_is_dropped_only_if_it_is_a_copy() {
    const TABLE_BYTES: usize = 259 * 40 * 2;
    let model = copy_of_tiny_model();
    let folder = model.path();
    let bytes = || find_weights(folder).unwrap().bytes();
    let untied = bytes();
    edit_json(&folder.join("config.json"), json!({"tie_word_embeddings": true}));
    assert_eq!(bytes(), untied);

    let shards = SHARDS.map(|name| fs::read(folder.join(name)).unwrap());
    let tensors =
        shards.iter().flat_map(|shard| SafeTensors::deserialize(shard).unwrap().tensors());
    let mut tensors: std::collections::HashMap<_, _> = tensors.collect();
    tensors.insert("lm_head.weight".to_owned(), tensors["model.embed_tokens.weight"].clone());
    for left_out in ["nothing", "lm_head.weight", "model.embed_tokens.weight"] {
        let kept = tensors.clone().into_iter().filter(|(name, _)| name != left_out);
        safetensors::serialize_to_file(kept, None, &folder.join("model.safetensors")).unwrap();
        assert_eq!(bytes(), untied - TABLE_BYTES, "without {left_out}");
    }
}
