"""Rectified flow as in Open-Sora 1.2: a straight path from the clip at t = 0 to noise at t = 1000."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from models.draws import Draws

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

    def draw_times(self, draws: Draws, shape: Shape) -> Tensor:
        return self.times(draws.normal().sigmoid() if self.sample_method == "logit-normal" else draws.uniform(), shape)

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
        self, predict: Predict, z: Tensor, shape: Shape, steps: int, guidance: float, edit: Tensor | None, draws: Draws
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
