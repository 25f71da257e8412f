"""STDiT3, the text-to-video transformer of Open-Sora 1.2. Attribute names are the keys of its checkpoints.

B batch, C latent channels, T frames, H and W rows and columns, S = H W tokens per frame, L text tokens, D width.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.compat import keep_old_names
from models.layers import ScalarEmbedder, attention, maybe_checkpoint, modulate, sinusoidal_embedding
from models.sequence_parallel import Group, all_to_all_transpose, gather_sequence, split_sequence

Size = tuple[int, int]  # height and width in pixels
STILL_FPS = 120.0  # the frame rate by which the model knows a still


@dataclass(frozen=True)
class STDiTConfig:
    """The defaults are the released XL/2."""

    in_channels: int = 4
    patch_size: tuple[int, int, int] = (1, 2, 2)
    hidden_size: int = 1152
    depth: int = 28
    num_heads: int = 16
    mlp_ratio: float = 4.0
    caption_channels: int = 4096
    model_max_length: int = 300
    input_sq_size: float = 512
    class_dropout_prob: float = 0.1
    qk_norm: bool = True
    pred_sigma: bool = True
    # Not in the original, which knows the order of frames only through rotary attention and learns motion slowly.
    frame_embedding: bool = False

    def tokens(self, latents: tuple[int, ...]) -> tuple[int, int]:
        """T and S, for latents of these frames, rows and columns."""
        T, H, W = (math.ceil(side / patch) for side, patch in zip(latents, self.patch_size, strict=True))
        return T, H * W

    def flops(self, latents: tuple[int, ...], L: int) -> int:
        """Of one sample's forward pass: two for each multiplication in a matrix product, the time's embedding apart."""
        (T, S), D = self.tokens(latents), self.hidden_size
        linear = T * S * (6 * D + 2 * int(self.mlp_ratio * D)) * D + L * 2 * D * D  # in one block
        attention = T * S * 2 * D * (S + T + 2 * L)  # in a spatial and a temporal one
        ends = T * S * D * math.prod(self.patch_size) * self.in_channels * (2 + self.pred_sigma)
        return 2 * (self.depth * (2 * linear + attention) + ends + L * (self.caption_channels + D) * D)


class MLP(nn.Module):
    def __init__(self, width: int, hidden: int, out: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, out)

    def forward(self, x: Tensor) -> Tensor:
        return maybe_checkpoint(lambda h: self.fc2(F.gelu(h, approximate="tanh")), self.fc1(x))


class PatchEmbedder(nn.Module):
    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        self.patch = config.patch_size
        self.proj = nn.Conv3d(config.in_channels, config.hidden_size, self.patch, self.patch)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, frames, rows, columns) -> (B, T, H, W, D), padding the end of each axis to whole patches."""
        pt, ph, pw = self.patch
        x = F.pad(x, (0, -x.shape[4] % pw, 0, -x.shape[3] % ph, 0, -x.shape[2] % pt))
        x = rearrange(x, "b c (t pt) (h ph) (w pw) -> b t h w (c pt ph pw)", pt=pt, ph=ph, pw=pw)
        return F.linear(
            x, self.proj.weight.flatten(1), self.proj.bias
        )  # the convolution, as one matrix product


class CaptionEmbedder(nn.Module):
    y_embedding: Tensor

    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        channels = config.caption_channels
        self.y_proj = MLP(channels, config.hidden_size, config.hidden_size)
        self.register_buffer("y_embedding", torch.randn(config.model_max_length, channels) / channels**0.5)

    def forward(self, y: Tensor, drop: Tensor | None) -> Tensor:
        if drop is not None:  # the null caption is a stored table, read under the real caption's own mask
            y = torch.where(drop[:, None, None], self.y_embedding[: y.shape[1]], y)
        return self.y_proj(y)


