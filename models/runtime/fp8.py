"""ComfyUI's scaled fp8 files, in which a matrix is its stored values times one number.

In a state dict, that number stands beside "layer.weight" as "layer.weight_scale". Strict loading refuses such a
key, so no network can be built that has lost its scales.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from models.runtime.console import InputError, list_some
from models.runtime.weights import StateDict, read_metadata

FP8_TYPES = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
_MARKS = ("scaled_fp8", ".comfy_quant", ".scale_input", ".input_scale")  # the last two serve fp8 arithmetic
_OTHER_FORMATS = {
    "weight_scale_2": "NVFP4",
    r"bitsandbytes|\.SCB": "bitsandbytes",
    "qweight": "SVDQuant or AWQ",
}


def _stated_formats(weights: StateDict, files: Iterable[Path]) -> set[str]:
    """Newer files name each layer's format, in a tensor of JSON or in their header."""
    layers = [json.loads(bytes(x.tolist())) for key, x in weights.items() if key.endswith(".comfy_quant")]
    for file in files:
        header = json.loads(read_metadata(file).get("_quantization_metadata", "{}"))
        layers += header.get("layers", {}).values()
    return {str(layer["format"] if isinstance(layer, dict) else layer) for layer in layers}


def read_scales(weights: StateDict, files: Iterable[Path], blocks: str) -> StateDict:
    """A file's weights, of which only those under the prefix `blocks` keep a scale. Other formats are refused."""
    stated = _stated_formats(weights, files)
    others = stated - FP8_TYPES.keys()
    others |= {
        name for key in weights for pattern, name in _OTHER_FORMATS.items() if re.search(pattern, key)
    }
    weights = {
        key.replace(".scale_weight", ".weight_scale"): x
        for key, x in weights.items()
        if not key.endswith(_MARKS)
    }
    for key, value in weights.items():
        if key.endswith(".weight_scale") and value.numel() > 1:
            others = others or {"fp8 with several scales to a matrix"}
        elif value.dtype == torch.uint8 and f"{key}_scale" in weights and len(stated) == 1 and not others:
            weights[key] = value.view(FP8_TYPES[min(stated)])  # some writers store fp8 as plain bytes
        elif key.endswith(".weight") and not value.is_floating_point():
            others = others or {str(value.dtype).removeprefix("torch.")}
    if others:
        raise InputError(
            f"it is quantised as {list_some(sorted(others))}: use a bf16, fp16, fp8 or scaled fp8 file"
        )
    small = {key: value for key, value in weights.items() if not key.startswith(blocks)}
    return dequantize(small) | {key: value for key, value in weights.items() if key not in small}


def split_scales(weights: StateDict) -> tuple[StateDict, dict[str, float]]:
    """The tensors as stored, and the scale of each that has one."""
    scales = {
        key.removesuffix("_scale"): x.item() for key, x in weights.items() if key.endswith(".weight_scale")
    }
    return {key: x for key, x in weights.items() if not key.endswith(".weight_scale")}, scales


def dequantized(weights: StateDict, key: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """A scaled matrix's true values. Any other tensor is as it is."""
    scale = weights.get(f"{key}_scale")
    return weights[key] if scale is None else weights[key].to(dtype) * scale.item()


def dequantize(weights: StateDict, dtype: torch.dtype = torch.float32) -> StateDict:
    return {key: dequantized(weights, key, dtype) for key in split_scales(weights)[0]}
