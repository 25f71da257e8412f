"""Open-Sora's checkpoints and command lines, T5, frame masks, conditioning, IDDPM and LoRA."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from models.conditioning import parse_mask_strategy
from models.frame_masks import parse_mask_ratios
from models.lora import add_lora
from models.prompts import prompt_for_loop
from models.runtime.adapters import base_weights
from models.runtime.checkpoint import read_checkpoint, read_model, read_shards
from models.runtime.console import InputError
from models.runtime.pretrained import check_exists
from models.runtime.weights import build_with_weights
from models.stdit import STDiT3, STDiTConfig
from models.text_encoder import T5Encoder, WordEncoder
from tests.calls import call, refused, sampled
from tests.footage import gif_folder, read_frames
from tests.launch import INPUTS, logged, run
from tests.npu import with_npu
from tests.parity import load_dit, stdit, write_dit, write_released
from tests.reference import CASES, Case, error, write_sharded
from tests.runs import assert_same_run, made

CASE = Case(CASES / "stdit-masked-odd.npz")
VIDEO = Case(CASES / "video_vae-22-frames.npz")
SMALL = ["--size", 16, "--frames", 4, "--batch-size", 2, "--log-every", 1, "--sample-every", 0, "--val-every", 0]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return write_released(tmp_path_factory.mktemp("released"))


def test_the_three_layouts_and_hub_names(tmp_path, monkeypatch):
    training = tmp_path / "epoch1-global_step2"
    write_sharded(CASE.weights() | {"pos_embed": torch.ones(1)}, training / "model")
    torch.save(CASE.weights(), tmp_path / "ema.pt")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: tmp_path / "hub")
    for name in (
        write_dit(CASE, tmp_path / "hub", save_file, "model.safetensors"),
        training,
        tmp_path / "ema.pt",
        "someone/stdit",
    ):
        CASE.check(stdit(CASE, load_dit(name)))


def test_settings_and_strictness(tmp_path):
    def load(weights, **config):
        save_file(weights, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(config))
        return load_dit(tmp_path)

    weights = CASE.weights()
    model = load({key: value.bfloat16() for key, value in weights.items()}, model_max_length=10, input_sq_size=256)
    null = model.y_embedder.y_embedding
    assert null.dtype == torch.float32 and torch.equal(null[7], null[9]) and model.config.input_sq_size == 256
    with pytest.raises(InputError, match="depth"):
        load(weights, depth=28)
    with pytest.raises(InputError, match="missing: t_block.1.bias"):
        load({key: value for key, value in weights.items() if key != "t_block.1.bias"})
    with pytest.raises(InputError, match="not a whole STDiT3"):
        load(VIDEO.weights())


def test_the_originals_command_line_fine_tunes_with_its_keys(released, clips, tmp_path):
    (tmp_path / "stage.py").write_text(
        "bucket_config = {'16x16': {1: (1.0, 4), 5: (1.0, 4)}}\nlr = 1e-3\nwarmup_steps = 0\nnum_workers = 0\n"
        "mask_ratios = {'intepolate': 0.5}\nmodel = dict(type='STDiT3-XL/2', freeze_y_embedder=True)\ndtype = 'bf16'\n"
    )
    flags = ["--data-path", clips, "--outputs", tmp_path / "run", "--steps", 2, "--dtype", "fp32", "--val-every", 0]
    assert "preset xl" in run(
        "train_dit.py", tmp_path / "stage.py", "--ckpt-path", *released, *flags, "--sample-every", 0
    )
    after, before = read_model(tmp_path / "run")["model"], CASE.weights()
    assert {key: value.shape for key, value in after.items()} == {key: value.shape for key, value in before.items()}
    unchanged = {key.partition(".")[0] for key in before if torch.equal(after[key], before[key])}
    assert (
        {"y_embedder", "rope"} <= unchanged
        and "t_block" not in unchanged
        and logged(tmp_path / "run", "lr") == [1e-3] * 2
    )
    call("sample.py", "--ckpt", tmp_path / "run", "--prompt", "a card", "--steps", 1, "--out", tmp_path / "made")


def test_released_weights_get_their_prompt_handling_and_long_clips(released, tmp_path, monkeypatch):
    flags = ["--ckpt", *released, "--size", 16, "--frames", 34, "--loop", 3, "--prompt", "|0|A Cat|2|a dog"]
    captions, forward = [], WordEncoder.forward
    monkeypatch.setattr(WordEncoder, "forward", lambda self, texts: captions.extend(texts) or forward(self, texts))
    call("sample.py", *flags, "--steps", 1, "--out", tmp_path, "--format", "mp4")
    assert captions == ["a cat aesthetic score: 6.5."] * 2 + ["a dog aesthetic score: 6.5."]
    assert read_frames(next(tmp_path.glob("0000*.mp4"))).shape == (34 + 17 + 17, 16, 16, 3)
    assert "multiple of 17" in refused("sample.py", *flags, "--frames", 20, "--out", tmp_path)


def test_a_result_depends_on_seed_and_position_only(trained, tmp_path):
    image = json.dumps({"reference_path": str(INPUTS / "media/one_frame.gif")})
    flags = ["--ckpt", trained, "--prompt", "a red circle", f"one two three four {image}", "a red circle"]
    alone, together, ranks = (
        sampled(tmp_path, *flags),
        sampled(tmp_path, *flags, "--batch-size", 3),
        made(tmp_path, *flags, ranks=2),
    )
    assert np.abs(np.array(alone) - [together, ranks]).max() <= 1 and np.abs(alone[0] - alone[2]).max() > 20
    assert np.abs(sampled(tmp_path, *flags, "--negative-prompt", "a blue square")[0] - alone[0]).max() > 1
    on_npu = np.array(made(tmp_path, *flags, "--device", "npu", "--loop", 2, before=with_npu()))
    assert np.abs(on_npu[:, :4] - alone).max() <= 1


def test_given_frames_are_kept_and_loops_continue(trained, tmp_path):
    clip = gif_folder(tmp_path / "data", clips=1) / "clip0x.gif"
    flags = ["--ckpt", trained, "--prompt", "a card", "--reference-path", clip, "--mask-strategy"]
    [coded] = sampled(tmp_path, *flags, "0,0,0,0,6", "--frames", 6)  # through the autoencoder and nothing else
    [extended], [edited] = sampled(tmp_path, *flags, "0,0,-2,0,2"), sampled(tmp_path, *flags, "0,0,0,0,4,0.7")
    [free] = sampled(tmp_path, *flags[:4])
    assert np.abs(extended[:2] - coded[4:]).max() <= 1 and np.abs(extended[2] - coded[5]).mean() > 5
    assert 1 < np.abs(edited - coded[:4]).mean() < np.abs(free - coded[:4]).mean()
    [animated] = sampled(tmp_path, *flags[:4], "--image", clip, "--loop", 3)
    assert len(animated) == 4 + 3 + 3 and np.abs(animated[0] - coded[0]).max() <= 1


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--image", "absent.png"], "absent.png"),
        (["--mask-strategy", "0"], "--reference-path"),
        (["--reference-path", INPUTS / "media/cmyk.jpg", "--mask-strategy", "0,0,0,9"], "outside"),
        (["--reference-path", INPUTS / "media/cmyk.jpg", "--mask-strategy", "a"], "six numbers"),
        (["--resolution", "241p"], "240p"),
        (["--text-encoder", "absent"], "absent"),
    ],
    ids=range(6),
)
def test_sampling_mistakes(trained, tmp_path, flags, cause):
    assert cause in refused("sample.py", "--ckpt", trained, "--out", tmp_path, "--prompt", "a", *flags)


@given(st.text("0123456789,;.-e=imag_hd|", max_size=20))
def test_any_text_parses_or_is_refused(text):
    for parse in (
        parse_mask_ratios,
        lambda text: parse_mask_strategy(text, 2, 2),
        lambda text: prompt_for_loop(f"|0|{text}", 1),
    ):
        try:
            parse(text)
        except InputError as refusal:
            assert str(refusal)


def test_iddpm_with_masks_trains_and_samples(clips, trained, tmp_path):
    flags = ["--preset", "tiny", "--data", clips, *SMALL, "--frames", 2]
    flags += ["--objective", "iddpm", "--masks", "image_head_tail=0.5,random=0.5"]
    on_npu = ["--device", "npu", "--set", "sampling.steps=7"]
    run("train_dit.py", *flags, "--out", tmp_path / "run", "--steps", 3, *on_npu, before=with_npu())
    assert read_model(tmp_path / "run")["config"]["sampling"]["steps"] == 7
    assert np.isfinite(logged(tmp_path / "run")).all()
    assert sampled(tmp_path, "--ckpt", tmp_path / "run", "--image", clips / "clip9x.png")[0].shape == (2, 16, 16, 3)
    assert "variance" in refused("train_dit.py", *flags, "--out", tmp_path / "b", "--init", trained)
    changed = ["--out", tmp_path / "run", "--objective", "rflow", "--device", "cpu"]
    assert "objective was iddpm" in refused("train_dit.py", *flags, *changed)


def test_lora(trained, clips, tmp_path):
    base = shutil.copy(trained / "model.pt", tmp_path)
    flags = ["train_dit.py", "--data", clips, *SMALL, "--init", base, "--lora-rank", 2, "--warmup-steps", 0]
    run(*flags, "--out", tmp_path / "whole", "--steps", 4, ranks=2)
    run(*flags, "--out", tmp_path / "run", "--steps", 2, ranks=2)
    Path(base).unlink()
    run(*flags, "--out", tmp_path / "run", "--steps", 4, ranks=2)
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    checkpoint, shared = tmp_path / "run/checkpoints/step-4", read_model(tmp_path / "run")
    assert sorted(path.name for path in checkpoint.iterdir()) == [
        "lora.safetensors",
        "shard-0.pt",
        "shard-1.pt",
        "state.json",
    ]
    assert all(".lora_" in name for name in read_shards(checkpoint))
    assert shared["model"].keys() == read_model(trained)["model"].keys()

    weights = read_checkpoint(checkpoint, "weight")["model"] | {n: e["ema"] for n, e in read_shards(checkpoint).items()}
    settings = STDiTConfig(**shared["config"]["model"])
    plain, adapted, merged = (
        build_with_weights(lambda: STDiT3(settings), base_weights(w), "") for w in (weights, weights, shared["model"])
    )
    add_lora(adapted, adapted.blocks(), 2, weights)
    inputs = (torch.randn(1, 12, 2, 2, 2), torch.ones(1), torch.randn(1, 3, 64), None, torch.ones(1), (16, 16))
    want = adapted(*inputs).detach()
    assert error(merged(*inputs), want) < 1e-5 < 1e-3 < error(plain(*inputs), want)
    assert "--init" in refused("train_dit.py", "--out", tmp_path / "none", "--lora-rank", 2)
    run(*flags, "--out", tmp_path / "run", "--steps", 5, "--size", 24)
    for ckpt, side in {"run": 24, "run/checkpoints/step-5": 24, "run/checkpoints/step-4": 16}.items():
        assert sampled(tmp_path, "--ckpt", tmp_path / ckpt, "--prompt", "a")[0].shape == (4, side, side, 3)


def test_a_real_t5(tmp_path):
    from transformers import AutoTokenizer, T5EncoderModel

    name, captions = "google/flan-t5-small", ["a red square", "", "the sea at dusk, seen from far above"]
    try:
        check_exists(name)
    except InputError:
        pytest.skip(f"needs a download of {name}")
    ours = T5Encoder(name, 300, normalize=False)
    ours.load("fp32")
    tokens = AutoTokenizer.from_pretrained(name)(captions, padding="max_length", max_length=300, return_tensors="pt")
    theirs = T5EncoderModel.from_pretrained(name)(tokens.input_ids, tokens.attention_mask)[0].detach()
    for features, want, mask in zip(ours(captions), theirs, tokens.attention_mask, strict=True):
        assert error(features, want[mask.bool()]) < 1e-4

    ours.network.save_pretrained(tmp_path / "t5")
    data = gif_folder(tmp_path / "data", clips=3, frames=4)  # one window each, with a cache or without
    (data / "clip0x.txt").write_text("very " * 400)
    flags = ["train_dit.py", "--preset", "tiny", "--data", data, *SMALL, "--steps", 2]
    assert "vocabulary" in refused(*flags, "--out", tmp_path / "none", "--text-encoder", tmp_path / "t5")
    ours.tokenizer.save_pretrained(tmp_path / "t5")
    assert "1 captions are longer than 300" in run(*flags, "--out", tmp_path / "a", "--text-encoder", name)
    run(*flags, "--out", tmp_path / "b", "--text-encoder", tmp_path / "t5", "--cache", tmp_path / "cache")
    assert logged(tmp_path / "a") == pytest.approx(logged(tmp_path / "b"), rel=1e-4)
    assert sampled(tmp_path, "--ckpt", tmp_path / "a/model.pt", "--prompt", "a card")[0].shape == (4, 16, 16, 3)
