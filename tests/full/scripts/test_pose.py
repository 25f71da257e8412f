"""Keypoints, the pose map, people's photos, and what train_pose.py adds to the trainers' contract."""

import argparse
import contextlib
import io
import json
import os
import re
import shutil
from pathlib import Path

import lmdb
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data import figures
from data.dataset import Index
from data.people_scan import scan_people
from data.plan import describe_plan
from models.gaussian import space_timesteps
from models.pose_map import PoseMap, l1_distance_transform
from models.pose_unet import PoseConfig, PoseDiffusion, PoseSampling, PoseUNet
from models.runtime.checkpoint import read_model
from models.runtime.console import InputError
from models.runtime.rng import BatchRNG
from tests.calls import refused, sampled
from tests.footage import gif_folder, matches_figure, parse_keypoints, people_folder
from tests.launch import lines, logged, run
from tests.parity import pose_of
from tests.reference import CASES, Case
from tests.runs import on_call

CASE = Case(CASES / "pose_unet-tiny.npz")
QUIET = ["--log-every", 1, "--sample-every", 0, "--val-every", 0, "--workers", 0]
FROM_BODY_25 = [0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18]
FROM_COCO_17 = [0, None, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 2, 1, 4, 3]


def triples(joints, count, order):
    points = np.zeros((count, 3))
    for joint, index in zip(joints, order, strict=True):
        if index is not None and not np.isnan(joint[0]):
            points[index] = (*joint, 0.9)
    return points.flatten().tolist()


@given(st.lists(st.none() | st.tuples(st.integers(8, 4000), st.integers(8, 4000)), min_size=17, max_size=17))
def test_every_form_gives_the_same_joints(points):
    joints = np.array([(40, 40), *(point or (np.nan, np.nan) for point in points)]) / 4
    rows = np.nan_to_num(joints, nan=-1)
    forms = [
        json.dumps({"version": 1.3, "people": [{"pose_keypoints_2d": triples(joints, 18, range(18))}]}),
        json.dumps({"people": [{"pose_keypoints": triples(joints, 25, FROM_BODY_25)}]}),
        "\n".join(f"{x} {y}" for x, y in rows),
        "x, y\n\n" + "\n".join(f"{x}, {y}" for x, y in rows) + "\n\n",
        "\n".join(f"{x};{y}".replace(".", ",") for x, y in rows),
    ]
    for text in forms:
        np.testing.assert_array_equal(parse_keypoints(text), joints)
    coco = parse_keypoints(json.dumps([{"keypoints": triples(joints, 17, FROM_COCO_17)}]))
    joints[1] = (joints[2] + joints[5]) / 2  # missing if either shoulder is
    np.testing.assert_array_equal(coco, joints)


PIECES = st.sampled_from(['"people"', '"keypoints"', "1e999", "-1", "7 9\n" * 9, "5," * 17, "null", "5", *"{}[]:, \n"])


@given(st.text(max_size=30) | st.lists(PIECES, max_size=12).map("".join))
def test_any_text_gives_joints_or_a_reason(text):
    with contextlib.suppress(ValueError):
        assert PoseMap()(parse_keypoints(text), (8, 8)).shape == (20, 8, 8)


def test_distances_are_exact():
    shapes = np.random.default_rng(0).random((3, 13, 37)) < 0.01
    grid = np.indices(shapes.shape[1:])
    for shape, found in zip(shapes, l1_distance_transform(shapes), strict=True):
        assert (found == np.abs(grid - np.argwhere(shape)[:, :, None, None]).sum(1).min(0)).all()


def scanned(root, out, size=(32, 24)):
    out.mkdir(exist_ok=True)
    train, val = scan_people(
        root, None, size, 2, PoseMap(1), Index(out / "data.jsonl", out / "problems"), thorough=False
    )
    return train, val, {"/".join(Path(line["path"]).parts[-2:]): line for line in lines(out / "data.jsonl")}


