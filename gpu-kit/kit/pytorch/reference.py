"""Writes the fields of an `accuracy.Reference` for each of the server's answers.

python -m kit.pytorch.reference DEVICE FOLDER ANSWERS_FILE REFERENCES_FILE
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from family_checkpoints import load

# Eager attention keeps every score, which for 9,000 tokens at once would fill the GPU.
CHUNK_TOKENS = 1024
# The largest error of bf16 is taken from this many positions before an answer too.
PROMPT_POSITIONS = 256
# The control replaces one part in this many of a prompt, at its start.
DAMAGED_PART = 8


def last_logprobs(model: Any, tokens: list[int], count: int) -> Any:
    """The logprobs that follow each of the last `count` tokens: [count, vocabulary]."""
    ids = torch.tensor([tokens], device=model.device)
    cache = transformers.DynamicCache(config=model.config)
    for start in range(0, len(tokens) - count, CHUNK_TOKENS):
        chunk = ids[:, start : min(start + CHUNK_TOKENS, len(tokens) - count)]
        model(chunk, past_key_values=cache, use_cache=True, logits_to_keep=1)
        # The next chunk's scores are larger, so these would stay cached, and other tasks go short.
        torch.cuda.empty_cache()
    logits = model(ids[:, -count:], past_key_values=cache, use_cache=True).logits[0]
    if not logits.isfinite().all():
        sys.exit(f"transformers computed logits that are not finite in {model.dtype}")
    return logits.float().log_softmax(-1)


def reference(exact: Any, rounded: Any, answer: dict[str, Any]) -> dict[str, Any]:
    prompt, count = answer["prompt"], len(answer["tokens"])
    tokens = prompt + answer["tokens"][:-1]
    ids = [[int(token) for token in step] for step in answer["candidates"]]

    def listed(logprobs: Any) -> list[list[float]]:
        return [row[step].tolist() for row, step in zip(logprobs[-count:], ids, strict=True)]

    positions = min(len(tokens), count + PROMPT_POSITIONS)
    float32 = last_logprobs(exact, tokens, positions)
    bfloat16 = last_logprobs(rounded, tokens, positions)
    likeliest = float32.topk(len(ids[0])).indices

    lost = len(prompt) // DAMAGED_PART
    others = [(token + 1) % exact.config.vocab_size for token in tokens[:lost]]
    return {
        "float32": listed(float32),
        "bfloat16": listed(bfloat16),
        "damaged": listed(last_logprobs(exact, others + tokens[lost:], count)),
        "best": float32[-count:].amax(-1).tolist(),
        "largest_bfloat16_error": (bfloat16 - float32).gather(-1, likeliest).abs().max().item(),
    }


def main(device: str, folder: Path, answers: Path, references: Path) -> None:
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")
    # Each is loaded as its own type. A cast of the whole model would round RoPE's frequencies too.
    exact = load(folder, torch.float32).to(device)
    rounded = load(folder, torch.bfloat16).to(device)
    results = [reference(exact, rounded, answer) for answer in json.loads(answers.read_text())]
    references.write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
