"""The `shardbench` command.

Each command imports its heavy modules itself, so that the others start quickly.
"""

import io
import json
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from shardbench.cli import answers, gate, init, invocation, reproduce, search
from shardbench.cli.options import Probes
from shardbench.experiment.plan import load
from shardbench.runs.catalog import DEFAULTS
from shardbench.system import text_table
from shardbench.system.errors import InputError, in_words

_PASSES_OPTIONS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(
    help="Benchmarks of sharded training, offload and checkpoints.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.command()(init.init)


@app.command(context_settings=_PASSES_OPTIONS_ON)
def run(
    context: typer.Context,
    retry: Annotated[
        str | None,
        typer.Option(
            metavar="STATUSES",
            help="Measure runs with these statuses again, such as failed,hang or stale.",
        ),
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Measure every run again, from its first step.")
    ] = False,
    study: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run and report only this study. Repeat it for several."),
    ] = None,
    deadline: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Stop and fail after so long, such as 90m or 6h."),
    ] = None,
    detach: Annotated[
        str | None,
        typer.Option(
            metavar="SBATCH_OPTIONS",
            help='Run Snakemake itself as a batch job, such as --detach="--time=2-0".',
        ),
    ] = None,
) -> None:
    """Run an experiment: shardbench run [X.yaml] [Snakemake options].

    Without a file it runs the smoke experiment. Results go to ./results.
    """
    invocation.start(list(context.args), retry, detach, fresh, deadline, study or [])


@app.command()
def status(
    experiment: Annotated[
        Path | None, typer.Argument(help="Its YAML file. Default: all that were started here.")
    ] = None,
) -> None:
    """Show runs by state, the time left, the hours used, and each failure's cause and log."""
    from shardbench.workflow.status import show

    show(experiment)


@app.command()
def plan(
    experiment: Annotated[Path, typer.Argument(help="The experiment's YAML file.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with every setting.")
    ] = False,
    probes: Probes = None,
) -> None:
    """List an experiment's runs with their predicted costs. Nothing is run."""
    from shardbench.advice import forecast, listing

    planned = load(experiment)
    for note in planned.notes:
        print(f"note: {note}", file=sys.stderr)
    predictor = forecast.from_reports(planned.predictions, probes, planned.cluster)
    entries = listing.entries(planned, predictor)
    if as_json:
        print(json.dumps(list(entries.values()), indent=2))
        return
    for study, run_ids in planned.studies.items():
        print(f"{study} ({planned.runs[run_ids[0]].job})")
        text_table.show(listing.study(planned, study, entries))
    print(*listing.summary(planned, entries, predictor), sep="\n")


for command in (search.search, answers.report, answers.recommend, gate.compare, gate.history):
    app.command()(command)
app.command(context_settings=_PASSES_OPTIONS_ON)(reproduce.reproduce)


@app.command()
def doctor(
    nodes: Annotated[
        str | None,
        typer.Option(
            metavar="SBATCH_OPTIONS",
            help='Check compute nodes in a short job, such as --nodes="-N2 -p gpu --gres=gpu:1".',
        ),
    ] = None,
    profile: Annotated[str, typer.Option(help="The Snakemake profile for --nodes.")] = "slurm",
    scratch: Annotated[
        str, typer.Option(help="Your checkpoint_dir or nvme_dir.")
    ] = DEFAULTS.checkpoint_dir,
) -> None:
    """Check what a sweep needs, and say how to mend what is missing."""
    from shardbench.doctor import checks, submitting

    if nodes is None:
        passed = checks.report([*checks.of_machine(scratch), checks.of_slurm()])
    else:
        passed = submitting.check_nodes(scratch, nodes, invocation.profile_path(profile))
    raise typer.Exit(0 if passed else 1)


class Format(StrEnum):
    SAFETENSORS = "safetensors"
    DEEPSPEED = "deepspeed"


@app.command()
def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or a folder for its newest.")],
    output: Annotated[Path, typer.Argument(help="A new folder.")],
    to: Annotated[Format, typer.Option(help="Weights only, or all state.")] = Format.SAFETENSORS,
) -> None:
    """Convert a checkpoint of the direct writer for other tools."""
    module = "shardbench.training.export"  # it imports torch
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, to, str(checkpoint), str(output)])


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale may lack a label's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (InputError, OSError) as error:
        print(f"error: {in_words(error)}", file=sys.stderr)
        sys.exit(2)
