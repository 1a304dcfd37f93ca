"""The commands of docs/nightly.md."""

import json
import os
import re
from pathlib import Path

import pytest

from support.experiments import ROOT
from support.nightly import MODEL
from support.workflow import BIN, call, table


@pytest.mark.ranks
def test_the_page_keeps_a_baseline_and_fails_a_night_with_a_wrong_loss(here):
    page = (ROOT / "docs/nightly.md").read_text()
    experiment, first_night, every_night = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    Path("model.py").write_text(MODEL.replace("else 0.2)", "else 0)"))
    own_model = 'defaults: {model: "py:model.py:build", '
    Path("nightly.yaml").write_text(experiment.replace("defaults: {", own_model))
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    call("sh", "-ec", first_night, PATH=path)
    inherited = {"FAULT": "wrong", "NCCL_P2P_DISABLE": "1", "NCCL_TOKEN": "open-sesame"}
    output = call("sh", "-c", every_night, expect=1, PATH=path, **inherited)

    verdicts = {
        own["measure"]: own["verdict"]
        for own in json.loads(Path("gate.json").read_text())["checks"]
    }
    assert (verdicts["loss"], "started" in verdicts) == ("WRONG", False)
    assert 'type="WRONG"' in Path("gate.xml").read_text()
    assert "NCCL_P2P_DISABLE: unset in A, 1 in B" in output
    (run,) = table("runs", "nightly").to_dict("records")
    assert (run["attempt"], "NCCL_TOKEN" in run["inherited_env"]) == (2, False)
    assert len(list(Path("history/nights").iterdir())) == 2
    assert "<td>NCCL_P2P_DISABLE<td>unset<td>1" in Path("history/index.html").read_text()
