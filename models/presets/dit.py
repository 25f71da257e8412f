"""The sizes of the text-to-video model, each with a recipe that suits it."""

import math
from dataclasses import asdict, fields, replace
from typing import Any

import torch

from models.diffusion import Objective, RectifiedFlow, make_objective
from models.presets.vae import autoencoder_from_checkpoint, load_autoencoder
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.console import InputError, print0
from models.runtime.pretrained import (
    ExternalCheckpoint,
    config_inference_errors,
    infer_mlp_ratio,
    layer_indices,
)
from models.runtime.weights import StateDict
from models.stdit import STDiTConfig
from models.text_encoder import T5Encoder, TextEncoder, WordEncoder
from models.vae.base import Autoencoder

OPEN_SORA_VAE, OPEN_SORA_TEXT_ENCODER = "hpcai-tech/OpenSora-VAE-v1.2", "DeepFloyd/t5-v1_1-xxl"
OPEN_SORA_SAMPLING = {
    "size": (240, 426),
    "frames": 51,
    "fps": 24.0,
    "steps": 30,
    "guidance": 7.0,
    "aes": 6.5,
    "clean": True,
}

# fmt: off
TINY: dict[str, Any] = dict(
    model=dict(hidden_size=64, depth=2, num_heads=4, patch_size=(1, 1, 1), caption_channels=64, pred_sigma=False,
               frame_embedding=True),
    vae=dict(source="patch"), text=dict(source="words", normalize=True),
    rflow=dict(use_timestep_transform=False, shift=4.0), iddpm=dict(guided_channels=None, schedule="cosine", clip=4.0),
    sampling=dict(steps=20, guidance=3.0), adam=dict(betas=(0.9, 0.99), eps=1e-8),
    frozen=["fps_embedder"],  # with few clips, the frame rate would give a clip away and the caption go unread
    flags=dict(size=(32, 32), frames=8, steps=3600, batch_size=8, lr=2e-3, warmup_steps=100, workers=0),
)
DEMO: dict[str, Any] = TINY | dict(  # for the autoencoder of train_vae.py --preset demo, with one token for each frame
    vae=dict(source="runs/demo-vae"),
    rflow=dict(use_timestep_transform=False, shift=0.8), sampling=dict(steps=20, guidance=1.5),
    flags=TINY["flags"] | dict(steps=2400, batch_size=32, lr=5e-3, decay_steps=1200),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | dict(hidden_size=384, depth=6, num_heads=6, patch_size=(1, 2, 2), caption_channels=512),
    sampling=dict(steps=30, guidance=4.0), frozen=[],
    flags=dict(size=(128, 128), frames=16, steps=50_000, batch_size=16, lr=3e-4, warmup_steps=1000, workers=4),
)
BASE = SMALL | dict(
    model=SMALL["model"] | dict(hidden_size=768, depth=12, num_heads=12, caption_channels=768),
    flags=SMALL["flags"] | dict(size=(256, 256), steps=200_000, batch_size=4, lr=2e-4),
)
XL: dict[str, Any] = dict(  # Open-Sora 1.2's last stage
    model={}, vae=dict(source=OPEN_SORA_VAE), text=dict(source=OPEN_SORA_TEXT_ENCODER, normalize=False),
    rflow={}, iddpm={}, sampling=dict(steps=30, guidance=7.0), adam=dict(betas=(0.9, 0.999), eps=1e-15),
    frozen=["y_embedder"],
    flags=dict(size=(256, 256), frames=51, steps=30_000, batch_size=1, lr=1e-4, warmup_steps=1000, workers=8,
               decay_steps=0, grad_checkpoint=True,
               masks="random=0.01,interpolate=0.002,quarter_random=0.002,quarter_head=0.002,quarter_tail=0.002,"
                     "quarter_head_tail=0.002,image_head=0.22,image_tail=0.005,image_head_tail=0.005"),
)
PRESETS = {"tiny": TINY, "demo": DEMO, "small": SMALL, "base": BASE, "xl": XL}
# fmt: on


# A text-to-video model's parts. A flag outranks what the starting weights bring, and they outrank the preset.


def choose_autoencoder(
    override: str | None, ckpt: Checkpoint | None, preset: dict[str, Any]
) -> Autoencoder | None:
    """None asks for a new patch autoencoder, fitted to the data."""
    if ckpt:
        return autoencoder_from_checkpoint(
            ckpt, None if override == "patch" and "vae" in ckpt else override
        )
    name = override or preset["vae"]["source"]
    return None if name == "patch" else load_autoencoder(name)


def choose_objective(override: str | None, ckpt: Checkpoint | None, preset: dict[str, Any]) -> Objective:
    if ckpt and override in (None, ckpt["config"]["objective"]["kind"]):
        return make_objective(**ckpt["config"]["objective"])
    return make_objective(override or "rflow", **preset[override or "rflow"])


