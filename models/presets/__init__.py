"""One file for each task: its table of presets, and reading each project's released files.

A preset is a model size with a training recipe that suits it. Its "config" is the model's config for a run that
starts from nothing, and its "flags" are defaults for the trainer's flags and settings.
"""

from models.runtime.checkpoint import Checkpoint
from models.runtime.config import Layer, merge
from models.runtime.console import print0, require


def find_preset(
    presets: dict[str, Layer], name: str | None, start: Checkpoint | None, default: str = "tiny"
) -> Layer:
    """The preset of this name, else that of the weights to start from, else the default."""
    stored_name = start["config"]["preset"] if start else None
    name = name or stored_name or default
    if name not in presets:
        require(name == stored_name, f"--preset {name[:80]}: the presets are {', '.join(presets)}")
        print0(
            f"the checkpoint's preset {name} is unknown here: its model is kept, with tiny's flag defaults"
        )
    elif start and name != stored_name:
        print0(f"--preset {name} gives only the flag defaults: the network keeps the checkpoint's size")
    return merge(
        presets.get(name, presets["tiny"]), {"config": {"preset": name}, "flags": {"preset": name}}
    )
