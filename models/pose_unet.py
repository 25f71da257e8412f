"""PIDM's UNet: it denoises a person in a target pose, and attends to features of a source photo for their looks.

Attribute names are the keys of its checkpoints. The parameters that those hold but never use are left out.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.compat import keep_old_names
from models.diffusion import GaussianDiffusion
from models.layers import attention, sinusoidal_embedding
from models.runtime.rng import BatchRNG


@dataclass(frozen=True)
class PoseConfig:
    """The defaults are the released model."""

    in_channels: int = 23  # the noisy image, then the pose map
    out_channels: int = 6  # the prediction, then the variance value
    model_channels: int = 128
    embed_channels: int = 512
    channel_mult: tuple[int, ...] = (1, 1, 2, 2, 4, 4)
    num_res_blocks: int = 2
    attention_levels: tuple[int, ...] = (
        3,
        4,
        5,
    )  # from 0 at full resolution; the middle always has attention
    dropout: float = 0.1

    def stages(self) -> list[tuple[int, int, int]]:
        """For each input block: its level, its place in that level, and the width that it gives."""
        widths = [self.model_channels * multiplier for multiplier in self.channel_mult]
        places = [
            (level, place) for level in range(len(widths)) for place in range(self.num_res_blocks + 1)
        ]
        return [(level, place, widths[level if place else max(level - 1, 0)]) for level, place in places]


class Norm(nn.GroupNorm):
    def __init__(self, width: int) -> None:
        super().__init__(min(32, width), width)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())


def conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def zero_init(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class ResBlock(nn.Module):
    def __init__(self, inputs: int, width: int, config: PoseConfig, timed: bool = True) -> None:
        super().__init__()
        self.in_layers = nn.Sequential(Norm(inputs), nn.SiLU(), conv(inputs, width))
        self.emb_layers = (
            nn.Sequential(nn.SiLU(), nn.Linear(config.embed_channels, 2 * width)) if timed else None
        )
        layers = (Norm(width), nn.SiLU(), nn.Dropout(config.dropout), zero_init(conv(width, width)))
        self.out_layers = nn.Sequential(*layers)
        self.skip_connection = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, x: Tensor, time: Tensor | None, size: tuple[int, ...] | None = None) -> Tensor:
        """`size` is half or twice x's. Halves round up and doubles are cropped, so that any size works."""
        norm, activation, convolution = self.in_layers
        h = activation(norm(x))
        if size:
            h, x = resample(h, size), resample(x, size)
        norm, activation, dropout, last = self.out_layers
        h = norm(convolution(h))
        if self.emb_layers:
            scale, shift = self.emb_layers(time)[:, :, None, None].chunk(2, dim=1)
            h = torch.addcmul(shift, h, 1 + scale)
        return self.skip_connection(x) + last(dropout(activation(h)))


def resample(x: Tensor, size: tuple[int, ...]) -> Tensor:
    if size[0] * size[1] < x.shape[2] * x.shape[3]:
        return F.avg_pool2d(x, 2, ceil_mode=True)
    return F.interpolate(x, scale_factor=2.0)[:, :, : size[0], : size[1]]


def pointwise(layer: nn.Module, x: Tensor) -> Tensor:
    """A 1-D convolution of kernel 1 on (B, N, C)."""
    return F.linear(x, layer.get_parameter("weight")[:, :, 0], layer.get_parameter("bias"))


