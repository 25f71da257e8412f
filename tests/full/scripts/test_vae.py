"""Autoencoder files, eval_vae.py, and what train_vae.py adds to the trainers' contract."""

import argparse
import collections
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import eval_vae
from data.buckets import single_size_buckets
from data.previews import clips_for_pca
from data.shapes import ShapesDataset
from models.metrics import psnr, ssim
from models.presets.dit import read_dit
from models.presets.vae import load_autoencoder
from models.runtime.checkpoint import read_model
from models.runtime.console import InputError
from models.runtime.rng import BatchRNG
from models.text_to_video import TextToVideo
from models.vae.patch import PatchAutoencoder, PatchConfig
from models.vae.tile import TileAutoencoder, TileConfig
from tests import evaluations
from tests.evaluations import call, metrics
from tests.footage import gif_folder, read_frames
from tests.launch import logged, refuse, run
from tests.npu import with_npu
from tests.parity import write_autoencoder, write_lpips
from tests.reference import CASES, Case, error, write_sharded
from tests.runs import assert_equal, contents

KL, VIDEO = Case(CASES / "kl_vae-ldm-tiny.npz"), Case(CASES / "video_vae-22-frames.npz")
RNG = BatchRNG(0, "test", 0, [0], torch.device("cpu"))


@pytest.fixture(scope="module")
def kl(tmp_path_factory):
    return write_autoencoder(KL, tmp_path_factory.mktemp("kl"))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_autoencoder(VIDEO, tmp_path_factory.mktemp("video"))


class Trap:
    def __init__(self, function, path):
        self.call = function, (str(path),)

    def __reduce__(self):
        return self.call


def test_checkpoints_of_other_programs_run_nothing(kl, tmp_path):
    weights, want = KL.weights(), load_autoencoder(kl).state_dict()
    extras = {"args": argparse.Namespace(lr=np.float64(1)), "cache": collections.defaultdict(dict, a={"b": 1})}
    extras["trap"] = Trap(shutil.rmtree, tmp_path)
    inside = {f"vae_model.{key}": value for key, value in weights.items()} | {"model.z_proj.bias": torch.ones(1)}
    for content in ({"state_dict": weights | {"loss.logvar": torch.ones(1)}}, {"state_dicts": {"ema_model": inside}}):
        torch.save(content | extras, tmp_path / "a.ckpt")
        assert_equal(load_autoencoder(str(tmp_path / "a.ckpt")).state_dict(), want)
    torch.save({"model": weights, "trap": Trap(os.mkdir, tmp_path / "ran")}, tmp_path / "b.ckpt")
    with pytest.raises(InputError, match="b.ckpt"):
        load_autoencoder(str(tmp_path / "b.ckpt"))
    assert not (tmp_path / "ran").exists()


def test_open_sora_layouts(video, tmp_path, monkeypatch):
    want = load_autoencoder(video)
    write_sharded(VIDEO.weights(), tmp_path / "epoch1-global_step2/model")
    save_file(VIDEO.weights(), tmp_path / "model.safetensors")
    for folder in (tmp_path, tmp_path / "epoch1-global_step2/model"):
        shutil.copy(Path(video).with_name("config.json"), folder)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: tmp_path)
    for name in (tmp_path, tmp_path / "model.safetensors", tmp_path / "epoch1-global_step2", "someone/video-vae"):
        found = load_autoencoder(str(name))
        assert_equal(found.state_dict(), want.state_dict())
        assert found.config == want.config


