"""STDiT3 from any file. An Open-Sora 1.2 checkpoint comes back in the form of our model.pt, with its recipe."""

import math
from dataclasses import asdict, fields
from typing import Any

import torch

from models.checkpoint import Saved
from models.messages import InputError
from models.pretrained import Foreign, indices, inferring, ratio_of
from models.resume import check_task
from models.rflow import RectifiedFlow
from models.stdit import STDiTConfig
from models.weights import Weights

VAE, TEXT_ENCODER = "hpcai-tech/OpenSora-VAE-v1.2", "DeepFloyd/t5-v1_1-xxl"
SAMPLING = {"size": (240, 426), "frames": 51, "fps": 24.0, "steps": 30, "guidance": 7.0, "aes": 6.5, "clean": True}


def inferred(weights: Weights) -> dict[str, Any]:
    """Every setting that shapes tell."""
    width, channels, *patch = weights["x_embedder.proj.weight"].shape
    length, caption_channels = weights["y_embedder.y_embedding"].shape
    hidden = len(weights["spatial_blocks.0.mlp.fc1.weight"])
    return {
        "in_channels": channels,
        "patch_size": tuple(patch),
        "hidden_size": width,
        "depth": len(indices(weights, "spatial_blocks.")),
        "num_heads": width // (2 * len(weights["rope.freqs"])),
        "mlp_ratio": ratio_of(hidden, width),
        "caption_channels": caption_channels,
        "model_max_length": length,
        "qk_norm": "spatial_blocks.0.attn.q_norm.weight" in weights,
        "pred_sigma": len(weights["final_layer.linear.weight"]) == 2 * channels * math.prod(patch),
    }


def settings_of(found: Foreign) -> STDiTConfig:
    """The shapes, and config.json for the rest. Where both speak they must agree."""
    shapes = inferred(found.weights)
    stated = {f.name: found.config[f.name] for f in fields(STDiTConfig) if found.config.get(f.name) is not None}
    stated = {name: tuple(value) if isinstance(value, list) else value for name, value in stated.items()}
    if found.config.get("skip_y_embedder"):
        raise InputError("its config.json has skip_y_embedder, for captions that are already projected: not supported")
    free = {name: stated[name] for name in stated.keys() & {"model_max_length", "input_sq_size", "class_dropout_prob"}}
    for name, value in stated.items():
        if name in free and not (type(value) in (int, float) and 0 <= value <= 65536):
            raise InputError(f"its config.json gives {name} as {value!r}")
        if name in shapes.keys() - {"model_max_length", "mlp_ratio"} and shapes[name] != value:
            raise InputError(f"its config.json gives {name} as {value!r}, but the weights have {shapes[name]}")
    return STDiTConfig(**shapes | free)


def read_dit(found: Saved | Foreign, name: str) -> Saved:
    if not isinstance(found, Foreign):
        check_task(found, "dit", name)
        return found
    with inferring(name, "STDiT3", found.weights):
        settings = settings_of(found)
        weights = {key: value for key, value in found.weights.items() if not key.startswith("pos_embed")}
        null = weights["y_embedder.y_embedding"]  # cut to the caption length, or extended by its last row
        weights["y_embedder.y_embedding"] = null[torch.arange(settings.model_max_length).clamp(max=len(null) - 1)]
    config = {
        "preset": "xl",
        "model": asdict(settings),
        "objective": {"kind": "rflow", **asdict(RectifiedFlow())},
        "vae": {"source": VAE},
        "text": {"source": TEXT_ENCODER, "normalize": False},
        "sampling": SAMPLING | {"masks": True, "built_in": False},
    }
    return {"task": "dit", "config": config, "model": weights}
