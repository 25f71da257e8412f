"""What is called validation is never trained on."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from data import scan as scanning
from data.buckets import single_size_buckets
from data.clips import Source
from data.formats.writer import write_clip
from data.loader import DataShard
from data.people_scan import scan_people
from data.plan import describe_plan
from data.user_dataset import UserDataset
from models.pose_map import PoseMap
from models.runtime.console import InputError
from tests.datasets import index_in, manifest
from tests.footage import gif_folder, noisy_frames, people_folder
from tests.launch import lines


def split(data, val_data, out):
    [splits] = scanning.scan([Source(data, single_size_buckets((16, 16), 2, 2))], val_data, index_in(out), False)
    return splits


def paths(dataset):
    return sorted(Path(dataset.row(i)["path"]) for i in range(len(dataset.sizes)))


def test_validation_files_inside_the_data_are_left_out(tmp_path):
    data = gif_folder(tmp_path / "d", clips=0, stills=3)
    gif_folder(data / "val", clips=0, stills=2)
    (tmp_path / "link").symlink_to(data / "val")
    for val_data in (tmp_path / "link", data / "val"):
        train, val = split(data, val_data, tmp_path / "out")
        assert paths(train) == sorted(data.glob("*.png")) and len(val.sizes) == 2
        assert sorted(line["split"] for line in lines(tmp_path / "out/data.jsonl")) == 3 * ["train"] + 2 * ["valid"]
    with pytest.raises(InputError, match="nothing to train on besides the validation data"):
        split(data / "val", data, tmp_path / "out")
    train, val = split(data, data / "val/..", tmp_path / "out")
    assert len(train.sizes) == 5 and "validation on training files" in describe_plan(train, val, 0, 1, 1)


def test_only_the_segments_that_share_frames_are_left_out(tmp_path, monkeypatch):
    gif_folder(tmp_path, clips=2)
    val_data = manifest(tmp_path, {"path": "clip0x.gif", "cut": [3, 6]}).rename(tmp_path / "val.json")
    rows = [{"path": "clip0x.gif", "cut": cut} for cut in ([0, 3], [2, 4])]
    rows += [{"path": f"clip{k}x.gif", "num_frames": 6, "height": 48, "width": 64} for k in range(2)]
    monkeypatch.setattr("data.records.TRUST_ABOVE", 0)
    train, _ = split(manifest(tmp_path, *rows), val_data, tmp_path / "out")
    assert [path.name for path in paths(train)] == ["clip0x.gif", "clip1x.gif"]
    assert train.sizes[:, 0].tolist() == [3, 6]


def test_validation_photos_are_neither_targets_nor_sources(tmp_path):
    data = people_folder(tmp_path / "d", people=2)

    def names(val_data):
        splits = scan_people(data, val_data, (32, 24), 2, PoseMap(1), index_in(tmp_path), thorough=False)
        return [sorted(str(Path(file).relative_to(data)) for file in side.files()) for side in splits]

    assert names(data / "1") == [[f"{person}/{k}.jpg" for k in range(3)] for person in range(2)]
    (data / "train_pairs.txt").write_text("0/0.jpg,0/1.jpg\n0/0.jpg,0/2.jpg\n0/2.jpg,0/1.jpg\n")
    (data / "test_pairs.txt").write_text("0/2.jpg,1/0.jpg\n")
    assert names(None) == names(data) == [["0/0.jpg", "0/1.jpg"], ["0/2.jpg", "1/0.jpg"]]


class Stream:
    def __init__(self, numbers, augments=False):
        self.numbers = numbers
        self.augments = augments

    def __iter__(self):
        for number in self.numbers():
            yield {"video": torch.rand(3, 1, 2, 2) * self.augments, "text": str(number)}


def drawn(dataset, count):
    rng = np.random.default_rng(0)
    return {int(dataset.sample(i, (1, 2, 2), rng)["text"]) for i in range(count)}


@pytest.mark.parametrize(
    "stream",
    [Stream(lambda: range(60), augments=True), Stream(lambda: np.random.permutation(60))],
    ids=["augmented", "shuffled"],
)
def test_a_stream_holds_out_its_validation_items(stream):
    train = UserDataset(stream, "Mine", batch_size=2)
    val = train.for_validation()
    held_out = drawn(val, len(val.sizes))
    assert 10 <= len(held_out) <= 20 and not held_out & drawn(train, 90)
    assert not DataShard(train, val, 0, 1, 1).describe()["val_is_train"]


def test_workers_hold_out_the_same_items_and_train_on_the_rest(monkeypatch):
    train = UserDataset(Stream(lambda: range(60), augments=True), "Mine", batch_size=2)
    numbers = [int(item["text"]) for item in train.for_validation().items]
    for k in range(3):
        monkeypatch.setattr("data.user_dataset.get_worker_info", lambda k=k: SimpleNamespace(id=k, num_workers=3))
        train.items.numbers = lambda k=k: range(k, 60, 3)
        numbers += [int(item["text"]) for item in train.training_items()]
    assert sorted(numbers) == list(range(60))


def test_a_stream_of_few_items_trains_on_all_and_says_so():
    train = UserDataset(Stream(lambda: itertools.cycle(range(5))), "Mine", batch_size=2)
    assert DataShard(train, train.for_validation(), 0, 1, 1).describe()["val_is_train"]
    assert drawn(train, 5) == set(range(5))


def test_no_dataset_of_a_mix_trains_on_what_another_holds_out(tmp_path):
    data = gif_folder(tmp_path / "d", clips=0, stills=50)
    gif_folder(data / "more", clips=0, stills=50)
    sources = [Source(path, single_size_buckets((16, 16), 2, 2)) for path in (data, data / "more")]
    (train, val), (more_train, more_val) = scanning.scan(sources, None, index_in(tmp_path), False)
    held_out = {*paths(val), *paths(more_val)}
    assert {*paths(train), *paths(more_train)} == set(data.rglob("*.png")) - held_out


def small_split(data, out, **options):
    source = Source(data, single_size_buckets((16, 16), 2, 2), **options)
    [(train, val)] = scanning.scan([source], None, index_in(out), False)
    return [[each.record(row) for row in range(len(each.sizes))] for each in (train, val)]


def test_a_small_dataset_holds_out_what_it_can_spare(tmp_path):
    train, val = small_split(gif_folder(tmp_path / "d", clips=9), tmp_path, hold_out_small=True)
    assert train == val
    train, val = small_split(gif_folder(tmp_path / "d", clips=10), tmp_path, hold_out_small=True)
    assert (len(train), len(val)) == (9, 1) and val[0]["split"] == "valid"
    assert len(small_split(tmp_path / "d", tmp_path)[0]) == 10, "a stored run keeps its split"
    write_clip(Path(val[0]["path"]), np.stack(noisy_frames(14)), 10)  # now over a fifth of the frames
    assert small_split(tmp_path / "d", tmp_path, hold_out_small=True)[1][0]["path"] != val[0]["path"]


@pytest.mark.parametrize("seed", range(8))
def test_held_out_segments_share_no_frame_with_those_that_train(tmp_path, seed):
    write_clip(tmp_path / "a.gif", np.stack(noisy_frames(120, 16, 16)), 10)
    rng = np.random.default_rng(seed)
    firsts = [8 * block + int(rng.integers(4)) for block in range(15) for _ in range(3)]
    rows = [
        {"path": "a.gif", "cut": [first, first + int(rng.integers(2, 5))]} for first in rng.permutation(firsts).tolist()
    ]
    splits = small_split(manifest(tmp_path, *rows), tmp_path / "out", hold_out_small=True)
    train, val = ({frame for record in each for frame in range(*record["cut"])} for each in splits)
    assert val and not train & val and sum(map(len, splits)) == 45


def test_the_plan_counts_what_resizing_costs(tmp_path):
    for name, size in {"wide": (20, 40), "upright": (40, 20), "small": (7, 14), "square": (32, 32)}.items():
        write_clip(tmp_path / f"d/{name}.gif", np.zeros((4, *size, 3), np.uint8), 10)
    plans = []
    for turns in (False, True):
        source = Source(tmp_path / "d", single_size_buckets((16, 32), 2, 1, turns=turns), by_window=True)
        [(train, val)] = scanning.scan([source], None, index_in(tmp_path), False)
        plans.append(describe_plan(train, val, 0, 1, 1))
    assert all("enlarged more than twice: 1 file" in plan for plan in plans)
    assert "by more than a third: 2 files" in plans[0] and "orientation" not in plans[0]
    assert "by more than a third: 1 file" in plans[1] and "orientation, at 32x16: 1 file" in plans[1]
