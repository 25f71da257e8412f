"""What GPUs, NPUs and clusters need from the autoencoders, the metrics and the runtime, checked on a CPU."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from models.gaussian import GaussianDiffusion
from models.layers import LayerNorm, RMSNorm
from models.mar import MAR, MARConfig
from models.metrics import LPIPS, to_unit_range
from models.pose_unet import Norm
from models.presets.mar import PRESETS
from models.presets.vae import load_autoencoder
from models.runtime.console import InputError, is_out_of_memory
from models.runtime.distributed import autocast, cast_frozen
from models.runtime.rng import BatchRNG, make_generator
from tests.gpu import cases
from tests.launch import ROOT, logged, refuse, run
from tests.npu import with_npu
from tests.parity import write_autoencoder
from tests.reference import Case, error

CPU = torch.device("cpu")
KL = Case(ROOT / "tests/cases/kl_vae-ldm-tiny.npz")
VIDEO = Case(ROOT / "tests/cases/video_vae-22-frames.npz")
NO_ENGINE = "GET was unable to find an engine to execute this computation"


def reconstruct(vae, video):
    return vae(video, BatchRNG(0, "test", 0, range(len(video)), CPU))[0]


class Calls(TorchFunctionMode):
    """Records each torch function, and whether autocast was on."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, torch.is_autocast_enabled("cpu")))
        return func(*args, **kwargs or {})

    def autocast_states(self, function):
        return {is_on for func, is_on in self.calls if func is function}


@torch.no_grad()
@pytest.mark.parametrize("max_pixels, largest", [(3 * 16 * 16, 3), (100, 1)])
def test_the_image_vae_takes_a_bounded_number_of_pixels(max_pixels, largest, tmp_path, monkeypatch):
    vae = load_autoencoder(write_autoencoder(KL, tmp_path))
    video = torch.rand(7, 3, 2, 16, 16)
    want = reconstruct(vae, video)
    monkeypatch.setattr("models.vae.kl.MAX_PIXELS", max_pixels)
    encoded, decoded = [], []
    vae.encoder.register_forward_pre_hook(lambda _, inputs: encoded.append(len(inputs[0])))
    vae.decoder.register_forward_pre_hook(lambda _, inputs: decoded.append(len(inputs[0])))
    assert error(reconstruct(vae, video), want) < 1e-5
    assert max(encoded) == max(decoded) == largest


@pytest.mark.parametrize("is_trained", [False, True])
def test_only_a_trained_norm_is_left_to_autocast(is_trained, tmp_path):
    """CUDA's autocast runs group_norm and interpolate in float32, on a copy of their input."""
    vae = load_autoencoder(write_autoencoder(VIDEO, tmp_path)).requires_grad_(is_trained)
    video = torch.rand(1, 3, 2, 16, 16)
    want = reconstruct(vae, video)
    cast_frozen(vae, "bf16")
    with autocast(CPU, "bf16"), Calls() as seen:
        got = reconstruct(vae, video)
    assert seen.autocast_states(F.group_norm) == {is_trained}
    assert seen.autocast_states(F.interpolate) == {False}
    assert error(got, want.detach()) < 0.1


@torch.no_grad()
@pytest.mark.parametrize("case", [KL, VIDEO], ids=["kl", "video"])
@pytest.mark.parametrize("stated", [{}, {"force_upcast": True}, {"force_upcast": False}], ids=str)
def test_force_upcast(case, stated, tmp_path):
    path = write_autoencoder(case, tmp_path)
    config_file = Path(path).with_name("config.json")
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | stated))
    vae = load_autoencoder(path).requires_grad_(False)
    images = getattr(vae, "images", vae)
    for coder in (images.encoder, images.decoder):
        coder.conv_in.weight *= 1e5  # activations beyond fp16's range, as in SDXL's VAE
    assert [vae.working_precision(precision) for precision in ("fp32", "bf16")] == ["fp32", "bf16"]
    cast_frozen(vae, vae.working_precision("fp16"))
    with autocast(CPU, "fp16"):
        reconstruction = reconstruct(vae, torch.rand(1, 3, 1, 16, 16))
    assert reconstruction.isfinite().all() == stated.get("force_upcast", True)


