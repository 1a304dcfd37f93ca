"""Says how an experiment's runs ended."""

import itertools
from collections import Counter
from pathlib import Path
from typing import Any

from shardbench.analysis import headlines, tables
from shardbench.analysis.cells import Cell, cells, label_by_run
from shardbench.records import attempts, staleness
from shardbench.records.layout import RunFolder, some_ids, why_no_tokens
from shardbench.records.summary import NOT_TOKENISED
from shardbench.system import text_table
from shardbench.system.errors import ANSWERS


def summary(report: Path) -> tuple[bool, str]:
    """Whether something was measured and every run ended in an answer, and a text with the results
    and the failures."""
    measured = tables.read(report)
    runs, results = measured.runs, report.parent.parent
    studies = {study: cells(own) for study, own in measured.studies().items()}
    counts = Counter(run["status"] for run in runs)
    lines = text_table.lines(headlines.table(studies, measured))
    lines.append(", ".join(f"{count:,} {status}" for status, count in counts.most_common()))
    lines += _failures(runs, studies, results)
    unusable = {}  # by data set
    for run, prefix in itertools.product(runs, ("", "eval_")):
        if count := run[f"{prefix}unusable_rows"]:
            unusable[run[f"{prefix}data"]] = count
    for name, count in unusable.items():
        lines.append(f"{name}: {count:,} row(s) could not be used; see a run's log")
    earlier = attempts.earlier_rows(RunFolder.of(results, run["run_id"]) for run in runs)
    lines += staleness.remarks(staleness.reasons(runs), earlier + runs)
    has_measured = any(run["status"] != "unsupported" and not run["predicted"] for run in runs)
    if not has_measured:
        lines.append("Nothing was measured")
    lines.append(f"Report: {report / 'index.html'}")
    return has_measured and all(status in ANSWERS for status in counts), "\n".join(lines)


def _failures(
    runs: list[dict[str, Any]], studies: dict[str, list[Cell]], results: Path
) -> list[str]:
    """Each cause stands once, with the log of the first run that met it."""
    by_cause: dict[str, list[dict[str, Any]]] = {}
    for run in runs:
        if run["status"] == "ok":
            continue
        # The report leaves out what may be private, and the run's own folder has it.
        folder, reason = RunFolder.of(results, run["run_id"]), run["reason"]
        if record := attempts.record_of(folder):
            reason = record["reason"]
        elif reason.startswith(NOT_TOKENISED):
            reason = f"{NOT_TOKENISED}: {why_no_tokens(results, folder.read_run())}"
        by_cause.setdefault(f"{run['status']}: {reason}", []).append(run)
    labels = label_by_run({study: own for study, own in studies.items() if len(own) > 1})

    lines, to_retry = [], set()
    for cause, (first, *others) in by_cause.items():
        folder = RunFolder.of(results, first["run_id"])
        title = ": ".join(filter(None, (first["study"], labels.get(first["run_id"]))))
        lines.append(f"  {first['run_id']} ({title}) {cause}")
        if folder.log.exists():
            lines.append(f"    log: {folder.log}")
        if others:
            ids = some_ids([run["run_id"] for run in others])
            lines.append(f"    likewise {len(others):,} more: {ids}")
        if folder.record.exists():  # a run without one is tried again anyway
            to_retry.add(first["status"])
    if to_retry:
        statuses = ",".join(sorted(to_retry))
        lines.append(f"To measure these again, use `shardbench run` with --retry {statuses}")
    return lines
