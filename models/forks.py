"""Building a task's network, or a fork's subclass of it.

A config records a fork's class as text, such as "mine:Mine". Only a --network that the user types is imported.
"""

import importlib
import inspect
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from models.runtime.checkpoint import Checkpoint
from models.runtime.config import fork_keywords
from models.runtime.console import InputError, list_some, print0
from models.runtime.weights import build_with_weights


def _source_file(network: type) -> Path:
    """A running script is the module __main__, which another program knows by its file's name."""
    return Path(sys.argv[0] if network.__module__ == "__main__" else inspect.getfile(network))


def network_name(network: type | None) -> str | None:
    if not network:
        return None
    module = _source_file(network).stem if network.__module__ == "__main__" else network.__module__
    return f"{module}:{network.__name__}"


def network_flags(network: type | None) -> list[str]:
    """The flag with which another script finds this class from the working directory."""
    if not network:
        return []
    name, file = str(network_name(network)), _source_file(network)
    module = name.partition(":")[0]
    if Path(module.replace(".", "/") + ".py").resolve() != file.resolve():
        name = f"{os.path.relpath(file)}:{network.__name__}"
    return ["--network", name]


def import_network(name: str | None) -> type | None:
    """The class that --network names, as module:Class or as path/to/file.py:Class."""
    if not name:
        return None
    module, _, class_name = name.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).resolve().parent, Path(module).stem
    sys.path.insert(0, str(folder))
    try:
        return getattr(importlib.import_module(module), class_name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"--network {name}: expected module:Class or file.py:Class ({error})") from None
    finally:
        sys.path.remove(str(folder))


def build_network(
    plain: type,
    fork: type | None,
    config: Any,
    start: Checkpoint | None,
    seed: int | None,
    keep_dtype: bool = False,
) -> Any:
    """The network of `config.model`, with the weights of `start` if there are any.

    With a `seed`, the weights that only the fork has, or that take actions, may be missing, and start afresh.
    """
    if config.network and not fork:
        raise InputError(
            f"this model has a forked network: give --network {config.network}, which imports that module. "
            "To train it, use its own script"
        )
    network: Any = fork or plain
    if plain not in getattr(network, "__mro__", ()):
        raise InputError(f"--network must be a subclass of {plain.__name__}, this model's network")
    if unknown := config.fork.keys() - fork_keywords(fork).keys():
        raise InputError(f"the model has the setting fork.{min(unknown)}, which {network.__name__} lacks")
    construct = partial(network, config.model, **config.fork)
    if seed is not None:
        torch.manual_seed(seed)
    if not start:
        return construct()

    weights = start["model"]
    if seed is not None:
        with torch.device("meta"):
            required = {key for key in plain(config.model).state_dict() if "action_embedder." not in key}
            added = construct().state_dict().keys() - required
        if missing := sorted(added - weights.keys()):
            print0(f"{start['name']} lacks these new weights, which start afresh: {list_some(missing)}")
            fresh = construct().state_dict()
            weights = weights | {key: fresh[key] for key in missing}
    return build_with_weights(construct, weights, start["name"], keep_dtype)
