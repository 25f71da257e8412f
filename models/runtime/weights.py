"""State dicts in files: writing them, reading them without running code, strict loading and fingerprints."""

import hashlib
import io
import os
import pickle
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from models.runtime.console import InputError, import_extra, list_some, print0

StateDict = dict[str, Tensor]
Network = TypeVar("Network", bound=nn.Module)


@contextmanager
def background_fsync(descriptor: int) -> Iterator[None]:
    """Flush a large file while it is being written, so that the final fsync is short."""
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
    """Write a string as text, bytes as they are, and anything else with torch.save."""
    try:
        with path.open("wb") as file, background_fsync(file.fileno()):
            if isinstance(content, (str, bytes)):
                file.write(content.encode() if isinstance(content, str) else content)
            else:
                torch.save(content, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError.
        path.unlink(missing_ok=True)
        reason = getattr(error.__context__, "strerror", None) or getattr(error, "strerror", error)
        raise InputError(f"cannot write {path}: {reason}. What was saved earlier is untouched") from None


def is_intact(path: Path) -> bool:
    """Whether a file of torch.save's exists and passes its zip checksums, which torch.load does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A damaged zip header can raise anything.
        return False


class PickleStub:
    """Replaces a class that a pickle names, such as a config. It ignores its arguments and state."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class ContainerFinder(pickle._Unpickler):  # The C version allocates whatever memo size a file asks for.
    """Finds the classes that a pickle fills like a dict or a list, by loading it with nothing but stubs."""

    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled), encoding="utf-8")
        self.containers: dict[str, type] = {}

    def persistent_load(self, storage: object) -> None:
        return None

    def find_class(self, module: str, name: str) -> type:
        containers = self.containers

        class Recorder(PickleStub):
            def __setitem__(self, key: object, value: object) -> None:
                containers[f"{module}.{name}"] = OrderedDict  # Unlike a dict, it also takes attributes.

            def append(self, item: object) -> None:
                containers[f"{module}.{name}"] = list

        return Recorder


def container_stub(container: type) -> type:
    """A class whose instances are plain, empty containers, since torch's unpickler fills no subclass."""
    return type("ContainerStub", (), {"__new__": lambda *_: container()})


def pickle_stubs(path: Path) -> list[Any]:
    """A (stub, name) pair for each class or function that a torch file names and torch does not allow."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if not names:
        return []
    finder = ContainerFinder(torch._C.PyTorchFileReader(str(path)).get_record("data.pkl"))
    finder.load()
    stubs = {name: container_stub(container) for name, container in finder.containers.items()}
    return [(stubs.get(name, PickleStub), name) for name in names]


def read_file(path: Path) -> Any:
    """Read a torch or safetensors file, without importing or running anything that the file names.

    Where the format allows it, tensors are memory-mapped, so they stay on the disk until they are used.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with path.open("rb") as file:
        head = file.read(9)
    is_zip = head.startswith(b"PK")
    safetensors = None
    if head[8:] == b"{" and not is_zip:  # A safetensors file starts with an 8-byte length and then JSON.
        safetensors = import_extra("safetensors.torch", "pretrained", f"reading {path.name}")
    try:
        if safetensors:
            return safetensors.load_file(path)
        if not is_zip:  # This is torch's format before 1.6, which the LPIPS files have.
            return torch.load(path, map_location="cpu", weights_only=True)
        with torch.serialization.safe_globals(pickle_stubs(path)):  # for torch's restricted unpickler
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise anything.
        message = f"{path} is damaged, or holds something other than weights ({type(error).__name__})"
        raise InputError(message) from None


def read_metadata(path: Path) -> dict[str, str]:
    """The text in the header of a safetensors file that `read_file` has accepted. Other files have none."""
    if path.suffix != ".safetensors" or zipfile.is_zipfile(path):
        return {}
    with import_extra("safetensors", "pretrained", f"reading {path.name}").safe_open(path, "pt") as file:
        return file.metadata() or {}


def compact_cpu_copy(weights: Mapping[str, Tensor]) -> StateDict:
    """Move tensors to the CPU and clone views, because torch.save writes the whole storage behind a view."""
    on_cpu = {key: value.detach().cpu() for key, value in weights.items()}
    return {key: x.clone() if x.untyped_storage().nbytes() > x.nbytes else x for key, x in on_cpu.items()}


def build_with_weights(
    constructor: Callable[[], Network],
    weights: Mapping[str, Tensor],
    source: object,
    new: tuple[str, ...] = (),
    keep_dtype: bool = False,
) -> Network:
    """Build a network with exactly these weights in float32, skipping its random initialisation.

    `source` names the weights in the error message. `new` names the parameters or submodules that the network
    has gained. Those that `weights` lacks are initialised as usual. With `keep_dtype`, weights of another type
    are not copied to float32, which `cast_frozen` then does only where it must.
    """
    if new:
        weights = _new_weights(constructor(), new, weights, source) | dict(weights)
    with torch.device("meta"):
        network = constructor()
    expected = network.state_dict()
    common_keys = [key for key in expected if key in weights]
    problems = {
        "missing": [key for key in expected if key not in weights],
        "unexpected": [key for key in weights if key not in expected],
        "of another shape": [
            f"{key} {tuple(weights[key].shape)} for {tuple(expected[key].shape)}"
            for key in common_keys
            if weights[key].shape != expected[key].shape
        ],
    }
    if any(problems.values()):
        details = "; ".join(f"{kind}: {list_some(keys)}" for kind, keys in problems.items() if keys)
        raise InputError(f"{source} does not hold this {type(network).__name__}. Keys {details}")
    state_dict = {
        key: (weights[key] if keep_dtype else weights[key].float()).contiguous() for key in expected
    }
    network.load_state_dict(state_dict, assign=True)
    return network


def _new_weights(
    network: nn.Module, new: tuple[str, ...], weights: Mapping[str, Tensor], source: object
) -> StateDict:
    fresh: StateDict = {}
    for name in new:
        matches = {key: x for key, x in network.state_dict().items() if f"{key}.".startswith(f"{name}.")}
        if not matches:
            raise InputError(f"{name} is named as new, but {type(network).__name__} has no such weights")
        fresh |= {key: x for key, x in matches.items() if key not in weights}
    if fresh:
        print0(f"{source} lacks these new weights, which start afresh: {list_some(fresh)}")
    return fresh


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """A short hash of a state dict's keys, its shapes and about 4,096 values of each tensor."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        values = weights[key].detach().flatten()
        digest.update(f"{key}{tuple(weights[key].shape)}".encode())
        odd_stride = (len(values) // 4096) | 1
        digest.update(values[::odd_stride].cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]
