"""The command with which each trainer ends, and its input files, so that the model can be tried at once."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from data.dataset import Dataset
from data.episodes import HORIZON
from data.formats.writer import write_clip
from data.previews import preview_videos, single_specs
from models.dit_config import DiTConfig
from models.forks import network_flags
from models.runtime.config import Size
from models.runtime.console import warn_on_failure
from models.vae.base import to_frames

Command = list[object]  # a script and its flags


def _sample(out: Path, network: type | None) -> Command:
    return ["sample.py", f"--ckpt={out}", *network_flags(network)]


def _prompt(caption: str) -> str:
    """A caption is only text, so it loses what sample.py would read as loops or as references."""
    return "--prompt=" + re.sub(
        r'^(\|0\|)+|\{ ?"(reference_path|mask_strategy)".*', "", " ".join(caption.split())
    )


def sample_dit(
    out: Path, config: DiTConfig, prompts: list[str], dataset: Dataset, network: type | None
) -> Command:
    """Show a prompt, else roll out the start of a validation episode."""
    if config.takes_text_alone:
        return [*_sample(out, network), _prompt(prompts[0])]
    row = 0 if config.actions else single_specs(dataset, 1)[0].rows[0]  # whose first frame is written
    prompt = [_prompt(dataset.caption(row))] if dataset.caption(row) else []
    if not config.actions:
        return [*sample_frame(out, dataset, network), *prompt]
    image, actions = out / "examples" / "frame.png", out / "examples" / "actions.npy"
    if dist.get_rank() == 0:
        with warn_on_failure("writing an example"):
            length = min(dataset.sizes[0, 0], 1 + HORIZON)
            sample = dataset.pixels.window(0, (length, *config.sampling.size), start=0)
            write_clip(image, sample["video"][:, :1].permute(1, 2, 3, 0).numpy(), fps=1)
            np.save(actions, np.pad(sample["actions"], ((config.actions.first_row, 0), (0, 0))))
    return [*_sample(out, network), f"--image={image}", f"--actions={actions}", *prompt]


def sample_frame(out: Path, dataset: Dataset, network: type | None) -> Command:
    """Animate the first frame of a validation clip."""
    path = out / "examples" / "frame.png"
    if dist.get_rank() == 0:
        with warn_on_failure("writing an example"):
            [video] = preview_videos(dataset, 1, torch.device("cpu"))
            write_clip(path, to_frames(video[None, :, :1])[0], fps=1)
    return [*_sample(out, network), f"--image={path}"]


def sample_pair(out: Path, dataset: Any, size: Size, network: type | None) -> Command:
    """Draw a validation pair's photo in its target pose."""
    photo_path, pose_path = out / "examples" / "photo.png", out / "examples" / "pose.json"
    if dist.get_rank() == 0:
        with warn_on_failure("writing an example"):
            photo, joints = dataset.example(size)
            write_clip(photo_path, photo[None], fps=1)
            is_seen = np.isfinite(joints).all(1, keepdims=True)
            xy = np.where(is_seen, joints * size[::-1], 0)
            points = np.hstack([xy, is_seen])  # OpenPose's x, y and confidence
            pose_path.write_text(json.dumps({"people": [{"pose_keypoints_2d": points.ravel().tolist()}]}))
    return [*_sample(out, network), f"--image={photo_path}", f"--pose={pose_path}"]


def evaluate_vae(out: Path, data: Path | None) -> Command:
    """eval_vae.py reads the data as the run did."""
    return ["eval_vae.py", f"--vae={out}", *([f"--data={data}"] if data else [])]
