"""What a resume may change: never the model, and anything else with a line that says so."""

from typing import Any

from models.checkpoint import Saved
from models.messages import InputError, say, some

# Entries of a config that do not change what the weights mean. A large encoder may move; its fingerprint may not.
FREE = ("sampling", "source", "latent_scale")


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = [key for key in new if key in old and key not in FREE]
        return [line for key in keys for line in differences(old[key], new[key], f"{name}.{key}".lstrip("."))]
    return [] if old == new else [f"{name} was {old} and is now {new}"]


def check_task(saved: Saved, task: str, path: object) -> None:
    if saved["task"] != task:
        raise InputError(f"{path} holds the task '{saved['task']}', not '{task}': it is train_{saved['task']}.py's")


def check_same_model(saved: dict[str, Any], config: dict[str, Any], out: object) -> None:
    if changed := differences(saved, config):
        raise InputError(f"{out} cannot resume with another model: {some(changed, 4)}. Use a new --out")


def resume_place(old: dict[str, Any], new: dict[str, Any]) -> tuple[int, int]:
    """Say how this launch differs from the saved one. Returns the epoch, and the batches of it already consumed."""
    say(f"resuming from step {old['step']}")
    for flag, value in new["flags"].items():
        if flag != "out" and old["flags"].get(flag, value) != value:
            say(f"--{flag.replace('_', '-')} changed from {old['flags'][flag]} to {value}")
    if (old["ranks"], old["global_batch"]) != (new["ranks"], new["global_batch"]):
        say(
            f"the global batch was {old['global_batch']} on {old['ranks']} rank(s), "
            f"and is now {new['global_batch']} on {new['ranks']}"
        )
    epoch, batches = old["place"]
    if old["data"] != new["data"]:
        say("the data or the buckets changed: starting a new epoch")
        return epoch + 1, 0
    if old["flags"].get("buckets"):
        return epoch, batches
    return epoch, batches * old["flags"]["batch_size"] // new["flags"]["batch_size"]
