"""Scores of reconstructions: PSNR, SSIM, LPIPS and Open-Sora's VAE loss.

Videos are (B, C, T, H, W), and an image is a video with T = 1, except in LPIPS, which takes (B, C, H, W).
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.runtime.console import InputError
from models.runtime.rng import BatchRNG
from models.runtime.weights import StateDict, build_with_weights, read_file
from models.vae.base import Autoencoder, mean_and_logvar, to_frames

SSIM_WINDOW = 11  # the side of the Gaussian window, in pixels
_SSIM_SIGMA = 1.5
VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # (width, number of convolutions)
LPIPS_SHIFT = (-0.030, -0.088, -0.188)
LPIPS_SCALE = (0.458, 0.448, 0.450)
LPIPS_MIN_SIDE = 16


def to_unit_range(video: Tensor, keep_on_gpu: bool = False) -> Tensor:
    """Clamp [-1, 1] and map it to [0, 1], in float64 on the CPU, for `psnr` and `ssim`.

    With `keep_on_gpu`, a CUDA tensor stays where it is. Other accelerators have no float64.
    """
    if not (keep_on_gpu and video.is_cuda):
        video = video.cpu()
    return (video.double().clamp(-1, 1) + 1) / 2


def psnr(a: Tensor, b: Tensor) -> Tensor:
    """The PSNR of each frame, (B, T) in decibels, for values in [0, 1]. Equal frames score 100."""
    mse = (a - b).square().mean((1, 3, 4))
    return -10 * mse.clamp(min=1e-10).log10()


def ssim(a: Tensor, b: Tensor) -> Tensor:
    """The SSIM of each frame, (B, T), for values in [0, 1]. The Gaussian window is used without padding."""
    if min(a.shape[3:]) < SSIM_WINDOW:
        raise InputError(f"SSIM needs a --size of at least {SSIM_WINDOW}")
    offsets = torch.arange(SSIM_WINDOW, device=a.device) - SSIM_WINDOW // 2
    window = (-(offsets**2).to(a) / (2 * _SSIM_SIGMA**2)).softmax(0)
    c1, c2 = 0.01**2, 0.03**2

    def local_mean(x: Tensor) -> Tensor:
        return (x.unfold(2, SSIM_WINDOW, 1) @ window).unfold(3, SSIM_WINDOW, 1) @ window

    def frame_ssim(x: Tensor, y: Tensor) -> Tensor:
        mean_x, mean_y = local_mean(x), local_mean(y)
        product = mean_x * mean_y
        squares = mean_x.square() + mean_y.square()
        covariance = local_mean(x * y) - product
        variances = local_mean(x * x + y * y) - squares  # var(x) + var(y)
        ssim_map = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
        return ssim_map.mean((1, 2, 3))

    return torch.stack([frame_ssim(x, y) for x, y in zip(a.unbind(2), b.unbind(2), strict=True)], dim=1)


def reconstruction_previews(
    vae: Autoencoder, videos: list[Tensor], seed: int = 0, keys: list[int] | None = None
) -> tuple[list[np.ndarray], list[str]]:
    """Each video (3, T, H, W) beside its reconstruction, as uint8 (T, H, 2 W, 3), and its PSNR as a caption.

    `keys` gives each video's position for the posterior's random draws. The default is its index.
    """
    previews, captions = [], []
    for key, video in zip(keys or range(len(videos)), videos, strict=True):
        rng = BatchRNG(seed, "evaluate", step=0, positions=[key], device=video.device)
        original = video[None]
        reconstruction, _ = vae(original, rng)
        previews.append(to_frames(torch.cat([original, reconstruction], dim=4))[0])
        captions.append(f"{psnr(to_unit_range(original), to_unit_range(reconstruction)).mean():.2f} dB")
    return previews, captions


class LPIPS(nn.Module):
    """The perceptual distance LPIPS (VGG16, version 0.1). State-dict keys match the released files."""

    shift: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        # No file holds these, so they need real values even while the network is built on the meta device.
        for name, values in (("shift", LPIPS_SHIFT), ("scale", LPIPS_SCALE)):
            self.register_buffer(name, torch.tensor(values, device="cpu")[:, None, None], persistent=False)
        self.features = nn.Sequential()
        self.taps: dict[int, nn.Module] = {}  # the linear head of each stage, by its last layer's index
        inputs = 3
        for stage, (width, convolutions) in enumerate(VGG_STAGES):
            if stage > 0:
                self.features.append(nn.MaxPool2d(2))
            for _ in range(convolutions):
                self.features.extend([nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()])
                inputs = width
            head = nn.Sequential(nn.Identity(), nn.Conv2d(width, 1, 1, bias=False))
            self.add_module(f"lin{stage}", nn.ModuleDict({"model": head}))
            self.taps[len(self.features) - 1] = head

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """The distances (B,) between images (B, 3 or 1, H, W) in [-1, 1]."""
        if min(a.shape[2:]) < LPIPS_MIN_SIDE:
            raise InputError(f"LPIPS needs a --size of at least {LPIPS_MIN_SIDE}")
        a, b = (a - self.shift) / self.scale, (b - self.shift) / self.scale
        distance = torch.zeros(len(a), device=a.device)
        for index, layer in enumerate(self.features):
            a, b = layer(a), layer(b)
            if index in self.taps:
                unit_a, unit_b = (F.normalize(x.float(), dim=1, eps=1e-10) for x in (a, b))
                distance = distance + self.taps[index]((unit_a - unit_b).square()).float().mean((1, 2, 3))
        return distance


def load_lpips(paths: list[Path]) -> LPIPS:
    """Load torchvision's VGG16 and the lpips package's vgg.pth, a folder with both, or a saved LPIPS."""
    suffixes = (".pth", ".pt", ".bin", ".safetensors")
    files: list[Path] = []
    for path in paths:
        files += sorted(path.iterdir()) if path.is_dir() else [path]
    files = [file for file in files if file in paths or file.suffix in suffixes]
    state_dict: StateDict = {}
    for content in map(read_file, files):
        if not isinstance(content, dict):
            continue
        for key, value in content.items():
            if torch.is_tensor(value) and not key.startswith(("classifier.", "scaling_layer.", "lins.")):
                # A saved LPIPS module has the VGG layers under net.sliceN.
                state_dict[re.sub(r"^net\.slice\d\.", "features.", key)] = value
    names = " ".join(map(str, paths))
    source = f"--lpips (torchvision's vgg16-397923af.pth and the lpips package's vgg.pth): {names}"
    return build_with_weights(LPIPS, state_dict, source).requires_grad_(False).eval()


@dataclass(frozen=True)
class VAELoss:
    """Open-Sora's VAE loss: nll + kl_weight * KL.

    nll = elements * (error / exp(logvar) + logvar), with error = mean |x - y| + perceptual_weight * LPIPS.
    """

    kl_weight: float = 1e-6
    perceptual_weight: float = 0.1
    reduction: str = "clip"  # Sum the error over a "clip", as Open-Sora's evaluation does, or a "frame".
    logvar: float = 0.0
    squared: bool = False  # Use the squared error, not the absolute one. Open-Sora has no such option.

    def elements(self, x: Tensor) -> int:
        """The number of values that the error is summed over."""
        per_clip = x[0].numel()
        return per_clip if self.reduction == "clip" else per_clip // x.shape[2]

    def __call__(
        self, x: Tensor, y: Tensor, moments: Tensor | None, lpips: LPIPS | None
    ) -> dict[str, Tensor]:
        """The loss and its terms, each (B,) in float32, for videos `x` and their reconstructions `y`.

        The KL term is zero without `moments`, and the perceptual term is left out without `lpips`.
        """
        difference = x.float() - y.float()
        error = (difference.square() if self.squared else difference.abs()).flatten(1).mean(1)
        terms = {"l2" if self.squared else "l1": error, "kl": torch.zeros_like(error)}
        if lpips:
            per_frame = [lpips(a, b) for a, b in zip(x.unbind(2), y.unbind(2), strict=True)]
            terms["lpips"] = torch.stack(per_frame).mean(0)
            error = error + self.perceptual_weight * terms["lpips"]
        if moments is not None:
            mean, logvar = mean_and_logvar(moments)
            terms["kl"] = 0.5 * (mean.square() + logvar.exp() - 1 - logvar).flatten(1).sum(1)
        nll = self.elements(x) * (error / math.exp(self.logvar) + self.logvar)
        return {"loss": nll + self.kl_weight * terms["kl"], "nll": nll} | terms
