"""What matters on a GPU or NPU, as far as a CPU can show it. `python -m tests.gpu` does the rest."""

import json
import re

import pytest
import torch
import torch.nn.functional as F

from models.layers import attention
from models.presets.dit import TINY
from models.runtime.checkpoint import read_model
from models.runtime.weights import fingerprint
from models.stdit import STDiT3, STDiTConfig
from models.text_encoder import T5Encoder, batch_features
from tests.launch import logged, run
from tests.npu import with_npu
from tests.scripts.test_contract import QUIET, assert_equal, at_steps, on_call, trainer  # noqa: F401

SMALL = ["--size", 16, "--frames", 2, *QUIET]
# Dynamo traces and guards as ever, but no C++ compiler runs.
TRACE_ONLY = "import functools, torch; torch.compile = functools.partial(torch.compile, backend='eager')\n"
REPORT = "print('graphs', u.counters['stats']['unique_graphs'], 'breaks', len(u.counters['graph_break']))"
COUNT_GRAPHS = "import torch._dynamo.utils as u\n" + on_call("torch.distributed.destroy_process_group", [1], REPORT)
NOT_COMPILED = "if not torch.compiler.is_compiling(): print('an eager block')"


def graphs(output):
    return int(re.search(r"graphs (\d+) breaks 0", output)[1])


@pytest.mark.slow
def test_checkpointed_blocks_compile(trainer, tmp_path):  # noqa: F811
    run(*trainer.command(tmp_path / "eager", "--steps", 3))
    command = trainer.command(tmp_path / "compiled", "--steps", 3, "--compile", "--grad-checkpoint")
    assert graphs(run(*command, before=TRACE_ONLY + COUNT_GRAPHS)) > 0
    assert logged(tmp_path / "compiled") == pytest.approx(logged(tmp_path / "eager"), rel=1e-4)


@pytest.mark.slow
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


@pytest.mark.parametrize("queries, keys", [(1, 1), (5, 1)])
def test_attention_to_one_key(queries, keys):
    q, k, v = (torch.randn(3, length, 2, 4, requires_grad=True) for length in (queries, keys, keys))
    want = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)
    torch.testing.assert_close(attention(q, k, v), want)
    attention(q, k, v).sum().backward()
    assert not q.grad.any() and not k.grad.any() and (v.grad == queries).all()


def test_short_sequences_avoid_the_fused_kernel_on_an_accelerator(tmp_path):
    """Frames are 2 tokens long and captions longer. The losses show that plain products give the same."""
    lengths = on_call("torch.nn.functional.scaled_dot_product_attention", range(999), "print('keys', args[1].shape[2])")
    flags = ["train_dit.py", *SMALL, "--size", 48, "--steps", 2]
    on_cpu = run(*flags, "--out", tmp_path / "cpu", before=lengths)
    on_npu = run(
        *flags, "--out", tmp_path / "npu", "--device", "npu", before=with_npu() + "import torch_npu\n" + lengths
    )
    assert "keys 2\n" in on_cpu and "keys 2\n" not in on_npu and "keys 36\n" in on_npu
    assert logged(tmp_path / "npu") == pytest.approx(logged(tmp_path / "cpu"), rel=1e-4)


@pytest.mark.parametrize("autocast, residual", [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)])
def test_the_residual_stream(autocast, residual):
    model, dtypes = STDiT3(STDiTConfig(**TINY["model"])), set()
    for block in model.blocks():
        block.register_forward_hook(lambda _, inputs, output: dtypes.update([inputs[0].dtype, output.dtype]))
    with torch.autocast("cpu", autocast):
        model(torch.randn(1, 4, 2, 2, 2), torch.ones(1), torch.randn(1, 3, 64), None, torch.ones(1), (16, 16))
    assert dtypes == {residual}


def test_caption_lengths(monkeypatch):
    monkeypatch.setattr("models.text_encoder.to_device", lambda tensor, device: tensor)

    def batch(device, *lengths):
        text, mask = batch_features([torch.ones(length, 2) for length in lengths], 300, torch.device(device))
        return text.shape[1], None if mask is None else mask.sum(1).tolist()

    assert [batch("cpu", 5, 5), batch("cpu", 5, 7)] == [(5, None), (7, [5, 7])]
    assert [batch("cuda", 5, 70), batch("cuda", 290), batch("cuda", 300)] == [(128, [5, 70]), (300, [290]), (300, None)]


