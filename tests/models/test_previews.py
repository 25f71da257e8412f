"""The previews of the text-to-video pipeline."""

import pytest

from models.diffusion import make_objective
from models.presets.dit import build_dit, choose_text_encoder
from models.presets.vae import autoencoder_from_checkpoint
from models.runtime.checkpoint import read_model
from models.stdit import STDiTConfig
from models.text_to_video import Sampling, TextToVideo

CAPTIONS = ["|0|a|2|b|1|c", "|0|a|2|b", 'a cat {"reference_path": "absent.png"}', 'a dog {"mask_strategy"']


@pytest.mark.parametrize(
    "prompts, options, encoded", [(CAPTIONS, {}, CAPTIONS), (["|0|a|2|b"], {"loop_syntax": True}, ["a"])]
)
def test_a_caption_is_only_text(trained, prompts, options, encoded):
    ckpt, seen = read_model(trained), []
    config = ckpt["config"]
    text_encoder = choose_text_encoder(config, None)
    text_encoder.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    model = build_dit(STDiTConfig(**config["model"]), ckpt, trained).eval()
    vae = autoencoder_from_checkpoint(ckpt, None)
    pipeline = TextToVideo(model, vae, text_encoder, make_objective(**config["objective"]))
    clips = pipeline.previews(prompts, 0, Sampling.of(config["sampling"] | {"steps": 1}), 3, **options)
    assert len(clips) == len(prompts) and seen == encoded
