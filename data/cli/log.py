"""A run folder: claiming it, and its log and previews. Only rank 0 writes here."""

import errno
import fcntl
import json
import math
import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import profiler

from data.cli.report import write_report
from data.formats.parsers import read_jsonl
from data.formats.writer import clip_name, clip_path, write_clip
from models.runtime.checkpoint import list_checkpoints
from models.runtime.console import InputError, import_extra, list_some, pluralize, print0, progress_bar


def lock_run_dir(out: Path, training: bool = True) -> None:
    """Make the folder this process's until it ends, however it ends. A folder of other things is refused."""
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file; it must be a folder")
    out.mkdir(parents=True, exist_ok=True)
    others = [
        p.name for p in out.iterdir() if p.suffix not in (".log", ".out", ".err") and p.name[0] != "."
    ]
    if others and "run.lock" not in others and not any(out.glob("checkpoints/step-*/shard-0.pt")):
        raise InputError(
            f"--out {out} is not a run folder and holds {list_some(sorted(others), 3)}: give a new or empty one"
        )
    if {"metrics.json" if training else "metrics.jsonl"} & set(others):
        raise InputError(
            f"--out {out} holds {'an evaluation' if training else 'a training run'}: give another folder"
        )
    try:
        # The descriptor stays open. Unlike flock, this lock does not pass to workers, which may outlive a kill.
        fcntl.lockf(os.open(out / "run.lock", os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            busy = error.errno in (errno.EAGAIN, errno.EACCES) and not error.filename
            raise (
                InputError(f"--out {out} is in use by another launch: stop it first") if busy else error
            ) from None
        print0(f"the file system of {out} has no locks: take care to launch only one job into it")


class RunLog:
    """The progress bar, metrics.jsonl, samples/, report.html, and if asked wandb and a trace. Only rank 0's acts."""

    def __init__(
        self, out: Path, step: int, steps: int, settings: dict[str, Any], wandb: bool, profile: bool = False
    ) -> None:
        self.out, self.settings, self.active = out, settings, dist.get_rank() == 0
        self.bar = progress_bar("training", steps, step, "step")
        self.smooth_loss = math.nan
        self.wandb: Any = None
        self.trace = start_trace(out / "trace.json", steps - step) if profile and self.active else None
        if not self.active:
            return
        # What was logged after the checkpoint is about to happen again.
        metrics, kept = out / "metrics.jsonl", out / "metrics.partial"
        with kept.open("w") as file:
            file.writelines(json.dumps(line) + "\n" for line in read_jsonl(metrics) if line["step"] <= step)
        kept.replace(metrics)
        for folder in out.glob("samples/step-*"):
            if folder.name[5:].isdecimal() and int(folder.name[5:]) > step:
                shutil.rmtree(folder)
        if wandb:
            identity = out / "wandb-id"
            if not identity.exists() or not list_checkpoints(out):
                identity.write_text(uuid.uuid4().hex[:12])
            client = import_extra("wandb", "wandb", "--wandb")
            project = os.environ.get("WANDB_PROJECT", "nanoreel")
            try:
                self.wandb = client.init(
                    project=project,
                    name=out.name,
                    id=identity.read_text(),
                    resume="allow",
                    dir=out,
                    config=settings,
                )
            except client.Error as error:
                raise InputError(f"--wandb: {error}") from None

    def advance(self, loss: float) -> None:
        if self.trace:
            self.trace.step()
        if math.isfinite(loss):
            self.smooth_loss = (
                loss if math.isnan(self.smooth_loss) else 0.95 * self.smooth_loss + 0.05 * loss
            )
        self.bar.set_postfix_str(f"loss {self.smooth_loss:.4f}", refresh=False)
        self.bar.update()

    def write(self, record: dict[str, Any]) -> None:
        if not self.active:
            return
        record = {
            key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in record.items()
        }
        with (self.out / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")
        if self.wandb:
            self.wandb.log(record, step=record["step"])

    def previews(
        self, step: int, clips: list[np.ndarray], captions: list[str], fps: float, note: str = ""
    ) -> None:
        """uint8 (T, H, W, 3) clips, for the report."""
        if not self.active:
            return
        folder = self.out / "samples" / f"step-{step}"
        shown = []
        for position, (clip, caption) in enumerate(zip(clips, captions, strict=True)):
            path = clip_path(folder, clip_name(position, caption), len(clip))
            write_clip(path, clip, fps)
            shown.append({"file": path.name, "caption": caption})
        (folder / "index.jsonl").write_text(json.dumps({"step": step, "note": note, "clips": shown}) + "\n")
        if note:
            print0(f"step {step}: {note}")
        if self.wandb:
            client = import_extra("wandb", "wandb", "--wandb")
            media = {
                "videos": (client.Video, ".gif", {"format": "gif"}),
                "stills": (client.Image, ".png", {}),
            }
            for name, (kind, suffix, options) in media.items():
                entries = [entry for entry in shown if entry["file"].endswith(suffix)]
                if items := [
                    kind(str(folder / e["file"]), caption=e["caption"], **options) for e in entries
                ]:
                    self.wandb.log({name: items}, step=step)

    def report(self) -> None:
        if self.active:
            write_report(self.out, self.settings)

    def close(self) -> None:
        self.bar.close()
        if self.trace:
            self.trace.stop()
        if self.wandb:
            self.wandb.finish()


# Where the time goes: a trace of a few steps for Perfetto or chrome://tracing, and the means of an epoch.


TRACE_WARMUP_STEPS, TRACE_STEPS = (
    5,
    3,
)  # the first steps allocate, compile and start workers, so they are passed over


def start_trace(path: Path, steps: int) -> profiler.profile:
    """Call `step` after each of the `steps` that are left, and `stop` at the end."""

    def write(trace: profiler.profile) -> None:
        trace.export_chrome_trace(str(path))
        print0(f"a trace of {pluralize(min(steps, TRACE_STEPS), 'step')} is in {path}")

    def action(done: int) -> profiler.ProfilerAction:
        left = min(steps, TRACE_WARMUP_STEPS + TRACE_STEPS) - done
        if left == 1:
            return profiler.ProfilerAction.RECORD_AND_SAVE
        return profiler.ProfilerAction.RECORD if 1 < left <= TRACE_STEPS else profiler.ProfilerAction.NONE

    trace = profiler.profile(schedule=action, on_trace_ready=write, record_shapes=True, acc_events=True)
    trace.start()
    return trace


class EpochTimes:
    """The line with which PIDM's Ascend script ends an epoch."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.began, self.steps, self.waiting, self.working = time.perf_counter(), 0, 0.0, 0.0

    def add(self, record: dict[str, float]) -> None:
        self.steps += 1
        self.waiting += record["data_seconds"]
        self.working += record["step_seconds"] - record["data_seconds"]

    def end(self, epoch: int) -> str:
        means = f"mean data prep time {self.waiting / self.steps:.4f}, mean step time {self.working / self.steps:.4f}"
        line = f"epoch time {epoch}, {time.perf_counter() - self.began:.3f}, {means}"
        self.restart()
        return line
