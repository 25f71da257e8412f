"""The pose UNet's presets (model size and training recipe), and loading PIDM's checkpoints."""

import re
from dataclasses import asdict
from typing import Any

from models.pose_unet import PoseConfig, PoseSampling
from models.presets.settings import apply_settings, require
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.pretrained import ExternalCheckpoint, config_inference_errors, layer_indices
from models.runtime.weights import StateDict

# fmt: off
TINY: dict[str, Any] = dict(
    model=dict(model_channels=32, embed_channels=128, channel_mult=(1, 1), num_res_blocks=1,
               attention_levels=(0, 1), dropout=0.0),
    # The released pose map's radius and distances are made for 256 pixels, and say too little at 32.
    pose_map=dict(radius=1, distance_scale=8.0),
    prediction="v",
    sampling=dict(steps=10, guidance=1.5, clip=True),
    adam=dict(betas=(0.9, 0.99)),
    flags=dict(size=(32, 32), steps=1200, batch_size=4, lr=2e-3, warmup_steps=100, ema_decay=0.99,
               workers=1),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | dict(model_channels=64, embed_channels=256, channel_mult=(1, 2, 2, 4),
                               attention_levels=(2, 3)),
    pose_map=dict(radius=2, distance_scale=2.0),
    sampling=dict(steps=25, guidance=2.0, clip=True),
    flags=TINY["flags"] | dict(size=(128, 96), steps=100_000, batch_size=8, lr=2e-4, warmup_steps=1000,
                               ema_decay=0.999, workers=4),
)
# PIDM as released, with photos squashed to a square.
BASE: dict[str, Any] = dict(
    model={},
    pose_map=dict(radius=4, distance_scale=1.0),
    prediction="noise",
    sampling={},
    adam=dict(betas=(0.9, 0.999)),
    flags=dict(size=(256, 256), epochs=300, batch_size=4, lr=2e-5, warmup_steps=5000, decay_steps=0,
               ema_decay=0.9999, workers=8),
)
# fmt: on
# For the command line of PIDM's port to Ascend NPUs.
NPU = BASE | dict(
    model=dict(dropout=0.0), flags=BASE["flags"] | dict(size=(256, 192), epochs=100, batch_size=8)
)
PRESETS: dict[str, dict[str, Any]] = {"tiny": TINY, "small": SMALL, "base": BASE, "npu": NPU}

# Parameters that PIDM's checkpoints hold, but its forward pass never uses.
UNUSED_KEYS = re.compile(r"\.(cond_emb_layers|qkv|proj_out1)\.|^encoder\.(time_embed\.|.*\.emb_layers\.)")


def configure(
    preset: dict[str, Any], ckpt: Checkpoint | None, assignments: list[str], show: bool = False
) -> dict[str, Any]:
    """Apply --set to the preset, and to the checkpoint's config, which outranks it."""
    stored = {name: ckpt["config"][name] for name in ("model", "pose_map", "sampling")} if ckpt else {}
    fixed = {
        "prediction": "--prediction",
        "model.in_channels": "the task",
        "model.out_channels": "the task",
    }
    classes = {"model": PoseConfig, "sampling": PoseSampling}
    preset = apply_settings(preset, assignments, classes, stored, fixed, show)
    if assignments:
        model = PoseConfig(**preset["model"])
        require(model.model_channels % 32 == 0, "model.model_channels must be a multiple of GroupNorm's 32")
        require(
            min(model.channel_mult, default=0), "model.channel_mult needs a number above 0 for each level"
        )
        has_levels = max(model.attention_levels, default=0) < len(model.channel_mult)
        require(has_levels, "model.attention_levels must be below the length of model.channel_mult")
        require(model.dropout < 1, "model.dropout must be below 1")
        require(
            preset["sampling"].get("sampler", "ddim") in ("ddim", "ddpm"),
            "sampling.sampler is ddim or ddpm",
        )
    return preset


def infer_config(weights: StateDict) -> PoseConfig:
    embed_channels, model_channels = weights["time_embed.time_embed.0.weight"].shape
    num_blocks = len(layer_indices(weights, "input_blocks."))
    # The first output block that upsamples is the last one of the deepest level.
    upsampling_blocks = layer_indices(weights, "output_blocks.", "1.in_layers")
    blocks_per_level = min(upsampling_blocks, default=num_blocks - 1) + 1
    first_res_blocks = range(1, num_blocks, blocks_per_level)
    widths = [len(weights[f"input_blocks.{index}.0.in_layers.2.weight"]) for index in first_res_blocks]
    attention_blocks = layer_indices(weights, "input_blocks.", "1.to_q")
    return PoseConfig(
        in_channels=weights["input_blocks.0.0.weight"].shape[1],
        out_channels=len(weights["out.2.weight"]),
        model_channels=model_channels,
        embed_channels=embed_channels,
        channel_mult=tuple(width // model_channels for width in widths),
        num_res_blocks=blocks_per_level - 1,
        attention_levels=tuple(index // blocks_per_level for index in attention_blocks),
    )


def read_pose(loaded: Checkpoint | ExternalCheckpoint, name: str) -> Checkpoint:
    """Check one of our checkpoints, or convert one of PIDM's to the form of our model.pt."""
    if not isinstance(loaded, ExternalCheckpoint):
        check_task(loaded, "pose", name)
        return loaded
    weights = {key: value for key, value in loaded.weights.items() if not UNUSED_KEYS.search(key)}
    with config_inference_errors(name, "PIDM model", weights):
        model_config = infer_config(weights)
    config = {
        "preset": "base",
        "model": asdict(model_config),
        "prediction": "noise",
        "pose_map": {"radius": 4, "distance_scale": 1.0},
        "sampling": asdict(PoseSampling()) | {"size": (256, 256)},
    }
    return {"task": "pose", "config": config, "model": weights}
