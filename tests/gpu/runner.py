"""Runs each check in a process of its own, within a time limit, and writes each result as it comes.

A check passes if its process exits with 0. It reports figures by printing `figures: {JSON}`, at any time.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PRINT_STACKS = signal.SIGUSR2  # the checks and the scripts they run answer it with a traceback
MIN_SECONDS = 5  # with less of the budget left, no check starts
LOOPBACK = socket.if_indextoname(1)
ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": LOOPBACK,  # a machine without a network may not resolve its own name
    "NCCL_SOCKET_IFNAME": LOOPBACK,
}
SHARING = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}  # else each check takes every core


class Check(NamedTuple):
    function: Callable
    seconds: float = 240  # its time limit
    alone: bool = False  # for a check that is timed, or needs all of the device's memory


def tagged(text, tag):
    """The JSON of each `tag: {...}` in a log. A progress bar may come before it on its line."""
    found = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError):  # another line, or one that a kill cut short
            found.append(json.loads(line.partition(f"{tag}: ")[2]))
    return found


def last_error(text):
    """The last line that names an error, else the last line. NCCL adds warnings after a traceback."""
    lines = text.strip().splitlines() or [""]
    return ([line for line in lines if "error" in line.lower()] or lines)[-1][:300]


class Running:
    def __init__(self, name, check, command, deadline):
        self.name = name
        self.check = check
        self.deadline = deadline
        self.began = time.monotonic()
        self.folder = Path(tempfile.mkdtemp(prefix=f"nanoreel-{name}-"))
        environment = ENVIRONMENT | ({} if check.alone else SHARING) | dict(os.environ)
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [*command, name, self.folder],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # so that a signal reaches all that it starts, and nothing else
            )

    def send(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def is_due(self):
        return self.process.poll() is not None or time.monotonic() > min(self.began + self.check.seconds, self.deadline)

    def end(self):
        """Kill what is left of the check, and delete its files. Returns its result and its log."""
        status = self.process.poll()
        seconds = time.monotonic() - self.began
        if status is None:
            self.send(PRINT_STACKS)
            time.sleep(0.2)
        self.send(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
            self.process.wait(2)
        log = (self.folder / "log").read_text(errors="replace")
        shutil.rmtree(self.folder, ignore_errors=True)

        if status == 0:
            outcome = {"status": "passed"}
        elif status is not None:
            outcome = {"status": "failed", "reason": last_error(log) if status == 1 else f"exit status {status}"}
        elif seconds > self.check.seconds:
            outcome = {"status": "failed", "reason": f"no end within {self.check.seconds} s"}
        else:
            outcome = {"status": "not run", "reason": "cut short"}
        figures = {key: value for record in tagged(log, "figures") for key, value in record.items()}
        return {"check": self.name} | outcome | {"seconds": round(seconds, 1), "figures": figures}, log


def run_checks(checks, command, out, deadline, jobs):
    """Start `command NAME FOLDER` for each check, in order. `deadline` is a time of time.monotonic()."""
    out.mkdir(parents=True, exist_ok=True)
    waiting = deque(checks)
    running = []
    results = {}

    def may_start(name):
        if time.monotonic() > deadline - MIN_SECONDS or len(running) >= jobs:
            return False
        return not running or not (checks[name].alone or running[0].check.alone)

    # Two files in all, because some hosts send back only a few.
    with (out / "results.jsonl").open("w") as result_file, (out / "checks.log").open("w") as log_file:

        def write(result, log):
            results[result["check"]] = result
            heading = f"{result['check']}: {result['status']}"
            print(json.dumps(result), file=result_file, flush=True)
            print(f"===== {heading}\n{log}", file=log_file, flush=True)
            print(heading, flush=True)

        try:
            while True:
                while waiting and may_start(waiting[0]):
                    name = waiting.popleft()
                    running.append(Running(name, checks[name], command, deadline))
                if not running:
                    break
                time.sleep(0.1)
                for each in [each for each in running if each.is_due()]:
                    running.remove(each)
                    write(*each.end())
        except KeyboardInterrupt:
            print("interrupted")
        finally:
            for each in running:
                write(*each.end())
        for name in waiting:
            write({"check": name, "status": "not run", "reason": "not started", "seconds": 0, "figures": {}}, "")
    return [results[name] for name in checks if name in results]


def table(results):
    rows = []
    for result in results:
        notes = [result["reason"]] if "reason" in result else []
        for name, value in result["figures"].items():
            notes.append(f"{name}={value:.5g}" if isinstance(value, float) else f"{name}={value}")
        rows.append(f"{result['check']:<15} {result['status']:<8} {result['seconds']:>4.0f} s  {' '.join(notes)}")
    return "\n".join(rows)
