"""The autoencoder that needs no download: PCA of pixel patches, plus a small zero-initialised network."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.runtime.config import Config, Factor, Width
from models.runtime.console import require
from models.runtime.rng import BatchRNG
from models.vae.base import Autoencoder, frame_by_frame

FRAMES_AT_ONCE = 8


@dataclass(frozen=True)
class PatchConfig(Config):
    stride: Width = 8  # the side of a patch, in pixels
    channels: Width = 12
    width: Width = 64
    deviation: Factor = 0.5  # the standard deviation of the scaled latents

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.channels <= 3 * self.stride**2, "model.channels must be at most a patch's values")


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.SiLU(), nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Coder(nn.Module):
    """The encoder or the decoder: a linear map of each patch, plus a correction from its neighbours."""

    def __init__(self, inputs: int, outputs: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Conv2d(inputs, outputs, 1)
        last = nn.Conv2d(width, outputs, 1)
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        self.branch = nn.Sequential(nn.Conv2d(inputs, width, 1), Residual(width), Residual(width), last)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x) + self.branch(x)


def to_patches(images: Tensor, stride: int) -> Tensor:
    """(B, 3, H, W) -> (B, 3 stride², H // stride, W // stride). Leftover edge pixels are dropped."""
    height, width = (side - side % stride for side in images.shape[2:])
    patches = F.pixel_unshuffle(images[..., :height, :width], stride)
    if patches.device.type == "npu":  # Ascend has no channels-last layout.
        return patches
    return patches.contiguous(memory_format=torch.channels_last)


class PatchAutoencoder(Autoencoder):
    kind = "patch"
    config_class = PatchConfig
    is_small = True
    has_posterior = False
    scale: Tensor

    def __init__(self, config: PatchConfig) -> None:
        super().__init__()
        self.config = config
        self.channels = config.channels
        self.stride = config.stride
        self.encoder = Coder(3 * self.stride**2, self.channels, config.width)
        self.decoder = Coder(self.channels, 3 * self.stride**2, config.width)
        self.register_buffer("scale", torch.ones(()))

    def blocks(self) -> list[nn.Module]:
        return [self.encoder, self.decoder]

    def encode(self, video: Tensor, rng: BatchRNG) -> Tensor:
        return frame_by_frame(
            lambda images: self.encoder(to_patches(images, self.stride)), video, FRAMES_AT_ONCE
        )

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        return frame_by_frame(lambda x: F.pixel_shuffle(self.decoder(x), self.stride), z, FRAMES_AT_ONCE)

    @torch.no_grad()
    def rescale(self, videos: Iterable[Tensor]) -> None:
        """Set the scale that gives these videos' latents the configured standard deviation."""
        clips = (clip for video in videos for clip in video.transpose(1, 2))  # each (T, 3, H, W)
        latents = (self.encoder(to_patches(clip, self.stride)) for clip in clips)
        self.set_scale(torch.stack([z.square().mean() for z in latents]).mean().item())

    def set_scale(self, mean_square: float) -> None:
        self.scale.fill_(self.config.deviation / max(mean_square, 1e-4) ** 0.5)


@torch.no_grad()
def fit_pca_autoencoder(config: PatchConfig, videos: Iterable[Tensor], psnr: float = 0) -> PatchAutoencoder:
    """An autoencoder whose linear maps are the principal components of these videos' patches. CPU only.

    It gets more channels than the config's if it needs them to give the videos back at this PSNR.
    """
    # Each patch is a row with a 1 appended, so that rows.T @ rows also holds the patches' sum and count.
    patch_dim = 3 * config.stride**2
    moments = torch.zeros(patch_dim + 1, patch_dim + 1, dtype=torch.float64)
    for video in videos:
        for clip in video.transpose(1, 2):  # (T, 3, H, W)
            if min(clip.shape[2:]) < config.stride:
                continue
            rows = to_patches(clip, config.stride).permute(0, 2, 3, 1).flatten(0, 2).double()
            rows = F.pad(rows, (0, 1), value=1)
            moments += rows.T @ rows
    count = moments[-1, -1].clamp(min=1)
    moments = moments / count
    mean = moments[-1, :-1]
    covariance = moments[:-1, :-1] - mean.outer(mean)
    variances, eigenvectors = torch.linalg.eigh(covariance)  # in ascending order
    errors = variances.cumsum(0) / patch_dim  # the mean squared error without the first n + 1
    needed = int((errors > 4 * 10 ** (-psnr / 10)).sum())
    config = replace(config, channels=max(config.channels, needed))
    with torch.random.fork_rng(devices=[]):
        # With a fixed seed, the same data gives the same fingerprint, so runs can share a latent cache.
        torch.default_generator.manual_seed(0)
        vae = PatchAutoencoder(config)
    basis = eigenvectors.flip(1)[:, : config.channels]
    vae.encoder.linear.load_state_dict({"weight": basis.T[..., None, None], "bias": -basis.T @ mean})
    vae.decoder.linear.load_state_dict({"weight": basis[..., None, None], "bias": mean})
    vae.set_scale(variances[-config.channels :].mean().item())
    return vae
