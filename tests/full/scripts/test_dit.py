"""train_dit.py and sample.py as a user runs them. What all trainers share is in test_loops.py."""

import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from data import shapes
from data.buckets import single_size_buckets
from models.diffusion import RectifiedFlow
from models.runtime.checkpoint import read_checkpoint, read_model
from tests.footage import gif_folder, read_frames
from tests.launch import INPUTS, Job, lines, logged, refuse, run, without
from tests.runs import assert_same_run, at_steps


def test_the_run_folder(trained):
    records = lines(trained / "metrics.jsonl")
    assert [record["step"] for record in records] == [10, 12]
    assert records[1].keys() >= {"loss", "grad_norm", "lr", "step_seconds", "data_seconds", "val_loss"}
    saved = torch.load(trained / "model.pt", weights_only=True)
    assert (saved["format"], saved["task"], saved["config"]["preset"]) == (2, "dit", "tiny")
    key = "final_layer.linear.weight"
    ema, raw = (read_checkpoint(trained / "checkpoints/step-12", which)["model"][key] for which in ("ema", "weight"))
    assert torch.equal(saved["model"][key], ema) and 0 < (ema - raw).norm() < 0.1 * raw.norm()


def test_previews_are_what_sample_makes_from_model_pt_alone(trained, tmp_path):
    run(
        "sample.py",
        "--ckpt",
        shutil.copy(trained / "model.pt", tmp_path),
        "--out",
        tmp_path / "made",
        "--batch-size",
        8,
    )
    made = {path.name: path.read_bytes() for path in tmp_path.glob("made/*.gif")}
    previews = {path.name: path.read_bytes() for path in trained.glob("samples/step-12/*.gif")}
    # Products of frozen weights may round differently, and one pixel's rounding changes a GIF's whole palette.
    assert len(made) == len(previews) == 32 and len(made.items() & previews.items()) >= 28


def test_sampling_flags(trained, tmp_path):
    def sample(*flags):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        run("sample.py", "--ckpt", trained, "--out", out, "--prompt", "a red circle", "--format", "png", *flags)
        [path] = out.glob("0*")
        return read_frames(path)

    plain = sample()
    assert np.array_equal(plain, sample("--ckpt", trained / "checkpoints/step-12"))
    for flags in (["--steps", 3], ["--guidance", 5], ["--seed", 1], ["--ckpt", trained / "checkpoints/step-6"]):
        assert not np.array_equal(plain, sample(*flags))
    assert sample("--size", "24x40", "--frames", 5, "--format", "mp4").shape == (5, 24, 40, 3)
    assert sample("--frames", 1).shape == (1, 16, 16, 3)


@pytest.mark.parametrize(
    "flags, cause",
    [(["--ckpt", "absent"], "absent"), (["--size", 12], "--size"), (["--format", "mp4"], "pip install av")],
)
def test_sampling_mistakes(trained, tmp_path, flags, cause):
    assert cause in refuse("sample.py", "--ckpt", trained, "--out", tmp_path, *flags, before=without("av"))


def test_the_rate_and_the_fixed_noise_loss(tmp_path):
    flags = ["--size", 16, "--frames", 2, "--steps", 6, "--log-every", 1, "--val-every", 2, "--sample-every", 0]
    run("train_dit.py", "--out", tmp_path / "a", *flags, "--lr", 0.003, "--warmup-steps", 2, "--decay-steps", 3)
    assert logged(tmp_path / "a", "lr") == pytest.approx([0.0015, 0.003, 0.003, 0.003, 0.002, 0.001])
    assert np.all(np.diff(logged(tmp_path / "a", "val_loss")) < 0)
    run("train_dit.py", "--out", tmp_path / "b", *flags, "--lr", 0)
    assert len(set(logged(tmp_path / "b", "val_loss"))) == 1 and len(set(logged(tmp_path / "b"))) == 6


@pytest.mark.parametrize("flags, preset", [([], "pixel"), (["--vae", "patch"], "tiny"), (["--data", "none"], "tiny")])
def test_the_default_preset_suits_the_data(flags, preset, tmp_path):
    data = gif_folder(tmp_path / "data", clips=2, frames=8)
    assert f"preset {preset}:" in run("train_dit.py", "--data", data, "--out", tmp_path / "run", "--dry-run", *flags)


def test_the_report_keeps_text_as_text(tmp_path):
    data, out = gif_folder(tmp_path / "data", clips=2), tmp_path / "run"
    (data / "clip0x.txt").write_text('<script>alert("x")</script>')
    (data / "<img src=x>.gif").write_text("")
    run("train_dit.py", "--data", data, "--out", out, "--size", 16, "--frames", 2, "--steps", 2)
    page = (out / "report.html").read_text()
    assert "&lt;script&gt;" in page and "&lt;img src=x&gt;.gif" in page and "<script" not in page and "http" not in page
    assert [(out / source).exists() for source in re.findall('<img src="(.*?)"', page)] == [True] * 4


