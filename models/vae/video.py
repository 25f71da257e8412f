"""Open-Sora 1.2's video VAE: an image VAE on each frame, then a temporal VAE on chunks of 17 frames.

The temporal VAE compresses time only, by a factor of 4. Attribute names are the released checkpoint's keys.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.runtime.config import Config
from models.runtime.distributed import to_device
from models.runtime.rng import BatchRNG
from models.vae.base import Autoencoder, concat_in_time
from models.vae.kl import GroupNorm, KLAutoencoder, KLConfig


@dataclass(frozen=True)
class TemporalConfig(Config):
    in_out_channels: int = 4
    latent_embed_dim: int = 4
    embed_dim: int = 4
    filters: int = 128
    num_res_blocks: int = 4
    channel_multipliers: tuple[int, ...] = (1, 2, 2, 4)
    temporal_downsample: tuple[bool, ...] = (False, True, True)
    num_groups: int = 32


@dataclass(frozen=True)
class VideoConfig(Config):
    """The defaults are the released model."""

    spatial: KLConfig = KLConfig()  # SDXL's weights, but with Stable Diffusion's scale
    temporal: TemporalConfig = TemporalConfig()
    micro_frame_size: int | None = 17  # frames per chunk, or None to treat the whole clip as one chunk


class CausalConv(nn.Module):
    """A 3D convolution padded with zero frames in front and none behind. `stride` applies to time only."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1, bias: bool = True
    ) -> None:
        super().__init__()
        self.front = kernel - stride  # frames of padding
        padding = (0, kernel // 2, kernel // 2)
        self.conv = nn.Conv3d(inputs, outputs, kernel, stride=(stride, 1, 1), padding=padding, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 0, 0, 0, self.front, 0)))


class DepthToTime(CausalConv):
    """Temporal upsampling: output channel 2c + p of frame t becomes channel c of frame 2t + p."""

    def forward(self, x: Tensor) -> Tensor:
        return rearrange(super().forward(x), "b (c p) t h w -> b c (t p) h w", p=2)


