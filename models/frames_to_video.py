"""The MAR pipeline, from conditioning frames to a video: its config, network and VAE, for training and sampling."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from models.forks import build_network, network_name
from models.gaussian import GaussianDiffusion
from models.mar import MAR, MARConfig, patchify, unpatchify
from models.offload import place
from models.presets.mar import VIDEO_ONLY_KEYS
from models.presets.vae import autoencoder_for, load_autoencoder
from models.runtime.checkpoint import Checkpoint
from models.runtime.config import Amount, Config, Factor, Frames, ModelConfig, Positive, Size, merge, plain
from models.runtime.console import InputError, list_some, print0, require
from models.runtime.distributed import freeze, moved_to, on_rank_zero, rank_zero_first, to_device
from models.runtime.rng import BatchRNG
from models.vae.base import (
    Autoencoder,
    VAEConfig,
    check_size,
    describe_autoencoder,
    embedded_weights,
    to_frames,
    to_video,
)
from models.vae.patch import PatchConfig, fit_pca_autoencoder
from models.vae.video import VideoAutoencoder


@dataclass(frozen=True)
class MARSampling(Config):
    """The defaults are UVA's."""

    size: Size | None = None  # an original's checkpoint has a square grid of tokens, which gives it
    frames: Frames = 4
    fps: Factor = 4.0
    respacing: str = "100"  # the diffusion head's timesteps, as `space_timesteps` takes them
    iterations: Positive = 64  # the rounds in which tokens are unmasked
    temperature: Amount = 0.95
    stretch: bool = True  # frames are stretched to the size, and not cropped

    def __post_init__(self) -> None:
        super().__post_init__()
        is_spacing = re.fullmatch(r"((ddim|even)?[1-9][0-9]{0,4})?", self.respacing)
        require(is_spacing, "sampling.respacing is a number of steps, as in 100, even25 or ddim25")


@dataclass(frozen=True, kw_only=True)
class FramesToVideoConfig(ModelConfig):
    model: MARConfig
    vae: VAEConfig
    condition: Literal["first", "preceding"] = "first"  # the clip's first frame, or as many before it
    sampling: MARSampling = MARSampling()

    free_of_weights = (
        "model.attn_dropout",
        "model.proj_dropout",
        "model.frames_share_mask",
        "model.position_deviation",
    )

    def deciders(self) -> dict[str, str]:
        return super().deciders() | {
            **dict.fromkeys(("vae", "model.token_width"), "--vae"),
            **{
                f"sampling.{name}": f"--{name}"
                for name in ("size", "frames", "fps", "stretch", "iterations")
            },
            "model.num_frames": "--frames",
            "model.positions": "--size",
            "condition": "--condition",
        }


def image_stage(vae: Autoencoder) -> Autoencoder:
    """MAR encodes frame by frame, or the frames to predict would leak into the conditioning latents."""
    if isinstance(vae, VideoAutoencoder):
        print0("of this video autoencoder, only the image stage is used")
        return vae.images
    require(
        not vae.joins_frames,
        f"--vae: MAR needs latents for each frame, and the {vae.kind} autoencoder joins frames",
    )
    return vae


