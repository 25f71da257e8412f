"""Frozen text encoders, which turn captions into features: T5, and `words`, which needs no download."""

import functools
import hashlib
import os
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers import sinusoidal_embedding
from models.runtime.config import Config
from models.runtime.console import InputError, import_extra, list_some
from models.runtime.distributed import to_device
from models.runtime.pretrained import (
    ExternalCheckpoint,
    absolute_name,
    failure_cause,
    is_hub_name,
    read_weights,
)
from models.runtime.weights import fingerprint
from models.sequence_parallel import Group, all_reduce_sum

EXAMPLE = "google/flan-t5-small"  # the T5 that error messages suggest
# A token of `words` is one Chinese or Japanese character, a run of other characters without spaces or ASCII
# punctuation, or one punctuation mark.
TOKEN = re.compile(r"[\u3000-\u9fff]|[^\s\u3000-\u9fff!-/:-@\[-`{-~]+|\S")


@dataclass(frozen=True)
class TextConfig(Config):
    """A model's entry for its text encoder."""

    source: str  # "words", a path or a hub name
    kind: Literal["t5", "umt5"] = "t5"  # of a source other than "words"
    normalize: bool = False
    fingerprint: str | None = None  # known once the weights are loaded


class TextEncoder(nn.Module):
    """Maps each caption to features (length, width) after `load`. Tokens can be counted before that."""

    source: str  # "words", a folder or a hub name
    width: int
    max_length: int  # longer captions are truncated to this many tokens
    fingerprint: str  # identifies the weights, in checkpoints and cache keys
    normalize = False

    def count_tokens(self, caption: str) -> int:
        raise NotImplementedError

    def load(self, precision: str) -> None:
        pass

    def cache_key(self) -> str:
        return f"{self.fingerprint} {self.max_length} {self.normalize}"


@functools.lru_cache(maxsize=4096)
def word_vector(word: str, width: int) -> np.ndarray:
    # Saved models depend on these vectors. NumPy promises never to change RandomState's stream.
    seed = np.frombuffer(hashlib.sha256(word.encode(errors="replace")).digest(), dtype="<u4")
    return np.random.RandomState(seed).standard_normal(width).astype(np.float32)


class WordEncoder(TextEncoder):
    """A fixed random vector per word, plus a position embedding. It has no weights and knows no synonyms."""

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__()
        self.source = "words"
        self.width = width
        self.max_length = max_length
        self.fingerprint = f"words-{width}"
        self.positions = torch.zeros(max_length, width)
        # At full strength, the position embedding slows down the learning of the words.
        self.positions[:, : width - width % 2] = sinusoidal_embedding(torch.arange(max_length), width) / 4

    def tokens(self, caption: str) -> list[str]:
        words = TOKEN.findall(unicodedata.normalize("NFKC", caption).casefold())
        return words or [""]  # cross-attention needs at least one key

    def count_tokens(self, caption: str) -> int:
        return len(self.tokens(caption))

    def forward(self, captions: list[str]) -> list[Tensor]:
        features = []
        for caption in captions:
            words = self.tokens(caption)[: self.max_length]
            vectors = np.stack([word_vector(word, self.width) for word in words])
            features.append(torch.from_numpy(vectors) + self.positions[: len(words)])
        return features


