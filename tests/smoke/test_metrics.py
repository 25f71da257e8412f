"""The scores of reconstructions and of generated clips."""

import numpy as np
import pytest
import torch

from data import shapes
from models.distances import PixelFeatures, compare_clips, energy_distance, nearest_window
from models.metrics import psnr, ssim
from tests.evaluations import DAMAGE


def test_psnr_and_ssim_of_flat_frames():
    """Without contrast, SSIM is its luminance term alone."""
    a = torch.full((1, 3, 2, 12, 12), 0.5, dtype=torch.float64)
    b = a + torch.tensor([0, 0.1], dtype=torch.float64).view(2, 1, 1)
    assert psnr(a, b)[0].tolist() == pytest.approx([100, 20])
    assert ssim(a, b)[0].tolist() == pytest.approx([1, (2 * 0.5 * 0.6 + 1e-4) / (0.5**2 + 0.6**2 + 1e-4)])


def test_the_nearest_window_has_the_least_squared_error():
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (20, 40, 4, 3), np.uint8)
    windows = np.arange(16)[:, None] + [0, 2, 4]
    for clip in rng.integers(0, 256, (5, 3, 40, 4, 3), np.uint8):
        errors = np.square(frames[windows] - clip.astype(float)).mean((1, 2, 3, 4))
        assert nearest_window(clip, frames, windows) == errors.argmin()
        assert compare_clips(clip, frames[windows[0]])["psnr"] == pytest.approx(10 * np.log10(255**2 / errors[0]))
    assert compare_clips(frames[:2], frames[[1, 0]])["motion_cosine"] == pytest.approx(-1)


def test_the_distances_tell_damaged_clips_from_true_ones():
    rng = np.random.default_rng(1)

    def draw():
        return [shapes.draw_clip(shapes.COLOURS[colour], *rest, (8, 32, 32), rng) for colour, *rest in shapes.KINDS]

    def features(clips):
        return [list(map(PixelFeatures(), clips))]

    clips, true = draw(), features(draw())
    intact = features(clips)
    for name, (spoil, kind) in DAMAGE.items():
        damaged = features(spoil(clip, rng) for clip in clips)
        assert energy_distance(damaged, true, kind) > 8 * abs(energy_distance(intact, true, kind)) > 0, name


@pytest.mark.parametrize("groups", [1, 4])
def test_the_energy_distance_is_unbiased_on_few_clips(groups):
    """Groups have different means, as the clips of different captions do."""
    generator = torch.Generator().manual_seed(0)
    means = 3 * torch.randn(groups, 1, 8, generator=generator, dtype=torch.float64)

    def draw(count):
        features = means + torch.randn(groups, count, 8, generator=generator)
        return [[{"frame": clip} for clip in group] for group in features]

    assert np.mean([energy_distance(draw(3), draw(5), "frame") for _ in range(500)]) == pytest.approx(0, abs=0.02)
