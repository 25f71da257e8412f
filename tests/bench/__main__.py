"""python -m tests.bench [--json] [CASE ...]. Each case prints its figures; docs/performance.md records them."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench import files, memory, memory_wan, scale, shots, steps, traffic, wan

CASES = {
    "dit-train": lambda folder: steps.training_cost(*steps.dit_workload()),
    "dit-long": lambda folder: steps.cost(steps.training(*steps.long_dit_workload())),
    "dit-sample": lambda folder: steps.cost(steps.dit_sampling("fp32")),
    "mar-train": lambda folder: steps.training_cost(*steps.mar_workload()),
    "mar-sample": lambda folder: steps.cost(steps.mar_sampling()),
    "pose-train": lambda folder: steps.training_cost(*steps.pose_workload()),
    "pose-sample": lambda folder: steps.cost(steps.pose_sampling()),
    "dit-switches": lambda folder: steps.switches(steps.dit_workload),
    "mar-switches": lambda folder: steps.switches(steps.mar_workload),
    "pose-switches": lambda folder: steps.switches(steps.pose_workload),
    "traffic": lambda folder: {"rows": {name: traffic.count(*each()) for name, each in steps.WORKLOADS.items()}},
    "wan-train": wan.training,
    "wan-long": wan.long_training,
    "wan-long-compiled": lambda folder: wan.long_training(folder, compiled=True),
    "wan-sample": wan.sampling,
    "growth": steps.growth,
    "xl": steps.xl,
    "memory": memory.memory,
    "wan-memory": memory_wan.memory,
    "overhead": files.overhead,
    "vae": steps.vae,
    "window": files.window,
    "manifest": files.manifest,
    "shards": files.shards,
    "shared-scan": files.shared_scan,
    "shots": shots.accuracy,
    "split": shots.growth,
    "second-start": files.second_start,
    "workers": files.workers,
    "cache": files.cache,
    "loops": files.loops,
    "save": files.save,
    "sequence-parallel": scale.sequence_parallel,
    "buckets": scale.buckets,
}


def describe(figures):
    """One line, and one more for each of the case's "rows", if it has any."""
    own = {key: value for key, value in figures.items() if key != "rows"}
    shown = (f"{key} {value:,.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in own.items())
    rows = [f"  {name}: {describe(row)}" for name, row in figures.get("rows", {}).items()]
    return "\n".join([", ".join(shown), *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    parser.add_argument("--json", action="store_true", help="print each case as one JSON object")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if len(args.cases) != 1:  # a process each, so that one's memory and threads do not reach the next
        for name in args.cases or CASES:
            subprocess.run([sys.executable, "-m", "tests.bench", name, *["--json"] * args.json], check=True)
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        figures = {"case": args.cases[0]} | CASES[args.cases[0]](Path(folder))
    print(json.dumps(figures) if args.json else describe(figures))
