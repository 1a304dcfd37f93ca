"""Guards the results against what Snakemake cannot notice, since it looks only at the names and
times of files: a killed driver's locks, two experiments of one name, and a damaged report."""

import fcntl
import os
import re
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO

from shardbench.experiment import plan
from shardbench.records import damage, parquet
from shardbench.records.layout import (
    PLAN_FILE,
    RESULTS,
    STAMP_PREFIX,
    RunFolder,
    origin_file,
    read_plan,
    report_folder,
)
from shardbench.records.schemas import TABLES
from shardbench.runs.run import Run
from shardbench.system import locks
from shardbench.system.errors import InputError
from shardbench.system.files import text_or_empty, write_text

_SNAKEMAKE = Path(".snakemake")
_OUR_FILE = re.compile(r"results/(runs/[0-9a-f]{16}|cache|reports/[^/]+)/[^/]+")


def join_drivers() -> IO[str] | None:
    """Takes a lock that all drivers in this directory share. The caller must keep the file open.

    The lock ends with its process. So a driver that can take it exclusively is the only one alive,
    and any lock that Snakemake holds on our files is stale.
    """
    with suppress(OSError):  # on a file system without locks, --unlock still works
        _SNAKEMAKE.mkdir(exist_ok=True)
        lock = (_SNAKEMAKE / "shardbench-drivers").open("a+")
        if locks.try_exclusive(lock):
            # Each lists the files that it protects, as tests/executor/test_private_names.py checks.
            for path in (_SNAKEMAKE / "locks").glob("*.lock"):
                names = text_or_empty(path).splitlines()
                if names and all(_OUR_FILE.fullmatch(name) for name in names):
                    path.unlink(missing_ok=True)
        fcntl.lockf(lock, fcntl.LOCK_SH)
        return lock
    return None


def check_idle(report: Path, folders: Iterable[RunFolder]) -> None:
    """Snakemake would refuse a second driver too, but only after its runs were set aside."""
    files = {str(folder.record) for folder in folders}
    with join_drivers() or nullcontext():  # which removes the locks of dead ones
        for lock in (_SNAKEMAKE / "locks").glob("*.lock"):
            names = text_or_empty(lock).splitlines()
            if any(name in files or Path(name).parent == report for name in names):
                raise InputError(
                    f"another command is working on the runs of {report.name}, so none was set "
                    "aside. If there is no such command, repeat this one with --unlock alone"
                )


def note_origin(name: str, experiment: Path) -> None:
    """The path is relative, so that it holds in a project that was moved or copied."""
    write_text(origin_file(RESULTS, name), os.path.relpath(experiment.resolve(), RESULTS.resolve()))


def check_origin(planned: plan.Plan, experiment: Path) -> None:
    """Keeps one experiment file from replacing the report of another that has the same name."""
    report = report_folder(RESULTS, planned.name)
    maker = (RESULTS.resolve() / text_or_empty(origin_file(RESULTS, planned.name))).resolve()
    are_both_there = os.path.exists(report / PLAN_FILE) and os.path.isfile(maker)
    if not are_both_there or maker.samefile(experiment):
        return
    with suppress(InputError):  # a file that is half edited keeps its report
        if plan.name_of(maker) != planned.name:
            return
    with suppress(InputError):  # an edited copy has a study of the report, with one of its runs
        reported = read_plan(report)["studies"]
        if any(set(ids) & set(reported.get(study, ())) for study, ids in planned.studies.items()):
            return
    raise InputError(
        f"{report} is the report of {maker}, and {experiment} would replace it. Give this "
        "experiment a `name:` of its own, or delete that folder"
    )


def rebuild_if_damaged(report: Path, runs: Iterable[Run]) -> None:
    """Removes the report's stamp if its plan or a table is damaged, or a run has lost a table."""
    if any(report.glob(f"{STAMP_PREFIX}*")) and _is_damaged(report, runs):
        remove_stamp(report)


def remove_stamp(report: Path) -> None:
    """Snakemake then builds the report again."""
    for stamp in report.glob(f"{STAMP_PREFIX}*"):
        stamp.unlink()


def _is_damaged(report: Path, runs: Iterable[Run]) -> bool:
    try:
        read_plan(report)
        for name in TABLES:
            parquet.read(report / f"{name}.parquet", name)
    except InputError:
        return True
    for run in runs:
        folder = RunFolder.of(report.parent.parent, run.id)
        # Only a run that lacks a table is read, which keeps this quick for a large sweep.
        has_all = all(folder.table(name).exists() for name in damage.TABLES_OF_JOB[run.job])
        if not has_all and damage.read(folder).damage:
            return True
    return False
