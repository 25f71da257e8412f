"""Tensors in files: writing them durably, reading them without running code, and loading them strictly."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from models.runtime.console import InputError, import_extra, list_some

StateDict = dict[str, Tensor]
Network = TypeVar("Network", bound=nn.Module)


@contextmanager
def background_fsync(descriptor: int) -> Iterator[None]:
    """Keep the disk busy while a large file is being written, so that the wait for it afterwards is short."""
    done = threading.Event()

    def flush() -> None:
        while not done.wait(0.1):
            os.fsync(descriptor)

    with ThreadPoolExecutor(1) as background:
        flushed = background.submit(flush)
        try:
            yield
        finally:
            done.set()
        flushed.result()


def write_file(path: Path, content: object) -> None:
    """Text, or anything else with torch.save."""
    try:
        with path.open("wb") as file, background_fsync(file.fileno()):
            if isinstance(content, str):
                file.write(content.encode())
            else:
                torch.save(content, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        path.unlink(missing_ok=True)
        reason = getattr(error.__context__, "strerror", None) or getattr(error, "strerror", error)
        raise InputError(f"cannot write {path}: {reason}. What was saved earlier is untouched") from None


class PickleStub:
    """Stands in for every class that a pickle names, such as a config's. It takes anything and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_file(path: Path) -> Any:
    """Open a torch or safetensors file, importing and running nothing that it names.

    Tensors stay on the disk until they are used.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with path.open("rb") as file:
        head = file.read(9)
    is_safetensors = head[8:] == b"{" and not head.startswith(b"PK")
    safetensors = (
        import_extra("safetensors.torch", "pretrained", f"reading {path.name}") if is_safetensors else None
    )
    try:
        if safetensors:
            return safetensors.load_file(path)
        if not head.startswith(b"PK"):  # torch's format before 1.6, which LPIPS's files have
            return torch.load(path, map_location="cpu", weights_only=True)
        # torch's restricted unpickler stays in charge. It fills only a real dict, so a defaultdict becomes one.
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [
            ((lambda *_: {}) if name == "collections.defaultdict" else PickleStub, name) for name in names
        ]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path} is damaged, or holds something other than weights ({type(error).__name__})"
        ) from None


def compact_cpu_copy(weights: Mapping[str, Tensor]) -> StateDict:
    """On the CPU, and not views: torch.save writes the whole buffer that a view lies in."""
    moved = {key: value.detach().cpu() for key, value in weights.items()}
    return {key: v.clone() if v.untyped_storage().nbytes() > v.nbytes else v for key, v in moved.items()}


def build_with_weights(
    constructor: Callable[[], Network], weights: Mapping[str, Tensor], source: object
) -> Network:
    """A network with exactly these weights, in float32. No random weights are made first."""
    with torch.device("meta"):
        network = constructor()
    wanted = network.state_dict()
    shared = [key for key in wanted if key in weights]
    problems = {
        "missing": [key for key in wanted if key not in weights],
        "unexpected": [key for key in weights if key not in wanted],
        "of another shape": [
            f"{key} {tuple(weights[key].shape)} for {tuple(wanted[key].shape)}"
            for key in shared
            if weights[key].shape != wanted[key].shape
        ],
    }
    if any(problems.values()):
        found = "; ".join(f"{kind}: {list_some(keys)}" for kind, keys in problems.items() if keys)
        raise InputError(f"{source} does not hold this {type(network).__name__}. Keys {found}")
    network.load_state_dict({key: weights[key].float().contiguous() for key in wanted}, assign=True)
    return network


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """Tells sets of weights apart by their names, their shapes and about 4,096 values of each."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        values = weights[key].detach().flatten()
        digest.update(f"{key}{tuple(weights[key].shape)}".encode())
        digest.update(values[:: len(values) // 4096 | 1].cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]
