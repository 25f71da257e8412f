"""Prompts as Open-Sora's weights expect them: with scores appended, cleaned like its captions, and changing by loop."""

import html
import re
import unicodedata
from urllib.parse import unquote_plus

from models.messages import InputError

REPLACEMENTS = {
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


def clean(text: str) -> str:
    """Plain English prose is only lower-cased."""
    text = unicodedata.normalize("NFC", html.unescape(unquote_plus(text))).lower()
    for pattern, replacement in REPLACEMENTS.items():
        text = re.sub(pattern, replacement, text)
    if len(re.findall("[-_]", text)) > 3:  # words joined as in a file name
        text = re.sub("[-_]", " ", text)
    return " ".join(text.split())


def with_scores(prompt: str, aes: float | None, flow: float | None, camera_motion: str | None) -> str:
    """A score that the prompt already states is not added again."""
    numbers = {"aesthetic score": aes, "motion score": flow}
    scores = {name: f"{value:.1f}" for name, value in numbers.items() if value} | {"camera motion": camera_motion}
    return prompt + "".join(
        f" {name}: {value}." for name, value in scores.items() if value and f"{name}:" not in prompt
    )


def prompt_at(prompt: str, loop: int) -> str:
    """In |0|a cat|2|a dog, the cat is for loops 0 and 1, and the dog from loop 2 on."""
    if not prompt.startswith("|0|"):
        return prompt
    parts = re.split(r"\|([0-9]{1,9})\|", prompt)[1:]
    starts = [int(start) for start in parts[::2]]
    if starts != sorted(set(starts)):
        raise InputError(f"the loops of the prompt {prompt[:60]!r} must rise, as in |0|a cat|2|a dog")
    return parts[1::2][sum(start <= loop for start in starts) - 1].strip()