def test_the_saved_settings_hold_without_the_config_json(kl, tmp_path):
    """The hub's cache links each file of a snapshot to a blob, and a run stores the resolved path."""
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "weights.ckpt").symlink_to(shutil.copy(kl, tmp_path / "blob"))
    config = json.loads(Path(kl).with_name("config.json").read_text()) | {"scaling_factor": 0.13025}
    (snapshot / "config.json").write_text(json.dumps(config))
    train = ["train_dit.py", "--size", 16, "--frames", 2, "--batch-size", 2, "--sample-every", 0, "--val-every", 0]
    run(*train, "--vae", snapshot / "weights.ckpt", "--out", tmp_path / "run", "--steps", 1)
    shutil.rmtree(snapshot)
    run("train_dit.py", "--resume", tmp_path / "run", "--vae", tmp_path / "blob", "--steps", 2)

    def scale(vae):
        return TextToVideo.load(read_dit(str(tmp_path / "run")), torch.device("cpu"), vae=vae).vae.scale

    for override in (None, str(tmp_path / "blob")):
        assert scale(override) == 0.13025

    torch.save({key: 2 * value for key, value in KL.weights().items()}, tmp_path / "other.ckpt")
    (tmp_path / "config.json").write_text(json.dumps(config | {"scaling_factor": 0.5}))
    assert scale(str(tmp_path / "other.ckpt")) == 0.5