def choose_model_config(
    ckpt: Checkpoint | None,
    preset: dict[str, Any],
    vae: Autoencoder,
    text_encoder: TextEncoder,
    objective: Objective,
) -> STDiTConfig:
    """A new model takes its widths from the encoders."""
    settings, variance = (
        STDiTConfig(**(ckpt["config"] if ckpt else preset)["model"]),
        objective.kind == "iddpm",
    )
    if ckpt and variance and not settings.pred_sigma:
        raise InputError(
            "--objective iddpm needs a model that predicts a variance, and these weights do not"
        )
    widths = replace(settings, in_channels=vae.channels, caption_channels=text_encoder.width)
    return settings if ckpt else replace(widths, pred_sigma=settings.pred_sigma or variance)


def choose_text_encoder(config: dict[str, Any], override: str | None) -> TextEncoder:
    """The encoder that a model's config names, or the one that --text-encoder does. It is not loaded yet."""
    name, model = override or config["text"]["source"], STDiTConfig(**config["model"])
    if name == "words":
        return WordEncoder(model.caption_channels, model.model_max_length)
    return T5Encoder(name, model.model_max_length, config["text"]["normalize"])


def load_text_encoder(
    encoder: TextEncoder, precision: str, ckpt: Checkpoint | None, override: str | None
) -> None:
    """Load it, and check it against the trained model that it is for."""
    encoder.load(precision)
    if not ckpt:
        return
    if encoder.width != (width := ckpt["config"]["model"]["caption_channels"]):
        raise InputError(
            f"--text-encoder {encoder.source} has {encoder.width} channels, but the model takes {width}"
        )
    if ckpt["config"]["text"].get("fingerprint") not in (None, encoder.fingerprint):
        if not override:
            raise InputError(
                f"the text encoder {encoder.source} has changed since training: give --text-encoder"
            )
        print0(f"--text-encoder {override} is not the one that this model was trained with")


# STDiT3 from any file. An Open-Sora 1.2 checkpoint comes back in the form of our model.pt, with its recipe.


def infer_config_fields(weights: StateDict) -> dict[str, Any]:
    """Every setting that shapes tell."""
    width, channels, *patch = weights["x_embedder.proj.weight"].shape
    length, caption_channels = weights["y_embedder.y_embedding"].shape
    hidden = len(weights["spatial_blocks.0.mlp.fc1.weight"])
    return {
        "in_channels": channels,
        "patch_size": tuple(patch),
        "hidden_size": width,
        "depth": len(layer_indices(weights, "spatial_blocks.")),
        "num_heads": width // (2 * len(weights["rope.freqs"])),
        "mlp_ratio": infer_mlp_ratio(hidden, width),
        "caption_channels": caption_channels,
        "model_max_length": length,
        "qk_norm": "spatial_blocks.0.attn.q_norm.weight" in weights,
        "pred_sigma": len(weights["final_layer.linear.weight"]) == 2 * channels * math.prod(patch),
    }


def infer_config(loaded: ExternalCheckpoint) -> STDiTConfig:
    """The shapes, and config.json for the rest. Where both speak they must agree."""
    shapes = infer_config_fields(loaded.weights)
    stated = {
        f.name: loaded.config[f.name] for f in fields(STDiTConfig) if loaded.config.get(f.name) is not None
    }
    stated = {name: tuple(value) if isinstance(value, list) else value for name, value in stated.items()}
    if loaded.config.get("skip_y_embedder"):
        raise InputError(
            "its config.json has skip_y_embedder, for captions that are already projected: not supported"
        )
    free = {
        name: stated[name]
        for name in stated.keys() & {"model_max_length", "input_sq_size", "class_dropout_prob"}
    }
    for name, value in stated.items():
        if name in free and not (type(value) in (int, float) and 0 <= value <= 65536):
            raise InputError(f"its config.json gives {name} as {value!r}")
        if name in shapes.keys() - {"model_max_length", "mlp_ratio"} and shapes[name] != value:
            raise InputError(
                f"its config.json gives {name} as {value!r}, but the weights have {shapes[name]}"
            )
    return STDiTConfig(**shapes | free)


def read_dit(loaded: Checkpoint | ExternalCheckpoint, name: str) -> Checkpoint:
    if not isinstance(loaded, ExternalCheckpoint):
        check_task(loaded, "dit", name)
        return loaded
    with config_inference_errors(name, "STDiT3", loaded.weights):
        settings = infer_config(loaded)
        weights = {key: value for key, value in loaded.weights.items() if not key.startswith("pos_embed")}
        null = weights["y_embedder.y_embedding"]  # cut to the caption length, or extended by its last row
        weights["y_embedder.y_embedding"] = null[
            torch.arange(settings.model_max_length).clamp(max=len(null) - 1)
        ]
    config = {
        "preset": "xl",
        "model": asdict(settings),
        "objective": {"kind": "rflow", **asdict(RectifiedFlow())},
        "vae": {"source": OPEN_SORA_VAE},
        "text": {"source": OPEN_SORA_TEXT_ENCODER, "normalize": False},
        "sampling": OPEN_SORA_SAMPLING | {"masks": True, "built_in": False},
    }
    return {"task": "dit", "config": config, "model": weights}
