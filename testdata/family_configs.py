"""The config of each family's tiny checkpoint.

Sizes fill no tile, and no count of experts divides among all of 2, 3 and 4 ranks. A config that
names a `transformers_version` goes into config.json as it stands, in the form that transformers 4
wrote. The others are left to transformers 5.
"""

from typing import Any

Config = dict[str, Any]


def without(config: Config, key: str) -> Config:
    return {name: value for name, value in config.items() if name != key}


COMMON: Config = {
    "bos_token_id": 256,
    "eos_token_id": 257,
    "head_dim": 64,
    "hidden_act": "silu",
    "hidden_size": 40,
    "max_position_embeddings": 2048,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "vocab_size": 259,
}
VERSION_4: Config = {
    "rope_scaling": None,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.55.0",
}
GPT_OSS_YARN: Config = {
    "rope_type": "yarn",
    "factor": 4.0,
    "beta_fast": 20.0,
    "beta_slow": 4.0,
    "original_max_position_embeddings": 512,
    "truncate": False,
}
PHI: Config = {
    **COMMON,
    **VERSION_4,
    "architectures": ["Phi3ForCausalLM"],
    "model_type": "phi3",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
    "pad_token_id": 257,
}
# The pairs of dimensions that rotate, in three quarters of a head of 128.
PHI4_PAIRS = range(48)
# No prompt holds this token, so the vision towers never run.
IMAGE_TOKEN = 258
VISION: Config = {
    "hidden_size": 8,
    "image_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "patch_size": 2,
}

