"""What an experiment found, in sentences."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import itemgetter

from shardbench.analysis import (
    diagnosis,
    health,
    labels,
    ranking,
    rehearsals,
    samples,
    scaling,
    stalls,
)
from shardbench.analysis.cells import Cell, hardware
from shardbench.analysis.labels import counted, number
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
    headline = f"{counted(len(runs), 'run')}: {_status_counts(runs)}"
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
        yield f"Not tuned in {counted(count, 'run')}: {reason}"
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
            if run_key(cell.example) in seen:
                continue
            seen.add(run_key(cell.example))
            findings = diagnosis.of_cell(cell, tables)
            found += [(finding.gain, f"{study}, {cell.label}. {finding}") for finding in findings]
            if not findings and diagnosis.wants_a_profile(cell):
                unprofiled.append(f"{study}, {cell.label}")
    found.sort(key=itemgetter(0), reverse=True)
    lines = [*diagnosis.of_clusters(tables), *(text for _, text in found[:_MAX_CAUSES])]
    if len(found) > _MAX_CAUSES:
        lines.append(f"This leaves out {counted(len(found) - _MAX_CAUSES, 'smaller cause')}")
    if unprofiled:
        count = f"Little of the GPU is used in {counted(len(unprofiled), 'configuration')}"
        lines.append(f"{count}, such as {unprofiled[0]}. {diagnosis.HINT}")
    return lines


def _status_counts(runs: Iterable[Row]) -> str:
    counts = Counter(run["status"] for run in runs)
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def of_study(cells: list[Cell], tables: Tables) -> Iterator[str]:
    job = cells[0].key["job"]
    if job == "resume":
        resumed = sum(not cell.faults for cell in cells)
        total = counted(len(cells), "configuration")
        yield f"Training resumes as if it had not stopped in {resumed:,} of {total}"
    if not any(cell.ok for cell in cells):
        runs = chain.from_iterable(cell.runs for cell in cells)
        yield f"No run has a result: {_status_counts(runs)}"
    elif job == "train":
        yield from _training(cells, tables)
        yield from _scaling(cells, tables)
    elif job == "rehearsal":
        yield from _rehearsals(cells, tables)
    elif job == "script":
        yield from _scripts(cells, tables)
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
                workload = _workload(cell, cell.label if len(cells) > 1 else "")
                yield f"{workload} has an evaluation loss of {loss:.4g}"
    for name, (best, *others) in list(workloads.items())[:_MAX_SENTENCES]:
        speed = f"{number(best.rate)} tokens/s"
        if mfu := samples.median(samples.column(best.cell, "mfu")):
            speed += f" ({mfu:.1%} MFU)"
        speed += stalls.caveat(best.cell, tables)
        workload = _workload(best.cell, name if len(workloads) > 1 else "")
        if others:
            kind = "fastest exact configuration" if 0 < len(exact) < len(cells) else "fastest"
            sentence = f"For {workload}, the {kind} is {best.cell.label}, at {speed}"
        else:
            sentence = f"{workload} trains at {speed}"
            if how := _unsaid(best.cell.label, best.cell.key["model"]):
                sentence += f" with {how}"
        if best.cell.faults:
            sentence += f", but {best.cell.faults}"
        if others:
            sentence += f". That is {ranking.lead(best, others[0])}"
        yield sentence
    if len(workloads) > _MAX_SENTENCES:
        yield f"shardbench recommend ranks all {len(workloads):,} workloads"


def _rehearsals(cells: list[Cell], tables: Tables) -> Iterator[str]:
    finished = [cell for cell in cells if cell.ok]
    for cell in finished[:_MAX_SENTENCES]:
        computed = samples.median(rehearsals.compute_seconds(cell, tables))
        assert computed is not None
        sentence = f"{cell.label}: one rank of {cell.ranks:,} computes for {number(computed)} s"
        if peak := samples.median(samples.column(cell, "peak_device_bytes", 2**30)):
            sentence += f" in {number(peak)} GiB"
        if step := samples.median(samples.column(cell, "predicted_step_seconds")):
            sentence += f". With communication, a step is predicted to take {number(step)} s"
        yield sentence
    if len(finished) > _MAX_SENTENCES:
        yield f"The table of runs has all {len(finished):,} configurations"
    yield from rehearsals.caveats(cells)


def _scripts(cells: list[Cell], tables: Tables) -> Iterator[str]:
    """None is called the fastest, since nothing says that two of them do the same work."""
    for cell in [cell for cell in cells if cell.timed][:_MAX_SENTENCES]:
        seconds = samples.median(samples.step_seconds(cell, tables))
        assert seconds is not None
        sentence = f"{cell.label} takes {number(seconds)} s a step"
        if rate := samples.median(samples.tokens_per_second(cell, tables)):
            yield f"{sentence}, at {number(rate)} tokens/s{stalls.caveat(cell, tables)}"
        else:
            sentence += stalls.caveat(cell, tables)
            yield f"{sentence}. Its tokens are unknown, since {cell.example['why_no_tokens']}"


def _workload(cell: Cell, label: str) -> str:
    """The model, and what else of the label sets this work apart from the study's other."""
    model = cell.key["model"] or "the program"
    rest = _unsaid(label, model)
    return f"{model} ({rest})" if rest else model


def _unsaid(label: str, said: str | None) -> str:
    phrases, marks = labels.phrases(label)
    known = labels.phrases(said or "")[0]
    return ", ".join(phrase for phrase in phrases if phrase not in known) + marks


def _scaling(cells: list[Cell], tables: Tables) -> Iterator[str]:
    """The efficiency at each curve's end, or else why runs on other ranks make no curve."""
    curves = {kind: scaling.curves(cells, kind) for kind in scaling.KINDS}
    if not any(curves.values()) and (names := scaling.obstacles(cells)):
        differing = ", ".join([name for name in names if "." not in name] or ["model"])
        yield f"There is no scaling figure, since runs on other ranks also differ in {differing}"
    for kind, own in curves.items():
        for label, curve in list(own.items())[:_MAX_SENTENCES]:
            rates = {x: samples.median(samples.tokens_per_second(curve[x], tables)) for x in curve}
            measured = {ranks: rate for ranks, rate in rates.items() if rate}
            if len(measured) > 1:
                fewest, most = min(measured), max(measured)
                share = measured[most] / scaling.ideal(curve, tables)[most]
                yield (
                    f"From {fewest:,} to {most:,} ranks, {kind} scaling is {share:.0%} efficient"
                    + (f" with {label}" if len(own) > 1 else "")
                )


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
