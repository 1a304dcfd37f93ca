"""docs/scripts.md, as its reader follows it."""

import re
import shlex
from pathlib import Path

import pytest

from support.experiments import ROOT, code_blocks, write
from support.workflow import SHARDBENCH, call, table


@pytest.mark.ranks
@pytest.mark.usefixtures("here")
def test_the_example_puts_a_script_beside_an_engine():
    Path("examples").symlink_to(ROOT / "examples")
    write(code_blocks("docs/scripts.md", "yaml")[0], "mine.yaml")
    planned, ran = (
        call(SHARDBENCH, *shlex.split(line)[1:])
        for line in code_blocks("docs/scripts.md", "sh")[0].splitlines()
    )
    assert "--width 32 --batch 16" in planned
    assert re.search(r"mine +--width 32 --batch 16 +[\d,]+ tokens/s", ran), ran

    runs = table("runs", "mine")
    assert list(runs["status"]) == ["ok"] * 3
    assert list(runs["tokens_per_step"]) == [4 * 48, 16 * 48, 4 * 64]
    assert list(runs["measured_steps"]) == [18] * 3
    beside = Path("results/reports/mine/figures/scripts.csv").read_text()
    assert "plain_script.py" in beside
    assert "fsdp2" in beside
    # A measurement that is compared with itself fails the gate, and for no other reason.
    verdicts = call(SHARDBENCH, "compare", "results/reports/mine", "results/reports/mine", expect=1)
    assert set(re.findall("STALE|REGRESSION|WRONG|MISSING|FAILED", verdicts)) == {"STALE"}
