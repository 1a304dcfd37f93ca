"""What was released keeps working. The folder 0.1.0 holds what that release wrote."""

import json
import lzma
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from shardbench.experiment import plan
from shardbench.records import parquet
from shardbench.records.layout import RunFolder
from shardbench.records.schemas import SCHEMAS
from support import interface
from support.experiments import ROOT
from support.ranks import Result, measure_run
from support.workflow import SHARDBENCH, call

RELEASE = Path(__file__).with_name("0.1.0")
STORED_REPORTS = [*sorted(ROOT.glob("results/reference/*")), RELEASE / "results/reports/stored"]
STORED_RUNS = [RunFolder(path) for path in sorted(RELEASE.glob("results/runs/*"))]
# The release's estimates were further from the measurements than today's, which tests/advice/
# holds to the stored runs. So these may move, by a factor within these bounds.
ESTIMATES = {
    "predicted_device_bytes": (0.6, 2),
    "predicted_host_bytes": (0.95, 1.2),
    "predicted_link_bytes_per_step": (0.85, 2.4),
    "predicted_step_seconds": (0.6, 2),
    "predicted_device_hours": (0.7, 1.3),
}
PYTHON_SECONDS = 0.2  # the release left Python's time out of compiled steps, however short


@pytest.fixture
def released(here):
    shutil.copytree(RELEASE, here, dirs_exist_ok=True)


def test_plan_gives_the_same_ids_settings_and_reasons_and_similar_estimates(released):
    before = json.loads(lzma.decompress(Path("plan.json.xz").read_bytes()))
    now = json.loads(call(SHARDBENCH, "plan", "grid.yaml", "--json", "--probes", "probes"))
    assert [entry["run_id"] for entry in now] == [entry["run_id"] for entry in before]
    for old, new in zip(before, now, strict=True):
        # For compiled runs, the release counted activations that a compiler does not keep, and
        # copies that the fused update does not make.
        is_corrected = old["tuned"] and old["device"] != "cpu"
        for key, value in old.items():
            if key in ESTIMATES and value:
                low, high = ESTIMATES[key]
                left_out = PYTHON_SECONDS if key == "predicted_step_seconds" else 0
                assert low * value < new[key] < high * value + left_out, (key, old)
            elif is_corrected and key == "cannot_fit" and value:
                assert re.sub(r"least \S+", "", new[key]) == re.sub(r"least \S+", "", value)
            else:
                expected = pytest.approx(value, rel=1e-9) if isinstance(value, float) else value
                assert new[key] == expected, (key, old)


def test_functions_options_profile_keys_and_columns_are_still_there():
    before = json.loads((RELEASE / "interface.json").read_text())
    now = interface.describe(before["libraries"])
    # CHANGELOG.md has the upgrade step: the release deleted all but three checkpoints unasked.
    before["functions"]["direct.attach"][1] = ["keep", "KEYWORD_ONLY", "None"]
    for kind in ("options", "profile keys", "columns"):
        assert {name: now[kind].get(name) for name in before[kind]} == before[kind]
    for name, parameters in before["functions"].items():
        kept = [own for own in now["functions"][name] if own in parameters]
        added = [own for own in now["functions"][name] if own not in parameters]
        assert kept == parameters
        assert all(kind == "KEYWORD_ONLY" and default for _, kind, default in added)


@pytest.mark.parametrize("report", STORED_REPORTS, ids=lambda path: path.name)
def test_stored_tables_open_whole(report):
    for name in SCHEMAS:
        path = report / f"{name}.parquet"
        stored = pq.read_table(path)
        opened = parquet.read(path, name).select(stored.column_names)
        assert opened.to_pylist() == stored.to_pylist()


@pytest.mark.ranks
def test_stored_runs_keep_their_ids_and_are_not_measured_again(released):
    ids = {folder.path.name for folder in STORED_RUNS}
    assert {folder.read_run().id for folder in STORED_RUNS} == ids
    assert set(plan.load(Path("stored.yaml")).runs) == ids
    jobs = re.findall(r"rule (\w+):", call(SHARDBENCH, "run", "stored.yaml", "--dry-run"))
    assert set(jobs) == {"report", "verdict", "all"}


@pytest.mark.ranks
def test_the_losses_are_those_of_the_release(released):
    shutil.rmtree("results")
    stored = {folder.path.name: Result.of(folder) for folder in STORED_RUNS}
    runs = plan.load(Path("stored.yaml")).runs.values()
    trained = [run for run in runs if run.job == "train" and not run.unsupported]
    assert len(trained) == 6
    for run in trained:
        assert measure_run(run).losses == pytest.approx(stored[run.id].losses, abs=1e-5)
