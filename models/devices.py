"""Finding the device and its precision, and putting tensors on it."""

import importlib
import os
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from models.messages import InputError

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
            raise InputError(f"--device npu needs the torch_npu release that matches this torch ({error})") from None
    module = torch.get_device_module(name)
    if not module.is_available():
        raise InputError(f"--device {name}: torch {torch.__version__} finds no such device here; --device cpu works")
    if name == "mps":
        return torch.device("mps")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > module.device_count():
        raise InputError(f"this machine has {module.device_count()} {name} device(s): lower --nproc_per_node")
    module.set_device(index)
    if name == "npu" and hasattr(module, "config"):
        module.config.allow_internal_format = False  # or convolutions keep recompiling their kernels
    return torch.device(name, index)


def default_precision(device: torch.device) -> str:
    """bf16 where the hardware has it, else fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if device.type == "npu" and torch.get_device_module(device).is_bf16_supported() else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Compute in `precision` over float32 weights."""
    return torch.autocast(device.type, None if precision == "fp32" else DTYPES[precision], precision != "fp32")


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it. On CUDA, only a copy from pinned memory is asynchronous."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
