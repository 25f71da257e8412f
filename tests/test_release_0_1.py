"""Programs written against release 0.1, and the files that it stored, keep working.

The release itself comes from git history, so that both sides of each comparison run on the same machine.
"""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from data.formats.media import read_frames
from models.runtime.checkpoint import read_model
from tests.footage import gif_folder, people_folder
from tests.launch import ROOT, lines, logged, refuse, run
from tests.reference import error

RELEASE = "9925613"
QUIET = ["--log-every", 1, "--val-every", 2, "--sample-every", 0, "--warmup-steps", 2, "--workers", 0]
CLIPS = ["--data", "../clips", "--size", 16, "--frames", 2, "--batch-size", 2, *QUIET]
TRAINERS = {
    "train_dit.py": [*CLIPS, "--masks", "random=0.5"],
    "train_mar.py": [*CLIPS, "--iterations", 2],
    "train_pose.py": ["--data", "../people", "--size", "16x12", "--batch-size", 2, *QUIET],
    "train_vae.py": [*CLIPS, "--latent-noise", 0.1],
}
USES = {
    "train_dit.py": ["sample.py", "--ckpt", "run", "--prompt", "a card", "--image", "../people/0/0.jpg", "--steps", 2],
    "train_mar.py": ["sample.py", "--ckpt", "run", "--image", "../people/0/0.jpg", "--steps", 2],
    "train_pose.py": ["sample.py", "--ckpt", "run", "--image", "../people/0/0.jpg", "--pose", "../people/0/1.json"],
    "train_vae.py": ["eval_vae.py", "--vae", "run", "--data", "../clips"],
}
BUCKETS = {"16x16": {"1": [1, 2], "4": [0.7, 1]}, "8x16": {"2": [1, 2]}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A checkout of release 0.1."""
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", RELEASE, "--", ".", ":!tests", ":!docs"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True) if shutil.which("git") else None
    if not archive or archive.returncode:
        pytest.skip(f"release 0.1 is commit {RELEASE}, and this copy has no git history that reaches it")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


class Side:
    """A working directory, in which the scripts of one checkout run on the `models/` and `data/` of another."""

    def __init__(self, folder, scripts, library):
        self.folder, self.scripts = folder, scripts
        self.before = f"import os, sys; os.chdir({str(folder)!r}); sys.path.insert(0, {str(library)!r})\n"
        self.before += f"import models; assert models.__path__ == [{str(library / 'models')!r}]\n"
        folder.mkdir()

    def run(self, script, *flags, **options):
        return run(self.scripts / script, *flags, before=self.before, **options)


@pytest.fixture
def sides(release, tmp_path):
    """Release 0.1; a user's copies of its scripts on today's library; and today's scripts."""
    gif_folder(tmp_path / "clips", clips=5, stills=2)
    people_folder(tmp_path / "people")
    (tmp_path / "buckets.json").write_text(json.dumps(BUCKETS))
    checkouts = {"release": (release, release), "copies": (release, ROOT), "today": (ROOT, ROOT)}
    return [Side(tmp_path / name, *pair) for name, pair in checkouts.items()]


def assert_extends(new, old):
    """A config may gain keys, but keeps all that it had."""
    for key, value in old.items():
        if isinstance(value, dict):
            assert_extends(new[key], value)
        else:
            assert new[key] == value, key


def assert_same_run(got, want):
    keys = ["step", "loss", "grad_norm", "lr", "val_psnr"]
    if read_model(want)["task"] != "mar":  # 0.1 validated MAR at a single mask ratio
        keys.append("val_loss")
    for key in keys:
        assert logged(got, key) == pytest.approx(logged(want, key), rel=1e-5), key
    for ours, theirs in zip(lines(got / "metrics.jsonl"), lines(want / "metrics.jsonl"), strict=True):
        assert ours.keys() >= theirs.keys()
    assert_extends(read_model(got)["config"], read_model(want)["config"])
    ours, theirs = (read_model(out)["model"] for out in (got, want))
    assert ours.keys() == theirs.keys()
    # Adam turns the rounding noise of a gradient that is truly zero into steps, so a few weights may differ.
    assert error(*(torch.cat([weights[key].flatten() for key in theirs]) for weights in (ours, theirs))) < 1e-3


def pictures(folder):
    paths = [path for path in folder.rglob("*") if path.parent.name not in ("examples", "true")]  # new since 0.1
    return {path.name: path.read_bytes() for path in paths if path.suffix in (".gif", ".png")}


def assert_same_pictures(got, want):
    assert pictures(got).keys() == pictures(want).keys()
    for path in (path for path in want.rglob("*") if path.suffix in (".gif", ".png")):
        difference = read_frames(got / path.relative_to(want)).astype(float) - read_frames(path)
        assert abs(difference).mean() < 1, path


@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_scripts_give_the_same_losses_and_samples(sides, trainer):
    for side in sides:
        side.run(trainer, *TRAINERS[trainer], "--out", "run", "--steps", 3, "--grad-accum", 2, "--sample-every", 3)
        side.run(*USES[trainer], "--out", "used")
    want = sides[0].folder
    assert len(logged(want / "run")) == 3 and pictures(want / "used") and pictures(want / "run")
    for got in (side.folder for side in sides[1:]):
        assert_same_run(got / "run", want / "run")
        assert_same_pictures(got, want)
        if trainer == "train_vae.py":
            scores = [json.loads((folder / "used/metrics.json").read_text())["per_clip"] for folder in (got, want)]
            assert scores[0] == scores[1]


@pytest.mark.slow
def test_bench_buckets_writes_the_same_file_and_today_trains_on_it(sides):
    flags = ["../buckets.json", "-o", "found.json", "--step-time", 1000, "--batch-size-end", 3, "--active-steps", 1]
    for side in sides:
        side.run("bench_buckets.py", *flags)
    assert len({(side.folder / "found.json").read_text() for side in sides}) == 1
    for side in sides:
        side.run("train_dit.py", *CLIPS, "--buckets", "../release/found.json", "--out", "run", "--steps", 3)
        assert_same_run(side.folder / "run", sides[0].folder / "run")


def assert_continues(sides, script, *flags, ranks=1):
    """The release stores a run at step 2, and each side continues a copy of it. Returns what they print."""
    sides[0].run(script, *flags, "--out", "run", "--steps", 2, ranks=ranks)
    for side in sides[1:]:
        shutil.copytree(sides[0].folder, side.folder, dirs_exist_ok=True)
    outputs = [side.run(script, *flags, "--out", "run", "--steps", 5, ranks=ranks) for side in sides]
    for side, output in zip(sides, outputs, strict=True):
        assert "resuming from step 2" in output and output.count(" changed") == 1, output  # --steps alone
        assert_same_run(side.folder / "run", sides[0].folder / "run")
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize("script", TRAINERS)
def test_a_stored_run_of_two_ranks_continues(sides, script):
    assert_continues(sides, script, *TRAINERS[script], ranks=2)


def test_resume_takes_the_flags_of_a_stored_run(sides):
    """0.1 stored relative paths, and no working directory."""
    release, _, today = sides
    release.run("train_dit.py", *TRAINERS["train_dit.py"], "--out", "run", "--steps", 2)
    shutil.copytree(release.folder, today.folder, dirs_exist_ok=True)
    assert "--data ../clips" in refuse("train_dit.py", "--resume", today.folder / "run", "--steps", 4)
    release.run("train_dit.py", *TRAINERS["train_dit.py"], "--out", "run", "--steps", 4)
    today.run("train_dit.py", "--resume", "run", "--steps", 4)
    assert_same_run(today.folder / "run", release.folder / "run")


def test_a_stored_run_keeps_what_it_took_from_an_open_sora_config(sides, tmp_path):
    """Today this config would thaw the fps embedder, end the warm-up and change the seed and the timesteps."""
    (tmp_path / "stage.py").write_text("model = dict(type='STDiT3-XL/2')\nscheduler = dict(type='rflow')\nepochs = 1")
    flags = ["../stage.py", "--preset", "tiny", "--data", "../clips", "--size", 16, "--frames", 2, "--log-every", 1]
    output = assert_continues(sides, "train_dit.py", *flags, "--sample-every", 0)[-1]
    assert "no effect: model.type, epochs" in output


@pytest.mark.slow
def test_a_stored_lora_run_with_buckets_and_a_cache_continues(sides):
    sides[0].run("train_dit.py", *CLIPS, "--out", "base", "--steps", 2)
    flags = ["--init", "base", "--lora-rank", 2, "--buckets", "../buckets.json", "--cache", "cache"]
    for output in assert_continues(sides, "train_dit.py", *CLIPS, *flags):
        assert " 0 entries added" in output


@pytest.mark.slow
def test_a_stored_mix_continues(sides, tmp_path):
    settings = [{"dataset_kwargs": {"data": "clips"}, "loss_weight": 3}, {"dataset_kwargs": {"data": "built-in"}}]
    (tmp_path / "mix.json").write_text(json.dumps({"rank_index_map": [0, 1], "dataset_setting": settings}))
    assert_continues(sides, "train_dit.py", *CLIPS[2:], "--mix", "../mix.json", ranks=2)
    for key in ("loss/0", "loss/1"):
        assert logged(sides[2].folder / "run", key) == pytest.approx(logged(sides[0].folder / "run", key))


def accepts(new, old):
    """Whether every call that the old arguments allowed means the same with the new ones."""
    added = new[len(old) :]
    return new[: len(old)] == old and all(default is not None or "VAR_" in kind for _, kind, default in added)


def breaks(old, new):
    """How the description of a name, from tests/public_names.py, fails a program that relied on the old one."""
    if new is None or new["kind"] != old["kind"]:
        return [f"was a {old['kind']}, and is now {new and new['kind']}"]
    if old["kind"] == "function":
        return [] if accepts(new["arguments"], old["arguments"]) else [f"took {old['arguments']}"]
    if old["kind"] != "class":
        is_grown_table = old.get("value", "").endswith("}") and new["value"].startswith(old["value"][:-1] + ", ")
        return [] if new == old or is_grown_table else [f"was {old['value']}"]
    problems = [f"lost {member}" for member in old["members"] if member not in new["members"]]
    for method, arguments in old["methods"].items():
        if not accepts(new["methods"].get(method, []), arguments):
            problems.append(f"{method} took {arguments}")
    if new["fields"][: len(old["fields"])] != old["fields"]:
        problems.append(f"had the fields {old['fields']}")
    return problems


def test_every_module_name_field_and_argument_resolves(release, tmp_path):
    run("tests/public_names.py", release, tmp_path / "old.json")
    run("tests/public_names.py", ROOT, tmp_path / "new.json", tmp_path / "old.json")
    old, new = (json.loads((tmp_path / name).read_text()) for name in ("old.json", "new.json"))
    assert len(old) == 86
    problems = [
        f"{module}.{name} {problem}"
        for module, names in old.items()
        for name in names
        if (module, name) != ("data.report", "STYLE")  # the page's CSS follows the page
        for problem in breaks(names[name], new[module].get(name))
    ]
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("[a-z]*.py")))
def test_every_flag_keeps_its_spellings_and_default(release, script, tmp_path):
    if not (release / script).exists():
        pytest.skip("release 0.1 has no such script")
    dump = (
        "import argparse, json, sys\n"
        "def dump(self, *_):\n"
        "    print(json.dumps({name: [a.dest, repr(a.default), a.nargs, [*(a.choices or [])]]\n"
        "                      for a in self._actions for name in a.option_strings or [a.dest]}))\n"
        "    sys.exit(0)\n"
        "argparse.ArgumentParser.parse_args = dump\n"
    )
    old = json.loads(run(release / script, before=Side(tmp_path / "release", release, release).before + dump))
    new = json.loads(run(script, before=dump))
    for flag, (*meaning, choices) in old.items():
        assert new[flag][:3] == meaning and set(choices) <= set(new[flag][3]), flag


