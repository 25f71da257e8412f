"""Sample a trained model: text to video, a first frame to video, or a photo to the person in a new pose.

    python sample.py --ckpt runs/shapes --prompt "a red circle moving up"
    python sample.py --ckpt runs/mine --prompt "she waves" --image photo.jpg --loop 4 --format mp4
    python sample.py --ckpt runs/mar --image photo.jpg
    python sample.py --ckpt runs/pose --image photo.jpg --pose waving.json sitting.json
    torchrun --nproc_per_node 8 sample.py --ckpt hpcai-tech/OpenSora-STDiT-v3 --prompts prompts.txt

The checkpoint decides the task. Every setting comes from its flag, else from the checkpoint.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, fields
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from data import shapes
from data.buckets import Size, named_size
from data.cli import flags, open_sora
from data.cli.sample_inputs import (
    Request,
    broadcast_flag,
    make_requests,
    read_cond_frames,
    read_pose_map,
    read_prompts,
    read_reference,
)
from data.cli.sample_outputs import open_sample, prepare_outputs
from data.formats.media import Resize
from data.formats.videos import import_av
from data.formats.writer import FORMATS
from data.keypoints import PoseMap
from data.loader import to_video
from data.people import keypoints_beside
from models.diffusion import FLOW_SAMPLERS
from models.mar import FramesToVideo, MARConfig, patch_size
from models.pose_unet import PoseConfig, PoseDiffusion, PoseSampling, PoseUNet
from models.presets.dit import build_text_to_video, check_frame_masks, merge_adapters, read_dit, shape_grid
from models.presets.mar import build_mar, choose_autoencoder, image_stage, read_mar, square_size
from models.presets.pose import read_pose
from models.presets.wan import find_transformer
from models.runtime.checkpoint import Checkpoint
from models.runtime.console import InputError, print0, progress_bar, short_errors
from models.runtime.distributed import (
    DTYPES,
    all_gather_dict,
    autocast,
    choose_device,
    default_precision,
    freeze,
    rank_zero_first,
    rendezvous,
    tune_backends,
)
from models.runtime.pretrained import absolute_name, detect_task, read_weights
from models.runtime.rng import BatchRNG
from models.runtime.weights import build_with_weights, fingerprint
from models.text_to_video import Sampling
from models.vae.base import check_size, to_frames

# The flags that apply to some tasks only. Giving one to a model of another task is an error.
TASK_FLAGS = {
    "dit": "vae text_encoder prompt prompts negative_prompt aes flow camera_motion resolution frames fps "
    "reference_path mask_strategy loop condition_frame_length align guidance sp_size num_sample sample_name "
    "lora lora_scale sampler shift",
    "mar": "vae frames fps iterations temperature num_heads",
    "pose": "pose pose_frame reference mask guidance sampler",
}


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    # fmt: off
    add = parser.add_argument_group("model").add_argument
    add("--ckpt", "--ckpt-path",
        help="model to sample: a run folder, a checkpoint in it, a model.pt or released weights (required)")
    add("--vae", help="autoencoder: a file, folder, run or hub name (default: the checkpoint's)")
    add("--text-encoder", help="text encoder: a T5's hub name or folder, or words (default: the checkpoint's)")
    add("--lora", nargs="+", action="extend", help="adapters to apply: files, or runs that wrote a lora.safetensors")
    add("--lora-scale", type=flags.number(float, -100, 100), nargs="+", action="extend",
        help="strength of the adapters: one number for all, or one for each (default: 1)")
    add("--num-heads", type=flags.positive,
        help="attention heads of weights from UVA or MAR (default: those of the released size)")
    add("config", nargs="?", type=Path, help="Open-Sora inference config, which is parsed but never run")

    add = parser.add_argument_group("prompts").add_argument
    add("--prompt", nargs="+", action="extend",
        help="one prompt for each clip; '|0|a cat|2|a dog' changes the prompt at loop 2")
    add("--prompts", "--prompt-path", type=Path, help="file of prompts, one a line")
    add("--num-sample", type=flags.number(int, 1, 10_000), help="clips to generate for each prompt (default: 1)")
    add("--negative-prompt", help="prompt that guidance steers away from (default: Wan's own, else the null caption)")
    add("--aes", type=flags.amount,
        help="aesthetic score to append to each prompt, as in Open-Sora's captions; 0 appends none "
             "(default: 6.5 for Open-Sora's weights, else none)")
    add("--flow", type=flags.amount, help="motion score to append to each prompt, as in Open-Sora's captions")
    add("--camera-motion", help="camera motion to append to each prompt, such as 'pan left'")

    add = parser.add_argument_group("output").add_argument
    add("--out", "--save-dir", type=Path, default=Path("samples"), help="folder for the generated files")
    add("--sample-name", help="name of the clips, after their numbers (default: their prompts)")
    add("--format", choices=FORMATS, help="file format (default: gif for clips, png for stills)")
    add("--size", type=flags.size, help="resolution in pixels, as N or HxW (default: the checkpoint's)")
    add("--resolution", help="a named resolution such as 240p, in place of --size")
    add("--aspect-ratio", help="height:width of --resolution (default: 9:16)")
    add("--frames", "--num-frames", type=flags.length,
        help="frames in each clip; 1 makes a still (default: the checkpoint's)")
    add("--fps", type=flags.rate, help="frames per second (default: the checkpoint's)")

    add = parser.add_argument_group("conditioning frames and long clips (docs/sampling.md)").add_argument
    add("--image", nargs="+", action="extend",
        help="image to animate, or photo of the person to draw: one for all samples, or one for each")
    add("--reference-path", nargs="+",
        help="images or clips to condition on, joined by ';': one list for all prompts, or one for each")
    add("--mask-strategy", nargs="+",
        help="where the references' frames go, as loop,reference,source,target,length,edit;... "
             "(default: a single reference becomes the first frame)")
    add("--loop", type=flags.positive, help="clips to join, each continuing the one before (default: 1)")
    add("--condition-frame-length", type=flags.positive,
        help="latent frames that consecutive loops share (default: a VAE chunk, else a quarter of the clip)")
    add("--align", type=flags.positive,
        help="round --mask-strategy's starts to multiples of this many latent frames (default: a VAE chunk)")

    add = parser.add_argument_group("poses (docs/pose.md)").add_argument
    add("--pose", type=Path, nargs="+", action="extend", help="keypoint files; an image is drawn for each")
    add("--pose-frame",
        help="image size that the keypoints refer to: HxW or deepfashion (default: their photo's or --image's)")
    add("--reference", type=Path, help="photo to edit: inside --mask, it takes on the appearance of --image")
    add("--mask", type=Path, help="image that is white where --reference is to be redrawn")

    add = parser.add_argument_group("sampler and device").add_argument
    add("--seed", type=flags.count, default=0, help="seed of the noise, which also depends on a sample's index")
    add("--steps", "--num-sampling-steps", type=flags.number(int, 1, 10_000),
        help="denoising steps (default: the checkpoint's)")
    add("--guidance", "--cfg-scale", type=flags.amount,
        help="classifier-free guidance scale; 1 turns guidance off (default: the checkpoint's)")
    add("--sampler", choices=(*FLOW_SAMPLERS, "ddim", "ddpm"),
        help="euler, adams (as accurate in 60 %% of the steps) or unipc for text to video; ddim or ddpm for "
             "poses, where ddpm takes 1,000 steps unless --steps is given "
             "(default: unipc for Wan, else euler or ddim)")
    add("--shift", type=flags.rate,
        help="timestep shift of rectified flow; more spends more steps at high noise (default: the checkpoint's)")
    add("--iterations", "--num-iter", type=flags.positive,
        help="rounds in which MAR's tokens are unmasked (default: the checkpoint's)")
    add("--temperature", type=flags.amount,
        help="factor on the noise in each of MAR's denoising steps (default: the checkpoint's)")
    add("--batch-size", type=flags.positive, default=1, help="samples generated together on each rank")
    add("--sp-size", type=flags.positive,
        help="sequence parallelism: the number of ranks that split each clip's tokens among them (default: 1)")
    add("--device", choices=("cuda", "npu", "cpu", "mps"),
        help="device to run on (default: cuda, else npu, else cpu)")
    add("--precision", "--dtype", choices=DTYPES,
        help="autocast dtype (default: bf16 on a GPU that has it, else fp32)")
    # fmt: on

    args = open_sora.parse_with_config(parser, open_sora.SAMPLING)
    if not args.ckpt:
        parser.error("--ckpt is required: a run folder, a model.pt, or released weights")
    if args.image and (args.reference_path or args.mask_strategy):
        parser.error("--image is short for --reference-path FILE --mask-strategy 0: give one or the other")
    if (args.size and args.resolution and not args.config) or (args.aspect_ratio and not args.resolution):
        parser.error("give either --size, or --resolution with an --aspect-ratio")
    if args.lora_scale and not args.lora:
        parser.error("--lora-scale needs --lora: give a LoRA run as --lora, and its base model as --ckpt")
    if args.format == "mp4":
        import_av("--format mp4")
    return args


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that have a value. They take the place of the checkpoint's sampling settings."""
    return {name: value for name, value in vars(args).items() if value is not None}


