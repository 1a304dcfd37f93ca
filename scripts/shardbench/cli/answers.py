"""The commands that read only a report's tables."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from shardbench.cli.options import RESULTS_HELP, find_report, find_reports, number_option
from shardbench.experiment import document, naming, sections, split_numbers
from shardbench.experiment.plan import load, load_figures
from shardbench.settings.values import Count, Size, convert
from shardbench.system.errors import InputError, in_words, unknown


def _parse(option: str, kind: Any, text: str | None) -> Any:
    """Reads an option's value as an experiment file would, so that 40GiB is a size."""
    if text is None:
        return None
    try:
        return convert(kind, text)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def _split(option: str, text: str) -> list[str]:
    """The values between an option's commas."""
    if number := split_numbers.in_list(text):
        raise InputError(f"{option}: {split_numbers.explain(number)}")
    return [value.strip() for value in text.split(",")]


def report(
    results: Annotated[
        list[Path] | None, typer.Argument(help=f"{RESULTS_HELP} Default: all.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Join the reports into this folder.")
    ] = None,
    figures: Annotated[
        Path | None, typer.Option(help="A YAML file with the sections figures and appearance.")
    ] = None,
) -> None:
    """Draw a report's figures and page again, from its tables alone, or join reports."""
    from shardbench.analysis import joining
    from shardbench.report import build

    arguments: Sequence[Path | None] = results or (None,)
    found = [(folder, named) for named in arguments for folder in find_reports(named)]
    folder = output
    try:
        if output:
            folders = [folder for folder, _ in found]
            sources: dict[str | None, Path] = {None: folders[0]}
            if len(folders) > 1:
                sources = dict(zip(joining.source_names(folders), folders, strict=True))
            print(build.from_reports(sources, output, partial(_as_in_files, found[0][1], figures)))
            return
        for folder, named in found:
            print(build.from_tables(folder, partial(_as_in_files, named, figures, predicts=True)))
    except OSError as error:
        raise InputError(f"cannot write the report in {folder}: {in_words(error)}") from None


def _as_in_files(
    named: Path | None, figures: Path | None, tables: Any, predicts: bool = False
) -> Any:
    """The tables with the figures of the option's file, or else of a named experiment's.

    With `predicts`, rehearsals follow that experiment's cluster. Joined reports each had their own.
    """
    from shardbench.analysis import rehearsals

    if figures:
        declared, appearance = load_figures(figures, list(tables.studies()))
        declared = tables.figures if declared is None else declared
    elif named and named.is_file() and named.suffix != ".parquet":
        plan = load(named)
        declared, appearance = plan.figures, plan.appearance
        if predicts:
            tables = rehearsals.predicted(tables, plan.cluster)
    else:
        return tables
    return dataclasses.replace(tables, figures=declared, appearance=appearance)


def recommend(
    results: Annotated[Path | None, typer.Argument(help=RESULTS_HELP)] = None,
    study: Annotated[list[str] | None, typer.Option(help="Only this study's runs.")] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTING=VALUE", help="Only runs with this value, or one of a,b."),
    ] = None,
    device_memory: Annotated[
        str | None, typer.Option(help="The most on a GPU, such as 40GiB.")
    ] = None,
    host_memory: Annotated[str | None, typer.Option(help="The most on a node.")] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="The most ranks.")] = None,
    inexact: Annotated[
        bool, typer.Option("--inexact", help="Allow engines that change the mathematics.")
    ] = False,
    node_mtbf: Annotated[
        float | None, number_option("Mean hours between one node's failures.", least=0.001)
    ] = None,
    restart: Annotated[
        float, number_option("Seconds from a failure until the load begins.", least=0)
    ] = 300,
    project: Annotated[
        str | None,
        typer.Option(metavar="NODES", help="Project to 8,64 such nodes, or to 16x8: 16 of 8 GPUs."),
    ] = None,
    network: Annotated[
        float | None, number_option("Bus GB/s between nodes, in place of a probe's.", least=0.001)
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the ds_config.json here.")
    ] = None,
) -> None:
    """Name the fastest measured configuration within limits, and how often to save."""
    from shardbench.advice import recommend as advice
    from shardbench.analysis import tables

    measured = tables.read(find_report(results))
    studies = [naming.normalised(name) for name in study or ()]
    for name in studies:
        if name not in measured.studies():
            raise InputError(f"--study: {unknown('study', name, measured.studies())}")
    node_counts = " ".join(_split("--project", project or "")).split()
    question = advice.RecommendOptions(
        studies=studies,
        where=_where(where or []),
        device_memory=_parse("--device-memory", Size, device_memory),
        host_memory=_parse("--host-memory", Size, host_memory),
        devices=devices,
        inexact=inexact,
        node_mtbf=node_mtbf,
        restart=restart,
        project=list(map(_placement, node_counts)),
        network=network,
        output=output,
    )
    print(advice.answer(measured, question))


def _placement(text: str) -> tuple[int, int | None]:
    nodes, times, ranks = text.lower().partition("x")
    return _parse("--project", Count, nodes), _parse("--project", Count, ranks if times else None)


def _where(conditions: list[str]) -> dict[str, list[Any]]:
    """Reads --where through the code that reads a `where` in an experiment file."""

    def node(value: Any, name: str = "") -> document.Node:
        return document.Node(value, "--where", 0, name)

    values: dict[str, list[document.Node]] = {}
    for condition in conditions:
        name, equals, text = condition.partition("=")
        if not equals:
            raise InputError(f"--where takes setting=value, not {name!r}")
        choices = [node(value, name) for value in _split("--where", text)]
        values.setdefault(name.strip(), []).extend(choices)
    mapping = {name: node(choices, name) for name, choices in values.items()}
    return sections.where(node(mapping))
