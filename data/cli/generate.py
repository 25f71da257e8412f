"""Sampling from Python. Each function loads a model once, and returns a function that generates with it.

`name` is what sample.py's --ckpt takes. Results are uint8 (B, T, H, W, 3) on the CPU, and equal sample.py's.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.cli.flags import DeviceArgs
from data.cli.sample_inputs import (
    read_first_frame,
    read_given_frames,
    read_images,
    read_pose_map,
    read_timeline,
)
from models.dit_config import Sampling
from models.frames_to_video import FramesToVideo
from models.pose_transfer import PoseTransfer
from models.presets.dit import read_dit
from models.presets.mar import read_mar
from models.presets.pose import read_pose
from models.rollout import rollout
from models.runtime.config import Count, convert_field
from models.runtime.console import InputError, require
from models.runtime.distributed import autocast
from models.text_to_video import TextToVideo
from models.vae.base import check_size, to_frames, to_video

File = str | Path


def _device(name: str, precision: str) -> torch.device:
    """Both are checked as sample.py's flags are, but the device may have an index."""
    kind = str(name).partition(":")[0]
    DeviceArgs.of({"device": None if kind == "mps" else kind, "precision": precision})
    is_available = hasattr(torch, kind) and torch.get_device_module(kind).is_available()
    require(is_available, f"device {name}: torch {torch.__version__} finds no such device here; cpu works")
    return torch.device(name)


def _seed(seed: int) -> int:
    return convert_field("seed", Count, seed)


def _as_batch(value: Any, axes: int) -> list[Any]:
    """Paths or arrays, from one of them or a batch. A single array has at most this many axes."""
    if isinstance(value, File):
        return [Path(value)]
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], File):
        return list(map(Path, value))
    array = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
    return list(array) if array.ndim > axes else [array]


def _roll_out(
    pipe: TextToVideo, image: Any, actions: Any, prompts: list[str], seed: int, sampling: Sampling
) -> Tensor:
    """Without actions, the clip has `sampling.frames` frames."""
    require(image is not None, "a rollout needs image=, its first frame")
    require(actions is not None or not pipe.config.actions, "this model follows actions: give actions=")
    require(pipe.config.frame_masks, "image= needs a model that takes frames: train it with --masks")
    images = [read_first_frame(each, sampling.size) for each in _as_batch(image, axes=3)]
    timelines = [(np.empty(0), np.arange(sampling.frames))]
    if actions is not None:
        timelines = [read_timeline(each, pipe.config) for each in _as_batch(actions, axes=2)]
    count = max(len(images), len(timelines), len(prompts))
    counts = {len(images), len(timelines), len(prompts)}
    require(counts <= {1, count}, "give one image, plan or prompt for all clips, or one for each")
    given = np.stack(images * (count // len(images)))
    rows, frames = zip(*timelines * (count // len(timelines)), strict=True)
    require(len(set(map(len, frames))) == 1, "the actions of one call must have the same length")
    prompts = prompts * (count // len(prompts))
    plans = None if actions is None else rows
    segments = rollout(pipe, given, np.stack(frames), plans, prompts, range(count), seed, sampling)
    return torch.from_numpy(np.concatenate([given, *segments], axis=1))


def load_text_to_video(
    name: File,
    device: str = "cpu",
    precision: str = "fp32",
    lora: dict[str, float] | None = None,
    base: File | None = None,
    expert: str | None = None,
    **options: Any,
) -> Callable[..., Tensor]:
    """`lora` maps adapters to their scales. `options` are further keywords of `TextToVideo.load`."""
    start = read_dit(str(name), expert=expert, base=str(base) if base else None)
    pipe = TextToVideo.load(
        start, _device(device, precision), precision, lora=(lora or {}).items(), **options
    )

    def generate(
        prompts: list[str] | None = None,
        seed: int = 0,
        extra: dict[str, Tensor] | None = None,
        image: Any = None,
        actions: Any = None,
        **settings: Any,
    ) -> Tensor:
        """`settings` are fields of Sampling, such as frames. `extra` has a forked network's conditions.

        `image` and `actions` are each a file, an array, or a batch of either. They make it a rollout.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of strings")
        sampling = pipe.config.sampling_with(settings)
        check_size(sampling.size, pipe.vae.stride, exact="size" in settings)
        if pipe.config.actions or image is not None or actions is not None:
            require(not extra, "a rollout takes no extra conditions")
            with autocast(pipe.device, precision):
                return _roll_out(pipe, image, actions, prompts or [""], _seed(seed), sampling)
        if not prompts:
            raise InputError("say what to show, with one prompt or more")
        conditions: dict[str, Any] = {key: value.to(device) for key, value in (extra or {}).items()}
        with autocast(pipe.device, precision):
            loops = list(pipe.generate(prompts, range(len(prompts)), _seed(seed), sampling, **conditions))
        return torch.from_numpy(np.concatenate(loops, axis=1))

    return generate


def load_frames_to_video(
    name: File, device: str = "cpu", precision: str = "fp32", **options: Any
) -> Callable[..., Tensor]:
    """`options` are `vae`, `offload`, a forked `network`, and fields of MARSampling, such as iterations."""
    pipe = FramesToVideo.load(read_mar(str(name)), _device(device, precision), precision, **options)

    def generate(images: Sequence[File], seed: int = 0) -> Tensor:
        frames = torch.cat([read_given_frames(Path(image), pipe) for image in images])
        with autocast(pipe.device, precision):
            return torch.from_numpy(
                pipe.generate(to_video(frames, pipe.device), range(len(images)), _seed(seed))
            )

    return generate


def load_pose(
    name: File, device: str = "cpu", precision: str = "fp32", network: type | None = None
) -> Callable[..., Tensor]:
    pipe = PoseTransfer.load(read_pose(str(name)), _device(device, precision), precision, network)

    def generate(photos: Sequence[File], poses: Sequence[File], seed: int = 0, **settings: Any) -> Tensor:
        """An image for each photo and keypoints file. `settings` are fields of PoseSampling, such as steps."""
        sampling = pipe.config.changed({"sampling": settings}).sampling
        pairs = [(Path(photo), Path(pose)) for photo, pose in zip(photos, poses, strict=True)]
        source = read_images([photo for photo, _ in pairs], sampling.size, pipe.device)
        maps = [
            read_pose_map(pose, None, photo, sampling.size, pipe.config.pose_map) for photo, pose in pairs
        ]
        with autocast(pipe.device, precision):
            images = pipe.generate(
                source, torch.stack(maps).to(device), range(len(pairs)), _seed(seed), sampling
            )
        return torch.from_numpy(to_frames(images))

    return generate
