"""The sizes of the pose model, each with its recipe."""

import re
from dataclasses import asdict
from typing import Any

from models.pose_unet import PoseConfig, PoseSampling
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.pretrained import ExternalCheckpoint, config_inference_errors, layer_indices
from models.runtime.weights import StateDict

# fmt: off
TINY: dict[str, Any] = dict(
    model=dict(model_channels=32, embed_channels=128, channel_mult=(1, 1), num_res_blocks=1, attention_levels=(0, 1),
               dropout=0.0),
    # The released map's radius and distances are for 256 pixels, and say too little at 32.
    pose_map=dict(radius=1, distance_scale=8.0), prediction="v",
    sampling=dict(steps=10, guidance=1.5, clip=True), adam=dict(betas=(0.9, 0.99)),
    flags=dict(size=(32, 32), steps=1200, batch_size=4, lr=2e-3, warmup_steps=100, ema_decay=0.99, workers=1),
)
SMALL: dict[str, Any] = TINY | dict(
    model=TINY["model"] | dict(model_channels=64, embed_channels=256, channel_mult=(1, 2, 2, 4),
                               attention_levels=(2, 3)),
    pose_map=dict(radius=2, distance_scale=2.0), sampling=dict(steps=25, guidance=2.0, clip=True),
    flags=TINY["flags"] | dict(size=(128, 96), steps=100_000, batch_size=8, lr=2e-4, warmup_steps=1000, ema_decay=0.999,
                               workers=4),
)
BASE: dict[str, Any] = dict(  # PIDM as released: photos squashed to a square
    model={}, pose_map=dict(radius=4, distance_scale=1.0), prediction="noise", sampling={},
    adam=dict(betas=(0.9, 0.999)),
    flags=dict(size=(256, 256), epochs=300, batch_size=4, lr=2e-5, warmup_steps=5000, decay_steps=0, ema_decay=0.9999,
               workers=8),
)
NPU = BASE | dict(model=dict(dropout=0.0), flags=BASE["flags"] | dict(size=(256, 192), epochs=100, batch_size=8))
PRESETS: dict[str, dict[str, Any]] = {"tiny": TINY, "small": SMALL, "base": BASE, "npu": NPU}
# fmt: on


# The pose model from any file. A PIDM checkpoint comes back in the form of our model.pt.


UNUSED_KEYS = re.compile(r"\.(cond_emb_layers|qkv|proj_out1)\.|^encoder\.(time_embed\.|.*\.emb_layers\.)")


def infer_config(weights: StateDict) -> PoseConfig:
    embed, channels = weights["time_embed.time_embed.0.weight"].shape
    count = len(layer_indices(weights, "input_blocks."))
    doubling = layer_indices(
        weights, "output_blocks.", "1.in_layers"
    )  # the first of them ends the deepest level
    per_level = min(doubling, default=count - 1) + 1
    widths = [
        len(weights[f"input_blocks.{index}.0.in_layers.2.weight"]) for index in range(1, count, per_level)
    ]
    return PoseConfig(
        weights["input_blocks.0.0.weight"].shape[1],
        len(weights["out.2.weight"]),
        channels,
        embed,
        tuple(width // channels for width in widths),
        per_level - 1,
        tuple(index // per_level for index in layer_indices(weights, "input_blocks.", "1.to_q")),
    )


def read_pose(loaded: Checkpoint | ExternalCheckpoint, name: str) -> Checkpoint:
    if not isinstance(loaded, ExternalCheckpoint):
        check_task(loaded, "pose", name)
        return loaded
    weights = {key: value for key, value in loaded.weights.items() if not UNUSED_KEYS.search(key)}
    with config_inference_errors(name, "PIDM model", weights):
        settings = infer_config(weights)
    config = {
        "preset": "base",
        "model": asdict(settings),
        "prediction": "noise",
        "pose_map": {"radius": 4, "distance_scale": 1.0},
        "sampling": asdict(PoseSampling()) | {"size": (256, 256)},
    }
    return {"task": "pose", "config": config, "model": weights}
