"""The servers that test.sh has started, and what is known about their models."""

import json
import os
import urllib.request
from pathlib import Path
from typing import Any

CHAT_URL = os.environ["CHAT_URL"]
CHAT_MODEL = os.environ["CHAT_MODEL"]
TOOLS_URL = os.environ["TOOLS_URL"]
# A model of random weights with a short context, so that any request ends soon.
TINY_URL = os.environ["TINY_URL"]
API_KEY = os.environ["OPENAI_API_KEY"]

# Greedy answers of the chat model, from `transformers` in float32.
_REFERENCES = Path(__file__).parents[2] / "testdata/smollm2-135m-instruct.json"
CASES: list[dict[str, Any]] = json.loads(_REFERENCES.read_text(encoding="utf-8"))["cases"]
TEXT_CASE = CASES[0]
CHAT_CASE = next(case for case in CASES if "messages" in case["request"])
# For a single token, or a sum. The server keeps keys and values in 16 bits.
LOGPROB_TOLERANCE = 0.02


def metric(name: str, label: str = "") -> float:
    """The sum of the chat server's series of that name that have `label`."""
    with urllib.request.urlopen(f"{CHAT_URL}/metrics") as response:
        lines = response.read().decode().splitlines()
    series = [line for line in lines if line.startswith(name + "{") and label in line]
    assert series, f"no {name} with {label}"
    return sum(float(line.rsplit(" ", 1)[1]) for line in series)
