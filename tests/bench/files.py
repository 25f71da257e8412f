"""From files to steps, and from steps to checkpoints."""

import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time

import av
import torch
import torch.distributed as dist
from PIL import Image
from torch.distributed.optim import ZeroRedundancyOptimizer

from data.buckets import single_size_buckets
from data.clips import Source
from data.dataset import Index
from data.formats.media import probe, read_window
from data.loader import load_batches
from data.plan import describe_plan
from data.pool import Pool
from data.sampler import batch_specs
from data.scan import scan
from models.runtime.checkpoint import save_checkpoint
from models.runtime.ema import EMA
from tests.bench.measure import in_a_new_process, memory_mb, seconds, working_mb
from tests.datasets import make, scanned, write_shard
from tests.footage import gif_folder, noisy_frames, write_video
from tests.launch import REAL, logged, run
from tests.runs import on_call

BUCKETS = single_size_buckets((32, 32), 4, 4)


def window_memory(path, known):
    return working_mb(lambda: read_window(path, known, range(known.frames // 2, known.frames // 2 + 16)))


def window(folder):
    """16 frames from the middle of 10 seconds of 720p, and of that file 60 times over."""
    short = write_video(folder / "short.mp4", noisy_frames(250, 720, 1280), options={"g": "125", "preset": "veryfast"})
    with av.open(str(folder / "long.mp4"), "w") as long:
        for lap in range(60):
            with av.open(str(short)) as source:
                stream = source.streams.video[0]
                copy = long.streams.video[0] if lap else long.add_stream_from_template(stream)
                for packet in (packet for packet in source.demux(stream) if packet.size):
                    packet.pts, packet.dts = packet.pts + lap * stream.duration, packet.dts + lap * stream.duration
                    packet.stream = copy
                    long.mux(packet)
    files = [(path, probe(path)) for path in (short, folder / "long.mp4")]
    reads = [lambda p=p, k=k: read_window(p, k, range(k.frames // 2, k.frames // 2 + 16)) for p, k in files]
    times, memory = seconds(*reads, repeats=9), [in_a_new_process(window_memory, *file) for file in files]
    ratios = {"time_ratio": times[1] / times[0], "memory_ratio": memory[1] / memory[0]}
    return {"long_frames": files[1][1].frames, "long_seconds": times[1], "long_mb": memory[1]} | ratios


def get_ready(path, out):
    out.mkdir(exist_ok=True)
    began = time.perf_counter()
    index = Index(out / "data.jsonl", out / "problems", earlier=out / "data.jsonl")
    [(train, val)] = scan([Source(path, BUCKETS)], None, index, thorough=False)
    describe_plan(train, val, 0, 1, 1)
    next(batch_specs(train.sizes, train.buckets, 0))
    return time.perf_counter() - began, memory_mb("VmHWM")


def manifest(folder):
    """Rows with sizes and captions of 200 characters. Their files do not exist."""
    found = {}
    for rows in (100_000, 1_000_000):
        with (folder / "m.csv").open("w") as file:
            file.write("path,text,num_frames,height,width,fps\n")
            file.writelines(f'clips/{n}.mp4,"{n}{", a cat" * 28}",{20 + n % 300},720,1280,25\n' for n in range(rows))
        found[rows] = in_a_new_process(get_ready, folder / "m.csv", folder / str(rows))
    (small, _), (large, peak) = found.values()
    again, _ = in_a_new_process(get_ready, folder / "m.csv", folder / str(rows))
    return {"seconds": large, "peak_mb": peak, "time_ratio": large / small, "second_launch_seconds": again}


def shards(folder):
    """Windows of 360p clips from a shard and from loose files. Then the scan of 12 and 120 shards of 1,000 stills."""
    clip = write_video(folder / "clip.mp4", noisy_frames(100, 360, 640), options={"g": "50", "preset": "veryfast"})
    files = {f"{n}.{end}": content for n in range(8) for end, content in (("mp4", clip.read_bytes()), ("txt", "a"))}
    sources = make(folder / "loose", files), write_shard(folder / "0.tar", files)
    sets = [scanned(path, folder / f"out{index}")[0] for index, path in enumerate(sources)]
    reads = [lambda each=each: [each.window(row, (16, 128, 128), row / 8) for row in range(8)] for each in sets]
    loose, packed = seconds(*reads, repeats=9)

    Image.new("RGB", (32, 32)).save(folder / "still.png")
    still = (folder / "still.png").read_bytes()
    shard = write_shard(
        folder / "1.tar", {f"{n}.{end}": x for n in range(1000) for end, x in (("png", still), ("txt", "a"))}
    )
    found = []
    for count in (12, 120):
        (folder / str(count)).mkdir()
        for number in range(count):
            os.link(shard, folder / f"{count}/{number}.tar")
        found.append(in_a_new_process(get_ready, folder / str(count), folder / f"out-{count}"))
    (few, few_mb), (many, many_mb) = found
    again, _ = in_a_new_process(get_ready, folder / "120", folder / "out-120")
    scaling = {"scan_seconds": many, "time_ratio": many / few, "few_mb": few_mb, "many_mb": many_mb}
    return {"window_ratio": packed / loose, "second_launch_seconds": again} | scaling


def scanning_rank(rank, ranks, folder):
    dist.init_process_group("gloo", f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
    pool, began = Pool(dist.group.WORLD), time.perf_counter()
    pool.threads = 1
    index = Index(folder / "data.jsonl", folder / "problems")
    pool.lead(lambda: scan([Source(folder / "data", BUCKETS)], None, index, thorough=False, pool=pool))
    (folder / f"seconds{ranks}").write_text(str(time.perf_counter() - began))


def shared_scan(folder):
    """400 clips of 360p: on one rank and on two, with a thread each, and on one rank with a thread for each core."""
    clip = write_video(folder / "clip.mp4", noisy_frames(50, 360, 640), options={"g": "25", "preset": "veryfast"})
    (folder / "data").mkdir()
    for index in range(400):
        os.link(clip, folder / "data" / f"{index}.mp4")
    for ranks in (1, 2):
        torch.multiprocessing.spawn(scanning_rank, (ranks, folder), ranks)
    one, two = (float((folder / f"seconds{ranks}").read_text()) for ranks in (1, 2))
    threaded, _ = get_ready(folder / "data", folder / "out")
    return {"seconds": one, "two_ranks_speed_up": one / two, "threads_speed_up": one / threaded}


def second_start(folder):
    clip = write_video(folder / "clip.mp4", noisy_frames(50, 240, 320))
    (folder / "data").mkdir()
    for index in range(500):
        os.link(clip, folder / "data" / f"{index}.mp4")
    first, second = (get_ready(folder / "data", folder / "out")[0] for _ in range(2))
    return {"files": 500, "first_seconds": first, "second_seconds": second}


def workers(folder):
    """The memory of a rank and its two workers, which decode MP4 and GIF files from the disk for every sample."""
    data = gif_folder(folder / "data", clips=20)
    for index in range(20):
        write_video(data / f"{index}.mp4", noisy_frames(30))
    [(train, _)] = scan(
        [Source(data, BUCKETS)], None, Index(folder / "data.jsonl", folder / "problems"), thorough=False
    )
    train.memory, found = 0, {}
    loader = load_batches(train, batch_specs(train.sizes, train.buckets, 0), 2, torch.device("cpu"))
    for step, _ in enumerate(itertools.islice(loader, 2000), 1):
        if step in (200, 1000, 2000):
            pids = ["self", *(child.pid for child in multiprocessing.active_children())]
            found[f"mb_at_{step}"] = sum(memory_mb(pid=pid) for pid in pids)
    return found


WHOLE_FILES = """
import data.clips, data.scan, data.formats.videos
data.scan.MEMORY_BYTES = 0
def decode_all(path, keyframes, first, hold):
    with data.formats.videos.open_video(path) as stream:
        yield from list(enumerate(data.formats.videos.decode(stream, hold)))
data.formats.videos.decode_from = decode_all
"""


def cache(folder):
    """train_dit.py on the real clips: with a warm cache, and decoding whole files and encoding at every step."""
    if not REAL.exists():
        return {"skipped": "the real clips are not part of the repository"}
    flags = ["--data", REAL, "--size", 64, "--steps", 8, "--log-every", 1, "--sample-every", 0, "--val-every", 0]
    run("train_dit.py", *flags, "--preset", "tiny", "--out", folder / "cached", "--cache", folder / "cache")
    run("train_dit.py", *flags, "--out", folder / "whole", "--init", folder / "cached", before=WHOLE_FILES)
    cached, whole = (statistics.median(logged(folder / name, "step_seconds")) for name in ("cached", "whole"))
    return {"cached_seconds": cached, "whole_files_seconds": whole, "speed_up": whole / cached}


STOPWATCH = """
import time, data.loader, torch.distributed as dist
from models.runtime.ema import EMA
arrivals, steps = [], []  # a step is (its batch's arrival, the end of its EMA update)
load, update, end = data.loader.load_batches, EMA.update, dist.destroy_process_group
def load_batches(*args, **options):
    for batch in load(*args, **options):
        arrivals.append(time.perf_counter())
        yield batch
def report():
    busy = sum(ended - began for began, ended in steps[50:])
    print("overhead", 1 - busy / (steps[-1][1] - steps[50][0]))
    end()
data.loader.load_batches, dist.destroy_process_group = load_batches, report
EMA.update = lambda *args: (update(*args), steps.append((arrivals[-1], time.perf_counter())))
"""


def overhead(folder):
    """The share of each trainer's loop, at its defaults, that is not between a batch's arrival and the EMA's update."""
    code = f"{STOPWATCH}import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    cached = [
        "--preset",
        "tiny",
        "--data",
        gif_folder(folder / "data", clips=32, frames=12),
        "--cache",
        folder / "cache",
    ]
    runs = {"dit": [], "mar": [], "pose": [], "dit_cached": cached, "mar_cached": cached}
    figures = {}
    for name, flags in runs.items():
        command = [f"train_{name.removesuffix('_cached')}.py", "--out", folder / name, "--steps", 150, *flags]
        command += ["--val-every", 0]  # the stopwatch would take its batches for a step's
        output = subprocess.check_output([sys.executable, "-c", code, *map(str, command)], stderr=subprocess.DEVNULL)
        figures[name] = float(output.split()[-1])
    return figures


def saving_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(100)))
    optimizer = ZeroRedundancyOptimizer(list(model.parameters()), torch.optim.AdamW, parameters_as_bucket_view=True)
    ema, step = EMA(model, optimizer.optim, 0.99), itertools.count(1)
    model(torch.ones(1000)).sum().backward()
    optimizer.step()
    # Weights, EMA and two moments in the shards, and the EMA again in model.pt.
    same_bytes = [p.detach().clone() for p in model.parameters() for _ in range(5)] if rank == 0 else []

    def ours():
        state = {"step": next(step), "flags": {"init": None, "keep_every": 0}}
        save_checkpoint(folder, state, {"task": "dit", "config": {}}, optimizer.optim, ema, dist.group.WORLD)

    def plain():
        torch.save(same_bytes, folder / f"plain-{rank}-{next(step)}.pt")
        dist.barrier()

    def settle():
        os.sync()
        dist.barrier()

    times = seconds(ours, plain, settle)
    if rank == 0:
        figures = {"seconds": times[0], "torch_save_seconds": times[1], "ratio": times[0] / times[1]}
        (folder / "figures.json").write_text(json.dumps(figures | {"then_sync_seconds": times[2]}))


def save(folder):
    """A 100M-parameter model on 2 ranks. Ours waits until the bytes are on the disk; torch.save does not."""
    torch.multiprocessing.spawn(saving_rank, (folder,), 2)
    return json.loads((folder / "figures.json").read_text())


def loops(folder):
    """The peak memory of sample.py for an MP4 of 20 loops and one of 200, at 128x128."""
    run("train_dit.py", "--out", folder / "run", "--steps", 1, "--sample-every", 0, "--val-every", 0)
    flags = ["--ckpt", folder / "run", "--out", folder, "--prompt", "a", "--size", 128, "--steps", 1, "--format", "mp4"]
    peak = on_call("torch.distributed.destroy_process_group", [1], "print(open('/proc/self/status').read())")
    outputs = (run("sample.py", *flags, "--loop", count, before=peak) for count in (20, 200))
    few, many = (int(output.partition("VmHWM:")[2].split()[0]) / 1024 for output in outputs)
    return {"peak_mb": many, "memory_ratio": many / few}
