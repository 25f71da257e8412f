"""Installing nanoreel outside the checkout, and a short command for each script."""

import os
import subprocess
import sys

from tests.footage import gif_folder, people_folder

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def call(folder, *command):
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    subprocess.run([str(part) for part in command], cwd=folder, env=environment, check=True)


def install(folder, origin):
    call(folder, *PIP, "install", *OFFLINE, "--target", "site", origin)
    assert {path.name for path in (folder / "site").iterdir() if "-info" not in path.name} == {"bin", "nanoreel"}


def every_script(folder):
    """Short commands, of which later ones use what earlier ones wrote."""
    photo = people_folder(folder / "people", people=2) / "0/0.jpg"
    (folder / "buckets.json").write_text('{"16x16": {"2": [1.0, [1, 3]]}}')
    short = ["--size", 16, "--steps", 2, "--batch-size", 2, "--workers", 1]
    clips = ["--data", gif_folder(folder / "clips", clips=4), "--frames", 2]
    return [
        ["train_vae", *short, *clips],
        ["eval_vae", "--vae", "runs/vae", "--size", 16, *clips],
        ["bench_buckets", "buckets.json", "-o", "found.json", "--vae", "runs/vae", "--active-steps", 1],
        ["train_dit", *short, *clips, "--vae", "runs/vae", "--buckets", "found.json"],
        ["eval_dit", "--ckpt", "runs/dit", *clips, "--steps", 2, "--num-sample", 2],
        ["train_mar", *short, *clips],
        ["train_pose", *short, "--data", "people"],
        ["sample", "--ckpt", "runs/dit", "--prompt", "a card", "--steps", 2],
        ["sample", "--ckpt", "runs/mar", "--image", photo, "--steps", 2],
        ["sample", "--ckpt", "runs/pose", "--image", photo, "--pose", photo.with_suffix(".json")],
    ]


def assert_all_was_written(folder):
    assert len(list(folder.glob("runs/**/report.html"))) == 6 and len(list(folder.glob("runs/*/model.pt"))) == 4
    assert sorted(path.name for path in folder.glob("samples/0*")) == ["0000-0.gif", "0000-0.png", "0000-a-card.gif"]
