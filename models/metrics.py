"""Scores of reconstructions (PSNR, SSIM, LPIPS, Open-Sora's VAE loss), and then of generated clips.

Videos are (B, C, T, H, W), and an image is a video with T = 1, except in LPIPS, which takes (B, C, H, W).
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from models.runtime.console import InputError, import_extra, list_some
from models.runtime.pretrained import read_weights
from models.runtime.rng import BatchRNG
from models.runtime.weights import StateDict, build_with_weights, fingerprint, read_file
from models.vae.base import Autoencoder, mean_and_logvar, to_frames

SSIM_WINDOW = 11  # the side of the Gaussian window, in pixels
_SSIM_SIGMA = 1.5
VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # (width, number of convolutions)
LPIPS_SHIFT = (-0.030, -0.088, -0.188)
LPIPS_SCALE = (0.458, 0.448, 0.450)
LPIPS_MIN_SIDE = 16
NOISE_FLOOR = 0.01  # of values in [-1, 1]: about one grey level, below which detail and motion do not count
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DINO_SIDE = 224
CHUNK_VALUES = 1 << 20  # of a clip that are in float64 at once; 81 frames of 480x832 have 97 million
Features = dict[str, Tensor]  # a clip's "frame" features and, unless it is a still, its "motion" features
Groups = list[list[Features]]
Filter = Callable[[Tensor], Tensor]  # from T frames to T - span + 1, each made of `span` consecutive ones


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


# Generated clips. A clip is uint8 (T, H, W, 3), and a feature map is (T, C, H, W).


def mean_over_time(function: Filter, maps: Tensor, span: int = 1) -> Tensor:
    """The mean frame of function(maps), in float64, computed a few frames at a time."""
    count = len(maps) - span + 1
    step = max(1, CHUNK_VALUES // maps[0].numel())
    chunks = (maps[start : start + step + span - 1].double() for start in range(0, count, step))
    return sum((function(chunk).sum(0) for chunk in chunks), torch.tensor(0.0)) / count


def log_rms(function: Filter, maps: Tensor, span: int = 1) -> Tensor:
    """The logarithm of the root mean square of function(maps) in each quarter of the picture, (4)."""
    power = mean_over_time(lambda x: function(x).square().mean(1, keepdim=True), maps, span)
    return (F.adaptive_avg_pool2d(power, 2).flatten() + NOISE_FLOOR**2).log() / 2


def cosine(function: Filter, maps: Tensor, span: int, floor: float) -> Tensor:
    """The cosine of a pair (T, 2, ...) = function(maps). It falls to 0 as either's RMS goes below `floor`."""

    def products(chunk: Tensor) -> Tensor:
        pair = function(chunk).flatten(2)
        return pair @ pair.mT / pair.shape[2]

    (aa, ab), (_, bb) = mean_over_time(products, maps, span)
    return ab / ((aa + floor**2) * (bb + floor**2)).sqrt()


def motion_features(maps: Tensor) -> Tensor:
    """How fast, how smoothly and which way a feature map changes over time, (14)."""
    speed = log_rms(partial(torch.diff, dim=0), maps, span=2)
    # These two ratios tell steady motion from flicker, whatever the speed.
    order = min(2, len(maps) - 1)  # acceleration needs three frames
    roughness = log_rms(partial(torch.diff, n=order, dim=0), maps, span=order + 1) - speed
    mean_frame = mean_over_time(lambda x: x, maps)
    reach = log_rms(lambda x: x - mean_frame, maps) - speed

    # For a shift along an axis, the change over time is proportional to the slope along that axis.
    def velocity_and_slope(axis: int, x: Tensor) -> Tensor:
        return torch.stack([x.diff(dim=0), *torch.gradient((x[1:] + x[:-1]) / 2, dim=axis)], dim=1)

    direction = torch.stack(
        [cosine(partial(velocity_and_slope, axis), maps, 2, NOISE_FLOOR) for axis in (2, 3)]
    )
    return torch.cat([speed / 2, 2 * roughness, 2 * reach, 2 * direction])  # speed varies most by nature


class PixelFeatures:
    """Statistics of colour, detail and motion at three scales, which need no weights."""

    name = "pixels"

    def __call__(self, clip: np.ndarray) -> Features:
        pixels = (
            rearrange(torch.from_numpy(clip), "t h w c -> t c h w").contiguous().float().div_(127.5).sub_(1)
        )
        pyramid = [pixels, F.avg_pool2d(pixels, 2), F.avg_pool2d(pixels, 4)]
        colours = mean_over_time(lambda x: F.adaptive_avg_pool2d(x, 2), pixels).flatten()
        slopes = [partial(torch.diff, dim=axis) for axis in (2, 3)]
        edges = torch.stack([log_rms(slope, level) for level in pyramid for slope in slopes])
        corners = torch.stack([log_rms(lambda x: x.diff(dim=2).diff(dim=3), level) for level in pyramid])
        contrast = edges[-2:].mean(0)
        sharpness = torch.cat([edges[:-2], corners]) - contrast  # fine detail, relative to coarse
        features = {"frame": torch.cat([colours, contrast, 2 * sharpness.flatten()])}
        if len(clip) > 1:
            features["motion"] = torch.cat([motion_features(level) for level in pyramid])
        return features