def test_every_photo_is_used_or_has_a_reason(tmp_path):
    data = people_folder(tmp_path / "data", people=6)
    person = json.loads((data / "0/0.json").read_text())["people"][0]
    (data / "0/0.json").write_text('{"people": []}')
    (data / "1/0.json").write_text(json.dumps({"people": [person, person]}))
    (data / "2/0.json").unlink()
    (data / "2/1.jpg").write_text("not a photo")
    (data / "3/0.json").rename(data / "3/0_keypoints.json")
    train, val, records = scanned(data, tmp_path / "out")
    reasons = {name: record["reason"] for name, record in records.items() if record["status"] == "skipped"}
    causes = {"0/0.jpg": "no person", "1/0.jpg": "2 people", "2/0.jpg": "no keypoints", "2/1.jpg": "cannot be read"}
    causes["2/2.jpg"] = "only usable photo"
    assert reasons.keys() == causes.keys() and all(cause in reasons[name] for name, cause in causes.items())
    assert len(records) == 18 and len(train.rows) == len(val.rows) == 13 and train.augment and not val.augment


def test_held_out_people_are_not_trained_on(tmp_path):
    train, val, _ = scanned(people_folder(tmp_path / "data", people=25), tmp_path / "out")
    seen, held = (
        {side.photos[i].path.parent for target, sources in side.rows for i in (target, *sources)}
        for side in (train, val)
    )
    assert (len(seen), len(held)) == (24, 1) and not seen & held
    assert "3 held-out samples" in describe_plan(train, val, 0, 1, 1)


def test_validation_on_training_photos_is_called_that(tmp_path):
    data = people_folder(tmp_path / "data", people=2)
    train, val, _ = scanned(data, tmp_path / "out")
    assert "validation on training files" in describe_plan(train, val, 0, 1, 1)


def test_links_add_no_photos(tmp_path):
    data = people_folder(tmp_path / "data", people=2)
    for path in data.glob("*/2.*"):
        path.unlink()
    (data / "0/loop").symlink_to(data)
    (data / "alias").symlink_to(data / "1")
    train, _, _ = scanned(data, tmp_path / "out")
    assert len(train.rows) == len(lines(tmp_path / "out/data.jsonl")) == 4


def test_an_unreadable_folder_is_reported(tmp_path, monkeypatch):
    data, scandir = people_folder(tmp_path / "data", people=2), os.scandir

    def deny_one(path):  # permissions do not stop root
        if Path(path) == data / "1":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", deny_one)
    assert scanned(data, tmp_path / "out")[2]["data/1"]["reason"] == "cannot be read: Permission denied"


def test_data_without_photos_names_the_cause(tmp_path):
    gifs = gif_folder(tmp_path / "gifs", clips=2)
    assert "a .gif file; the pose model needs still photos" in refused(
        "train_pose.py", "--data", gifs, "--out", tmp_path / "run"
    )
    for pairs, cause in {"clip0x.gif,clip1x.gif": "needs still photos", "clip0x,clip1x": "names no photo"}.items():
        (gifs / "train_pairs.txt").write_text(pairs)
        with pytest.raises(InputError, match=cause):
            scanned(gifs, tmp_path / "out")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="has no photos"):
        scanned(tmp_path / "empty", tmp_path / "out")


def test_the_map_stays_on_the_person_through_zoom_and_flip(tmp_path):
    train, _, _ = scanned(people_folder(tmp_path / "data", people=1), tmp_path / "out", (128, 96))
    samples = [train.sample(0, (1, 128, 96), np.random.default_rng(seed)) for seed in range(8)]
    for photos, poses in ((sample["photos"], sample["poses"]) for sample in samples):
        assert (photos.amax(1) > 50)[poses[:, :3].amax(1) > 0].float().mean() > 0.97
    assert len({sample["poses"][1].numpy().tobytes() for sample in samples}) > 4


