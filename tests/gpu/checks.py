"""The list of checks. `python -m tests.gpu.checks DEVICE NAME FOLDER` is how the runner starts one.

A check is a function of a Context. It calls `record` with its figures, and fails by raising.
"""

import faulthandler
import os
import platform
import sys
from functools import partial
from pathlib import Path

import torch

from tests.gpu import cases, learning, scripts, xl
from tests.gpu.context import Context, record
from tests.gpu.runner import PRINT_STACKS, Check


def machine(context):
    record(torch=torch.__version__, python=platform.python_version(), cores=os.cpu_count())
    if not context.toy:
        record(device=torch.cuda.get_device_name(), memory_gb=torch.cuda.mem_get_info()[1] / 1e9)


# They start in this order, so the budget cuts the last ones first.
CHECKS = {
    "machine": Check(machine),
    "cases": Check(cases.small),
    "cases-bf16": Check(cases.bf16),
    **{f"train-{name}": Check(partial(scripts.train, trainer=each)) for name, each in scripts.TRAINERS.items()},
    **{f"compile-{name}": Check(partial(scripts.compiled, trainer=each)) for name, each in scripts.TRAINERS.items()},
    "train-sharded": Check(partial(scripts.train, trainer=scripts.SHARDED)),
    "kept-attention": Check(xl.kept_attention),
    "compile-stills": Check(partial(scripts.compiled, trainer=scripts.STILLS)),
    "learn-dit": Check(learning.dit),
    "learn-mar": Check(learning.mar),
    "learn-pose": Check(learning.pose),
    "xl-blocks": Check(xl.blocks),
    "cases-full": Check(cases.full),
    "syncs": Check(scripts.syncs),
    "resume": Check(scripts.resume),
    "search": Check(scripts.search),
    "xl-eager": Check(xl.speed, seconds=90, alone=True),
    "xl-buckets": Check(xl.buckets, seconds=180, alone=True),
    "wan-lora": Check(xl.wan_lora, seconds=120, alone=True),
    "wan-offload": Check(xl.wan_offload, seconds=180, alone=True),
    "xl-compiled": Check(partial(xl.speed, flags=["--compile"]), seconds=240, alone=True),
}

if __name__ == "__main__":
    device, name, folder = sys.argv[1:]
    faulthandler.register(PRINT_STACKS)
    CHECKS[name].function(Context(device, Path(folder)))
