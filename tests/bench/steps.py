"""The cost of the models' steps on ready latents: in float32 on the CPU, and XL/2's on a GPU."""

import math
import os

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from models.conditioning import caption_layers, guided_predictor
from models.diffusion import RectifiedFlow
from models.gaussian import GaussianDiffusion
from models.layers import reuse_outputs, tune_blocks
from models.mar import MAR, MARConfig, token_indices
from models.pose_unet import PoseConfig, PoseDiffusion, PoseSampling, PoseUNet
from models.presets.mar import model_size
from models.runtime.distributed import (
    autocast,
    choose_device,
    freeze,
    keep_freed_memory,
    peak_memory_bytes,
    rendezvous,
    to_device,
)
from models.runtime.ema import EMA
from models.runtime.rng import BatchRNG
from models.stdit import STDiT3, STDiTConfig
from models.text_encoder import pad_features
from models.vae.kl import KLAutoencoder, KLConfig
from models.wan import Wan, WanConfig
from tests.bench.measure import in_a_new_process, matmul_gflops, saved_bytes, seconds, working_mb

CPU = torch.device("cpu")
DIT = STDiTConfig(hidden_size=384, depth=4, num_heads=6, caption_channels=512, model_max_length=120)


def training(model, loss):
    """A step around `loss(ddp)`, put together as in the trainers. The DiT's also clips and updates the EMA."""
    keep_freed_memory()
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(next(model.parameters()).device), **rendezvous())
    optimizer = ZeroRedundancyOptimizer(
        list(model.parameters()), torch.optim.AdamW, parameters_as_bucket_view=True, lr=1e-4, fused=True
    )
    ddp, ema = DistributedDataParallel(model, gradient_as_bucket_view=True), EMA(model, optimizer.optim, 0.99)
    whole = isinstance(model, STDiT3)

    def step():
        loss(ddp).backward()
        if whole:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        if whole:
            ema.update(1000)
        optimizer.zero_grad(set_to_none=False)

    return step


def cost(work):
    """Seconds differ between machines. Times the machine's matrix rate, they can be roughly compared."""
    [time], rate = seconds(work), matmul_gflops()
    return {"seconds": time, "matmul_gflops": rate, "cost": time * rate}


def training_cost(model, loss):
    return cost(training(model, loss)) | {"saved_bytes": saved_bytes(model, loss)}


def switched(model, loss, grad_checkpoint=False, compiled=False):
    dynamic = False if isinstance(model, PoseUNet) else None
    tune_blocks(model.blocks(), grad_checkpoint, compiled, dynamic, keep_attention=isinstance(model, STDiT3))
    return model, loss


def switches(workload):
    """A step with --grad-checkpoint and one with --compile, each over a plain one."""
    built = [workload(), switched(*workload(), grad_checkpoint=True), switched(*workload(), compiled=True)]
    times = seconds(*(training(*each) for each in built), repeats=5)
    saved = [saved_bytes(*each) for each in built]
    figures = {}
    for index, name in enumerate(("grad_checkpoint", "compile"), 1):
        figures |= {f"{name}_time": times[index] / times[0], f"{name}_saved": saved[index] / saved[0]}
    return figures


