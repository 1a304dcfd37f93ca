"""The `shardbench` command."""

import argparse
import contextlib
import json
import os
import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardbench.errors import InputError
from shardbench.experiment import costs
from shardbench.experiment.labels import distinguishing
from shardbench.experiment.plan import Plan, load, studies_by_run
from shardbench.experiment.settings import applies
from shardbench.files import PACKAGE
from shardbench.records.layout import RESULTS, RunFolder

app = typer.Typer(
    help="Benchmarks of sharded training, offload and checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def workflow_root() -> Path:
    """The folder with the Snakefile: inside an installed package, or the checkout."""
    bundled = PACKAGE / "bundled"
    return bundled if bundled.is_dir() else PACKAGE.resolve().parent.parent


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
) -> None:
    """Run an experiment: shardbench run [X.yaml] [Snakemake options].

    Without a file it runs the smoke experiment. Results go to ./results.
    """
    root, options = workflow_root(), list(context.args)
    command = [sys.executable, "-P", "-m", "snakemake"]
    if experiment := _take_experiment(options):
        load(experiment)  # Snakemake would answer a syntax error without its line
        command += ["--configfile", str(experiment)]
    if retry is not None:
        command += _retry(retry, experiment or root / "workflow/experiments/smoke.yaml", options)
    command += ["--snakefile", str(root / "Snakefile")]
    options = _with_shipped_profiles(options, root / "profiles")
    placed = ("--profile", "--executor", "-e", "--cores", "-c", "--jobs", "-j")
    if "SNAKEMAKE_PROFILE" not in os.environ and not any(o.startswith(placed) for o in options):
        command += ["--cores", "all"]
    os.execv(sys.executable, command + options)


def _retry(statuses: str, experiment: Path, options: list[str]) -> list[str]:
    """Sets the runs aside. For a dry run it returns the options that show the same jobs."""
    from shardbench.records import attempts

    wanted = attempts.read_statuses(statuses)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-d", "--directory", type=Path, default=Path())
    parser.add_argument("--configfile", "--configfiles", type=Path, default=experiment)
    known, others = parser.parse_known_args(options)
    path = known.configfile.absolute()
    if not known.directory.is_dir():
        return []
    with contextlib.chdir(known.directory):
        found = attempts.matching((RunFolder.of(RESULTS, n) for n in load(path).runs), wanted)
        if any(re.fullmatch(r"--dry.*|-[a-zA-Z]*n[a-zA-Z]*", word) for word in others):
            return ["--forcerun", *(str(folder.record) for folder in found)] if found else []
        for folder in found:
            attempts.set_aside(folder)
    print(f"Measuring {len(found):,} run(s) again", file=sys.stderr, flush=True)
    return []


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
    jobs = slurm.live_jobs(Path()).items()
    queue = {name.removeprefix("measure-"): state for name, state in jobs}
    for name, studies in experiments.items():
        print(standing.describe(name, standing.states(RESULTS, studies, queue)))


def _take_experiment(options: list[str]) -> Path | None:
    """Removes the experiment from among the options, where Snakemake would take it for a target."""
    for index, word in enumerate(options):
        is_value = index and options[index - 1].startswith(("--configfile", "--profile"))
        is_value = is_value and "=" not in options[index - 1]
        named = index == 0 or (word.lower().endswith((".yaml", ".yml")) and not is_value)
        if named and not word.startswith("-"):
            return Path(options.pop(index))
    return None


def _with_shipped_profiles(options: list[str], profiles: Path) -> list[str]:
    """`--profile slurm` means ours, unless the user has a profile of that name."""
    from snakemake.cli import get_profile_dir

    words = [w for o in options for w in (o.split("=", 1) if o.startswith("--profile=") else [o])]
    for index, name in enumerate(words[1:], 1):
        shipped = words[index - 1] == "--profile" and (profiles / name).is_dir()
        if shipped and get_profile_dir(name) is None:
            words[index] = str(profiles / name)
    return words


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
