"""python -m tests.pictures: the README's pictures, tiled from what the learning checks' commands wrote.

Each takes the first files of its folder, so none is picked by eye. Run the checks of those names first.
"""

import numpy as np

from data.formats.writer import write_clip
from tests.footage import read_frames
from tests.launch import ROOT
from tests.learn import RUNS


def clips(pattern, count):
    return [read_frames(path) for path in sorted(RUNS.glob(pattern))[:count]]


def write_grid(name, cells, columns, zoom, fps):
    cells = [np.pad(cell, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=128) for cell in cells]
    rows = [np.concatenate(cells[start : start + columns], axis=2) for start in range(0, len(cells), columns)]
    write_clip(ROOT / "docs/samples" / name, np.concatenate(rows, axis=1).repeat(zoom, 1).repeat(zoom, 2), fps)


if __name__ == "__main__":
    predicted, true = zip(*(np.split(clip, 2, axis=2) for clip in clips("world-eval-0/samples/*", 6)), strict=True)
    write_grid("world.gif", [*predicted, *true], columns=6, zoom=3, fps=5)
    write_grid("real.gif", clips("pixel-real-eval/nearest/*", 1), columns=1, zoom=3, fps=8)
    write_grid("text.gif", clips("demo-0/made/0*", 32), columns=8, zoom=1, fps=10)
    write_grid("frame.gif", clips("mar/made/0*", 32)[::4], columns=4, zoom=2, fps=5)
    write_grid("pose.png", clips("pose/samples/step-1200/0*", 2), columns=1, zoom=2, fps=1)