def test_the_scorer():
    dataset = shapes.ShapesDataset("val", 32, single_size_buckets((32, 32), 8, 1))
    clips = [dataset.window(row, (8, 32, 32), 0)["video"].permute(1, 2, 3, 0).numpy() for row in range(32)]
    assert shapes.score(clips, shapes.CAPTIONS) == {"colour": 32, "shape": 32, "direction": 32}
    assert shapes.score([clip[::-1] for clip in clips], shapes.CAPTIONS)["direction"] == 0
    assert shapes.score([clip[[0] * 8] for clip in clips], shapes.CAPTIONS)["direction"] == 0
    assert shapes.score(clips[12:] + clips[:12], shapes.CAPTIONS) == {"colour": 0, "shape": 0, "direction": 32}
    blurred = [np.stack([Image.fromarray(f).filter(ImageFilter.GaussianBlur(2)) for f in clip]) for clip in clips]
    assert shapes.score(blurred, shapes.CAPTIONS)["shape"] <= 16
    noise = np.random.default_rng(0).integers(0, 256, (32, 8, 32, 32, 3), np.uint8)
    assert not any(shapes.score(list(noise), shapes.CAPTIONS).values())


@pytest.mark.parametrize("shape", [(1, 166, 221), (2, 64, 64), (16, 256, 256), (51, 240, 426)])
def test_sampling_times_are_sound_at_every_length(shape):
    times = RectifiedFlow().sampling_times(30, shape)
    assert times[0] == pytest.approx(1000) and times[-1] == 0 and np.all(np.diff(times) < 0)
    assert shape[0] != 51 or times[15] == pytest.approx(707.49, abs=0.01)


@pytest.mark.parametrize("script", ["train_dit.py", "train_mar.py", "train_vae.py"])
def test_an_impossible_size(script, tmp_path):
    assert "32x32" in refuse(script, "--out", tmp_path, "--size", "30x32", "--frames", 1)


def test_a_missing_extra(tmp_path):
    assert "pip install av" in refuse(
        "train_dit.py", "--out", tmp_path, "--data", INPUTS / "damaged", before=without("av")
    )


def test_the_plan_gives_the_schedule_and_warns_of_a_wasted_run(tmp_path):
    clips = gif_folder(tmp_path / "clips", clips=2)
    flags = ["--data", clips, "--frames", 2, "--out", tmp_path / "run", "--dry-run"]
    warnings = ["lower --warmup-steps", "no file has a caption"]
    output = run("train_dit.py", *flags)
    assert "schedule: --steps 2400 --lr 0.002 --warmup-steps 100 --decay-steps 1000" in output
    assert not any(warning in output for warning in warnings)
    for caption in clips.glob("*.txt"):
        caption.unlink()
    output = run("train_dit.py", *flags, "--steps", 20)
    assert all(warning in output for warning in warnings)


def test_fine_tuning_is_at_the_models_own_shape(trained, tmp_path):
    run("train_dit.py", "--init", trained, "--out", tmp_path, "--steps", 1, "--sample-every", 0, "--val-every", 0)
    own, tuned = (read_model(out)["config"]["sampling"] for out in (trained, tmp_path))
    assert tuple(tuned["size"]) == (16, 16) and tuned["frames"] == own["frames"] != 8


def test_a_line_says_which_of_two_settings_holds(trained, tmp_path):
    flags = ["--init", trained, "--preset", "small", "--size", 32, "--fps", 8, "--frame-interval", 2, "--dry-run"]
    output = run("train_dit.py", "--out", tmp_path, *flags)
    assert "--frame-interval has no effect" in output
    assert "keeps the checkpoint's size" in output and "343,372 parameters" in output


@pytest.mark.parametrize("flag", ["--vae", "--init", "--text-encoder", "--prompts"])
def test_a_dry_run_finds_a_mistyped_name(flag, tmp_path):
    assert "no/such/thing" in refuse("train_dit.py", "--out", tmp_path, "--dry-run", flag, "no/such/thing")


@pytest.mark.parametrize("script", ["train_dit.py", "train_mar.py"])
def test_a_dry_run_finds_a_cache_that_cannot_be_used(script, tmp_path):
    (tmp_path / "cache").touch()
    assert "--cache" in refuse(script, "--out", tmp_path / "run", "--dry-run", "--cache", tmp_path / "cache")


def test_a_missing_base_is_named(trained, tmp_path):
    flags = ["--out", tmp_path, "--init", trained, "--lora-rank", 2, "--size", 16, "--frames", 2, "--sample-every", 0]
    run("train_dit.py", *flags, "--steps", 1)
    (tmp_path / "base.pt").unlink()
    assert refuse("train_dit.py", *flags, "--steps", 2).startswith(f"{tmp_path / 'base.pt'} is missing")


def test_an_error_starts_its_own_line(tmp_path):
    fail = at_steps([2], "raise torch.OutOfMemoryError()")
    job = Job("train_dit.py", "--out", tmp_path, "--size", 16, "--frames", 2, before=fail)
    assert job.wait() == 1 and re.search(r"(?m)^(\S+ )?error: ", job.output), job.output


def test_an_error_under_the_ema_restores_the_weights(tmp_path):
    """A fork catches an error inside `ema.applied()`, on one rank of two, and trains on."""
    catch = "    try:\n        with self.applied():\n            if RANK: raise KeyError\n    except KeyError: pass\n"
    before = (
        "from models.runtime.checkpoint import EMA\n"
        f"def update(self, step, original=EMA.update):\n    original(self, step)\n{catch}"
        "EMA.update = update\n"
    )
    flags = ["--size", 16, "--frames", 2, "--steps", 4, "--log-every", 1, "--sample-every", 0, "--val-every", 0]
    run("train_dit.py", "--out", tmp_path / "plain", *flags, ranks=2)
    run("train_dit.py", "--out", tmp_path / "fork", *flags, ranks=2, before=before)
    assert_same_run(tmp_path / "plain", tmp_path / "fork")
