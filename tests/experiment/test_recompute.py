"""The setting `recompute` has two words beside its switch, and its column stays a switch."""

import pyarrow.parquet as pq
import pytest

from shardbench.analysis import tables
from shardbench.analysis.cells import cells, matching
from shardbench.runs import footprint
from shardbench.specs.memory import GIB, Machine
from shardbench.system.errors import InputError
from support.experiments import load, one_run
from support.results import made_up

pytestmark = pytest.mark.usefixtures("here")
GRID = "studies: {a: {grid: {recompute: [off, Selective, auto, yes]}}}"


def test_a_report_tells_the_four_apart_and_stores_a_switch():
    report = made_up(GRID)
    stored = pq.read_table(report / "runs.parquet").to_pydict()
    assert stored["recompute"] == [False, True, True, True]
    assert stored["recompute_policy"] == [None, "selective", "auto", None]
    runs = tables.read(report).runs
    labels = ["not recomputed", "recomputed selectively", "recomputed as needed", "recomputed"]
    assert [cell.label for cell in cells(runs)] == labels
    assert matching(runs, [], {"recompute": ["auto"]}) == [runs[2]]
    assert runs[1]["hfu"] == runs[1]["mfu"]  # no matmul runs twice


def test_a_mistyped_value_gets_all_choices():
    with pytest.raises(InputError, match="expected true, false, selective or auto"):
        one_run(recompute="some")


def test_mobius_recomputes_as_needed_anyway_and_never_selectively():
    assert one_run(engine="mobius", recompute="auto").id == one_run(engine="mobius").id
    assert "no recompute: selective" in one_run(engine="mobius", recompute="selective").unsupported


def test_auto_is_predicted_to_take_what_there_is_between_the_two_ends():
    runs = load(f"defaults: {{model: gpt2, seq_len: 1024, micro_batch: 32}}\n{GRID}").runs.values()

    def predicted(size):
        return [footprint.device_bytes(r.settings, Machine("cuda", size, None)) for r in runs]

    none, selective, auto, every = predicted(1000 * GIB)
    (offloaded,) = load(
        "studies: {a: {set: {model: gpt2, seq_len: 1024, micro_batch: 32, recompute: offload}}}"
    ).runs.values()
    least = footprint.device_bytes(offloaded.settings, Machine("cuda", GIB, None))
    assert none == auto > selective > every > least == predicted(GIB)[2]
    assert predicted(selective)[2] == pytest.approx(0.9 * selective)
