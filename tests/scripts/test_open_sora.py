"""Open-Sora's checkpoints and command lines, T5, frame masks, conditioning, IDDPM and LoRA."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from data.buckets import named_size
from data.formats.media import read_frames
from models.diffusion import (
    IDDPM,
    MASK_KINDS,
    GaussianDiffusion,
    conditioning_frames,
    parse_mask_ratios,
    sample_frame_masks,
    space_timesteps,
)
from models.lora import add_lora, base_weights
from models.runtime.checkpoint import read_checkpoint, read_model, read_shards
from models.runtime.console import InputError
from models.runtime.rng import BatchRNG
from models.runtime.weights import build_with_weights
from models.stdit import STDiT3, STDiTConfig
from models.text_to_video import (
    align_start,
    append_scores,
    clean_caption,
    parse_mask_strategy,
    paste_into,
    prompt_for_loop,
)
from tests.footage import gif_folder
from tests.launch import INPUTS, Job, logged, refuse, run
from tests.npu import with_npu
from tests.parity import load_dit, stdit, write_autoencoder, write_dit
from tests.reference import Case, error
from tests.scripts.test_contract import assert_same_run, on_call
from tests.scripts.test_vae import CASES, VIDEO, write_sharded

CASE = Case(CASES / "stdit-masked-odd.npz")
CPU = torch.device("cpu")
SMALL = ["--size", 16, "--frames", 4, "--batch-size", 2, "--log-every", 1, "--sample-every", 0, "--val-every", 0]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Flags that give a small model of the released layout its encoders."""
    folder = tmp_path_factory.mktemp("released")
    write_dit(CASE, folder / "dit", save_file, "model.safetensors")
    return [folder / "dit", "--vae", write_autoencoder(VIDEO, folder / "vae"), "--text-encoder", "words"]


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
    run("sample.py", "--ckpt", tmp_path / "run", "--prompt", "a card", "--steps", 1, "--out", tmp_path / "made")


def made(tmp_path, *flags, **options):
    out = tmp_path / f"made{len(list(tmp_path.glob('made*')))}"
    run("sample.py", "--out", out, "--format", "png", "--steps", 3, *flags, **options)
    return [read_frames(path).astype(int) for path in sorted(out.glob("0*"))]


def test_released_weights_get_their_prompt_handling_and_long_clips(released, tmp_path):
    flags = ["--ckpt", *released, "--size", 16, "--frames", 34, "--loop", 3, "--prompt", "|0|A Cat|2|a dog"]
    show = on_call("models.text_encoder.WordEncoder.forward", range(9), "print(args[1])")
    output = run("sample.py", *flags, "--steps", 1, "--out", tmp_path, "--format", "mp4", before=show)
    captions = [line for line in output.splitlines() if line.startswith("['")]
    assert captions == ["['a cat aesthetic score: 6.5.']"] * 2 + ["['a dog aesthetic score: 6.5.']"]
    assert read_frames(next(tmp_path.glob("0000*.mp4"))).shape == (34 + 17 + 17, 16, 16, 3)
    assert "multiple of 17" in refuse("sample.py", *flags, "--frames", 20, "--out", tmp_path)


def test_a_result_depends_on_seed_and_position_only(trained, tmp_path):
    image = json.dumps({"reference_path": str(INPUTS / "media/one_frame.gif")})
    flags = ["--ckpt", trained, "--prompt", "a red circle", f"one two three four {image}", "a red circle"]
    alone, together, ranks = (
        made(tmp_path, *flags),
        made(tmp_path, *flags, "--batch-size", 3),
        made(tmp_path, *flags, ranks=2),
    )
    assert np.abs(np.array(alone) - [together, ranks]).max() <= 1 and np.abs(alone[0] - alone[2]).max() > 20
    assert np.abs(made(tmp_path, *flags, "--negative-prompt", "a blue square")[0] - alone[0]).max() > 1
    on_npu = np.array(made(tmp_path, *flags, "--device", "npu", "--loop", 2, before=with_npu()))
    assert np.abs(on_npu[:, :4] - alone).max() <= 1


def test_given_frames_are_kept_and_loops_continue(trained, tmp_path):
    clip = gif_folder(tmp_path / "data", clips=1) / "clip0x.gif"
    flags = ["--ckpt", trained, "--prompt", "a card", "--reference-path", clip, "--mask-strategy"]
    [coded] = made(tmp_path, *flags, "0,0,0,0,6", "--frames", 6)  # through the autoencoder and nothing else
    [extended], [edited] = made(tmp_path, *flags, "0,0,-2,0,2"), made(tmp_path, *flags, "0,0,0,0,4,0.7")
    [free] = made(tmp_path, *flags[:4])
    assert np.abs(extended[:2] - coded[4:]).max() <= 1 and np.abs(extended[2] - coded[5]).mean() > 5
    assert 1 < np.abs(edited - coded[:4]).mean() < np.abs(free - coded[:4]).mean()
    [animated] = made(tmp_path, *flags[:4], "--image", clip, "--loop", 3)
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
    assert cause in refuse("sample.py", "--ckpt", trained, "--out", tmp_path, "--prompt", "a", *flags)


