"""LoRA adapters as safetensors files: writing ours with PEFT's names, and reading those of other trainers."""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from models.runtime.console import InputError, MissingExtraError, import_extra, list_some, print0, printable
from models.runtime.weights import StateDict, fingerprint, read_file, read_metadata, write_file

FILE_NAME = "lora.safetensors"
# A key is a prefix, the layer's name and a part. The spellings are PEFT's, diffusers', ComfyUI's and kohya's.
_PREFIX = r"(?:base_model\.model\.|(?:model\.)?diffusion_model\.|transformer\.|lora_unet_)?"
_PART = r"(lora_A|lora_B|lora_down|lora_up)(?:\.default)?\.weight|(alpha|diff|diff_b|diff_m)"
_KEY = re.compile(rf"{_PREFIX}(.+?)\.(?:{_PART})")
_SYNONYMS = {"lora_down": "lora_A", "lora_up": "lora_B"}
# The tensor that each kind of whole change is added to.
_DIFFERENCES = {"diff": "weight", "diff_b": "bias", "diff_m": "modulation"}


class Adapter(NamedTuple):
    factors: dict[str, tuple[Tensor, Tensor]]  # A and B by layer, with alpha / rank folded into B
    differences: StateDict  # whole changes, which some adapters have for norms and biases
    base: str | None  # the fingerprint of the weights that it was trained on, if the file says


@functools.cache
def can_write_adapters() -> bool:
    try:
        import_extra("safetensors.torch", "pretrained", f"writing {FILE_NAME}")
    except MissingExtraError as error:
        print0(f"{error}. The run goes on, and does not write or update that file")
        return False
    return True


def write_adapter(path: Path, weights: StateDict, about: dict[str, object], prefix: str = "") -> None:
    """Write the adapters among a model's `weights`. Alpha equals the rank, so a layer changes by B A."""
    tensors = {}
    for key, value in weights.items():
        layer, _, factor = key.rpartition(".lora_")
        if layer:
            tensors[f"{prefix}{layer}.lora_{factor.upper()}.weight"] = value.contiguous()
    safetensors = import_extra("safetensors.torch", "pretrained", f"writing {FILE_NAME}")
    metadata = {"format": "pt"} | {key: printable(str(value)) for key, value in about.items()}
    write_file(path, safetensors.save(tensors, metadata))


def read_adapter(name: str, weights: StateDict, rename: Callable[[str], str] = str) -> Adapter:
    """Read a file or a run's adapter, all of which must fit `weights`. `rename` maps layers' names to ours."""
    path = Path(name) / FILE_NAME if Path(name).is_dir() else Path(name)
    content = read_file(path)
    tensors = content.items() if isinstance(content, dict) else []
    layers = {key.rpartition(".")[0] for key in weights}
    by_spelling = {spelling: layer for layer in layers for spelling in (layer, layer.replace(".", "_"))}
    parts: dict[str, StateDict] = defaultdict(dict)
    unmatched = []
    for key, value in tensors:
        if re.search(r"dora_scale|lora_magnitude|\.(lokr|hada)_", str(key)):
            raise InputError(
                f"--lora {name} is a DoRA or LyCORIS adapter (it has {key}): only LoRA is read"
            )
        match = _KEY.fullmatch(str(key))
        layer = by_spelling.get(rename(match[1])) if match else None
        if match and layer and isinstance(value, Tensor):
            parts[layer][_SYNONYMS.get(match[2], match[2] or match[3])] = value.float()
        else:
            unmatched.append(key)

    # Sizes come first, because an adapter for a larger model also has layers that this one lacks.
    metadata = read_metadata(path)
    scale_of = _peft_scale(path, metadata)
    adapter = Adapter({}, {}, metadata.get("base_fingerprint"))
    for layer, part in parts.items():
        for kind, target in _DIFFERENCES.items():
            if kind in part:
                _check_fits(name, f"{layer}.{target}", part[kind].shape, weights)
                adapter.differences[f"{layer}.{target}"] = part.pop(kind)
        if not part:
            continue
        a, b = part.get("lora_A"), part.get("lora_B")
        if a is None or b is None or a.dim() != 2 or b.dim() != 2 or not 0 < len(a) == b.shape[1]:
            raise InputError(f"--lora {name}: {layer} needs the matrices lora_A and lora_B, of one rank")
        _check_fits(name, f"{layer}.weight", (len(b), a.shape[1]), weights)
        scale = part["alpha"].mean() / len(a) if "alpha" in part else scale_of(len(a))
        adapter.factors[layer] = a, b * scale
    if unmatched:
        raise InputError(
            f"--lora {name} has keys that match no layer of this model: {list_some(unmatched, 3)}"
        )
    if not parts:
        raise InputError(f"--lora {name} holds no adapter: expected a file such as a run's {FILE_NAME}")
    return adapter


