"""--set, --epochs, and Open-Sora's configs, which are read as these and other flags."""

import argparse
import contextlib
import json
import re
import shutil
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from data.cli.flags import fill_from_preset
from data.formats.media import read_frames
from models.presets import dit
from models.runtime.checkpoint import list_checkpoints, read_model, read_state
from models.runtime.console import InputError
from tests.launch import ROOT, lines, logged, refuse, run
from tests.scripts.test_contract import QUIET, assert_same_run, trainer  # noqa: F401

SETTINGS = {
    "train_dit.py": ["model.hidden_size=96", "model.depth=3", "rflow.shift=3"],
    "train_mar.py": ["model.diffloss_d=3", "mask_ratio.low=0.5"],
    "train_pose.py": ["model.channel_mult=1,2", "pose_map.radius=2"],
    "train_vae.py": ["model.width=32"],
}
SMALL = ["--size", 16, "--frames", 2, *QUIET]


@pytest.mark.each_trainer
def test_settings_are_used_stored_and_hold_on_resume(trainer, tmp_path):  # noqa: F811
    settings = [*SETTINGS[trainer.script], "adam.betas=0.5,0.9"]
    run(*trainer.command(tmp_path / "whole", "--steps", 4, "--set", *settings))
    run(*trainer.command(tmp_path / "run", "--steps", 2, "--set", *settings))
    assert "--set" not in run(*trainer.command(tmp_path / "run", "--steps", 4))
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    run(*trainer.command(tmp_path / "adam", "--steps", 4, "--set", *settings[:-1]))
    assert logged(tmp_path / "adam")[0] == logged(tmp_path / "run")[0] != logged(tmp_path / "adam")[3]
    assert logged(tmp_path / "adam") != logged(tmp_path / "run")

    plan = run(*trainer.command(tmp_path / "run", "--steps", 5, "--dry-run"))
    shown = dict(re.findall(r"(?m)^  ([\w.]+)=(.*)", plan))
    for key, _, value in (setting.partition("=") for setting in settings):
        assert eval(shown[key]) == eval(value)
    other = settings[0].partition("=")[0] + "=" + ("1,1" if "," in settings[0] else "64")
    message = refuse(*trainer.command(tmp_path / "run", "--steps", 5, "--set", other))
    assert re.search("another model|of another shape", message)


def test_a_setting_outranks_the_checkpoint(trained, tmp_path):
    flags = ["train_dit.py", "--out", tmp_path, *SMALL, "--init", trained, "--steps", 1]
    assert "spatial_blocks.2" in refuse(*flags, "--set", "model.depth=3")
    run(*flags, "--set", "rflow.sample_method=uniform", "sampling.steps=7", "frozen=t_block,final_layer")
    before, after = read_model(trained), read_model(tmp_path)
    assert (after["config"]["objective"]["sample_method"], after["config"]["sampling"]["steps"]) == ("uniform", 7)
    same = {key.partition(".")[0] for key, x in before["model"].items() if torch.equal(x, after["model"][key])}
    assert {"t_block", "final_layer"} <= same and "x_embedder" not in same
    assert "began with" in refuse(*flags, "--steps", 2, "--set", "frozen=")


@pytest.mark.parametrize(
    "setting, cause",
    [
        ("model.hiden_size=96", "nearest is model.hidden_size"),
        ("model.depth=2.5", "whole number"),
        ("model.depth=True", "whole number"),
        ("model.depth=0", "1 or more"),
        ("model.depth", "KEY=VALUE"),
        ("model.depth=__import__('os').getpid()", "whole number"),
        ("model.patch_size=2,2", "3 values"),
        ("model.hidden_size=100", "multiple"),
        ("model.qk_norm=yes", "True or False"),
        ("rflow.sample_method=logitnormal", "logit-normal or uniform"),
        ("rflow.shift=-1", "not negative"),
        ("rflow.shift=1e999", "a number"),
        ("adam.betas=0.9,1", "below 1"),
        ("frozen=y_embeder", "no y_embeder"),
        ("iddpm.clip=2", "--objective"),
        ("model.in_channels=4", "--vae"),
        ("flags.lr=1", "--lr"),
    ],
)
def test_a_wrong_setting_is_refused(setting, cause):
    with pytest.raises(InputError, match=re.escape(cause)):
        dit.configure(dit.TINY, None, [setting])


@given(st.sampled_from(["model.patch_size", "model.mlp_ratio", "rflow.shift", "adam.betas", "frozen", ""]), st.text())
def test_any_text_gives_a_setting_or_our_error(key, text):
    before = repr(dit.TINY)
    with contextlib.suppress(InputError):
        dit.configure(dit.TINY, None, [f"{key}={text}"])
    assert repr(dit.TINY) == before


