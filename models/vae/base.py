"""The interface that all autoencoders share. Clips are (B, 3, T, H, W) in [-1, 1]."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from models.runtime.checkpoint import Checkpoint
from models.runtime.console import InputError
from models.runtime.rng import BatchRNG
from models.runtime.weights import compact_cpu_copy, fingerprint
from models.sequence_parallel import Group, all_reduce_sum

# With channels-last inputs, DDP sees other strides in a 1x1 kernel's gradient, although its layout is the same.
warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")


def to_frames(video: Tensor) -> np.ndarray:
    """(B, 3, T, H, W) in [-1, 1] -> uint8 (B, T, H, W, 3)."""
    return (video.clamp(-1, 1) * 127.5 + 127.5).round().to(torch.uint8).permute(0, 2, 3, 4, 1).cpu().numpy()


def mean_and_logvar(moments: Tensor) -> tuple[Tensor, Tensor]:
    mean, logvar = moments.float().chunk(2, dim=1)
    return mean, logvar.clamp(-30, 20)


def concat_in_time(parts: Iterable[Tensor], frames: int) -> Tensor:
    """torch.cat along time, but the parts are never all in memory beside the result."""
    whole, start = torch.empty(0), 0
    for part in parts:
        if part.shape[2] == frames:
            return part
        if start == 0:
            whole = part.new_empty(*part.shape[:2], frames, *part.shape[3:])
        whole[:, :, start : start + part.shape[2]] = part
        start += part.shape[2]
    return whole


def frame_by_frame(network: Callable[[Tensor], Tensor], x: Tensor, frames_at_once: int) -> Tensor:
    """Apply an image network to (B, C, T, H, W), `at_once` frames of each clip at a time."""
    images = (rearrange(part, "b c t h w -> (b t) c h w") for part in x.split(frames_at_once, dim=2))
    return concat_in_time(
        (rearrange(network(part), "(b t) c h w -> b c t h w", b=len(x)) for part in images), x.shape[2]
    )


class Autoencoder(nn.Module):
    """encode -> moments; sample -> the scaled latents that a generative model sees; decode -> a clip."""

    kind: str
    config: Any  # a dataclass that rebuilds the network
    channels: int
    stride: int
    scale: Any
    chunk_frames = 1  # chunks of so many frames are coded apart from each other
    source: str | None = None  # where it was loaded from
    has_posterior = True  # moments are a mean and a log-variance; otherwise they are the latent itself

    def encode(self, video: Tensor, draws: BatchRNG) -> Tensor:
        raise NotImplementedError

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        """Unscaled latents -> a clip, not clamped."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        """The parts to recompute or compile."""
        raise NotImplementedError

    def latent_frames(self, frames: int) -> int:
        return frames

    def pieces(self, frames: int, wanted: int) -> list[int]:
        """Lengths of parts of a clip that can be encoded apart: about `wanted` of them, if there is a choice."""
        return [len(part) for part in np.array_split(range(frames), min(wanted, frames))]

    def scaled(self, z: Tensor) -> Tensor:
        return z * self.scale

    def unscaled(self, latents: Tensor) -> Tensor:
        return latents / self.scale

    def latent_shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        return self.channels, self.latent_frames(frames), height // self.stride, width // self.stride

    def moments_shape(self, frames: int, height: int, width: int) -> tuple[int, ...]:
        return self.channels * (1 + self.has_posterior), *self.latent_shape(frames, height, width)[1:]

    def posterior_sample(self, moments: Tensor, draws: BatchRNG) -> Tensor:
        if not self.has_posterior:
            return moments.float()
        mean, logvar = mean_and_logvar(moments)
        return mean + (logvar / 2).exp() * draws.normal(*mean.shape[1:])

    def sample(self, moments: Tensor, draws: BatchRNG) -> Tensor:
        return self.scaled(self.posterior_sample(moments, draws))

    def decode(self, latents: Tensor, frames: int) -> Tensor:
        if latents.shape[2] != self.latent_frames(frames):
            raise InputError(
                f"{frames} frames need {self.latent_frames(frames)} latent frames, not {latents.shape[2]}"
            )
        return self.reconstruct(self.unscaled(latents), frames).float()

    def forward(
        self, video: Tensor, draws: BatchRNG, noise: float = 0, straighten: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The reconstruction, and the moments if there is a posterior. The options make latents easier to generate.

        `noise` is added to each clip's latents, as a share of their root mean square, which the encoder cannot outgrow.
        `straighten` replaces each inner frame by the mean of its neighbours, so steady motion must be a straight line.
        """
        moments = self.encode(video, draws)
        z = self.posterior_sample(moments, draws)
        if straighten and z.shape[2] > 2:
            z = torch.cat([z[:, :, :1], (z[:, :, :-2] + z[:, :, 2:]) / 2, z[:, :, -1:]], dim=2)
        if noise:
            z = z + noise * (z.square().mean((1, 2, 3, 4), keepdim=True) + 1e-8).sqrt() * draws.normal(
                *z.shape[1:]
            )
        reconstruction = self.reconstruct(z, video.shape[2])
        return reconstruction.float(), moments if self.has_posterior else None


def check_size(size: tuple[int, int], stride: int, exact: bool = True) -> None:
    """Refuse a size that would come back as another. Buckets need not be `exact`: they lose the odd pixels."""
    if min(size) < stride or (exact and (size[0] % stride or size[1] % stride)):
        nearest = "x".join(str(max(1, round(side / stride)) * stride) for side in size)
        raise InputError(
            f"{'--size' if exact else 'the size'} {size[0]}x{size[1]}: both sides must be multiples of {stride}, "
            f"the autoencoder's stride; the nearest is {nearest}"
        )


def encode_video(vae: Autoencoder, video: Tensor, draws: BatchRNG, group: Group | None) -> Tensor:
    """The moments. Each piece of each clip has draws of its own, so it does not matter which rank takes it."""
    ranks, rank = (group.size(), group.rank()) if group else (1, 0)
    pieces, moments = video.split(vae.pieces(video.shape[2], ranks), dim=2), []
    for index, piece in enumerate(pieces):
        whole = piece.new_zeros(len(video), *vae.moments_shape(*piece.shape[2:]))
        first, jobs = index * len(video), len(pieces) * len(video)  # a job is one piece of one clip
        rows = [row for row in range(len(video)) if (first + row) * ranks // jobs == rank]
        if rows:
            own = slice(rows[0], rows[-1] + 1)
            whole[own] = vae.encode(piece[own], draws.part(f"piece {index}", own))
        moments.append(whole)
    return all_reduce_sum(torch.cat(moments, dim=2), group) if group else torch.cat(moments, dim=2)


def describe_autoencoder(vae: Autoencoder) -> tuple[dict[str, Any], Checkpoint]:
    """Its entry in a generative model's config, and its weights if they are small enough to go into model.pt."""
    described = {
        "kind": vae.kind,
        "settings": asdict(vae.config),
        "fingerprint": fingerprint(vae.state_dict()),
    }
    if vae.kind in ("patch", "tile"):
        return described, {"vae": compact_cpu_copy(vae.state_dict())}
    return described | {"source": vae.source}, {}
