"""The speed and memory of XL/2 and Wan 1.3B, from bench_buckets.py with random weights and made-up batches."""

import math
from dataclasses import replace

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from models.kept_attention import is_long_attention
from models.layers import tune_blocks
from models.runtime.distributed import autocast
from models.stdit import STDiT3, STDiTConfig
from models.vae.kl import KLAutoencoder, KLConfig
from models.vae.video import TemporalConfig, VideoAutoencoder, VideoConfig
from models.vae.wan import WanAutoencoder, WanVAEConfig
from models.wan import Wan, WanConfig
from tests.bench.measure import seconds
from tests.gpu.context import record
from tests.reference import error

TOY_DIT = STDiTConfig(hidden_size=32, depth=1, num_heads=2, caption_channels=16)
TOY_KL = KLConfig(widths=(32, 32, 64, 64), res_blocks=1)
TOY_VIDEO = VideoConfig(TOY_KL, TemporalConfig(filters=32, num_res_blocks=1))
CAPTION_TOKENS = 120
# (resolution, frames, batch size) from configs/opensora-v1-2/train/stage3.py. They have the most tokens
# among stills and among clips, the largest batch, and the largest image.
HEAVIEST = [("1024", 1, 36), ("1024", 51, 2), ("144p", 1, 475), ("2048", 1, 5)]
TOY_HEAVIEST = [("16x16", 1, 3), ("16x16", 17, 2)]


def write_random(context, name, build):
    """A file of random weights. The device draws them, for a CPU would take most of a check's time."""
    with torch.device(context.device):
        network = build()
    for parameter in network.parameters():
        if parameter.dim() > 1 and not parameter.any():  # a GPU multiplies zeros faster than real weights
            nn.init.normal_(parameter, std=0.02)
    path = context.folder / name
    torch.save({key: value.bfloat16().cpu() for key, value in network.state_dict().items()}, path)
    return path


def search(context, config, build_vae, buckets, *flags):
    """Try each (resolution, frames, batch size). Below a batch that does not fit, the search finds one that does."""
    models = ["--preset", "xl", "--text-encoder", "words"]
    models += ["--init", write_random(context, "dit.pt", lambda: STDiT3(config))]
    models += ["--vae", write_random(context, "vae.pt", build_vae)]
    torch.cuda.empty_cache()  # the script is another process, and needs the memory
    table = {}
    for resolution, frames, batch_size in buckets:
        table.setdefault(resolution, {})[frames] = [1, [batch_size, batch_size + 1]]
    return context.search(table, *models, *flags)


def matmul_rate(context):
    """FLOP/s on a large product in bf16."""
    side = 256 if context.toy else 8192
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=context.device)

    def ten_products():
        for _ in range(10):
            torch.mm(matrix, matrix)
        torch.get_device_module(context.device).synchronize()

    return 10 * 2 * side**3 / seconds(ten_products, repeats=5)[0]


def time_steps(context, config, flags):
    """Time steps on the ready latents of 16x256x256 clips. Returns the trial, and the number of graphs."""
    bucket = ("32x32", 2, 2) if context.toy else ("256x256", 16, 8)
    timing = ["--cache", "--caption-tokens", CAPTION_TOKENS, "--warmup-steps", 2, "--active-steps", 5]
    # With --cache the autoencoder gives only the latents' shape, so a small one serves.
    graphs = search(context, config, lambda: KLAutoencoder(TOY_KL), [bucket], *timing, *flags)["graphs"]
    record(graphs=graphs)
    assert (graphs > 0) == ("--compile" in flags), "nothing was compiled"
    return max((trial for trial in context.trials() if "seconds" in trial), key=lambda trial: trial["batch_size"])


def blocks(context):
    """One pair of XL/2's blocks compiles. This also fills torch's cache, which shortens xl-compiled."""
    time_steps(context, TOY_DIT if context.toy else replace(STDiTConfig(), depth=1), ["--compile"])


