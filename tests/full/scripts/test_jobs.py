"""Another job never continues a run, and the same job has one schedule. The parser's part is in the smoke tier."""

import json
import shutil

import pytest

from models.runtime.checkpoint import list_checkpoints, read_state
from tests.footage import gif_folder
from tests.launch import logged, refuse, run
from tests.runs import assert_same_run, at_steps, contents

SMALL = ["train_dit.py", "--size", 16, "--frames", 2, "--log-every", 1, "--val-every", 0, "--sample-every", 0]
# A preset of a few steps, so that a run of its own length is short.
SHORT_PRESET = "from models.presets.dit import TINY; TINY['flags'].update(steps=12, warmup_steps=6, decay_steps=6)\n"


def test_new_data_needs_resume_and_keeps_the_last_checkpoint_on_the_old(clips, trained, tmp_path):
    dogs, out = gif_folder(tmp_path / "dogs", clips=3), tmp_path / "run"
    lora = [*SMALL, "--init", trained, "--lora-rank", 2, "--out", out, "--save-every", 1]
    run(*lora, "--data", clips, "--steps", 2)
    before = contents(out)
    assert f"--resume {out} --data {dogs}" in refuse(*lora, "--data", dogs, "--steps", 2)
    assert contents(out) == before
    assert "kept for good" in run("train_dit.py", "--resume", out, "--data", dogs, "--steps", 7)
    assert list(list_checkpoints(out)) == [2, 5, 6, 7]
    assert json.loads((out / "data.jsonl").read_text().splitlines()[0])["path"].startswith(str(dogs))

    shutil.copy(dogs / "clip0x.gif", dogs / "added.gif")
    assert "resuming from step 7" in run(*lora, "--data", dogs, "--steps", 8)


def test_moved_weights_are_the_same_init_and_others_are_not(trained, tmp_path):
    base = shutil.copy(trained / "model.pt", tmp_path / "base.pt")
    command = [*SMALL, "--out", tmp_path / "run"]
    run(*command, "--init", base, "--steps", 1)
    before = contents(tmp_path / "run")
    assert "did not start from" in refuse(*command, "--init", trained / "checkpoints/step-6", "--steps", 2)
    assert contents(tmp_path / "run") == before
    assert "resuming from step 1" in run(*command, "--init", base.rename(tmp_path / "moved.pt"), "--steps", 2)


def test_a_finished_run_is_extended_on_one_schedule(tmp_path):
    first, second, copy = (tmp_path / name for name in ("first", "second", "copy"))
    run(*SMALL, "--batch-size", 1, "--out", first, before=SHORT_PRESET)
    assert logged(first, "lr")[::5] == pytest.approx([2e-3 / 6, 2e-3, 2e-3 / 3])

    run("train_dit.py", "--flags-from", first, "--out", copy, "--steps", 6)
    assert logged(copy, "lr") == pytest.approx([1e-3, 2e-3, 2e-3, 2e-3, 2e-3, 1e-3])

    shutil.copytree(first, second)
    run(*SMALL, "--batch-size", 1, "--out", first, "--steps", 16)
    run("train_dit.py", "--resume", second, "--steps", 16)
    assert logged(first, "lr")[12:] == pytest.approx([2e-3 * left / 6 for left in (4, 3, 2, 1)])
    assert_same_run(first, second)


def test_epochs_are_passes_over_the_data_at_any_batch_size(tmp_path):
    command = [*SMALL, "--data", gif_folder(tmp_path / "clips", clips=6), "--out", tmp_path / "run"]
    run(*command, "--epochs", 2, "--batch-size", 1)
    assert logged(tmp_path / "run", "lr")[:5] == pytest.approx([5e-4, 1e-3, 1.5e-3, 2e-3, 2e-3])
    run(*command, "--epochs", 6, "--batch-size", 3)
    assert logged(tmp_path / "run", "epoch") == [0] * 6 + [1] * 6 + [2, 2, 3, 3, 4, 4, 5, 5]
    assert "has finished" in run(*command)


def test_a_stopped_run_that_is_cut_short_still_reaches_its_rate(tmp_path):
    run(*SMALL, "--out", tmp_path, "--batch-size", 1, before=at_steps([1], "os.kill(os.getpid(), signal.SIGTERM)"))
    run("train_dit.py", "--resume", tmp_path, "--steps", 6)
    assert logged(tmp_path, "lr")[1:] == pytest.approx([2e-3, 2e-3, 2e-3, 2e-3, 1e-3])
    assert read_state(list_checkpoints(tmp_path)[6])["flags"]["device"] is None


def test_a_batch_size_is_not_silently_overruled_by_saved_buckets(tmp_path):
    (tmp_path / "buckets.json").write_text('{"16x16": {"2": [1, 2]}}')
    run("train_dit.py", *SMALL[5:], "--buckets", tmp_path / "buckets.json", "--out", tmp_path / "run", "--steps", 1)
    assert "--buckets none" in refuse("train_dit.py", "--resume", tmp_path / "run", "--steps", 2, "--batch-size", 1)
