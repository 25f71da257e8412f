"""--shard gives the numbers of DDP, and never gathers the whole network."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from models.runtime.checkpoint import list_checkpoints, read_model, read_shards
from tests import wan22_files
from tests.datasets import write_mix
from tests.footage import gif_folder, read_frames
from tests.launch import Job, logged, refuse, run
from tests.reference import error
from tests.runs import KILL, POISON, QUIET, assert_equal, assert_same_run, at_steps

# Three batches of validation give the ranks uneven work.
WATCHED = ["--val-every", 2, "--sample-every", 2, "--set", "val_samples=6", "previews=1", "sampling.steps=2"]
STDIT = ["--preset", "tiny", "--size", 16, "--frames", 3, *QUIET, "--set", "model.depth=1"]
WAN = ["--size", "16x32", "--frames", 5, "--workers", 0, "--fps", 10, *QUIET]


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return wan22_files.write_layouts("t2v", tmp_path_factory.mktemp("wan"))


def assert_close_runs(sharded, plain, tolerance=1e-4):
    for key in ("loss", "grad_norm", "val_loss", "val_loss_fixed"):
        assert logged(sharded, key) == pytest.approx(logged(plain, key), rel=tolerance), key
    got, want = (read_shards(max(list_checkpoints(out).items())[1]) for out in (sharded, plain))
    assert got.keys() == want.keys()
    for part in ("weight", "ema", "exp_avg", "exp_avg_sq", "step"):
        assert error(*(torch.cat([s[name][part].flatten() for name in want]) for s in (got, want))) < 10 * tolerance


def compare(folder, flags, ranks, shard=(), tolerance=1e-4):
    sharded, plain = folder / "sharded", folder / "plain"
    for out, own in ((sharded, ["--shard", *shard]), (plain, [])):
        output = run("train_dit.py", *flags, *WATCHED, "--steps", 2, *own, "--out", out, ranks=ranks)
        assert "warning" not in output.lower()
    assert_close_runs(sharded, plain, tolerance)
    ours, theirs = (sorted(out.glob("samples/step-2/0*")) for out in (sharded, plain))
    assert ours and logged(plain, "val_loss")
    for a, b in zip(ours, theirs, strict=True):
        assert abs(read_frames(a).astype(int) - read_frames(b)).mean() < 1 + 400 * tolerance
    return sharded, plain


@pytest.mark.parametrize(
    "ranks, flags, shard",
    [(3, ["--grad-accum", 2, "--grad-checkpoint"], []), (4, ["--sp-size", 2], ["--shard-size", 2])],
    ids=["three ranks, accumulated", "two copies, sequence-parallel"],
)
def test_stdit(clips, tmp_path, ranks, flags, shard):
    runs = compare(tmp_path, [*STDIT, "--data", clips, *flags], ranks, shard)
    assert_equal(*(read_model(out)["model"]["fps_embedder.mlp.0.weight"] for out in runs))  # which is frozen


def test_a_mix_of_stills_and_clips_from_a_cache(tmp_path):
    gif_folder(tmp_path / "data", clips=4)
    gif_folder(tmp_path / "stills", clips=0, stills=3)
    stills = {"dataset_kwargs": {"data": "stills"}, "dataloader_kwargs": {"batch_size": 1}, "loss_weight": 0.5}
    mix = write_mix(tmp_path, [0, 1], {"dataset_kwargs": {"data": "data"}}, stills)
    compare(tmp_path, [*STDIT, "--mix", mix, "--cache", tmp_path / "cache"], 2)


def test_all_weights_of_a_wan_expert(wan, clips, tmp_path):
    compare(tmp_path, [*WAN, "--init", *wan["original"], "--expert", "low", "--data", clips, "--offload"], 3)


def test_lora_in_bf16_on_scaled_fp8(wan, clips, tmp_path):
    file, *encoders = wan["single"]
    stored, header, _ = wan22_files.scaled_fp8(load_file(file), "tensors")
    save_file(stored, tmp_path / "wan.safetensors", header)
    (tmp_path / "config.json").write_text(json.dumps({"num_heads": 3}))
    flags = [*WAN, "--init", tmp_path / "wan.safetensors", *encoders, "--data", clips, "--lora-rank", 3]
    compare(tmp_path, [*flags, "--precision", "bf16"], 2, tolerance=0.02)


def test_a_killed_run_resumes_exactly_and_moves_to_ddp_and_other_world_sizes(tmp_path):
    flags = ["train_dit.py", *STDIT, "--steps", 4, "--save-every", 2]
    whole, killed, plain = tmp_path / "whole", tmp_path / "killed", tmp_path / "plain"
    run(*flags, "--shard", "--batch-size", 3, "--out", whole, ranks=2)
    assert Job(*flags, "--shard", "--batch-size", 3, "--out", killed, ranks=2, before=at_steps([4], KILL, [1])).wait()
    assert "resuming from step 2" in run("train_dit.py", "--resume", killed, ranks=2)
    assert_same_run(killed, whole)

    run("train_dit.py", "--resume", killed, "--steps", 5, "--no-shard", "--batch-size", 6)
    run("train_dit.py", "--resume", killed, "--steps", 7, "--shard", "--batch-size", 2, ranks=3)
    run(*flags, "--steps", 7, "--batch-size", 6, "--out", plain)
    assert_close_runs(killed, plain)


COUNT_GATHERED = """
import torch, models.stdit as stdit
from torch.distributed.tensor import DTensor
blocks, forward, init = [], stdit.Block.forward, stdit.Block.__init__
def counting(self, *inputs):
    gathered = sum(not isinstance(block.mlp.fc1.weight, DTensor) for block in blocks)
    print("gathered", gathered, self.mlp.fc1.weight.dtype, flush=True)
    return forward(self, *inputs)
