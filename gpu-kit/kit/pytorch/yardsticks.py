"""Times PyTorch's matmul, _scaled_mm and SDPA, and prints a line of JSON as soon as each is timed.

python -m kit.pytorch.yardsticks DEVICE OPERATIONS_FILE SECONDS_EACH
"""

import functools
import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

# A model's weights and KV come from memory, so the calls take turns on copies that overflow L2.
L2_SIZES = 4
MAX_COPIES = 1024
# So that the events around them cost little in comparison.
MIN_CALLS = 8

Call = Callable[[], Any]
Operation = dict[str, Any]


def noise(device: str, *shape: int) -> Any:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def cold_copies(device: str, *shape: int, dtype: Any = torch.bfloat16) -> list[Any]:
    count = 1
    if device == "cuda":
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        count = min(
            MAX_COPIES, math.ceil(L2_SIZES * cache_bytes / (dtype.itemsize * math.prod(shape)))
        )
    return [noise(device, *shape).to(dtype) for _ in range(count)]


def matmul_calls(device: str, m: int, n: int, k: int, operands: str) -> list[Call]:
    """In bf16 whatever our operands are, which shows what narrow weights gain."""
    inputs = noise(device, m, k)
    return [functools.partial(linear, inputs, weights) for weights in cold_copies(device, n, k)]


def scaled_mm_calls(device: str, m: int, n: int, k: int, operands: str) -> list[Call]:
    """In FP8 with a scale for each token and each row of the weights, and no fast accumulation."""
    fp8 = torch.float8_e4m3fn
    multiply = functools.partial(
        torch._scaled_mm,
        noise(device, m, k).to(fp8),
        scale_a=torch.ones((m, 1), device=device),
        scale_b=torch.ones((1, n), device=device),
        out_dtype=torch.bfloat16,
    )
    copies = cold_copies(device, n, k, dtype=fp8)
    return [functools.partial(multiply, weights.t()) for weights in copies]


def attention_calls(
    device: str, batch: int, queries: int, keys: int, heads: int, kv_heads: int, head_dim: int
) -> list[Call]:
    query = noise(device, batch, heads, queries, head_dim)
    # SDPA's causal mask starts at the first key, and would hide all others from a lone query.
    attend = functools.partial(scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True)
    caches = cold_copies(device, 2, batch, kv_heads, keys, head_dim)
    return [functools.partial(attend, query, cache[0], cache[1]) for cache in caches]


def times_on_gpu(run: Call) -> Iterator[float]:
    """Of replays of a CUDA graph, as Inferrum's kernels are timed."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run()
    started, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    while True:
        # The first replay keeps the GPU busy while the host queues the second.
        graph.replay()
        started.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        yield started.elapsed_time(ended) / 1e3


def times_on_cpu(run: Call) -> Iterator[float]:
    while True:
        started = time.perf_counter()
        run()
        yield time.perf_counter() - started


def median_seconds(device: str, calls: list[Call], measure_seconds: float) -> float:
    calls = calls * math.ceil(MIN_CALLS / len(calls))

    def run() -> None:
        for call in calls:
            call()

    times = []
    for seconds in times_on_gpu(run) if device == "cuda" else times_on_cpu(run):
        times.append(seconds)
        if sum(times) >= measure_seconds:
            break
    return statistics.median(times) / len(calls)


def main(device: str, operations: list[Operation], measure_seconds: float) -> None:
    torch.set_grad_enabled(False)

    def time_each(
        kernel: str, make_calls: Callable[..., list[Call]], suits: Callable[[Operation], bool]
    ) -> None:
        for index, operation in enumerate(operations):
            if not suits(operation):
                continue
            try:
                seconds = median_seconds(device, make_calls(device, **operation), measure_seconds)
            except RuntimeError as error:
                print(f"{kernel} cannot run {operation}: {error}", file=sys.stderr)
            else:
                result = {"index": index, "kernel": kernel, "seconds": seconds}
                print(json.dumps(result), flush=True)

    def is_attention(operation: Operation) -> bool:
        return "heads" in operation

    time_each("matmul", matmul_calls, lambda operation: "m" in operation)
    time_each("_scaled_mm", scaled_mm_calls, lambda one: one.get("operands", "bf16") != "bf16")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        time_each("SDPA flash", attention_calls, is_attention)
    if device == "cuda":
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            time_each("SDPA cuDNN", attention_calls, is_attention)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), float(sys.argv[3]))
