"""What the figures show, on the reference results and edits of them."""

import dataclasses
import shutil

import pytest

from shardbench.records import parquet
from shardbench.report import build, cells, tables
from shardbench.report.figures import checkpoints, throughput
from support.experiments import ROOT

REFERENCE = ROOT / "results/reference/zero3-tuning"


@pytest.fixture
def found():
    return tables.read(REFERENCE)


def draw(module, study, found):
    return module.draw(study, cells.cells(found.studies()[study]), found).axes


def bars(axes):
    return [patch.get_width() for patch in axes.patches]


def lines(axes):
    return {c.get_label().partition(":")[0]: c.get_segments()[0][0][0] for c in axes.collections}


def test_throughput_bars_are_the_tables_numbers_beside_their_ceilings(found):
    runs = found.studies()["shape-a"]
    left, right = draw(throughput, "shape-a", found)
    assert [label.get_text() for label in left.get_yticklabels()] == ["tuned=false", "tuned=true"]
    assert bars(left) == pytest.approx([run["tokens_per_second"] for run in runs], rel=1e-4)
    assert bars(right) == pytest.approx([run["tflops_per_device"] for run in runs], rel=1e-4)
    assert lines(right) == pytest.approx({"matrix product": 708, "datasheet": 989}, abs=1)


def test_checkpoint_bars_are_durable_and_cold_beside_the_disk(found):
    write, read, _ = draw(checkpoints, "saving", found)
    saves, probes = found.checkpoints, found.probes.groupby("link")["bytes_per_second"].median()
    assert bars(write) == pytest.approx(
        [(saves["bytes"] / saves["durable_seconds"]).median() / 1e9]
    )
    assert bars(read) == pytest.approx([(saves["bytes"] / saves["load_seconds"]).median() / 1e9])
    assert lines(write) == pytest.approx({"disk write": probes["disk_write"] / 1e9})


@pytest.mark.parametrize("change", [{"precision": "fp32"}, {"device_name": "NVIDIA A40"}])
def test_a_probe_of_something_else_is_no_ceiling(found, change):
    found.studies()["ceilings"][0].update(change)
    _, right = draw(throughput, "shape-a", found)
    assert "matrix product" not in lines(right)
    assert "no matching probe" in right.get_xlabel()


def test_repeats_share_a_cell_unless_their_hardware_differs(found):
    run = found.runs[0]
    died = run | {"status": "failed", "device_name": None, "compile": None, "cpu_name": None}
    runs = [run, run | {"repeat": 1}, died | {"repeat": 2}]
    (cell,) = cells.cells(runs)
    assert cell.faults == "1 of 3 failed"
    assert len(cells.cells([run, run | {"device_name": "NVIDIA H200"}])) == 2


def test_a_label_names_the_engine_and_only_its_own_settings(found):
    run = found.runs[0]
    others = {"zero_stage": None, "deepspeed": None}
    runs = [run, run | {"zero_stage": 1}, run | others | {"engine": "fsdp2"}]
    labels = [cell.label for cell in cells.cells(runs)]
    assert labels == ["deepspeed, zero_stage=3", "deepspeed, zero_stage=1", "fsdp2"]


def test_a_run_that_is_not_ok_is_a_mark_and_no_bar(found):
    runs = [run | {"status": "out_of_memory"} if not run["tuned"] else run for run in found.runs]
    left, _ = draw(throughput, "shape-b", dataclasses.replace(found, runs=runs))
    assert len(bars(left)) == 1
    assert "out_of_memory" in left.texts[0].get_text()


def test_a_report_with_no_success_and_odd_text(found, tmp_path):
    report = shutil.copytree(REFERENCE, tmp_path / "report")
    odd = [
        run | {"status": "failed", "reason": "<script>", "data": f"$\\bad{{{index}$"}
        for index, run in enumerate(found.runs)
    ]
    parquet.write(report / "runs.parquet", parquet.from_rows("runs", odd))
    build.from_tables(report)
    assert (report / "figures/shape-a-throughput.pdf").read_bytes().startswith(b"%PDF")
    assert (report / "figures/saving-checkpoint-bandwidth.png").exists()
    assert "&lt;script&gt;" in (report / "index.html").read_text()
