"""The rules that keep the source readable. A copy of a script under another name is not held to them."""

import ast
import importlib
import re
import sys

import pytest

from data.cli.parser import Parser
from tests.launch import ROOT
from tests.runs import TRAINERS

SCRIPTS = [*TRAINERS, "sample.py", "eval_dit.py", "eval_vae.py", "bench_buckets.py"]
SOURCE = [*(ROOT / name for name in SCRIPTS), *ROOT.glob("data/**/*.py"), *ROOT.glob("models/**/*.py")]
PIPELINES = ("text_to_video", "frames_to_video", "pose_transfer", "reconstruction", "rollout", "experts", "dit_config")


def imports(path):
    """The dotted name of everything that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def level(name):
    """From the runtime at the bottom to the scripts at the top."""
    top, second, *_ = [*name.split("."), ""]
    if top == "models":
        return {"runtime": 0, "presets": 2, **dict.fromkeys(PIPELINES, 3)}.get(second, 1)
    return 6 if top != "data" else 5 if second == "cli" else 4


def test_imports_go_one_way_and_need_five_packages():
    for path in SOURCE:
        own_level = level(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in imports(path):
            package = name.partition(".")[0]
            if package in ("models", "data"):
                assert level(name) <= own_level, (path, name)
            else:
                assert package in {"torch", "numpy", "PIL", "tqdm", "einops", *sys.stdlib_module_names}, (path, name)


def test_sizes():
    for name in TRAINERS:
        assert len((ROOT / name).read_text().splitlines()) <= 300, name
    assert sum(name.startswith(("models", "data")) for name in imports(ROOT / "train_dit.py")) <= 40
    lines = [line for path in SOURCE for line in path.read_text().splitlines()]
    assert sum(len(line) >= 110 for line in lines) <= 0.035 * len(lines)


def test_every_file_says_what_it_holds():
    assert [path for path in SOURCE if not ast.get_docstring(ast.parse(path.read_text()))] == []


def test_the_bucket_search_times_the_trainers_loss():
    trained, timed = (
        next(node for node in ast.parse((ROOT / name).read_text()).body if getattr(node, "name", "") == "compute_loss")
        for name in ("train_dit.py", "bench_buckets.py")
    )
    assert ast.dump(trained) == ast.dump(timed)


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_help_line_gives_its_default(script):
    text = Parser("", importlib.import_module(script.removesuffix(".py")).Args).format_help()
    entries = [" ".join(entry.partition("\n\n")[0].split()) for entry in re.split(r"\n  (?=--)", text)[1:]]
    assert len(entries) > 15
    assert [entry for entry in entries if not re.search(r"\(default: .+\)$", entry)] == []
