"""What was released keeps working. Each folder here holds what one release wrote."""

import json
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
from support.experiments import MEASURED, ROOT
from support.ranks import Result, measure_run
from support.releases import RELEASES, plan_of_the_grid, read_packed
from support.workflow import SHARDBENCH, call

STORED_REPORTS = [
    *sorted(ROOT.glob("results/reference/*")),
    *sorted(MEASURED.iterdir()),
    *(release / "results/reports/stored" for release in RELEASES),
]
# The studies of the grids whose meaning has been corrected. All their runs have new ids, and no
# other run has. CHANGELOG.md describes each correction.
NEW_IDS = {
    "tool-calls-and-weights",
    "optimizer-of-a-ds-config",
    "split-dropout",
    "chats",
    "balanced-experts",
}
CHATS = {"chats", "tool-calls-and-weights"}
WITH_EXPERTS = {"hf:experts", "hf:balanced", "qwen3-30b-a3b"}
CORRECTED_SETTINGS = {"optimizer-of-a-ds-config": {"weight_decay": 0.1, "betas": "[0.9, 0.95]"}}
# The releases could split only some of the models that are not built in.
NO_LONGER_A_REASON = re.compile(
    "the engine (tensor|pipeline) (splits|cannot cut)|no (pipeline|tensor parallelism) for (hf|py):"
)
# These improve from release to release. tests/advice/ pins today's.
ESTIMATES = {
    "cannot_fit",
    "predicted_excess",
    "predicted_micro_batch",
    "predicted_device_bytes",
    "predicted_host_bytes",
    "predicted_link_bytes_per_step",
    "predicted_network_bytes_per_step",
    "predicted_internode_bytes_per_step",
    "predicted_step_seconds",
    "predicted_step_seconds_low",
    "predicted_step_seconds_high",
    "predicted_device_hours",
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, here):
    """The working directory is a copy of the release's folder."""
    shutil.copytree(request.param, here, dirs_exist_ok=True)
    return request.param


def stored_runs(release):
    return {path.name: RunFolder(path) for path in release.glob("results/runs/*")}


def test_plan_gives_the_same_ids_settings_counts_and_reasons(release, described):
    for old, new in zip(read_packed("plan.json.xz"), plan_of_the_grid(), strict=True):
        assert new.keys() >= old.keys()
        assert (new["run_id"] != old["run_id"]) == (old["study"] in NEW_IDS), old
        expected = old | CORRECTED_SETTINGS.get(old["study"], {})
        compared = old.keys() - ESTIMATES - {"run_id"}
        if old["study"] in CHATS:  # attention within records, and the head for answers alone
            compared -= {"flops_per_token"}
        # The fullest rank's state is no longer taken for the average one's.
        has_stages = old["engine"] == "pipeline" or (old.get("pipeline_parallel") or 1) > 1
        has_tensor = old["engine"] == "tensor" or (old.get("tensor_parallel") or 1) > 1
        is_uneven = old["model"] in WITH_EXPERTS or old["engine"] == "deepspeed"  # AutoTP's table
        if has_stages or (has_tensor and is_uneven):
            compared -= {"state_bytes_per_device"}
        if NO_LONGER_A_REASON.match(old["unsupported"] or ""):  # and it had no predictions
            compared = {key for key in compared if not key.startswith(("predicted_", "unsupp"))}
        assert {key: new[key] for key in compared} == {key: expected[key] for key in compared}, old


def test_functions_options_profile_keys_and_columns_are_still_there(release):
    before = json.loads(Path("interface.json").read_text())
    now = interface.describe(before["libraries"])
    for kind in ("options", "profile keys", "columns"):
        assert {name: now[kind].get(name) for name in before[kind]} == before[kind]
    for name, parameters in before["functions"].items():
        # CHANGELOG.md has the upgrade step: the releases deleted all but three checkpoints unasked.
        if ["keep", "KEYWORD_ONLY", "3"] in parameters:
            parameters[parameters.index(["keep", "KEYWORD_ONLY", "3"])][2] = "None"
        kept = [own for own in now["functions"][name] if own in parameters]
        added = [own for own in now["functions"][name] if own not in parameters]
        assert kept == parameters, name
        assert all(kind == "KEYWORD_ONLY" and default for _, kind, default in added), name


@pytest.mark.parametrize("report", STORED_REPORTS, ids=lambda path: path.name)
def test_stored_tables_open_whole(report):
    for name in SCHEMAS:
        path = report / f"{name}.parquet"
        stored = pq.read_table(path)
        opened = parquet.read(path, name).select(stored.column_names)
        assert opened.to_pylist() == stored.to_pylist()


@pytest.mark.ranks
def test_stored_runs_keep_their_ids_and_are_not_measured_again(release):
    folders = stored_runs(release)
    assert {name: folder.read_run().id for name, folder in folders.items()} == {
        name: name for name in folders
    }
    output = call(SHARDBENCH, "run", "stored.yaml", "--dry-run")
    assert set(re.findall(r"rule (\w+):", output)) == {"report", "verdict", "all"}


@pytest.mark.ranks
def test_the_losses_are_those_of_the_release(release):
    shutil.rmtree("results")
    stored = stored_runs(release)
    runs = plan.load(Path("stored.yaml")).runs
    assert runs.keys() == stored.keys()
    trained = [run for run in runs.values() if run.job == "train" and not run.unsupported]
    assert len(trained) == {"0.1.0": 6, "ba7f7ed": 8}[release.name]
    for run in trained:
        old, new = Result.of(stored[run.id]), measure_run(run)
        assert new.losses == pytest.approx(old.losses, abs=1e-5), run.id
        for column in ("eval_samples", "eval_loss", "eval_accuracy"):
            assert new.row[column] == pytest.approx(old.row[column], abs=1e-5), (run.id, column)
