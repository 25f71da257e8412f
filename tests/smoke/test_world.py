"""The world preset trains, resumes, rolls out and is scored."""

import shlex
import shutil

import numpy as np
import pytest
import torch

import eval_dit
from data.cli.generate import load_text_to_video
from data.formats.writer import write_clip
from models.runtime.checkpoint import read_model
from tests.episodes import episode_folder, numbered_actions, numbered_clip
from tests.evaluations import evaluate
from tests.footage import read_frames
from tests.launch import lines, run
from tests.runs import QUIET, assert_same_run

WORLD = ["--preset", "world", "--size", 16, "--frame-interval", 2, *QUIET, "--set", "model.depth=2", "previews=1"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    data = episode_folder(folder / "episodes", episodes=10, frames=12)
    run("train_dit.py", *WORLD, "--data", data, "--out", folder / "run", "--steps", 6, "--save-every", 3)
    return folder / "run"


def test_resume_preview_and_roll_out(world, tmp_path):
    resumed = shutil.copytree(world, tmp_path / "run")
    shutil.rmtree(resumed / "checkpoints/step-6")
    output = run("train_dit.py", "--resume", resumed, "--sample-every", 6)
    assert_same_run(world, resumed)

    [held_out] = [int(row["path"][-7:-4]) for row in lines(world / "data.jsonl") if row["split"] == "valid"]
    predicted, true = (read_frames(*resumed.glob(f"samples/step-6/{folder}*.gif")) for folder in ("", "true/"))
    assert (true == numbered_clip(held_out, 12)[::2]).all()
    assert predicted.shape == true.shape and (predicted[0] == true[0]).all() and (predicted[1] != true[1]).any()
    mean_episode = (45 - held_out) / 9
    assert read_model(world)["config"]["actions"]["mean"] == pytest.approx((5.5, mean_episode))

    _, script, *flags = shlex.split(output.splitlines()[-1].removeprefix("Try it: "))
    run(script, *flags, "--out", tmp_path / "made", "--format", "png")
    made = load_text_to_video(world)(image=true[0], actions=numbered_actions(held_out, 12))
    assert (read_frames(tmp_path / "made/0000-actions") == made[0].numpy()).all()


def test_a_rollout_takes_each_action_once_and_in_turn(world):
    generate = load_text_to_video(world)
    first, actions = numbered_clip(3, 1)[0], numbered_actions(3, 9)
    [whole] = generate(image=first, actions=actions, seed=5)
    assert len(whole) == 5 and (whole[0].numpy() == first).all()
    for step in range(4):
        [[_, frame]] = generate(image=whole[step], actions=actions[2 * step : 2 * step + 3], seed=5 + step)
        assert torch.equal(frame, whole[step + 1])
    for row in range(9):
        changed = actions.copy()
        changed[row] += 7
        differs = (generate(image=first, actions=changed, seed=5)[0] != whole).flatten(1).any(1)
        assert differs.int().argmax() == (row + 1) // 2 and differs.any() == (row > 0)


def test_scores_are_of_held_out_episodes_and_of_their_own_frames(world, tmp_path):
    scores = evaluate(eval_dit, tmp_path / "own", "--ckpt", world, "--predict")
    [held_out] = [row["path"][-7:-4] for row in lines(world / "data.jsonl") if row["split"] == "valid"]
    assert [clip["name"] for clip in scores["per_clip"]] == [held_out]
    assert scores["held_out"] and scores["horizon"] == 5

    # Two of four are swapped, so their green is 8 off. The others are exact, under sample.py's names.
    data = episode_folder(tmp_path / "true", episodes=4, frames=12)
    for name, episode in (("000", 1), ("001", 0), ("0007-002", 2), ("0003-003", 3)):
        write_clip(tmp_path / f"made/{name}.gif", numbered_clip(episode, 12)[::2], fps=5)
    flags = ["--predict", "--samples", tmp_path / "made", "--data", data, "--size", 16, "--frame-interval", 2]
    scores = evaluate(eval_dit, tmp_path / "paired", *flags)
    wrong = -10 * np.log10((8 / 255) ** 2 / 3)
    assert [clip["psnr"] for clip in scores["per_clip"]] == pytest.approx([wrong, wrong, 100, 100])
    assert scores["model"]["psnr"] == pytest.approx([wrong + 10 * np.log10(2)] * 5)

    truths = np.stack([numbered_clip(episode, 12)[::2, 0, 0] for episode in range(4)]) / 255  # (4, 6, 3)
    others = np.stack([np.delete(truths, clip, 0)[:, 1:].mean((0, 1)) for clip in range(4)])[:, None]
    faded = truths[:, :1] + np.linspace(0, 1, 1001)[:, None, None, None] * (others - truths[:, :1])
    best = np.square(faded - truths[:, 1:]).mean((1, 3)).min(0)
    assert scores["control"]["psnr"] == pytest.approx(-10 * np.log10(best), abs=0.01)
