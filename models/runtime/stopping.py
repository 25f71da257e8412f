"""How a training loop ends early: on a signal, on a failed data loader, or because the weights blew up."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from models.runtime.console import DivergedError, InputError

T = TypeVar("T")
# A kill, Ctrl-C, a closed terminal, and the warning that Slurm's --signal usually sends.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)


class StopSignal:
    """Turns a signal or a failed data loader into a flag, so that all ranks can finish the step and save."""

    def __init__(self) -> None:
        self.received = False
        self.loader_error: Exception | None = None
        for number in STOP_SIGNALS:
            is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as nohup ignores SIGHUP
            if not is_ignored or number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self.handle)
        _exit_on_second_interrupt()

    def handle(self, *_: object) -> None:
        self.received = True

    def watch(self, loader: Iterator[T], per_step: int) -> Iterator[list[T]]:
        """Each step's batches, loaded one step ahead.

        A rank without a batch could not take part in a step. Loading ahead lets it ask for the stop during
        the last step for which it has data.
        """
        batches = list(islice(loader, per_step))
        while batches:
            try:
                following = list(islice(loader, per_step))
            except Exception as error:
                following = []
                self.loader_error = error
                self.received = True
            yield batches
            batches = following

    def raise_if_failed(self, step: int, steps: int) -> None:
        """Call this after the save. If it was this rank's loader that stopped the run, that is an error."""
        if step == steps:
            return
        if isinstance(self.loader_error, InputError):
            raise InputError(f"{self.loader_error}. The run is saved at step {step}") from None
        if self.loader_error:
            raise self.loader_error


def _exit_on_second_interrupt() -> None:
    """Python runs no handler while the main thread hangs in a collective, so a thread counts the Ctrl-Cs."""
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)  # it receives one byte for each signal

    def count() -> None:
        times: list[float] = []
        # A launcher may pass on a Ctrl-C that the terminal has already delivered. That is still the first.
        while not times or times[-1] - times[0] < 0.2:
            if os.read(read_end, 1)[0] == signal.SIGINT:
                times.append(time.monotonic())
        os._exit(128 + signal.SIGINT)

    threading.Thread(target=count, daemon=True).start()


def check_weights(
    losses: Tensor, skipped: int, scaler: torch.amp.GradScaler, group: dist.ProcessGroup
) -> None:
    """Raise on all ranks if the weights are not fit to save. `losses` are theirs, on any batch.

    Weights that blew up may still give a finite loss, but then their gradients are not finite, step after
    step. In fp16, skipped steps prove nothing: they are how the loss scaler finds its scale.
    """
    failures = (~losses.isfinite()).sum().cpu()
    dist.all_reduce(failures, group=group)
    if failures:
        raise DivergedError(0)
    if skipped > 1 and not scaler.is_enabled():
        raise DivergedError(skipped)
