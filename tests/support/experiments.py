"""Experiments from text or keywords, in the working directory."""

import json
import re
import textwrap
from pathlib import Path

from shardbench.experiment import plan
from shardbench.records.layout import RunFolder

ROOT = Path(__file__).parents[2]
MEASURED = ROOT / "tests/measured"
"""Reports of real GPU runs that the manual does not cite, to test predictions and figures with."""
TINY = {
    "model": {"layers": 2, "hidden": 32, "heads": 2},
    "seq_len": 16,
    "steps": 6,
    "device": "cpu",
}


def write(text, name="experiment.yaml"):
    path = Path(name)
    # A user may keep an experiment of that name in the checkout.
    assert path.resolve().parent != ROOT.resolve(), "this test needs the fixture `here`"
    path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return path


def load(text):
    return plan.load(write(text))


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def one_run(job="train", **settings):
    (run,) = load(json.dumps({"studies": {"only": {"job": job, "set": settings}}})).runs.values()
    return run


def run_folder(run):
    folder = RunFolder.of(Path("results").absolute(), run.id)
    folder.write_run(run)
    return folder
