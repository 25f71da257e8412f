"""What the speed figures rest on: counts, never times."""

import json
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.runtime.checkpoint import read_model
from models.stdit import STDiT3, STDiTConfig
from tests.footage import gif_folder
from tests.launch import ROOT, lines, run
from tests.scripts.test_contract import on_call


def counted(settings, latents, length, backward):
    """torch's count for one sample. Its counter does not know the fused attention of a CPU."""
    model, x, one = STDiT3(settings), torch.zeros(1, settings.in_channels, *latents), torch.ones(1)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        output = model(x, one, torch.zeros(1, length, settings.caption_channels), None, one, (256, 256))
        if backward:
            output.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("latents, length", [((1, 32, 32), 7), ((5, 30, 53), 120), ((15, 32, 32), 300)])
def test_the_flop_count(latents, length):
    settings = STDiTConfig(depth=2)
    with torch.device("meta"):
        forward, both = (counted(settings, latents, length, backward) for backward in (False, True))
    embedding = 2 * settings.hidden_size * (2 * 256 + 8 * settings.hidden_size)  # of the time and the frame rate
    assert settings.flops(latents, length) == forward - embedding
    assert 3 * settings.flops(latents, length) == pytest.approx(both, rel=0.01)


@pytest.mark.parametrize("sp_size", [1, 2])
def test_the_logged_work(tmp_path, sp_size):
    flags = ["--steps", 1, "--batch-size", 3, "--grad-accum", 2, "--sample-every", 0, "--val-every", 0]
    run("train_dit.py", "--out", tmp_path, *flags, "--sp-size", sp_size, ranks=2)
    [record], samples = lines(tmp_path / "metrics.jsonl"), 3 * 2 * 2 // sp_size
    work = [record[f"{name}_per_second"] * record["step_seconds"] for name in ("samples", "tokens", "flops")]
    flops = counted(STDiTConfig(**read_model(tmp_path)["config"]["model"]), (8, 4, 4), 5, backward=True)
    assert work[:2] == pytest.approx([samples, samples * 8 * 16])
    assert work[2] == pytest.approx(samples * flops, rel=0.01)


@pytest.mark.long
def test_compiling_over_buckets(tmp_path):
    """With fourteen shapes and captions of three lengths, blocks stay whole and their graphs few."""
    lengths = {str(frames): [[1, 0.4 if frames > 2 else 1], 2 + frames % 3] for frames in range(2, 9)}
    sizes = {"16x24": {frames: [[0.5, q], size] for frames, ((_, q), size) in lengths.items()}, "16x16": lengths}
    (tmp_path / "buckets.json").write_text(json.dumps(sizes))
    # Dynamo alone decides about breaks and recompiling, so the slow code generation is left out.
    before = "import functools, torch._dynamo.utils as u, torch\n"
    before += "torch.compile = functools.partial(torch.compile, backend='aot_eager', fullgraph=True)\n"
    before += on_call("torch.Tensor.backward", range(99), "print('graphs', u.counters['stats']['unique_graphs'])")
    flags = ["--data", gif_folder(tmp_path / "data", clips=30, frames=8), "--buckets", tmp_path / "buckets.json"]
    flags += ["--steps", 60, "--sample-every", 60, "--val-every", 60, "--compile"]
    output = run("train_dit.py", "--out", tmp_path / "run", *flags, before=before)
    graphs = [int(part.split()[0]) for part in output.split("graphs ")[1:]]
    assert 0 < graphs[30] == graphs[-1] <= 12, graphs  # captions of one length need no mask, which doubles them


@pytest.mark.slow
def test_compiling_a_unet_of_several_levels(tmp_path):
    """It needs more graphs than torch allows unasked, and none of them may have symbolic sizes."""
    before = "import functools, torch\n"
    before += "def backend(graph, inputs):\n"
    before += "    print('symbolic' if any(isinstance(x, torch.SymInt) for x in inputs) else 'fixed')\n"
    before += "    return graph\n"
    before += "torch.compile = functools.partial(torch.compile, backend=backend, fullgraph=True)\n"
    flags = ["--preset", "small", "--size", 16, "--batch-size", 1, "--workers", 0, "--steps", 1, "--compile"]
    output = run("train_pose.py", "--out", tmp_path, *flags, "--sample-every", 0, "--val-every", 0, before=before)
    assert output.count("fixed") > 8 and "symbolic" not in output


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_a_cpu():
    """All of it but the choice of the device, on a small model."""
    code = "import json, torch; from tests.bench.steps import CPU, STDiTConfig, throughput\n"
    code += "import functools; torch.compile = functools.partial(torch.compile, backend='aot_eager')\n"
    code += "print(json.dumps(throughput(STDiTConfig(hidden_size=32, depth=1, num_heads=2), 2, 4, 8, CPU)))"
    figures = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    assert figures["tokens_per_second"] * figures["seconds"] == pytest.approx(2 * 4 * 16)
