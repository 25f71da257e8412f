"""UVA's masked autoregressive video model. Attribute names are the keys of its checkpoints.

B batch, T frames, S tokens per frame, K a token's width, D the network's. A sequence is frame by frame: n = t S + s.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.devices import send
from models.diffusion_head import DiffusionHead
from models.gaussian import Gaussian
from models.layers import attention


@dataclass(frozen=True)
class MARConfig:
    """The defaults are UVA's base model."""

    num_frames: int = 4
    positions: int = 256  # S
    token_width: int = 16  # latent channels times the patch's area
    encoder_embed_dim: int = 768
    encoder_depth: int = 12
    encoder_num_heads: int = 12
    decoder_embed_dim: int = 768
    decoder_depth: int = 12
    decoder_num_heads: int = 12
    mlp_ratio: float = 4.0
    diffloss_d: int = 6
    diffloss_w: int = 1024
    attn_dropout: float = 0.1
    proj_dropout: float = 0.1
    position_deviation: float = 0.02  # at the start. A small model learns much sooner with more
    # UVA hides and reveals a position in all frames at once. Those tokens are then drawn apart from each other, and
    # each may pick another motion. Without this, every token has its own place in the order.
    frames_share_mask: bool = True

    @property
    def mask_shape(self) -> tuple[int, int]:
        """A clip's tokens as rows that share one mask, and the places in a row."""
        return (self.num_frames, self.positions) if self.frames_share_mask else (1, self.num_frames * self.positions)


def to_tokens(latents: Tensor, patch: int) -> Tensor:
    return rearrange(latents, "b c t (h p) (w q) -> b t (h w) (c p q)", p=patch, q=patch)


