"""Made-up Wan models in each file layout. diffusers builds them, and is the independent check of ours."""

import json
import re
import shutil
import string

import numpy as np
import torch
from safetensors.torch import save_file

from models.presets.wan import NEGATIVE_PROMPT, original_key
from models.presets.wan_encoders import TEXT_ENCODER_FILE, TOKENIZER, read_wan_vae
from models.runtime.pretrained import ExternalCheckpoint
from models.runtime.rng import BatchRNG
from tests.calls import sampled

PROMPT = "A  cafÃ© &amp;amp; a Cat"  # it needs each step of Wan's cleaning


def randomize(module, seed):
    """No weight is left at 0 or 1, where a mistake could hide."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        is_matrix = parameter.squeeze().dim() > 1
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = noise / parameter[0].numel() ** 0.5 if is_matrix else parameter.data.round() + noise / 5
    return module.eval()


def transformer(heads=3, head_width=10, ffn=44, depth=2, text=24, channels=16, freq=32, inputs=None, seed=1):
    import diffusers

    sizes = dict(num_attention_heads=heads, attention_head_dim=head_width, ffn_dim=ffn, num_layers=depth)
    sizes |= dict(text_dim=text, in_channels=inputs or channels, out_channels=channels, freq_dim=freq)
    return randomize(diffusers.WanTransformer3DModel(**sizes), seed)


def autoencoder(**settings):
    import diffusers

    return randomize(diffusers.AutoencoderKLWan(**{"base_dim": 4} | settings), seed=2)


def tokenizer():
    """One token for each character, and an end token."""
    import tokenizers
    import transformers

    vocabulary = {token: index for index, token in enumerate(["<pad>", "</s>", "<unk>", *string.printable])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    core.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def pipeline(**vae_settings):
    import diffusers
    import transformers

    config = transformers.UMT5Config(vocab_size=103, d_model=24, d_kv=5, d_ff=20, num_layers=2, num_heads=3)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    built = diffusers.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=randomize(transformers.UMT5EncoderModel(config), seed=3),
        vae=autoencoder(**vae_settings),
        scheduler=scheduler,
        transformer=transformer(),
    )
    built.set_progress_bar_config(disable=True)
    return built


def original_transformer(theirs):
    """diffusers' own converter must take these keys back to its names, or our renaming is wrong."""
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    weights = {original_key(key): value for key, value in theirs.state_dict().items()}
    torch.testing.assert_close(convert_wan_transformer_to_diffusers(dict(weights)), dict(theirs.state_dict()))
    return weights


def original_autoencoder(theirs):
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    _, weights = read_wan_vae(ExternalCheckpoint(theirs.state_dict(), {}), "vae")
    torch.testing.assert_close(convert_wan_vae_to_diffusers(dict(weights)), dict(theirs.state_dict()))
    return weights


def original_text_encoder(theirs):
    layer_names = {
        "0.layer_norm": "norm1", "1.layer_norm": "norm2", "1.DenseReluDense.wi_0": "ffn.gate.0",
        "1.DenseReluDense.wi_1": "ffn.fc1", "1.DenseReluDense.wo": "ffn.fc2",
        "0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    } | {f"0.SelfAttention.{name}": f"attn.{name}" for name in "qkvo"}  # fmt: skip
    stored = theirs.state_dict()
    weights = {
        "token_embedding.weight": stored["shared.weight"],
        "norm.weight": stored["encoder.final_layer_norm.weight"],
    }
    for key, value in stored.items():
        if match := re.fullmatch(r"encoder\.block\.(\d+)\.layer\.(.*)\.weight", key):
            weights[f"blocks.{match[1]}.{layer_names[match[2]]}.weight"] = value
    return weights


def write_layouts(built, folder):
    """Returns each layout's flags: what --ckpt or --init takes, and then any that name the encoders."""
    built.save_pretrained(folder / "diffusers", max_shard_size="60KB")

    original = folder / "original"
    built.tokenizer.save_pretrained(original / TOKENIZER)
    weights = original_transformer(built.transformer)
    save_file(weights, original / "diffusion_pytorch_model.safetensors")
    (original / "config.json").write_text(json.dumps({"model_type": "t2v", "num_heads": 3, "text_len": 512}))
    torch.save(original_autoencoder(built.vae), original / "Wan2.1_VAE.pth")
    torch.save(original_text_encoder(built.text_encoder), original / TEXT_ENCODER_FILE)

    single = folder / "single"
    built.tokenizer.save_pretrained(single / "tokenizer")
    shutil.copy(original / "config.json", single)  # only because these heads are not 128 wide
    save_file({f"model.diffusion_model.{key}": value for key, value in weights.items()}, single / "wan.safetensors")
    save_file(original_autoencoder(built.vae), single / "vae.safetensors")
    text = {key: x for key, x in built.text_encoder.state_dict().items() if "embed_tokens" not in key}
    save_file(text | {"spiece_model": torch.zeros(9, dtype=torch.uint8)}, single / "umt5.safetensors")
    encoders = ["--vae", single / "vae.safetensors", "--text-encoder", single / "umt5.safetensors"]
    return {
        "diffusers": [folder / "diffusers"],
        "original": [original],
        "single": [single / "wan.safetensors", *encoders],
    }


def our_frames(folder, ckpt, *flags):
    [frames] = sampled(
        folder, "--ckpt", ckpt, "--prompt", PROMPT, "--size", "16x32", "--frames", 5, "--steps", 4, *flags
    )
    return frames


def their_frames(built, **options):
    noise = BatchRNG(0, "sample", 0, [0], torch.device("cpu")).normal(16, 2, 2, 4)
    options = {"negative_prompt": NEGATIVE_PROMPT, "latents": noise} | options
    return 255 * built(PROMPT, height=16, width=32, num_frames=5, num_inference_steps=4, **options).frames[0]


def assert_same_frames(ours, expected):
    assert np.abs(ours - expected).max() <= 1.01 and np.std(expected) > 20


def assert_diffusers_agrees(out, base, folder):
    built = pipeline()
    plain = their_frames(built)
    built.load_lora_weights(out, weight_name="lora.safetensors")
    expected = their_frames(built)
    assert np.abs(expected - plain).mean() > 1
    assert_same_frames(our_frames(folder, base, "--lora", out / "lora.safetensors"), expected)
    assert_same_frames(our_frames(folder, out), expected)
