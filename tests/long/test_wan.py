"""Adapters for Wan that take long to train, against diffusers' pipeline on made-up weights."""

import pytest

from tests import wan22_files, wan_files
from tests.launch import REAL, run, torchrun
from tests.runs import QUIET
from tests.wan_files import assert_diffusers_agrees

LORA = ["--size", "16x32", "--frames", 5, "--workers", 0, "--lora-rank", 2, "--lr", 0.02, *QUIET]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return wan_files.write_layouts(wan_files.pipeline(), tmp_path_factory.mktemp("wan"))


@pytest.mark.skipif(not REAL.exists(), reason="needs ../shared for the real clips")
def test_real_clips_under_torchrun(layouts, tmp_path):
    flags = ["--init", *layouts["diffusers"], "--data", REAL, *LORA, "--steps", 3]
    assert torchrun(2, "train_dit.py", *flags, "--cache", tmp_path / "cache", "--out", tmp_path / "run").wait() == 0
    assert_diffusers_agrees(tmp_path / "run", *layouts["diffusers"], tmp_path)


@pytest.mark.skipif(not REAL.exists(), reason="needs ../shared for the real clips")
@pytest.mark.parametrize("model", ["5b", "t2v", "i2v"])
def test_wan_2_2_on_real_clips_under_torchrun(model, tmp_path):
    [base] = wan22_files.write_layouts(model, tmp_path)["diffusers"]
    flags = ["--init", base, "--data", REAL, *LORA, "--size", "32x64", "--steps", 4, "--cache", tmp_path / "cache"]
    runs = {expert: tmp_path / f"run-{expert}" for expert in ([None] if model == "5b" else ["high", "low"])}
    for expert, out in runs.items():
        chosen = ["--expert", expert, "--offload"] if expert else []
        assert torchrun(2, "train_dit.py", *flags, *chosen, "--cache-windows", 2, "--out", out).wait() == 0
    wan22_files.assert_diffusers_agrees(model, runs, base, tmp_path)


def test_an_adapter_from_compiled_blocks(layouts, clips, tmp_path):
    flags = ["--init", *layouts["diffusers"], "--data", clips, *LORA, "--steps", 3, "--compile"]
    trace_only = "import functools, torch\n"
    trace_only += "backend = lambda graph, _: print('traced a graph') or graph\n"
    trace_only += "torch.compile = functools.partial(torch.compile, backend=backend, fullgraph=True)"
    assert "traced a graph" in run("train_dit.py", *flags, "--out", tmp_path / "run", before=trace_only)
    assert_diffusers_agrees(tmp_path / "run", *layouts["diffusers"], tmp_path)
