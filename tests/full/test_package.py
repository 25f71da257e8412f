"""The wheel, installed outside the checkout."""

import sys

from tests.installed import OFFLINE, PIP, assert_all_was_written, call, every_script, install
from tests.launch import ROOT, run, without
from tests.recipes import python_blocks


def test_the_wheel(tmp_path):
    """Every script runs from it without the extras, and one also by the real command."""
    call(tmp_path, *PIP, "wheel", *OFFLINE, ROOT)
    install(tmp_path, next(tmp_path.glob("*.whl")))
    extras = without("av", "transformers", "safetensors", "huggingface_hub", "wandb", "lmdb", "yaml", "pyarrow")
    for command in every_script(tmp_path):
        output = run(
            tmp_path / "site/nanoreel/__main__.py", *command, before=f"{extras}; import os; os.chdir({str(tmp_path)!r})"
        )
        assert not command[0].startswith("train") or "Try it: nanoreel " in output
    assert_all_was_written(tmp_path)
    call(tmp_path, sys.executable, "-c", "import nanoreel\n" + python_blocks("python.md")[0])
    call(tmp_path, "site/bin/nanoreel", "report", "runs/dit", "runs/mar")
    assert "runs/mar: " in (tmp_path / "runs.html").read_text()
