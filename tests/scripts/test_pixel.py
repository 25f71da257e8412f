"""The pixel recipe: its objective, its optimiser and its size rule, and the features that it must work with."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

from data.formats.media import read_frames
from models.diffusion import RectifiedFlow, at_timestep
from models.runtime.checkpoint import read_model, read_shards
from models.runtime.muon import MuonAdamW, orthogonalize
from models.runtime.rng import BatchRNG
from models.vae.pixel import PixelConfig, fit_pixels
from tests.footage import card, quadrants
from tests.launch import ROOT, logged, refuse, run
from tests.scripts.test_contract import QUIET, assert_same_run

PIXEL = ["--preset", "pixel", "--set", "model.hidden_size=32", "model.depth=1", *QUIET]


def rng(count):
    return BatchRNG(0, "test", 0, range(count), torch.device("cpu"))


@pytest.mark.parametrize("frames", [1, 4, 5])
def test_pixels_are_standardised_and_lose_nothing(frames):
    video = torch.rand(4, 3, frames, 6, 8) * 0.4 + torch.tensor([-0.9, 0, 0.5]).view(3, 1, 1, 1)
    pixels = fit_pixels(PixelConfig(), video.split(1))
    latents = pixels.sample(pixels.encode(video, rng(4)), rng(4))
    assert latents.shape[1:] == pixels.latent_shape(frames, 6, 8) == (6, (frames + 1) // 2, 6, 8)
    assert latents.mean().abs() < 0.02 and latents.std().item() == pytest.approx(0.5, abs=0.02)
    torch.testing.assert_close(pixels.decode(latents, frames), video)


def test_the_loss_of_a_clean_prediction():
    x, noise = torch.randn(2, 2, 3, 2, 4, 4)
    t = torch.tensor([200.0, 200.0])
    clean = RectifiedFlow(prediction="clean", loss_power=0.5)
    assert clean.loss(x + 0.3, x, noise, t, None).tolist() == pytest.approx([(0.3**2 + 1e-3) ** 0.5] * 2)

    # At a fixed timestep, it costs what the same mistake costs a network that predicts the velocity.
    velocity = (x + 0.3 - clean.add_noise(x, noise, t, None)) / (t / 1000).view(2, 1, 1, 1, 1)
    plain = RectifiedFlow().loss(velocity, x, noise, t, None)
    torch.testing.assert_close(at_timestep(clean, 200).loss(x + 0.3, x, noise, t, None), plain)


def test_motion_weighs_only_the_error_that_changes_between_generated_frames():
    x, t, flow = torch.zeros(2, 1, 3, 2, 2), torch.zeros(2), RectifiedFlow(prediction="clean", motion_weight=4)
    output = torch.tensor([[9.0, 2, 2], [9, 1, 3]]).view(2, 1, 3, 1, 1).expand_as(x)
    x_mask = torch.tensor([[False, True, True]] * 2)
    assert flow.loss(output, x, x, t, x_mask).tolist() == [4, 5 + 4 * 1]
    assert flow.loss(output[:, :, 1:], x[:, :, 1:], x, t, None).tolist() == [4, 5 + 4 * 1]


def test_the_spread_of_timesteps():
    t = RectifiedFlow(use_timestep_transform=False, shift=3, logit_std=1.3).draw_times(rng(4000), (1, 8, 8))
    logits = (t / 1000).logit()
    assert (logits.mean().item(), logits.std().item()) == pytest.approx((np.log(3), 1.3), abs=0.06)


@pytest.mark.parametrize("prediction", ["velocity", "clean"])
@pytest.mark.parametrize("eta", [0, 0.3])
def test_the_sampler_recovers_gaussian_data_from_its_exact_denoiser(prediction, eta):
    mean, deviation = 1.5, 0.5

    def predict(z, t, x_mask):
        s = t[0] / 1000
        clean = mean + (1 - s) * deviation**2 / ((1 - s) ** 2 * deviation**2 + s**2) * (z - (1 - s) * mean)
        return [clean if prediction == "clean" else (clean - z) / s] * 2

    flow, draws = RectifiedFlow(use_timestep_transform=False, prediction=prediction, eta=eta), rng(1)
    start = draws.normal(1, 1, 100, 100)
    made = flow.sample(predict, start, (1, 100, 100), 200, 1, None, draws)
    assert (made.mean().item(), made.std().item()) == pytest.approx((mean, deviation), abs=0.03)
    assert (np.corrcoef(start.flatten(), made.flatten())[0, 1] > 0.99) == (eta == 0)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_evens_out_singular_values_and_leaves_the_rest_to_adamw(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    gradient = u * torch.logspace(0, -1.5, 8) @ v
    core = u.T @ orthogonalize(gradient[None])[0] @ v.T
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25 and (core - core.diag().diag()).norm() < 1e-3

    matrix, ours, theirs = (torch.nn.Parameter(torch.zeros(shape)) for _ in range(3))
    for param in (matrix, ours, theirs):
        param.grad = gradient.clone()
    MuonAdamW([{"params": [ours]}, {"params": [matrix], "muon": 5}], lr=0.01).step()
    torch.optim.AdamW([theirs], lr=0.01).step()
    assert torch.equal(ours, theirs)
    tall = max(1, shape[0] / shape[1]) ** 0.5
    torch.testing.assert_close(matrix.detach(), -0.05 * tall * u @ core @ v, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "flags, line",
    [
        (["--size", "64x128"], "patch_size=1,16,16 model.input_pool=4 rflow.shift=9.3"),
        (["--size", 64, "--set", "model.patch_size=1,8,8"], "patch_size=1,8,8 model.input_pool=2 rflow.shift=3.3"),
        (["--size", 256, "--set", "rflow.shift=2"], "patch_size=1,32,32 model.input_pool=8 rflow.shift=2.0"),
    ],
)
def test_the_size_rule(flags, line, tmp_path):
    assert line in run("train_dit.py", *PIXEL, "--frames", 2, "--out", tmp_path, "--dry-run", *flags)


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
    run("train_dit.py", *PIXEL, "--data", flags[flags.index("--data") + 1], "--size", 48, "--frames", 2,
        "--out", tmp_path, "--steps", 5)  # fmt: skip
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
    run("sample.py", "--ckpt", tmp_path / "lora", "--out", tmp_path / "made", "--image", image, "--size", "30x42",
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


def test_tiny_points_to_pixel_on_a_users_data_only(clips, tmp_path):
    flags = ["--out", tmp_path, "--size", 16, "--frames", 2, "--dry-run"]
    assert "--preset pixel" in run("train_dit.py", "--data", clips, *flags)
    assert "--preset pixel" not in run("train_dit.py", *flags)


def test_make_demo_moves_only_an_older_demo_aside(hard, trained, tmp_path):
    def make_demo():
        command = ["make", "-s", "-f", ROOT / "Makefile", "-o", ".venv/core", "BIN=true ", "demo"]
        environment = os.environ | {"MAKEFLAGS": ""}
        return subprocess.run(command, cwd=tmp_path, env=environment, text=True, capture_output=True, check=True)

    shutil.copytree(trained, tmp_path / "runs/demo")
    output = make_demo().stdout
    [aside] = tmp_path.glob("runs/*")
    assert f"is now in runs/{aside.name}" in output and (aside / "model.pt").exists()
    shutil.copytree(hard[1], tmp_path / "runs/demo")
    assert "is now in" not in make_demo().stdout and (tmp_path / "runs/demo/model.pt").exists()