@pytest.mark.parametrize(
    "strategy, align, want",
    [
        ("0", 1, "a.............."),
        ("0;0,1,0,-1,1", 1, "a.............z"),
        ("0;0,1,0,-1,1", 5, "a.........z...."),
        ("0,0,-5,0,5", 5, "fghij.........."),
        ("0,0,8,12,99", 1, "............ij."),
    ],
)
def test_mask_strategies(strategy, align, want):
    references = [torch.tensor([ord(letter) for letter in text]).view(1, -1, 1, 1) for text in ("abcdefghij", "z")]
    z, edit = torch.full((1, 15, 1, 1), ord(".")), torch.ones(15)
    for paste in parse_mask_strategy(strategy, 2, 1):
        paste_into(z, edit, references[paste.reference], paste, align)
    assert "".join(map(chr, z.flatten().tolist())) == want and edit.tolist() == [letter == "." for letter in want]


def test_names_alignment_and_prompts():
    assert [align_start(start, 15, 5) for start in (2, 3, 8, 13)] == [0, 5, 10, 10] and align_start(8, 14, 5) == 5
    assert [named_size("240p", "9:16"), named_size("720P", "16:9")] == [(240, 426), (1280, 720)]
    assert [prompt_for_loop("|0|a|2|b", loop) for loop in range(4)] == ["a", "a", "b", "b"] and prompt_for_loop(
        "a|1|b", 1
    ) == "a|1|b"
    assert append_scores("a.", 6.5, 2, "pan") == "a. aesthetic score: 6.5. motion score: 2.0. camera motion: pan."
    assert clean_caption("A dog's well-kept garden, at 3.5 o'clock.") == "a dog's well-kept garden, at 3.5 o'clock."
    assert (
        clean_caption("<b>Sea</b> 海 @me https://a.org/b IMG_1.jpg (calm),blue a_b_c_d_e")
        == "sea calm , blue a b c d e"
    )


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


def test_mask_kinds():
    def patterns(kind, frames):
        rng = np.random.default_rng(0)
        return {"".join("x" if g else "." for g in conditioning_frames(kind, frames, rng)) for _ in range(300)}

    assert all("." in pattern for kind in MASK_KINDS for frames in range(1, 10) for pattern in patterns(kind, frames))
    assert patterns("quarter_head", 8) == {"x.......", "xx......"} and patterns("quarter_tail", 3) == {"..x"}
    assert patterns("quarter_head_tail", 8) == {"x......x", "xx....xx"} and patterns("image_head_tail", 3) == {"x.x"}
    assert patterns("image_random", 3) == {"x..", ".x.", "..x"} and patterns("interpolate", 4) == {"x.x.", ".x.x"}
    assert len(patterns("quarter_random", 8)) == 8 + 7 and len(patterns("random", 3)) == 7


def test_mask_probabilities():
    chances = parse_mask_ratios("mask_no=0.5, mask_image_head=0.3,intepolate=0.2")
    assert chances == parse_mask_ratios("interpolate=0.2,image_head=0.3")
    free = Counter(sample_frame_masks(chances, 4, BatchRNG(0, "", 0, range(4000), CPU)).sum(1).tolist())
    assert [free[count] / 4000 for count in (4, 3, 2)] == pytest.approx([0.5, 0.3, 0.2], abs=0.025)
    for text in ("head=0.1", "random=2", "random", "random=0.6,image_head=0.6", "mask_no=0.5"):
        with pytest.raises(InputError, match="--masks"):
            parse_mask_ratios(text)


def test_the_iddpm_sampler_finds_the_data_and_keeps_given_frames():
    """With the ideal network for data that is always 0.7."""
    process, masks = GaussianDiffusion(), []

    def predict(z, t, x_mask):
        masks.append(x_mask[0].tolist())
        c = process.at(t.long(), 5)
        output = torch.cat([(z - 0.7 * c.signal) / c.noise, torch.zeros_like(z)], dim=1)
        return output, output

    z, edit = torch.randn(1, 4, 3, 2, 2), torch.tensor([[0, 0.5, 1]])
    out = IDDPM().sample(predict, z, (3, 16, 16), 10, 7.0, edit, BatchRNG(0, "", 0, [0], CPU))
    assert torch.equal(out[:, :, 0], z[:, :, 0]) and (out[:, :, 1:] - 0.7).abs().max() < 1e-3
    assert masks == [[False, False, True]] * 5 + [[False, True, True]] * 5
    assert (
        space_timesteps("ddim50", 1000)[-1] == 980
        and space_timesteps("21", 1000) != np.linspace(0, 999, 21).round().tolist()
    )


