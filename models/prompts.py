"""From a prompt to the caption that the text encoder reads: Open-Sora's cleaning and scores, and loops."""

import html
import re
import unicodedata
from urllib.parse import unquote_plus

from models.runtime.console import InputError

CAPTION_REPLACEMENTS = {
    r"<person>": "person",
    r"(https?://|www\.)\S+|\b[\w-]{1,63}\.(com|co|ru|net|org|edu|gov|it)\b\S*": "",  # addresses
    r"</?[a-z][^<>]*>|@\w+": "",  # HTML and @names
    r"[\u31c0-\u9fff]+": "",  # CJK ideographs
    r"[\u058a\u05be\u2010-\u2015\u2e17\u2e3a\u2e3b\u301c\u3030\ufe58\ufe63\uff0d]+": "-",
    r"[`´«»“”¨]": '"',
    r"[‘’]": "'",
    r"\b\d{1,3}(\.\d{1,3}){3}\b|#\d{1,3}\b|#\d{5,}\b|\b\d{6,}\b": "",  # IP addresses and long numbers
    r"(?<!\S)\S+\.(png|jpg|jpeg|bmp|webp|eps|pdf|apk|mp4)\b": "",
    r"\b([a-z]{1,3}\d{3,15}|[a-z]+\d+[a-z]+|\d+[a-z]+\d+)\b": "",  # codes such as jc6640
    r"(worldwide )?(free )?shipping|(free )?download( free)?|\bclick (for|on) \w+|\bpage \d+\b": "",
    r"[#®•©™&@·º½¾¿¡§~()\[\]{}|\\/*]+|\.{2,}|\s\.\s": " ",
    r"(?<=\D[,.])(?=\w)": " ",
}


def clean_caption(text: str) -> str:
    """Clean a prompt as Open-Sora cleaned its training captions. Plain English prose is only lower-cased."""
    text = unicodedata.normalize("NFC", html.unescape(unquote_plus(text))).lower()
    for pattern, replacement in CAPTION_REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    if len(re.findall("[-_]", text)) > 3:  # words joined as in a file name
        text = re.sub("[-_]", " ", text)
    return " ".join(text.split())


def append_scores(prompt: str, aes: float | None, flow: float | None, camera_motion: str | None) -> str:
    """Append the scores that end Open-Sora's training captions, except any that the prompt states."""
    caption = prompt
    if aes and "aesthetic score:" not in prompt:
        caption += f" aesthetic score: {aes:.1f}."
    if flow and "motion score:" not in prompt:
        caption += f" motion score: {flow:.1f}."
    if camera_motion and "camera motion:" not in prompt:
        caption += f" camera motion: {camera_motion}."
    return caption


def prompt_for_loop(prompt: str, loop: int) -> str:
    """The prompt "|0|a cat|2|a dog" gives "a cat" for loops 0 and 1, and "a dog" from loop 2 on."""
    if not prompt.startswith("|0|"):
        return prompt
    parts = re.split(r"\|([0-9]{1,9})\|", prompt)[1:]
    starts = [int(start) for start in parts[::2]]
    if starts != sorted(set(starts)):
        raise InputError(f"the loops of the prompt {prompt[:60]!r} must rise, as in |0|a cat|2|a dog")
    started = [text for start, text in zip(starts, parts[1::2], strict=True) if start <= loop]
    return started[-1].strip()
