"""The cost of the models' steps, on ready latents, in float32 on the CPU."""

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from models.draws import Draws
from models.ema import EMA
from models.ranks import rendezvous
from models.rflow import RectifiedFlow
from models.stdit import STDiT3, STDiTConfig
from models.text import pad_features
from tests.bench.measure import matmul_gflops, saved_bytes, seconds

CPU = torch.device("cpu")


def dit_step():
    """The loss, and a whole training step, put together as in train_dit.py."""
    dist.init_process_group("gloo", **rendezvous())
    torch.manual_seed(0)
    model = STDiT3(STDiTConfig(hidden_size=384, depth=4, num_heads=6, caption_channels=512, model_max_length=120))
    optimizer = ZeroRedundancyOptimizer(
        list(model.parameters()), torch.optim.AdamW, parameters_as_bucket_view=True, lr=1e-4, fused=True
    )
    ddp, ema = DistributedDataParallel(model, gradient_as_bucket_view=True), EMA(model, optimizer.optim, 0.99)
    x, features, flow = torch.randn(2, 4, 8, 32, 32), [torch.randn(20, 512), torch.randn(60, 512)], RectifiedFlow()
    x_mask = torch.arange(8) >= torch.tensor([[2], [0]])

    def loss():
        draws = Draws(0, "loss", 0, range(2), CPU)
        t, noise, drop = flow.draw_times(draws, (27, 256, 256)), draws.normal(*x.shape[1:]), draws.uniform() < 0.1
        conditions = (*pad_features(features), torch.full((2,), 24.0), (256, 256), x_mask, drop)
        return flow.loss(ddp(flow.add_noise(x, noise, t, x_mask), t, *conditions), x, noise, t, x_mask).mean()

    def step():
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ema.update(1000)
        optimizer.zero_grad()

    return loss, step


def dit_train(folder):
    loss, step = dit_step()
    [time], rate = seconds(step), matmul_gflops()
    return {"seconds": time, "matmul_gflops": rate, "cost": time * rate, "saved_bytes": saved_bytes(loss)}
