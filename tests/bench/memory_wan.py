"""The modelled peak memory of Wan on one GPU in bf16, by default for 81 frames of 480x832. See memory.py."""

import contextlib
import gc
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from data.cache import Cache, CachedTextEncoder, latent_entries
from data.cli.memory import expected_gb
from data.cli.sources import cache_prompts
from data.sampler import BatchSpec
from models.conditioning import Paste
from models.dit_config import DiTConfig
from models.presets.wan_encoders import UMT5Encoder
from models.runtime.distributed import autocast, freeze, moved_to
from models.runtime.pretrained import ExternalCheckpoint
from models.vae.wan import WanAutoencoder, WanVAEConfig
from models.vae.wan22 import Wan22Autoencoder, Wan22VAEConfig
from models.wan import Wan, WanConfig
from tests.bench.memory import (
    build_on_host,
    figures,
    forward_and_backward,
    released_checkpoint,
    sample_one,
    simulated_gpu,
    training_pipeline,
    training_state,
)
from tests.bench.simulated_cuda import DEVICE, blank, on_host

LARGE = WanConfig(hidden_size=5120, ffn_dim=13824, num_heads=40, depth=40)
SIZES = {
    "1.3B": WanConfig(),
    "5B": WanConfig(in_channels=48, hidden_size=3072, ffn_dim=14336, num_heads=24, frame_timesteps=True),
    "14B": LARGE,
    "A14B": LARGE,
    "I2V-A14B": replace(LARGE, image_channels=20),
}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
SHAPE = (81, 480, 832)


def released_wan(name, expert="high"):
    """An expert's source is "Wan-AI/" and its name here, by which `simulated_wan` reads the other one."""
    vae = on_host(Wan22Autoencoder, Wan22VAEConfig()) if name == "5B" else on_host(WanAutoencoder, WanVAEConfig())
    start = released_checkpoint("/wan", on_host(Wan, SIZES[name]), vae, expert if "A14B" in name else None)
    if "A14B" in name:
        start["config"]["expert"]["source"] = f"Wan-AI/{name}"
    return start


@contextlib.contextmanager
def simulated_wan():
    import transformers

    with simulated_gpu() as cuda:
        umt5 = on_host(transformers.UMT5EncoderModel, transformers.UMT5Config(**UMT5_XXL))
        files = ExternalCheckpoint(umt5.state_dict(), {})
        with (
            mock.patch("models.presets.wan_encoders.read_weights", return_value=files),
            mock.patch("models.presets.wan_encoders.find_part", return_value=None),
            mock.patch.object(UMT5Encoder, "token_ids", lambda *_: [0] * 512),
            mock.patch("models.presets.wan_encoders.build_with_weights", build_on_host),
            mock.patch("models.experts.build_with_weights", build_on_host),
            mock.patch("models.presets.dit.read_dit", lambda name, expert: released_wan(name[7:], expert)),
            mock.patch.object(torch.Tensor, "contiguous", keep_blank),
            mock.patch.multiple(
                "data.cache", write_entry=mock.DEFAULT, check_finite=mock.DEFAULT
            ),  # blanks have no values
        ):
            yield cuda


def keep_blank(tensor, contiguous=torch.Tensor.contiguous, **options):
    return contiguous(tensor, **options) if tensor.is_meta else tensor


def first_frame(config, size):
    return [([torch.empty(1, 3, 1, *size, device=DEVICE)], [Paste()])] if config.frame_masks else None


def training(name, limit_gb, lora_rank=32, cached=True, offload=False, shape=SHAPE, keep_attention=None):
    """The peaks of the phases of a run: filling the cache, a step and a preview."""
    with simulated_wan() as cuda:
        pipe, args = training_pipeline(released_wan(name), lora_rank, offload, keep_attention=keep_attention)
        vae, text_encoder = pipe.vae, pipe.text_encoder
        spec = BatchSpec([0], shape, seed=0, step=1, positions=range(1), place=(0, 0))
        batch = {"spec": spec, "text": ["x"], "fps": torch.ones(1)}
        peaks = {}

        @contextlib.contextmanager
        def phase(name):
            gc.collect()
            cuda.reset_peak()
            yield
            peaks[name] = figures(cuda, 1, limit_gb)

        if cached:
            with phase("cache"), torch.no_grad(), autocast(DEVICE, "bf16"):
                freeze(vae, vae.working_precision("bf16"), DEVICE)
                samples = [(Path("entry"), {"video": blank(3, *shape, dtype=torch.uint8)})]
                [entry] = latent_entries(vae, samples, DEVICE, pipe.config.takes_image)
                entry = {key: value.cpu()[None] for key, value in entry.items()}
                vae.cpu()
                pipe.text_encoder = CachedTextEncoder(text_encoder, Cache(Path("/wan"), None, "", "", "bf16"), DEVICE)
                cache_prompts(pipe, ["x"], loop_syntax=False)
            batch |= entry | {"features": [blank(512, 4096)]}
        else:
            batch["video"] = blank(1, 3, *shape, dtype=torch.uint8)
        pipe.to(DEVICE, "bf16", encoders=not cached, offload=offload)
        _state = training_state([param for param in pipe.model.parameters() if param.requires_grad], ranks=1)
        with phase("step"):
            forward_and_backward(pipe, batch, args)
        sampling = pipe.config.sampling_with({"steps": 3, "frames": shape[0], "size": shape[1:]})
        # A meta tensor reads as 0, so an expert's preview runs the other network, beside the trained one's state.
        with phase("preview"), autocast(DEVICE, "bf16"), moved_to(vae, DEVICE):
            list(pipe.generate(["x"], range(1), 0, sampling, first_frame(pipe.config, shape[1:])))
        worst = max(peaks.values(), key=lambda row: row["tensors_gb"])
        estimate = expected_gb(pipe.config, replace(args, cache=Path("cache") if cached else None), shape, 1, offload)
        phases = {f"{name}_gb": row["with_allowance_gb"] for name, row in peaks.items()}
        return phases | worst | {"dry_run_gb": round(estimate, 1)}


