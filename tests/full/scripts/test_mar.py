"""What train_mar.py adds to the trainers' contract: its files, its command line and its data."""

import argparse
import shutil

import numpy as np
import pytest
import torch

from models.mar import MAR, MARConfig
from models.presets.mar import PRESETS, VIDEO_ONLY_KEYS
from models.runtime.checkpoint import read_model
from tests.calls import refused, sampled
from tests.footage import gif_folder, read_frames
from tests.launch import INPUTS, lines, logged, run, without
from tests.parity import mar, write_autoencoder
from tests.reference import CASES, Case
from tests.runs import assert_same_run, on_call

CASE, UVA, PHOTO = Case(CASES / "mar-tiny.npz"), CASES / "uva-tiny.ckpt", INPUTS / "media/cmyk.jpg"
SMALL = ["--batch-size", 2, "--log-every", 1, "--sample-every", 0, "--val-every", 0, "--workers", 0]


@pytest.fixture(scope="module")
def kl16(tmp_path_factory):
    """A small autoencoder of 16 channels and stride 4."""
    from models.vae.kl import KLAutoencoder, KLConfig

    path = tmp_path_factory.mktemp("kl16") / "kl16.ckpt"
    torch.save({"model": KLAutoencoder(KLConfig((32, 32, 32), 1, 16)).state_dict()}, path)
    return path


def test_uvas_own_file_gives_its_case():
    CASE.check(mar(CASE, UVA))


def test_the_base_preset_is_the_released_size():
    with torch.device("meta"):
        shapes = {
            key: [*value.shape]
            for key, value in MAR(MARConfig(**PRESETS["base"]["config"]["model"])).state_dict().items()
        }
    assert shapes == {k: v for k, v in Case(CASES / "mar-full.npz").meta["shapes"].items() if "action_proj" not in k}


def test_the_originals_command_line(kl16, tmp_path):
    data = shutil.copytree(INPUTS / "layouts/gif_tree", tmp_path / "gifs")
    (data / "lift/1.gif").write_bytes((data / "push/0.gif").read_bytes()[:1200])
    shutil.copytree(data / "push", data / "unused")

    def command(name, steps):
        flags = ["--data-root", data, "--vae-ckpt", kl16, "--pretrain-mar", UVA, "--num-heads", 2, "--size", 16]
        flags += ["--vis-every", 2, "--num-iter", 2, "--checkpoint-dir", tmp_path, "--name", name, "--max-samples", 3]
        return ["train_mar.py", *SMALL, *flags, "--checkpoint-every", 1, "--workers", 1, "--steps", steps]

    output = run(*command("whole", 4), "--grad-checkpoint", ranks=2, before=without("dill", "omegaconf"))
    assert "preset base" in output and "not using the checkpoint's own autoencoder" in output
    assert "lift/0.gif: short: its last frame repeats" in output and output.count("lift/1.gif") == 1
    assert [line["status"] for line in lines(tmp_path / "whole/data.jsonl")] == ["used", "skipped", "used"]
    assert read_model(tmp_path / "whole")["config"]["vae"]["settings"]["scale"] == 0.2325
    for steps in (2, 4):  # with dropout, which a resume and recomputed activations must both repeat
        run(*command("parts", steps), ranks=2)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    preview = read_frames(next(tmp_path.glob("whole/samples/step-4/*.gif"))).astype(int)
    assert preview.shape == (4, 16, 48, 3) and np.abs(preview[:, :, :16] - preview[0, :, 32:]).mean() < 3


