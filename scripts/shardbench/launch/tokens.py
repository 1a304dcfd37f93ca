"""Makes sure of a run's tokens before its ranks start."""

from typing import Any

from shardbench.data import cache
from shardbench.data.reading import DataSummary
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
            cache.load(path, run.settings.seq_len)
            columns |= {prefix + name: value for name, value in _columns(reading).items()}
        if run.corpus:
            columns["tokens_per_step"] = summary.real_tokens(run.settings, columns["padding_share"])
        if run.settings.epochs:
            settings = folder.settings_in_steps(run)
            columns |= {"steps": settings.steps, "warmup_steps": settings.warmup_steps}
    except InputError as error:
        raise RunError("failed", str(error)) from None
    return columns


def _columns(reading: DataSummary) -> dict[str, Any]:
    return {
        "read_format": ", ".join(reading.formats),
        "read_columns": ", ".join(reading.columns) or None,
        "read_rows": reading.rows,
        "unusable_rows": reading.left_out,
        "read_tokens": reading.tokens,
        "answer_tokens": reading.answer_tokens,
        "padding_share": reading.padding_share,
    }