class Rotary(nn.Module):
    freqs: Tensor

    def __init__(self, head_width: int) -> None:
        super().__init__()
        self.register_buffer("freqs", 10000 ** (-torch.arange(0, head_width, 2) / head_width))

    def forward(self, frames: int) -> Tensor:
        """Cosines and sines (2, T, 1, d / 2) of the angle that each frame gives each adjacent pair of values."""
        angles = torch.arange(frames, device=self.freqs.device)[:, None, None] * self.freqs
        return torch.stack([angles.cos(), angles.sin()])


def norm_and_rotate(x: Tensor, norm: nn.Module, rotation: Tensor | None) -> Tensor:
    """Queries or keys (..., T, heads, d), worked on in float32."""
    y = norm(x.float())
    if rotation is not None:
        (a, b), (cos, sin) = y.unflatten(-1, (-1, 2)).unbind(-1), rotation
        y = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2)
    return y.to(x.dtype)


class SelfAttention(nn.Module):
    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_heads
        self.qkv = nn.Linear(width, 3 * width)
        self.q_norm = nn.RMSNorm(width // self.heads, eps=1e-6) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(width // self.heads, eps=1e-6) if config.qk_norm else nn.Identity()
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, rotation: Tensor | None) -> Tensor:
        """(B, G, N, D): each of the G groups attends over its own N tokens."""
        q, k, v = (
            self.qkv(x).flatten(0, 1).unflatten(-1, (3, self.heads, -1)).unbind(2)
        )  # (B G, N, heads, d)
        q, k = norm_and_rotate(q, self.q_norm, rotation), norm_and_rotate(k, self.k_norm, rotation)
        return self.proj(attention(q, k, v).reshape(x.shape))


class CrossAttention(nn.Module):
    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_heads
        self.q_linear = nn.Linear(width, width)
        self.kv_linear = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, y: Tensor, y_mask: Tensor | None) -> Tensor:
        q = self.q_linear(x).flatten(1, 2).unflatten(-1, (self.heads, -1))  # (B, G N, heads, d)
        k, v = self.kv_linear(y).unflatten(-1, (2, self.heads, -1)).unbind(2)  # (B, L, heads, d)
        return self.proj(attention(q, k, v, y_mask).reshape(x.shape))


class Block(nn.Module):
    """Spatial on (B, T, S, D) and temporal on (B, S, T, D): it attends along the third axis."""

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
        shift1, scale1, gate1, shift2, scale2, gate2 = (m + self.scale_shift_table).unbind(-2)
        x = torch.addcmul(x, gate1, self.attn(modulate(x, shift1, scale1), rotation))
        x = x + self.cross_attn(x, y, y_mask)
        return torch.addcmul(x, gate2, self.mlp(modulate(x, shift2, scale2)))


