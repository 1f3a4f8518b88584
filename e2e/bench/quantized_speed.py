#!/usr/bin/env python3
"""Times our int8 and int4 beside the peers' quantized models, and prints a Markdown table.

A round runs each contender once, in a fresh process. The exit status is non-zero if a target is
missed. A GGUF file that OpenVINO does not load is reported, and sets no target.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from compare import cache, measure
from gguf_types import RIVALS, quantized
from launch import THREADS, inferrum, llama

OURS = "inferrum"
WORKLOADS = ["single", "batch", "prefill"]
# The peer's time over ours.
TARGETS = {
    "llama.cpp": {"single": 1.3, "batch": 1.7, "prefill": 1.5},
    "openvino": {"single": 1.3, "batch": 1.3, "prefill": 1.2},
}


class Contender(NamedTuple):
    runtime: str
    weights: str

    def __str__(self) -> str:
        return f"{self.runtime} {self.weights}"


class DoesNotLoad(Exception):
    pass


def seconds_of(who: Contender, workload: str, seed: int, args: argparse.Namespace) -> float:
    if who.runtime == OURS:
        flags = ["--threads", THREADS, "--quantization", who.weights]
        command = inferrum(args.inferrum, args.folder, *flags)
        return measure(command, args.folder, workload, seed).seconds
    gguf = quantized(args.gguf, who.weights)
    if who.runtime == "llama.cpp":
        return measure(llama(args.llama_server, gguf), gguf, workload, seed).seconds
    cache(gguf)
    script = Path(__file__).with_name("openvino_load.py")
    output = subprocess.check_output([args.openvino_python, script, gguf, workload, str(seed)])
    result = json.loads(output.splitlines()[-1])
    if "refusal" in result:
        raise DoesNotLoad(result["refusal"])
    return float(result["seconds"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inferrum")
    parser.add_argument("llama_server")
    parser.add_argument("openvino_python", help="a Python that has openvino-genai")
    parser.add_argument("folder", type=Path)
    parser.add_argument("gguf", type=Path, help="in 16 bits, with the quantized ones beside it")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--quantization", action="append", choices=RIVALS)
    parser.add_argument("--peer", action="append", choices=TARGETS)
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    workloads = args.workload or WORKLOADS
    pairs = [
        (Contender(OURS, quantization), Contender(peer, kind))
        for quantization in args.quantization or RIVALS
        for peer in args.peer or TARGETS
        for kind in RIVALS[quantization]
    ]
    contenders = dict.fromkeys(who for pair in pairs for who in pair)
    runs: dict[tuple[str, Contender], list[float]] = {}
    refusals: dict[Contender, str] = {}
    for workload in workloads:
        for seed in range(args.runs):
            for who in (who for who in contenders if who not in refusals):
                try:
                    seconds = seconds_of(who, workload, seed, args)
                except DoesNotLoad as refusal:
                    refusals[who] = str(refusal)
                    print(f"{who} does not load: {refusal}", flush=True)
                    continue
                runs.setdefault((workload, who), []).append(seconds)
                print(f"{workload}, run {seed + 1}, {who}: {seconds:.2f} s", flush=True)

    print(
        f"\n{args.gguf.stem}, medians of {args.runs} runs on {THREADS} threads.\n\n"
        "| Workload | Ours | Time | Peer | Time | Speed | Target |\n|---|---|--:|---|--:|--:|--:|"
    )
    missed = []
    for workload in workloads:
        for ours, peer in pairs:
            our_s = median(runs[workload, ours])
            row = f"| {workload} | {ours.weights} | {our_s:.2f} s | {peer}"
            if (workload, peer) not in runs:
                print(f"{row} | does not load | | |")
                continue
            their_s, target = median(runs[workload, peer]), TARGETS[peer.runtime][workload]
            print(f"{row} | {their_s:.2f} s | {their_s / our_s:.2f}x | {target}x |")
            if their_s / our_s < target:
                missed.append(f"{workload} in {ours.weights} is below {target} times {peer}")
    if missed:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
