"""The forking recipes and the Python programs of the manual."""

import re

from tests.launch import ROOT


def fork(heading, folder):
    """A copy of train_dit.py, changed by the diff under this heading of docs/forking.md."""
    diff = re.search(f"(?s)## {heading}.*?```diff\n(.*?)```", (ROOT / "docs/forking.md").read_text())[1]
    text = (ROOT / "train_dit.py").read_text()
    for hunk in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (folder / "mine.py").write_text(text)
    return folder / "mine.py"


def python_blocks(page):
    return re.findall("(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text())