def test_evaluation_turns_tf32_off(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    evaluate(tmp_path, "--frames", 1)
    assert not torch.backends.cudnn.allow_tf32


def test_wrong_files(kl, trained, tmp_path):
    weights, path = KL.weights(), tmp_path / "a.ckpt"
    files = {
        "missing.*decoder.conv_out.bias": {k: v for k, v in weights.items() if k != "decoder.conv_out.bias"},
        "unexpected.*extra": weights | {"extra": torch.ones(1)},
        "another shape.*quant_conv.bias": weights | {"quant_conv.bias": torch.ones(1)},
        "not a whole autoencoder": read_model(trained)["model"],
        "no weights": [1, 2],
        "norm_num_groups": VIDEO.weights() | {"temporal_vae.encoder.conv_in.conv.weight": torch.ones(32, 4)},
    }
    for cause, content in files.items():
        torch.save(content, path)
        with pytest.raises(InputError, match=cause.replace("norm_num_groups", "num_groups")):
            load_autoencoder(str(path))
    path.write_bytes(Path(kl).read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        load_autoencoder(str(path))


@torch.no_grad()
def test_chunks(video):
    vae = load_autoencoder(video)
    counts = {1: 1, 16: 4, 17: 5, 18: 6, 22: 7, 34: 10, 51: 15, 102: 30, 204: 60}
    assert {frames: vae.latent_frames(frames) for frames in counts} == counts
    reconstruction, moments = vae(torch.zeros(1, 3, 22, 8, 8), RNG)
    assert (reconstruction.shape[2], moments.shape[2]) == (22, 7)  # the posterior of every chunk
    for frames in (17, 34):
        with pytest.raises(InputError, match="not 7"):
            vae.decode(torch.zeros(1, 4, 7, 1, 1), frames)


def evaluate(out, *flags):
    return evaluations.evaluate(eval_vae, out, "--size", 16, "--frames", 5, *flags)


def launch_evaluation(out, *flags, **options):
    output = run("eval_vae.py", "--out", out, "--size", 16, "--frames", 5, *flags, **options)
    assert output.count("test loss:") == 1
    return metrics(out)


def test_figures_depend_on_neither_ranks_nor_batch_size(video, tmp_path):
    flags = ["--vae", video, "--data", gif_folder(tmp_path / "data", clips=6, stills=1)]
    first = evaluate(tmp_path / "first", *flags, "--batch-size", 1)
    others = [evaluate(tmp_path / "batches", *flags), launch_evaluation(tmp_path / "ranks", *flags, ranks=3)]
    assert first["clips"] == len({row["path"] for row in first["per_clip"]}) == 7 and first["kl"] > 0
    assert len(first["by_frame"]["mse"]) == 5 and first["compression_ratio"] == 3 * 5 * 256 / (4 * 2 * 4)
    for other in others:
        assert all(other[key] == pytest.approx(first[key], rel=1e-5) for key in ("loss", "psnr", "ssim", "clips"))

    flags = ["--vae", video, "--data", tmp_path / "data/clip0x.gif"]
    [first] = [row for row in first["per_clip"] if row["path"].endswith("clip0x.gif")]
    assert evaluate(tmp_path / "seed", *flags, "--seed", 1)["loss"] != pytest.approx(first["loss"], rel=1e-5)
    assert evaluate(tmp_path / "bf16", *flags, "--precision", "bf16")["loss"] == pytest.approx(first["loss"], rel=0.02)
    on_npu = launch_evaluation(tmp_path / "npu", *flags, "--device", "npu", before=with_npu())
    assert on_npu["loss"] == pytest.approx(first["loss"], rel=1e-4)


def test_the_figures_are_those_of_the_clip(clips, tmp_path):
    (tmp_path / "lpips").mkdir()
    flags = ["--lpips", write_lpips(Case(CASES / "lpips-vgg-full.npz"), tmp_path / "lpips"), "--perceptual-weight", 2]
    small = ["--steps", 1, "--batch-size", 1, "--frames", 1, "--size", 16, "--val-every", 0]
    run("train_vae.py", "--data", clips, "--out", tmp_path / "vae", *small, *flags)
    found = evaluate(
        tmp_path / "e", "--vae", tmp_path / "vae", "--data", clips / "clip3x.gif", "--size", "48x64", *flags
    )
    x = torch.from_numpy(read_frames(clips / "clip3x.gif")[:5]).permute(3, 0, 1, 2)[None] / 127.5 - 1
    y = load_autoencoder(str(tmp_path / "vae"))(x, RNG)[0].detach()
    assert found["kl"] == 0 and found["lpips"] > 0
    assert found["loss"] == pytest.approx(x.numel() * ((x - y).abs().mean().item() + 2 * found["lpips"]), rel=1e-4)
    by_frame = -10 * ((x - y.clamp(-1, 1)) / 2).square().mean((0, 1, 3, 4)).log10()
    assert found["by_frame"]["psnr"] == pytest.approx(by_frame.tolist(), rel=1e-4)
    assert read_frames(tmp_path / "e/samples/worst-0.gif").shape == (5, 48, 128, 3)


def test_only_an_identical_request_replaces_an_evaluation(clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parent, weights = tmp_path / "runs/eval", Path(write_autoencoder(KL, tmp_path / "vae"))

    def folders_after(*flags):
        call(eval_vae, "--data", clips / "clip0x.gif", "--size", 16, "--frames", 1, *flags)
        return sorted(path.name for path in parent.iterdir())

    weights = weights.rename(weights.with_name("model.pt"))
    assert folders_after("--vae", weights) == folders_after("--vae", weights, "--batch-size", 1) == ["vae"]
    first = contents(parent / "vae")
    assert folders_after() == ["patch", "vae"]
    assert folders_after("--vae", weights, "--frames", 2) == ["patch", "vae", "vae-2"]
    torch.save({key: value / 2 for key, value in KL.weights().items()}, weights)
    with pytest.raises(InputError, match="holds another evaluation"):
        folders_after("--vae", weights, "--out", parent / "vae")
    assert folders_after("--vae", weights) == ["patch", "vae", "vae-2", "vae-3"]
    assert metrics(parent / "vae-3")["loss"] != metrics(parent / "vae")["loss"]
    assert contents(parent / "vae") == first


def test_evaluation_mistakes(trained, tmp_path):
    mistakes = {
        "16x16": ["--size", "15x17"],
        "at least 11": ["--size", 8],
        "features.0.weight": ["--lpips", trained / "model.pt"],
        "training run": ["--out", trained],
    }
    for cause, flags in mistakes.items():
        with pytest.raises(InputError, match=cause):
            evaluate(tmp_path, *flags)


@pytest.mark.parametrize("kind, frames", [("kl", 1), ("video", 2)])
def test_fine_tuning_keeps_the_keys(kind, frames, clips, tmp_path, request):
    start, before = request.getfixturevalue(kind), {"kl": KL, "video": VIDEO}[kind].weights()
    flags = ["--data", clips, "--size", 16, "--frames", frames, "--workers", 0, "--batch-size", 8, "--log-every", 1]
    for steps in (1, 2):
        run("train_vae.py", *flags, "--init", start, "--out", tmp_path / "vae", "--steps", steps, "--grad-checkpoint")
    after = read_model(tmp_path / "vae")["model"]
    assert {key: value.shape for key, value in after.items()} == {key: value.shape for key, value in before.items()}
    assert 0 < max(error(after[key], before[key]) for key in before) < 0.01
    assert np.diff(logged(tmp_path / "vae", "val_loss")) < 0
    assert load_autoencoder(str(tmp_path / "vae")).config == load_autoencoder(start).config


def test_a_shared_model_names_its_large_autoencoder(video, tmp_path):
    shutil.copytree(Path(video).parent, tmp_path / "vae")
    flags = ["--size", 16, "--frames", 3, "--batch-size", 1, "--sample-every", 0, "--val-every", 0, "--steps", 1]
    run("train_dit.py", *flags, "--out", tmp_path / "dit", "--vae", tmp_path / "vae/weights.ckpt")
    assert "vae" not in read_model(shutil.copy(tmp_path / "dit/model.pt", tmp_path / "shared.pt"))
    shared = tmp_path / "shared.pt"
    sample = ["sample.py", "--ckpt", shared, "--prompt", "a", "--steps", 1, "--out", tmp_path / "made"]
    run(*sample, "--vae", tmp_path / "vae/weights.ckpt")
    assert read_frames(tmp_path / "made/0000-a.gif").shape == (3, 16, 16, 3)
    assert "./weights.ckpt: no such file" in (message := refuse(*sample)) and "--vae" in message
    (tmp_path / "vae").rename(tmp_path / "moved")
    run(*sample, "--vae", tmp_path / "moved/weights.ckpt")


def test_a_run_outlives_the_autoencoder_run_that_it_used(kl, tmp_path):
    flags = ["--size", 16, "--frames", 2, "--batch-size", 1, "--log-every", 1, "--sample-every", 0, "--val-every", 0]
    train_vae = ["train_vae.py", *flags, "--workers", 0, "--init", kl, "--out", tmp_path / "vae"]
    train = ["train_dit.py", *flags, "--vae", tmp_path / "vae"]
    run(*train_vae, "--steps", 1)
    run(*train, "--out", tmp_path / "whole", "--steps", 3)
    run(*train, "--out", tmp_path / "run", "--steps", 1)
    run("train_mar.py", *train[1:], "--out", tmp_path / "mar", "--steps", 1)
    for name in ("run", "mar"):
        assert next(tmp_path.glob(f"{name}/vae-*.pt")).samefile(tmp_path / "vae/model.pt")
    run(*train_vae, "--steps", 2)
    assert "its own copy" in run(*train, "--out", tmp_path / "run", "--steps", 2)
    shutil.rmtree(tmp_path / "vae")
    run("train_dit.py", "--resume", tmp_path / "run", "--steps", 3)
    assert logged(tmp_path / "run") == logged(tmp_path / "whole")
    assert evaluate(tmp_path / "scores", "--vae", tmp_path / "run", "--frames", 1)["autoencoder"]["kind"] == "kl"


def test_each_tile_is_coded_alone():
    vae, x = TileAutoencoder(TileConfig()), torch.rand(2, 3, 2, 70, 100)
    torch.nn.init.normal_(vae.draw[-1].weight)
    z = vae.encode(x, RNG)
    assert z.shape[1:] == vae.latent_shape(2, 70, 100) and error(z.square().mean(1), torch.ones(2, 2, 2, 3)) < 1e-4
    assert error(vae.decode(z, 2)[..., 32:, 64:], vae(x[..., 32:64, 64:96], RNG)[0]) < 1e-5


@torch.no_grad()
def test_noise_and_straightening():
    """The unfitted patch autoencoder is linear, so what happens to its latents shows in its pictures."""
    vae, x = PatchAutoencoder(PatchConfig()), torch.rand(1, 3, 4, 64, 64)
    plain, straight = (vae(x, RNG, straighten=choice)[0].unbind(2) for choice in (False, True))
    want = [plain[0], (plain[0] + plain[2]) / 2, (plain[1] + plain[3]) / 2, plain[3]]
    assert error(torch.stack(straight), torch.stack(want)) < 1e-5
    vae.reconstruct = lambda z, frames: z
    z, noisy = (vae(x, RNG, noise)[0] for noise in (0, 0.3))
    assert ((noisy - z).norm() / z.norm()).item() == pytest.approx(0.3, rel=0.05)


def test_the_demo_presets(tmp_path):
    """Its autoencoder resumes exactly, and travels inside the model that was trained on it."""
    here = f"import os; os.chdir({str(tmp_path)!r})"
    vae = "train_vae.py --preset demo --out runs/demo-vae".split()
    dit = "train_dit.py --preset demo --out runs/demo --vae runs/demo-vae".split()
    sample = "sample.py --ckpt runs/demo --batch-size 8".split()
    short = ["--batch-size", 2, "--log-every", 1, "--sample-every", 0, "--steps"]
    assert "runs/demo-vae" in refuse("train_dit.py", "--preset", "demo", before=here)
    for flags in ([2], [4], [4, "--out", "whole"]):
        run(*vae, *short, *flags, before=here)
    assert logged(tmp_path / "runs/demo-vae") == logged(tmp_path / "whole")
    run(*dit, *short, 2, before=here)
    shutil.rmtree(tmp_path / "runs/demo-vae")
    assert "score: colour" in run(*sample, "--steps", 1, before=here)


def test_the_latent_scale_is_recorded(tmp_path):
    run("train_vae.py", "--out", tmp_path, "--steps", 20, "--frames", 2, "--warmup-steps", 0, "--lr", 0.01)
    vae, clips = (
        load_autoencoder(str(tmp_path)),
        torch.cat([*clips_for_pca(ShapesDataset("val", 64, single_size_buckets((32, 32), 2, 1)))]),
    )
    assert vae.sample(vae.encode(clips, RNG), RNG).square().mean().sqrt().item() == pytest.approx(0.5, rel=1e-3)
    assert read_model(tmp_path)["config"]["latent_scale"] == vae.scale


@torch.no_grad()
def test_a_folder_written_by_diffusers(tmp_path):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    theirs = AutoencoderKL(**blocks, block_out_channels=(16, 32, 32), norm_num_groups=8, scaling_factor=0.5).eval()
    theirs.save_pretrained(tmp_path)
    ours, x = load_autoencoder(str(tmp_path)), torch.rand(2, 3, 24, 40)
    posterior = theirs.encode(x).latent_dist
    assert error(ours.encode(x[:, :, None], RNG)[:, :, 0], posterior.parameters) < 1e-5
    assert error(ours.decode(posterior.mean[:, :, None] * 0.5, 1)[:, :, 0], theirs.decode(posterior.mean).sample) < 1e-5


def test_metrics_equal_scikit_images():
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    a = torch.rand(1, 3, 1, 20, 31, dtype=torch.float64)
    b = (a + 0.1 * torch.randn_like(a)).clamp(0, 1)
    x, y = a[0, :, 0].numpy(), b[0, :, 0].numpy()
    options = dict(gaussian_weights=True, sigma=1.5, use_sample_covariance=False, data_range=1, channel_axis=0)
    assert ssim(a, b).item() == pytest.approx(structural_similarity(x, y, **options), abs=1e-7)
    assert psnr(a, b).item() == pytest.approx(peak_signal_noise_ratio(x, y, data_range=1), abs=1e-7)
