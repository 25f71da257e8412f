"""Actions with LeRobot's layouts, other networks and several ranks, and predictions of other models."""

import numpy as np
import pytest
import torch

import eval_dit
from data.cli.eval_predictions import gain_and_error, score_control
from data.cli.generate import load_frames_to_video, load_text_to_video
from data.cli.report import compare_runs
from data.formats.probe import Stride
from data.formats.rows import Layout
from data.formats.writer import write_clip
from models.runtime.console import InputError
from models.runtime.rng import make_generator
from tests.calls import refused
from tests.datasets import scanned
from tests.episodes import assert_aligned, episode_folder, lerobot_folder, numbered_actions, numbered_clip
from tests.evaluations import evaluate
from tests.launch import logged, refuse, run
from tests.reference import error
from tests.runs import QUIET, SAVE_GRADIENTS, on_call

SMALL = ["--size", 16, *QUIET]
LENGTHS = [9, 12, 10, 14, 9, 11, 13, 9, 10, 12, 11]


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    return episode_folder(tmp_path_factory.mktemp("episodes"), episodes=4, frames=14)


@pytest.mark.parametrize("version", [2, 3])
def test_lerobot(tmp_path, version):
    root = lerobot_folder(tmp_path / "set", version, LENGTHS, cameras=("top", "wrist"))
    with pytest.raises(InputError, match="--camera: observation.images.top"):
        scanned(root, tmp_path, actions=True)
    options = {"layout": Layout(camera="top"), "stride": Stride(2), "hold_out_small": True}
    train, val, _ = scanned(root, tmp_path, actions=True, **options)
    assert (len(train.sizes), len(val.sizes)) == (10, 1) and train.action_layout() == (0, 2)
    for draw in range(30):
        sample = train.sample(draw % 10, (4, 16, 16), make_generator(0, "test", draw))
        assert_aligned(sample["video"], sample["actions"])
        assert sample["text"] == f"task {sample['actions'][0, 1]:.0f}"


def test_a_lerobot_run_is_rolled_out_in_its_layout_and_scored(tmp_path):
    root, out = lerobot_folder(tmp_path / "set", 3, LENGTHS, cameras=("top", "wrist")), tmp_path / "run"
    flags = ["--data", root, "--camera", "top", "--cache", tmp_path / "cache", "--workers", 1, "--sample-every", 2]
    output = run("train_dit.py", "--preset", "world", *SMALL, *flags, "--steps", 2, "--out", out)
    assert "warning" not in output and "--prompt=task" in output
    assert load_text_to_video(out)(image=numbered_clip(0, 1), actions=np.ones((2, 3, 2))).shape == (2, 4, 16, 16, 3)
    [clip] = evaluate(eval_dit, tmp_path / "scores", "--ckpt", out, "--predict")["per_clip"]
    assert clip["name"].startswith("episode_0000")


@pytest.mark.parametrize("model", [["--preset", "world"], ["--preset", "pixel", "--frames", 5, "--use-actions"]])
def test_sequence_parallel_gradients(tmp_path, episodes, model):
    def gradients(ranks):
        out = tmp_path / str(ranks)
        dump = on_call("torch.nn.utils.clip_grad_norm_", [3], SAVE_GRADIENTS.format(path=f"{out}.grad"))
        flags = [*SMALL, "--data", episodes, "--fps", 4, "--batch-size", 3, "--steps", 3, "--set", "muon=0"]
        run("train_dit.py", *model, *flags, "--sp-size", ranks, "--out", out, ranks=ranks, before=dump)
        return torch.load(f"{out}.grad0")

    for sharded, whole in zip(gradients(2), gradients(1), strict=True):
        assert whole.any() and error(sharded, whole) < 2e-3 or whole.abs().max() < 1e-7


def test_init_adds_actions_and_begins_as_the_old_model(tmp_path, episodes, trained):
    flags = ["--init", trained, "--data", episodes, *SMALL, "--steps", 3, "--lr", 0.01]
    run("train_dit.py", *flags, "--masks", "image_head=1", "--out", tmp_path / "plain")
    run("train_dit.py", *flags, "--use-actions", "--out", tmp_path / "steered")
    plain, steered = logged(tmp_path / "plain"), logged(tmp_path / "steered")
    assert plain[0] == pytest.approx(steered[0], rel=1e-6) and plain[2] != pytest.approx(steered[2], rel=1e-4)
    assert "only a new run" in refuse("train_dit.py", "--resume", tmp_path / "plain", "--use-actions", "--steps", 4)

    [clip] = load_text_to_video(tmp_path / "plain")(image=episodes / "002.gif", steps=2).numpy()
    assert len(clip) == 4 and (clip[0] == numbered_clip(2, 1)).all()

    # Each segment adds three frames, and takes its own actions.
    generate = load_text_to_video(tmp_path / "steered")
    actions = numbered_actions(0, 9)[None].repeat(2, 0)
    actions[1, 4:] *= -1
    a, b = (generate(image=numbered_clip(0, 1)[0], actions=rows, steps=2)[0] for rows in actions)
    assert (a != b).flatten(1).any(1).tolist() == [False] * 4 + [True] * 5

    for name, kinds in (("plain", {"model", "control"}), ("steered", {"model", "control", "other_actions"})):
        flags = ["--ckpt", tmp_path / name, "--predict", "--steps", 2]
        scores = evaluate(eval_dit, tmp_path / f"{name}-scores", *flags)
        assert scores.keys() & {"model", "control", "other_actions"} == kinds
        assert len(scores["model"]["ssim"]) == 12 and not scores["held_out"]
    run("eval_dit.py", *flags, "--out", tmp_path / "two", ranks=2)
    assert (tmp_path / "two/metrics.json").read_text().count(str(scores["model"]["psnr"][-1])) == 1


