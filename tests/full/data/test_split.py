"""data.cli.split: known cuts, fades and borders, and what becomes of the manifest."""

import shutil

import numpy as np
import pytest
from PIL import Image

from data.cli.split import Args, split
from models.runtime.console import InputError
from tests.datasets import make, scanned
from tests.launch import INPUTS, REAL, lines, run
from tests.recordings import compare, faded, framed, pan, record
from tests.runs import contents

SIZE, WHOLE = (90, 160), (0, 160, 0, 90)


def scene(seed, count=30, speed=0, box=None, gain=1.0):
    blotches = np.random.default_rng(seed).integers(50, 255, (6, 16, 3)) * gain
    picture = np.asarray(Image.fromarray(blotches.astype(np.uint8)).resize((240, 90), Image.Resampling.BICUBIC))
    return framed(pan(picture, count, speed, 160), SIZE, box)


def found_in(folder, shots):
    cuts = record(folder / "a.mp4", shots)
    counts = split(folder / "a.mp4", Args(out=folder / "clips.jsonl"))
    return cuts, counts, [(row["cut"], row["crop"] or WHOLE) for row in lines(folder / "clips.jsonl")]


def test_cuts_are_found_and_motion_is_none(tmp_path):
    flashed = scene(3)
    flashed[15] = np.full_like(flashed[15], 255)
    on_threes = [frame for frame in scene(4, 12, speed=15) for _ in range(3)]
    shots = [scene(0), scene(1, speed=20), scene(2, gain=0.2), scene(7, gain=0.2), flashed, on_threes, scene(5)]
    cuts, _, found = found_in(tmp_path, shots)
    assert found == [(cut, WHOLE) for cut in cuts]


def test_short_black_and_frozen_shots_and_fades_are_left_out(tmp_path):
    black = [np.zeros((*SIZE, 3), np.uint8)] * 40
    shots = [scene(0), scene(1, 2), faded(scene(2, 50), 0, 12), black, faded(scene(3, 50), 12), scene(4, 1) * 40]
    cuts, counts, found = found_in(tmp_path, shots)
    assert counts == {"rows": 3, "uncaptioned": 3, "too short": 1, "black": 1, "frozen": 1}
    expected = [cuts[0], [cuts[2][0], cuts[2][1] - 12], [cuts[4][0] + 12, cuts[4][1]]]
    assert np.abs(np.subtract([cut for cut, _ in found], expected)).max() <= 1


def test_borders_are_each_shots_own_and_a_subject_on_black_has_none(tmp_path):
    boxes = [(0, 160, 12, 78), (21, 139, 0, 90), (10, 140, 0, 70)]
    shots = [scene(seed, box=box) for seed, box in enumerate(boxes)]
    for frame in shots[0]:
        frame[81:86, 60:100] = 255  # a subtitle
    y, x = np.mgrid[:90, :160]
    ball = [frame * ((y - 45) ** 2 + (x - 80) ** 2 < 30**2)[..., None] for frame in scene(9)]
    cuts, _, found = found_in(tmp_path, [*shots, ball])
    matched, error = compare(found, [(cut, box, (0, 0)) for cut, box in zip(cuts, [*boxes, WHOLE], strict=True)])
    assert matched == len(found) == 4 and error <= 1


@pytest.mark.skipif(not REAL.exists(), reason="needs ../shared")
def test_the_real_clips_are_one_shot_each(tmp_path):
    split(REAL, Args(out=tmp_path / "clips.jsonl", min_seconds=0.5))
    rows = lines(tmp_path / "clips.jsonl")
    assert [(row["cut"], row["crop"]) for row in rows] == [([0, end], None) for end in (132, 280, 36, 36, 68)]


def test_the_manifest_trains_and_is_replaced_only_while_it_is_unedited(tmp_path):
    data = make(tmp_path / "data", {"<b>é.txt": "a <i>cat</i>", "bad.mp4": "no video"})
    record(data / "<b>é.mp4", [scene(0), scene(1, box=(0, 160, 12, 78))])
    shutil.copy(INPUTS / "media/cmyk.jpg", data)
    before, out = contents(data), data / "clips.jsonl"
    for word in ("old", "ohwx,"):
        output = run("data/cli/split.py", data, "--out", out, "--caption", word)
    assert "3 rows; left out 0 too short, 0 black, 0 frozen; 1 file skipped" in output and "bad.mp4" in output
    assert contents(data).items() >= before.items()
    page = out.with_suffix(".html").read_text()
    assert page.count("<img") == 2 and "a &lt;i&gt;cat" in page and "<b>" not in page
    train, _, _ = scanned(data, tmp_path / "run")
    assert train.sizes[:2].tolist() == [[30, 90, 160], [30, 66, 160]]
    assert [train.caption(row) for row in range(3)] == ["ohwx, a <i>cat</i>"] * 2 + ["ohwx,"]

    out.write_text(out.read_text().replace("cat", "dog"))
    make(tmp_path, {"mine.html": "my page"})
    edited = contents(tmp_path)
    for path, cause in ((out, "has been edited"), (tmp_path / "mine.jsonl", "another page")):
        with pytest.raises(InputError, match=cause):
            split(data, Args(out=path))
    assert contents(tmp_path) == edited
