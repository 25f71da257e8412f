"""LoRA adapters as weights: merging them, writing ours with PEFT's names, and reading other trainers' files."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from models.runtime.console import InputError, list_some, printable, require
from models.runtime.fp8 import dequantized, split_scales
from models.runtime.weights import StateDict, read_file, read_metadata, write_safetensors

# A run's adapter, by the expert of Wan 2.2 that it is for, if any.
FILE_NAMES = {
    None: "lora.safetensors",
    "high": "lora_high_noise.safetensors",
    "low": "lora_low_noise.safetensors",
}
_FILE_STEMS = ("lora", "adapter_model", "pytorch_lora_weights")  # ours, PEFT's and diffusers'
# A key is a layer's name, after any prefix, and a part. PEFT may put the adapter's name into the part.
_KEY = re.compile(
    r"(.{1,300}?)\.(?:lora_(A|B|down|up)(?:\.\w+)?\.(weight|bias)|(alpha|diff|diff_b|diff_m))"
)
_SYNONYMS = {"down": "A", "up": "B"}
# The tensor of its layer that each kind of whole change is added to.
_DIFFERENCES = {"diff": "weight", "diff_b": "bias", "diff_m": "modulation", "B.bias": "bias"}


class Adapter(NamedTuple):
    factors: StateDict  # each layer's lora_a and lora_b, with alpha / rank folded into the latter
    differences: StateDict  # whole changes, which some adapters have for norms and biases
    base: str | None  # the fingerprint of the weights that it was trained on, if the file says


def base_weights(weights: StateDict) -> StateDict:
    return {key: value for key, value in weights.items() if ".lora_" not in key}


def lora_weights(weights: StateDict) -> StateDict:
    return {key: value for key, value in weights.items() if ".lora_" in key}


def merged_weight(weights: StateDict, key: str, scale: float = 1) -> Tensor:
    """W + scale B A for a layer with an adapter, in float32. Any other tensor has its own values."""
    layer = key.removesuffix(".weight")
    weight = dequantized(weights, key)
    if f"{layer}.lora_a" not in weights:
        return weight
    return torch.addmm(weight.float(), weights[f"{layer}.lora_b"], weights[f"{layer}.lora_a"], alpha=scale)


def merged_keys(weights: StateDict) -> list[str]:
    """The keys of the plain network, which has neither adapters nor the scales of fp8."""
    return list(split_scales(base_weights(weights))[0])


def merge_lora(weights: StateDict, scale: float = 1) -> StateDict:
    """The state dict of an equivalent model without adapters. A scale of -1 undoes that."""
    return {key: merged_weight(weights, key, scale) for key in merged_keys(weights)}


def peft_keys(factors: StateDict, prefix: str = "") -> StateDict:
    """Alpha is left out. It then equals the rank, so a layer changes by B A."""
    parts = {key: key.rpartition(".lora_") for key in factors}
    return {
        f"{prefix}{layer}.lora_{x.upper()}.weight": factors[key] for key, (layer, _, x) in parts.items()
    }


def write_adapter(path: Path, tensors: StateDict, header: dict[str, str]) -> None:
    shapes = {key: (value.shape, torch.float32) for key, value in tensors.items()}
    write_safetensors(path, shapes, tensors.__getitem__, {key: printable(x) for key, x in header.items()})


def find_adapter(path: Path) -> Path | None:
    """A file itself, or a folder's adapter: one of a known name, else its only one, unless it is a run."""
    if not path.is_dir():
        return path
    known = [path / (stem + suffix) for stem in _FILE_STEMS for suffix in (".safetensors", ".bin")]
    files = [] if (path / "checkpoints").exists() else list(path.glob("*.safetensors"))
    return next(filter(Path.is_file, known), files[0] if len(files) == 1 else None)


def read_adapter_file(path: Path) -> tuple[StateDict, dict[str, str]]:
    """Its tensors and its header, to which the settings that PEFT keeps beside it are added."""
    content = read_file(path)
    header = read_metadata(path)
    config_file = path.with_name("adapter_config.json")
    if path.stem == "adapter_model" and config_file.is_file():
        header = {"lora_config": config_file.read_text("utf-8-sig", errors="replace")} | header
    return content if isinstance(content, dict) else {}, header


def _match_ending(name: str, spellings: dict[str, str], rename: Callable[[str], str]) -> tuple[str, str]:
    """Split a key's name into a prefix and the longest ending that names one of our layers, if any does."""
    separator = "." if "." in name else "_"  # kohya's names have no dots
    for start in [0, *(index + 1 for index, character in enumerate(name) if character == separator)]:
        if layer := spellings.get(rename(name[start:])):
            return name[:start], layer
    return name, ""


