"""`python -m tests.gpu`, as far as a CPU can test it, and the simulated NPU."""

import os
import subprocess
import sys
import time

from tests.gpu.checks import CHECKS
from tests.gpu.runner import MIN_SECONDS, Check, run_checks, table
from tests.launch import ROOT, lines, without
from tests.npu import with_npu

EXTRAS = "pytest hypothesis av safetensors transformers huggingface_hub diffusers yaml pyarrow lmdb wandb".split()
# Each check notes its start and its end, and does what its name says.
STAND_IN = """
import subprocess, sys, time
events, name, _ = sys.argv[1:]
def note(text):
    with open(events, "a") as file:
        print(text, file=file)
note(f"+{name}")
print('a progress bar figures: {"speed": 1.5}')
if name == "hangs":
    note(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    time.sleep(600)
if name.startswith("pair"):
    while open(events).read().count("+pair") < 2:
        time.sleep(0.01)
time.sleep(0.2)
note(f"-{name}")
assert name != "fails", "the cause"
"""


def run_stand_ins(folder, checks, seconds=100):
    command = [sys.executable, "-c", STAND_IN, folder / "events"]
    results = run_checks(checks, command, folder, time.monotonic() + seconds, jobs=4)
    return {result["check"]: result for result in results}, (folder / "events").read_text().split()


def test_a_failure_or_a_hang_does_not_stop_the_rest(tmp_path):
    checks = {"fails": Check(None), "hangs": Check(None, seconds=3), "works": Check(None, alone=True)}
    results, events = run_stand_ins(tmp_path, checks)
    assert [result["status"] for result in results.values()] == ["failed", "failed", "passed"]
    assert "the cause" in table(results.values()) and "no end within 3 s" in table(results.values())
    assert all(result["figures"] == {"speed": 1.5} for result in results.values())
    assert {line["check"]: line for line in lines(tmp_path / "results.jsonl")} == results
    assert "Traceback" in (tmp_path / "checks.log").read_text()
    [child] = filter(str.isdigit, events)
    state = subprocess.run(["ps", "-o", "stat=", "-p", child], capture_output=True, text=True).stdout
    assert state.strip()[:1] in ("", "Z"), "a process outlived its check"


def test_checks_share_the_machine_unless_they_are_timed(tmp_path):
    """Neither of the pair can end before the other has started."""
    checks = {
        "pair-a": Check(None, 20),
        "pair-b": Check(None, 20),
        "timed": Check(None, alone=True),
        "last": Check(None),
    }
    results, events = run_stand_ins(tmp_path, checks)
    assert {result["status"] for result in results.values()} == {"passed"}
    assert events[4:] == ["+timed", "-timed", "+last", "-last"]


def test_the_budget_leaves_the_rest_not_run(tmp_path):
    results, events = run_stand_ins(tmp_path, {"hangs": Check(None, alone=True), "late": Check(None)}, MIN_SECONDS + 1)
    assert [result["status"] for result in results.values()] == ["not run", "not run"]
    assert "+late" not in events and len(lines(tmp_path / "results.jsonl")) == 2


def suite(folder, *words, before=""):
    """Every process has the five packages alone, and first runs `before`."""
    (folder / "sitecustomize.py").write_text(f"{without(*EXTRAS)}\n{before}")
    environment = os.environ | {"PYTHONPATH": str(folder), "OUT": str(folder / "out")}
    command = [sys.executable, "-m", "tests.gpu", "--device", "cpu", *words]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (folder / "out").exists(), process.stderr
    return process, lines(folder / "out/results.jsonl")


def test_names_select_checks_and_a_failure_sets_the_status(tmp_path):
    process, [result] = suite(tmp_path, "machine", before="import platform; platform.python_version = lambda: 1 / 0")
    assert process.returncode == 1 and result["check"] == "machine" and "ZeroDivisionError" in process.stdout


def test_every_check_at_toy_size(tmp_path):
    process, results = suite(tmp_path, "--minutes", "20")
    assert process.returncode == 0, process.stdout
    assert sorted(result["check"] for result in results) == sorted(CHECKS)


ON_THE_NPU = """
import pytest, torch, torch_npu
from torch.nn.functional import scaled_dot_product_attention as attend

def ones(*shape, **options):
    return torch.ones(shape, **options).to("npu")

x = ones(2, 3, 8, 8)
for convert in (x.contiguous, x.to):
    with pytest.raises(AssertionError, match="channels-last"):
        convert(memory_format=torch.channels_last)
attend(x, x, x, ones(2, 1, 8, 8, dtype=torch.bool))
with pytest.raises(AssertionError, match="no mask"):
    attend(x, x, x, ones(2, 1, 1, 8, dtype=torch.bool))
attend(*[ones(2049, 1, 2, 4)] * 3)
with pytest.raises(AssertionError, match="heads"):
    attend(*[ones(1, 2049, 2, 4)] * 3)
"""


def test_the_simulated_npu_refuses_what_ascend_does():
    subprocess.run([sys.executable, "-c", with_npu() + ON_THE_NPU], cwd=ROOT, check=True)
