"""From a folder of footage to a chosen adapter: what a fine-tune does when it is told nothing."""

import json
import re

import numpy as np
import pytest

from data.formats.writer import write_clip
from models.runtime.checkpoint import list_checkpoints, read_state
from tests import wan_files
from tests.footage import gif_folder, noisy_frames, read_frames
from tests.launch import Job, lines, run
from tests.runs import KILL, at_steps


def test_ten_checkpoints_follow_the_base_and_the_report_marks_the_best(trained, tmp_path):
    data, out = gif_folder(tmp_path / "data", clips=12), tmp_path / "run"
    flags = ["train_dit.py", "--init", trained, "--data", data, "--lora-rank", 2, "--steps", 100, "--out", out]
    flags += ["--batch-size", 1, "--lr", 0.02, "--set", "val_samples=1", "previews=2", "preview_steps=2"]
    assert Job(*flags, before=at_steps([2], KILL)).wait()
    assert "validation on 1 held-out" in run(*flags)
    losses = [(line["step"], line["val_loss_fixed"]) for line in lines(out / "metrics.jsonl")]
    assert [step for step, _ in losses] == [0, *list_checkpoints(out)] == list(range(0, 101, 10))
    best, _ = min(losses, key=lambda pair: pair[1])
    page = (out / "report.html").read_text()
    assert f"<mark>checkpoints/step-{best}</mark>" in page
    assert all((out / link).is_file() for link in re.findall(r'(?:href|src)="((?!data:)[^"]+)"', page))
    assert page.count("lora.safetensors") == 10 and page.count('<td class="best">') == 3

    caption = lines(out / "samples/step-0/index.jsonl")[0]["clips"][0]["caption"]
    run("sample.py", "--ckpt", trained, "--prompt", caption, "--steps", 2, "--out", tmp_path / "base")
    ours, base = (read_frames(min(folder.glob("0000*"))) for folder in (out / "samples/step-0", tmp_path / "base"))
    assert np.abs(ours.astype(int) - base).mean() < 1

    run("train_dit.py", "--resume", out, "--steps", 101)
    assert read_state(out / "checkpoints/step-101")["flags"]["keep_every"] == 10
    run(
        "train_dit.py",
        "--flags-from",
        out,
        "--steps",
        1,
        "--keep-every",
        7,
        "--val-data",
        data,
        "--out",
        tmp_path / "b",
    )
    assert read_state(tmp_path / "b/checkpoints/step-1")["flags"]["keep_every"] == 7
    assert "<mark>" not in (tmp_path / "b/report.html").read_text(), "its loss is not held out"


@pytest.mark.parametrize("flags, turned", [([], True), (["--size", "480x832"], False)])
def test_wan_takes_portrait_clips_upright_unless_a_size_is_typed(tmp_path, flags, turned):
    wan_files.pipeline().save_pretrained(tmp_path / "wan")
    write_clip(tmp_path / "wide.gif", np.stack(noisy_frames(90, 16, 28)), 16)
    write_clip(tmp_path / "tall.gif", np.stack(noisy_frames(90, 28, 16)), 16)
    rows = [{"path": "wide.gif"}, {"path": "tall.gif"}, {"path": "wide.gif", "cut": [5, 30]}]
    (tmp_path / "m.json").write_text(json.dumps(rows))
    flags = [*flags, "--init", tmp_path / "wan", "--data", tmp_path / "m.json", "--out", tmp_path / "run"]
    output = run("train_dit.py", *flags, "--dry-run")
    assert ("own orientation, at 832x480: 1 file" in output) == turned
    assert ("cropped by more than a third: 1 file" in output) != turned
    assert "wide.gif cut [5, 30]: too short" in output and "raise --fps" not in output
