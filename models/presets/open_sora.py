"""Reading Open-Sora 1.2's released transformer, and the encoders and sampling settings that go with it."""

import math
from dataclasses import asdict, fields
from typing import Any

import torch

from models.runtime.checkpoint import Checkpoint
from models.runtime.console import InputError
from models.runtime.pretrained import (
    ExternalCheckpoint,
    config_inference_errors,
    infer_mlp_ratio,
    layer_indices,
)
from models.runtime.weights import StateDict
from models.stdit import STDiTConfig

VAE = "hpcai-tech/OpenSora-VAE-v1.2"
TEXT_ENCODER = "DeepFloyd/t5-v1_1-xxl"
SAMPLING = dict(size=(240, 426), frames=51, fps=24.0, steps=30, guidance=7.0, aes=6.5, clean=True)


def infer_config_fields(weights: StateDict) -> dict[str, Any]:
    """The fields of STDiTConfig that follow from the shapes in a state dict."""
    width, channels, *patch = weights["x_embedder.proj.weight"].shape
    max_length, caption_channels = weights["y_embedder.y_embedding"].shape
    mlp_width = len(weights["spatial_blocks.0.mlp.fc1.weight"])
    return {
        "in_channels": channels,
        "patch_size": tuple(patch),
        "hidden_size": width,
        "depth": len(layer_indices(weights, "spatial_blocks.")),
        "num_heads": width // (2 * len(weights["rope.freqs"])),
        "mlp_ratio": infer_mlp_ratio(mlp_width, width),
        "caption_channels": caption_channels,
        "model_max_length": max_length,
        "qk_norm": "spatial_blocks.0.attn.q_norm.weight" in weights,
        "pred_sigma": len(weights["final_layer.linear.weight"]) == 2 * channels * math.prod(patch),
    }


def infer_config(loaded: ExternalCheckpoint) -> STDiTConfig:
    """Infer the config from the weights' shapes, and take the rest from config.json. The two must agree."""
    config = infer_config_fields(loaded.weights)
    if loaded.config.get("skip_y_embedder"):
        raise InputError(
            "its config.json has skip_y_embedder, for captions that are already projected: not supported"
        )
    for name in (field.name for field in fields(STDiTConfig)):
        value: Any = loaded.config.get(name)
        if value is None:
            continue
        if isinstance(value, list):
            value = tuple(value)
        if name in ("model_max_length", "input_sq_size", "class_dropout_prob"):  # config.json decides these
            if not (type(value) in (int, float) and 0 <= value <= 65536):
                raise InputError(f"its config.json gives {name} as {value!r}")
            config[name] = value
        elif name in config and name != "mlp_ratio" and config[name] != value:
            raise InputError(
                f"its config.json gives {name} as {value!r}, but the weights have {config[name]}"
            )
    return STDiTConfig(**config)


def read_open_sora(loaded: ExternalCheckpoint, name: str) -> Checkpoint:
    """Convert released weights to the form of our model.pt."""
    with config_inference_errors(name, "STDiT3", loaded.weights):
        model_config = infer_config(loaded)
        weights = {key: value for key, value in loaded.weights.items() if not key.startswith("pos_embed")}
        # Cut the null caption to model_max_length, or extend it by repeating its last row.
        null_caption = weights["y_embedder.y_embedding"]
        rows = torch.arange(model_config.model_max_length).clamp(max=len(null_caption) - 1)
        weights["y_embedder.y_embedding"] = null_caption[rows]
    config = {
        "preset": "xl",
        "model": asdict(model_config),
        "rflow": {},  # the defaults are the released recipe
        "vae": {"source": VAE},
        "text": {"source": TEXT_ENCODER},
        "sampling": SAMPLING,
        "frame_masks": True,
    }
    return {"task": "dit", "config": config, "model": weights}
