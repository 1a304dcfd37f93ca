"""Made-up rehearsals, from their plan to their report."""

import json
from pathlib import Path

import pytest

from shardbench.analysis import tables
from shardbench.records import parquet, rehearsal, summary
from shardbench.records.layout import PLAN_FILE, RunFolder
from shardbench.report import build, figures
from shardbench.runs.rehearsal import rehearsed_ranks
from shardbench.system.errors import InputError
from shardbench.system.files import write_text
from support.experiments import load, one_run
from support.results import GPU, say

pytestmark = pytest.mark.usefixtures("here")
LARGE = {"engine": "fsdp2", "model.layers": 18, "precision": "bf16", "ranks_per_node": 8}
PIPELINE = LARGE | {"nodes": 4, "pipeline_parallel": 4, "accumulation": 6}


def experiment(settings, cluster=None, job="rehearsal"):
    sections = {"studies": {"large": {"job": job, "set": settings}}}
    return load(json.dumps(sections | ({"cluster": cluster} if cluster else {})))


def rehearsed(settings, cluster=None, seconds=1.0, memory=2**30, results="results"):
    """The last stage is the slowest, the first holds most, and each blocks on one all-reduce."""
    planned = experiment(settings, cluster)
    ((run_id, run),) = planned.runs.items()
    folder, ranks = RunFolder.of(Path(results), run_id), rehearsed_ranks(run.settings)
    folder.write_run(run)
    rows = {"steps": [], "collectives": []}
    for rank in ranks:
        own = seconds if rank == ranks[-1] else seconds / 2
        for step in range(1, run.settings.steps + 1):
            rows["steps"].append(
                {"step": step, "rank": rank, "phase": "train", "warmup": step <= 2}
                | {"seconds": own + step * 1e-9, "optimizer_seconds": 0.2}
            )
        rows["collectives"].append(
            {"rank": rank, "kind": "all_reduce", "size_bytes": 10**10, "stride": 1}
            | {"ranks": run.settings.layout.data, "issued_seconds": 0.1, "needed_seconds": 0.1}
        )
        folder.write_note("columns", f"{rank}-peaks", {"peak_device_bytes": memory - rank})
    for name, found in rows.items():
        table = parquet.from_rows(name, [row | {"run_id": run_id} for row in found])
        parquet.write(folder.table(name), table)
    row = summary.base_row(run, "ok", None) | GPU | rehearsal.columns(folder, run.settings)
    parquet.write(folder.record, parquet.from_rows("runs", [row]))
    report = Path(results, "reports", planned.name)
    write_text(report / PLAN_FILE, planned.model_dump_json(include={"studies", "cluster"}))
    return report


def row_of(report, monkeypatch):
    monkeypatch.setattr(build, "_draw", lambda _report, _tables, draft: None)
    monkeypatch.setattr(build.own_files, "replace", lambda report, _draft: report)
    build.from_runs(report)
    (row,) = tables.read(report).runs
    return row


def test_the_stages_that_differ_are_rehearsed():
    assert rehearsed_ranks(one_run("rehearsal", **LARGE).settings) == [0]
    assert rehearsed_ranks(one_run("rehearsal", **PIPELINE | {"model.layers": 16}).settings) == [
        *(0, 8, 24)
    ]
    # 18 blocks are 4, 5, 5 and 4, and 17 are 4, 4, 5 and 4.
    assert rehearsed_ranks(one_run("rehearsal", **PIPELINE).settings) == [0, 8, 24]
    uneven = one_run("rehearsal", **PIPELINE | {"model.layers": 17})
    assert rehearsed_ranks(uneven.settings) == [0, 8, 16, 24]


def test_what_cannot_be_rehearsed_says_why():
    assert "cannot be rehearsed" in one_run("rehearsal", engine="mobius").unsupported
    reflow = {"offload_method": "reflow", "offload_optimizer": "cpu", "precision": "bf16"}
    assert "train job only" in one_run("rehearsal", **reflow).unsupported


def test_plan_predicts_the_train_job_and_counts_one_device():
    entries = {}
    for job in ("train", "rehearsal"):
        experiment(LARGE | {"nodes": 8}, {"gpu": "H100", "network_gbit": 400}, job)
        (entries[job],) = json.loads(say("plan", "experiment.yaml", "--json"))
    train, alone = entries.values()
    for name in ("step_seconds", "device_bytes", "network_bytes_per_step"):
        assert alone[f"predicted_{name}"] == train[f"predicted_{name}"] > 0
    hours = alone["predicted_device_hours"]
    assert hours == pytest.approx(train["predicted_device_hours"] / 64, rel=0.05)


def test_the_prediction_follows_the_cluster_and_the_id_does_not(monkeypatch):
    two_nodes = LARGE | {"nodes": 2}
    unknown, slow, fast, other = (
        row_of(rehearsed(two_nodes, cluster), monkeypatch)
        for cluster in (
            None,
            {"network_gbit": 100},
            {"gpu": "H100", "network_gbit": 800},
            {"gpu": "A100 80GB", "network_gbit": 800},
        )
    )
    assert unknown["run_id"] == slow["run_id"] == fast["run_id"]
    assert unknown["predicted_step_seconds"] is None
    assert "network_gbit" in unknown["why_not_predicted"]
    # A ring sends nearly twice the 10 GB out of each node, at somewhat under 12.5 GB/s.
    assert 1.5 < slow["predicted_waiting_seconds"] < 2
    assert fast["predicted_waiting_seconds"] < 0.3
    assert fast["predicted_step_seconds"] == pytest.approx(1 + fast["predicted_waiting_seconds"])
    assert fast["prediction_caveat"] is fast["why_not_predicted"] is None
    assert "not for A100" in other["prediction_caveat"]


def test_a_pipeline_goes_at_the_pace_of_its_slowest_stage(monkeypatch):
    row = row_of(rehearsed(PIPELINE), monkeypatch)  # its all-reduces stay inside a node
    assert (row["compute_seconds"], row["peak_device_bytes"]) == (pytest.approx(1), 2**30)
    passes = 1 + row["predicted_waiting_seconds"] - 0.2
    assert row["predicted_bubble_seconds"] == pytest.approx(passes * 3 / 6)
    assert row["predicted_step_seconds"] == pytest.approx(0.2 + passes * 9 / 6)


def test_nothing_takes_it_for_the_speed_of_many_gpus():
    report = rehearsed(PIPELINE)
    declared = {"speed": {"y": "tokens_per_second"}, "step": {"y": "step_seconds", "x": "nodes"}}
    plan = json.loads((report / PLAN_FILE).read_text())
    write_text(report / PLAN_FILE, json.dumps(plan | {"figures": declared}))
    tables.collect(report)
    charts = {name: chart for _, name, chart in figures.charts(tables.read(report))}
    for name in declared:
        (panel,) = charts.pop(name).panels
        assert not any(panel.samples)
    assert set(charts) == {"large-rehearsal", "large-memory", "predicted_memory"}
    with pytest.raises(InputError, match="no measured train run"):
        say("recommend", report)


@pytest.mark.parametrize(
    ("change", "measure"), [({"seconds": 1.3}, "compute"), ({"memory": 2**31}, "GPU memory")]
)
def test_compare_judges_its_compute_and_its_memory(change, measure):
    reports = rehearsed(PIPELINE), rehearsed(PIPELINE, **{"seconds": 1.001} | change, results="b")
    for report in reports:
        tables.collect(report)
    lines = say("compare", *reports, expect=1).splitlines()
    failed = [line for line in lines if "REGRESSION" in line]
    assert failed
    assert all(measure in line for line in failed)
