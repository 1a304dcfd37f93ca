"""Keeps one experiment file from replacing the report of another that has the same name."""

import os
from contextlib import suppress
from pathlib import Path

from shardbench.experiment import plan
from shardbench.records.layout import PLAN_FILE, RESULTS, origin_file, read_plan, report_folder
from shardbench.system.errors import InputError
from shardbench.system.files import write_text


def check(planned: plan.Plan, experiment: Path) -> None:
    name = planned.name
    maker = _maker(name)
    if maker and not maker.samefile(experiment) and not _continues_the_report(planned):
        raise InputError(
            f"{report_folder(RESULTS, name)} is the report of {maker}, and {experiment} would "
            "replace it. Give this experiment a `name:` of its own, or delete that folder"
        )


def note(name: str, experiment: Path) -> None:
    """The path is relative, so that it holds in a project that was moved or copied."""
    write_text(origin_file(RESULTS, name), os.path.relpath(experiment.resolve(), RESULTS.resolve()))


def _continues_the_report(planned: plan.Plan) -> bool:
    """An edited copy does: it has one of the report's studies, with one of its runs."""
    try:
        reported = read_plan(report_folder(RESULTS, planned.name))["studies"]
    except InputError:
        return False
    return any(set(ids) & set(reported.get(study, ())) for study, ids in planned.studies.items())


def _maker(name: str) -> Path | None:
    """The file that made the report, if both are still there and it still has that name."""
    with suppress(OSError):
        path = origin_file(RESULTS, name).read_text(encoding="utf-8")
        maker = (RESULTS.resolve() / path).resolve()
        has_report = (report_folder(RESULTS, name) / PLAN_FILE).exists()
        if has_report and maker.is_file() and _may_be_named(maker, name):
            return maker
    return None


def _may_be_named(experiment: Path, name: str) -> bool:
    try:
        return plan.name_of(experiment) == name
    except InputError:  # a file that is half edited keeps its report
        return True
