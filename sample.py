"""Generate clips from a trained model.

    python sample.py --ckpt runs/shapes --prompt "a red circle moving up"
    python sample.py --ckpt model.pt --prompts prompts.txt --size 64x96 --frames 16 --format mp4 --out clips

Flags without a default here take it from the model.
"""

import argparse
from dataclasses import fields
from pathlib import Path

from data import flags, shapes
from data.text_files import read_prompts
from data.writer import FORMATS, clip_name, clip_path, write_clip
from models.autoencoder import check_size
from models.checkpoint import read_model
from models.devices import DTYPES, autocast, choose_device, default_precision
from models.messages import InputError, require, say, short_errors
from models.resume import check_task
from models.rflow import RectifiedFlow
from models.stdit import STDiT3, STDiTConfig
from models.text import WordEncoder
from models.text_to_video import Sampling, TextToVideo
from models.vae_files import autoencoder_of
from models.weights import build


def parse_args() -> argparse.Namespace:
    parser = flags.Parser(__doc__)
    add = parser.add_argument
    add("--ckpt", required=True, help="a run folder, one of its checkpoints, or a model.pt")
    add("--out", type=Path, default=Path("samples"), help="the folder for 0000*.gif, 0001*.gif, ...")
    add("--format", choices=FORMATS, help="default: gif, and png for stills")
    add("--prompt", action="append", default=None, help="what to show; may be repeated")
    add("--prompts", type=Path, help="a file with one prompt a line")
    add("--seed", type=flags.count, default=0, help="with a prompt's position, decides its noise")
    add("--size", type=flags.size, help="N or HxW, in pixels")
    add("--frames", type=flags.length, help="the clip's length; 1 is a still")
    add("--fps", type=flags.rate, help="the frame rate")
    add("--steps", type=flags.positive, help="denoising steps")
    add("--guidance", type=flags.amount, help="1 is none; more follows the prompt more closely")
    add("--batch-size", type=flags.positive, default=1, help="prompts at a time")
    add("--vae", help="the model's autoencoder, if it has moved")
    add("--device", choices=("cuda", "npu", "cpu", "mps"), help="default: cuda, else npu, else cpu")
    add("--precision", choices=DTYPES, help="default: bf16 where it is fast, else fp32")
    return parser.parse_args()


def main(args: argparse.Namespace) -> None:
    device = choose_device(args.device)
    if args.format == "mp4":
        require("av", "video", "--format mp4")
    saved = read_model(Path(args.ckpt))
    check_task(saved, "dit", args.ckpt)
    config = saved["config"]
    built_in = config["sampling"]["built_in"]
    prompts = (args.prompt or []) + (read_prompts(args.prompts) if args.prompts else [])
    if not prompts and not built_in:
        raise InputError("say what to show, with --prompt TEXT or --prompts FILE")
    prompts = prompts or shapes.CAPTIONS
    given = {flag: value for flag, value in vars(args).items() if value is not None}
    sampling = Sampling(**{field.name: (config["sampling"] | given)[field.name] for field in fields(Sampling)})

    vae = autoencoder_of(saved, args.vae).to(device)
    if args.size:
        check_size(args.size, vae.stride)
    settings = STDiTConfig(**config["model"])
    model = build(lambda: STDiT3(settings), saved["model"], args.ckpt).to(device).eval()
    text_encoder = WordEncoder(settings.caption_channels, settings.model_max_length)
    pipeline = TextToVideo(model, vae, text_encoder, RectifiedFlow(**config["objective"]))

    with autocast(device, args.precision or default_precision(device)):
        clips = pipeline.previews(prompts, args.seed, sampling, args.batch_size)
    for position, (clip, prompt) in enumerate(zip(clips, prompts, strict=True)):
        write_clip(clip_path(args.out, clip_name(position, prompt), len(clip), args.format), clip, sampling.fps)
    say(f"wrote {len(prompts)} to {args.out}")
    if built_in and (verdict := shapes.verdict(clips, prompts)):
        say(f"score: {verdict}")


if __name__ == "__main__":
    with short_errors("Try a smaller --batch-size, --size or --frames"):
        main(parse_args())
