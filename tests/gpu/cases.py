"""The reference cases, on the device."""

import math
import traceback

import torch

from models.runtime.distributed import autocast
from tests.gpu.context import record
from tests.gpu.runner import ROOT
from tests.parity import KINDS
from tests.reference import Case

PATHS = sorted((ROOT / "tests/cases").glob("*.npz"))
SMALL = [path for path in PATHS if not path.stem.endswith("-full")]
FULL = [path for path in PATHS if path.stem.endswith("-full")]
# One forward pass of a network. In bf16 it takes other kernels, flash attention among them.
FORWARD_KINDS = ("stdit", "mar", "pose_unet", "kl_vae", "video_vae")
BF16_TOLERANCE = 0.1


def worst_error(case, precision):
    """The largest relative error among the case's outputs. NaN and an exception count as infinite."""
    try:
        with autocast(torch.device(case.device), precision):
            results = KINDS[case.meta["kind"]](case)
        return max(math.inf if math.isnan(error) else error for error in case.errors(results).values())
    except Exception:  # the other cases can still run
        traceback.print_exc()
        return math.inf


def compare(paths, device, precision):
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    shares = {}  # of the tolerance
    for path in paths:
        case = Case(path, device)
        error = worst_error(case, precision)
        tolerance = case.meta["tolerance"] if precision == "fp32" else BF16_TOLERANCE
        print(f"{path.stem}: error {error:.2g}, tolerance {tolerance:g}")
        shares[path.stem] = error / tolerance
    wrong = [name for name, share in shares.items() if share > 1]
    record(cases=len(shares), wrong=len(wrong), nearest_to_tolerance=max(shares, key=shares.get))
    assert not wrong, ", ".join(wrong)


def small(context):
    compare(SMALL, context.device, "fp32")


def full(context):
    """The released sizes. LPIPS is the one that a CPU builds quickly."""
    compare([path for path in FULL if "lpips" in path.stem or not context.toy], context.device, "fp32")


def bf16(context):
    compare([path for path in SMALL if Case(path).meta["kind"] in FORWARD_KINDS], context.device, "bf16")
