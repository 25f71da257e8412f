"""What a resume may change: never the model, and anything else with a line that says so."""

from typing import Any

from models.checkpoint import Saved
from models.messages import InputError, counted, say, some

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


def resume_place(old: dict[str, Any], new: dict[str, Any], stream: int) -> tuple[int, int]:
    """Say how this launch differs from the saved one. Returns this stream's epoch, and the batches consumed of it."""
    say(f"resuming from step {old['step']}")
    for flag, value in new["flags"].items():
        if flag != "out" and old["flags"].get(flag, value) != value:
            moot = ", but the run continues from its own weights: a new start needs a new --out" * (flag == "init")
            say(f"--{flag.replace('_', '-')} changed from {old['flags'][flag]} to {value}{moot}")
    was, now = (" + ".join(data["global_batch"] for data in state["data"].values()) for state in (old, new))
    if (was, old["ranks"]) != (now, new["ranks"]):
        say(f"the global batch was {was} on {counted(old['ranks'], 'rank')}, and is now {now} on {new['ranks']}")
    changed = [
        key for key, data in new["data"].items() if data["fingerprint"] != old["data"].get(key, {}).get("fingerprint")
    ]
    if changed:
        say("the data or the buckets changed: starting a new epoch" + " of what changed" * (len(new["data"]) > 1))
    if not all(data["exact"] for data in new["data"].values()):
        say("a dataset is a stream, which starts again from its beginning: this resume is not exact")
    key = str(stream)
    epoch, batches = old["places"].get(key, (-1, 0))
    if key in changed:
        return epoch + 1, 0
    return epoch, batches * old["data"][key]["batch_size"] // new["data"][key]["batch_size"]
