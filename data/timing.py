"""Where the time goes: a trace of a few steps for Perfetto or chrome://tracing, and the means of an epoch."""

import time
from pathlib import Path

from torch import profiler

from models.messages import counted, say

SETTLING, TRACED = 5, 3  # the first steps allocate, compile and start workers, so they are passed over


def start_trace(path: Path, steps: int) -> profiler.profile:
    """Call `step` after each of the `steps` that are left, and `stop` at the end."""

    def write(trace: profiler.profile) -> None:
        trace.export_chrome_trace(str(path))
        say(f"a trace of {counted(min(steps, TRACED), 'step')} is in {path}")

    def action(done: int) -> profiler.ProfilerAction:
        left = min(steps, SETTLING + TRACED) - done
        if left == 1:
            return profiler.ProfilerAction.RECORD_AND_SAVE
        return profiler.ProfilerAction.RECORD if 1 < left <= TRACED else profiler.ProfilerAction.NONE

    trace = profiler.profile(schedule=action, on_trace_ready=write, record_shapes=True, acc_events=True)
    trace.start()
    return trace


class EpochTimes:
    """The line with which PIDM's Ascend script ends an epoch."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.began, self.steps, self.waiting, self.working = time.perf_counter(), 0, 0.0, 0.0

    def add(self, record: dict[str, float]) -> None:
        self.steps += 1
        self.waiting += record["data_seconds"]
        self.working += record["step_seconds"] - record["data_seconds"]

    def end(self, epoch: int) -> str:
        means = f"mean data prep time {self.waiting / self.steps:.4f}, mean step time {self.working / self.steps:.4f}"
        line = f"epoch time {epoch}, {time.perf_counter() - self.began:.3f}, {means}"
        self.restart()
        return line
