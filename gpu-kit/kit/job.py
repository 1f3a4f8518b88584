"""What a running task has: a time limit, a folder, its part of the report, and child processes."""

import collections
import contextlib
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.reaper import Reaper
from kit.report import Report

Command = Sequence[str | Path]
# Of each process. Past it only the last lines are logged, so that the log stays small.
MAX_LOGGED_CHARACTERS = 200_000
LAST_LINES = 30
# How long a killed process gets to vanish. One that waits for a hung GPU may never do so.
EXIT_SECONDS = 5


class Failed(Exception):
    """Ends a task with a reason that needs no traceback."""


class Skipped(Exception):
    """Ends a task that this host lacks something for."""


@dataclass(frozen=True)
class Finished:
    """A process that has ended, or that was killed at the time limit, when `status` is None."""

    program: str
    status: int | None
    stdout: str
    last_lines: list[str]

    def explain(self) -> str:
        if self.status is None:
            ending = "reached the time limit"
        elif self.status < 0:
            ending = f"was killed ({signal.strsignal(-self.status)})"
        else:
            ending = f"exited with status {self.status}"
        return ": ".join([f"{self.program} {ending}", *self.last_lines[-1:]])

    def require_success(self) -> str:
        if self.status != 0:
            raise Failed(self.explain())
        return self.stdout


@dataclass
class Job:
    name: str
    deadline: float
    folder: Path
    report: Report
    reaper: Reaper

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def record(self, **fields: Any) -> None:
        self.report.update(self.name, **fields)

    def log(self, text: str) -> None:
        self.report.log(self.name, text)

    def say(self, text: str) -> None:
        self.report.say(self.name, text)

    @contextlib.contextmanager
    def start(self, command: Command, environment: Mapping[str, str]) -> Iterator["Child"]:
        child = Child(self, [str(word) for word in command], environment)
        try:
            yield child
        finally:
            child.stop()

    def run(self, command: Command, environment: Mapping[str, str]) -> Finished:
        seconds = self.seconds_left()
        with self.start(command, environment) as child:
            status = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = child.process.wait(seconds)
        return child.finished(status)


class Child:
    """A process whose standard error goes to the log as it comes."""

    def __init__(self, job: Job, command: list[str], environment: Mapping[str, str]) -> None:
        job.log(f"$ {shlex.join(command)}")
        self._job = job
        self._program = Path(command[0]).name
        self.first_lines: list[str] = []
        self._last_lines: collections.deque[str] = collections.deque(maxlen=LAST_LINES)
        with tempfile.NamedTemporaryFile(dir=job.folder, delete=False) as stdout:
            self._stdout = Path(stdout.name)
            self.process = job.reaper.start(
                command,
                env=environment,
                cwd=job.folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=subprocess.PIPE,
                errors="replace",
            )
        self._reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._reader.start()

    def _read_stderr(self) -> None:
        assert self.process.stderr
        characters = 0
        with self.process.stderr as stderr:
            for line in filter(None, map(str.rstrip, stderr)):
                self._last_lines.append(line)
                characters += len(line)
                if characters <= MAX_LOGGED_CHARACTERS:
                    self.first_lines.append(line)
                    self._job.log(line)
        if characters > MAX_LOGGED_CHARACTERS:
            self._job.log("\n".join(["Lines are left out. The last were:", *self._last_lines]))

    def stop(self) -> None:
        self._job.reaper.stop(self.process)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_SECONDS)
            self._reader.join(EXIT_SECONDS)

    def finished(self, status: int | None) -> Finished:
        self._reader.join(EXIT_SECONDS if status is not None else 0)
        stdout = self._stdout.read_text(encoding="utf-8", errors="replace")
        return Finished(self._program, status, stdout, list(self._last_lines))
