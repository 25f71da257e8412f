"""Every layout, and tables as people save them."""

import contextlib
import csv
import io
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.formats.manifest import Layout, find_path, read_manifest
from data.formats.parsers import read_jsonl
from models.runtime.console import InputError
from tests.launch import INPUTS

PAIR = [("a.mp4", "first, with é"), ("b.mp4", "second")]
PLAIN = 'path,text\na.mp4,"first, with é"\nb.mp4,second\n'


def pairs(path, **layout):
    return [(Path(row.path).name, row.caption) for row in read_manifest(path, Layout(**layout)) if not row.problem]


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


SAMPLES = {
    "manifests/excel_semicolons.csv": [("plain.mp4", "red, green, blue"), ("bt709.mp4", "one; two")],
    "manifests/multiline_caption.csv": [
        ("plain.mp4", 'First line, with a comma.\nSecond line says "hello".'),
        ("bt709.mp4", "one line"),
    ],
    "manifests/empty_caption.csv": [("plain.mp4", ""), ("bt709.mp4", "None"), ("bt601.mp4", "007")],
    "manifests/non_ascii.csv": [("海边 café.mp4", "海边的日落 — très beau 🌅")],
    "manifests/other_columns.csv": [("plain.mp4", "first"), ("bt709.mp4", "second")],
    "manifests/spaces_after_commas.csv": [("plain.mp4", "first")],
    "layouts/sidecars": [("a.mp4", "first"), ("b.v2.mp4", "second"), ("c.png", "")],
    "layouts/metadata": [("a.mp4", "first"), ("b.mp4", "second")],
    "layouts/two_lists": [("b.mp4", "second"), ("a.mp4", "first")],
    "layouts/two_lists/videos.txt": [("b.mp4", "second"), ("a.mp4", "first")],
    "layouts/gif_tree": [("0.gif", ""), ("0.gif", "")],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pairs(INPUTS / name) == SAMPLES[name]
    assert all(Path(row.path).is_file() for row in read_manifest(INPUTS / name))


def test_stated_sizes(tmp_path):
    make(tmp_path, {"m.csv": "path;num_frames;height;width;fps\na.mp4;24.000;1.080;1 920;29,970\n"})
    assert next(read_manifest(tmp_path / "m.csv")).stated == (None, 1080, 1920, 29.97)
    assert next(read_manifest(INPUTS / "manifests/excel_semicolons.csv")).stated == (24, 144, 256, 24)
    assert next(read_manifest(INPUTS / "manifests/spaces_after_commas.csv")).stated == (24, 144, 256, None)


FORMS = {
    "tabs.txt": "Path\tText\r\na.mp4\tfirst, with é\r\nb.mp4\tsecond".encode("utf-16"),
    "no-mark.csv": PLAIN.encode("utf-16-le"),
    "windows.csv": PLAIN.encode("cp1252"),
    "mac.csv": PLAIN.replace("\n", "\r"),
    "title.csv": "Video\nexported today,,\n,,\n\n" + PLAIN + ",\n\n",
    "sep.csv": "sep=;\nFile Name;PROMPT;;\na.mp4;first, with é;;\n;;;\nb.mp4;second;;",
    "padded.csv": 'path , text\na.mp4 , "first, with é" \nb.mp4 , second ',
    "joined.csv": PLAIN.replace("b.mp4", "path,text\nb.mp4"),
    "any-name.csv": PLAIN.replace("text", "what_happens"),
    "backslash.csv": PLAIN.replace("a.mp4", "clips\\a.mp4"),
    "mixed.jsonl": '{"video_path": "/x/a.mp4", "caption": "first, with é"}\n\n'
    '{"image_path": "b.mp4", "caption": "second"}',
    "list.json": json.dumps([{"video": name, "prompt": text} for name, text in PAIR], indent=1),
    "lines.json": "\n".join(json.dumps({"image": name, "prompt": text}) for name, text in PAIR),
    "videos2caption.json": json.dumps([{"path": name, "cap": [text], "resolution": {}} for name, text in PAIR]),
    "captions.json": json.dumps(dict(PAIR)),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(tmp_path, name):
    assert pairs(make(tmp_path, {name: FORMS[name]}) / name) == PAIR


@pytest.mark.parametrize(
    "content, cause",
    [
        ("path,text\na.mp4,one, two\n", "line 2.*quotes"),
        ('path,text\na.mp4,"open\nb.mp4,"shut"\n', "line 2"),
        ("a.mp4,first\n", "header"),
        ("", "empty"),
        ("path,text,text\na.mp4,x,y\n", "more than one"),
        ("path,en,de\na.mp4,x,y\n", "--caption-column"),
        ("path,text\na.mp4,закат на море\n".encode("cp1251"), "UTF-8"),
        ("path,text\na.mp4,a cat\0\n", "NUL"),
        ("path,text\na.mp4," + "x" * (1 << 21), "limit"),
    ],
    ids=range(9),
)
def test_ambiguous_tables_name_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        pairs(make(tmp_path, {"m.csv": content}) / "m.csv")


def test_no_other_key_stands_in_for_a_caption_that_is_left_out(tmp_path):
    rows = [{"path": "a.mp4", "text": "first"}, {"path": "b.mp4", "source": "web"}, {"path": "c.mp4", "cap": "third"}]
    make(tmp_path, {"m.json": json.dumps(rows)})
    assert pairs(tmp_path / "m.json") == [("a.mp4", "first"), ("b.mp4", ""), ("c.mp4", "third")]


def test_parquet_root_and_chosen_column(tmp_path):
    pq.write_table(pa.table({"path": ["a.mp4"], "en": ["x"], "de": ["007"], "num_frames": [5]}), tmp_path / "m.parquet")
    [row] = read_manifest(tmp_path / "m.parquet", Layout(root=INPUTS, caption_column="DE"))
    assert (row.path, row.caption, row.stated[0]) == (str(INPUTS / "a.mp4"), "007", 5)


@pytest.mark.parametrize(
    "files",
    [
        {"a.TXT": "first, with é\r\n".encode("utf-8-sig"), "b.mp4.txt": "second", "._a.mp4": "x", "notes.md": "x"},
        {"captions.json": json.dumps({name: [text] for name, text in PAIR})},
        {"My Captions.csv": PLAIN},
        {"Video.txt": "a.mp4\n\nb.mp4\n", "caption.txt": "first, with é\nsecond\n\n"},
    ],
)
def test_folders(tmp_path, files):
    assert pairs(make(tmp_path, files | {"a.mp4": "x", "b.mp4": "x"})) == PAIR


def test_every_file_of_a_folder_is_accounted_for(tmp_path):
    make(tmp_path, {"train/metadata.csv": PLAIN, "train/a.mp4": "x", "train/b.mp4": "x", "train/more/c.mp4": "x"})
    make(tmp_path, {"run/run.lock": "", "run/preview.gif": "x"})
    make(tmp_path, {f"{hidden}/a.mp4": "x" for hidden in (".ipynb_checkpoints", "__MACOSX", "@eaDir")})
    shutil.copy(INPUTS / "media/plain.mp4", tmp_path / "no_suffix")
    (tmp_path / "loop").symlink_to(tmp_path)
    found = {row.name: bool(row.problem) for row in read_manifest(tmp_path)}
    assert found == {"no_suffix": False, "train/a.mp4": False, "train/b.mp4": False, "train/more/c.mp4": True}


def test_lists_of_unequal_length(tmp_path):
    make(tmp_path, {"videos.txt": "a.mp4\nb.mp4\nc.mp4\n", "prompts.txt": "first\n\nthird\n"})
    assert pairs(tmp_path) == [("a.mp4", "first"), ("b.mp4", ""), ("c.mp4", "third")]
    with pytest.raises(InputError, match="3 files.*2 captions"):
        pairs(make(tmp_path, {"prompts.txt": "first\nthird\n"}))


def test_frame_folders(tmp_path, capsys):
    shutil.copytree(INPUTS / "frames", tmp_path / "set")
    assert len(pairs(tmp_path)) == 12 and "--frame-folders" in capsys.readouterr().out
    assert pairs(make(tmp_path, {"set/clip.txt": "rising"}), frame_folders=True) == [("clip", "rising")]


CAPTIONS = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;|'), max_size=30)


@given(
    st.lists(CAPTIONS, min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, captions, separator, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [("path", "text"), *((f"{i}.gif", c) for i, c in enumerate(captions))]
    )
    path = make(tmp_path_factory.getbasetemp(), {"written.csv": text.getvalue().encode(encoding)}) / "written.csv"
    assert pairs(path) == [(f"{i}.gif", caption.strip()) for i, caption in enumerate(captions)]


PIECES = st.sampled_from(
    ['"path"', "path", "text", "a.gif", "height", "1e999", "null", "NaN", "\\ud800", *'{}[]:,;"\n\0 ']
)
NONSENSE = st.binary(max_size=60) | st.lists(PIECES, max_size=25).map(lambda pieces: "".join(pieces).encode())


@given(NONSENSE, st.sampled_from([".csv", ".json", ".jsonl", ".parquet"]))
def test_any_bytes_give_rows_or_our_error(tmp_path_factory, content, suffix):
    with contextlib.suppress(InputError):
        rows = list(read_manifest(make(tmp_path_factory.getbasetemp(), {f"m{suffix}": content}) / f"m{suffix}"))
        assert all(isinstance(row.caption, str) for row in rows)


LOG = '{"step": 1}\n{"step": 2, "val": {"loss": 3}}\n'


@pytest.mark.parametrize(
    "text",
    [LOG.replace("\n", end) for end in ("\r\n", "\r", " \n\n")]
    + ["\ufeff" + LOG, LOG.strip(), LOG + '{"step": 3, "val": {}', LOG + "\0" * 99],
    ids=range(7),
)
def test_a_log_that_an_editor_saved_keeps_its_records(tmp_path, text):
    path = make(tmp_path, {"metrics.jsonl": text}) / "metrics.jsonl"
    assert list(read_jsonl(path)) == [{"step": 1}, {"step": 2, "val": {"loss": 3}}]
    assert [record["step"] for record in read_jsonl(path, b"loss")] == [2]


def test_a_log_in_another_encoding_does_not_pass_for_empty(tmp_path):
    with pytest.raises(InputError, match="metrics.jsonl.*UTF-8"):
        list(read_jsonl(make(tmp_path, {"metrics.jsonl": LOG.encode("utf-16")}) / "metrics.jsonl"))


def test_missing_files_list_each_folder_once(tmp_path, monkeypatch):
    make(tmp_path, {f"{folder}/here.mp4": "" for folder in range(200)})
    listdir, listed = os.listdir, []
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    for number in range(600):
        find_path(tmp_path / f"{number % 200}/gone{number}.mp4")
    assert len(listed) == 200


def test_segments_in_other_layouts(tmp_path):
    rows = [{"path": "a.mp4", "cut": [0, 24], "crop": None}, {"path": "a.mp4", "cut": [24, 48], "crop": [1, 2, 3, 4]}]
    table = 'path,Cut,crop\na.mp4,"[0, 24]",\na.mp4,"(24.0, 48.0)",[1 2 3 4]\n'
    make(tmp_path, {"m.csv": table, "set/captions.json": json.dumps(rows), "set/a.mp4": "x"})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "m.parquet")
    make(tmp_path, {"quoted.json": json.dumps([rows[0] | {"cut": ["0", "24"]}, rows[1]])})
    for name in ("m.csv", "m.parquet", "quoted.json", "set"):
        found = [(row.cut, row.crop, row.caption) for row in read_manifest(tmp_path / name)]
        assert found == [((0, 24), (), ""), ((24, 48), (1, 2, 3, 4), "")]


@pytest.mark.parametrize("column", "start end_time startFrame timestamp frame_idx bbox crop_x x1 clip_end_sec".split())
def test_other_segment_columns_are_named(tmp_path, capsys, column):
    make(tmp_path, {"m.csv": f"path,{column},segment_caption\na.mp4,3,first\n"})
    assert pairs(tmp_path / "m.csv") == [("a.mp4", "first")]
    assert f"no file is cut or cropped by {column.lower()}. " in capsys.readouterr().out


@pytest.mark.parametrize("name", ["0.tar", "train/0.tar.gz", "clips.ZIP", "0.parquet", "data/0.parquet"])
def test_packed_data_gets_one_line(tmp_path, capsys, name):
    video = (INPUTS / "media/plain.mp4").read_bytes()
    path = make(tmp_path, {name: b"\0" * 600}) / name
    for cells in ({"video": {"bytes": video, "path": "a.mp4"}}, {"mp4": video}, {"File": "a.mp4", "data": video}):
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist([cells]), path)
        shutil.copy(path, path.with_name("other" + path.name))
        for data in (path, tmp_path):
            with pytest.raises(InputError, match=f"{path.name} is packed.*unpack it") as error:
                pairs(data)
            assert len(str(error.value)) < 400 and not capsys.readouterr().out
    assert pairs(make(tmp_path, {"b.mp4": "x", "b.txt": "unpacked"})) == [("b.mp4", "unpacked")]


def test_a_table_whose_files_exist_is_not_packed(tmp_path):
    row = {"video": {"bytes": None, "path": "a.mp4"}, "text": "first", "thumbnail": b"\x89PNG"}
    pq.write_table(pa.Table.from_pylist([row]), make(tmp_path, {"a.mp4": "x"}) / "m.parquet")
    assert pairs(tmp_path) == [("a.mp4", "first")]


def test_one_file_takes_either_name_of_its_caption(tmp_path):
    for name, text in {"a.mp4": "", "a.txt": "first", "b.mp4": "", "b.mp4.TXT": "second"}.items():
        (tmp_path / name).write_text(text)
    assert pairs(tmp_path / "a.mp4") + pairs(tmp_path / "b.mp4") == [("a.mp4", "first"), ("b.mp4", "second")]


def test_the_caption_column_applies_to_captions_json(tmp_path):
    (tmp_path / "a.mp4").touch()
    (tmp_path / "captions.json").write_text('[{"path": "a.mp4", "short": "a cat", "long": "a grey cat"}]')
    assert pairs(tmp_path, caption_column="long") == [("a.mp4", "a grey cat")]
