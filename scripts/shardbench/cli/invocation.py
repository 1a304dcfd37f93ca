"""Turns `shardbench run` into a Snakemake command, and replaces this process with it.

Snakemake takes a second to import, so only the functions that need it do so.
"""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import get_args

from shardbench.cli.options import seconds_of
from shardbench.experiment.plan import load
from shardbench.records.layout import RESULTS, RunFolder, report_folder
from shardbench.system.errors import InputError, Status, in_words
from shardbench.system.files import PACKAGE, nearest_existing
from shardbench.system.variables import DEADLINE, STUDIES


def workflow_root() -> Path:
    """The folder with the Snakefile: inside an installed package, or the checkout."""
    bundled = PACKAGE / "bundled"
    return bundled if bundled.is_dir() else PACKAGE.resolve().parent.parent


def start(
    options: list[str],
    retry: str | None,
    detach: str | None,
    fresh: bool,
    deadline: str | None,
    studies: list[str],
) -> None:
    from snakemake.cli import get_argument_parser
    from snakemake.exceptions import print_exception

    end = None if deadline is None else time.time() + seconds_of("--deadline", deadline)
    experiment = _take_experiment(options)
    for index, word in enumerate(options):
        if word.startswith("--profile="):
            options[index] = f"--profile={profile_path(word.partition('=')[2])}"
        elif index and options[index - 1] == "--profile":
            options[index] = profile_path(word)

    # Read the options as Snakemake will. A bad value ends the command as it would Snakemake.
    parser = get_argument_parser()
    parser.prog = "snakemake"
    try:
        parsed = parser.parse_args(options)
    except Exception as error:
        print_exception(error)
        sys.exit(1)

    command = [sys.executable, "-P", "-m", "snakemake"]
    if experiment:
        command += ["--configfile", str(experiment)]
    if parsed.configfile:
        experiment = parsed.configfile[0]
    root = workflow_root()
    experiment = experiment or root / "workflow/experiments/smoke.yaml"
    command += _prepare(experiment, studies, retry, fresh, parsed)
    command += ["--snakefile", str(root / "Snakefile")]
    # If nothing says where to run, run on this machine. SNAKEMAKE_PROFILE counts as --profile.
    placement = (parsed.profile, parsed.executor, parsed.cores, parsed.jobs)
    if all(value is None for value in placement):
        command += ["--cores", "all"]
    command += options
    variables = {DEADLINE: str(end)} if end else {}
    if studies:
        variables[STUDIES] = json.dumps(studies)

    if detach is not None:  # as a batch job
        if shutil.which("sbatch") is None:
            raise InputError("--detach needs sbatch on the PATH")
        defaults = ["--job-name=shardbench", "--output=shardbench-%j.log", "--open-mode=append"]
        if variables:  # sbatch may be told to export nothing
            command = ["env", *(f"{name}={value}" for name, value in variables.items()), *command]
        wrap = f"--wrap=exec {shlex.join(command)}"
        os.execvp("sbatch", ["sbatch", *defaults, *shlex.split(detach), wrap])
    os.environ.update(variables)
    os.execv(sys.executable, command)


def _take_experiment(options: list[str]) -> Path | None:
    """Removes the experiment from the options: the first word, or else a YAML file that is no
    option's value.

    Snakemake's parser cannot find it, because an option such as --forcerun takes all that follows.
    """
    found = []
    for index, word in enumerate(options):
        if word.startswith("-"):
            continue
        is_assignment = "=" in word and not os.path.isfile(word)  # as after --resources
        is_yaml = word.lower().endswith((".yaml", ".yml")) and not is_assignment
        if index == 0 or (is_yaml and not _needs_a_value(options[index - 1])):
            found.append(index)
    if len(found) > 1:
        names = " and ".join(options[index] for index in found)
        raise InputError(f"give one experiment at a time, not {names}")
    return Path(options.pop(found[0])) if found else None


def _needs_a_value(word: str) -> bool:
    """Whether it is an option of Snakemake's that is incomplete without the next word."""
    if not word.startswith("-") or "=" in word:
        return False
    from snakemake.cli import get_argument_parser

    parser = get_argument_parser()
    parser.exit_on_error = False
    try:
        parser.parse_known_args([word])
    except argparse.ArgumentError as error:
        return error.message.startswith("expected")
    except Exception:  # a bad value, as in -cx, which `start` will report
        pass
    return False


def profile_path(name: str) -> str:
    """`--profile slurm` means ours, unless the user has a profile of that name."""
    from snakemake.cli import get_profile_dir

    shipped = workflow_root() / "profiles" / name
    return str(shipped) if shipped.is_dir() and get_profile_dir(name) is None else name


def _prepare(
    experiment: Path, studies: list[str], retry: str | None, fresh: bool, parsed: argparse.Namespace
) -> list[str]:
    """Readies the results for Snakemake, and returns further options for it."""
    from shardbench.records import attempts, staleness
    from shardbench.workflow import upkeep

    statuses = set() if retry is None else attempts.read_statuses(retry)
    if fresh:
        statuses = set(get_args(Status))
    directory = parsed.directory or Path()
    if not directory.is_dir():
        load(experiment).with_only(studies)
        _check_writable(directory)
        return []
    if parsed.directory:
        experiment = experiment.absolute()
    with contextlib.chdir(directory):
        # Snakemake would answer a syntax error without its line.
        planned = load(experiment).with_only(studies)
        upkeep.check_origin(planned, experiment)
        _check_writable(Path(".snakemake"))
        if not parsed.dryrun:
            _check_writable(report_folder(RESULTS, planned.name))
            _check_writable(RESULTS / "runs")
            upkeep.rebuild_if_damaged(report_folder(RESULTS, planned.name), planned.runs.values())
        if not statuses:
            return []

        # Set aside the runs with these statuses, so that Snakemake measures them again.
        folders = [RunFolder.of(RESULTS, run_id) for run_id in planned.runs]
        matching = attempts.matching(folders, statuses)
        if matching and attempts.STALE in statuses:
            rows = [row for row in map(attempts.record_of, folders) if row]
            for warning in staleness.mixed_partitions(attempts.earlier_rows(folders) + rows):
                print(f"note: {warning}", file=sys.stderr)
        if parsed.dryrun:  # which changes nothing, and must show the same jobs
            return ["--forcerun", *(str(folder.record) for folder in matching)] if matching else []
        upkeep.check_idle(report_folder(RESULTS, planned.name), folders)
        for folder in matching:
            attempts.set_aside(folder)
        if matching:  # they may be skipped this time, and then leave no newer record
            upkeep.remove_stamp(report_folder(RESULTS, planned.name))
        if fresh:  # a run that was cut off would go on from its save, with that night's steps
            for folder, run in zip(folders, planned.runs.values(), strict=True):
                shutil.rmtree(folder.restart_folder(run.settings), ignore_errors=True)
                folder.micro_batch.unlink(missing_ok=True)
                folder.starts.unlink(missing_ok=True)
        print(f"Measuring {len(matching):,} run(s) again", file=sys.stderr, flush=True)
        return []


def _check_writable(folder: Path) -> None:
    """Snakemake would answer a read-only folder or a full disk with a traceback."""
    existing = nearest_existing(folder)
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"x")
    except OSError as error:
        error.filename = str(existing.absolute())
        raise InputError(f"cannot write to {in_words(error)}") from None
