"""What takes the autoencoder's place in the pixel recipe: it standardises pixels, and compresses nothing."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from einops import rearrange
from torch import Tensor, nn

from models.runtime.config import Config, Factor, Width
from models.runtime.rng import BatchRNG
from models.vae.base import Autoencoder


@dataclass(frozen=True)
class PixelConfig(Config):
    frames: Width = 2  # consecutive frames that are stacked as channels, and so share their tokens
    deviation: Factor = 0.5  # the standard deviation of the scaled pixels


class Pixels(Autoencoder):
    kind = "pixel"
    config_class = PixelConfig
    is_small = True
    is_trainable = False
    joins_frames = True
    has_posterior = False
    stride = 1

    def __init__(self, config: PixelConfig) -> None:
        super().__init__()
        self.config = config
        self.channels = 3 * config.frames
        self.chunk_frames = config.frames
        self.mean = nn.Parameter(torch.zeros(3, 1, 1, 1))
        self.scale = nn.Parameter(torch.ones(()))

    def blocks(self) -> list[nn.Module]:
        return []

    def latent_frames(self, frames: int) -> int:
        return -(-frames // self.chunk_frames)

    def last_frames(self, frames: int) -> list[int]:
        return [min(start + self.chunk_frames, frames) - 1 for start in range(0, frames, self.chunk_frames)]

    def pieces(self, frames: int, wanted: int) -> list[int]:
        return [frames]

    def encode(self, video: Tensor, rng: BatchRNG) -> Tensor:
        """The last frame repeats to fill its stack, so a still is a stack of equal frames."""
        if missing := -video.shape[2] % self.chunk_frames:
            video = torch.cat([video, *[video[:, :, -1:]] * missing], dim=2)
        return rearrange(video - self.mean, "b c (t k) h w -> b (k c) t h w", k=self.chunk_frames)

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        video = rearrange(z, "b (k c) t h w -> b c (t k) h w", k=self.chunk_frames)
        return video[:, :, :frames] + self.mean


@torch.no_grad()
def fit_pixels(config: PixelConfig, videos: Iterable[Tensor]) -> Pixels:
    """Measure the mean colour and the spread of these videos (B, 3, T, H, W). CPU only."""
    # NumPy's sums, unlike torch's, do not depend on the number of threads, which the fingerprint must not.
    arrays = (video.double().numpy() for video in videos)
    moments = [[array.mean((0, 2, 3, 4)), (array**2).mean((0, 2, 3, 4))] for array in arrays]
    mean, mean_square = torch.from_numpy(np.mean(moments, axis=0))
    pixels = Pixels(config)
    pixels.mean.copy_(mean.view(3, 1, 1, 1))
    pixels.scale.fill_(config.deviation / (mean_square - mean**2).mean().clamp(min=1e-4).sqrt())
    return pixels
