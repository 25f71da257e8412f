"""Gaussian diffusion with a learned variance (DDPM, DDIM), for IDDPM, MAR's diffusion head and the pose UNet."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.runtime.console import InputError


class Coefficients(NamedTuple):
    """Gaussian diffusion's schedule at t. Here a is alpha-bar, the product of 1 - beta up to t."""

    signal: Tensor  # sqrt(a)
    noise: Tensor  # sqrt(1 - a)
    earlier_signal: Tensor  # sqrt(a_prev), where a_prev is alpha-bar at t - 1
    earlier_variance: Tensor  # 1 - a_prev
    of_clean: Tensor  # the posterior q(x_{t-1} | x_t, x_0) has the mean of_clean x_0 + of_noisy x_t
    of_noisy: Tensor
    variance: Tensor  # the posterior variance, which is 0 at t = 0
    log_low: Tensor  # the learned log-variance's lower bound: log(variance), with t = 1's value at t = 0
    log_high: Tensor  # its upper bound: log(beta)
    timestep: Tensor  # the timestep before respacing, which is what the network takes


def schedule_betas(schedule: str, steps: int) -> np.ndarray:
    """DDPM's "linear" noise schedule, or else IDDPM's cosine schedule."""
    if schedule == "linear":
        return np.linspace(0.1 / steps, 20 / steps, steps)
    alpha_bar = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - alpha_bar[1:] / alpha_bar[:-1], 0.999)


