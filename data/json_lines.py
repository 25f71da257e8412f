"""Our own .jsonl files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_lines(path: Path, containing: bytes = b"") -> Iterator[dict[str, Any]]:
    """The records whose lines hold these bytes, without a last line that a kill cut short."""
    if path.exists():
        with path.open("rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"}\n") and containing in line)
