"""Keypoints land on the person, whatever their units, in training and in sample.py's inputs."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from data.cli.flags import PoseFrame
from data.cli.sample_inputs import read_pose_map
from data.formats.probe import UnreadableError
from data.keypoints import read_keypoints, read_pairs
from data.people_scan import scan_people
from models.pose_map import PoseMap
from models.runtime.config import convert
from models.runtime.console import InputError
from tests.datasets import index_in

# x and y as fractions of the photo. The nose is first, and the ankles are below the photo's edge.
POSE = np.array(
    [
        [0.5, 0.5, 0.35, 0.25, 0.2, 0.65, 0.75, 0.8, 0.42, 0.42, 0.42, 0.58, 0.58, 0.58, 0.47, 0.53, 0.44, 0.56],
        [0.1, 0.2, 0.2, 0.35, 0.5, 0.2, 0.35, 0.5, 0.52, 0.72, 1.08, 0.52, 0.72, 1.08, 0.08, 0.08, 0.09, 0.09],
    ]
).T
CANVAS = {"canvas_width": 384, "canvas_height": 512}


def openpose(joints, **canvas):
    return {"people": [{"pose_keypoints_2d": [value for x, y in joints for value in (x, y, 1)]}], **canvas}


def as_text(joints):
    return "".join(f"{x} {y}\n" for x, y in joints)


def person(folder, text, size=(256, 192), suffix=".json"):
    folder.mkdir(parents=True)
    for name in "ab":
        Image.new("RGB", size[::-1]).save(folder / f"{name}.png")
        (folder / f"{name}{suffix}").write_text(text)
    return folder


def scanned(root, out, val_root=None, **options):
    return scan_people(root, val_root, (64, 48), 2, PoseMap(1), index_in(out), thorough=False, **options)


def assert_sample_draws_the_pose(path, frame, photo):
    size = (67, 53)  # no joint falls on the edge of a pixel
    want = torch.from_numpy(PoseMap(1)(POSE * size[::-1], size)) / 255
    assert torch.equal(read_pose_map(path, frame, photo, size, PoseMap(1)), want)


FORMS = {
    "pixels": json.dumps(openpose(POSE * (192, 256))),
    "fractions": json.dumps(openpose(POSE)),
    "fractions as text": as_text(POSE),
    "y before x": "Y,X\n" + "".join(f"{y},{x}\n" for x, y in POSE),
    "a score first": "score;x;y\n" + "".join(f"1;{x};{y}\n" for x, y in POSE),
    "pandas' index": ",x,y\n" + "".join(f"{index},{x},{y}\n" for index, (x, y) in enumerate(POSE)),
    "an index first": "".join(f"{index} {x} {y}\n" for index, (x, y) in enumerate(POSE)),
    "an index last": "".join(f"{x} {y} {index}\n" for index, (x, y) in enumerate(POSE * (192, 256))),
    "an index from 1 and a score": "".join(f"{index},{x},{y},0.9\n" for index, (x, y) in enumerate(POSE, 1)),
    "an index in JSON": json.dumps([[index, x, y] for index, (x, y) in enumerate(POSE * (192, 256))]),
    "a score in percent": "x y score\n" + "".join(f"{x} {y} 90\n" for x, y in POSE),
    "a Markdown fence": f"```text\n{as_text(POSE)}```\n",
    "an empty first column": "Pose 1\n,x,y\n" + "".join(f",{x},{y}\n" for x, y in POSE) + ",,\n",
    "fractions on a canvas": json.dumps([openpose(POSE, **CANVAS)]),
    "a canvas": json.dumps(openpose(POSE * (384, 512), **CANVAS)),
    "a canvas in a list": json.dumps([openpose(POSE * (384, 512), **CANVAS)]),
    "an editor's canvas": json.dumps({"width": 64, "height": 128, "keypoints": (POSE * (64, 128)).tolist()}),
    "a box": json.dumps({"x": 9, "y": 9, "width": 64, "height": 128, "keypoints": (POSE * (192, 256)).tolist()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_keypoints_are_scaled_to_the_photo(tmp_path, form):
    folder = person(tmp_path / "data/person", FORMS[form])
    train, _ = scanned(tmp_path / "data", tmp_path)
    assert train.photos[0].joints[0] * (192, 256) == pytest.approx((96, 25.6))
    np.testing.assert_allclose(train.photos[0].joints, POSE)
    assert_sample_draws_the_pose(folder / "a.json", None, folder / "b.png")


def test_keypoints_count_in_the_photo_as_it_is_displayed(tmp_path):
    folder = person(tmp_path / "data/person", FORMS["pixels"])
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side, as by a phone
    Image.new("RGB", (256, 192)).save(folder / "a.png", exif=exif)
    train, _ = scanned(tmp_path / "data", tmp_path)
    np.testing.assert_allclose(train.photos[0].joints, POSE)
    assert_sample_draws_the_pose(folder / "a.json", None, folder / "b.png")


@pytest.mark.parametrize(
    "text, cause",
    [
        (json.dumps(openpose(POSE * 99, canvas_width=0, canvas_height=512)), "its canvas"),
        (as_text(0 * POSE), "no person"),
        ("n/a n/a\n" + as_text(POSE[1:]), "-1 -1 for a missing joint"),
        ("x,y\n" + as_text(POSE[:5]) + ",\n" + as_text(POSE[6:]), "-1 -1 for a missing joint"),
        (as_text(POSE[:17]) + "0.5,\n", "-1 -1 for a missing joint"),
        ("nose 10 20\n" * 18, "no joint name"),
        ("".join(f"{index} {x} {y}\n" for index, (x, y) in enumerate(POSE) if index != 5), "numbered in order"),
        ("".join(f"7 {x} {y}\n" for x, y in POSE * 99), "no confidence"),
    ],
    ids=["canvas", "zeros", "words", "empty row", "empty cell", "names", "a joint left out", "a frame number"],
)
def test_unusable_keypoints_name_the_cause(tmp_path, text, cause):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_keypoints(tmp_path / "a.txt", (256, 192))


@pytest.mark.parametrize("nose", ["nan nan", "NaN,NaN", "inf inf"])
def test_a_missing_first_joint_is_not_a_header(tmp_path, nose):
    (tmp_path / "a.txt").write_text(f"{nose}\n{as_text(POSE[1:])}")
    np.testing.assert_array_equal(read_keypoints(tmp_path / "a.txt", None), [(np.nan, np.nan), *POSE[1:]])


def deepfashion(root, size, joints):
    person(root / "img/id", "", size, suffix=".unused")
    (root / "pose/id").mkdir(parents=True)
    for name in "ab":
        (root / f"pose/id/{name}.txt").write_text(as_text(joints))
    (root / "train_pairs.txt").write_text("img/id/a.png,img/id/b.png\n")
    return root


def test_pose_frame_means_the_same_in_training_and_sampling(tmp_path):
    padded = deepfashion(tmp_path / "padded", (512, 512), POSE * 256)
    narrow = person(tmp_path / "narrow", as_text(POSE * (176, 256) + (40, 0)), suffix=".txt")
    wrong_canvas = person(tmp_path / "canvas", json.dumps(openpose(POSE * (50, 70), **CANVAS)))
    for root, keypoints, frame in [
        (padded, "pose/id/a.txt", (256, 256)),
        (narrow, "a.txt", "deepfashion"),
        (wrong_canvas, "a.json", (70, 50)),
    ]:
        train, val = scanned(root, tmp_path, pose_frame=frame)
        np.testing.assert_allclose([train.photos[0].joints, val.photos[0].joints], [POSE, POSE])
        assert_sample_draws_the_pose(root / keypoints, frame, train.photos[0].path)


def test_the_plan_mentions_pose_frame_for_square_photos(tmp_path, capsys):
    square = deepfashion(tmp_path / "square", (256, 256), POSE * 256)
    val_root = deepfashion(tmp_path / "val", (256, 256), POSE * 256)
    (val_root / "train_pairs.txt").rename(val_root / "test_pairs.txt")
    scanned(square, tmp_path, val_root)
    assert capsys.readouterr().out.count("--pose-frame 256x256") == 1
    scanned(square, tmp_path, pose_frame=(256, 256))
    scanned(deepfashion(tmp_path / "narrow", (256, 176), POSE * 256), tmp_path)
    scanned(person(tmp_path / "own", FORMS["fractions"], (64, 64)), tmp_path)
    assert "--pose-frame" not in capsys.readouterr().out


def test_pose_frame_is_a_size_or_deepfashion_and_needs_data(tmp_path):
    assert [convert(PoseFrame, text) for text in ("70x50", "deepfashion")] == [(70, 50), "deepfashion"]
    with pytest.raises(InputError, match="nor deepfashion"):
        convert(PoseFrame, "square")
    with pytest.raises(InputError, match="--data"):
        scanned(None, tmp_path, pose_frame=(256, 256))


def test_a_code_page_stops_the_run_until_it_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("Zoë\n" + as_text(POSE), encoding="cp1252")
    (tmp_path / "pairs.txt").write_text("Zoë.jpg,b.jpg", encoding="cp1252")
    for read in (lambda: read_keypoints(tmp_path / "a.txt", None), lambda: read_pairs(tmp_path / "pairs.txt")):
        with pytest.raises(InputError, match="txt.*--encoding") as error:
            read()
        assert not isinstance(error.value, UnreadableError)
    np.testing.assert_allclose(read_keypoints(tmp_path / "a.txt", None, encoding="cp1252"), POSE)
    assert read_pairs(tmp_path / "pairs.txt", "cp1252") == [(["Zoë.jpg"], ["b.jpg"])]


@pytest.mark.parametrize(
    "text",
    [
        "p/t.jpg,s.jpg\n\nu.jpg,v.jpg,w.jpg\n",
        'Pairs of "people\ntarget;source\np\\t.jpg;s.jpg;\nu.jpg; v.jpg;w.jpg',
        "source,target\ns.jpg,p/t.jpg\nv.jpg,u.jpg,w.jpg\n",
        "```\n,From,To\n0,s.jpg,p/t.jpg\n1,v.jpg,u.jpg,w.jpg\n```",
        "# source_image\ttarget_image\ns.jpg\tp/t.jpg\nv.jpg\tu.jpg\tw.jpg\n",
    ],
    ids=range(5),
)
def test_a_header_gives_the_pairs_their_roles(tmp_path, text):
    (tmp_path / "pairs.txt").write_text(text)
    assert read_pairs(tmp_path / "pairs.txt") == [(["p/t.jpg"], ["s.jpg"]), (["u.jpg"], ["v.jpg", "w.jpg"])]


@pytest.mark.parametrize("header", ["input,output", "source,source", "target,to", "quelle,ziel"])
def test_a_header_without_roles_is_refused(tmp_path, header):
    (tmp_path / "pairs.txt").write_text(f"{header}\na.jpg,b.jpg\n")
    with pytest.raises(InputError, match=f"{header}.*one column target"):
        read_pairs(tmp_path / "pairs.txt")


def test_an_incomplete_first_pair_does_not_hide_the_header(tmp_path):
    (tmp_path / "pairs.txt").write_text("source,target\nalone.jpg,\ns.jpg,t.jpg\n")
    assert read_pairs(tmp_path / "pairs.txt") == [(["alone.jpg"], []), (["t.jpg"], ["s.jpg"])]
