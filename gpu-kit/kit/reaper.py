"""Ends the kit's processes and removes its scratch folder, however the kit itself ends.

The kit runs this file as a process of its own, and writes it a line for each child: `+PID` when the
child starts and `-PID` when it has been stopped. The pipe closes even if the kit is killed.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

# Removing checkpoints of several gigabytes can take this long.
CLEANUP_SECONDS = 10


class Reaper:
    def __init__(self, scratch: Path) -> None:
        reader, writer = os.pipe()
        command = [sys.executable, "-I", __file__, str(scratch)]
        self._process = subprocess.Popen(command, stdin=reader, start_new_session=True)
        os.close(reader)
        self._pipe = os.fdopen(writer, "w", buffering=1)
        self._lock = threading.Lock()

    def start(self, command: list[str], **options: Any) -> subprocess.Popen[str]:
        with self._lock:
            if self._pipe.closed:
                raise RuntimeError("the stage has ended")
            process = subprocess.Popen(command, start_new_session=True, text=True, **options)
            self._pipe.write(f"+{process.pid}\n")
        return process

    def stop(self, process: subprocess.Popen[str]) -> None:
        kill_family(process.pid)
        with self._lock:
            if not self._pipe.closed:
                self._pipe.write(f"-{process.pid}\n")

    def close(self) -> None:
        with self._lock:
            self._pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(CLEANUP_SECONDS)


def kill_family(leader: int) -> None:
    """Kills a session, and whatever its members have started in other sessions."""
    parents: dict[int, int] = {}
    family: set[int] = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            _state, parent, _group, session, *_ = stat.read_bytes().rpartition(b")")[2].split()
            parents[int(stat.parent.name)] = int(parent)
            if int(session) == leader:
                family.add(int(stat.parent.name))
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    # A negative id is the leader's group, which also has what was forked during the search.
    for pid in [-leader, *family]:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def main() -> None:
    running: set[int] = set()
    for number in map(int, sys.stdin):
        if number > 0:
            running.add(number)
        else:
            running.discard(-number)
    for leader in running:
        kill_family(leader)
    shutil.rmtree(sys.argv[1], ignore_errors=True)


if __name__ == "__main__":
    main()
