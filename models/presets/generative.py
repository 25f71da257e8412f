"""Reading a trained model without knowing its task, as sample.py and eval_dit.py do."""

from models.presets.dit import read_dit
from models.presets.mar import read_mar
from models.presets.pose import read_pose
from models.presets.wan import find_transformer
from models.runtime.checkpoint import Checkpoint
from models.runtime.console import InputError
from models.runtime.distributed import rank_zero_first
from models.runtime.pretrained import detect_task, read_weights


def read_generative(
    name: str, expert: str | None, base: str | None, num_heads: int | None = None
) -> Checkpoint:
    """In the form of our model.pt, whose "task" is "dit", "mar" or "pose". Every rank calls this."""
    with rank_zero_first():
        loaded = read_weights(find_transformer(name, expert))
        match task := detect_task(loaded):
            case "dit":
                return read_dit(name, loaded, expert, base)
            case "mar":
                return read_mar(name, loaded, num_heads)
            case "pose":
                return read_pose(name, loaded)
    hint = "; eval_vae.py takes autoencoders" if task == "vae" else ""
    raise InputError(f"{name} holds no model to sample from{hint}")
