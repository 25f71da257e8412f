"""The files that sample.py is given, as tensors: reference clips, first frames, photos and poses."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data import flags
from data.buckets import Size
from data.keypoints import read_keypoints
from data.manifest import locate
from data.media import Resize, blaming, probe, read_window
from data.pictures import STILL_SUFFIXES
from data.pose_map import PoseMap
from models.messages import InputError

MAX_REFERENCE_PIXELS = 1 << 28  # over all frames, at the size being made: 2,600 frames of 240p


def read_reference(path: Path, size: Size) -> Tensor:
    """uint8 (1, 3, T, H, W): all frames, resized and cropped as in training."""
    known = probe(path)
    if known.frames * size[0] * size[1] > MAX_REFERENCE_PIXELS:
        limit = MAX_REFERENCE_PIXELS // (size[0] * size[1])
        raise InputError(f"the reference {path} has {known.frames:,} frames; the limit at this size is {limit:,}")
    return torch.from_numpy(read_window(path, known, range(known.frames), size)).permute(3, 0, 1, 2)[None]


def read_given(path: Path, size: Size, frames: int, resize: Resize) -> Tensor:
    """uint8 (1, 3, frames, H, W): a file's first frame, or its last few, of which the first repeats if it is short."""
    known = probe(path)
    numbers = [max(number, 0) for number in range(known.frames - frames, known.frames)] if frames > 1 else [0]
    return torch.from_numpy(read_window(path, known, numbers, size, resize)).permute(3, 0, 1, 2)[None]


def read_pose_map(path: Path, frame: str | None, photo: Path, size: Size, pose_map: PoseMap) -> Tensor:
    """(20, H, W) in [0, 1]. Keypoints refer to `frame`, or else to their own photo, DeepFashion's frame, or `photo`."""
    if path.suffix == ".npy":  # ready-made, as the original's demo has them
        with blaming(path):
            ready = np.load(path, mmap_mode="r", allow_pickle=False)
        if ready.shape != (*size, 20):
            raise InputError(f"{path} has the shape {ready.shape}, but a pose map of this --size has {(*size, 20)}")
        return torch.from_numpy(np.array(ready, np.float32)).permute(2, 0, 1) / (255 if ready.dtype == np.uint8 else 1)
    stem = path.stem.removesuffix("_keypoints")
    own = [found for suffix in sorted(STILL_SUFFIXES) if (found := locate(path.with_name(stem + suffix))).is_file()]
    fashion = any(
        above.name == "pose" and locate(above.with_name("train_pairs.txt")).exists()
        for above in path.absolute().parents
    )
    if frame == "deepfashion" or (fashion and not frame and not own):
        refers_to = None
    elif frame:
        try:
            refers_to = flags.size(frame)
        except argparse.ArgumentTypeError as error:
            raise InputError(f"--pose-frame: {error}, nor deepfashion") from None
    else:
        known = probe(own[0] if own else photo)
        refers_to = (known.height, known.width)
    return torch.from_numpy(pose_map(read_keypoints(path, refers_to) * size[::-1], size)) / 255
