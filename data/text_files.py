"""Text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path
from typing import TextIO

from models.messages import InputError
from models.prompts import prompt_at

MAX_CAPTION = 20_000  # characters
MAX_SETTINGS_BYTES = 1 << 20
MAX_PROMPTS_BYTES = 64 << 20
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def find_encoding(path: Path) -> str:
    """UTF-8, -16 or -32, or else Windows-1252 if the text looks Western. Other code pages cannot be told apart."""
    with path.open("rb") as file:
        head = file.read(1 << 16)
        encoding = next((name for mark, name in MARKS.items() if head.startswith(mark)), "utf-8-sig")
        if encoding == "utf-8-sig" and head.count(0) > len(head) // 8:  # UTF-16 without its mark
            encoding = "utf-16-be" if head[::2].count(0) > head[1::2].count(0) else "utf-16-le"
        for candidate in [encoding, "cp1252"] if encoding == "utf-8-sig" else [encoding]:
            file.seek(0)
            try:
                chunks = codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), candidate)
                if all("\0" not in text and (candidate != "cp1252" or western(text)) for text in chunks):
                    return candidate
            except UnicodeError:
                continue
    raise InputError(f"{path} is not text in an encoding that can be recognised: save it as UTF-8")


def western(text: str) -> bool:
    """Western text has accents here and there. Other scripts, and UTF-8 with a stray byte, decode to runs of them."""
    high = text.encode("cp1252").translate(bytes(byte >= 128 for byte in range(256)))
    return b"\1\1\1" not in high and not any(f"Ã{c}" in text for c in "©¨¤¶¼±§¡³")


def open_text(path: Path, limit: int) -> TextIO:
    """Every kind of line ending reads as a newline."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes for a file of its kind")
    return path.open(encoding=find_encoding(path))


def read_text(path: Path, limit: int = MAX_SETTINGS_BYTES) -> str:
    with open_text(path, limit) as file:
        return file.read()


def read_prompts(path: Path) -> list[str]:
    """One a line. Blank lines do not count."""
    prompts = [line.strip() for line in read_text(path, MAX_PROMPTS_BYTES).split("\n") if line.strip()]
    if not prompts:
        raise InputError(f"--prompts {path} is empty: write one prompt a line")
    if max(map(len, prompts)) > MAX_CAPTION:
        raise InputError(f"--prompts {path} has a line longer than the limit of {MAX_CAPTION:,} characters")
    for prompt in prompts:
        prompt_at(prompt, 0)  # a mistake in its loops shows now, and not at the first preview
    return prompts
