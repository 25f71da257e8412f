"""Fine-tuning and sampling Wan 2.2 through the scripts, against diffusers' pipelines on made-up weights."""

import functools
import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from data.formats.writer import write_clip
from models.presets.dit import read_dit
from models.runtime.checkpoint import read_model, read_shards
from models.text_to_video import TextToVideo
from tests import wan22_files
from tests.calls import call, refused
from tests.footage import card
from tests.launch import Job, lines, logged, refuse, run
from tests.reference import error
from tests.runs import KILL, QUIET, assert_same_run, at_steps
from tests.wan22_files import assert_diffusers_agrees, our_frames, pipeline, scaled_fp8, their_frames
from tests.wan_files import assert_same_frames

TRAIN = ["--size", "32x64", "--frames", 5, "--workers", 0, *QUIET]
LORA = ["--lora-rank", 2, "--lr", 0.03]
WATCHED = ["--val-every", 4, "--sample-every", 4, "--set", "sampling.steps=6"]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return functools.cache(lambda model: wan22_files.write_layouts(model, tmp_path_factory.mktemp(model)))


@pytest.mark.parametrize("model, image", [("5b", False), ("5b", True), ("t2v", False), ("i2v", True)])
def test_sampling_gives_the_pipelines_frames_from_each_layout(layouts, model, image, tmp_path):
    expected = their_frames(pipeline(model, image), model)
    for layout, flags in layouts(model).items():
        offload = ["--offload"] if layout == "original" else []
        assert_same_frames(our_frames(tmp_path, *flags, *offload, image=image), expected)


@pytest.mark.parametrize("model", ["5b", "i2v"])
def test_a_loop_continues_from_the_last_frame(layouts, model, tmp_path):
    ours = our_frames(tmp_path, *layouts(model)["diffusers"], "--loop", 2, image=True)
    expected = their_frames(pipeline(model, image=True), model, ours[8].astype(np.uint8), loop=1)
    assert len(ours) == 17 and np.abs(ours[9:] - expected[1:]).mean() < 0.25 * np.abs(ours[1:9] - expected[1:]).mean()


def test_one_guidance_serves_both_experts_unless_the_second_is_given(layouts, tmp_path):
    base, theirs = layouts("t2v")["diffusers"], pipeline("t2v")
    assert_same_frames(our_frames(tmp_path, *base, "--guidance", 2), their_frames(theirs, "t2v", guidance_scale=2))
    ours = our_frames(tmp_path, *base, "--low-noise-guidance", 1.5)
    assert_same_frames(ours, their_frames(theirs, "t2v", guidance_scale=4, guidance_scale_2=1.5))


def test_one_expert_is_on_the_device_at_a_time_and_neither_beside_the_vae(layouts):
    pipe = TextToVideo.load(read_dit(str(*layouts("t2v")["original"])), torch.device("cpu"))
    present = []

    def note(*_):
        present.append([name for name, [host] in pipe.experts.hosts.items() if host.loaded])

    for module in (*pipe.experts.networks.values(), pipe.vae.conv2):
        module.register_forward_hook(note)
    next(pipe.generate(["a"], range(1), 0, pipe.config.sampling_with({"size": 16, "frames": 1})))
    assert present == [["high"]] * 26 + [["low"]] * 14 + [[]]


def test_5b_trains_both_uses_and_diffusers_loads_its_adapter(layouts, clips, tmp_path):
    [base], out = layouts("5b")["diffusers"], tmp_path / "run"
    flags = ["--init", base, "--data", clips, *TRAIN, *LORA, *WATCHED, "--cache", tmp_path / "cache", "--steps", 4]
    output = run("train_dit.py", *flags, "--fps", 10, "--out", out, ranks=2)
    state = json.loads((out / "checkpoints/step-4/state.json").read_text())
    assert state["flags"]["masks"] == "image_head=0.5" and state["config"]["rflow"]["shift"] == 5
    assert "warning" not in output and len(list(out.glob("samples/step-4/*predicted*"))) == 1
    assert_diffusers_agrees("5b", {None: out}, base, tmp_path)