def from_tokens(tokens: Tensor, patch: int, rows: int) -> Tensor:
    return rearrange(tokens, "b t (h w) (c p q) -> b c t (h p) (w q)", h=rows // patch, p=patch, q=patch)


def hidden_count(places: int, low: float, deviation: float, u: float) -> int:
    """How many places to hide, for a uniform draw u: their ratio is normal around 1, cut to [low, 1]."""
    ratios = NormalDist(1, deviation)
    floor = max(ratios.cdf(low), 1e-12)
    return min(places, max(1, math.ceil(places * ratios.inv_cdf(floor + u * (0.5 - floor)))))


def token_indices(chosen: np.ndarray, rows: int, places: int) -> Tensor:
    """These places (B, n) of every row, as indices into the batch's B T S tokens."""
    starts = np.arange(len(chosen) * rows).reshape(-1, rows, 1) * places
    return torch.from_numpy((starts + chosen[:, None]).reshape(-1))


def only(x: Tensor, indices: Tensor | None) -> Tensor:
    """(B, T S, ...) -> (B, n, ...), for the indices of n tokens of each clip."""
    return x if indices is None else x.flatten(0, 1).index_select(0, indices).unflatten(0, (len(x), -1))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, config: MARConfig) -> None:
        super().__init__()
        self.heads, self.dropout = heads, config.attn_dropout
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.proj_drop = nn.Dropout(config.proj_dropout)

    def forward(self, x: Tensor, wanted: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q = only(q, wanted)
        return self.proj_drop(self.proj(attention(q, k, v, dropout=self.dropout * self.training).flatten(2)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, config: MARConfig) -> None:
        super().__init__()
        hidden, drop = int(width * config.mlp_ratio), config.proj_dropout
        self.norm1, self.attn = nn.LayerNorm(width, eps=1e-6), Attention(width, heads, config)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        layers = [nn.Linear(width, hidden), nn.GELU(), nn.Dropout(drop), nn.Linear(hidden, width), nn.Dropout(drop)]
        self.mlp = nn.Sequential(OrderedDict(zip(("fc1", "act", "drop1", "fc2", "drop2"), layers, strict=True)))

    def forward(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        """With `wanted`, only those tokens come out, and the others serve as keys and values alone."""
        x = only(x, wanted) + self.attn(self.norm1(x), wanted)
        return x + self.mlp(self.norm2(x))


def grid(frames: Tensor, positions: Tensor) -> Tensor:
    """Tables (1, T, D) and (1, S, D) -> (1, T S, D)."""
    return (frames[:, :, None] + positions[:, None]).flatten(1, 2)


class MAR(nn.Module):
    def __init__(self, config: MARConfig) -> None:
        super().__init__()
        self.config = config
        T, S, K = config.num_frames, config.positions, config.token_width
        E, D = config.encoder_embed_dim, config.decoder_embed_dim

        def table(rows: int, width: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(1, rows, width) * config.position_deviation)

        self.z_proj, self.z_proj_cond = nn.Linear(K, E), nn.Linear(K, E)
        self.fake_latent_x, self.fake_action_latent = (nn.Parameter(torch.randn(1, E) * 0.02) for _ in range(2))
        self.proj_cond_x_layer = nn.Linear(3 * E, E)
        self.temporal_pos_embed, self.spatial_pos_embed = table(T, E), table(S, E)
        self.z_proj_ln, self.encoder_norm, self.decoder_norm = (nn.LayerNorm(width, eps=1e-6) for width in (E, E, D))
        self.encoder_blocks = nn.Sequential(
            *(Block(E, config.encoder_num_heads, config) for _ in range(config.encoder_depth))
        )
        self.decoder_embed = nn.Linear(E, D)
        self.decoder_temporal_pos_embed, self.decoder_spatial_pos_embed = table(T, D), table(S, D)
        self.decoder_blocks = nn.Sequential(
            *(Block(D, config.decoder_num_heads, config) for _ in range(config.decoder_depth))
        )
        self.diffusion_temporal_embed, self.diffusion_spatial_embed = table(T, D), table(S, D)
        self.diffloss = nn.ModuleDict({"net": DiffusionHead(K, D, config.diffloss_w, config.diffloss_d)})

        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.bias)
                if "time_embed" in name:
                    nn.init.normal_(layer.weight, std=0.02)
                elif "adaLN_modulation" in name or "final_layer" in name:
                    nn.init.zeros_(layer.weight)
                else:
                    nn.init.xavier_uniform_(layer.weight)

    @property
    def head(self) -> DiffusionHead:
        return self.diffloss["net"]  # type: ignore[return-value]

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder_blocks, *self.decoder_blocks]

    def context(self, tokens: Tensor, cond: Tensor, hidden: Tensor, wanted: Tensor | None = None) -> Tensor:
        """tokens and cond (B, T, S, K), and the indices of hidden tokens -> z (B, T S or those wanted, D)."""
        tokens, cond = tokens.flatten(1, 2), cond.flatten(1, 2)
        mask = tokens.new_zeros(tokens.shape[:2].numel(), 1).index_fill(0, hidden, 1).bool().view(len(tokens), -1, 1)
        joined = torch.cat([torch.where(mask, self.fake_latent_x, self.z_proj(tokens)), self.z_proj_cond(cond)], dim=-1)
        # The layer's last third takes UVA's action. Without actions, it adds one learned constant to every token.
        weight, action = self.proj_cond_x_layer.weight.split(joined.shape[-1], dim=1)
        x = F.linear(joined, weight, F.linear(self.fake_action_latent[0], action, self.proj_cond_x_layer.bias))
        x = self.z_proj_ln(x + grid(self.temporal_pos_embed, self.spatial_pos_embed))
        x = self.encoder_norm(self.encoder_blocks(x))  # (B, T S, E), hidden tokens included
        x = self.decoder_embed(x) + grid(self.decoder_temporal_pos_embed, self.decoder_spatial_pos_embed)
        for block in self.decoder_blocks:
            x = block(x, wanted if block is self.decoder_blocks[-1] else None)
        table = grid(self.diffusion_temporal_embed, self.diffusion_spatial_embed).expand(len(x), -1, -1)
        return self.decoder_norm(x) + only(table, wanted)

    def forward(self, tokens: Tensor, cond: Tensor, hidden: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """The loss (M) of the `hidden` tokens, the only ones that the head sees, for t (R, M) and noise (R, M, K)."""
        z = self.context(tokens, cond, hidden).flatten(0, 1)
        return self.head(tokens.flatten(0, 2).index_select(0, hidden), z.index_select(0, hidden), t, noise)

    @torch.no_grad()
    def sample_tokens(
        self, cond: Tensor, orders: np.ndarray, noise: Tensor, process: Gaussian, iterations: int, temperature: float
    ) -> Tensor:
        """Tokens of cond's shape. Each clip's order of places (B, places) is revealed from its end.

        noise (steps, B T S, K) is each token's own. There is no guidance: the model learns no unconditional branch.
        """
        (rows, places), K = self.config.mask_shape, cond.shape[-1]
        tokens, count, iterations = torch.zeros_like(cond), places, min(iterations, places)
        for iteration in range(1, iterations + 1):
            on_curve = math.floor(places * math.cos(math.pi / 2 * iteration / iterations))
            left = 0 if iteration == iterations else max(1, min(count - 1, on_curve))
            if left < count:
                hidden = send(token_indices(orders[:, :count], rows, places), cond.device)
                revealed = send(token_indices(orders[:, left:count], rows, places), cond.device)
                z = self.context(tokens, cond, hidden, wanted=revealed).flatten(0, 1)
                new = self.head.sample(z, noise.index_select(1, revealed), process, temperature)
                tokens, count = tokens.reshape(-1, K).index_copy(0, revealed, new).view(cond.shape), left
        return tokens
