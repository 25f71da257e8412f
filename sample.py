"""Sample a trained model: text to video, a first frame to video, or a photo to the person in a new pose.

    python sample.py --ckpt runs/shapes --prompt "a red circle moving up"
    python sample.py --ckpt runs/mine --prompt "she waves" --image photo.jpg --loop 4 --format mp4
    python sample.py --ckpt runs/world --image first.png --actions actions.npy
    python sample.py --ckpt runs/mar --image photo.jpg
    python sample.py --ckpt runs/pose --image photo.jpg --pose waving.json sitting.json
    torchrun --nproc_per_node 8 sample.py --ckpt hpcai-tech/OpenSora-STDiT-v3 --prompts prompts.txt

The checkpoint decides the task. Every setting comes from its flag, else from the checkpoint.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

import torch
import torch.distributed as dist

from data import shapes
from data.cli import flags, originals
from data.cli.parser import Parser, flag, flag_name
from data.cli.sample_inputs import (
    Request,
    broadcast_flag,
    make_requests,
    read_first_frame,
    read_given_frames,
    read_images,
    read_pose_map,
    read_reference,
    read_timeline,
)
from data.cli.sample_outputs import claim_paths, open_sample, stamps
from data.formats.videos import import_av
from data.people_scan import keypoints_beside
from data.previews import read_prompts
from data.resolutions import named_size
from models.diffusion import FLOW_SAMPLERS
from models.dit_config import DiTConfig, Sampling
from models.forks import import_network
from models.frames_to_video import FramesToVideo, MARSampling
from models.pose_transfer import PoseTransfer
from models.pose_unet import PoseSampling
from models.presets.dit import Scale
from models.presets.generative import read_generative
from models.rollout import rollout
from models.runtime import distributed
from models.runtime.checkpoint import Checkpoint
from models.runtime.config import (
    Amount,
    Layer,
    Positive,
    Rate,
    Size,
    field_types,
    flattened,
    number,
    plain,
    without_none,
)
from models.runtime.console import InputError, print0, progress_bar, require, short_errors
from models.runtime.pretrained import absolute_name
from models.runtime.weights import fingerprint
from models.text_to_video import TextToVideo
from models.vae.base import check_size, to_frames, to_video
from models.wan_image import NEEDS_IMAGE

# The flags that apply to some tasks only. Giving one to a model of another task is an error.
TASK_FLAGS = {
    "dit": "vae text_encoder prompt prompts negative_prompt aes flow camera_motion resolution frames fps "
    "reference_path mask_strategy loop condition_frame_length align guidance sp_size num_sample sample_name "
    "base lora lora_scale sampler shift actions expert other_expert low_noise_guidance offload",
    "mar": "vae frames fps iterations temperature num_heads offload",
    "pose": "pose pose_frame reference mask guidance sampler",
}


# fmt: off
@dataclass(frozen=True)
class Args(flags.LoadArgs):
    """sample.py's own; docs/sampling.md explains conditioning frames and long clips, and docs/pose.md poses"""

    lora: tuple[str, ...] = flag(
        (), "adapters to apply: files, their folders, LoRA runs or checkpoints; high=FILE or low=FILE names an expert")
    lora_scale: tuple[Scale, ...] = flag(
        (), "strength of the adapters: one number for all, or one for each (default: 1)")
    num_heads: Positive | None = flag(None, "attention heads of weights from UVA or MAR that are no released size")

    prompt: tuple[str, ...] = flag((), "one prompt for each clip; '|0|a cat|2|a dog' changes the prompt at loop 2")
    prompts: Path | None = flag(None, "file of prompts, one a line", "--prompt-path")
    encoding: flags.Encoding | None = flag(None, "encoding of text files that are not Unicode, such as cp1252")
    num_sample: Annotated[int, number(int, 1, 10_000)] = flag(1, "clips to generate for each prompt")
    negative_prompt: str | None = flag(
        None, "prompt that guidance steers away from (default: Wan's own, else the null caption)")
    aes: Amount | None = flag(
        None, "aesthetic score to append to each prompt, as in Open-Sora's captions; 0 appends none "
              "(default: 6.5 for Open-Sora's weights, else none)")
    flow: Amount | None = flag(None, "motion score to append to each prompt, as in Open-Sora's captions")
    camera_motion: str | None = flag(None, "camera motion to append to each prompt, such as 'pan left'")

    out: Path = flag(Path("samples"), "folder for the generated files", "--save-dir")
    sample_name: str | None = flag(None, "name of the clips, after their numbers (default: their prompts)")
    format: Literal["gif", "mp4", "png"] | None = flag(None, "file format (default: gif for clips, png for stills)")
    size: Size | None = flag(None, "resolution in pixels, as N or HxW (default: the checkpoint's)")
    resolution: str | None = flag(None, "a named resolution such as 240p, in place of --size")
    aspect_ratio: str = flag("9:16", "height:width of --resolution")
    frames: flags.Length | None = flag(
        None, "frames in each clip; 1 makes a still (default: the checkpoint's)", "--num-frames")
    fps: Rate | None = flag(None, "frames per second (default: the checkpoint's)")

    image: tuple[str, ...] = flag(
        (), "image to animate, or photo of the person to draw: one for all samples, or one for each")
    actions: tuple[str, ...] = flag(
        (), ".npy files of actions, laid out as in training; each is rolled out from --image to its end")
    reference_path: tuple[str, ...] = flag(
        (), "images or clips to condition on, joined by ';': one list for all prompts, or one for each")
    mask_strategy: tuple[str, ...] = flag(
        (), "where the references' frames go, as loop,reference,source,target,length,edit;... "
            "(default: a single reference becomes the first frame)")
    loop: Positive = flag(1, "clips to join, each continuing the one before")
    condition_frame_length: Positive | None = flag(
        None, "latent frames that consecutive loops share (default: a VAE chunk, else a quarter of the clip)")
    align: Positive | None = flag(
        None, "round --mask-strategy's starts to multiples of this many latent frames (default: a VAE chunk)")

    pose: tuple[Path, ...] = flag((), "keypoint files; an image is drawn for each")
    pose_frame: flags.PoseFrame | None = flag(
        None, "image size that the keypoints refer to: HxW or deepfashion (default: their photo's or --image's)")
    reference: Path | None = flag(None, "photo to edit: inside --mask, it takes on the appearance of --image")
    mask: Path | None = flag(None, "image that is white where --reference is to be redrawn")

    sampler: Literal["euler", "adams", "unipc", "ddim", "ddpm"] | None = flag(
        None, "euler, adams (as accurate in 60 % of the steps) or unipc for text to video; ddim or ddpm for poses, "
              "where ddpm takes 1,000 steps unless --steps is given (default: unipc for Wan, else euler or ddim)")
    shift: Rate | None = flag(
        None, "timestep shift of rectified flow; more spends more steps at high noise (default: the checkpoint's)")
    low_noise_guidance: Amount | None = flag(
        None, "guidance scale of Wan 2.2's low-noise expert (default: any --guidance, else the checkpoint's)")
    iterations: Positive | None = flag(
        None, "rounds in which MAR's tokens are unmasked (default: the checkpoint's)", "--num-iter")
    temperature: Amount | None = flag(
        None, "factor on the noise in each of MAR's denoising steps (default: the checkpoint's)")
    batch_size: Positive = flag(1, "samples generated together on each rank")
    sp_size: Positive = flag(1, "sequence parallelism: the number of ranks that split each clip's tokens")
    device: Literal["cuda", "npu", "cpu", "mps"] | None = flag(  # type: ignore[assignment]
        None, "device to run on (default: cuda, else npu, else cpu)")
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.ckpt, "--ckpt is required: a run folder, a model.pt, or released weights")
        if self.image and (self.reference_path or self.mask_strategy):
            raise InputError("--image is short for --reference-path FILE --mask-strategy 0: give one or the other")
        if self.actions and (not self.image or self.frames or self.loop > 1):
            raise InputError("--actions needs --image, and decides the length: give no --frames or --loop")
        if self.lora_scale and not self.lora:
            raise InputError("--lora-scale needs --lora: give a LoRA run as --lora, and its base model as --ckpt")
        if len(self.lora_scale) not in (0, 1, len(self.lora)):
            raise InputError(f"--lora-scale takes one number, or one for each of the {len(self.lora)} adapters")

    def sampling_layer(self, cls: type) -> Layer:
        """The flags that were given and are fields of `cls`. They replace the checkpoint's settings."""
        return without_none({name: value for name, value in vars(self).items() if name in field_types(cls)})


