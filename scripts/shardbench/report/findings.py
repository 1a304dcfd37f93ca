"""What an experiment found, in sentences."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import itemgetter

from shardbench.analysis import diagnosis, health, ranking, samples, stalls
from shardbench.analysis.cells import Cell, hardware
from shardbench.analysis.labels import number
from shardbench.analysis.tables import Row, Tables, run_key
from shardbench.records import staleness
from shardbench.specs.writers import WRITERS

_MAX_SENTENCES = 6  # about the workloads, models or probes of one study
_MAX_CAUSES = 12
_SAVE_TIMES = {
    "stall_seconds": "stall",
    "cost_seconds": "whole cost of a save",
    "durable_seconds": "save until durable",
    "load_seconds": "cold load",
}


def overall(runs: list[Row]) -> Iterator[str]:
    """How the runs ended, and the caveats that apply to the whole report."""
    headline = f"{len(runs):,} run(s): {_status_counts(runs)}"
    devices = hardware(runs)
    if devices:
        headline += f". Measured on {devices}"
    yield headline
    on_a_cpu = [run for run in runs if run["device"] == "cpu" and run["status"] == "ok"]
    if any(run["job"] != "storage" for run in on_a_cpu):
        yield "Speeds on a CPU say nothing about a GPU"
    if any(run["shared_device"] for run in runs):
        yield "Runs whose ranks shared a GPU have no speed"
    not_tuned = Counter(run["not_tuned"] for run in runs if run["not_tuned"])
    for reason, count in not_tuned.items():
        yield f"Not tuned in {count:,} run(s): {reason}"
    fingerprints = {run["code_fingerprint"] for run in runs} - {None}
    if len(fingerprints) > 1:
        yield "The runs were made by different versions of the measuring code"
    platforms = [staleness.platform_of(run) for run in runs if run["backend"]]
    for column in staleness.PLATFORM:
        counts = Counter(platform[column] for platform in platforms if platform[column])
        if len(counts) > 1:
            values = ", ".join(f"{value} in {count:,}" for value, count in counts.items())
            yield f"Runs that differ in {column} are not pooled: {values}"
    stale = {run["run_id"]: run["stale"] for run in runs if run.get("stale")}
    for line in staleness.remarks(stale, runs):
        yield f"Stale runs: {line}"


def causes(studies: Mapping[str, list[Cell]], tables: Tables) -> list[str]:
    """What is wrong with the cluster, and then why runs are slow, by the gain."""
    found, unprofiled = [], []
    seen = set()  # a run may be in several studies
    for study, cells in studies.items():
        for cell in cells:
            if cell.key["job"] != "train" or run_key(cell.example) in seen:
                continue
            seen.add(run_key(cell.example))
            findings = diagnosis.of_cell(cell, tables)
            found += [(finding.gain, f"{study}, {cell.label}. {finding}") for finding in findings]
            if not findings and diagnosis.wants_a_profile(cell):
                unprofiled.append(f"{study}, {cell.label}")
    found.sort(key=itemgetter(0), reverse=True)
    lines = [*diagnosis.of_clusters(tables), *(text for _, text in found[:_MAX_CAUSES])]
    if len(found) > _MAX_CAUSES:
        lines.append(f"{len(found) - _MAX_CAUSES:,} smaller one(s) are left out")
    if unprofiled:
        count = f"{len(unprofiled):,} configuration(s) use little of the GPU"
        lines.append(f"{count}, such as {unprofiled[0]}. {diagnosis.HINT}")
    return lines


def _status_counts(runs: Iterable[Row]) -> str:
    counts = Counter(run["status"] for run in runs)
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def of_study(cells: list[Cell], tables: Tables) -> Iterator[str]:
    job = cells[0].key["job"]
    if job == "resume":
        resumed = sum(not cell.faults for cell in cells)
        yield f"{resumed:,} of {len(cells):,} configuration(s) resume as if they had not stopped"
    if not any(cell.ok for cell in cells):
        runs = chain.from_iterable(cell.runs for cell in cells)
        yield f"No run has a result: {_status_counts(runs)}"
    elif job == "train":
        yield from _training(cells, tables)
    elif job == "probe":
        yield from _links(cells, tables)
    elif job == "storage":
        yield from _storage(cells, tables)
    else:
        yield from _saves(cells, tables)


def _training(cells: list[Cell], tables: Tables) -> Iterator[str]:
    # Configurations that change the mathematics compete only if there are no others.
    exact = [cell for cell in cells if cell.example["exact"] is not False]
    workloads = ranking.by_workload(exact or cells, tables)
    if not workloads:  # no run has a speed, as in a study that only evaluates
        for cell in cells[:_MAX_SENTENCES]:
            if loss := samples.median(samples.column(cell, "eval_loss")):
                yield f"{cell.label} has an evaluation loss of {loss:.4g}"
    for name, (best, *others) in list(workloads.items())[:_MAX_SENTENCES]:
        if not others:
            claim = "trains at"
        elif 0 < len(exact) < len(cells):
            claim = "is the fastest exact one, at"
        else:
            claim = "is the fastest, at"
        sentence = f"{best.cell.label} {claim} {number(best.rate)} tokens/s"
        if mfu := samples.median(samples.column(best.cell, "mfu")):
            sentence += f" ({mfu:.1%} MFU)"
        sentence += stalls.caveat(best.cell, tables)
        if best.cell.faults:
            sentence += f", but {best.cell.faults}"
        if others:
            sentence += f": {ranking.lead(best, others[0])}"
        yield f"For {name}, {sentence}" if len(workloads) > 1 else sentence
    if len(workloads) > _MAX_SENTENCES:
        yield f"shardbench recommend ranks all {len(workloads):,} workloads"


def _saves(cells: list[Cell], tables: Tables) -> Iterator[str]:
    # Saves are compared within one model, or the smallest model would always win.
    by_model: dict[str, list[Cell]] = {}
    for cell in cells:
        if WRITERS[cell.key["writer"]].writes_files:
            by_model.setdefault(cell.key["model"], []).append(cell)
    for model in list(by_model)[:_MAX_SENTENCES]:
        clauses = []
        for column, name in _SAVE_TIMES.items():
            times = {}
            for cell in by_model[model]:
                if seconds := samples.median(samples.saves(cell, tables, column)):
                    times[cell.label] = seconds
            if times:
                fastest, seconds = min(times.items(), key=itemgetter(1))
                clause = f"{name} is {number(seconds)} s"
                clauses.append(
                    f"the shortest {clause} ({fastest})" if len(times) > 1 else f"the {clause}"
                )
        if clauses:
            yield f"For {model}, {', '.join(clauses)}"


def _storage(cells: list[Cell], tables: Tables) -> Iterator[str]:
    """Rates, not times: these cells may save shares of any size."""
    finished = [cell for cell in cells if cell.ok]
    for cell in finished[:_MAX_SENTENCES]:
        size = samples.median(samples.saves(cell, tables, "bytes"))
        save = samples.median(samples.save_rates(cell, tables, "durable_seconds"))
        load = samples.median(samples.save_rates(cell, tables, "load_seconds"))
        if size and save and load:
            yield (
                f"{cell.label}: {number(size / 1e9)} GB are saved at {number(save)} GB/s, and "
                f"loaded cold at {number(load)} GB/s"
            )


def _links(cells: list[Cell], tables: Tables) -> Iterator[str]:
    finished = [cell for cell in cells if cell.ok]
    for cell in finished[:_MAX_SENTENCES]:
        clauses = []
        for link, by_size in samples.links(cell, tables).items():
            unit, factor = samples.unit_of(link)
            best = max(samples.median(rates) or 0 for rates in by_size.values())
            clauses.append(f"{link} {number(best * factor)} {unit}")
        sentence = f"At their best size, {', '.join(clauses)}"
        run = cell.example
        if launches := health.best_seconds(run, tables, "kernel_launch"):
            rows = [row for row in tables.of(run, "probes") if row["link"] == "host_optimizer"]
            update = statistics.median(row["bytes_per_second"] for row in rows) / 1e9
            launch = statistics.median(launches.values()) * 1e6
            sentence += f". A rank's host optimizer moves {number(update)} GB/s"
            sentence += f", and a kernel's launch takes {number(launch)} \N{MICRO SIGN}s"
            if run["nccl_transport"]:
                sentence += f". NCCL's network is {run['nccl_transport']}"
        yield f"{cell.label}: {sentence}" if len(cells) > 1 else sentence
