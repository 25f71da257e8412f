"""The extras that take seconds to import, which the process that forks the ranks imports once."""

import ftfy  # noqa: F401
from transformers import AutoTokenizer, T5EncoderModel, UMT5EncoderModel  # noqa: F401
