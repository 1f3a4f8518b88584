"""Nsight Compute on the hot kernels of one step."""

import csv
import time
import zipfile
from pathlib import Path
from typing import Any

from kit import gpu_check, paths
from kit.host import Host
from kit.job import Failed, Job, Skipped
from kit.report import format_table
from kit.tables import HOT_KERNELS, NCU_METRICS, Model, write_config

ARCHIVE = "ncu-reports.zip"
# Each kernel is replayed dozens of times, and one layer has them all.
LAYERS = 1
# What it says where a host keeps the counters from us: for lack of rights, and under gVisor.
NO_COUNTERS = ("ERR_NVGPUCTRPERM", "LibraryNotLoaded")


def step_flags(host: Host, model: Model, workloads: list[str], job: Job) -> list[str]:
    """With these, `gpu-check` runs each workload once, and turns the profiler on for it."""
    return [
        f"--model={write_config(host.scale.config(model, LAYERS), job.folder / model.name)}",
        f"--workloads={','.join(workloads)}",
        "--checks=none",
        "--no-ceilings",
        "--measure-seconds=0",
        "--enforce-eager",
        *model.flags,
    ]


def run_plainly(host: Host, model: Model, job: Job) -> str:
    """Without ncu, which tells a fault of the steps from one of the profiler."""
    workloads = host.scale.studied_workloads
    report = gpu_check.run(job, host, step_flags(host, model, workloads, job))
    gpu_check.require_success(report)
    launched = {one["name"] for timing in report["timings"] for one in timing.get("kernels", [])}
    if not (hot := [kernel for kernel in HOT_KERNELS if kernel in launched]):
        raise Failed("; ".join(["no hot kernel was launched", *report["warnings"]]))
    return f"its steps launch {', '.join(hot)}"


def options(section_set: str, export: Path, log: Path) -> list[str]:
    return [
        f"--set={section_set}",
        "--profile-from-start=off",
        # By default it locks the GPU's clocks, which are not ours to change.
        "--clock-control=none",
        f"--kernel-name=regex:^({'|'.join(HOT_KERNELS)})$",
        "--import-source=yes",
        f"--source-folders={paths.KERNELS}",
        f"--export={export}",
        f"--log-file={log}",
    ]


def profile(host: Host, model: Model, workload: str, job: Job) -> str:
    try:
        return collect(host, model, workload, "full", job)
    except Failed as error:
        if time.monotonic() >= job.deadline:
            raise
        # A host that refuses one of the many sections may still give the main ones.
        job.log(f"the full set failed: {error}")
        basic = collect(host, model, workload, "basic", job)
        raise Failed(f"{error}; the basic set has {basic}") from None


def collect(host: Host, model: Model, workload: str, section_set: str, job: Job) -> str:
    ncu = host.require_tool("ncu")
    export = job.folder / f"{model.name}-{workload.replace(':', '-')}-{section_set}.ncu-rep"
    log = export.with_suffix(".log")
    log.touch()
    target = gpu_check.command(step_flags(host, model, [workload], job))
    finished = job.run([ncu, *options(section_set, export, log), *target], host.environment)
    output = log.read_text(errors="replace")
    job.log(output)

    errors = [line for line in output.splitlines() if line.startswith("==ERROR==")]
    if refusals := [line for line in errors if any(sign in line for sign in NO_COUNTERS)]:
        raise Skipped(f"ncu cannot read this GPU's counters: {refusals[0]}")
    kernels = []
    if export.exists():
        with zipfile.ZipFile(job.report.folder / ARCHIVE, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.write(export, export.name)
        if finished.status is not None:
            kernels = read_export(ncu, export, host, job)
    if errors or finished.status != 0:
        raise Failed("; ".join([finished.explain(), *errors[:2]]))
    if not kernels:
        raise Failed("ncu profiled no kernel")
    return f"{len(kernels)} kernels, in {export.name} of {ARCHIVE}"


def read_export(ncu: str, export: Path, host: Host, job: Job) -> list[dict[str, Any]]:
    """Records the main metrics, and logs the pages of details."""

    def show(*flags: str) -> str:
        return job.run([ncu, f"--import={export}", *flags], host.environment).require_success()

    kernels = parse_metrics(show("--page=raw", "--csv", "--print-units=base"))
    job.record(kernels=kernels)
    rows = [["kernel", *NCU_METRICS]]
    for kernel in kernels:
        values = (kernel[name] for name in NCU_METRICS)
        rows.append([kernel["name"], *("" if one is None else f"{one:.0f}" for one in values)])
    job.say(format_table(rows))
    job.log(show("--page=details"))
    return kernels


def parse_metrics(output: str) -> list[dict[str, Any]]:
    """Reads the raw page, whose second row has the units. A metric that a GPU lacks is None."""
    rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    return [
        {
            "name": row["Kernel Name"],
            "grid": row["Grid Size"],
            **{name: number(row.get(metric, "")) for name, metric in NCU_METRICS.items()},
        }
        for row in rows
        if row["ID"]
    ]


def number(text: str) -> float | None:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return None
