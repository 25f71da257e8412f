"""--resume and --flags-from: the flags in a run's newest checkpoint become the defaults of this launch."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from data.cli.flags import Parser
from models.runtime.checkpoint import readable_states
from models.runtime.console import InputError, pluralize, print0

# These describe one launch, and not the run.
_LAUNCH_ONLY = {"out", "dry_run", "world_size", "profile"}
# Giving one flag of a pair also discards the saved value of the other.
_ALTERNATIVES = [{"steps", "epochs"}, {"data", "mix"}, {"fps", "frame_interval"}]
# A resume fails without the files that these flags name.
_INPUTS = {"data", "val_data", "root", "buckets", "mix", "prompts", "lpips"}
# These name either a path or something else, such as a model on the hub.
_MAYBE_PATHS = {"init", "vae", "text_encoder", "lora"}


def restore(parser: Parser, args: argparse.Namespace) -> None:
    """With --resume or --flags-from, give each flag that was left alone the value that the run saved.

    A launch that names no data, into a run that had its own, does the same. It would otherwise train that
    run on the built-in set.
    """
    if parser.typed("--steps") and parser.typed("--epochs"):
        parser.error("give either --steps or --epochs")
    resume = vars(args).pop("resume")
    if resume and parser.typed("--out") and resume.resolve() != args.out.resolve():
        parser.error("--resume names the run folder, so --out has no place beside it")
    args.out = resume or args.out
    states = list(readable_states(args.out).values())
    if resume and not states:
        raise InputError(f"--resume {resume}: expected a run folder that has saved a checkpoint")
    saved = states[-1].get("flags", {}) if states else {}
    _keep_settings(args, saved)
    if template := vars(args).pop("flags_from", None):
        if resume or template.resolve() == args.out.resolve():
            parser.error("--flags-from starts a new run, so it needs an --out of its own and no --resume")
        _copy_flags(parser, args, template)
    elif resume:
        _fill_from_state(parser, args, states[-1], args.out)
    elif _names_data(saved) and not _names_data(vars(args)):
        print0(f"no data is named, so {args.out} continues with its saved flags, as with --resume")
        _fill_from_state(parser, args, states[-1], args.out)


def _copy_flags(parser: Parser, args: argparse.Namespace, template: Path) -> None:
    states = list(readable_states(template).values())
    if not states:
        raise InputError(f"--flags-from {template}: expected a run folder that has saved a checkpoint")
    state = states[-1]
    _keep_settings(args, state["flags"])
    if state["flags"].get("epochs"):  # its steps followed from its data and its batch size
        state["flags"]["steps"] = None
    _fill_from_state(parser, args, state, template)
    if unknown := sorted(state["flags"].keys() - vars(args).keys()):
        raise InputError(
            f"--flags-from {template} is a run of another script, which has --{unknown[0].replace('_', '-')}"
        )
    if state["ranks"] != int(os.environ.get("WORLD_SIZE", "1")):
        print0(
            f"{template} ran on {pluralize(state['ranks'], 'rank')}, so its global batch was not this run's"
        )


def _fill_from_state(parser: Parser, args: argparse.Namespace, state: dict[str, Any], run: Path) -> None:
    saved = state.get("flags", {})
    actions = {action.dest: action for action in parser._actions if action.dest in args}
    given = {
        name
        for name, action in actions.items()
        if parser.typed(*action.option_strings) or getattr(args, name) != action.default
    }
    given = given.union(*(pair for pair in _ALTERNATIVES if pair & given))
    launched_from = Path(state.get("cwd", "."))  # release 0.1 did not store it
    for name in (saved.keys() & actions.keys()) - given - _LAUNCH_ONLY:
        setattr(args, name, _parse_saved(actions[name], saved[name], launched_from))

    missing = [
        f"--{name.replace('_', '-')} {path}"
        for name in sorted((_INPUTS & actions.keys()) - given)
        for path in _as_list(getattr(args, name))
        if not path.exists()
    ]
    if missing:
        raise InputError(
            f"{run} was launched with {', '.join(missing)}, not found from here: give the present path"
        )


def _keep_settings(args: argparse.Namespace, saved: dict[str, Any]) -> None:
    """A run's --set holds in every later launch, key by key, unless that launch sets the key again."""
    assignments = [*shlex.split(saved.get("set", "")), *args.set]
    args.set = list({text.partition("=")[0].strip(): text for text in assignments}.values())
    if saved.get("whole_config"):  # see open_sora.py
        args.whole_config = True


def _names_data(flags: dict[str, Any]) -> bool:
    return bool(flags.get("data") or flags.get("mix"))


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _parse_saved(action: argparse.Action, value: Any, launched_from: Path) -> Any:
    """The inverse of `flags.as_json`, for one flag."""
    if value is None or isinstance(value, bool):
        return value
    parse: Any = action.type or str
    words = shlex.split(value) if action.nargs == "+" else [str(value)]
    if parse is Path or action.dest in _MAYBE_PATHS:
        words = [_locate(word, launched_from) for word in words]
    values = [parse(word) for word in words]
    return values if action.nargs == "+" else values[0]


def _locate(name: str, launched_from: Path) -> str:
    """A relative path starts from where the run was launched or, if nothing is there, from here."""
    path = launched_from / name
    return str(path) if launched_from != Path.cwd() and path.exists() else name
