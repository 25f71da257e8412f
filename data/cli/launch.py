"""Where a trainer's flags come from. Each layer outranks those before it:

    the fields' defaults < the preset < an original's config < the run's saved flags < the command line

What has been edited in the config since the run's last launch counts as typed.
A launch into a folder that has a checkpoint continues that run, but only if it is the same job: the same
script, data, --init, --lora and --flags-from, or none typed.
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from data.cli.flags import TrainArgs
from data.cli.parser import Parser, as_typed, checked, flag_name, merge_flags
from data.formats.tars import has_shards
from models.runtime.checkpoint import newest_state
from models.runtime.config import Layer, Name, field_types, plain
from models.runtime.console import InputError, import_extra, pluralize, print0, require

A = TypeVar("A", bound=TrainArgs)
# From a parser of our flags to two layers: what an original's config or script implies, and what was typed.
Original = Callable[[Parser], tuple[Layer, Layer]]


@dataclass(frozen=True)
class Launch(Generic[A]):
    cls: type[A]
    out: Path
    original: Layer  # what an original's config gives, which `saved` or `typed` has too
    saved: Layer  # the flags of the run in `out`, else those of --flags-from
    typed: Layer  # the command line, and what is new in the original's config
    chosen: frozenset[str]  # the flags that a person gave, in this launch or an earlier one
    changed: frozenset[str]  # those of the job's inputs that are not the saved run's

    def args(self, preset: Layer | None = None) -> A:
        """The merged flags. The device is chosen before the preset is known, so that layer may be left out."""
        preset = dict(preset or {})
        # Such a run can be extended, as though it had never stopped.
        if self.typed.keys() & {"steps", "epochs"}:
            preset["decay_steps"] = 0
        preset["workers"] = min(preset.get("workers", 0), os.cpu_count() or 1)
        layers = (preset, self.saved, self.typed, {"out": self.out})
        return self.cls.of(merge_flags(self.cls, *layers))

    def describe_changes(self, args: A) -> list[str]:
        old, new = plain(self.cls.of(self.saved)), plain(args)
        names = [
            name for name in new if name in self.typed and name in self.saved and old[name] != new[name]
        ]
        return [
            f"{flag_name(name)} changed from {as_typed(old[name])} to {as_typed(new[name])}"
            for name in names
        ]


def read_launch(
    cls: type[A], description: str | None, presets: dict[str, Layer], original: Original | None = None
) -> Launch[A]:
    """Read the command line and the saved flags. This writes nothing, and every rank does it."""
    parser = Parser(f"{description}\nThe presets are {', '.join(presets)}.", cls, presets["tiny"]["flags"])
    config, command_line = original(parser) if original else ({}, parser.typed())
    require(not (command_line.get("epochs") and "steps" in command_line), "give either --steps or --epochs")
    given = merge_flags(cls, config, command_line)
    out: Path = given.get("resume") or given.get("out") or Path("runs") / cls.task
    if given.get("resume") and command_line.get("out", out).resolve() != out.resolve():
        raise InputError("--resume names the run folder, so --out has no place beside it")
    if given.get("wandb"):
        import_extra("wandb", "wandb", "--wandb")

    state = newest_state(out)
    require(
        state or not given.get("resume"),
        f"--resume {out}: expected a run folder that has saved a checkpoint",
    )
    saved: Layer = {}
    changed: set[str] = set()
    typed = given
    if state:
        saved = saved_flags(cls, state, out)
        changed = _check_job(cls, state, out, given)
        config_then = config if state["original"] is None else state["original"]
        edits = {name: x for name, x in config.items() if plain(x) != plain(config_then.get(name))}
        edits.pop("preset", None)  # an original's spelling of a flag is no reason to change the model
        inputs = {name: given[name] for name in given.keys() & {"data", "init", "resume"}}
        typed = merge_flags(cls, edits, inputs, command_line)
    elif template := given.get("flags_from"):
        state = newest_state(template)
        require(state, f"--flags-from {template}: expected a run folder that has saved a checkpoint")
        saved = _template_flags(cls, state or {}, template, given)

    saved = {name: value for name, value in saved.items() if name != "out"}
    _check_inputs_exist(saved, merge_flags(cls, saved, typed), typed)
    chosen = frozenset([*given, *(state["chosen"] if state else ())])
    return Launch(cls, out, config, saved, typed, chosen, frozenset(changed))


def script_name() -> str:
    return Path(sys.argv[0]).name


def _places(name: str, state: Layer, run: Path) -> list[Path]:
    """Where a saved path may be: where it was, or else beside the run as it was then, if both have moved."""
    then = Path(state["cwd"], name).resolve()
    run_then = Path(state["cwd"], state["flags"]["out"]).resolve()
    return [then, (run.resolve() / os.path.relpath(then, run_then)).resolve()]


def locate(name: str, state: Layer, run: Path) -> str:
    """A saved path as it reads from here. A name that leads to nothing, such as a hub name, stays as it is."""
    place = next(
        (place for place in _places(name, state, run) if place.exists() or has_shards(place)), None
    )
    return str(place) if place and place != Path(name).resolve() else name


def saved_flags(cls: Any, state: Layer, run: Path) -> Layer:
    """Those of a checkpoint's flags that `cls` has, as a layer."""
    flags = {}
    for name, kind in field_types(cls).items():
        if name not in state["flags"] or (name == "workers" and name not in state["chosen"]):
            continue  # unless a person chose it, the number of workers is the machine's
        value = state["flags"][name]
        if value and kind == tuple[Path, ...]:
            value = [Path(locate(item, state, run)) for item in value]
        elif value and Path in (kind, *get_args(kind)):
            value = Path(locate(value, state, run))
        elif value and Name in get_args(kind):
            value = locate(value, state, run)
        flags[name] = value
    return checked(cls, flags)