KEEP_FLOAT32 = "import models.runtime.distributed as d; d.cast_frozen = lambda *_: None\n"


def test_frozen_weights_in_bf16_change_no_number_and_no_file(trained, tmp_path):
    flags = ["train_dit.py", *SMALL, "--init", trained, "--lora-rank", 2, "--precision", "bf16", "--steps", 3]
    show = on_call("models.lora.LoRALinear.forward", [1], "print(args[0].weight.dtype, args[0].lora_a.dtype)")
    assert "torch.bfloat16 torch.float32" in run(*flags, "--out", tmp_path / "cast", before=show)
    run(*flags, "--out", tmp_path / "plain", before=KEEP_FLOAT32)
    assert logged(tmp_path / "cast") == logged(tmp_path / "plain")
    assert_equal(*(read_model(tmp_path / name)["model"] for name in ("cast", "plain")))
    assert_equal(torch.load(tmp_path / "cast/base.pt")["model"], read_model(trained)["model"])


@pytest.mark.each_trainer
def test_sampling_with_weights_in_bf16(trainer, tmp_path):  # noqa: F811
    run(*trainer.command(tmp_path / "run", "--steps", 3))
    for name, before in (("cast", ""), ("plain", KEEP_FLOAT32)):
        run(*trainer.use(tmp_path / "run"), "--precision", "bf16", "--out", tmp_path / name, before=before)
    cast, plain = (
        [p.read_bytes() for p in sorted(tmp_path.glob(f"{name}/**/*.[gp][in][fg]"))] for name in ("cast", "plain")
    )
    assert cast and cast == plain


def test_a_step_allocates_no_gradients_and_broadcasts_no_buffers(trainer, tmp_path):  # noqa: F811
    sync = on_call("torch.nn.parallel.DistributedDataParallel._sync_buffers", range(99), "print('buffers')")
    places = "print('at', hash(tuple(p.grad.data_ptr() for p in args[0].parameters() if p.requires_grad)))"
    places = on_call("torch.nn.parallel.DistributedDataParallel.forward", range(4, 99), places)
    output = run(*trainer.command(tmp_path, "--steps", 4, "--grad-accum", 2), ranks=2, before=sync + places)
    assert "buffers" not in output and len(set(re.findall(r"at (-?\d{6,})", output))) == 1


@pytest.mark.slow
def test_t5_loads_in_bf16_with_the_same_fingerprint():
    encoders = [T5Encoder("google/flan-t5-small", 8, normalize=True) for _ in range(2)]
    for encoder, precision in zip(encoders, ("fp32", "bf16"), strict=True):
        encoder.load(precision)
    assert {parameter.dtype for parameter in encoders[1].parameters()} == {torch.bfloat16}
    assert {encoder.fingerprint for encoder in encoders} == {fingerprint(dict(encoders[0].network.named_parameters()))}


def test_rank_zero_reads_the_weights_first(trained, tmp_path):
    read = on_call("models.presets.dit.read_weights", [1], "time.sleep(1 - RANK); print('read by', RANK)", (0, 1))
    output = run("train_dit.py", "--out", tmp_path, *SMALL, "--init", trained, "--steps", 1, ranks=2, before=read)
    assert re.findall(r"read by (\d)", output) == ["0", "1"]


def test_an_fp16_search_skips_bad_steps(tmp_path):
    (tmp_path / "in.json").write_text('{"16x16": {"2": [1, [1, 3]]}}')
    check = "assert all(p.isfinite().all() for p in args[0].model.parameters())"
    before = at_steps(range(3), "args = (args[0] * float('inf'),)") + on_call(
        "models.runtime.checkpoint.EMA.update", range(99), check
    )
    run("bench_buckets.py", tmp_path / "in.json", "-o", tmp_path / "out.json", "--precision", "fp16", before=before)
