"""`shardbench plan`: an experiment's runs with their predicted costs."""

from collections.abc import Iterator
from typing import Any

from shardbench.advice.forecast import Forecast
from shardbench.analysis.labels import distinguishing, number
from shardbench.experiment.plan import Plan, studies_by_run
from shardbench.runs import catalog
from shardbench.runs.run import Run
from shardbench.specs import costs
from shardbench.specs.engines import ENGINES
from shardbench.specs.writers import WRITERS

PlannedRun = dict[str, Any]
"""One run, as `shardbench plan --json` prints it."""

_COLUMNS = [  # heading, key, unit
    ("parameters", "parameters", 1),
    ("GFLOP/token", "flops_per_token", 1e9),
    ("padding %", "padding_share", 0.01),
    ("GPU GiB", "predicted_device_bytes", 2**30),
    ("host GiB", "predicted_host_bytes", 2**30),
    ("disk GB", "predicted_disk_bytes", 1e9),
    ("network GB", "predicted_network_bytes_per_step", 1e9),
    ("between nodes GB", "predicted_internode_bytes_per_step", 1e9),
    ("link GB", "predicted_link_bytes_per_step", 1e9),
    ("step s", "predicted_step_seconds", 1),
    ("from", "predicted_step_seconds_low", 1),
    ("to", "predicted_step_seconds_high", 1),
]


def entries(plan: Plan, forecast: Forecast) -> dict[str, PlannedRun]:
    """The entry of each run id."""
    studies = studies_by_run(plan.studies)
    return {
        run_id: entry_of(run, studies[run_id][0], forecast, forecast.of(run))
        for run_id, run in plan.runs.items()
    }


def entry_of(run: Run, study: str, forecast: Forecast, predicted: dict[str, Any]) -> PlannedRun:
    settings = run.settings
    parameters = costs.parameters_of(settings)
    counts = {
        "parameters": parameters,
        "flops_per_token": costs.flops_of(settings),
        "tokens_per_step": settings.tokens_per_step,
        "padding_share": settings.padding_share,
        "state_bytes_per_device": ENGINES[settings.engine].state_bytes(parameters, settings),
        "checkpoint_bytes": WRITERS[settings.writer].checkpoint_bytes(settings),
    }
    if not catalog.applies("model", run.job):
        counts = dict.fromkeys(counts)
    elif not catalog.applies("engine", run.job):
        counts |= {key: None for key in counts if key not in ("parameters", "checkpoint_bytes")}
    return {
        "run_id": run.id,
        "study": study,
        "job": run.job,
        "repeat": run.repeat,
        "unsupported": run.unsupported,
        "cannot_fit": forecast.cannot_fit(run),
        **catalog.as_columns(settings, run.job),
        **counts,
        **predicted,
    }


def study(plan: Plan, name: str, by_run: dict[str, PlannedRun]) -> list[list[str]]:
    """A study's table: the headings, then a row for each run."""
    runs = [by_run[run_id] for run_id in plan.studies[name]]
    settings = []
    for entry in runs:
        values = catalog.as_columns(plan.runs[entry["run_id"]].settings, entry["job"])
        if values.pop("largest_micro_batch"):
            values["micro_batch"] = f"max ({entry['predicted_micro_batch']}?)"
        settings.append(values | {"repeat": entry["repeat"]})
    axes = distinguishing(settings)
    if "micro_batch" not in axes and any(entry["largest_micro_batch"] for entry in runs):
        axes.append("micro_batch")
    columns = [(heading, key, unit) for heading, key, unit in _COLUMNS if any(e[key] for e in runs)]

    rows = [["run_id", *axes, *(heading for heading, _, _ in columns), ""]]
    for entry, values in zip(runs, settings, strict=True):
        row = [entry["run_id"]]
        for axis in axes:
            row.append("-" if values[axis] is None else str(values[axis]))
        for _, key, unit in columns:
            row.append("-" if entry[key] is None else number(entry[key] / unit))
        remark = _obstacle(entry)
        if entry["predicted_excess"] and not remark:
            remark = f"probably does not fit: {entry['predicted_excess']}"
        rows.append([*row, remark])
    return rows


def _obstacle(entry: PlannedRun) -> str:
    """Why the run will have no result, or an empty string."""
    for key in ("unsupported", "cannot_fit"):
        if entry[key]:
            return f"{key}: {entry[key]}"
    return ""


def summary(plan: Plan, by_run: dict[str, PlannedRun], forecast: Forecast) -> Iterator[str]:
    """The lines below the tables."""
    yield f"{plan.name}: {len(by_run):,} run(s)"
    yield "Memory is for a rank, and traffic for all ranks in a step. All are predictions."
    runnable = [entry for entry in by_run.values() if not _obstacle(entry)]
    scripts = sum(entry["job"] == "script" for entry in runnable)
    if scripts:
        yield f"{scripts:,} run(s) are scripts, of which nothing is known before they run."
    hours = [e["predicted_device_hours"] for e in runnable if e["predicted_device_hours"]]
    if hours:
        machines = "; ".join(forecast.machine_names)
        yield f"About {number(sum(hours))} device-hours for {len(hours):,} run(s), on {machines}."
    if corrected := sum(bool(entry["predicted_from_runs"]) for entry in runnable):
        yield f"{corrected:,} step time(s) are corrected by similar runs that were measured there."
    if unknown := len(runnable) - len(hours) - scripts:
        yield (
            f"{unknown:,} run(s) have no predicted time. That needs `cluster`, with a `gpu` that "
            "has their precision and with `network_gbit` for several nodes, or else a finished "
            "probe job. Saves and NVMe offload need a probe, and `epochs` gives no hours."
        )
    too_large = sum(bool(entry["cannot_fit"]) for entry in by_run.values())
    if too_large and plan.predictions.skip and not plan.cluster.model_fields_set:
        yield f"{too_large:,} run(s) cannot fit, and will be skipped."
    elif too_large and plan.predictions.skip is not False:
        yield f"{too_large:,} run(s) cannot fit, and will be skipped where the memory is no larger."
    elif too_large:
        yield f"{too_large:,} run(s) cannot fit, and will be tried, since `skip` is false."
    if doubtful := sum(bool(entry["predicted_excess"]) for entry in runnable):
        yield f"{doubtful:,} run(s) probably do not fit, and will be tried."
