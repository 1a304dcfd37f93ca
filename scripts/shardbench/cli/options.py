"""Arguments and options that several commands take."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import humanfriendly
import typer

from shardbench.experiment.plan import load
from shardbench.records.layout import RESULTS, report_folder
from shardbench.system.errors import InputError

RESULTS_HELP = "A report's folder, or its experiment's file or name."
Probes = Annotated[
    list[Path] | None,
    typer.Option(help="A report's folder with probes or measured runs. Default: all in ./results."),
]


def find_reports(named: Path | None) -> list[Path]:
    """The report folders that an argument names. Without one, all in the working directory."""
    if named and named.suffix.lower() in (".yaml", ".yml") and not named.is_dir():
        named = report_folder(RESULTS, load(named).name)
    if named and named.suffix == ".parquet":
        named = named.parent
    all_reports = RESULTS / "reports"
    # The argument is a path, or else an experiment's name.
    places = [named, all_reports / named] if named else [all_reports]
    for place in places:
        for below in ("", "*/", "reports/*/", "results/reports/*/"):
            folders = sorted(path.parent for path in place.glob(f"{below}runs.parquet"))
            if folders:
                return folders
    raise InputError(f"no report with a runs.parquet in {named or all_reports}")


def find_report(named: Path | None) -> Path:
    folders = find_reports(named)
    if len(folders) > 1:
        raise InputError(f"name one of the reports {', '.join(map(str, folders))}")
    return folders[0]


def number_option(meaning: str, least: float) -> Any:
    """An option for a finite number. typer alone would take `nan` and `inf`."""

    def finite(value: float | None) -> float | None:
        if value is not None and not math.isfinite(value):
            raise typer.BadParameter("expected a number")
        return value

    return typer.Option(min=least, callback=finite, help=meaning)


def seconds_of(option: str, text: str) -> float:
    """It needs a unit, since Slurm would read a bare number as minutes and `timeout` as seconds."""
    parts = re.findall(r"\d+(?:\.\d+)? ?[a-z]+", text)
    try:
        seconds = sum(map(humanfriendly.parse_timespan, parts))
    except humanfriendly.InvalidTimespan:
        seconds = 0
    if not 0 < seconds < 1e9 or "".join(parts).replace(" ", "") != text.replace(" ", ""):
        raise InputError(f"{option}: expected a time such as 45s, 90m, 1h30m or 2d, not {text!r}")
    return float(seconds)
