"""The installed command, and the scripts on the five packages alone."""

import os
import subprocess
import sys

import pytest

from tests.footage import gif_folder, people_folder
from tests.launch import ROOT, free_port, run, without
from tests.test_docs import python_blocks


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
    assert len(list(folder.glob("runs/*/report.html"))) == 6 and len(list(folder.glob("runs/*/model.pt"))) == 4
    assert sorted(path.name for path in folder.glob("samples/0*")) == ["0000-0.gif", "0000-0.png", "0000-a-card.gif"]


@pytest.mark.slow
def test_five_packages_are_enough(tmp_path):
    extras = without("av", "transformers", "safetensors", "huggingface_hub", "wandb", "lmdb", "yaml", "pyarrow")
    for name, *flags in every_script(tmp_path):
        run(f"{name}.py", *flags, before=f"{extras}; import os; os.chdir({str(tmp_path)!r})")
    assert_all_was_written(tmp_path)


@pytest.mark.parametrize(
    "origin", [pytest.param("wheel", marks=pytest.mark.slow), pytest.param("git", marks=pytest.mark.long)]
)
def test_installed(tmp_path, origin):
    """The wheel's scripts run by the command, and the git URL's under torchrun."""

    def call(*command):
        subprocess.run([str(part) for part in command], cwd=tmp_path, env=environment, check=True)

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    pip, options = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if origin == "wheel":
        call(*pip, "wheel", *options, ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    call(*pip, "install", *options, "--target", "site", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert {path.name for path in (tmp_path / "site").iterdir() if "-info" not in path.name} == {"bin", "nanoreel"}

    call(sys.executable, "-c", "import nanoreel.data.json_lines as old; assert old.read_lines")  # as in release 0.1
    for command in every_script(tmp_path):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port()]
        call(*(["site/bin/nanoreel"] if origin == "wheel" else [*torchrun, "-m", "nanoreel"]), *command)
    assert_all_was_written(tmp_path)
    call(sys.executable, "-c", "import nanoreel\n" + python_blocks("python.md")[0])
    call("site/bin/nanoreel", "report", "runs/dit", "runs/mar")
    assert "runs/mar: " in (tmp_path / "runs.html").read_text()
