"""What sample.py leaves in --out, for every task, and what becomes of output that is not finite."""

import math
import os
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

from data.formats.media import read_frames
from data.formats.writer import ClipWriter, write_clip
from tests.footage import gif_folder, noisy_frames, people_folder
from tests.launch import lines, refuse, run
from tests.scripts.test_contract import on_call

QUICK = ["--size", 16, "--steps", 1, "--batch-size", 2, "--workers", 0, "--sample-every", 0, "--val-every", 0]
FRAMES = np.stack(noisy_frames(5))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def spoil(model_file, copy):
    """A copy of a model.pt whose weights are all NaN."""
    saved = torch.load(model_file, weights_only=True)
    saved["model"] = {key: x * math.nan if x.is_floating_point() else x for key, x in saved["model"].items()}
    torch.save(saved, copy)
    return copy


@pytest.fixture(scope="module", params=["dit", "mar", "pose"])
def task(request, trained, tmp_path_factory):
    """A run, the flags for three samples, and the key and values that tell those apart in samples.jsonl."""
    if request.param == "dit":
        return trained, ["--steps", 2, "--prompt", "a", "b", "c"], "prompt", ["a", "b", "c"]
    folder = tmp_path_factory.mktemp(request.param)
    run(f"train_{request.param}.py", "--out", folder / "run", *QUICK)
    people_folder(folder, people=1)
    photos, poses = ([str(folder / f"0/{index}.{suffix}") for index in range(3)] for suffix in ("jpg", "json"))
    if request.param == "mar":
        return folder / "run", ["--steps", 2, "--iterations", 1, "--image", *photos], "image", photos
    return folder / "run", ["--steps", 2, "--image", photos[0], "--pose", *poses], "pose", poses


def test_each_file_has_one_line(task, tmp_path):
    ckpt, flags, key, inputs = task
    command = ["sample.py", "--ckpt", os.path.relpath(ckpt), "--out", tmp_path, *flags]
    assert "replacing" not in run(*command, ranks=2)
    first = lines(tmp_path / "samples.jsonl")
    assert [record[key] for record in first] == inputs
    assert [record["file"] for record in first] + ["samples.jsonl"] == sorted(os.listdir(tmp_path))
    for record in first:
        assert (record["seed"], record["checkpoint"], record["settings"]["size"]) == (0, str(ckpt), [16, 16])
        assert "2" in str(record["settings"].get("steps") or record["settings"]["respacing"])

    # Of two samples made again, one had been deleted. The third keeps its line until it is deleted too.
    (tmp_path / first[1]["file"]).unlink()
    assert f"replacing 1 earlier sample in {tmp_path}: {first[0]['file']}\n" in run(*command[:-1], "--seed", 7)
    assert lines(tmp_path / "samples.jsonl") == [first[0] | {"seed": 7}, first[1] | {"seed": 7}, first[2]]
    (tmp_path / first[2]["file"]).unlink()
    run(*command[:-1])
    assert lines(tmp_path / "samples.jsonl") == first[:2]


def test_output_that_is_not_finite_replaces_nothing(task, tmp_path):
    ckpt, flags, _, _ = task
    command = ["sample.py", "--out", tmp_path / "out", *flags]
    run(*command, "--ckpt", ckpt)
    before = contents(tmp_path / "out")
    assert "output is not finite" in refuse(*command, "--ckpt", spoil(ckpt / "model.pt", tmp_path / "nan.pt"))
    assert contents(tmp_path / "out") == before


def test_a_failure_leaves_whole_files_and_true_lines(trained, tmp_path):
    """The disk fills up after the first loop of the second clip."""
    command = ["sample.py", "--ckpt", trained, "--out", tmp_path, "--steps", 2, "--loop", 2, "--prompt", "a", "b"]
    run(*command, "--sp-size", 2, ranks=2)
    before = contents(tmp_path)
    full = on_call("data.formats.writer.ClipWriter.write", [4], "raise OSError(28, 'No space left on device')")
    assert "No space" in refuse(*command, "--ckpt", trained / "checkpoints/step-6", "--seed", 1, before=full)
    after = contents(tmp_path)
    assert after.keys() == before.keys()
    assert after["0000-a.gif"] != before["0000-a.gif"] and after["0001-b.gif"] == before["0001-b.gif"]
    new, old = lines(tmp_path / "samples.jsonl")
    assert (new["seed"], old["seed"]) == (1, 0) and new["fingerprint"] != old["fingerprint"]


def test_a_users_own_samples_jsonl_is_left_alone(trained, tmp_path):
    (tmp_path / "samples.jsonl").write_text('{"file": "cat.mp4", "caption": "a cat"}\n')
    before = contents(tmp_path)
    assert "another --out" in refuse("sample.py", "--ckpt", trained, "--out", tmp_path, "--prompt", "a")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["a.gif", "a.mp4", "a.png", "a"])
def test_an_interrupted_write_keeps_the_old_clip(tmp_path, name):
    write_clip(tmp_path / name, FRAMES, 8)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt), ClipWriter(tmp_path / name, 8) as writer:
        writer.write(255 - FRAMES)
        raise KeyboardInterrupt
    assert contents(tmp_path) == before


def test_a_shorter_clip_keeps_no_old_frames_but_other_files(tmp_path):
    write_clip(tmp_path / "a", FRAMES, 8)
    (tmp_path / "a/notes.txt").write_text("mine")
    ClipWriter(tmp_path / "a", 8).write(FRAMES)  # never closed, as in a killed launch
    with closing(ClipWriter(tmp_path / "a", 8)) as writer:  # as release 0.1's script does it
        writer.write(255 - FRAMES[:2])
    assert contents(tmp_path).keys() == {"a/00000.png", "a/00001.png", "a/notes.txt"}
    assert np.array_equal(read_frames(tmp_path / "a"), 255 - FRAMES[:2])


def test_an_autoencoder_that_is_not_finite_is_neither_scored_nor_cached(tmp_path):
    data = ["--data", gif_folder(tmp_path / "data", clips=2), "--frames", 2]
    run("train_vae.py", "--out", tmp_path / "vae", *data, *QUICK)
    data += ["--vae", spoil(tmp_path / "vae/model.pt", tmp_path / "nan.pt")]
    assert "is not finite" in refuse("eval_vae.py", "--out", tmp_path / "eval", *data)
    assert not (tmp_path / "eval/metrics.json").exists()
    message = refuse("train_dit.py", "--out", tmp_path / "dit", "--cache", tmp_path / "cache", *data, *QUICK)
    assert "autoencoder's output is not finite" in message and not list(tmp_path.glob("cache/**/*.pt"))


def test_text_features_that_are_not_finite_are_not_cached(tmp_path):
    overflow = "import torch, models.text_encoder as m\n"
    overflow += "m.WordEncoder.forward = lambda self, texts: [torch.full((1, 4), torch.inf)]"
    flags = ["--data", gif_folder(tmp_path / "data", clips=2), "--frames", 2, "--cache", tmp_path / "cache", *QUICK]
    message = refuse("train_dit.py", "--out", tmp_path / "run", *flags, before=overflow)
    assert "text encoder's output is not finite" in message and not list(tmp_path.glob("cache/text/*/*"))


def test_a_preview_that_is_not_finite_only_warns(trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    nan = on_call("models.text_to_video.to_frames", [1], "args = [args[0] * torch.nan]")
    output = run("train_dit.py", "--resume", out, "--steps", 13, before=nan)
    assert "goes on without it: the model's output is not finite" in output and "finished at step 13" in output
