"""What sample.py is asked for: prompts, each perhaps with reference files and a mask strategy."""

import argparse
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data.buckets import Size
from data.cli import flags
from data.formats.images import STILL_SUFFIXES
from data.formats.manifest import find_path
from data.formats.media import Resize, as_unreadable, probe, read_window
from data.formats.parsers import MAX_CAPTION, MAX_PROMPTS_BYTES, read_text
from data.keypoints import PoseMap, read_keypoints
from models.runtime.console import InputError
from models.text_to_video import Paste, parse_mask_strategy, prompt_for_loop


def read_prompts(path: Path) -> list[str]:
    """One a line. Blank lines do not count."""
    prompts = [line.strip() for line in read_text(path, MAX_PROMPTS_BYTES).split("\n") if line.strip()]
    if not prompts:
        raise InputError(f"--prompts {path} is empty: write one prompt a line")
    if max(map(len, prompts)) > MAX_CAPTION:
        raise InputError(f"--prompts {path} has a line longer than the limit of {MAX_CAPTION:,} characters")
    for prompt in prompts:
        prompt_for_loop(prompt, 0)  # a mistake in its loops shows now, and not at the first preview
    return prompts


class Request(NamedTuple):
    prompt: str
    references: list[Path]
    pastes: list[Paste]


def broadcast_flag(values: list[str] | None, count: int, flag: str) -> list[str]:
    if values and len(values) not in (1, count):
        raise InputError(
            f"{flag} has {len(values)} values for {count} sample(s): give one for all, or one for each"
        )
    return (values or [""]) * (count // len(values or [""]))


def make_requests(
    prompts: list[str], references: list[str] | None, strategies: list[str] | None, loops: int
) -> list[Request]:
    """As in Open-Sora, a prompt may end in {"reference_path": "a.png;b.png", "mask_strategy": "0"}."""
    requests, count = [], len(prompts)
    flags = (
        broadcast_flag(references, count, "--reference-path"),
        broadcast_flag(strategies, count, "--mask-strategy"),
    )
    for prompt, reference, strategy in zip(prompts, *flags, strict=True):
        if len(prompt) > MAX_CAPTION:
            raise InputError(f"a prompt is longer than the limit of {MAX_CAPTION:,} characters")
        if own := re.search(r'\{\s*"(reference_path|mask_strategy)".*', prompt):
            try:
                settings = json.loads(own[0])
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"the JSON that ends the prompt {prompt[:60]!r} is not valid: {error}"
                ) from None
            prompt = prompt[: own.start()].strip()
            reference = str(settings.get("reference_path", reference))
            strategy = str(settings.get("mask_strategy", strategy))
        names = (
            [reference] if Path(reference[:255]).is_file() else reference.split(";")
        )  # a name may hold a ";"
        files = [Path(name) for name in names if name]
        if absent := [file for file in files if not file.exists()]:
            raise InputError(f"the reference {absent[0]}: no such file")
        if len(files) > 1 and not strategy:
            raise InputError(
                "several references need a --mask-strategy, such as '0;0,1,0,-1,1' to join two images"
            )
        prompt_for_loop(prompt, 0)  # a mistake in its loops shows now, and not after the model has loaded
        requests.append(
            Request(prompt, files, parse_mask_strategy(strategy or "0" * len(files), len(files), loops))
        )
    return requests


# The files that sample.py is given, as tensors: reference clips, first frames, photos and poses.


MAX_REFERENCE_PIXELS = 1 << 28  # over all frames, at the size being made: 2,600 frames of 240p


def read_reference(path: Path, size: Size) -> Tensor:
    """uint8 (1, 3, T, H, W): all frames, resized and cropped as in training."""
    known = probe(path)
    if known.frames * size[0] * size[1] > MAX_REFERENCE_PIXELS:
        limit = MAX_REFERENCE_PIXELS // (size[0] * size[1])
        raise InputError(
            f"the reference {path} has {known.frames:,} frames; the limit at this size is {limit:,}"
        )
    return torch.from_numpy(read_window(path, known, range(known.frames), size)).permute(3, 0, 1, 2)[None]


def read_cond_frames(path: Path, size: Size, frames: int, resize: Resize) -> Tensor:
    """uint8 (1, 3, frames, H, W): a file's first frame, or its last few, of which the first repeats if it is short."""
    known = probe(path)
    numbers = (
        [max(number, 0) for number in range(known.frames - frames, known.frames)] if frames > 1 else [0]
    )
    return torch.from_numpy(read_window(path, known, numbers, size, resize)).permute(3, 0, 1, 2)[None]


def read_pose_map(path: Path, frame: str | None, photo: Path, size: Size, pose_map: PoseMap) -> Tensor:
    """(20, H, W) in [0, 1]. Keypoints refer to `frame`, or else to their own photo, DeepFashion's frame, or `photo`."""
    if path.suffix == ".npy":  # ready-made, as the original's demo has them
        with as_unreadable(path):
            ready = np.load(path, mmap_mode="r", allow_pickle=False)
        if ready.shape != (*size, 20):
            raise InputError(
                f"{path} has the shape {ready.shape}, but a pose map of this --size has {(*size, 20)}"
            )
        return torch.from_numpy(np.array(ready, np.float32)).permute(2, 0, 1) / (
            255 if ready.dtype == np.uint8 else 1
        )
    stem = path.stem.removesuffix("_keypoints")
    own = [
        found
        for suffix in sorted(STILL_SUFFIXES)
        if (found := find_path(path.with_name(stem + suffix))).is_file()
    ]
    fashion = any(
        above.name == "pose" and find_path(above.with_name("train_pairs.txt")).exists()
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
