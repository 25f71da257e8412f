"""Wan's frozen encoders from any of their file layouts: the VAE's config, and the UMT5 text encoder."""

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
from models.runtime.fp8 import dequantize, read_scales
from models.runtime.pretrained import (
    ExternalCheckpoint,
    absolute_name,
    check_exists,
    config_inference_errors,
    failure_cause,
    find_part,
    is_hub_name,
    layer_indices,
    read_weights,
    rename_key,
)
from models.runtime.weights import StateDict, build_with_weights, remembered_fingerprint
from models.text_encoder import TextEncoder
from models.vae.wan import WanVAEConfig
from models.vae.wan22 import Wan22VAEConfig

VAE_FILES = ("Wan2.1_VAE.pth", "Wan2.2_VAE.pth")
TEXT_ENCODER_FILE = "models_t5_umt5-xxl-enc-bf16.pth"
TOKENIZER = "google/umt5-xxl"  # a hub name, and also a subfolder of the original's layout
T5_UNKNOWN = 2  # transformers 5 gives this id to unknown text in any T5's vocabulary, but UMT5's is 3

# From diffusers' names to the original's. Each VAE's reader then numbers the blocks of its levels.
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


def _read_vae_21(weights: StateDict) -> tuple[WanVAEConfig, StateDict]:
    per_level = len(layer_indices(weights, "decoder.up_blocks.0.resnets.")) + 1

    def number(match: re.Match[str]) -> str:
        place = int(match[2]) if match[2] else per_level - 1
        return f".upsamples.{int(match[1]) * per_level + place}."

    block = r"\.up_blocks\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0)\."
    weights = {re.sub(block, number, key): value for key, value in weights.items()}
    down = "encoder.downsamples."
    blocks = layer_indices(weights, down, "residual")
    resamples = layer_indices(weights, down, "resample")
    level_ends = [index - 1 for index in resamples] + blocks[-1:]
    config = WanVAEConfig(
        widths=tuple(len(weights[f"{down}{index}.residual.6.weight"]) for index in level_ends),
        res_blocks=len(blocks) // len(level_ends),
        temporal_downsample=tuple(f"{down}{index}.time_conv.weight" in weights for index in resamples),
    )
    return config, weights


def _read_vae_22(weights: StateDict) -> tuple[WanVAEConfig, StateDict]:
    down, up = "encoder.downsamples.", "decoder.upsamples."
    renames = {r"\.up_blocks\.": ".upsamples.", r"(\.\w+samples)(\.\d+)\.resnets": r"\1\2\1"}
    weights = {rename_key(key, renames): value for key, value in weights.items()}
    count = len(layer_indices(weights, f"{down}0.downsamples.", "residual"))
    resamplers = {
        r"\.downsampler\.": f".downsamples.{count}.",
        r"\.upsampler\.": f".upsamples.{count + 1}.",
    }
    weights = {rename_key(key, resamplers): value for key, value in weights.items()}
    levels = layer_indices(weights, down)
    config = Wan22VAEConfig(
        widths=tuple(len(weights[f"{down}{n}.downsamples.0.residual.6.weight"]) for n in levels),
        decoder_widths=tuple(len(weights[f"{up}{n}.upsamples.0.residual.6.weight"]) for n in levels),
        res_blocks=count,
        temporal_downsample=tuple(
            f"{down}{n}.downsamples.{count}.time_conv.weight" in weights for n in levels[:-1]
        ),
    )
    return config, weights


def read_wan_vae(loaded: ExternalCheckpoint, name: str) -> tuple[dict[str, Any], StateDict]:
    """The fields of WanVAEConfig or of Wan22VAEConfig, and the weights under the original's keys."""
    weights = {rename_key(key, VAE_RENAMES): value for key, value in loaded.weights.items()}
    with config_inference_errors(name, "Wan VAE", weights):
        folds_pixels = weights["encoder.conv1.weight"].shape[1] == 12
        config, weights = _read_vae_22(weights) if folds_pixels else _read_vae_21(weights)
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

    def cache_key(self) -> str:
        return f"{super().cache_key()} cleaned"

    @functools.cached_property
    def tokenizer(self) -> Any:
        transformers = import_extra("transformers", "pretrained", "Wan's text encoder")
        if not is_hub_name(self.source):
            check_exists(self.source)  # or a mistyped path would get the hub's tokenizer
        path = Path(self.source)
        places = [self.source, *([str(path.parent)] if path.exists() else [])]
        found = (find_part(place, "tokenizer", TOKENIZER) for place in places)
        own_files = path if (path / "tokenizer_config.json").exists() else None
        source = own_files or next(filter(None, found), TOKENIZER)
        try:
            return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # it may come from an HTTP, tokenizer or file library
            raise InputError(
                f"the tokenizer {source} cannot be loaded ({failure_cause(error)}): "
                f"put {TOKENIZER}'s files in a folder named tokenizer, beside {self.source}"
            ) from None

    def token_ids(self, caption: str) -> list[int]:
        """Wan's cleaning mends broken Unicode, HTML escapes and white space, and keeps the letter case."""
        ftfy = import_extra("ftfy", "pretrained", "Wan's text encoder")
        text = html.unescape(html.unescape(ftfy.fix_text(caption.encode(errors="replace").decode())))
        ids = self.tokenizer(" ".join(text.split())).input_ids
        return [self.tokenizer.unk_token_id if token == T5_UNKNOWN else token for token in ids]

    def count_tokens(self, caption: str) -> int:
        return len(self.token_ids(caption))

    def load(self, precision: str) -> None:
        """Find and check the files, which stay memory-mapped."""
        self.count_tokens("")
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32  # it overflows in fp16
        loaded = read_weights(str(find_part(self.source, "text_encoder", TEXT_ENCODER_FILE) or self.source))
        stored, _, files = loaded if isinstance(loaded, ExternalCheckpoint) else ExternalCheckpoint({}, {})
        weights = {rename_key(key, UMT5_RENAMES): value for key, value in stored.items()}
        with config_inference_errors(self.source, "UMT5 encoder", stored):
            weights = read_scales(weights, files, blocks="encoder.")
            self.weights = {key: x for key, x in weights.items() if key.startswith(("encoder.", "shared."))}
            self.settings = self.infer_settings()
        self.width = self.settings["d_model"]
        self.fingerprint = remembered_fingerprint(self.weights, files)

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
        network = build_with_weights(
            constructor, dequantize(weights, self.dtype), self.source, keep_dtype=True
        )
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
