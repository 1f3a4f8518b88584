"""Writes and loads a random-weight checkpoint.

The weights are scaled so that every branch adds about as much to the residual stream as the
embedding does: enough for each feature to show, too little to amplify rounding.
"""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from family_configs import Config

TOKENIZER_FILES = ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]
LOGIT_SPREAD = 2.2
SCORE_SPREAD = 1.6
FP4_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def text_model(model: Any) -> Any:
    """The embedding, the layers and the last norm."""
    return getattr(model.model, "language_model", model.model)


def is_gemma(config: Any) -> bool:
    """Gemma multiplies embeddings by the root of their size, and a norm's output by 1 + weight."""
    return bool(config.model_type == "gemma3_text")


def randomize(model: Any, score_spread: float = SCORE_SPREAD) -> None:
    text = text_model(model)
    config, attention = text.config, text.layers[0].self_attn
    embedding = getattr(config, "embedding_multiplier", 1.0)
    if is_gemma(config):
        embedding = config.hidden_size**0.5
    branch = 1 / getattr(config, "residual_multiplier", 1.0)
    scores = attention.scaling * attention.head_dim**0.5
    scores *= getattr(text.rotary_emb, "attention_scaling", 1.0) ** 2
    query_key = (score_spread / scores) ** 0.5
    limit = getattr(config, "swiglu_limit", None)

    for name, weight in model.named_parameters():
        # gpt-oss alone stores its experts as [expert, input, output].
        inputs = weight.shape[1 if limit and weight.dim() == 3 else -1]
        if weight is text.norm.weight:
            # Mixed signs keep a tied head from predicting the token that it has just read.
            signs = torch.randint(2, weight.shape) * 2 - 1
            scale = LOGIT_SPREAD * embedding * getattr(config, "logits_scaling", 1.0) / inputs**0.5
            weight.uniform_(0.5, 1.5).mul_(signs * scale)
        elif "q_norm" in name or "k_norm" in name:
            weight.uniform_(0.4, 1.6).mul_(query_key)
        elif "norm" in name:
            weight.uniform_(0.4, 1.6)
        elif "embed_tokens" in name or "lm_head" in name:
            weight.normal_(0, 1 / embedding)
        elif "sinks" in name:
            weight.uniform_(2.0, 5.0)
        elif name.endswith("bias"):
            weight.normal_(0, 0.35 if "o_proj" in name or "v_proj" in name else 0.5)
        elif "q_proj" in name or "k_proj" in name:
            # Under a QK norm the scale is free, and far from 1 it shows a norm that is left out.
            weight.normal_(0, (2 if hasattr(attention, "q_norm") else query_key) / inputs**0.5)
        elif "qkv_proj" in name:
            weight.normal_(0, 1 / inputs**0.5)
            weight[: -config.num_key_value_heads * attention.head_dim] *= query_key
        elif "o_proj" in name:
            weight.normal_(0, 1.5 * branch / inputs**0.5)
        elif "down_proj" in name:
            gain = 1.4 if "experts" in name else 1.0
            if limit:
                # The activations grow with the square of the limit.
                gain = 0.7 * min(1.0, (2.5 / limit) ** 2)
            weight.normal_(0, gain * branch / inputs**0.5)
        elif "gate_up_proj" in name and limit:
            weight.normal_(0, 0.7 * limit / inputs**0.5)
        else:
            weight.normal_(0, 1 / inputs**0.5)
        if is_gemma(config) and "norm" in name:
            weight -= 1


def to_mxfp4(weight: Any) -> tuple[Any, Any]:
    """[expert, input, output] as blocks [expert, output, input / 32, 16] and their exponents."""
    groups = weight.float().transpose(1, 2).unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1) / 6).log2().round()
    # Normal weights would share one exponent nearly everywhere, and hide one read from elsewhere.
    groups = groups / exponents.exp2()[..., None]
    exponents -= torch.randint(2, exponents.shape)
    codes = (groups.abs()[..., None] - torch.tensor(FP4_MAGNITUDES)).abs().argmin(-1)
    codes += 8 * (groups < 0)
    blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
    return blocks.to(torch.uint8).contiguous(), (exponents + 127).to(torch.uint8).contiguous()


def quantize_experts(file: Path) -> None:
    tensors = safetensors.torch.load(file.read_bytes())
    for name in sorted(name for name in tensors if name.endswith("_proj")):
        # 1.25 makes up for the half of the blocks that to_mxfp4 halves.
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = to_mxfp4(tensors.pop(name) * 1.25)
    safetensors.torch.save_file(tensors, file, metadata={"format": "pt"})


def shard_by_tower(folder: Path) -> None:
    """Splits model.safetensors into a shard with the vision tensors and one with the others."""
    vision, text = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    whole = folder / "model.safetensors"
    # The published names have a level that transformers 5 leaves out.
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in safetensors.torch.load(whole.read_bytes()).items()
    }
    whole.unlink()
    shard_of = {name: text if name.startswith("language_model.") else vision for name in tensors}
    for shard in (vision, text):
        part = {name: tensor for name, tensor in tensors.items() if shard_of[name] == shard}
        safetensors.torch.save_file(part, folder / shard, metadata={"format": "pt"})
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": shard_of}
    write_json(index, folder / "model.safetensors.index.json")


def write_json(value: Config, file: Path) -> None:
    file.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def parse(config: Config) -> Any:
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def auto_class(config: Config) -> Any:
    if "vision_config" in config:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def write_checkpoint(config: Config, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    model = auto_class(config).from_config(parse(plain), dtype=torch.float32)
    randomize(model)
    # save_pretrained updates the data type of the outer config alone.
    for part in ["text_config", "vision_config"]:
        if part in config:
            getattr(model.config, part).dtype = torch.bfloat16
    # The original format names a multimodal model's text tensors `language_model.model.*`, and the
    # other `model.language_model.*`.
    is_original = config["model_type"] != "mistral3"
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=is_original)
    (folder / "generation_config.json").unlink()
    if "quantization_config" in config:
        quantize_experts(folder / "model.safetensors")
    if config["model_type"] == "gemma3":
        shard_by_tower(folder)
    if "transformers_version" in config:
        write_json(config, folder / "config.json")
    link_tokenizer(folder)


def link_tokenizer(folder: Path) -> None:
    for file in TOKENIZER_FILES:
        (folder / file).symlink_to(Path("../../tiny-llama") / file)


def read_config(folder: Path) -> Config:
    return dict(json.loads((folder / "config.json").read_text(encoding="utf-8-sig")))


def has_longrope(config: Config) -> bool:
    return "long_factor" in (config.get("rope_scaling") or {})


def load(
    folder: Path, dtype: Any = torch.float32, short_context: bool = False, **changes: Any
) -> Any:
    """The model in `folder`, with `changes` made to its text model's config.

    LongRoPE has its long factors at every position, as in a server whose context is longer than
    the original one. With `short_context` it is left to transformers, which takes the short factors
    for a sequence that fits the original context.
    """
    config = read_config(folder)
    config.get("text_config", config).update(copy.deepcopy(changes))
    if has_longrope(config) and not short_context:
        config["rope_scaling"]["short_factor"] = config["rope_scaling"]["long_factor"]
    if "quantization_config" in config:
        config["quantization_config"]["dequantize"] = True
    model, report = auto_class(config).from_pretrained(
        folder,
        config=parse(config),
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        # Or transformers reads config.json for one, and refuses a byte-order mark.
        generation_config=transformers.GenerationConfig(),
        output_loading_info=True,
    )
    if any(report.values()):
        raise ValueError(f"{folder} is not what transformers expects: {report}")
    return model
