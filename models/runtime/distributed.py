"""Devices, mixed precision and memory, and the small collectives that the ranks of a job run together.

The differentiable collectives of sequence parallelism are in models/sequence_parallel.py.
"""

import contextlib
import ctypes
import importlib
import os
import platform
import resource
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from models.runtime.console import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
T = TypeVar("T")


def choose_device(name: str | None) -> torch.device:
    """Select this rank's device of the named type. Without a name, it is cuda, else npu, else cpu."""
    if name is None:
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        name = accelerator.type if accelerator and accelerator.type in ("cuda", "npu") else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "npu" and not hasattr(torch, "npu"):
        try:
            importlib.import_module("torch_npu")  # The import registers the device and its HCCL backend.
        except ImportError as error:
            message = f"--device npu needs the torch_npu release that matches this torch ({error})"
            raise InputError(message) from None
    module = torch.get_device_module(name)
    if not module.is_available():
        raise InputError(
            f"--device {name}: torch {torch.__version__} finds no such device here; --device cpu works"
        )
    if name == "mps":
        return torch.device("mps")
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    num_devices = module.device_count()
    if local_world_size > num_devices:
        raise InputError(f"this machine has {num_devices} {name} device(s): lower --nproc_per_node")
    module.set_device(local_rank)
    if name == "npu" and hasattr(module, "config"):
        module.config.allow_internal_format = False  # Otherwise convolution kernels keep recompiling.
    return torch.device(name, local_rank)


def default_precision(device: torch.device) -> str:
    """bf16 where the hardware has it, else fp32."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    if device.type == "npu" and torch.get_device_module(device).is_bf16_supported():
        return "bf16"
    return "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Mixed precision: compute in `precision`, while the weights stay in float32."""
    enabled = precision != "fp32"
    return torch.autocast(device.type, dtype=DTYPES[precision] if enabled else None, enabled=enabled)


def autocast_dtype(device: str, precision: str) -> torch.dtype:
    with autocast(torch.device(device), precision):  # which does nothing where a device lacks the dtype
        one = torch.ones(1, 1, device=device)
        return (one @ one).dtype


def cast_frozen(model: nn.Module, precision: str, device: str = "cpu") -> None:
    """Store frozen linear and convolution layers in the dtype that autocast would copy them to anyway.

    Call this before the model moves to its device. `state_dict` goes on giving the originals, from the CPU, so
    checkpoints and fingerprints do not depend on the precision. All other parameters become float32.
    """
    dtype = autocast_dtype(device, precision)
    originals = {}
    for name, parameter in model.named_parameters():
        layer = model.get_submodule(name.rpartition(".")[0])
        weight = getattr(layer, "weight", None)
        multiplies = weight is not None and weight.dim() > 1 and not isinstance(layer, nn.Embedding)
        is_autocast = multiplies and not name.startswith(getattr(model, "float32_modules", ()))
        wanted = dtype if is_autocast and not parameter.requires_grad else torch.float32
        if parameter.dtype != wanted:
            if not parameter.requires_grad:
                originals[name] = parameter.data
            parameter.data = parameter.data.to(wanted)

    def restore(_: nn.Module, state_dict: dict[str, Tensor], prefix: str, __: object) -> None:
        state_dict.update({prefix + name: original for name, original in originals.items()})

    if originals:
        model.register_state_dict_post_hook(restore)


def freeze(model: nn.Module, precision: str, device: torch.device) -> None:
    """Move a network to the device for inference, with its matrices in the working precision."""
    cast_frozen(model.requires_grad_(False).eval(), precision, device.type)
    model.to(device)


@contextlib.contextmanager
def moved_to(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Keep a module on the device for a while, and then put it back where it was."""
    home = next((parameter.device for parameter in module.parameters()), device)
    try:
        module.to(device)
        yield
    finally:
        module.to(home)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without blocking. On CUDA, only a copy from pinned memory is asynchronous."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def tune_backends(tf32: bool, cudnn_benchmark: bool) -> None:
    """`tf32` lets a GPU multiply float32 matrices with 10 bits of mantissa, several times as fast.

    `cudnn_benchmark` times the convolution kernels for each new shape, which pays if there are few shapes.
    """
    torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = cudnn_benchmark
    keep_freed_memory()


def keep_freed_memory() -> None:
    """Stop glibc from returning freed activations to the kernel, or every step page-faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt's parameter numbers, from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)  # 32 MiB is the most that glibc accepts.


def peak_memory_bytes(device: torch.device) -> int:
    """The device's peak memory since the last call.

    For a device that tracks none, it is the process's peak resident size, which only Linux can reset.
    """
    module = torch.get_device_module(device)
    if hasattr(module, "max_memory_allocated"):
        peak = module.max_memory_allocated()
        module.reset_peak_memory_stats()
        return peak
    with contextlib.suppress(OSError, IndexError):
        peak_kib = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        Path("/proc/self/clear_refs").write_text("5")  # The code 5 resets VmHWM, the peak.
        return 1024 * peak_kib
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


# Process groups and collectives. Every rank of the group must call a collective.


def rendezvous() -> dict[str, Any]:
    """Keywords for init_process_group. Without torchrun, the world size is 1 and no port is needed."""
    if "WORLD_SIZE" in os.environ:
        return {}
    return {"store": dist.HashStore(), "rank": 0, "world_size": 1}


@contextlib.contextmanager
def rank_zero_first(group: dist.ProcessGroup | None = None) -> Iterator[None]:
    """The other ranks wait until rank 0 has run the block, so that only it downloads anything."""
    if dist.is_initialized() and dist.get_rank() != 0:
        dist.barrier(group)
    yield
    if dist.is_initialized() and dist.get_rank() == 0:
        dist.barrier(group)


def broadcast_object(value: T | None, group: dist.ProcessGroup | None = None) -> T:
    """Return rank 0's value on every rank."""
    objects: list[Any] = [value]
    dist.broadcast_object_list(objects, src=0, group=group)
    return objects[0]


def on_rank_zero(compute: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Only rank 0 computes the value, and every rank gets it."""
    return broadcast_object(compute() if dist.get_rank() == 0 else None, group)


def all_gather_dict(key: object, value: T, group: dist.ProcessGroup | None = None) -> dict[str, T]:
    """All-gather {str(key): value} from every rank. Ranks that share a key must have the same value."""
    pairs: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(pairs, (str(key), value), group=group)
    return dict(pairs)


def all_reduce_mean(values: Mapping[str, Any], device: torch.device) -> dict[str, float]:
    """Average named scalars over all ranks, with one all-reduce and one GPU-to-CPU sync for all of them."""
    scalars = [
        value.float() if isinstance(value, Tensor) else torch.full((), float(value), device=device)
        for value in values.values()
    ]
    totals = torch.stack(scalars)
    dist.all_reduce(totals)
    means = (totals / dist.get_world_size()).tolist()
    return dict(zip(values, means, strict=True))
