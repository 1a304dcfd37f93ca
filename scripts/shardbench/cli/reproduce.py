"""`shardbench reproduce`: `run` on a report's own experiment, and then `compare`."""

import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from shardbench.cli import gate, invocation
from shardbench.cli.options import RESULTS_HELP, find_report, number_option
from shardbench.system.errors import InputError


def reproduce(
    context: typer.Context,
    results: Annotated[Path, typer.Argument(help=RESULTS_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to work in.")] = Path(
        "reproduction"
    ),
    yes: Annotated[
        bool, typer.Option("--yes", help="Run the code and the commands that it shows.")
    ] = False,
    tolerance: Annotated[
        float, number_option("Percent by which it may be worse, beyond noise.", least=0)
    ] = 2,
) -> None:
    """Measure a report's experiment again, and compare. Further options go to `run`."""
    from shardbench.advice import reproduction
    from shardbench.analysis import tables

    original = find_report(results)
    measured = tables.read(original)
    again = reproduction.unpack(original, measured, output)
    print(f"The experiment is in {again.experiment}")
    if difference := reproduction.other_packages(measured.runs):
        print(f"note: {difference}. All are in {output / reproduction.PACKAGES}")

    if needs := list(again.needs()):
        _show("A report holds no data, code or secret. This one needs:", needs)
        raise InputError("nothing was run. Supply those, and repeat the command")
    uses_its_profile = any(reproduction.PROFILE in word for word in context.args)
    if risks := list(again.risks(uses_its_profile)):
        _show("These can run code or commands as you, or reach files outside the folder:", risks)
        if not (yes or (sys.stdin.isatty() and typer.confirm("Run them?"))):
            raise InputError("nothing was run. If you trust those, repeat the command with --yes")

    status = _run(again.experiment, list(context.args))
    if (again.report / "runs.parquet").exists():
        print(f"A is {original}, and B is {again.report}")
        try:
            gate.compare(original, again.report, tolerance)
        except typer.Exit as verdict:
            status = verdict.exit_code or status
    else:
        print(f"There is no report in {again.report} yet, so nothing was compared")
    raise typer.Exit(status)


def _show(heading: str, lines: Iterable[str]) -> None:
    """A terminal would obey control characters, which could wipe a line from view."""
    print(heading)
    for line in lines:
        print(" ", "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in line))


def _run(experiment: Path, options: list[str]) -> int:
    """In a process of its own, since `run` becomes Snakemake. Ends ours too if that is stopped."""
    command = [sys.executable, "-P", "-c", "from shardbench.cli import main; main()", "run"]
    command += [str(experiment.absolute()), *options, "--directory", str(experiment.parent)]
    # Snakemake would otherwise obey a profiles/default that came along with the report.
    command += ["--workflow-profile", str(invocation.workflow_root() / "profiles/default")]
    sys.stdout.flush()
    stopped_by = []
    with subprocess.Popen(command) as process:

        def stop(number: int, _frame: object) -> None:
            stopped_by.append(number)
            if number == signal.SIGTERM:  # Ctrl-C reaches it from the terminal
                process.terminate()

        handlers = {own: signal.signal(own, stop) for own in (signal.SIGINT, signal.SIGTERM)}
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if stopped_by:
        raise typer.Exit(128 + stopped_by[0])
    return process.returncode
