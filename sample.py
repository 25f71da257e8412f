"""Generate clips from a trained model.

    python sample.py --ckpt runs/shapes --prompt "a red circle moving up"
    python sample.py --ckpt runs/mine --prompt "she waves" --image photo.jpg --loop 4 --format mp4
    torchrun --nproc_per_node 8 sample.py --ckpt hpcai-tech/OpenSora-STDiT-v3 --prompts prompts.txt --resolution 480p

Flags without a default here take it from the model.
"""

import argparse
from collections import Counter
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from data import flags, shapes
from data.loader import to_video
from data.open_sora_config import SAMPLING, parse_with_config
from data.requests import make_requests, read_reference
from data.resolutions import named_size
from data.text_files import read_prompts
from data.writer import FORMATS, ClipWriter, clip_name, clip_path
from models.autoencoder import check_size
from models.devices import DTYPES, autocast, choose_device, default_precision
from models.iddpm import make_objective
from models.messages import InputError, progress, require, say, short_errors
from models.open_sora import read_dit
from models.ranks import by_key, rendezvous
from models.stdit import STDiT3, STDiTConfig
from models.text import load_text_encoder, text_encoder_of
from models.text_to_video import Sampling, TextToVideo
from models.vae_files import autoencoder_of
from models.weights import build


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("model").add_argument
    add("--ckpt", "--ckpt-path", help="a run folder, one of its checkpoints, a model.pt, or Open-Sora's weights")
    add("--vae", help="another autoencoder, or where the model's own has moved to")
    add("--text-encoder", help="likewise: a T5's hub name or folder, or words")
    add("config", nargs="?", type=Path, help="an Open-Sora inference config, which is read but never run")

    add = parser.add_argument_group("prompts").add_argument
    add("--prompt", nargs="+", action="extend", help="what to show; '|0|a cat|2|a dog' changes at loop 2")
    add("--prompts", "--prompt-path", type=Path, help="a file with one prompt a line")
    add("--negative-prompt", help="what to steer away from")
    add("--aes", type=flags.amount, help="an aesthetic score to append, as in Open-Sora's captions; 0 is none")
    add("--flow", type=flags.amount, help="likewise a motion score")
    add("--camera-motion", help="likewise a camera motion, such as 'pan left'")

    add = parser.add_argument_group("output").add_argument
    add("--out", "--save-dir", type=Path, default=Path("samples"), help="the folder for 0000*.gif, 0001*.gif, ...")
    add("--format", choices=FORMATS, help="default: gif, and png for stills")
    add("--size", type=flags.size, help="N or HxW, in pixels")
    add("--resolution", help="or a name such as 240p, at the --aspect-ratio")
    add("--aspect-ratio", help="H:W (default: 9:16)")
    add("--frames", "--num-frames", type=flags.length, help="the clip's length; 1 is a still")
    add("--fps", type=flags.rate, help="the frame rate")

    add = parser.add_argument_group("given frames and long clips; docs/sampling.md has examples").add_argument
    add("--image", nargs="+", help="a picture to animate, for all prompts or for each")
    add("--reference-path", nargs="+", help="pictures or clips, separated by ';', for all prompts or for each")
    add("--mask-strategy", nargs="+", help="what to do with them: loop,reference,source,target,length,edit;...")
    add("--loop", type=flags.positive, default=1, help="clips to join, each of which continues the last")
    add("--condition-frame-length", type=flags.positive, help="the latent frames that two loops share")
    add("--align", type=flags.positive, help="starts are rounded to multiples of this (default: a chunk)")

    add = parser.add_argument_group("sampler and device").add_argument
    add("--seed", type=flags.count, default=0, help="with a prompt's position, decides its noise")
    add("--steps", "--num-sampling-steps", type=flags.number(int, 1, 10_000), help="denoising steps")
    add("--guidance", "--cfg-scale", type=flags.amount, help="1 is none; more follows the prompt more closely")
    add("--batch-size", type=flags.positive, default=1, help="prompts at a time on each rank")
    add("--sp-size", type=flags.positive, default=1, help="ranks that split each clip's tokens among them")
    add("--device", choices=("cuda", "npu", "cpu", "mps"), help="default: cuda, else npu, else cpu")
    add("--precision", "--dtype", choices=DTYPES, help="default: bf16 where it is fast, else fp32")
    args = parse_with_config(parser, SAMPLING)
    if not args.ckpt:
        parser.error("--ckpt is required: a run folder, a model.pt, or Open-Sora's weights")
    if args.image and (args.reference_path or args.mask_strategy):
        parser.error("--image is short for --reference-path FILE --mask-strategy 0: give one or the other")
    if (args.size and args.resolution and not args.config) or (args.aspect_ratio and not args.resolution):
        parser.error("give either --size, or --resolution with an --aspect-ratio")
    return args


