"""What every trainer promises about kills, signals, clusters, damage, bad numbers and devices.

A trainer joins by adding its name, with flags for a small run and for another model, to TRAINERS.
"""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import time
from copy import copy as duplicate

import pytest
import torch

from models.runtime.checkpoint import list_checkpoints, read_model, read_shards, read_state
from tests.footage import gif_folder, people_folder
from tests.launch import ROOT, Job, lines, logged, refuse, run, torchrun, wait_for_step, without
from tests.models.test_weights import zero_some
from tests.npu import with_npu
from tests.reference import error

POSE = ROOT / "tests/inputs/pose.txt"
TRAINERS = {
    "train_dit.py": dict(
        small=["--size", 16, "--frames", 2],
        buckets={"16x16": {"1": [1, 2], "4": [0.7, 1]}, "8x16": {"2": [1, 2]}},
        other_model=["--preset", "small"],
        use=lambda out: ["sample.py", "--ckpt", out, "--prompt", "a card", "--steps", 2],
    ),
    "train_mar.py": dict(
        small=["--size", 16, "--frames", 2, "--iterations", 2],
        other_model=["--condition", "preceding"],
        use=lambda out: ["sample.py", "--ckpt", out, "--image", ROOT / "tests/inputs/media/cmyk.jpg", "--steps", 4],
    ),
    "train_pose.py": dict(
        small=["--size", "16x12", "--lr", 5e-4],  # at its own rate, so short a warm-up makes rounding errors grow
        make_data=people_folder,
        other_model=["--prediction", "noise"],
        use=lambda out: ["sample.py", "--ckpt", out, "--image", ROOT / "tests/inputs/media/cmyk.jpg", "--pose", POSE],
    ),
    "train_vae.py": dict(
        small=["--size", 16, "--frames", 2],
        other_model=["--preset", "small"],
        use=lambda out: ["eval_vae.py", "--vae", out],
    ),
}
QUIET = ["--log-every", 1, "--sample-every", 0, "--val-every", 0, "--warmup-steps", 2, "--batch-size", 2]
slow = pytest.mark.slow


class Trainer:
    buckets = None

    def __init__(self, script, folder):
        self.script = script
        vars(self).update(TRAINERS[script])
        self.clips = self.make_data(folder)

    def make_data(self, folder):
        return gif_folder(folder, clips=9, stills=4)

    def command(self, out, *flags):
        return [self.script, "--data", self.clips, "--out", out, *self.small, *QUIET, *flags]

    def without_stills(self, folder):
        """Data of one bucket, whose global batches do not depend on the number of ranks."""
        return shutil.copytree(self.clips, folder / "data", ignore=shutil.ignore_patterns("*.png"))

    def hard_flags(self, folder):
        """Workers, accumulation and, if the trainer has them, buckets."""
        (folder / "buckets.json").write_text(json.dumps(self.buckets))
        return ["--workers", 1, "--grad-accum", 2, *(["--buckets", folder / "buckets.json"] * bool(self.buckets))]


