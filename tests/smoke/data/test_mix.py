"""Mix files: who reads what, with which weight, and users' own functions and classes."""

import sys
from dataclasses import replace

import pytest
import torch

from data.buckets import read_buckets, single_size_buckets
from data.clips import Source
from data.dataset import Index
from data.formats.probe import Stride
from data.formats.rows import Layout
from data.loader import load_batch
from data.mix import Mix, MixDataset, read_mix
from data.plan import describe_captions
from data.sampler import fixed_batch_specs
from data.scan import scan
from data.user_dataset import UserDataset
from models.runtime.console import InputError
from models.text_encoder import WordEncoder
from models.vae.base import Grid
from tests.datasets import FILES, SOURCE, write_mix
from tests.footage import gif_folder


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    """A mix file adds its folder to the import path, where a later test would find this one's mine.py."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def read(path):
    return read_mix(path, SOURCE, Grid(), may_import=True)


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


@pytest.mark.parametrize(
    "index_map, setting, cause",
    [
        ([], FILES, "not empty"),
        ([-1], FILES, "from 0 to 0"),
        ([0], FILES | {"loss_weight": 0}, "above 0"),
        ([0], FILES | {"loss_weight": "much"}, "loss_weight"),
        ([0], FILES | {"weight": 2}, "weight: no such setting"),
        ([0], {}, "needs data"),
        ([0], {"dataset_kwargs": {"data": "data", "frame_folders": "no"}}, "frame_folders.*True or False"),
        ([0], {"dataset_target": "absent.Class"}, "cannot import"),
        ([0], {"dataset_target": "textwrap.TextWrapper"}, "unexpected keyword"),
        ([0], FILES | {"dataloader_kwargs": {"multiprocessing_context": "threads"}}, "multiprocessing_context"),
        ([0], FILES | {"dataloader_kwargs": {"num_workers": -1}}, "num_workers"),
        ([0], {"dataset_kwargs": {"data": "data", "frame_interval": 1.5}}, "frame_interval"),
        ([0], {"dataset_kwargs": ["data"]}, "dataset_kwargs"),
        ([0], "data", "dataset 0"),
    ],
)
def test_mistakes(tmp_path, index_map, setting, cause):
    with pytest.raises(InputError, match=cause):
        read(write_mix(tmp_path, index_map, setting))


@pytest.mark.parametrize(
    "setting", [{"dataset_target": "unasked.Class"}, FILES | {"get_prompt_module": "unasked", "get_prompt_func": "f"}]
)
def test_only_a_typed_mix_imports_code(tmp_path, setting):
    (tmp_path / "unasked.py").write_text("")
    path_before = list(sys.path)
    with pytest.raises(InputError, match="type --mix .*mix.json again"):
        read_mix(write_mix(tmp_path, [0], FILES, setting), SOURCE, Grid(), may_import=False)
    assert read_mix(write_mix(tmp_path, [0], FILES), SOURCE, Grid(), may_import=False).parts
    assert sys.path == path_before and "unasked" not in sys.modules


def test_buckets_are_rounded_to_the_models_grid(tmp_path):
    setting = {"dataset_kwargs": {"data": "data", "bucket_configs": {"17x31": {"1": [1, 1]}}}}
    [part] = read_mix(write_mix(tmp_path, [0], setting), SOURCE, Grid(side=16), may_import=False).parts
    assert [size for _, size in part.source.buckets[0].sizes] == [(16, 32)]


@pytest.mark.parametrize("level", [255.0, -128.0])
def test_floats_far_outside_the_range_are_refused(level):
    items = [{"video": torch.full((3, 2, 8, 8), value), "text": "a"} for value in (1.2, level)]
    dataset = UserDataset(items, "Mine", batch_size=2)
    with pytest.raises(InputError, match=f"Mine gave .* {abs(level):g}: .*uint8"):
        load_batch(dataset, fixed_batch_specs(dataset.sizes, dataset.buckets, 1)[0])


def test_a_class_gives_whole_batches_and_is_not_read_for_its_captions():
    class Items(list):
        def collate_fn(self, items):
            return {"video": torch.stack([item["video"][:, :2] for item in items]), "text": ["a"] * len(items)}

    dataset = UserDataset(Items([{"video": torch.zeros(3, 3, 8, 8), "text": "a", "fps": 12}]), "Mine", batch_size=2)
    batch = load_batch(dataset, fixed_batch_specs(dataset.sizes, dataset.buckets, 1)[0])
    assert batch["frames"].tolist() == [[0, 1], [0, 1]] and batch["fps"].tolist() == [12, 12]
    assert batch["spec"].shape == (2, 8, 8) and describe_captions([dataset], WordEncoder(8, 8)) == ""


def test_a_datasets_settings_outrank_the_flags(tmp_path):
    default = replace(SOURCE, layout=Layout(frame_folders=True, caption_column="long"), stride=Stride(3))
    own = {"data": "b", "root": "files", "frame_folders": "false", "caption_column": "", "frame_interval": 2}
    options = {"num_workers": 0, "timeout": 5, "prefetch_factor": None, "shuffle": True}
    mix = write_mix(tmp_path, [0, 1], FILES, {"dataset_kwargs": own, "dataloader_kwargs": options})
    (tmp_path / "data").mkdir()
    silent, explicit = read_mix(mix, default, Grid(), may_import=False).parts
    assert silent.source == replace(default, path=tmp_path / "data") and silent.loader == {}
    assert explicit.source.layout == Layout(tmp_path / "files", caption_column="")
    assert explicit.source.stride == Stride(2) and explicit.loader == {"num_workers": 0, "timeout": 5}


def test_a_datasets_batch_size_holds_unless_buckets_have_their_own(tmp_path, capsys):
    setting = FILES | {"dataloader_kwargs": {"batch_size": 4}}
    [part] = read(write_mix(tmp_path, [0], setting)).parts
    assert part.source.buckets == single_size_buckets((16, 16), 2, 4) and part.loader == {}

    (tmp_path / "buckets.json").write_text('{"16x16": {"2": [1, 3]}}')
    with_buckets = Source(None, read_buckets(tmp_path / "buckets.json"))
    with pytest.raises(InputError, match="batch_size has no place"):
        read_mix(tmp_path / "mix.json", with_buckets, Grid(), may_import=False)

    setting["dataset_kwargs"] = {"data": "data", "bucket_configs": "buckets.json"}
    [part] = read(write_mix(tmp_path, [0], setting)).parts
    assert part.source.buckets[0].batch_size == 3 and "batch_size is ignored" in capsys.readouterr().out


def test_prompt_and_span_functions(tmp_path):
    gif_folder(tmp_path / "data", clips=1)
    (tmp_path / "data/metadata.csv").write_text("path,text,Place\nclip0x.gif,a card,home\n")
    setting = FILES | {"get_prompt_module": "mine", "get_prompt_func": "prompt", "dataloader_kwargs": {"shuffle": True}}
    for spans, want in {
        "spans": ["first", "first second", "second", "a card at home"],
        None: ["a card at home"] * 4,
    }.items():
        mix = read(write_mix(tmp_path, [0], setting | {"get_prompt_frame_spans_func": spans}))
        [(train, _)] = scan([mix.parts[0].source], None, Index(tmp_path / "data.jsonl", tmp_path), thorough=False)
        starts = [first / 5 + 0.1 for first in (0, 1, 2, 4)]
        assert [sample["text"] for sample in train.windows(0, (2, 16, 16), starts)] == want
        assert [train.text(0, 2, start) for start in starts] == want
