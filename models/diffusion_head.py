"""MAR's diffusion head: a small MLP that denoises each token alone, given that token's vector z from the transformer.

Attribute names are the keys of UVA's checkpoints. K is a token's width and W the head's.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.gaussian import Gaussian
from models.layers import ScalarEmbedder, modulate

MODULATION_VALUES = 1 << 22  # computed ahead in sampling; all 100 steps of the base model would take 8 GB a clip


def modulation(width: int, parts: int) -> nn.Sequential:
    """Its keys count a SiLU in front, which the head applies once for all blocks."""
    return nn.Sequential(nn.Identity(), nn.Linear(width, parts * width))


class ResBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_ln = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.adaLN_modulation = modulation(width, 3)

    def forward(self, h: Tensor, m: Tensor) -> Tensor:
        shift, scale, gate = m.chunk(3, dim=-1)
        return torch.addcmul(h, gate, self.mlp(torch.addcmul(shift, self.in_ln(h), 1 + scale)))


class FinalLayer(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.adaLN_modulation = modulation(width, 2)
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
        self.process = Gaussian("cosine")

    def modulations(self, y: Tensor) -> list[Tensor]:
        """For each block and for the final layer. None of them depends on the noisy token."""
        y = F.silu(y)
        return [layer.get_submodule("adaLN_modulation")(y) for layer in [*self.res_blocks, self.final_layer]]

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

    def sample(self, z: Tensor, noise: Tensor, process: Gaussian, temperature: float) -> Tensor:
        """Tokens (M, K) by ancestral steps. noise (steps, M, K) holds their start, and then each step's draw."""
        steps = torch.arange(process.steps - 1, -1, -1, device=z.device)
        time, cond, x = self.time_embed(process.timesteps(steps))[:, None], self.cond_embed(z), noise[0]
        ahead = max(1, MODULATION_VALUES // (cond.numel() * (3 * len(self.res_blocks) + 2)))
        for first in range(0, len(steps), ahead):
            by_step = zip(*self.modulations(time[first : first + ahead] + cond), strict=True)
            for index, modulations in enumerate(by_step, first):
                output = self.denoise(x, list(modulations))
                fresh = noise[(index + 1) % len(steps)]  # the last step adds none
                x = process.ddpm(output, x, steps[index : index + 1], fresh, temperature=temperature)
        return x