@pytest.fixture(scope="module", params=TRAINERS)
def trainer(request, tmp_path_factory):
    return Trainer(request.param, tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def reference(trainer, tmp_path_factory):
    """An uninterrupted run of ten steps, with checkpoints at 4, 8 and 10."""
    out = tmp_path_factory.mktemp("reference")
    run(*trainer.command(out, "--steps", 10, "--save-every", 4))
    return out


@pytest.fixture
def copy(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


def assert_same_run(a, b):
    assert logged(a, "step") == logged(b, "step") and logged(a) == logged(b)
    assert_equal(*(read_shards(max(list_checkpoints(out).items())[1]) for out in (a, b)))
    assert_equal(read_model(a)["model"], read_model(b)["model"])


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def on_call(target, numbers, action, ranks=(0,)):
    """Code for `before`: on these calls of a function, on these ranks, first run `action`, which may change `args`."""
    module = ".".join(part for part in target.split(".")[:-1] if part.islower())
    return (
        f"import os, signal, time, torch, {module}\n"
        f"def wrapped(*args, calls=[], original={target}, **options):\n"
        f"    calls.append(0)\n"
        f"    if RANK in {ranks} and len(calls) in {numbers}: {action}\n"
        f"    return original(*args, **options)\n"
        f"{target} = wrapped\n"
    )


def at_steps(steps, action, ranks=(0,)):
    """In the backward pass of these steps. One throw-away pass comes before the first."""
    return on_call("torch.Tensor.backward", [step + 1 for step in steps], action, ranks)


KILL = "os.kill(os.getpid(), signal.SIGKILL)"
POISON = "args = (args[0] * float('nan'),)"


@pytest.mark.each_trainer
def test_twenty_steps_equal_ten_and_ten(trainer, copy, tmp_path):
    run(*trainer.command(tmp_path / "whole", "--steps", 20))
    assert "--steps changed from 10 to 20" in run(*trainer.command(copy, "--steps", 20))
    assert_same_run(tmp_path / "whole", copy)
    before = contents(copy)
    assert "finished" in run(*trainer.command(copy, "--steps", 20)) and contents(copy) == before


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow), 3])
def test_exact_resume_after_a_kill(trainer, tmp_path, ranks):
    flags = [*trainer.hard_flags(tmp_path), "--steps", 9, "--save-every", 2, "--decay-steps", 4]
    run(*trainer.command(tmp_path / "whole", *flags), ranks=ranks)
    command = trainer.command(tmp_path / "killed", *flags)
    kill = on_call("torch.Tensor.backward", [12], KILL, (ranks - 1,))  # in step 6
    assert Job(*command, ranks=ranks, before=kill).wait() != 0
    assert "resuming from step 4" in run(*command, ranks=ranks)
    assert_same_run(tmp_path / "whole", tmp_path / "killed")
    assert read_state(tmp_path / "whole/checkpoints/step-9")["places"]["0"][0] > 0, "the run must cross an epoch"


@pytest.mark.parametrize("write", [1, 4, 6, *(pytest.param(n, marks=slow) for n in (2, 3, 5, 7, 10, 12))])
def test_exact_resume_after_a_kill_in_a_save(trainer, reference, tmp_path, write):
    """A save waits for the disk six times: four files, their folder, and that folder's new name."""
    command = trainer.command(tmp_path, "--steps", 10, "--save-every", 10 if write <= 6 else 5)
    assert Job(*command, before=on_call("os.fsync", [write], KILL)).wait() == -signal.SIGKILL
    run(*command)
    assert_same_run(reference, tmp_path)


def processes_of(out):
    found = subprocess.run(["ps", "-eo", "pid=,stat=,args=", "-ww"], capture_output=True, text=True, check=True).stdout
    return [int(line.split()[0]) for line in found.splitlines() if str(out) in line and line.split()[1][0] != "Z"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_to_one_rank_saves_on_all(trainer, tmp_path, number):
    send = at_steps([3], f"os.killpg(0, {int(number)}); time.sleep(0.3)", (1,))  # to its group, as torchrun does
    assert "stopped at step 3" in run(*trainer.command(tmp_path, "--steps", 99, "--workers", 1), ranks=2, before=send)
    assert list(list_checkpoints(tmp_path)) == [3] and read_state(list_checkpoints(tmp_path)[3])["shards"] == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=slow)])
@pytest.mark.slow
def test_a_signal_to_torchrun_saves_and_leaves_no_process(trainer, tmp_path, number):
    launcher = torchrun(2, *trainer.command(tmp_path, "--steps", 99999, "--workers", 2, "--save-every", 0))
    try:
        wait_for_step(tmp_path, 3)
        assert len(processes_of(tmp_path)) >= 7
    finally:
        launcher.send_signal(number)
        launcher.wait(60)
    assert list(list_checkpoints(tmp_path)) == logged(tmp_path, "step")[-1:] and not processes_of(tmp_path)


