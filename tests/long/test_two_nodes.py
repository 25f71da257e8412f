"""Two torchrun agents stand for two nodes, each of which is one sequence-parallel group."""

import json
import os
import signal
import subprocess
import sys

import pytest

from models.runtime.checkpoint import list_checkpoints
from tests.launch import ROOT, free_port, wait_for_step
from tests.runs import assert_same_run, processes_of

QUIET = ["--log-every", 1, "--sample-every", 0, "--warmup-steps", 0, "--workers", 0, "--val-every", 0]


@pytest.mark.parametrize("shard", [[], ["--shard", "--shard-size", 2, "--preset", "tiny"]], ids=["ddp", "sharded"])
def test_two_nodes_train_are_killed_and_resume(clips, tmp_path, shard):
    def launch(out):
        port = free_port()
        agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--nproc_per_node", 2]
        agent += ["--master_addr", "127.0.0.1", "--master_port", port]
        flags = ["--data", clips, "--out", out, "--size", 16, "--frames", 3, *QUIET, "--batch-size", 2, "--sp-size", 2]
        flags += ["--steps", 40, "--save-every", 4, *shard]
        commands = ([*agent, "--node_rank", node, "train_dit.py", *flags] for node in (0, 1))
        return [subprocess.Popen([str(part) for part in command], cwd=ROOT) for command in commands]

    agents = launch(tmp_path / "killed")
    try:
        wait_for_step(tmp_path / "killed", 7, 240)
    finally:
        for process in processes_of(tmp_path / "killed"):
            os.kill(process, signal.SIGKILL)
    assert [agent.wait(60) != 0 for agent in agents] == [True, True] and 4 <= max(
        list_checkpoints(tmp_path / "killed")
    ) < 40
    for name in ("killed", "whole"):
        assert [agent.wait(300) for agent in launch(tmp_path / name)] == [0, 0]
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    assert json.loads((tmp_path / "killed/checkpoints/step-40/state.json").read_text())["shards"] == 4
