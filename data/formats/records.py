"""Where the scan of a run's data is written. A run that has trained keeps its data.jsonl until it trains on.

A launch may still be refused after its scan, or be a dry run, or find that the run has finished.
"""

import shutil
from pathlib import Path

from models.runtime.checkpoint import list_checkpoints
from models.runtime.console import at_exit

_PENDING = ".scan.jsonl"


def records_file(out: Path, dry_run: bool) -> Path:
    """The file that this launch's scan must write, and that its datasets then read."""
    pending = out / _PENDING
    pending.unlink(missing_ok=True)  # a killed launch leaves it behind
    at_exit.callback((out / "data.partial").unlink, missing_ok=True)
    if not list_checkpoints(out):
        shutil.rmtree(out / "problems", ignore_errors=True)
        return out / "data.jsonl"
    if dry_run:
        return out / "dry-run.jsonl"
    at_exit.callback(pending.unlink, missing_ok=True)
    return pending


def adopt_records(out: Path) -> None:
    """Training goes on, so this launch's scan replaces the last one's, and the problems met since."""
    if (out / _PENDING).exists():
        shutil.copyfile(out / _PENDING, out / "data.partial")
        (out / "data.partial").replace(out / "data.jsonl")
        shutil.rmtree(out / "problems", ignore_errors=True)
