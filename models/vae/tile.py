"""An autoencoder for footage of one simple object: each tile of 32x32 pixels becomes a single vector.

A small transformer cannot make many tokens agree on an edge to a fraction of a pixel. Here the decoder draws the edge.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.runtime.rng import BatchRNG
from models.vae.base import Autoencoder, frame_by_frame

FRAMES_AT_ONCE = 8
GREY = -0.75  # pixels are coded as their offset from it, so that a dark ground is near zero
IMAGES, PATCHES = (
    "n c (h i p) (w j q)",
    "n h w (i j) (c p q)",
)  # h x w tiles, of i x j patches, of p x q pixels


@dataclass(frozen=True)
class TileConfig:
    stride: int = 32
    patch: int = 8
    channels: int = 16
    width: int = 96


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class TileAutoencoder(Autoencoder):
    """One network serves all patches of a tile, and is told each one's place, so what it learns holds anywhere."""

    kind = "tile"
    has_posterior = False
    scale = 1.0  # latents have a root mean square of one

    def __init__(self, config: TileConfig) -> None:
        super().__init__()
        self.config, self.channels, self.stride = config, config.channels, config.stride
        D, pixels, self.side = config.width, 3 * config.patch**2, config.stride // config.patch
        self.read = nn.Sequential(nn.Linear(pixels, D), Residual(D))
        self.read_place, self.weigh = nn.Linear(2, D), nn.Linear(D, 1, bias=False)
        self.to_latent = nn.Sequential(Residual(D), nn.Linear(D, self.channels))
        self.from_latent = nn.Sequential(nn.Linear(self.channels, D), Residual(D))
        self.draw_place = nn.Linear(2, D)
        self.draw = nn.Sequential(Residual(D), Residual(D), Residual(D), nn.Linear(D, pixels))
        for name, parameter in self.named_parameters():
            zero = name.endswith("bias") or name.startswith("draw.3")
            nn.init.normal_(parameter, std=0 if zero else parameter.shape[1] ** -0.5)

    def blocks(self) -> list[nn.Module]:
        return [self.read, self.draw]

    def places(self, device: torch.device) -> Tensor:
        """The centres of a tile's patches (side², 2), within [-3, 3]."""
        centres = (torch.arange(self.side, device=device) + 0.5) * (6 / self.side) - 3
        return torch.cartesian_prod(centres, centres)

    def encode_images(self, images: Tensor) -> Tensor:
        """(N, 3, H, W) -> (N, C, h, w), by a weighted mean of patches. Pixels past the last whole tile are dropped."""
        height, width = (side - side % self.stride for side in images.shape[2:])
        sizes = {"i": self.side, "j": self.side, "p": self.config.patch, "q": self.config.patch}
        h = self.read(rearrange(images[..., :height, :width] - GREY, f"{IMAGES} -> {PATCHES}", **sizes))
        pooled = (self.weigh(h).softmax(-2) * (h + self.read_place(self.places(h.device)))).sum(-2)
        return F.rms_norm(self.to_latent(pooled).float(), [self.channels]).permute(0, 3, 1, 2)

    def decode_images(self, z: Tensor) -> Tensor:
        h = self.from_latent(z.permute(0, 2, 3, 1))[..., None, :] + self.draw_place(self.places(z.device))
        return (
            rearrange(self.draw(h), f"{PATCHES} -> {IMAGES}", i=self.side, c=3, p=self.config.patch) + GREY
        )

    def encode(self, video: Tensor, draws: BatchRNG) -> Tensor:
        return frame_by_frame(self.encode_images, video, FRAMES_AT_ONCE)

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        return frame_by_frame(self.decode_images, z, FRAMES_AT_ONCE)
