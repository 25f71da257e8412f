"""What every check is given: the device, a scratch folder, and a way to run the scripts."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.gpu.runner import last_error, tagged

# The scripts go on after these, and exit with 0.
BAD_SIGNS = ("training goes on without it", "the gradient is not finite", "torch._dynamo hit config.")


def record(**figures):
    """Report figures before asserting anything about them, so that a failed check still gives them."""
    print(f"figures: {json.dumps(figures)}")


@dataclass
class Context:
    device: str
    folder: Path  # deleted when the check ends

    @property
    def toy(self):
        return self.device == "cpu"

    @property
    def log(self):
        """All that the check and its scripts have printed."""
        return (self.folder / "log").read_text(errors="replace")

    def write_json(self, name, content):
        path = self.folder / name
        path.write_text(json.dumps(content))
        return path

    def run(self, script, *flags, **options):
        """Run a script on the device in bf16. `options` go to watch.py, and what that saw is returned."""
        words = [str(word) for word in (script, "--device", self.device, "--precision", "bf16", *flags)]
        print("$ python", *words)
        start = len(self.log)
        status = subprocess.call([sys.executable, "-m", "tests.gpu.watch", json.dumps(options), *words])
        output = self.log[start:]
        assert status == 0, f"{script} ended with {status}: {last_error(output)}"
        for line in output.splitlines():
            assert not any(sign in line for sign in BAD_SIGNS), f"{script}: {line}"
        [watched] = tagged(output, "watched")
        return watched

    def search(self, buckets, *flags):
        """Run bench_buckets.py. Its trials are in the log. No step reaches the target time, so only memory limits."""
        files = [self.write_json("buckets.json", buckets), "-o", self.folder / "found.json"]
        return self.run("bench_buckets.py", *files, "--step-time", 1e6, *flags)

    def trials(self):
        """The trials so far. One that ran out of memory has no `seconds` and no `peak_bytes`."""
        return tagged(self.log, "trial")
