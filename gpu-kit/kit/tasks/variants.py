"""Kernel variants: folders of files that replace those in the binary."""

import collections
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from kit import gpu_check
from kit.host import Host
from kit.job import Job
from kit.report import format_table
from kit.tables import Model
from kit.tasks.steps import Timing, time_workloads

OPTIONS_FILE = "nvrtc-options"
# Few, so that a model loads at once. A kernel's time for each launch hardly depends on it.
LAYERS = 4

# Seconds, by workload and kernel.
Times = dict[tuple[str, str], float]


def flags_for(variant: Path, job: Job) -> list[str]:
    sources = job.folder / "variant"
    shutil.copytree(variant, sources, ignore=shutil.ignore_patterns(OPTIONS_FILE))
    file = variant / OPTIONS_FILE
    options = file.read_text().split() if file.exists() else []
    return [f"--kernel-dir={sources}", *(f"--nvrtc-option={option}" for option in options)]


def check(host: Host, variant: Path, job: Job) -> str:
    return gpu_check.check(host, ["--checks=kernels,models", *flags_for(variant, job)], job)


@dataclass
class Comparison:
    """Times the binary's own kernels on a model, and then each variant beside them."""

    host: Host
    model: Model
    baseline: Times = field(default_factory=dict)

    def measure_baseline(self, job: Job) -> str:
        self.baseline = self._measure(job, [])
        return f"{LAYERS} layers, with the binary's own kernels"

    def measure(self, variant: Path, job: Job) -> str:
        times = self._measure(job, flags_for(variant, job))
        ratios = {key: times[key] / self.baseline[key] for key in times if self.baseline.get(key)}
        rows = [["workload", "kernel", "us", "variant / baseline"]]
        for key, seconds in times.items():
            rows.append(
                [*key, f"{seconds * 1e6:.1f}", f"{ratios[key]:.3f}" if key in ratios else ""]
            )
        job.say(format_table(rows))
        steps = {spec: ratio for (spec, kernel), ratio in ratios.items() if kernel == "step"}
        job.record(step_time_over_baseline=steps)
        summary = ", ".join(f"{spec} takes {ratio:.1%}" for spec, ratio in steps.items())
        return f"{summary} of the baseline's time" if steps else "there is no baseline"

    def _measure(self, job: Job, flags: list[str]) -> Times:
        """With the server's check at start-up, so that a plainly wrong variant cannot win."""
        config, workloads = (
            self.host.scale.config(self.model, LAYERS),
            self.host.scale.studied_workloads,
        )
        flags = ["--checks=start-up", *flags]
        report, timings = time_workloads(job, self.host, config, workloads, flags)
        gpu_check.require_success(report)
        return times_of(timings)


def times_of(timings: list[Timing]) -> Times:
    times: Times = collections.defaultdict(float)
    for timing in timings:
        times[timing["spec"], "step"] = timing["step_seconds"]
        for kernel in timing["kernels"]:
            times[timing["spec"], kernel["name"]] += kernel["seconds"]
    return dict(times)
