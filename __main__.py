"""The installed command: `nanoreel train_dit ...`, or `torchrun ... -m nanoreel train_dit ...`."""

import runpy
import sys
from pathlib import Path


def main() -> None:
    folder = Path(__file__).resolve().parent
    scripts = {path.stem: path for path in sorted(folder.glob("[a-z]*.py"))}
    scripts |= {name: folder / "data" / "cli" / f"{name}.py" for name in ("split", "report", "export")}
    name = sys.argv[1].removesuffix(".py") if len(sys.argv) > 1 else ""
    if name not in scripts:
        asked = name in ("-h", "--help")
        print(f"usage: nanoreel {{{','.join(scripts)}}} [flags]", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    # The scripts import `models` and `data` by those names, as in a checkout.
    sys.path.insert(0, str(folder))
    del sys.argv[0]
    runpy.run_path(str(scripts[name]), run_name="__main__")


if __name__ == "__main__":
    main()