stdit.Block.forward = counting
stdit.Block.__init__ = lambda self, config: (init(self, config), blocks.append(self))[0]
"""


def test_one_block_is_whole_at_a_time_and_autocast_has_nothing_to_copy(tmp_path):
    flags = [*STDIT, "--set", "model.depth=2", *WATCHED, "--steps", 1, "--precision", "bf16", "--grad-checkpoint"]
    output = run("train_dit.py", *flags, "--shard", "--out", tmp_path, before=COUNT_GATHERED)
    assert {line[line.index("gathered") :] for line in output.splitlines() if "gathered" in line} == {
        "gathered 1 torch.bfloat16"
    }


def test_a_failure_on_one_rank_costs_no_step(tmp_path):
    """Rank 1 fails within a block in validation, and rank 0 in its preview. Then rank 1's gradient is not finite."""
    failure = "raise MemoryError"
    fail = "import torch, models.stdit as s\nplain = s.MLP.forward\nfailed = []\n"
    fail += "def forward(self, x):\n"
    fail += "    is_due = not self.training and x.dim() == 4 and (RANK == 1 or len(x) == 2 and x.shape[1] == 3)\n"
    fail += f"    if is_due: {failure}\n    return plain(self, x)\ns.MLP.forward = forward\n"
    flags = ["train_dit.py", *STDIT, "--batch-size", 3, "--steps", 4, "--shard"]
    poison = at_steps([3], POISON, [1])
    output = run(*flags, *WATCHED, "--out", tmp_path / "failing", ranks=2, before=poison + fail)
    assert "validation failed" in output and "the preview failed" in output and "step 3: the gradient is not" in output
    run(*flags, "--out", tmp_path / "quiet", ranks=2, before=poison)
    assert_same_run(tmp_path / "failing", tmp_path / "quiet")


def test_fp16_scales_its_loss_as_ddp_does(tmp_path):
    flags = ["train_dit.py", *STDIT, "--precision", "fp16", "--steps", 6]
    runs = tmp_path / "sharded", tmp_path / "plain"
    for out, flag in zip(runs, ("--shard", "--no-shard"), strict=True):
        run(*flags, flag, "--out", out, ranks=2)
    assert logged(runs[0], "skipped") == logged(runs[1], "skipped") and logged(runs[0], "grad_norm")[-1]
    assert logged(runs[0]) == pytest.approx(logged(runs[1]), rel=0.01)


@pytest.mark.parametrize(
    "flags, before, cause",
    [
        (["--preset", "pixel", "--shard"], "", "--set muon=0"),
        (["--shard-size", 2], "", "needs --shard"),
        (["--preset", "world", "--shard", "--set", "muon=0"], "", "STDiT and Wan"),
        (["--shard"], "import torch; torch.__version__ = type(torch.__version__)('2.7.1')", "torch 2.8 or later"),
    ],
)
def test_refusals(tmp_path, flags, before, cause):
    assert cause in refuse("train_dit.py", *flags, "--out", tmp_path, before=before)
