"""STDiT3, the text-to-video diffusion transformer of Open-Sora 1.2.

Spatial and temporal blocks alternate. The timestep and frame rate enter by adaptive LayerNorm (adaLN), and
the caption by cross-attention. Attribute names are the keys of the released checkpoints.

Shapes: B batch, C latent channels, T frames, H and W rows and columns of patches, S = H W tokens per frame,
L text tokens, D width, d = D / heads.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.actions import ActionEmbedder
from models.layers import (
    RMSNorm,
    ScalarEmbedder,
    attention,
    maybe_checkpoint,
    modulate,
    residual_dtype,
    rotate,
    sinusoidal_embedding,
)
from models.runtime.config import Config, Count, Depth, Factor, Fraction, Ratio, Size, Width
from models.runtime.console import require
from models.sequence_parallel import Group, all_to_all_transpose, gather_sequence, split_sequence

STILL_FPS = 120.0  # the frame rate that tells the model that a sample is a still image


@dataclass(frozen=True)
class STDiTConfig(Config):
    """The defaults are the released XL/2."""

    in_channels: Width = 4
    patch_size: tuple[Width, Width, Width] = (1, 2, 2)  # latent frames, rows and columns
    hidden_size: Width = 1152
    depth: Depth = 28  # pairs of a spatial and a temporal block
    num_heads: Width = 16
    mlp_ratio: Ratio = 4.0
    caption_channels: Width = 4096
    model_max_length: Width = 300  # the most text tokens in a caption
    input_sq_size: Factor = 512  # the image side, in pixels, at which positions are not rescaled
    class_dropout_prob: Fraction = 0.1  # caption dropout, for classifier-free guidance
    qk_norm: bool = True
    pred_sigma: bool = True  # output C further channels, for IDDPM's learned variance
    # Not in the original, which sees the order of frames only through RoPE and so learns motion slowly.
    frame_embedding: bool = False
    # Nor are these three, which let a narrow network work on large patches of pixels (docs/pixel.md).
    input_pool: Width = 1  # the network sees the means of squares of this side, in which most noise cancels
    position_grid: Width | None = None  # the side of a learned table of positions, which is resized to fit
    head_width: Width | None = None  # the output layer is an MLP this wide, and not a linear layer
    action_size: Count = 0  # the numbers in an action, if the model takes any

    def __post_init__(self) -> None:
        super().__post_init__()
        width = f"model.hidden_size ({self.hidden_size})"
        require(
            self.hidden_size % (2 * self.num_heads) == 0,
            f"{width} must be a multiple of twice model.num_heads",
        )
        require(self.hidden_size % 4 == 0, f"{width} must be a multiple of 4")

    def tokens(self, latents: tuple[int, ...]) -> tuple[int, int]:
        """The token counts (T, S), where `latents` is the shape (frames, rows, columns)."""
        T, H, W = (math.ceil(side / patch) for side, patch in zip(latents, self.patch_size, strict=True))
        return T, H * W

    def flops(self, latents: tuple[int, ...], L: int) -> int:
        """Matrix-product FLOPs of one sample's forward pass, without the timestep and fps embeddings."""
        T, S = self.tokens(latents)
        D = self.hidden_size
        linear = T * S * (6 * D + 2 * int(self.mlp_ratio * D)) * D + L * 2 * D * D  # in one block
        attn = T * S * 2 * D * (S + (T if T > 1 else 0) + 2 * L)  # in a pair of blocks
        values = math.prod(self.patch_size) * self.in_channels
        outputs = values * (1 + self.pred_sigma)
        head = self.head_width * (D + outputs) if self.head_width else D * outputs
        patch_in_out = T * S * (D * values // self.input_pool**2 + head)
        caption = L * (self.caption_channels + D) * D
        multiply_adds = self.depth * (2 * linear + attn) + patch_in_out + caption
        return 2 * multiply_adds


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int, out: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, out)

    def forward(self, x: Tensor) -> Tensor:
        return maybe_checkpoint(lambda h: self.fc2(F.gelu(h, approximate="tanh")), self.fc1(x))


