"""Made-up Wan 2.2 models in each file layout, and diffusers' frames from them. See wan_files.py."""

import json

import torch
from PIL import Image
from safetensors.torch import save_file

from models.presets.wan import NEGATIVE_PROMPT
from models.presets.wan_encoders import TEXT_ENCODER_FILE, TOKENIZER, read_wan_vae
from models.runtime.pretrained import ExternalCheckpoint
from models.runtime.rng import BatchRNG
from models.vae.wan22 import Wan22VAEConfig
from tests import wan_files
from tests.calls import sampled
from tests.footage import card
from tests.wan_files import PROMPT, original_text_encoder, original_transformer

SIZE, FRAMES, STEPS = (32, 64), 9, 6
IMAGE = card(3, *SIZE)
# The released settings, which the product must bring by itself.
RELEASED = {
    "5b": dict(shift=5, guidance=dict(guidance_scale=5)),
    "t2v": dict(shift=12, boundary=0.875, guidance=dict(guidance_scale=4, guidance_scale_2=3)),
    "i2v": dict(shift=5, boundary=0.9, guidance=dict(guidance_scale=3.5)),
}
VAE_5B = dict(is_residual=True, patch_size=2, in_channels=12, out_channels=12, z_dim=48, scale_factor_spatial=16)


def autoencoder(**settings):
    statistics = dict(latents_mean=list(Wan22VAEConfig.mean), latents_std=list(Wan22VAEConfig.std))
    return wan_files.autoencoder(**VAE_5B | statistics | {"decoder_base_dim": 6} | settings)


def pipeline(model, image=False):
    import diffusers

    released = RELEASED[model]
    parts = wan_files.pipeline().components
    parts["scheduler"].register_to_config(flow_shift=released["shift"])
    if model == "5b":
        parts |= dict(vae=autoencoder(), transformer=wan_files.transformer(channels=48), expand_timesteps=True)
    else:
        high, low = (wan_files.transformer(inputs=36 if model == "i2v" else 16, seed=seed) for seed in (1, 5))
        parts |= dict(transformer=high, transformer_2=low, boundary_ratio=released["boundary"])
    built = (diffusers.WanImageToVideoPipeline if image or model == "i2v" else diffusers.WanPipeline)(**parts)
    built.set_progress_bar_config(disable=True)
    return built


def write_layouts(model, folder):
    """Returns each layout's flags, as in wan_files.py."""
    built = pipeline(model)
    networks = {"": built.transformer}
    if model != "5b":
        networks = {"high_noise": built.transformer, "low_noise": built.transformer_2}
        built.scheduler.register_to_config(flow_shift=3)  # as the released folders say, wrongly
    built.save_pretrained(folder / "diffusers")

    original, single = folder / "original", folder / "single"
    built.tokenizer.save_pretrained(original / TOKENIZER)
    built.tokenizer.save_pretrained(single / "tokenizer")
    for name, network in networks.items():
        own = original / f"{name}_model" if name else original
        own.mkdir(exist_ok=True)
        save_file(original_transformer(network), own / "diffusion_pytorch_model.safetensors")
        save_file(original_transformer(network), single / f"wan2.2_{name}_14B.safetensors")
        for place in (own, single):
            (place / "config.json").write_text(json.dumps({"num_heads": 3}))
    _, vae = read_wan_vae(ExternalCheckpoint(built.vae.state_dict(), {}), "vae")
    torch.save(vae, original / ("Wan2.2_VAE.pth" if model == "5b" else "Wan2.1_VAE.pth"))
    torch.save(original_text_encoder(built.text_encoder), original / TEXT_ENCODER_FILE)
    save_file(vae, single / "vae.safetensors")
    save_file(original_text_encoder(built.text_encoder), single / "umt5.safetensors")
    encoders = ["--vae", single / "vae.safetensors", "--text-encoder", single / "umt5.safetensors"]
    return {
        "diffusers": [folder / "diffusers"],
        "original": [original],
        "single": [min(single.glob("wan2.2*")), *encoders],
    }


def scaled_fp8(weights, form):
    """ComfyUI's file of these weights, its header, and the values that it stands for."""
    stored, values, layers = dict(weights), dict(weights), {}
    for key, weight in weights.items():
        if weight.dim() == 2 and key.endswith(".weight") and "embedding.weight" not in key:
            layer, scale = key.removesuffix(".weight"), weight.abs().max() / 448
            stored[key] = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            values[key] = stored[key].float() * scale
            names = ("scale_weight", "scale_input") if form == "old" else ("weight_scale", "input_scale")
            stored |= {f"{layer}.{names[0]}": scale, f"{layer}.{names[1]}": torch.tensor(7.0)}
            layers[layer] = {"format": "float8_e4m3fn"}
            if form == "tensors":
                text = json.dumps(layers[layer]).encode()
                stored[f"{layer}.comfy_quant"] = torch.tensor(list(text), dtype=torch.uint8)
            if form == "header":
                stored[key] = stored[key].view(torch.uint8)
    if form == "old":
        stored["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    return stored, {"_quantization_metadata": json.dumps({"layers": layers})} if form == "header" else {}, values


def our_frames(folder, ckpt, *flags, image=False):
    Image.fromarray(IMAGE).save(folder / "first.png")
    shape = ["--size", "32x64", "--frames", FRAMES, "--steps", STEPS]
    given = ["--image", folder / "first.png"] if image else []
    [frames] = sampled(folder, "--ckpt", ckpt, "--prompt", PROMPT, *shape, *given, *flags)
    return frames


def their_frames(built, model, image=IMAGE, loop=0, **options):
    latents = (48, 3, 2, 4) if model == "5b" else (16, 3, 4, 8)
    noise = BatchRNG(0, "sample", loop, [0], torch.device("cpu")).normal(*latents)
    given = {"image": Image.fromarray(image)} if "Image" in type(built).__name__ else {}
    options = dict(negative_prompt=NEGATIVE_PROMPT, latents=noise) | given | (options or RELEASED[model]["guidance"])
    shape = dict(height=SIZE[0], width=SIZE[1], num_frames=FRAMES, num_inference_steps=STEPS)
    return 255 * built(prompt=PROMPT, **shape, **options).frames[0]


def assert_diffusers_agrees(model, runs, base, folder):
    """`runs` has a LoRA run for each expert, or under None for the whole model."""
    built, image = pipeline(model, image=model == "5b"), model != "t2v"
    files = []
    for expert, out in runs.items():
        before = their_frames(built, model)
        files.append(out / (f"lora_{expert}_noise.safetensors" if expert else "lora.safetensors"))
        built.load_lora_weights(
            out, weight_name=files[-1].name, adapter_name=f"{expert}", load_into_transformer_2=expert == "low"
        )
        expected = their_frames(built, model)
        assert abs(expected - before).mean() > 0.5
        if len(files) == 1:
            wan_files.assert_same_frames(our_frames(folder, out, image=image), expected)
    wan_files.assert_same_frames(our_frames(folder, base, "--lora", *reversed(files), image=image), expected)
    return expected