class CrossAttention(nn.Module):
    """One head, with no positions, and no norm on the keys and values."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.to_q = Norm(width), nn.Conv1d(width, width, 1)
        self.to_kv, self.proj_out2 = nn.Conv1d(width, 2 * width, 1), zero_init(nn.Conv1d(width, width, 1))

    def keys_and_values(self, feature: Tensor) -> Tensor:
        return pointwise(self.to_kv, feature.flatten(2).transpose(1, 2))

    def forward(self, x: Tensor, kv: Tensor) -> Tensor:
        q = pointwise(self.to_q, self.norm(x).flatten(2).transpose(1, 2))  # (B, H W, C)
        k, v = kv[:, :, None].chunk(2, dim=-1)
        h = attention(repeat_for_guidance(q, kv)[:, :, None], k, v)[:, :, 0]
        return repeat_for_guidance(x, kv) + pointwise(self.proj_out2, h).transpose(1, 2).unflatten(
            2, x.shape[2:]
        )


def repeat_for_guidance(x: Tensor, other: Tensor) -> Tensor:
    """In guidance, the two passes are one until the first attention. What was computed before it serves both."""
    return x if len(x) == len(other) else torch.cat([x, x])


def input_blocks(config: PoseConfig, channels: int, timed: bool) -> nn.ModuleList:
    stages = config.stages()
    blocks = nn.ModuleList([nn.ModuleList([conv(channels, stages[0][2])])])
    for (_, _, inputs), (level, place, width) in zip(stages, stages[1:], strict=False):
        attends = timed and level in config.attention_levels and place == config.num_res_blocks
        blocks.append(
            nn.ModuleList(
                [ResBlock(inputs, width, config, timed), *([CrossAttention(width)] if attends else [])]
            )
        )
    return blocks


class PoseUNet(nn.Module):
    def __init__(self, config: PoseConfig) -> None:
        super().__init__()
        self.config, self.stages = config, config.stages()
        channels, embed, width = config.model_channels, config.embed_channels, self.stages[-1][2]
        time_mlp = nn.Sequential(nn.Linear(channels, embed), nn.SiLU(), nn.Linear(embed, embed))
        self.time_embed = nn.ModuleDict({"time_embed": time_mlp})
        self.encoder = nn.ModuleDict(
            {"input_blocks": input_blocks(config, 3, timed=False)}
        )  # the texture encoder
        self.input_blocks = input_blocks(config, config.in_channels, timed=True)
        self.middle_block = nn.ModuleList(
            [ResBlock(width, width, config), CrossAttention(width), ResBlock(width, width, config)]
        )
        self.output_blocks = nn.ModuleList()
        for level, place, skip in reversed(self.stages):
            inputs, width = width + skip, channels * config.channel_mult[level]
            block = nn.ModuleList([ResBlock(inputs, width, config)])
            if place == 1 and level in config.attention_levels:
                block.append(CrossAttention(width))
            if place == 0 and level > 0:
                block.append(ResBlock(width, width, config))  # it doubles the size
            self.output_blocks.append(block)
        self.out = nn.Sequential(Norm(width), nn.SiLU(), zero_init(conv(width, config.out_channels)))

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, (ResBlock, CrossAttention))]

    def down(self, block: Any, index: int, h: Tensor, time: Tensor | None) -> Tensor:
        """The first layer of input block `index`, which halves the size on entering a level."""
        if index == 0:
            return block[0](h)
        return block[0](
            h, time, ((h.shape[2] + 1) // 2, (h.shape[3] + 1) // 2) if self.stages[index][1] == 0 else None
        )

    def textures(self, source: Tensor) -> list[Tensor]:
        """The keys and values of every attention, in their order. They depend on nothing but the source."""
        features: list[Tensor] = []
        for index, block in enumerate(self.encoder["input_blocks"].children()):
            features.append(source := self.down(block, index, source, None))
        blocks = [*self.input_blocks, self.middle_block, *self.output_blocks]
        pairs = zip(blocks, [*features, features[-1], *reversed(features)], strict=True)
        return [
            layer.keys_and_values(f)
            for block, f in pairs
            for layer in block.children()
            if isinstance(layer, CrossAttention)
        ]

    def denoise(self, x: Tensor, pose: Tensor, t: Tensor, textures: list[Tensor]) -> Tensor:
        """x (B, 3, H, W), pose (B, 20, H, W), t (B or 1) -> (B, 6, H, W); or (2 B, ...) for textures of 2 B."""
        time, kv = (
            self.time_embed["time_embed"](sinusoidal_embedding(t, self.config.model_channels)),
            iter(textures),
        )
        h, skips = torch.cat([x, pose], dim=1), []
        if pose.is_contiguous(memory_format=torch.channels_last):  # every layer follows its input's layout
            h = h.contiguous(memory_format=torch.channels_last)
        for index, block in enumerate(self.input_blocks):
            h = self.down(block, index, h, time)
            for layer in [*block.children()][1:]:
                h = layer(h, next(kv))
            skips.append(h)
        first, attend, second = self.middle_block
        h = second(attend(first(h, time), next(kv)), time)
        for block in self.output_blocks:
            first, *rest = block.children()
            h = first(torch.cat([h, repeat_for_guidance(skips.pop(), h)], dim=1), time)
            for layer in rest:
                h = (
                    layer(h, next(kv))
                    if isinstance(layer, CrossAttention)
                    else layer(h, time, skips[-1].shape[2:])
                )
        return self.out(h).float()

    def forward(self, x: Tensor, pose: Tensor, t: Tensor, source: Tensor) -> Tensor:
        """The null condition is a source of zeros, mid grey, and goes through the encoder like any other."""
        return self.denoise(x, pose, t, self.textures(source))


# The pose model's loss and its guided samplers. sample.py and the previews of train_pose.py both come through here.


@dataclass(frozen=True)
class PoseSampling:
    sampler: str = "ddim"  # or "ddpm", which always clips
    steps: int = 50
    guidance: float = 2.0
    clip: bool = False


@dataclass(frozen=True)
class PoseDiffusion:
    # The network predicts the "noise", as released, or "v" = sqrt(a) noise - sqrt(1 - a) x, which keeps colours
    # from drifting in a briefly trained model.
    prediction: str = "noise"

    @cached_property
    def process(self) -> GaussianDiffusion:
        return GaussianDiffusion("linear")

    def as_noise(self, output: Tensor, x_t: Tensor, t: Tensor, process: GaussianDiffusion) -> Tensor:
        if self.prediction == "noise":
            return output
        c, (v, variance) = process.at(t, 4), output.chunk(2, dim=1)
        return torch.cat([c.signal * v + c.noise * x_t, variance], dim=1)

    def losses(
        self, output: Tensor, x: Tensor, x_t: Tensor, noise: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each sample's squared error and variational term (B)."""
        mse, vb = self.process.losses(self.as_noise(output, x_t, t, self.process), x, x_t, noise, t)
        if self.prediction == "v":
            c = self.process.at(t, 4)
            mse = (output[:, : x.shape[1]] - (c.signal * noise - c.noise * x)).square()
        return mse.mean((1, 2, 3)), vb.mean((1, 2, 3))

    @torch.no_grad()
    def sample(
        self,
        model: PoseUNet,
        source: Tensor,
        pose: Tensor,
        sampling: PoseSampling,
        draws: BatchRNG,
        edit: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """(B, 3, H, W), not clamped. `edit` is a reference image, and a mask that is 1 where it is to be redrawn."""
        ddim = sampling.sampler == "ddim"
        process = GaussianDiffusion("linear", respacing=f"{'even' * ddim}{sampling.steps}")
        textures = model.textures(
            torch.cat([source, torch.zeros_like(source[:1])])
        )  # one null source serves all
        textures = [torch.cat([kv[:-1], kv[-1:].expand_as(kv[:-1])]) for kv in textures]
        x = draws.normal(*source.shape[1:])
        for step in reversed(range(process.steps)):
            t = torch.full((1,), step, device=x.device)
            given, null = model.denoise(x, pose, process.timesteps(t), textures).chunk(
                2
            )  # both with the pose
            output = self.as_noise(torch.lerp(null, given, sampling.guidance), x, t, process)
            if ddim:
                x = process.ddim(output, x, t, z=x, clip=sampling.clip)  # at eta = 0, z has no effect
            else:
                x = process.ddpm(output, x, t, draws.normal(*x.shape[1:]), clip=1)
            if edit and (ddim or step):  # noised to the step just left, as the original has it
                reference, mask = edit
                x = torch.lerp(process.add_noise(reference, draws.normal(*x.shape[1:]), t), x, mask)
        return x


keep_old_names(__name__)  # release 0.1's names still import from here
