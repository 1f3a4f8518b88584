#!/usr/bin/env python3
"""The mean KL divergence of our quantized models and llama.cpp's from the 16-bit model.

Both sides give float32 logits for the same tokens, and one function compares them, over the whole
vocabulary, with those of the f16 GGUF in llama.cpp. llama-perplexity would not do: its base file
keeps 16 bits of each log-probability, and it leaves out those below -16.

The text is the prose of Python's language reference, which comes with the interpreter. The 16-bit
logits (1 GB) and the peer's results are cached beside the GGUF files. The exit status is non-zero
if int8 is further from the 16-bit model than Q8_0, or int4 than Q4_0.

Needs: pip install llama-cpp-python
"""

import argparse
import contextlib
import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from gguf_types import RIVALS, quantized
from launch import THREADS

SEQUENCES = 10
LENGTH = 512
# The first position that is scored. Earlier ones have next to no context.
FIRST = 8
ROWS = LENGTH - FIRST
UNQUANTIZED = "16-bit"

Sequences = list[list[int]]
# One array [ROWS, vocabulary] for each sequence.
Logits = Iterator[Any]


class Divergence(NamedTuple):
    mean: float
    same_top: float


def prose() -> str:
    """Without the headings, tables, grammar and code, and without what several topics repeat."""
    paragraphs = (part for _, topic in sorted(topics.items()) for part in topic.split("\n\n"))
    plain = (part for part in paragraphs if part[:1].isupper() and part.endswith("."))
    return "\n\n".join(dict.fromkeys(" ".join(part.split()) for part in plain))


def sequences_of(gguf: Path, count: int) -> Sequences:
    """Passages from all over the text."""
    with contextlib.closing(llama_cpp.Llama(str(gguf), vocab_only=True, verbose=False)) as model:
        ids = model.tokenize(prose().encode(), add_bos=False)
    stride = len(ids) // count
    if stride < LENGTH:
        sys.exit(f"the text has {len(ids)} tokens, too few for {count} sequences of {LENGTH}")
    return [ids[index * stride :][:LENGTH] for index in range(count)]


def peer_logits(gguf: Path, sequences: Sequences) -> Logits:
    print(f"running {gguf.name}", file=sys.stderr)
    model = llama_cpp.Llama(
        str(gguf),
        n_ctx=LENGTH,
        n_batch=LENGTH,
        n_threads=int(THREADS),
        n_threads_batch=int(THREADS),
        flash_attn=True,
        logits_all=True,
        verbose=False,
    )
    with contextlib.closing(model):
        for ids in sequences:
            model.reset()
            model.eval(ids)
            yield model.scores[FIRST:LENGTH]


def our_logits(command: list[str], sequences: Sequences, vocabulary: int) -> Logits:
    size = 4 * ROWS * vocabulary
    with tempfile.TemporaryFile("w+") as ids:
        json.dump(sequences, ids)
        ids.seek(0)
        with subprocess.Popen(command, stdin=ids, stdout=subprocess.PIPE) as process:
            assert process.stdout
            for _ in sequences:
                if len(data := process.stdout.read(size)) < size:
                    sys.exit(f"{command[0]} wrote too few logits, and exited with {process.wait()}")
                yield np.frombuffer(data, "<f4").reshape(ROWS, vocabulary)
            if process.stdout.read(1):
                sys.exit(f"{command[0]} wrote too many logits")
    if process.returncode:
        sys.exit(f"{command[0]} exited with {process.returncode}")


def log_softmax(logits: Any) -> Any:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def divergence(base: Any, logits: Logits) -> Divergence:
    nats, same_top = [], []
    for expected_rows, rows in zip(base, logits, strict=True):
        for expected_row, row in zip(expected_rows, rows, strict=True):
            expected, actual = log_softmax(expected_row), log_softmax(row)
            nats.append((np.exp(expected) * (expected - actual)).sum())
            same_top.append(expected.argmax() == actual.argmax())
    return Divergence(float(np.mean(nats)), float(np.mean(same_top)))


def cache_file(gguf: Path, suffix: str, *inputs: object) -> Path:
    """Its name changes with the GGUF file, the peer's version and `inputs`."""
    key = repr((gguf.stat().st_mtime_ns, llama_cpp.__version__, FIRST, inputs))
    folder = gguf.parent / "divergence"
    folder.mkdir(exist_ok=True)
    return folder / f"{gguf.stem}-{hashlib.sha256(key.encode()).hexdigest()[:12]}{suffix}"


def base_logits(gguf: Path, sequences: Sequences) -> Path:
    file = cache_file(gguf, ".f32", sequences)
    if not file.exists():
        with file.with_suffix(".part").open("wb") as part:
            for rows in peer_logits(gguf, sequences):
                rows.tofile(part)
        file.with_suffix(".part").rename(file)
    return file


def peer_divergence(gguf: Path, sequences: Sequences, base: Any, base_file: Path) -> Divergence:
    file = cache_file(gguf, ".json", base_file.name)
    if not file.exists():
        file.write_text(json.dumps(divergence(base, peer_logits(gguf, sequences))._asdict()))
    return Divergence(**json.loads(file.read_text()))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits", help="the example of that name")
    parser.add_argument("folder", type=Path)
    parser.add_argument("gguf", type=Path, help="in 16 bits, with the quantized ones beside it")
    parser.add_argument(
        "--quantization",
        action="append",
        choices=[*RIVALS, UNQUANTIZED],
        help=f"{UNQUANTIZED} shows how far the two runtimes differ by themselves",
    )
    parser.add_argument("--kv-cache-dtype", choices=["fp8"], help="for our side alone")
    parser.add_argument("--peer-only", action="store_true", help="fill the cache, and stop")
    parser.add_argument("--sequences", type=int, default=SEQUENCES, help=f"of {LENGTH} tokens")
    args = parser.parse_args()
    if args.sequences < 1:
        parser.error("--sequences must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    sequences = sequences_of(args.gguf, args.sequences)
    base_file = base_logits(args.gguf, sequences)
    base = np.memmap(base_file, np.float32, "r").reshape(len(sequences), ROWS, -1)
    peers = {
        kind: peer_divergence(quantized(args.gguf, kind), sequences, base, base_file)
        for kinds in RIVALS.values()
        for kind in kinds
    }

    def report(who: str, result: Divergence, limit: str = "") -> None:
        print(f"| {who} | {result.mean:.6f} | {result.same_top:.1%} | {limit} |", flush=True)

    print(
        f"\n{args.gguf.stem}, over {len(sequences) * ROWS:,} tokens.\n\n"
        "| Weights | Mean KL divergence, nats | Same top token | Limit |\n|---|--:|--:|---|"
    )
    for kind, result in peers.items():
        report(f"llama.cpp {kind}", result)
    if args.peer_only:
        return
    missed = []
    for quantization in args.quantization or RIVALS:
        command = [args.logits, str(args.folder), "--first", str(FIRST)]
        who = f"inferrum {quantization}"
        if quantization != UNQUANTIZED:
            command += ["--quantization", quantization]
        if args.kv_cache_dtype:
            command += ["--kv-cache-dtype", args.kv_cache_dtype]
            who += f", {args.kv_cache_dtype} cache"
        result = divergence(base, our_logits(command, sequences, base.shape[-1]))
        rival = RIVALS[quantization][0] if quantization in RIVALS else ""
        report(who, result, rival)
        # Written so that NaN misses.
        if rival and not result.mean <= peers[rival].mean:
            missed.append(f"{who} is further from the 16-bit model than {rival}")
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
