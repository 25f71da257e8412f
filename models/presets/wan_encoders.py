"""Wan 2.1's frozen encoders from any of their file layouts: the VAE's config, and the UMT5 text encoder."""

import functools
import html
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from models.layers import autocast_device
from models.runtime.console import InputError, import_extra
from models.runtime.distributed import to_device
from models.runtime.pretrained import (
    ExternalCheckpoint,
    absolute_name,
    config_inference_errors,
    find_part,
    layer_indices,
    read_weights,
    refuse_scaled_fp8,
    rename_key,
)
from models.runtime.weights import StateDict, build_with_weights, fingerprint
from models.text_encoder import TextEncoder
from models.vae.wan import WanVAEConfig

VAE_FILE = "Wan2.1_VAE.pth"
TEXT_ENCODER_FILE = "models_t5_umt5-xxl-enc-bf16.pth"
TOKENIZER = "google/umt5-xxl"  # a hub name, and also a subfolder of the original's layout

# From diffusers' names to the original's. `vae_key` then numbers the decoder's blocks in one run.
VAE_RENAMES = {
    r"^quant_conv\.": "conv1.",
    r"^post_quant_conv\.": "conv2.",
    r"(_blocks\.\d+|resnets\.\d+)\.norm1\.": r"\1.residual.0.",
    r"(_blocks\.\d+|resnets\.\d+)\.conv1\.": r"\1.residual.2.",
    r"(_blocks\.\d+|resnets\.\d+)\.norm2\.": r"\1.residual.3.",
    r"(_blocks\.\d+|resnets\.\d+)\.conv2\.": r"\1.residual.6.",
    r"\.conv_shortcut\.": ".shortcut.",
    r"\.conv_in\.": ".conv1.",
    r"\.norm_out\.": ".head.0.",
    r"\.conv_out\.": ".head.2.",
    r"\.down_blocks\.": ".downsamples.",
    r"\.mid_block\.resnets\.0\.": ".middle.0.",
    r"\.mid_block\.attentions\.0\.": ".middle.1.",
    r"\.mid_block\.resnets\.1\.": ".middle.2.",
}
# From the original's names to those of transformers, which ComfyUI's file also has.
UMT5_RENAMES = {
    r"^token_embedding\.|^encoder\.embed_tokens\.": "shared.",
    r"^norm\.": "encoder.final_layer_norm.",
    r"^blocks\.": "encoder.block.",
    r"\.norm1\.": ".layer.0.layer_norm.",
    r"\.attn\.": ".layer.0.SelfAttention.",
    r"\.pos_embedding\.embedding\.": ".layer.0.SelfAttention.relative_attention_bias.",
    r"\.norm2\.": ".layer.1.layer_norm.",
    r"\.ffn\.gate\.0\.": ".layer.1.DenseReluDense.wi_0.",
    r"\.ffn\.fc1\.": ".layer.1.DenseReluDense.wi_1.",
    r"\.ffn\.fc2\.": ".layer.1.DenseReluDense.wo.",
}


def is_wan_vae(weights: StateDict) -> bool:
    return any(key.endswith(".gamma") for key in weights) and any(".time_conv." in key for key in weights)


def read_wan_vae(loaded: ExternalCheckpoint, name: str) -> tuple[dict[str, Any], StateDict]:
    """The fields of WanVAEConfig, and the weights under the original's keys."""
    per_level = len(layer_indices(loaded.weights, "decoder.up_blocks.0.resnets.")) + 1

    def vae_key(key: str) -> str:
        def number(match: re.Match[str]) -> str:
            place = int(match[2]) if match[2] else per_level - 1
            return f".upsamples.{int(match[1]) * per_level + place}."

        return re.sub(
            r"\.up_blocks\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0)\.", number, rename_key(key, VAE_RENAMES)
        )

    weights = {vae_key(key): value for key, value in loaded.weights.items()}
    with config_inference_errors(name, "Wan VAE", weights):
        if weights["encoder.conv1.weight"].shape[1] != 3:
            raise InputError("this is the VAE of Wan 2.2's 5B model, and only Wan 2.1's is supported")
        down = "encoder.downsamples."
        blocks = layer_indices(weights, down, "residual")
        resamples = layer_indices(weights, down, "resample")
        level_ends = [index - 1 for index in resamples] + blocks[-1:]
        config = WanVAEConfig(
            widths=tuple(len(weights[f"{down}{index}.residual.6.weight"]) for index in level_ends),
            res_blocks=len(blocks) // len(level_ends),
            temporal_downsample=tuple(f"{down}{index}.time_conv.weight" in weights for index in resamples),
        )
        mean = tuple(map(float, loaded.config.get("latents_mean", config.mean)))
        std = tuple(map(float, loaded.config.get("latents_std", config.std)))
        if not len(mean) == len(std) == len(weights["conv2.weight"]) or min(std) <= 0:
            raise InputError(
                'it needs a config.json with "latents_mean" and "latents_std" for each channel'
            )
    return asdict(replace(config, mean=mean, std=std)), weights


