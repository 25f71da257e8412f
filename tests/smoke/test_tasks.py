"""Every task trains, resumes and samples, through its real script."""

import json
import math
import shlex
import shutil

import pytest
import torch

from tests.footage import read_frames
from tests.launch import logged, run
from tests.recipes import python_blocks
from tests.reference import error
from tests.runs import QUIET, SAVE_GRADIENTS, TRAINERS, assert_same_run, on_call
from tests.stored import inside, unpack
from tests.stored.runs import assert_continues

SHORT = {
    "dit": ["previews=1", "model.depth=1"],
    "mar": ["model.encoder_depth=1", "model.decoder_depth=1"],
    "pose": ["model.channel_mult=1", "model.attention_levels="],
    "vae": ["model.width=8"],
}


def test_train_resume_and_sample(trainer, tmp_path, monkeypatch):
    """A resumed run equals a whole one, its last line works, and Python gives the frames that sample.py wrote."""
    task = trainer.script.removeprefix("train_").removesuffix(".py")
    whole, resumed = tmp_path / "whole", tmp_path / "runs" / task
    run(*trainer.command(whole, "--steps", 4, "--save-every", 2, "--grad-accum", 2, "--set", *SHORT[task]))
    assert len(logged(whole)) == 4 and all(map(math.isfinite, logged(whole)))
    shutil.rmtree(shutil.copytree(whole, resumed) / "checkpoints/step-4")
    flags = ["--resume", f"runs/{task}", "--val-every", 4, "--sample-every", 4]
    output = run(trainer.script, *flags, before=inside(tmp_path))
    assert "resuming from step 2" in output and "warning" not in output
    assert_same_run(whole, resumed)
    assert math.isfinite(*logged(resumed, "val_loss")) and list(resumed.glob("samples/step-4/0000*"))

    _, script, *flags = shlex.split(output.splitlines()[-1].removeprefix("Try it: "))
    if task == "dit":
        assert flags.pop() == "--prompt=number 0"
        flags += ["--prompt", "a cat", "--frames", 4, "--steps", 10]  # as in the page
    run(tmp_path / script, *flags, *([] if task == "vae" else ["--format", "png"]), before=inside(tmp_path))

    monkeypatch.chdir(tmp_path)
    names = {}
    exec(python_blocks("python.md")[list(TRAINERS).index(trainer.script)], names)
    if task == "vae":
        assert names["video"].shape == (1, 3, 4, 32, 32)
        assert 15 < json.loads((tmp_path / "runs/eval/vae/metrics.json").read_text())["psnr"] < 60
    else:
        [written] = map(read_frames, tmp_path.glob("samples/0*"))
        assert (names["video"][0].int() - torch.from_numpy(written)).abs().max() <= 1


def test_two_ranks_give_one_process_gradients(tmp_path):
    def gradients(out, batch_size, ranks):
        dump = on_call("torch.nn.utils.clip_grad_norm_", [1], SAVE_GRADIENTS.format(path=f"{out}.grad"), range(ranks))
        flags = ["--size", 16, "--frames", 2, *QUIET, "--steps", 1, "--batch-size", batch_size]
        run("train_dit.py", "--out", out, *flags, ranks=ranks, before=dump)
        return torch.cat([gradient.flatten() for gradient in torch.load(f"{out}.grad{ranks - 1}")])

    assert error(gradients(tmp_path / "two", 2, ranks=2), gradients(tmp_path / "one", 4, ranks=1)) < 1e-5
    assert logged(tmp_path / "two") == pytest.approx(logged(tmp_path / "one"), rel=1e-5)


def test_a_stored_run_continues_and_is_scored(tmp_path):
    project = unpack("0.2", tmp_path)
    assert_continues(project, "0.2", "dit", ["train_dit.py", "--resume", "runs/dit"])
    flags = ["--ckpt", "runs/dit", "--data", "few", "--steps", 2, "--num-sample", 2, "--windows", 4]
    run("eval_dit.py", *flags, before=inside(project))
    scores = json.loads((project / "runs/eval-dit/dit/metrics.json").read_text())
    assert scores["frame_distance"] > scores["true_frame_distance"] and scores["psnr"] < scores["control_psnr"]
