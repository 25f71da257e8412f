"""What train_mar.py adds to the trainers' contract: its files, its command line and its data."""

import argparse
import re
import shutil

import numpy as np
import pytest
import torch

from data.formats.media import read_frames
from models.mar import MAR, MARConfig, num_masked_tokens
from models.presets.mar import PRESETS, VIDEO_ONLY_KEYS
from models.runtime.checkpoint import read_model
from tests.footage import gif_folder
from tests.launch import INPUTS, lines, logged, refuse, run, without
from tests.parity import mar, mar_sample, write_autoencoder
from tests.reference import Case
from tests.scripts.test_contract import assert_same_run, on_call
from tests.scripts.test_open_sora import made
from tests.scripts.test_vae import CASES, VIDEO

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
        shapes = {key: [*value.shape] for key, value in MAR(MARConfig(**PRESETS["base"]["model"])).state_dict().items()}
    assert shapes == {k: v for k, v in Case(CASES / "mar-full.npz").meta["shapes"].items() if "action_proj" not in k}


def test_sampling_in_bounded_batches_changes_nothing(monkeypatch):
    monkeypatch.setattr("models.mar.MAX_MODULATION_NUMEL", 10_000)
    case = Case(CASES / "mar_sample-tiny.npz")
    case.check(mar_sample(case))


def test_mask_ratios():
    ratios = [num_masked_tokens(10_000, 0.7, 0.25, u) / 10_000 for u in np.arange(1000) / 1000]
    assert (min(ratios), max(ratios), np.mean(ratios)) == pytest.approx((0.7, 1, 0.867), abs=0.002)


@pytest.mark.slow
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
    assert made(tmp_path, "--ckpt", tmp_path / "start.pt", "--num-heads", 2, "--image", PHOTO)[0].shape == (
        4,
        16,
        16,
        3,
    )
    assert "kl16.ckpt" in refuse(*train({"model": weights}))
    assert "variant with text" in refuse(
        *train({"state_dicts": {"model": policy | {"model.text_pos_embed": torch.ones(1)}}})
    )
    assert "missing: decoder_norm.bias" in refuse(
        *train({k: v for k, v in weights.items() if k != "decoder_norm.bias"}, "--vae", kl16)
    )
    assert "--size" in refuse(*train({"model": weights}, "--vae", kl16, "--size", 32))
    assert "--num-heads" in refuse("sample.py", "--ckpt", UVA, "--image", PHOTO)

    image = {k: v for k, v in weights.items() if not k.startswith(VIDEO_ONLY_KEYS)} | {
        "class_emb.weight": torch.ones(1)
    }
    content = {"model": {}, "model_ema": image | {"fake_latent": torch.ones(1)}, "args": argparse.Namespace()}
    assert "a partial start" in run(*train(content, "--vae", kl16, "--frames", 3, "--size", "8x24"))
    after = read_model(tmp_path / "run")["model"]
    assert torch.equal(after["z_proj.weight"], weights["z_proj.weight"]) and after["spatial_pos_embed"].shape[1] == 12


@pytest.mark.parametrize("condition", ["first", "preceding"])
def test_conditions_and_the_cache(tmp_path, condition):
    clips = gif_folder(tmp_path / "data")
    flags = [
        "train_mar.py",
        *SMALL,
        "--data",
        clips,
        "--size",
        "16x24",
        "--frames",
        3,
        "--steps",
        2,
        "--window",
        "first",
    ]
    keep = on_call("models.mar.MAR.forward", [2], f"torch.save(args[1:3], '{tmp_path}/inputs.pt')")
    run(*flags, "--condition", condition, "--out", tmp_path / "plain")
    run(*flags, "--condition", condition, "--out", tmp_path / "cached", "--cache", tmp_path / "cache", before=keep)
    assert logged(tmp_path / "cached") == pytest.approx(logged(tmp_path / "plain"), rel=1e-5)
    tokens, cond = torch.load(tmp_path / "inputs.pt")
    assert tokens.shape == cond.shape == (2, 3, 6, 12) and torch.equal(cond[:, 2], tokens[:, 0]) == (
        condition == "first"
    )


@pytest.mark.slow
def test_sampling_flags(clips, tmp_path):
    vae = write_autoencoder(VIDEO, tmp_path / "vae")
    quick = ["--steps", 4, "--warmup-steps", 0]  # enough for the head, which starts at zero, to heed the transformer
    run("train_mar.py", *SMALL, "--data", clips, "--size", 16, "--vae", vae, "--out", tmp_path / "run", *quick)
    flags = ["--ckpt", tmp_path / "run", "--steps", 5, "--image", PHOTO, clips / "clip0x.gif"]
    plain = np.array(made(tmp_path, *flags))
    assert plain.shape == (2, 4, 16, 16, 3) and np.abs(made(tmp_path, *flags, "--batch-size", 2) - plain).max() <= 1
    for other in (["--iterations", 1], ["--temperature", 0], ["--seed", 1]):
        assert not np.array_equal(made(tmp_path, *flags, *other), plain)
    assert "--guidance" in refuse("sample.py", *flags, "--guidance", 2) and "--image" in refuse("sample.py", *flags[:2])
    assert "positions of 16x16" in refuse("sample.py", *flags, "--size", "8x32")  # as many tokens, on another grid


def test_validation_spreads_its_mask_ratios(tmp_path):
    record = on_call("models.mar.num_masked_tokens", range(99), "print('quantile', args[3])")
    flags = ["--size", 16, "--frames", 2, *SMALL, "--steps", 1, "--val-every", 1]
    output = run("train_mar.py", "--out", tmp_path, *flags, before=record)
    quantiles = [float(number) for number in re.findall(r"quantile (\S+)", output)[-64:]]
    assert quantiles == pytest.approx((np.arange(64) + 0.5) / 64)
