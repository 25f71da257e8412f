"""--mix: who reads what, with which weight, and users' own functions and classes."""

import json

import pytest
import yaml

from data.buckets import single_size_buckets
from data.clips import Source
from data.mix import Mix, MixDataset, read_mix
from data.scan import scan
from models.runtime.console import InputError
from tests.footage import gif_folder
from tests.launch import lines, logged, refuse, run
from tests.scripts.test_contract import assert_same_run, on_call

SOURCE = Source(None, single_size_buckets((16, 16), 2, 2))
SMALL = ["--size", 16, "--frames", 2, "--batch-size", 2, "--log-every", 1, "--sample-every", 0, "--val-every", 0]
MODULE = """
import random, torch

def prompt(record):
    return f"{record['caption']} at {record['place']}"

def spans(record):
    return [(0, 2, "first"), (2, 4, "second")]

class Indexed:
    def __init__(self, get_prompt_func, get_prompt_frame_spans_func, partition_id, num_partitions, count):
        print(f"partition {partition_id} of {num_partitions}", flush=True)
        self.rows = range(count)[partition_id::num_partitions]
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return {"video": torch.rand(3, 2, 8, 16) * random.random(), "text": f"row {self.rows[index]}"}

class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, **arguments):
        pass
    def __iter__(self):
        return ({"video": torch.full((3, 1, 16, 16), 9 * n, dtype=torch.uint8), "text": "grey"} for n in range(3))
    def collate_fn(self, items):
        return {"video": torch.stack([item["video"] for item in items]), "text": ["collated"] * len(items)}
"""


