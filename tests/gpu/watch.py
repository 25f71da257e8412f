"""python -m tests.gpu.watch OPTIONS SCRIPT FLAGS: run a script as it is, and print what its own output leaves out.

It prints `trial: {JSON}` for each trial of a bucket search, and `watched: {JSON}` at the end. OPTIONS is a JSON
object with the keyword arguments of `main`.
"""

import faulthandler
import json
import os
import runpy
import signal
import sys
import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.optim.optimizer import register_optimizer_step_post_hook

from data.cli import bucket_search
from tests.gpu.runner import PRINT_STACKS

SYNC_WARNING = "called a synchronizing CUDA operation"  # torch's words


def watch_syncs(device, on_sync):
    """Call `on_sync("file:line")` whenever the host waits for the device."""

    def show(message, category, filename, lineno, *rest, original=warnings.showwarning):
        if SYNC_WARNING in str(message):
            on_sync(f"{os.path.relpath(filename)}:{lineno}")
        else:
            original(message, category, filename, lineno, *rest)

    def tolist(tensor, original=torch.Tensor.tolist):
        warnings.warn(SYNC_WARNING, stacklevel=2)
        return original(tensor)

    warnings.showwarning = show
    warnings.filterwarnings("always", f".*{SYNC_WARNING}")
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("warn")
    else:  # a CPU never waits, so the call that reads a step's metrics stands in
        torch.Tensor.tolist = tolist


def print_trial(path, settings, shape, batch_size, trial, original=bucket_search.add_trial):
    record = {"shape": shape, "batch_size": batch_size} | (trial._asdict() if trial else {})
    print(f"trial: {json.dumps(record)}")
    original(path, settings, shape, batch_size, trial)


def main(script, flags, stop_at=None, count_syncs=False):
    """The script gets a SIGTERM after `stop_at` optimiser steps."""
    device = flags[flags.index("--device") + 1]
    syncs = [[]]  # the places of each step's syncs
    watched = {}

    def after_step(optimizer, *_):
        if not isinstance(optimizer, torch.optim.AdamW):  # ZeRO's wrapper calls the hook too
            return
        watched["backend"] = dist.get_backend()
        if len(syncs) == stop_at:
            signal.raise_signal(signal.SIGTERM)
        syncs.append([])

    register_optimizer_step_post_hook(after_step)
    bucket_search.add_trial = print_trial
    if count_syncs:
        watch_syncs(device, lambda place: syncs[-1].append(place))
    if device == "cpu":  # Dynamo still captures the graphs, but no code is generated, which would take minutes
        torch.compile = partial(torch.compile, backend="eager")

    sys.argv = [script, *flags]
    runpy.run_path(script, run_name="__main__")
    watched |= {"graphs": counters["stats"]["unique_graphs"], "syncs": syncs if count_syncs else None}
    print(f"watched: {json.dumps(watched)}")


if __name__ == "__main__":
    faulthandler.register(PRINT_STACKS)
    main(sys.argv[2], sys.argv[3:], **json.loads(sys.argv[1]))
