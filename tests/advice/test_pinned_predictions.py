"""Every prediction for the grids of tests/release, exactly. After a change that is meant:

    PYTHONPATH=tests .venv/bin/python tests/advice/test_pinned_predictions.py

That writes the pin again, and lists what moved.
"""

import contextlib
import json
import lzma
from collections import defaultdict
from pathlib import Path

import pytest

from support.experiments import MEASURED
from support.releases import RELEASES, plan_of_the_grid, read_packed

PIN = Path(__file__).with_name("predictions.json.xz")
ENGINES = MEASURED / "engines"  # its runs correct the step times of similar ones


def predictions(release):
    """For each run, in the plan's order. An id would not do as the key, since it may change."""
    with contextlib.chdir(release):
        entries = plan_of_the_grid(ENGINES)
    kept = ("study", "engine", "model", "cannot_fit", "predicted_")
    return [
        {key: value for key, value in entry.items() if key.startswith(kept) and "." not in key}
        for entry in entries
    ]


def differences(pinned, now):
    """For each study, engine and key that moved: the model, the old value and the new of each."""
    found = defaultdict(list)
    for old, new in zip(pinned, now, strict=True):
        for key in sorted(old.keys() | new.keys()):
            expected = old.get(key)
            if isinstance(expected, float):  # its last bits depend on the order of a sum
                expected = pytest.approx(expected, rel=1e-12, abs=0)
            if new.get(key) != expected:
                where = old["study"], old["engine"], key
                found[where].append((old["model"], old.get(key), new.get(key)))
    return dict(found)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_predictions_are_the_pinned_ones(release, described):
    assert differences(read_packed(PIN)[release.name], predictions(release)) == {}


if __name__ == "__main__":
    before = read_packed(PIN)
    after = {release.name: predictions(release) for release in RELEASES}
    for name in before:
        for where, runs in differences(before[name], after[name]).items():
            print(name, *where, f"{len(runs)} run(s), such as", *runs[0])
    PIN.write_bytes(lzma.compress(json.dumps(after, indent=0).encode()))
