"""The pixel recipe with the features that it must work with. Its maths is in the smoke tier."""

import json

import numpy as np
import pytest
import torch

from models.runtime.checkpoint import read_model, read_shards
from tests.calls import call
from tests.footage import card, quadrants, read_frames
from tests.launch import logged, refuse, run
from tests.runs import QUIET, assert_same_run

PIXEL = ["--preset", "pixel", "--set", "model.hidden_size=32", "model.depth=1", *QUIET]


@pytest.fixture(scope="module")
def hard(clips, tmp_path_factory):
    """Flags for stills, buckets of uneven sizes and frame masks, and a run of four steps with them."""
    folder = tmp_path_factory.mktemp("pixel")
    buckets = {"32x48": {"1": [1, 2], "5": [0.5, 1]}, "18x22": {"4": [1, 2]}}
    (folder / "buckets.json").write_text(json.dumps(buckets))
    flags = [*PIXEL, "--data", clips, "--buckets", folder / "buckets.json", "--masks", "image_head=0.5"]
    run("train_dit.py", *flags, "--out", folder / "run", "--steps", 4, "--sample-every", 4)
    return flags, folder / "run"


def test_a_resume_is_exact_and_keeps_the_first_launchs_patches(hard, tmp_path):
    flags, whole = hard
    for steps in (2, 4):
        run("train_dit.py", *flags, "--out", tmp_path, "--steps", steps)
    assert_same_run(tmp_path, whole)
    state = read_shards(tmp_path / "checkpoints/step-4")
    assert "exp_avg_sq" in state["position_table"] and "exp_avg_sq" not in state["spatial_blocks.0.mlp.fc1.weight"]
    run("train_dit.py", "--resume", tmp_path, "--size", 48, "--frames", 2, "--steps", 5)
    assert read_model(tmp_path)["config"]["model"]["patch_size"] == (1, 4, 4)
    assert "began with Muon" in refuse("train_dit.py", "--resume", tmp_path, "--steps", 6, "--set", "muon=0")


def test_sequence_parallelism_gives_one_processs_numbers(hard, tmp_path):
    flags, whole = hard
    run("train_dit.py", *flags, "--out", tmp_path, "--steps", 4, "--sp-size", 2, ranks=2)
    for key in ("loss", "grad_norm"):
        assert logged(tmp_path, key) == pytest.approx(logged(whole, key), rel=1e-3)


def test_lora_and_sampling_at_another_size(hard, clips, tmp_path):
    _, base = hard
    flags = ["--init", base, "--lora-rank", 2, "--data", clips, "--size", 16, "--frames", 2, *QUIET]
    run("train_dit.py", *flags, "--out", tmp_path / "lora", "--steps", 2)
    before, after = (read_model(out)["model"] for out in (base, tmp_path / "lora"))
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed and all("blocks." in key for key in changed)
    image = next(clips.glob("*.png"))
    call("sample.py", "--ckpt", tmp_path / "lora", "--out", tmp_path / "made", "--image", image, "--size", "30x42",
        "--frames", 3, "--steps", 2, "--format", "png")  # fmt: skip
    [made] = map(read_frames, tmp_path.glob("made/0*"))
    assert made.shape == (3, 30, 42, 3) and not np.array_equal(made[0], made[2])


def test_previews_have_a_true_clip_of_their_caption(hard):
    _, out = hard
    [index] = map(json.loads, (out / "samples/step-4/index.jsonl").read_text().splitlines())
    for entry in index["clips"]:
        number = int(entry["caption"].split()[-1])
        true = read_frames(out / "samples/step-4" / entry["true"])
        windows = [quadrants(np.roll(card(k), 5 * number + 2 * k, 1)) for k in range(6)]
        assert min(np.median(np.abs(quadrants(true[0]) - window)) for window in windows) < 12
    assert index["clips"] and (out / "report.html").read_text().count("<img") == 2 * len(index["clips"])