@pytest.fixture(scope="module")
def experts(layouts, clips, tmp_path_factory):
    """The flags and the folder of each expert's run on two ranks. The low one's is offloaded."""

    @functools.cache
    def train(model, expert):
        folder = tmp_path_factory.mktemp("expert")
        flags = ["--init", *layouts(model)["diffusers"], "--expert", expert, "--data", clips, *TRAIN, *LORA, *WATCHED]
        flags += ["--fps", 10, "--steps", 4, "--save-every", 2]
        flags += ["--offload", "--cache", folder / "cache"] if expert == "low" else []
        output = run("train_dit.py", *flags, "--out", folder / "run", ranks=2)
        assert "warning" not in output and list(folder.glob("run/samples/step-4/*.gif"))
        return flags, folder / "run", output

    return train


@pytest.mark.parametrize("model", ["t2v", "i2v"])
def test_diffusers_loads_each_adapter_into_its_expert(layouts, experts, model, tmp_path):
    runs = {expert: experts(model, expert)[1] for expert in ("low", "high")}
    expected = assert_diffusers_agrees(model, runs, *layouts(model)["diffusers"], tmp_path)
    for joined in (["--lora", runs["low"]], ["--other-expert", runs["low"]]):
        assert_same_frames(our_frames(tmp_path, runs["high"], *joined, image=model == "i2v"), expected)
    with safe_open(runs["low"] / "checkpoints/step-2/lora_low_noise.safetensors", "pt") as file:
        assert file.metadata()["expert"] == "low"
    assert logged(runs["high"], "val_loss_fixed") == logged(runs["high"], "val_loss_t900")
    assert not logged(runs["low"], "val_loss_t900")
    _, _, *flags = shlex.split(experts(model, "low")[2].splitlines()[-1].removeprefix("Try it: "))
    assert "the samples are in" in call("sample.py", *flags, "--out", tmp_path / "tried")


def test_an_adapter_that_names_no_expert_is_not_guessed(layouts, experts, tmp_path):
    out, base = experts("t2v", "low")[1], layouts("t2v")["original"]
    tensors, expected = load_file(out / "lora_low_noise.safetensors"), our_frames(tmp_path, out)
    for name in ("low_poly", "cat_LowNoise"):
        save_file(tensors, tmp_path / f"{name}.safetensors")
    unnamed = tmp_path / "low_poly.safetensors"
    assert "names no expert" in refused("sample.py", "--ckpt", *base, "--prompt", "a", "--lora", unnamed)
    for adapter in (f"low={unnamed}", tmp_path / "cat_LowNoise.safetensors"):
        assert_same_frames(our_frames(tmp_path, *base, "--lora", adapter), expected)


def test_a_killed_offloaded_run_resumes_exactly_and_equals_one_without(experts, tmp_path):
    flags, whole, _ = experts("i2v", "low")
    assert Job("train_dit.py", *flags, "--out", tmp_path / "a", ranks=2, before=at_steps([4], KILL)).wait() == -9
    assert "resuming from step 2" in run("train_dit.py", *flags, "--out", tmp_path / "a", ranks=2)
    assert_same_run(tmp_path / "a", whole)
    run("train_dit.py", *flags, "--no-offload", "--out", tmp_path / "b", ranks=2)
    assert_same_run(tmp_path / "b", whole)
    assert "is the low-noise expert" in refuse("train_dit.py", "--resume", whole, "--expert", "high")


