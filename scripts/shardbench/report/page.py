"""index.html, which needs no other file."""

import base64
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import jinja2

from shardbench.analysis import stalls
from shardbench.analysis.cells import cells, label_by_run
from shardbench.analysis.labels import number
from shardbench.analysis.tables import Row, Tables, run_key
from shardbench.report import findings

_COLUMNS = [  # heading, column, unit
    ("step, s", "step_seconds", 1),
    ("tokens/s", "tokens_per_second", 1),
    ("sustained tokens/s", "sustained", 1),
    ("samples/s", "samples_per_second", 1),
    ("MFU, %", "mfu", 0.01),
    ("padding, %", "padding_share", 0.01),
    ("tokens/J", "tokens_per_joule", 1),
    ("rehearsed compute, s", "compute_seconds", 1),
    ("predicted waiting, s", "predicted_waiting_seconds", 1),
    ("predicted step, s", "predicted_step_seconds", 1),
    ("device, GiB", "peak_device_bytes", 2**30),
    ("host, GiB", "peak_host_bytes", 2**30),
    ("final loss", "final_loss", 1),
    ("eval loss", "eval_loss", 1),
    ("perplexity", "eval_perplexity", 1),
    ("accuracy, %", "eval_accuracy", 0.01),
    ("F1, %", "eval_f1", 0.01),
    ("step beside a save, s", "saving_step_seconds", 1),
    ("whole cost of a save, s", "save_cost_seconds", 1),
    ("first save's stall, s", "first_stall_seconds", 1),
    ("first save until durable, s", "first_durable_seconds", 1),
    ("loss error after resuming", "resume_loss_error", 1),
]
_READING = """
    data read_format read_columns read_rows unusable_rows read_tokens answer_tokens padding_share
"""
_PROVENANCE = """
    source device_name cpu_name hosts slurm_partition filesystem data data_digest model_revision
    shardbench_version commit code_fingerprint python_version torch_version deepspeed_version
    transformers_version cuda_version nccl_version nccl_transport driver_version inherited_env
"""


class Picture(NamedTuple):
    """A figure on the page. `name` is the stem of its files."""

    study: str | None
    name: str
    title: str
    png: Path

    @property
    def source(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png.read_bytes()).decode()}"


def render(name: str, tables: Tables, pictures: list[Picture], notes: list[str]) -> str:
    studies = {study: cells(runs) for study, runs in tables.studies().items()}
    sustained = stalls.by_run(chain.from_iterable(studies.values()), tables)
    runs = [run | {"sustained": sustained.get(run_key(run))} for run in tables.runs]
    measured = [own for own in _COLUMNS if any(run[own[1]] is not None for run in runs)]
    if not any(run["padding_share"] for run in tables.runs):
        measured = [own for own in measured if own[1] != "padding_share"]
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        name=name,
        overall=findings.overall(tables.runs),
        causes=findings.causes(studies, tables),
        findings={study: findings.of_study(own, tables) for study, own in studies.items()},
        pictures=pictures,
        runs=runs,
        labels=label_by_run(studies),
        columns=measured,
        failures=[run for run in tables.runs if run["status"] != "ok"],
        readings=_readings(tables.runs),
        provenance=_provenance(tables.runs),
        recipes=tables.recipes,
        package_lists=Counter(run["packages"] for run in tables.runs if run["packages"]),
        number=number,
        run_key=run_key,
        notes=notes,
    )


def _readings(runs: list[Row]) -> list[Row]:
    """What was read: one entry for each way in which the runs read some data."""
    counts: Counter[tuple[object, ...]] = Counter()
    for run in runs:
        for prefix, use in (("", "training"), ("eval_", "evaluation")):
            if run[f"{prefix}read_format"]:
                counts[(use, *(run[prefix + name] for name in _READING.split()))] += 1
    names = ("use", *_READING.split(), "runs")
    return [dict(zip(names, (*values, n), strict=True)) for values, n in counts.items()]


def _provenance(runs: list[Row]) -> dict[str, str]:
    """For each column, its values in the runs. Where they differ, each has its count."""
    texts = {}
    starts = [run["started_at"] for run in runs if run["started_at"]]
    if starts:
        first, last = min(starts), max(starts)
        texts["started_at"] = first if first == last else f"{first} to {last}"
    for column in _PROVENANCE.split():
        values = [run[column] for run in runs if run[column]]
        if column == "hosts":  # each run has a list
            values = list(chain.from_iterable(values))
        counts = Counter(values)
        if len(counts) == 1:
            texts[column] = str(values[0])
        elif counts:
            texts[column] = ", ".join(f"{value} ({n:,} run(s))" for value, n in counts.items())
    return texts
