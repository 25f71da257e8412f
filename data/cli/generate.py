"""Sampling from Python. Each function loads a model once, and returns a function that generates with it.

`name` is what sample.py's --ckpt takes. Results are uint8 (B, T, H, W, 3) on the CPU, and equal sample.py's.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.cli.sample_inputs import read_cond_frames, read_pose_map
from data.formats.media import Resize
from data.keypoints import PoseMap
from data.loader import to_video
from models.mar import FramesToVideo, MARConfig
from models.pose_unet import PoseConfig, PoseDiffusion, PoseSampling, PoseUNet
from models.presets.dit import build_text_to_video, load_dit, merge_adapters
from models.presets.mar import build_mar, image_stage, read_mar, square_size
from models.presets.pose import read_pose
from models.presets.vae import autoencoder_from_checkpoint
from models.runtime.distributed import autocast, freeze
from models.runtime.pretrained import read_weights
from models.runtime.rng import BatchRNG
from models.runtime.weights import build_with_weights
from models.text_to_video import Sampling
from models.vae.base import check_size, to_frames

File = str | Path


def load_text_to_video(
    name: File,
    device: str = "cpu",
    precision: str = "fp32",
    lora: dict[str, float] | None = None,
    **options: Any,
) -> Callable[..., Tensor]:
    """`lora` maps adapters to their scales. `options` are `vae`, `text_encoder` and a forked `network`."""
    ckpt = load_dit(str(name))
    if lora:
        merge_adapters(ckpt, precision, list(lora), list(lora.values()))
    pipeline = build_text_to_video(ckpt, str(name), torch.device(device), precision, **options)
    defaults = vars(Sampling.of(ckpt["config"]["sampling"]))

    def generate(
        prompts: list[str], seed: int = 0, extra: dict[str, Tensor] | None = None, **settings: Any
    ) -> Tensor:
        """`settings` are fields of Sampling, such as frames. `extra` has a forked network's conditions."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of strings")
        sampling = Sampling(**defaults | settings)
        check_size(sampling.size, pipeline.vae.stride, exact="size" in settings)
        conditions: dict[str, Any] = {key: value.to(device) for key, value in (extra or {}).items()}
        with autocast(torch.device(device), precision):
            loops = list(pipeline.generate(prompts, range(len(prompts)), seed, sampling, **conditions))
        return torch.from_numpy(np.concatenate(loops, axis=1))

    return generate


def load_frames_to_video(name: File, device: str = "cpu", precision: str = "fp32") -> Callable[..., Tensor]:
    target = torch.device(device)
    ckpt = read_mar(read_weights(str(name)), str(name), num_heads=None)
    config, settings = MARConfig(**ckpt["config"]["model"]), ckpt["config"]["sampling"]
    model = build_mar(config, ckpt, name)
    vae = image_stage(autoencoder_from_checkpoint(ckpt, override=None))
    freeze(model, precision, target)
    freeze(vae, vae.working_precision(precision), target)
    pipeline = FramesToVideo(
        model, vae, settings["respacing"], settings["iterations"], settings["temperature"]
    )
    size = settings.get("size") or square_size(config, vae)
    count = config.num_frames if ckpt["config"]["condition"] == "preceding" else 1

    def generate(images: Sequence[File], seed: int = 0) -> Tensor:
        resize = Resize(stretch=settings["stretch"])
        frames = torch.cat([read_cond_frames(Path(image), size, count, resize) for image in images])
        with autocast(target, precision):
            return torch.from_numpy(pipeline.generate(to_video(frames, target), range(len(images)), seed))

    return generate


def load_pose(name: File, device: str = "cpu", precision: str = "fp32") -> Callable[..., Tensor]:
    target = torch.device(device)
    ckpt = read_pose(read_weights(str(name)), str(name))
    config = ckpt["config"]
    model = build_with_weights(lambda: PoseUNet(PoseConfig(**config["model"])), ckpt["model"], name)
    freeze(model, precision, target)
    defaults = dict(config["sampling"])
    size = defaults.pop("size")
    pose_map = PoseMap(**config["pose_map"])

    def generate(photos: Sequence[File], poses: Sequence[File], seed: int = 0, **settings: Any) -> Tensor:
        """An image for each photo and keypoints file. `settings` are fields of PoseSampling, such as steps."""
        pairs = [(Path(photo), Path(pose)) for photo, pose in zip(photos, poses, strict=True)]
        frames = torch.cat([read_cond_frames(photo, size, 1, Resize(stretch=True)) for photo, _ in pairs])
        maps = torch.stack([read_pose_map(pose, None, photo, size, pose_map) for photo, pose in pairs])
        source = to_video(frames[:, :, 0], target)
        rng = BatchRNG(seed, "sample", 0, range(len(pairs)), target)
        with autocast(target, precision):
            images = PoseDiffusion(config["prediction"]).sample(
                model, source, maps.to(target), PoseSampling(**defaults | settings), rng, None
            )
        return torch.from_numpy(to_frames(images[:, :, None]))

    return generate
