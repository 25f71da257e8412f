"""Wan 2.1's causal 3-D VAE, with the original's keys. It takes 1 + 4 n frames to 1 + n latent frames.

A frame's latents depend only on earlier frames, so a clip passes through in pieces, and memory does not grow
with its length. Between pieces, `history` holds the last input frames of each layer that looks back in time.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.layers import attention, autocast_device
from models.runtime.config import Config
from models.runtime.rng import BatchRNG
from models.vae.base import Autoencoder, Grid, concat_in_time, frame_by_frame

History = dict[nn.Module, Tensor]


@dataclass(frozen=True)
class WanVAEConfig(Config):
    """The defaults are the released VAE's. The original's file does not hold the latents' statistics."""

    widths: tuple[int, ...] = (96, 192, 384, 384)
    res_blocks: int = 2
    temporal_downsample: tuple[bool, ...] = (False, True, True)  # after each level but the last
    # fmt: off
    mean: tuple[float, ...] = (-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
                               0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921)
    std: tuple[float, ...] = (2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
                              3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.9160)
    # fmt: on


class Causal(nn.Module):
    """A layer whose `forward` also takes the history."""


class Layers(nn.ModuleList, Causal):
    def forward(self, x: Tensor, history: History) -> Tensor:
        for layer in self:
            x = layer(x, history) if isinstance(layer, Causal) else layer(x)
        return x


