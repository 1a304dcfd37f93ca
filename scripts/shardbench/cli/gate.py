"""The commands of a nightly test."""

import contextlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from shardbench.cli.options import RESULTS_HELP, find_report, number_option, seconds_of
from shardbench.records.layout import RunFolder, origin_file
from shardbench.system.errors import InputError, in_words
from shardbench.system.files import write_text


def compare(
    a: Annotated[Path, typer.Argument(help=f"Before. {RESULTS_HELP}")],
    b: Annotated[Path, typer.Argument(help="After.")],
    tolerance: Annotated[
        float, number_option("Percent by which B may be worse, beyond noise.", least=0)
    ] = 2,
    loss_tolerance: Annotated[
        float | None,
        number_option("Percent by which losses may differ. Default: 0.1 in fp32, else 2.", least=0),
    ] = None,
    allow_missing: Annotated[
        bool, typer.Option("--allow-missing", help="Pass although B lacks some of A's cells.")
    ] = False,
    max_age: Annotated[
        str | None, typer.Option(metavar="TIME", help="Fail if a run of B is older, such as 20h.")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write JSON here.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit's XML here.")] = None,
) -> None:
    """Set two sets of results side by side. Exits with 1 if B is worse, wrong, partial or stale."""
    from shardbench.advice import compare as comparison
    from shardbench.advice import gate_output
    from shardbench.analysis import tables

    def write(result: comparison.Comparison) -> None:
        for path, form in ((json_file, gate_output.as_json), (junit, gate_output.as_junit)):
            if path:
                write_text(path, form(result))

    if json_file and junit and json_file.resolve() == junit.resolve():
        raise InputError(f"--json and --junit both name {junit}")
    loss_share = None if loss_tolerance is None else loss_tolerance / 100
    rules = comparison.Rules(tolerance / 100, loss_share, allow_missing)
    try:
        most_seconds = None if max_age is None else seconds_of("--max-age", max_age)
        before, report = tables.read(find_report(a)), find_report(b)
        after = tables.read(report)
        outdated = {}
        for run in after.runs:
            if why := _why_outdated(run, report, most_seconds):
                outdated[tables.run_key(run)] = why
        result = comparison.compare(before, after, rules, outdated)
    except (InputError, OSError) as error:
        # Or a CI system would show the files of the last night that passed.
        check = comparison.Check(
            "all", "all", "input", None, None, comparison.FAILED, why=in_words(error)
        )
        with contextlib.suppress(OSError):
            write(comparison.Comparison([check], []))
        raise
    print(gate_output.as_text(result))
    write(result)
    raise typer.Exit(1 if result.failures else 0)


def _why_outdated(run: dict[str, Any], report: Path, most_seconds: float | None) -> str | None:
    from shardbench.records import attempts

    if run["status"] != "ok":
        return None
    # A sweep that dies before it builds its report leaves the last one in place.
    results = report.resolve().parent.parent
    if origin_file(results, report.resolve().name).exists():
        earlier = attempts.earlier(RunFolder.of(results, run["run_id"]))
        if run["attempt"] and run["attempt"] <= len(earlier):
            return "B's runs were set aside to be measured again, and no new report was built"
    if most_seconds:
        age = datetime.now(UTC) - datetime.fromisoformat(run["started_at"])
        if age.total_seconds() > most_seconds:
            return "B is older than --max-age"
    return None


def history(
    folder: Annotated[Path, typer.Argument(help="The history's folder. It is made if need be.")],
    results: Annotated[list[Path] | None, typer.Argument(help=f"To add. {RESULTS_HELP}")] = None,
) -> None:
    """Add reports to a history of nights, and draw its figures over time."""
    from shardbench.analysis import nights
    from shardbench.report import history as page

    for report in [find_report(named) for named in results or ()]:
        night, is_new = nights.add(folder, report)
        print(f"Added {night}" if is_new else f"Nothing in {report} is new since {night}")
    print(page.build(folder))