class ResBlock(nn.Module):
    """GroupNorm spans all frames of a chunk, so the network is not really causal and cannot be streamed."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1 = GroupNorm(groups, inputs)
        self.conv1 = CausalConv(inputs, outputs, bias=False)
        self.norm2 = GroupNorm(groups, outputs)
        self.conv2 = CausalConv(outputs, outputs, bias=False)
        self.conv3 = nn.Identity() if inputs == outputs else CausalConv(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3(x) + self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


def res_blocks(inputs: int, width: int, config: TemporalConfig) -> nn.Sequential:
    count, groups = config.num_res_blocks, config.num_groups
    return nn.Sequential(*(ResBlock(width if index else inputs, width, groups) for index in range(count)))


class Encoder(nn.Module):
    def __init__(self, config: TemporalConfig) -> None:
        super().__init__()
        widths = [config.filters * multiplier for multiplier in config.channel_multipliers]
        self.conv_in = CausalConv(config.in_out_channels, config.filters, bias=False)
        self.block_res_blocks = nn.ModuleList()
        self.conv_blocks = nn.ModuleList()
        input_widths = [config.filters, *widths]
        downsamples = [*config.temporal_downsample, False]
        for inputs, width, downsample in zip(input_widths, widths, downsamples, strict=False):
            self.block_res_blocks.append(res_blocks(inputs, width, config))
            self.conv_blocks.append(CausalConv(width, width, stride=2) if downsample else nn.Identity())
        self.res_blocks = res_blocks(widths[-1], widths[-1], config)
        self.norm1 = GroupNorm(config.num_groups, widths[-1])
        self.conv2 = CausalConv(widths[-1], 2 * config.latent_embed_dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_in(x)
        for blocks, downsample in zip(self.block_res_blocks, self.conv_blocks, strict=True):
            x = downsample(blocks(x))
        return self.conv2(F.silu(self.norm1(self.res_blocks(x))))


class Decoder(nn.Module):
    def __init__(self, config: TemporalConfig) -> None:
        super().__init__()
        widths = [config.filters * multiplier for multiplier in config.channel_multipliers]
        self.conv1 = CausalConv(config.latent_embed_dim, widths[-1])
        self.res_blocks = res_blocks(widths[-1], widths[-1], config)
        levels = zip([*widths[1:], widths[-1]], widths, strict=True)
        self.block_res_blocks = nn.ModuleList(res_blocks(inputs, width, config) for inputs, width in levels)
        self.conv_blocks = nn.ModuleList()
        for width, upsample in zip(widths[1:], config.temporal_downsample, strict=False):
            self.conv_blocks.append(DepthToTime(width, 2 * width) if upsample else nn.Identity())
        self.norm1 = GroupNorm(config.num_groups, widths[0])
        self.conv_out = CausalConv(widths[0], config.in_out_channels)

    def forward(self, z: Tensor) -> Tensor:
        x = self.res_blocks(self.conv1(z))
        for level in reversed(range(len(self.block_res_blocks))):
            x = self.block_res_blocks[level](x)
            if level > 0:
                x = self.conv_blocks[level - 1](x)
        return self.conv_out(F.silu(self.norm1(x)))


class TemporalVAE(nn.Module):
    def __init__(self, config: TemporalConfig) -> None:
        super().__init__()
        self.factor = 2 ** sum(config.temporal_downsample)  # frames per latent frame
        self.encoder = Encoder(config)
        self.quant_conv = CausalConv(2 * config.latent_embed_dim, 2 * config.embed_dim, 1)
        self.post_quant_conv = CausalConv(config.embed_dim, config.latent_embed_dim, 1)
        self.decoder = Decoder(config)

    def encode(self, x: Tensor) -> Tensor:
        padding = -x.shape[2] % self.factor  # These zero frames go in front, and `decode` drops them.
        return self.quant_conv(self.encoder(F.pad(x, (0, 0, 0, 0, padding, 0))))

    def decode(self, z: Tensor, frames: int) -> Tensor:
        return self.decoder(self.post_quant_conv(z))[:, :, -frames:]


class VideoAutoencoder(Autoencoder):
    kind = "video"
    config_class = VideoConfig
    joins_frames = True
    shift: Tensor

    def __init__(self, config: VideoConfig) -> None:
        super().__init__()
        self.spatial_vae = nn.ModuleDict({"module": KLAutoencoder(config.spatial)})
        self.temporal_vae = TemporalVAE(config.temporal)
        self.config = config
        self.channels = config.temporal.embed_dim
        self.stride = self.images.stride
        self.chunk_frames = config.micro_frame_size or 1
        self.register_buffer("scale", torch.ones(1, self.channels, 1, 1, 1))
        self.register_buffer("shift", torch.zeros(1, self.channels, 1, 1, 1))

    @property
    def images(self) -> KLAutoencoder:
        """The image VAE."""
        return self.spatial_vae["module"]  # type: ignore[return-value]

    def blocks(self) -> list[nn.Module]:
        return self.images.blocks() + [module for module in self.modules() if isinstance(module, ResBlock)]

    def working_precision(self, precision: str) -> str:
        return self.images.working_precision(precision)

    def chunks(self, frames: int) -> list[int]:
        """The frame count of each chunk. The last may be shorter."""
        size = self.config.micro_frame_size or frames
        return [min(size, frames - start) for start in range(0, frames, size)]

    def pieces(self, frames: int, wanted: int) -> list[int]:
        return self.chunks(frames)

    def latent_frames(self, frames: int) -> int:
        return sum(math.ceil(chunk / self.temporal_vae.factor) for chunk in self.chunks(frames))

    def last_frames(self, frames: int) -> list[int]:
        last_frames: list[int] = []
        for chunk in self.chunks(frames):  # each is padded in front
            start = last_frames[-1] + 1 if last_frames else 0
            last_frames += reversed(range(start + chunk - 1, start - 1, -self.temporal_vae.factor))
        return last_frames

    def scaled(self, z: Tensor) -> Tensor:
        # This VAE's `scale` is a divisor. With --cache, the VAE stays on the CPU while the latents do not.
        return (z - to_device(self.shift, z.device)) / to_device(self.scale, z.device)

    def unscaled(self, latents: Tensor) -> Tensor:
        return latents * self.scale + self.shift

    def encode(self, video: Tensor, rng: BatchRNG) -> Tensor:
        chunks = video.split(self.chunks(video.shape[2]), dim=2)
        image_latents = (self.images.sample(self.images.encode(chunk, rng), rng) for chunk in chunks)
        return torch.cat([self.temporal_vae.encode(chunk) for chunk in image_latents], dim=2)

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        lengths = self.chunks(frames)
        chunks = z.split([self.latent_frames(length) for length in lengths], dim=2)
        videos = (
            self.images.decode(self.temporal_vae.decode(chunk, length), length)
            for chunk, length in zip(chunks, lengths, strict=True)
        )
        return concat_in_time(videos, frames)
