"""What matters on a GPU or NPU, as far as a CPU can show it. `python -m tests.gpu` does the rest."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F

from data.cli.generate import load_text_to_video
from models.layers import attention, enable_grad_checkpointing, tune_blocks
from models.presets.dit import TINY
from models.runtime.checkpoint import read_model
from models.runtime.weights import fingerprint
from models.stdit import STDiT3, STDiTConfig
from models.text_encoder import T5Encoder, batch_features
from models.wan import Wan, WanConfig
from tests.launch import logged, run
from tests.npu import with_npu
from tests.runs import QUIET, assert_equal, at_steps, on_call

SMALL = ["--size", 16, "--frames", 2, *QUIET]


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
    model, dtypes = STDiT3(STDiTConfig(**TINY["config"]["model"])), set()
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


def test_sampling_with_weights_in_bf16(trained, monkeypatch):
    def clips():
        return load_text_to_video(trained, precision="bf16")(["a red circle moving up"], steps=2)

    cast = clips()
    monkeypatch.setattr("models.runtime.distributed.cast_frozen", lambda *_: None)
    assert_equal(cast, clips())


def test_a_trainer_tunes_its_blocks_and_a_step_allocates_no_gradients(trainer, tmp_path):
    """Nothing is really compiled here. The long tier does that for every trainer."""
    forward = "torch.nn.parallel.DistributedDataParallel.forward"
    places = "print('at', hash(tuple(p.grad.data_ptr() for p in args[0].parameters() if p.requires_grad)))"
    before = on_call(forward, range(4, 99), f"{places}; assert not args[0].broadcast_buffers")
    before += "torch.compile = lambda forward, **_: print('compile', forward.__qualname__) or forward\n"
    command = trainer.command(tmp_path, "--steps", 4, "--grad-accum", 2, "--compile", "--grad-checkpoint")
    output = run(*command, before=before)
    assert "compile enable_grad_checkpointing" in output
    assert len(set(re.findall(r"at (-?\d{6,})", output))) == 1


def test_a_checkpointed_block_compiles_whole_and_gives_the_same_gradients():
    model = STDiT3(STDiTConfig(**TINY["config"]["model"] | {"depth": 1}))
    for parameter in model.parameters():  # some start at zero, which would stop the gradient
        torch.nn.init.normal_(parameter, std=0.1)
    inputs = torch.randn(2, 4, 2, 3, 3), torch.ones(2), torch.randn(2, 3, 64), None, torch.ones(2), (24, 24)
    block, graphs = model.blocks()[0], []

    def gradients():
        return torch.autograd.grad(model(*inputs).square().mean(), list(block.parameters()))

    eager = gradients()
    enable_grad_checkpointing(block)
    block.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(gradients(), eager)
    assert len(graphs) == 1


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
        "models.runtime.ema.EMA.update", range(99), check
    )
    run("bench_buckets.py", tmp_path / "in.json", "-o", tmp_path / "out.json", "--precision", "fp16", before=before)


def test_a_compiled_block_keeps_its_long_attention(monkeypatch):
    monkeypatch.setattr("models.kept_attention.MIN_KEYS", 16)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    found = []
    for keep in (False, True):
        torch.manual_seed(0)
        model = Wan(WanConfig(hidden_size=32, depth=1, num_heads=2, ffn_dim=24, caption_channels=8))
        torch.nn.init.normal_(model.head.head.weight)
        tune_blocks(model.blocks(), grad_checkpoint=True, compile=keep, dynamic=True, keep_attention=keep)
        inputs = torch.randn(1, 16, 3, 8, 8), torch.ones(1), torch.randn(1, 5, 8)
        model(*inputs).square().mean().backward()
        loss = model(*inputs).square().mean()
        with torch.profiler.profile() as profile:
            found.append(torch.autograd.grad(loss, list(model.parameters())))
        calls = [event.name for event in profile.events()].count("aten::_scaled_dot_product_flash_attention_for_cpu")
        assert calls == (1 if keep else 2), "the attention to the caption always runs again"
    torch.testing.assert_close(*found)
