"""Adapters as files: what a LoRA run writes, and what sample.py applies."""

import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from models.presets.dit import read_dit, with_adapters
from models.runtime.adapters import merge_lora
from models.runtime.checkpoint import read_model
from models.runtime.console import InputError
from tests.calls import call, refused
from tests.footage import read_frames
from tests.launch import run, without
from tests.parity import load_dit
from tests.runs import QUIET

LORA = ["--lora-rank", 2, "--size", 16, "--frames", 4, "--lr", 0.05, *QUIET]
LAYER = "spatial_blocks.0.attn.qkv"


@pytest.fixture(scope="module")
def adapted(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("adapted")
    run("train_dit.py", "--init", trained, "--out", out, *LORA, "--steps", 3)
    return out


def test_the_file_holds_what_model_pt_has_merged(trained, adapted):
    with safe_open(adapted / "lora.safetensors", "pt") as file:
        assert {key: file.metadata()[key] for key in ("rank", "base", "step")} == {
            "rank": "2", "base": f"./{trained.name}", "step": "3",
        }  # fmt: skip
    base, merged = (read_model(out)["model"] for out in (trained, adapted))
    assert not torch.equal(base[f"{LAYER}.weight"], merged[f"{LAYER}.weight"])
    torch.testing.assert_close(merge_lora(with_adapters(read_dit(str(trained)), [(str(adapted), 1)])), merged)


def test_peft_gives_the_same_output(trained, adapted):
    import peft

    tensors = load_file(adapted / "lora.safetensors")
    layers = sorted({key.partition(".lora_")[0] for key in tensors})
    theirs = peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules=layers), load_dit(trained))
    assert not peft.set_peft_model_state_dict(theirs, tensors).unexpected_keys
    inputs = torch.randn(1, 12, 2, 2, 2), torch.tensor([500.0]), torch.randn(1, 3, 64), None, torch.ones(1), (16, 16)
    torch.testing.assert_close(theirs(*inputs), load_dit(adapted)(*inputs), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(theirs(*inputs), load_dit(trained)(*inputs), atol=1e-2)


def test_scales_and_several_adapters(trained, adapted, tmp_path):
    def sample(ckpt, *flags):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        output = call(
            "sample.py", "--ckpt", ckpt, "--out", out, "--prompt", "a", "--format", "png", "--steps", 3, *flags
        )
        return read_frames(next(out.glob("0*"))).astype(int), output

    file = adapted / "lora.safetensors"
    halves, output = sample(trained, "--lora", file, file, "--lora-scale", 0.25, 0.75)
    assert np.abs(halves - sample(adapted)[0]).max() <= 1 and "other weights" not in output
    once, output = sample(adapted, "--lora", file)
    assert np.abs(halves - once).max() <= 1 and "other weights" not in output
    assert np.abs(halves - sample(trained)[0]).max() > 5


def test_a_key_that_matches_no_layer_is_named(trained, adapted, tmp_path):
    tensors = load_file(adapted / "lora.safetensors") | {"spatial_blocks.9.mlp.fc1.lora_A.weight": torch.ones(2, 64)}
    save_file(tensors, tmp_path / "odd.safetensors")
    flags = ["--ckpt", trained, "--out", tmp_path / "made", "--lora", tmp_path / "odd.safetensors"]
    assert "spatial_blocks.9.mlp.fc1.lora_A.weight" in refused("sample.py", *flags)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "tensors, cause",
    [
        ({"lora_A.weight": (2, 64)}, "needs the matrices lora_A and lora_B"),
        ({"lora_A.weight": (2, 64), "lora_B.weight": (192, 3)}, "of one rank"),
        ({"lora_A.weight": (2, 32), "lora_B.weight": (96, 2)}, "is 96x32, not 192x64"),
        ({"diff_m": (64,)}, "modulation, which this model does not have"),
        ({"dora_scale": (64,)}, "DoRA"),
        ({}, "holds no adapter"),
    ],
)
def test_bad_adapters(trained, tmp_path, tensors, cause):
    save_file({f"{LAYER}.{key}": torch.ones(shape) for key, shape in tensors.items()}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=cause):
        with_adapters(read_dit(str(trained)), [(str(tmp_path / "a.safetensors"), 1)])


def test_a_resume_keeps_the_base_and_the_file_is_written_without_safetensors(trained, adapted, tmp_path):
    out = shutil.copytree(adapted, tmp_path / "run")
    run("train_dit.py", "--out", out, *LORA, "--steps", 4)
    with safe_open(out / "lora.safetensors", "pt") as file:
        assert (file.metadata()["base"], file.metadata()["step"]) == (f"./{trained.name}", "4")
    flags = ["--init", trained, "--out", tmp_path / "bare", *LORA, "--steps", 2, "--save-every", 1]
    run("train_dit.py", *flags, before=without("safetensors"))
    assert load_file(tmp_path / "bare/lora.safetensors").keys() == load_file(out / "lora.safetensors").keys()
