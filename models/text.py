"""Text encoders: captions -> features (B, L, width) and a mask (B, L), with L the longest caption of the batch."""

import functools
import hashlib
import re
import unicodedata

import numpy as np
import torch
from torch import Tensor, nn

from models.layers import sinusoid

# A Chinese or Japanese character, a run of anything else but spaces and ASCII punctuation, or one punctuation mark.
TOKEN = re.compile(r"[\u3000-\u9fff]|[^\s\u3000-\u9fff!-/:-@\[-`{-~]+|\S")


def pad_features(features: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Join captions of (length, width) into a batch and its mask."""
    padded = nn.utils.rnn.pad_sequence(features, batch_first=True)
    return padded, torch.arange(padded.shape[1]) < torch.tensor([len(f) for f in features])[:, None]


@functools.lru_cache(maxsize=4096)
def word_vector(word: str, width: int) -> np.ndarray:
    # Saved models depend on these vectors. NumPy promises never to change RandomState's stream.
    key = np.frombuffer(hashlib.sha256(word.encode(errors="replace")).digest(), dtype="<u4")
    return np.random.RandomState(key).standard_normal(width).astype(np.float32)


class WordEncoder(nn.Module):
    """A fixed random vector for each word, plus its position. It has no weights and knows no synonyms."""

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__()
        self.width, self.max_length = width, max_length
        self.positions = sinusoid(torch.arange(max_length), width) / 4  # a louder one slows down learning the words

    def tokens(self, caption: str) -> list[str]:
        return TOKEN.findall(unicodedata.normalize("NFKC", caption).casefold()) or [""]  # attention needs a key

    def forward(self, captions: list[str]) -> list[Tensor]:
        """Each caption's features (length, width)."""
        words = [self.tokens(caption)[: self.max_length] for caption in captions]
        vectors = [torch.from_numpy(np.stack([word_vector(word, self.width) for word in w])) for w in words]
        return [v + self.positions[: len(v)] for v in vectors]
