"""Clocks and memory counters."""

import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch


def take_turns(functions, repeats):
    """Each function's times after a warm-up. They take turns, so that a busy machine slows all alike."""
    times = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, found in zip(functions, times, strict=True):
            began = time.perf_counter()
            function()
            found.append(time.perf_counter() - began)
    return [found[1:] for found in times]


def seconds(*functions, repeats=3):
    return [statistics.median(found) for found in take_turns(functions, repeats)]


def race(ours, theirs, repeats=9):
    """Both medians, and the quartiles of the speed-up over pairs of calls."""
    times = take_turns([ours, theirs], repeats)
    low, median, high = statistics.quantiles(other / own for own, other in zip(*times, strict=True))
    figures = {"seconds": statistics.median(times[0]), "their_seconds": statistics.median(times[1])}
    return figures | {"speed_up": median, "lower_quartile": low, "upper_quartile": high}


def matmul_gflops():
    a = torch.randn(2048, 2048)
    return 2 * 2048**3 / seconds(lambda: a @ a, repeats=5)[0] / 1e9


def saved_bytes(model, forward):
    """The distinct storages that `forward(model)` keeps for the backward pass, apart from the parameters."""
    storages, weights = {}, {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward(model)
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def memory_mb(field="VmRSS", pid="self"):
    """Linux only. VmHWM is the peak."""
    [line] = [line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1]) / 1024


def working_mb(function):
    """How far the resident memory rises during a call."""
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = memory_mb()
    function()
    return memory_mb("VmHWM") - before


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
