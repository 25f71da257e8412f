"""A device's memory: its peak, and a lowered limit under which to try a batch."""

import contextlib
import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import torch


def is_out_of_memory(error: BaseException) -> bool:
    """A failed allocation on the CPU is only a RuntimeError."""
    on_cpu = "can't allocate memory" in str(error) or "std::bad_alloc" in str(error)
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or on_cpu


def keep_freed_memory() -> None:
    """glibc hands a step's activations back to the kernel, and the next step would fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's parameters, from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # its largest


def peak_bytes(device: torch.device) -> int:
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


@contextlib.contextmanager
def memory_margin(device: torch.device, margin: float) -> Iterator[None]:
    """Inside, allocations fail once all but this share of the memory is in use."""
    with contextlib.ExitStack() as restore:
        if device.type == "cpu":  # with no limit, the kernel would kill the process and not refuse
            physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            share = physical // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            limits = resource.getrlimit(resource.RLIMIT_DATA)
            lowest = min(int(share * (1 - margin)), *(limit for limit in (*limits, share) if limit >= 0))
            resource.setrlimit(resource.RLIMIT_DATA, (lowest, limits[1]))
            restore.callback(resource.setrlimit, resource.RLIMIT_DATA, limits)
        else:
            module = torch.get_device_module(device)
            module.empty_cache()  # blocks that an earlier trial left would escape the limit
            module.set_per_process_memory_fraction(1 - margin)
            restore.callback(module.set_per_process_memory_fraction, 1.0)
        yield
