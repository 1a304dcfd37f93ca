"""Makes sure of a run's tokens before its ranks start."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from shardbench.data import cache
from shardbench.records.layout import RunFolder, tokens_file
from shardbench.runs.run import Run
from shardbench.runs.variants import collator
from shardbench.settings.common import Settings
from shardbench.specs import costs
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


def as_met(folder: RunFolder, run: Run) -> list[Settings]:
    """For training, and for any evaluation: the settings with the lengths that the ranks met."""
    settings = folder.settings_in_steps(run)
    padding = collator(settings)
    found: list[Settings] = []
    for corpus in run.corpora:
        samples = folder.samples(settings, corpus)
        lengths = samples.lengths
        if padding:
            indices: Iterable[int] = range(samples.per_epoch)
            if padding.varies and settings.steps and not found:  # training's timed steps
                size = settings.global_batch
                indices = samples.indices(
                    range(settings.warmup_steps * size, settings.steps * size)
                )
            lengths = padding.met(samples, indices, settings.micro_batch)
        found.append(settings.model_copy(update={"lengths": lengths}))
    return found


def of_samples(folder: RunFolder, run: Run) -> dict[str, Any]:
    """The columns that depend on how the ranks have packed or padded the records."""
    columns: dict[str, Any] = {}
    with suppress(InputError, RunError):  # which has then ended the run
        for prefix, settings in zip(("", "eval_"), as_met(folder, run), strict=False):
            columns[f"{prefix}padding_share"] = settings.padding_share
            if prefix:
                continue
            columns["tokens_per_step"] = settings.tokens_per_step
            columns["flops_per_token"] = costs.flops_of(settings)
            if run.settings.epochs:
                columns |= {"steps": settings.steps, "warmup_steps": settings.warmup_steps}
    return columns
