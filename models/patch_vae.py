"""The autoencoder that needs no download: PCA of pixel patches, with a small network beside it that starts at zero."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.autoencoder import Autoencoder
from models.draws import Draws


@dataclass(frozen=True)
class PatchConfig:
    stride: int = 8
    channels: int = 12
    width: int = 64
    deviation: float = 0.5  # of the scaled latents


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), nn.Conv2d(width, width, 3, padding=1), nn.SiLU(), nn.Conv2d(width, width, 1))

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

    def patches(self, video: Tensor) -> Tensor:
        """(B, 3, T, H, W) -> (B T, 3 stride², h, w). Pixels past the last whole patch are dropped."""
        height, width = (side - side % self.stride for side in video.shape[3:])
        pattern = "b c t (h p) (w q) -> (b t) h w (c p q)"
        return rearrange(video[..., :height, :width], pattern, p=self.stride, q=self.stride).permute(0, 3, 1, 2)

    def encode(self, video: Tensor, draws: Draws) -> Tensor:
        return rearrange(self.encoder(self.patches(video)), "(b t) c h w -> b c t h w", b=len(video))

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        patches = self.decoder(rearrange(z, "b c t h w -> (b t) c h w"))
        return rearrange(F.pixel_shuffle(patches, self.stride), "(b t) c h w -> b c t h w", b=len(z))

    @torch.no_grad()
    def fit(self, videos: Iterable[Tensor]) -> None:
        """Set the linear maps to the principal components of these clips' patches. All of it runs on the CPU."""
        moments = torch.zeros(2 * (3 * self.stride**2 + 1,), dtype=torch.float64)
        for video in videos:
            rows = F.pad(self.patches(video).permute(0, 2, 3, 1).flatten(0, 2).double(), (0, 1), value=1)
            moments += rows.T @ rows  # the column of ones gives the sum and the count
        moments = moments / moments[-1, -1]
        mean = moments[-1, :-1]
        variances, vectors = torch.linalg.eigh(moments[:-1, :-1] - mean.outer(mean))
        basis = vectors.flip(1)[:, : self.channels]
        weights = {"encoder": (basis.T, -basis.T @ mean), "decoder": (basis, mean)}
        for name, (weight, bias) in weights.items():
            self.get_submodule(name + ".linear").load_state_dict({"weight": weight[..., None, None], "bias": bias})
        self.scale.copy_(self.config.deviation / variances[-self.channels :].mean().clamp(min=1e-4).sqrt())
