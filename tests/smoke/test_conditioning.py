"""What steers a text-to-video model: mask strategies, prompts, training masks, and the settings that it stores."""

from collections import Counter

import numpy as np
import pytest
import torch

from data.resolutions import named_size
from models.conditioning import align_start, parse_mask_strategy, paste_into
from models.dit_config import DiTConfig
from models.frame_masks import MASK_KINDS, conditioning_frames, parse_mask_ratios, sample_frame_masks
from models.presets.dit import choose_preset
from models.prompts import append_scores, clean_caption, prompt_for_loop
from models.runtime.console import InputError
from models.runtime.rng import BatchRNG
from models.vae.pixel import PixelConfig, fit_pixels

CPU = torch.device("cpu")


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


def new_config(preset, flags, assignments):
    return DiTConfig.merged(choose_preset(preset, None, uses_lora=False)["config"], None, flags, assignments)


@pytest.mark.parametrize(
    "objective, assignments, steps", [("rflow", {}, 20), ("iddpm", {}, 100), ("iddpm", {"sampling.steps": "7"}, 7)]
)
def test_the_objective_brings_its_sampling_steps_unless_they_are_set(objective, assignments, steps):
    assert new_config("tiny", {"objective": objective}, assignments).sampling.steps == steps


@pytest.mark.parametrize(
    "side, assignments, patch, pool, shift",
    [(64, {}, 16, 4, 9.3), (64, {"model.patch_size": "1,8,8"}, 8, 2, 3.3), (256, {"rflow.shift": "2"}, 32, 8, 2)],
)
def test_the_pixel_presets_size_rule(side, assignments, patch, pool, shift):
    pixels = fit_pixels(PixelConfig(), [torch.rand(1, 3, 2, 4, 4)])
    config = new_config("pixel", {}, assignments).fitted_to_size(pixels, side)
    assert (config.model.patch_size, config.model.input_pool, config.rflow.shift) == ((1, patch, patch), pool, shift)
    assert config.fitted_to_size(pixels, 16) == config