def sharded_training(name, limit_gb, ranks=8):
    """All weights under --shard, with a cache. FSDP needs a real device, so its shards and buffers count by size.

    One gathered block stands for each in turn, and rank 0's preview is that of all blocks.
    """
    with simulated_wan() as cuda:
        pipe, args = training_pipeline(released_wan(name), lora_rank=0, shard=True)
        model, block = pipe.model, pipe.model.blocks[0]
        total, in_block = (sum(param.numel() for param in part.parameters()) for part in (model, block))
        model.blocks = type(model.blocks)([block.bfloat16()] * len(model.blocks))
        pipe.text_encoder = lambda captions: [blank(512, 4096)] * len(captions)
        pipe.text_encoder.max_length, pipe.text_encoder.parameters, pipe.text_encoder.to = 512, list, id
        model.to(DEVICE)
        _state = torch.empty(5, total // ranks, device=DEVICE)  # weights, gradients, two moments and the EMA
        # In bf16, the block ahead and the buffer of its all-gather. In float32, two buffers of reduce-scatter.
        _buffers = torch.empty(2 + 2 + 4 + 4, in_block, dtype=torch.uint8, device=DEVICE)
        spec = BatchSpec([0], SHAPE, seed=0, step=1, positions=range(1), place=(0, 0))
        moments = blank(1, *pipe.vae.moments_shape(*SHAPE))
        batch = {"spec": spec, "text": ["x"], "fps": torch.ones(1), "moments": moments, "features": [blank(512, 4096)]}
        forward_and_backward(pipe, batch, args)
        step = figures(cuda, ranks, limit_gb)
        cuda.reset_peak()
        with autocast(DEVICE, "bf16"), moved_to(pipe.vae, DEVICE):
            list(pipe.generate(["x"], range(1), 0, pipe.config.sampling_with({"steps": 3})))
        preview_gb = figures(cuda, ranks, limit_gb)["with_allowance_gb"]
        estimate = expected_gb(pipe.config, replace(args, cache=Path("cache"), shard=True), SHAPE, 1, False, ranks)
        return step | {"preview_gb": preview_gb, "dry_run_gb": round(estimate, 1)}


def sampling(name, limit_gb, offload=False):
    with simulated_wan() as cuda:
        start = released_wan(name)
        config = DiTConfig.of(start["config"])
        sample_one(start, "x", offload, first_frame(config, config.sampling.size), steps=3)
        return figures(cuda, ranks=1, limit_gb=limit_gb)


def memory(folder):
    native = (121, 704, 1280)
    rows = {
        "1.3B LoRA": training("1.3B", 16),
        "1.3B LoRA, attention not kept": training("1.3B", 14, keep_attention=False),
        "1.3B LoRA without a cache": training("1.3B", 32, cached=False),
        "1.3B all weights": training("1.3B", 48, lora_rank=0),
        "5B LoRA, 49 frames": training("5B", 18, shape=(49, 480, 832)),
        "5B LoRA, 49 frames, attention not kept": training("5B", 17, shape=(49, 480, 832), keep_attention=False),
        "5B LoRA, 121 frames of 704x1280": training("5B", 32, shape=native),
        "5B LoRA, 121 frames of 704x1280, offloaded": training("5B", 24, shape=native, offload=True),
        "14B LoRA": training("14B", 80),
        "14B LoRA, attention not kept": training("14B", 60, keep_attention=False),
        "14B LoRA, offloaded": training("14B", 18, offload=True),
        "14B all weights, sharded over 8 ranks": sharded_training("14B", 80),
        "A14B LoRA": training("A14B", 80),
        "A14B LoRA, offloaded": training("A14B", 18, offload=True),
        "I2V-A14B LoRA, offloaded": training("I2V-A14B", 18, offload=True),
        "1.3B sampling": sampling("1.3B", 16),
        "5B sampling": sampling("5B", 32),
        "5B sampling, offloaded": sampling("5B", 24, offload=True),
        "14B sampling": sampling("14B", 48),
        "I2V-A14B sampling": sampling("I2V-A14B", 48),
        "I2V-A14B sampling, offloaded": sampling("I2V-A14B", 18, offload=True),
    }
    over = [name for name, row in rows.items() if not row["fits"]]
    return {"method": "a model (not measured on a GPU)", "over_the_limit": over, "rows": rows}