def _check_fits(name: str, key: str, shape: tuple[int, ...], weights: StateDict) -> None:
    if key not in weights:
        raise InputError(f"--lora {name} changes {key}, which this model does not have")
    if tuple(shape) != tuple(weights[key].shape):
        theirs, ours = ("x".join(map(str, each)) for each in (shape, weights[key].shape))
        raise InputError(f"--lora {name} is for a model of another size: its {key} is {theirs}, not {ours}")


def _peft_scale(path: Path, metadata: dict[str, str]) -> Callable[[int], float]:
    """From a layer's rank to its scale. diffusers keeps PEFT's settings in the header, and PEFT in a file."""
    config_file = path.with_name("adapter_config.json")
    text = config_file.read_text() if path.stem == "adapter_model" and config_file.is_file() else "{}"
    try:
        stored = json.loads(metadata.get("lora_adapter_metadata", text))
        settings = {key.removeprefix("transformer."): value for key, value in stored.items()}
        alpha = float(settings.get("lora_alpha") or 0)
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"--lora {path}: its PEFT settings are damaged") from None
    if settings.get("alpha_pattern"):
        raise InputError(f"--lora {path} has an alpha_pattern, which is not supported")
    return lambda rank: alpha / (rank**0.5 if settings.get("use_rslora") else rank) if alpha else 1


def apply_adapters(
    weights: StateDict,
    names: list[str],
    scales: list[float],
    rename: Callable[[str], str] = str,
    dtype: torch.dtype = torch.float32,
) -> StateDict:
    """A copy of `weights` with each adapter added at its scale. Changed matrices become `dtype`."""
    if len(scales) not in (1, len(names)) or not all(map(math.isfinite, scales)):
        raise InputError(f"--lora-scale takes one number, or one for each of the {len(names)} adapters")
    adapters = [read_adapter(name, weights, rename) for name in names]
    for name, adapter in zip(names, adapters, strict=True):
        if adapter.base and adapter.base != fingerprint(weights):
            print0(
                f"{name} was trained on other weights than these. A run's model.pt has its adapter already"
            )
    merged = dict(weights)
    scaled = list(zip(adapters, scales * len(names), strict=False))
    for layer in {layer for adapter in adapters for layer in adapter.factors}:
        weight = weights[f"{layer}.weight"].float()
        for adapter, scale in scaled:
            if layer in adapter.factors:
                a, b = adapter.factors[layer]
                weight = torch.addmm(weight, b, a, alpha=scale)
        merged[f"{layer}.weight"] = weight.to(dtype)
    for adapter, scale in scaled:
        for key, difference in adapter.differences.items():
            merged[key] = merged[key].float() + scale * difference
    return merged


def with_trainable_adapter(weights: StateDict, name: str, rename: Callable[[str], str] = str) -> StateDict:
    """`weights` with the adapter's factors beside them, as lora.py's `add_lora` takes them."""
    if any(".lora_" in key for key in weights):
        raise InputError("--init is a LoRA run, which has an adapter already: leave out --lora")
    adapter = read_adapter(name, weights, rename)
    if adapter.differences:
        changed = list_some(adapter.differences, 2)
        raise InputError(
            f"--lora {name} also changes {changed} outright: it can be sampled, but not trained on"
        )
    weights = dict(weights)
    for layer, (a, b) in adapter.factors.items():
        weights |= {f"{layer}.lora_a": a, f"{layer}.lora_b": b}
    return weights
