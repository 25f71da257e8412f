"""What a run records of each launch that trains, so that it can be repeated: launches/step-N/."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[2]  # the checkout, or the installed package


def git(*words: str) -> bytes | None:
    """A git command's output, or None if nanoreel is no checkout. An installed copy may lie inside another."""
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None
    result = subprocess.run(["git", "--no-optional-locks", "-C", ROOT, *words], capture_output=True)
    return None if result.returncode else result.stdout


def record_launch(out: Path, step: int) -> None:
    """Write launch.json, a copy of the script, and any uncommitted changes to tracked files."""
    folder = out / "launches" / f"step-{step}"
    # An earlier launch from this step saved nothing, but its copy of the script may be what is running.
    script = Path(sys.argv[0])
    source = script.read_bytes() if script.is_file() else None
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if source:
        (folder / script.name).write_bytes(source)
    commit = git("rev-parse", "HEAD")
    if changes := git("diff", "HEAD", "--no-ext-diff", "--no-color"):
        (folder / "changes.diff").write_bytes(changes)
    launch = {
        "command": shlex.join(sys.argv),
        "cwd": os.getcwd(),
        "time": datetime.now().astimezone().isoformat(timespec="seconds"),
        "commit": commit.decode().strip() if commit else None,
        "dirty": bool(git("status", "--porcelain", "--untracked-files=no")) if commit else None,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "ranks": dist.get_world_size(),
        "threads": torch.get_num_threads(),
    }
    (folder / "launch.json").write_text(json.dumps(launch, indent=1) + "\n")


def command_line(script: str, *words: object) -> str:
    """A command for the user to paste, which runs the present script or one of ours from the working directory."""
    path = Path(sys.argv[0]) if script == Path(sys.argv[0]).name else ROOT / script
    is_installed = path.parent == ROOT and not (ROOT / "pyproject.toml").exists()
    program = ["nanoreel", path.stem] if is_installed else ["python", os.path.relpath(path)]
    return shlex.join([*program, *map(str, words)])
