"""The modelled peak memory of XL/2 on a GPU in bf16, through train_dit.py's loss and the pipeline.

Nothing here runs on a GPU: simulated_cuda.py counts the bytes, and docs/clusters.md gives the model's limits.
"""

import contextlib
import gc
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

import train_dit
from data.buckets import parse_bucket_table, parse_buckets
from data.cli.parser import merge_flags
from data.resolutions import aspect_table, named_size
from data.sampler import BatchSpec
from models.dit_config import DiTConfig
from models.layers import tune_blocks
from models.presets.dit import choose_preset, read_dit
from models.runtime.distributed import autocast, rendezvous
from models.runtime.pretrained import ExternalCheckpoint
from models.runtime.weights import build_with_weights
from models.stdit import STDiT3, STDiTConfig
from models.text_encoder import T5Encoder
from models.text_to_video import TextToVideo
from models.vae.video import VideoAutoencoder, VideoConfig
from tests.bench.simulated_cuda import DEVICE, SimulatedCuda, blank, on_host

STAGES = json.loads(Path(__file__).with_name("open_sora_buckets.json").read_text())["stages"]
XL = STDiTConfig()
T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}

# The allowance for what is not a tensor. These three are assumptions, not measurements.
CONTEXT_GB = 1.0  # the CUDA context and the libraries' kernels
NCCL_GB = 2.0  # with more than one rank
FRAGMENTATION = 0.1  # of the tensors' peak


def tokenize(captions, **options):
    """Stands in for T5's tokenizer, with one token for each character."""
    if isinstance(captions, str):
        return SimpleNamespace(input_ids=[0] * len(captions))
    lengths = torch.tensor([len(caption) for caption in captions])
    mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
    return SimpleNamespace(input_ids=mask, attention_mask=mask)


def fetch_t5(encoder, auto_class, dtype, **options):
    import transformers

    network = on_host(transformers.T5EncoderModel, transformers.T5Config(**T5_XXL))
    network.encoder.embed_tokens = network.shared  # a move to or from the meta device would untie their weights
    return network.to(dtype), {"missing_keys": []}


def released_checkpoint(name, model, vae, expert=None):
    """Released weights that carry their VAE's, as blanks on the host."""
    start = read_dit(name, ExternalCheckpoint(model.state_dict(), {}), expert)
    start["config"]["vae"] = {"kind": vae.kind, "settings": asdict(vae.config), "fingerprint": "blank"}
    return start | {"vae": vae.state_dict()}


def released_xl():
    return released_checkpoint("XL/2", on_host(STDiT3, XL), on_host(VideoAutoencoder, VideoConfig()))


def build_on_host(constructor, *args, **options):
    """The product builds on the meta device to allocate nothing, which here would count as the GPU."""
    return build_with_weights(lambda: on_host(constructor), *args, **options)


@contextlib.contextmanager
def simulated_gpu():
    """Yields the device's counter."""
    with contextlib.ExitStack() as stack:
        dist.init_process_group("gloo", **rendezvous())
        stack.callback(dist.destroy_process_group)
        stack.enter_context(contextlib.redirect_stdout(None))
        stack.enter_context(mock.patch("models.forks.build_with_weights", build_on_host))
        stack.enter_context(mock.patch.multiple(T5Encoder, tokenizer=staticmethod(tokenize), fetch=fetch_t5))
        t5_files = ExternalCheckpoint({"shared.weight": blank(1)}, {})  # read only for a fingerprint
        stack.enter_context(mock.patch("models.text_encoder.read_weights", return_value=t5_files))
        stack.enter_context(mock.patch("models.vae.base.check_finite"))  # meta tensors have no values to check
        yield stack.enter_context(SimulatedCuda())


def training_pipeline(start, lora_rank, offload=False, shard=False, keep_attention=None):
    """The pipeline and the flags of `train_dit.py --init`, as that script makes them, still on the host."""
    preset = choose_preset(None, start, uses_lora=bool(lora_rank))
    typed = {"lora_rank": lora_rank, "keep_attention": keep_attention}
    args = train_dit.Args.of(merge_flags(train_dit.Args, preset["flags"], typed))
    config = DiTConfig.merged(preset["config"], start, args.config_layer(), args.set)
    pipe = TextToVideo.build(config, start, precision="bf16", seed=args.seed, previews=True)
    pipe.freeze_submodules(args.frozen)
    keep = replace(args, offload=offload).keeps_attention(shard)
    tune_blocks(pipe.model.blocks(), args.grad_checkpoint and not offload, False, None, keep)
    return pipe, args


def forward_and_backward(pipe, batch, args):
    with autocast(DEVICE, "bf16"):
        loss = train_dit.compute_loss(pipe.model, batch, pipe, args).mean()
    loss.backward()


