"""Running a script of one rank in the test's own process, which saves the second that a launch takes.

This is not for training, which keeps its folder's lock and its signal handlers until the process ends.
"""

import contextlib
import io
import runpy
import sys
from unittest import mock

import torch
import torch.distributed as dist

from tests.footage import read_frames
from tests.launch import ROOT


def call(script, *arguments):
    """Returns what the script printed."""
    output, path = io.StringIO(), str(ROOT / script)
    tf32 = torch.backends.cuda.matmul.allow_tf32
    try:
        with mock.patch.object(sys, "argv", [path, *map(str, arguments)]), contextlib.redirect_stdout(output):
            runpy.run_path(path, run_name="__main__")
    finally:
        torch.backends.cuda.matmul.allow_tf32 = tf32
        if dist.is_initialized():
            dist.destroy_process_group()
    return output.getvalue()


def refused(script, *arguments):
    """The short message with which a mistake must end the script."""
    try:
        output = call(script, *arguments)
    except SystemExit as error:
        assert str(error).startswith("error: ") and len(str(error).splitlines()) <= 3, error
        return str(error)
    raise AssertionError(f"it was not refused: {output}")


def sampled(folder, *flags):
    """The frames of each sample that sample.py makes with these flags, in three steps unless they say otherwise."""
    out = folder / f"sampled{len(list(folder.glob('sampled*')))}"
    call("sample.py", "--out", out, "--format", "png", "--steps", 3, *flags)
    return [read_frames(path).astype(int) for path in sorted(out.glob("0*"))]
