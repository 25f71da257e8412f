"""Running the real scripts. Ranks are forked from a process that has imported torch, which saves seconds each time."""

import json
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
INPUTS = ROOT / "tests" / "inputs"
REAL = ROOT.parent / "shared" / "real"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_rank(script, arguments, environment, log, before):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup would have the scripts ignore
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    sys.argv = [script, *arguments]
    exec(before, {"RANK": int(environment.get("RANK", 0))})
    runpy.run_path(script, run_name="__main__")


class Job:
    """`before` is Python code that each rank runs first, with RANK defined: tests use it to make things go wrong."""

    def __init__(self, script, *arguments, ranks=1, before=""):
        self.log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        world = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        self.ranks = []
        for rank in range(ranks):
            environment = {k: str(v) for k, v in (world | {"RANK": rank, "LOCAL_RANK": rank}).items() if ranks > 1}
            call = (str(ROOT / script), [str(a) for a in arguments], environment, self.log.name, before)
            self.ranks.append(CONTEXT.Process(target=run_rank, args=call))
            self.ranks[-1].start()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def wait(self, seconds=240):
        """Like torchrun, end the other ranks when one fails. Returns the first failure's status, or 0."""
        deadline, status = time.monotonic() + seconds, 0
        while (alive := [rank for rank in self.ranks if rank.is_alive()]) and not status:
            multiprocessing.connection.wait([rank.sentinel for rank in alive], 0.1)
            status = next((rank.exitcode for rank in self.ranks if rank.exitcode), 0)
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(self.output)
        status = status or next((rank.exitcode for rank in self.ranks if rank.exitcode), 0)
        self.kill()
        return status

    def kill(self):
        for rank in self.ranks:
            rank.kill()
        for rank in self.ranks:
            rank.join()


def run(script, *arguments, **options):
    job = Job(script, *arguments, **options)
    assert job.wait() == 0, job.output
    return job.output


def refuse(script, *arguments, **options):
    """A mistake: it must end the script with one short message and no traceback. Returns that message."""
    job = Job(script, *arguments, **options)
    assert job.wait() == 1, job.output
    assert "Traceback" not in job.output and job.output.count("error: ") == 1, job.output
    message = job.output.partition("error: ")[2]
    assert len(message.strip().splitlines()) <= 3, message
    return message


def torchrun(ranks, *arguments, **options):
    """The real launcher."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", ranks, "--master_port", free_port()]
    return subprocess.Popen([str(a) for a in (*command, *arguments)], cwd=ROOT, **options)


def without(*modules):
    """Code for `before` that makes these packages absent."""
    loaded = f"[name for name in sys.modules if name.partition('.')[0] in {modules}]"
    return f"import sys; sys.modules.update(dict.fromkeys([*{modules}, *{loaded}]))"


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def logged(out, key="loss"):
    return [line[key] for line in lines(out / "metrics.jsonl") if key in line]


def wait_for_step(out, step, seconds=120):
    deadline = time.monotonic() + seconds
    while not (out / "metrics.jsonl").exists() or f'"step": {step},' not in (out / "metrics.jsonl").read_text():
        assert time.monotonic() < deadline, f"step {step} was never logged"
        time.sleep(0.02)