@pytest.mark.slow
def test_another_cluster(trainer, tmp_path):
    """At one global batch, the run goes on as it would have: optimiser state, EMA and data all came along."""
    trainer = duplicate(trainer)
    trainer.clips = trainer.without_stills(tmp_path)
    run(*trainer.command(tmp_path / "2", "--steps", 3, "--batch-size", 3), ranks=2)
    for name in ("1", "3", "smaller"):
        shutil.copytree(tmp_path / "2", tmp_path / name)
    for ranks in (2, 1, 3):
        run(*trainer.command(tmp_path / str(ranks), "--steps", 6, "--batch-size", 6 // ranks), ranks=ranks)
        assert logged(tmp_path / str(ranks)) == pytest.approx(logged(tmp_path / "2"), rel=1e-4)
        got, want = (read_shards(tmp_path / name / "checkpoints/step-6") for name in (str(ranks), "2"))
        for part in ("weight", "ema", "exp_avg", "exp_avg_sq", "step"):
            assert error(*(torch.cat([s[name][part].flatten() for name in want]) for s in (got, want))) < 1e-3
    output = run(*trainer.command(tmp_path / "smaller", "--steps", 4, "--batch-size", 3))
    assert "global batch was 6 on 2 ranks, and is now 3 on 1" in output


def test_another_batch_size_keeps_the_place_in_the_data(trainer, tmp_path):
    command = trainer.command(tmp_path / "run", "--data", trainer.without_stills(tmp_path))
    run(*command, "--steps", 2, "--batch-size", 2)
    run(*command, "--steps", 3, "--batch-size", 1)
    assert read_state(tmp_path / "run/checkpoints/step-3")["places"]["0"] == [0, 5]


def test_the_ema_warms_up(trainer, tmp_path):
    run(*trainer.command(tmp_path, "--steps", 2, "--save-every", 1))
    first, second = map(read_shards, list_checkpoints(tmp_path).values())
    for name, entry in second.items():
        torch.testing.assert_close(entry["ema"], entry["weight"].lerp(first[name]["ema"], 2 / 11), rtol=0, atol=1e-6)


SAVE_GRADIENTS = "torch.save([p.grad.clone() for p in args[0]], {path!r} + str(RANK))"  # as they reach clipping


def gradients(trainer, reference, out, *flags, ranks=1):
    dump = on_call("torch.nn.utils.clip_grad_norm_", [1], SAVE_GRADIENTS.format(path=f"{out}.grad"), range(ranks))
    run(*trainer.command(out, "--steps", 1, "--init", reference, *flags), ranks=ranks, before=dump)
    return torch.load(f"{out}.grad{ranks - 1}")


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("checkpointing", [[], ["--grad-checkpoint"]], ids=["stored", "recomputed"])
def test_two_ranks_give_one_process_gradients(trainer, reference, tmp_path, accumulate, checkpointing):
    common = ["--data", trainer.without_stills(tmp_path)]
    want = gradients(trainer, reference, tmp_path / "one", *common, "--batch-size", 4)
    flags = ["--batch-size", 2 // accumulate, "--grad-accum", accumulate, *checkpointing]
    got = gradients(trainer, reference, tmp_path / "two", *common, *flags, ranks=2)
    noise = 1e-5 * max(b.norm() for b in want)  # a bias in front of a norm has no gradient but rounding
    assert max(error(a, b) for a, b in zip(got, want, strict=True) if b.norm() > noise) < 1e-4
    assert logged(tmp_path / "two") == pytest.approx(logged(tmp_path / "one"), rel=1e-5)


def test_another_model_or_task_is_refused(trainer, copy):
    before = contents(copy)
    message = refuse(*trainer.command(copy, "--steps", 12, *trainer.other_model))
    assert "another model" in message and " was " in message and contents(copy) == before
    frozen = torch.load(copy / "checkpoints/step-10/frozen.pt")
    torch.save(frozen | {"task": "other"}, copy / "checkpoints/step-10/frozen.pt")
    assert "'other'" in refuse(*trainer.command(copy, "--steps", 12))


def test_a_changed_rate_or_data_continues(trainer, copy, tmp_path):
    assert "--lr changed" in run(*trainer.command(copy, "--steps", 11, "--lr", 0.125))
    assert logged(copy, "lr")[-1] == 0.125
    epoch = read_state(list_checkpoints(copy)[11])["places"]["0"][0]
    moved = shutil.copytree(trainer.clips, tmp_path / "moved")
    assert "new epoch" not in run(
        *trainer.command(shutil.copytree(copy, tmp_path / "b"), "--steps", 12, "--data", moved)
    )
    min([*moved.rglob("*.gif"), *moved.rglob("*.jpg")]).unlink()
    assert "new epoch" in run(*trainer.command(copy, "--steps", 12, "--data", moved))
    assert read_state(list_checkpoints(copy)[12])["places"]["0"] == [epoch + 1, 1]


def test_a_second_launch_is_refused(trainer, tmp_path):
    first = Job(*trainer.command(tmp_path, "--steps", 3), before=at_steps([2], "time.sleep(600)"))
    try:
        wait_for_step(tmp_path, 1)
        before = contents(tmp_path)
        assert "in use" in refuse(*trainer.command(tmp_path, "--steps", 3)) and contents(tmp_path) == before
    finally:
        first.kill()


def test_other_folders_are_not_overwritten(trainer, copy, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/model.pt").write_text("a year's work")
    assert "not a run folder" in refuse(*trainer.command(tmp_path / "mine"))
    assert contents(tmp_path / "mine") == {tmp_path / "mine/model.pt": b"a year's work"}
    shutil.rmtree(copy / "checkpoints")
    assert "--init" in refuse(*trainer.command(copy))


@pytest.mark.parametrize("harm", ["truncate", "remove", "flip", "state"])
def test_damage_falls_back(trainer, reference, copy, harm):
    file = copy / "checkpoints/step-10" / ("state.json" if harm == "state" else "shard-0.pt")
    content = file.read_bytes()
    middle = len(content) // 2
    file.write_bytes(content[:middle] + (bytes(4096) + content[middle + 4096 :]) * (harm == "flip"))
    if harm == "remove":
        file.unlink()
    assert re.search(f"{file.name}.*falling back to step-8", run(*trainer.command(copy, "--steps", 10)))
    assert_same_run(reference, copy)


def test_a_full_disk_leaves_checkpoints_whole(trainer, copy):
    before = contents(copy / "checkpoints") | {copy / "model.pt": (copy / "model.pt").read_bytes()}
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))"
    assert "cannot write" in refuse(*trainer.command(copy, "--steps", 11), before=limit)
    assert before.items() <= contents(copy).items() and list(list_checkpoints(copy)) == [4, 8, 10]


@pytest.mark.parametrize("harm", ["remove", "zero"])
def test_a_lost_model_pt_comes_back(trainer, reference, copy, harm):
    if harm == "zero":
        zero_some(copy / "model.pt", max(read_model(copy)["model"].values(), key=torch.count_nonzero))
        assert "damaged" in refuse(*trainer.use(copy), "--out", copy.parent / "used")
    else:
        (copy / "model.pt").unlink()
    assert "finished" in run(*trainer.command(copy, "--steps", 10))
    assert_same_run(reference, copy)


def test_which_checkpoints_stay(trainer, copy):
    run(*trainer.command(copy, "--steps", 15, "--save-every", 1, "--keep-every", 8))
    assert sorted(os.listdir(copy / "checkpoints")) == ["step-13", "step-14", "step-15", "step-8"]
    output = run(*trainer.command(copy, "--steps", 17, "--save-every", 0, "--keep-every", 8, "--init", "other.pt"))
    assert sorted(list_checkpoints(copy)) == [8, 15, 16, 17] and "continues from its own weights" in output


@pytest.mark.parametrize("release", ["this", "0.1"])
def test_once_kept_always_kept(trainer, copy, release):
    run(*trainer.command(copy, "--steps", 12, "--save-every", 0, "--keep-every", 4))
    if release == "0.1":
        for marker in copy.glob("checkpoints/*/keep"):
            marker.unlink()
    run(*trainer.command(copy, "--steps", 17, "--save-every", 1))
    assert list(list_checkpoints(copy)) == [4, 8, 12, 15, 16, 17]


@pytest.mark.slow
def test_resume_needs_only_the_run_folder(trainer, reference, tmp_path):
    """The run is launched with relative paths, and continued from another working directory."""
    shutil.copytree(trainer.clips, tmp_path / "clips")
    launch = [trainer.script, "--data", "clips", "--out", "run", *trainer.small, *QUIET, "--steps", 4]
    run(*launch, before=f"import os; os.chdir({str(tmp_path)!r})")
    output = run(trainer.script, "--resume", tmp_path / "run", "--steps", 7)
    assert re.findall(r"--\S+(?= changed)", output) == ["--steps"]
    assert "saved flags" in run(trainer.script, "--out", tmp_path / "run", "--steps", 10)
    assert_same_run(reference, tmp_path / "run")
    assert "finished" in run(trainer.script, "--resume", tmp_path / "run")

    (tmp_path / "clips").rename(tmp_path / "moved")
    assert "--data" in refuse(trainer.script, "--resume", tmp_path / "run", "--steps", 11)
    run(trainer.script, "--resume", tmp_path / "run", "--steps", 11, "--data", tmp_path / "moved")
    assert "--resume" in refuse(trainer.script, "--resume", tmp_path / "mistyped")
    assert not (tmp_path / "mistyped").exists()


@pytest.mark.each_trainer
def test_a_launch_that_trains_nothing_changes_nothing(trainer, copy, tmp_path):
    other = shutil.copytree(trainer.clips, tmp_path / "other")
    min([*other.rglob("*.gif"), *other.rglob("*.jpg")]).write_bytes(b"broken")
    before = contents(copy)
    assert "finished" in run(*trainer.command(copy, "--steps", 10, "--data", other))
    refuse(*trainer.command(copy, "--steps", 12, "--data", other, *trainer.other_model))
    refuse(*trainer.command(copy, "--steps", 12, "--data", ROOT / ".ci"))
    assert contents(copy) == before
    run(*trainer.command(copy, "--steps", 12, "--data", other, "--dry-run"))
    after = contents(copy)
    assert after.pop(copy / "dry-run.jsonl") and after == before


@pytest.mark.each_trainer
@pytest.mark.parametrize("steps", [11, 18])
def test_weights_that_blew_up_replace_nothing(trainer, copy, steps):
    """After one step at this rate, no training loss has yet shown that anything is wrong."""
    before = contents(copy / "checkpoints") | {copy / "model.pt": (copy / "model.pt").read_bytes()}
    refuse(*trainer.command(copy, "--steps", steps, "--lr", 1e12, "--save-every", 1))
    assert before.items() <= contents(copy).items() and list(list_checkpoints(copy)) == [4, 8, 10]


def test_skipped_steps_in_fp16_are_no_error(trainer, tmp_path):
    output = run(*trainer.command(tmp_path, "--steps", 4, "--precision", "fp16"), before=at_steps([2, 3, 4], POISON))
    assert "finished at step 4" in output and list(list_checkpoints(tmp_path)) == [4]
    run(*trainer.command(tmp_path, "--steps", 5, "--precision", "fp16"))
    scales = [read_state(checkpoint)["scaler"]["scale"] for checkpoint in list_checkpoints(tmp_path).values()]
    assert scales[1] <= scales[0] <= 2**13, "the loss scale was halved three times from 2^16, and must resume"


@pytest.mark.slow
def test_failed_previews_reports_and_prints_cost_no_steps(trainer, reference, tmp_path):
    fail = "raise KeyError('mine')"
    failures = "".join(on_call(f"data.cli.log.{name}", range(99), fail) for name in ("write_clip", "write_report"))
    output = run(*trainer.command(tmp_path / "a", "--steps", 10, "--sample-every", 6), before=failures)
    assert "the preview" in output and "the report" in output and "Traceback" not in output
    assert_same_run(reference, tmp_path / "a")

    closed_pipe = at_steps([2], "read, write = os.pipe(); os.close(read); os.dup2(write, 1); os.dup2(write, 2)")
    run(*trainer.command(tmp_path / "b", "--steps", 10, "--val-every", 6), before=closed_pipe)
    assert_same_run(reference, tmp_path / "b")


def test_the_save_comes_before_the_preview(trainer, tmp_path):
    kill = on_call("data.cli.log.write_clip", [1], KILL)
    assert Job(*trainer.command(tmp_path, "--steps", 2, "--sample-every", 2), before=kill).wait() != 0
    assert list(list_checkpoints(tmp_path)) == [2]


def test_nohup_is_respected(trainer, tmp_path):
    nohup = "import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)\n"
    hang_up = at_steps([2], "os.killpg(0, signal.SIGHUP)")
    assert "finished at step 4" in run(*trainer.command(tmp_path, "--steps", 4), before=nohup + hang_up)


def test_a_second_interrupt_ends_a_hang(trainer, tmp_path):
    job = Job(*trainer.command(tmp_path, "--steps", 9), ranks=2, before=at_steps([2], "time.sleep(600)", (1,)))
    wait_for_step(tmp_path, 1)
    for _ in range(2):  # rank 0 waits inside a collective, where Python runs no handler
        time.sleep(0.7)
        os.kill(job.ranks[0].pid, signal.SIGINT)
    assert job.wait(30) == 128 + signal.SIGINT


def test_a_killed_worker_costs_no_steps(trainer, reference, tmp_path):
    kill = at_steps([3], "[worker.kill() for worker in torch.multiprocessing.active_children()]", (0,))
    message = refuse(*trainer.command(tmp_path, "--steps", 10, "--workers", 1), before=kill)
    [saved] = list_checkpoints(tmp_path)
    assert "--workers" in message and f"saved at step {saved}" in message and 3 <= saved == len(logged(tmp_path))
    run(*trainer.command(tmp_path, "--steps", 10))
    assert_same_run(reference, tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_data_that_vanishes_stops_the_run(trainer, tmp_path, ranks):
    """Most of these files have not been read, and so kept in memory, by the first step."""
    clips = tmp_path / "clips"
    for copy in range(40):
        shutil.copytree(trainer.clips, clips / str(copy))
    vanish = at_steps([1], f"os.rename({str(clips)!r}, {str(tmp_path / 'gone')!r})")
    command = trainer.command(tmp_path / "run", "--steps", 400, "--data", clips, "--batch-size", 1)
    assert "could not be read" in refuse(*command, ranks=ranks, before=vanish)
    assert list(list_checkpoints(tmp_path / "run")) == logged(tmp_path / "run", "step")[-1:]


def test_the_log_survives_an_editor(trainer, reference, copy):
    (copy / "metrics.jsonl").write_bytes((copy / "metrics.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    run(*trainer.command(copy, "--steps", 11))
    assert logged(copy)[:10] == logged(reference)


def test_torchs_own_generator_differs_by_rank_and_step(trainer, tmp_path):
    draw = at_steps([1, 2], "print('drew', torch.rand(()).item())", (0, 1))
    whole = re.findall(r"drew (\S+)", run(*trainer.command(tmp_path / "a", "--steps", 2), ranks=2, before=draw))
    run(*trainer.command(tmp_path / "b", "--steps", 1), ranks=2)
    resumed = re.findall(r"drew (\S+)", run(*trainer.command(tmp_path / "b", "--steps", 2), ranks=2, before=draw))
    assert len(set(whole)) == 4 and set(resumed) == set(whole[2:])


def test_a_newer_format_is_refused(trainer, copy):
    torch.save(torch.load(copy / "model.pt") | {"format": 99}, copy / "model.pt")
    assert "format 99" in refuse(*trainer.command(copy.parent / "new", "--init", copy))
    (copy / "checkpoints/step-10/state.json").write_text('{"format": 99}')
    assert "format 99" in refuse(*trainer.command(copy, "--steps", 11)) and 10 in list_checkpoints(copy)


def test_a_bad_gradient_on_one_rank_skips_the_step_on_all(trainer, tmp_path):
    flags = ["--steps", 4, "--save-every", 1, "--log-every", 4]
    assert "step 3" in run(*trainer.command(tmp_path, *flags), ranks=2, before=at_steps([3], POISON, (1,)))
    assert [(line["step"], line.get("skipped")) for line in lines(tmp_path / "metrics.jsonl")] == [(3, True), (4, None)]
    entries = read_shards(list_checkpoints(tmp_path)[4]).values()
    assert all(entry["step"] == 3 and entry["ema"].isfinite().all() for entry in entries)


def test_many_bad_gradients_stop_the_run(trainer, copy):
    before = contents(copy / "checkpoints") | {copy / "model.pt": (copy / "model.pt").read_bytes()}
    message = refuse(*trainer.command(copy, "--steps", 99, "--save-every", 1), before=at_steps(range(1, 99), POISON))
    assert "in a row" in message and before.items() <= contents(copy).items() and max(list_checkpoints(copy)) == 10


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision(trainer, reference, tmp_path, precision):
    """In fp16 the norm is the true one, so gradients were unscaled before they were clipped."""
    small_scale = (
        "import torch, functools; torch.amp.GradScaler = functools.partial(torch.amp.GradScaler, init_scale=256)"
    )
    run(*trainer.command(tmp_path, "--steps", 10, "--precision", precision), before=small_scale)
    assert logged(tmp_path) == pytest.approx(logged(reference), rel=0.02) and logged(tmp_path) != logged(reference)
    assert logged(tmp_path, "grad_norm")[0] == pytest.approx(logged(reference, "grad_norm")[0], rel=0.1)


def test_init_from_a_model_of_an_unknown_preset(trainer, reference, tmp_path):
    ckpt = read_model(reference)
    torch.save(ckpt | {"config": ckpt["config"] | {"preset": "theirs"}}, tmp_path / "model.pt")
    run(*trainer.command(tmp_path / "known", "--steps", 1, "--init", reference))
    run(*trainer.command(tmp_path / "unknown", "--steps", 1, "--init", tmp_path / "model.pt"))
    run(trainer.script, "--resume", tmp_path / "unknown", "--steps", 2)
    assert logged(tmp_path / "unknown")[:1] == logged(tmp_path / "known")


@pytest.mark.slow
def test_one_rank_fails(trainer, tmp_path):
    job = Job(*trainer.command(tmp_path, "--steps", 99), ranks=2, before=at_steps([2], "raise KeyError('mine')", (1,)))
    assert job.wait(60) == 1 and job.output.count("Traceback") == 1 and "KeyError: 'mine'" in job.output


def test_out_of_memory_names_the_flags(trainer, tmp_path):
    message = refuse(*trainer.command(tmp_path), before=at_steps([1], "raise torch.OutOfMemoryError()"))
    assert "--batch-size" in message and "--grad-checkpoint" in message


@slow
def test_the_timeout_ends_a_stall_but_not_slow_work_on_rank_zero(trainer, tmp_path):
    flags = ["--steps", 2, "--timeout", 0.1, "--sample-every", 1, "--save-every", 1]
    pauses = "".join(on_call(f, [1], "time.sleep(7)") for f in ("os.walk", "os.fsync", "data.cli.log.write_clip"))
    run(*trainer.command(tmp_path / "slow", *flags), ranks=2, before=pauses)
    job = Job(*trainer.command(tmp_path / "stalled", *flags), ranks=2, before=at_steps([1], "time.sleep(600)", (1,)))
    assert job.wait(60) != 0 and re.search("Timed out|timeout", job.output), job.output


@pytest.mark.slow
def test_the_simulated_npu(trainer, reference, tmp_path):
    """Training, validation, previews, saving and resuming, with a step reading from the device just once."""
    npu = with_npu()
    count = npu + on_call("torch.Tensor.backward", range(9), "print('reads', len(sys.modules['torch_npu'].reads))")
    output = run(*trainer.command(tmp_path, "--device", "npu", "--steps", 4), before=count)
    reads = [int(number) for number in re.findall(r"reads (\d+)", output)]
    assert [reads[3] - reads[2], reads[4] - reads[3]] == [1, 1]
    run(*trainer.command(tmp_path, "--device", "npu", "--steps", 6, "--sample-every", 6, "--val-every", 6), before=npu)
    # Without channels-last, the patch autoencoder rounds otherwise, and its training amplifies that.
    tolerance = 1e-2 if trainer.script == "train_vae.py" else 1e-3
    assert logged(tmp_path) == pytest.approx(logged(reference)[:6], rel=tolerance)
    assert math.isfinite(*logged(tmp_path, "val_loss")) and list(tmp_path.glob("samples/step-6/0000*"))
    run(*trainer.use(tmp_path), "--out", tmp_path / "used", "--device", "npu", before=npu)


@pytest.mark.each_trainer
def test_a_fork(trainer, reference, tmp_path):
    for folder in ("models", "data"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    text, changes = re.subn(r"(?m)^( +loss = )", r"\g<1>2 * ", (ROOT / trainer.script).read_text())
    (tmp_path / "mine.py").write_text(text)
    for steps in (2, 4):
        run(tmp_path / "mine.py", *trainer.command(tmp_path / "run", "--steps", steps)[1:])
    assert (
        changes == 1 and logged(tmp_path / "run")[0] == 2 * logged(reference)[0] and len(logged(tmp_path / "run")) == 4
    )
    run(*trainer.use(tmp_path / "run"), "--out", tmp_path / "used")


@pytest.mark.slow
def test_speed_figures_and_the_trace(trainer, reference, tmp_path):
    run(*trainer.command(tmp_path, "--steps", 10, "--profile"))
    record = lines(tmp_path / "metrics.jsonl")[-1]
    assert record["samples_per_second"] * record["step_seconds"] == pytest.approx(2)
    assert 0.05 < record["peak_memory_gb"] < 5 and logged(tmp_path) == logged(reference)
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("Optimizer.step#ZeroRedundancyOptimizer.step") == 3


@pytest.mark.long
def test_compile(trainer, reference, tmp_path):
    report = "print('graphs', u.counters['stats']['unique_graphs'], 'breaks', len(u.counters['graph_break']))"
    count = "import torch._dynamo.utils as u\n" + on_call("torch.distributed.destroy_process_group", [1], report)
    job = Job(*trainer.command(tmp_path, "--steps", 10, "--compile", "--grad-checkpoint"), before=count)
    assert job.wait(900) == 0 and re.search(r"graphs [1-9]\d* breaks 0", job.output), job.output
    assert "recompile_limit" not in job.output, job.output
    assert logged(tmp_path) == pytest.approx(logged(reference), rel=1e-4)
    assert read_model(tmp_path)["model"].keys() == read_model(reference)["model"].keys()


@slow
def test_wandb_offline(trainer, tmp_path):
    offline = (
        f"import os; os.environ.update(WANDB_MODE='offline', WANDB_ERROR_REPORTING='false', HOME={str(tmp_path)!r})"
    )
    run(*trainer.command(tmp_path / "run", "--steps", 2, "--wandb", "--sample-every", 2), before=offline)
    [record] = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert repr(logged(tmp_path / "run")[1]).encode() in record.read_bytes() and list(
        record.parent.glob("files/media/*/*")
    )


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--data", "no/such/place"], "no/such/place"),
        (["--data", ROOT / ".ci"], ".ci"),
        (["--size", "0"], "--size"),
        (["--steps", "0"], "--steps"),
        (["--init", "absent.pt"], "absent.pt"),
        (["--init", ROOT / "LICENSE"], "LICENSE"),
        (["--device", "npu"], "torch_npu"),
        (["--wandb"], "pip install wandb"),
        (["--stepz", "1"], "--stepz"),
        (["--workers", "1000000000"], "--workers"),
        (["--init", "absent.pt", "--dry-run"], "absent.pt"),
        *[(["--device", "cuda"], "--device cuda")] * (not torch.cuda.is_available()),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_mistakes(trainer, tmp_path, flags, cause):
    command = trainer.command(tmp_path, *flags)
    assert cause in refuse(*command, before=without("wandb", "av", "torch_npu"))


@pytest.mark.parametrize("flags", [["--data", "nowhere"], ["--size", "30y"]], ids=["rank 0", "all ranks"])
def test_a_mistake_is_printed_once(trainer, tmp_path, flags):
    assert flags[1] in refuse(*trainer.command(tmp_path, *flags), ranks=2)


@pytest.mark.each_trainer
def test_a_run_of_format_1_still_opens(trainer, tmp_path):
    stored = ROOT / "tests/format-1" / trainer.script.removesuffix(".py")
    out = shutil.copytree(stored, tmp_path / "run")
    assert_equal(read_model(out)["model"], read_model(out / "checkpoints/step-2")["model"])
    run(*trainer.use(out / "model.pt"), "--out", tmp_path / "used")
    run(*trainer.command(out, "--steps", 4))
    assert logged(out) == pytest.approx(json.loads(stored.with_suffix(".json").read_text()), rel=1e-4)