def test_large_noise_is_drawn_in_threads_and_is_the_same():
    threads = set()

    class Watched(np.random.Generator):
        def standard_normal(self, *args, **options):
            threads.add(threading.current_thread())
            return super().standard_normal(*args, **options)

    rng = BatchRNG(1, "loss", 2, range(3), CPU)
    rng.generators = [Watched(generator.bit_generator) for generator in rng.generators]
    plain = [make_generator(1, "loss", 2, position) for position in range(3)]
    for shape, is_threaded in [((), False), ((2, 3, 256, 256), True), ((5,), False)]:
        threads.clear()
        want = np.stack([generator.standard_normal(shape, dtype=np.float32) for generator in plain])
        assert np.array_equal(rng.normal(*shape), want)
        assert (threading.current_thread() not in threads) == is_threaded


def test_lpips_copies_nothing_from_the_host():
    lpips, images = LPIPS(), torch.rand(1, 3, 16, 16)
    with Calls() as seen:
        lpips(images, images)
    assert seen.autocast_states(F.normalize) and not seen.autocast_states(torch.tensor)


def test_metrics_can_stay_on_a_gpu():
    with FakeTensorMode():
        video = torch.empty(1, 3, 2, 16, 16, device="cuda")
        assert to_unit_range(video, keep_on_gpu=True).is_cuda
        assert to_unit_range(video).is_cpu


def test_mar_samples_without_index_copy():
    """torch 2.7 has no MPS kernel for it."""
    config = MARConfig(**PRESETS["tiny"]["config"]["model"] | {"num_frames": 1, "positions": 4, "token_width": 3})
    cond, noise = torch.rand(1, 1, 4, 3), torch.randn(2, 4, 3)
    process = GaussianDiffusion("cosine", respacing="2")
    with Calls() as seen:
        tokens = MAR(config).sample_tokens(cond, np.arange(4)[None], noise, process, 2, 1.0)
    assert tokens.all() and not seen.autocast_states(torch.Tensor.index_copy)


@pytest.mark.parametrize(
    "text",
    [
        NO_ENGINE,
        "Unable to find a valid cuDNN algorithm to run convolution",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: out of memory",
    ],
)
def test_the_libraries_words_for_out_of_memory(text):
    assert is_out_of_memory(RuntimeError(text))
    assert not is_out_of_memory(InputError(f"{text}.mp4: no such file"))


def failing_with(text):
    return f"import torch\ndef fail(*_, **__): raise RuntimeError({text!r})\ntorch.distributed.new_group = fail"


def test_an_error_that_may_have_another_cause_is_quoted(tmp_path):
    message = refuse("train_vae.py", "--out", tmp_path, before=failing_with(NO_ENGINE))
    assert NO_ENGINE in message and "out of memory" in message


def test_a_failed_gloo_connection_names_the_variable(tmp_path):
    cause = "Gloo connectFullMesh failed with [pair.cc:152] SO_ERROR: Connection refused, remote=[127.0.1.1]:1421"
    message = refuse("train_vae.py", "--out", tmp_path, ranks=2, before=failing_with(cause))
    assert "GLOO_SOCKET_IFNAME" in message and cause in message


ON_THE_NPU = """
import pathlib, torch, torch_npu
import tests.gpu.cases
from models.pose_unet import PoseConfig, PoseUNet
from models.presets.pose import PRESETS
from models.vae.patch import PatchAutoencoder, PatchConfig

def ones(*shape, **options):
    return torch.ones(shape, **options).to("npu")

PatchAutoencoder(PatchConfig()).to("npu").encode(ones(1, 3, 2, 16, 16), None)
image, pose = ones(1, 3, 16, 16), ones(1, 16, 16, 20).permute(0, 3, 1, 2)
PoseUNet(PoseConfig(**PRESETS["tiny"]["config"]["model"])).to("npu")(image, pose, ones(1), image)
"""