class CausalConv(nn.Conv3d, Causal):
    """A convolution over three frames: the present one and the two before it, which are zeros at first."""

    def __init__(self, channels: int, out: int, side: int = 3) -> None:
        super().__init__(channels, out, (3, side, side), padding=(0, side // 2, side // 2))

    def forward(self, x: Tensor, history: History) -> Tensor:  # type: ignore[override]
        x = torch.cat([history[self], x], dim=2) if self in history else F.pad(x, (0, 0, 0, 0, 2, 0))
        history[self] = x[:, :, -2:].clone()  # a view would keep all of x alive
        return super().forward(x)


class ChannelNorm(nn.Module):
    """RMS norm over the channels of a tensor with `axes` further axes."""

    def __init__(self, channels: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels, *[1] * axes))

    def forward(self, x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).clamp(min=1e-12)
        return x * (len(self.gamma) ** 0.5 / norm).to(x.dtype) * self.gamma.to(x.dtype)


def norm_and_conv(channels: int, out: int) -> list[nn.Module]:
    return [ChannelNorm(channels), nn.SiLU(), CausalConv(channels, out)]


class ResidualBlock(Causal):
    def __init__(self, channels: int, out: int) -> None:
        super().__init__()
        layers = [*norm_and_conv(channels, out), *norm_and_conv(out, out)]
        layers.insert(-1, nn.Identity())  # in place of the original's dropout, to keep the keys' indices
        self.residual = Layers(layers)
        self.shortcut = nn.Conv3d(channels, out, 1) if channels != out else nn.Identity()

    def forward(self, x: Tensor, history: History) -> Tensor:
        return self.shortcut(x) + self.residual(x, history)


class FrameAttention(nn.Module):
    """One head of self-attention within each frame."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(channels, axes=2)
        self.to_qkv = nn.Conv2d(channels, 3 * channels, 1)
        self.proj = nn.Conv2d(channels, channels, 1)

    def attend(self, images: Tensor) -> Tensor:
        qkv = rearrange(self.to_qkv(self.norm(images)), "b (three c) h w -> three b (h w) 1 c", three=3)
        q, k, v = qkv.contiguous()
        return self.proj(rearrange(attention(q, k, v), "b (h w) 1 c -> b c h w", h=images.shape[2]))

    def forward(self, x: Tensor) -> Tensor:
        return x + frame_by_frame(self.attend, x, x.shape[2])


class Downsample(Causal):
    """Halves the height and the width and, if `temporal`, the frames after the first."""

    def __init__(self, channels: int, temporal: bool) -> None:
        super().__init__()
        self.resample = nn.Sequential(
            nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(channels, channels, 3, stride=2)
        )
        self.time_conv = nn.Conv3d(channels, channels, (3, 1, 1), stride=(2, 1, 1)) if temporal else None

    def forward(self, x: Tensor, history: History) -> Tensor:
        x = frame_by_frame(self.resample, x, x.shape[2])
        if self.time_conv is None:
            return x
        previous = history.get(self)
        history[self] = x[:, :, -1:].clone()
        return x if previous is None else self.time_conv(torch.cat([previous, x], dim=2))


class Upsample(Causal):
    """Doubles the height and the width and, if `temporal`, the frames after the first."""

    def __init__(self, channels: int, out: int, temporal: bool) -> None:
        super().__init__()
        self.resample = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(channels, out, 3, padding=1))
        self.time_conv = CausalConv(channels, 2 * channels, side=1) if temporal else None

    def forward(self, x: Tensor, history: History) -> Tensor:
        if self.time_conv is not None and self in history:  # so the convolution never sees the first frame
            x = rearrange(self.time_conv(x, history), "b (two c) t h w -> b c (t two) h w", two=2)
        history[self] = x.new_empty(0)  # marks that the first frame has passed
        return frame_by_frame(self.resample, x, x.shape[2])


def middle(channels: int) -> Layers:
    return Layers(
        [ResidualBlock(channels, channels), FrameAttention(channels), ResidualBlock(channels, channels)]
    )


class Encoder(nn.Module):
    def __init__(self, config: WanVAEConfig) -> None:
        super().__init__()
        channels = config.widths[0]
        self.conv1 = CausalConv(3, channels)
        self.downsamples = Layers()
        for level, width in enumerate(config.widths):
            if level:
                self.downsamples.append(Downsample(channels, config.temporal_downsample[level - 1]))
            for _ in range(config.res_blocks):
                self.downsamples.append(ResidualBlock(channels, width))
                channels = width
        self.middle = middle(channels)
        self.head = Layers(norm_and_conv(channels, 2 * len(config.mean)))

    def forward(self, x: Tensor, history: History) -> Tensor:
        for stage in (self.conv1, self.downsamples, self.middle, self.head):
            x = stage(x, history)
        return x


class Decoder(nn.Module):
    def __init__(self, config: WanVAEConfig) -> None:
        super().__init__()
        channels = config.widths[-1]
        self.conv1 = CausalConv(len(config.mean), channels)
        self.middle = middle(channels)
        self.upsamples = Layers()
        for level, width in enumerate(reversed(config.widths)):
            if level:
                self.upsamples.append(Upsample(channels, channels // 2, config.temporal_downsample[-level]))
                channels //= 2
            for _ in range(config.res_blocks + 1):
                self.upsamples.append(ResidualBlock(channels, width))
                channels = width
        self.head = Layers(norm_and_conv(channels, 3))

    def forward(self, x: Tensor, history: History) -> Tensor:
        for stage in (self.conv1, self.middle, self.upsamples, self.head):
            x = stage(x, history)
        return x


class WanAutoencoder(Autoencoder):
    kind = "wan"
    config_class = WanVAEConfig
    halves: tuple[type, type] = (Encoder, Decoder)
    grid = Grid(frames=4, side=16)  # a stride of 8, and the transformer's patches are 2 x 2
    is_trainable = False
    joins_frames = True
    has_posterior = False  # the original encodes to the posterior's mean

    def __init__(self, config: WanVAEConfig) -> None:
        super().__init__()
        self.config = config
        self.channels = len(config.mean)
        self.stride = 2 ** (len(config.widths) - 1)
        self.time_stride = 2 ** sum(config.temporal_downsample)
        self.encoder, self.decoder = (half(config) for half in self.halves)
        self.conv1 = nn.Conv3d(2 * self.channels, 2 * self.channels, 1)
        self.conv2 = nn.Conv3d(self.channels, self.channels, 1)
        self.statistics = torch.tensor([config.mean, config.std], device="cpu").view(2, -1, 1, 1, 1)

    def working_precision(self, precision: str) -> str:
        return "bf16" if precision == "bf16" else "fp32"

    def own_precision(self, x: Tensor) -> Any:
        """A context in which the weights' dtype holds, whatever the caller's autocast."""
        return torch.autocast(autocast_device(x), enabled=False)

    def latent_frames(self, frames: int) -> int:
        Grid(frames=self.time_stride).check_frames(frames)
        return 1 + (frames - 1) // self.time_stride

    def last_frames(self, frames: int) -> list[int]:
        return list(range(0, frames, self.time_stride))

    def pieces(self, frames: int, wanted: int) -> list[int]:
        return [frames]

    def scaled(self, z: Tensor) -> Tensor:
        self.statistics = self.statistics.to(z.device)  # only the first call copies
        mean, std = self.statistics
        return (z - mean) / std

    def unscaled(self, latents: Tensor) -> Tensor:
        mean, std = self.statistics.to(latents.device)
        return latents * std + mean

    def encode(self, video: Tensor, rng: BatchRNG) -> Tensor:
        sizes = [1] + [self.time_stride] * (self.latent_frames(video.shape[2]) - 1)
        history: History = {}
        with self.own_precision(video):
            features = [
                self.encoder(piece.to(self.conv1.weight), history) for piece in video.split(sizes, dim=2)
            ]
            mean, _ = self.conv1(torch.cat(features, dim=2)).chunk(2, dim=1)
        return mean

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        history: History = {}
        with self.own_precision(z):
            pieces = self.conv2(z.to(self.conv2.weight)).split(1, dim=2)
            return concat_in_time((self.decoder(piece, history) for piece in pieces), frames)
