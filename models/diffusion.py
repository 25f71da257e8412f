"""Rectified flow as in Open-Sora 1.2: a straight path from the clip at t = 0 to noise at t = 1000."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.runtime.console import InputError
from models.runtime.rng import BatchRNG

Shape = tuple[int, int, int]  # frames, height and width in pixels
# (latents, times, frames to generate) -> the network's output with the caption, and with the null caption
Predict = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def frame_mean(values: Tensor, x_mask: Tensor | None) -> Tensor:
    """(B, C, T, H, W) -> (B): each sample's mean over its generated frames."""
    per_frame = values.mean((1, 3, 4))
    return per_frame.mean(1) if x_mask is None else (per_frame * x_mask).sum(1) / x_mask.sum(1).clamp(min=1)


def where_frames(mask: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """The frames of x where `mask` (B, T) is true, and else those of `other`."""
    return torch.where(mask[:, None, :, None, None], x, other)


@dataclass(frozen=True)
class RectifiedFlow:
    """The defaults are the released recipe."""

    kind = "rflow"
    sample_method: str = "logit-normal"  # or "uniform"
    use_timestep_transform: bool = True  # more time near noise for larger and longer clips
    transform_scale: float = 1.0  # a further factor, in training only
    shift: float = 1.0  # not in the original: a factor in training and sampling alike

    def ratio(self, shape: Shape) -> float:
        if not self.use_timestep_transform:
            return self.shift
        frames, height, width = shape
        # The released autoencoder makes 5 latent frames of 17, and ceil(n / 4) of fewer.
        latent_frames = 5 * (frames // 17) or math.ceil(frames / 4)
        return self.shift * math.sqrt(height * width / 512**2 * latent_frames)

    def times(self, u: Tensor, shape: Shape) -> Tensor:
        """Training times for draws u in [0, 1]."""
        r = self.ratio(shape) * (self.transform_scale if self.use_timestep_transform else 1)
        return 1000 * r * u / (1 + (r - 1) * u)

    def draw_times(self, draws: BatchRNG, shape: Shape) -> Tensor:
        return self.times(
            draws.normal().sigmoid() if self.sample_method == "logit-normal" else draws.uniform(), shape
        )

    def add_noise(self, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        noisy = torch.lerp(x, noise, t.view(-1, 1, 1, 1, 1) / 1000)
        return noisy if x_mask is None else where_frames(x_mask, noisy, x)

    def loss(self, output: Tensor, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        """(B). The target is the velocity from noise to clip; any variance channels of the output go unused."""
        return frame_mean((output[:, : x.shape[1]] - (x - noise)).square(), x_mask)

    def sampling_times(self, steps: int, shape: Shape) -> list[float]:
        r = self.ratio(shape)
        return [1000 * r * left / (steps + (r - 1) * left) for left in range(steps, -1, -1)]

    def sample(
        self,
        predict: Predict,
        z: Tensor,
        shape: Shape,
        steps: int,
        guidance: float,
        edit: Tensor | None,
        draws: BatchRNG,
    ) -> Tensor:
        """Guided Euler steps from noise z, into which reference frames may have been pasted.

        `edit` (B, T) is 1 to generate a frame and 0 to keep it. Between them, a frame is noised and joins in at
        that fraction of the way to pure noise.
        """
        times = self.sampling_times(steps, shape)
        active = None if edit is None else edit == 1
        for now, after in zip(times, times[1:], strict=False):
            t = torch.full((len(z),), now, device=z.device)
            if edit is not None and active is not None:
                joining = (1000 * edit >= now) & ~active
                z, active = self.add_noise(z, draws.normal(*z.shape[1:]), t, joining), active | joining
            text, null = (output[:, : z.shape[1]] for output in predict(z, t, active))
            stepped = z + torch.lerp(null, text, guidance) * ((now - after) / 1000)
            z = stepped if active is None else where_frames(active, stepped, z)
        return z


# Frame masks for training: which latent frames are given, so that the model learns to extend, join and animate.


MASK_KINDS = (
    "identity", "quarter_head", "quarter_tail", "quarter_head_tail", "quarter_random",
    "image_head", "image_tail", "image_head_tail", "image_random", "interpolate", "random",
)  # fmt: skip
MASK_ALIASES = {
    "no": "identity",
    "intepolate": "interpolate",
}  # Open-Sora 1.1's mask_no, and 1.2's spelling


def parse_mask_ratios(text: str) -> dict[str, float]:
    """The probabilities in image_head=0.2,random=0.05. What is left goes to identity, which gives no frame."""
    chances: dict[str, float] = {}
    for entry in filter(None, text.lower().replace(" ", "").split(",")):
        name, _, value = entry.removeprefix("mask_").partition("=")
        kind = MASK_ALIASES.get(name, name)
        if kind not in MASK_KINDS or kind in chances:
            raise InputError(f"--masks: {name!r} is repeated, or not one of {', '.join(MASK_KINDS)}")
        try:
            chances[kind] = float(value)
        except ValueError:
            chances[kind] = math.nan
        if not 0 <= chances[kind] <= 1:
            raise InputError(f"--masks: {entry!r} needs a probability from 0 to 1, as in image_head=0.2")
    total = sum(chances.values())
    if total > 1 + 1e-6 or ("identity" in chances and total < 1 - 1e-6):
        raise InputError(
            f"--masks: the probabilities sum to {total:g}; with identity they must make 1, and never more"
        )
    return {kind: chances[kind] for kind in MASK_KINDS[1:] if chances.get(kind)}


def conditioning_frames(kind: str, frames: int, rng: np.random.Generator) -> np.ndarray:
    """(T), true on given frames. At least one frame is always left to generate."""
    index, given = np.arange(frames), np.zeros(frames, bool)
    count = rng.integers(1, max(frames // 4, 1) + 1) if kind.startswith("quarter") else 1
    if "head" in kind:
        given[:count] = True
    if "tail" in kind:
        given[-count:] = True
    if kind.endswith("_random"):
        start = rng.integers(frames - count + 1)
        given[start : start + count] = True
    if kind == "interpolate":
        given = index % 2 == rng.integers(2)
    if kind == "random":
        given = rng.random(frames) < rng.uniform(0.1, 0.9)
    if given.all():
        given[-1] = False
    return given


def sample_frame_masks(mask_ratios: dict[str, float], frames: int, draws: BatchRNG) -> Tensor | None:
    """(B, T), true on frames to generate; None if no kind has a chance."""
    if not mask_ratios:
        return None
    kinds, edges = [*mask_ratios, "identity"], np.cumsum(list(mask_ratios.values()))
    drawn = [kinds[np.searchsorted(edges, rng.random(), side="right")] for rng in draws.generators]
    return draws.stack(
        [~conditioning_frames(kind, frames, rng) for kind, rng in zip(drawn, draws.generators, strict=True)]
    )


# Gaussian diffusion with a learned variance (IDDPM), for data of any shape (B, C, ...).
#
# The network's output has 2 C channels: the noise, then a value v that places the variance between its two bounds.
# t (B) indexes the kept timesteps; the network is given `timesteps(t)`.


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


def space_timesteps(respacing: str, steps: int) -> list[int]:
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
    if not respacing.startswith(
        "ddim"
    ):  # by repeated addition: a product would round some halves the other way
        return [round(k) for k in itertools.accumulate([0.0] + [(steps - 1) / (count - 1)] * (count - 1))]
    stride = math.ceil(steps / count)
    if len(range(0, steps, stride)) != count:
        raise InputError(
            f"no whole stride gives {count} of {steps} timesteps: choose a number that divides {steps}"
        )
    return list(range(0, steps, stride))


class GaussianDiffusion:
    def __init__(self, schedule: str = "linear", steps: int = 1000, respacing: str = "") -> None:
        kept = space_timesteps(respacing, steps)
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

    def read(
        self, output: Tensor, x_t: Tensor, c: Coefficients, clip: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The clean estimate, held within ±clip unless that is 0, and the mean and log-variance of the step before."""
        noise, v = output.float().chunk(2, dim=1)
        clean = (
            x_t - c.noise * noise.detach()
        ) / c.signal  # detached, so the variational term trains only v
        clean = clean.clamp(-clip, clip) if clip else clean
        return (
            clean,
            c.of_clean * clean + c.of_noisy * x_t,
            c.log_low + (v + 1) / 2 * (c.log_high - c.log_low),
        )

    def losses(
        self, output: Tensor, x: Tensor, x_t: Tensor, noise: Tensor, t: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For each value: the squared error of the noise, and the variational term in bits."""
        c = self.at(t, x.dim())
        _, mean, logvar = self.read(output, x_t, c, clip=0)
        distance = (c.of_clean * x + c.of_noisy * x_t - mean).square()
        kl = 0.5 * (logvar - c.log_low - 1 + (c.log_low - logvar).exp() + distance * (-logvar).exp())

        def below(edge: Tensor) -> Tensor:
            z = (edge - mean) * (-logvar / 2).exp()
            return 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))

        # At t = 0, the chance of x's 8-bit bin, even for latents. The outermost bins reach to infinity.
        chance = torch.where(x > 0.999, 1, below(x + 1 / 255)) - torch.where(
            x < -0.999, 0, below(x - 1 / 255)
        )
        term = torch.where(c.variance == 0, -chance.clamp(min=1e-12).log(), kl)
        return (noise - output[:, : x.shape[1]].float()).square(), term / math.log(2)

    def ddpm(
        self, output: Tensor, x_t: Tensor, t: Tensor, z: Tensor, clip: float = 0, temperature: float = 1
    ) -> Tensor:
        """One ancestral step, with fresh noise z."""
        c = self.at(t, x_t.dim())
        _, mean, logvar = self.read(output, x_t, c, clip)
        return mean + (c.variance > 0) * (logvar / 2).exp() * z * temperature

    def ddim(
        self, output: Tensor, x_t: Tensor, t: Tensor, z: Tensor, clip: float = 0, eta: float = 0
    ) -> Tensor:
        """One implicit step, which ignores v and, at eta = 0, z."""
        c = self.at(t, x_t.dim())
        clean, variance = self.read(output, x_t, c, clip)[0], eta**2 * c.variance
        noise = (x_t - c.signal * clean) / c.noise
        kept_noise = (c.earlier_variance - variance).clamp(min=0).sqrt() * noise
        return c.earlier_signal * clean + kept_noise + variance.sqrt() * z


# Open-Sora 1.1's objective and sampler: Gaussian diffusion with frame masks, under RectifiedFlow's method names.


@dataclass(frozen=True)
class IDDPM:
    kind = "iddpm"
    guided_channels: int | None = 3  # the original guides three of its four; None guides all
    schedule: str = "linear"
    clip: float = (
        0  # not in the original: a bound on the clean estimate, without which a small model blows up
    )

    @cached_property
    def process(self) -> GaussianDiffusion:
        return GaussianDiffusion(self.schedule)

    def draw_times(self, draws: BatchRNG, shape: Shape) -> Tensor:
        return draws.integers(1000)

    def add_noise(self, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        """Given frames are noised to step 0, not left clean."""
        noisy = self.process.add_noise(x, noise, t)
        return (
            noisy
            if x_mask is None
            else where_frames(x_mask, noisy, self.process.add_noise(x, noise, 0 * t))
        )

    def loss(self, output: Tensor, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        mse, vb = self.process.losses(output, x, self.add_noise(x, noise, t, x_mask), noise, t)
        return frame_mean(mse + vb, x_mask)

    def sample(
        self,
        predict: Predict,
        z: Tensor,
        shape: Shape,
        steps: int,
        guidance: float,
        edit: Tensor | None,
        draws: BatchRNG,
    ) -> Tensor:
        """Guided ancestral steps. `edit` is as in RectifiedFlow.sample, and a kept frame comes back unchanged."""
        process = GaussianDiffusion(self.schedule, respacing=str(steps))
        guided = min(self.guided_channels or z.shape[1], z.shape[1])
        first = None if edit is None else (edit * steps).floor()  # the step at which each frame joins in
        for step in reversed(range(steps)):
            t = torch.full((len(z),), step, device=z.device)
            joining_noise, step_noise = draws.normal(2, *z.shape[1:]).unbind(1)
            if first is not None and step:
                z = where_frames(first == step, process.add_noise(z, joining_noise, t), z)
            text, null = predict(z, process.timesteps(t), None if first is None else first > step)
            output = torch.cat(
                [torch.lerp(null[:, :guided], text[:, :guided], guidance), text[:, guided:]], dim=1
            )
            stepped = process.ddpm(output, z, t, step_noise, self.clip)
            z = stepped if first is None else where_frames(first >= max(step, 1), stepped, z)
        return z


Objective = RectifiedFlow | IDDPM


def make_objective(kind: str, **settings: Any) -> Objective:
    return RectifiedFlow(**settings) if kind == "rflow" else IDDPM(**settings)
