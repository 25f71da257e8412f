"""--offload changes no output and no gradient, and holds one block's weights at a time."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from models import offload
from models.layers import tune_blocks
from models.lora import add_lora
from models.next_frame import NextFrame, NextFrameConfig
from models.runtime.distributed import autocast, cast_frozen
from models.stdit import STDiT3, STDiTConfig
from models.wan import Wan, WanConfig

CPU = torch.device("cpu")
SIZES = dict(in_channels=4, hidden_size=32, depth=3, caption_channels=8)
NETWORKS = {
    "stdit": lambda: STDiT3(STDiTConfig(**SIZES, num_heads=2)),
    "wan": lambda: Wan(WanConfig(**SIZES, num_heads=2, ffn_dim=24)),
    "next_frame": lambda: NextFrame(NextFrameConfig(**SIZES)),
}


@pytest.fixture
def loaded(monkeypatch):
    """The matrices on the device at each load. As there, each is a copy, and once evicted it holds NaN."""
    present, counts = set(), []
    load, evict = offload.Matrix.load, offload.Matrix.evict

    def load_a_copy(matrix, *args, **options):
        load(matrix, *args, **options)
        matrix.layer.weight = matrix.layer.weight.clone()
        present.add(matrix.layer)
        counts.append(len(present))

    def spoil(matrix):
        matrix.layer.weight.data.fill_(torch.nan)
        present.remove(matrix.layer)
        evict(matrix)

    monkeypatch.setattr(offload.Matrix, "load", load_a_copy)
    monkeypatch.setattr(offload.Matrix, "evict", spoil)
    monkeypatch.setattr("models.layers.MIN_CHECKPOINT_NUMEL", 1)  # so an MLP reads its weights again
    monkeypatch.setattr("models.wan.MLP_TOKENS", 20)
    return counts


def adapted(name, rank):
    torch.manual_seed(0)
    model = NETWORKS[name]()
    if rank:
        add_lora(model, model.blocks(), rank, {})
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model


def gradients(model, precision):
    """Of two accumulated batches, and then an output without gradients."""
    torch.manual_seed(1)
    for _ in range(2):
        x, t, y = torch.randn(2, 4, 3, 8, 8), torch.tensor([200.0, 700.0]), torch.randn(2, 5, 8)
        inputs = x, t, y, None, t, (8, 8), torch.tensor([[False, True, True]] * 2)
        with autocast(CPU, precision):
            loss = model(*inputs).square().mean()
        loss.backward()
    with torch.no_grad(), autocast(CPU, precision):
        output = model(*inputs)
    return {"output": output} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize("precision, rank", [("fp32", 2), ("bf16", 2), ("fp32", 0)])
@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_are_unchanged(name, precision, rank, loaded):
    plain = adapted(name, rank)
    streamed = copy.deepcopy(plain)
    tune_blocks(plain.blocks(), grad_checkpoint=True, compile=False, dynamic=None)
    cast_frozen(plain, precision)
    [host] = offload.place(streamed, CPU, precision, offload=True)
    expected = gradients(plain, precision)
    assert len(expected) > 10
    torch.testing.assert_close(gradients(streamed, precision), expected, rtol=0, atol=0)
    torch.testing.assert_close(streamed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert max(loaded, default=0) == max(map(len, host.matrices.values())) and bool(loaded) == bool(rank)


class CountAttention(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.keys = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.keys.append(args[1].shape[2])
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("name, tokens, precision", [("stdit", 16, "fp32"), ("wan", 48, "bf16")])
def test_kept_attention_runs_once_and_changes_no_gradient(name, tokens, precision, offloaded, loaded, monkeypatch):
    monkeypatch.setattr("models.kept_attention.MIN_KEYS", 16)
    found = []
    for keep in (False, True):
        model = adapted(name, rank=2)
        tune_blocks(model.blocks(), not offloaded, compile=False, dynamic=None, keep_attention=keep)
        offload.place(model, CPU, precision, offloaded)
        with CountAttention() as counter:
            found.append(gradients(model, precision))
        assert counter.keys.count(tokens) == 3 * (3 if keep else 5)  # 3 blocks; 2 passes with gradients, 1 without
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_kept_attention_allows_a_second_backward_pass(monkeypatch):
    monkeypatch.setattr("models.kept_attention.MIN_KEYS", 16)
    model = adapted("wan", rank=0)
    tune_blocks(model.blocks(), grad_checkpoint=True, compile=False, dynamic=None, keep_attention=True)
    loss = model(torch.randn(1, 4, 3, 8, 8), torch.ones(1), torch.randn(1, 5, 8)).square().mean()
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
