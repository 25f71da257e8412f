"""Scores of generated clips: their features, the energy distance to true clips, and the nearest true window.

A clip is uint8 (T, H, W, 3), and a feature map is (T, C, H, W).
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from models.runtime.console import InputError, import_extra, list_some
from models.runtime.pretrained import read_weights
from models.runtime.weights import fingerprint

NOISE_FLOOR = 0.01  # of values in [-1, 1]: about one grey level, below which detail and motion do not count
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DINO_SIDE = 224
CHUNK_VALUES = 1 << 20  # of a clip that are in float64 at once; 81 frames of 480x832 have 97 million
Features = dict[str, Tensor]  # a clip's "frame" features and, unless it is a still, its "motion" features
Groups = list[list[Features]]
Filter = Callable[[Tensor], Tensor]  # from T frames to T - span + 1, each made of `span` consecutive ones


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
        pixels = rearrange(torch.from_numpy(clip), "t h w c -> t c h w").contiguous().float()
        pixels.div_(127.5).sub_(1)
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