def sample_one(start, prompt, offload=False, conditions=None, **settings):
    """What sample.py does for one clip."""
    pipe = TextToVideo.load(start, DEVICE, "bf16", offload=offload)
    with autocast(DEVICE, "bf16"):
        list(pipe.generate([prompt], range(1), 0, pipe.config.sampling_with(settings), conditions))


def figures(cuda, ranks, limit_gb):
    tensors_gb = cuda.peak / 1e9
    total_gb = tensors_gb * (1 + FRAGMENTATION) + CONTEXT_GB + (NCCL_GB if ranks > 1 else 0)
    return {
        "tensors_gb": round(tensors_gb, 1),
        "with_allowance_gb": round(total_gb, 1),
        "limit_gb": limit_gb,
        "fits": total_gb <= limit_gb,
        "peak_at": cuda.peak_at,
    }


def training_state(params, ranks):
    """One rank's share of what DDP, ZeRO and the EMA hold. Their own classes need a real device."""
    for param in params:
        param.grad = torch.empty_like(param)  # a view of one of DDP's buckets, which are never freed
    shard = math.ceil(sum(param.numel() for param in params) / ranks)
    return [torch.empty(shard, device=DEVICE) for _ in ("exp_avg", "exp_avg_sq", "ema")]


def largest_shape(vae, resolution, frames):
    """The resolution's aspect ratio with the most tokens, and of those the one with the most pixels."""
    shapes = [(frames, *size) for _, size in aspect_table(resolution)[1]]
    return max(shapes, key=lambda shape: (XL.tokens(vae.latent_shape(*shape)[1:]), math.prod(shape)))


def make_batch(vae, shape, batch_size, cached):
    """Captions have the greatest length, but for the second, so that attention needs a padding mask."""
    lengths = [XL.model_max_length - (row == 1) for row in range(batch_size)]
    batch = {
        "spec": BatchSpec(list(range(batch_size)), shape, seed=0, step=1, positions=range(batch_size), place=(0, 0)),
        "text": ["x" * length for length in lengths],
        "fps": torch.full((batch_size,), 24.0),
    }
    if not cached:
        return batch | {"video": blank(batch_size, 3, *shape, dtype=torch.uint8)}
    features = [blank(length, XL.caption_channels) for length in lengths]
    return batch | {"moments": blank(batch_size, *vae.moments_shape(*shape)), "features": features}


def training(buckets, ranks=8, limit_gb=80, lora_rank=0, cached=False):
    """{bucket: the figures of one step}, where a bucket is (resolution, frames, batch size)."""
    with simulated_gpu() as cuda:
        pipe, args = training_pipeline(released_xl(), lora_rank)
        pipe.to(DEVICE, "bf16", encoders=not cached)
        _state = training_state([param for param in pipe.model.parameters() if param.requires_grad], ranks)

        results = {}
        for resolution, frames, batch_size in buckets:
            shape = largest_shape(pipe.vae, resolution, frames)
            gc.collect()
            cuda.reset_peak()
            row = {"size": f"{shape[1]}x{shape[2]}", "resident_gb": round(cuda.live / 1e9, 1)}
            forward_and_backward(pipe, make_batch(pipe.vae, shape, batch_size, cached), args)
            results[resolution, frames, batch_size] = row | figures(cuda, ranks, limit_gb)
        return results


def lora():
    """Rank 32 on one GPU with --cache, on one clip of 51 frames at 480p."""
    [row] = training([("480p", 51, 1)], ranks=1, limit_gb=24, lora_rank=32, cached=True).values()
    return row


def sampling(resolution="720p", frames=51):
    """Every denoising step after the first has the peak of the second."""
    with simulated_gpu() as cuda:
        size = named_size(resolution, "9:16")
        sample_one(released_xl(), "x" * XL.model_max_length, size=size, frames=frames, steps=2, aes=0)
        return figures(cuda, ranks=1, limit_gb=24)


def shipped_buckets():
    """{(resolution, frames, batch size): the stages that train on it}, from the smallest to the largest."""
    stages = {}
    for stage, table in STAGES.items():
        for bucket in parse_buckets(parse_bucket_table(table)):
            if bucket.keep:
                stages.setdefault((bucket.resolution, bucket.frames, bucket.batch_size), []).append(stage)
    return dict(sorted(stages.items(), key=lambda item: (aspect_table(item[0][0])[0], item[0])))


def memory(folder):
    rows = {}
    stages = shipped_buckets()
    for bucket, row in training(stages).items():
        rows["{} {}-frame x{}".format(*bucket)] = {"in": " ".join(stages[bucket])} | row
    rows["LoRA 480p 51-frame x1"] = lora()
    rows["sampling 720p 51-frame x1"] = sampling()
    over = [name for name, row in rows.items() if not row["fits"]]
    return {"method": "a model (not measured on a GPU)", "over_the_limit": over, "rows": rows}
