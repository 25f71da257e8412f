"""The diffusion transformer of Wan 2.1 and 2.2.

All tokens of a clip attend to each other, with RoPE over frames, rows and columns. The timestep enters by
adaptive LayerNorm (adaLN), and the caption by cross-attention. Attribute names are the original's keys, and
`forward` has STDiT3's signature and sign, so the same scripts train and sample both.

Shapes: B batch, C latent channels, T frames, H and W rows and columns of patches, N = T H W tokens,
L text tokens, D width, d = D / heads.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.layers import (
    LayerNorm,
    RMSNorm,
    attention,
    autocast_device,
    maybe_checkpoint,
    modulate,
    residual_dtype,
    rotate,
    sinusoidal_embedding,
)
from models.runtime.config import Config, Count, Depth, Fraction, Width
from models.runtime.console import require
from models.sequence_parallel import Group, all_to_all_transpose, gather_sequence, split_sequence

MLP_TOKENS = 8192  # the most tokens that pass through an MLP at once


@dataclass(frozen=True)
class WanConfig(Config):
    """The defaults are the released 1.3B. Fields that STDiTConfig also has go by its names."""

    network: Literal["wan"] = "wan"  # tells a stored config from STDiT's
    in_channels: Width = 16
    image_channels: Count = 0  # further inputs of an image-to-video model, from models/wan_image.py
    frame_timesteps: bool = False  # conditioning frames have timestep 0, as in TI2V-5B
    patch_size: tuple[Width, Width, Width] = (1, 2, 2)  # latent frames, rows and columns
    hidden_size: Width = 1536
    depth: Depth = 30
    num_heads: Width = 12
    ffn_dim: Width = 8960
    freq_dim: Width = 256  # the number of sinusoids that embed the timestep
    caption_channels: Width = 4096
    model_max_length: Width = 512  # captions are padded or cut to this many tokens
    class_dropout_prob: Fraction = 0.1  # caption dropout, for classifier-free guidance

    def __post_init__(self) -> None:
        super().__post_init__()
        width = f"model.hidden_size ({self.hidden_size})"
        require(
            self.hidden_size % (2 * self.num_heads) == 0,
            f"{width} must be a multiple of twice model.num_heads",
        )
        require(self.freq_dim % 2 == 0, "model.freq_dim must be even")

    def tokens(self, latents: tuple[int, ...]) -> tuple[int, int]:
        """The token counts (T, H W), where `latents` is the shape (frames, rows, columns)."""
        T, H, W = (math.ceil(side / patch) for side, patch in zip(latents, self.patch_size, strict=True))
        return T, H * W

    def flops(self, latents: tuple[int, ...], L: int) -> int:
        """Matrix-product FLOPs of one sample's forward pass, without the timestep's."""
        N, D = math.prod(self.tokens(latents)), self.hidden_size
        L = min(L + 1, self.model_max_length)  # one token stands for the padding
        block = N * (6 * D + 2 * self.ffn_dim) * D + L * 2 * D * D + N * 2 * D * (N + L)
        channels = 2 * self.in_channels + self.image_channels  # in and out
        patch_in_out = N * D * math.prod(self.patch_size) * channels
        caption = L * (self.caption_channels + D) * D
        return 2 * (self.depth * block + patch_in_out + caption)


def rope_3d(grid: tuple[int, ...], head_width: int, device: torch.device) -> Tensor:
    """Cosines and sines (2, N, 1, d / 2). A head's pairs of channels go to frames, then rows, then columns."""
    spatial_pairs = head_width // 6
    pairs = (head_width // 2 - 2 * spatial_pairs, spatial_pairs, spatial_pairs)
    coordinates = torch.meshgrid([torch.arange(side, device=device) for side in grid], indexing="ij")
    parts = [
        coordinate.reshape(-1, 1, 1) * 10000 ** (-torch.arange(count, device=device) / count)
        for coordinate, count in zip(coordinates, pairs, strict=True)
    ]
    angles = torch.cat(parts, dim=-1)
    return torch.stack([angles.cos(), angles.sin()])


class MLP(nn.Sequential):
    def __init__(self, width: int, hidden: int, out: int) -> None:
        super().__init__(nn.Linear(width, hidden), nn.GELU(approximate="tanh"), nn.Linear(hidden, out))

    def forward(self, x: Tensor) -> Tensor:
        # In chunks, since the backward pass holds several (tokens, hidden) tensors: 0.9 GB each for 14B.
        if not torch.compiler.is_compiling() and x.shape[1] > MLP_TOKENS:
            return torch.cat([self(part) for part in x.split(MLP_TOKENS, dim=1)], dim=1)
        return maybe_checkpoint(lambda hidden: self[2](self[1](hidden)), self[0](x))


class Attention(nn.Module):
    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_heads
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.norm_q = RMSNorm(width)  # over the whole width, and not each head's
        self.norm_k = RMSNorm(width)

    def norm_and_split(self, x: Tensor, norm: nn.Module, rotation: Tensor | None = None) -> Tensor:
        """Queries or keys (B, N, D) -> (B, N, heads, d), normalised and perhaps rotated."""
        heads = norm(x).unflatten(-1, (self.heads, -1))
        return heads if rotation is None else rotate(heads, rotation)


class SelfAttention(Attention):
    def forward(self, x: Tensor, rotation: Tensor, length: int, group: Group | None) -> Tensor:
        q = self.norm_and_split(self.q(x), self.norm_q, rotation)
        k = self.norm_and_split(self.k(x), self.norm_k, rotation)
        v = self.v(x).unflatten(-1, (self.heads, -1))  # (B, N / n, heads, d)
        if group is None:
            return self.o(attention(q, k, v).flatten(2))

        # Sequence parallelism: an all-to-all turns this rank's shard of the tokens into one of the heads.
        qkv = all_to_all_transpose(torch.cat([q, k, v], dim=-1), length, group)  # (B, heads / n, N, 3 d)
        q, k, v = qkv.transpose(1, 2).chunk(3, dim=-1)
        output = all_to_all_transpose(attention(q, k, v).transpose(1, 2), self.heads, group)
        return self.o(output.flatten(2))  # (B, N / n, D)


class CrossAttention(Attention):
    def forward(self, x: Tensor, y: Tensor, y_bias: Tensor | None = None) -> Tensor:
        q = self.norm_and_split(self.q(x), self.norm_q)
        q = q.expand(len(y), -1, -1, -1)  # with guidance, x may be one clip and y its two captions
        k = self.norm_and_split(self.k(y), self.norm_k)
        v = self.v(y).unflatten(-1, (self.heads, -1))
        return self.o(attention(q, k, v, y_bias).flatten(2))


def by_token(rows: Tensor, generated: Tensor | None) -> Tensor:
    """Each token's row of (B, 2, D): the first where `generated` (B, N, 1), else the second. One row serves all."""
    return rows if generated is None else torch.where(generated, rows[:, :1], rows[:, 1:])


class Block(nn.Module):
    """`m` (B, 1 or 2, 6, D) is the adaLN modulation that all blocks share. Each block adds its own."""

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.modulation = nn.Parameter(torch.randn(1, 6, width) / width**0.5)
        self.self_attn = SelfAttention(config)
        self.norm3 = LayerNorm(width)
        self.cross_attn = CrossAttention(config)
        self.ffn = MLP(width, config.ffn_dim, width)

    def forward(
        self,
        x: Tensor,
        m: Tensor,
        y: Tensor,
        rotation: Tensor,
        length: int,
        group: Group | None,
        y_bias: Tensor | None = None,
        generated: Tensor | None = None,
    ) -> Tensor:
        rows = (m + self.modulation).to(x.dtype).unbind(-2)
        shift, scale, gate = (by_token(row, generated) for row in rows[:3])
        x = torch.addcmul(x, gate, self.self_attn(modulate(x, shift, scale), rotation, length, group))
        x = x + self.cross_attn(self.norm3(x), y, y_bias)
        shift, scale, gate = (by_token(row, generated) for row in rows[3:])
        return torch.addcmul(x, gate, self.ffn(modulate(x, shift, scale)))


class Blocks(nn.ModuleList):
    """The original's keys need an attribute `blocks`, and the scripts call `model.blocks()` on any network."""

    def forward(self) -> list[nn.Module]:
        return list(self)


class Head(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.randn(1, 2, width) / width**0.5)
        self.head = nn.Linear(width, out)

    def forward(self, x: Tensor, time: Tensor, generated: Tensor | None) -> Tensor:
        rows = (time[:, :, None] + self.modulation).to(x.dtype).unbind(-2)
        shift, scale = (by_token(row, generated) for row in rows)
        return self.head(modulate(x, shift, scale))


class Wan(nn.Module):
    float32_modules = ("time_embedding", "time_projection")  # these run outside autocast

    def __init__(self, config: WanConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        channels = config.in_channels + config.image_channels
        self.patch_embedding = nn.Conv3d(channels, width, config.patch_size, config.patch_size)
        self.text_embedding = MLP(config.caption_channels, width, width)
        self.time_embedding = nn.Sequential(
            nn.Linear(config.freq_dim, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.blocks = Blocks(Block(config) for _ in range(config.depth))
        self.head = Head(width, math.prod(config.patch_size) * config.in_channels)
        # Caption dropout uses the empty caption's features (L, channels), which TextToVideo sets.
        self.empty_caption = torch.zeros(1, config.caption_channels, device="cpu")

        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        nn.init.zeros_(self.head.head.weight)

    def embed_caption(self, y: Tensor, drop: Tensor | None) -> Tensor:
        """(B, L, caption_channels) -> (B, L', D), whose last token stands for the rest of the padding."""
        length = max(y.shape[1], len(self.empty_caption)) + 1
        length += -length % 8  # compiled attention on CUDA takes a bias only for a multiple of 8 keys
        length = min(length, self.config.model_max_length)

        def pad(features: Tensor) -> Tensor:
            return F.pad(features, (0, 0, 0, length - features.shape[-2]))

        y = pad(y)
        if drop is not None:
            self.empty_caption = self.empty_caption.to(y.device)  # only the first call copies
            y = torch.where(drop[:, None, None], pad(self.empty_caption), y)
        return self.text_embedding(y)

    def padding_bias(self, y: Tensor) -> Tensor:
        """The cross-attention bias (1, tokens) of embedded captions.

        The released weights attend to zeros that pad each caption to `model_max_length`. All n of those are
        equal, so one of them with a bias of log(n) gives the same result.
        """
        length = y.shape[1]
        count = self.config.model_max_length - length + 1
        return F.pad(y.new_full((1, 1), math.log(count)), (length - 1, 0))

    def embed_conditions(self, t: Tensor) -> Tensor:
        """Timesteps (B, 1 or 2) -> (B, 1 or 2, D), which drives every block's adaLN."""
        return self.time_embedding(sinusoidal_embedding(t, self.config.freq_dim))

    def forward(
        self,
        x: Tensor,  # (B, C, frames, rows, columns) noisy latents
        t: Tensor,  # (B) timesteps, from 0 (clean) to 1000 (pure noise)
        y: Tensor,  # (B, L, caption_channels) text features, with zeros after each caption's end
        y_mask: Tensor | None = None,  # unused, like the frame rate and the size
        fps: Tensor | None = None,
        size: tuple[int, int] | None = None,
        x_mask: Tensor | None = None,  # (B, T), true on frames to generate and false on conditioning frames
        drop: Tensor | None = None,  # (B) caption dropout, true where the empty caption replaces y
        group: Group | None = None,  # sequence-parallel ranks, which must all pass the same inputs
        image: Tensor | None = None,  # (B, image_channels, frames, rows, columns)
        **extra: Tensor,  # (B, ...) further conditions, for a subclass's `embed_conditions`
    ) -> Tensor:
        """The velocity, data minus noise, in float32 and x's shape."""
        if image is not None:
            x = torch.cat([x, image], dim=1)
        frames, rows, columns = x.shape[2:]
        pt, ph, pw = self.config.patch_size
        x = F.pad(x, (0, -columns % pw, 0, -rows % ph, 0, -frames % pt))
        x = rearrange(x, "b c (t pt) (h ph) (w pw) -> b t h w (c pt ph pw)", pt=pt, ph=ph, pw=pw)
        T, H, W = x.shape[1:4]
        # Each of the n sequence-parallel ranks holds N / n tokens. Without a group, n = 1.
        x = split_sequence(x.flatten(1, 3), group)
        x = F.linear(x, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)  # (B, N / n, D)
        x = x.to(residual_dtype(x))

        y = self.embed_caption(y, drop)  # (B, L', D)
        y_bias = self.padding_bias(y)
        times = t[:, None]
        generated = None
        if x_mask is not None:  # conditioning frames get a second timestep, which is 0
            times = F.pad(times, (0, 1))
            generated = x_mask.repeat_interleave(H * W, dim=1)[..., None]
            generated = split_sequence(generated, group)  # (B, N / n, 1)
        with torch.autocast(autocast_device(x), enabled=False):
            time = self.embed_conditions(times, **extra)  # (B, 1 or 2, D)
            adaln = self.time_projection(time).unflatten(-1, (6, -1))  # (B, 1 or 2, 6, D)
        head_width = self.config.hidden_size // self.config.num_heads
        rotation = split_sequence(rope_3d((T, H, W), head_width, x.device), group)  # (2, N / n, 1, d / 2)

        for block in self.blocks:
            x = block(x, adaln, y, rotation, T * H * W, group, y_bias, generated)  # (B, N / n, D)
        x = gather_sequence(self.head(x, time, generated), T * H * W, group)  # (B, N, pt ph pw C)
        x = rearrange(
            x, "b (t h w) (pt ph pw c) -> b c (t pt) (h ph) (w pw)", h=H, w=W, pt=pt, ph=ph, pw=pw
        )
        return -x[:, :, :frames, :rows, :columns].float()  # the weights predict noise minus data
