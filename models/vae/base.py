"""The interface that all autoencoders (VAEs) share, and encoding a batch across sequence-parallel ranks.

Videos are (B, 3, T, H, W) in [-1, 1]. Latents are (B, C, T', H / stride, W / stride). Here `z` is unscaled,
`latents` are scaled as a generative model sees them, and `rng` is the batch's random number generator.
"""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor, nn

from models.runtime.checkpoint import Checkpoint, kept_vae_file
from models.runtime.config import Config, plain
from models.runtime.console import InputError, require
from models.runtime.distributed import to_device
from models.runtime.files import fsync_paths, replacing, write_file
from models.runtime.rng import BatchRNG
from models.runtime.weights import compact_cpu_copy, fingerprint, read_file
from models.sequence_parallel import Group, all_reduce_sum

# With channels-last inputs, a 1x1 kernel's gradient has other strides than DDP expects, but the same layout.
warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")


def check_finite(values: Tensor, what: str) -> None:
    if not values.isfinite().all():
        raise InputError(f"{what} is not finite: check the weights, or try --precision fp32")


def to_video(pixels: Tensor, device: torch.device) -> Tensor:
    """uint8 -> float32 in [-1, 1], converted on the device. Floats are taken to be in that range."""
    if pixels.is_floating_point():
        return to_device(pixels.float(), device)
    return to_device(pixels, device) / 127.5 - 1


def to_frames(video: Tensor) -> np.ndarray:
    """(B, 3, T, H, W) in [-1, 1] -> uint8 (B, T, H, W, 3)."""
    check_finite(video, "the model's output")  # NaN would pass for black
    pixels = (video.clamp(-1, 1) * 127.5 + 127.5).round().to(torch.uint8)
    return pixels.permute(0, 2, 3, 4, 1).cpu().numpy()


