"""Time limits, the budget, the report, and the end of every process."""

import json
import sys
import time

from kit_case import KitCase

from kit.job import Failed, Job, Skipped
from kit.reaper import Reaper
from kit.report import Report
from kit.runner import Phase, Runner, Task

# It never ends, and neither does its child, which has left its session.
HANG = """
import os, time
if os.fork() == 0:
    os.setsid()
time.sleep(600)
"""


def python(code: str, job: Job) -> str:
    return job.run([sys.executable, "-c", code, job.folder], {}).require_success()


def passes(_job: Job) -> str:
    return "fine"


def raises(error: Exception) -> str:
    raise error


class Tasks(KitCase):
    def run_tasks(self, tasks: list[Task], budget: float = 600, only: str = "*") -> bool:
        report, reaper = Report(self.output, "check", False), Reaper(self.scratch)
        Runner(report, reaper, self.scratch, time.monotonic() + budget, 1).run(
            [Phase(tasks)], [only]
        )
        passed = report.close(None)
        reaper.close()
        self.eventually("every process ends", lambda: not self.processes())
        self.assertEqual(self.report()["passed"], passed)
        return passed

    def test_no_failure_hang_or_crash_hides_a_later_result(self) -> None:
        tasks = [
            Task("fails", lambda _: raises(Failed("wrong")), 60),
            Task("has a bug", lambda _: raises(KeyError("x")), 60),
            Task("hangs", lambda job: python(HANG, job), 1),
            Task("crashes", lambda job: python("import os; os.kill(os.getpid(), 9)", job), 60),
            Task("exits", lambda job: python("raise SystemExit('why')", job), 60),
            Task("passes", passes, 60),
        ]
        self.assertFalse(self.run_tasks(tasks))
        reasons = ["wrong", "KeyError", "time limit", "was killed", "status 1: why"]
        for reason, summary in zip(reasons, self.report()["failed"].values(), strict=True):
            self.assertIn(reason, summary)
        self.assertEqual(self.results()["passes"]["status"], "passed")

    def test_a_skipped_task_is_named_and_fails_nothing(self) -> None:
        self.assertTrue(self.run_tasks([Task("a", lambda _: raises(Skipped("no tool")), 60)]))
        self.assertEqual(self.report()["skipped"], {"a": "no tool"})

    def test_a_stage_that_runs_out_of_time_does_not_pass(self) -> None:
        def outlasts_the_budget(job: Job) -> str:
            time.sleep(max(0, job.deadline - time.monotonic()))
            return "fine"

        self.assertFalse(
            self.run_tasks([Task("a", outlasts_the_budget, 60), Task("b", passes, 60)], 0.2)
        )
        self.assertEqual(
            (self.results()["b"]["status"], self.report()["finished"]), ("not run", False)
        )

    def test_a_pattern_that_matches_nothing_fails(self) -> None:
        self.assertFalse(self.run_tasks([Task("a", passes, 60)], only="b"))

    def test_the_report_is_written_as_it_goes_and_passes_only_at_the_end(self) -> None:
        def looks(job: Job) -> str:
            job.record(figure=float("nan"))
            statuses = [result["status"] for result in self.results().values()]
            return json.dumps([self.report()["passed"], statuses, self.results()["b"]["figure"]])

        self.assertTrue(self.run_tasks([Task("a", passes, 60), Task("b", looks, 60)]))
        seen = json.loads(self.results()["b"]["summary"])
        self.assertEqual(seen, [False, ["passed", "running"], "NaN"])

    def test_another_stage_in_the_same_folder_keeps_the_earlier_report(self) -> None:
        self.run_tasks([Task("a", passes, 60)])
        Report(self.output, "time", False).close(None)
        self.assertEqual(
            json.loads((self.output / "report-check.json").read_text())["stage"], "check"
        )
