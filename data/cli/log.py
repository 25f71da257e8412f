"""A run folder's lock, logged metrics, previews, wandb and profiler traces. Only rank 0 writes."""

import errno
import fcntl
import json
import math
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import profiler

from data.cli.provenance import record_launch
from data.cli.report import write_report
from data.formats.parsers import read_jsonl
from data.formats.writer import clip_name, clip_path, write_clip
from models.runtime.checkpoint import list_checkpoints
from models.runtime.console import (
    InputError,
    import_extra,
    list_some,
    pluralize,
    print0,
    progress_bar,
    warn_on_failure,
)
from models.runtime.files import replacing

TRACE_WARMUP_STEPS = 5  # not traced, because the first steps allocate, compile and start workers
TRACE_STEPS = 3


def lock_run_dir(out: Path, training: bool = True) -> None:
    """Lock the directory until this process ends, however it ends. Refuse one that holds other things."""
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file; it must be a folder")
    out.mkdir(parents=True, exist_ok=True)
    job_logs = (".log", ".out", ".err")
    names = [path.name for path in out.iterdir() if path.suffix not in job_logs and path.name[0] != "."]
    if names and "run.lock" not in names and not any(out.glob("checkpoints/step-*/shard-0.pt")):
        shown = list_some(sorted(names), 3)
        raise InputError(f"--out {out} is not a run folder and holds {shown}: give a new or empty one")
    if training and "metrics.json" in names:
        raise InputError(f"--out {out} holds an evaluation: give another folder")
    if not training and "metrics.jsonl" in names:
        raise InputError(f"--out {out} holds a training run: give another folder")
    try:
        # The descriptor is left open, since closing it would release the lock. Unlike flock, lockf is not
        # inherited by loader workers, which may outlive a killed trainer.
        descriptor = os.open(out / "run.lock", os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES) and not error.filename:  # from lockf, not from open
            raise InputError(f"--out {out} is in use by another launch: stop it first") from None
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        print0(f"the file system of {out} has no locks: take care to launch only one job into it")
    for partial in out.glob(".*.partial"):  # which a killed launch left
        partial.unlink()


def _discard_logs_after(out: Path, step: int) -> None:
    """A resumed run repeats the steps after its checkpoint, and will log them again."""
    metrics = out / "metrics.jsonl"
    with replacing(metrics) as partial, partial.open("w") as file:
        file.writelines(
            json.dumps(line) + "\n" for line in read_jsonl(metrics) if step and line["step"] <= step
        )
    for folder in [*out.glob("samples/step-*"), *out.glob("launches/step-*")]:
        number = folder.name.removeprefix("step-")
        if number.isdecimal() and int(number) > step:
            shutil.rmtree(folder)


def _start_wandb(out: Path, config: dict[str, Any]) -> Any:
    """The run's id is kept in a file, so that a resumed training continues the same wandb run."""
    id_file = out / "wandb-id"
    if not id_file.exists() or not list_checkpoints(out):
        id_file.write_text(uuid.uuid4().hex[:12])
    wandb = import_extra("wandb", "wandb", "--wandb")
    project = os.environ.get("WANDB_PROJECT", "nanoreel")
    run_id = id_file.read_text()
    try:
        return wandb.init(project=project, name=out.name, id=run_id, resume="allow", dir=out, config=config)
    except wandb.Error as error:
        raise InputError(f"--wandb: {error}") from None


