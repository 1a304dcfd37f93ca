"""The `shardbench` command."""

import json
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardbench import invocation
from shardbench.errors import InputError
from shardbench.experiment import costs
from shardbench.experiment.labels import distinguishing
from shardbench.experiment.plan import Plan, load, studies_by_run
from shardbench.experiment.settings import DEFAULTS, applies
from shardbench.records.layout import RESULTS

app = typer.Typer(
    help="Benchmarks of sharded training, offload and checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(
    context: typer.Context,
    retry: Annotated[
        str | None,
        typer.Option(
            metavar="STATUSES",
            help="Measure runs with these statuses again, such as failed,hang or stale.",
        ),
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
    invocation.start(list(context.args), retry, detach)


@app.command()
def status(
    experiment: Annotated[
        Path | None, typer.Argument(help="Its YAML file. Default: all that were started here.")
    ] = None,
) -> None:
    """Show runs by state, the time left, the hours used, and each failure's cause and log."""
    from shardbench.report import status as standing
    from shardbench.report.tables import studies_of
    from snakemake_executor_plugin_submitit import slurm

    if experiment:
        planned = load(experiment)
        experiments = {planned.name: planned.studies}
    else:
        experiments = {path.name: studies_of(path) for path in standing.reports(RESULTS)}
    jobs = (job for job in slurm.jobs_from_here() or [] if job.state not in slurm.ENDED)
    queue = {job.name.removeprefix("measure-"): job.state for job in jobs}
    for name, studies in experiments.items():
        print(standing.describe(name, standing.states(RESULTS, studies, queue)))


@app.command()
def plan(
    experiment: Annotated[Path, typer.Argument(help="The experiment's YAML file.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with every setting.")
    ] = False,
) -> None:
    """List an experiment's runs with their predicted costs. Nothing is run."""
    planned = load(experiment)
    if as_json:
        print(json.dumps(_entries(planned), indent=2))
    else:
        _print(planned)


def _entries(planned: Plan) -> list[dict[str, object]]:
    studies = studies_by_run(planned.studies)
    entries = []
    for run_id, run in planned.runs.items():
        predicted = costs.predictions(run.settings)
        entries.append(
            {"run_id": run_id, "study": studies[run_id][0], "job": run.job, "repeat": run.repeat}
            | {"unsupported": run.unsupported}
            | run.settings.columns(run.job)
            | (predicted if applies("model", run.job) else dict.fromkeys(predicted))
        )
    return entries


def _print(planned: Plan) -> None:
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    for study, run_ids in planned.studies.items():
        runs = [planned.runs[run_id] for run_id in run_ids]
        rows = [run.settings.columns(run.job) | {"repeat": run.repeat} for run in runs]
        axes = distinguishing(rows)
        table = Table("run_id", *axes, box=None)
        if runs[0].job != "probe":
            for heading in ("parameters", "GFLOP/token", "state/device GiB", "checkpoint GB"):
                table.add_column(heading, justify="right")
        for run, row in zip(runs, rows, strict=True):
            cells = [run.id, *("-" if row[axis] is None else str(row[axis]) for axis in axes)]
            if run.job != "probe":
                count, flops, state, saved = costs.predictions(run.settings).values()
                cells.append(f"{count:,}")
                cells += [f"{x:,.3f}" for x in (flops / 1e9, state / 2**30, saved / 1e9)]
            if run.unsupported:
                cells.append(f"unsupported: {run.unsupported}")
            table.add_row(*map(Text, cells))
        console.print(Text(f"{study} ({runs[0].job})", style="bold"), table, "")
    console.print(Text(f"{planned.name}: {len(planned.runs):,} run(s)"))


@app.command()
def doctor(
    nodes: Annotated[
        str | None,
        typer.Option(
            metavar="SRUN_OPTIONS",
            help='Check compute nodes in a short job, such as --nodes="-N2 -p gpu --gres=gpu:1".',
        ),
    ] = None,
    scratch: Annotated[
        str, typer.Option(help="Your checkpoint_dir or nvme_dir.")
    ] = DEFAULTS.checkpoint_dir,
) -> None:
    """Check what a sweep needs, and say how to mend what is missing."""
    from shardbench.launch import doctor as checks

    sound = checks.here(scratch) if nodes is None else checks.on_nodes(scratch, nodes)
    raise typer.Exit(0 if sound else 1)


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
    module = "shardbench.checkpointing.direct.export"  # it imports torch
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, to, str(checkpoint), str(output)])


def main() -> None:
    try:
        app()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
