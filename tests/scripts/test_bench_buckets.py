"""The batch-size search."""

import json
import math
import re

import pytest
import torch

from data.buckets import read_buckets
from data.cli.bucket_search import (
    Trial,
    best_throughput_size,
    check_replaceable,
    memory_margin,
    nearest_time_size,
    read_entries,
    search_batch_sizes,
    write_entries,
)
from models.runtime.console import InputError, is_out_of_memory
from tests.launch import Job, logged, refuse, run
from tests.scripts.test_contract import KILL, on_call

FAST = ["--warmup-steps", 0, "--active-steps", 1]


def search(low, end, limit, target=math.inf):
    tried = []
    found = search_batch_sizes(
        lambda b: tried.append(b) or (Trial(0.2 + 0.1 * b, 0) if b <= limit else None), low, max(low, end - 1), target
    )
    return found and (nearest_time_size(found, target) if target < math.inf else best_throughput_size(found)), tried


@pytest.mark.parametrize(
    "low, end, limit, target, want",
    [
        (2, 32, 10, math.inf, 10),
        (2, 32, 10, 0.8, 6),
        (2, 32, 20, math.inf, 20),
        (2, 8, 100, math.inf, 7),
        (2, 256, 1, math.inf, 1),
        (1, 1, 9, math.inf, 1),
        (2, 256, 300, math.inf, 255),
        (2, 256, 0, math.inf, {}),
        (4, 256, 300, 0.01, 4),
    ],
)
def test_the_originals_examples(low, end, limit, target, want):
    assert search(low, end, limit, target)[0] == want


def test_few_trials_and_none_far_past_the_target():
    for limit in range(1, 300):
        assert len(search(2, 256, limit)[1]) <= 20
        found, tried = search(2, 256, 300, 0.2 + 0.1 * limit + 0.04)
        assert found == min(max(limit, 2), 255) and len(tried) <= 20 and max(tried) <= 2 * max(limit, 2)
    assert best_throughput_size({1: Trial(1, 0), 2: Trial(1.1, 0), 4: Trial(4, 0)}) == 2


def test_forms_of_a_range(tmp_path):
    (tmp_path / "a.py").write_text(
        "bucket_config = {'256': {1: (1.0, (8,)), 2: (0.5, (4, 9, 2)), 3: (1.0, 5), 4: (0.0, None)}}"
    )
    assert [entry.sizes for entry in read_entries(tmp_path / "a.py", 2, 256, False)] == [(2, 7), (4, 8), (2, 255), None]
    (tmp_path / "b.json").write_text('{"256": {"1": [100, 50], "2s": [3, 5], "4s": [2, 0]}}')
    assert [entry.sizes for entry in read_entries(tmp_path / "b.json", 2, 256, False)] == [(50, 150), (1, 8), None]


def test_only_a_bucket_file_is_replaced(tmp_path):
    source, model = tmp_path / "buckets.json", tmp_path / "model.pt"
    source.write_text('{"16x16": {"1": [1.0, 2], "2": [0.5, [2, 4]]}}')
    torch.save({"model": torch.rand(99)}, model)
    saved = model.read_bytes()
    no_work = on_call("torch.distributed.init_process_group", [1], "raise KeyError")
    assert "not a bucket file" in refuse("bench_buckets.py", source, "-o", model, before=no_work)
    assert model.read_bytes() == saved

    others = {"state.json": '{"step": 1}', "a.py": "import torch", "a.csv": "path,text\na,b", "b.json": "[1]"}
    for name, text in (others | {"c.json": '{"model": {"width": 64}}', "a.jsonl": "{}\n{}\n"}).items():
        (tmp_path / name).write_text(text)
        with pytest.raises(InputError, match="not a bucket file"):
            check_replaceable(tmp_path / name)
    for name in ("found.json", "found.py"):
        check_replaceable(tmp_path / name)
        write_entries(tmp_path / name, read_entries(source, 1, 8, False), source)
        check_replaceable(tmp_path / name)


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
@pytest.mark.slow
def test_ranks_that_run_out_of_memory_at_other_sizes_agree(tmp_path, in_forward, sp_size):
    (tmp_path / "in.json").write_text(
        json.dumps({"16x16": {"1": [0.5, 4], "2": [1, [2, 256]], "20": [1, 1], "30": [0, None]}})
    )
    flags = [tmp_path / "in.json", "-o", tmp_path / "out.json", *FAST, "--step-time", 99, "--sp-size", sp_size]
    output = run("bench_buckets.py", *flags, ranks=2, before=LIMITS.format(in_forward=in_forward))
    want = {"1": [0.5, 19], "2": [1, 9], "20": [0, None], "30": [0, None]}
    assert json.loads((tmp_path / "out.json").read_text()) == {"16x16": want} and "turned off" in output
    run(
        "train_dit.py", "--out", tmp_path / "run", "--buckets", tmp_path / "out.json", "--steps", 1, "--sample-every", 0
    )


def test_another_error_is_not_taken_for_lack_of_memory(tmp_path):
    (tmp_path / "in.json").write_text('{"16x16": {"1": [1, 4]}}')
    flags = ["bench_buckets.py", tmp_path / "in.json", "-o", tmp_path / "out.json"]
    job = Job(*flags, before=on_call("torch.Tensor.backward", [3], "raise RuntimeError('a bug')"))
    assert job.wait() == 1 and "a bug" in job.output
    assert "16x16 at 1" in refuse(*flags, "--base-resolution", "240p")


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
    keep = on_call("data.loader.collate", [2], f"torch.save(original(*args), '{tmp_path}/batch.pt')")
    small = ["--size", 16, "--frames", 3, "--batch-size", 3, "--steps", 1, "--sample-every", 0, "--val-every", 0]
    run("train_dit.py", "--data", clips, "--out", tmp_path / "run", *flags, *small, before=keep)
    (tmp_path / "in.json").write_text('{"16x16": {"3": [1, [1, 2]]}}')
    same_batch = (
        f"import torch, bench_buckets as script; batch = torch.load('{tmp_path}/batch.pt')\n"
        "batch['order'] = script.made_up_batch(tuple(batch['video'].shape[2:]), 3, 1, 0, None)['order']\n"
        "script.made_up_batch = lambda *args, **options: batch\n"
        "import runpy; runpy.run_path = lambda *args, **options: script.main(script.parse_args())\n"
    )
    show = on_call("torch.Tensor.backward", [1], "print('loss', args[0].item())")
    output = run(
        "bench_buckets.py", tmp_path / "in.json", "-o", tmp_path / "out.json", *flags, before=same_batch + show
    )
    assert [float(re.search(r"loss (\S+)", output)[1])] == logged(tmp_path / "run")
