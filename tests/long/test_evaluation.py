"""The measurements of docs/evaluation.md. With -s, pytest prints them."""

from functools import partial

import numpy as np
import pytest

import eval_dit
from data import shapes
from data.formats.media import probe, read_window
from tests import evaluations
from tests.evaluations import DAMAGE, write_clips
from tests.launch import REAL, run

DISTANCES = ("frame_distance", "motion_distance")
evaluate = partial(evaluations.evaluate, eval_dit)


def score_damage(folder, clips, *flags):
    """The results for the clips as they are, under "true", and after each kind of damage."""
    rng = np.random.default_rng(0)
    sets = {"true": clips} | {name: [spoil(clip, rng) for clip in clips] for name, (spoil, _) in DAMAGE.items()}
    results = {}
    for name, each in sets.items():
        print(f"\n{name} clips:")
        samples = write_clips(folder / name, each)
        results[name] = evaluate(folder / f"eval-{name}", "--samples", samples, *flags, "--frame-folders")
    return results


def assert_wide_margins(results, factor):
    for name, (_, kind) in DAMAGE.items():
        key = f"{kind}_distance"
        noise = max(abs(results["true"][key]), abs(results["true"][f"true_{key}"]))
        assert results[name][key] > factor * noise > 0, (name, results[name][key], noise)


def test_true_shapes_beat_blurred_frozen_and_shuffled_ones(tmp_path):
    rng = np.random.default_rng(1)
    clips = [shapes.draw_clip(shapes.COLOURS[colour], *rest, (8, 32, 32), rng) for colour, *rest in shapes.KINDS]
    results = score_damage(tmp_path, clips, "--max-files", 32)
    assert_wide_margins(results, factor=8)
    assert results["shuffled"]["frame_distance"] == pytest.approx(results["true"]["frame_distance"])
    assert results["frozen"]["motion_cosine"] == pytest.approx(0, abs=1e-6)


@pytest.mark.skipif(not REAL.exists(), reason="needs ../shared")
def test_real_footage_beats_blurred_frozen_and_shuffled_footage(tmp_path):
    """The samples are eight windows from random places in each file. The files are decoded only once."""
    rng = np.random.default_rng(0)
    probes = {path: probe(path) for path in sorted(REAL.iterdir()) if path.suffix != ".md"}
    files = [read_window(path, info, range(info.frames), (64, 64)) for path, info in probes.items()]
    windows = [frames[k : k + 15 : 2] for frames in files for k in rng.integers(len(frames) - 14, size=8)]
    flags = ["--data", write_clips(tmp_path / "data", files), "--size", 64, "--frame-interval", 2]
    results = score_damage(tmp_path, windows, *flags)
    assert_wide_margins(results, factor=10)
    assert results["true"]["psnr"] == 100 and results["true"]["control_psnr"] == pytest.approx(24.6, abs=0.1)


def test_the_distances_and_the_loss_fall_as_a_model_trains(tmp_path):
    flags = ["--size", 16, "--frames", 4, "--warmup-steps", 10, "--sample-every", 0, "--val-every", 0, "--workers", 0]
    run("train_dit.py", "--out", tmp_path / "run", *flags, "--steps", 10)
    early = evaluate(tmp_path / "eval-early", "--ckpt", tmp_path / "run", "--max-files", 32, "--steps", 8)
    run("train_dit.py", "--out", tmp_path / "run", *flags, "--steps", 300)
    late = evaluate(tmp_path / "eval-late", "--ckpt", tmp_path / "run", "--max-files", 32, "--steps", 8)
    for key in (*DISTANCES, "val_loss_fixed"):
        print(f"{key}: {early[key]:.2f} at step 10, {late[key]:.2f} at step 300")
        assert late[key] < 0.7 * early[key], (key, early[key], late[key])
