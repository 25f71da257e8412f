"""A training run and its folder: the lock, the checkpoint to resume, the steps, the log and the stop signal.

`Run` keeps the books, and decides nothing about the model. models/runtime/checkpoint.py lists the files.
"""

import math
import os
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any, Generic

import torch
import torch.distributed as dist
from torch import Tensor

from data.cli.launch import A, Launch, other_job, script_name
from data.cli.log import RunLog, lock_run_dir
from data.cli.parser import flag_name
from data.cli.provenance import command_line
from data.dataset import Index
from data.loader import Batch, DataShard
from models.presets import wan
from models.presets.vae import FITTED
from models.runtime import checkpoint
from models.runtime.checkpoint import Checkpoint
from models.runtime.config import Layer, ModelConfig, flattened, plain, without_none
from models.runtime.console import DivergedError, InputError, at_exit, print0, warn_on_failure
from models.runtime.distributed import all_gather_dict, broadcast_object, peak_memory_bytes, rank_zero_first
from models.runtime.downloads import describe_download, read_headers
from models.runtime.ema import EMA
from models.runtime.files import replacing
from models.runtime.pretrained import absolute_name, check_exists
from models.runtime.sharding import uneven_passes
from models.runtime.stopping import StopSignal, check_weights
from models.runtime.weights import fingerprint
from models.vae.base import Autoencoder, check_size, keep_autoencoder

MAX_SKIPPED = 20  # steps in a row with a gradient that is not finite; fp16 may skip 16 to find its scale
MAX_KEPT_PARAMETERS = 400_000_000  # ten checkpoints of so many take 64 GB