def mean_and_logvar(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Split moments (B, 2 C, T, H, W) into the Gaussian posterior's mean and log-variance, in float32."""
    mean, logvar = moments.float().chunk(2, dim=1)
    return mean, logvar.clamp(-30, 20)


def concat_in_time(parts: Iterable[Tensor], frames: int) -> Tensor:
    """Like torch.cat along time, to `frames` in all, but without holding every part in memory at once."""
    result = torch.empty(0)
    start = 0
    for part in parts:
        if part.shape[2] == frames:
            return part
        if start == 0:
            result = part.new_empty(*part.shape[:2], frames, *part.shape[3:])
        result[:, :, start : start + part.shape[2]] = part
        start += part.shape[2]
    return result


def frame_by_frame(network: Callable[[Tensor], Tensor], x: Tensor, frames_at_once: int) -> Tensor:
    """Apply an image network to (B, C, T, H, W), taking `frames_at_once` frames of each clip per call."""
    batches = (rearrange(part, "b c t h w -> (b t) c h w") for part in x.split(frames_at_once, dim=2))
    outputs = (rearrange(network(images), "(b t) c h w -> b c t h w", b=len(x)) for images in batches)
    return concat_in_time(outputs, x.shape[2])


@dataclass(frozen=True)
class Grid:
    """The shapes that a model takes: a length of 1 plus a multiple of `frames`, and multiples of `side`."""

    frames: int = 1
    side: int = 1
    stills: bool = True  # whether a length of 1 is among them

    def check_frames(self, frames: int) -> None:
        require(frames > 1 or self.stills, "this model animates its first frame, so it needs more than one")
        if extra := (frames - 1) % self.frames:
            nearest = f"{frames - extra} and {frames - extra + self.frames}"
            raise InputError(
                f"this model takes 1 + {self.frames}n frames, not {frames}: the nearest are {nearest}"
            )

    def check_size(self, size: tuple[int, int]) -> None:
        if any(side % self.side for side in size):
            below = "x".join(str(max(1, side // self.side) * self.side) for side in size)
            above = "x".join(str(-(-side // self.side) * self.side) for side in size)
            raise InputError(
                f"this model takes sides that are multiples of {self.side}, not {size[0]}x{size[1]}: "
                f"the nearest are {below} and {above}"
            )

    def round_size(self, size: tuple[int, int]) -> tuple[int, int]:
        height, width = (max(1, round(side / self.side)) * self.side for side in size)
        return height, width


@dataclass(frozen=True)
class VAEConfig(Config):
    """A generative model's entry for its autoencoder. Loading the weights fills in all but the source."""

    source: str | None = None  # a path or a hub name; "patch" and "pixel" are fitted to the data
    kind: str | None = None
    settings: dict[str, Any] | None = None  # the fields of that kind's config
    fingerprint: str | None = None


class Autoencoder(nn.Module):
    """`encode` gives the posterior's moments, `sample` draws scaled latents, and `decode` gives a video."""

    kind: str  # "patch", "tile", "pixel", "kl", "video", "wan" or "wan22"
    config_class: type[Config]
    config: Any  # from which the network can be rebuilt
    grid = Grid()  # the shapes that a generative model on these latents takes
    is_small = False  # enough to be stored in a generative model's model.pt
    is_trainable = True
    joins_frames = False  # whether a latent frame depends on several frames
    channels: int  # latent channels
    stride: int  # pixels per latent, along the height and the width
    scale: Any  # the factor on the latents; the video VAE divides by it, and Wan's has none
    chunk_frames = 1  # frames in each independently coded chunk, or 1 if the VAE has no chunks
    source: str | None = None  # the path or hub name that the weights came from
    run_fingerprint: str | None = None  # of the weights as stored there, if that source is a nanoreel run
    has_posterior = True  # If False, `encode` returns the latents themselves, not a mean and log-variance.

    def encode(self, video: Tensor, rng: BatchRNG) -> Tensor:
        raise NotImplementedError

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        """Decode unscaled latents to a video, which is not clamped."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        """The submodules to which gradient checkpointing and torch.compile are applied."""
        raise NotImplementedError

    def working_precision(self, precision: str) -> str:
        """The precision in which to keep the frozen weights, when the caller's autocast has `precision`."""
        return precision

    def latent_frames(self, frames: int) -> int:
        return frames

    def last_frames(self, frames: int) -> list[int]:
        """The index of the last frame that each latent frame holds."""
        return list(range(frames))

    def pieces(self, frames: int, wanted: int) -> list[int]:
        """Frame counts of pieces that can be encoded independently: about `wanted`, if there is a choice."""
        return [len(part) for part in np.array_split(range(frames), min(wanted, frames))]

    def scaled(self, z: Tensor) -> Tensor:
        return z * self.scale

    def unscaled(self, latents: Tensor) -> Tensor:
        return latents / self.scale

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return self.channels, self.latent_frames(frames), height // self.stride, width // self.stride

    def moments_shape(self, frames: int, height: int, width: int) -> tuple[int, ...]:
        channels = 2 * self.channels if self.has_posterior else self.channels
        return channels, *self.latent_shape(frames, height, width)[1:]

    def posterior_sample(self, moments: Tensor, rng: BatchRNG) -> Tensor:
        if not self.has_posterior:
            return moments.float()
        mean, logvar = mean_and_logvar(moments)
        return mean + (logvar / 2).exp() * rng.normal(*mean.shape[1:])

    def sample(self, moments: Tensor, rng: BatchRNG) -> Tensor:
        return self.scaled(self.posterior_sample(moments, rng))

    def decode(self, latents: Tensor, frames: int) -> Tensor:
        expected = self.latent_frames(frames)
        if latents.shape[2] != expected:
            raise InputError(f"{frames} frames need {expected} latent frames, not {latents.shape[2]}")
        return self.reconstruct(self.unscaled(latents), frames).float()

    def forward(
        self, video: Tensor, rng: BatchRNG, noise: float = 0, straighten: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The training pass. Returns the reconstruction, and the moments if there is a posterior.

        Two options make the latents easier to generate. `noise` adds Gaussian noise to each clip's latents,
        as a fraction of their root mean square, so that the encoder cannot escape it by scaling them up.
        `straighten` replaces each inner latent frame by the mean of its neighbours, so that steady motion
        must be a straight line in latent space.
        """
        moments = self.encode(video, rng)
        z = self.posterior_sample(moments, rng)
        if straighten and z.shape[2] > 2:
            z = torch.cat([z[:, :, :1], (z[:, :, :-2] + z[:, :, 2:]) / 2, z[:, :, -1:]], dim=2)
        if noise:
            rms = (z.square().mean((1, 2, 3, 4), keepdim=True) + 1e-8).sqrt()
            z = z + noise * rms * rng.normal(*z.shape[1:])
        reconstruction = self.reconstruct(z, video.shape[2])
        return reconstruction.float(), moments if self.has_posterior else None


def check_size(size: tuple[int, int], stride: int, exact: bool = True) -> None:
    """Refuse a size that would decode to another. Buckets need not be `exact`: they lose spare pixels."""
    height, width = size
    divisible = height % stride == 0 and width % stride == 0
    if min(size) < stride or (exact and not divisible):
        nearest = "x".join(str(max(1, round(side / stride)) * stride) for side in size)
        raise InputError(
            f"{'--size' if exact else 'the size'} {height}x{width}: both sides must be multiples of "
            f"{stride}, the autoencoder's stride; the nearest is {nearest}"
        )


def encode_video(vae: Autoencoder, video: Tensor, rng: BatchRNG, group: Group | None) -> Tensor:
    """Encode a batch to moments, sharing the work among the sequence-parallel ranks, which all have `video`.

    A job is one piece of one clip. Each has its own random draws, so it does not matter which rank takes it.
    A rank leaves zeros for the jobs of the others, and an all-reduce fills them in.
    """
    world_size = group.size() if group else 1
    rank = group.rank() if group else 0
    B = len(video)
    pieces = video.split(vae.pieces(video.shape[2], world_size), dim=2)
    num_jobs = len(pieces) * B
    outputs = []
    for index, piece in enumerate(pieces):
        output = piece.new_zeros(B, *vae.moments_shape(*piece.shape[2:]))
        rows = [row for row in range(B) if (index * B + row) * world_size // num_jobs == rank]
        if rows:
            local_rows = slice(rows[0], rows[-1] + 1)
            output[local_rows] = vae.encode(piece[local_rows], rng.part(f"piece {index}", local_rows))
        outputs.append(output)
    moments = torch.cat(outputs, dim=2)
    return all_reduce_sum(moments, group) if group else moments


def describe_autoencoder(vae: Autoencoder) -> VAEConfig:
    source = None if vae.is_small else vae.source
    return VAEConfig(source, vae.kind, plain(vae.config), fingerprint(vae.state_dict()))


def embedded_weights(vae: Autoencoder) -> Checkpoint:
    """What a generative model's model.pt holds of its autoencoder."""
    return {"vae": compact_cpu_copy(vae.state_dict())} if vae.is_small else {}


def keep_autoencoder(vae: Autoencoder, out: Path) -> None:
    """Hard-link or copy a train_vae.py run's weights into `out`, since more training would replace them."""
    kept = kept_vae_file(out, fingerprint(vae.state_dict()))
    if dist.get_rank() != 0 or not vae.run_fingerprint or vae.is_small or kept.exists():
        return
    source = Path(str(vae.source))
    with replacing(kept) as partial:
        is_linked = False
        with suppress(OSError, InputError):  # another file system, or a checkpoint, which is not one file
            os.link(source / "model.pt" if source.is_dir() else source, partial)
            is_linked = fingerprint(read_file(partial)["model"]) == vae.run_fingerprint
        if not is_linked:
            partial.unlink(missing_ok=True)  # writing through a link would change the original
            write_file(partial, {"model": compact_cpu_copy(vae.state_dict())})
            fsync_paths(partial)