def test_other_files(kl16, clips, tmp_path):
    def train(content, *flags):
        torch.save(content, tmp_path / "start.pt")
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        common = ["--data", clips, "--out", tmp_path / "run", "--size", 16, "--steps", 1, "--lr", 0, "--num-heads", 2]
        return ["train_mar.py", *SMALL, *common, "--init", tmp_path / "start.pt", *flags]

    weights = CASE.weights()
    policy = {f"model.{k}": v for k, v in weights.items()} | {
        f"vae_model.{k}": v for k, v in torch.load(kl16)["model"].items()
    }
    run(*train({"state_dicts": {"ema_model": policy}}))
    [clip] = sampled(tmp_path, "--ckpt", tmp_path / "start.pt", "--num-heads", 2, "--image", PHOTO)
    assert clip.shape == (4, 16, 16, 3)
    assert "kl16.ckpt" in refused(*train({"model": weights}))
    assert "variant with text" in refused(
        *train({"state_dicts": {"model": policy | {"model.text_pos_embed": torch.ones(1)}}})
    )
    assert "missing: decoder_norm.bias" in refused(
        *train({k: v for k, v in weights.items() if k != "decoder_norm.bias"}, "--vae", kl16)
    )
    assert "--size" in refused(*train({"model": weights}, "--vae", kl16, "--size", 32))
    assert "--num-heads" in refused("sample.py", "--ckpt", UVA, "--image", PHOTO)

    image = {k: v for k, v in weights.items() if not k.startswith(VIDEO_ONLY_KEYS)} | {
        "class_emb.weight": torch.ones(1)
    }
    content = {"model": {}, "model_ema": image | {"fake_latent": torch.ones(1)}, "args": argparse.Namespace()}
    assert "a partial start" in run(*train(content, "--vae", kl16, "--frames", 3, "--size", "8x24"))
    after = read_model(tmp_path / "run")["model"]
    assert torch.equal(after["z_proj.weight"], weights["z_proj.weight"]) and after["spatial_pos_embed"].shape[1] == 12


def test_the_cache_holds_the_preceding_frames_too(tmp_path):
    flags = ["train_mar.py", *SMALL, "--data", gif_folder(tmp_path / "data"), "--size", "16x24", "--frames", 3]
    flags += ["--steps", 2, "--window", "first", "--condition", "preceding"]
    keep = on_call("models.mar.MAR.forward", [2], f"torch.save(args[1:3], '{tmp_path}/inputs.pt')")
    run(*flags, "--out", tmp_path / "plain")
    run(*flags, "--out", tmp_path / "cached", "--cache", tmp_path / "cache", before=keep)
    assert logged(tmp_path / "cached") == pytest.approx(logged(tmp_path / "plain"), rel=1e-5)
    tokens, cond = torch.load(tmp_path / "inputs.pt")
    assert tokens.shape == cond.shape == (2, 3, 6, 17) and not torch.equal(cond[:, 2], tokens[:, 0])


def test_sampling_flags(clips, tmp_path):
    vae = write_autoencoder(Case(CASES / "video_vae-22-frames.npz"), tmp_path / "vae")
    quick = ["--steps", 4, "--warmup-steps", 0]  # enough for the head, which starts at zero, to heed the transformer
    run("train_mar.py", *SMALL, "--data", clips, "--size", 16, "--vae", vae, "--out", tmp_path / "run", *quick)
    flags = ["--ckpt", tmp_path / "run", "--steps", 5, "--iterations", 3, "--image", PHOTO, clips / "clip0x.gif"]
    plain = np.array(sampled(tmp_path, *flags))
    assert plain.shape == (2, 4, 16, 16, 3) and np.abs(sampled(tmp_path, *flags, "--batch-size", 2) - plain).max() <= 1
    for other in (["--iterations", 1], ["--temperature", 0], ["--seed", 1]):
        assert not np.array_equal(sampled(tmp_path, *flags, *other), plain)
    assert "--guidance" in refused("sample.py", *flags, "--guidance", 2) and "--image" in refused(
        "sample.py", *flags[:2]
    )
    assert "positions of 16x16" in refused("sample.py", *flags, "--size", "8x32")  # as many tokens, on another grid


def test_offload_changes_neither_training_nor_samples(tmp_path):
    flags = [*SMALL, "--size", 16, "--frames", 2, "--steps", 2, "--grad-checkpoint"]
    everything = "import models.layers; models.layers.MIN_CHECKPOINT_NUMEL = 1"
    for name, more in {"plain": [], "offloaded": ["--offload"]}.items():
        run("train_mar.py", *flags, *more, "--out", tmp_path / name, before=everything)
    assert_same_run(tmp_path / "plain", tmp_path / "offloaded")
    asked = ["--ckpt", tmp_path / "plain", "--image", PHOTO, "--iterations", 2]
    np.testing.assert_array_equal(sampled(tmp_path, *asked, "--offload"), sampled(tmp_path, *asked))
