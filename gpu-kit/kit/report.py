"""A stage's two files: report.json, which is rewritten at every change, and its log."""

import contextlib
import json
import threading
import time
from pathlib import Path
from typing import Any, Literal

Status = Literal["not run", "running", "passed", "failed", "skipped"]


class Report:
    """Safe to use from several threads. It can pass only when it is closed, and is then final."""

    def __init__(self, folder: Path, stage: str, is_rehearsal: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.path = folder / "report.json"
        set_aside_other_stage(self.path, stage)
        self._log = (folder / f"{stage}.log").open("w", encoding="utf-8", buffering=1)
        self._lock = threading.RLock()
        self._started = time.monotonic()
        self._heading = {"stage": stage, "rehearsal": is_rehearsal}
        self._results: dict[str, dict[str, Any]] = {}
        self._is_finished = False
        self._write()

    def update(self, task: str, status: Status | None = None, **fields: Any) -> None:
        # The round trip copies the fields, and turns NaN, which JSON lacks, into a string.
        fields = json.loads(json.dumps(fields), parse_constant=str)
        with self._lock:
            if self._log.closed:
                return
            result = self._results.setdefault(task, {"name": task, "status": "not run"})
            result.update(fields, status=status or result["status"])
            self._write()

    def tasks(self) -> list[str]:
        with self._lock:
            return list(self._results)

    def log(self, task: str, text: str) -> None:
        elapsed = time.monotonic() - self._started
        lines = [f"{elapsed:6.1f} [{task}] {line}\n" for line in text.splitlines()]
        with self._lock:
            if not self._log.closed:
                self._log.writelines(lines)

    def say(self, task: str, text: str) -> None:
        """Writes to the terminal as well as the log. A terminal that has gone stops nothing."""
        self.log(task, text)
        with self._lock, contextlib.suppress(OSError):
            if not self._log.closed:
                print(*(f"[{task}] {line}" for line in text.splitlines()), sep="\n", flush=True)

    def close(self, interruption: str | None) -> bool:
        """Returns whether the stage passed. `interruption` is why it ends early, if it does."""
        with self._lock:
            for result in self._results.values():
                if result["status"] in ("not run", "running"):
                    interruption = interruption or "the stage's time ran out"
                    status = "failed" if result["status"] == "running" else "not run"
                    result.update(status=status, summary=interruption)
            self._is_finished = interruption is None
            self._write()
            for ending in ("skipped", "not run", "failed"):
                self._list_reasons(ending)
            counts = ", ".join(f"{len(self._named(status))} {status}" for status in ENDINGS)
            self.say("PASSED" if self._passed() else "FAILED", f"{counts}; see {self.path}")
            self._log.close()
            return self._passed()

    def _list_reasons(self, status: Status) -> None:
        tasks_by_reason: dict[str, list[str]] = {}
        for task, reason in self._named(status).items():
            tasks_by_reason.setdefault(reason, []).append(task)
        for reason, tasks in tasks_by_reason.items():
            self.say(status, f"{', '.join(tasks)}: {reason}")

    def _named(self, status: Status) -> dict[str, str]:
        results = (result for result in self._results.values() if result["status"] == status)
        return {result["name"]: result.get("summary", "") for result in results}

    def _passed(self) -> bool:
        return self._is_finished and not self._named("failed")

    def _write(self) -> None:
        report = {
            **self._heading,
            "passed": self._passed(),
            "finished": self._is_finished,
            "seconds": round(time.monotonic() - self._started, 1),
            "failed": self._named("failed"),
            "skipped": self._named("skipped"),
            "results": list(self._results.values()),
        }
        draft = self.path.with_suffix(".part")
        draft.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
        draft.replace(self.path)


ENDINGS: tuple[Status, ...] = ("passed", "failed", "skipped", "not run")


def set_aside_other_stage(path: Path, stage: str) -> None:
    """Stages may share a folder. The report of an earlier one becomes report-STAGE.json."""
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        earlier = json.loads(path.read_text(encoding="utf-8"))["stage"]
        if earlier != stage:
            path.replace(path.with_name(f"report-{earlier}.json"))


def format_table(rows: list[list[str]]) -> str:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
