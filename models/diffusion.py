"""Diffusion objectives and samplers: rectified flow, Gaussian diffusion (IDDPM, DDPM, DDIM) and frame masks.

`RectifiedFlow` and `IDDPM` are the text-to-video objectives. They have the same methods, and sample with
classifier-free guidance. In both, x is the clean latents (B, C, T, H, W), `rng` is the batch's RNG, and
the frame mask `x_mask` (B, T) is true on frames to generate and false on conditioning frames.
"""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.runtime.config import (
    Amount,
    Config,
    Factor,
    Fraction,
    Width,
    require,
)
from models.runtime.console import InputError
from models.runtime.rng import BatchRNG

Shape = tuple[int, int, int]  # frames, height and width in pixels
# (noisy latents, timesteps, x_mask) -> the network's conditional and unconditional outputs
Predict = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def frame_mean(values: Tensor, x_mask: Tensor | None) -> Tensor:
    """(B, C, T, H, W) -> (B): each sample's mean over its generated frames."""
    per_frame = values.mean((1, 3, 4))
    if x_mask is None:
        return per_frame.mean(1)
    return (per_frame * x_mask).sum(1) / x_mask.sum(1).clamp(min=1)


def where_frames(mask: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """Take frames from x where `mask` (B, T) is true, and from `other` elsewhere."""
    return torch.where(mask[:, None, :, None, None], x, other)


def guide(predict: Predict, z: Tensor, t: Tensor, x_mask: Tensor | None, guidance: float) -> Tensor:
    """Classifier-free guidance: uncond + guidance (cond - uncond), without any variance channels."""
    cond, uncond = (output[:, : z.shape[1]] for output in predict(z, t, x_mask))
    return torch.lerp(uncond, cond, guidance)


@dataclass(frozen=True)
class RectifiedFlow(Config):
    """Rectified flow (flow matching). The defaults are Open-Sora 1.2's released recipe.

    x_t = (1 - s) x + s noise, with s = t / 1000, so t = 0 is clean and t = 1000 is pure noise.
    loss = mean (v - (x - noise))^2, so the predicted velocity v points from the noise to the data.
    """

    sample_method: Literal["logit-normal", "uniform"] = "logit-normal"  # of training timesteps
    use_timestep_transform: bool = True  # shift timesteps towards noise for larger and longer clips
    transform_scale: Factor = 1.0  # multiplies that shift, in training only
    t_range: tuple[Amount, Amount] = (
        0,
        1000,
    )  # of training timesteps, after the shift: an expert has its own
    # The rest are not in the original. The pixel recipe uses them all (docs/pixel.md).
    shift: Factor = 1.0  # multiplies the shift in both training and sampling
    logit_std: Amount = 1.0  # the standard deviation of logit-normal timesteps
    prediction: Literal["velocity", "clean"] = "velocity"  # what the network outputs; "clean" is x itself
    motion_weight: Amount = 0.0  # extra weight on the part of the error that changes from frame to frame
    loss_power: Factor = 1.0  # of each sample's loss; below 1, hard clips do not drown the rest
    eta: Fraction = 0.0  # as in DDIM: each sampling step replaces this much of the noise by fresh noise

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.t_range[0] < self.t_range[1] <= 1000, "rflow.t_range must rise, within 0 to 1000")

    def ratio(self, shape: Shape) -> float:
        """The timestep shift r in t = 1000 r u / (1 + (r - 1) u). Above 1, it moves t towards noise."""
        if not self.use_timestep_transform:
            return self.shift
        frames, height, width = shape
        # Open-Sora's VAE encodes every 17 frames as 5 latent frames, and n < 17 frames as ceil(n / 4).
        latent_frames = 5 * (frames // 17) if frames >= 17 else math.ceil(frames / 4)
        return self.shift * math.sqrt(height * width / 512**2 * latent_frames)

    def training_ratio(self, shape: Shape) -> float:
        return self.ratio(shape) * (self.transform_scale if self.use_timestep_transform else 1)

    def times(self, u: Tensor, shape: Shape) -> Tensor:
        """Map u in [0, 1] to shifted training timesteps in [0, 1000]."""
        r = self.training_ratio(shape)
        return 1000 * r * u / (1 + (r - 1) * u)

    def draw_times(self, rng: BatchRNG, shape: Shape) -> Tensor:
        r = self.training_ratio(shape)
        low, high = (t / (t + r * (1000 - t)) for t in self.t_range)  # as u, before the shift
        if self.sample_method == "uniform":
            return self.times(low + (high - low) * rng.uniform(), shape)
        if (low, high) == (0, 1):
            return self.times((self.logit_std * rng.normal()).sigmoid(), shape)
        # A truncated normal, by its inverse CDF.
        first, last = torch.special.ndtr(torch.tensor([low, high]).logit() / self.logit_std).tolist()
        normal = torch.special.ndtri(first + (last - first) * rng.uniform())
        return self.times((self.logit_std * normal).sigmoid().clamp(low, high), shape)

    def add_noise(self, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        x_t = torch.lerp(x, noise, t.view(-1, 1, 1, 1, 1) / 1000)
        return x_t if x_mask is None else where_frames(x_mask, x_t, x)

    def loss(self, output: Tensor, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        """The loss of each sample, (B). Any variance channels of the output go unused."""
        target = x if self.prediction == "clean" else x - noise
        error = output[:, : x.shape[1]] - target
        loss = frame_mean(error.square(), x_mask)
        if self.motion_weight:
            # The variance over generated frames is the mean square less the squared mean.
            weights = torch.ones_like(error[:, 0, :, 0, 0]) if x_mask is None else x_mask.float()  # (B, T)
            weights = weights / weights.sum(1, keepdim=True).clamp(min=1)
            still_error = (error * weights[:, None, :, None, None]).sum(2)
            loss = loss + self.motion_weight * (loss - still_error.square().mean((1, 2, 3)))
        return loss if self.loss_power == 1 else (loss + 1e-3) ** self.loss_power

    def sampling_times(self, steps: int, shape: Shape) -> list[float]:
        """The steps + 1 shifted timesteps from 1000 down to 0, at u = i / steps."""
        r = self.ratio(shape)
        return [1000 * r * i / (steps + (r - 1) * i) for i in range(steps, -1, -1)]

    def sample(
        self,
        predict: Predict,
        z: Tensor,
        shape: Shape,
        steps: int,
        guidance: float,
        edit: Tensor | None,
        rng: BatchRNG,
    ) -> Tensor:
        """Take Euler steps from the noise z, along the guided velocity.

        z may hold reference frames. The edit ratio `edit` (B, T) is 1 to generate a frame and 0 to keep it.
        In between, the frame is kept until t falls to 1000 edit, and is then noised to t and denoised.
        """
        x_mask = None if edit is None else edit == 1
        for t_now, t_next in itertools.pairwise(self.sampling_times(steps, shape)):
            t = torch.full((len(z),), t_now, device=z.device)
            if edit is not None and x_mask is not None:
                starting = (1000 * edit >= t_now) & ~x_mask
                z = self.add_noise(z, rng.normal(*z.shape[1:]), t, starting)
                x_mask = x_mask | starting
            output = guide(predict, z, t, x_mask, guidance)
            s_now, s_next = t_now / 1000, t_next / 1000
            velocity = (output - z) / s_now if self.prediction == "clean" else output
            z_next = z + velocity * ((t_now - t_next) / 1000)
            if self.eta:
                noise = z - (1 - s_now) * velocity
                new_noise = math.sqrt(1 - self.eta**2) * noise + self.eta * rng.normal(*z.shape[1:])
                z_next = z_next + s_next * (new_noise - noise)
            z = z_next if x_mask is None else where_frames(x_mask, z_next, z)
        return z


def _generated_frames(edit: Tensor | None, sampler: str) -> Tensor | None:
    """`x_mask` for a multistep sampler, which has no history for a frame that would join it midway."""
    if edit is None:
        return None
    if ((edit > 0) & (edit < 1)).any():
        raise InputError(f"--sampler {sampler} takes only the edit ratios 0 and 1: use --sampler euler")
    return edit == 1


def adams(
    flow: RectifiedFlow,
    predict: Predict,
    z: Tensor,
    shape: Shape,
    steps: int,
    guidance: float,
    edit: Tensor | None,
) -> Tensor:
    """Adams-Bashforth of order 2, in place of `flow.sample`, with one network call for each step.

    Each step extrapolates the last two velocities to its own midpoint. The noise levels are those of u^2,
    because paths bend most near the data, where a shift leaves few steps.
    """
    x_mask = _generated_frames(edit, "adams")
    u, r = np.linspace(1, 0, steps + 1), flow.ratio(shape)
    levels = r * u**2 / (1 + (r - 1) * u**2)
    last_velocity, last_step = None, 0.0
    for s, s_next in itertools.pairwise(levels.tolist()):
        t = torch.full((len(z),), 1000 * s, device=z.device)
        output = guide(predict, z, t, x_mask, guidance)
        velocity = (output - z) / s if flow.prediction == "clean" else output
        step = s - s_next
        z_next = z + step * velocity
        if last_velocity is not None:
            z_next += step**2 / (2 * last_step) * (velocity - last_velocity)
        z = z_next if x_mask is None else where_frames(x_mask, z_next, z)
        last_velocity, last_step = velocity, step
    return z


def unipc(
    flow: RectifiedFlow,
    predict: Predict,
    z: Tensor,
    shape: Shape,
    steps: int,
    guidance: float,
    edit: Tensor | None,
) -> Tensor:
    """UniPC (Zhao et al., 2023) of order 2, in place of `flow.sample`, with one network call for each step.

    In the log signal-to-noise ratio l = log((1 - s) / s), a step is exact but for how the predicted x changes.
    The predictor extrapolates that change, and the corrector redoes the step once the next prediction is known.
    """
    x_mask = _generated_frames(edit, "unipc")
    # These noise levels are those of diffusers, which also gives the network whole timesteps.
    u, r = np.linspace(1, 0.001, steps + 1)[:-1], flow.ratio(shape)
    exact_levels = (r * u / (1 + (r - 1) * u)).clip(max=1 - 1e-6)
    levels = exact_levels.astype(np.float32).tolist()
    log_snr = [math.log((1 - s) / s) for s in levels]

    def predict_clean(z: Tensor, index: int) -> Tensor:
        t = torch.full((len(z),), float(int(1000 * exact_levels[index])), device=z.device)
        output = guide(predict, z, t, x_mask, guidance)
        clean = output if flow.prediction == "clean" else z + levels[index] * output
        return clean if x_mask is None else where_frames(x_mask, clean, z)

    earlier, clean = None, predict_clean(z, 0)
    for index in range(steps - 1):
        s, s_next = levels[index : index + 2]
        h = log_snr[index + 1] - log_snr[index]
        phi = math.expm1(-h)
        gain = -(1 - s_next) * phi
        first_order = s_next / s * z + gain * clean
        if earlier is None:
            later = predict_clean(first_order, index + 1)
            z = first_order + gain * (later - clean) / 2
        else:
            back = (log_snr[index - 1] - log_snr[index]) / h  # the earlier level's place, in units of h
            slope = (earlier - clean) / back
            later = predict_clean(first_order + gain * slope / 2, index + 1)
            # The weights of the two slopes sum to b1, and their moment about the step's start is b2.
            b1 = -1 / h - 1 / phi
            b2 = -2 * b1 / h - 1 / phi
            weight = (b1 - b2) / (1 - back)
            z = first_order + gain * (weight * slope + (b1 - weight) * (later - clean))
        earlier, clean = clean, later
    return clean


MULTISTEP_SAMPLERS = {"adams": adams, "unipc": unipc}
FLOW_SAMPLERS = ("euler", *MULTISTEP_SAMPLERS)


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


@dataclass(frozen=True)
class IDDPM(Config):
    """Open-Sora 1.1's objective and sampler: GaussianDiffusion with frame masks, and loss = mse + vb."""

    guided_channels: Width | None = 3  # the original guides 3 of its 4 latent channels; None guides all
    schedule: Literal["linear", "cosine"] = "linear"
    clip: Amount = (
        0  # not in the original: a bound on the predicted x_0, without which small models blow up
    )

    @cached_property
    def process(self) -> GaussianDiffusion:
        return GaussianDiffusion(self.schedule)

    def draw_times(self, rng: BatchRNG, shape: Shape) -> Tensor:
        return rng.integers(1000)

    def add_noise(self, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        """Conditioning frames are noised to timestep 0, which is not quite clean."""
        x_t = self.process.add_noise(x, noise, t)
        if x_mask is None:
            return x_t
        return where_frames(x_mask, x_t, self.process.add_noise(x, noise, torch.zeros_like(t)))

    def loss(self, output: Tensor, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        x_t = self.add_noise(x, noise, t, x_mask)
        mse, vb = self.process.losses(output, x, x_t, noise, t)
        return frame_mean(mse + vb, x_mask)

    def sample(
        self,
        predict: Predict,
        z: Tensor,
        shape: Shape,
        steps: int,
        guidance: float,
        edit: Tensor | None,
        rng: BatchRNG,
    ) -> Tensor:
        """Take guided DDPM steps. `edit` is as in RectifiedFlow.sample; kept frames come back unchanged."""
        process = GaussianDiffusion(self.schedule, respacing=str(steps))
        num_guided = min(self.guided_channels or z.shape[1], z.shape[1])
        start_step = None if edit is None else (edit * steps).floor()  # (B, T), where denoising starts
        for step in reversed(range(steps)):
            t = torch.full((len(z),), step, device=z.device)
            start_noise, step_noise = rng.normal(2, *z.shape[1:]).unbind(1)
            if start_step is not None and step > 0:
                z = where_frames(start_step == step, process.add_noise(z, start_noise, t), z)
            x_mask = None if start_step is None else start_step > step
            cond, uncond = predict(z, process.timesteps(t), x_mask)
            guided = torch.lerp(uncond[:, :num_guided], cond[:, :num_guided], guidance)
            output = torch.cat([guided, cond[:, num_guided:]], dim=1)
            z_next = process.ddpm(output, z, t, step_noise, self.clip)
            z = z_next if start_step is None else where_frames(start_step >= max(step, 1), z_next, z)
        return z


Objective = RectifiedFlow | IDDPM


# A loss at these timesteps is a ruler that does not move when the training distribution of timesteps does.
FIXED_TIMESTEPS = (100, 300, 500, 700, 900)


def at_timestep(objective: Objective, timestep: int) -> Objective:
    """A copy of the objective that always draws this timestep, and whose loss is the same for any recipe."""
    fixed = copy.copy(objective)
    if isinstance(objective, RectifiedFlow):  # the velocity's plain squared error, which is x's over s^2
        plain = replace(objective, motion_weight=0.0, loss_power=1.0)
        s = timestep / 1000 if objective.prediction == "clean" else 1
        vars(fixed)["loss"] = lambda *inputs: plain.loss(*inputs) / s**2

    def draw_times(rng: BatchRNG, shape: Shape) -> Tensor:
        return torch.full((len(rng.positions),), timestep, device=rng.device)

    vars(fixed)["draw_times"] = draw_times  # the dataclass is frozen
    return fixed


def fixed_timestep_objectives(objective: Objective) -> dict[int, Objective]:
    low, high = objective.t_range if isinstance(objective, RectifiedFlow) else (0, 1000)
    return {t: at_timestep(objective, t) for t in FIXED_TIMESTEPS if low <= t < high}


# Training on frame masks teaches the model to extend clips, join them and animate images.
MASK_KINDS = (
    "identity", "quarter_head", "quarter_tail", "quarter_head_tail", "quarter_random",
    "image_head", "image_tail", "image_head_tail", "image_random", "interpolate", "random",
)  # fmt: skip
# Open-Sora 1.1 has mask_no, and 1.2 misspells interpolate.
MASK_ALIASES = {"no": "identity", "intepolate": "interpolate"}


def parse_mask_ratios(text: str) -> dict[str, float]:
    """Parse "image_head=0.2,random=0.05". The remaining probability goes to identity: no conditioning."""
    ratios: dict[str, float] = {}
    for entry in filter(None, text.lower().replace(" ", "").split(",")):
        name, _, value = entry.removeprefix("mask_").partition("=")
        kind = MASK_ALIASES.get(name, name)
        if kind not in MASK_KINDS or kind in ratios:
            raise InputError(f"--masks: {name!r} is repeated, or not one of {', '.join(MASK_KINDS)}")
        try:
            ratios[kind] = float(value)
        except ValueError:
            ratios[kind] = math.nan
        if not 0 <= ratios[kind] <= 1:
            raise InputError(f"--masks: {entry!r} needs a probability from 0 to 1, as in image_head=0.2")
    total = sum(ratios.values())
    if total > 1 + 1e-6 or ("identity" in ratios and total < 1 - 1e-6):
        raise InputError(
            f"--masks: the probabilities sum to {total:g}; with identity they must make 1, and never more"
        )
    return {kind: ratios[kind] for kind in MASK_KINDS if kind != "identity" and ratios.get(kind)}


def conditioning_frames(kind: str, frames: int, rng: np.random.Generator) -> np.ndarray:
    """A mask (T) that is true on conditioning frames. At least one frame is always left to generate."""
    is_cond = np.zeros(frames, bool)
    count = rng.integers(1, max(frames // 4, 1) + 1) if kind.startswith("quarter") else 1
    if "head" in kind:
        is_cond[:count] = True
    if "tail" in kind:
        is_cond[-count:] = True
    if kind.endswith("_random"):
        start = rng.integers(frames - count + 1)
        is_cond[start : start + count] = True
    if kind == "interpolate":
        is_cond = np.arange(frames) % 2 == rng.integers(2)
    if kind == "random":
        is_cond = rng.random(frames) < rng.uniform(0.1, 0.9)
    if is_cond.all():
        is_cond[-1] = False
    return is_cond


def sample_frame_masks(mask_ratios: dict[str, float], frames: int, rng: BatchRNG) -> Tensor | None:
    """Draw `x_mask` (B, T), with one kind of mask for each sample. Returns None if there are no ratios."""
    if not mask_ratios:
        return None
    kinds = [*mask_ratios, "identity"]
    cumulative = np.cumsum(list(mask_ratios.values()))
    masks = []
    for generator in rng.generators:
        kind = kinds[np.searchsorted(cumulative, generator.random(), side="right")]
        masks.append(~conditioning_frames(kind, frames, generator))
    return rng.stack(masks)