class PatchEmbedder(nn.Module):
    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        self.patch = config.patch_size
        self.pool = config.input_pool
        pt, ph, pw = self.patch
        divides = ph % self.pool == pw % self.pool == 0
        require(divides, "model.input_pool must divide the height and the width of model.patch_size")
        kernel = (pt, ph // self.pool, pw // self.pool)
        self.proj = nn.Conv3d(config.in_channels, config.hidden_size, kernel, stride=kernel)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, frames, rows, columns) -> (B, T, H, W, D). Each axis is zero-padded to whole patches."""
        pt, ph, pw = self.patch
        x = F.pad(x, (0, -x.shape[4] % pw, 0, -x.shape[3] % ph, 0, -x.shape[2] % pt))
        if self.pool > 1:  # scaled so that noise keeps its variance
            pooled = F.avg_pool2d(x.flatten(0, 1), self.pool, divisor_override=self.pool)
            x = pooled.unflatten(0, x.shape[:2])
        # Patches do not overlap, so the convolution is one matrix product.
        pt, ph, pw = self.proj.kernel_size
        x = rearrange(x, "b c (t pt) (h ph) (w pw) -> b t h w (c pt ph pw)", pt=pt, ph=ph, pw=pw)
        return F.linear(x, self.proj.weight.flatten(1), self.proj.bias)


class CaptionEmbedder(nn.Module):
    """Projects text features to width D, and applies caption dropout for classifier-free guidance.

    Where `drop` (B) is true, the null caption `y_embedding` replaces the sample's features. The caller sets
    it at random in training, and on the unconditional branch in sampling. As Open-Sora's weights expect,
    the null caption is a stored table, not an encoded empty string, and keeps the real caption's mask.
    """

    y_embedding: Tensor

    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        channels = config.caption_channels
        self.y_proj = MLP(channels, config.hidden_size, config.hidden_size)
        self.register_buffer("y_embedding", torch.randn(config.model_max_length, channels) / channels**0.5)

    def forward(self, y: Tensor, drop: Tensor | None) -> Tensor:
        if drop is not None:
            y = torch.where(drop[:, None, None], self.y_embedding[: y.shape[1]], y)
        return self.y_proj(y)


class Rotary(nn.Module):
    """Rotary position embedding (RoPE) over time: frame n rotates channels 2k and 2k + 1 by n freqs_k."""

    freqs: Tensor

    def __init__(self, head_width: int) -> None:
        super().__init__()
        self.register_buffer("freqs", 10000 ** (-torch.arange(0, head_width, 2) / head_width))

    def forward(self, frames: int) -> Tensor:
        angles = torch.arange(frames, device=self.freqs.device)[:, None, None] * self.freqs
        return torch.stack([angles.cos(), angles.sin()])  # (2, T, 1, d / 2)


def norm_and_rotate(x: Tensor, norm: nn.Module, rotation: Tensor | None) -> Tensor:
    """Apply QK-norm and then RoPE to queries or keys (..., T, heads, d)."""
    return norm(x) if rotation is None else rotate(norm(x), rotation)


class SelfAttention(nn.Module):
    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_heads
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = RMSNorm(width // self.heads) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(width // self.heads) if config.qk_norm else nn.Identity()
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, rotation: Tensor | None) -> Tensor:
        """Attend along the third axis: S in (B, T, S, D), or T in (B, S, T, D)."""
        qkv = self.qkv(x).flatten(0, 1).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.unbind(2)  # (B T, S, heads, d) or (B S, T, heads, d)
        q = norm_and_rotate(q, self.q_norm, rotation)
        k = norm_and_rotate(k, self.k_norm, rotation)
        return self.proj(attention(q, k, v).reshape(x.shape))


class CrossAttention(nn.Module):
    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_heads
        self.q_linear = nn.Linear(width, width)
        self.kv_linear = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Tensor:
        q = self.q_linear(x).flatten(1, 2).unflatten(-1, (self.heads, -1))  # (B, T S, heads, d)
        k, v = self.kv_linear(y).unflatten(-1, (2, self.heads, -1)).unbind(2)  # (B, L, heads, d)
        q = q.expand(len(k), -1, -1, -1)  # with guidance, x may be one clip and y its two captions
        return self.proj(attention(q, k, v, y_mask).reshape(-1, *x.shape[1:]))


class Block(nn.Module):
    """A spatial block when x is (B, T, S, D), and a temporal block when x is (B, S, T, D).

    `m` (..., 6, D) is the adaLN modulation that all blocks share. Each block adds its own learned table.
    """

    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.scale_shift_table = nn.Parameter(torch.randn(6, width) / width**0.5)
        self.attn = SelfAttention(config)
        self.cross_attn = CrossAttention(config)
        self.mlp = MLP(width, int(config.mlp_ratio * width), width)

    def forward(
        self, x: Tensor, m: Tensor, y: Tensor, y_mask: Tensor | None, rotation: Tensor | None
    ) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = (m + self.scale_shift_table).to(x.dtype).unbind(-2)
        x = torch.addcmul(x, gate1, self.attn(modulate(x, shift1, scale1), rotation))  # x + gate1 * attn
        x = x + self.cross_attn(x, y, y_mask)  # no norm and no gate, as in Open-Sora
        return torch.addcmul(x, gate2, self.mlp(modulate(x, shift2, scale2)))


class FinalLayer(nn.Module):
    def __init__(self, width: int, out: int, hidden: int | None = None) -> None:
        super().__init__()
        self.scale_shift_table = nn.Parameter(torch.randn(2, width) / width**0.5)
        self.linear = MLP(width, hidden, out) if hidden else nn.Linear(width, out)

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        """`c` (B, T or 1, 1, D) is the sum of the timestep and fps embeddings."""
        shift, scale = (c[..., None, :] + self.scale_shift_table).to(x.dtype).unbind(-2)
        return self.linear(modulate(x, shift, scale))


class STDiT3(nn.Module):
    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        out_channels = config.in_channels * (2 if config.pred_sigma else 1)
        self.rope = Rotary(width // config.num_heads)
        self.x_embedder = PatchEmbedder(config)
        self.t_embedder = ScalarEmbedder(width)
        self.fps_embedder = ScalarEmbedder(width)
        self.t_block = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.y_embedder = CaptionEmbedder(config)
        self.spatial_blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.temporal_blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.final_layer = FinalLayer(width, math.prod(config.patch_size) * out_channels, config.head_width)
        if side := config.position_grid:
            self.position_table = nn.Parameter(torch.randn(1, width, side, side))

        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
                is_temporal_output = name.startswith("temporal") and name.endswith(("proj", "fc2"))
                if name == "fps_embedder.mlp.0":
                    nn.init.normal_(layer.weight, std=0.02)
                elif name in ("fps_embedder.mlp.2", "final_layer.linear.fc2") or is_temporal_output:
                    nn.init.zeros_(layer.weight)  # so these branches add nothing at first
                else:
                    nn.init.xavier_uniform_(layer.weight)
        if config.action_size:
            self.action_embedder = ActionEmbedder(config.action_size, width)

    def blocks(self) -> list[nn.Module]:
        return [*self.spatial_blocks, *self.temporal_blocks]

    def positions(self, frames: int, rows: int, columns: int, size: Size, device: torch.device) -> Tensor:
        """The sinusoidal position embedding (T or 1, H, W, D) of a grid of patches.

        As Open-Sora's weights expect, coordinates shrink as the image grows, and columns come before rows.
        """
        D = self.config.hidden_size
        extent = round(math.sqrt(rows * columns)) * self.config.input_sq_size / math.sqrt(size[0] * size[1])

        def embed_axis(length: int) -> Tensor:
            coordinates = torch.arange(length, device=device) * (extent / length)
            return sinusoidal_embedding(coordinates, D // 2, sine_first=True)

        column_embedding = embed_axis(columns).expand(1, rows, -1, -1)
        row_embedding = embed_axis(rows)[:, None].expand(1, -1, columns, -1)
        embedding = torch.cat([column_embedding, row_embedding], dim=-1)  # (1, H, W, D)
        if not self.config.frame_embedding:
            return embedding

        # Where a moving object is depends on the product of frame and position. That takes several times as
        # long to learn from a sum alone, so three slow waves of the frame index also scale the embedding.
        frame = torch.arange(frames, device=device)[:, None, None]
        channel = torch.arange(D, device=device)
        frequency = 0.56 ** (channel // 2 % 3)
        phase = channel % 2 * math.pi / 2
        waves = (frame[..., None] * frequency + phase).cos()  # (T, 1, 1, D)
        return embedding * (1 + 2 * waves) + sinusoidal_embedding(frame, D)

    def embed_conditions(self, t: Tensor, fps: Tensor) -> Tensor:
        """Timesteps (B, T or 1) and frame rates (B) -> (B, T or 1, D), which drives every block's adaLN."""
        return self.t_embedder(t) + self.fps_embedder(fps[:, None])

    def forward(
        self,
        x: Tensor,  # (B, C, frames, rows, columns) noisy latents
        t: Tensor,  # (B) timesteps, from 0 (clean) to 1000 (pure noise)
        y: Tensor,  # (B, L, caption_channels) text features
        y_mask: Tensor | None,  # (B, L), true on real tokens and false on padding
        fps: Tensor,  # (B)
        size: Size,  # the video's height and width in pixels
        x_mask: Tensor | None = None,  # (B, T), true on frames to generate and false on conditioning frames
        drop: Tensor | None = None,  # (B) caption dropout, true where the null caption replaces y
        group: Group | None = None,  # sequence-parallel ranks, which must all pass the same inputs
        action_slots: Tensor | None = None,  # (B, T, K, A), from models/actions.py
        **extra: Tensor,  # (B, ...) further conditions, for a subclass's `embed_conditions`
    ) -> Tensor:
        """The objective's prediction, in float32 and x's shape. `pred_sigma` adds C variance channels."""
        frames, rows, columns = x.shape[2:]
        x = self.x_embedder(x)  # (B, T, H, W, D)
        T, H, W = x.shape[1:4]
        positions = self.positions(T, H, W, size, x.device)  # (T or 1, H, W, D)
        if self.config.position_grid:
            table = F.interpolate(self.position_table, (H, W), mode="bilinear")
            positions = positions + table.permute(0, 2, 3, 1)
        x = (x + positions).to(residual_dtype(x)).flatten(2, 3)  # (B, T, S, D)
        y = self.y_embedder(y, drop)  # (B, L, D)

        # The frame mask does only this: it gives the conditioning frames timestep 0.
        t = t[:, None] if x_mask is None else t[:, None] * x_mask  # (B, T or 1)
        fps = fps.floor().clamp(min=1)  # Open-Sora 1.2 conditions on whole frame rates
        cond = self.embed_conditions(t, fps, **extra)[:, :, None]  # (B, T or 1, 1, D)
        if action_slots is not None:  # a given frame takes none, because a lone image has no past
            actions = self.action_embedder(action_slots)  # (B, T, D)
            cond = cond + (actions if x_mask is None else actions * x_mask[..., None])[:, :, None]
        adaln = self.t_block(cond).unflatten(-1, (6, -1))  # (B, T or 1, 1, 6, D)
        rotation = self.rope(T)  # (2, T, 1, d / 2)

        # Each of the n sequence-parallel ranks holds a shard of the second axis. Without a group, n = 1.
        x = split_sequence(x, group)  # (B, T / n, S, D)
        local_cond = cond if cond.shape[1] == 1 else split_sequence(cond, group)  # (B, T / n or 1, 1, D)
        local_adaln = adaln if cond.shape[1] == 1 else split_sequence(adaln, group)
        for spatial, temporal in zip(self.spatial_blocks, self.temporal_blocks, strict=True):
            x = spatial(x, local_adaln, y, y_mask, None)  # (B, T / n, S, D)
            x = all_to_all_transpose(x, T, group)  # (B, S / n, T, D)
            x = temporal(x, adaln.transpose(1, 2), y, y_mask, rotation)  # (B, S / n, T, D)
            x = all_to_all_transpose(x, H * W, group)  # (B, T / n, S, D)
        x = self.final_layer(x, local_cond)  # (B, T / n, S, pt ph pw C), with 2 C if pred_sigma
        x = gather_sequence(x, T, group)  # (B, T, S, pt ph pw C)

        # Unpatchify, and crop the padding that the patch embedding added.
        pt, ph, pw = self.config.patch_size
        x = rearrange(x, "b t (h w) (pt ph pw c) -> b c (t pt) (h ph) (w pw)", h=H, pt=pt, ph=ph, pw=pw)
        return x[:, :, :frames, :rows, :columns].float()  # (B, C or 2 C, frames, rows, columns)
