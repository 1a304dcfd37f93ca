"""Makes sure of a run's tokens before its ranks start."""

from contextlib import suppress
from typing import Any

from shardbench.data import cache
from shardbench.records import summary
from shardbench.records.layout import RunFolder, tokens_file
from shardbench.runs.run import Run
from shardbench.system.errors import InputError, RunError


def prepare(folder: RunFolder, run: Run) -> dict[str, Any]:
    """Checks the run's token files, and returns the columns that follow from them.

    The workflow has made the files. One that has since been deleted or damaged is built again.
    """
    columns: dict[str, Any] = {}
    try:
        for prefix, corpus in zip(("", "eval_"), run.corpora, strict=False):
            path = tokens_file(folder.results, corpus.key)
            reading = cache.checked_or_built(corpus, path)
            print(f"{prefix}data: {corpus.name}: {reading}", flush=True)
            folder.samples(run.settings, corpus)  # too little data needs no ranks to be refused
            columns |= {
                f"{prefix}read_format": ", ".join(reading.formats),
                f"{prefix}read_columns": ", ".join(reading.columns) or None,
                f"{prefix}read_rows": reading.rows,
                f"{prefix}unusable_rows": reading.left_out,
                f"{prefix}read_tokens": reading.tokens,
                f"{prefix}answer_tokens": reading.answer_tokens,
            }
    except InputError as error:
        raise RunError("failed", str(error)) from None
    return columns


def of_samples(folder: RunFolder, run: Run) -> dict[str, Any]:
    """The columns that depend on how the ranks have packed the records."""
    columns: dict[str, Any] = {}
    with suppress(InputError, RunError):  # which has then ended the run
        for prefix, corpus in zip(("", "eval_"), run.corpora, strict=False):
            columns[f"{prefix}padding_share"] = folder.samples(run.settings, corpus).padding_share
        if run.corpus:
            columns["tokens_per_step"] = summary.real_tokens(run.settings, columns["padding_share"])
        if run.settings.epochs:
            settings = folder.settings_in_steps(run)
            columns |= {"steps": settings.steps, "warmup_steps": settings.warmup_steps}
    return columns
