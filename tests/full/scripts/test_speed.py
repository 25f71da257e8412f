"""What the speed figures rest on: counts, never times."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from models.runtime.checkpoint import read_model
from models.stdit import STDiT3, STDiTConfig
from tests.launch import lines, run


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
