"""Runs tasks so that none can hide the result of another, and the stage keeps to its budget."""

import collections
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from kit.job import Failed, Job, Skipped
from kit.reaper import Reaper
from kit.report import Report, Status

# A task that is at its time limit still has to stop its processes.
GRACE_SECONDS = 6


@dataclass(frozen=True)
class Task:
    name: str
    # Returns a summary of one line, or raises.
    work: Callable[[Job], str]
    # The seconds after which it counts as hung.
    limit: float


@dataclass(frozen=True)
class Phase:
    """Tasks that start in their order, up to `at_once` at a time. The next phase waits for all."""

    tasks: Sequence[Task]
    at_once: int = 1


@dataclass(frozen=True)
class Runner:
    report: Report
    reaper: Reaper
    scratch: Path
    deadline: float
    max_at_once: int
    # A factor on every task's limit.
    slowness: float = 1

    def run(self, phases: Sequence[Phase], patterns: Sequence[str] = ("*",)) -> None:
        """Runs the tasks whose names match one of the shell `patterns`."""
        names = [task.name for phase in phases for task in phase.tasks]
        chosen = {name for name in names if any(fnmatchcase(name, one) for one in patterns)}
        for name in names:
            if name in chosen:
                self.report.update(name, "not run")
            else:
                self.report.update(name, "skipped", summary="left out by --only")
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in self.report.tasks()):
                self.report.update(f"--only {pattern}", "failed", summary="it matches no task")
        for phase in phases:
            waiting = collections.deque(task for task in phase.tasks if task.name in chosen)
            workers = [
                threading.Thread(target=self._work_through, args=[waiting], daemon=True)
                for _ in range(min(phase.at_once, self.max_at_once))
            ]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join(self.deadline + GRACE_SECONDS - time.monotonic())

    def _work_through(self, waiting: collections.deque[Task]) -> None:
        while time.monotonic() < self.deadline:
            try:
                task = waiting.popleft()
            except IndexError:
                return
            self._run_task(task)

    def _run_task(self, task: Task) -> None:
        started = time.monotonic()
        self.report.update(task.name, "running")
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        deadline = min(self.deadline, started + self.slowness * task.limit)
        status, summary = attempt(task, Job(task.name, deadline, folder, self.report, self.reaper))
        seconds = round(time.monotonic() - started, 1)
        self.report.update(task.name, status, summary=summary, seconds=seconds)
        self.report.say(task.name, f"{status} in {seconds} s: {summary}")
        shutil.rmtree(folder, ignore_errors=True)


def attempt(task: Task, job: Job) -> tuple[Status, str]:
    try:
        return "passed", task.work(job)
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as reason:
        return "failed", str(reason)
    except TimeoutError:
        return "failed", "it reached the time limit"
    except Exception as error:
        job.log(traceback.format_exc())
        return "failed", f"{type(error).__name__}: {error}"
