"""The autoencoder that needs no download: PCA of pixel patches, with a small network beside it that starts at zero."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.runtime.rng import BatchRNG
from models.vae.base import Autoencoder, frame_by_frame

FRAMES_AT_ONCE = 8


@dataclass(frozen=True)
class PatchConfig:
    stride: int = 8
    channels: int = 12
    width: int = 64
    deviation: float = 0.5  # of the scaled latents


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.SiLU(), nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Coder(nn.Module):
    """A linear map of each patch, plus a correction from its neighbourhood."""

    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Conv2d(inputs, outputs, 1)
        last = nn.Conv2d(width, outputs, 1)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        self.branch = nn.Sequential(nn.Conv2d(inputs, width, 1), Residual(width), Residual(width), last)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x) + self.branch(x)


class PatchAutoencoder(Autoencoder):
    kind = "patch"
    has_posterior = False
    scale: Tensor

    def __init__(self, config: PatchConfig) -> None:
        super().__init__()
        self.config, self.channels, self.stride = config, config.channels, config.stride
        self.encoder = Coder(3 * self.stride**2, self.channels, config.width)
        self.decoder = Coder(self.channels, 3 * self.stride**2, config.width)
        self.register_buffer("scale", torch.ones(()))

    def blocks(self) -> list[nn.Module]:
        return [self.encoder, self.decoder]

    def patches(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) -> (N, 3 stride², h, w), channels last. Pixels past the last whole patch are dropped."""
        height, width = (side - side % self.stride for side in images.shape[2:])
        return F.pixel_unshuffle(images[..., :height, :width], self.stride).contiguous(
            memory_format=torch.channels_last
        )

    def encode(self, video: Tensor, draws: BatchRNG) -> Tensor:
        return frame_by_frame(lambda images: self.encoder(self.patches(images)), video, FRAMES_AT_ONCE)

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        return frame_by_frame(
            lambda part: F.pixel_shuffle(self.decoder(part), self.stride), z, FRAMES_AT_ONCE
        )

    @torch.no_grad()
    def rescale(self, videos: Iterable[Tensor]) -> None:
        """Set the scale that gives these clips' latents the configured deviation."""
        latents = (
            self.encoder(self.patches(images)) for video in videos for images in video.transpose(1, 2)
        )
        self.set_scale(torch.stack([z.square().mean() for z in latents]).mean().item())

    def set_scale(self, mean_square: float) -> None:
        self.scale.fill_(self.config.deviation / max(mean_square, 1e-4) ** 0.5)


@torch.no_grad()
def fit_pca_autoencoder(config: PatchConfig, videos: Iterable[Tensor]) -> PatchAutoencoder:
    """A new autoencoder whose linear maps are the principal components of these clips' patches. All on the CPU."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(
            0
        )  # so the same data gives the same fingerprint, and shares a cache
        vae = PatchAutoencoder(config)
    moments = torch.zeros(2 * (3 * config.stride**2 + 1,), dtype=torch.float64)
    for images in (images for video in videos for images in video.transpose(1, 2)):
        if min(images.shape[2:]) < config.stride:
            continue
        rows = F.pad(vae.patches(images).permute(0, 2, 3, 1).flatten(0, 2).double(), (0, 1), value=1)
        moments += rows.T @ rows  # the column of ones gives the sum and the count
    moments = moments / moments[-1, -1].clamp(min=1)
    mean = moments[-1, :-1]
    variances, vectors = torch.linalg.eigh(moments[:-1, :-1] - mean.outer(mean))
    basis = vectors.flip(1)[:, : config.channels]
    vae.encoder.linear.load_state_dict({"weight": basis.T[..., None, None], "bias": -basis.T @ mean})
    vae.decoder.linear.load_state_dict({"weight": basis[..., None, None], "bias": mean})
    vae.set_scale(variances[-config.channels :].mean().item())
    return vae