def local_batches(num_samples: int, batch_size: int, sp_size: int = 1) -> Iterator[range]:
    """The indices of this rank's samples, a batch at a time, under a progress bar."""
    shard = range(dist.get_rank() // sp_size, num_samples, dist.get_world_size() // sp_size)
    with progress_bar("sampling", len(shard), unit="sample", delay=2) as bar:
        for start in range(0, len(shard), batch_size):
            indices = shard[start : start + batch_size]
            yield indices
            bar.update(len(indices))


def describe_launch(args: Args, pipe: TextToVideo | FramesToVideo | PoseTransfer, settings: Layer) -> Layer:
    """What the lines of samples.jsonl share. A run's weights change as it trains, hence their hash."""
    names = ("vae", "text_encoder", "network", "num_heads", "other_expert", "lora", "lora_scale", "precision")
    model_flags = {name: getattr(args, name) or None for name in names}
    config = flattened(plain(pipe.config))
    if isinstance(pipe, TextToVideo) and pipe.experts:
        config |= {f"{name}.fingerprint": fingerprint(x.state_dict()) for name, x in pipe.experts.networks.items()}
    return {
        "seed": args.seed,
        "checkpoint": absolute_name(str(args.ckpt)),
        "fingerprint": fingerprint(pipe.model.state_dict()),
        "encoders": {key: value for key, value in config.items() if key.endswith(".fingerprint")},
        "settings": without_none(settings | model_flags),
    }


def read_requests(args: Args, trained_on_shapes: bool) -> list[Request]:
    """Each clip's prompt, with the reference files that condition it."""
    prompts = [*args.prompt, *(read_prompts(args.prompts, args.encoding) if args.prompts else [])]
    if not prompts and args.image:
        prompts = [""] * len(args.image)
    elif not prompts and trained_on_shapes:
        prompts = shapes.CAPTIONS
    require(prompts, "say what to show, with --prompt TEXT or --prompts FILE")
    if len(prompts) == 1 and args.actions:
        prompts = prompts * len(args.actions)
    references = broadcast_flag(args.image, len(prompts), "--image") if args.image else args.reference_path
    requests = make_requests(prompts, references, args.mask_strategy, args.loop)
    return [request for request in requests for _ in range(args.num_sample)]


def roll_out(args: Args, pipe: TextToVideo, sampling: Sampling, requests: list[Request], launch: Layer) -> None:
    """A first frame and actions to video. Rollouts differ in length, so they are made one at a time."""
    names = broadcast_flag(args.actions, len(requests) // args.num_sample, "--actions")
    files = [Path(name) for name in names for _ in range(args.num_sample)]
    timelines = [read_timeline(file, pipe.config) for file in files]
    records = []
    for request, file in zip(requests, files, strict=True):
        records.append(request._asdict() | {"actions": file} | stamps(*request.references, file) | launch)
    names = [args.sample_name or file.stem.removesuffix(".action") for file in files]
    paths = claim_paths(args.out, names, records, sampling.frames, args.format)
    for indices in local_batches(len(requests), 1, args.sp_size):
        [i] = indices
        given = read_first_frame(requests[i].references[0], sampling.size)
        rows, frames = timelines[i]
        segments = rollout(pipe, given[None], frames[None], [rows], [requests[i].prompt], indices, args.seed, sampling)
        with distributed.autocast(pipe.device, str(args.precision)), ExitStack() as stack:
            is_writer = dist.get_rank() % args.sp_size == 0
            writer = stack.enter_context(open_sample(paths[i], sampling.fps, records[i])) if is_writer else None
            for [clip] in itertools.chain([given[None]], segments):
                if writer:
                    writer.write(clip)


def sample_dit(args: Args, start: Checkpoint, device: torch.device, precision: str) -> None:
    """Text to video."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    require(world_size % args.sp_size == 0, f"--sp-size {args.sp_size} must divide the number of ranks, {world_size}")
    sp_group = None  # sequence parallelism: consecutive ranks split the tokens of one batch among them
    if args.sp_size > 1:
        backend = dist.get_default_backend_for_device(device)
        sp_group, _ = dist.new_subgroups(args.sp_size, timeout=timedelta(minutes=30), backend=backend)

    # What to generate.
    config = DiTConfig.of(start["config"])
    require(args.actions or not config.actions, "this model follows actions: give --image and --actions")
    requests = read_requests(args, config.built_in)
    require(not config.takes_image or all(request.pastes for request in requests), NEEDS_IMAGE)
    if args.sampler not in (None, *FLOW_SAMPLERS):
        raise InputError(f"--sampler is euler, adams or unipc for this model, not {args.sampler}")
    settings = args.sampling_layer(Sampling)
    if args.resolution and not args.size:
        settings["size"] = config.grid.round_size(named_size(args.resolution, args.aspect_ratio))
    sampling = config.sampling_with(settings)
    has_cond_frames = sampling.loop > 1 or any(request.pastes for request in requests)
    if has_cond_frames and not config.frame_masks:
        config.check_frame_masks("--image, --reference-path and --loop")
        print0("this model was trained without --masks, so it will not follow given frames well")
    height, width = sampling.size
    length = "" if args.actions else f" --frames {sampling.frames}"
    print0(f"sampling with --size {height}x{width}{length} --steps {sampling.steps}")

    # The VAE, the text encoder and the model.
    adapters = zip(args.lora, itertools.cycle(args.lora_scale or [1.0]))
    network = import_network(args.network)
    pipe = TextToVideo.load(start, device, precision, network, lora=adapters, **args.load_options())
    del start["model"]
    pipe.group = sp_group
    check_size(sampling.size, pipe.vae.stride, exact=bool(args.size))
    text_encoder = pipe.text_encoder
    lengths = [text_encoder.count_tokens(sampling.caption(request.prompt, 0)) for request in requests]
    if too_long := sum(length > text_encoder.max_length for length in lengths):
        print0(f"{too_long} prompt(s) are longer than {text_encoder.max_length} tokens, and will be cut")

    launch = describe_launch(args, pipe, plain(sampling))
    if args.actions:
        roll_out(args, pipe, sampling, requests, launch)
        return
    records = [request._asdict() | stamps(*request.references) | launch for request in requests]
    names = [args.sample_name or request.prompt for request in requests]
    paths = claim_paths(args.out, names, records, sampling.frames, args.format)

    # Clips of the built-in shapes can be checked against their prompts.
    all_shapes = all(request.prompt in shapes.CAPTIONS for request in requests)
    is_scored = config.built_in and all_shapes and sampling.loop == 1
    local_score = Counter[str]()
    for indices in local_batches(len(requests), args.batch_size, args.sp_size):
        prompts = [requests[index].prompt for index in indices]
        conditions = []
        for index in indices:
            videos = [read_reference(path, sampling.size) for path in requests[index].references]
            conditions.append(([to_video(video, device) for video in videos], requests[index].pastes))
        with distributed.autocast(device, precision), ExitStack() as stack:
            written = indices if rank % args.sp_size == 0 else []
            writers = [stack.enter_context(open_sample(paths[i], sampling.fps, records[i])) for i in written]
            # Each loop's frames are written as they come, so a long clip need not fit in memory.
            for clips in pipe.generate(prompts, indices, args.seed, sampling, conditions):
                if writers:
                    for writer, clip in zip(writers, clips, strict=True):
                        writer.write(clip)
                    local_score.update(shapes.score(list(clips), prompts) if is_scored else {})

    if is_scored:
        scores = distributed.all_gather_dict(rank, local_score).values()
        totals = {name: sum(score[name] for score in scores) for name in local_score}
        print0("score: " + ", ".join(f"{name} {total}/{len(requests)}" for name, total in totals.items()))


def sample_mar(args: Args, start: Checkpoint, device: torch.device, precision: str) -> None:
    """Conditioning frames to video."""
    require(args.image, "this model animates a picture: give one or more with --image")
    settings = args.sampling_layer(MARSampling)
    if args.steps:  # the kind of timestep spacing stays, as in "even25"
        spacing = MARSampling.of(start["config"]["sampling"]).respacing.rstrip("0123456789")
        settings["respacing"] = f"{spacing}{args.steps}"
    network = import_network(args.network)
    pipe = FramesToVideo.load(start, device, precision, network, args.vae, args.offload, **settings)
    sampling = replace(pipe.config.sampling, size=pipe.size)
    cond_frames = [read_given_frames(Path(image), pipe) for image in args.image]

    launch = describe_launch(args, pipe, plain(sampling))
    records = [{"prompt": None, "image": image} | stamps(Path(image)) | launch for image in args.image]
    names = [Path(image).stem for image in args.image]
    paths = claim_paths(args.out, names, records, sampling.frames, args.format)
    for indices in local_batches(len(cond_frames), args.batch_size):
        cond = to_video(torch.cat([cond_frames[index] for index in indices]), device)
        with distributed.autocast(device, precision):
            clips = pipe.generate(cond, indices, args.seed)
        for index, clip in zip(indices, clips, strict=True):
            with open_sample(paths[index], sampling.fps, records[index]) as writer:
                writer.write(clip)


def sample_pose(args: Args, start: Checkpoint, device: torch.device, precision: str) -> None:
    """A photo and a target pose to an image, or an edit of --reference inside --mask."""
    require(args.sampler not in FLOW_SAMPLERS, f"--sampler is ddim or ddpm for this model, not {args.sampler}")
    require(bool(args.reference) == bool(args.mask), "editing needs both --reference and --mask")
    pose_files = args.pose
    if not pose_files and args.reference and (own_keypoints := keypoints_beside(args.reference)):
        pose_files = (own_keypoints,)
    require(args.image and pose_files, "this model draws a person in a pose: give --image PHOTO and --pose KEYPOINTS")
    photos = [Path(name) for name in broadcast_flag(args.image, len(pose_files), "--image")]

    settings = ({"steps": 1000} if args.sampler == "ddpm" else {}) | args.sampling_layer(PoseSampling)
    pipe = PoseTransfer.load(start, device, precision, import_network(args.network), **settings)
    size, pose_map = pipe.config.sampling.size, pipe.config.pose_map
    poses = [
        read_pose_map(path, args.pose_frame, args.reference or photo, size, pose_map, args.encoding)
        for path, photo in zip(pose_files, photos, strict=True)
    ]
    edit = None
    edit_files = [args.reference, args.mask] if args.reference and args.mask else []
    if edit_files:
        reference, mask = read_images(edit_files, size, device).chunk(2)
        edit = reference, (mask.mean(1, keepdim=True) > 0).float()

    used = {"pose_frame": args.pose_frame, "reference": args.reference, "mask": args.mask}
    launch = describe_launch(args, pipe, plain(pipe.config.sampling) | used)
    records = [
        {"prompt": None, "image": photo, "pose": path} | stamps(photo, path, *edit_files) | launch
        for path, photo in zip(pose_files, photos, strict=True)
    ]
    paths = claim_paths(args.out, [path.stem for path in pose_files], records, 1, args.format)
    for indices in local_batches(len(poses), args.batch_size):
        source = read_images([photos[index] for index in indices], size, device)
        pose = torch.stack([poses[index] for index in indices]).to(device)
        with distributed.autocast(device, precision):
            images = pipe.generate(source, pose, indices, args.seed, edit=edit)
        for index, frames in zip(indices, to_frames(images), strict=True):
            with open_sample(paths[index], fps=1, record=records[index]) as writer:
                writer.write(frames)


def main(config: Layer, typed: Layer) -> None:
    """`config` holds the flags that an Open-Sora config gives."""
    given = config | typed
    if {"size", "resolution"} <= typed.keys() or ("aspect_ratio" in given and "resolution" not in given):
        raise InputError("give either --size, or --resolution with an --aspect-ratio")
    args = Args.of(given)
    if args.format == "mp4":
        import_av("--format mp4")

    # Ranks divide the samples among them and exchange only Python objects, so gloo serves on any device.
    device = distributed.choose_device(args.device)
    precision = args.precision or distributed.default_precision(device)
    args = Args.of(given | {"precision": precision})
    distributed.tune_backends(tf32=True, cudnn_benchmark=False)
    dist.init_process_group("gloo", timeout=timedelta(days=1), **distributed.rendezvous())

    start = read_generative(str(args.ckpt), args.expert, args.base, args.num_heads)
    task = start["task"]
    other_tasks_flags = set(" ".join(TASK_FLAGS.values()).split()) - set(TASK_FLAGS[task].split())
    if unused := sorted(other_tasks_flags & given.keys()):
        raise InputError(f"{flag_name(unused[0])} has no meaning for a model of train_{task}.py")

    sample = {"dit": sample_dit, "mar": sample_mar, "pose": sample_pose}[task]
    sample(args, start, device, precision)
    dist.barrier()
    print0(f"the samples are in {args.out}")


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size or --size, or for a video --offload or fewer --frames"):
        main(*originals.open_sora_sampling(Parser(__doc__, Args)))
        dist.destroy_process_group()
