"""eval_dit.py: what its distances tell apart, its nearest windows and losses, and its mistakes."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from data import shapes
from data.formats.media import probe, read_frames, read_window
from data.formats.writer import write_clip
from models.metrics import energy_distance
from tests.footage import gif_folder
from tests.launch import REAL, refuse, run, without

DISTANCES = ("frame_distance", "motion_distance")
FEW = ["--max-files", 3, "--num-sample", 2, "--steps", 2]


def evaluate(out, *flags, **options):
    run("eval_dit.py", "--out", out, *flags, **options)
    return json.loads((out / "metrics.json").read_text())


def write_clips(folder, clips):
    """As folders of PNG frames, which lose nothing."""
    for index, clip in enumerate(clips):
        write_clip(folder / f"clip{index:02}", clip, 10)
    return folder


def blurred(clip, rng):
    return np.stack([Image.fromarray(frame).filter(ImageFilter.GaussianBlur(len(frame) / 32)) for frame in clip])


# Each way to spoil a clip, and the distance that must show it.
DAMAGE = {
    "blurred": (blurred, "frame_distance"),
    "frozen": (lambda clip, rng: clip[:1].repeat(len(clip), 0), "motion_distance"),
    "shuffled": (lambda clip, rng: rng.permutation(clip), "motion_distance"),
}


def score_damage(folder, clips, *flags):
    """The results for the clips as they are, under "true", and after each kind of damage."""
    rng = np.random.default_rng(0)
    sets = {"true": clips} | {name: [spoil(clip, rng) for clip in clips] for name, (spoil, _) in DAMAGE.items()}
    flags = [*flags, "--frame-folders"]
    return {
        name: evaluate(folder / f"eval-{name}", "--samples", write_clips(folder / name, each), *flags)
        for name, each in sets.items()
    }


def assert_wide_margins(results, factor):
    for name, (_, key) in DAMAGE.items():
        noise = max(abs(results["true"][key]), abs(results["true"][f"true_{key}"]))
        assert results[name][key] > factor * noise > 0, (name, results[name][key], noise)


@pytest.fixture(scope="module")
def long_files(tmp_path_factory):
    """Two pans of 40 frames over random textures, and the folder that holds them."""
    rng = np.random.default_rng(0)
    textures = rng.integers(0, 255, (2, 4, 14, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    clips = [np.stack([texture[:, k : k + 16] for k in range(40)]) for texture in textures]
    return clips, write_clips(tmp_path_factory.mktemp("long"), clips)


@pytest.mark.slow
def test_true_shapes_beat_blurred_frozen_and_shuffled_ones(tmp_path):
    rng = np.random.default_rng(1)
    clips = [shapes.draw_clip(shapes.COLOURS[colour], *rest, (8, 32, 32), rng) for colour, *rest in shapes.KINDS]
    results = score_damage(tmp_path, clips, "--max-files", 32)
    assert_wide_margins(results, factor=8)
    assert results["shuffled"]["frame_distance"] == pytest.approx(results["true"]["frame_distance"])
    assert results["frozen"]["motion_cosine"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(not REAL.exists(), reason="needs real footage")
def test_real_footage_beats_blurred_frozen_and_shuffled_footage(tmp_path):
    """The samples are eight windows from random places in each file. The files are decoded only once."""
    rng = np.random.default_rng(0)
    probes = {path: probe(path) for path in sorted(REAL.iterdir()) if path.suffix != ".md"}
    files = [read_window(path, info, range(info.frames), (64, 64)) for path, info in probes.items()]
    windows = [frames[k : k + 15 : 2] for frames in files for k in rng.integers(len(frames) - 14, size=8)]
    flags = ["--data", write_clips(tmp_path / "data", files), "--size", 64, "--frame-interval", 2]
    results = score_damage(tmp_path, windows, *flags)
    assert_wide_margins(results, factor=10)
    assert results["true"]["psnr"] == 100 and results["true"]["control_psnr"] == pytest.approx(24.6, abs=0.1)


@pytest.mark.slow
def test_the_distances_and_the_loss_fall_as_a_model_trains(tmp_path):
    flags = ["--size", 16, "--frames", 4, "--warmup-steps", 10, "--sample-every", 0, "--val-every", 0, "--workers", 0]
    run("train_dit.py", "--out", tmp_path / "run", *flags, "--steps", 10)
    early = evaluate(tmp_path / "eval-early", "--ckpt", tmp_path / "run", "--max-files", 32, "--steps", 8)
    run("train_dit.py", "--out", tmp_path / "run", *flags, "--steps", 300)
    late = evaluate(tmp_path / "eval-late", "--ckpt", tmp_path / "run", "--max-files", 32, "--steps", 8)
    for key in (*DISTANCES, "val_loss_fixed"):
        assert late[key] < 0.7 * early[key], (key, early[key], late[key])


@pytest.mark.parametrize("groups", [1, 4])
def test_the_energy_distance_is_unbiased_on_few_clips(groups):
    """Groups have different means, as the clips of different captions do."""
    generator = torch.Generator().manual_seed(0)
    means = 3 * torch.randn(groups, 1, 8, generator=generator, dtype=torch.float64)

    def draw(count):
        features = means + torch.randn(groups, count, 8, generator=generator)
        return [[{"frame": clip} for clip in group] for group in features]

    assert np.mean([energy_distance(draw(3), draw(5), "frame") for _ in range(500)]) == pytest.approx(0, abs=0.02)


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


def test_the_files_that_score_below_their_control_are_named(long_files, tmp_path):
    clips, data = long_files
    noisy = (clips[0][:4] + np.random.default_rng(0).normal(0, 300, clips[0][:4].shape)).clip(0, 255)
    samples = write_clips(tmp_path / "samples", [noisy.astype(np.uint8), clips[1][:4]])
    flags = ["--samples", samples, "--data", data, "--frame-folders", "--size", 16, "--frames", 4]
    assert "below their control: clip00\n" in run("eval_dit.py", *flags, "--out", tmp_path / "eval")


def test_true_windows_come_from_the_whole_of_a_long_file(tmp_path):
    """The file is dark and then light, so samples of its start alone are far from it."""
    clip = np.random.default_rng(0).integers(0, 60, (60, 8, 8, 3), np.uint8)
    clip[30:] += 190
    flags = ["--data", write_clips(tmp_path / "data", [clip]), "--frame-folders", "--size", 8, "--frames", 2]
    distances = []
    for name, starts in (("start", range(12)), ("whole", range(0, 60, 5))):
        samples = write_clips(tmp_path / name, [clip[k : k + 2] for k in starts])
        distances.append(evaluate(tmp_path / "eval", *flags, "--samples", samples, "--windows", 12)["frame_distance"])
    assert distances[0] > 0.1 > abs(distances[1])


@pytest.mark.slow
def test_a_run_is_scored_as_it_trained_and_alike_on_any_number_of_ranks(tmp_path):
    data = gif_folder(tmp_path / "data", clips=2, stills=1, frames=8)
    flags = ["--size", 16, "--frames", 3, "--frame-interval", 2, "--batch-size", 2, "--workers", 0]
    run("train_dit.py", "--data", data, "--out", tmp_path / "run", *flags, "--steps", 2, "--sample-every", 0)
    flags = ["--ckpt", tmp_path / "run/checkpoints/step-2", "--data", data, "--steps", 2, "--batch-size", 5]
    one = evaluate(tmp_path / "eval", *flags)
    assert evaluate(tmp_path / "eval", *flags, ranks=3) == one
    assert (one["size"], one["frames"], one["frame_interval"], one["clips"]) == ("16x16", 3, 2, 16)
    assert [match["caption"] for match in one["per_clip"]] == ["number 0"] * 8 + ["card number 1"] * 8
    assert [file["clips"] for file in one["per_file"]] == [8, 8]
    losses = [one[f"val_loss_t{t}"] for t in (100, 300, 500, 700, 900)]
    assert len(set(losses)) == 5 and one["val_loss_fixed"] == pytest.approx(np.mean(losses))

    other_seed = evaluate(tmp_path / "eval", *flags, "--seed", 1, "--num-sample", 2)
    assert other_seed["val_loss_fixed"] == one["val_loss_fixed"]
    assert other_seed["per_clip"][0]["psnr"] != one["per_clip"][0]["psnr"]
    assert len(list((tmp_path / "eval/samples").iterdir())) == 4  # the earlier ones are gone

    made = shutil.copytree(tmp_path / "eval/samples", tmp_path / "made")
    flags = ["--samples", made, "--data", data, "--size", 16, "--frames", 3]
    assert evaluate(tmp_path / "eval", *flags) == evaluate(tmp_path / "eval", *flags, ranks=3)


def test_the_samples_are_those_of_sample_py(trained, tmp_path):
    evaluate(tmp_path / "eval", "--ckpt", trained, *FEW)
    run("sample.py", "--ckpt", trained, "--out", tmp_path / "made", "--prompt", shapes.CAPTIONS[0], "--steps", 2)
    [made] = (tmp_path / "made").glob("*.gif")
    difference = read_frames(made).astype(int) - read_frames(tmp_path / "eval/samples" / made.name)
    assert np.abs(difference).mean() < 1


def test_stills_have_no_motion_distance_and_one_sample_has_no_distance(clips, tmp_path):
    stills = evaluate(tmp_path / "eval", "--samples", clips, "--data", clips, "--frames", 1)
    assert abs(stills["frame_distance"]) < 0.2 and stills["motion_distance"] is None
    one = evaluate(tmp_path / "eval", "--samples", gif_folder(tmp_path / "one", 1), "--data", clips, "--frames", 2)
    assert one["frame_distance"] is None and one["psnr"] == 100


@pytest.mark.slow
def test_pretrained_features(long_files, tmp_path):
    """A small DINOv2 with random weights stands in for the released one."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=28)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "dino")
    clips, data = long_files
    frozen = write_clips(tmp_path / "frozen", [clip[[k] * 3] for clip in clips for k in range(0, 36, 6)])
    flags = ["--samples", frozen, "--data", data, "--frame-folders", "--size", 16, "--frames", 3, "--windows", 16]
    results = evaluate(tmp_path / "eval", *flags, "--features", tmp_path / "dino")
    assert results["motion_distance"] > 10 * abs(results["true_motion_distance"])
    assert results["motion_distance"] != evaluate(tmp_path / "eval", *flags)["motion_distance"]


def test_mistakes(trained, clips, tmp_path):
    def message(*flags, **options):
        return refuse("eval_dit.py", "--out", tmp_path / "eval", *flags, **options)

    assert "either --ckpt" in message()
    assert "need --ckpt" in message("--samples", clips, "--steps", 2)
    assert "at least 8" in message("--ckpt", trained, "--size", 4)
    assert "too short" in message("--samples", gif_folder(tmp_path / "short", 2, frames=3), ranks=2)
    assert "--samples has stills" in message("--samples", gif_folder(tmp_path / "stills", 0, stills=2))
    assert "pretrained" in message("--samples", clips, "--features", "a/b", before=without("transformers"))
    kept = gif_folder(tmp_path / "eval/samples", 2, frames=8)
    assert "give another --out" in message("--samples", kept) and len(list(kept.glob("*.gif"))) == 2
