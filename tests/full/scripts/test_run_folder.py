"""What `Run` and the checkpoints promise about kills, damage and failures. All trainers share them."""

import json
import os
import re
import shutil
import signal
import time

import pytest
import torch

from models.runtime.checkpoint import list_checkpoints, read_model, read_state
from tests.launch import ROOT, Job, lines, logged, refuse, run, torchrun, wait_for_step, without
from tests.runs import (
    KILL,
    POISON,
    QUIET,
    Trainer,
    assert_same_run,
    at_steps,
    contents,
    on_call,
    processes_of,
    zero_some,
)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return Trainer("train_dit.py", tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def reference(trainer, tmp_path_factory):
    """An uninterrupted run of ten steps, with checkpoints at 4, 8 and 10."""
    out = tmp_path_factory.mktemp("reference")
    run(*trainer.command(out, "--steps", 10, "--save-every", 4))
    return out


@pytest.fixture
def copy(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


@pytest.mark.parametrize("write", [1, 3, 5, 6, 10])
def test_exact_resume_after_a_kill_in_a_save(trainer, reference, tmp_path, write):
    """A save waits for the disk six times: four files, their folder, and that folder's new name."""
    command = trainer.command(tmp_path, "--steps", 10, "--save-every", 10 if write <= 6 else 5)
    assert Job(*command, before=on_call("os.fsync", [write], KILL)).wait() == -signal.SIGKILL
    run(*command)
    assert_same_run(reference, tmp_path)


def test_a_signal_to_torchrun_saves_and_leaves_no_process(trainer, tmp_path):
    launcher = torchrun(2, *trainer.command(tmp_path, "--steps", 99999, "--workers", 2, "--save-every", 0))
    try:
        wait_for_step(tmp_path, 3)
        assert len(processes_of(tmp_path)) >= 7
    finally:
        launcher.send_signal(signal.SIGTERM)
        launcher.wait(60)
    assert list(list_checkpoints(tmp_path)) == logged(tmp_path, "step")[-1:] and not processes_of(tmp_path)


def test_another_batch_size_keeps_the_place_in_the_data(trainer, tmp_path):
    command = trainer.command(tmp_path / "run", "--data", trainer.without_stills(tmp_path))
    run(*command, "--steps", 2, "--batch-size", 2)
    run(*command, "--steps", 3, "--batch-size", 1)
    assert read_state(tmp_path / "run/checkpoints/step-3")["places"]["0"] == [0, 5]


def test_another_model_or_task_is_refused(trainer, copy):
    before = contents(copy)
    message = refuse(*trainer.command(copy, "--steps", 12, *trainer.other_model))
    assert "another model" in message and " was " in message and contents(copy) == before
    frozen = torch.load(copy / "checkpoints/step-10/frozen.pt")
    torch.save(frozen | {"task": "other"}, copy / "checkpoints/step-10/frozen.pt")
    assert "'other'" in refuse(*trainer.command(copy, "--steps", 12))


def test_a_changed_rate_or_data_continues(trainer, copy, tmp_path):
    assert "--lr changed" in run(*trainer.command(copy, "--steps", 11, "--lr", 0.003))
    assert logged(copy, "lr")[-1] == 0.003
    moved = shutil.copytree(trainer.clips, tmp_path / "moved")
    assert "new epoch" not in run(trainer.script, "--resume", copy, "--steps", 12, "--data", moved)
    epoch = read_state(list_checkpoints(copy)[12])["places"]["0"][0]
    min(moved.rglob("*.gif")).unlink()
    assert "new epoch" in run(*trainer.command(copy, "--steps", 13, "--data", moved))
    assert read_state(list_checkpoints(copy)[13])["places"]["0"] == [epoch + 1, 1]
    assert logged(copy, "lr")[-1] == 0.003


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
    run(*trainer.command(copy, "--steps", 19, "--keep-every", 0))
    assert sorted(list_checkpoints(copy)) == [8, 17, 18, 19]


def test_resume_needs_only_the_run_folder(trainer, reference, tmp_path):
    """The run is launched with relative paths, and continued from another working directory."""
    shutil.copytree(trainer.clips, tmp_path / "clips")
    launch = [trainer.script, "--data", "clips", "--out", "run", *trainer.small, *QUIET, "--steps", 4]
    run(*launch, before=f"import os; os.chdir({str(tmp_path)!r})")
    output = run(trainer.script, "--resume", tmp_path / "run", "--steps", 7)
    assert re.findall(r"--\S+(?= changed)", output) == ["--steps"]
    run(trainer.script, "--out", tmp_path / "run", "--steps", 10)
    assert_same_run(reference, tmp_path / "run")
    assert "finished" in run(trainer.script, "--resume", tmp_path / "run")

    (tmp_path / "clips").rename(tmp_path / "moved")
    assert "--data" in refuse(trainer.script, "--resume", tmp_path / "run", "--steps", 11)
    run(trainer.script, "--resume", tmp_path / "run", "--steps", 11, "--data", tmp_path / "moved")
    assert "--resume" in refuse(trainer.script, "--resume", tmp_path / "mistyped")
    assert not (tmp_path / "mistyped").exists()


def test_a_launch_that_trains_nothing_changes_nothing(trainer, copy, tmp_path):
    other = shutil.copytree(trainer.clips, tmp_path / "other")
    min(other.rglob("*.gif")).write_bytes(b"broken")
    resume = [trainer.script, "--resume", copy]
    before = contents(copy)
    assert "finished" in run(*resume, "--data", other)
    refuse(*resume, "--steps", 12, "--data", other, *trainer.other_model)
    refuse(*resume, "--steps", 12, "--data", ROOT / ".ci")
    assert contents(copy) == before
    run(*resume, "--steps", 12, "--data", other, "--dry-run")
    after = contents(copy)
    assert after.pop(copy / "dry-run.jsonl") and after == before


def test_skipped_steps_in_fp16_are_no_error(trainer, tmp_path):
    output = run(*trainer.command(tmp_path, "--steps", 4, "--precision", "fp16"), before=at_steps([2, 3, 4], POISON))
    assert "finished at step 4" in output and list(list_checkpoints(tmp_path)) == [4]
    run(*trainer.command(tmp_path, "--steps", 5, "--precision", "fp16"))
    scales = [read_state(checkpoint)["scaler"]["scale"] for checkpoint in list_checkpoints(tmp_path).values()]
    assert scales[1] <= scales[0] <= 2**13, "the loss scale was halved three times from 2^16, and must resume"


def test_failed_previews_reports_and_prints_cost_no_steps(trainer, reference, tmp_path):
    fail = "raise KeyError('mine')"
    failures = "".join(on_call(f"data.cli.log.{name}", range(99), fail) for name in ("write_clip", "write_report"))
    output = run(*trainer.command(tmp_path / "a", "--steps", 10, "--sample-every", 6), before=failures)
    assert "the preview" in output and "the report" in output and "Traceback" not in output
    assert_same_run(reference, tmp_path / "a")

    closed_pipe = at_steps([2], "read, write = os.pipe(); os.close(read); os.dup2(write, 1); os.dup2(write, 2)")
    run(*trainer.command(tmp_path / "b", "--steps", 10, "--val-every", 6), before=closed_pipe)
    assert_same_run(reference, tmp_path / "b")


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


def test_data_that_vanishes_stops_the_run(trainer, tmp_path):
    """Most of these files have not been read, and so kept in memory, by the first step."""
    clips = tmp_path / "clips"
    for copy in range(40):
        shutil.copytree(trainer.clips, clips / str(copy))
    vanish = at_steps([1], f"os.rename({str(clips)!r}, {str(tmp_path / 'gone')!r})")
    command = trainer.command(tmp_path / "run", "--steps", 400, "--data", clips, "--batch-size", 1)
    assert "could not be read" in refuse(*command, ranks=2, before=vanish)
    assert list(list_checkpoints(tmp_path / "run")) == logged(tmp_path / "run", "step")[-1:]


def test_the_log_survives_an_editor(trainer, reference, copy):
    (copy / "metrics.jsonl").write_bytes((copy / "metrics.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    run(*trainer.command(copy, "--steps", 11))
    assert logged(copy)[:10] == logged(reference)


def test_a_newer_format_is_refused(trainer, copy):
    torch.save(torch.load(copy / "model.pt") | {"format": 99}, copy / "model.pt")
    assert "format 99" in refuse(*trainer.command(copy.parent / "new", "--init", copy))
    (copy / "checkpoints/step-10/state.json").write_text('{"format": 99}')
    assert "format 99" in refuse(*trainer.command(copy, "--steps", 11)) and 10 in list_checkpoints(copy)


def test_many_bad_gradients_stop_the_run(trainer, copy):
    before = contents(copy / "checkpoints") | {copy / "model.pt": (copy / "model.pt").read_bytes()}
    message = refuse(*trainer.command(copy, "--steps", 99, "--save-every", 1), before=at_steps(range(1, 99), POISON))
    assert "in a row" in message and before.items() <= contents(copy).items() and max(list_checkpoints(copy)) == 10


def test_init_from_a_model_of_an_unknown_preset(trainer, reference, tmp_path):
    ckpt = read_model(reference)
    torch.save(ckpt | {"config": ckpt["config"] | {"preset": "theirs"}}, tmp_path / "model.pt")
    run(*trainer.command(tmp_path / "known", "--steps", 1, "--init", reference))
    run(*trainer.command(tmp_path / "unknown", "--steps", 1, "--init", tmp_path / "model.pt"))
    run(trainer.script, "--resume", tmp_path / "unknown", "--steps", 2)
    assert logged(tmp_path / "unknown")[:1] == logged(tmp_path / "known")


def test_one_rank_fails(trainer, tmp_path):
    job = Job(*trainer.command(tmp_path, "--steps", 99), ranks=2, before=at_steps([2], "raise KeyError('mine')", (1,)))
    assert job.wait(60) == 1 and job.output.count("Traceback") == 1 and "KeyError: 'mine'" in job.output


def test_out_of_memory_names_the_flags(trainer, tmp_path):
    message = refuse(*trainer.command(tmp_path), before=at_steps([1], "raise torch.OutOfMemoryError()"))
    assert "--batch-size" in message and "--grad-checkpoint" in message


def test_speed_figures_and_the_trace(trainer, reference, tmp_path):
    run(*trainer.command(tmp_path, "--steps", 10, "--profile"))
    record = lines(tmp_path / "metrics.jsonl")[-1]
    assert record["samples_per_second"] * record["step_seconds"] == pytest.approx(2)
    assert 0.05 < record["peak_memory_gb"] < 5 and logged(tmp_path) == logged(reference)
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert names.count("Optimizer.step#ZeroRedundancyOptimizer.step") == 3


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
        (["--data", ROOT / ".ci"], ".ci"),
        (["--init", ROOT / "LICENSE"], "LICENSE"),
        (["--device", "npu"], "torch_npu"),
        (["--wandb"], "pip install wandb"),
        (["--init", "absent.pt", "--dry-run"], "absent.pt"),
        (["--set", "frozen=y_embeder"], "no y_embeder"),
        (["--lora-rank", "2"], "--init"),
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


def test_weights_that_blew_up_stop_a_longer_run(trainer, copy):
    before = contents(copy / "checkpoints") | {copy / "model.pt": (copy / "model.pt").read_bytes()}
    refuse(*trainer.command(copy, "--steps", 18, "--lr", 1e12, "--save-every", 1))
    assert before.items() <= contents(copy).items() and list(list_checkpoints(copy)) == [4, 8, 10]


def test_the_timeout_spares_slow_work_on_rank_zero(trainer, tmp_path):
    flags = ["--steps", 2, "--timeout", 0.1, "--sample-every", 1, "--save-every", 1]
    pauses = "".join(on_call(f, [1], "time.sleep(7)") for f in ("os.walk", "os.fsync", "data.cli.log.write_clip"))
    run(*trainer.command(tmp_path / "slow", *flags), ranks=2, before=pauses)
