"""What leaves a run and what comes in: adapters, model.pt, exports and reports, and a base that has moved."""

import contextlib
import json
import resource
import shutil
import signal
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from data.cli.generate import load_text_to_video
from data.cli.page import without_folders
from data.cli.report import compare_runs
from models.presets.dit import read_dit, with_adapters, with_trainable_adapter
from models.presets.wan import with_base_weights
from models.runtime.adapters import merge_lora
from models.runtime.checkpoint import find_resume, read_shards
from models.runtime.console import InputError
from models.runtime.weights import write_safetensors
from models.text_to_video import TextToVideo
from tests import wan_files
from tests.calls import call, refused, sampled
from tests.launch import ROOT, run
from tests.runs import QUIET
from tests.stored import unpack
from tests.wan_files import our_frames

EXPORT = "data/cli/export.py"
Q = "blocks.0.self_attn.q"
SHAPE = {"size": (16, 32), "frames": 5, "steps": 2}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return wan_files.write_layouts(wan_files.pipeline(), tmp_path_factory.mktemp("wan"))["original"][0]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Release 0.2's project, whose Wan run names a base that has moved."""
    return unpack("0.2", tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def adapted(wan, clips, tmp_path_factory):
    out = tmp_path_factory.mktemp("adapted")
    flags = ["--init", wan, "--data", clips, "--size", "16x32", "--frames", 5, "--workers", 0, *QUIET]
    run("train_dit.py", *flags, "--lora-rank", 2, "--lr", 0.02, "--steps", 2, "--save-every", 1, "--out", out)
    return out


def changes(base, *lora, ckpt=None):
    """How each weight of `ckpt`, with these adapters, differs from the base's."""
    base = read_dit(str(base))
    merged = merge_lora(with_adapters(read_dit(str(ckpt)) if ckpt else base, [(str(x), s) for x, s in lora]))
    return {key: merged[key] - value for key, value in base["model"].items()}


@pytest.mark.parametrize("name, norm", [("finetrainers_alpha", 17.02), ("fun_keys", 1.8335), ("pipe_dit_keys", 4.0386)])
def test_other_trainers_adapters(wan, name, norm):
    file = ROOT / f"tests/inputs/adapters/{name}.safetensors"
    assert changes(wan, (file, 1))[f"{Q}.weight"].norm().item() == pytest.approx(norm, rel=3e-4)


@pytest.mark.parametrize("name, scale", [("adapter_model", 3), ("pytorch_lora_weights", 1), ("mine", 1)])
def test_folders_biases_and_bare_parameters(wan, name, scale, tmp_path):
    a, b, bias, modulation = torch.randn(2, 30), torch.randn(30, 2), torch.randn(30), torch.randn(1, 6, 30)
    tensors = {f"{Q}.lora_A.weight": a, f"{Q}.lora_B.weight": b, f"{Q}.lora_B.bias": bias}
    tensors["blocks.1.modulation.diff"] = modulation
    save_file({f"any.prefix.{key}": x for key, x in tensors.items()}, tmp_path / f"{name}.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 6}))
    changed = {key: x for key, x in changes(wan, (tmp_path, 0.5)).items() if x.any()}
    expected = {f"{Q}.weight": scale * b @ a, f"{Q}.bias": scale * bias, "blocks.1.modulation": modulation}
    torch.testing.assert_close(changed, {key: x / 2 for key, x in expected.items()})


@pytest.mark.parametrize(
    "other, cause",
    [("transformer_2.blocks.1", "several networks"), ("vace_blocks.1", "VACE"), ("my_blocks.1", "match no layer")],
)
def test_an_ending_does_not_take_another_networks_layer(wan, other, cause, tmp_path):
    save_file({f"{block}.norm3.diff": torch.ones(30) for block in ("blocks.0", other)}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=cause):
        changes(wan, (tmp_path, 1))


def test_every_checkpoint_has_its_adapter_and_a_moved_one_is_rebuilt(adapted, tmp_path):
    out = shutil.copytree(adapted, tmp_path / "run")
    for checkpoint in (out / "checkpoints/step-1", out / "checkpoints/step-2"):
        saved = load_file(checkpoint / "lora.safetensors")[f"diffusion_model.{Q}.lora_B.weight"]
        assert saved.any() and torch.equal(saved, read_shards(checkpoint)[f"{Q}.lora_b"]["ema"])
    moved = (out / "lora.safetensors").rename(tmp_path / "moved.safetensors")
    find_resume(out)
    assert (out / "lora.safetensors").read_bytes() == moved.read_bytes()


@pytest.mark.parametrize("name", ["lora", "wan"])
def test_export_gives_the_adapter_of_an_old_checkpoint(stored, name, tmp_path):
    call(EXPORT, stored / f"runs/{name}/checkpoints/step-2", tmp_path / "a.safetensors", "--adapter")
    expected = load_file(stored / f"runs/{name}/lora.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), expected, rtol=0, atol=0)


def test_a_runs_own_adapter_counts_once(wan, adapted, stored, tmp_path):
    for base, out in [(wan, adapted), (stored / "runs/dit", stored / "runs/adapter")]:
        copy = shutil.copy(out / "lora.safetensors", tmp_path / "copy.safetensors")
        assert max(x.abs().max() for x in changes(base, (copy, 1)).values()) > 1e-4
        for adapter, scale in [(out, 1), (copy, 0.5), (out, 0), (min(out.glob("checkpoints/step-*")), 1)]:
            expected = changes(base, (adapter, scale))
            torch.testing.assert_close(changes(base, (adapter, scale), ckpt=out), expected, rtol=0, atol=1e-6)
        start = read_dit(str(out))
        with pytest.raises(InputError, match="has an adapter already"):
            with_trainable_adapter(start | {"model": with_base_weights(start)}, str(copy))
    other = (ROOT / "tests/inputs/adapters/fun_keys.safetensors", 1)
    torch.testing.assert_close(changes(wan, other, ckpt=adapted), changes(wan, (adapted, 1), other))


def test_bf16_keeps_all_of_a_weak_adapter(wan):
    file = ROOT / "tests/inputs/adapters/fun_keys.safetensors"
    pipe = TextToVideo.load(read_dit(str(wan)), torch.device("cpu"), "bf16", lora=[(str(file), 0.001)])
    layer = pipe.model.get_submodule(Q)
    x = torch.randn(4096, 30, generator=torch.Generator().manual_seed(0)).bfloat16()
    layer.bias.zero_()
    with torch.autocast("cpu", torch.bfloat16):
        pipe.model(torch.zeros(1, 16, 1, 2, 2), torch.ones(1), torch.zeros(1, 1, 24))  # which loads the blocks
        change = layer(x).float() - torch.nn.functional.linear(x, layer.weight).float()
    expected = x.float() @ changes(wan, (file, 1))[f"{Q}.weight"].T / 1000
    assert layer.weight.dtype == torch.bfloat16
    assert ((change * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.05)


def test_shared_files_hold_no_path_and_base_finds_the_weights(wan, adapted, tmp_path):
    call(EXPORT, adapted, tmp_path / "whole.safetensors")
    (tmp_path / "runs.html").write_text(compare_runs([adapted, wan.parent / ".." / adapted.name]))
    files = [adapted / name for name in ("model.pt", "lora.safetensors", "report.html")]
    for file in [*files, tmp_path / "whole.safetensors", tmp_path / "runs.html"]:
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    assert without_folders("no '/home/a b/c.mp4' at 1/2, x=/d/e /f/g") == "no '…/c.mp4' at 1/2, x=…/e …/g"

    shared = shutil.copy(adapted / "model.pt", tmp_path)
    assert "--base" in refused("sample.py", "--ckpt", shared, "--prompt", "a", "--out", tmp_path / "none")
    expected = our_frames(tmp_path, adapted)
    assert np.array_equal(our_frames(tmp_path, shared, "--base", wan), expected)
    exported = our_frames(tmp_path, tmp_path / "whole.safetensors", "--vae", wan, "--text-encoder", wan)
    assert np.abs(exported - expected).max() <= 1


def test_every_command_takes_a_moved_base(stored, clips, tmp_path):
    out, base = stored / "runs/wan", stored / "wan"
    assert "--base" in refused(EXPORT, out, tmp_path / "a.safetensors")
    call(EXPORT, out, tmp_path / "a.safetensors", "--base", base)
    exported = load_file(tmp_path / "a.safetensors")[f"{Q}.weight"]
    change = exported - read_dit(str(base))["model"][f"{Q}.weight"]
    torch.testing.assert_close(change, changes(base, (out, 1))[f"{Q}.weight"])

    flags = ["--data", clips, "--steps", 1, "--max-files", 2, "--windows", 2, "--num-sample", 2]
    call("eval_dit.py", "--ckpt", out, "--base", base, *flags, "--out", tmp_path / "scores")
    assert str(stored) not in (tmp_path / "scores/report.html").read_text()
    assert load_text_to_video(out, base=base)(["a"], **SHAPE).shape == (1, 5, 16, 32, 3)
    run("train_dit.py", "--init", out, "--base", base, "--data", clips, "--size", 16, "--frames", 5, "--dry-run",
        "--out", tmp_path / "run")  # fmt: skip


@pytest.mark.parametrize("name", ["pixel", "dit", "wan-tiny"])
def test_an_export_samples_as_its_run(stored, name, tmp_path):
    call(EXPORT, stored / "runs" / name, tmp_path / "a.safetensors")
    [expected] = sampled(tmp_path, "--ckpt", stored / "runs" / name, "--prompt", "a")
    [exported] = sampled(tmp_path, "--ckpt", tmp_path / "a.safetensors", "--prompt", "a")
    assert np.abs(exported - expected).max() <= 1 and expected.std() > 1


def test_the_writer_holds_one_tensor_at_a_time(tmp_path):
    made = []

    def tensor_of(key):
        assert all(earlier() is None for earlier in made)
        tensor = torch.full((3,), float(key))
        made.append(weakref.ref(tensor))
        return tensor

    write_safetensors(tmp_path / "a.safetensors", {key: ((3,), torch.bfloat16) for key in "123"}, tensor_of, {})
    expected = {key: torch.full((3,), float(key)).bfloat16() for key in "123"}
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), expected)


@contextlib.contextmanager
def full_disk():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("format", ["safetensors", "gif", "png", "mp4"])
def test_a_full_disk_gives_one_line_and_leaves_no_partial_file(stored, format, tmp_path):
    command = ["sample.py", "--ckpt", stored / "runs/pixel", "--prompt", "a", "--format", format, "--out", tmp_path]
    if format == "safetensors":
        command = [EXPORT, stored / "runs/pixel", tmp_path / "a.safetensors"]
    with full_disk():
        message = refused(*command)
    assert message.startswith(f"error: cannot write {tmp_path}/") and message.endswith("File too large")
    assert {path.name for path in tmp_path.iterdir()} <= {"samples.jsonl"}


def test_python_gives_wan_the_empty_caption_and_refuses_as_the_script_does(wan):
    generate = load_text_to_video(wan)
    assert torch.equal(generate(["a"], negative_prompt=None, **SHAPE), generate(["a"], negative_prompt="", **SHAPE))
    for settings, cause in [({"loop": 2}, "no conditioning frames"), ({"seed": -1}, "seed"), ({"steps": 0}, "steps")]:
        with pytest.raises(InputError, match=cause):
            generate(["a"], **SHAPE | settings)
    adapter = {ROOT / "tests/inputs/adapters/fun_keys.safetensors": float("nan")}
    for options, cause in [({"precision": "half"}, "bf16"), ({"device": "gpu"}, "cuda"), ({"lora": adapter}, "scale")]:
        with pytest.raises(InputError, match=cause):
            load_text_to_video(wan, **options)
