"""nanoreel installed from a git URL, with every script under the real torchrun."""

import sys

from tests.installed import assert_all_was_written, call, every_script, install
from tests.launch import ROOT, free_port


def test_a_git_url_under_torchrun(tmp_path):
    install(tmp_path, f"git+{ROOT.as_uri()}")
    for command in every_script(tmp_path):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_port", free_port()]
        call(tmp_path, *torchrun, "-m", "nanoreel", *command)
    assert_all_was_written(tmp_path)
