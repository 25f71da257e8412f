"""The installed command, and the rules of the layout."""

import ast
import os
import subprocess
import sys

import pytest

from tests.launch import ROOT, free_port


def imported(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_imports():
    """Five packages; no script imports another; models/ does not import data/."""
    allowed = {"torch", "numpy", "PIL", "tqdm", "einops", "models"}
    for path in [*ROOT.glob("*.py"), *ROOT.glob("data/*.py"), *ROOT.glob("models/*.py")]:
        assert imported(path) <= (allowed if path.parent.name == "models" else allowed | {"data"}), path


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed(tmp_path, origin):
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

    small = ["--size", 16, "--frames", 2, "--sample-every", 0, "--workers", 1]
    call("site/bin/nanoreel", "train_dit", *small, "--steps", 2)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port()]
    call(*launcher, "-m", "nanoreel", "train_dit", *small, "--steps", 4)
    call("site/bin/nanoreel", "sample", "--ckpt", "runs/dit", "--prompt", "a red circle moving up")
    assert (tmp_path / "runs/dit/checkpoints/step-4").is_dir() and list(tmp_path.glob("samples/0000*.gif"))