@pytest.mark.each_trainer
def test_epochs(trainer, tmp_path):  # noqa: F811
    output = run(*trainer.command(tmp_path, "--epochs", 2))
    steps = int(re.search(r"(\d+) steps? per epoch", output)[1])
    assert logged(tmp_path, "epoch") == [0] * steps + [1] * steps and "epoch 1, smoothed loss" in output
    run(trainer.script, "--resume", tmp_path, "--epochs", 3)
    assert max(list_checkpoints(tmp_path)) == 3 * steps and len(set(logged(tmp_path, "lr")[2:])) == 1
    assert "either" in refuse(*trainer.command(tmp_path, "--epochs", 4, "--steps", 99))


# Open-Sora's configs. These have the keys of its shipped ones, at a toy size.

CONFIG = """
dataset = dict(type="VariableVideoTextDataset", transform_name="resize_crop", image_size=(None, None))
bucket_config = {"16x16": {2: (1.0, 4)}}
model = dict(type="STDiT3-XL/2", from_pretrained=None, enable_flash_attn=True)
vae = dict(type="OpenSoraVAE_V1_2", from_pretrained="/mnt/theirs/vae-pipeline")
scheduler = dict(type="rflow", use_timestep_transform=True)
plugin = make_plugin()
num_workers = 0
epochs = 2
"""
TOY = ["--preset", "tiny", "--vae", "patch", "--val-every", 0, "--sample-every", 0]


@pytest.fixture
def config(tmp_path):
    def write(text=CONFIG):
        (tmp_path / "config.py").write_text(text)
        return tmp_path / "config.py"

    return write


def test_a_config_takes_open_soras_defaults(config, clips, tmp_path):
    out = tmp_path / "run"
    command = ["train_dit.py", config(), "--data-path", clips, "--outputs", out, *TOY]
    output = run(*command, "--flash-attn", "False", "--layernorm-kernel", "False", "--wandb", "False")
    unused = re.search("no effect: (.*)", output)[1].split(", ")
    assert {"plugin", "dataset.transform_name", "model.enable_flash_attn", "flash_attn"} <= set(unused)
    assert "epochs" not in unused and "343,372 parameters, 343,372 trained" in output
    assert logged(out, "lr") == [1e-4] * 4 and logged(out, "epoch") == [0, 0, 1, 1]
    saved = read_state(list_checkpoints(out)[4])["flags"]
    assert [saved[name] for name in ("seed", "grad_clip", "ema_decay", "masks")] == [1024, 0, 0.9999, ""]
    assert read_model(out)["config"]["objective"]["sample_method"] == "uniform"

    run("train_dit.py", "--resume", out, "--epochs", 3)
    config(CONFIG + "epochs = 4")
    run("train_dit.py", command[1], "--data-path", clips, *TOY, "--load", out)
    assert logged(out, "lr") == [1e-4] * 8

    shutil.copy(out / "model.pt", tmp_path)
    frozen = config(CONFIG.replace("enable_flash_attn", "freeze_y_embedder") + "grad_checkpoint = True")
    output = run("train_dit.py", frozen, "--out", tmp_path / "b", *TOY, "--load", tmp_path / "model.pt", "--dry-run")
    assert "without their optimiser state" in output and "335,052 trained" in output and "--grad-checkpoint" in output


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("", "", "--vae hpcai-tech/OpenSora-VAE-v1.2"),
        ("epochs", "load_video_features", "--cache"),
        ('"STDiT3-XL/2", from_pretrained=None', '"PixArt-XL/2", from_pretrained="a.pth"', "weights of PixArt"),
    ],
)
def test_a_config_that_cannot_be_honoured(config, tmp_path, old, new, cause):
    assert cause in refuse("train_dit.py", config(CONFIG.replace(old, new)), "--out", tmp_path / "run")


def test_another_model_in_a_config_is_named(config, tmp_path):
    text = CONFIG.replace("STDiT3", "STDiT2").replace('"rflow"', '"iddpm"')
    output = run("train_dit.py", config(text), "--out", tmp_path / "run", *TOY, "--dry-run")
    assert "STDiT2-XL/2, and STDiT3 takes its place" in output and "iddpm.schedule" in output


