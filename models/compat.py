"""Release 0.1's import paths, names and keywords, so that a copy of one of its scripts still runs.

Nothing else in nanoreel uses them, and a reader can skip this file. To update an old script, look its imports up in
the three tables.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# The modules of release 0.1 that have moved.
MOVED_MODULES = {
    "data.augment": "data.clips",
    "data.bucket_file": "data.buckets",
    "data.flags": "data.cli.flags",
    "data.given": "data.cli.sample_inputs",
    "data.json_lines": "data.formats.parsers",
    "data.manifest": "data.formats.manifest",
    "data.media": "data.formats.media",
    "data.mix_file": "data.mix",
    "data.open_sora_config": "data.cli.flags",
    "data.people_scan": "data.people",
    "data.pictures": "data.formats.images",
    "data.plan": "data.loader",
    "data.pose_map": "data.keypoints",
    "data.probe": "data.formats.probe",
    "data.reading": "data.loader",
    "data.report": "data.cli.report",
    "data.requests": "data.cli.sample_inputs",
    "data.resolutions": "data.buckets",
    "data.run": "data.cli.log",
    "data.sampler": "data.loader",
    "data.search_file": "data.cli.bucket_search",
    "data.tables": "data.formats.parsers",
    "data.text_files": "data.formats.parsers",
    "data.timing": "data.cli.log",
    "data.user_dataset": "data.mix",
    "data.videos": "data.formats.videos",
    "data.windows": "data.clips",
    "data.writer": "data.formats.writer",
    "models.autoencoder": "models.vae.base",
    "models.batch_search": "data.cli.bucket_search",
    "models.checkpoint": "models.runtime.checkpoint",
    "models.conditioning": "models.text_to_video",
    "models.devices": "models.runtime.distributed",
    "models.diffusion_head": "models.mar",
    "models.dit_choices": "models.presets.dit",
    "models.dit_presets": "models.presets.dit",
    "models.draws": "models.runtime.rng",
    "models.ema": "models.runtime.checkpoint",
    "models.encoding": "models.text_encoder",
    "models.exchange": "models.sequence_parallel",
    "models.frame_masks": "models.diffusion",
    "models.frames_to_video": "models.mar",
    "models.gaussian": "models.diffusion",
    "models.iddpm": "models.diffusion",
    "models.kl_vae": "models.vae.kl",
    "models.lpips": "models.metrics",
    "models.mar_choices": "models.presets.mar",
    "models.mar_presets": "models.presets.mar",
    "models.memory": "models.runtime.distributed",
    "models.messages": "models.runtime.console",
    "models.open_sora": "models.presets.dit",
    "models.patch_vae": "models.vae.patch",
    "models.pidm": "models.presets.pose",
    "models.pose_diffusion": "models.pose_unet",
    "models.pose_presets": "models.presets.pose",
    "models.pretrained": "models.runtime.pretrained",
    "models.prompts": "models.text_to_video",
    "models.ranks": "models.runtime.distributed",
    "models.resume": "models.runtime.checkpoint",
    "models.rflow": "models.diffusion",
    "models.sharded": "models.runtime.checkpoint",
    "models.text": "models.text_encoder",
    "models.tile_vae": "models.vae.tile",
    "models.uva": "models.presets.mar",
    "models.vae_files": "models.presets.vae",
    "models.vae_loss": "models.metrics",
    "models.vae_presets": "models.presets.vae",
    "models.video_vae": "models.vae.video",
    "models.weights": "models.runtime.weights",
}

# For each module of release 0.1, as old=new, the names that its file of today lacks. Those that it only
# imported count too. A new name with dots is in another module, and one that ends in a dot is a module.
MOVED_NAMES = {
    "data.bucket_file": (
        "ast=ast. json=json. warnings=warnings. read_text=data.formats.parsers.read_text "
        "literal=data.formats.parsers.literal parse_settings=data.formats.parsers.parse_settings"
    ),
    "data.given": "flags=data.flags.",
    "data.plan": "Path=pathlib.Path NAMED=data.scan.NAMED Tally=data.scan.Tally",
    "data.pose_map": "FAR=MAX_DISTANCE",
    "data.text_files": (
        "prompt_at=models.text_to_video.prompt_at read_prompts=data.cli.sample_inputs.read_prompts"
    ),
    "models.dit_presets": "open_sora=models.open_sora.",
    "models.encoding": (
        "Autoencoder=models.vae.base.Autoencoder Draws=models.runtime.rng.Draws "
        "encode_video=models.vae.base.encode_video"
    ),
    "models.mar_presets": "uva=models.uva.",
    "models.memory": (
        "Iterator=collections.abc.Iterator is_out_of_memory=models.runtime.console.is_out_of_memory "
        "memory_margin=data.cli.bucket_search.memory_margin"
    ),
    "models.open_sora": "VAE=OPEN_SORA_VAE TEXT_ENCODER=OPEN_SORA_TEXT_ENCODER SAMPLING=OPEN_SORA_SAMPLING",
    "models.text": (
        "Saved=models.runtime.checkpoint.Saved say=models.runtime.console.say "
        "STDiTConfig=models.stdit.STDiTConfig text_encoder_of=models.presets.dit.text_encoder_of "
        "load_text_encoder=models.presets.dit.load_text_encoder"
    ),
    "models.uva": "SAMPLING=UVA_SAMPLING",
    "models.vae_files": (
        "own_storage=models.runtime.weights.own_storage "
        "describe_autoencoder=models.vae.base.describe_autoencoder"
    ),
}  # fmt: skip

# For each function of today, as old=new, the arguments that had another name in release 0.1.
RENAMED_ARGUMENTS: dict[str, str] = {
}  # fmt: skip

PACKAGE = __name__.removesuffix("models.compat")  # "nanoreel." when imported from the installed package, else ""


def parse_pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


def moved_names(module: str) -> dict[str, str]:
    return parse_pairs(MOVED_NAMES.get(module.removeprefix(PACKAGE), ""))


def new_home(module: str) -> ModuleType:
    return importlib.import_module(MOVED_MODULES.get(module.removeprefix(PACKAGE), module))


def resolve(module: str, name: str) -> tuple[ModuleType, str]:
    """The module that now holds `module.name` of release 0.1, and its name there."""
    other_module, _, new_name = moved_names(module).get(name, name).rpartition(".")
    return importlib.import_module(other_module) if other_module else new_home(module), new_name


@functools.cache
def with_old_keywords(function: Callable[..., Any], module: str, name: str) -> Callable[..., Any]:
    """The function under its signature of release 0.1, where it was `module.name`."""
    new_keywords = parse_pairs(RENAMED_ARGUMENTS.get(f"{function.__module__}.{function.__name__}", ""))
    if not new_keywords or hasattr(function, "__signature__"):
        return function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{new_keywords.get(key, key): value for key, value in kwargs.items()})

    old_keywords = {new: old for old, new in new_keywords.items()}
    signature = inspect.signature(function)
    parameters = [p.replace(name=old_keywords.get(p.name, p.name)) for p in signature.parameters.values()]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__module__ = module  # with the next line, where pickle looks for it
    wrapper.__qualname__ = name
    return wrapper


class OldModule(ModuleType):
    """Forwards getting, setting and deleting a name of release 0.1 to where it is now, so `mock.patch` works too."""

    def forwards(self, name: str) -> bool:
        has_moved = self.__name__.removeprefix(PACKAGE) in MOVED_MODULES
        return not name.startswith("__") and (has_moved or name in moved_names(self.__name__))

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [key for key in dir(self) if not key.startswith("_")]
        if not self.forwards(name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, new_name = resolve(self.__name__, name)
        value = getattr(module, new_name) if new_name else module
        return with_old_keywords(value, self.__name__, name) if inspect.isfunction(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if self.forwards(name):
            setattr(*resolve(self.__name__, name), value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self.forwards(name):
            delattr(*resolve(self.__name__, name))
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        return [*(vars(new_home(self.__name__)) | moved_names(self.__name__))]


def keep_old_names(module: str) -> None:
    """Called at the end of a file that has kept its path of release 0.1, but not all of its names."""
    sys.modules[module].__class__ = OldModule


class OldModuleFinder:
    """The last finder on sys.meta_path, so Python asks it only for modules that have no file."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.removeprefix(PACKAGE) in MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        new_home(module.__name__)


sys.meta_path.append(OldModuleFinder())  # type: ignore[arg-type]
if PACKAGE:  # the files import each other as `models` and `data`
    sys.path.append(str(Path(__file__).parents[1]))
