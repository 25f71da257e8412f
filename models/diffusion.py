"""The text-to-video objectives, `RectifiedFlow` and `IDDPM`, and their samplers.

Both have the same methods, and sample with classifier-free guidance. x is the clean latents (B, C, T, H, W), and
the frame mask `x_mask` (B, T) is true on frames to generate and false on conditioning frames.
"""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from models.gaussian import GaussianDiffusion
from models.runtime.config import Amount, Config, Factor, Fraction, Shape, Width
from models.runtime.console import InputError, require
from models.runtime.rng import BatchRNG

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
    t_range: tuple[Amount, Amount] = (0, 1000)  # of shifted training timesteps; an expert has its own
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


@dataclass(frozen=True)
class IDDPM(Config):
    """Open-Sora 1.1's objective and sampler: GaussianDiffusion with frame masks, and loss = mse + vb."""

    guided_channels: Width | None = 3  # the original guides 3 of its 4 latent channels; None guides all
    schedule: Literal["linear", "cosine"] = "linear"
    clip: Amount = 0  # not in the original: a bound on x_0, without which small models blow up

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
