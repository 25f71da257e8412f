"""Gaussian diffusion with a learned variance (IDDPM), for data of any shape (B, C, ...).

The network's output has 2 C channels: the noise, then a value v that places the variance between its two bounds.
t (B) indexes the kept timesteps; the network is given `timesteps(t)`.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.messages import InputError


class Coefficients(NamedTuple):
    """With a the product of (1 - beta) up to t, and p the same up to t - 1."""

    signal: Tensor  # sqrt(a)
    noise: Tensor  # sqrt(1 - a)
    earlier_signal: Tensor  # sqrt(p)
    earlier_variance: Tensor  # 1 - p
    of_clean: Tensor  # the posterior mean is of_clean x_0 + of_noisy x_t
    of_noisy: Tensor
    variance: Tensor  # the posterior's, 0 at t = 0
    log_low: Tensor  # its logarithm, which t = 0 borrows from t = 1
    log_high: Tensor  # log beta
    timestep: Tensor


def schedule_betas(schedule: str, steps: int) -> np.ndarray:
    if schedule == "linear":
        return np.linspace(0.1 / steps, 20 / steps, steps)
    curve = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - curve[1:] / curve[:-1], 0.999)


def kept_timesteps(respacing: str, steps: int) -> list[int]:
    """All for "", N from first to last for "N", and every s-th from 0 for "ddimN".

    "evenN" equals "ddimN" where N divides the steps, and unlike it takes any N.
    """
    count = int(respacing.removeprefix("ddim").removeprefix("even") or steps)
    if count == 1:
        return [steps - 1]
    if not 0 < count <= steps:
        raise InputError(f"Gaussian diffusion samples in 1 to {steps} --steps, not {count}")
    if respacing.startswith("even"):
        return [index * steps // count for index in range(count)]
    if not respacing.startswith("ddim"):  # by repeated addition: a product would round some halves the other way
        return [round(k) for k in itertools.accumulate([0.0] + [(steps - 1) / (count - 1)] * (count - 1))]
    stride = math.ceil(steps / count)
    if len(range(0, steps, stride)) != count:
        raise InputError(f"no whole stride gives {count} of {steps} timesteps: choose a number that divides {steps}")
    return list(range(0, steps, stride))


class Gaussian:
    def __init__(self, schedule: str = "linear", steps: int = 1000, respacing: str = "") -> None:
        kept = kept_timesteps(respacing, steps)
        a = np.cumprod(1 - schedule_betas(schedule, steps))[kept]  # float64, on the CPU
        p = np.append(1, a[:-1])
        beta = 1 - a / p
        variance = beta * (1 - p) / (1 - a)
        means = beta * p**0.5 / (1 - a), (1 - p) * (1 - beta) ** 0.5 / (1 - a)
        logs = np.log(np.append(variance[1] if len(kept) > 1 else beta, variance[1:])), np.log(beta)
        rows = [a**0.5, (1 - a) ** 0.5, p**0.5, 1 - p, *means, variance, *logs, kept]  # the Coefficients
        self.table = torch.from_numpy(np.stack(rows)).float()
        self.steps = len(kept)

    def at(self, t: Tensor, dimensions: int) -> Coefficients:
        self.table = self.table.to(t.device)  # once: it stays there
        return Coefficients(*self.table[:, t].view(-1, len(t), *[1] * (dimensions - 1)))

    def timesteps(self, t: Tensor) -> Tensor:
        return self.at(t, 1).timestep

    def add_noise(self, x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        c = self.at(t, x.dim())
        return c.signal * x + c.noise * noise

    def read(self, output: Tensor, x_t: Tensor, c: Coefficients, clip: float) -> tuple[Tensor, Tensor, Tensor]:
        """The clean estimate, held within ±clip unless that is 0, and the mean and log-variance of the step before."""
        noise, v = output.float().chunk(2, dim=1)
        clean = (x_t - c.noise * noise.detach()) / c.signal  # detached, so the variational term trains only v
        clean = clean.clamp(-clip, clip) if clip else clean
        return clean, c.of_clean * clean + c.of_noisy * x_t, c.log_low + (v + 1) / 2 * (c.log_high - c.log_low)

    def losses(self, output: Tensor, x: Tensor, x_t: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """For each value: the squared error of the noise, and the variational term in bits."""
        c = self.at(t, x.dim())
        _, mean, logvar = self.read(output, x_t, c, clip=0)
        distance = (c.of_clean * x + c.of_noisy * x_t - mean).square()
        kl = 0.5 * (logvar - c.log_low - 1 + (c.log_low - logvar).exp() + distance * (-logvar).exp())

        def below(edge: Tensor) -> Tensor:
            z = (edge - mean) * (-logvar / 2).exp()
            return 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))

        # At t = 0, the chance of x's 8-bit bin, even for latents. The outermost bins reach to infinity.
        chance = torch.where(x > 0.999, 1, below(x + 1 / 255)) - torch.where(x < -0.999, 0, below(x - 1 / 255))
        term = torch.where(c.variance == 0, -chance.clamp(min=1e-12).log(), kl)
        return (noise - output[:, : x.shape[1]].float()).square(), term / math.log(2)

    def ddpm(
        self, output: Tensor, x_t: Tensor, t: Tensor, z: Tensor, clip: float = 0, temperature: float = 1
    ) -> Tensor:
        """One ancestral step, with fresh noise z."""
        c = self.at(t, x_t.dim())
        _, mean, logvar = self.read(output, x_t, c, clip)
        return mean + (c.variance > 0) * (logvar / 2).exp() * z * temperature

    def ddim(self, output: Tensor, x_t: Tensor, t: Tensor, z: Tensor, clip: float = 0, eta: float = 0) -> Tensor:
        """One implicit step, which ignores v and, at eta = 0, z."""
        c = self.at(t, x_t.dim())
        clean, variance = self.read(output, x_t, c, clip)[0], eta**2 * c.variance
        noise = (x_t - c.signal * clean) / c.noise
        kept_noise = (c.earlier_variance - variance).clamp(min=0).sqrt() * noise
        return c.earlier_signal * clean + kept_noise + variance.sqrt() * z