def _unknown_flags(cls: Any, state: Layer) -> list[str]:
    return sorted(state["flags"].keys() - {spec.name for spec in fields(cls)})


def _check_job(cls: type[A], state: Layer, out: Path, given: Layer) -> set[str]:
    """Refuse another job. Returns the inputs that differ and may: new data under --resume, a moved --init."""
    if state["script"]:
        is_same_script = state["script"] == script_name()
    else:
        is_same_script = state["task"] == cls.task and not _unknown_flags(cls, state)
    if not is_same_script:
        script = state["script"] or "another script"
        raise other_job(out, f"it is a run of {script}", f"continue it with {script}")

    changed: set[str] = set()
    for name in ("data", "mix", "lora", "flags_from", "init"):
        old, new = state["flags"].get(name), given.get(name)
        if name not in given or not (old or new):
            continue
        places = [*_places(old, state, out), Path(locate(old, state, out)).resolve()] if old else []
        if new and Path(new).resolve() in places:
            continue
        changed.add(name)
        if name == "data" and given.get("mix"):  # which is the new data
            continue
        difference = f"its {flag_name(name)} was {as_typed(old)}, not {as_typed(new)}"
        if name in ("data", "mix"):
            if not given.get("resume"):
                way_on = f"continue it on this data with --resume {out} {flag_name(name)} {as_typed(new)}"
                raise other_job(out, difference, way_on)
        elif not (name == "init" and old and new):  # the run then compares the weights themselves
            raise other_job(out, difference, f"leave out {flag_name(name)} to continue it")
    return changed


def other_job(out: Path, difference: str, way_on: str) -> InputError:
    return InputError(
        f"{out} holds another job: {difference}. "
        f"Give this job an --out of its own (with --init {out} to start from those weights), or {way_on}"
    )


def _template_flags(cls: type[A], state: Layer, template: Path, given: Layer) -> Layer:
    unknown = _unknown_flags(cls, state)
    if unknown or state["task"] != cls.task:
        example = f", which has {flag_name(unknown[0])}" if unknown else ""
        raise InputError(f"--flags-from {template} is a run of another script{example}")
    if state["ranks"] != int(os.environ.get("WORLD_SIZE", "1")):
        print0(
            f"{template} ran on {pluralize(state['ranks'], 'rank')}, so its global batch was not this run's"
        )
    flags = saved_flags(cls, state, template)
    if given.keys() & {"preset", "init"}:  # then what the old preset filled in no longer holds
        return {name: value for name, value in flags.items() if name in state["chosen"]}
    return flags


def _check_inputs_exist(saved: Layer, merged: Layer, typed: Layer) -> None:
    for name in saved.keys() - typed.keys() - {"cache", "flags_from"}:
        value = merged[name]
        for path in value if isinstance(value, tuple) else [value]:
            if isinstance(path, Path) and not (path.exists() or has_shards(path)):
                raise InputError(
                    f"the run was launched with {flag_name(name)} {path}, not found from here: "
                    "give the present path"
                )