def test_the_models_avoid_what_ascend_refuses_and_leave_no_tensor_on_the_cpu(tmp_path):
    """The simulated NPU refuses to mix devices, as a GPU does. It has no float64, which some cases need."""
    one_of_each_kind = {path.stem.partition("-")[0]: str(path) for path in cases.SMALL}
    paths = [path for kind, path in one_of_each_kind.items() if kind not in ("metrics", "pose_map")]
    compare = f"tests.gpu.cases.compare(map(pathlib.Path, {paths}), 'npu', 'fp32')"
    (tmp_path / "on_npu.py").write_text(ON_THE_NPU + compare)
    run(tmp_path / "on_npu.py", before=with_npu())


def test_channels_last_is_named_as_ignored_on_an_npu(tmp_path):
    flags = ["--size", 16, "--steps", 1, "--batch-size", 1, "--val-every", 0, "--sample-every", 0, "--channels-last"]
    output = run("train_pose.py", *flags, "--out", tmp_path, "--device", "npu", before=with_npu())
    assert "--channels-last is ignored" in output


COUNT_LOADS = """
import os, data.loader
def load_batch(*args, rank=os.getpid(), original=data.loader.load_batch):
    print("loaded by", "the rank" if os.getpid() == rank else "a worker", flush=True)
    return original(*args)
data.loader.load_batch = load_batch
"""


def test_workers_decode_the_validation_batches(tmp_path):
    flags = ["train_vae.py", "--size", 16, "--frames", 2, "--batch-size", 8, "--steps", 1, "--sample-every", 0]
    alone = run(*flags, "--out", tmp_path / "alone", "--workers", 0, before=COUNT_LOADS)
    helped = run(*flags, "--out", tmp_path / "helped", "--workers", 1, before=COUNT_LOADS)
    assert alone.count("by the rank") - helped.count("by the rank") >= 1 + 64 // 8  # a step, and the validation
    assert logged(tmp_path / "helped", "val_loss") == logged(tmp_path / "alone", "val_loss") != []


@pytest.mark.parametrize("script", ["train_dit.py", "train_mar.py"])
def test_the_scripts_keep_an_upcast_vae_in_float32(script, tmp_path):
    flags = ["--size", 16, "--frames", 2, "--batch-size", 1, "--sample-every", 0, "--val-every", 0]
    common = ["--precision", "fp16", "--steps", 2]
    run(script, *flags, *common, "--vae", write_autoencoder(KL, tmp_path / "vae"), "--out", tmp_path / "run")
    inputs = ["--prompt", "a"] if script == "train_dit.py" else ["--image", ROOT / "tests/inputs/media/cmyk.jpg"]
    run("sample.py", "--ckpt", tmp_path / "run", *inputs, *common, "--out", tmp_path / "made")


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_the_rms_norm_and_its_gradients_equal_torchs(dtype, tolerance):
    ours, theirs = RMSNorm(12), torch.nn.RMSNorm(12, eps=1e-6)
    ours.weight.data = theirs.weight.data = torch.randn(12)
    x = (torch.randn(3, 5, 12) * torch.tensor([0, 1e-3, 30]).view(3, 1, 1)).requires_grad_()
    direction = torch.randn(3, 5, 12)
    results = []
    for norm, output in ((ours, ours(x.to(dtype))), (theirs, theirs(x))):
        x_gradient, weight_gradient = torch.autograd.grad((output * direction).sum(), [x, norm.weight])
        results.append([output, weight_gradient, *x_gradient])
    assert max(map(error, *results)) < tolerance


@pytest.mark.parametrize("norm, shape", [(lambda: LayerNorm(32), (8192, 32)), (lambda: Norm(64), (4, 64, 32, 32))])
def test_norms_stay_in_bf16_and_sum_their_gradients_in_float32(norm, shape):
    x, direction = (torch.randn(shape) + 1).bfloat16(), (torch.randn(shape) + 0.3).bfloat16()
    ours, exact = norm(), norm()
    with torch.autocast("cpu", torch.bfloat16):
        output = ours(x)
    assert output.dtype == torch.bfloat16
    output.backward(direction)
    exact(x.float()).backward(direction.float())
    for parameter, expected in zip(ours.parameters(), exact.parameters(), strict=True):
        assert (parameter.grad - expected.grad).norm() < 0.01 * expected.grad.norm()
