"""The modelled peak memory of Wan 2.1 on one GPU in bf16, for 81 frames of 480x832. See memory.py."""

import contextlib
import gc
from dataclasses import asdict, replace
from unittest import mock

import torch

import sample
import train_dit
from data.loader import BatchSpec
from models.presets.dit import choose_objective, choose_text_encoder, read_dit
from models.presets.vae import autoencoder_from_checkpoint
from models.presets.wan_encoders import UMT5Encoder
from models.runtime.distributed import autocast, cast_frozen, moved_to
from models.runtime.pretrained import ExternalCheckpoint
from models.runtime.weights import build_with_weights
from models.text_to_video import Sampling, TextToVideo
from models.vae.wan import WanAutoencoder, WanVAEConfig
from models.wan import Wan, WanConfig
from tests.bench.memory import figures, simulated_script, training_state
from tests.bench.simulated_cuda import DEVICE, blank, on_host

SIZES = {"1.3B": WanConfig(), "14B": WanConfig(hidden_size=5120, ffn_dim=13824, num_heads=40, depth=40)}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
SHAPE = (81, 480, 832)


def released_checkpoint(config):
    ckpt = read_dit(ExternalCheckpoint(on_host(Wan, config).state_dict(), {}), "/wan")
    vae = on_host(WanAutoencoder, WanVAEConfig())
    ckpt["config"]["vae"] = {"kind": vae.kind, "settings": asdict(vae.config)}
    return ckpt | {"vae": vae.state_dict()}


@contextlib.contextmanager
def simulated_wan(script, flags, size):
    import transformers

    with simulated_script(script, flags) as (cuda, args, _):
        umt5 = on_host(transformers.UMT5EncoderModel, transformers.UMT5Config(**UMT5_XXL))
        files = ExternalCheckpoint(umt5.state_dict(), {})
        with (
            mock.patch("models.presets.wan_encoders.read_weights", return_value=files),
            mock.patch("models.presets.wan_encoders.find_part", return_value=None),
            mock.patch.object(UMT5Encoder, "token_ids", lambda *_: [0] * 512),
            mock.patch("models.presets.wan_encoders.build_with_weights", build_on_host),
            mock.patch("models.presets.dit.build_with_weights", build_on_host),
            mock.patch.object(torch.Tensor, "contiguous", keep_blank),
        ):
            yield cuda, args, released_checkpoint(SIZES[size])


def build_on_host(constructor, *args, **options):
    """The product builds on the meta device to allocate nothing, which here would count as the GPU."""
    return build_with_weights(lambda: on_host(constructor), *args, **options)


def keep_blank(tensor, contiguous=torch.Tensor.contiguous, **options):
    return contiguous(tensor, **options) if tensor.is_meta else tensor


def training(size, limit_gb, flags, cached=True):
    """The peaks of the phases of a run: filling the cache, a step and a preview."""
    with simulated_wan(train_dit, f"--init /wan {flags}", size) as (cuda, args, ckpt):
        args.device = DEVICE.type
        preset, config = train_dit.apply_preset(args, ckpt)
        vae = autoencoder_from_checkpoint(ckpt, None).requires_grad_(False)
        cast_frozen(vae, "bf16", DEVICE.type)
        text_encoder = choose_text_encoder(config, None)
        text_encoder.load("bf16")
        model = train_dit.build_model(args, SIZES[size], ckpt, None, preset["frozen"])
        pipeline = TextToVideo(model, vae, text_encoder, choose_objective(None, ckpt, preset))
        spec = BatchSpec([0], SHAPE, seed=0, step=1, positions=range(1), place=(0, 0))
        batch = {"order": spec, "text": ["x"], "fps": torch.ones(1)}
        peaks = {}

        @contextlib.contextmanager
        def phase(name):
            gc.collect()
            cuda.reset_peak()
            yield
            peaks[name] = figures(cuda, 1, limit_gb)

        if cached:
            with phase("cache"), torch.no_grad(), autocast(DEVICE, "bf16"), moved_to(vae, DEVICE):
                vae.encode(torch.empty(1, 3, *SHAPE, device=DEVICE), None)
                with moved_to(text_encoder, DEVICE):
                    text_encoder(["x"])
            batch |= {"moments": blank(1, *vae.moments_shape(*SHAPE)), "features": [blank(512, 4096)]}
            pipeline.text_encoder = mock.MagicMock(
                max_length=512, side_effect=lambda texts: batch["features"] * len(texts)
            )
        else:
            torch.nn.ModuleList([vae, text_encoder]).to(DEVICE)
            batch["video"] = blank(1, 3, *SHAPE, dtype=torch.uint8)
        model.to(DEVICE)
        _state = training_state([param for param in model.parameters() if param.requires_grad], ranks=1)
        with phase("step"):
            with autocast(DEVICE, "bf16"):
                loss = train_dit.bind_loss(args, pipeline, None, DEVICE)(model, batch).mean()
            loss.backward()
        with phase("preview"), autocast(DEVICE, "bf16"), moved_to(vae, DEVICE):
            pipeline.previews(["x"], 0, replace(Sampling.of(config["sampling"]), steps=3), batch_size=1)
        worst = max(peaks.values(), key=lambda row: row["tensors_gb"])
        return {f"{name}_gb": row["with_allowance_gb"] for name, row in peaks.items()} | worst


def sampling(size, limit_gb):
    with simulated_wan(sample, "--ckpt /wan --steps 3 --prompt x", size) as (cuda, args, ckpt):
        with mock.patch.multiple(sample, prepare_outputs=mock.MagicMock(), open_sample=mock.MagicMock()):
            sample.sample_dit(args, ckpt, DEVICE)
        return figures(cuda, ranks=1, limit_gb=limit_gb)


def memory(folder):
    rows = {
        "1.3B LoRA": training("1.3B", 14, "--lora-rank 32"),
        "14B LoRA": training("14B", 60, "--lora-rank 32"),
        "1.3B LoRA without a cache": training("1.3B", 32, "--lora-rank 32", cached=False),
        "1.3B all weights": training("1.3B", 48, ""),
        "1.3B sampling": sampling("1.3B", 16),
        "14B sampling": sampling("14B", 48),
    }
    over = [name for name, row in rows.items() if not row["fits"]]
    return {"method": "a model (not measured on a GPU)", "over_the_limit": over, "rows": rows}
