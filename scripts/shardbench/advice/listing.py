"""`shardbench plan`: an experiment's runs with their predicted costs."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardbench.advice.forecast import Forecast
from shardbench.analysis.labels import distinguishing, number
from shardbench.experiment.plan import Plan, studies_by_run
from shardbench.runs import catalog
from shardbench.settings.common import Settings
from shardbench.specs import costs
from shardbench.specs.engines import ENGINES
from shardbench.specs.writers import WRITERS

Entry = dict[str, Any]
"""One run, as `shardbench plan --json` prints it."""


class _Column(NamedTuple):
    heading: str
    key: str
    unit: float


_COLUMNS = [
    _Column("parameters", "parameters", 1),
    _Column("GFLOP/token", "flops_per_token", 1e9),
    _Column("GPU GiB", "predicted_device_bytes", 2**30),
    _Column("host GiB", "predicted_host_bytes", 2**30),
    _Column("disk GB", "predicted_disk_bytes", 1e9),
    _Column("network GB", "predicted_network_bytes_per_step", 1e9),
    _Column("between nodes GB", "predicted_internode_bytes_per_step", 1e9),
    _Column("link GB", "predicted_link_bytes_per_step", 1e9),
    _Column("step s", "predicted_step_seconds", 1),
    _Column("from", "predicted_step_seconds_low", 1),
    _Column("to", "predicted_step_seconds_high", 1),
]


def entries(plan: Plan, forecast: Forecast) -> dict[str, Entry]:
    """The entry of each run id."""
    studies = studies_by_run(plan.studies)
    by_run = {}
    for run_id, run in plan.runs.items():
        counts = _counts(run.settings)
        if not catalog.applies("model", run.job):
            counts = dict.fromkeys(counts)
        elif not catalog.applies("engine", run.job):
            counts |= {"flops_per_token": None, "state_bytes_per_device": None}
        by_run[run_id] = {
            "run_id": run_id,
            "study": studies[run_id][0],
            "job": run.job,
            "repeat": run.repeat,
            "unsupported": run.unsupported,
            "cannot_fit": forecast.cannot_fit(run),
            **catalog.as_columns(run.settings, run.job),
            **counts,
            **forecast.of(run),
        }
    return by_run


def _counts(settings: Settings) -> dict[str, int | None]:
    parameters = costs.parameters_of(settings)
    return {
        "parameters": parameters,
        "flops_per_token": costs.flops_of(settings),
        "state_bytes_per_device": ENGINES[settings.engine].state_bytes(parameters, settings),
        "checkpoint_bytes": WRITERS[settings.writer].checkpoint_bytes(settings),
    }


def study(plan: Plan, name: str, by_run: dict[str, Entry]) -> list[list[str]]:
    """A study's table: the headings, then a row for each run."""
    runs = [by_run[run_id] for run_id in plan.studies[name]]
    settings = [_shown_settings(plan, entry) for entry in runs]
    axes = distinguishing(settings)
    if "micro_batch" not in axes and _any_has(runs, "largest_micro_batch"):
        axes.append("micro_batch")
    columns = [column for column in _COLUMNS if _any_has(runs, column.key)]

    headings = [column.heading for column in columns]
    rows = [["run_id", *axes, *headings, ""]]
    for entry, values in zip(runs, settings, strict=True):
        setting_texts = [_format_setting(values[axis]) for axis in axes]
        cost_texts = [_format_cost(entry[column.key], column.unit) for column in columns]
        rows.append([entry["run_id"], *setting_texts, *cost_texts, _remark(entry)])
    return rows


def _shown_settings(plan: Plan, entry: Entry) -> dict[str, Any]:
    values = catalog.as_columns(plan.runs[entry["run_id"]].settings, entry["job"])
    if values.pop("largest_micro_batch"):
        values["micro_batch"] = f"max ({entry['predicted_micro_batch']}?)"
    return values | {"repeat": entry["repeat"]}


def _any_has(runs: list[Entry], key: str) -> bool:
    return any(entry[key] for entry in runs)


def _format_setting(value: object) -> str:
    return "-" if value is None else str(value)


def _format_cost(value: float | None, unit: float) -> str:
    return "-" if value is None else number(value / unit)


def _obstacle(entry: Entry) -> str:
    """Why the run will have no result, or an empty string."""
    for key in ("unsupported", "cannot_fit"):
        if entry[key]:
            return f"{key}: {entry[key]}"
    return ""


def _remark(entry: Entry) -> str:
    if entry["predicted_excess"] and not _obstacle(entry):
        return f"probably does not fit: {entry['predicted_excess']}"
    return _obstacle(entry)


def summary(plan: Plan, by_run: dict[str, Entry], forecast: Forecast) -> Iterator[str]:
    """The lines below the tables."""
    yield f"{plan.name}: {len(by_run):,} run(s)"
    yield "Memory is for a rank, and traffic for all ranks in a step. All are predictions."
    runnable = [entry for entry in by_run.values() if not _obstacle(entry)]
    hours = [e["predicted_device_hours"] for e in runnable if e["predicted_device_hours"]]
    if hours:
        machines = "; ".join(forecast.machine_names)
        yield f"About {number(sum(hours))} device-hours for {len(hours):,} run(s), on {machines}."
    if corrected := sum(bool(entry["predicted_from_runs"]) for entry in runnable):
        yield f"{corrected:,} step time(s) are corrected by similar runs that were measured there."
    if len(hours) < len(runnable):
        yield (
            f"{len(runnable) - len(hours):,} run(s) have no predicted time. It needs a finished "
            "probe job with the run's precision and placement, and `steps` in place of `epochs`."
        )
    too_large = sum(bool(entry["cannot_fit"]) for entry in by_run.values())
    if too_large and plan.predictions.skip:
        yield f"{too_large:,} run(s) cannot fit, and will be skipped."
    elif too_large:
        yield f"{too_large:,} run(s) cannot fit. `predictions: {{skip: true}}` skips them."
    if doubtful := sum(bool(entry["predicted_excess"]) for entry in runnable):
        yield f"{doubtful:,} run(s) probably do not fit, and will be tried."
