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


def randomize(model: Any, score_spread: float = SCORE_SPREAD) -> None:
    config, attention = model.config, model.model.layers[0].self_attn
    embedding = getattr(config, "embedding_multiplier", 1.0)
    branch = 1 / getattr(config, "residual_multiplier", 1.0)
    scores = attention.scaling * attention.head_dim**0.5
    scores *= model.model.rotary_emb.attention_scaling**2
    query_key = (score_spread / scores) ** 0.5
    limit = getattr(config, "swiglu_limit", None)

    for name, weight in model.named_parameters():
        # gpt-oss alone stores its experts as [expert, input, output].
        inputs = weight.shape[1 if limit and weight.dim() == 3 else -1]
        if name == "model.norm.weight":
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


def parse(config: Config) -> Any:
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def write_checkpoint(config: Config, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    model = transformers.AutoModelForCausalLM.from_config(parse(plain), dtype=torch.float32)
    randomize(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if "quantization_config" in config:
        quantize_experts(folder / "model.safetensors")
    if "transformers_version" in config:
        (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    for file in TOKENIZER_FILES:
        (folder / file).symlink_to(Path("../../tiny-llama") / file)


def load(folder: Path, dtype: Any = torch.float32, **changes: Any) -> Any:
    """The model in `folder`, with `changes` made to its config.json."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig")) | changes
    if "quantization_config" in config:
        config["quantization_config"]["dequantize"] = True
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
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
