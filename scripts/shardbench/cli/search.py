"""`shardbench search`: how to train a model on a cluster, and what that takes."""

import json
import re
import shlex
import sys
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from shardbench.cli.options import Probes
from shardbench.experiment import document
from shardbench.settings.declaration import Job
from shardbench.system.errors import InputError
from shardbench.system.sizes import NUMBER

_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_MOST_TOKENS = 10**18


def search(
    experiment: Annotated[
        Path, typer.Argument(help="A YAML file whose defaults give the model and the batch.")
    ],
    tokens: Annotated[
        str | None,
        typer.Option(metavar="COUNT", help="Of the whole training, such as 100e9, 100B or 1.5T."),
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="The most layouts to show and to write.")] = 5,
    inexact: Annotated[
        bool, typer.Option("--inexact", help="Allow methods that change the mathematics.")
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the experiment that rehearses the best here."),
    ] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Let that experiment run them on all their GPUs.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print all that fit as JSON, with every setting.")
    ] = False,
    probes: Probes = None,
) -> None:
    """List the layouts that fit a cluster, fastest first, with days and cost. Nothing is run."""
    from shardbench.advice import forecast, search_experiment, search_output
    from shardbench.advice import search as searching
    from shardbench.runs.support import why_unsupported

    count = None if tokens is None else _token_count(tokens)
    if measure and not output:
        raise InputError("--measure is for the experiment that -o writes")
    question = search_experiment.read(document.read(experiment))
    predictor = forecast.from_reports(question.predictions, probes, question.cluster)
    answer = searching.search(question, predictor, inexact)
    best = searching.best_few(answer.candidates, top)
    for note in (*question.root.notes, *answer.notes):
        print(f"note: {note}", file=sys.stderr)

    last_line = "-o best.yaml writes the experiment that rehearses them on one GPU."
    if output:
        job: Job = "train" if measure or best[0].run.settings.ranks == 1 else "rehearsal"
        if job == "rehearsal":
            for place, own in enumerate(best, 1):
                if reason := why_unsupported(job, own.run.settings):
                    print(f"note: layout {place} needs --measure: {reason}", file=sys.stderr)
        search_experiment.write(question, output, job, [own.choices for own in best])
        last_line = f"Wrote {output}. Next: {shlex.join(['shardbench', 'run', str(output)])}"
    totals = search_output.Costs(answer, predictor, count, question.cluster.gpu_hour_price)
    if as_json:
        print(json.dumps(search_output.entries(answer, predictor, totals), indent=2))
    else:
        print(*search_output.text(answer, best, predictor, totals), last_line, sep="\n")


def _token_count(text: str) -> int:
    plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text.strip().lower())
    match = re.fullmatch(rf"({NUMBER}) ?([{''.join(_FACTORS)}]?)", plain)
    count = Decimal(match[1]) * _FACTORS[match[2]] if match else Decimal(0)
    if not 1 <= count <= _MOST_TOKENS or count % 1:
        raise InputError(f"--tokens: expected a count such as 100e9, 100B or 1.5T, not {text!r}")
    return int(count)
