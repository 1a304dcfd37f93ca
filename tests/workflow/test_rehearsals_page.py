"""docs/rehearsals.md, as its reader follows it."""

import re
import shlex
from pathlib import Path

import pytest

from support.experiments import ROOT, code_blocks, write
from support.results import say
from support.workflow import SHARDBENCH, call, measured, table

PAGE = (ROOT / "docs/rehearsals.md").read_text()


@pytest.mark.ranks
@pytest.mark.usefixtures("here")
def test_the_example_rehearses_one_of_64_ranks_and_follows_the_cluster():
    write(code_blocks("docs/rehearsals.md", "yaml")[0], "large.yaml")
    plan, run = (
        shlex.split(line)[1:] for line in code_blocks("docs/rehearsals.md", "sh")[0].splitlines()
    )
    assert "device-hours" in say(*plan)
    assert re.search(r"s of compute.* s a step predicted", call(SHARDBENCH, *run))
    assert Path(re.search(r"`(results/\S+png)`", PAGE)[1]).exists()
    first, records = table("runs", "large").iloc[0], measured()
    assert (first["nodes"], first["ranks_per_node"], len(first["rank_places"])) == (8, 8, 1)
    assert set(table("collectives", "large")["ranks"]) == {2, 32}

    write(code_blocks("docs/rehearsals.md", "yaml")[0].replace("400", "3200"), "large.yaml")
    call(SHARDBENCH, *run)
    second = table("runs", "large").iloc[0]
    assert measured() == records
    assert second["compute_seconds"] < second["predicted_step_seconds"]
    assert second["predicted_step_seconds"] < first["predicted_step_seconds"]