FAMILIES: dict[str, Config] = {
    "llama3": {
        **COMMON,
        **VERSION_4,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 56,
        "intermediate_size": 88,
        "attention_bias": True,
        "mlp_bias": False,
        "rope_theta": 50000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "mistral": {
        **COMMON,
        "model_type": "mistral",
        "intermediate_size": 104,
        "num_attention_heads": 6,
        "sliding_window": 41,
        "rope_parameters": {"rope_type": "default", "rope_theta": 2000.0},
    },
    "qwen2": {
        **COMMON,
        **VERSION_4,
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "intermediate_size": 72,
        "num_hidden_layers": 3,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 37,
        "max_window_layers": 1,
        "rope_theta": 1000000.0,
    },
    "qwen3": {
        **COMMON,
        "model_type": "qwen3",
        "head_dim": 128,
        "intermediate_size": 56,
        "tie_word_embeddings": True,
        "max_position_embeddings": 2432,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000000.0,
            "factor": 8.0,
            # Starts the ramp just short of a whole dimension, where truncation moves it most.
            "original_max_position_embeddings": 304,
        },
    },
    "qwen3-moe": {
        **COMMON,
        **VERSION_4,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "intermediate_size": 72,
        "moe_intermediate_size": 24,
        "num_hidden_layers": 3,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "num_experts": 7,
        "num_experts_per_tok": 2,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [1],
        "use_sliding_window": False,
        "sliding_window": None,
        "rope_theta": 1000000.0,
    },
    "mixtral": {
        **COMMON,
        "model_type": "mixtral",
        "intermediate_size": 56,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
    },
    "granite-moe": {
        **COMMON,
        **VERSION_4,
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "hidden_size": 56,
        "intermediate_size": 40,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.05,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "rope_theta": 1500000.0,
    },
    "gpt-oss": {
        **COMMON,
        "model_type": "gpt_oss",
        "intermediate_size": 24,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "sliding_window": 27,
        "swiglu_limit": 2.5,
        "rope_parameters": {**GPT_OSS_YARN, "rope_theta": 150000.0},
    },
    "gpt-oss-mxfp4": {
        **COMMON,
        "transformers_version": "4.55.0",  # and no data type, like the published one
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 23,
        "swiglu_limit": 2.0,
        "rope_theta": 150000,
        "rope_scaling": GPT_OSS_YARN,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    },
    "smollm3": {
        **COMMON,
        **VERSION_4,
        "architectures": ["SmolLM3ForCausalLM"],
        "model_type": "smollm3",
        "intermediate_size": 72,
        "num_hidden_layers": 3,
        "pad_token_id": 257,
        "tie_word_embeddings": True,
        "layer_types": ["full_attention"] * 3,
        # A 1 marks a layer that has RoPE. The list wins over the interval.
        "no_rope_layers": [1, 0, 1],
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "rope_theta": 5000000.0,
    },
    "granite": {
        **COMMON,
        "model_type": "granite",
        "hidden_size": 56,
        "intermediate_size": 72,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.04,
        "embedding_multiplier": 10.0,
        "residual_multiplier": 0.28,
        "logits_scaling": 8.0,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000000.0},
    },
    "phi3": {
        **PHI,
        "head_dim": 96,
        "intermediate_size": 72,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "original_max_position_embeddings": 2048,
        "sliding_window": 31,
        "rope_theta": 3000.0,
    },
    "phi4": {
        **without(PHI, "head_dim"),
        # transformers counts LongRoPE's factors from these two sizes, whatever head_dim says.
        "hidden_size": 256,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 24,
        "tie_word_embeddings": True,
        "full_attn_mod": 1,
        "interpolate_factor": 1,
        "lm_head_bias": False,
        "mlp_bias": False,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 512,
        "partial_rotary_factor": 0.75,
        "sliding_window": 8192,  # longer than the context, like the published one
        "rope_theta": 2000.0,
        "rope_scaling": {
            "type": "longrope",
            "long_factor": [round(1.05**pair, 3) for pair in PHI4_PAIRS],
            "short_factor": [round(1 + pair / 64, 3) for pair in PHI4_PAIRS],
        },
    },
    "gemma3": {
        **without(COMMON, "hidden_act"),
        "model_type": "gemma3_text",
        "head_dim": 256,
        "query_pre_attn_scalar": 112,
        "intermediate_size": 72,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 29,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 200000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1500.0},
        },
    },
    "gemma3-multimodal": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "boi_token_index": IMAGE_TOKEN,
        "eoi_token_index": IMAGE_TOKEN,
        "image_token_index": IMAGE_TOKEN,
        "mm_tokens_per_image": 4,
        "eos_token_id": [257],
        "torch_dtype": "bfloat16",
        "transformers_version": "4.50.0.dev0",
        # The activation, the norms' epsilon, the scores' scale, the global layers' RoPE base and
        # the tied head are left to their defaults.
        "text_config": {
            "model_type": "gemma3_text",
            "head_dim": 128,
            "hidden_size": 40,
            "intermediate_size": 56,
            "max_position_embeddings": 2048,
            "num_attention_heads": 4,
            "num_hidden_layers": 3,
            "num_key_value_heads": 1,
            "vocab_size": 259,
            "sliding_window": 21,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 700.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": {**VISION, "model_type": "siglip_vision_model", "vision_use_head": False},
    },
    "mistral3": {
        "model_type": "mistral3",
        "image_token_index": IMAGE_TOKEN,
        "tie_word_embeddings": False,
        "text_config": {
            **COMMON,
            "model_type": "ministral3",
            "intermediate_size": 88,
            "max_position_embeddings": 2304,
            "sliding_window": None,
            "rope_parameters": {
                "rope_type": "yarn",
                "type": "yarn",
                "rope_theta": 1000000.0,
                "factor": 24.0,
                "beta_fast": 8.0,
                "beta_slow": 2.0,
                # The published ones are equal, which would hide one that is read for the other.
                "mscale": 0.3,
                "mscale_all_dim": 1.2,
                "llama_4_scaling_beta": 0.3,
                # The queries' scale takes its first step within the answer to the second prompt.
                "original_max_position_embeddings": 96,
            },
        },
        "vision_config": {**VISION, "model_type": "pixtral", "head_dim": 4},
    },
}

WITH_BYTE_ORDER_MARK = "qwen2"