class RunLog:
    """The progress bar, metrics.jsonl, samples/ and report.html, and optionally wandb and a profiler trace.

    Training starts or resumes at `step` and ends at `steps`. On ranks other than 0, nothing is written.
    """

    def __init__(
        self, out: Path, step: int, steps: int, settings: dict[str, Any], wandb: bool, profile: bool
    ) -> None:
        self.out = out
        self.settings = settings
        self.active = dist.get_rank() == 0
        self.bar = progress_bar("training", total=steps, initial=step, unit="step")
        self.epoch = 0
        self.smooth_loss = math.nan
        self.last_record: dict[str, Any] = {}
        self.last_offset = 0  # where its line starts in metrics.jsonl
        self.wandb: Any = None
        self.trace = start_trace(out / "trace.json", steps - step) if profile and self.active else None
        if self.active:
            _discard_logs_after(out, step)
            record_launch(out, step)
            if wandb:
                self.wandb = _start_wandb(out, settings)

    def advance(self, loss: float, epoch: int) -> None:
        """Count one step. The bar shows an exponential moving average of the loss."""
        self.epoch = epoch
        if self.trace:
            with warn_on_failure("the trace"):
                self.trace.step()
        if math.isfinite(loss):
            is_first = math.isnan(self.smooth_loss)
            self.smooth_loss = loss if is_first else 0.95 * self.smooth_loss + 0.05 * loss
        self.bar.set_postfix_str(f"epoch {epoch}, smoothed loss {self.smooth_loss:.4f}", refresh=False)
        self.bar.update()

    @warn_on_failure("logging")
    def write(self, record: dict[str, Any]) -> None:
        """Add a line to metrics.jsonl. A second record of the same step extends that step's line."""
        if not self.active:
            return
        record = record | {"epoch": self.epoch}
        for name, value in record.items():
            if isinstance(value, float) and not math.isfinite(value):
                record[name] = None  # JSON has no NaN or infinity
        path = self.out / "metrics.jsonl"
        path.touch()
        if record["step"] != self.last_record.get("step"):
            self.last_record = {}
            self.last_offset = path.stat().st_size
        self.last_record |= record
        with path.open("r+b") as file:
            file.seek(self.last_offset)
            file.write(json.dumps(self.last_record).encode() + b"\n")
            file.truncate()
        if self.wandb:
            self.wandb.log(record, step=record["step"])

    def previews(
        self,
        step: int,
        clips: list[np.ndarray],
        captions: list[str],
        fps: float,
        note: str = "",
        truths: list[np.ndarray | None] | None = None,
    ) -> None:
        """Save uint8 (T, H, W, 3) clips, and any true clips to show beside them, with the report's index."""
        if not self.active:
            return
        folder = self.out / "samples" / f"step-{step}"
        entries = []
        for position, (clip, caption) in enumerate(zip(clips, captions, strict=True)):
            path = clip_path(folder, clip_name(position, caption), len(clip))
            write_clip(path, clip, fps)
            entries.append({"file": path.name, "caption": caption})
            if truths and (truth := truths[position]) is not None:
                path = clip_path(folder / "true", clip_name(position, caption), len(truth))
                write_clip(path, truth, fps)
                entries[-1]["true"] = f"true/{path.name}"
        index = {"step": step, "note": note, "clips": entries}
        (folder / "index.jsonl").write_text(json.dumps(index) + "\n")
        if note:
            print0(f"step {step}: {note}")
        if self.wandb:
            wandb = import_extra("wandb", "wandb", "--wandb")
            kinds = {
                "videos": (".gif", wandb.Video, {"format": "gif"}),
                "stills": (".png", wandb.Image, {}),
            }
            for name, (suffix, kind, options) in kinds.items():
                media = [
                    kind(str(folder / entry["file"]), caption=entry["caption"], **options)
                    for entry in entries
                    if entry["file"].endswith(suffix)
                ]
                if media:
                    self.wandb.log({name: media}, step=step)

    @warn_on_failure("the report")
    def report(self) -> None:
        if self.active:
            write_report(self.out, self.settings)

    def close(self) -> None:
        self.bar.close()
        if self.trace:
            self.trace.stop()
        if self.wandb:
            self.wandb.finish()


def start_trace(path: Path, steps: int) -> profiler.profile:
    """Profile a few of the remaining `steps`, for Perfetto or chrome://tracing.

    Call the result's `step()` after each training step, and its `stop()` at the end.
    """

    def write(trace: profiler.profile) -> None:
        trace.export_chrome_trace(str(path))
        print0(f"a trace of {pluralize(min(steps, TRACE_STEPS), 'step')} is in {path}")

    def schedule(done: int) -> profiler.ProfilerAction:
        left = min(steps, TRACE_WARMUP_STEPS + TRACE_STEPS) - done
        if left == 1:
            return profiler.ProfilerAction.RECORD_AND_SAVE
        return profiler.ProfilerAction.RECORD if 1 < left <= TRACE_STEPS else profiler.ProfilerAction.NONE

    trace = profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True, acc_events=True)
    trace.start()
    return trace
