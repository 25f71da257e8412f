"""An autoencoder for footage of one simple object: each tile of 32x32 pixels becomes a single latent vector.

A small diffusion transformer cannot make many tokens agree on an edge to a fraction of a pixel. With one
token per tile, the decoder draws the edge instead.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.runtime.config import Config, Width
from models.runtime.console import require
from models.runtime.rng import BatchRNG
from models.vae.base import Autoencoder, frame_by_frame

FRAMES_AT_ONCE = 8
GREY = -0.75  # Pixels are encoded as their offset from this value, so that a dark background is near zero.
# In these einops patterns, an image has h x w tiles, a tile has i x j patches, and a patch has p x q pixels.
IMAGES = "n c (h i p) (w j q)"
PATCHES = "n h w (i j) (c p q)"


@dataclass(frozen=True)
class TileConfig(Config):
    stride: Width = 32  # the side of a tile, in pixels
    patch: Width = 8  # the side of a patch, in pixels
    channels: Width = 16
    width: Width = 96

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.stride % self.patch == 0, "model.stride must be a multiple of model.patch")


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class TileAutoencoder(Autoencoder):
    """All patches of a tile share one MLP, which is told their positions, so what it learns holds anywhere.

    The encoder embeds patches (`read`), pools them by softmax weights (`weigh`), and applies `to_latent`.
    The decoder is `from_latent`, then `draw` per patch. `read_place` and `draw_place` embed the positions.
    """

    kind = "tile"
    config_class = TileConfig
    is_small = True
    has_posterior = False
    scale = 1.0  # The latents are already normalised to a root mean square of one.

    def __init__(self, config: TileConfig) -> None:
        super().__init__()
        self.config = config
        self.channels = config.channels
        self.stride = config.stride
        self.side = config.stride // config.patch  # patches along a side of a tile
        D = config.width
        patch_dim = 3 * config.patch**2
        self.read = nn.Sequential(nn.Linear(patch_dim, D), Residual(D))
        self.read_place = nn.Linear(2, D)
        self.weigh = nn.Linear(D, 1, bias=False)
        self.to_latent = nn.Sequential(Residual(D), nn.Linear(D, self.channels))
        self.from_latent = nn.Sequential(nn.Linear(self.channels, D), Residual(D))
        self.draw_place = nn.Linear(2, D)
        self.draw = nn.Sequential(Residual(D), Residual(D), Residual(D), nn.Linear(D, patch_dim))
        for name, parameter in self.named_parameters():
            starts_at_zero = name.endswith("bias") or name.startswith("draw.3")  # draw.3 is the last layer.
            nn.init.normal_(parameter, std=0 if starts_at_zero else parameter.shape[1] ** -0.5)

    def blocks(self) -> list[nn.Module]:
        return [self.read, self.draw]

    def places(self, device: torch.device) -> Tensor:
        """The coordinates of the patch centres in a tile: (side², 2), within [-3, 3]."""
        centres = (torch.arange(self.side, device=device) + 0.5) * (6 / self.side) - 3
        return torch.cartesian_prod(centres, centres)

    def encode_images(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, C, H // stride, W // stride). Pixels past the last whole tile are dropped."""
        height, width = (side - side % self.stride for side in images.shape[2:])
        sizes = {"i": self.side, "j": self.side, "p": self.config.patch, "q": self.config.patch}
        h = self.read(rearrange(images[..., :height, :width] - GREY, f"{IMAGES} -> {PATCHES}", **sizes))
        weights = self.weigh(h).softmax(-2)  # over the patches of a tile
        pooled = (weights * (h + self.read_place(self.places(h.device)))).sum(-2)
        return F.rms_norm(self.to_latent(pooled).float(), [self.channels]).permute(0, 3, 1, 2)

    def decode_images(self, z: Tensor) -> Tensor:
        h = self.from_latent(z.permute(0, 2, 3, 1))[..., None, :] + self.draw_place(self.places(z.device))
        images = rearrange(self.draw(h), f"{PATCHES} -> {IMAGES}", i=self.side, c=3, p=self.config.patch)
        return images + GREY

    def encode(self, video: Tensor, rng: BatchRNG) -> Tensor:
        return frame_by_frame(self.encode_images, video, FRAMES_AT_ONCE)

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        return frame_by_frame(self.decode_images, z, FRAMES_AT_ONCE)