def test_iddpm_with_masks_trains_and_samples(clips, trained, tmp_path):
    flags = [
        "--data",
        clips,
        *SMALL,
        "--objective",
        "iddpm",
        "--masks",
        "image_head_tail=0.5,random=0.5",
        "--frames",
        2,
    ]
    run("train_dit.py", *flags, "--out", tmp_path / "run", "--steps", 3, "--device", "npu", before=with_npu())
    assert np.isfinite(logged(tmp_path / "run")).all()
    assert made(tmp_path, "--ckpt", tmp_path / "run", "--image", clips / "clip9x.png")[0].shape == (2, 16, 16, 3)
    assert "variance" in refuse("train_dit.py", *flags, "--out", tmp_path / "b", "--init", trained)
    assert "objective.kind" in refuse("train_dit.py", *flags, "--out", tmp_path / "run", "--objective", "rflow")


@pytest.mark.slow
def test_lora(trained, clips, tmp_path):
    base = shutil.copy(trained / "model.pt", tmp_path)
    flags = ["train_dit.py", "--data", clips, *SMALL, "--init", base, "--lora-rank", 2, "--warmup-steps", 0]
    run(*flags, "--out", tmp_path / "whole", "--steps", 4, ranks=2)
    run(*flags, "--out", tmp_path / "run", "--steps", 2, ranks=2)
    Path(base).unlink()
    run(*flags, "--out", tmp_path / "run", "--steps", 4, ranks=2)
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    checkpoint, shared = tmp_path / "run/checkpoints/step-4", read_model(tmp_path / "run")
    assert sorted(path.name for path in checkpoint.iterdir()) == ["shard-0.pt", "shard-1.pt", "state.json"]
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
    assert "--init" in refuse("train_dit.py", "--out", tmp_path / "none", "--lora-rank", 2)
    run(*flags, "--out", tmp_path / "run", "--steps", 5, "--size", 24)
    assert read_model(tmp_path / "run")["config"]["sampling"]["size"] == (24, 24)


@pytest.mark.slow
def test_a_real_t5(tmp_path):
    from transformers import AutoTokenizer, T5EncoderModel

    from models.text_encoder import T5Encoder

    name, captions = "google/flan-t5-small", ["a red square", "", "the sea at dusk, seen from far above"]
    ours = T5Encoder(name, 300, normalize=False)
    ours.load("fp32")
    tokens = AutoTokenizer.from_pretrained(name)(captions, padding="max_length", max_length=300, return_tensors="pt")
    theirs = T5EncoderModel.from_pretrained(name)(tokens.input_ids, tokens.attention_mask)[0].detach()
    for features, want, mask in zip(ours(captions), theirs, tokens.attention_mask, strict=True):
        assert error(features, want[mask.bool()]) < 1e-4

    ours.network.save_pretrained(tmp_path / "t5")
    data = gif_folder(tmp_path / "data", clips=3, frames=4)  # one window each, with a cache or without
    (data / "clip0x.txt").write_text("very " * 400)
    flags = ["train_dit.py", "--data", data, *SMALL, "--steps", 2]
    assert "vocabulary" in refuse(*flags, "--out", tmp_path / "a", "--text-encoder", tmp_path / "t5")
    ours.tokenizer.save_pretrained(tmp_path / "t5")
    assert "1 captions are longer than 300" in run(*flags, "--out", tmp_path / "a", "--text-encoder", name)
    run(*flags, "--out", tmp_path / "b", "--text-encoder", tmp_path / "t5", "--cache", tmp_path / "cache")
    assert logged(tmp_path / "a") == pytest.approx(logged(tmp_path / "b"), rel=1e-4)
    assert made(tmp_path, "--ckpt", tmp_path / "a/model.pt", "--prompt", "a card")[0].shape == (4, 16, 16, 3)


@pytest.mark.long
def test_the_released_sizes_sample_in_12_gb(tmp_path):
    for name, case in {"dit": "stdit-full", "vae": "video_vae-opensora12-full"}.items():
        (tmp_path / name).mkdir()
        shapes, fixed = Case(CASES / f"{case}.npz").meta["shapes"], Case(CASES / f"{case}.npz").fixed
        weights = {key: torch.randn(shape) / np.sqrt(np.prod(shape[1:])) / 4 for key, shape in shapes.items()}
        save_file(weights | fixed, tmp_path / name / "model.safetensors")
    del weights
    peak = on_call("torch.distributed.destroy_process_group", [1], "print(open('/proc/self/status').read())")
    flags = ["--text-encoder", "words", "--prompt", "a cat", "--size", 64, "--frames", 17, "--steps", 2]
    job = Job(
        "sample.py", "--ckpt", tmp_path / "dit", "--vae", tmp_path / "vae", *flags, "--out", tmp_path, before=peak
    )
    assert job.wait(900) == 0, job.output
    gigabytes = int(job.output.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    print(f"peak memory {gigabytes:.1f} GB")
    assert gigabytes < 12 and read_frames(tmp_path / "0000-a-cat.gif").shape == (17, 64, 64, 3)
    for name in ("dit", "vae"):
        shutil.rmtree(tmp_path / name)
