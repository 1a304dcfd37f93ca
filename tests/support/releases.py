"""The folders of tests/release, each of which holds what one release wrote."""

import json
import lzma
from pathlib import Path

from typer.testing import CliRunner

from shardbench.cli import app
from support.experiments import ROOT

# The second is named by its commit, since it too called itself 0.1.0.
RELEASES = [ROOT / "tests/release" / name for name in ("0.1.0", "ba7f7ed")]
PROBES = RELEASES[0] / "probes"


def plan_of_the_grid(*reports):
    """What `shardbench plan` gives for the grid.yaml in the working directory."""
    options = [f"--probes={report}" for report in (PROBES, *reports)]
    done = CliRunner().invoke(
        app, ["plan", "grid.yaml", "--json", *options], catch_exceptions=False
    )
    return json.loads(done.stdout)


def read_packed(path):
    return json.loads(lzma.decompress(Path(path).read_bytes()))
