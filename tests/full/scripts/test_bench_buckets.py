"""bench_buckets.py with real steps, and a forked network in it and in eval_dit.py."""

import json
import re

import pytest
import torch

from data.buckets import read_buckets
from data.cli.bucket_search import memory_margin
from models.runtime.console import is_out_of_memory
from tests.evaluations import metrics
from tests.launch import ROOT, Job, logged, refuse, run
from tests.runs import KILL, on_call

FAST = ["--warmup-steps", 0, "--active-steps", 1]


def test_the_margin_makes_the_cpu_refuse():
    with pytest.raises(RuntimeError) as refusal, memory_margin(torch.device("cpu"), 0.999):
        torch.empty(1 << 28)
    assert is_out_of_memory(refusal.value) and not is_out_of_memory(RuntimeError("a bug"))
    torch.empty(1 << 28)


LIMITS = """
import torch, models.stdit
def forward(self, x, *rest, original=models.stdit.STDiT3.forward):
    def check(*_):
        if len(x) * x.shape[2] > (26, 19)[RANK]:
            raise torch.OutOfMemoryError()
    if RANK == {in_forward}:
        check()
    output = original(self, x, *rest)
    output.register_hook(check)
    return output
models.stdit.STDiT3.forward = forward
"""


@pytest.mark.parametrize("in_forward, sp_size", [(0, 1), (1, 2)])
def test_ranks_that_run_out_of_memory_at_other_sizes_agree(tmp_path, in_forward, sp_size):
    (tmp_path / "in.json").write_text(
        json.dumps({"16x16": {"1": [0.5, 4], "2": [1, [2, 256]], "20": [1, 1], "30": [0, None]}})
    )
    flags = [tmp_path / "in.json", "-o", tmp_path / "out.json", *FAST, "--step-time", 99, "--sp-size", sp_size]
    output = run("bench_buckets.py", *flags, "--preset", "tiny", ranks=2, before=LIMITS.format(in_forward=in_forward))
    want = {"1": [0.5, 19], "2": [1, 9], "20": [0, None], "30": [0, None]}
    assert json.loads((tmp_path / "out.json").read_text()) == {"16x16": want} and "turned off" in output
    assert {b.frames: b.batch_size for b in read_buckets(tmp_path / "out.json") if b.keep} == {1: 19, 2: 9}


def test_another_error_is_not_taken_for_lack_of_memory(tmp_path):
    (tmp_path / "in.json").write_text('{"16x16": {"1": [1, 4]}}')
    flags = ["bench_buckets.py", tmp_path / "in.json", "-o", tmp_path / "out.json"]
    job = Job(*flags, before=on_call("torch.Tensor.backward", [3], "raise RuntimeError('a bug')"))
    assert job.wait() == 1 and "a bug" in job.output


def test_an_interrupted_search_keeps_what_it_found(tmp_path):
    (tmp_path / "in.py").write_text("lr = 1\nbucket_config = {'16x16': {1: (1.0, (1, 5)), 2: ((1.0, 0.5), (1, 4))}}")
    flags = ["bench_buckets.py", tmp_path / "in.py", "-o", tmp_path / "out.py", *FAST, "--preset", "tiny", "--cache"]
    flags += ["--step-time", 99]
    assert Job(*flags, before=on_call("data.cli.bucket_search.add_trial", [5], KILL)).wait() != 0
    assert [(b.batch_size, b.keep) for b in read_buckets(tmp_path / "out.py")] == [(3, 1), (1, 0)]
    assert len(re.findall(r"batch \d+:", run(*flags))) == 2
    assert "2: ((1.0, 0.5), 3)" in (tmp_path / "out.py").read_text() and (tmp_path / "out.py").read_text().startswith(
        "lr"
    )
    assert [b.batch_size for b in read_buckets(tmp_path / "out.py")] == [3, 4]


def test_its_step_has_the_trainers_loss(trained, clips, tmp_path):
    flags = ["--init", trained, "--masks", "random=1"]
    keep = on_call("data.dataset.Dataset.collate", [2], f"torch.save(original(*args), '{tmp_path}/batch.pt')")
    small = ["--size", 16, "--frames", 3, "--batch-size", 3, "--steps", 1, "--sample-every", 0, "--val-every", 0]
    run("train_dit.py", "--data", clips, "--out", tmp_path / "run", *flags, *small, before=keep)
    (tmp_path / "in.json").write_text('{"16x16": {"3": [1, [1, 2]]}}')
    same_batch = (
        "import torch, bench_buckets as script, runpy\n"
        f"def same_batch(*args, original=script.made_up_batch, batch=torch.load('{tmp_path}/batch.pt')):\n"
        "    return original(tuple(batch['video'].shape[2:]), 3, *args[2:]) | batch\n"
        "script.made_up_batch = same_batch\n"
        "parser = script.Parser(None, script.Args)\n"
        "runpy.run_path = lambda *args, **options: script.main(*script.originals.open_sora_search(parser))\n"
    )
    show = on_call("torch.Tensor.backward", [1], "print('loss', args[0].item())")
    search = ["bench_buckets.py", tmp_path / "in.json", "-o", tmp_path / "out.json", *FAST]
    output = run(*search, *flags, before=same_batch + show)
    assert [float(re.search(r"loss (\S+)", output)[1])] == logged(tmp_path / "run")


FORK = """
from models.stdit import STDiT3


class Mine(STDiT3):
    def __init__(self, config):
        super().__init__(config)
        self.gain = nn.Parameter(torch.tensor(0.0))

    def forward(self, x, *inputs):
        print("Mine takes a batch of", len(x))
        return self.gain * super().forward(x, *inputs)


NETWORK = Mine"""


def test_a_forked_network_is_scored_and_timed_only_with_its_flag(trained, tmp_path):
    """The fork's gain is 0, so its loss is that of a prediction of 0, which no timestep changes."""
    plain = (ROOT / "train_dit.py").read_text()
    (tmp_path / "mine.py").write_text(plain.replace("NETWORK: type | None = None", FORK))
    flags = ["--init", trained, "--lr", 0, "--steps", 1, "--size", 16, "--frames", 2]
    run(tmp_path / "mine.py", "--out", tmp_path / "run", *flags, "--sample-every", 0, "--val-every", 0)
    network = ["--network", f"{tmp_path}/mine.py:Mine"]

    score = ["eval_dit.py", "--ckpt", tmp_path / "run", "--out", tmp_path / "eval", "--max-files", 2, "--steps", 1]
    assert "--network mine:Mine" in refuse(*score)
    run(*score, *network)
    results = metrics(tmp_path / "eval")
    assert results["val_loss_t100"] == results["val_loss_t900"] > 0

    (tmp_path / "in.json").write_text('{"16x16": {"2": [1, [3, 4]]}}')
    search = ["bench_buckets.py", tmp_path / "in.json", "-o", tmp_path / "out.json", *FAST, "--init", tmp_path / "run"]
    assert "--network mine:Mine" in refuse(*search) and not (tmp_path / "out.json").exists()
    assert "Mine takes a batch of 3" in run(*search, *network)
