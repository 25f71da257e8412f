"""Text encoders: `words`, which needs no download, and T5."""

import functools
import hashlib
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers import sinusoidal_embedding
from models.runtime.console import InputError, import_extra, list_some
from models.runtime.distributed import to_device
from models.runtime.pretrained import absolute_name, is_hub_name
from models.runtime.weights import fingerprint
from models.sequence_parallel import Group, all_reduce_sum

EXAMPLE = "google/flan-t5-small"
# A Chinese or Japanese character, a run of anything else but spaces and ASCII punctuation, or one punctuation mark.
TOKEN = re.compile(r"[\u3000-\u9fff]|[^\s\u3000-\u9fff!-/:-@\[-`{-~]+|\S")


def pad_features(features: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Join captions of (length, width) into a batch (B, L, width) and its mask (B, L), with L the longest."""
    padded = nn.utils.rnn.pad_sequence(features, batch_first=True)
    return padded, torch.arange(padded.shape[1]) < torch.tensor([len(f) for f in features])[:, None]


@functools.lru_cache(maxsize=4096)
def word_vector(word: str, width: int) -> np.ndarray:
    # Saved models depend on these vectors. NumPy promises never to change RandomState's stream.
    key = np.frombuffer(hashlib.sha256(word.encode(errors="replace")).digest(), dtype="<u4")
    return np.random.RandomState(key).standard_normal(width).astype(np.float32)


class TextEncoder(nn.Module):
    """Tokens can be counted as soon as it is made. After `load`, it maps captions to features (length, width)."""

    source: str
    width: int
    max_length: int
    fingerprint: str
    normalize = False

    def count_tokens(self, caption: str) -> int:
        raise NotImplementedError

    def load(self, precision: str) -> None:
        pass

    def describe(self) -> dict[str, Any]:
        return {"source": self.source, "normalize": self.normalize, "fingerprint": self.fingerprint}

    def cache_key(self) -> str:
        return f"{self.fingerprint} {self.max_length} {self.normalize}"


class WordEncoder(TextEncoder):
    """A fixed random vector for each word, plus its position. It has no weights and knows no synonyms."""

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__()
        self.source, self.width, self.max_length, self.fingerprint = (
            "words",
            width,
            max_length,
            f"words-{width}",
        )
        self.positions = torch.zeros(max_length, width)
        # At full strength, positions slow down the learning of the words.
        self.positions[:, : width - width % 2] = sinusoidal_embedding(torch.arange(max_length), width) / 4

    def tokens(self, caption: str) -> list[str]:
        return TOKEN.findall(unicodedata.normalize("NFKC", caption).casefold()) or [
            ""
        ]  # attention needs a key

    def count_tokens(self, caption: str) -> int:
        return len(self.tokens(caption))

    def forward(self, captions: list[str]) -> list[Tensor]:
        words = [self.tokens(caption)[: self.max_length] for caption in captions]
        vectors = [torch.from_numpy(np.stack([word_vector(word, self.width) for word in w])) for w in words]
        return [v + self.positions[: len(v)] for v in vectors]


class T5Encoder(TextEncoder):
    """The encoder of any T5, frozen. With `normalize`, each token's features have a root mean square of one."""

    def __init__(self, name: str, max_length: int, normalize: bool) -> None:
        super().__init__()
        self.source, self.max_length, self.normalize = absolute_name(name), max_length, normalize

    def fetch(self, auto_class: str, **options: Any) -> Any:
        transformers = import_extra("transformers", "pretrained", f"the text encoder {self.source}")
        transformers.logging.set_verbosity_error()  # it would list the decoder's weights as unused
        transformers.logging.disable_progress_bar()
        if not is_hub_name(self.source) and not Path(self.source).is_dir():
            raise InputError(
                f"--text-encoder {self.source}: give words, a T5's folder, or a hub name such as {EXAMPLE}"
            )
        try:
            return getattr(transformers, auto_class).from_pretrained(
                self.source, trust_remote_code=False, **options
            )
        except Exception as error:  # it passes on those of its HTTP, tokenizer and file libraries
            reason = str(error).strip().partition("\n")[0][:200]
            raise InputError(f"--text-encoder {self.source} cannot be loaded: {reason}") from None

    @functools.cached_property
    def tokenizer(self) -> Any:
        if "t5" not in (kind := self.fetch("AutoConfig").model_type):
            raise InputError(f"--text-encoder {self.source} is a {kind} model, not a T5 such as {EXAMPLE}")
        tokenizer = self.fetch("AutoTokenizer", padding_side="right")
        if (
            tokenizer.unk_token_id in tokenizer("a cat").input_ids
        ):  # without its files, it is made with no words
            raise InputError(
                f"--text-encoder {self.source} has no vocabulary: it needs tokenizer.json or spiece.model"
            )
        return tokenizer

    def count_tokens(self, caption: str) -> int:
        return len(self.tokenizer(caption.encode(errors="replace").decode()).input_ids)

    def load(self, precision: str) -> None:
        self.count_tokens("")
        self.network, info = self.fetch(
            "AutoModelForTextEncoding", dtype=torch.float32, output_loading_info=True
        )
        if info["missing_keys"]:
            raise InputError(
                f"--text-encoder {self.source} lacks the weights {list_some(sorted(info['missing_keys']), 3)}"
            )
        self.width, self.fingerprint = (
            self.network.config.d_model,
            fingerprint(dict(self.network.named_parameters())),
        )
        self.network.eval().to(
            torch.bfloat16 if precision == "bf16" else torch.float32
        )  # in fp16, T5 overflows

    @torch.no_grad()
    def forward(self, captions: list[str]) -> list[Tensor]:
        captions, device = (
            [caption.encode(errors="replace").decode() for caption in captions],
            self.network.device,
        )
        tokens = self.tokenizer(
            captions, max_length=self.max_length, truncation=True, padding=True, return_tensors="pt"
        )
        with torch.autocast(device.type, enabled=False):
            hidden = self.network(
                to_device(tokens.input_ids, device), to_device(tokens.attention_mask, device)
            )[0].float()
        hidden = F.rms_norm(hidden, hidden.shape[-1:]) if self.normalize else hidden
        return [
            row[:length] for row, length in zip(hidden, tokens.attention_mask.sum(1).tolist(), strict=True)
        ]


# A batch through the frozen encoders. The ranks of a sequence-parallel group each take a share of the work.


def encode_text(
    encoder: TextEncoder, captions: list[str], device: torch.device, group: Group | None
) -> list[Tensor]:
    """Each caption's features (length, width)."""
    if group is None:
        return encoder(captions)
    lengths = [min(encoder.count_tokens(caption), encoder.max_length) for caption in captions]
    features = torch.zeros(len(captions), max(lengths), encoder.width, device=device)
    if own := captions[group.rank() :: group.size()]:
        share = to_device(pad_features(encoder(own))[0], device)
        features[group.rank() :: group.size(), : share.shape[1]] = share
    return [row[:length] for row, length in zip(all_reduce_sum(features, group), lengths, strict=True)]