def main(args: argparse.Namespace) -> None:
    # Device and process groups. Groups of --sp-size ranks share out the prompts, and meet only at the end.
    device = choose_device(args.device)
    precision = args.precision or default_precision(device)
    dist.init_process_group("gloo", timeout=timedelta(days=1), **rendezvous())
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if world_size % args.sp_size:
        raise InputError(f"--sp-size {args.sp_size} must divide the number of ranks, {world_size}")
    sp_group = None
    if args.sp_size > 1:  # every rank takes part in making every group
        members = [list(range(first, first + args.sp_size)) for first in range(0, world_size, args.sp_size)]
        backend, timeout = dist.get_default_backend_for_device(device), timedelta(minutes=30)
        sp_group = [dist.new_group(ranks, timeout, backend) for ranks in members][rank // args.sp_size]
    if args.format == "mp4":
        require("av", "video", "--format mp4")

    # What to make.
    saved = read_dit(args.ckpt)
    config, built_in = saved["config"], saved["config"]["sampling"]["built_in"]
    prompts = (args.prompt or []) + (read_prompts(args.prompts) if args.prompts else [])
    if not prompts and not built_in and not args.image:
        raise InputError("say what to show, with --prompt TEXT or --prompts FILE")
    prompts = prompts or ([""] * len(args.image) if args.image else shapes.CAPTIONS)
    requests = make_requests(prompts, args.image or args.reference_path, args.mask_strategy, args.loop)
    given = {flag: value for flag, value in vars(args).items() if value is not None}
    if args.resolution and not args.size:
        given["size"] = named_size(args.resolution, args.aspect_ratio or "9:16")
    sampling = Sampling.of(config["sampling"] | given)
    if not config["sampling"]["masks"] and (args.loop > 1 or any(request.pastes for request in requests)):
        say("this model was trained without --masks, so it will not follow given frames well")

    # The encoders and the model.
    vae = autoencoder_of(saved, args.vae).to(device)
    check_size(sampling.size, vae.stride, exact=bool(args.size))
    text_encoder = text_encoder_of(config, args.text_encoder)
    load_text_encoder(text_encoder, precision, saved, args.text_encoder)
    lengths = [text_encoder.count_tokens(sampling.caption(request.prompt, 0)) for request in requests]
    if long := sum(length > text_encoder.max_length for length in lengths):
        say(f"{long} prompt(s) are longer than {text_encoder.max_length} tokens, and will be cut")
    model = build(lambda: STDiT3(STDiTConfig(**config["model"])), saved.pop("model"), args.ckpt).to(device).eval()
    pipeline = TextToVideo(model, vae, text_encoder.to(device), make_objective(**config["objective"]), sp_group)

    # Each loop's frames are written as they are made.
    share, score = range(len(requests))[rank // args.sp_size :: world_size // args.sp_size], Counter[str]()
    scored = built_in and args.loop == 1 and set(prompts) <= set(shapes.CAPTIONS)
    with progress("sampling", len(share) * args.loop, unit="clip", delay=2) as bar, autocast(device, precision):
        for positions in (share[start : start + args.batch_size] for start in range(0, len(share), args.batch_size)):
            texts, files, pastes = map(list, zip(*(requests[position] for position in positions), strict=True))
            references = [[to_video(read_reference(file, sampling.size), device) for file in own] for own in files]
            paths = [
                clip_path(args.out, clip_name(p, requests[p].prompt), sampling.frames, args.format) for p in positions
            ]
            with ExitStack() as stack:
                writers = [stack.enter_context(closing(ClipWriter(path, sampling.fps))) for path in paths]
                for clips in pipeline.generate(
                    texts, positions, args.seed, sampling, [*zip(references, pastes, strict=True)]
                ):
                    if rank % args.sp_size == 0:
                        for writer, clip in zip(writers, clips, strict=True):
                            writer.write(clip)
                        score.update(shapes.score(list(clips), texts) if scored else {})
                    bar.update(len(clips))

    scores = by_key(rank, score).values()
    say(f"wrote {len(requests)} to {args.out}")
    if scored:
        say("score: " + ", ".join(f"{part} {sum(s[part] for s in scores)}/{len(requests)}" for part in score))


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size, --size or --frames"):
        main(parse_args())
        dist.destroy_process_group()
