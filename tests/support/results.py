"""Made-up results, for what reads tables."""

import json
import random
from pathlib import Path

from typer.testing import CliRunner

from shardbench.analysis import tables
from shardbench.cli import app
from shardbench.experiment import plan
from shardbench.records import parquet, summary
from shardbench.records.layout import PLAN_FILE, RunFolder
from shardbench.system.files import write_text
from support.experiments import write

GPU = {
    "device": "cuda",
    "device_name": "NVIDIA H100 80GB HBM3",
    "device_bytes": 80 << 30,
    "host_bytes": 128 << 30,
    "cpu_name": "a CPU",
    "threads_per_rank": 16,
    "backend": "nccl",
    "peak_tflops": 989,
    "started_at": "2026-01-01T00:00:00+00:00",
}
_PHASES = {"data": 0.0, "forward": 0.3, "backward": 0.6, "optimizer": 0.1}


def made_up(text, outcome=lambda run: {}, results="results", noise=0.01, seed=0):
    """The report's folder. `outcome` gives a run's columns, the `seconds` of its steps, and
    `edit_step`, which returns changes to a step's row."""
    planned, draw = plan.load(write(text)), random.Random(seed)
    for run_id, run in planned.runs.items():
        folder, own = RunFolder.of(Path(results), run_id), dict(outcome(run))
        folder.write_run(run)
        seconds = own.pop("seconds", 1.0) * draw.gauss(1, noise)
        edit_step = own.pop("edit_step", None)
        row = summary.base_row(run, "ok", None) | GPU | own
        rows = _TABLES[run.job](run, seconds, lambda: draw.gauss(1, noise))
        if edit_step:
            rows["steps"] = [step | edit_step(step) for step in rows["steps"]]
        if row["status"] == "ok" and "steps" in rows:
            row |= summary.speeds(run.settings, rows["steps"], 989)
        for name, found in (rows | {"runs": [row]}).items():
            table = parquet.from_rows(name, [{"run_id": run_id} | one for one in found])
            parquet.write(folder.table(name), table)
    report = Path(results, "reports", planned.name)
    write_text(
        report / PLAN_FILE,
        json.dumps(planned.model_dump(include={"studies", "figures", "appearance"})),
    )
    tables.collect(report)
    return report


def say(*arguments, expect=0):
    """The output of a command."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


def edit(folder, **columns):
    """Changes a run's record."""
    (row,) = parquet.read(folder.record, "runs").to_pylist()
    parquet.write(folder.record, parquet.from_rows("runs", [row | columns]))


def run_folders(report):
    """In the experiment's order."""
    return [RunFolder.of(report.parent.parent, run["run_id"]) for run in tables.read(report).runs]


def _train(run, seconds, luck):
    steps = []
    for step in range(1, run.settings.steps + 1):
        own = seconds * luck()
        steps.append(
            {"step": step, "rank": 0, "phase": "train", "loss": 2 + 4 / step, "seconds": own}
            | {"warmup": step <= run.settings.warmup_steps, "skipped": False, "saving": False}
            | {f"{phase}_seconds": share * own for phase, share in _PHASES.items()}
        )
    return {"steps": steps}


def _save(run, seconds, luck):
    times = {"stall_seconds": 10, "durable_seconds": 10, "load_seconds": 20}
    save = {"bytes": 10**10, "verified": True} | {name: n * seconds for name, n in times.items()}
    return _train(run, 1.0, luck) | {"checkpoints": [save]}


def _probe(run, seconds, luck):
    links = ["disk_write", "disk_read", "host_to_device", "device_to_host"]
    links += ["all_gather", "reduce_scatter"] * (run.settings.ranks > 1)
    rows = [
        {"link": link, "size_bytes": size, "bytes_per_second": 10 * size / seconds * luck()}
        for link in links
        for size in (10**8, 10**9)
        for _ in range(3)
    ]
    return {"probes": [*rows, {"link": "matmul", "size_bytes": 1, "flops_per_second": 7e14}]}


def _storage(run, seconds, luck):
    save = {"bytes": 10**10, "durable_seconds": 10 * seconds, "load_seconds": 20 * seconds}
    return {"checkpoints": [save | {"verified": True}]}


_TABLES = {
    "storage": _storage,
    "train": _train,
    "script": _train,
    "checkpoint": _save,
    "resume": _save,
    "probe": _probe,
}
