"""Fine-tuning and sampling Wan through the scripts, against diffusers' pipeline on made-up weights."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from data.formats.writer import write_clip
from models.runtime.checkpoint import read_model, read_shards
from tests import wan_files
from tests.calls import call, refused
from tests.footage import card, read_frames, write_video
from tests.launch import Job, lines, logged, refuse, run, without
from tests.reference import error
from tests.runs import KILL, QUIET, assert_same_run, at_steps, on_call
from tests.wan_files import assert_diffusers_agrees, assert_same_frames, our_frames, their_frames

TRAIN = ["--size", "16x32", "--frames", 5, "--workers", 0, *QUIET]
LORA = ["--lora-rank", 2, "--lr", 0.02]


@pytest.fixture(scope="module")
def theirs():
    return wan_files.pipeline()


@pytest.fixture(scope="module")
def layouts(theirs, tmp_path_factory):
    return wan_files.write_layouts(theirs, tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def adapted(layouts, clips, tmp_path_factory):
    """The flags and the folder of a LoRA run on two ranks, with a cache, validation and previews."""
    folder = tmp_path_factory.mktemp("adapted")
    flags = ["--init", *layouts["diffusers"], "--data", clips, *TRAIN, *LORA, "--cache", folder / "cache"]
    flags += ["--steps", 4, "--save-every", 2, "--val-every", 4, "--sample-every", 4, "--set", "sampling.steps=2"]
    run("train_dit.py", *flags, "--out", folder / "run", ranks=2)
    return flags, folder / "run"


@pytest.mark.parametrize("layout", ["diffusers", "original", "single"])
def test_sampling_gives_the_pipelines_frames(theirs, layouts, layout, tmp_path):
    shift = [] if layout == "diffusers" else ["--shift", 3]  # only that folder states one
    assert_same_frames(our_frames(tmp_path, *layouts[layout], *shift), their_frames(theirs))


def test_euler_and_the_folders_own_statistics_and_shift(tmp_path):
    import diffusers

    pipeline = wan_files.pipeline(latents_mean=[4.0, -3.0] * 8, latents_std=[0.2, 6.0] * 8)
    scheduler = pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=7)
    pipeline.save_pretrained(tmp_path / "wan")
    even_grid = scheduler.set_timesteps
    scheduler.set_timesteps = lambda steps, device: even_grid(sigmas=[1, 0.75, 0.5, 0.25])
    ours = our_frames(tmp_path, tmp_path / "wan", "--sampler", "euler", "--negative-prompt", "dull", "--guidance", 2)
    assert_same_frames(ours, their_frames(pipeline, negative_prompt="dull", guidance_scale=2))


def test_diffusers_loads_the_adapter(layouts, adapted, tmp_path):
    _, out = adapted
    keys = load_file(out / "lora.safetensors").keys()
    assert len(keys) == 2 * 10 * 2 and "diffusion_model.blocks.1.self_attn.q.lora_A.weight" in keys
    assert_diffusers_agrees(out, *layouts["diffusers"], tmp_path)
    assert len(list(out.glob("samples/step-4/*.gif"))) == 2 and np.isfinite(logged(out, "val_loss_fixed")).all()


def test_a_killed_run_resumes_exactly_and_a_full_cache_needs_no_text_encoder(adapted, tmp_path):
    flags, whole = adapted
    no_encoder = on_call("models.presets.wan_encoders.UMT5Encoder.build_network", [1], "raise SystemExit(9)", (0, 1))
    assert Job("train_dit.py", *flags, "--out", tmp_path, ranks=2, before=at_steps([4], KILL)).wait() == -9
    assert "resuming from step 2" in run("train_dit.py", *flags, "--out", tmp_path, ranks=2, before=no_encoder)
    assert_same_run(tmp_path, whole)
    assert len(list(tmp_path.glob("samples/step-4/*.gif"))) == 2


def test_a_lora_run_stores_no_copy_of_its_base_and_finds_it_again(layouts, clips, tmp_path):
    base, out = shutil.copytree(layouts["original"][0], tmp_path / "base"), tmp_path / "run"
    output = run("train_dit.py", "--init", base, "--data", clips, *TRAIN, "--lora-rank", 2, "--steps", 2, "--out", out)
    assert logged(out, "lr")[-1] == 1e-4 and read_model(out)["config"]["sampling"]["fps"] == 16
    assert "16 frames a second" in output
    for weights in (read_shards(out / "checkpoints/step-2"), *(torch.load(path)["model"] for path in out.glob("*.pt"))):
        assert all(".lora_" in key for key in weights)
    before = our_frames(tmp_path, out)

    moved = base.rename(tmp_path / "moved")
    other = shutil.copytree(moved, tmp_path / "other")
    weights = load_file(moved / "diffusion_pytorch_model.safetensors")
    save_file(
        weights | {"head.head.bias": weights["head.head.bias"] + 1}, other / "diffusion_pytorch_model.safetensors"
    )
    resume = ["train_dit.py", "--resume", out, "--steps", 3, "--lr", 0]
    assert "give the base as --init" in refuse(*resume)
    assert "did not start from the weights of --init" in refuse(*resume, "--init", other)
    run(*resume, "--init", moved)
    config = read_model(out)["config"]
    assert logged(out, "step") == [1, 2, 3] and {config[part]["source"] for part in ("base", "vae", "text")} == {
        str(moved)
    }
    assert np.abs(our_frames(tmp_path, out) - before).max() <= 1


def test_a_typed_frame_interval_turns_off_the_presets_frame_rate(layouts, clips, tmp_path):
    flags = ["--init", *layouts["original"], "--data", clips, *TRAIN, *LORA, "--steps", 1]
    run("train_dit.py", *flags, "--frame-interval", 1, "--out", tmp_path)
    assert read_model(tmp_path)["config"]["sampling"]["fps"] == 10  # the clips' own


def test_training_on_from_an_adapter(layouts, adapted, clips, tmp_path):
    file = adapted[1] / "lora.safetensors"
    flags = ["--init", *layouts["diffusers"], "--lora", file, "--data", clips, *TRAIN, "--lr", 0, "--out", tmp_path]
    for steps in (1, 2):
        run("train_dit.py", *flags, "--steps", steps)
    torch.testing.assert_close(load_file(tmp_path / "lora.safetensors"), load_file(file))


@pytest.fixture(scope="module")
def tuned(layouts, clips, tmp_path_factory):
    """All weights, on stills and on clips whose 2 x 1 x 5 tokens no group of 3 divides. The sizes are rounded."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "buckets.json").write_text('{"18x76": {"1": [1, 2], "5": [1, 2]}}')
    flags = ["--init", *layouts["single"], "--data", clips, "--buckets", folder / "buckets.json", *QUIET]
    flags += ["--workers", 0, "--steps", 3, "--lr", 0.003]
    assert "rounded to multiples of 16" in run("train_dit.py", *flags, "--out", folder / "run")
    return flags, folder / "run"


