"""Data as train_dit.py meets it: the plan, bad files, the cache, and the flags for captions."""

import os
import shutil
from pathlib import Path

import pytest

from models.runtime.console import InputError
from tests.datasets import SMALL, make, scanned
from tests.footage import gif_folder
from tests.launch import INPUTS, Job, lines, logged, run
from tests.runs import KILL, at_steps, on_call

FROM_DISK = "import data.scan; data.scan.MEMORY_BYTES = 0\n"


def test_damaged_files_are_each_named_once(tmp_path):
    output = run("train_dit.py", "--data", INPUTS / "damaged", "--out", tmp_path, *SMALL, "--steps", 3, ranks=2)
    assert [output.count(name) for name in ("zero_bytes", "no_index", "truncated_tail", "._good")] == [1, 1, 1, 0]
    found = {Path(line["path"]).stem: (line["status"], line["frames"]) for line in lines(tmp_path / "data.jsonl")}
    skipped = dict.fromkeys(["zero_bytes", "truncated_no_index"], ("skipped", None))
    assert found == {"good": ("used", 24), "truncated_tail": ("used", 12)} | skipped


def test_a_dry_run_prints_the_plan_and_builds_nothing(clips, tmp_path):
    output = run("train_dit.py", "--data", clips, "--out", tmp_path, *SMALL, "--grad-accum", 2, "--dry-run")
    for part in ("13 files used, 0 skipped", "8 clips of 4 frames", "4 stills", "global batch 4", "3 steps per epoch"):
        assert part in output
    assert sorted(os.listdir(tmp_path)) == ["data.jsonl", "run.lock"]


def test_a_file_that_fails_in_mid_run_is_named_once_and_replaced(tmp_path):
    data = gif_folder(tmp_path / "data", clips=4, stills=1)
    spoil = at_steps([1], f"open('{data}/clip1x.gif', 'w').write('GIF89a'); os.remove('{data}/clip4x.png')")
    flags = ["--data", data, "--out", tmp_path / "run", *SMALL, "--steps", 12, "--workers", 2]
    output = run("train_dit.py", *flags, ranks=2, before=FROM_DISK + spoil)
    assert (output.count("clip1x.gif"), output.count("clip4x.png")) == (1, 1) and len(logged(tmp_path / "run")) == 12
    assert "clip1x.gif" in (tmp_path / "run/report.html").read_text()


def test_the_cache(tmp_path):
    data, cache = gif_folder(tmp_path / "data", clips=5, stills=1, frames=4), tmp_path / "cache"

    def command(name, *flags):
        return ["train_dit.py", "--data", data, "--out", tmp_path / name, *SMALL, "--steps", 4, *flags]

    run(*command("plain"), ranks=2)
    cached = ["--cache", cache]
    assert Job(*command("cached", *cached), before=on_call("data.cache.write_entry", [4], KILL)).wait() != 0
    assert "9 entries added" in run(*command("cached", *cached), ranks=2)
    assert [len(list(cache.glob(f"{kind}/*/*.pt"))) for kind in ("latents", "text")] == [6, 6]
    assert logged(tmp_path / "cached") == pytest.approx(logged(tmp_path / "plain"), rel=1e-5)

    no_decoding = on_call("data.clips.read_window", [1], "raise KeyError")
    warm = command("warm", *cached, "--init", tmp_path / "plain")
    assert " 0 entries added" in run(*warm, before=no_decoding)
    shutil.copy(INPUTS / "media/animated.webp", data / "clip1x.gif")  # so the VAE that is fitted is another
    assert "8 entries added" in run(*command("refitted", *cached, "--cache-windows", 3, "--sample-every", 4))


@pytest.mark.parametrize(
    "flag, files, caption",
    [
        (["--encoding", "cp1252"], {"clip0x.txt": "“Café”".encode("cp1252")}, "“Café”"),
        (["--caption-column", ""], {"clip0x.txt": "", "m.csv": "path,license\nclip0x.gif,CC-BY\n"}, ""),
    ],
    ids=["encoding", "no captions"],
)
def test_how_captions_are_read_survives_a_resume(tmp_path, flag, files, caption):
    data, out = make(gif_folder(tmp_path / "data", clips=1), files), tmp_path / "run"
    with pytest.raises(InputError, match=flag[0]):
        scanned(data, tmp_path / "unflagged")
    run("train_dit.py", "--data", data, "--out", out, *SMALL, "--steps", 1, *flag)
    (out / "data.jsonl").unlink()
    run("train_dit.py", "--resume", out, "--steps", 2)
    assert [record["caption"] for record in lines(out / "data.jsonl")] == [caption] and len(logged(out)) == 2
