"""The batch-size search and its files, with made-up step times."""

import inspect
import math

import pytest
import torch

import bench_buckets
import train_dit
from data.cli.bucket_search import (
    Trial,
    best_throughput_size,
    check_replaceable,
    choose_base,
    nearest_time_size,
    read_entries,
    search_batch_sizes,
    write_entries,
)
from models.runtime.console import InputError


def test_the_search_times_the_trainers_loss():
    assert inspect.getsource(bench_buckets.compute_loss) == inspect.getsource(train_dit.compute_loss)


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


def test_the_base_bucket_is_the_largest_that_the_flags_allow(tmp_path):
    (tmp_path / "a.json").write_text('{"16x16": {"1": [1, 4], "2": [1, 4]}, "32x32": {"1": [1, 4]}}')
    entries = read_entries(tmp_path / "a.json", 1, 8, False)
    assert [choose_base(entries, name, None).shape for name in (None, "16x16")] == [(1, 32, 32), (2, 16, 16)]
    with pytest.raises(InputError, match="16x16 at 1"):
        choose_base(entries, "240p", None)


def test_only_a_bucket_file_is_replaced(tmp_path):
    source, model = tmp_path / "buckets.json", tmp_path / "model.pt"
    source.write_text('{"16x16": {"1": [1.0, 2], "2": [0.5, [2, 4]]}}')
    torch.save({"model": torch.rand(99)}, model)
    saved = model.read_bytes()
    with pytest.raises(InputError, match="not a bucket file"):
        bench_buckets.main({}, {"buckets": source, "output": model})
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
