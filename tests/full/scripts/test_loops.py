"""The properties of the loop, which each trainer has a copy of. A new trainer joins in tests/runs.py."""

import re
import shutil
import signal

import pytest
import torch

from models.runtime.checkpoint import list_checkpoints, read_shards, read_state
from tests.launch import Job, lines, logged, refuse, run
from tests.npu import with_npu
from tests.reference import error
from tests.runs import KILL, POISON, SAVE_GRADIENTS, TRAINERS, assert_same_run, at_steps, contents, on_call


@pytest.fixture(scope="module")
def reference(trainer, tmp_path_factory):
    """An uninterrupted run of ten steps, with checkpoints at 4, 8 and 10."""
    out = tmp_path_factory.mktemp("reference")
    run(*trainer.command(out, "--steps", 10, "--save-every", 4))
    return out


@pytest.fixture
def copy(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


def test_exact_resume_after_a_kill(trainer, tmp_path):
    ranks = 2 if trainer.buckets else 1
    flags = [*trainer.hard_flags(tmp_path), "--steps", 9, "--save-every", 2, "--decay-steps", 4]
    run(*trainer.command(tmp_path / "whole", *flags), ranks=ranks)
    command = trainer.command(tmp_path / "killed", *flags)
    kill = on_call("torch.Tensor.backward", [12], KILL, (ranks - 1,))  # in step 6
    assert Job(*command, ranks=ranks, before=kill).wait() != 0
    assert "resuming from step 4" in run(*command, ranks=ranks)
    assert_same_run(tmp_path / "whole", tmp_path / "killed")
    assert read_state(tmp_path / "whole/checkpoints/step-9")["places"]["0"][0] > 0, "the run must cross an epoch"


def test_a_signal_to_one_rank_saves_on_all(trainer, tmp_path):
    number = dict(zip(TRAINERS, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1), strict=True))[
        trainer.script
    ]
    send = at_steps([3], f"os.killpg(0, {int(number)}); time.sleep(0.3)", (1,))  # to its group, as torchrun does
    assert "stopped at step 3" in run(*trainer.command(tmp_path, "--steps", 99, "--workers", 1), ranks=2, before=send)
    assert list(list_checkpoints(tmp_path)) == [3] and read_state(list_checkpoints(tmp_path)[3])["shards"] == 2


