"""Generate clips from a trained model.

    python sample.py --ckpt runs/shapes --prompt "a red circle moving up"
    python sample.py --ckpt runs/mine --prompt "she waves" --image photo.jpg --loop 4 --format mp4
    python sample.py --ckpt runs/mar --image photo.jpg
    python sample.py --ckpt runs/pose --image photo.jpg --pose waving.json sitting.json
    torchrun --nproc_per_node 8 sample.py --ckpt hpcai-tech/OpenSora-STDiT-v3 --prompts prompts.txt --resolution 480p

Flags without a default here take it from the model.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import fields
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from data import shapes
from data.buckets import named_size
from data.cli import flags
from data.cli.flags import OPEN_SORA_SAMPLING_KEYS, parse_with_config
from data.cli.sample_inputs import (
    broadcast_flag,
    make_requests,
    read_cond_frames,
    read_pose_map,
    read_prompts,
    read_reference,
)
from data.formats.media import Resize
from data.formats.writer import FORMATS, ClipWriter, clip_name, clip_path, write_clip
from data.keypoints import PoseMap
from data.loader import to_video
from data.people import keypoints_beside
from models.diffusion import make_objective
from models.mar import FramesToVideo, MARConfig, patch_size
from models.pose_unet import PoseConfig, PoseDiffusion, PoseSampling, PoseUNet
from models.presets import mar as uva
from models.presets.dit import choose_text_encoder, load_text_encoder, read_dit
from models.presets.mar import choose_autoencoder, image_stage
from models.presets.pose import read_pose
from models.presets.vae import autoencoder_from_checkpoint
from models.runtime.checkpoint import Checkpoint
from models.runtime.console import InputError, import_extra, print0, progress_bar, short_errors
from models.runtime.distributed import (
    DTYPES,
    all_gather_dict,
    autocast,
    choose_device,
    default_precision,
    keep_freed_memory,
    rendezvous,
)
from models.runtime.pretrained import detect_task, read_weights
from models.runtime.rng import BatchRNG
from models.runtime.weights import build_with_weights
from models.stdit import STDiT3, STDiTConfig
from models.text_to_video import Sampling, TextToVideo
from models.vae.base import check_size, to_frames

# The flags that only some models have a use for.
TASK_FLAGS = {
    "dit": "vae text_encoder prompt prompts negative_prompt aes flow camera_motion resolution frames fps "
    "reference_path mask_strategy loop condition_frame_length align guidance sp_size",
    "mar": "vae frames fps iterations temperature num_heads",
    "pose": "pose pose_frame reference mask guidance sampler",
}


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument_group("model").add_argument
    add(
        "--ckpt",
        "--ckpt-path",
        help="a run folder, one of its checkpoints, a model.pt, or an original's weights",
    )
    add("--vae", help="another autoencoder, or where the model's own has moved to")
    add("--text-encoder", help="likewise: a T5's hub name or folder, or words")
    add("config", nargs="?", type=Path, help="an Open-Sora inference config, which is read but never run")

    add = parser.add_argument_group("prompts").add_argument
    add("--prompt", nargs="+", action="extend", help="what to show; '|0|a cat|2|a dog' changes at loop 2")
    add("--prompts", "--prompt-path", type=Path, help="a file with one prompt a line")
    add("--negative-prompt", help="what to steer away from")
    add(
        "--aes",
        type=flags.amount,
        help="an aesthetic score to append, as in Open-Sora's captions; 0 is none",
    )
    add("--flow", type=flags.amount, help="likewise a motion score")
    add("--camera-motion", help="likewise a camera motion, such as 'pan left'")

    add = parser.add_argument_group("output").add_argument
    add(
        "--out",
        "--save-dir",
        type=Path,
        default=Path("samples"),
        help="the folder for 0000*.gif, 0001*.gif, ...",
    )
    add("--format", choices=FORMATS, help="default: gif, and png for stills")
    add("--size", type=flags.size, help="N or HxW, in pixels")
    add("--resolution", help="or a name such as 240p, at the --aspect-ratio")
    add("--aspect-ratio", help="H:W (default: 9:16)")
    add("--frames", "--num-frames", type=flags.length, help="the clip's length; 1 is a still")
    add("--fps", type=flags.rate, help="the frame rate")

    add = parser.add_argument_group(
        "given frames and long clips; docs/sampling.md has examples"
    ).add_argument
    add(
        "--image",
        nargs="+",
        action="extend",
        help="a picture to animate or a person to draw: one, or one for each",
    )
    add(
        "--reference-path",
        nargs="+",
        help="pictures or clips, separated by ';', for all prompts or for each",
    )
    add(
        "--mask-strategy",
        nargs="+",
        help="what to do with them: loop,reference,source,target,length,edit;...",
    )
    add("--loop", type=flags.positive, help="clips to join, each of which continues the last")
    add("--condition-frame-length", type=flags.positive, help="the latent frames that two loops share")
    add("--align", type=flags.positive, help="starts are rounded to multiples of this (default: a chunk)")

    add = parser.add_argument_group("poses").add_argument
    add("--pose", type=Path, nargs="+", action="extend", help="keypoint files; a picture is drawn for each")
    add(
        "--pose-frame",
        help="HxW that the keypoints refer to, or deepfashion (default: their own photo, or --image)",
    )
    add("--reference", type=Path, help="a photo to edit: within --mask, it gets the looks of --image")
    add("--mask", type=Path, help="a picture that is white where the reference is to be redrawn")
    add("--sampler", choices=("ddim", "ddpm"), help="ddpm takes 1,000 steps unless --steps says otherwise")

    add = parser.add_argument_group("sampler and device").add_argument
    add("--seed", type=flags.count, default=0, help="with a prompt's position, decides its noise")
    add("--steps", "--num-sampling-steps", type=flags.number(int, 1, 10_000), help="denoising steps")
    add(
        "--guidance",
        "--cfg-scale",
        type=flags.amount,
        help="1 is none; more follows the prompt more closely",
    )
    add(
        "--iterations",
        "--num-iter",
        type=flags.positive,
        help="MAR: rounds in which its tokens are revealed",
    )
    add("--temperature", type=flags.amount, help="MAR: scales the noise of each denoising step")
    add(
        "--num-heads",
        type=flags.positive,
        help="MAR: of an original's weights that are not of a released size",
    )
    add("--batch-size", type=flags.positive, default=1, help="prompts at a time on each rank")
    add("--sp-size", type=flags.positive, help="ranks that split each clip's tokens among them")
    add("--device", choices=("cuda", "npu", "cpu", "mps"), help="default: cuda, else npu, else cpu")
    add("--precision", "--dtype", choices=DTYPES, help="default: bf16 where it is fast, else fp32")
    args = parse_with_config(parser, OPEN_SORA_SAMPLING_KEYS)
    if not args.ckpt:
        parser.error("--ckpt is required: a run folder, a model.pt, or an original's weights")
    if args.image and (args.reference_path or args.mask_strategy):
        parser.error("--image is short for --reference-path FILE --mask-strategy 0: give one or the other")
    if (args.size and args.resolution and not args.config) or (args.aspect_ratio and not args.resolution):
        parser.error("give either --size, or --resolution with an --aspect-ratio")
    return args


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {flag: value for flag, value in vars(args).items() if value is not None}


def batches(count: int, batch_size: int, rank: int, ranks: int) -> Iterator[range]:
    """The positions that this rank makes, with a progress bar."""
    share = range(count)[rank::ranks]
    with progress_bar("sampling", len(share), unit="sample", delay=2) as bar:
        for start in range(0, len(share), batch_size):
            yield share[start : start + batch_size]
            bar.update(len(share[start : start + batch_size]))


def text_to_video(args: argparse.Namespace, saved: Checkpoint, device: torch.device) -> None:
    # Groups of --sp-size ranks share out the prompts.
    rank, world_size, sp_size = dist.get_rank(), dist.get_world_size(), args.sp_size or 1
    if world_size % sp_size:
        raise InputError(f"--sp-size {sp_size} must divide the number of ranks, {world_size}")
    sp_group = None
    if sp_size > 1:  # every rank takes part in making every group
        members = [list(range(first, first + sp_size)) for first in range(0, world_size, sp_size)]
        backend, timeout = dist.get_default_backend_for_device(device), timedelta(minutes=30)
        sp_group = [dist.new_group(ranks, timeout, backend) for ranks in members][rank // sp_size]

    # What to make.
    config, built_in = saved["config"], saved["config"]["sampling"]["built_in"]
    prompts = (args.prompt or []) + (read_prompts(args.prompts) if args.prompts else [])
    if not prompts and not built_in and not args.image:
        raise InputError("say what to show, with --prompt TEXT or --prompts FILE")
    prompts = prompts or ([""] * len(args.image) if args.image else shapes.CAPTIONS)
    files_named = broadcast_flag(args.image, len(prompts), "--image") if args.image else args.reference_path
    requests = make_requests(prompts, files_named, args.mask_strategy, args.loop or 1)
    given = given_flags(args)
    if args.resolution and not args.size:
        given["size"] = named_size(args.resolution, args.aspect_ratio or "9:16")
    sampling = Sampling.of(config["sampling"] | given)
    if not config["sampling"]["masks"] and (
        sampling.loop > 1 or any(request.pastes for request in requests)
    ):
        print0("this model was trained without --masks, so it will not follow given frames well")

    # The encoders and the model.
    vae = autoencoder_from_checkpoint(saved, args.vae).to(device)
    check_size(sampling.size, vae.stride, exact=bool(args.size))
    text_encoder = choose_text_encoder(config, args.text_encoder)
    load_text_encoder(text_encoder, args.precision, saved, args.text_encoder)
    lengths = [text_encoder.count_tokens(sampling.caption(request.prompt, 0)) for request in requests]
    if long := sum(length > text_encoder.max_length for length in lengths):
        print0(f"{long} prompt(s) are longer than {text_encoder.max_length} tokens, and will be cut")
    model = (
        build_with_weights(lambda: STDiT3(STDiTConfig(**config["model"])), saved.pop("model"), args.ckpt)
        .to(device)
        .eval()
    )
    pipeline = TextToVideo(
        model, vae, text_encoder.to(device), make_objective(**config["objective"]), sp_group
    )

    # Each loop's frames are written as they are made.
    score = Counter[str]()
    scored = built_in and sampling.loop == 1 and set(prompts) <= set(shapes.CAPTIONS)
    for positions in batches(len(requests), args.batch_size, rank // sp_size, world_size // sp_size):
        texts, files, pastes = map(list, zip(*(requests[position] for position in positions), strict=True))
        references = [
            [to_video(read_reference(file, sampling.size), device) for file in own] for own in files
        ]
        loops = pipeline.generate(
            texts, positions, args.seed, sampling, [*zip(references, pastes, strict=True)]
        )
        paths = [
            clip_path(args.out, name, sampling.frames, args.format)
            for name in map(clip_name, positions, texts)
        ]
        with autocast(device, args.precision), ExitStack() as stack:
            writers = [stack.enter_context(closing(ClipWriter(path, sampling.fps))) for path in paths]
            for clips in loops:
                if rank % sp_size == 0:
                    for writer, clip in zip(writers, clips, strict=True):
                        writer.write(clip)
                    score.update(shapes.score(list(clips), texts) if scored else {})

    scores = all_gather_dict(rank, score).values()
    if scored:
        print0(
            "score: "
            + ", ".join(f"{part} {sum(s[part] for s in scores)}/{len(requests)}" for part in score)
        )


def frames_to_video(args: argparse.Namespace, saved: Checkpoint, device: torch.device) -> None:
    if not args.image:
        raise InputError("this model animates a picture: give one or more with --image")
    if saved.get("partial"):
        raise InputError(f"{args.ckpt} is an image MAR: train it for video first, with train_mar.py --init")
    config, settings = saved["config"], MARConfig(**saved["config"]["model"])
    if not (loaded := choose_autoencoder(args.vae, saved, None)):
        raise InputError(
            "--vae patch is for training; give the autoencoder that the model was trained with"
        )
    vae, sampling = image_stage(loaded).to(device), config["sampling"] | given_flags(args)
    size = sampling.get("size") or uva.square_size(settings, vae)
    patch_size(settings, vae, size, config["sampling"].get("size"))
    if sampling["frames"] != settings.num_frames:
        raise InputError(
            f"--frames {sampling['frames']}: these weights predict {settings.num_frames} frames"
        )
    frames = settings.num_frames if config["condition"] == "preceding" else 1
    given = [
        read_cond_frames(Path(name), size, frames, Resize(stretch=sampling["stretch"]))
        for name in args.image
    ]
    respacing = (
        sampling["respacing"].rstrip("0123456789") + str(args.steps)
        if args.steps
        else sampling["respacing"]
    )
    model = uva.build_mar(settings, saved, args.ckpt).to(device).eval()
    pipeline = FramesToVideo(model, vae, respacing, sampling["iterations"], sampling["temperature"])

    for positions in batches(len(given), args.batch_size, dist.get_rank(), dist.get_world_size()):
        with autocast(device, args.precision):
            clips = pipeline.generate(
                to_video(torch.cat([given[p] for p in positions]), device), positions, args.seed
            )
        for position, clip in zip(positions, clips, strict=True):
            name = clip_name(position, Path(args.image[position]).stem)
            write_clip(clip_path(args.out, name, len(clip), args.format), clip, sampling["fps"])


def new_poses(args: argparse.Namespace, saved: Checkpoint, device: torch.device) -> None:
    if bool(args.reference) != bool(args.mask):
        raise InputError("editing needs both --reference and --mask")
    poses = args.pose or [path for path in [args.reference and keypoints_beside(args.reference)] if path]
    if not args.image or not poses:
        raise InputError("this model draws a person in a pose: give --image PHOTO and --pose KEYPOINTS")
    config, photos = (
        saved["config"],
        [Path(name) for name in broadcast_flag(args.image, len(poses), "--image")],
    )
    settings = config["sampling"] | ({"steps": 1000} if args.sampler == "ddpm" else {}) | given_flags(args)
    size = settings.pop("size")
    sampling = PoseSampling(**{field.name: settings[field.name] for field in fields(PoseSampling)})
    pose_map = PoseMap(**config["pose_map"])
    maps = [
        read_pose_map(pose, args.pose_frame, args.reference or photo, size, pose_map)
        for pose, photo in zip(poses, photos, strict=True)
    ]

    def pictures(paths: list[Path]) -> torch.Tensor:
        return to_video(
            torch.cat([read_cond_frames(path, size, 1, Resize(stretch=True))[:, :, 0] for path in paths]),
            device,
        )

    edit = None
    if args.mask:
        edit = pictures([args.reference]), (pictures([args.mask]).mean(1, keepdim=True) > 0).float()
    model = (
        build_with_weights(lambda: PoseUNet(PoseConfig(**config["model"])), saved["model"], args.ckpt)
        .to(device)
        .eval()
    )
    objective = PoseDiffusion(config["prediction"])
    for positions in batches(len(poses), args.batch_size, dist.get_rank(), dist.get_world_size()):
        source, pose = (
            pictures([photos[p] for p in positions]),
            torch.stack([maps[p] for p in positions]).to(device),
        )
        draws = BatchRNG(args.seed, "sample", 0, positions, device)
        with autocast(device, args.precision):
            drawn = objective.sample(model, source, pose, sampling, draws, edit)
        for position, frames in zip(positions, to_frames(drawn[:, :, None]), strict=True):
            write_clip(
                clip_path(args.out, clip_name(position, poses[position].stem), 1, args.format), frames, 1
            )


def main(args: argparse.Namespace) -> None:
    # Ranks share out the work and meet only at the end, so gloo serves on any device.
    device = choose_device(args.device)
    keep_freed_memory()
    args.precision = args.precision or default_precision(device)
    dist.init_process_group("gloo", timeout=timedelta(days=1), **rendezvous())
    if args.format == "mp4":
        import_extra("av", "video", "--format mp4")

    found = read_weights(args.ckpt)
    task = detect_task(found)
    if task not in TASK_FLAGS:
        hint = "; eval_vae.py takes autoencoders" * (task == "vae")
        raise InputError(f"{args.ckpt} holds no model to sample from{hint}")
    others = {flag for names in TASK_FLAGS.values() for flag in names.split()} - set(
        TASK_FLAGS[task].split()
    )
    if unused := sorted(others & given_flags(args).keys()):
        raise InputError(f"--{unused[0].replace('_', '-')} has no meaning for a model of train_{task}.py")
    if task == "dit":
        text_to_video(args, read_dit(found, args.ckpt), device)
    elif task == "mar":
        frames_to_video(args, uva.read_mar(found, args.ckpt, args.num_heads), device)
    else:
        new_poses(args, read_pose(found, args.ckpt), device)
    dist.barrier()
    print0(f"the samples are in {args.out}")


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size, --size or --frames"):
        main(parse_args())
        dist.destroy_process_group()