def speed(context, flags=()):
    config = TOY_DIT if context.toy else STDiTConfig()
    trial = time_steps(context, config, flags)
    frames, height, width = trial["shape"]
    latents = (frames, height // 8, width // 8)
    clips_per_second = trial["batch_size"] / trial["seconds"]
    record(batch_size=trial["batch_size"], peak_gb=trial["peak_bytes"] / 1e9)
    record(tokens_per_second=round(clips_per_second * math.prod(config.tokens(latents))))
    rate = matmul_rate(context)
    flops = 3 * config.flops(latents, CAPTION_TOKENS)  # recomputed activations do not count
    record(matmul_tflops=rate / 1e12, share_of_matmul=clips_per_second * flops / rate)


def buckets(context):
    """Open-Sora's heaviest buckets fit at their batch sizes, with its video VAE and the longest captions."""
    config, vae_config, wanted = STDiTConfig(), VideoConfig(), HEAVIEST
    if context.toy:
        config, vae_config, wanted = TOY_DIT, TOY_VIDEO, TOY_HEAVIEST
    flags = [
        "--caption-tokens",
        config.model_max_length,
        "--memory-margin",
        0,
        "--warmup-steps",
        0,
        "--active-steps",
        1,
    ]
    search(context, config, lambda: VideoAutoencoder(vae_config), wanted, *flags)

    trials = {"x".join(map(str, (trial["batch_size"], *trial["shape"]))): trial for trial in context.trials()}
    peaks = {name: trial["peak_bytes"] / 1e9 for name, trial in trials.items() if "peak_bytes" in trial}
    record(**{f"peak_gb_{name}": peak for name, peak in peaks.items()})
    too_large = [name for name in trials if name not in peaks]
    assert not too_large, f"out of memory at {', '.join(too_large)}"
    assert len(peaks) == len(wanted), "a bucket was not tried"


def wan_steps(context, config, variants):
    """For each list of flags, the trial of a LoRA step on ready latents of 81 frames of 480x832."""
    config = WanConfig(hidden_size=128, num_heads=1, depth=1, ffn_dim=32) if context.toy else config
    bucket = {"32x32": {5: [1, [1, 2]]}} if context.toy else {"480x832": {81: [1, [1, 2]]}}
    flags = ["--init", write_random(context, "wan.pt", lambda: Wan(config)), "--text-encoder", "words"]
    flags += ["--vae", write_random(context, "vae.pt", lambda: WanAutoencoder(WanVAEConfig(widths=(8,) * 4)))]
    torch.cuda.empty_cache()
    for more in variants:
        context.search(bucket, *flags, *more, "--lora-rank", 32, "--cache", "--warmup-steps", 1, "--active-steps", 2)
    return context.trials()


def kept_attention(context):
    """Each fused kernel runs once in a checkpointed block, and gives the gradients of running twice."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    config = WanConfig(hidden_size=128, num_heads=1, depth=1, ffn_dim=32, caption_channels=8)
    device = torch.device(context.device)
    for backend in backends[:1] if context.toy else backends:
        gradients = []
        for keep in (False, True):
            torch.manual_seed(0)
            model = Wan(config).to(device)
            nn.init.normal_(model.head.head.weight)
            tune_blocks(model.blocks(), grad_checkpoint=True, compile=False, dynamic=None, keep_attention=keep)
            inputs = (torch.randn(shape, device=device) for shape in ((1, 16, 1, 64, 64), (1,), (1, 5, 8)))
            with sdpa_kernel([backend, SDPBackend.MATH]), Kernels() as kernels:
                with autocast(device, "bf16"):
                    loss = model(*inputs).square().mean()
                gradients.append(torch.autograd.grad(loss, model.blocks()[0].self_attn.q.weight)[0].cpu())
            assert kernels.calls == (1 if keep else 2), f"{backend.name} ran {kernels.calls} times"
        record(**{backend.name.lower(): (difference := error(*gradients))})
        assert difference < 0.01, f"{backend.name} gives other gradients"


class Kernels(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += is_long_attention(op, args) and "backward" not in op.__name__
        return op(*args, **kwargs or {})


def wan_lora(context):
    """A step of Wan 1.3B stays within the modelled 14 GB."""
    [trial] = wan_steps(context, WanConfig(), [[]])
    record(seconds=trial["seconds"], peak_gb=trial["peak_bytes"] / 1e9)
    assert trial["peak_bytes"] < 14e9, "it needs more than 14 GB"


def wan_offload(context):
    """A step on 8 of the 40 blocks of Wan 14B, without and then with --offload."""
    large = WanConfig(hidden_size=5120, ffn_dim=13824, num_heads=40, depth=8)
    plain, offloaded = wan_steps(context, large, [[], ["--offload"]])
    record(seconds=offloaded["seconds"], slowdown=offloaded["seconds"] / plain["seconds"])
    record(peak_gb=offloaded["peak_bytes"] / 1e9, plain_peak_gb=plain["peak_bytes"] / 1e9)
    saved = plain["peak_bytes"] - offloaded["peak_bytes"]
    assert context.toy or saved > 6.5e9, "7 blocks and their inputs, of 1 GB each, should have left the device"
    assert offloaded["peak_bytes"] < 11e9, "it needs more than the modelled 11 GB"
