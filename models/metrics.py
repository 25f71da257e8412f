"""How far a picture or clip (B, C, T, H, W) is from the true one: PSNR and SSIM, and the two side by side."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.compat import keep_old_names
from models.runtime.console import InputError
from models.runtime.rng import BatchRNG
from models.runtime.weights import StateDict, build_with_weights, read_file
from models.vae.base import Autoencoder, mean_and_logvar, to_frames

SSIM_WINDOW = 11  # SSIM's


def psnr(a: Tensor, b: Tensor) -> Tensor:
    """Values in [0, 1] -> (B, T) in decibels. Equal frames score 100."""
    return -10 * (a - b).square().mean((1, 3, 4)).clamp(min=1e-10).log10()


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """Values in [0, 1] -> (B, T), under a Gaussian window of deviation 1.5 wherever it fits whole."""
    if min(a.shape[3:]) < SSIM_WINDOW:
        raise InputError(f"SSIM needs a --size of at least {SSIM_WINDOW}")
    window = (-((torch.arange(SSIM_WINDOW) - SSIM_WINDOW // 2) ** 2).to(a) / (2 * 1.5**2)).softmax(0)

    def local_mean(x: Tensor) -> Tensor:
        return (x.unfold(2, SSIM_WINDOW, 1) @ window).unfold(3, SSIM_WINDOW, 1) @ window

    def of_frames(x: Tensor, y: Tensor) -> Tensor:
        mean_x, mean_y = local_mean(x), local_mean(y)
        product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
        covariance, variances = local_mean(x * y) - product, local_mean(x * x + y * y) - squares
        c1, c2 = 0.01**2, 0.03**2
        return ((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))).mean(
            (1, 2, 3)
        )

    return torch.stack([of_frames(x, y) for x, y in zip(a.unbind(2), b.unbind(2), strict=True)], dim=1)


def to_unit_range(video: Tensor) -> Tensor:
    """For the metrics: clamped to [0, 1], in float64 on the CPU."""
    return (video.cpu().double().clamp(-1, 1) + 1) / 2


def reconstruction_previews(
    vae: Autoencoder, videos: list[Tensor], seed: int = 0, keys: list[int] | None = None
) -> tuple[list[np.ndarray], list[str]]:
    """Each clip (3, T, H, W) beside its reconstruction as uint8 (T, H, 2 W, 3), and its PSNR as text."""
    clips, captions = [], []
    for key, video in zip(keys or range(len(videos)), videos, strict=True):
        x, (y, _) = video[None], vae(video[None], BatchRNG(seed, "evaluate", 0, [key], video.device))
        clips.append(to_frames(torch.cat([x, y], dim=4))[0])
        captions.append(f"{psnr(to_unit_range(x), to_unit_range(y)).mean():.2f} dB")
    return clips, captions


# LPIPS (VGG16, version 0.1): a distance between images that follows human judgements. Keys are those of its files.


VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # width, convolutions
LPIPS_SHIFT, LPIPS_SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
LPIPS_MIN_SIDE = 16


class LPIPS(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.taps, inputs = nn.Sequential(), {}, 3
        for stage, (width, convolutions) in enumerate(VGG_STAGES):
            self.features.extend([nn.MaxPool2d(2)] if stage else [])
            for _ in range(convolutions):
                self.features.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()])
                inputs = width
            head = nn.Sequential(nn.Identity(), nn.Conv2d(width, 1, 1, bias=False))
            self.add_module(f"lin{stage}", nn.ModuleDict({"model": head}))
            self.taps[len(self.features) - 1] = head

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Images (N, 3 or 1, H, W) in [-1, 1] -> (N)."""
        if min(a.shape[2:]) < LPIPS_MIN_SIDE:
            raise InputError(f"LPIPS needs a --size of at least {LPIPS_MIN_SIDE}")
        shift, scale = (
            torch.tensor(values, device=a.device)[:, None, None] for values in (LPIPS_SHIFT, LPIPS_SCALE)
        )
        a, b, distance = (a - shift) / scale, (b - shift) / scale, torch.zeros(len(a), device=a.device)
        for index, layer in enumerate(self.features):
            a, b = layer(a), layer(b)
            if index in self.taps:
                unit_a, unit_b = (F.normalize(x.float(), dim=1, eps=1e-10) for x in (a, b))
                distance = distance + self.taps[index]((unit_a - unit_b).square()).float().mean((1, 2, 3))
        return distance


def load_lpips(paths: list[Path]) -> LPIPS:
    """From torchvision's VGG16 and the lpips package's vgg.pth, a folder with both, or a saved LPIPS module."""
    weights: StateDict = {}
    suffixes = (".pth", ".pt", ".bin", ".safetensors")
    files = [file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    files = [file for file in files if file in paths or file.suffix in suffixes]
    for content in map(read_file, files):
        for key, value in content.items() if isinstance(content, dict) else []:
            if torch.is_tensor(value) and not key.startswith(("classifier.", "scaling_layer.", "lins.")):
                weights[re.sub(r"^net\.slice\d\.", "features.", key)] = value
    source = f"--lpips (torchvision's vgg16-397923af.pth and the lpips package's vgg.pth): {' '.join(map(str, paths))}"
    return build_with_weights(LPIPS, weights, source).requires_grad_(False).eval()


# Open-Sora's autoencoder loss. Clips are (B, C, T, H, W).


@dataclass(frozen=True)
class VAELoss:
    kl_weight: float = 1e-6
    perceptual_weight: float = 0.1
    reduction: str = (
        "clip"  # the error is summed over a "clip", as in the original's evaluation, or a "frame"
    )
    logvar: float = 0.0
    squared: bool = False  # not in the original: the squared error in place of the absolute one

    def elements(self, x: Tensor) -> int:
        return x[0].numel() // (1 if self.reduction == "clip" else x.shape[2])

    def __call__(
        self, x: Tensor, y: Tensor, moments: Tensor | None, lpips: LPIPS | None
    ) -> dict[str, Tensor]:
        """The loss of each clip and its parts, (B) in float32. Without `lpips`, that term is left out."""
        difference = x.float() - y.float()
        error = (difference.square() if self.squared else difference.abs()).flatten(1).mean(1)
        parts = {"l2" if self.squared else "l1": error, "kl": torch.zeros_like(error)}
        if lpips:
            parts["lpips"] = torch.stack(
                [lpips(a, b) for a, b in zip(x.unbind(2), y.unbind(2), strict=True)]
            ).mean(0)
            error = error + self.perceptual_weight * parts["lpips"]
        if moments is not None:
            mean, logvar = mean_and_logvar(moments)
            parts["kl"] = 0.5 * (mean.square() + logvar.exp() - 1 - logvar).flatten(1).sum(1)
        nll = self.elements(x) * (error / math.exp(self.logvar) + self.logvar)
        return {"loss": nll + self.kl_weight * parts["kl"], "nll": nll} | parts


keep_old_names(__name__)  # release 0.1's names still import from here
