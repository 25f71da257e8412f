"""Lists what a program can use of `models/` and `data/`: every name, field, method and argument.

    python tests/public_names.py CHECKOUT OUT.json [EARLIER.json]

With EARLIER.json, it lists what that file's modules and names are in this checkout.
"""

import dataclasses
import importlib
import inspect
import json
import re
import sys
from pathlib import Path


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("models", "data")


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def describe(value):
    if inspect.ismodule(value):
        return {"kind": "module"}
    if isinstance(value, (bool, int, float, str, tuple, list, dict, re.Pattern)):
        return {"kind": "constant", "value": repr(value)}
    if isinstance(value, set):
        return {"kind": "constant", "value": repr(sorted(value))}
    if inspect.isclass(value) and is_ours(value):
        members = {name: member for base in value.__mro__[::-1] if is_ours(base) for name, member in vars(base).items()}
        names = [name for name in members if name[0] != "_" or name in ("__init__", "__call__", "__getitem__")]
        methods = {name: arguments(members[name]) for name in names if inspect.isfunction(members[name])}
        is_dataclass = dataclasses.is_dataclass(value)
        fields = [field.name for field in dataclasses.fields(value)] if is_dataclass else getattr(value, "_fields", [])
        return {"kind": "class", "members": names, "methods": methods, "fields": list(fields)}
    if inspect.isfunction(inspect.unwrap(value)) and is_ours(value):
        return {"kind": "function", "arguments": arguments(value)}
    return {"kind": f"other {type(value).__name__}"}


def main(checkout, out, earlier=None):
    sys.path.insert(0, checkout)
    if earlier:
        wanted = json.loads(Path(earlier).read_text())
    else:
        paths = [path for folder in ("models", "data") for path in Path(checkout, folder).glob("[a-z]*.py")]
        modules = [importlib.import_module(f"{path.parent.name}.{path.stem}") for path in sorted(paths)]
        wanted = {module.__name__: [name for name in vars(module) if name[0] != "_"] for module in modules}
    listing = {}
    for path, names in wanted.items():
        module, starred = importlib.import_module(path), {}
        exec(f"from {path} import *", starred)
        listing[path] = {name: describe(getattr(module, name)) for name in names if name in starred}
    Path(out).write_text(json.dumps(listing))


if __name__ == "__main__":
    main(*sys.argv[1:])
