"""A running `inferrum serve`, and a client for it."""

import contextlib
import http.client
import json
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit import paths
from kit.host import Host
from kit.job import Child, Failed, Job

ADDRESS = "127.0.0.1"
POLL_SECONDS = 0.05
# The most that the API gives.
TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    # For each of `tokens`, the likeliest tokens with their logprobs.
    candidates: list[dict[int, float]]


@dataclass(frozen=True)
class Server:
    job: Job
    port: int

    def request(self, path: str, body: Any = None) -> str:
        connection = http.client.HTTPConnection(ADDRESS, self.port, self.job.seconds_left())
        with contextlib.closing(connection):
            if body is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise Failed(f"{path} answered {response.status}: {text}")
        return text

    def greedy(self, prompts: Sequence[list[int]], count: int) -> tuple[list[Answer], int]:
        """Answers of `count` tokens, and how many tokens of the prompts the prefix cache held.

        The model must have the tokenizer of `write_tokenizer`.
        """
        body = {
            "prompt": prompts,
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": TOP_LOGPROBS,
            "return_token_ids": True,
        }
        reply = json.loads(self.request("/v1/completions", body))
        answers = []
        for prompt, choice in zip(prompts, reply["choices"], strict=True):
            steps = choice["logprobs"]["top_logprobs"]
            if not len(choice["token_ids"]) == len(steps) == count:
                raise Failed(f"a reply has {len(steps)} tokens in place of {count}")
            candidates = [{int(text): value for text, value in step.items()} for step in steps]
            answers.append(Answer(prompt, choice["token_ids"], candidates))
        return answers, reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def steps(self) -> list[dict[str, Any]]:
        """The records of the last 1,000."""
        return list(json.loads(self.request("/iteration_stats")))

    def counter(self, name: str) -> float:
        values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", self.request("/metrics"), re.MULTILINE)
        if not values:
            raise Failed(f"/metrics has no {name}")
        return sum(map(float, values))


@contextlib.contextmanager
def serve(job: Job, host: Host, model: Path, flags: Sequence[str]) -> Iterator[Server]:
    command = [str(paths.INFERRUM), "serve", str(model), "--device=cuda", "--port=0", *flags]
    started = time.monotonic()
    with job.start(command, host.environment) as child:
        port = wait_for_line(job, child, rf"listening on http://{ADDRESS}:(\d+)")[1]
        wait_for_line(job, child, "ready to serve")
        job.record(start_seconds=round(time.monotonic() - started, 1))
        try:
            yield Server(job, int(port))
        except ConnectionError as error:
            child.stop()
            ending = child.finished(child.process.returncode).explain()
            raise Failed(f"the connection broke, and {ending}") from error


def wait_for_line(job: Job, child: Child, pattern: str) -> re.Match[str]:
    while not (found := re.search(pattern, "\n".join(child.first_lines))):
        if (status := child.process.poll()) is not None:
            raise Failed(child.finished(status).explain())
        time.sleep(min(POLL_SECONDS, job.seconds_left()))
    return found


def write_tokenizer(folder: Path) -> None:
    """Gives a model a tokenizer that spells each token as its id, so that logprobs name ids."""
    config = json.loads((folder / "config.json").read_bytes())
    size = config.get("text_config", config)["vocab_size"]
    tokenizer = {
        "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "model": {"type": "BPE", "vocab": {str(id): id for id in range(size)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
