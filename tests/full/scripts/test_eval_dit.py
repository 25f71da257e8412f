"""eval_dit.py: its nearest windows and losses, how it reads a run's data, its folders, and its mistakes."""

import shutil
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import eval_dit
from data import shapes
from models.runtime.console import InputError
from tests import evaluations
from tests.evaluations import call, metrics, write_clips
from tests.footage import gif_folder, read_frames
from tests.launch import refuse, run
from tests.runs import contents

FEW = ["--max-files", 3, "--num-sample", 2, "--steps", 2, "--windows", 6]
evaluate = partial(evaluations.evaluate, eval_dit)


@pytest.fixture(scope="module")
def long_files(tmp_path_factory):
    """Two pans of 40 frames over random textures, and the folder that holds them."""
    rng = np.random.default_rng(0)
    textures = rng.integers(0, 255, (2, 4, 14, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    clips = [np.stack([texture[:, k : k + 16] for k in range(40)]) for texture in textures]
    return clips, write_clips(tmp_path_factory.mktemp("long"), clips)


def test_nearest_windows_and_the_control(long_files, tmp_path):
    """One sample is a copy and one is noisy. --frame-interval does not apply to them, and spare frames are unused."""
    clips, data = long_files
    window = clips[0][5:13:2].astype(float)
    noisy = (window + np.random.default_rng(0).normal(0, 9, window.shape)).clip(0, 255).astype(np.uint8)
    samples = write_clips(tmp_path / "samples", [np.concatenate([clips[1][33::2], clips[0][:2]]), noisy])
    flags = ["--samples", samples, "--data", data, "--frame-folders", "--size", 16, "--frames", 4]
    results = evaluate(tmp_path / "eval", *flags, "--frame-interval", 2, "--windows", 10)
    copy, other = results["per_clip"]
    assert (copy["nearest"], copy["first_frame"], copy["psnr"]) == (str(data / "clip01"), 33, 100)
    assert (other["nearest"], other["first_frame"]) == (str(data / "clip00"), 5)

    def psnr(a, b):
        return 10 * np.log10(255**2 / np.square(a - b).mean())

    a, b = ((clip - clip.mean(0)).ravel() for clip in (noisy, window))
    assert other["motion_cosine"] == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    assert other["psnr"] == pytest.approx(psnr(noisy, window))
    controls = [max(psnr(clip.mean(0).round(), clip[k : k + 7 : 2]) for k in range(34)) for clip in clips]
    assert [file["control_psnr"] for file in results["per_file"]] == pytest.approx(controls)
    assert [file["psnr"] for file in results["per_file"]] == [other["psnr"], 100]
    assert results["psnr_above_control"] == pytest.approx(results["psnr"] - np.mean(controls))
    assert results["true_windows"] == 10 and "val_loss_fixed" not in results
    pair = read_frames(tmp_path / "eval/nearest/0000.gif")
    assert np.array_equal(pair, np.concatenate([clips[1][33::2]] * 2, axis=2))


def test_the_files_that_score_below_their_control_are_named(long_files, tmp_path, capsys):
    clips, data = long_files
    noisy = (clips[0][:4] + np.random.default_rng(0).normal(0, 300, clips[0][:4].shape)).clip(0, 255)
    samples = write_clips(tmp_path / "samples", [noisy.astype(np.uint8), clips[1][:4]])
    flags = ["--samples", samples, "--data", data, "--frame-folders", "--size", 16, "--frames", 4]
    evaluate(tmp_path / "eval", *flags)
    assert "below their control: clip00\n" in capsys.readouterr().out


def test_true_windows_come_from_the_whole_of_a_long_file(tmp_path):
    """The file is dark and then light, so samples of its start alone are far from it."""
    clip = np.random.default_rng(0).integers(0, 60, (60, 8, 8, 3), np.uint8)
    clip[30:] += 190
    flags = ["--data", write_clips(tmp_path / "data", [clip]), "--frame-folders", "--size", 8, "--frames", 2]
    distances = []
    for name, starts in (("start", range(12)), ("whole", range(0, 60, 5))):
        samples = write_clips(tmp_path / name, [clip[k : k + 2] for k in starts])
        results = evaluate(tmp_path / f"eval-{name}", *flags, "--samples", samples, "--windows", 12)
        distances.append(results["frame_distance"])
    assert distances[0] > 0.1 > abs(distances[1])


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    """A run that reads its manifest in its own way, and that manifest."""
    folder = tmp_path_factory.mktemp("own")
    manifest = gif_folder(folder / "data", clips=2, stills=1, frames=8) / "clips.csv"
    rows = "path,text,legende\nclip0x.gif,a,un café\nclip1x.gif,b,une forêt\nclip2x.png,c,un mur\n"
    manifest.write_text(rows, encoding="cp1252")
    flags = ["--data", manifest, "--caption-column", "legende", "--encoding", "cp1252", "--frame-interval", 2]
    flags += ["--size", 16, "--frames", 3, "--batch-size", 2, "--sample-every", 0, "--val-every", 0]
    run("train_dit.py", "--preset", "tiny", "--out", folder / "mine", *flags, "--steps", 2)
    return folder / "mine", manifest


def test_a_run_is_scored_as_it_trained_and_alike_on_any_number_of_ranks(own_run, tmp_path):
    out, data = own_run
    flags = ["--ckpt", out / "checkpoints/step-2", "--data", data, "--steps", 2, "--batch-size", 5]
    one = evaluate(tmp_path / "one", *flags)
    run("eval_dit.py", "--out", tmp_path / "three", *flags, ranks=3)
    assert metrics(tmp_path / "three") == one
    assert (one["size"], one["frames"], one["frame_interval"], one["clips"]) == ("16x16", 3, 2, 16)
    assert one["true_windows"] == 8  # 8 frames hold 4 windows of 3 frames at an interval of 2
    assert [match["caption"] for match in one["per_clip"]] == ["un café"] * 8 + ["une forêt"] * 8
    assert [file["clips"] for file in one["per_file"]] == [8, 8]
    losses = [one[f"val_loss_t{t}"] for t in (100, 300, 500, 700, 900)]
    assert len(set(losses)) == 5 and one["val_loss_fixed"] == pytest.approx(np.mean(losses))

    other_seed = evaluate(tmp_path / "seed", *flags, "--seed", 1, "--num-sample", 2)
    assert other_seed["val_loss_fixed"] == one["val_loss_fixed"]
    assert other_seed["per_clip"][0]["psnr"] != one["per_clip"][0]["psnr"]

    flags = ["--samples", tmp_path / "seed/samples", "--data", data.with_name("clip0x.gif")]
    flags += ["--size", 16, "--frames", 3, "--frame-interval", 2]
    run("eval_dit.py", "--out", tmp_path / "two", *flags, ranks=2)
    assert metrics(tmp_path / "two") == evaluate(tmp_path / "files", *flags)


def test_what_is_typed_outranks_how_the_run_read_its_data(own_run, clips, tmp_path):
    out, data = own_run
    flags = ["--ckpt", out, "--data", data, "--steps", 1, "--num-sample", 1]
    results = evaluate(tmp_path / "typed", *flags, "--caption-column", "text", "--frame-interval", 1)
    assert [match["caption"] for match in results["per_clip"]] == ["a", "b"] and results["true_windows"] == 12
    sidecars = evaluate(tmp_path / "sidecars", *flags, "--data", data.with_name("clip1x.gif"))
    assert [match["caption"] for match in sidecars["per_clip"]] == ["card number 1"]


def test_only_an_identical_request_replaces_an_evaluation(trained, own_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent = tmp_path / "runs/eval-dit"
    shutil.copytree(trained, "a")
    shutil.copytree(own_run[0], "b")

    def folders_after(*flags):
        call(eval_dit, *FEW, *flags)
        return sorted(path.name for path in parent.iterdir())

    assert folders_after("--ckpt", "a") == ["a"]
    (parent / "a/report.html").unlink()
    assert folders_after("--ckpt", "a") == ["a"] and (parent / "a/report.html").exists()
    first = contents(parent / "a")
    assert folders_after("--ckpt", "b") == ["a", "b"]
    assert folders_after("--ckpt", "a", "--seed", 1) == ["a", "a-2", "b"]
    assert folders_after("--ckpt", "a", "--seed", 1) == ["a", "a-2", "b"]
    with pytest.raises(InputError, match="holds another evaluation"):
        folders_after("--ckpt", "b", "--out", parent / "a")

    run("train_dit.py", "--resume", tmp_path / "a", "--steps", 13, "--sample-every", 0, "--val-every", 0)
    assert folders_after("--ckpt", "a") == ["a", "a-2", "a-3", "b"]
    assert metrics(parent / "a-3")["val_loss_fixed"] != metrics(parent / "a")["val_loss_fixed"]
    assert contents(parent / "a") == first


def test_other_clips_under_the_same_name_are_another_request(long_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clips, data = long_files
    for clip in clips:
        made = write_clips(tmp_path / "made", [clip[:2]])
        call(
            eval_dit, "--samples", made, "--data", data, "--frame-folders", "--size", 16, "--frames", 2, "--windows", 4
        )
    nearest = [metrics(tmp_path / "runs/eval-dit" / name)["per_clip"][0]["nearest"] for name in ("made", "made-2")]
    assert nearest == [str(data / "clip00"), str(data / "clip01")]


def test_the_samples_are_those_of_sample_py(trained, tmp_path):
    evaluate(tmp_path / "eval", "--ckpt", trained, *FEW)
    run("sample.py", "--ckpt", trained, "--out", tmp_path / "made", "--prompt", shapes.CAPTIONS[0], "--steps", 2)
    [made] = (tmp_path / "made").glob("*.gif")
    difference = read_frames(made).astype(int) - read_frames(tmp_path / "eval/samples" / made.name)
    assert np.abs(difference).mean() < 1


def test_stills_have_no_motion_distance_and_one_sample_has_no_distance(clips, tmp_path):
    stills = evaluate(tmp_path / "eval", "--samples", clips, "--data", clips, "--frames", 1)
    assert abs(stills["frame_distance"]) < 0.2 and stills["motion_distance"] is None
    one = evaluate(tmp_path / "other", "--samples", gif_folder(tmp_path / "one", 1), "--data", clips, "--frames", 2)
    assert one["frame_distance"] is None and one["psnr"] == 100


def test_pretrained_features(long_files, tmp_path):
    """A small DINOv2 with random weights stands in for the released one."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=28)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
    clips, data = long_files
    frozen = write_clips(tmp_path / "frozen", [clip[[k] * 3] for clip in clips for k in range(0, 36, 6)])
    flags = ["--samples", frozen, "--data", data, "--frame-folders", "--size", 16, "--frames", 3, "--windows", 16]
    results = evaluate(tmp_path / "eval", *flags, "--features", tmp_path / "dino")
    assert results["motion_distance"] > 10 * abs(results["true_motion_distance"])
    assert results["motion_distance"] != evaluate(tmp_path / "pixels", *flags)["motion_distance"]


def test_mistakes(trained, clips, tmp_path, monkeypatch):
    def message(*flags):
        with pytest.raises(InputError) as refusal:
            evaluate(tmp_path / "eval", *flags)
        return str(refusal.value)

    assert "either --ckpt" in message()
    assert "need --ckpt" in message("--samples", clips, "--steps", 2)
    assert "either --fps" in message("--samples", clips, "--fps", 5, "--frame-interval", 2)
    assert "at least 8" in message("--ckpt", trained, "--size", 4)
    assert "--samples has stills" in message("--samples", gif_folder(tmp_path / "stills", 0, stills=2))
    kept = gif_folder(tmp_path / "eval/samples", 2, frames=8)
    assert "give another --out" in message("--samples", kept) and len(list(kept.glob("*.gif"))) == 2
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pretrained" in message("--samples", clips, "--features", "a/b")
    short = gif_folder(tmp_path / "short", 2, frames=3)
    assert "too short" in refuse("eval_dit.py", "--out", tmp_path / "ranks", "--samples", short, ranks=2)
