"""State dicts in files: reading them without running code, strict loading, safetensors and fingerprints."""

import errno
import hashlib
import io
import json
import math
import mmap
import os
import pickle
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from models.runtime.console import InputError, import_extra, list_some
from models.runtime.files import replace_text, replacing, writing

StateDict = dict[str, Tensor]
Network = TypeVar("Network", bound=nn.Module)
_MAP_NORESERVE = 0x4000  # Linux's flag, which Python names only from 3.13
# These say nothing about a file's content.
_SYSTEM_ERRORS = (errno.ENOMEM, errno.EIO, errno.EMFILE, errno.ENODEV)


def write_safetensors(
    path: Path,
    shapes: dict[str, tuple[torch.Size, torch.dtype]],
    tensor_of: Callable[[str], Tensor],
    metadata: dict[str, str],
) -> None:
    """Write one tensor at a time, since the library's writer needs all of them in memory."""
    type_names = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | metadata}
    end = 0
    for key, (shape, dtype) in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": type_names[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    with writing(path), replacing(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, (_, dtype) in shapes.items():
            file.write(tensor_of(key).to(dtype).contiguous().view(-1).view(torch.uint8).numpy().data)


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


def unreserved_mapping(path: Path) -> AbstractContextManager[object]:
    """A context in which torch and safetensors can map this file even if it is larger than RAM.

    Both map it copy-on-write through `from_file`, which has no option to stop Linux reserving memory for a copy.
    """
    if sys.platform != "linux" or path.stat().st_size < 1 << 30:  # Python's mapping keeps its file open
        return nullcontext()
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    storage = torch.frombuffer(mapped, dtype=torch.uint8).untyped_storage()
    return mock.patch.object(torch.UntypedStorage, "from_file", lambda *_, **__: storage)


def read_file(path: Path) -> Any:
    """Read a torch or safetensors file, without importing or running anything that the file names.

    Where the format allows it, tensors are memory-mapped, so they stay on the disk until they are used.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with path.open("rb") as file:
        head = file.read(9)
    if head.startswith(b"GGUF"):
        raise InputError(f"{path} is a GGUF file, which is not read: use a safetensors one")
    is_zip = head.startswith(b"PK")
    safetensors = None
    if head[8:] == b"{" and not is_zip:  # A safetensors file starts with an 8-byte length and then JSON.
        safetensors = import_extra("safetensors.torch", "pretrained", f"reading {path.name}")
    try:
        with unreserved_mapping(path):
            if safetensors:
                return safetensors.load_file(path)
            if not is_zip:  # This is torch's format before 1.6, which the LPIPS files have.
                return torch.load(path, map_location="cpu", weights_only=True)
            with torch.serialization.safe_globals(pickle_stubs(path)):  # for torch's restricted unpickler
                return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise anything.
        for cause in map(os.strerror, _SYSTEM_ERRORS):
            if cause in str(error):  # torch and safetensors pass on only the text
                raise InputError(
                    f"cannot read {path} ({path.stat().st_size / 1e9:.1f} GB): {cause}"
                ) from None
        message = f"{path} is damaged, or holds something other than weights ({type(error).__name__})"
        raise InputError(message) from None


def read_metadata(path: Path) -> dict[str, str]:
    """The text in the header of a safetensors file that `read_file` has accepted. Other files have none."""
    if path.suffix != ".safetensors" or zipfile.is_zipfile(path):
        return {}
    with import_extra("safetensors", "pretrained", f"reading {path.name}").safe_open(path, "np") as file:
        return file.metadata() or {}


def compact_cpu_copy(weights: Mapping[str, Tensor]) -> StateDict:
    """Move tensors to the CPU and clone views, because torch.save writes the whole storage behind a view."""
    on_cpu = {key: value.detach().cpu() for key, value in weights.items()}
    return {key: x.clone() if x.untyped_storage().nbytes() > x.nbytes else x for key, x in on_cpu.items()}


def build_with_weights(
    constructor: Callable[[], Network],
    weights: Mapping[str, Tensor],
    source: object,
    keep_dtype: bool = False,
) -> Network:
    """Build a network with exactly these weights in float32, skipping its random initialisation.

    `source` names the weights in the error message. With `keep_dtype`, weights of another type are not copied
    to float32, which `cast_frozen` then does only where it must.
    """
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


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """A short hash of a state dict's keys, its shapes and about 4,096 values of each tensor."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        values = weights[key].detach().flatten()
        digest.update(f"{key}{tuple(weights[key].shape)}".encode())
        odd_stride = (len(values) // 4096) | 1
        digest.update(values[::odd_stride].cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def remembered_fingerprint(weights: Mapping[str, Tensor], files: Iterable[Path]) -> str:
    """The `fingerprint` of weights that are mapped from these files, computed once until a file changes.

    Its values are spread so evenly that computing it reads the whole files from the disk.
    """
    stamps = [
        (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, files)
    ]
    key = hashlib.sha256(ascii([sorted(weights), stamps]).encode()).hexdigest()
    note = Path(torch.hub.get_dir(), "nanoreel-fingerprints", key)
    with suppress(OSError):
        if known := note.read_text():
            return known
    value = fingerprint(weights)
    with suppress(InputError):  # the home folder may be read-only
        replace_text(note, value)
    return value
