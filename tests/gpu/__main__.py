"""python -m tests.gpu [CHECK ...]: does nanoreel work on this GPU, how fast, and in how much memory?"""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

from tests.gpu.runner import run_checks, table


def main():
    began = time.monotonic()  # before torch is imported, which takes long on a new machine
    import torch

    from tests.gpu.checks import CHECKS

    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="CHECK", help=f"{', '.join(CHECKS)} (default: all)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu runs at toy sizes (default: cuda)")
    add("--out", type=Path, default=os.environ.get("OUT") or "runs/gpu", help="folder (default: $OUT, else runs/gpu)")
    add("--minutes", type=float, default=9, help="time for all checks together (default: 9)")
    add("--jobs", type=int, default=os.cpu_count(), help="checks to run at once (default: one for each core)")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]}; there are {', '.join(CHECKS)}")
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU here; --device cpu runs the checks at toy sizes")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running checks are ended too
    results = run_checks(
        {name: CHECKS[name] for name in args.names or CHECKS},
        command=[sys.executable, "-m", "tests.gpu.checks", args.device],
        out=args.out,
        deadline=began + 60 * args.minutes,
        jobs=args.jobs,
    )
    print(f"\n{table(results)}\nThe results and logs are in {args.out}")
    sys.exit(any(result["status"] != "passed" for result in results))


if __name__ == "__main__":
    main()
