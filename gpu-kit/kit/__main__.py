"""The command line, and the life of a stage."""

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from types import FrameType

from kit import paths
from kit.host import Host
from kit.reaper import Reaper
from kit.report import Report
from kit.runner import Phase, Runner, Task
from kit.stages import STAGES
from kit.tasks.profile import ARCHIVE

# With the time to stop its processes and clean up, a stage stays within 8 minutes.
BUDGET_SECONDS = 460
# A rehearsal compiles each model's kernels with g++, perhaps on few and busy cores.
REHEARSAL_SLOWNESS = 4


class Interrupted(BaseException):
    """A signal asks the kit to stop."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="run",
        description="Checks, times or profiles Inferrum on this host's GPU. See README.md.",
    )
    add = parser.add_argument
    add("stage", choices=STAGES)
    add("output", metavar="OUT_DIR", type=Path, help="the folder for report.json and the log")
    add("--rehearse", action="store_true", help="run tiny shapes on the kit's CUDA emulator")
    add("--only", action="append", metavar="PATTERN", help="only the tasks that match; repeatable")
    add("--variants", type=Path, metavar="DIR", help="has a folder for each variant of the kernels")
    add("--budget", type=positive, metavar="SECONDS", help=f"for all tasks [{BUDGET_SECONDS}]")
    add("--jobs", type=positive, metavar="N", help="the most tasks at once [the number of cores]")
    arguments = parser.parse_args()
    if arguments.variants and arguments.stage == "profile":
        parser.error("--variants is for check and time; profile takes the binary's own kernels")
    if arguments.variants and not arguments.variants.is_dir():
        parser.error(f"--variants: there is no folder {arguments.variants}")
    arguments.variants = (arguments.variants or paths.VARIANTS).absolute()
    for entry in arguments.variants.glob("[!.]*"):
        if not entry.is_dir():
            parser.error(f"{entry} is a file; each variant is a folder in {arguments.variants}")
    return arguments


def interrupt(number: int, _frame: FrameType | None) -> None:
    raise Interrupted(f"the kit got {signal.Signals(number).name}")


def run_stage(arguments: argparse.Namespace, report: Report, reaper: Reaper, scratch: Path) -> None:
    slowness = REHEARSAL_SLOWNESS if arguments.rehearse else 1
    runner = Runner(
        report,
        reaper,
        scratch,
        deadline=time.monotonic() + (arguments.budget or slowness * BUDGET_SECONDS),
        max_at_once=arguments.jobs or len(os.sched_getaffinity(0)),
        slowness=slowness,
    )
    if arguments.stage == "profile":
        (report.folder / ARCHIVE).unlink(missing_ok=True)
    host = Host(arguments.rehearse, scratch)
    runner.run([Phase([Task("host", host.inspect, 90)])])
    if host.gpu:
        variants = sorted(arguments.variants.glob("[!.]*"))
        runner.run(STAGES[arguments.stage](host, variants), arguments.only or ["*"])


def main() -> int:
    arguments = parse_arguments()
    try:
        report = Report(arguments.output.absolute(), arguments.stage, arguments.rehearse)
    except OSError as error:
        print(f"cannot write to {arguments.output}: {error}", file=sys.stderr)
        return 2
    scratch = Path(tempfile.mkdtemp(prefix="inferrum-gpu-kit-"))
    # A child that is killed cannot remove its own temporary files.
    os.environ["TMPDIR"] = str(scratch)
    reaper = Reaper(scratch)
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    # One that is ignored stays so, as under nohup.
    for number in signals:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    interruption = None
    try:
        run_stage(arguments, report, reaper, scratch)
    except Interrupted as reason:
        interruption = str(reason)
    for number in signals:
        signal.signal(number, signal.SIG_IGN)
    passed = report.close(interruption)
    reaper.close()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
