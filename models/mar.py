"""UVA's masked autoregressive (MAR) video model: the diffusion head, the transformer and the sampler.

The transformer sees the conditioning frames and the unmasked tokens, and gives a vector z for every token.
The diffusion head, a small MLP, denoises each masked token on its own, conditioned on that token's z.

Shapes: B batch, T frames, S tokens per frame, K token width, E encoder width, D decoder width, M tokens
in the head, R noise draws per token. Sequences are frame-major: token s of frame t has the index t S + s.
Attribute names are the keys of UVA's checkpoints.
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

from models.gaussian import GaussianDiffusion
from models.layers import LayerNorm, ScalarEmbedder, attention, modulate, residual_dtype
from models.runtime.config import Amount, Config, Depth, Fraction, Frames, Positive, Ratio, Width
from models.runtime.console import require
from models.runtime.distributed import to_device

# Sampling computes the head's adaLN modulations for several timesteps at once, up to this many values.
# All 100 timesteps of the base model would take 8 GB per clip.
MAX_MODULATION_NUMEL = 1 << 22


@dataclass(frozen=True)
class MARConfig(Config):
    """The defaults are UVA's base model."""

    num_frames: Frames = 4
    positions: Positive = 256  # S, the tokens per frame
    token_width: Width = 16  # K, the latent channels times the patch area
    encoder_embed_dim: Width = 768
    encoder_depth: Depth = 12
    encoder_num_heads: Width = 12
    decoder_embed_dim: Width = 768
    decoder_depth: Depth = 12
    decoder_num_heads: Width = 12
    mlp_ratio: Ratio = 4.0
    diffloss_d: Depth = 6  # depth of the diffusion head
    diffloss_w: Width = 1024  # width of the diffusion head
    attn_dropout: Fraction = 0.1
    proj_dropout: Fraction = 0.1
    # The initial std of the position embeddings. A small model learns much sooner with a larger one.
    position_deviation: Amount = 0.02
    # UVA masks and unmasks a position in all frames at once. Those tokens are then sampled independently,
    # and each may pick a different motion. If False, every token has its own place in the sampling order.
    frames_share_mask: bool = True
    # Not in UVA: the head predicts each token's clean change from the last given frame, and not its noise.
    # What stands still is then an output of zero, however much wider the tokens are than the network.
    predicts_change: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in ("encoder", "decoder"):
            divides = getattr(self, f"{part}_embed_dim") % getattr(self, f"{part}_num_heads") == 0
            require(divides, f"model.{part}_embed_dim must be a multiple of model.{part}_num_heads")
        require(max(self.attn_dropout, self.proj_dropout) < 1, "a dropout must be below 1")

    @property
    def mask_shape(self) -> tuple[int, int]:
        """A clip's tokens as (rows, tokens per row), where all rows share one mask."""
        if self.frames_share_mask:
            return self.num_frames, self.positions
        return 1, self.num_frames * self.positions


def adaln_modulation(width: int, parts: int) -> nn.Sequential:
    """Identity stands in for UVA's SiLU to keep the keys. The head applies the SiLU once for all blocks."""
    return nn.Sequential(nn.Identity(), nn.Linear(width, parts * width))


class ResBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_ln = LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.adaLN_modulation = adaln_modulation(width, 3)

    def forward(self, h: Tensor, m: Tensor) -> Tensor:
        """`m` is the output of this block's adaLN_modulation, which the head computes."""
        shift, scale, gate = m.chunk(3, dim=-1)
        modulated = torch.addcmul(shift, self.in_ln(h), 1 + scale)
        return torch.addcmul(h, gate, self.mlp(modulated))


