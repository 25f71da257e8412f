"""How far a picture or clip (B, C, T, H, W) is from the true one: PSNR and SSIM, and the two side by side."""

import numpy as np
import torch
from torch import Tensor

from models.autoencoder import Autoencoder, to_frames
from models.draws import Draws
from models.messages import InputError

WINDOW = 11  # SSIM's


def psnr(a: Tensor, b: Tensor) -> Tensor:
    """Values in [0, 1] -> (B, T) in decibels. Equal frames score 100."""
    return -10 * (a - b).square().mean((1, 3, 4)).clamp(min=1e-10).log10()


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Values in [0, 1] -> (B, T), under a Gaussian window of deviation 1.5 wherever it fits whole."""
    if min(a.shape[3:]) < WINDOW:
        raise InputError(f"SSIM needs a --size of at least {WINDOW}")
    window = (-((torch.arange(WINDOW) - WINDOW // 2) ** 2).to(a) / (2 * 1.5**2)).softmax(0)

    def local_mean(x: Tensor) -> Tensor:
        return (x.unfold(2, WINDOW, 1) @ window).unfold(3, WINDOW, 1) @ window

    def of_frames(x: Tensor, y: Tensor) -> Tensor:
        mean_x, mean_y = local_mean(x), local_mean(y)
        product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
        covariance, variances = local_mean(x * y) - product, local_mean(x * x + y * y) - squares
        c1, c2 = 0.01**2, 0.03**2
        return ((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean((1, 2, 3))

    return torch.stack([of_frames(x, y) for x, y in zip(a.unbind(2), b.unbind(2), strict=True)], dim=1)


def on_unit_range(video: Tensor) -> Tensor:
    """For the metrics: clamped to [0, 1], in float64 on the CPU."""
    return (video.cpu().double().clamp(-1, 1) + 1) / 2


def comparisons(
    vae: Autoencoder, videos: list[Tensor], seed: int = 0, keys: list[int] | None = None
) -> tuple[list[np.ndarray], list[str]]:
    """Each clip (3, T, H, W) beside its reconstruction as uint8 (T, H, 2 W, 3), and its PSNR as text."""
    clips, captions = [], []
    for key, video in zip(keys or range(len(videos)), videos, strict=True):
        x, (y, _) = video[None], vae(video[None], Draws(seed, "evaluate", 0, [key], video.device))
        clips.append(to_frames(torch.cat([x, y], dim=4))[0])
        captions.append(f"{psnr(on_unit_range(x), on_unit_range(y)).mean():.2f} dB")
    return clips, captions