OLD_PROGRAM = """
import multiprocessing, pickle, torch
from unittest import mock
from data.sampler import *
from data.sampler import Order
from models.vae_files import build_autoencoder
import data.loader, models.draws, models.runtime.rng

assert Order is data.loader.Order is data.loader.BatchSpec and orders
with mock.patch("models.draws.generator", lambda *key: key):  # the patch reaches the code that uses the name
    assert models.draws.Draws(1, "loss", 2, [3], torch.device("cpu")).generators == [(1, "loss", 2, 3)]
assert models.draws.generator is models.runtime.rng.make_generator and models.draws.generator(0, "a").random()
assert pickle.loads(b"cdata.sampler\\nOrder\\n.") is Order
assert pickle.loads(pickle.dumps(build_autoencoder)) is build_autoencoder

from models.mar import hidden_count
assert hidden_count(places=10, low=0.7, deviation=0.25, u=0.0) in (7, 8)
with multiprocessing.get_context("spawn").Pool(1) as pool:
    assert pool.apply(hidden_count, (10, 0.7, 0.25, 0.999)) == 10
"""


def test_old_paths_serve_patches_pickles_keywords_and_spawned_workers():
    subprocess.run([sys.executable, "-c", OLD_PROGRAM], cwd=ROOT, check=True)
