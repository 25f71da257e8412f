"""Write a text-to-video model as one safetensors file, with the original project's keys and any LoRA merged in.

python -m data.cli.export runs/mine mine.safetensors    in a checkout
nanoreel export runs/mine mine.safetensors              installed
"""

import json
from pathlib import Path

from data.cli import flags
from models.lora import merge_lora
from models.presets.dit import load_dit
from models.runtime.console import InputError, import_extra, print0, short_errors
from models.runtime.distributed import DTYPES


def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("ckpt", help="a run folder, a checkpoint in it or a model.pt (required)")
    parser.add_argument("file", type=Path, help="the new file (required)")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="the type of the stored numbers")
    args = parser.parse_args()
    safetensors = import_extra("safetensors.torch", "pretrained", "writing a safetensors file")
    if args.file.exists():
        raise InputError(f"{args.file} exists: give a new name, or delete it")
    ckpt, dtype = load_dit(args.ckpt), DTYPES[args.dtype]
    weights = {
        key: x.to(dtype, copy=True).contiguous() for key, x in merge_lora(ckpt["model"], dtype).items()
    }
    model = ckpt["config"]["model"]
    # The shapes of the weights tell all the other settings.
    config = {"num_heads": model["num_heads"], "text_len": model["model_max_length"]}
    args.file.parent.mkdir(parents=True, exist_ok=True)
    partial = args.file.with_name(args.file.name + ".partial")
    safetensors.save_file(weights, partial, {"format": "pt", "nanoreel_config": json.dumps(config)})
    partial.replace(args.file)
    print0(f"Wrote {args.file}")


if __name__ == "__main__":
    with short_errors("Try --dtype bf16"):
        main()
