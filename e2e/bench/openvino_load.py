#!/usr/bin/env python3
"""Runs a workload of load.py on OpenVINO GenAI, which is a library and so pays for no HTTP.

usage: openvino_load.py GGUF WORKLOAD SEED      needs: pip install openvino-genai

Its last line is JSON, with `seconds`, or with `refusal` if the model does not load.
"""

import json
import sys
import time
from typing import Any

import load
import numpy as np
import openvino
import openvino_genai
from launch import THREADS

BATCHED_TOKENS = 256


def generate(pipeline: Any, prompts: list[list[int]], output: int) -> None:
    config = openvino_genai.GenerationConfig(max_new_tokens=output, ignore_eos=True)
    inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
    results = pipeline.generate(inputs, [config] * len(inputs))
    made = [len(result.m_generation_ids[0]) for result in results]
    if made != [output] * len(prompts):
        raise RuntimeError(f"asked for {output} tokens each, got {made}")


def run(gguf: str, workload: load.Workload, seed: int) -> dict[str, float | str]:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = BATCHED_TOKENS
    try:
        pipeline = openvino_genai.ContinuousBatchingPipeline(
            gguf, scheduler, "CPU", {"INFERENCE_NUM_THREADS": int(THREADS)}
        )
    except (RuntimeError, IndexError) as error:  # as C++'s exceptions arrive
        return {"refusal": " ".join(str(error).split())}
    warm_up, prompts = load.prompts_of(workload, seed)
    generate(pipeline, [warm_up], load.WARM_UP_TOKENS)
    start = time.perf_counter()
    for first in range(0, len(prompts), workload.clients):
        generate(pipeline, prompts[first : first + workload.clients], workload.output)
    return {"seconds": time.perf_counter() - start}


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[2] not in load.WORKLOADS:
        sys.exit(__doc__)
    print(json.dumps(run(sys.argv[1], load.WORKLOADS[sys.argv[2]], int(sys.argv[3]))))
