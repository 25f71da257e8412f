"""--compile and bf16 through whole runs of every trainer, and the benchmark that needs a GPU."""

import json
import re
import subprocess
import sys

import pytest

from tests.footage import gif_folder
from tests.launch import ROOT, logged, run
from tests.runs import QUIET, on_call

KEEP_FLOAT32 = "import models.offload as o, models.runtime.distributed as d\n"
KEEP_FLOAT32 += "o.cast_frozen = d.cast_frozen = lambda *_: None\n"
# Dynamo traces and guards as ever, but no C++ compiler runs.
TRACE_ONLY = "import functools, torch; torch.compile = functools.partial(torch.compile, backend='eager')\n"
REPORT = "print('graphs', u.counters['stats']['unique_graphs'], 'breaks', len(u.counters['graph_break']))"
COUNT_GRAPHS = "import torch._dynamo.utils as u\n" + on_call("torch.distributed.destroy_process_group", [1], REPORT)
NOT_COMPILED = "if not torch.compiler.is_compiling(): print('an eager block')"


def graphs(output):
    return int(re.search(r"graphs (\d+) breaks 0", output)[1])


def test_checkpointed_blocks_compile(trainer, tmp_path):
    run(*trainer.command(tmp_path / "eager", "--steps", 3))
    command = trainer.command(tmp_path / "compiled", "--steps", 3, "--compile", "--grad-checkpoint")
    assert graphs(run(*command, before=TRACE_ONLY + COUNT_GRAPHS)) > 0
    assert logged(tmp_path / "compiled") == pytest.approx(logged(tmp_path / "eager"), rel=1e-4)


def test_ten_bucket_shapes_never_run_eagerly(tmp_path):
    lengths = {"16x16": [1, 2], "16x24": [1, 3], "24x32": [4, 1], "32x32": [1, 5], "32x16": [6, 2]}
    buckets = {size: {n: [1, 1 + (n + len(set(size))) % 3] for n in counts} for size, counts in lengths.items()}
    (tmp_path / "buckets.json").write_text(json.dumps(buckets))
    every_bucket = (  # each step takes the next bucket
        "import dataclasses, data.loader as loader\n"
        "def specs(self, *args, original=loader.DataShard.train_specs):\n"
        "    for spec in original(self, *args):\n"
        "        bucket = self.train.buckets[spec.step % 10]\n"
        "        shape, count = (bucket.frames, *bucket.sizes[0][1]), bucket.batch_size\n"
        "        print('shape', shape)\n"
        "        yield dataclasses.replace(spec, shape=shape, rows=[0] * count, positions=range(count))\n"
        "loader.DataShard.train_specs = specs\n"
        "import torch, models.stdit as stdit\n"
        "def forward(x, *args, original=stdit.SelfAttention.forward):\n"
        f"    {NOT_COMPILED}\n    return original(x, *args)\n"
        "stdit.SelfAttention.forward = forward\n"
    )
    flags = ["--buckets", tmp_path / "buckets.json", "--masks", "random=0.5", "--compile", "--grad-checkpoint"]
    before = TRACE_ONLY + COUNT_GRAPHS + every_bucket
    output = run("train_dit.py", "--out", tmp_path / "run", *QUIET, *flags, "--steps", 10, before=before)
    assert len(set(re.findall(r"shape (\(.*)", output))) == 10
    assert "an eager block" not in output, output
    # These shapes are so small that few share a graph, but none needs more than a spatial and a temporal one.
    assert 2 <= graphs(output) <= 20, output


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
    flags += ["--steps", 60, "--preset", "tiny", "--sample-every", 60, "--val-every", 60, "--compile"]
    flags += ["--set", "hold_out_small=False"]  # the count depends on the order in which shapes first come
    output = run("train_dit.py", "--out", tmp_path / "run", *flags, before=before)
    graphs = [int(part.split()[0]) for part in output.split("graphs ")[1:]]
    assert 0 < graphs[30] == graphs[-1] <= 12, graphs  # captions of one length need no mask, which doubles them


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


def test_sampling_with_weights_in_bf16(trainer, tmp_path):
    run(*trainer.command(tmp_path / "run", "--steps", 3))
    for name, before in (("cast", ""), ("plain", KEEP_FLOAT32)):
        run(*trainer.use(tmp_path / "run"), "--precision", "bf16", "--out", tmp_path / name, before=before)
    cast, plain = (
        [p.read_bytes() for p in sorted(tmp_path.glob(f"{name}/**/*.[gp][in][fg]"))] for name in ("cast", "plain")
    )
    assert cast and cast == plain


def test_the_gpu_benchmark_runs_on_a_cpu():
    """All of it but the choice of the device, on a small model."""
    code = "import json, torch; from tests.bench.steps import CPU, STDiTConfig, throughput\n"
    code += "import functools; torch.compile = functools.partial(torch.compile, backend='aot_eager')\n"
    code += "print(json.dumps(throughput(STDiTConfig(hidden_size=32, depth=1, num_heads=2), 2, 4, 8, CPU)))"
    figures = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    assert figures["tokens_per_second"] * figures["seconds"] == pytest.approx(2 * 4 * 16)


@pytest.mark.parametrize("offload", [[], ["--offload"]])
def test_wans_blocks_share_their_graphs_as_their_weights_come_and_go(offload, tmp_path):
    base = ["--preset", "wan-tiny", "--size", 16, "--frames", 2, "--set", "model.depth=6", *QUIET, "--steps", 3]
    run("train_dit.py", *base, "--out", tmp_path / "base")
    flags = ["--init", tmp_path / "base", "--lora-rank", 2, "--lr", 0.02, *QUIET, "--steps", 4, "--sample-every", 2]
    flags += ["--grad-checkpoint", "--set", "previews=1", "sampling.steps=2"]
    run("train_dit.py", *flags, "--out", tmp_path / "eager")
    before = TRACE_ONLY.replace("'eager'", "'aot_eager', fullgraph=True") + COUNT_GRAPHS
    output = run("train_dit.py", *flags, *offload, "--compile", "--out", tmp_path / "compiled", before=before)
    assert 0 < graphs(output) <= 7 and "warning" not in output  # one for each block would make 18
    for key in ("loss", "grad_norm"):
        assert logged(tmp_path / "compiled", key) == pytest.approx(logged(tmp_path / "eager", key), rel=1e-4)
