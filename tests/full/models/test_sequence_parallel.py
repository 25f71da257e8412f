"""A group of ranks that split the tokens gives what one process gives."""

import numpy as np
import pytest
import torch

from tests.calls import refused, sampled
from tests.footage import gif_folder
from tests.launch import logged, run
from tests.parity import write_released
from tests.reference import error
from tests.runs import SAVE_GRADIENTS, made, on_call

QUIET = ["--log-every", 1, "--sample-every", 0, "--warmup-steps", 0, "--workers", 0, "--val-every", 0]
MASKS = ["--masks", "random=0.5,image_head=0.5"]
SETTINGS = {  # ranks, group size, flags
    "fewer frames than ranks": (3, 3, ["--frames", 2, "--size", "8x56", *MASKS]),
    "2 groups, 1 position": (4, 2, ["--frames", 3, "--size", 8, *MASKS, "--grad-accum", 2, "--grad-checkpoint"]),
    "lora, cache, validation": (2, 2, ["--frames", 4, "--size", 16, "--val-every", 2, "--lora-rank", 2, "--cache"]),
}


def compare(tmp_path, ranks, sp_size, flags, before=""):
    """The gradients of the second step, and all that is logged."""
    outputs = {}
    for name, count, size in (("one", 1, 1), ("many", ranks, sp_size)):
        dump = on_call(
            "torch.nn.utils.clip_grad_norm_", [2], SAVE_GRADIENTS.format(path=f"{tmp_path}/{name}."), [count - 1]
        )
        batch_size = 3 * (ranks // sp_size) // (count // size)
        command = ["train_dit.py", "--out", tmp_path / name, *QUIET, "--steps", 2, "--batch-size", batch_size, *flags]
        outputs[name] = run(*command, "--sp-size", size, ranks=count, before=dump + before)
    pairs = zip(torch.load(tmp_path / f"many.{ranks - 1}"), torch.load(tmp_path / "one.0"), strict=True)
    assert max(error(got, want) for got, want in pairs if want.norm() > 1e-6) < 1e-3
    for key in ("loss", "grad_norm", "val_loss"):
        assert logged(tmp_path / "many", key) == pytest.approx(logged(tmp_path / "one", key), rel=1e-4)
    return outputs


@pytest.fixture(scope="module")
def only_clips(tmp_path_factory):
    return gif_folder(tmp_path_factory.mktemp("only_clips"), clips=7, frames=22)


@pytest.mark.parametrize("name", SETTINGS)
def test_gradients(trained, only_clips, tmp_path, name):
    ranks, sp_size, flags = SETTINGS[name]
    flags = [*flags, tmp_path / "cache"] if "--cache" in flags else flags
    compare(tmp_path, ranks, sp_size, ["--data", only_clips, "--init", trained, "--lr", 1e-5, *flags])


def test_iddpm_with_the_video_autoencoder_shares_its_work(only_clips, tmp_path):
    count = on_call(
        "models.vae.video.VideoAutoencoder.encode", range(99), "os.write(1, b'[clip]' * len(args[1]))", (0, 1)
    )
    flags = ["--data", only_clips, "--init", *write_released(tmp_path), "--objective", "iddpm"]
    flags += ["--frames", 22, "--size", "24x40", *MASKS]
    outputs = compare(tmp_path, 2, 2, flags, count)
    assert outputs["many"].count("[clip]") == outputs["one"].count("[clip]") > 0


def test_sampling(trained, tmp_path):
    flags = ["--ckpt", trained, "--prompt", "a red circle", "blue", "up", "--frames", 5, "--size", 24, "--loop", 2]
    assert np.abs(np.array(sampled(tmp_path, *flags)) - made(tmp_path, *flags, "--sp-size", 2, ranks=4)).max() <= 1
    assert "must divide" in refused("train_dit.py", "--out", tmp_path / "run", "--sp-size", 2)
