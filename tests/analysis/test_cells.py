"""Which runs are pooled, and what their groups are called."""

import pytest

from shardbench.analysis import ceilings, tables
from shardbench.analysis.cells import along, cells
from shardbench.records import migration
from shardbench.records.staleness import PLATFORM
from shardbench.report import findings
from shardbench.runs.catalog import SETTINGS
from support.results import made_up

pytestmark = pytest.mark.usefixtures("here")
REPEATS = "studies: {a: {repeats: 3}}"


def runs_with(last, others=None, text=REPEATS):
    """Three repeats, of which the last has other columns."""
    report = made_up(text, lambda run: (others or {}) | (last if run.repeat == 2 else {}))
    return tables.read(report).runs


def sizes(runs):
    return [len(cell.runs) for cell in cells(runs)]


@pytest.mark.parametrize("column", PLATFORM)
def test_repeats_on_another_platform_are_not_pooled(column):
    runs = runs_with({column: "new"}, {column: "old", "model_digest": "of an hf: model"})
    old, new = cells(runs)
    assert (len(old.runs), "old" in old.label, "new" in new.label) == (2, True, True)
    caveat = f"Runs that differ in {column} are not pooled: old in 2, new in 1"
    assert caveat in findings.overall(runs)


def test_the_version_of_transformers_bears_only_on_its_models():
    assert sizes(runs_with({"transformers_version": "5.1"}, {"transformers_version": "5.0"})) == [3]


def test_a_failure_counts_against_its_own_hardware_only():
    assert sizes(runs_with({"status": "out_of_memory", "device_name": "a smaller GPU"})) == [2, 1]
    assert sizes(runs_with({"status": "out_of_memory"})) == [3]
    unconnected = {"status": "failed", "backend": None, "device_name": None, "torch_version": "2"}
    assert sizes(runs_with(unconnected, {"torch_version": "2+cu130"})) == [3]


def test_a_run_from_before_a_setting_ran_at_its_default():
    run = runs_with({})[0]
    at_default = [name for name, entry in SETTINGS.items() if run[name] == entry.default]
    assert {"bind_cores", "zero_stage", "seed"} <= set(at_default)
    for name in {*at_default, "deepspeed"} - {"engine"}:
        assert sizes([run, migration.row(run | {name: None})]) == [2], name


def test_a_setting_that_does_not_apply_stays_null():
    (cell,) = cells(runs_with({}, text="studies: {a: {set: {engine: fsdp2, epochs: 1}}}"))
    assert [cell.key[name] for name in ("zero_stage", "writer", "steps")] == [None] * 3


def test_sizes_that_round_alike_keep_their_curves():
    grid = "{device_memory_limit: [12GiB, 12.001GiB], micro_batch: [1, 2]}"
    found = cells(runs_with({}, text=f"studies: {{a: {{grid: {grid}}}}}"))
    assert len({cell.label for cell in found}) == 4
    free = ["micro_batch", "global_batch"]
    first, _ = along(found, lambda cell: cell.key["micro_batch"], free)
    assert str(12 << 30) in first


def test_a_ceiling_comes_from_the_probes_of_the_runs_own_platform():
    def outcome(run):
        is_new = run.job == "probe" and run.repeat > 0
        return {"seconds": 0.5, "driver_version": "new"} if is_new else {"driver_version": "old"}

    measured = tables.read(made_up("studies: {a: , b: {job: probe, repeats: 3}}", outcome, noise=0))
    assert ceilings.copy(measured, measured.runs[0], "host_to_device") == 1e10


@pytest.mark.parametrize(
    ("second", "label"),
    [
        ("engine: fsdp2, seq_len: 32", "fsdp2, seq_len=32"),
        ("engine: fsdp2, accumulation: 2", "fsdp2, global_batch=4"),
        ("micro_batch: 4", "micro_batch=4"),
    ],
)
def test_a_label_shows_that_the_steps_differ_in_size(second, label):
    study = f"{{set: {{seq_len: 16, micro_batch: 2}}, include: [{{}}, {{{second}}}]}}"
    runs = tables.read(made_up(f"studies: {{a: {study}}}")).runs
    assert cells(runs)[1].label == label
