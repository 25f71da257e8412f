"""What sample.py leaves in --out, for every task, and what becomes of output that is not finite."""

import math
import os
import shlex
import shutil
import sys
import time

import numpy as np
import pytest
import torch

from data.formats.writer import ClipWriter, write_clip
from tests.calls import call, refused, sampled
from tests.footage import gif_folder, noisy_frames, people_folder, read_frames
from tests.launch import ROOT, Job, lines, refuse, run
from tests.runs import on_call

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
    run(*command, ranks=2)
    first = lines(tmp_path / "samples.jsonl")
    names = [record["file"] for record in first]
    assert [record[key] for record in first] == inputs and [*names, "samples.jsonl"] == sorted(os.listdir(tmp_path))
    for record in first:
        assert (record["seed"], record["checkpoint"], record["settings"]["size"]) == (0, str(ckpt), [16, 16])
        assert "2" in str(record["settings"].get("steps") or record["settings"]["respacing"])

    # An identical request replaces its own files. A deleted file loses its line.
    (tmp_path / names[2]).unlink()
    call(*command[:-1])
    again = lines(tmp_path / "samples.jsonl")
    assert [record["file"] for record in again] + ["samples.jsonl"] == sorted(os.listdir(tmp_path))
    assert [record["file"] for record in again] == names[:2] and again[0]["file_stamp"] != first[0]["file_stamp"]

    before = contents(tmp_path)
    call(*command[:-1], "--seed", 7)
    seeds = {record["file"]: record["seed"] for record in lines(tmp_path / "samples.jsonl")}
    assert seeds == dict.fromkeys(names[:2], 0) | {name.replace(".", "-2."): 7 for name in names[:2]}
    assert all((tmp_path / name).read_bytes() == before[name] for name in names[:2])


def test_another_model_encoder_or_input_file_keeps_the_earlier_samples(trained, clips, tmp_path):
    model, vae = (shutil.copy(trained / "model.pt", tmp_path / name) for name in ("model.pt", "vae.pt"))
    image, out = shutil.copy(clips / "clip9x.png", tmp_path / "first.png"), tmp_path / "out"

    def samples():
        call("sample.py", "--ckpt", model, "--vae", vae, "--out", out, "--steps", 1, "--prompt", "a", "--image", image)
        return {path.name: path.read_bytes() for path in out.glob("*.gif")}

    def scale(file, part):
        saved = torch.load(file, weights_only=True)
        torch.save(saved | {part: {key: 1.5 * x for key, x in saved[part].items()}}, file)

    earlier = samples()
    changes = [
        lambda: scale(model, "model"),
        lambda: scale(vae, "vae"),
        lambda: shutil.copy(clips / "clip10x.png", image),
    ]
    for number, change in enumerate(changes, start=2):
        change()
        now = samples()
        assert now.keys() - earlier.keys() == {f"0000-a-{number}.gif"} and earlier.items() < now.items()
        earlier = now
    assert samples() == earlier and len(set(earlier.values())) == 4


def test_a_users_own_file_is_never_replaced(trained, tmp_path):
    command = ["sample.py", "--ckpt", trained, "--out", tmp_path, "--steps", 1, "--prompt", "a"]
    (tmp_path / "0000-a.gif").write_text("mine")
    call(*command)
    frames = read_frames(tmp_path / "0000-a-2.gif")
    (tmp_path / "0000-a-2.gif").write_text("edited")  # though it has a line
    call(*command)
    assert [(tmp_path / name).read_text() for name in ("0000-a.gif", "0000-a-2.gif")] == ["mine", "edited"]
    assert np.array_equal(read_frames(tmp_path / "0000-a-3.gif"), frames)


def test_two_launches_at_once_do_not_collide(trained, tmp_path):
    """One waits with its name chosen and nothing written, while the other runs from start to end."""
    out, waiting, go = (tmp_path / name for name in ("out", "waiting", "go"))
    flags = ["--ckpt", trained, "--prompt", "a", "--steps", 1]
    wait = f"open({str(waiting)!r}, 'w').close(); open({str(go)!r}).read()"
    os.mkfifo(go)
    job = Job("sample.py", *flags, "--out", out, before=on_call("data.formats.writer.ClipWriter.write", [1], wait))
    try:
        while not waiting.exists():
            assert job.ranks[0].is_alive(), job.output
            time.sleep(0.02)
        call("sample.py", *flags, "--out", out, "--seed", 1)
        go.write_text("")
        assert job.wait() == 0, job.output
    finally:
        job.kill()
    records = lines(out / "samples.jsonl")
    assert {record["file"]: record["seed"] for record in records} == {"0000-a.gif": 0, "0000-a-2.gif": 1}
    assert len(set(contents(out).values())) == len(os.listdir(out)) == 3