def test_an_image_models_cache_gives_its_live_loss_and_stills_are_skipped(layouts, clips, tmp_path):
    flags = ["--init", *layouts("i2v")["single"], *TRAIN, *LORA, "--steps", 2, "--frames", 9, "--fps", 10]
    data = tmp_path / "data"
    data.mkdir()
    shutil.copy(next(clips.glob("*.png")), data)
    write_clip(data / "a.gif", np.stack([card(k, 32, 64) for k in range(9)]), 10)
    run("train_dit.py", *flags, "--data", data, "--out", tmp_path / "live")
    run("train_dit.py", *flags, "--data", data, "--out", tmp_path / "cached", "--cache", tmp_path / "cache")
    assert logged(tmp_path / "cached") == pytest.approx(logged(tmp_path / "live"), rel=1e-4)
    assert sorted(record["status"] for record in lines(tmp_path / "live/data.jsonl")) == ["skipped", "used"]


def test_sequence_parallelism_gives_one_processs_gradients_with_a_conditioning_frame(layouts, clips, tmp_path):
    """Each of 3 ranks has 3 of the 2 x 4 tokens, so a shard cuts across the frames, and the last is padded."""
    flags = ["--init", *layouts("5b")["original"], "--data", clips, *TRAIN, "--size", 64, "--fps", 10, "--steps", 2]
    flags += ["--masks", "image_head=1", "--lr", 0.003]
    run("train_dit.py", *flags, "--out", tmp_path / "one")
    run("train_dit.py", *flags, "--out", tmp_path / "three", "--sp-size", 3, "--offload", ranks=3)
    ours, expected = (read_shards(tmp_path / name / "checkpoints/step-2") for name in ("three", "one"))
    assert error(*(torch.cat([s[name]["exp_avg"].flatten() for name in expected]) for s in (ours, expected))) < 1e-3


def quantised(layouts, folder, form):
    """The flags of a copy of the single files in scaled fp8, and of one that holds their values in float32."""
    first, *encoders = layouts("t2v")["single"]
    for name in ("fp8", "values"):
        shutil.copytree(first.parent, folder / name)
    for file in [*first.parent.glob("wan2.2*"), encoders[-1]]:
        stored, header, values = scaled_fp8(load_file(file), form)
        save_file(stored, folder / "fp8" / file.name, header)
        save_file(values, folder / "values" / file.name)
    return [
        [folder / name / first.name, *encoders[:-1], folder / name / encoders[-1].name] for name in ("fp8", "values")
    ]


@pytest.mark.parametrize("form", ["old", "tensors", "header"])
def test_scaled_fp8_gives_the_frames_of_its_values(layouts, form, tmp_path):
    fp8, values = quantised(layouts, tmp_path, form)
    expected = our_frames(tmp_path, *values)
    for offload in ([], ["--offload"]):
        assert_same_frames(our_frames(tmp_path, *fp8, *offload), expected)


def test_training_on_scaled_fp8(layouts, clips, tmp_path):
    fp8, values = quantised(layouts, tmp_path, "old")
    flags = ["--data", clips, *TRAIN, "--steps", 2]
    for name, how in {"lora": [*LORA, "--offload"], "whole": []}.items():
        run("train_dit.py", "--init", *fp8, *flags, *how, "--out", tmp_path / name)
        run("train_dit.py", "--init", *values, *flags, *how, "--out", tmp_path / f"{name}-values")
        assert logged(tmp_path / name) == pytest.approx(logged(tmp_path / f"{name}-values"), rel=1e-5)
    assert all(".lora_" in key for key in read_model(tmp_path / "lora")["model"])

    pipe = TextToVideo.load(read_dit(str(tmp_path / "lora")), torch.device("cpu"), offload=True)
    matrices = [matrix for host in pipe.hosts for block in host.matrices.values() for matrix in block]
    assert len(matrices) == 2 * 2 * 10 and {matrix.stored.dtype for matrix in matrices} == {torch.float8_e4m3fn}
    for name in ("lora", "lora-values"):
        call("data/cli/export.py", tmp_path / name, tmp_path / f"{name}.safetensors")
    exported, expected = (load_file(tmp_path / f"{name}.safetensors") for name in ("lora", "lora-values"))
    torch.testing.assert_close(exported, expected, atol=1e-3, rtol=0)


