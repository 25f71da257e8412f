"""The model of GPU memory: against sums worked out by hand, and against a CPU's real allocator."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from models.layers import enable_grad_checkpointing
from models.stdit import STDiT3, STDiTConfig
from tests.bench import memory
from tests.bench.simulated_cuda import DEVICE, LiveBytes, SimulatedCuda, autocast_policies, on_host

MIB = 2**20


def empty(*shape, dtype=torch.bfloat16, requires_grad=False):
    return torch.empty(shape, dtype=dtype, device=DEVICE, requires_grad=requires_grad)


def bf16():
    return torch.autocast(DEVICE.type, torch.bfloat16)


def test_a_storage_counts_once_and_until_its_last_view_is_gone():
    with LiveBytes() as counter:
        x = empty(512, 1024)
        row = x.mul_(2)[0]
        torch.zeros(MIB)  # on the host
        del x
        assert (counter.live, counter.peak) == (MIB, MIB)
        for _ in range(3):  # repeated calls take a shortcut
            row.expand(1024, -1).t().reshape(-1).float()  # a copy of 2 MiB, and one of 4 MiB from that
        assert (counter.live, counter.peak) == (MIB, 7 * MIB)
        row = row[:1].clone()
        assert counter.live == 512


def test_a_module_that_leaves_the_device_frees_its_memory():
    with SimulatedCuda() as cuda:
        layer = on_host(nn.Linear, 512, 512, False)
        assert cuda.peak == 0
        layer.to(DEVICE)
        assert cuda.live == MIB
        layer.to("cpu", torch.bfloat16)
        assert cuda.live == 0
        layer.to(DEVICE)
        assert cuda.live == MIB // 2


def test_the_autocast_lists_hold_every_operator_that_torch_casts_on_cuda():
    names = torch._C._dispatch_get_all_op_names()
    registered = {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")}
    missing = {name.removeprefix("aten::") for name in registered - {op.name() for op in autocast_policies()}}
    special = {"binary_cross_entropy", "cudnn_convolution", "cudnn_convolution_transpose"}  # refused, or internal
    assert {name for name in missing if not name.startswith("norm.")} == special


def test_autocast_follows_cudas_rules():
    with SimulatedCuda():
        x, weight = empty(2, 8, 4, 4), empty(4, 4, dtype=torch.float32)
        with bf16():
            lowered = [F.linear(x.float(), weight), weight @ weight, torch.addcmul(x, x, x), F.silu(x)]
            raised = [F.group_norm(x, 2), F.interpolate(x, scale_factor=2.0), x.softmax(-1), x.square()]
            promoted = torch.addcmul(x, x, weight)
            with torch.autocast(DEVICE.type, enabled=False):
                untouched = F.group_norm(x, 2)
    assert {y.dtype for y in [*lowered, untouched]} == {torch.bfloat16}
    assert {y.dtype for y in [*raised, promoted]} == {torch.float32}


@pytest.mark.parametrize("trained, cached", [(True, MIB // 2), (False, 0)])
def test_autocast_keeps_one_copy_of_a_trained_weight_until_it_ends(trained, cached):
    with SimulatedCuda() as cuda, torch.no_grad():
        x, weight = empty(1, 512), empty(512, 512, dtype=torch.float32, requires_grad=trained)
        before = cuda.live
        with bf16():
            F.linear(F.linear(x, weight), weight)
            assert cuda.live - before == cached
        assert cuda.live == before


def test_a_checkpoint_is_recomputed_under_autocast():
    dtypes = []

    def block(x):
        dtypes.append((x @ x).dtype)
        return x.sin()

    with SimulatedCuda():
        with bf16():
            y = checkpoint(block, empty(4, 4, dtype=torch.float32, requires_grad=True), use_reentrant=False)
        y.sum().backward()
    assert dtypes == [torch.bfloat16, torch.bfloat16]


@pytest.mark.parametrize("masked, rounded_width", [(False, 96), (True, 128)])
def test_attention_has_no_score_matrix_but_a_workspace_in_its_backward_pass(masked, rounded_width):
    batch, heads, length, width = 64, 16, 200, 72
    one_input = 2 * batch * heads * length * width
    with SimulatedCuda() as cuda:
        q, k, v = (empty(batch, heads, length, width, requires_grad=True) for _ in range(3))
        mask = empty(batch, 1, 1, length, dtype=torch.bool) if masked else None
        output = F.scaled_dot_product_attention(q, k, v, mask)
        assert cuda.peak == pytest.approx(4 * one_input, rel=0.01)
        torch.autograd.grad(output, (q, k, v), torch.empty_like(output))
    workspace = 4 * batch * heads * 256 * rounded_width
    assert cuda.peak == pytest.approx(8 * one_input + workspace, rel=0.01)


def test_a_mask_with_strided_rows_costs_a_score_matrix_in_float32():
    with SimulatedCuda() as cuda:
        x = empty(4, 4, 512, 8)
        F.scaled_dot_product_attention(x, x, x, empty(512, 512).t())
    assert cuda.peak > 4 * 4 * 512 * 512 * 4


def cpu_peak(work):
    """The most bytes that the CPU's allocator holds for `work`, from the profiler's record of its calls."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("grad_checkpoint", [False, True])
def test_a_step_of_the_transformer_peaks_as_it_really_does_on_a_cpu(grad_checkpoint):
    """In float32, and without CUDA's workspaces. The clip is long enough for fused attention on any device."""

    def step(device):
        config = STDiTConfig(hidden_size=64, depth=3, num_heads=2, caption_channels=32)
        with device:
            model, x, y, t = STDiT3(config), torch.randn(1, 4, 160, 8, 8), torch.randn(1, 16, 32), torch.ones(1)
        for block in model.blocks() if grad_checkpoint else []:
            enable_grad_checkpointing(block)
        model(x, t, y, None, t, (64, 64)).square().mean().backward()

    with SimulatedCuda() as cuda:
        cuda.workspace = lambda op, args: 0
        step(DEVICE)
    assert cuda.peak == pytest.approx(cpu_peak(lambda: step(torch.device("cpu"))), rel=0.05)


def test_a_bucket_that_stages_share_is_counted_once_and_one_that_is_off_never():
    buckets = memory.shipped_buckets()
    assert buckets["144p", 1, 475] == ["stage1", "stage2", "stage3"]
    assert [buckets["720p", 51, batch_size] for batch_size in (1, 2)] == [["stage2"], ["stage3"]]
    assert ("720p", 204, 1) not in buckets