def test_a_failure_leaves_whole_files_and_true_lines(trained, tmp_path, monkeypatch):
    """The disk fills up after the first loop of the second clip."""
    command = ["sample.py", "--ckpt", trained, "--out", tmp_path, "--steps", 2, "--loop", 2, "--prompt", "a", "b"]
    call(*command)
    before, write = contents(tmp_path), ClipWriter.write

    def write_until_full(writer, frames):
        if writer.path.name.startswith("0001") and writer.count:
            raise OSError(28, "No space left on device")
        write(writer, frames)

    monkeypatch.setattr(ClipWriter, "write", write_until_full)
    assert "No space" in refused(*command, "--ckpt", trained / "checkpoints/step-6", "--seed", 1)
    after = contents(tmp_path)
    assert after.keys() - before.keys() == {"0000-a-2.gif"} and len(read_frames(tmp_path / "0000-a-2.gif")) == 7
    assert all(after[name] == before[name] for name in ("0000-a.gif", "0001-b.gif"))
    new, *old = lines(tmp_path / "samples.jsonl")
    assert [record["seed"] for record in (new, *old)] == [1, 0, 0] and new["fingerprint"] != old[0]["fingerprint"]


FORKS = {  # a network's module and class, and the layer whose output the fork shifts by a weight of its own
    "mar": ("models.mar", "MAR", "decoder_norm"),
    "pose": ("models.pose_unet", "PoseUNet", "out"),
}
FORK = """
import pathlib
from {0} import {1}

pathlib.Path(__file__).with_name("imported").touch()


class Mine({1}):
    def __init__(self, config):
        super().__init__(config)
        self.shift = nn.Parameter(torch.ones(()))
        self.{2}.register_forward_hook(lambda layer, inputs, output: output + self.shift)


NETWORK = Mine"""


@pytest.mark.parametrize("name", FORKS)
def test_a_forked_network_is_imported_only_when_it_is_named(name, tmp_path, monkeypatch):
    fork, out, mark = tmp_path / f"my_{name}.py", tmp_path / "run", tmp_path / "imported"
    script = (ROOT / f"train_{name}.py").read_text()
    fork.write_text(script.replace("NETWORK: type | None = None", FORK.format(*FORKS[name])))
    output = run(fork, "--out", out, *QUICK, "--steps", 4, "--warmup-steps", 0)
    mark.unlink()
    words = shlex.split(output.partition("Try it: ")[2])
    printed = words[[word.endswith("sample.py") for word in words].index(True) + 1 :]
    at = printed.index("--network")
    without_network = printed[:at] + printed[at + 2 :]

    with monkeypatch.context() as patch:  # where the name that the run stores could be imported
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path)
        assert f"give --network my_{name}:Mine" in refused("sample.py", *without_network)
        assert "--network" in refused(f"train_{name}.py", "--init", out, "--out", tmp_path / "plain", *QUICK)
        assert not mark.exists() and f"my_{name}" not in sys.modules
        [by_name] = sampled(tmp_path, *without_network, "--network", f"my_{name}:Mine")
    assert mark.exists() and np.array_equal(sampled(tmp_path, *printed)[0], by_name)

    saved = torch.load(out / "model.pt", weights_only=True)
    saved["model"]["shift"] -= 5
    torch.save(saved, tmp_path / "shifted.pt")
    assert not np.array_equal(sampled(tmp_path, *printed, "--ckpt", tmp_path / "shifted.pt")[0], by_name)


def test_output_that_is_not_finite_replaces_nothing(task, tmp_path):
    ckpt, flags, _, _ = task
    command = ["sample.py", "--out", tmp_path / "out", *flags]
    call(*command, "--ckpt", ckpt)
    before = contents(tmp_path / "out")
    assert "output is not finite" in refused(*command, "--ckpt", spoil(ckpt / "model.pt", tmp_path / "nan.pt"))
    assert contents(tmp_path / "out") == before


def test_a_users_own_samples_jsonl_is_left_alone(trained, tmp_path):
    (tmp_path / "samples.jsonl").write_text('{"file": "cat.mp4", "caption": "a cat"}\n')
    before = contents(tmp_path)
    assert "another --out" in refused("sample.py", "--ckpt", trained, "--out", tmp_path, "--prompt", "a")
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
    write_clip(tmp_path / "a", 255 - FRAMES[:2], 8)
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
