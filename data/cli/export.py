"""Write a text-to-video model as one safetensors file, with the original project's keys and any LoRA merged in.

python -m data.cli.export runs/mine mine.safetensors    in a checkout
nanoreel export runs/mine mine.safetensors              installed
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from data.cli.flags import BASE_HELP
from data.cli.parser import Parser, flag
from models.presets.dit import EXPORTED_VAE, read_dit
from models.presets.wan import with_base_weights
from models.runtime.adapters import merged_keys, merged_weight, write_adapter
from models.runtime.checkpoint import Checkpoint, read_adapter, shareable
from models.runtime.config import Config, Layer, Name, plain
from models.runtime.console import print0, require, short_errors
from models.runtime.distributed import DTYPES
from models.runtime.migrate import FORMAT
from models.runtime.weights import write_safetensors


@dataclass(frozen=True)
class Args(Config):
    """exporting"""

    dtype: Literal["fp32", "bf16", "fp16"] = flag("fp32", "the merged weights' type")
    base: Name | None = flag(None, BASE_HELP)
    adapter: bool = flag(False, "write only a LoRA run's adapter")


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
    parser = Parser(__doc__, Args)
    parser.add_argument("ckpt", help="a run folder, a checkpoint in it or a model.pt (required)")
    parser.add_argument("file", type=Path, help="the new file (required)")
    typed = parser.typed()
    ckpt, file = typed.pop("ckpt"), typed.pop("file")
    args = Args.of(typed)
    require(not file.exists(), f"{file} exists: give a new name, or delete it")
    require(file.suffix == ".safetensors", f"{file} must end in .safetensors")
    if args.adapter:
        write_adapter(file, *read_adapter(Path(ckpt)))
    else:
        export(read_dit(ckpt, base=args.base), file, DTYPES[args.dtype])
    print0(f"Wrote {file}")


if __name__ == "__main__":
    with short_errors("Close other programs"):
        main()