@pytest.mark.parametrize(("condition", "given"), [("first", 1), ("preceding", 2)])
def test_mar_keeps_the_picture_of_footage_and_is_scored(tmp_path, condition, given):
    """Noise that stands still: twelve numbers a patch could not hold it."""
    pictures = np.random.default_rng(0).integers(2, size=(8, 1, 16, 16, 3), dtype=np.uint8) * 200
    for index, picture in enumerate(pictures):
        write_clip(tmp_path / f"data/{index}.gif", picture.repeat(7, 0), fps=10)
    flags = ["--data", tmp_path / "data", "--frames", 2, "--condition", condition, "--iterations", 2]
    run("train_mar.py", *SMALL, *flags, "--steps", 2, "--out", tmp_path / "run")
    [clip] = load_frames_to_video(tmp_path / "run")([tmp_path / "data/3.gif"]).numpy()
    assert np.square(clip - pictures[3].astype(float)).mean() < 255**2 / 10**3.5
    scores = evaluate(eval_dit, tmp_path / "scores", "--ckpt", tmp_path / "run", "--predict")
    assert (scores["given_frames"], scores["horizon"]) == (given, 7 - given) and min(scores["model"]["psnr"]) > 30


def test_refusals(tmp_path, episodes, trained):
    out = tmp_path / "run"
    world = ["train_dit.py", "--preset", "world", *SMALL, "--steps", 1, "--out", out]
    assert "leave out --masks" in refuse(*world, "--masks", "random=0.5")
    run(*world, "--data", episodes, "--frame-interval", 2)
    sample = ["sample.py", "--out", tmp_path / "made", "--image", episodes / "000.gif", "--ckpt"]
    assert "give --image and --actions" in refused(*sample, out)
    assert "takes no actions" in refused(*sample, trained, "--actions", episodes / "000.action.npy")
    bad = {"have 2 numbers, not 3": np.ones((5, 3)), "takes 3 rows": np.ones((2, 2)), "NaN": np.full((5, 2), np.nan)}
    for message, rows in bad.items():
        np.save(tmp_path / "bad.npy", rows)
        assert message in refused(*sample, out, "--actions", tmp_path / "bad.npy")
    (tmp_path / "plan.csv").write_text("1,2\n")
    assert "not a .npy file" in refused(*sample, out, "--actions", tmp_path / "plan.csv")
    evaluation = ["eval_dit.py", "--out", tmp_path / "scores"]
    assert "give --predict" in refused(*evaluation, "--ckpt", out)
    assert "with --masks" in refused(*evaluation, "--ckpt", trained, "--predict")
    write_clip(tmp_path / "some/001.gif", numbered_clip(1, 14), fps=10)
    flags = ["--predict", "--samples", tmp_path / "some", "--data", episodes, "--size", 16]
    assert "see 000, 002" in refuse(*evaluation, *flags)


def test_samples_at_another_rate_and_episodes_in_folders(tmp_path):
    """Exact copies of every second frame. Read one for one, they would silently score as poor predictions."""
    for episode in range(2):
        write_clip(tmp_path / f"data/day{episode}/camera.gif", numbered_clip(episode, 14), fps=10)
        write_clip(tmp_path / f"made/day{episode}-camera.gif", numbered_clip(episode, 14)[::2], fps=5)
    flags = ["--predict", "--samples", tmp_path / "made", "--data", tmp_path / "data", "--size", 16]
    assert "give --fps 5 " in refuse("eval_dit.py", *flags, "--out", tmp_path / "refused")
    right = evaluate(eval_dit, tmp_path / "right", *flags, "--fps", 5)
    assert right["per_clip"] == [{"name": f"day{episode}-camera", "psnr": 100} for episode in range(2)]
    wrong = evaluate(eval_dit, tmp_path / "wrong", *flags, "--frame-interval", 1, "--horizon", 6)
    page = compare_runs([tmp_path / "right", tmp_path / "wrong"])
    assert f"<th>model.psnr_over.3<td>100<td>{wrong['model']['psnr_over']['3']:.5g}<" in page


def test_the_standard_error_is_the_spread_of_the_gain_between_sets_of_clips():
    rng = np.random.default_rng(0)
    sets = [(mse, mse * rng.uniform(1, 3, 30)) for mse in rng.uniform(0.001, 0.01, (500, 30))]
    gains, errors = np.array([gain_and_error(*each) for each in sets]).T
    assert gains.mean() == pytest.approx(10 * np.log10(2), abs=0.05)
    assert errors.mean() == pytest.approx(gains.std(), rel=0.1)


def test_the_control_never_sees_its_own_clips_future():
    """Black turns to grey 200. Only another such clip tells the control so."""
    given, truths = np.zeros((2, 16, 16, 3), np.uint8), np.full((2, 3, 16, 16, 3), 200, np.uint8)
    assert score_control(given[:1], truths[:1])[:, 0] == pytest.approx((200 / 255) ** 2)
    assert score_control(given, truths)[:, 0] == pytest.approx(0)
