"""Judges logprobs against float32 `transformers`, by the errors that it makes itself in bf16."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# How many times the error of `transformers` in bf16 is allowed. Two sound bf16 implementations
# round about equally often, and in different places.
TOLERANCE = 2.0

# For each position of an answer, the logprobs of some tokens.
Logprobs = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Reference:
    """What `transformers` gives along one answer, for the tokens that the server listed."""

    float32: Logprobs
    bfloat16: Logprobs
    # In float32, after the prompt has lost a part, as it would to a faulty attention kernel.
    damaged: Logprobs
    # The logprob of float32's likeliest token, which the server may not have listed.
    best: Sequence[float]
    # The largest error of bf16 over the answer and the end of the prompt.
    largest_bfloat16_error: float


@dataclass(frozen=True)
class Verdict:
    """Errors in nats."""

    typical_error: float
    typical_bound: float
    largest_error: float
    largest_bound: float
    # The typical error of a damaged prompt.
    control_error: float

    def problem(self) -> str | None:
        if not self.typical_error <= self.typical_bound:
            return f"the typical error is {self.typical_error:.4f}, above {self.typical_bound:.4f}"
        if not self.largest_error <= self.largest_bound:
            return f"the largest error is {self.largest_error:.4f}, above {self.largest_bound:.4f}"
        if not self.control_error > self.typical_bound:
            return "the check proves nothing, since a damaged prompt passes it too"
        return None


def errors(got: Logprobs, wanted: Logprobs) -> list[list[float]]:
    rows = zip(got, wanted, strict=True)
    return [[abs(a - b) for a, b in zip(*row, strict=True)] for row in rows]


def typical_error(got: Logprobs, wanted: Logprobs) -> float:
    """The median over positions. A mean would be ruled by the few where rounding swaps experts."""
    return statistics.median(map(statistics.fmean, errors(got, wanted)))


def judge(answers: Sequence[Logprobs], references: Sequence[Reference]) -> list[Verdict]:
    """The largest error is bounded over all answers together, since large errors are rare."""
    largest_bound = TOLERANCE * max(reference.largest_bfloat16_error for reference in references)

    def verdict(got: Logprobs, reference: Reference) -> Verdict:
        listed = [error for row in errors(got, reference.float32) for error in row]
        of_best = [abs(max(row) - best) for row, best in zip(got, reference.best, strict=True)]
        return Verdict(
            typical_error=typical_error(got, reference.float32),
            typical_bound=TOLERANCE * typical_error(reference.bfloat16, reference.float32),
            largest_error=max(listed + of_best),
            largest_bound=largest_bound,
            control_error=typical_error(reference.damaged, reference.float32),
        )

    return [verdict(*pair) for pair in zip(answers, references, strict=True)]
