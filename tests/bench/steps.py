"""The cost of the models' steps, on ready latents, in float32 on the CPU."""

import os

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from models.draws import Draws
from models.ema import EMA
from models.gaussian import Gaussian
from models.kl_vae import KLAutoencoder, KLConfig
from models.mar import MAR, MARConfig, token_indices
from models.mar_presets import sized
from models.memory import keep_freed_memory
from models.pose_diffusion import PoseDiffusion, PoseSampling
from models.pose_unet import PoseConfig, PoseUNet
from models.ranks import rendezvous
from models.rflow import RectifiedFlow
from models.stdit import STDiT3, STDiTConfig
from models.text import pad_features
from tests.bench.measure import in_a_new_process, matmul_gflops, saved_bytes, seconds, working_mb

CPU = torch.device("cpu")


def training(model, loss):
    """A whole step around `loss(ddp)`, put together as in the trainers."""
    keep_freed_memory()
    dist.init_process_group("gloo", **rendezvous())
    optimizer = ZeroRedundancyOptimizer(
        list(model.parameters()), torch.optim.AdamW, parameters_as_bucket_view=True, lr=1e-4, fused=True
    )
    ddp, ema = DistributedDataParallel(model, gradient_as_bucket_view=True), EMA(model, optimizer.optim, 0.99)

    def step():
        loss(ddp).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ema.update(1000)
        optimizer.zero_grad()

    return step


def cost(work):
    """Seconds differ between machines. Times the machine's matrix rate, they can be roughly compared."""
    [time], rate = seconds(work), matmul_gflops()
    return {"seconds": time, "matmul_gflops": rate, "cost": time * rate}


def training_cost(model, loss):
    return cost(training(model, loss)) | {"saved_bytes": saved_bytes(lambda: loss(model))}


def dit_workload():
    model = STDiT3(STDiTConfig(hidden_size=384, depth=4, num_heads=6, caption_channels=512, model_max_length=120))
    x, features, flow = torch.randn(2, 4, 8, 32, 32), [torch.randn(20, 512), torch.randn(60, 512)], RectifiedFlow()
    x_mask = torch.arange(8) >= torch.tensor([[2], [0]])

    def loss(ddp):
        draws = Draws(0, "loss", 0, range(2), CPU)
        t, noise, drop = flow.draw_times(draws, (27, 256, 256)), draws.normal(*x.shape[1:]), draws.uniform() < 0.1
        conditions = (*pad_features(features), torch.full((2,), 24.0), (256, 256), x_mask, drop)
        return flow.loss(ddp(flow.add_noise(x, noise, t, x_mask), t, *conditions), x, noise, t, x_mask).mean()

    return model, loss


def dit_train(folder):
    return training_cost(*dit_workload())


def mar_model():
    return MAR(MARConfig(**sized(192, 4, 3, 3, 256), attn_dropout=0, proj_dropout=0))


def mar_train(folder):
    tokens = torch.randn(2, 4, 256, 16)

    def loss(ddp):
        draws, count = Draws(0, "loss", 0, range(2), CPU), 222  # the mean number of hidden positions
        hidden, t = token_indices(draws.permutations(256)[:, :count], 4, 256), (draws.uniform(4 * count) * 1000).long()
        return ddp(
            tokens, tokens[:, :1].expand_as(tokens), hidden, t.view(1, -1), draws.normal(4 * count, 16).view(1, -1, 16)
        ).mean()

    return training_cost(mar_model(), loss)


def mar_sample(folder):
    model, cond, draws = mar_model().eval(), torch.randn(1, 4, 256, 16), Draws(0, "sample", 0, [0], CPU)
    process = Gaussian("cosine", respacing="25")
    return cost(
        lambda: model.sample_tokens(cond, draws.permutations(256), draws.normal(25, 1024, 16)[0], process, 8, 0.95)
    )


def pose_workload():
    """The model, sources and poses, in the layout that train_pose.py uses on a CPU."""
    model = PoseUNet(PoseConfig(model_channels=32, embed_channels=128, attention_levels=(1, 2, 3), dropout=0))
    return model, *(
        torch.rand(2, channels, 64, 64).contiguous(memory_format=torch.channels_last) for channels in (3, 20)
    )


def pose_train(folder):
    (model, source, pose), objective = pose_workload(), PoseDiffusion()

    def loss(ddp):
        draws, x = Draws(0, "loss", 0, range(2), CPU), source.flip(0)
        t, noise = (draws.uniform() * 1000).long(), draws.normal(3, 64, 64)
        x_t = objective.process.add_noise(x, noise, t)
        return sum(objective.losses(ddp(x_t, pose, t, source), x, x_t, noise, t)).mean()

    return training_cost(model, loss)


def pose_sample(folder):
    (model, source, pose), draws = pose_workload(), Draws(0, "sample", 0, range(2), CPU)
    return cost(lambda: PoseDiffusion().sample(model.eval(), source, pose, PoseSampling(steps=5), draws))


@torch.no_grad()
def vae_working_mb(frames):
    vae, video = KLAutoencoder(KLConfig()), torch.randn(1, 3, frames, 128, 128)
    return working_mb(lambda: vae(video, Draws(0, "", 0, [0], CPU))) - video.nbytes / 2**20  # less the output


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