def space_timesteps(respacing: str, steps: int) -> list[int]:
    """The timesteps to keep: all for "", N from first to last for "N", N at one stride from 0 for "ddimN".

    "evenN" equals "ddimN" where N divides `steps`, but accepts any N.
    """
    count = int(respacing.removeprefix("ddim").removeprefix("even") or steps)
    if count == 1:
        return [steps - 1]
    if not 0 < count <= steps:
        raise InputError(f"Gaussian diffusion samples in 1 to {steps} --steps, not {count}")
    if respacing.startswith("even"):
        return [index * steps // count for index in range(count)]
    if respacing.startswith("ddim"):
        timesteps = list(range(0, steps, math.ceil(steps / count)))
        if len(timesteps) != count:
            raise InputError(
                f"no whole stride gives {count} of {steps} timesteps: choose a number that divides {steps}"
            )
        return timesteps
    # The original adds the stride repeatedly. Multiplying would round some halves the other way.
    stride = (steps - 1) / (count - 1)
    return [round(t) for t in itertools.accumulate([stride] * (count - 1), initial=0.0)]


class GaussianDiffusion:
    """Gaussian diffusion with a learned variance, for data of any shape (B, C, ...).

    x_t = sqrt(a) x_0 + sqrt(1 - a) noise, where a is alpha-bar at t. The network outputs 2 C channels: the
    noise, then a value v that takes the log-variance from its lower bound (v = -1) to its upper one (v = 1).
    t (B) is an index into the respaced timesteps, so the network must be given `timesteps(t)`.
    """

    def __init__(self, schedule: str = "linear", steps: int = 1000, respacing: str = "") -> None:
        timesteps = space_timesteps(respacing, steps)
        a = np.cumprod(1 - schedule_betas(schedule, steps))[timesteps]  # float64, on the CPU
        a_prev = np.append(1, a[:-1])
        beta = 1 - a / a_prev
        variance = beta * (1 - a_prev) / (1 - a)
        first_variance = variance[1] if len(timesteps) > 1 else beta  # variance[0] is 0, which has no log
        rows = {  # in the order of Coefficients' fields
            "signal": a**0.5,
            "noise": (1 - a) ** 0.5,
            "earlier_signal": a_prev**0.5,
            "earlier_variance": 1 - a_prev,
            "of_clean": beta * a_prev**0.5 / (1 - a),
            "of_noisy": (1 - a_prev) * (1 - beta) ** 0.5 / (1 - a),
            "variance": variance,
            "log_low": np.log(np.append(first_variance, variance[1:])),
            "log_high": np.log(beta),
            "timestep": timesteps,
        }
        self.table = torch.from_numpy(np.stack(list(rows.values()))).float()
        self.steps = len(timesteps)

    def at(self, t: Tensor, dimensions: int) -> Coefficients:
        """The coefficients at t, each shaped (B, 1, ...) to broadcast over a tensor of `dimensions` axes."""
        self.table = self.table.to(t.device)  # only the first call copies
        return Coefficients(*self.table[:, t].view(-1, len(t), *[1] * (dimensions - 1)))

    def timesteps(self, t: Tensor) -> Tensor:
        return self.at(t, 1).timestep

    def add_noise(self, x: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        c = self.at(t, x.dim())
        return c.signal * x + c.noise * noise

    def read(
        self, output: Tensor, x_t: Tensor, c: Coefficients, clip: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The predicted x_0 (clamped to ±clip unless that is 0), and p(x_{t-1} | x_t)'s mean and logvar."""
        noise, v = output.float().chunk(2, dim=1)
        x_0 = (x_t - c.noise * noise.detach()) / c.signal  # detached, so the variational term trains only v
        if clip:
            x_0 = x_0.clamp(-clip, clip)
        mean = c.of_clean * x_0 + c.of_noisy * x_t
        logvar = c.log_low + (v + 1) / 2 * (c.log_high - c.log_low)
        return x_0, mean, logvar

    def losses(
        self, output: Tensor, x: Tensor, x_t: Tensor, noise: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The hybrid loss's two terms per element: the noise's squared error, and the variational bound.

        The bound is in bits: KL(q(x_{t-1} | x_t, x_0) || p(x_{t-1} | x_t)), or -log p(x_0 | x_t) at t = 0.
        """
        c = self.at(t, x.dim())
        _, mean, logvar = self.read(output, x_t, c, clip=0)
        mean_error = (c.of_clean * x + c.of_noisy * x_t - mean).square()
        kl = 0.5 * (logvar - c.log_low - 1 + (c.log_low - logvar).exp() + mean_error * (-logvar).exp())

        def cdf(edge: Tensor) -> Tensor:  # the tanh approximation of the Gaussian CDF
            z = (edge - mean) * (-logvar / 2).exp()
            return 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))

        # The likelihood is that of x's 8-bit bin, even for latents. The outermost bins reach to infinity.
        upper = torch.where(x > 0.999, 1, cdf(x + 1 / 255))
        lower = torch.where(x < -0.999, 0, cdf(x - 1 / 255))
        nll = -(upper - lower).clamp(min=1e-12).log()
        vb = torch.where(c.variance == 0, nll, kl)
        mse = (noise - output[:, : x.shape[1]].float()).square()
        return mse, vb / math.log(2)

    def ddpm(
        self, output: Tensor, x_t: Tensor, t: Tensor, z: Tensor, clip: float = 0, temperature: float = 1
    ) -> Tensor:
        """One ancestral (DDPM) step from x_t to x_{t-1}. z is fresh noise, which is left out at t = 0."""
        c = self.at(t, x_t.dim())
        _, mean, logvar = self.read(output, x_t, c, clip)
        return mean + (c.variance > 0) * (logvar / 2).exp() * z * temperature

    def ddim(
        self, output: Tensor, x_t: Tensor, t: Tensor, z: Tensor, clip: float = 0, eta: float = 0
    ) -> Tensor:
        """One DDIM step. It ignores the learned variance and, at eta = 0, the fresh noise z."""
        c = self.at(t, x_t.dim())
        x_0, _, _ = self.read(output, x_t, c, clip)
        variance = eta**2 * c.variance
        noise = (x_t - c.signal * x_0) / c.noise
        direction = (c.earlier_variance - variance).clamp(min=0).sqrt() * noise
        return c.earlier_signal * x_0 + direction + variance.sqrt() * z