def test_sequence_parallelism_gives_one_processs_gradients(tuned, tmp_path):
    flags, single = tuned
    run("train_dit.py", *flags, "--out", tmp_path, "--sp-size", 3, ranks=3)
    ours, expected = (read_shards(out / "checkpoints/step-3") for out in (tmp_path, single))
    assert error(*(torch.cat([s[name]["exp_avg"].flatten() for name in expected]) for s in (ours, expected))) < 1e-3
    assert logged(tmp_path) == pytest.approx(logged(single), rel=1e-4)


def test_a_full_fine_tune_is_exported_with_the_originals_keys(theirs, layouts, tuned, tmp_path):
    call("data/cli/export.py", tuned[1], tmp_path / "mine.safetensors")
    assert load_file(tmp_path / "mine.safetensors").keys() == wan_files.original_transformer(theirs.transformer).keys()
    exported = our_frames(tmp_path, tmp_path / "mine.safetensors", *layouts["single"][1:])
    # A product's rounding depends on how the file aligns its weights in memory.
    assert np.abs(exported - our_frames(tmp_path, tuned[1])).max() <= 1
    assert np.abs(exported - our_frames(tmp_path, *layouts["single"])).mean() > 1
    assert "exists" in refused("data/cli/export.py", tuned[1], tmp_path / "mine.safetensors")


def test_live_cached_and_diffusers_latents_agree_and_a_clip_of_just_the_length_is_used(theirs, layouts, tmp_path):
    frames = np.stack([card(k, 16, 32) for k in range(17)])
    (tmp_path / "data").mkdir()
    write_video(tmp_path / "data/a.mp4", frames, rate=16)
    flags = ["--init", *layouts["original"], "--data", tmp_path / "data", *TRAIN, *LORA, "--frames", 17, "--steps", 2]
    run("train_dit.py", *flags, "--out", tmp_path / "live")
    run("train_dit.py", *flags, "--out", tmp_path / "cached", "--cache", tmp_path / "cache")
    assert [record["status"] for record in lines(tmp_path / "live/data.jsonl")] == ["used"]
    assert logged(tmp_path / "cached") == pytest.approx(logged(tmp_path / "live"), rel=1e-4)
    [entry] = map(torch.load, tmp_path.glob("cache/latents/*/*.pt"))
    video = torch.from_numpy(read_frames(tmp_path / "data/a.mp4")).permute(3, 0, 1, 2)[None] / 127.5 - 1
    assert error(entry["moments"], theirs.vae.encode(video).latent_dist.mean[0].detach()) < 1e-4