class T5Encoder(TextEncoder):
    """The encoder of any T5. With `normalize`, each token's features have a root mean square of one."""

    def __init__(self, name: str, max_length: int, normalize: bool) -> None:
        super().__init__()
        self.source = absolute_name(name)
        self.max_length = max_length
        self.normalize = normalize

    def fetch(self, auto_class: str, **options: Any) -> Any:
        """Call `transformers.<auto_class>.from_pretrained`, and turn any failure into an InputError."""
        transformers = import_extra("transformers", "pretrained", f"the text encoder {self.source}")
        transformers.logging.set_verbosity_error()  # it would list the decoder's weights as unused
        transformers.logging.disable_progress_bar()
        if not is_hub_name(self.source) and not Path(self.source).is_dir():
            raise InputError(
                f"--text-encoder {self.source}: give words, a T5's folder, or a hub name such as {EXAMPLE}"
            )
        try:
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(self.source, trust_remote_code=False, **options)
        except Exception as error:  # it may come from an HTTP, tokenizer or file library
            raise InputError(
                f"--text-encoder {self.source} cannot be loaded: {failure_cause(error)}"
            ) from None

    @functools.cached_property
    def tokenizer(self) -> Any:
        kind = self.fetch("AutoConfig").model_type
        if "t5" not in kind:
            raise InputError(f"--text-encoder {self.source} is a {kind} model, not a T5 such as {EXAMPLE}")
        tokenizer = self.fetch("AutoTokenizer", padding_side="right")
        # If the tokenizer's files are missing, transformers builds one that knows no words.
        if tokenizer.unk_token_id in tokenizer("a cat").input_ids:
            raise InputError(
                f"--text-encoder {self.source} has no vocabulary: it needs tokenizer.json or spiece.model"
            )
        return tokenizer

    def count_tokens(self, caption: str) -> int:
        return len(self.tokenizer(caption.encode(errors="replace").decode()).input_ids)

    def load(self, precision: str) -> None:
        self.count_tokens("")  # checks the tokenizer before the weights are loaded
        os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # or .bin weights would start a second download
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32  # T5 overflows in fp16
        self.network, info = self.fetch("AutoModelForTextEncoding", dtype=dtype, output_loading_info=True)
        if info["missing_keys"]:
            missing = list_some(sorted(info["missing_keys"]), 3)
            raise InputError(f"--text-encoder {self.source} lacks the weights {missing}")
        self.width = self.network.config.d_model
        self.network.eval()

        # The fingerprint must not depend on the precision, so it is taken from the memory-mapped files.
        stored = cast(ExternalCheckpoint, read_weights(self.source)).weights
        if "shared.weight" not in stored:  # a file holds the tied embedding under either name
            stored["shared.weight"] = stored["encoder.embed_tokens.weight"]
        self.fingerprint = fingerprint(
            {key: stored.get(key, x) for key, x in self.network.named_parameters()}
        )

    @torch.no_grad()
    def forward(self, captions: list[str]) -> list[Tensor]:
        captions = [caption.encode(errors="replace").decode() for caption in captions]  # valid UTF-8 only
        tokens = self.tokenizer(
            captions, max_length=self.max_length, truncation=True, padding=True, return_tensors="pt"
        )
        device = self.network.device
        input_ids = to_device(tokens.input_ids, device)
        attention_mask = to_device(tokens.attention_mask, device)
        with torch.autocast(device.type, enabled=False):
            features = self.network(input_ids, attention_mask)[0].float()  # (B, L, width)
        if self.normalize:
            features = F.rms_norm(features, features.shape[-1:])
        lengths = tokens.attention_mask.sum(1).tolist()
        return [row[:length] for row, length in zip(features, lengths, strict=True)]


def pad_features(features: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Pad features (length, width) to the longest. Returns (B, L, width) and the token mask (B, L)."""
    padded = nn.utils.rnn.pad_sequence(features, batch_first=True)
    lengths = torch.tensor([len(row) for row in features])
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


def batch_features(
    features: list[Tensor], max_length: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """`pad_features` on the device. On CUDA, L is rounded up to a multiple of 64, at most `max_length`.

    The mask is None if nothing is padded, because any mask rules out flash attention.
    """
    padded, mask = pad_features(features)
    if device.type == "cuda":  # cuDNN's attention builds a plan for every new length
        length = padded.shape[1]
        extra = min(-length % 64, max_length - length)
        padded, mask = F.pad(padded, (0, 0, 0, extra)), F.pad(mask, (0, extra))
    return to_device(padded, device), None if mask.all() else to_device(mask, device)


def encode_text(
    encoder: TextEncoder, captions: list[str], device: torch.device, group: Group | None
) -> list[Tensor]:
    """Each caption's features (length, width). The ranks of a sequence-parallel group share the work."""
    if group is None:
        return encoder(captions)
    lengths = [min(encoder.count_tokens(caption), encoder.max_length) for caption in captions]
    features = torch.zeros(len(captions), max(lengths), encoder.width, device=device)
    local_rows = slice(group.rank(), None, group.size())
    if local_captions := captions[local_rows]:
        local_features, _ = pad_features(encoder(local_captions))
        features[local_rows, : local_features.shape[1]] = to_device(local_features, device)
    features = all_reduce_sum(features, group)
    return [row[:length] for row, length in zip(features, lengths, strict=True)]
