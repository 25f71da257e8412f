"""The VAE of Wan 2.2's TI2V-5B, with the original's keys. It has the layers of wan.py, at a stride of 16.

Pixels are first folded 2 x 2 into channels, and a shortcut without weights runs around each level.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.vae.base import Grid
from models.vae.wan import (
    Causal,
    CausalConv,
    Downsample,
    History,
    Layers,
    ResidualBlock,
    Upsample,
    WanAutoencoder,
    WanVAEConfig,
    middle,
    norm_and_conv,
)


@dataclass(frozen=True)
class Wan22VAEConfig(WanVAEConfig):
    widths: tuple[int, ...] = (160, 320, 640, 640)
    decoder_widths: tuple[int, ...] = (1024, 1024, 512, 256)
    # fmt: off
    mean: tuple[float, ...] = (
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    )
    std: tuple[float, ...] = (
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    )
    # fmt: on


def residual_blocks(channels: int, out: int, count: int) -> Layers:
    return Layers(ResidualBlock(out if index else channels, out) for index in range(count))


class DownLevel(Causal):
    """`temporal` says whether it halves the frames too. It is None for the last level, which halves nothing."""

    def __init__(self, channels: int, out: int, count: int, temporal: bool | None) -> None:
        super().__init__()
        self.downsamples = residual_blocks(channels, out, count)
        if temporal is not None:
            self.downsamples.append(Downsample(out, temporal))
        self.time = 2 if temporal else 1
        self.side = 1 if temporal is None else 2

    def forward(self, x: Tensor, history: History) -> Tensor:
        output = self.downsamples(x, history)
        x = F.pad(x, (0, 0, 0, 0, x.shape[2] % self.time, 0))  # the lone first frame gets zeros before it
        x = rearrange(
            x, "b c (t f) (h i) (w j) -> b (c f i j) t h w", f=self.time, i=self.side, j=self.side
        )
        return output + x.unflatten(1, (output.shape[1], -1)).mean(2)


class UpLevel(Causal):
    """The reverse of DownLevel, but the last level has no shortcut."""

    def __init__(self, channels: int, out: int, count: int, temporal: bool | None) -> None:
        super().__init__()
        self.upsamples = residual_blocks(channels, out, count)
        if temporal is not None:
            self.upsamples.append(Upsample(out, out, temporal))
        self.temporal = temporal

    def forward(self, x: Tensor, history: History) -> Tensor:
        output = self.upsamples(x, history)
        if self.temporal is None:
            return output
        time = 2 if self.temporal else 1
        x = x.repeat_interleave(output.shape[1] * time * 4 // x.shape[1], dim=1)
        x = rearrange(x, "b (c f i j) t h w -> b c (t f) (h i) (w j)", f=time, i=2, j=2)
        return output + x[:, :, -output.shape[2] :]  # the first frame is not doubled


class Encoder(nn.Module):
    def __init__(self, config: Wan22VAEConfig) -> None:
        super().__init__()
        widths = config.widths
        self.conv1 = CausalConv(12, widths[0])
        levels = zip((widths[0], *widths[:-1]), widths, (*config.temporal_downsample, None), strict=True)
        self.downsamples = Layers(
            DownLevel(channels, out, config.res_blocks, temporal) for channels, out, temporal in levels
        )
        self.middle = middle(widths[-1])
        self.head = Layers(norm_and_conv(widths[-1], 2 * len(config.mean)))

    def forward(self, x: Tensor, history: History) -> Tensor:
        x = rearrange(x, "b c t (h row) (w column) -> b (c column row) t h w", row=2, column=2)
        for stage in (self.conv1, self.downsamples, self.middle, self.head):
            x = stage(x, history)
        return x


class Decoder(nn.Module):
    def __init__(self, config: Wan22VAEConfig) -> None:
        super().__init__()
        widths = config.decoder_widths
        self.conv1 = CausalConv(len(config.mean), widths[0])
        self.middle = middle(widths[0])
        levels = zip(
            (widths[0], *widths[:-1]), widths, (*config.temporal_downsample[::-1], None), strict=True
        )
        self.upsamples = Layers(
            UpLevel(channels, out, config.res_blocks + 1, temporal) for channels, out, temporal in levels
        )
        self.head = Layers(norm_and_conv(widths[-1], 12))

    def forward(self, x: Tensor, history: History) -> Tensor:
        for stage in (self.conv1, self.middle, self.upsamples, self.head):
            x = stage(x, history)
        return rearrange(x, "b (c column row) t h w -> b c t (h row) (w column)", row=2, column=2)


class Wan22Autoencoder(WanAutoencoder):
    kind = "wan22"
    config_class = Wan22VAEConfig
    grid = Grid(frames=4, side=32)
    halves = (Encoder, Decoder)

    def __init__(self, config: Wan22VAEConfig) -> None:
        super().__init__(config)
        self.stride *= 2