@pytest.mark.parametrize(
    "script, flags, cause",
    [
        ("train_dit.py", ["--frames", 16], "the nearest are 13 and 17"),
        ("train_dit.py", ["--size", "40x64"], "the nearest are 32x64 and 48x64"),
        ("train_dit.py", ["--masks", "image_head=0.1"], "no conditioning frames"),
        ("train_dit.py", ["--objective", "iddpm"], "rectified flow"),
        ("sample.py", ["--prompt", "a", "--frames", 80], "the nearest are 77 and 81"),
        ("sample.py", ["--prompt", "a", "--loop", 2], "no conditioning frames"),
    ],
)
def test_mistakes_are_refused_before_an_encoder_loads(layouts, script, flags, cause, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    model = ["--ckpt" if script == "sample.py" else "--init", *layouts["diffusers"]]
    assert cause in refused(script, *model, "--out", tmp_path, *flags)


def test_a_mistyped_text_encoder_is_named(layouts, tmp_path):
    flags = ["--ckpt", *layouts["diffusers"], "--prompt", "a", "--out", tmp_path]
    assert "absent: no such folder" in refused("sample.py", *flags, "--text-encoder", tmp_path / "absent")


def test_a_missing_ftfy(layouts, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ftfy", None)
    flags = ["--prompt", "a", "--out", tmp_path / "made"]
    assert "pip install ftfy" in refused("sample.py", "--ckpt", *layouts["diffusers"], *flags)


def test_a_mix_and_the_bucket_search(layouts, clips, tmp_path):
    (tmp_path / "buckets.json").write_text('{"16x32": {"5": [1.0, [1, 2]], "16": [0, null]}}')
    model = ["--init", *layouts["diffusers"], "--lora-rank", 2]
    run("bench_buckets.py", tmp_path / "buckets.json", "-o", tmp_path / "found.json", *model, "--active-steps", 1)
    write_clip(tmp_path / "stills/a.png", card(0)[None], 1)
    datasets = [{"data": str(clips), "bucket_configs": {"18x30": {"5": [1, 1]}}}, {"data": str(tmp_path / "stills")}]
    datasets = [{"dataset_kwargs": dataset} for dataset in datasets]
    (tmp_path / "mix.json").write_text(json.dumps({"dataset_setting": datasets, "rank_index_map": [0, 1]}))
    run(
        "train_dit.py", *model, *TRAIN, "--mix", tmp_path / "mix.json", "--steps", 1, "--out", tmp_path / "run", ranks=2
    )
    assert np.isfinite([*logged(tmp_path / "run", "loss/0"), *logged(tmp_path / "run", "loss/1")]).sum() == 2


def test_the_small_preset_needs_only_the_five_packages(tmp_path):
    bare = without("transformers", "safetensors", "ftfy", "huggingface_hub")
    flags = ["--size", 16, "--frames", 2, *QUIET, "--steps", 2]
    run("train_dit.py", "--preset", "wan-tiny", *flags, "--out", tmp_path / "base", before=bare)
    run("train_dit.py", "--init", tmp_path / "base", *LORA, *flags, "--out", tmp_path / "lora")
    ours = our_frames(tmp_path, tmp_path / "base", "--lora", tmp_path / "lora")
    assert np.abs(ours - our_frames(tmp_path, tmp_path / "lora")).max() <= 1
    assert all(key.startswith("diffusion_model.") for key in load_file(tmp_path / "lora/lora.safetensors"))


@pytest.mark.parametrize("layout", ["diffusers", "original"])
def test_hub_names(theirs, layouts, layout, tmp_path, monkeypatch):
    """A stand-in for the hub's client, which gives only the files that each call asks for."""
    hub = (
        "import fnmatch, pathlib, shutil, huggingface_hub\n"
        "def snapshot_download(name, allow_patterns, **_):\n"
        "    assert name == 'Wan-AI/made-up'\n"
        f"    repo, cache = map(pathlib.Path, {[str(layouts[layout][0]), str(tmp_path / 'hub')]})\n"
        "    for file in (path.relative_to(repo) for path in repo.rglob('*') if path.is_file()):\n"
        "        if any(fnmatch.fnmatch(file, each) for each in allow_patterns) and not (cache / file).exists():\n"
        "            (cache / file).parent.mkdir(parents=True, exist_ok=True)\n"
        "            shutil.copy(repo / file, cache / file)\n"
        "    return cache\n"
        "huggingface_hub.snapshot_download = snapshot_download\n"
    )
    flags = ["--init", "Wan-AI/made-up", *TRAIN, "--lora-rank", 2, "--lr", 0, "--steps", 1]
    run("train_dit.py", *flags, "--out", tmp_path / "run", before=hub)
    shutil.rmtree(tmp_path / "hub")  # the run names its base and its encoders as the hub does
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)  # so that the real one is put back
    exec(hub, {})
    assert_same_frames(our_frames(tmp_path, tmp_path / "run", "--shift", 3), their_frames(theirs))


def test_a_dropped_caption_trains_as_the_empty_one(layouts, tmp_path):
    write_clip(tmp_path / "data/a.png", card(0)[None], 1)
    flags = ["--init", *layouts["diffusers"], "--data", tmp_path / "data", *TRAIN, "--steps", 1]
    run("train_dit.py", *flags, "--out", tmp_path / "empty", "--set", "model.class_dropout_prob=0")
    (tmp_path / "data/a.txt").write_text("a card")
    dropped = ["--set", "model.class_dropout_prob=1", "--cache", tmp_path / "cache"]
    run("train_dit.py", *flags, "--out", tmp_path / "dropped", *dropped)
    assert logged(tmp_path / "dropped") == pytest.approx(logged(tmp_path / "empty"), rel=1e-6)
