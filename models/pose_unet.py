"""PIDM's pose-guided UNet, its diffusion loss, and DDIM and DDPM sampling with classifier-free guidance.

The UNet denoises a person in pixel space. The target pose enters as extra input channels, and the
appearance through cross-attention to the features that a texture encoder computes from a source photo.

Attribute names are the keys of PIDM's checkpoints. Parameters that those hold but never use are left out.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.gaussian import GaussianDiffusion
from models.layers import attention, autocast_device, sinusoidal_embedding
from models.runtime.config import Amount, Config, Count, Depth, Fraction, SamplingSteps, Size, Width
from models.runtime.console import require
from models.runtime.rng import BatchRNG


@dataclass(frozen=True)
class PoseConfig(Config):
    """The defaults are the released model."""

    in_channels: Width = 23  # the noisy image (3), then the pose map (20)
    out_channels: Width = 6  # the prediction (3), then the learned variance (3)
    model_channels: Width = 128
    embed_channels: Width = 512
    channel_mult: tuple[Width, ...] = (1, 1, 2, 2, 4, 4)
    num_res_blocks: Depth = 2
    # Level 0 is the full resolution. The middle block always has attention.
    attention_levels: tuple[Count, ...] = (3, 4, 5)
    dropout: Fraction = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.channel_mult, "model.channel_mult needs a number for each level")
        require(self.dropout < 1, "model.dropout must be below 1")

    def stages(self) -> list[tuple[int, int, int]]:
        """For each input block: its level, its index within that level, and its output channels."""
        widths = [self.model_channels * multiplier for multiplier in self.channel_mult]
        stages = []
        for level, width in enumerate(widths):
            stages.append((level, 0, widths[max(level - 1, 0)]))  # downsampling keeps the previous width
            stages += [(level, index, width) for index in range(1, self.num_res_blocks + 1)]
        return stages


class Norm(nn.GroupNorm):
    """In x's dtype. The kernel computes in float32, so autocast's float32 copy of x would only move bytes."""

    def __init__(self, width: int) -> None:
        super().__init__(min(32, width), width)

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.weight.dtype if x.is_cpu else x.dtype  # only the CPU's kernel takes mixed dtypes
        with torch.autocast(autocast_device(x), enabled=False):
            return F.group_norm(x, self.num_groups, self.weight.to(dtype), self.bias.to(dtype), self.eps)


def conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def zero_init(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def resample(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Halve or double x to `size`. Halving rounds up and doubling crops, so that any image size works."""
    if size[0] * size[1] < x.shape[2] * x.shape[3]:
        return F.avg_pool2d(x, 2, ceil_mode=True)
    return F.interpolate(x, scale_factor=2.0)[:, :, : size[0], : size[1]]


class ResBlock(nn.Module):
    def __init__(self, inputs: int, width: int, config: PoseConfig, timed: bool = True) -> None:
        """`timed` blocks take the timestep embedding. Those of the texture encoder do not."""
        super().__init__()
        self.in_layers = nn.Sequential(Norm(inputs), nn.SiLU(), conv(inputs, width))
        self.emb_layers: nn.Sequential | None = None
        if timed:
            self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(config.embed_channels, 2 * width))
        self.out_layers = nn.Sequential(
            Norm(width), nn.SiLU(), nn.Dropout(config.dropout), zero_init(conv(width, width))
        )
        self.skip_connection = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, x: Tensor, time: Tensor | None, size: tuple[int, ...] | None = None) -> Tensor:
        """`time` is the timestep embedding. With `size`, the block downsamples or upsamples to it."""
        in_norm, in_act, in_conv = self.in_layers
        out_norm, out_act, dropout, out_conv = self.out_layers
        h = in_act(in_norm(x))
        if size:
            h, x = resample(h, size), resample(x, size)
        h = out_norm(in_conv(h))
        if self.emb_layers:
            scale, shift = self.emb_layers(time)[:, :, None, None].chunk(2, dim=1)
            h = torch.addcmul(shift, h, 1 + scale)
        return self.skip_connection(x) + out_conv(dropout(out_act(h)))