def test_lone_files_need_their_flags(layouts, tmp_path):
    high, *encoders = layouts("i2v")["single"]
    shutil.copy(high.with_name("config.json"), tmp_path)
    first, second = (
        shutil.copy(file, tmp_path / f"{k}.safetensors") for k, file in enumerate(sorted(high.parent.glob("wan*")))
    )
    asked = ["--image", tmp_path / "first.png", *encoders]
    ours = our_frames(tmp_path, second, *encoders, "--expert", "low", "--other-expert", first, image=True)
    assert_same_frames(ours, their_frames(pipeline("i2v"), "i2v"))
    assert "--expert high or low" in refused("sample.py", "--ckpt", first, *asked)
    assert "give it as --other-expert" in refused("sample.py", "--ckpt", first, "--expert", "high", *asked)
    for wrong in (["--other-expert", high], ["--expert", "low"]):
        assert "is the high-noise expert" in refused("sample.py", "--ckpt", high, *wrong, *asked)
    text_model = layouts("t2v")["original"]
    assert "of another model" in refused("sample.py", "--ckpt", high, "--other-expert", *text_model, *asked)


@pytest.mark.parametrize(
    "script, model, flags, cause",
    [
        ("train_dit.py", "t2v", [], "give --expert high"),
        ("train_dit.py", "5b", ["--expert", "low"], "is a whole model"),
        ("train_dit.py", "5b", ["--size", "48x64"], "the nearest are 32x64 and 64x64"),
        ("train_dit.py", "i2v", ["--expert", "low", "--masks", "image_head=1"], "no conditioning frames"),
        ("train_dit.py", "i2v", ["--expert", "low", "--frames", 1], "needs more than one"),
        ("sample.py", "i2v", ["--prompt", "a"], "give --image"),
        ("sample.py", "t2v", ["--prompt", "a", "--loop", 2], "no conditioning frames"),
        ("sample.py", "5b", ["--prompt", "a", "--low-noise-guidance", 2], "two experts"),
    ],
)
def test_mistakes(layouts, script, model, flags, cause, tmp_path):
    weights = ["--ckpt" if script == "sample.py" else "--init", *layouts(model)["diffusers"]]
    assert cause in refused(script, *weights, "--out", tmp_path, *flags)


def test_evaluation_and_the_bucket_search(layouts, experts, clips, tmp_path):
    """Each timestep's loss is its own expert's, whichever of them --ckpt is."""
    flags = ["--data", clips, "--size", "32x64", "--frames", 5, "--fps", 10]
    flags += ["--steps", 2, "--max-files", 2, "--windows", 2]
    for expert in ("high", "low"):
        ckpt = ["--ckpt", *layouts("t2v")["diffusers"], "--expert", expert]
        call("eval_dit.py", *ckpt, *flags, "--num-sample", 1, "--out", tmp_path / expert)
    high, low = (json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("high", "low"))
    assert all(high[key] == low[key] for key in ("val_loss_t100", "val_loss_t900", "psnr"))
    assert high["other_expert_fingerprint"] == low["fingerprint"] != high["fingerprint"]
    predict = ["--ckpt", experts("i2v", "low")[1], "--predict", "--max-files", 2, "--offload"]
    assert "2 clips. Report" in call("eval_dit.py", *predict, "--out", tmp_path / "predicted")
    (tmp_path / "buckets.json").write_text('{"16x32": {"5": [1.0, [1, 2]]}}')
    model = ["--init", *layouts("i2v")["diffusers"], "--expert", "low", "--lora-rank", 2, "--offload", "--cache"]
    run("bench_buckets.py", tmp_path / "buckets.json", "-o", tmp_path / "found.json", *model, "--active-steps", 1)