def patch_size(config: MARConfig, vae: Autoencoder, size: Size, trained_size: Size | None = None) -> int:
    """The side of a token in latent pixels. Fails unless this frame size gives the model's token grid."""
    patch = math.isqrt(config.token_width // vae.channels)
    if patch**2 * vae.channels != config.token_width:
        raise InputError(
            f"--vae has {vae.channels} latent channels, "
            f"but the model's tokens have {config.token_width} values"
        )
    height, width = size
    side = vae.stride * patch
    if height % side or width % side or (height // side) * (width // side) != config.positions:
        raise InputError(
            f"--size {height}x{width} does not make the model's {config.positions} tokens "
            f"of {side}x{side} pixels"
        )
    if trained_size and height * trained_size[1] != width * trained_size[0]:
        trained = f"{trained_size[0]}x{trained_size[1]}"
        raise InputError(f"--size {height}x{width}: the model learned the positions of {trained}")
    return patch


def _choose_autoencoder(
    entry: VAEConfig, start: Checkpoint | None, fallback: str | None
) -> Autoencoder | None:
    """None if a new patch autoencoder is to be fitted. An original's checkpoint may lack its VAE, or part of it."""
    if start and start["config"]["vae"].get("fingerprint"):
        return autoencoder_for(entry, start)
    source = entry.source or fallback
    if start and entry.source == start["name"]:
        try:
            return load_autoencoder(start["name"])
        except InputError as error:
            print0(f"not using the checkpoint's own autoencoder: {error}")
            source = fallback
    require(source, "these weights bring no whole autoencoder: give --vae, such as MAR's kl16.ckpt")
    return None if source == "patch" else autoencoder_for(VAEConfig(source), None)


def _fit_patches(model: MARConfig, videos: Iterable[Tensor]) -> Autoencoder:
    """A head that predicts noise must be wider than its tokens, so only the other kind gets the whole picture."""
    if model.predicts_change:
        return fit_pca_autoencoder(PatchConfig(deviation=0.5), videos, psnr=42)
    return fit_pca_autoencoder(PatchConfig(deviation=0.25), videos)


@dataclass
class FramesToVideo:
    config: FramesToVideoConfig
    model: MAR
    vae: Autoencoder  # the image stage of `whole_vae`, which is usually all of it
    whole_vae: Autoencoder
    size: Size
    patch: int  # the side of a token, in latent pixels

    @classmethod
    def build(
        cls,
        config: FramesToVideoConfig,
        start: Checkpoint | None,  # the weights; without them, the network is new
        network: type | None = None,  # a fork's subclass of MAR
        seed: int | None = None,  # of new weights; without one, `start` must have all
        fallback_vae: str | None = None,  # if an original's checkpoint brings none
        videos: Iterable[Tensor] | None = None,  # to which a new patch autoencoder is fitted
        cpu_group: dist.ProcessGroup | None = None,  # all ranks, of which the first downloads and fits
    ) -> "FramesToVideo":
        """All parts, on the CPU. The position embeddings are learned, so trained weights fix the shape."""
        with rank_zero_first(cpu_group):
            whole_vae = _choose_autoencoder(config.vae, start, fallback_vae)
        if not whole_vae:
            require(
                videos is not None,
                "--vae patch is for training; give the one that the model was trained with",
            )
            whole_vae = on_rank_zero(lambda: _fit_patches(config.model, videos or ()), cpu_group)
        vae = image_stage(whole_vae).requires_grad_(False).eval()

        model_config, frames = config.model, config.sampling.frames
        patch = math.isqrt(model_config.token_width // vae.channels)
        side = math.isqrt(model_config.positions) * patch * vae.stride
        size = config.sampling.size or (side, side)
        check_size(size, vae.stride)
        channels, _, rows, columns = vae.latent_shape(frames, *size)
        if not start:
            model_config = replace(model_config, token_width=channels)
        if not start or start.get("partial"):
            model_config = replace(model_config, num_frames=frames, positions=rows * columns)
        predicted = model_config.num_frames
        require(frames == predicted, f"--frames {frames}: these weights predict {predicted} frames")
        patch = patch_size(
            model_config, vae, size, start["config"]["sampling"].get("size") if start else None
        )
        config = replace(config, model=model_config, vae=describe_autoencoder(whole_vae))

        if start and start.get("partial"):
            name = start["name"]
            require(
                seed is not None,
                f"{name} is an image MAR: train it for video first, with train_mar.py --init",
            )
            all_fresh = build_network(MAR, None, replace(config, fork={}), None, seed).state_dict()
            fresh = {key: value for key, value in all_fresh.items() if key.startswith(VIDEO_ONLY_KEYS)}
            print0(
                f"{name} is an image MAR, a partial start. "
                f"It gives {len(start['model'])} tensors; new are {list_some(fresh, 12)}"
            )
            start = start | {"model": start["model"] | fresh}
        model = build_network(MAR, network, config, start, seed)
        return cls(replace(config, network=network_name(network)), model, vae, whole_vae, size, patch)

    @classmethod
    def load(
        cls,
        start: Checkpoint,  # from presets/mar.py's `read_mar`
        device: torch.device,
        precision: str = "fp32",
        network: type | None = None,
        vae: str | None = None,  # replaces the model's own
        offload: bool = False,
        **sampling: Any,  # fields of MARSampling
    ) -> "FramesToVideo":
        """A trained model, frozen."""
        flags = {"vae": {"source": vae, "fingerprint": None}} if vae else {}
        config = FramesToVideoConfig.of(merge(start["config"], flags, {"sampling": sampling}))
        pipeline = cls.build(config, start, network)
        freeze(pipeline.vae, pipeline.vae.working_precision(precision), device)
        place(pipeline.model.requires_grad_(False).eval(), device, precision, offload)
        return pipeline

    def to(self, device: torch.device, precision: str, encoders: bool, offload: bool = False) -> None:
        """Move the network to the device for training, with the VAE unless a cache has its outputs."""
        if encoders:
            freeze(self.vae, self.vae.working_precision(precision), device)
        place(self.model, device, precision, offload)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def given_frames(self) -> int:
        """How many conditioning frames `generate` takes."""
        return self.config.model.num_frames if self.config.condition == "preceding" else 1

    def metadata(self) -> Checkpoint:
        """What model.pt holds besides the network's weights."""
        return {"task": "mar", "config": plain(self.config)} | embedded_weights(self.whole_vae)

    def encode_batch(self, batch: dict[str, Any], rng: BatchRNG) -> Tensor:
        """A batch's tokens (B, T, S, K): K values for each of S tokens a frame."""
        if "video" in batch:
            moments = self.vae.encode(to_video(batch["video"], rng.device), rng)
        else:  # --cache has run the VAE already
            moments = to_device(batch["moments"], rng.device)
        return patchify(self.vae.sample(moments, rng), self.patch)

    @torch.no_grad()
    def generate(self, given: Tensor, positions: range, seed: int) -> np.ndarray:
        """Conditioning frames (B, 3, 1 or T, H, W) -> uint8 videos (B, T, H, W, 3).

        A clip's noise depends only on the seed and its entry of `positions`, its index among all samples.
        """
        config, sampling = self.config.model, self.config.sampling
        process = GaussianDiffusion("cosine", respacing=sampling.respacing)
        rng = BatchRNG(seed, "sample", 0, positions, given.device)
        latents = self.vae.sample(self.vae.encode(given, rng), rng)
        cond = patchify(latents, self.patch).expand(-1, config.num_frames, -1, -1)
        noise = rng.normal(process.steps, config.num_frames * config.positions, config.token_width)
        noise = noise.transpose(0, 1).flatten(1, 2)  # (steps, B T S, K)
        orders = rng.permutations(config.mask_shape[1])
        tokens = self.model.sample_tokens(
            cond, orders, noise, process, sampling.iterations, sampling.temperature
        )
        latents = unpatchify(tokens, self.patch, rows=latents.shape[3])
        return to_frames(self.vae.decode(latents, config.num_frames))

    def previews(self, videos: list[Tensor], seed: int) -> list[np.ndarray]:
        """For training clips (3, frames, H, W): the last conditioning frame, the prediction and the truth."""
        T = self.config.model.num_frames
        clips = []
        with moved_to(self.vae, self.device):  # --cache keeps it on the CPU
            for position, video in enumerate(videos):
                cond_frames = video[None, :, : self.given_frames]
                [prediction] = self.generate(cond_frames, range(position, position + 1), seed)
                [last_cond_frame] = to_frames(cond_frames[:, :, -1:])
                [truth] = to_frames(video[None, :, -T:])
                clips.append(np.concatenate([last_cond_frame.repeat(T, 0), prediction, truth], axis=2))
        return clips