class FinalLayer(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.adaLN_modulation = adaln_modulation(width, 2)
        self.linear = nn.Linear(width, out)

    def forward(self, h: Tensor, m: Tensor) -> Tensor:
        shift, scale = m.chunk(2, dim=-1)
        return self.linear(modulate(h, shift, scale))


class DiffusionHead(nn.Module):
    def __init__(
        self, token_width: int, z_width: int, width: int, depth: int, predicts_clean: bool
    ) -> None:
        super().__init__()
        self.predicts_clean = predicts_clean
        self.input_proj = nn.Linear(token_width, width)
        self.cond_embed = nn.Linear(z_width, width)
        self.time_embed = ScalarEmbedder(width)
        self.res_blocks = nn.ModuleList(ResBlock(width) for _ in range(depth))
        self.final_layer = FinalLayer(width, 2 * token_width)
        self.process = GaussianDiffusion("cosine")

    def modulations(self, y: Tensor) -> list[Tensor]:
        """Each layer's adaLN modulation. It depends only on y = embedded timestep + embedded z."""
        y = F.silu(y)
        layers = [*self.res_blocks, self.final_layer]
        return [layer.get_submodule("adaLN_modulation")(y) for layer in layers]

    def denoise(self, x: Tensor, modulations: list[Tensor]) -> Tensor:
        """Noisy tokens (M, K) -> (M, 2 K): the predicted noise, then the learned variance."""
        h = self.input_proj(x)
        for layer, modulation in zip([*self.res_blocks, self.final_layer], modulations, strict=True):
            h = layer(h, modulation)
        return h

    def forward(self, x: Tensor, z: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """The loss (M) of clean tokens x (M, K), averaged over R draws of t (R, M) and noise (R, M, K)."""
        R = len(t)
        x = x.repeat(R, 1)
        t, noise = t.flatten(), noise.flatten(0, 1)
        if len(t) > self.process.steps:  # many tokens share a timestep, so embed each timestep only once
            all_timesteps = torch.arange(self.process.steps, device=t.device)
            t_emb = F.embedding(t, self.time_embed(all_timesteps))
        else:
            t_emb = self.time_embed(t)
        x_t = self.process.add_noise(x, noise, t)
        output = self.denoise(x_t, self.modulations(t_emb + self.cond_embed(z).repeat(R, 1)))
        if self.predicts_clean:
            return (output.chunk(2, dim=1)[0] - x).square().mean(1).view(R, -1).mean(0)
        mse, vb = self.process.losses(output, x, x_t, noise, t)
        return (mse + vb).mean(1).view(R, -1).mean(0)

    def sample(self, z: Tensor, noise: Tensor, process: GaussianDiffusion, temperature: float) -> Tensor:
        """Sample tokens (M, K) by DDPM. `noise` (steps, M, K) is the initial noise, then each step's."""
        steps = torch.arange(process.steps - 1, -1, -1, device=z.device)
        t_emb = self.time_embed(process.timesteps(steps))[:, None]
        cond = self.cond_embed(z)
        numel_per_step = cond.numel() * (3 * len(self.res_blocks) + 2)
        chunk_size = max(1, MAX_MODULATION_NUMEL // numel_per_step)
        x = noise[0]
        for start in range(0, len(steps), chunk_size):
            per_layer = self.modulations(t_emb[start : start + chunk_size] + cond)
            for index, modulations in enumerate(zip(*per_layer, strict=True), start):
                output = self.denoise(x, list(modulations))
                step_noise = noise[(index + 1) % len(steps)]  # the last step ignores its noise
                t = steps[index : index + 1]
                if self.predicts_clean:  # as the noise that this implies, and the lowest variance
                    c = process.at(t, x.dim())
                    implied = (x - c.signal * output.chunk(2, dim=1)[0]) / c.noise
                    output = torch.cat([implied, -torch.ones_like(x)], dim=1)
                x = process.ddpm(output, x, t, step_noise, temperature=temperature)
        return x


# Latents to tokens, and the choice of masked tokens.


def patchify(latents: Tensor, patch: int) -> Tensor:
    return rearrange(latents, "b c t (h p) (w q) -> b t (h w) (c p q)", p=patch, q=patch)


def unpatchify(tokens: Tensor, patch: int, rows: int) -> Tensor:
    """`rows` is the height of the latents."""
    return rearrange(tokens, "b t (h w) (c p q) -> b c t (h p) (w q)", h=rows // patch, p=patch, q=patch)


def num_masked_tokens(num_tokens: int, low: float, deviation: float, u: float) -> int:
    """The uniform draw u picks a mask ratio from a normal(1, `deviation`) truncated to [low, 1]."""
    normal = NormalDist(1, deviation)
    cdf_low = max(normal.cdf(low), 1e-12)
    mask_ratio = normal.inv_cdf(cdf_low + u * (0.5 - cdf_low))
    return min(num_tokens, max(1, math.ceil(num_tokens * mask_ratio)))


def token_indices(chosen: np.ndarray, rows: int, places: int) -> Tensor:
    """Indices into the batch's B T S tokens, for the positions `chosen` (B, n) in every row of a clip.

    (rows, places) is `MARConfig.mask_shape`.
    """
    row_starts = np.arange(len(chosen) * rows).reshape(-1, rows, 1) * places
    return torch.from_numpy((row_starts + chosen[:, None]).reshape(-1))


def select_tokens(x: Tensor, indices: Tensor | None) -> Tensor:
    """(B, T S, ...) -> (B, n, ...), for the `token_indices` of n tokens per clip. None selects all."""
    if indices is None:
        return x
    return x.flatten(0, 1).index_select(0, indices).unflatten(0, (len(x), -1))


# The transformer.


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, config: MARConfig) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = config.attn_dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.proj_drop = nn.Dropout(config.proj_dropout)

    def forward(self, x: Tensor, wanted: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q = select_tokens(q, wanted)
        x = attention(q, k, v, dropout=self.dropout if self.training else 0.0)
        return self.proj_drop(self.proj(x.flatten(2)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, config: MARConfig) -> None:
        super().__init__()
        mlp_width = int(width * config.mlp_ratio)
        self.norm1 = LayerNorm(width)
        self.attn = Attention(width, heads, config)
        self.norm2 = LayerNorm(width)
        layers = OrderedDict[str, nn.Module](
            fc1=nn.Linear(width, mlp_width),
            act=nn.GELU(),
            drop1=nn.Dropout(config.proj_dropout),
            fc2=nn.Linear(mlp_width, width),
            drop2=nn.Dropout(config.proj_dropout),
        )
        self.mlp = nn.Sequential(layers)

    def forward(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        """With indices `wanted`, only those tokens are returned. The others serve as keys and values."""
        x = select_tokens(x, wanted) + self.attn(self.norm1(x), wanted)
        return x + self.mlp(self.norm2(x))


def position_embedding(frames: Tensor, positions: Tensor) -> Tensor:
    """Temporal (1, T, D) and spatial (1, S, D) embeddings -> their sum (1, T S, D)."""
    return (frames[:, :, None] + positions[:, None]).flatten(1, 2)


class MAR(nn.Module):
    def __init__(self, config: MARConfig) -> None:
        super().__init__()
        self.config = config
        T, S, K = config.num_frames, config.positions, config.token_width
        E, D = config.encoder_embed_dim, config.decoder_embed_dim

        def embedding(length: int, width: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(1, length, width) * config.position_deviation)

        def stack(width: int, num_heads: int, depth: int) -> nn.Sequential:
            return nn.Sequential(*(Block(width, num_heads, config) for _ in range(depth)))

        self.z_proj = nn.Linear(K, E)
        self.z_proj_cond = nn.Linear(K, E)
        self.fake_latent_x = nn.Parameter(torch.randn(1, E) * 0.02)  # the mask token
        self.fake_action_latent = nn.Parameter(torch.randn(1, E) * 0.02)
        self.proj_cond_x_layer = nn.Linear(3 * E, E)
        self.temporal_pos_embed, self.spatial_pos_embed = embedding(T, E), embedding(S, E)
        self.z_proj_ln = LayerNorm(E)
        self.encoder_norm = LayerNorm(E)
        self.decoder_norm = LayerNorm(D)
        self.encoder_blocks = stack(E, config.encoder_num_heads, config.encoder_depth)
        self.decoder_embed = nn.Linear(E, D)
        self.decoder_temporal_pos_embed, self.decoder_spatial_pos_embed = embedding(T, D), embedding(S, D)
        self.decoder_blocks = stack(D, config.decoder_num_heads, config.decoder_depth)
        self.diffusion_temporal_embed, self.diffusion_spatial_embed = embedding(T, D), embedding(S, D)
        head = DiffusionHead(K, D, config.diffloss_w, config.diffloss_d, config.predicts_change)
        self.diffloss = nn.ModuleDict({"net": head})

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
        """Run the transformer: tokens and conditioning tokens (B, T, S, K) -> z (B, T S, D).

        `hidden` holds the `token_indices` of the masked tokens. With `wanted`, z is only for those indices.
        """
        tokens, cond = tokens.flatten(1, 2), cond.flatten(1, 2)
        B, length, _ = tokens.shape
        masked = tokens.new_zeros(B * length, 1).index_fill(0, hidden, 1).bool().view(B, length, 1)
        x = self.z_proj(tokens)
        dtype = residual_dtype(x)
        x = torch.where(masked, self.fake_latent_x.to(x.dtype), x)
        x = torch.cat([x, self.z_proj_cond(cond)], dim=-1)  # (B, T S, 2 E)
        # The last third of this layer's input is UVA's action. Without actions, it is a learned bias.
        weight, action_weight = self.proj_cond_x_layer.weight.split(x.shape[-1], dim=1)
        bias = F.linear(self.fake_action_latent[0], action_weight, self.proj_cond_x_layer.bias)
        x = F.linear(x, weight, bias)
        x = x + position_embedding(self.temporal_pos_embed, self.spatial_pos_embed).to(dtype)
        x = self.encoder_norm(self.encoder_blocks(self.z_proj_ln(x)))  # (B, T S, E), masked tokens included

        x = self.decoder_embed(x)
        positions = position_embedding(self.decoder_temporal_pos_embed, self.decoder_spatial_pos_embed)
        x = x + positions.to(dtype)
        for block in self.decoder_blocks:
            x = block(x, wanted if block is self.decoder_blocks[-1] else None)
        pos_embed = position_embedding(self.diffusion_temporal_embed, self.diffusion_spatial_embed)
        pos_embed = pos_embed.to(dtype).expand(B, -1, -1)
        return self.decoder_norm(x) + select_tokens(pos_embed, wanted)

    def forward(self, tokens: Tensor, cond: Tensor, hidden: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """The loss (M) of the masked tokens, at the indices `hidden`, for t (R, M) and noise (R, M, K)."""
        if self.config.predicts_change:
            tokens = tokens - cond[:, -1:]
        z = self.context(tokens, cond, hidden).flatten(0, 1)
        targets = tokens.flatten(0, 2).index_select(0, hidden)
        return self.head(targets, z.index_select(0, hidden), t, noise)

    @torch.no_grad()
    def sample_tokens(
        self,
        cond: Tensor,
        orders: np.ndarray,
        noise: Tensor,
        process: GaussianDiffusion,
        iterations: int,
        temperature: float,
    ) -> Tensor:
        """Sample tokens (B, T, S, K), unmasking a few in each iteration on a cosine schedule.

        `orders` (B, tokens per mask row) holds a permutation for each clip, which is unmasked from its end.
        `noise` (steps, B T S, K) is each token's own. There is no classifier-free guidance, because the
        model learns no unconditional branch.
        """
        rows, num_tokens = self.config.mask_shape
        iterations = min(iterations, num_tokens)
        tokens = torch.zeros_like(cond)
        num_masked = num_tokens
        for iteration in range(1, iterations + 1):
            scheduled = math.floor(num_tokens * math.cos(math.pi / 2 * iteration / iterations))
            num_left = 0 if iteration == iterations else min(num_masked - 1, scheduled)
            masked = token_indices(orders[:, :num_masked], rows, num_tokens)
            revealed = token_indices(orders[:, num_left:num_masked], rows, num_tokens)
            masked, revealed = to_device(masked, cond.device), to_device(revealed, cond.device)
            z = self.context(tokens, cond, masked, wanted=revealed).flatten(0, 1)
            sampled = self.head.sample(z, noise.index_select(1, revealed), process, temperature)
            # index_copy has no MPS kernel in torch 2.7.
            tokens = tokens.flatten(0, 2).index_put((revealed,), sampled).view(cond.shape)
            num_masked = num_left
        return tokens + cond[:, -1:] if self.config.predicts_change else tokens