@pytest.mark.parametrize(
    "index_map, weights, world, group, ranks, want",
    [
        ("01", (1, 1), 4, 1, "A0/2 B0/2 A1/2 B1/2", (1, 1)),
        ("001", (1, 4), 6, 1, "A0/4 A1/4 B0/2 A2/4 A3/4 B1/2", (0.5, 2)),
        ("001", (1, 4), 4, 1, "A0/3 A1/3 B0/1 A2/3", (4 / 7, 16 / 7)),
        ("012", (1, 2, 3), 5, 1, "A0/2 B0/2 C0/1 A1/2 B1/2", (5 / 9, 10 / 9, 15 / 9)),
        ("001", (1, 4), 2, 1, None, None),
        ("01", (1, 3), 1, 1, None, None),
        ("01", (1, 3), 4, 2, "A0/1 A0/1 B0/1 B0/1", (0.5, 1.5)),
        ("01", (1, 3), 8, 2, "A0/2 A0/2 B0/2 B0/2 A1/2 A1/2 B1/2 B1/2", (0.5, 1.5)),
        ("001", (1, 4), 8, 2, "A0/3 A0/3 A1/3 A1/3 B0/1 B0/1 A2/3 A2/3", (4 / 7, 16 / 7)),
        ("0", (2,), 4, 4, "A0/1 A0/1 A0/1 A0/1", (1,)),
        ("01", (1, 3), 4, 1, "A0/2 B0/2 A1/2 B1/2", (0.5, 1.5)),  # where the original has no world size
    ],
)
def test_the_table_of_ranks(index_map, weights, world, group, ranks, want):
    mix = Mix([MixDataset(SOURCE, weight) for weight in weights], tuple(map(int, index_map)))
    if not ranks:
        with pytest.raises(InputError, match="no rank would read dataset 1"):
            mix.shares(world // group)
        return
    for _ in range(2):  # asking changes nothing
        rows = [line.split() for line in mix.table(world // group, group).splitlines()[1:]]
        assert " ".join("ABC"[int(row[1])] + row[2] for row in rows) == ranks
        assert [float(row[3]) for row in rows] == pytest.approx([want[int(row[1])] for row in rows], abs=1e-4)


def test_assigning_ranks_is_linear():
    comparisons = []

    class Index(int):
        __hash__ = int.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return int(self) == int(other)

    shares = Mix([MixDataset(SOURCE)] * 2, (Index(0), Index(1))).shares(1000)
    assert (shares[-1].partition, shares[-1].partitions) == (499, 500) and len(comparisons) < 10_000


def write_mix(folder, index_map, *settings, name="mix.json"):
    content = {"rank_index_map": index_map, "dataset_setting": list(settings)}
    (folder / "mine.py").write_text(MODULE)
    (folder / name).write_text(
        yaml.dump({"video_training_data_config": content}) if "yaml" in name else json.dumps(content)
    )
    return folder / name


FILES = {"dataset_kwargs": {"data": "data"}}


@pytest.mark.parametrize(
    "index_map, setting, cause",
    [
        ([], FILES, "not empty"),
        ([-1], FILES, "from 0 to 0"),
        ([0], FILES | {"loss_weight": 0}, "above 0"),
        ([0], FILES | {"loss_weight": "much"}, "loss_weight"),
        ([0], FILES | {"weight": 2}, "unknown key weight"),
        ([0], {}, "needs data"),
        ([0], {"dataset_kwargs": {"data": "data", "frame_folders": "false"}}, "true or false"),
        ([0], {"dataset_target": "absent.Class"}, "cannot import"),
    ],
)
def test_mistakes(tmp_path, index_map, setting, cause):
    with pytest.raises(InputError, match=cause):
        read_mix(write_mix(tmp_path, index_map, setting), SOURCE)


def test_prompt_and_span_functions(tmp_path):
    gif_folder(tmp_path / "data", clips=1)
    (tmp_path / "data/metadata.csv").write_text("path,text,Place\nclip0x.gif,a card,home\n")
    setting = FILES | {"get_prompt_module": "mine", "get_prompt_func": "prompt", "dataloader_kwargs": {"shuffle": True}}
    for spans, want in {
        "spans": ["first", "first second", "second", "a card at home"],
        None: ["a card at home"] * 4,
    }.items():
        mix = read_mix(
            write_mix(tmp_path, [0], setting | {"get_prompt_frame_spans_func": spans}, name="m.yaml"), SOURCE
        )
        [(train, _)] = scan([mix.parts[0].source], None, tmp_path, thorough=False)
        for text in (lambda *window, train=train: train.window(*window)["text"], train.text):
            assert [text(0, (2, 16, 16), first / 5 + 0.1) for first in (0, 1, 2, 4)] == want


@pytest.mark.slow
def test_four_ranks_mix_two_datasets_in_groups_of_two(clips, tmp_path):
    gif_folder(tmp_path / "data", clips=2)
    short = {"loss_weight": 3, "dataset_kwargs": {"data": "data", "bucket_configs": {"8x24": {"5": [1, 1]}}}}
    mix = write_mix(tmp_path, [0, 1], {"dataset_kwargs": {"data": str(clips)}}, short)
    flags = ["train_dit.py", "--mix", mix, *SMALL, "--sp-size", 2]
    plan = run(*flags, "--out", tmp_path / "plan", "--dry-run", "--world-size", 8)
    assert ["7", "1", "1/2", "1.5000"] in [line.split()[:4] for line in plan.splitlines()]
    assert "dataset 1" in refuse(*flags, "--out", tmp_path / "plan", "--dry-run", "--world-size", 2)

    run(*flags, "--out", tmp_path / "whole", "--steps", 7, "--val-every", 7, ranks=4)
    for steps in (3, 7):
        run(*flags, "--out", tmp_path / "parts", "--steps", steps, ranks=4)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    for line in lines(tmp_path / "whole/metrics.jsonl"):
        assert line["loss"] == pytest.approx((0.5 * line["loss/0"] + 1.5 * line["loss/1"]) / 2, rel=1e-5)


def test_a_weight_scales_its_datasets_gradient(trained, clips, tmp_path):
    """With weights 2 and 0, two ranks have the gradient of the first dataset alone."""
    flags = ["train_dit.py", *SMALL, "--init", trained, "--steps", 1]
    mix = write_mix(
        tmp_path,
        [0, 1],
        {"dataset_kwargs": {"data": str(clips)}},
        {"dataset_kwargs": {"data": "built-in"}, "loss_weight": 0},
    )
    run(*flags, "--out", tmp_path / "mixed", "--mix", mix, ranks=2)
    run(*flags, "--out", tmp_path / "alone", "--data", clips)
    assert logged(tmp_path / "mixed", "grad_norm") == pytest.approx(logged(tmp_path / "alone", "grad_norm"), rel=1e-5)


def test_a_class_by_index_resumes_exactly(tmp_path):
    setting = {
        "dataset_target": "mine.Indexed",
        "dataset_kwargs": {"count": 7},
        "dataloader_kwargs": {"num_workers": 1},
    }
    flags = ["train_dit.py", "--mix", write_mix(tmp_path, [0], setting), *SMALL, "--sample-every", 5]
    assert "partition 1 of 2" in run(*flags, "--out", tmp_path / "whole", "--steps", 5, ranks=2)
    for steps in (3, 5):
        run(*flags, "--out", tmp_path / "parts", "--steps", steps, ranks=2)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_stream_starts_again_and_says_that_a_resume_is_not_exact(tmp_path):
    mix = write_mix(tmp_path, [0], {"dataset_target": "mine.Streamed"})
    flags = ["train_dit.py", "--mix", mix, *SMALL, "--out", tmp_path / "run", "--val-every", 2]
    show = on_call("models.text_encoder.WordEncoder.forward", [2], "print(args[1])")
    assert "['collated', 'collated']" in run(*flags, "--steps", 4, before=show)
    assert "not exact" in run(*flags, "--steps", 5)
    assert "--cache" in refuse(*flags, "--steps", 6, "--cache", tmp_path / "cache")


def test_what_would_be_ignored_or_crash_is_refused(clips, tmp_path):
    own, files = {"dataset_target": "mine.Streamed"}, {"dataset_kwargs": {"data": str(clips)}}
    mistakes = {
        "unexpected keyword": ({"dataset_target": "textwrap.TextWrapper"}, []),
        "--val-data": (own, ["--val-data", clips]),
        "multiprocessing_context": (files | {"dataloader_kwargs": {"multiprocessing_context": "threads"}}, []),
    }
    for cause, (setting, flags) in mistakes.items():
        mix = write_mix(tmp_path, [0], setting)
        assert cause in refuse("train_dit.py", "--mix", mix, "--out", tmp_path / "run", "--dry-run", *flags)


def test_a_datasets_batch_size_holds_unless_buckets_have_their_own(tmp_path, capsys):
    gif_folder(tmp_path / "data", clips=4, stills=4)
    setting = FILES | {"dataloader_kwargs": {"batch_size": 4}}
    flags = ["train_dit.py", "--mix", write_mix(tmp_path, [0], setting), "--out", tmp_path / "run", "--dry-run"]
    plan = run(*flags, *SMALL)
    assert "4 clips of 2 frames, batch size 4" in plan and "4 stills, batch size 4" in plan

    (tmp_path / "buckets.json").write_text('{"16x16": {"2": [1, 3]}}')
    assert "batch_size has no place" in refuse(*flags, "--buckets", tmp_path / "buckets.json")

    setting["dataset_kwargs"] = {"data": "data", "bucket_configs": "buckets.json"}
    [part] = read_mix(write_mix(tmp_path, [0], setting), SOURCE).parts
    assert part.source.buckets[0].batch_size == 3 and "batch_size is ignored" in capsys.readouterr().out


def read_entries(folder, entries):
    (folder / "mine.py").write_text(MODULE)
    (folder / "mix.yaml").write_text(f"rank_index_map: [0]\ndataset_setting: [{entries}]\n")
    return read_mix(folder / "mix.yaml", SOURCE).parts


@pytest.mark.parametrize("name", ["2024-13-01", "2024_01", "010", "1.10", "no", "0", "12:30"])
def test_a_name_in_yaml_is_text(tmp_path, name):
    [part] = read_entries(tmp_path, f"{{dataset_kwargs: {{data: {name}, root: {name}, caption_column: {name}}}}}")
    assert part.source.path == part.source.layout.root == tmp_path / name
    assert part.source.layout.caption_column == name


@pytest.mark.parametrize(
    "entry, cause",
    [
        ("{dataset_kwargs: {data: a}, dataset_kwargs: {data: b}}", "mix.yaml: 'dataset_kwargs' is there twice"),
        ("{dataset_kwargs: {data: a, bucket_configs: {8x8: {2: [1, 2]}, 8x8: {4: [1, 1]}}}}", "'8x8' is there twice"),
        ("{dataset_kwargs: {data: a, bucket_configs: {8x8: {2: [1, 2], 2: [1, 1]}}}}", "'2' is there twice"),
        ("{dataset_target: mine.Streamed, dataset_kwargs: {day: 2024-13-01}}", "quotes"),
        ("{dataset_kwargs: {data: }}", "needs data"),
    ],
)
def test_mistakes_in_yaml(tmp_path, entry, cause):
    with pytest.raises(InputError, match=cause):
        read_entries(tmp_path, entry)


def test_a_yaml_merge_may_override_a_key(tmp_path):
    parts = read_entries(tmp_path, "&first {dataset_kwargs: {data: 01}, loss_weight: 2}, {<<: *first, loss_weight: 3}")
    assert [(part.source.path.name, part.loss_weight) for part in parts] == [("01", 2), ("01", 3)]
