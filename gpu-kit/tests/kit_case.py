"""What the kit's tests share. gpu-kit/test.sh runs them against an unpacked kit."""

import json
import os
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kit import paths


class KitCase(unittest.TestCase):
    def setUp(self) -> None:
        temporary = tempfile.TemporaryDirectory()
        self.addCleanup(temporary.cleanup)
        self.folder = Path(temporary.name)
        self.output = self.folder / "out"
        self.scratch = self.folder / "scratch"
        self.scratch.mkdir()

    def start_kit(self, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
        environment = {**os.environ, "TMPDIR": str(self.scratch), "PYTHONPATH": "", **variables}
        command = [str(paths.ROOT / "run"), *arguments, str(self.output)]
        process = subprocess.Popen(command, env=environment, cwd="/")
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def run_kit(self, *arguments: str, **variables: str) -> dict[str, Any]:
        """Returns the report, once it is clear that the kit has left nothing behind."""
        status = self.start_kit(*arguments, **variables).wait()
        report = self.report()
        self.assertEqual(status, 0 if report["passed"] else 1)
        self.assertEqual((self.processes(), list(self.scratch.iterdir())), ([], []))
        return report

    def report(self) -> dict[str, Any]:
        return dict(json.loads((self.output / "report.json").read_text()))

    def results(self) -> dict[str, dict[str, Any]]:
        return {result["name"]: result for result in self.report()["results"]}

    def processes(self) -> list[str]:
        """The command lines that name the scratch folder, as those of servers do."""
        found = []
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                found.append(file.read_text(errors="replace"))
            except OSError:
                continue
        return [command for command in found if str(self.scratch) in command]

    def eventually(self, what: str, holds: Callable[[], object]) -> None:
        deadline = time.monotonic() + 120
        while not holds():
            self.assertLess(time.monotonic(), deadline, f"never happened: {what}")
            time.sleep(0.02)