def test_a_sampling_config(config, trained, tmp_path):
    text = f"""
image_size = (20, 34)
num_frames = 2
prompt = ["a red circle", "a blue square"]
model = dict(type="STDiT3-XL/2", from_pretrained={str(trained)!r})
scheduler = dict(type="rflow")
"""
    out = tmp_path / "made"
    run("sample.py", config(text), "--save-dir", out, "--num-sample", 2, "--sample-name", "try")
    records = lines(out / "samples.jsonl")
    assert [record["file"] for record in records] == [f"000{index}-try.gif" for index in range(4)]
    assert [record["prompt"] for record in records] == ["a red circle"] * 2 + ["a blue square"] * 2
    assert len({path.read_bytes() for path in out.glob("*.gif")}) == 4
    assert read_frames(out / "0000-try.gif").shape == (2, 16, 32, 3)
    run("sample.py", config(text), "--save-dir", tmp_path / "b", "--image-size", 8, 24, "--prompt", "mine")
    assert [read_frames(path).shape for path in tmp_path.glob("b/*.gif")] == [(2, 8, 24, 3)]


def test_a_search_config(config, tmp_path):
    text = CONFIG.replace("(1.0, 4)}", "(1.0, (1, 3)), 1: (1.0, (1, 3))}")
    text += 'base = ("16x16", "1")\nbase_step_time = 99\ndtype = "bf16"\nmask_ratios = {"random": 0.5}'
    output = run("bench_buckets.py", config(text), *TOY[:4], "-o", tmp_path / "found.json", "--active-steps", 1)
    assert "in bf16" in output and "--masks=random=0.5" in output and "--step-time=99" in output
    assert output.index("16x16, 1 frame") < output.index("16x16, 2 frames")


def test_flags_from_repeats_a_run_from_its_own_copy_of_the_script(clips, tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    flags = ["--data", clips, "--size", 16, "--frames", 2, "--epochs", 1, "--seed", 3, "--lr", 0.01, *QUIET]
    run("train_dit.py", "--out", first, *flags, "--set", "model.depth=1", "rflow.shift=2")
    launch = json.loads((first / "launches/step-0/launch.json").read_text())
    head = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    assert launch["command"].endswith("--set model.depth=1 rflow.shift=2") and launch["torch"] == torch.__version__
    assert launch["commit"] == (head or None)
    assert (first / "launches/step-0/changes.diff").exists() == bool(launch["dirty"])
    run(first / "launches/step-0/train_dit.py", "--flags-from", first, "--out", again)
    assert_same_run(first, again)

    run("train_dit.py", "--flags-from", first, "--out", tmp_path / "other", "--batch-size", 4, "--set", "rflow.shift=5")
    config = read_model(tmp_path / "other")["config"]
    assert (config["model"]["depth"], config["objective"]["shift"]) == (1, 5)
    assert len(logged(tmp_path / "other")) < len(logged(first))
    assert "--out of its own" in refuse("train_dit.py", "--flags-from", first, "--out", first)
    assert "another script" in refuse("train_vae.py", "--flags-from", first, "--out", tmp_path / "vae")


def test_the_loss_at_fixed_timesteps_does_not_depend_on_the_recipe(trained, tmp_path):
    flags = ["--init", trained, "--size", 16, "--frames", 2, "--steps", 1, "--lr", 0, "--sample-every", 0]
    recipe = ["rflow.shift=0.3", "rflow.sample_method=uniform", "rflow.loss_power=0.5"]
    run("train_dit.py", "--out", tmp_path / "a", *flags)
    run("train_dit.py", "--out", tmp_path / "b", *flags, "--set", *recipe)
    [a], [b] = (lines(tmp_path / name / "metrics.jsonl") for name in "ab")
    levels = [f"val_loss_t{t}" for t in (100, 300, 500, 700, 900)]
    assert a["val_loss"] != b["val_loss"] and [a[key] for key in levels] == [b[key] for key in levels]
    assert len({a[key] for key in levels}) == 5
    assert a["val_loss_fixed"] == pytest.approx(sum(a[key] for key in levels) / 5)


def test_frame_masks_need_patches_of_one_frame(tmp_path):
    flags = ["--set", "model.patch_size=2,1,1", "--masks", "image_head=0.5"]
    assert "model.patch_size of one frame" in refuse("train_dit.py", "--out", tmp_path, *flags)


@pytest.mark.parametrize(("typed", "cores", "expected"), [(None, 2, 2), (None, 64, 8), (6, 2, 6)])
def test_a_preset_starts_no_more_workers_than_there_are_cores(monkeypatch, typed, cores, expected):
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    args = argparse.Namespace(workers=typed, steps=None, epochs=None)
    fill_from_preset(args, {"workers": 8})
    assert args.workers == expected
