"""Every layout, and tables as people save them."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

from data.formats.manifest import read_manifest
from data.formats.parsers import read_jsonl, read_settings
from data.formats.paths import find_path
from models.runtime.console import InputError
from tests.datasets import make, pairs
from tests.launch import INPUTS

PAIR = [("a.mp4", "first, with é"), ("b.mp4", "second")]
PLAIN = 'path,text\na.mp4,"first, with é"\nb.mp4,second\n'
SIDECARS = {"a.txt": "first, with é", "b.txt": "second"}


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
    "layouts/media_path": [("a.mp4", "a kite over a dune"), ("b.mp4", "a tram, at night")],
    "layouts/json_in_folder": [("a.mp4", "a kite"), ("b.mp4", "a tram")],
    "layouts/captions_json_subfolder": [("a.mp4", "a kite"), ("b.mp4", "a tram")],
    "layouts/gif_tree": [("0.gif", ""), ("0.gif", "")],
}


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pairs(INPUTS / name) == SAMPLES[name]
    assert all(Path(row.path).is_file() for row in read_manifest(INPUTS / name))


def test_stated_sizes(tmp_path):
    make(tmp_path, {"m.csv": "path;num_frames;height;width;fps\na.mp4;24.000;1.080;1 920;29,970\n"})
    assert next(read_manifest(tmp_path / "m.csv")).stated == (None, None, None, 29.97)  # sizes are then probed
    assert next(read_manifest(INPUTS / "manifests/excel_semicolons.csv")).stated == (24, 144, 256, 24)
    assert next(read_manifest(INPUTS / "manifests/spaces_after_commas.csv")).stated == (24, 144, 256, None)


FORMS = {
    "tabs.txt": "Path\tText\r\na.mp4\tfirst, with é\r\nb.mp4\tsecond".encode("utf-16"),
    "no-mark.csv": PLAIN.encode("utf-16-le"),
    "wide.csv": PLAIN.encode("utf-32"),
    "mac.csv": PLAIN.replace("\n", "\r"),
    "title.csv": "Video\nexported today,,\n,,\n\n" + PLAIN + ",\n\n",
    "sep.csv": "sep=;\nFile Name;PROMPT;;\na.mp4;first, with é;;\n;;;\nb.mp4;second;;",
    "padded.csv": 'path , text\na.mp4 , "first, with é" \nb.mp4 , second ',
    "joined.csv": PLAIN.replace("b.mp4", "path,text\nb.mp4"),
    "any-name.csv": PLAIN.replace("path", "clip"),
    "any-name.jsonl": "\n".join(json.dumps({"mp4_file": name, "caption": text}) for name, text in PAIR),
    "fenced.csv": f"```csv\n{PLAIN}```\n",
    "markdown.txt": "| path | text |\n|---|:--|\n| a.mp4 | first, with é |\n| b.mp4 | second |\n",
    "fenced.json": f"```json\n{json.dumps(dict(PAIR), indent=1)}\n```",
    "fenced.jsonl": "\n".join(["```", *(json.dumps({"path": name, "text": text}) for name, text in PAIR), "```"]),
    "null-text.json": json.dumps([{"path": name, "text": None, "caption": text} for name, text in PAIR]),
    "by-id.json": json.dumps({name[0]: {"path": name, "text": text} for name, text in PAIR}),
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
        ("a.mp4,flow\nb.mp4,ebb\n", "header"),
        ("", "empty"),
        ("path,text,text\na.mp4,x,y\n", "more than one"),
        ("path,en,de\na.mp4,x,y\n", "--caption-column: de, en"),
        ("path,label\na.mp4,猫\n", "--caption-column: label"),
        ("path,text,long\na.mp4,,a cat\n", "--caption-column: long"),
        ("before,after,text\na.mp4,b.mp4,x\n", "one column of files"),
        ("url,text\nhttps://example.org/a.mp4,x\n", "URLs are not read"),
        ("path,text\na.mp4,{'id': 'x7'}\n", "a.mp4.*several fields"),
        ('path,text\na.mp4,"[{""en"": ""x""}]"\n', "a.mp4.*several fields"),
        ("path,text\na.mp4,закат на море\n".encode("cp1251"), "UTF-8"),
        ("path,text\na.mp4,a cat\0\n", "NUL"),
        ("path,text\na.mp4," + "x" * (1 << 21), "limit"),
    ],
    ids=range(16),
)
def test_ambiguous_tables_name_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        pairs(make(tmp_path, {"m.csv": content}) / "m.csv")


def test_no_other_key_stands_in_for_a_caption_that_is_left_out(tmp_path):
    rows = [{"path": "a.mp4", "text": "first"}, {"path": "b.mp4", "source": "web"}, {"path": "c.mp4", "cap": "third"}]
    make(tmp_path, {"m.json": json.dumps(rows)})
    assert pairs(tmp_path / "m.json") == [("a.mp4", "first"), ("b.mp4", ""), ("c.mp4", "third")]


@pytest.mark.parametrize(
    "files",
    [
        {"a.TXT": "first, with é\r\n".encode("utf-8-sig"), "b.mp4.txt": "second", "._a.mp4": "x", "notes.md": "x"},
        {"captions.json": json.dumps({name: [text] for name, text in PAIR})},
        {"My Captions.csv": PLAIN},
        {"a.caption": "first, with é", "b.mp4.CAPTION": "second"},
        {"stats.csv": "file,duration\na.mp4,2\nb.mp4,3\n"} | SIDECARS,
        {"stats.csv": "path,license\na.mp4,CC-BY\nb.mp4,CC-BY\n"} | SIDECARS,
        {"m.csv": "path,text\na.mp4,\nb.mp4,second\n"} | SIDECARS | {"b.txt": "stale"},
        {"captions.json": '{"b.mp4": "second"}'} | SIDECARS | {"b.txt": "stale"},
        {"any.csv": PLAIN, "metadata.csv": "file,duration\nb.mp4,3\n"},
        {"any.json": FORMS["list.json"], "settings.json": "{a: 1} // no JSON"},
        {"any.ndjson": FORMS["any-name.jsonl"], "sums.csv": "file,md5\nclips.zip,ab\n"},
        {"a.json": '{"file": "a.mp4", "caption": "x"}', "urls.csv": "url,text\nhttp://x.org/a.mp4,x"} | SIDECARS,
        {"notes.csv": "é,ü".encode("cp1252"), "split.json": '["b.mp4"]'} | SIDECARS,
        {"videos.txt": "```\na.mp4\nb.mp4\n```", "prompts.txt": "first, with é\nsecond", "s.csv": "file\nb.mp4"},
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


@pytest.mark.parametrize("column", ["end_time", "startFrame", "bbox"])
def test_other_segment_columns_are_named(tmp_path, capsys, column):
    make(tmp_path, {"m.csv": f"path,{column},caption,aes,cut\na.mp4,3,first,5,\n"})
    assert pairs(tmp_path / "m.csv") == [("a.mp4", "first")]
    assert f"other columns: {column.lower()}. Only the columns cut and crop" in capsys.readouterr().out


def test_one_file_takes_either_name_of_its_caption(tmp_path):
    for name, text in {"a.mp4": "", "a.txt": "first", "b.mp4": "", "b.mp4.TXT": "second"}.items():
        (tmp_path / name).write_text(text)
    assert pairs(tmp_path / "a.mp4") + pairs(tmp_path / "b.mp4") == [("a.mp4", "first"), ("b.mp4", "second")]


def test_the_caption_column_applies_to_captions_json(tmp_path):
    (tmp_path / "a.mp4").touch()
    (tmp_path / "captions.json").write_text('[{"path": "a.mp4", "short": "a cat", "long": "a grey cat"}]')
    assert pairs(tmp_path, caption_column="long") == [("a.mp4", "a grey cat")]


@pytest.mark.parametrize(
    "caption, encoding",
    [("the woman’s hat", "gbk"), ("Łódź", "cp1250"), ("“Café”, at night—“open…”—all week", "cp1252"), ("猫", "sjis")],
)
def test_a_code_page_is_named_and_never_guessed(tmp_path, caption, encoding):
    make(tmp_path, {"set/a.mp4": "x", "set/a.txt": caption.encode(encoding), "set/b.mp4": "x", "set/b.txt": "é 海"})
    make(tmp_path, {"table/m.csv": f'path,text\na.mp4,"{caption}"'.encode(encoding)})
    make(tmp_path, {"json/m.json": f'{{"a.mp4": "{caption}"}}'.encode(encoding)})
    make(tmp_path, {"lists/videos.txt": "a.mp4", "lists/prompts.txt": caption.encode(encoding)})
    for folder, name in {"set": "a.txt", "table": "m.csv", "json": "m.json", "lists": "prompts.txt"}.items():
        with pytest.raises(InputError, match=f"{name} is not UTF-8.*--encoding"):
            pairs(tmp_path / folder)
        assert pairs(tmp_path / folder, encoding=encoding)[0] == ("a.mp4", caption)
    assert pairs(tmp_path / "set", encoding=encoding)[1] == ("b.mp4", "é 海")
    assert pairs(tmp_path / "set", captions=False) == [("a.mp4", ""), ("b.mp4", "é 海")]
    assert pairs(tmp_path / "lists", captions=False) == [("a.mp4", "")]


def test_settings_must_be_unicode(tmp_path):
    with pytest.raises(InputError, match="b.json.*save it as UTF-8$"):
        read_settings(make(tmp_path, {"b.json": '{"é": 1}'.encode("cp1252")}) / "b.json", ())


@pytest.mark.parametrize(
    "cell, caption",
    [
        (['it\'s "a"\ncat', "b"], 'it\'s "a"\ncat'),
        (json.dumps(["海 🌅", "b"]), "海 🌅"),
        ("['one'\n 'two']", "one"),
        ([], ""),
        *((text, text) for text in ("[music] a cat", "[1, 2]", '["Hi" she says]', "{red|blue} car", "a\n```\nb")),
    ],
)
def test_a_list_in_a_cell_gives_its_first_text(tmp_path, cell, caption):
    with (tmp_path / "m.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "text"), ("a.mp4", cell)])
    assert pairs(tmp_path / "m.csv") == [("a.mp4", caption)]


def test_a_url_is_skipped_under_its_own_name(tmp_path):
    [row] = read_manifest(make(tmp_path, {"m.csv": "path,text\ns3://clips/a.mp4,x\n"}))
    assert row.path == "s3://clips/a.mp4" and row.problem.startswith("URLs are not read")


@pytest.mark.parametrize(
    "name, text",
    [
        ("m.csv", "path,what\nclips/a.mp4,a kite"),
        ("m.csv", "clips/a.mp4,a kite"),
        ("m.csv", "id,caption\na,a kite"),
        ("m.xlsx", "PK"),
        ("captions.json", '{"a": "a kite"}'),
        ("captions.json", '{"a.mp4": "a kite"}'),
        ("notes/train.jsonl", '{"path": "clips/a.mp4", "text": "a kite"}'),
        ("clips/a.json", '{"caption": "a kite"}'),
        ("labels/a.txt", "风筝"),
        ("prompts.txt", "a kite"),
        ("list.txt", "clips/a.mp4|a kite"),
    ],
)
def test_captions_that_would_go_unused_stop_the_run(tmp_path, name, text):
    make(tmp_path, {"clips/a.mp4": "x", name: text})
    with pytest.raises(InputError, match="no file has a caption.*--caption-column ''"):
        read_manifest(tmp_path)
    assert pairs(tmp_path, caption_column="") == pairs(tmp_path, captions=False) == [("a.mp4", "")]


@pytest.mark.parametrize(
    "files",
    [
        {"README.txt": "Clips of kites, without captions.", "a.txt": "\ufeff\n", "a.json": '{"people": []}'},
        {"m.csv": "path,radius,id,keep,mask,text\na.mp4,1e-3,x7,True,a.png,\n"},
    ],
)
def test_data_without_captions_is_read(tmp_path, files):
    assert pairs(make(tmp_path, {"a.mp4": "x"} | files)) == [("a.mp4", "")]


def test_a_mistyped_caption_column_stops_only_a_model_that_takes_text(tmp_path):
    make(tmp_path, {"m.csv": PLAIN} | SIDECARS)
    with pytest.raises(InputError, match="txet is not one of path, text"):
        pairs(tmp_path, caption_column="txet")
    assert pairs(tmp_path, caption_column="txet", captions=False) == PAIR


def test_two_tables_of_captions_or_a_broken_one_stop_the_run(tmp_path):
    with pytest.raises(InputError, match=r"several manifests \(train.csv, val.json\)"):
        pairs(make(tmp_path, {"train.csv": PLAIN, "val.json": FORMS["list.json"]}))
    with pytest.raises(InputError, match="val.json is not valid JSON"):
        pairs(make(tmp_path, {"val.json": FORMS["list.json"][:-1]}))


def test_captions_json_keeps_the_folders_order_and_files(tmp_path):
    captions = {"gone.mp4": "x", "frames": "x", "more/B.mp4": "second", "c.mp4": "third"}
    rows = [{"path": name, "text": text} for name, text in captions.items()]
    make(tmp_path, dict.fromkeys(["a.mp4", "c.mp4", "more/b.mp4", "frames/1.png", "frames/2.png"], "x"))
    make(tmp_path, {"captions.json": json.dumps(rows)})
    assert [(row.name, row.problem or row.caption) for row in read_manifest(tmp_path)] == [
        ("a.mp4", ""),
        ("c.mp4", "third"),
        ("frames", "x"),
        ("more/b.mp4", "second"),
        ("gone.mp4", "no such file"),
    ]


def test_segments_in_other_layouts(tmp_path):
    rows = [{"path": "a.mp4", "cut": [0, 24], "crop": None}, {"path": "a.mp4", "cut": [24, 48], "crop": [1, 2, 3, 4]}]
    table = 'path,Cut,crop\na.mp4,"[0, 24]",\na.mp4,"(24.0, 48.0)",[1 2 3 4]\n'
    make(tmp_path, {"m.csv": table, "set/captions.json": json.dumps(rows), "set/a.mp4": "x"})
    make(tmp_path, {"quoted.json": json.dumps([rows[0] | {"cut": ["0", "24"]}, rows[1]])})
    for name in ("m.csv", "quoted.json", "set"):
        found = [(row.cut, row.crop, row.caption) for row in read_manifest(tmp_path / name)]
        assert found == [((0, 24), (), ""), ((24, 48), (1, 2, 3, 4), "")]