class FinalLayer(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.scale_shift_table = nn.Parameter(torch.randn(2, width) / width**0.5)
        self.linear = nn.Linear(width, out)

    def forward(self, x: Tensor, c: Tensor) -> Tensor:
        shift, scale = (c[..., None, :] + self.scale_shift_table).unbind(-2)
        return self.linear(modulate(x, shift, scale))


class STDiT3(nn.Module):
    def __init__(self, config: STDiTConfig) -> None:
        super().__init__()
        self.config = config
        width, out_channels = config.hidden_size, config.in_channels * (2 if config.pred_sigma else 1)
        self.rope = Rotary(width // config.num_heads)
        self.x_embedder = PatchEmbedder(config)
        self.t_embedder = ScalarEmbedder(width)
        self.fps_embedder = ScalarEmbedder(width)
        self.t_block = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.y_embedder = CaptionEmbedder(config)
        self.spatial_blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.temporal_blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.final_layer = FinalLayer(width, math.prod(config.patch_size) * out_channels)

        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
                if name == "fps_embedder.mlp.0":
                    nn.init.normal_(layer.weight, std=0.02)
                elif name == "fps_embedder.mlp.2" or (
                    name.startswith("temporal") and name.endswith(("proj", "fc2"))
                ):
                    nn.init.zeros_(layer.weight)  # so the network starts as an image model
                else:
                    nn.init.xavier_uniform_(layer.weight)

    def blocks(self) -> list[nn.Module]:
        return [*self.spatial_blocks, *self.temporal_blocks]

    def positions(self, frames: int, rows: int, columns: int, size: Size, device: torch.device) -> Tensor:
        """(T or 1, H, W, D). Coordinates shrink as the picture grows, and columns come before rows."""
        width = self.config.hidden_size
        extent = round(math.sqrt(rows * columns)) * self.config.input_sq_size / math.sqrt(size[0] * size[1])
        across = sinusoidal_embedding(
            torch.arange(columns, device=device) * (extent / columns), width // 2, sine_first=True
        )
        down = sinusoidal_embedding(
            torch.arange(rows, device=device) * (extent / rows), width // 2, sine_first=True
        )
        table = torch.cat(
            [across.expand(1, rows, -1, -1), down[:, None].expand(1, -1, columns, -1)], dim=-1
        )
        if self.config.frame_embedding:
            # Where a moving thing is depends on frame times position. From a sum alone, that takes several times
            # as long to learn, so a few slow waves of the frame index also scale the positions.
            index = torch.arange(frames, device=device)[:, None, None]
            waves = index[..., None] * 0.56 ** (torch.arange(width, device=device) // 2 % 3)
            table = table * (1 + 2 * (waves + torch.arange(width, device=device) % 2 * math.pi / 2).cos())
            table = table + sinusoidal_embedding(index, width)
        return table

    def forward(
        self,
        x: Tensor,  # (B, C, frames, rows, columns) noisy latents
        t: Tensor,  # (B) from 0, clean, to 1000
        y: Tensor,  # (B, L, caption_channels)
        y_mask: Tensor | None,  # (B, L), true on real tokens
        fps: Tensor,  # (B)
        size: Size,
        x_mask: Tensor | None = None,  # (B, T), true on frames to generate and false on given ones
        drop: Tensor | None = None,  # (B), true where the null caption replaces y
        group: Group | None = None,  # ranks that hold the same inputs and split the tokens among them
    ) -> Tensor:
        """Returns float32 of x's shape: the prediction, then with `pred_sigma` as many channels of variance."""
        frames, rows, columns = x.shape[2:]
        x = self.x_embedder(x)
        T, H, W = x.shape[1:4]
        x = (x + self.positions(T, H, W, size, x.device)).flatten(2, 3)  # (B, T, S, D)
        y = self.y_embedder(y, drop)  # (B, L, D)

        # A given frame is one at time 0, so one modulation per frame is all that a frame mask needs.
        t = t[:, None] if x_mask is None else t[:, None] * x_mask
        c = (self.t_embedder(t) + self.fps_embedder(fps[:, None]))[:, :, None]  # (B, T or 1, 1, D)
        m = self.t_block(c).unflatten(-1, (6, -1))  # (B, T or 1, 1, 6, D)
        rotation = self.rope(T)

        # With n ranks in the group, the second axis below is an n-th as long.
        x = split_sequence(x, group)
        own_c, own_m = (c, m) if x_mask is None else (split_sequence(c, group), split_sequence(m, group))
        for spatial, temporal in zip(self.spatial_blocks, self.temporal_blocks, strict=True):
            x = all_to_all_transpose(spatial(x, own_m, y, y_mask, None), T, group)  # (B, S, T, D)
            x = all_to_all_transpose(
                temporal(x, m.transpose(1, 2), y, y_mask, rotation), H * W, group
            )  # (B, T, S, D)

        x = gather_sequence(self.final_layer(x, own_c), T, group)
        pt, ph, pw = self.config.patch_size
        x = rearrange(x, "b t (h w) (pt ph pw c) -> b c (t pt) (h ph) (w pw)", h=H, pt=pt, ph=ph, pw=pw)
        return x[:, :, :frames, :rows, :columns].float()


keep_old_names(__name__)  # release 0.1's names still import from here
