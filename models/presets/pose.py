"""The presets of train_pose.py, and reading PIDM's checkpoints.

"config" has the fields of PoseTransferConfig. "flags" has those of the script's Args.
"""

import re
from dataclasses import asdict

from models.pose_unet import PoseConfig
from models.runtime.checkpoint import Checkpoint, check_task
from models.runtime.config import Layer, merge
from models.runtime.pretrained import (
    ExternalCheckpoint,
    config_inference_errors,
    layer_indices,
    read_weights,
)
from models.runtime.weights import StateDict

# fmt: off
TINY: Layer = dict(
    config=dict(
        model=dict(model_channels=32, embed_channels=128, channel_mult=(1, 1), num_res_blocks=1,
                   attention_levels=(0, 1), dropout=0.0),
        # The released pose map's radius and distances are made for 256 pixels, and say too little at 32.
        pose_map=dict(radius=1, distance_scale=8.0),
        prediction="v",
        sampling=dict(steps=10, guidance=1.5, clip=True),
    ),
    flags=dict(size=(32, 32), steps=1200, batch_size=4, lr=2e-3, warmup_steps=100, decay_steps=400,
               ema_decay=0.99, workers=1, val_every=1000, sample_every=1000),
)
SMALL = merge(TINY, dict(
    config=dict(
        model=dict(model_channels=64, embed_channels=256, channel_mult=(1, 2, 2, 4), attention_levels=(2, 3)),
        pose_map=dict(radius=2, distance_scale=2.0),
        sampling=dict(steps=25, guidance=2.0),
    ),
    flags=dict(size=(128, 96), steps=100_000, batch_size=8, lr=2e-4, warmup_steps=1000, decay_steps=33_333,
               ema_decay=0.999, workers=4),
))
BASE: Layer = dict(  # PIDM as released, whose settings are the dataclasses' defaults
    config={},
    flags=dict(size=(256, 256), epochs=300, batch_size=4, lr=2e-5, warmup_steps=5000, ema_decay=0.9999,
               workers=8, val_every=1000, sample_every=1000, adam=dict(betas=(0.9, 0.999))),
)
NPU = merge(BASE, dict(  # for the command line of PIDM's port to Ascend NPUs
    config=dict(model=dict(dropout=0.0)),
    flags=dict(size=(256, 192), epochs=100, batch_size=8),
))
# fmt: on
PRESETS = {"tiny": TINY, "small": SMALL, "base": BASE, "npu": NPU}

# Parameters that PIDM's checkpoints hold, but its forward pass never uses.
UNUSED_KEYS = re.compile(r"\.(cond_emb_layers|qkv|proj_out1)\.|^encoder\.(time_embed\.|.*\.emb_layers\.)")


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


def read_pose(name: str, loaded: Checkpoint | ExternalCheckpoint | None = None) -> Checkpoint:
    """One of our checkpoints or of PIDM's, in the form of our model.pt. `loaded` is its content, if already read."""
    loaded = loaded or read_weights(name)
    if not isinstance(loaded, ExternalCheckpoint):
        check_task(loaded, "pose", name)
        return loaded | {"name": name}
    weights = {key: value for key, value in loaded.weights.items() if not UNUSED_KEYS.search(key)}
    with config_inference_errors(name, "PIDM model", weights):
        model_config = infer_config(weights)
    config = {"preset": "base", "model": asdict(model_config), "sampling": {"size": (256, 256)}}
    return {"task": "pose", "config": config, "model": weights, "name": name}
