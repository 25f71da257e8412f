"""--set, --epochs, and Open-Sora's configs, which are read as these and other flags."""

import json
import re
import shutil
import subprocess

import pytest
import torch

from models.runtime.checkpoint import list_checkpoints, read_model, read_state
from tests.footage import read_frames
from tests.launch import ROOT, lines, logged, refuse, run
from tests.runs import QUIET, assert_same_run

SETTINGS = {
    "train_dit.py": ["model.hidden_size=96", "model.depth=3", "rflow.shift=3"],
    "train_mar.py": ["model.diffloss_d=3", "mask_ratio.low=0.5"],
    "train_pose.py": ["model.channel_mult=1,2", "pose_map.radius=2"],
    "train_vae.py": ["model.width=32"],
}
SMALL = ["--size", 16, "--frames", 2, *QUIET]


def test_settings_are_used_stored_and_hold_on_resume(trainer, tmp_path):
    settings = [*SETTINGS[trainer.script], "adam.betas=0.5,0.9"]
    run(*trainer.command(tmp_path / "whole", "--steps", 4, "--save-every", 2, "--set", *settings))
    shutil.rmtree(shutil.copytree(tmp_path / "whole", tmp_path / "run") / "checkpoints/step-4")
    assert "--set" not in run(*trainer.command(tmp_path / "run"))
    assert_same_run(tmp_path / "whole", tmp_path / "run")

    plan = run(*trainer.command(tmp_path / "run", "--steps", 5, "--dry-run"))
    shown = dict(re.findall(r"(?m)^  ([\w.]+)=(.*)", plan))
    for key, _, value in (setting.partition("=") for setting in settings):
        assert eval(shown[key]) == eval(value)
    other = settings[0].partition("=")[0] + "=" + ("1,1" if "," in settings[0] else "64")
    message = refuse(*trainer.command(tmp_path / "run", "--steps", 5, "--set", other))
    assert "another model" in message


def test_a_setting_outranks_the_checkpoint(trained, tmp_path):
    flags = ["train_dit.py", "--out", tmp_path, *SMALL, "--init", trained, "--steps", 1]
    assert "which have 2" in refuse(*flags, "--set", "model.depth=3")
    run(*flags, "--set", "rflow.sample_method=uniform", "sampling.steps=7", "frozen=t_block,final_layer")
    before, after = read_model(trained), read_model(tmp_path)
    assert (after["config"]["rflow"]["sample_method"], after["config"]["sampling"]["steps"]) == ("uniform", 7)
    same = {key.partition(".")[0] for key, x in before["model"].items() if torch.equal(x, after["model"][key])}
    assert {"t_block", "final_layer"} <= same and "x_embedder" not in same
    for frozen in ("", "t_block,final_layer,x_embedder"):
        assert "began with" in refuse(*flags, "--steps", 2, "--set", f"frozen={frozen}")


def test_epochs(trainer, tmp_path):
    output = run(*trainer.command(tmp_path, "--epochs", 2))
    steps = int(re.search(r"(\d+) steps? per epoch", output)[1])
    assert logged(tmp_path, "epoch") == [0] * steps + [1] * steps and "epoch 1, smoothed loss" in output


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
    assert read_model(out)["config"]["rflow"]["sample_method"] == "uniform"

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
    assert (config["model"]["depth"], config["rflow"]["shift"]) == (1, 5)
    assert len(logged(tmp_path / "other")) < len(logged(first))
    assert "--out of its own" in refuse("train_dit.py", "--flags-from", first, "--out", first)
    assert "another script" in refuse("train_vae.py", "--flags-from", first, "--out", tmp_path / "vae")


def test_the_loss_at_fixed_timesteps_does_not_depend_on_the_recipe(trained, tmp_path):
    flags = ["--init", trained, "--size", 16, "--frames", 2, "--steps", 1, "--lr", 0, "--sample-every", 0]
    recipe = ["rflow.shift=0.3", "rflow.sample_method=uniform", "rflow.loss_power=0.5"]
    run("train_dit.py", "--out", tmp_path / "a", *flags)
    run("train_dit.py", "--out", tmp_path / "b", *flags, "--set", *recipe)
    [_, a], [_, b] = (lines(tmp_path / name / "metrics.jsonl") for name in "ab")
    levels = [f"val_loss_t{t}" for t in (100, 300, 500, 700, 900)]
    assert a["val_loss"] != b["val_loss"] and [a[key] for key in levels] == [b[key] for key in levels]
    assert len({a[key] for key in levels}) == 5
    assert a["val_loss_fixed"] == pytest.approx(sum(a[key] for key in levels) / 5)
