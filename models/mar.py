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

from models.compat import keep_old_names
from models.diffusion import GaussianDiffusion
from models.layers import ScalarEmbedder, attention, modulate
from models.runtime.console import InputError
from models.runtime.distributed import to_device
from models.runtime.rng import BatchRNG
from models.stdit import Size
from models.vae.base import Autoencoder, to_frames

# MAR's diffusion head: a small MLP that denoises each token alone, given that token's vector z from the transformer.
#
# Attribute names are the keys of UVA's checkpoints. K is a token's width and W the head's.


MAX_MODULATION_NUMEL = (
    1 << 22
)  # computed ahead in sampling; all 100 steps of the base model would take 8 GB a clip


def adaln_modulation(width: int, parts: int) -> nn.Sequential:
    """Its keys count a SiLU in front, which the head applies once for all blocks."""
    return nn.Sequential(nn.Identity(), nn.Linear(width, parts * width))


class ResBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_ln = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.adaLN_modulation = adaln_modulation(width, 3)

    def forward(self, h: Tensor, m: Tensor) -> Tensor:
        shift, scale, gate = m.chunk(3, dim=-1)
        return torch.addcmul(h, gate, self.mlp(torch.addcmul(shift, self.in_ln(h), 1 + scale)))


class FinalLayer(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.adaLN_modulation = adaln_modulation(width, 2)
        self.linear = nn.Linear(width, out)

    def forward(self, h: Tensor, m: Tensor) -> Tensor:
        return self.linear(modulate(h, *m.chunk(2, dim=-1)))


class DiffusionHead(nn.Module):
    def __init__(self, token_width: int, z_width: int, width: int, depth: int) -> None:
        super().__init__()
        self.input_proj = nn.Linear(token_width, width)
        self.cond_embed = nn.Linear(z_width, width)
        self.time_embed = ScalarEmbedder(width)
        self.res_blocks = nn.ModuleList(ResBlock(width) for _ in range(depth))
        self.final_layer = FinalLayer(width, 2 * token_width)
        self.process = GaussianDiffusion("cosine")

    def modulations(self, y: Tensor) -> list[Tensor]:
        """For each block and for the final layer. None of them depends on the noisy token."""
        y = F.silu(y)
        return [
            layer.get_submodule("adaLN_modulation")(y) for layer in [*self.res_blocks, self.final_layer]
        ]

    def denoise(self, x: Tensor, modulations: list[Tensor]) -> Tensor:
        """(M, K) -> (M, 2 K): the noise, and the variance value."""
        h = self.input_proj(x)
        for layer, m in zip([*self.res_blocks, self.final_layer], modulations, strict=True):
            h = layer(h, m)
        return h

    def forward(self, x: Tensor, z: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """The loss (M) of clean tokens x (M, K), averaged over R draws of t (R, M) and noise (R, M, K)."""
        repeats, x, t, noise = len(t), x.repeat(len(t), 1), t.flatten(), noise.flatten(0, 1)
        if len(t) > self.process.steps:  # many tokens share a timestep, so embed each of those once
            time = F.embedding(t, self.time_embed(torch.arange(self.process.steps, device=t.device)))
        else:
            time = self.time_embed(t)
        x_t = self.process.add_noise(x, noise, t)
        output = self.denoise(x_t, self.modulations(time + self.cond_embed(z).repeat(repeats, 1)))
        mse, vb = self.process.losses(output, x, x_t, noise, t)
        return (mse + vb).mean(1).view(repeats, -1).mean(0)

    def sample(self, z: Tensor, noise: Tensor, process: GaussianDiffusion, temperature: float) -> Tensor:
        """Tokens (M, K) by ancestral steps. noise (steps, M, K) holds their start, and then each step's draw."""
        steps = torch.arange(process.steps - 1, -1, -1, device=z.device)
        time, cond, x = self.time_embed(process.timesteps(steps))[:, None], self.cond_embed(z), noise[0]
        ahead = max(1, MAX_MODULATION_NUMEL // (cond.numel() * (3 * len(self.res_blocks) + 2)))
        for first in range(0, len(steps), ahead):
            by_step = zip(*self.modulations(time[first : first + ahead] + cond), strict=True)
            for index, modulations in enumerate(by_step, first):
                output = self.denoise(x, list(modulations))
                fresh = noise[(index + 1) % len(steps)]  # the last step adds none
                x = process.ddpm(output, x, steps[index : index + 1], fresh, temperature=temperature)
        return x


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
        return (
            (self.num_frames, self.positions)
            if self.frames_share_mask
            else (1, self.num_frames * self.positions)
        )


def patchify(latents: Tensor, patch: int) -> Tensor:
    return rearrange(latents, "b c t (h p) (w q) -> b t (h w) (c p q)", p=patch, q=patch)


def unpatchify(tokens: Tensor, patch: int, rows: int) -> Tensor:
    return rearrange(tokens, "b t (h w) (c p q) -> b c t (h p) (w q)", h=rows // patch, p=patch, q=patch)


def num_masked_tokens(num_tokens: int, low: float, deviation: float, u: float) -> int:
    """How many places to hide, for a uniform draw u: their ratio is normal around 1, cut to [low, 1]."""
    ratios = NormalDist(1, deviation)
    floor = max(ratios.cdf(low), 1e-12)
    return min(num_tokens, max(1, math.ceil(num_tokens * ratios.inv_cdf(floor + u * (0.5 - floor)))))


def token_indices(chosen: np.ndarray, rows: int, places: int) -> Tensor:
    """These places (B, n) of every row, as indices into the batch's B T S tokens."""
    starts = np.arange(len(chosen) * rows).reshape(-1, rows, 1) * places
    return torch.from_numpy((starts + chosen[:, None]).reshape(-1))


def select_tokens(x: Tensor, indices: Tensor | None) -> Tensor:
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
        q = select_tokens(q, wanted)
        return self.proj_drop(
            self.proj(attention(q, k, v, dropout=self.dropout * self.training).flatten(2))
        )


class Block(nn.Module):
    def __init__(self, width: int, heads: int, config: MARConfig) -> None:
        super().__init__()
        hidden, drop = int(width * config.mlp_ratio), config.proj_dropout
        self.norm1, self.attn = nn.LayerNorm(width, eps=1e-6), Attention(width, heads, config)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        layers = [
            nn.Linear(width, hidden),
            nn.GELU(),
            nn.Dropout(drop),
            nn.Linear(hidden, width),
            nn.Dropout(drop),
        ]
        self.mlp = nn.Sequential(
            OrderedDict(zip(("fc1", "act", "drop1", "fc2", "drop2"), layers, strict=True))
        )

    def forward(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        """With `wanted`, only those tokens come out, and the others serve as keys and values alone."""
        x = select_tokens(x, wanted) + self.attn(self.norm1(x), wanted)
        return x + self.mlp(self.norm2(x))


def position_embedding(frames: Tensor, positions: Tensor) -> Tensor:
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
        self.fake_latent_x, self.fake_action_latent = (
            nn.Parameter(torch.randn(1, E) * 0.02) for _ in range(2)
        )
        self.proj_cond_x_layer = nn.Linear(3 * E, E)
        self.temporal_pos_embed, self.spatial_pos_embed = table(T, E), table(S, E)
        self.z_proj_ln, self.encoder_norm, self.decoder_norm = (
            nn.LayerNorm(width, eps=1e-6) for width in (E, E, D)
        )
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
        mask = (
            tokens.new_zeros(tokens.shape[:2].numel(), 1)
            .index_fill(0, hidden, 1)
            .bool()
            .view(len(tokens), -1, 1)
        )
        joined = torch.cat(
            [torch.where(mask, self.fake_latent_x, self.z_proj(tokens)), self.z_proj_cond(cond)], dim=-1
        )
        # The layer's last third takes UVA's action. Without actions, it adds one learned constant to every token.
        weight, action = self.proj_cond_x_layer.weight.split(joined.shape[-1], dim=1)
        x = F.linear(
            joined, weight, F.linear(self.fake_action_latent[0], action, self.proj_cond_x_layer.bias)
        )
        x = self.z_proj_ln(x + position_embedding(self.temporal_pos_embed, self.spatial_pos_embed))
        x = self.encoder_norm(self.encoder_blocks(x))  # (B, T S, E), hidden tokens included
        x = self.decoder_embed(x) + position_embedding(
            self.decoder_temporal_pos_embed, self.decoder_spatial_pos_embed
        )
        for block in self.decoder_blocks:
            x = block(x, wanted if block is self.decoder_blocks[-1] else None)
        table = position_embedding(self.diffusion_temporal_embed, self.diffusion_spatial_embed).expand(
            len(x), -1, -1
        )
        return self.decoder_norm(x) + select_tokens(table, wanted)

    def forward(self, tokens: Tensor, cond: Tensor, hidden: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """The loss (M) of the `hidden` tokens, the only ones that the head sees, for t (R, M) and noise (R, M, K)."""
        z = self.context(tokens, cond, hidden).flatten(0, 1)
        return self.head(tokens.flatten(0, 2).index_select(0, hidden), z.index_select(0, hidden), t, noise)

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
        """Tokens of cond's shape. Each clip's order of places (B, places) is revealed from its end.

        noise (steps, B T S, K) is each token's own. There is no guidance: the model learns no unconditional branch.
        """
        (rows, places), K = self.config.mask_shape, cond.shape[-1]
        tokens, count, iterations = torch.zeros_like(cond), places, min(iterations, places)
        for iteration in range(1, iterations + 1):
            on_curve = math.floor(places * math.cos(math.pi / 2 * iteration / iterations))
            left = 0 if iteration == iterations else max(1, min(count - 1, on_curve))
            if left < count:
                hidden = to_device(token_indices(orders[:, :count], rows, places), cond.device)
                revealed = to_device(token_indices(orders[:, left:count], rows, places), cond.device)
                z = self.context(tokens, cond, hidden, wanted=revealed).flatten(0, 1)
                new = self.head.sample(z, noise.index_select(1, revealed), process, temperature)
                tokens, count = tokens.reshape(-1, K).index_copy(0, revealed, new).view(cond.shape), left
        return tokens


# Given frames to a clip. sample.py and the previews of train_mar.py both come through here.


def patch_size(config: MARConfig, vae: Autoencoder, size: Size, trained_size: Size | None = None) -> int:
    """The side of a token in latents. Fails unless clips of this size give the tokens that the model has."""
    patch = math.isqrt(config.token_width // vae.channels)
    if patch**2 * vae.channels != config.token_width:
        raise InputError(
            f"--vae has {vae.channels} latent channels, but the model's tokens have {config.token_width} values"
        )
    side = vae.stride * patch
    if size[0] % side or size[1] % side or (size[0] // side) * (size[1] // side) != config.positions:
        raise InputError(
            f"--size {size[0]}x{size[1]} does not make the model's {config.positions} tokens of {side}x{side} pixels"
        )
    if trained_size and size[0] * trained_size[1] != size[1] * trained_size[0]:
        raise InputError(
            f"--size {size[0]}x{size[1]}: the model learned the positions of {trained_size[0]}x{trained_size[1]}"
        )
    return patch


@dataclass
class FramesToVideo:
    model: MAR
    vae: Autoencoder
    respacing: str
    iterations: int
    temperature: float

    @torch.no_grad()
    def generate(self, given: Tensor, positions: range, seed: int) -> np.ndarray:
        """given (B, 3, 1 or T, H, W) -> uint8 (B, T, H, W, 3). A clip depends on the seed and its position only."""
        settings, process = self.model.config, GaussianDiffusion("cosine", respacing=self.respacing)
        patch = patch_size(settings, self.vae, (given.shape[3], given.shape[4]))
        draws = BatchRNG(seed, "sample", 0, positions, given.device)
        latents = self.vae.sample(self.vae.encode(given, draws), draws)
        cond = patchify(latents, patch).expand(-1, settings.num_frames, -1, -1)
        noise = draws.normal(process.steps, settings.num_frames * settings.positions, settings.token_width)
        noise, orders = noise.transpose(0, 1).flatten(1, 2), draws.permutations(settings.mask_shape[1])
        tokens = self.model.sample_tokens(cond, orders, noise, process, self.iterations, self.temperature)
        return to_frames(self.vae.decode(unpatchify(tokens, patch, latents.shape[3]), settings.num_frames))

    def previews(self, videos: list[Tensor], seed: int, preceding: bool) -> list[np.ndarray]:
        """For clips (3, T or 2 T, H, W): the last given frame, the prediction and the truth, side by side."""
        frames, clips = self.model.config.num_frames, []
        for position, video in enumerate(videos):
            given = video[None, :, : frames if preceding else 1]
            [made] = self.generate(given, range(position, position + 1), seed)
            still, truth = (to_frames(part)[0] for part in (given[:, :, -1:], video[None, :, -frames:]))
            clips.append(np.concatenate([still.repeat(frames, 0), made, truth], axis=2))
        return clips


keep_old_names(__name__)  # release 0.1's names still import from here