def test_deepfashions_layout_and_its_lmdb(tmp_path):
    own, root = people_folder(tmp_path / "own", people=2), tmp_path / "fashion"
    shutil.copytree(own, root / "img", ignore=shutil.ignore_patterns("*.json"))
    for path in own.glob("*/*.json"):
        (root / "pose" / path.parent.name).mkdir(parents=True, exist_ok=True)
        in_frame = parse_keypoints(path.read_text()) / (48, 64) * (176, 256) + (40, 0)
        np.savetxt(root / "pose" / path.parent.name / f"{path.stem}.txt", in_frame)
    (root / "train_pairs.txt").write_text("img/0/0.jpg,img/0/1.jpg,img/0/2.jpg\r\n\r\nimg\\0\\1.jpg,img/0/gone.jpg\r\n")
    (root / "test_pairs.txt").write_text("img/1/0.jpg,img/1/1.jpg\n")
    train, val, records = scanned(root, tmp_path / "out")
    assert (len(train.rows), records["0/gone.jpg"]["reason"], records["1/0.jpg"]["split"]) == (
        1,
        "no such file",
        "valid",
    )

    def pair(dataset):
        return [
            part
            for index in (0, 1)
            for part in dataset.load(dataset.photos[index], (1, 32, 24), np.random.default_rng(0))
        ]

    want = pair(scanned(own / "1", tmp_path / "out")[1])
    np.testing.assert_equal(pair(scanned(root, tmp_path / "out")[1]), want)
    with lmdb.open(str(root / "32-24")) as database, database.begin(write=True) as transaction:
        for path in root.glob("img/*/*.jpg"):
            Image.open(path).resize((24, 32), Image.Resampling.BICUBIC).save(content := io.BytesIO(), "PNG")
            transaction.put(path.relative_to(root).with_suffix(".png").as_posix().encode(), content.getvalue())
    shutil.rmtree(root / "img")
    np.testing.assert_equal(pair(scanned(root, tmp_path / "out")[1]), want)
    run("train_pose.py", "--data", root, "--out", tmp_path / "run", "--size", 16, "--steps", 2, *QUIET, "--workers", 1)


@torch.no_grad()
@pytest.mark.parametrize("size", [(64, 48), (256, 176), (40, 3)])
def test_portrait_sizes(size):
    model, x = PoseUNet(PoseConfig(model_channels=4, embed_channels=4)), torch.zeros(1, 3, *size)
    assert model(x, torch.zeros(1, 20, *size), torch.ones(1), x).shape == (1, 6, *size)


def test_any_step_count_and_scale():
    assert all(len(set(space_timesteps(f"even{n}", 1000))) == n for n in (1, 30, 300, 1000))
    assert space_timesteps("even50", 1000) == space_timesteps("ddim50", 1000)
    model, inputs = pose_of(CASE), CASE.inputs

    def sample(source, *settings):
        draws = BatchRNG(0, "", 0, range(2), torch.device("cpu"))
        return PoseDiffusion().sample(model, source, inputs["pose"], PoseSampling(*settings), draws)

    for sampler in ("ddim", "ddpm"):  # at a scale of 0 the source does not matter, and at 1 it does
        unguided, null = sample(inputs["source"], sampler, 3, 0), sample(0 * inputs["source"], sampler, 3, 1)
        torch.testing.assert_close(unguided, null, rtol=1e-3, atol=1e-3)
        assert not torch.allclose(sample(inputs["source"], sampler, 3, 1), null, atol=1e-2)


class Instance(dict):
    """As in tensorfn. PIDM's config holds its noise schedule in one."""


