"""Finding the device and its precision, and putting tensors on it."""

import contextlib
import ctypes
import importlib
import os
import platform
import resource
import signal
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from models.runtime.console import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str | None) -> torch.device:
    """This process's device of the named kind, made current. Without a name: cuda, else npu, else cpu."""
    if name is None:
        found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        name = found.type if found is not None and found.type in ("cuda", "npu") else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "npu" and not hasattr(torch, "npu"):
        try:
            importlib.import_module("torch_npu")  # registers the device and its HCCL backend
        except ImportError as error:
            raise InputError(
                f"--device npu needs the torch_npu release that matches this torch ({error})"
            ) from None
    module = torch.get_device_module(name)
    if not module.is_available():
        raise InputError(
            f"--device {name}: torch {torch.__version__} finds no such device here; --device cpu works"
        )
    if name == "mps":
        return torch.device("mps")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > module.device_count():
        raise InputError(
            f"this machine has {module.device_count()} {name} device(s): lower --nproc_per_node"
        )
    module.set_device(index)
    if name == "npu" and hasattr(module, "config"):
        module.config.allow_internal_format = False  # or convolutions keep recompiling their kernels
    return torch.device(name, index)


def default_precision(device: torch.device) -> str:
    """bf16 where the hardware has it, else fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return (
        "bf16" if device.type == "npu" and torch.get_device_module(device).is_bf16_supported() else "fp32"
    )


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Compute in `precision` over float32 weights."""
    return torch.autocast(
        device.type, None if precision == "fp32" else DTYPES[precision], precision != "fp32"
    )


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it. On CUDA, only a copy from pinned memory is asynchronous."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


# Small things that the ranks of a job do together.


T = TypeVar("T")


def rendezvous() -> dict[str, Any]:
    """Arguments of init_process_group. Without torchrun, a world of one that needs no port."""
    return {} if "WORLD_SIZE" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}


def broadcast_object(value: T | None, group: dist.ProcessGroup | None = None) -> T:
    """Rank 0's value, on every rank."""
    box: list[Any] = [value]
    dist.broadcast_object_list(box, src=0, group=group)
    return box[0]


def all_gather_dict(key: object, value: T, group: dist.ProcessGroup | None = None) -> dict[str, T]:
    """Every rank's value under its key, on every rank. Ranks with one key have one value."""
    pairs: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(pairs, (str(key), value), group=group)
    return dict(pairs)


def all_reduce_mean(values: Mapping[str, Tensor | float], device: torch.device) -> dict[str, float]:
    """Average named scalars over all ranks, with one all-reduce and one GPU-to-CPU sync for all of them."""
    scalars = [
        value.float() if isinstance(value, Tensor) else torch.full((), float(value), device=device)
        for value in values.values()
    ]
    totals = torch.stack(scalars)
    dist.all_reduce(totals)
    means = (totals / dist.get_world_size()).tolist()
    return dict(zip(values, means, strict=True))


def mean_over_ranks(values: list[torch.Tensor], group: dist.ProcessGroup) -> float:
    """The mean of all values that all ranks have, on the CPU in float64. A rank may have none."""
    own = torch.cat([torch.zeros(0), *values]).double()
    totals = torch.stack([own.sum(), torch.tensor(len(own))])
    dist.all_reduce(totals, group=group)
    return (totals[0] / totals[1]).item()


class StopSignal:
    """Turns SIGTERM and Ctrl-C into a flag, so that all ranks can finish the step and save."""

    def __init__(self) -> None:
        self.received = False
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle)

    def handle(self, *_: object) -> None:
        self.received = True


# A device's memory: its peak, and a lowered limit under which to try a batch.


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the kernel, and the next step would fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's parameters, from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # its largest


def peak_memory_bytes(device: torch.device) -> int:
    """The peak since the last call. A device that keeps none gives the process's, which only Linux can start anew."""
    module = torch.get_device_module(device)
    if hasattr(module, "max_memory_allocated"):
        peak = module.max_memory_allocated()
        module.reset_peak_memory_stats()
        return peak
    with contextlib.suppress(OSError, IndexError):
        peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        Path("/proc/self/clear_refs").write_text("5")
        return peak
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
