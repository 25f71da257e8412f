"""Continuing a stored run, and comparing it with what its release gave."""

import pytest

from tests.launch import run
from tests.stored import MADE_IN, data_rows, distances, entry_name, frozen, inside, metrics, shared_weights

RELEASES = {release: frozen(release) for release in ("0.1", "0.2")}


def move_cache(cache, keys, project):
    """A key holds its file's path. Give each entry the name that the release would have given it here."""
    for key in keys:
        old, new = entry_name(key), entry_name(key.replace(MADE_IN, str(project)))
        [entry] = cache.glob(f"*/*/{old}.pt")
        folder = entry.parents[1] / new[:2]
        folder.mkdir(exist_ok=True)
        entry.rename(folder / f"{new}.pt")


def assert_continues(project, release, name, command):
    stored, out = RELEASES[release]["runs"][name], project / "runs" / name
    move_cache(project / "cache" / name, stored["cache_keys"], project)
    before = shared_weights(out)
    output = run(*command, *stored["then"].split(), ranks=stored["ranks"], before=inside(project))

    assert f"resuming from step {stored['step']}" in output, output
    if stored["cache_keys"]:
        assert " 0 entries added" in output, output
    got = metrics(out)
    for key, values in stored["metrics"].items():
        if (release, command[0], key) != ("0.1", "train_mar.py", "val_loss"):  # 0.1 validated at one mask ratio
            assert got[key] == pytest.approx(values, rel=1e-4), key
    after = shared_weights(out)
    for file, weights in before.items():
        assert after[file].keys() == weights.keys(), file
    # Adam turns the rounding noise of a gradient that is truly zero into steps, so a few weights may differ.
    assert distances(before, after) == pytest.approx(stored["moved"], rel=1e-2)
    if name in RELEASES[release]["data"]:  # the rows' splits check both hold-out hashes
        assert data_rows(out, project) == RELEASES[release]["data"][name]