def dit_workload(config=DIT, batch=2, frames=8, side=32, lengths=(20, 60), device=CPU, precision="fp32"):
    model, flow = STDiT3(config).to(device), RectifiedFlow()
    x, fps = torch.randn(batch, 4, frames, side, side, device=device), torch.full((batch,), 24.0, device=device)
    features = [torch.randn(lengths[index % len(lengths)], config.caption_channels) for index in range(batch)]
    x_mask = (torch.arange(frames) >= torch.arange(1, batch + 1)[:, None] % 2 * (frames // 4)).to(device)

    def loss(ddp):
        rng = BatchRNG(0, "loss", 0, range(batch), device)
        t, noise, drop = flow.draw_times(rng, (27, 256, 256)), rng.normal(*x.shape[1:]), rng.uniform() < 0.1
        with autocast(device, precision):
            y, y_mask = (to_device(tensor, device) for tensor in pad_features(features))
            output = ddp(flow.add_noise(x, noise, t, x_mask), t, y, y_mask, fps, (256, 256), x_mask, drop)
        return flow.loss(output, x, noise, t, x_mask).mean()

    return model, loss


def long_dit_workload():
    """Checkpointed, on one clip of 4 frames with 1,600 tokens each, as at 480p."""
    return switched(*dit_workload(DIT, 1, 4, 80, (60,), precision="bf16"), grad_checkpoint=True)


def dit_sampling(precision, steps=3):
    """Guided Euler steps on one clip with a caption of 60 tokens, from ready text features to latents."""
    keep_freed_memory()
    model, rng = STDiT3(DIT), BatchRNG(0, "sample", 0, [0], CPU)
    freeze(model, precision, CPU)
    z, y, fps = torch.randn(1, 4, 8, 32, 32), torch.randn(1, 60, DIT.caption_channels), torch.tensor([24.0])

    def sample():
        with torch.no_grad(), autocast(CPU, precision), reuse_outputs(caption_layers(model)):
            predict = guided_predictor(model, y, None, fps, (256, 256))
            RectifiedFlow().sample(predict, z, (27, 256, 256), steps, 7.0, None, rng)

    return sample


def growth(folder):
    """A DiT step at ten times the batch, and at ten times the frames, over the step before."""
    sizes = [(1, 4), (10, 4), (1, 40)]
    small, batch, frames = seconds(*(training(*dit_workload(DIT, *size, 16, (60,))) for size in sizes), repeats=5)
    return {"batch_ratio": batch / small, "frames_ratio": frames / small}


def throughput(config, batch, frames, side, device):
    """Compiled and in bf16, beside the device's own rate on a product of matrices 7 times the model's width."""
    step = training(*switched(*dit_workload(config, batch, frames, side, (120,), device, "bf16"), compiled=True))
    synchronize, grid = torch.get_device_module(device).synchronize, (frames, side, side)
    [time] = seconds(lambda: (step(), synchronize()), repeats=9)
    peak, a = peak_memory_bytes(device), torch.randn(2 * [7 * config.hidden_size], dtype=torch.bfloat16, device=device)
    rate = 10 * 2 * len(a) ** 3 / seconds(lambda: ([a @ a for _ in range(10)], synchronize()), repeats=5)[0]
    figures = {"batch": batch, "seconds": time, "tokens_per_second": batch * math.prod(config.tokens(grid)) / time}
    share = 3 * batch * config.flops(grid, 120) / time / rate
    return figures | {"matmul_gflops": rate / 1e9, "share_of_matmul": share, "peak_gb": peak / 1e9}


def xl(folder):
    """XL/2 on 16 latent frames of 256x256 pixels, 4,096 tokens a clip, at a batch that leaves room to spare."""
    if not torch.cuda.is_available():
        return {"skipped": "it needs a CUDA device"}
    device = choose_device("cuda")
    batch = int((torch.cuda.mem_get_info()[0] - 26e9) // 15e9)
    if batch < 1:
        return {"skipped": "it needs 41 GB of free device memory"}
    return {"device": torch.cuda.get_device_name()} | throughput(STDiTConfig(), batch, 16, 32, device)


def mar_model():
    return MAR(MARConfig(**model_size(192, 4, 3, 3, 256), attn_dropout=0, proj_dropout=0))


def mar_workload():
    tokens = torch.randn(2, 4, 256, 16)

    def loss(ddp):
        rng, count = BatchRNG(0, "loss", 0, range(2), CPU), 222  # the mean number of hidden positions
        hidden, t = token_indices(rng.permutations(256)[:, :count], 4, 256), rng.integers(1000, 4 * count)
        noise = rng.normal(4 * count, 16).view(1, -1, 16)
        return ddp(tokens, tokens[:, :1].expand_as(tokens), hidden, t.view(1, -1), noise).mean()

    return mar_model(), loss


def mar_sampling():
    keep_freed_memory()
    model, cond, rng = mar_model().eval(), torch.randn(1, 4, 256, 16), BatchRNG(0, "sample", 0, [0], CPU)
    process = GaussianDiffusion("cosine", respacing="25")
    return lambda: model.sample_tokens(cond, rng.permutations(256), rng.normal(25, 1024, 16)[0], process, 8, 0.95)


def pose_inputs():
    """The model, sources and poses."""
    model = PoseUNet(PoseConfig(model_channels=32, embed_channels=128, attention_levels=(1, 2, 3), dropout=0))
    return model, *(torch.rand(2, width, 64, 64) for width in (3, 20))


def pose_workload():
    (model, source, pose), objective = pose_inputs(), PoseDiffusion()

    def loss(ddp):
        rng, x = BatchRNG(0, "loss", 0, range(2), CPU), source.flip(0)
        t, noise = rng.integers(1000), rng.normal(3, 64, 64)
        x_t = objective.process.add_noise(x, noise, t)
        return sum(objective.losses(ddp(x_t, pose, t, source), x, x_t, noise, t)).mean()

    return model, loss


def wan_workload():
    model = Wan(WanConfig(hidden_size=384, depth=4, num_heads=3, ffn_dim=2240, caption_channels=512))
    x, y = torch.randn(1, 16, 5, 40, 40), torch.randn(1, 60, 512)
    return model, lambda ddp: (ddp(x, torch.tensor([500.0]), y) - x).square().mean()


WORKLOADS = {
    "dit": lambda: dit_workload(precision="bf16"),
    "wan": wan_workload,
    "mar": mar_workload,
    "pose": pose_workload,
}


def pose_sampling():
    keep_freed_memory()
    (model, source, pose), rng = pose_inputs(), BatchRNG(0, "sample", 0, range(2), CPU)
    return lambda: PoseDiffusion().sample(model.eval(), source, pose, PoseSampling(steps=5), rng)


@torch.no_grad()
def vae_working_mb(frames):
    vae, video = KLAutoencoder(KLConfig()), torch.randn(1, 3, frames, 128, 128)
    return working_mb(lambda: vae(video, BatchRNG(0, "", 0, [0], CPU))) - video.nbytes / 2**20  # less the output


@torch.no_grad()
def vae(folder):
    """Stable Diffusion's size on two frames of 256x256, against diffusers; and memory for 2 and 20 of 128x128."""
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    theirs = AutoencoderKL(**blocks, block_out_channels=KLConfig().widths, layers_per_block=2).eval()
    ours, x, z = KLAutoencoder(KLConfig()), torch.randn(2, 3, 256, 256), torch.randn(2, 4, 32, 32)
    encode = seconds(lambda: ours.encode(x.transpose(0, 1)[None], None), lambda: theirs.encode(x), repeats=2)
    decode = seconds(lambda: ours.decode(z.transpose(0, 1)[None], 2), lambda: theirs.decode(z), repeats=2)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # freed tensors go back to the system, so the peak is their own
    short, long = (in_a_new_process(vae_working_mb, frames) for frames in (2, 20))
    times = {"encode_seconds": encode[0], "decode_seconds": decode[0]}
    speed_ups = {"encode_speed_up": encode[1] / encode[0], "decode_speed_up": decode[1] / decode[0]}
    return times | speed_ups | {"working_mb": long, "memory_ratio": long / short}