class DinoFeatures:
    """DINOv2's class token for the frames, and the changes of its patch tokens for motion."""

    def __init__(self, name: str, device: torch.device) -> None:
        transformers = import_extra("transformers", "pretrained", f"--features {name}")
        loaded = read_weights(name)
        if isinstance(loaded, dict) or loaded.config.get("model_type") != "dinov2":
            raise InputError(f"--features {name}: give pixels, or a DINOv2 such as facebook/dinov2-small")
        # from_pretrained renames the file's keys to those of the installed version of transformers.
        transformers.logging.disable_progress_bar()
        config = transformers.Dinov2Config(**loaded.config)
        self.model, info = transformers.Dinov2Model.from_pretrained(
            None, config=config, state_dict=loaded.weights, dtype=torch.float32, output_loading_info=True
        )
        if info["missing_keys"]:
            raise InputError(
                f"--features {name} lacks the weights {list_some(sorted(info['missing_keys']), 3)}"
            )
        self.model.to(device)
        self.name = f"{name}, weights {fingerprint(loaded.weights)}"

    def __call__(self, clip: np.ndarray) -> Features:
        pixels = (torch.from_numpy(clip) / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
        pixels = rearrange(pixels, "t h w c -> t c h w")
        pixels = F.interpolate(pixels, DINO_SIDE, mode="bicubic", antialias=True)
        tokens = self.model(pixels.to(self.model.device)).last_hidden_state.cpu().double()  # (T, 1 + S, D)
        features = {"frame": tokens[:, 0].mean(0)}
        if len(clip) > 1:
            side = DINO_SIDE // self.model.config.patch_size
            features["motion"] = motion_features(rearrange(tokens[:, 1:], "t (h w) d -> t d h w", h=side))
        return features


def mean_distances(a: Groups, b: Groups, kind: str) -> Tensor:
    """The mean distance between the clips of each group of `a` and of each group of `b`, (groups, groups).

    A clip is not paired with itself, so a group of one is at a distance of NaN from itself.
    """
    clips_a, clips_b = ([clip for group in groups for clip in group] for groups in (a, b))
    x, y = (torch.stack([clip[kind] for clip in clips]) for clips in (clips_a, clips_b))
    distances = torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist") / math.sqrt(x.shape[1])
    counted = x.new_tensor([[one is not other for other in clips_b] for one in clips_a])
    # (groups, clips), with a 1 where the clip is in the group
    in_a, in_b = (torch.block_diag(*(x.new_ones(len(group)) for group in groups)) for groups in (a, b))
    return (in_a @ distances @ in_b.T) / (in_a @ counted @ in_b.T)


def energy_distance(x: Groups, y: Groups, kind: str) -> float | None:
    """2 E|x - y| - E|x - x'| - E|y - y'|, where |.| is the root mean square over one kind of features.

    This is the squared MMD with the kernel -|x - y|, which has no bandwidth and does not saturate. The
    estimate is unbiased, so it may be below zero. It is None for too few clips, or a still's motion.

    Pooling groups of a chosen size would bias it, so `y` has a group for each file, and `x` has one for each
    of the same files, or one in all. Each pair of files gives a term whose mean is 0 for a perfect model, so
    a term that lacks clips can be left out whole.
    """
    if not x[0] or kind not in y[0][0]:
        return None
    between = mean_distances(x, y, kind)
    terms = between + between.T - mean_distances(x, x, kind) - mean_distances(y, y, kind)
    energy = terms.nanmean().item()
    return None if math.isnan(energy) else energy


def nearest_window(clip: np.ndarray, frames: np.ndarray, windows: np.ndarray) -> int:
    """The index of the window with the least squared error. `windows` (M, T) indexes `frames` (N, H, W, 3).

    The sums are whole numbers, and exact in float64.
    """
    errors = torch.zeros(len(clip), len(frames), dtype=torch.float64)
    for top in range(0, clip.shape[1], 16):  # a strip at a time, to keep the float64 copies small
        a, b = (torch.from_numpy(x[:, top : top + 16]).flatten(1).double() for x in (clip, frames))
        errors += b.square().sum(1) - 2 * a @ b.T  # |a - b|^2 less |a|^2, which is the same for all windows
    return int(errors[torch.arange(len(clip)), torch.from_numpy(windows)].sum(1).argmin())


def compare_clips(clip: np.ndarray, window: np.ndarray) -> dict[str, float]:
    """The PSNR over the whole clip, and the cosine of the two after each loses its own mean frame."""
    pair = torch.from_numpy(np.stack([clip, window], axis=1))  # (T, 2, H, W, 3)
    mse = mean_over_time(lambda x: (x.diff(dim=1) / 255).square(), pair).mean().clamp(min=1e-10)
    mean_frames = mean_over_time(lambda x: x, pair)
    motion = cosine(lambda x: (x - mean_frames) / 255, pair, span=1, floor=1e-8)
    return {"psnr": -10 * mse.log10().item(), "motion_cosine": motion.item()}
