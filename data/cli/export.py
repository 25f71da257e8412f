"""Write a text-to-video model as one safetensors file, with the original project's keys and any LoRA merged in.

python -m data.cli.export runs/mine mine.safetensors    in a checkout
nanoreel export runs/mine mine.safetensors              installed
"""

import json
from pathlib import Path

import torch

from data.cli import flags
from models.presets.dit import EXPORTED_VAE, read_dit
from models.presets.wan import with_base_weights, with_moved_base
from models.runtime.adapters import merged_keys, merged_weight, write_adapter
from models.runtime.checkpoint import Checkpoint, read_adapter, shareable
from models.runtime.config import Layer, plain, require
from models.runtime.console import print0, short_errors
from models.runtime.distributed import DTYPES
from models.runtime.migrate import FORMAT
from models.runtime.weights import write_safetensors


def export(ckpt: Checkpoint, file: Path, dtype: torch.dtype) -> None:
    """The header has the whole config. A small autoencoder, which no name could find, keeps its float32."""
    config: Layer = shareable(plain(ckpt["config"])) | {"lora_rank": 0, "base": None}
    header = {"format": FORMAT, "task": "dit", "config": config}
    weights = with_base_weights(ckpt)
    small_vae = {} if config["vae"].get("source") else ckpt["vae"]
    vae = {EXPORTED_VAE + key: value for key, value in small_vae.items()}
    shapes = {key: (value.shape, torch.float32) for key, value in vae.items()}
    shapes |= {key: (weights[key].shape, dtype) for key in merged_keys(weights)}
    tensors = weights | vae
    write_safetensors(
        file, shapes, lambda key: merged_weight(tensors, key), {"nanoreel_config": json.dumps(header)}
    )


def main() -> None:
    parser = flags.Parser(__doc__)
    parser.add_argument("ckpt", help="a run folder, a checkpoint in it or a model.pt (required)")
    parser.add_argument("file", type=Path, help="the new file (required)")
    parser.add_argument(
        "--dtype", choices=DTYPES, default="fp32", help="the merged weights' type (default: fp32)"
    )
    parser.add_argument("--base", default=None, help=flags.BASE_HELP)
    parser.add_argument(
        "--adapter",
        action="store_true",
        default=False,
        help="write only a LoRA run's adapter (default: off)",
    )
    args = parser.parse_args()
    require(not args.file.exists(), f"{args.file} exists: give a new name, or delete it")
    require(args.file.suffix == ".safetensors", f"{args.file} must end in .safetensors")
    if args.adapter:
        write_adapter(args.file, *read_adapter(Path(args.ckpt)))
    else:
        export(with_moved_base(read_dit(args.ckpt), args.base), args.file, DTYPES[args.dtype])
    print0(f"Wrote {args.file}")


if __name__ == "__main__":
    with short_errors("Close other programs"):
        main()