class Run(Generic[A]):
    """Every rank makes one, and calls its methods in the order in which they stand here."""

    def __init__(
        self, launch: Launch[A], device: torch.device, precision: str, group: dist.ProcessGroup
    ) -> None:
        self.launch = launch
        self.args = launch.args()
        self.out = launch.out
        self.device = device
        self.precision = precision
        self.group = group  # on the CPU, for long waits

        newest = None
        if dist.get_rank() == 0:
            lock_run_dir(self.out)
            newest = checkpoint.find_resume(self.out)
        self.checkpoint = broadcast_object(newest, group)  # None for a new run
        self.resumed = checkpoint.read_state(self.checkpoint) if self.checkpoint else {}
        self.step: int = self.resumed.get("step", 0)
        self.init_fingerprint = self.resumed.get("init_fingerprint")
        self.init_part = "vae" if self.args.task == "vae" else "transformer"  # of a diffusers pipeline
        self.index = self._choose_index()

    def _choose_index(self) -> Index:
        """A launch may yet be refused, so a run that has trained keeps its data.jsonl until it trains on."""
        name = "data.jsonl"
        if self.checkpoint:
            name = "dry-run.jsonl" if self.args.dry_run else ".scan.jsonl"
        if dist.get_rank() == 0:
            (self.out / ".scan.jsonl").unlink(missing_ok=True)  # which a killed launch left
            at_exit.callback((self.out / ".scan.jsonl").unlink, missing_ok=True)
            if not self.checkpoint:
                shutil.rmtree(self.out / "problems", ignore_errors=True)
        return Index(self.out / name, self.out / "problems", earlier=self.out / "data.jsonl")

    def read_start(
        self, read: Callable[..., Checkpoint], moved_base: str | None = None
    ) -> Checkpoint | None:
        """The weights to start from: the run's own, else what `read` makes of --init, else None.

        A dry run downloads no weights, so `read` may get only their shapes, as `loaded`. `moved_base` is --base.
        """
        init = self.args.init
        given = None
        if init and (not self.checkpoint or "init" in self.launch.changed):
            with rank_zero_first(self.group):
                headers = read_headers(init, self.init_part) if self.args.dry_run else None
                given = None if headers and self.checkpoint else read(init, loaded=headers)
        given_fingerprint = fingerprint(given["model"]) if given else None
        if not self.checkpoint:
            self.init_fingerprint = given_fingerprint
            return given and wan.with_moved_base(given, moved_base)

        start = checkpoint.read_resumed(self.checkpoint, self.args.task)
        base = start["config"].get("base") or {}
        if given and given_fingerprint not in (self.init_fingerprint, base.get("fingerprint")):
            difference = f"it did not start from the weights of --init {init}"
            raise other_job(self.out, difference, "leave out --init to continue it")
        init_is_here = init and (given or os.path.exists(init))
        if base and init_is_here and not moved_base and absolute_name(str(init)) != base["source"]:
            with suppress(InputError):  # --init is the base's new place only if it has those weights
                moved = wan.with_moved_base(start, init)
                wan.with_base_weights(moved)
                return moved
        return wan.with_moved_base(start, moved_base)

    def plan(self, args: A, data: DataShard) -> A:
        """Returns the flags with the steps of --epochs, and with a schedule that fits into the run."""
        self.data = data
        self.steps_per_epoch = data.steps_per_epoch(args.seed, self.group)
        self.epochs_done = self.resumed.get("epochs") or self.step / self.steps_per_epoch
        if args.epochs:
            steps_left = round((args.epochs - self.epochs_done) * self.steps_per_epoch)
            args = replace(args, steps=max(1, self.step + steps_left))

        # A warm-up or decay that was never typed must not fill a run that is shorter than it was meant for:
        # one with fewer steps than its saved flags had, or a new one whose length comes from --epochs.
        if "steps" in self.launch.saved:
            is_cut_short = args.steps < self.launch.saved["steps"]
        else:
            is_cut_short = bool(self.launch.typed.get("epochs"))
        if is_cut_short:
            phases = {"warmup_steps", "decay_steps"} - self.launch.chosen
            shrunk: Layer = {name: min(getattr(args, name), args.steps // 3) for name in phases}
            args = replace(args, **shrunk)

        names = ("steps", "epochs", "lr", "warmup_steps", "decay_steps")
        schedule = without_none({flag_name(name): getattr(args, name) for name in names})
        print0("schedule: " + " ".join(f"{flag} {value}" for flag, value in schedule.items()))
        if args.steps < args.warmup_steps:
            print0("the run ends before its rate has risen: lower --warmup-steps for a short trial")
        self.args = args
        return args

    def list_settings(self, config: ModelConfig) -> None:
        names = [spec.name for spec in fields(self.args) if "help" not in spec.metadata]
        settings = config.settings() | flattened({name: plain(getattr(self.args, name)) for name in names})
        lines = [f"  {name}={value!r}" for name, value in settings.items()]
        print0("\n".join(["settings, which --set can change:", *lines]))

    def awaits_download(self, config: ModelConfig, **parts: str | None) -> bool:
        """Whether this is a dry run that must end before the model is built, as weights are still on the hub.

        `parts` names the other weights that it reads, such as its `vae`.
        """
        if not self.args.dry_run:
            return False
        if not self.checkpoint:
            parts[self.init_part] = self.args.init
        names = {part: name for part, name in parts.items() if name and name not in (*FITTED, "words")}
        downloads = [line for part, name in names.items() if (line := describe_download(name, part))]
        if not downloads:
            return False
        for name in names.values():
            if name in self.launch.typed.values():
                check_exists(name)
        print0("a dry run downloads no weights, so it builds no model. Training fetches")
        print0("\n".join(f"  {line}" for line in downloads))
        self.list_settings(config)
        return True

    def should_train(self, config: ModelConfig, vae: Autoencoder | None = None) -> bool:
        """False for a dry run or a finished one. A resume with another model is refused.

        `vae` is the model's frozen autoencoder, which must fit the data, and of which the run keeps a copy.
        """
        if vae:
            for bucket in self.data.train.buckets:  # the sizes of --buckets may leave spare pixels
                narrowest = min((size for _, size in bucket.sizes), key=min)
                check_size(narrowest, vae.stride, exact=not bucket.from_file)
        if self.checkpoint:
            checkpoint.check_same_model(self.resumed["config"], plain(config), self.out)
        if self.args.dry_run:
            self.list_settings(config)
        if self.step >= self.args.steps:
            flags = command_line(script_name(), "--resume", self.out, "--steps", 2 * self.step)
            print0(f"{self.out} has finished, at step-{self.step}. A larger --steps continues it: {flags}")
        will_train = self.step < self.args.steps and not self.args.dry_run
        if will_train and vae:
            keep_autoencoder(vae, self.out)
        return will_train

    def space_checkpoints(self, trained: list[Any], uses_lora: bool) -> A:
        """The flags, by which a new fine-tune validates, previews and keeps about ten checkpoints unless told to."""
        if self.args.init and not self.checkpoint:
            names = {"val_every", "sample_every"}
            if uses_lora or sum(parameter.numel() for parameter in trained) <= MAX_KEPT_PARAMETERS:
                names.add("keep_every")
            every = max(10, math.ceil(self.args.steps / 10))
            intervals: Layer = dict.fromkeys(names - self.launch.chosen, every)
            self.args = replace(self.args, **intervals)
            if flags := [f"{flag_name(name)} {every}" for name in sorted(intervals)]:
                print0(f"a fine-tune takes {' '.join(flags)}")
        return self.args

    def steps(
        self, data: DataShard, optimizer: torch.optim.Optimizer, ema: EMA, scaler: torch.amp.GradScaler
    ) -> Iterator[tuple[int, list[Batch]]]:
        """Restore the optimiser, EMA and scaler, and open the log. Returns each step, from 1, and its batches."""
        args = self.args
        self.data = data
        self.optimizer = optimizer
        self.ema = ema
        self.scaler = scaler
        self.state = self._describe_launch()
        cursor = self._resume() if self.checkpoint else (0, 0)  # (epoch, batches consumed)
        loader = data.train_batches(args.seed, self.step, cursor, args.workers, self.device)
        settings = self.state["flags"] | self.state["machine"]
        self.log = RunLog(self.out, self.step, args.steps, settings, args.wandb, args.profile)
        self.signal = StopSignal()
        return self._each_step(self.signal.watch(loader, args.grad_accum))

    def _each_step(self, step_batches: Iterator[list[Batch]]) -> Iterator[tuple[int, list[Batch]]]:
        args = self.args
        self.skipped = 0  # the latest steps in a row whose gradient was not finite
        self.is_last_step = False
        while not self.is_last_step:
            self.step += 1
            self.step_start = time.perf_counter()
            self.batches = next(step_batches)
            self.data_seconds = time.perf_counter() - self.step_start
            self.has_saved = False
            yield self.step, self.batches
            if self.has_saved or self.due(args.sample_every):
                self.log.report()
        self.log.close()
        self.signal.raise_if_failed(self.step, args.steps)

    def _describe_launch(self) -> Layer:
        """The part of state.json that is the same at every step."""
        launch_only = {spec.name for spec in fields(self.args) if not spec.metadata["saved"]}
        return {
            "script": script_name(),
            "cwd": os.getcwd(),  # where the flags' relative paths start
            "flags": {name: value for name, value in plain(self.args).items() if name not in launch_only},
            "chosen": sorted(self.launch.chosen - launch_only),
            "original": plain(self.launch.original) or self.resumed.get("original", {}),
            "machine": {"device": self.device.type, "precision": self.precision},
            "init_fingerprint": self.init_fingerprint,
            "ranks": dist.get_world_size(),
            "data": all_gather_dict(self.data.stream, self.data.describe(), self.group),
        }

    def _resume(self) -> tuple[int, int]:
        print0("\n".join([f"resuming from step {self.step}", *self.launch.describe_changes(self.args)]))
        cursor = checkpoint.resume_position(self.resumed, self.state, self.data.stream)
        checkpoint.load_optimizer(self.checkpoint, self.optimizer, self.ema)
        if self.resumed["scaler"]:
            self.scaler.load_state_dict(self.resumed["scaler"])
        if dist.get_rank() == 0:
            checkpoint.keep_multiples(self.out, self.resumed["flags"]["keep_every"])
            if self.launch.changed & {"data", "mix"}:
                (self.checkpoint / "keep").touch()
                print0(f"{self.checkpoint}, the last on the old data, is kept for good")
            shutil.rmtree(self.index.problems, ignore_errors=True)
            if self.index.file.exists():  # built-in data has no index, and unchanged data keeps its own
                with replacing(self.out / "data.jsonl") as partial:
                    shutil.copy2(self.index.file, partial)  # with its time, by which data.npz knows it
        return cursor

    def due(self, every: int) -> bool:
        """Whether this step is a multiple of `every`, or the last of the plan. 0 means never."""
        return every > 0 and (self.step % every == 0 or self.step == self.args.steps)

    def should_save(self, every: int) -> bool:
        """Like `due`, but a skipped step may have bad weights, so its save waits for the next good one."""
        return every > 0 and not self.skipped and self.step % every <= self.skipped_before

    def record(self, metrics: Layer, count_work: Callable[[Batch], dict[str, int]] | None = None) -> Layer:
        """Log a step, given its all-reduced "loss", "grad_norm", "stop" and "skipped". Returns its record.

        `count_work` gives a batch's tokens, FLOPs and the like, which are logged per second.
        """
        record = {"step": self.step} | metrics
        self.is_last_step = record.pop("stop") > 0 or self.step == self.args.steps
        self.skipped_before = self.skipped
        self.skipped = self.skipped + 1 if record.pop("skipped") else 0
        self.epochs_done += 1 / self.steps_per_epoch
        if self.skipped:
            print0(f"step {self.step}: the gradient is not finite, so the step is skipped")
            record["skipped"] = True
        seconds = time.perf_counter() - self.step_start
        record |= {"step_seconds": seconds, "data_seconds": self.data_seconds}
        self.log.advance(record["loss"], self.batches[-1]["spec"].epoch)

        if self.due(self.args.log_every) or self.due(self.args.val_every) or self.skipped:
            work = Counter[str]()
            for batch in self.batches:
                work.update(count_work(batch) if count_work else {}, samples=len(batch["spec"].rows))
            reader = (self.data.stream, self.data.rank)  # sequence-parallel ranks are one reader
            total = sum(all_gather_dict(reader, work, self.group).values(), Counter[str]())
            record |= {f"{name}_per_second": amount / seconds for name, amount in total.items()}
            self.log.write(record | {"peak_memory_gb": peak_memory_bytes(self.device) / 1e9})
        if self.skipped >= MAX_SKIPPED:
            raise DivergedError(self.skipped)
        return record

    def save(self, metadata: Checkpoint, trial_losses: Tensor) -> None:
        """Write a checkpoint and model.pt, unless `trial_losses` show that the weights have blown up."""
        check_weights(trial_losses, self.skipped, self.scaler, self.group)
        state = self.state | {
            "step": self.step,
            "epochs": self.epochs_done,
            "places": all_gather_dict(self.data.stream, self.batches[-1]["spec"].place, self.group),
            "scaler": self.scaler.state_dict(),
        }
        keep = self.should_save(self.args.keep_every)
        checkpoint.save_checkpoint(self.out, state, metadata, self.optimizer, self.ema, keep, self.group)
        self.has_saved = True

    def val_batches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """This rank's share of the validation samples, whose random draws are the same every time."""
        specs = self.data.val_specs(batch_size, self.args.val_samples)[self.data.rank :: self.data.ranks]
        return self.data.val_batches(specs, self.args.workers, self.device)

    @contextmanager
    def validation(self) -> Iterator[dict[str, list[Tensor]]]:
        """Collect this rank's scores by name. Their means over all ranks are logged. A failure costs no steps."""
        scores: dict[str, list[Tensor]] = defaultdict(list)
        totals = None
        with uneven_passes(self.ema.model, self.group), warn_on_failure("validation"):
            yield scores
            joined = {name: torch.cat(values).cpu().double() for name, values in scores.items()}
            totals = {name: (values.sum().item(), len(values)) for name, values in joined.items()}
        by_rank: list[Any] = list(all_gather_dict(dist.get_rank(), totals, self.group).values())
        if None in by_rank:  # a mean of the rest could not be compared with other steps
            return
        means = {}
        for name in dict.fromkeys(name for totals in by_rank for name in totals):
            sums, counts = zip(*(totals[name] for totals in by_rank if name in totals), strict=True)
            means[name] = sum(sums) / sum(counts)
        self.log.write({"step": self.step} | means)

    def finish(self, command: list[object]) -> None:
        """The run's last words. `command` is a script and the flags with which it tries the model."""
        if self.step < self.args.steps:
            outcome = f"stopped at step {self.step}, saved. The same command continues the run."
        else:
            outcome = f"finished at step {self.step}, saved."
        print0(f"{outcome} Report: {self.out / 'report.html'}\nTry it: {command_line(*map(str, command))}")