class UMT5Encoder(TextEncoder):
    """The network is built when it first has a caption to encode, so with a full cache it never is."""

    def __init__(self, name: str, max_length: int) -> None:
        super().__init__()
        self.source = absolute_name(name)
        self.max_length = max_length
        self.network: Any = None
        self.anchor = nn.Parameter(torch.empty(0), requires_grad=False)  # follows `.to(device)` until then

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"kind": "umt5"}

    def cache_key(self) -> str:
        return f"{super().cache_key()} cleaned"

    @functools.cached_property
    def tokenizer(self) -> Any:
        transformers = import_extra("transformers", "pretrained", "Wan's text encoder")
        path = Path(self.source)
        places = [self.source, *([str(path.parent)] if path.exists() else [])]
        found = (find_part(place, "tokenizer", TOKENIZER) for place in places)
        own_files = path if (path / "tokenizer_config.json").exists() else None
        source = own_files or next(filter(None, found), TOKENIZER)
        try:
            return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # it may come from an HTTP, tokenizer or file library
            raise InputError(
                f"the tokenizer {source} cannot be loaded ({type(error).__name__}): "
                f"put {TOKENIZER}'s files in a folder named tokenizer, beside {self.source}"
            ) from None

    def token_ids(self, caption: str) -> list[int]:
        """Wan's cleaning mends broken Unicode, HTML escapes and white space, and keeps the letter case."""
        ftfy = import_extra("ftfy", "pretrained", "Wan's text encoder")
        text = html.unescape(html.unescape(ftfy.fix_text(caption.encode(errors="replace").decode())))
        return self.tokenizer(" ".join(text.split())).input_ids

    def count_tokens(self, caption: str) -> int:
        return len(self.token_ids(caption))

    def load(self, precision: str) -> None:
        """Find and check the files, which stay memory-mapped."""
        self.count_tokens("")
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32  # it overflows in fp16
        loaded = read_weights(str(find_part(self.source, "text_encoder", TEXT_ENCODER_FILE) or self.source))
        stored = loaded.weights if isinstance(loaded, ExternalCheckpoint) else {}
        refuse_scaled_fp8(stored, self.source)
        weights = {rename_key(key, UMT5_RENAMES): value for key, value in stored.items()}
        self.weights = {
            key: value for key, value in weights.items() if key.startswith(("encoder.", "shared."))
        }
        with config_inference_errors(self.source, "UMT5 encoder", stored):
            self.settings = self.infer_settings()
        self.width = self.settings["d_model"]
        self.fingerprint = fingerprint(self.weights)

    def infer_settings(self) -> dict[str, Any]:
        depth = len(layer_indices(self.weights, "encoder.block."))
        last = f"encoder.block.{depth - 1}.layer."  # unlike T5, every layer has a position bias
        buckets, heads = self.weights[f"{last}0.SelfAttention.relative_attention_bias.weight"].shape
        return {
            "d_model": self.weights["shared.weight"].shape[1],
            "d_kv": len(self.weights[f"{last}0.SelfAttention.q.weight"]) // heads,
            "d_ff": len(self.weights[f"{last}1.DenseReluDense.wi_0.weight"]),
            "num_layers": depth,
            "num_heads": heads,
            "relative_attention_num_buckets": buckets,
        }

    def build_network(self) -> nn.Module:
        """Without the 2 GB of word embeddings, whose few rows `forward` reads from the file."""
        transformers = import_extra("transformers", "pretrained", "Wan's text encoder")
        config = transformers.UMT5Config(**self.settings, feed_forward_proj="gated-gelu", use_cache=False)

        def constructor() -> nn.Module:
            encoder = transformers.UMT5EncoderModel(config).encoder
            encoder.embed_tokens = None
            return encoder

        weights = {
            key.removeprefix("encoder."): x for key, x in self.weights.items() if key != "shared.weight"
        }
        network = build_with_weights(constructor, weights, self.source, keep_dtype=True)
        return network.requires_grad_(False).eval().to(self.anchor.device, self.dtype)

    @torch.no_grad()
    def forward(self, captions: list[str]) -> list[Tensor]:
        if self.network is None:
            self.network = self.build_network()
        features = []
        for caption in captions:
            *words, end = self.token_ids(caption)
            ids = torch.tensor([*words[: self.max_length - 1], end])
            embeddings = to_device(self.weights["shared.weight"][ids].to(self.dtype), self.anchor.device)
            with torch.autocast(autocast_device(embeddings), enabled=False):
                features.append(self.network(inputs_embeds=embeddings[None])[0][0].float())
        return features
