"""A group of ranks that split the tokens gives what one process gives."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from models.runtime.checkpoint import list_checkpoints
from tests.footage import gif_folder
from tests.launch import ROOT, free_port, logged, refuse, run, wait_for_step
from tests.reference import error
from tests.scripts.test_contract import SAVE_GRADIENTS, assert_same_run, on_call, processes_of
from tests.scripts.test_open_sora import made, released  # noqa: F401

QUIET = ["--log-every", 1, "--sample-every", 0, "--warmup-steps", 0, "--workers", 0, "--val-every", 0]
MASKS = ["--masks", "random=0.5,image_head=0.5"]
SETTINGS = {  # ranks, group size, flags
    "2, dividing": (2, 2, ["--frames", 4, "--size", 16, "--val-every", 2]),
    "3, not dividing": (3, 3, ["--frames", 5, "--size", "8x56", *MASKS, "--grad-accum", 2]),
    "4, fewer frames and positions than ranks": (4, 4, ["--frames", 2, "--size", "8x24", *MASKS, "--grad-checkpoint"]),
    "2 groups of 2": (4, 2, ["--frames", 3, "--size", 24, *MASKS, "--grad-accum", 2, "--grad-checkpoint"]),
    "stills": (2, 2, ["--frames", 1, "--size", 24]),
    "lora and a cache": (2, 2, ["--frames", 3, "--size", 24, "--lora-rank", 2, "--cache"]),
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


def test_iddpm_with_the_video_autoencoder_shares_its_work(released, only_clips, tmp_path):  # noqa: F811
    count = on_call(
        "models.vae.video.VideoAutoencoder.encode", range(99), "os.write(1, b'[clip]' * len(args[1]))", (0, 1)
    )
    flags = [
        "--data",
        only_clips,
        "--init",
        *released,
        "--objective",
        "iddpm",
        "--frames",
        22,
        "--size",
        "24x40",
        *MASKS,
    ]
    outputs = compare(tmp_path, 2, 2, flags, count)
    assert outputs["many"].count("[clip]") == outputs["one"].count("[clip]") > 0


def test_sampling(trained, tmp_path):
    flags = ["--ckpt", trained, "--prompt", "a red circle", "blue", "up", "--frames", 5, "--size", 24, "--loop", 2]
    assert np.abs(np.array(made(tmp_path, *flags)) - made(tmp_path, *flags, "--sp-size", 2, ranks=4)).max() <= 1
    assert "must divide" in refuse("train_dit.py", "--out", tmp_path / "run", "--sp-size", 2)


@pytest.mark.slow
def test_two_nodes_train_are_killed_and_resume(clips, tmp_path):
    def launch(out):
        port = free_port()
        agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--nproc_per_node", 2]
        agent += ["--master_addr", "127.0.0.1", "--master_port", port]
        flags = ["--data", clips, "--out", out, "--size", 16, "--frames", 3, *QUIET, "--batch-size", 2, "--sp-size", 2]
        flags += ["--steps", 40, "--save-every", 4]
        commands = ([*agent, "--node_rank", node, "train_dit.py", *flags] for node in (0, 1))
        return [subprocess.Popen([str(part) for part in command], cwd=ROOT) for command in commands]

    agents = launch(tmp_path / "killed")
    try:
        wait_for_step(tmp_path / "killed", 7, 240)
    finally:
        for process in processes_of(tmp_path / "killed"):
            os.kill(process, signal.SIGKILL)
    assert [agent.wait(60) != 0 for agent in agents] == [True, True] and 4 <= max(
        list_checkpoints(tmp_path / "killed")
    ) < 40
    for name in ("killed", "whole"):
        assert [agent.wait(300) for agent in launch(tmp_path / name)] == [0, 0]
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    assert json.loads((tmp_path / "killed/checkpoints/step-40/state.json").read_text())["shards"] == 4