def test_another_world_size(trainer, tmp_path):
    """At one global batch, the run goes on as it would have: optimiser state, EMA and data all came along."""
    flags = ["--data", trainer.without_stills(tmp_path), "--steps", 6, "--save-every", 3]
    two, other = tmp_path / "two", tmp_path / "other"
    run(*trainer.command(two, *flags, "--batch-size", 3), ranks=2)
    shutil.rmtree(shutil.copytree(two, other) / "checkpoints/step-6")
    ranks = 3 if trainer.buckets else 1
    output = run(*trainer.command(other, *flags, "--batch-size", 6 // ranks), ranks=ranks)
    assert f"global batch was 6 on 2 ranks, and is now 6 on {ranks}" in output
    assert logged(other) == pytest.approx(logged(two), rel=1e-4)
    got, want = (read_shards(out / "checkpoints/step-6") for out in (other, two))
    for part in ("weight", "ema", "exp_avg", "exp_avg_sq", "step"):
        assert error(*(torch.cat([s[name][part].flatten() for name in want]) for s in (got, want))) < 1e-3


def test_the_update(trainer, tmp_path, tmp_path_factory):
    """Adam's first moments hold the clipped gradient, its first step is the rate, and the EMA warms up."""
    flags = ["--steps", 3, "--save-every", 1, "--grad-clip", 1e-4, "--warmup-steps", 0, "--decay-steps", 3]
    flags += ["--data", trainer.without_stills(tmp_path_factory.mktemp("moving"))]  # MAR has no loss on a still
    run(*trainer.command(tmp_path, *flags, "--lr", 3e-4, "--set", "adam.betas=0.5,0.9", "adam.eps=1e-20"))
    assert logged(tmp_path, "lr") == pytest.approx([3e-4, 2e-4, 1e-4]) and logged(tmp_path, "grad_norm")[0] > 1e-3
    first, second, _ = map(read_shards, list_checkpoints(tmp_path).values())
    moments = torch.cat([entry["exp_avg"].flatten() for entry in first.values()])
    assert moments.norm() == pytest.approx(0.5 * 1e-4, rel=1e-2)
    for name, entry in second.items():
        update = (entry["exp_avg"] / 0.75) / ((entry["exp_avg_sq"] / 0.19).sqrt() + 1e-20)
        torch.testing.assert_close(entry["weight"], first[name]["weight"] - 2e-4 * update, rtol=0, atol=1e-6)
        torch.testing.assert_close(entry["ema"], entry["weight"].lerp(first[name]["ema"], 2 / 11), rtol=0, atol=1e-6)


def gradients(trainer, reference, out, *flags, ranks=1):
    dump = on_call("torch.nn.utils.clip_grad_norm_", [1], SAVE_GRADIENTS.format(path=f"{out}.grad"), range(ranks))
    run(*trainer.command(out, "--steps", 1, "--init", reference, *flags), ranks=ranks, before=dump)
    return torch.load(f"{out}.grad{ranks - 1}")


def test_two_ranks_give_one_process_gradients(trainer, reference, tmp_path):
    common = ["--data", trainer.without_stills(tmp_path)]
    want = gradients(trainer, reference, tmp_path / "one", *common, "--batch-size", 4)
    flags = ["--batch-size", 1, "--grad-accum", 2, "--grad-checkpoint"]
    got = gradients(trainer, reference, tmp_path / "two", *common, *flags, ranks=2)
    noise = 1e-5 * max(b.norm() for b in want)  # a bias in front of a norm has no gradient but rounding
    assert max(error(a, b) for a, b in zip(got, want, strict=True) if b.norm() > noise) < 1e-4
    assert logged(tmp_path / "two") == pytest.approx(logged(tmp_path / "one"), rel=1e-5)


def test_weights_that_blew_up_replace_nothing(trainer, copy):
    """After one step at this rate, no training loss has yet shown that anything is wrong."""
    before = contents(copy / "checkpoints") | {copy / "model.pt": (copy / "model.pt").read_bytes()}
    refuse(*trainer.command(copy, "--steps", 11, "--lr", 1e12, "--save-every", 1))
    assert before.items() <= contents(copy).items() and list(list_checkpoints(copy)) == [4, 8, 10]


def test_the_save_comes_before_the_preview(trainer, tmp_path):
    kill = on_call("data.cli.log.write_clip", [1], KILL)
    assert Job(*trainer.command(tmp_path, "--steps", 2, "--sample-every", 2), before=kill).wait() != 0
    assert list(list_checkpoints(tmp_path)) == [2]


def test_torchs_own_generator_differs_by_rank_and_step(trainer, tmp_path):
    draw = at_steps([1, 2], "print('drew', torch.rand(()).item())", (0, 1))
    whole = re.findall(
        r"drew (\S+)", run(*trainer.command(tmp_path / "a", "--steps", 2, "--save-every", 1), ranks=2, before=draw)
    )
    assert len(set(whole)) == 4
    if trainer.buckets:
        shutil.rmtree(tmp_path / "a/checkpoints/step-2")
        resumed = re.findall(r"drew (\S+)", run(*trainer.command(tmp_path / "a", "--steps", 2), ranks=2, before=draw))
        assert set(resumed) == set(whole[2:])


def test_a_bad_gradient_on_one_rank_skips_the_step_on_all(trainer, tmp_path):
    flags = ["--steps", 4, "--save-every", 1, "--log-every", 4]
    assert "step 3" in run(*trainer.command(tmp_path, *flags), ranks=2, before=at_steps([3], POISON, (1,)))
    assert [(line["step"], line.get("skipped")) for line in lines(tmp_path / "metrics.jsonl")] == [(3, True), (4, None)]
    entries = read_shards(list_checkpoints(tmp_path)[4]).values()
    assert all(entry["step"] == 3 and entry["ema"].isfinite().all() for entry in entries)


def test_a_save_that_falls_on_a_skipped_step_is_made_at_the_next(trainer, tmp_path):
    flags = ["--steps", 8, "--save-every", 6, "--keep-every", 3]
    run(*trainer.command(tmp_path, *flags), before=at_steps([3, 4], POISON))
    kept = {step: (path / "keep").exists() for step, path in list_checkpoints(tmp_path).items()}
    assert kept == {5: True, 6: True, 8: False}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision(trainer, reference, tmp_path, precision):
    """In fp16 the norm is the true one, so gradients were unscaled before they were clipped."""
    small_scale = (
        "import torch, functools; torch.amp.GradScaler = functools.partial(torch.amp.GradScaler, init_scale=256)"
    )
    run(*trainer.command(tmp_path, "--steps", 10, "--precision", precision), before=small_scale)
    assert logged(tmp_path) == pytest.approx(logged(reference), rel=0.02) and logged(tmp_path) != logged(reference)
    assert logged(tmp_path, "grad_norm")[0] == pytest.approx(logged(reference, "grad_norm")[0], rel=0.1)


def test_the_timeout_ends_a_stall(trainer, tmp_path):
    stall = at_steps([1], "time.sleep(600)", (1,))
    job = Job(*trainer.command(tmp_path, "--steps", 2, "--timeout", 0.1), ranks=2, before=stall)
    assert job.wait(60) != 0 and re.search("Timed out|timeout", job.output), job.output


def test_a_step_reads_from_the_device_once(trainer, reference, tmp_path):
    """On the simulated NPU, which counts."""
    report = "print('reads', len(sys.modules['torch_npu'].reads))"
    count = with_npu() + on_call("torch.Tensor.backward", range(9), report)
    output = run(*trainer.command(tmp_path, "--device", "npu", "--steps", 3), before=count)
    reads = [int(number) for number in re.findall(r"reads (\d+)", output)]
    assert reads[3] - reads[2] == 1
    # The patch autoencoder has another memory layout there, and Adam scales up the different rounding.
    assert logged(tmp_path) == pytest.approx(logged(reference)[:3], rel=1e-2)
