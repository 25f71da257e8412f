"""Each trainer under --compile, which needs a C++ compiler, and whole runs on the simulated NPU."""

import math
import re

import pytest

from models.runtime.checkpoint import read_model
from tests.launch import Job, logged, run
from tests.npu import with_npu
from tests.runs import on_call


@pytest.fixture(scope="module")
def reference(trainer, tmp_path_factory):
    """An uninterrupted run of ten steps, with checkpoints at 4, 8 and 10."""
    out = tmp_path_factory.mktemp("reference")
    run(*trainer.command(out, "--steps", 10, "--save-every", 4))
    return out


def test_compile(trainer, reference, tmp_path):
    report = "print('graphs', u.counters['stats']['unique_graphs'], 'breaks', len(u.counters['graph_break']))"
    count = "import torch._dynamo.utils as u\n" + on_call("torch.distributed.destroy_process_group", [1], report)
    job = Job(*trainer.command(tmp_path, "--steps", 10, "--compile", "--grad-checkpoint"), before=count)
    assert job.wait(900) == 0 and re.search(r"graphs [1-9]\d* breaks 0", job.output), job.output
    assert "recompile_limit" not in job.output, job.output
    assert logged(tmp_path) == pytest.approx(logged(reference), rel=1e-4)
    assert read_model(tmp_path)["model"].keys() == read_model(reference)["model"].keys()


def test_the_simulated_npu(trainer, reference, tmp_path):
    """Training, validation, previews, saving and resuming, with a step reading from the device just once."""
    npu = with_npu()
    count = npu + on_call("torch.Tensor.backward", range(9), "print('reads', len(sys.modules['torch_npu'].reads))")
    output = run(
        *trainer.command(tmp_path, "--device", "npu", "--steps", 4, "--val-every", 4, "--sample-every", 4), before=count
    )
    reads = [int(number) for number in re.findall(r"reads (\d+)", output)]
    assert [reads[3] - reads[2], reads[4] - reads[3]] == [1, 1]
    run(*trainer.command(tmp_path, "--device", "npu", "--steps", 6), before=npu)
    # Without channels-last, the patch autoencoder rounds otherwise, and its training amplifies that.
    tolerance = 1e-2 if trainer.script == "train_vae.py" else 1e-3
    assert logged(tmp_path) == pytest.approx(logged(reference)[:6], rel=tolerance)
    assert math.isfinite(*logged(tmp_path, "val_loss")) and list(tmp_path.glob("samples/step-4/0000*"))
    run(*trainer.use(tmp_path), "--out", tmp_path / "used", "--device", "npu", before=npu)
