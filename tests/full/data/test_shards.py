"""Shards that the webdataset package wrote, and their scan on several ranks."""

import json

import torch
import webdataset

from data.formats.manifest import read_manifest
from tests.datasets import SMALL, make, scanned
from tests.footage import noisy_frames, write_video
from tests.launch import INPUTS, Job, lines, run
from tests.runs import KILL, assert_same_run, at_steps


def write_shards(folder, files):
    folder.mkdir()
    with webdataset.ShardWriter(str(folder / "%03d.tar"), maxcount=5, verbose=0) as writer:
        for number, file in enumerate(files):
            caption = {"txt": f"clip {number} é"} if number % 2 else {"json": {"caption": f"clip {number} é"}}
            writer.write({"__key__": f"part.1/{number:04}", file.suffix[1:]: file.read_bytes()} | caption)
    return folder


def test_every_kind_of_file_reads_as_it_does_when_loose(tmp_path):
    long = write_video(tmp_path / "long.mp4", noisy_frames(120), options={"g": "20"})
    files = [long, *sorted((INPUTS / "media").glob("*.*"))]
    make(tmp_path / "loose", {f"{number:04}{file.suffix}": file.read_bytes() for number, file in enumerate(files)})
    shards = write_shards(tmp_path / "odd, name: [1]", files)
    names = sorted(map(str, shards.glob("*.tar")))
    theirs = webdataset.WebDataset(names, shardshuffle=False).decode(only=["txt", "json"])
    expected = [(each["__key__"], each.get("txt") or each["json"]["caption"]) for each in theirs]
    assert [(row.member.name.rpartition(".")[0], row.caption) for row in read_manifest(shards / "*.tar")] == expected

    loose, packed = (scanned(data, data.parent / data.name[:3], 2)[0] for data in (tmp_path / "loose", shards))
    assert len(loose.sizes) > 15 and loose.sizes.tolist() == packed.sizes.tolist()
    for row, (frames, _, _) in enumerate(loose.sizes.tolist()):
        assert torch.equal(*(each.window(row, (min(frames, 2), 16, 16), 0.8)["video"] for each in (loose, packed)))


LARGE = """
import data.records as records
records.TRUST_ABOVE, probe = 4, records.probe
records.probe = lambda *job: print(f"probed on {RANK}", flush=True) or probe(*job)
"""


def test_ranks_share_the_scan_and_a_cached_run_resumes_from_its_index(clips, tmp_path):
    shards = write_shards(tmp_path / "shards", [*sorted(clips.glob("*.gif")), INPUTS / "media/cmyk.jpg"] * 2)
    (shards / "004.tar").write_bytes((shards / "000.tar").read_bytes()[:3000])
    flags = ["train_dit.py", *SMALL, "--data", shards / "{000..004}.tar", "--cache", tmp_path / "cache"]
    flags += ["--steps", 6, "--save-every", 2, "--workers", 1]
    output = run(*flags, "--out", tmp_path / "whole", ranks=2, before=LARGE)
    assert output.count("probed on 0") == output.count("probed on 1") == 10 and "004.tar: cut off" in output
    run(*flags, "--steps", 1, "--out", tmp_path / "alone")
    assert lines(tmp_path / "alone/data.jsonl") == lines(tmp_path / "whole/data.jsonl")

    assert Job(*flags, "--out", tmp_path / "killed", ranks=2, before=LARGE + at_steps([4], KILL)).wait()
    output = run("train_dit.py", "--resume", tmp_path / "killed", ranks=2, before=LARGE)
    assert "its index is used" in output and "probed" not in output
    assert_same_run(tmp_path / "killed", tmp_path / "whole")

    (shards / "004.tar").write_bytes((shards / "000.tar").read_bytes())
    outputs = [run("train_dit.py", "--resume", tmp_path / "killed", "--steps", n, before=LARGE) for n in (7, 8)]
    assert outputs[0].count("probed") == 5 and "its index is used" in outputs[1] and "25 files used" in outputs[1]
    assert json.loads((tmp_path / "killed/checkpoints/step-8/state.json").read_text())["ranks"] == 1