def test_the_originals_command_line_and_checkpoint(tmp_path):
    conf = argparse.Namespace(beta_schedule=Instance(schedule="linear", n_timestep=1000))
    torch.save({"model": {}, "ema": CASE.weights(), "conf": conf}, tmp_path / "last.pt")
    data = people_folder(tmp_path / "data", people=1)
    (data / "0/2.jpg").unlink()  # two pairs are left
    flags = ["train_pose.py", "--data_path", data, "--height", 64, "--init", tmp_path / "last.pt", *QUIET]
    keep = on_call("models.pose_unet.PoseUNet.forward", [2], f"torch.save(args[1:], '{tmp_path}/inputs.pt')")
    output = run(*flags, "--bs", 2, "--epochs", 1, "--warmup-steps", 5000, "--out", tmp_path / "run", before=keep)
    assert "preset npu" in output and logged(tmp_path / "run", "lr") == pytest.approx([8e-7, 8e-7 + 2e-5 * 0.96 / 5000])
    shapes = [tuple(x.shape) for x in torch.load(tmp_path / "inputs.pt")]
    assert shapes == [(2, 3, 64, 48), (2, 20, 64, 48), (2,), (2, 3, 64, 48)]
    [(waiting, working)] = re.findall(r"epoch time 0, .*, mean data prep time (\S+), mean step time (\S+)", output)
    assert float(waiting) == pytest.approx(np.mean(logged(tmp_path / "run", "data_seconds")), abs=1e-4)
    assert float(waiting) + float(working) == pytest.approx(np.mean(logged(tmp_path / "run", "step_seconds")), abs=2e-4)
    assert read_model(tmp_path / "run")["model"].keys() < CASE.weights().keys()
    assert "even" in refused(*flags, "--bs", 5, "--out", tmp_path / "odd")


def test_drawing_and_editing(tmp_path):
    torch.save({"ema": CASE.weights()}, tmp_path / "last.pt")
    data = people_folder(tmp_path / "data", people=2)
    flags = ["--ckpt", tmp_path / "last.pt", "--size", "32x24", "--image", data / "0/0.jpg"]
    poses = ["--pose", data / "1/0.json", data / "1/1.json"]
    drawn = np.array(sampled(tmp_path, *flags, *poses))
    assert (
        drawn.shape == (2, 1, 32, 24, 3)
        and np.abs(sampled(tmp_path, *flags, *poses, "--batch-size", 2) - drawn).max() <= 1
    )
    Image.fromarray(np.uint8([[255], [0]]).repeat(16, 0).repeat(24, 1)).save(tmp_path / "mask.png")
    [[edited]] = sampled(tmp_path, *flags, "--reference", data / "1/2.jpg", "--mask", tmp_path / "mask.png")
    change = np.abs(edited - np.asarray(Image.open(data / "1/2.jpg").resize((24, 32))))
    assert change[16:].mean() < 2 and change[:16].mean() > 20
    assert "--pose" in refused("sample.py", *flags) and "absent.json" in refused(
        "sample.py", *flags, "--pose", "absent.json"
    )


def test_switches_and_validation(tmp_path):
    flags = ["train_pose.py", "--size", 16, "--steps", 2, "--batch-size", 2, *QUIET]
    run(*flags, "--out", tmp_path / "a", "--val-every", 2, "--set", "sampling.steps=2")
    run(*flags, "--out", tmp_path / "b", "--channels-last")
    run(*flags, "--out", tmp_path / "c", "--no-attention", "--prediction", "noise")
    assert logged(tmp_path / "a") == pytest.approx(logged(tmp_path / "b"), rel=1e-4)
    assert 0 < logged(tmp_path / "a", "val_psnr")[0] < 20 and -1 < logged(tmp_path / "a", "val_ssim")[0] < 0.5
    assert [key for key in read_model(tmp_path / "c")["model"] if key.endswith("to_q.bias")] == [
        "middle_block.1.to_q.bias"
    ]


def test_the_scorer():
    people = [figures.random_figure(np.random.default_rng(seed)) for seed in range(32)]

    def score(picture):
        return sum(matches_figure(picture(index), colours, poses[1]) for index, (colours, poses) in enumerate(people))

    assert score(lambda i: figures.draw_figure(people[i][0], people[i][1][1], (32, 32))) == 32
    assert score(lambda i: figures.draw_figure(people[i][0], people[i][1][0], (32, 32))) < 8  # a copy of the source
    assert score(lambda i: figures.draw_figure(people[i - 1][0], people[i][1][1], (32, 32))) < 8  # another's colours
