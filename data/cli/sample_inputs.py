"""The inputs of sample.py: prompts, mask strategies, reference clips, conditioning frames and pose maps."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data.formats.actions import check_actions, read_actions
from data.formats.images import STILL_SUFFIXES
from data.formats.media import Resize, probe, read_array, read_window
from data.formats.parsers import MAX_CAPTION
from data.formats.paths import find_path
from data.keypoints import Frame, read_keypoints
from models.conditioning import Paste, parse_mask_strategy
from models.dit_config import DiTConfig
from models.frames_to_video import FramesToVideo
from models.pose_map import PoseMap
from models.prompts import prompt_for_loop
from models.runtime.config import Size
from models.runtime.console import InputError, require
from models.vae.base import to_video

MAX_REFERENCE_PIXELS = 1 << 28  # over all frames, at the size being generated: 2,600 frames of 240p
_MAX_FILE_NAME = 255  # asking the file system about a longer name raises OSError


class Request(NamedTuple):
    """One video to generate. `pastes` is its parsed mask strategy: which reference frames go where."""

    prompt: str
    references: list[Path]
    pastes: list[Paste]


def broadcast_flag(values: Sequence[str], count: int, flag: str) -> list[str]:
    """One value for each of `count` samples, from a flag that has none, one for all, or one for each."""
    values = values or [""]
    if len(values) not in (1, count):
        raise InputError(
            f"{flag} has {len(values)} values for {count} sample(s): give one for all, or one for each"
        )
    return list(values) * (count // len(values))


def make_requests(
    prompts: list[str], references: Sequence[str], strategies: Sequence[str], loops: int
) -> list[Request]:
    """As in Open-Sora, a prompt may end in {"reference_path": "a.png;b.png", "mask_strategy": "0"}."""
    references = broadcast_flag(references, len(prompts), "--reference-path")
    strategies = broadcast_flag(strategies, len(prompts), "--mask-strategy")
    requests = []
    for prompt, reference, strategy in zip(prompts, references, strategies, strict=True):
        if len(prompt) > MAX_CAPTION:
            raise InputError(f"a prompt is longer than the limit of {MAX_CAPTION:,} characters")
        if trailing_json := re.search(r'\{\s*"(reference_path|mask_strategy)".*', prompt):
            try:
                overrides = json.loads(trailing_json[0])
            except (ValueError, RecursionError) as error:
                message = f"the JSON that ends the prompt {prompt[:60]!r} is not valid: {error}"
                raise InputError(message) from None
            prompt = prompt[: trailing_json.start()].strip()
            reference = str(overrides.get("reference_path", reference))
            strategy = str(overrides.get("mask_strategy", strategy))
        # A semicolon separates references, unless it is part of the name of an existing file.
        names = [reference] if Path(reference[:_MAX_FILE_NAME]).is_file() else reference.split(";")
        files = [Path(name) for name in names if name]
        if missing := [file for file in files if not file.exists()]:
            raise InputError(f"the reference {missing[0]}: no such file")
        if len(files) > 1 and not strategy:
            raise InputError(
                "several references need a --mask-strategy, such as '0;0,1,0,-1,1' to join two images"
            )
        prompt_for_loop(prompt, 0)  # report bad loop syntax now, not after the model has loaded
        if files and not strategy:
            strategy = "0"  # a single reference starts the video
        requests.append(Request(prompt, files, parse_mask_strategy(strategy, len(files), loops)))
    return requests


def read_reference(path: Path, size: Size) -> Tensor:
    """All frames of a file as uint8 (1, 3, T, H, W), resized and cropped as in training."""
    info = probe(path)
    if info.frames * size[0] * size[1] > MAX_REFERENCE_PIXELS:
        limit = MAX_REFERENCE_PIXELS // (size[0] * size[1])
        raise InputError(
            f"the reference {path} has {info.frames:,} frames; the limit at this size is {limit:,}"
        )
    return torch.from_numpy(read_window(path, info, range(info.frames), size)).permute(3, 0, 1, 2)[None]


def read_cond_frames(path: Path, size: Size, frames: int, resize: Resize) -> Tensor:
    """Conditioning frames as uint8 (1, 3, frames, H, W): the file's first if `frames` is 1, else its last.

    A file that is too short is padded at the front with copies of its first frame.
    """
    info = probe(path)
    indices = [max(i, 0) for i in range(info.frames - frames, info.frames)] if frames > 1 else [0]
    return torch.from_numpy(read_window(path, info, indices, size, resize)).permute(3, 0, 1, 2)[None]


def read_given_frames(path: Path, pipe: FramesToVideo) -> Tensor:
    return read_cond_frames(
        path, pipe.size, pipe.given_frames, Resize(stretch=pipe.config.sampling.stretch)
    )


def read_first_frame(image: Path | np.ndarray, size: Size) -> np.ndarray:
    """A file's first frame or a picture, as uint8 (1, H, W, 3)."""
    if isinstance(image, Path):
        return read_window(image, probe(image), [0], size)
    is_picture = image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] == 3
    require(is_picture, f"an image must be uint8 (H, W, 3), not {image.dtype} {image.shape}")
    return Resize()(Image.fromarray(image), size, still=False)[None]


def read_timeline(actions: Path | np.ndarray, config: DiTConfig) -> tuple[np.ndarray, np.ndarray]:
    """The actions and the frame numbers that `rollout` takes, from a file or its content."""
    if not config.actions:
        raise InputError("this model takes no actions: train one with --preset world or --use-actions")
    rows = read_actions(actions) if isinstance(actions, Path) else actions
    check_actions(rows, actions if isinstance(actions, Path) else "actions")
    return config.actions.timeline(rows)


def read_images(paths: list[Path], size: Size, device: torch.device) -> Tensor:
    """(B, 3, H, W) in [-1, 1], stretched to the size as in training."""
    clips = [read_cond_frames(path, size, 1, Resize(stretch=True)) for path in paths]
    return to_video(torch.cat([clip[:, :, 0] for clip in clips]), device)


def read_pose_map(
    path: Path, frame: Frame | None, photo: Path, size: Size, pose_map: PoseMap, encoding: str | None = None
) -> Tensor:
    """A pose map (20, H, W) in [0, 1], drawn from a keypoints file or loaded from .npy.

    `frame` is --pose-frame. Pixels whose frame neither it nor the file states are those of the photo beside
    the keypoints file, else of DeepFashion's frame if the file is in that dataset, else of `photo`.
    """
    if path.suffix == ".npy":  # a ready-made map, as in PIDM's demo
        array = read_array(path)
        shape = (*size, 20)
        if array.shape != shape:
            message = f"{path} has the shape {array.shape}, but a pose map of this --size has {shape}"
            raise InputError(message)
        scale = 255 if array.dtype == np.uint8 else 1
        return torch.from_numpy(np.array(array, np.float32)).permute(2, 0, 1) / scale

    stem = path.stem.removesuffix("_keypoints")
    candidates = (find_path(path.with_name(stem + suffix)) for suffix in sorted(STILL_SUFFIXES))
    own_photos = [candidate for candidate in candidates if candidate.is_file()]
    in_deepfashion = any(
        parent.name == "pose" and find_path(parent.with_name("train_pairs.txt")).exists()
        for parent in path.absolute().parents
    )
    image_size = None
    if own_photos or not in_deepfashion:
        info = probe(own_photos[0] if own_photos else photo)
        image_size = (info.height, info.width)
    joints = read_keypoints(path, image_size, frame, encoding) * size[::-1]  # (18, 2) as x, y in pixels
    return torch.from_numpy(pose_map(joints, size)) / 255
