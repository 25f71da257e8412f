"""The rules that keep the source readable."""

import ast
import re
import sys

import pytest

from models import compat
from tests.launch import ROOT, run

SCRIPTS = sorted(ROOT.glob("[a-z]*.py"))
TRAINERS = sorted(ROOT.glob("train_*.py"))
SOURCE = [*ROOT.glob("*.py"), *ROOT.glob("data/**/*.py"), *ROOT.glob("models/**/*.py")]


def imports(path):
    """Each import as (module, name or None)."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)


def functions(path):
    return {node.name: node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)}


def test_imports():
    """Five packages; no script imports another; models/ does not import data/."""
    allowed = {"torch", "numpy", "PIL", "tqdm", "einops", "models"}
    for path in SOURCE:
        packages = {module.partition(".")[0] for module, _ in imports(path)} - sys.stdlib_module_names
        assert packages <= (allowed if path.is_relative_to(ROOT / "models") else allowed | {"data"}), path


def test_nothing_of_ours_uses_an_old_path_or_name():
    for path in [*SOURCE, *ROOT.glob("tests/**/*.py")]:
        for module, name in imports(path):
            assert not {module, f"{module}.{name}"} & compat.MOVED_MODULES.keys(), (path, module, name)
            assert name not in compat.moved_names(module), (path, module, name)


def test_sizes():
    for folder in ("models", "data"):
        assert len([path for path in (ROOT / folder).iterdir() if path.name != "__pycache__"]) <= 16
    for path in TRAINERS:
        main = functions(path)["main"]
        assert main.end_lineno - main.lineno + 1 <= 150, path
    assert len(re.findall(r"(?m)^(from|import) (data|models)\b", (ROOT / "train_dit.py").read_text())) <= 25
    lines = [line for path in SOURCE for line in path.read_text().splitlines()]
    assert sum(len(line) >= 110 for line in lines) <= 0.035 * len(lines)


def test_every_file_says_what_it_holds():
    assert [path for path in SOURCE if not ast.get_docstring(ast.parse(path.read_text()))] == []


def test_the_task_comes_first_and_the_bucket_search_times_the_same_one():
    assert {next(iter(functions(path))) for path in TRAINERS} == {"compute_loss"}
    trained, timed = (functions(ROOT / name)["compute_loss"] for name in ("train_dit.py", "bench_buckets.py"))
    assert ast.dump(trained) == ast.dump(timed)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_every_help_line_gives_its_default(script):
    entries = re.split(r"\n  (?=-|config )", run(script, "--help"))[1:]
    flags = [" ".join(entry.partition("\n\n")[0].split()) for entry in entries if not entry.startswith("-h,")]
    assert len(flags) > 15
    assert [flag for flag in flags if not re.search(r"\((default: .+|required)\)$", flag)] == []
