"""Inputs for the command with which a trainer ends, so that its model can be tried at once."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from data.buckets import Size
from data.formats.writer import write_clip
from data.loader import Dataset
from data.previews import preview_videos
from models.runtime.console import warn_on_failure
from models.vae.base import to_frames


def write_example_frame(out: Path, dataset: Dataset) -> Path:
    """The first frame of a validation clip, for a model that animates one."""
    path = out / "examples" / "frame.png"
    if dist.get_rank() == 0:
        with warn_on_failure("writing an example"):
            [video] = preview_videos(dataset, 1, torch.device("cpu"))
            write_clip(path, to_frames(video[None, :, :1])[0], fps=1)
    return path


def write_example_pair(out: Path, dataset: Any, size: Size) -> list[object]:
    """A validation pair's photo and target pose. Returns the flags of sample.py that name them."""
    photo_path, pose_path = out / "examples" / "photo.png", out / "examples" / "pose.json"
    if dist.get_rank() == 0:
        with warn_on_failure("writing an example"):
            photo, joints = dataset.example(size)
            write_clip(photo_path, photo[None], fps=1)
            is_seen = np.isfinite(joints).all(1, keepdims=True)
            xy = np.where(is_seen, joints * size[::-1], 0)
            points = np.hstack([xy, is_seen])  # OpenPose's x, y and confidence
            pose_path.write_text(json.dumps({"people": [{"pose_keypoints_2d": points.ravel().tolist()}]}))
    return ["--image", photo_path, "--pose", pose_path]


def data_flags(args: argparse.Namespace) -> list[str]:
    """The flags with which another script reads this run's validation data, or else its training data."""
    values = {"data": args.val_data or args.data, "root": args.root, "caption-column": args.caption_column}
    words = [f"--{name}={value}" for name, value in values.items() if value]
    return [*words, "--frame-folders"] if args.frame_folders else words