def local_batches(num_samples: int, batch_size: int, sp_size: int = 1) -> Iterator[range]:
    """The indices of this rank's samples, a batch at a time, under a progress bar."""
    shard = range(dist.get_rank() // sp_size, num_samples, dist.get_world_size() // sp_size)
    with progress_bar("sampling", len(shard), unit="sample", delay=2) as bar:
        for start in range(0, len(shard), batch_size):
            indices = shard[start : start + batch_size]
            yield indices
            bar.update(len(indices))


def describe_launch(args: argparse.Namespace, ckpt: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """What the lines of samples.jsonl share. A run's weights change as it trains, hence their hash."""
    model_flags = {"vae": args.vae, "text_encoder": args.text_encoder, "num_heads": args.num_heads}
    model_flags |= {"lora": args.lora, "lora_scale": args.lora_scale}
    settings = settings | model_flags | {"precision": args.precision}
    return {
        "seed": args.seed,
        "checkpoint": absolute_name(args.ckpt),
        "fingerprint": fingerprint(ckpt["model"]),
        "settings": {name: value for name, value in settings.items() if value is not None},
    }


def read_requests(args: argparse.Namespace, trained_on_shapes: bool) -> list[Request]:
    """Each clip's prompt, with the reference files that condition it."""
    prompts = (args.prompt or []) + (read_prompts(args.prompts) if args.prompts else [])
    if not prompts and args.image:
        prompts = [""] * len(args.image)
    elif not prompts and trained_on_shapes:
        prompts = shapes.CAPTIONS
    elif not prompts:
        raise InputError("say what to show, with --prompt TEXT or --prompts FILE")
    references = broadcast_flag(args.image, len(prompts), "--image") if args.image else args.reference_path
    requests = make_requests(prompts, references, args.mask_strategy, args.loop or 1)
    return [request for request in requests for _ in range(args.num_sample or 1)]


def sample_dit(args: argparse.Namespace, ckpt: Checkpoint, device: torch.device) -> None:
    """Text to video."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    sp_size = args.sp_size or 1
    if world_size % sp_size:
        raise InputError(f"--sp-size {sp_size} must divide the number of ranks, {world_size}")
    sp_group = None  # sequence parallelism: consecutive ranks split the tokens of one batch among them
    if sp_size > 1:
        backend = dist.get_default_backend_for_device(device)
        sp_group, _ = dist.new_subgroups(sp_size, timeout=timedelta(minutes=30), backend=backend)

    # What to generate.
    config = ckpt["config"]
    trained_on_shapes = config["sampling"]["built_in"]
    requests = read_requests(args, trained_on_shapes)
    settings = config["sampling"] | overrides(args)
    grid = shape_grid(config)
    if args.resolution and not args.size:
        settings["size"] = grid.round_size(named_size(args.resolution, args.aspect_ratio or "9:16"))
    sampling = Sampling.of(settings)
    grid.check_frames(sampling.frames)
    grid.check_size(sampling.size)
    has_cond_frames = sampling.loop > 1 or any(request.pastes for request in requests)
    if has_cond_frames and not config["sampling"]["masks"]:
        check_frame_masks(config, "--image, --reference-path and --loop")
        print0("this model was trained without --masks, so it will not follow given frames well")
    height, width = sampling.size
    print0(f"sampling with --size {height}x{width} --frames {sampling.frames} --steps {sampling.steps}")

    # The VAE, the text encoder and the model.
    merge_adapters(ckpt, args.precision, args.lora, args.lora_scale)
    with rank_zero_first():
        pipeline = build_text_to_video(ckpt, args.ckpt, device, args.precision, args.vae, args.text_encoder)
    pipeline.group = sp_group
    check_size(sampling.size, pipeline.vae.stride, exact=bool(args.size))
    text_encoder = pipeline.text_encoder
    lengths = [text_encoder.count_tokens(sampling.caption(request.prompt, 0)) for request in requests]
    if too_long := sum(length > text_encoder.max_length for length in lengths):
        print0(f"{too_long} prompt(s) are longer than {text_encoder.max_length} tokens, and will be cut")
    launch = describe_launch(args, ckpt, asdict(sampling))
    del ckpt["model"]

    # Clips of the built-in shapes can be checked against their prompts.
    all_shapes = all(request.prompt in shapes.CAPTIONS for request in requests)
    is_scored = trained_on_shapes and all_shapes and sampling.loop == 1
    local_score = Counter[str]()
    names = [args.sample_name or request.prompt for request in requests]
    paths = prepare_outputs(args.out, names, sampling.frames, args.format)
    for indices in local_batches(len(requests), args.batch_size, sp_size):
        prompts = [requests[index].prompt for index in indices]
        conditions = []
        for index in indices:
            videos = [read_reference(path, sampling.size) for path in requests[index].references]
            conditions.append(([to_video(video, device) for video in videos], requests[index].pastes))
        with autocast(device, args.precision), ExitStack() as stack:
            writers = []
            if rank % sp_size == 0:
                for index in indices:
                    record = requests[index]._asdict() | launch
                    writers.append(stack.enter_context(open_sample(paths[index], sampling.fps, record)))
            # Each loop's frames are written as they come, so a long clip need not fit in memory.
            for clips in pipeline.generate(prompts, indices, args.seed, sampling, conditions):
                if writers:
                    for writer, clip in zip(writers, clips, strict=True):
                        writer.write(clip)
                    local_score.update(shapes.score(list(clips), prompts) if is_scored else {})

    if is_scored:
        scores = all_gather_dict(rank, local_score).values()
        totals = {name: sum(score[name] for score in scores) for name in local_score}
        print0("score: " + ", ".join(f"{name} {total}/{len(requests)}" for name, total in totals.items()))


def sample_mar(args: argparse.Namespace, ckpt: Checkpoint, device: torch.device) -> None:
    """Conditioning frames to video."""
    if not args.image:
        raise InputError("this model animates a picture: give one or more with --image")
    if ckpt.get("partial"):
        raise InputError(f"{args.ckpt} is an image MAR: train it for video first, with train_mar.py --init")
    config = ckpt["config"]
    model_config = MARConfig(**config["model"])
    with rank_zero_first():
        full_vae = choose_autoencoder(args.vae, ckpt, fallback=None)
    if full_vae is None:
        raise InputError(
            "--vae patch is for training; give the autoencoder that the model was trained with"
        )
    vae = image_stage(full_vae)
    freeze(vae, vae.working_precision(args.precision), device)

    # The position embeddings are learned, so the size and length must be the model's own.
    settings = config["sampling"] | overrides(args)
    size = settings.get("size") or square_size(model_config, vae)
    patch_size(model_config, vae, size, config["sampling"].get("size"))  # refuses any other size
    if settings["frames"] != model_config.num_frames:
        raise InputError(f"--frames {args.frames}: these weights predict {model_config.num_frames} frames")
    respacing = settings["respacing"]  # the kind of timestep spacing and the steps, as in "even25"
    if args.steps:
        respacing = respacing.rstrip("0123456789") + str(args.steps)
    num_cond = model_config.num_frames if config["condition"] == "preceding" else 1
    resize = Resize(stretch=settings["stretch"])
    cond_frames = [read_cond_frames(Path(name), size, num_cond, resize) for name in args.image]

    model = build_mar(model_config, ckpt, args.ckpt)
    freeze(model, args.precision, device)
    pipeline = FramesToVideo(model, vae, respacing, settings["iterations"], settings["temperature"])
    used = {name: settings[name] for name in ("frames", "fps", "iterations", "temperature")}
    launch = describe_launch(args, ckpt, used | {"size": size, "respacing": respacing})
    names = [Path(image).stem for image in args.image]
    paths = prepare_outputs(args.out, names, settings["frames"], args.format)
    for indices in local_batches(len(cond_frames), args.batch_size):
        cond = to_video(torch.cat([cond_frames[index] for index in indices]), device)
        with autocast(device, args.precision):
            clips = pipeline.generate(cond, indices, args.seed)
        for index, clip in zip(indices, clips, strict=True):
            record = {"prompt": None, "image": args.image[index]} | launch
            with open_sample(paths[index], settings["fps"], record) as writer:
                writer.write(clip)


def read_images(paths: list[Path], size: Size, device: torch.device) -> Tensor:
    """(B, 3, H, W) in [-1, 1], stretched to the size as in training."""
    clips = [read_cond_frames(path, size, 1, Resize(stretch=True)) for path in paths]
    return to_video(torch.cat([clip[:, :, 0] for clip in clips]), device)


def sample_pose(args: argparse.Namespace, ckpt: Checkpoint, device: torch.device) -> None:
    """A photo and a target pose to an image, or an edit of --reference inside --mask."""
    if args.sampler in FLOW_SAMPLERS:
        raise InputError(f"--sampler is ddim or ddpm for this model, not {args.sampler}")
    if bool(args.reference) != bool(args.mask):
        raise InputError("editing needs both --reference and --mask")
    pose_files = args.pose
    if not pose_files and args.reference and (own_keypoints := keypoints_beside(args.reference)):
        pose_files = [own_keypoints]
    if not args.image or not pose_files:
        raise InputError("this model draws a person in a pose: give --image PHOTO and --pose KEYPOINTS")
    photos = [Path(name) for name in broadcast_flag(args.image, len(pose_files), "--image")]

    config = ckpt["config"]
    settings = config["sampling"] | ({"steps": 1000} if args.sampler == "ddpm" else {}) | overrides(args)
    size = settings["size"]
    sampling = PoseSampling(**{field.name: settings[field.name] for field in fields(PoseSampling)})
    pose_map = PoseMap(**config["pose_map"])
    poses = [
        read_pose_map(path, args.pose_frame, args.reference or photo, size, pose_map)
        for path, photo in zip(pose_files, photos, strict=True)
    ]
    edit = None
    if args.mask:
        is_white = read_images([args.mask], size, device).mean(1, keepdim=True) > 0
        edit = read_images([args.reference], size, device), is_white.float()

    model = build_with_weights(lambda: PoseUNet(PoseConfig(**config["model"])), ckpt["model"], args.ckpt)
    freeze(model, args.precision, device)
    objective = PoseDiffusion(config["prediction"])
    used = {"size": size, "pose_frame": args.pose_frame, "reference": args.reference, "mask": args.mask}
    launch = describe_launch(args, ckpt, asdict(sampling) | used)
    names = [path.stem for path in pose_files]
    paths = prepare_outputs(args.out, names, frames=1, format=args.format)
    for indices in local_batches(len(poses), args.batch_size):
        source = read_images([photos[index] for index in indices], size, device)
        pose = torch.stack([poses[index] for index in indices]).to(device)
        rng = BatchRNG(args.seed, "sample", 0, indices, device)
        with autocast(device, args.precision):
            images = objective.sample(model, source, pose, sampling, rng, edit)
        for index, frames in zip(indices, to_frames(images[:, :, None]), strict=True):
            record = {"prompt": None, "image": photos[index], "pose": pose_files[index]} | launch
            with open_sample(paths[index], fps=1, record=record) as writer:
                writer.write(frames)


def main(args: argparse.Namespace) -> None:
    # Ranks divide the samples among them and exchange only Python objects, so gloo serves on any device.
    device = choose_device(args.device)
    tune_backends(tf32=True, cudnn_benchmark=False)
    args.precision = args.precision or default_precision(device)
    dist.init_process_group("gloo", timeout=timedelta(days=1), **rendezvous())

    with rank_zero_first():
        loaded = read_weights(find_transformer(args.ckpt))
    task = detect_task(loaded)
    if task not in TASK_FLAGS:
        hint = "; eval_vae.py takes autoencoders" if task == "vae" else ""
        raise InputError(f"{args.ckpt} holds no model to sample from{hint}")
    other_tasks_flags = set(" ".join(TASK_FLAGS.values()).split()) - set(TASK_FLAGS[task].split())
    if unused := sorted(other_tasks_flags & overrides(args).keys()):
        raise InputError(f"--{unused[0].replace('_', '-')} has no meaning for a model of train_{task}.py")

    if task == "dit":
        sample_dit(args, read_dit(loaded, args.ckpt), device)
    elif task == "mar":
        sample_mar(args, read_mar(loaded, args.ckpt, args.num_heads), device)
    else:
        sample_pose(args, read_pose(loaded, args.ckpt), device)
    dist.barrier()
    print0(f"the samples are in {args.out}")


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size, --size or --frames"):
        main(parse_args())
        dist.destroy_process_group()
