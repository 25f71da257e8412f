"""Parquet tables, and data that is packed in them or in archives."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data.formats.manifest import read_manifest
from data.formats.rows import Layout
from models.runtime.console import InputError
from tests.datasets import make, pairs, scanned
from tests.launch import INPUTS


def test_parquet_root_and_chosen_column(tmp_path):
    pq.write_table(pa.table({"path": ["a.mp4"], "en": ["x"], "de": ["007"], "num_frames": [5]}), tmp_path / "m.parquet")
    [row] = read_manifest(tmp_path / "m.parquet", Layout(root=INPUTS, caption_column="DE"))
    assert (row.path, row.caption, row.stated[0]) == (str(INPUTS / "a.mp4"), "007", 5)


@pytest.mark.parametrize("name", ["train/0.tar.gz", "clips.ZIP", "0.parquet", "data/0.parquet"])
def test_packed_data_gets_one_line(tmp_path, name):
    video = (INPUTS / "media/plain.mp4").read_bytes()
    path = make(tmp_path, {name: b"\0" * 600}) / name
    for cells in ({"video": {"bytes": video, "path": "a.mp4"}}, {"mp4": video}, {"File": "a.mp4", "data": video}):
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist([cells]), path)
        shutil.copy(path, path.with_name("other" + path.name))
        for data in (path, tmp_path):
            with pytest.raises(InputError, match="packed: unpack it") as error:
                scanned(data, tmp_path / ".out")
            assert len(str(error.value)) < 400
    assert pairs(make(tmp_path, {"b.mp4": "x", "b.txt": "unpacked"})) == [("b.mp4", "unpacked")]


def test_a_table_whose_files_exist_is_not_packed(tmp_path):
    row = {"video": {"bytes": None, "path": "a.mp4"}, "text": "first", "thumbnail": b"\x89PNG"}
    pq.write_table(pa.Table.from_pylist([row]), make(tmp_path, {"a.mp4": "x"}) / "m.parquet")
    assert pairs(tmp_path) == [("a.mp4", "first")]


def test_segments(tmp_path):
    rows = [{"path": "a.mp4", "cut": [0, 24], "crop": None}, {"path": "a.mp4", "cut": [24, 48], "crop": [1, 2, 3, 4]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "m.parquet")
    found = [(row.cut, row.crop) for row in read_manifest(tmp_path / "m.parquet")]
    assert found == [((0, 24), ()), ((24, 48), (1, 2, 3, 4))]
