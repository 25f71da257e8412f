"""The KL-regularised image VAE of Stable Diffusion, SDXL and MAR (kl16), applied to a video frame by frame.

Attribute names follow diffusers' AutoencoderKL, so that its checkpoints load.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers import attention, autocast_device
from models.runtime.config import Config
from models.runtime.rng import BatchRNG
from models.vae.base import Autoencoder, frame_by_frame

MAX_PIXELS = 2048 * 2048  # in the images of one call, which bounds the memory at any batch size


@dataclass(frozen=True)
class KLConfig(Config):
    """The defaults are Stable Diffusion's."""

    widths: tuple[int, ...] = (128, 256, 512, 512)
    res_blocks: int = 2
    latent_channels: int = 4
    groups: int = 32  # GroupNorm groups
    encoder_attention: tuple[int, ...] = ()  # the levels that have attention; level 0 is full resolution
    decoder_attention: tuple[int, ...] = ()
    scale: float = 0.18215  # A generative model sees the posterior sample times this factor.


def conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class GroupNorm(nn.GroupNorm):
    """Unless it is being trained, it keeps its input's dtype, as in Open-Sora.

    CUDA's autocast would copy the input to float32, though the kernel sums in float32 anyway.
    """

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and self.weight.requires_grad:
            return super().forward(x)
        with torch.autocast(autocast_device(x), enabled=False):
            return F.group_norm(
                x, self.num_groups, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps
            )


class ResBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1 = GroupNorm(groups, inputs, eps=1e-6)
        self.conv1 = conv(inputs, outputs)
        self.norm2 = GroupNorm(groups, outputs, eps=1e-6)
        self.conv2 = conv(outputs, outputs)
        self.conv_shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x), inplace=True))
        return self.conv_shortcut(x) + self.conv2(F.silu(self.norm2(h), inplace=True))


class Attention(nn.Module):
    """Single-head self-attention over all positions of an image."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.group_norm = GroupNorm(groups, width, eps=1e-6)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        h = self.group_norm(x).flatten(2).transpose(1, 2)[:, :, None]  # (B, H W, 1 head, C)
        h = self.to_out(attention(self.to_q(h), self.to_k(h), self.to_v(h)))
        return x + h[:, :, 0].transpose(1, 2).unflatten(2, x.shape[2:])


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))  # The original pads only the right and the bottom.


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(autocast_device(x), enabled=False):  # CUDA's would repeat the pixels in float32
            x = F.interpolate(x, scale_factor=2.0)
        return self.conv(x)


class Level(nn.Module):
    """Residual blocks, the first `attentions` of them followed by attention, then an optional resize."""

    def __init__(
        self, inputs: int, width: int, blocks: int, attentions: int, groups: int, resize: str = ""
    ) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(ResBlock(width if i else inputs, width, groups) for i in range(blocks))
        self.attentions = nn.ModuleList(Attention(width, groups) for _ in range(attentions))
        self.downsamplers = nn.Sequential(Downsample(width)) if resize == "down" else nn.Sequential()
        self.upsamplers = nn.Sequential(Upsample(width)) if resize == "up" else nn.Sequential()

    def forward(self, x: Tensor) -> Tensor:
        for index, resnet in enumerate(self.resnets):
            x = resnet(x)
            if index < len(self.attentions):
                x = self.attentions[index](x)
        return self.upsamplers(self.downsamplers(x))


class Encoder(nn.Sequential):
    def __init__(self, config: KLConfig) -> None:
        super().__init__()
        widths, blocks, groups = config.widths, config.res_blocks, config.groups
        self.conv_in = conv(3, widths[0])
        self.down_blocks = nn.Sequential()
        for level, width in enumerate(widths):
            inputs = widths[max(level - 1, 0)]
            attentions = blocks if level in config.encoder_attention else 0
            resize = "down" if level < len(widths) - 1 else ""
            self.down_blocks.append(Level(inputs, width, blocks, attentions, groups, resize))
        self.mid_block = Level(widths[-1], widths[-1], blocks=2, attentions=1, groups=groups)
        self.conv_norm_out = GroupNorm(groups, widths[-1], eps=1e-6)
        self.activation = nn.SiLU()
        self.conv_out = conv(widths[-1], 2 * config.latent_channels)


class Decoder(nn.Sequential):
    def __init__(self, config: KLConfig) -> None:
        super().__init__()
        widths, groups = config.widths, config.groups
        blocks = config.res_blocks + 1  # Each level has one block more than in the encoder.
        self.conv_in = conv(config.latent_channels, widths[-1])
        self.mid_block = Level(widths[-1], widths[-1], blocks=2, attentions=1, groups=groups)
        self.up_blocks = nn.Sequential()
        for level, width in reversed(list(enumerate(widths))):
            inputs = widths[min(level + 1, len(widths) - 1)]
            attentions = blocks if level in config.decoder_attention else 0
            resize = "up" if level > 0 else ""
            self.up_blocks.append(Level(inputs, width, blocks, attentions, groups, resize))
        self.conv_norm_out = GroupNorm(groups, widths[0], eps=1e-6)
        self.activation = nn.SiLU()
        self.conv_out = conv(widths[0], 3)


class KLAutoencoder(Autoencoder):
    kind = "kl"
    config_class = KLConfig
    force_upcast = True  # diffusers' setting and its default: SDXL's activations overflow in fp16.

    def __init__(self, config: KLConfig) -> None:
        super().__init__()
        self.config = config
        self.channels = config.latent_channels
        self.scale = config.scale
        self.stride = 2 ** (len(config.widths) - 1)
        self.encoder = Encoder(config)
        self.quant_conv = nn.Conv2d(2 * self.channels, 2 * self.channels, 1)
        self.post_quant_conv = nn.Conv2d(self.channels, self.channels, 1)
        self.decoder = Decoder(config)

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, (ResBlock, Attention))]

    def working_precision(self, precision: str) -> str:
        return "fp32" if self.force_upcast and precision == "fp16" else precision

    def each_frame(self, first: nn.Module, second: nn.Module, x: Tensor, upscale: int = 1) -> Tensor:
        """Apply `first` and then `second` to every frame of x (B, C, T, H, W), which grows by `upscale`."""
        device = autocast_device(x)
        in_fp16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
        if in_fp16 and self.force_upcast:
            with torch.autocast(device, enabled=False):
                return self.each_frame(first, second, x.float(), upscale)

        B, _, _, H, W = x.shape
        max_images = max(1, MAX_PIXELS // (H * W * upscale**2))
        # A CPU gains nothing from more frames at once, and much from the channels-last layout.
        frames_at_once = 1 if x.is_cpu else max(1, max_images // B)
        layout = torch.channels_last if x.is_cpu else torch.preserve_format

        def network(images: Tensor) -> Tensor:
            pieces = images.to(memory_format=layout).split(max_images)
            return torch.cat([second(first(piece)) for piece in pieces])

        return frame_by_frame(network, x, frames_at_once)

    def encode(self, video: Tensor, rng: BatchRNG) -> Tensor:
        return self.each_frame(self.encoder, self.quant_conv, video)

    def reconstruct(self, z: Tensor, frames: int) -> Tensor:
        return self.each_frame(self.post_quant_conv, self.decoder, z, upscale=self.stride)
