"""The pose model from any file. A PIDM checkpoint comes back in the form of our model.pt."""

import re
from dataclasses import asdict

from models.checkpoint import Saved
from models.pose_diffusion import PoseSampling
from models.pose_unet import PoseConfig
from models.pretrained import Foreign, indices, inferring
from models.resume import check_task
from models.weights import Weights

UNUSED = re.compile(r"\.(cond_emb_layers|qkv|proj_out1)\.|^encoder\.(time_embed\.|.*\.emb_layers\.)")


def inferred(weights: Weights) -> PoseConfig:
    embed, channels = weights["time_embed.time_embed.0.weight"].shape
    count = len(indices(weights, "input_blocks."))
    doubling = indices(weights, "output_blocks.", "1.in_layers")  # the first of them ends the deepest level
    per_level = min(doubling, default=count - 1) + 1
    widths = [len(weights[f"input_blocks.{index}.0.in_layers.2.weight"]) for index in range(1, count, per_level)]
    return PoseConfig(
        weights["input_blocks.0.0.weight"].shape[1],
        len(weights["out.2.weight"]),
        channels,
        embed,
        tuple(width // channels for width in widths),
        per_level - 1,
        tuple(index // per_level for index in indices(weights, "input_blocks.", "1.to_q")),
    )


def read_pose(found: Saved | Foreign, name: str) -> Saved:
    if not isinstance(found, Foreign):
        check_task(found, "pose", name)
        return found
    weights = {key: value for key, value in found.weights.items() if not UNUSED.search(key)}
    with inferring(name, "PIDM model", weights):
        settings = inferred(weights)
    config = {
        "preset": "base",
        "model": asdict(settings),
        "prediction": "noise",
        "pose_map": {"radius": 4, "distance_scale": 1.0},
        "sampling": asdict(PoseSampling()) | {"size": (256, 256)},
    }
    return {"task": "pose", "config": config, "model": weights}
