"""Write a manifest with a row for each shot of some recordings, and a page that shows them. No file is changed.

python -m data.cli.split recordings --out clips.jsonl    in a checkout
nanoreel split recordings --out clips.jsonl              installed
"""

import base64
import hashlib
import io
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

from PIL import Image

from data.cli.flags import Encoding
from data.cli.page import page
from data.cli.parser import Parser, flag
from data.formats.manifest import read_manifest
from data.formats.media import as_unreadable, probe
from data.formats.paths import find_path
from data.formats.probe import UnreadableError
from data.formats.rows import Layout, Row
from data.shots import Shot, find_shots
from models.runtime.config import Amount, Config
from models.runtime.console import pluralize, print0, progress_bar, require, short_errors
from models.runtime.files import replacing

SEAL = "<!-- the shots of the manifest {} -->"  # ends the page, and tells a later launch whether that was edited


@dataclass(frozen=True)
class Args(Config):
    """splitting"""

    out: Path = flag(Path("clips.jsonl"), "the manifest to write; the page gets its name, with .html")
    caption: str = flag("", "text to put before every caption, such as a trigger word")
    min_seconds: Amount = flag(1.0, "shorter shots are left out")
    caption_column: str | None = flag(
        None, "manifest column with the captions (default: found by its name)"
    )
    encoding: Encoding | None = flag(None, "encoding of text files that are not Unicode, such as cp1252")


def seal(manifest: Path) -> str:
    return SEAL.format(hashlib.sha256(manifest.read_bytes()).hexdigest())


def check_replaceable(manifest: Path, report: Path) -> None:
    last_line = report.read_text("utf-8", "replace").rpartition("\n")[2] if report.exists() else ""
    is_ours = last_line.startswith(SEAL.partition("{")[0])
    require(is_ours or not report.exists(), f"{report} exists, and is another page: give another --out")
    message = f"{manifest} has been edited, or is another manifest: give another --out, or delete it"
    require(not manifest.exists() or last_line == seal(manifest), message)


def split_row(row: Row, min_seconds: float) -> Iterator[tuple[Shot | None, float]]:
    """A file's shots, each with its frame rate. A still, or a row that is a segment already, stays as it is."""
    file = find_path(Path(row.path))
    if row.problem or row.member:
        raise UnreadableError(file, row.problem or "a manifest cannot name a file inside a shard")
    info = probe(file)
    if info.frames == 1 or row.cut or row.crop:
        yield None, info.fps
        return
    with as_unreadable(file), progress_bar(file.name[:40], info.frames, unit="frame", delay=1) as bar:
        for shot in find_shots(file, info, min_seconds, bar.update):
            yield shot, info.fps


def figure(shot: Shot, fps: float, label: str, caption: str) -> str:
    width, height = shot.strip[0].size
    strip = Image.new("RGB", ((width + 2) * len(shot.strip) - 2, height), "grey")
    for index, frame in enumerate(shot.strip):
        strip.paste(frame, (index * (width + 2), 0))
    content = io.BytesIO()
    strip.save(content, "JPEG", quality=70)
    minutes, seconds = divmod(shot.first / fps, 60)
    facts = f"{(shot.end - shot.first) / fps:.1f} s from {minutes:.0f}:{seconds:04.1f}, cut {[shot.first, shot.end]}"
    facts += f", crop {list(shot.crop)}" if shot.crop else ""
    return (
        f'<figure class="{"shot left-out" if shot.fault else "shot"}">'
        f"<figcaption><strong>{label}</strong> {facts}<br>{escape(caption)}</figcaption>"
        f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"></figure>\n'
    )


def split(folder: Path, args: Args) -> Counter[str]:
    """Write the manifest and its page. Returns the number of "rows", and that of shots with each fault."""
    report = args.out.with_suffix(".html")
    check_replaceable(args.out, report)
    if folder.resolve() in args.out.resolve().parents:  # it would be read as the folder's manifest
        args.out.unlink(missing_ok=True)
    rows = list(read_manifest(folder, Layout(caption_column=args.caption_column, encoding=args.encoding)))
    counts = Counter[str]()
    seconds = []  # of each shot that is kept
    with (
        replacing(report) as partial_report,
        replacing(args.out) as partial,
        partial_report.open("w", encoding="utf-8", errors="replace") as html,
    ):
        html.write(page(args.out.name, "Each line of the manifest, and the shots that were left out.", ""))
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as manifest:
            for row in rows:
                path = os.path.relpath(row.path, args.out.parent)
                caption = " ".join(filter(None, [args.caption, row.caption]))
                html.write(f"<h2>{escape(row.name)}</h2>")
                try:
                    for shot, fps in split_row(row, args.min_seconds):
                        counts[shot and shot.fault or "rows"] += 1
                        if shot and shot.fault:
                            html.write(figure(shot, fps, f"Left out as {shot.fault}:", ""))
                            continue
                        cut, crop = ((shot.first, shot.end), shot.crop) if shot else (row.cut, row.crop)
                        cells = {"path": path, "text": caption, "cut": cut or None, "crop": crop or None}
                        manifest.write(json.dumps(cells, ensure_ascii=False) + "\n")
                        counts["uncaptioned"] += not row.caption
                        seconds += [(shot.end - shot.first) / fps] if shot else []
                        label = f"Line {counts['rows']}:"
                        html.write(
                            figure(shot, fps, label, caption) if shot else f"<p>{label} as it was.</p>"
                        )
                except UnreadableError as error:
                    print0(f"skipped {error}")
                    html.write(f"<p>Skipped: {escape(error.reason)}</p>")
                    counts["skipped"] += 1
        require(counts["rows"], f"{folder} has no usable shot: {describe(counts)}")
        html.write("\n" + seal(partial))
    if seconds:
        print0(f"the shots last from {min(seconds):.1f} to {max(seconds):.1f} seconds")
    if counts["uncaptioned"]:
        print0(
            f"the files of {pluralize(counts['uncaptioned'], 'row')} have no caption: write their `text`"
        )
    return counts


def describe(counts: Counter[str]) -> str:
    faults = ", ".join(f"{counts[fault]:,} {fault}" for fault in ("too short", "black", "frozen"))
    return f"{pluralize(counts['rows'], 'row')}; left out {faults}; {pluralize(counts['skipped'], 'file')} skipped"


def main() -> None:
    parser = Parser(__doc__, Args)
    parser.add_argument(
        "folder", type=Path, help="the recordings: a folder, a manifest or one file (required)"
    )
    typed = parser.typed()
    folder = typed.pop("folder")
    args = Args.of(typed)
    require(args.out.suffix == ".jsonl", f"--out {args.out} must end in .jsonl")
    counts = split(folder, args)
    print0(f"{args.out}: {describe(counts)}. Check them in {args.out.with_suffix('.html')}")


if __name__ == "__main__":
    with short_errors("Close other programs"):
        main()