def fit_adapter(
    name: str, tensors: StateDict, header: dict[str, str], weights: StateDict, rename: Callable[[str], str]
) -> Adapter:
    """Match every tensor with one of `weights`. `rename` maps other trainers' names of layers to ours."""
    layers = {key.rpartition(".")[0] for key in weights} | set(weights)  # a bare parameter is its own layer
    spellings = {spelling: layer for layer in layers for spelling in (layer, layer.replace(".", "_"))}
    parts: dict[str, StateDict] = defaultdict(dict)
    prefixes = set()
    unmatched = []
    for key, value in tensors.items():
        if re.search(r"dora_scale|lora_magnitude|\.(lokr|hada)_|vace_", str(key)):
            raise InputError(
                f"--lora {name} is a DoRA, LyCORIS or VACE adapter (it has {key}): it is not read"
            )
        match = _KEY.fullmatch(str(key))
        prefix, layer = _match_ending(match[1] if match else "", spellings, rename)
        if match and layer and isinstance(value, Tensor):
            kind = match[4] or f"{_SYNONYMS.get(match[2], match[2])}.{match[3]}"
            require(kind not in parts[layer], f"--lora {name} holds several adapters for {layer}")
            parts[layer][kind] = value.float()
            prefixes.add(prefix)
        else:
            unmatched.append(key)
    if len(prefixes) > 1:
        raise InputError(
            f"--lora {name} adapts several networks: {list_some(map(repr, sorted(prefixes)), 3)}"
        )

    # Sizes come first, because an adapter for a larger model also has layers that this one lacks.
    scale_of = _peft_scale(name, header)
    adapter = Adapter({}, {}, header.get("base_fingerprint"))
    for layer, part in parts.items():
        if part.keys() - {"diff", "diff_b", "diff_m"}:
            a, b = part.get("A.weight"), part.get("B.weight")
            if a is None or b is None or a.dim() != 2 or b.dim() != 2 or not 0 < len(a) == b.shape[1]:
                raise InputError(
                    f"--lora {name}: {layer} needs the matrices lora_A and lora_B, of one rank"
                )
            require("A.bias" not in part, f"--lora {name}: the lora_A of {layer} has a bias")
            _check_fits(name, f"{layer}.weight", (len(b), a.shape[1]), weights)
            scale = part["alpha"].mean() / len(a) if "alpha" in part else scale_of(len(a))
            part |= {kind: scale * x for kind, x in part.items() if kind.startswith("B.")}
            adapter.factors.update({f"{layer}.lora_a": a, f"{layer}.lora_b": part["B.weight"]})
        for kind in sorted(part.keys() & _DIFFERENCES.keys()):
            target = layer if layer in weights else f"{layer}.{_DIFFERENCES[kind]}"
            _check_fits(name, target, part[kind].shape, weights)
            adapter.differences[target] = part[kind] + adapter.differences.get(target, 0)
    require(
        not unmatched,
        f"--lora {name} has keys that match no layer of this model: {list_some(unmatched, 3)}",
    )
    require(parts, f"--lora {name} holds no adapter: expected a file such as a run's {FILE_NAMES[None]}")
    return adapter


def _check_fits(name: str, key: str, shape: tuple[int, ...], weights: StateDict) -> None:
    if key not in weights:
        raise InputError(f"--lora {name} changes {key}, which this model does not have")
    if tuple(shape) != tuple(weights[key].shape):
        theirs, ours = ("x".join(map(str, each)) for each in (shape, weights[key].shape))
        raise InputError(f"--lora {name} is for a model of another size: its {key} is {theirs}, not {ours}")


def _peft_scale(name: str, header: dict[str, str]) -> Callable[[int], float]:
    """From a layer's rank to its scale, by PEFT's settings under diffusers' key or finetrainers'."""
    try:
        stored = json.loads(header.get("lora_adapter_metadata") or header.get("lora_config") or "{}")
        settings = {key.removeprefix("transformer."): value for key, value in stored.items()}
        alpha = float(settings.get("lora_alpha") or 0)
    except (ValueError, TypeError, AttributeError):
        raise InputError(f"--lora {name}: its PEFT settings are damaged") from None
    require(
        not settings.get("alpha_pattern"), f"--lora {name} has an alpha_pattern, which is not supported"
    )
    return lambda rank: alpha / (rank**0.5 if settings.get("use_rslora") else rank) if alpha else 1


def stack_adapters(weights: StateDict, scaled: Iterable[tuple[Adapter, float]]) -> StateDict:
    """`weights` with these adapters beside them. Those of one layer become one, of the sum of their ranks."""
    weights = dict(weights)
    for adapter, scale in scaled:
        for key, factor in adapter.factors.items():
            is_b = key.endswith(".lora_b")
            pieces = [weights[key]] if key in weights else []
            weights[key] = torch.cat([*pieces, scale * factor if is_b else factor], dim=1 if is_b else 0)
        for key, difference in adapter.differences.items():
            weights[key] = dequantized(weights, key).float() + scale * difference
            weights.pop(f"{key}_scale", None)
    return weights
