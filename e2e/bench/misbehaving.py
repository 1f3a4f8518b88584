#!/usr/bin/env python3
"""The gaps between the tokens of well-behaved clients, alone and while a fifth of 128 misbehave.

usage: misbehaving.py INFERRUM MODEL [SECONDS]

Each of the two phases lasts SECONDS, by default 40. MODEL needs a context of 8,192 tokens. The exit
status is non-zero if a well-behaved request fails, or if the others more than double the p99 gap.
"""

import asyncio
import contextlib
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from launch import Server, inferrum, serve
from load import random_prompt

CLIENTS = 128
MISBEHAVING = 26
PROMPT_TOKENS = 16
OUTPUT_TOKENS = (16, 48)
WARM_UP_S = 10
# A misbehaving client sends one request in this time, on average.
PERIOD_S = 6
MAX_RATIO = 2
COMPLETIONS = "/v1/completions"


class Misbehaviour(NamedTuple):
    request: Callable[[], bytes]
    # The share of its period for which the client stays, reading nothing.
    stay: float = 1
    repeat: int = 1


@dataclass
class Observed:
    # When each gap ended, and its length.
    gaps: list[tuple[float, float]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def post(path: str, **fields: object) -> bytes:
    body = json.dumps(fields)
    head = f"POST {path} HTTP/1.1\r\nhost: bench\r\ncontent-length: {len(body)}\r\n\r\n"
    return (head + body).encode()


def endless(**fields: object) -> bytes:
    usual = {"prompt": random_prompt(PROMPT_TOKENS), "max_tokens": 2000, "ignore_eos": True}
    return post(COMPLETIONS, **(usual | fields))


def with_schema(n: int) -> bytes:
    """An array of objects with 2,000 properties, which no cache has seen."""
    prefix = random.randrange(10_000)
    properties = {f"{prefix}_{index}": {"type": "boolean"} for index in range(2000)}
    items = {"type": "object", "properties": properties, "additionalProperties": False}
    schema = {"name": "s", "schema": {"type": "array", "items": items, "minItems": 100}}
    response_format = {"type": "json_schema", "json_schema": schema}
    return endless(n=n, ignore_eos=False, response_format=response_format)


def longest_token(server: Server) -> int:
    def length(token: int) -> int:
        return len(server.post("/detokenize", {"tokens": [token]})["prompt"])

    tokens: list[int] = server.post("/tokenize", {"prompt": "-" * 200 + "*" * 200})["tokens"]
    return max(tokens, key=length)


def misbehaviours(server: Server) -> list[Misbehaviour]:
    # The large ones are made once, so that this process leaves the cores to the server.
    detokenize = post("/detokenize", tokens=[longest_token(server)] * 200_000)
    long_prompt = endless(prompt=list(range(300, 6300)), n=128, repetition_penalty=1.1)
    large_body = post(COMPLETIONS, prompt="x" * (3 << 20))
    echo = {"n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    return [
        Misbehaviour(lambda: endless(stream=True, n=8, logprobs=20)),
        Misbehaviour(lambda: detokenize, stay=4),
        Misbehaviour(endless, stay=0, repeat=20),
        Misbehaviour(lambda: endless() + b"\r\n", stay=0.2),
        Misbehaviour(lambda: with_schema(n=1), stay=0.01),
        Misbehaviour(lambda: large_body),
        Misbehaviour(lambda: with_schema(n=48)),
        Misbehaviour(lambda: endless(prompt=random_prompt(380), **echo), stay=0.2),
        Misbehaviour(lambda: long_prompt, stay=0.2),
    ]


async def misbehave(port: int, how: Misbehaviour) -> None:
    async def visit() -> None:
        with contextlib.suppress(ConnectionError):
            # With so low a limit, asyncio stops reading at once.
            _, writer = await asyncio.open_connection("127.0.0.1", port, limit=1)
            with contextlib.closing(writer):
                writer.write(how.request())
                await asyncio.sleep(how.stay * PERIOD_S)

    async with asyncio.TaskGroup() as visits:
        await asyncio.sleep(random.uniform(0, PERIOD_S))
        while True:
            for _ in range(how.repeat):
                visits.create_task(visit())
            await asyncio.sleep(random.uniform(0.5, 1.5) * PERIOD_S)


async def read_stream(reader: asyncio.StreamReader, tokens: int, observed: Observed) -> None:
    status = await reader.readline()
    if b" 200 " not in status:
        raise ConnectionError(status)
    times = []
    while (line := await reader.readline()) != b"data: [DONE]\n":
        if not line or line.startswith(b'data: {"error"'):
            raise ConnectionError(line or "the server hung up")
        if line.startswith(b"data: "):
            times.append(time.perf_counter())
            if len(times) > 1:
                observed.gaps.append((times[-1], times[-1] - times[-2]))
    if len(times) != tokens:
        raise ConnectionError(f"asked for {tokens} tokens, got {len(times)}")


async def behave(port: int, observed: Observed) -> None:
    while True:
        tokens = random.randint(*OUTPUT_TOKENS)
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(endless(stream=True, max_tokens=tokens))
                await read_stream(reader, tokens, observed)
        except ConnectionError as error:
            observed.failures.append(str(error))
            await asyncio.sleep(1)


async def measure(server: Server, seconds: float) -> tuple[list[float], list[float], list[str]]:
    """The gaps without the misbehaving clients and with them, and the failures."""
    observed = Observed()
    ways = itertools.islice(itertools.cycle(misbehaviours(server)), MISBEHAVING)
    async with asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(behave(server.port, observed)) for _ in range(CLIENTS - MISBEHAVING)
        ]
        await asyncio.sleep(WARM_UP_S)
        start = time.perf_counter()
        await asyncio.sleep(seconds)
        middle = time.perf_counter()
        tasks += [group.create_task(misbehave(server.port, how)) for how in ways]
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
    alone = [gap for end, gap in observed.gaps if start <= end < middle]
    beside = [gap for end, gap in observed.gaps if middle <= end]
    return alone, beside, observed.failures


def p99(gaps: list[float]) -> float:
    return statistics.quantiles(gaps, n=100, method="inclusive")[-1]


def main(binary: str, model: str, seconds: str = "40") -> None:
    with serve(inferrum(binary, model, f"--max-num-seqs={CLIENTS}")) as server:
        alone, beside, failures = asyncio.run(measure(server, float(seconds)))
        peak_mb = server.peak_mb()
    if min(len(alone), len(beside)) < CLIENTS:
        sys.exit(f"too few tokens came to judge by: {len(alone)} and {len(beside)}")
    print(f"| {CLIENTS - MISBEHAVING} well-behaved clients | Gaps | Median | p99 | Longest |")
    print("|---|---|---|---|---|")
    for name, gaps in [("Alone", alone), (f"With {MISBEHAVING} that misbehave", beside)]:
        figures = [statistics.median(gaps), p99(gaps), max(gaps)]
        print(f"| {name} | {len(gaps)} |", *(f"{gap * 1e3:.0f} ms |" for gap in figures))
    ratio = p99(beside) / p99(alone)
    print(f"\nThe p99 gap is {ratio:.2f} times as long. The server's peak is {peak_mb:.0f} MB.")
    if failures:
        sys.exit(f"{len(failures)} well-behaved requests failed, the first with {failures[0]}")
    if ratio > MAX_RATIO:
        sys.exit(f"the target is at most {MAX_RATIO} times")


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