def pointwise(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply a Conv1d of kernel size 1 as a linear layer, to x (B, H W, C)."""
    return F.linear(x, layer.get_parameter("weight")[:, :, 0], layer.get_parameter("bias"))


def repeat_for_guidance(x: Tensor, other: Tensor) -> Tensor:
    """Double the batch of x if `other` holds both branches of classifier-free guidance and x does not yet.

    The branches are identical up to the first cross-attention, so that part runs once.
    """
    return x if len(x) == len(other) else torch.cat([x, x])


class CrossAttention(nn.Module):
    """One-head attention to texture features, with no position embedding and no norm on keys and values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = Norm(width)
        self.to_q = nn.Conv1d(width, width, 1)
        self.to_kv = nn.Conv1d(width, 2 * width, 1)
        self.proj_out2 = zero_init(nn.Conv1d(width, width, 1))

    def keys_and_values(self, feature: Tensor) -> Tensor:
        return pointwise(self.to_kv, feature.flatten(2).transpose(1, 2))  # (B, H W, 2 C)

    def forward(self, x: Tensor, kv: Tensor) -> Tensor:
        q = pointwise(self.to_q, self.norm(x).flatten(2).transpose(1, 2))  # (B, H W, C)
        k, v = kv[:, :, None].chunk(2, dim=-1)  # (B, H W, 1 head, C)
        h = attention(repeat_for_guidance(q, kv)[:, :, None], k, v)[:, :, 0]
        h = pointwise(self.proj_out2, h).transpose(1, 2).unflatten(2, x.shape[2:])  # (B, C, H, W)
        return repeat_for_guidance(x, kv) + h


def input_blocks(config: PoseConfig, channels: int, timed: bool) -> nn.ModuleList:
    """The UNet's downsampling path or, if not `timed`, the texture encoder, which has no attention."""
    stages = config.stages()
    blocks = nn.ModuleList([nn.ModuleList([conv(channels, stages[0][2])])])
    for (_, _, in_width), (level, index, width) in pairwise(stages):
        block = nn.ModuleList([ResBlock(in_width, width, config, timed)])
        if timed and level in config.attention_levels and index == config.num_res_blocks:
            block.append(CrossAttention(width))
        blocks.append(block)
    return blocks


class PoseUNet(nn.Module):
    def __init__(self, config: PoseConfig) -> None:
        super().__init__()
        self.config = config
        self.stages = config.stages()
        channels, embed_dim = config.model_channels, config.embed_channels
        time_mlp = nn.Sequential(nn.Linear(channels, embed_dim), nn.SiLU(), nn.Linear(embed_dim, embed_dim))
        self.time_embed = nn.ModuleDict({"time_embed": time_mlp})
        texture_encoder = input_blocks(config, channels=3, timed=False)
        self.encoder = nn.ModuleDict({"input_blocks": texture_encoder})
        self.input_blocks = input_blocks(config, config.in_channels, timed=True)
        _, _, width = self.stages[-1]
        self.middle_block = nn.ModuleList(
            [ResBlock(width, width, config), CrossAttention(width), ResBlock(width, width, config)]
        )
        self.output_blocks = nn.ModuleList()
        for level, index, skip_width in reversed(self.stages):
            in_width = width + skip_width
            width = channels * config.channel_mult[level]
            block = nn.ModuleList([ResBlock(in_width, width, config)])
            if index == 1 and level in config.attention_levels:
                block.append(CrossAttention(width))
            if index == 0 and level > 0:
                block.append(ResBlock(width, width, config))  # this one upsamples
            self.output_blocks.append(block)
        self.out = nn.Sequential(Norm(width), nn.SiLU(), zero_init(conv(width, config.out_channels)))

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, (ResBlock, CrossAttention))]

    def down(self, block: Any, index: int, h: Tensor, time: Tensor | None) -> Tensor:
        """Run the first layer of input block `index`, which downsamples if the block opens a new level."""
        if index == 0:
            return block[0](h)  # the input convolution
        _, index_in_level, _ = self.stages[index]
        half_size = ((h.shape[2] + 1) // 2, (h.shape[3] + 1) // 2)
        return block[0](h, time, half_size if index_in_level == 0 else None)

    def textures(self, source: Tensor) -> list[Tensor]:
        """The keys and values of every cross-attention, in order. They depend only on the source photo."""
        h = source
        features = []
        for index, block in enumerate(self.encoder["input_blocks"].children()):
            h = self.down(block, index, h, time=None)
            features.append(h)
        blocks = [*self.input_blocks, self.middle_block, *self.output_blocks]
        textures = []
        for block, feature in zip(blocks, [*features, features[-1], *reversed(features)], strict=True):
            for layer in block.children():
                if isinstance(layer, CrossAttention):
                    textures.append(layer.keys_and_values(feature))
        return textures

    def denoise(self, x: Tensor, pose: Tensor, t: Tensor, textures: list[Tensor]) -> Tensor:
        """x (B, 3, H, W), pose (B, 20, H, W), t (B or 1) -> (B, 6, H, W).

        For classifier-free guidance, the textures and the output have a batch of 2 B, and t must be (1).
        """
        t_emb = self.time_embed["time_embed"](sinusoidal_embedding(t, self.config.model_channels))
        kv = iter(textures)
        h = torch.cat([x, pose], dim=1)
        # torch.cat may lose channels-last, which all later layers inherit. Ascend NPUs lack that layout.
        if pose.is_contiguous(memory_format=torch.channels_last) and pose.device.type != "npu":
            h = h.contiguous(memory_format=torch.channels_last)
        skips = []
        for index, block in enumerate(self.input_blocks):
            h = self.down(block, index, h, t_emb)
            for cross_attention in [*block.children()][1:]:
                h = cross_attention(h, next(kv))
            skips.append(h)
        first, cross_attention, second = self.middle_block
        h = second(cross_attention(first(h, t_emb), next(kv)), t_emb)
        for block in self.output_blocks:
            first, *rest = block.children()
            h = first(torch.cat([h, repeat_for_guidance(skips.pop(), h)], dim=1), t_emb)
            for layer in rest:
                if isinstance(layer, CrossAttention):
                    h = layer(h, next(kv))
                else:
                    upsampled_size = skips[-1].shape[2:]
                    h = layer(h, t_emb, upsampled_size)
        return self.out(h).float()

    def forward(self, x: Tensor, pose: Tensor, t: Tensor, source: Tensor) -> Tensor:
        """The unconditional source is all zeros (mid grey), and goes through the encoder like any other."""
        return self.denoise(x, pose, t, self.textures(source))


# The loss, and the sampler of sample.py and of the previews of train_pose.py.


@dataclass(frozen=True)
class PoseSampling(Config):
    sampler: Literal["ddim", "ddpm"] = "ddim"
    steps: SamplingSteps = 50
    guidance: Amount = 2.0
    clip: bool = False  # whether DDIM clips the predicted image to [-1, 1]; DDPM always does
    size: Size = (256, 256)


@dataclass(frozen=True)
class PoseDiffusion:
    # The network predicts the "noise", as released, or "v" = sqrt(alpha_bar) noise - sqrt(1 - alpha_bar) x,
    # which keeps colours from drifting in a briefly trained model.
    prediction: str = "noise"

    @cached_property
    def process(self) -> GaussianDiffusion:
        return GaussianDiffusion("linear")

    def as_noise(self, output: Tensor, x_t: Tensor, t: Tensor, process: GaussianDiffusion) -> Tensor:
        """The network's output, with a v-prediction converted to a noise prediction."""
        if self.prediction == "noise":
            return output
        coeffs = process.at(t, 4)
        v, variance = output.chunk(2, dim=1)
        return torch.cat([coeffs.signal * v + coeffs.noise * x_t, variance], dim=1)

    def losses(
        self, output: Tensor, x: Tensor, x_t: Tensor, noise: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each sample's mean squared error (B) and variational bound term (B)."""
        mse, vb = self.process.losses(self.as_noise(output, x_t, t, self.process), x, x_t, noise, t)
        if self.prediction == "v":
            coeffs = self.process.at(t, 4)
            target = coeffs.signal * noise - coeffs.noise * x
            mse = (output[:, : x.shape[1]] - target).square()
        return mse.mean((1, 2, 3)), vb.mean((1, 2, 3))

    @torch.no_grad()
    def sample(
        self,
        model: PoseUNet,
        source: Tensor,
        pose: Tensor,
        sampling: PoseSampling,
        rng: BatchRNG,
        edit: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Sample images (B, 3, H, W), not clamped. Guidance drops the source; both branches see the pose.

        `edit` is for inpainting: a reference image, and a mask that is 1 where it is to be regenerated.
        """
        use_ddim = sampling.sampler == "ddim"
        respacing = f"even{sampling.steps}" if use_ddim else str(sampling.steps)
        process = GaussianDiffusion("linear", respacing=respacing)
        # The unconditional source is encoded once, and then repeated for every sample.
        textures = model.textures(torch.cat([source, torch.zeros_like(source[:1])]))
        textures = [torch.cat([kv[:-1], kv[-1:].expand_as(kv[:-1])]) for kv in textures]
        x = rng.normal(*source.shape[1:])
        for step in reversed(range(process.steps)):
            t = torch.full((1,), step, device=x.device)
            cond, uncond = model.denoise(x, pose, process.timesteps(t), textures).chunk(2)
            output = self.as_noise(torch.lerp(uncond, cond, sampling.guidance), x, t, process)
            if use_ddim:
                x = process.ddim(output, x, t, z=x, clip=sampling.clip)  # at eta = 0, z has no effect
            else:
                x = process.ddpm(output, x, t, z=rng.normal(*x.shape[1:]), clip=1)
            # As in PIDM, the reference is noised to the timestep just left, and DDPM skips the last blend.
            if edit and (use_ddim or step > 0):
                reference, mask = edit
                noisy_reference = process.add_noise(reference, rng.normal(*x.shape[1:]), t)
                x = torch.lerp(noisy_reference, x, mask)
        return x
