"""Open-Sora 1.1's objective and sampler: Gaussian diffusion with frame masks, under RectifiedFlow's method names."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from models.draws import Draws
from models.gaussian import Gaussian
from models.rflow import Predict, RectifiedFlow, Shape, frame_mean, where_frames


@dataclass(frozen=True)
class IDDPM:
    kind = "iddpm"
    guided_channels: int | None = 3  # the original guides three of its four; None guides all
    schedule: str = "linear"
    clip: float = 0  # not in the original: a bound on the clean estimate, without which a small model blows up

    @cached_property
    def process(self) -> Gaussian:
        return Gaussian(self.schedule)

    def draw_times(self, draws: Draws, shape: Shape) -> Tensor:
        return draws.integers(1000)

    def add_noise(self, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        """Given frames are noised to step 0, not left clean."""
        noisy = self.process.add_noise(x, noise, t)
        return noisy if x_mask is None else where_frames(x_mask, noisy, self.process.add_noise(x, noise, 0 * t))

    def loss(self, output: Tensor, x: Tensor, noise: Tensor, t: Tensor, x_mask: Tensor | None) -> Tensor:
        mse, vb = self.process.losses(output, x, self.add_noise(x, noise, t, x_mask), noise, t)
        return frame_mean(mse + vb, x_mask)

    def sample(
        self, predict: Predict, z: Tensor, shape: Shape, steps: int, guidance: float, edit: Tensor | None, draws: Draws
    ) -> Tensor:
        """Guided ancestral steps. `edit` is as in RectifiedFlow.sample, and a kept frame comes back unchanged."""
        process = Gaussian(self.schedule, respacing=str(steps))
        guided = min(self.guided_channels or z.shape[1], z.shape[1])
        first = None if edit is None else (edit * steps).floor()  # the step at which each frame joins in
        for step in reversed(range(steps)):
            t = torch.full((len(z),), step, device=z.device)
            joining_noise, step_noise = draws.normal(2, *z.shape[1:]).unbind(1)
            if first is not None and step:
                z = where_frames(first == step, process.add_noise(z, joining_noise, t), z)
            text, null = predict(z, process.timesteps(t), None if first is None else first > step)
            output = torch.cat([torch.lerp(null[:, :guided], text[:, :guided], guidance), text[:, guided:]], dim=1)
            stepped = process.ddpm(output, z, t, step_noise, self.clip)
            z = stepped if first is None else where_frames(first >= max(step, 1), stepped, z)
        return z


Objective = RectifiedFlow | IDDPM


def make_objective(kind: str, **settings: Any) -> Objective:
    return RectifiedFlow(**settings) if kind == "rflow" else IDDPM(**settings)
