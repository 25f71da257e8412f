"""Sequence parallelism and the batch-size search."""

import json
import statistics

import torch
import torch.distributed as dist

from models.stdit import STDiT3, STDiTConfig
from tests.bench.measure import saved_bytes
from tests.launch import logged, run


def splitting_rank(rank, ranks, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
    model = STDiT3(STDiTConfig(hidden_size=96, depth=2, num_heads=6, caption_channels=64))
    B = 24  # so that a shard, like the whole, is large enough for `maybe_checkpoint`, as in a real model
    inputs = (torch.randn(B, 4, 8, 32, 32), torch.ones(B), torch.randn(B, 60, 64), None, torch.ones(B), (256, 256))
    exchange, sent = dist.all_to_all_single, []
    dist.all_to_all_single = lambda output, x, group: (sent.append(x.nbytes), exchange(output, x, group=group))
    shared = saved_bytes(model, lambda network: network(*inputs, group=dist.group.WORLD))
    alone = saved_bytes(model, lambda network: network(*inputs))
    activation = B * 8 * 256 * 96 * 4 / ranks  # a rank's share of the tokens, in bytes
    figures = {f"exchanged_{ranks}": sum(sent) / 2 / activation, f"saved_times_n_{ranks}": shared / alone * ranks}
    if rank == 0:
        (folder / f"{ranks}.json").write_text(json.dumps(figures))


def sequence_parallel(folder):
    """Activations exchanged for a pair of blocks in the forward pass, and saved activations against one process."""
    for ranks in (2, 4):
        torch.multiprocessing.spawn(splitting_rank, (ranks, folder), ranks)
    return json.loads((folder / "2.json").read_text()) | json.loads((folder / "4.json").read_text())


def buckets(folder):
    """Each bucket trained alone at the size found for 0.15 s, as a multiple of that time."""
    table = {"32x32": {"2": [1, 1], "8": [1, 1]}, "64x64": {"1": [1, 1], "4": [1, 1]}}
    (folder / "in.json").write_text(json.dumps(table))
    run("bench_buckets.py", folder / "in.json", "-o", folder / "out.json", "--step-time", 0.15, "--batch-size-end", 33)
    figures = {}
    for size, row in json.loads((folder / "out.json").read_text()).items():
        for frames, entry in row.items():
            (folder / "one.json").write_text(json.dumps({size: {frames: entry}}))
            out, quiet = folder / f"{size}x{frames}", ["--log-every", 1, "--sample-every", 0, "--val-every", 0]
            run("train_dit.py", "--buckets", folder / "one.json", "--out", out, "--steps", 15, *quiet)
            figures[f"{out.name} at {entry[1]}"] = statistics.median(logged(out, "step_seconds")) / 0.15
    return figures
