"""Measures one run. However its ranks end, it leaves a row.

A launcher that is itself told to stop leaves none, so that the run is measured the next time.
"""

import os
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from shardbench.launch import allocation, containers, interruptions, node, processes, script, tokens
from shardbench.records import attempts, parquet, provenance, rehearsal, summary
from shardbench.records.layout import RunFolder
from shardbench.records.schemas import TABLES
from shardbench.runs import footprint
from shardbench.runs.catalog import applies
from shardbench.runs.columns import MEASURED, SPEEDS
from shardbench.runs.run import Run
from shardbench.runs.variants import micro_batch_choices
from shardbench.settings.common import FOUND_BY_A_RUN
from shardbench.settings.declaration import STEPPING_JOBS, TRAINING_JOBS
from shardbench.specs.memory import Machine
from shardbench.system import host
from shardbench.system.errors import RunError
from shardbench.system.files import nearest_existing, text_or_empty, write_text
from shardbench.system.variables import SIGTERM_IS_A_WARNING


def measure(folder: RunFolder, cores: int) -> dict[str, Any]:
    """Runs the ranks, then writes the run's row and returns it."""
    run = folder.read_run()
    _clear(folder, run)
    origin = provenance.describe() | {"started_at": datetime.now(UTC).isoformat(timespec="seconds")}
    origin["container"] = containers.name()
    origin["attempt"] = 1 + len(attempts.earlier(folder))
    earlier_starts = text_or_empty(folder.starts)
    origin["restarts"] = restarts = int(earlier_starts) if earlier_starts.isdecimal() else 0
    write_text(folder.starts, str(restarts + 1))
    folder.note_launcher()

    start = time.monotonic()
    data_columns: dict[str, Any] = {}
    try:
        if run.unsupported:
            raise RunError("unsupported", run.unsupported)
        if allocation.restarts() > (most := run.settings.max_restarts):
            raise RunError("failed", f"Slurm restarted the job more than {most} times")
        data_columns = tokens.prepare(folder, run)
        if run.program:
            script.prepare(folder, run)
        cores = allocation.cores_per_node(run.as_launched.most_ranks_per_node) or cores
        _run_what_fits(folder, run, cores)
        if run.program:
            script.collect(folder, run)
        row = summary.base_row(run, "ok", None)
    except RunError as error:
        interruptions.leave_if_interrupted(folder, run, error)
        row = summary.base_row(run, error.status, str(error))
    finally:
        node.remove_scratch(folder, run)

    if data_columns:
        data_columns |= tokens.of_samples(folder, run)
    row |= data_columns | origin | {"wall_seconds": time.monotonic() - start}
    if run.settings.largest_micro_batch:
        tried = folder.settings_as_tried(run)
        row |= {"micro_batch": tried.micro_batch, "accumulation": tried.accumulation}
    row |= folder.reported_columns()
    if row["status"] == "ok" and run.job in TRAINING_JOBS:
        _add_speeds(row, folder, run)
    if row.get("shared_device") and run.job in STEPPING_JOBS:
        row |= dict.fromkeys(SPEEDS)  # ranks that share a GPU do not show the speed of several
    if row["status"] != "ok" and run.job == "rehearsal":  # what an earlier stage has measured
        row |= dict.fromkeys(folder.reported_columns().keys() & MEASURED.keys())

    _remove_leftovers(folder)
    parquet.write(folder.record, parquet.from_rows("runs", [row]))
    folder.starts.unlink(missing_ok=True)
    if row["status"] != "timeout":  # after that, --retry goes on from the last save
        shutil.rmtree(folder.restart_folder(run.settings), ignore_errors=True)
        folder.micro_batch.unlink(missing_ok=True)
    return row


def _add_speeds(row: dict[str, Any], folder: RunFolder, run: Run) -> None:
    """Summarises the table of steps in the row. A run that timed no step loses its `ok`."""
    settings, *evaluated = tokens.as_met(folder, run)
    found = {name: row[name] for name in FOUND_BY_A_RUN if name in row}
    settings = settings.model_copy(update=found)
    if run.job == "rehearsal":
        row |= rehearsal.columns(folder, settings)
    else:
        step_rows = parquet.read(folder.table("steps"), "steps").to_pylist()
        peak_tflops = row.get("peak_tflops")
        shares = map(row.get, ("recomputed_share", "kept_attention_share", "tiled_share"))
        row |= summary.speeds(settings, step_rows, peak_tflops, *shares)
        for own in evaluated:
            row |= summary.evaluation_speeds(own, step_rows, peak_tflops)
        row |= summary.shares_of_the_step(row)
    if row["steps"] and not row["measured_steps"] and not row.get("saving_step_seconds"):
        row |= {"status": "failed", "reason": "with its restarts, every step was one of warm-up"}
        if row["skipped_steps"]:
            remedy = "Try a lower lr"
            if settings.precision == "fp16":  # which alone scales its loss, and starts too high
                remedy = "Raise steps"
                if applies("deepspeed", run.job, settings.engine):
                    remedy += ", or lower deepspeed.fp16.initial_scale_power"
            reason = "the gradients overflowed in every step after warm-up, so no update was timed"
            row |= {"status": "diverged", "reason": f"{reason}. {remedy}"}


def _clear(folder: RunFolder, run: Run) -> None:
    """Removes what an earlier attempt left."""
    for name in TABLES:
        folder.table(name).unlink(missing_ok=True)
    _remove_leftovers(folder)
    node.remove_scratch(folder, run)


def _remove_leftovers(folder: RunFolder) -> None:
    shutil.rmtree(folder.notes, ignore_errors=True)
    for partial in folder.path.glob(".*.part"):
        partial.unlink(missing_ok=True)


def _run_what_fits(folder: RunFolder, run: Run, cores: int) -> None:
    """Runs the ranks. With `micro_batch: max`, it tries smaller sizes while memory runs out.

    Each try is the whole run in new processes, so the size that it finds fits the whole run.
    """
    while True:
        try:
            return _run_nodes(folder, run, cores)
        except RunError as error:
            if error.status != "out_of_memory":
                raise
            size = _smaller_micro_batch(folder, run)
            if size is None or allocation.is_ending():
                raise
            print(f"{error}\nTrying micro_batch {size}", flush=True)
        _clear(folder, run)
        shutil.rmtree(folder.restart_folder(run.settings), ignore_errors=True)
        folder.note_launcher()
        write_text(folder.micro_batch, str(size))


def _smaller_micro_batch(folder: RunFolder, run: Run) -> int | None:
    """The next size that might fit. 1 is always tried, so that `out_of_memory` is measured."""
    known = folder.reported_columns()
    node_bytes = None if run.job == "rehearsal" else host.memory()  # which it does not share
    machine = Machine(known.get("device", "cpu"), known.get("device_bytes"), node_bytes)
    tried = folder.settings_as_tried(run).micro_batch
    for choice in micro_batch_choices(run.settings):
        size = choice.micro_batch
        if size < tried and (size == 1 or not footprint.why_it_cannot_fit(choice, machine)):
            return size
    return None


def _run_nodes(folder: RunFolder, run: Run, cores: int) -> None:
    nodes = run.as_launched.nodes
    if nodes > allocation.allocated_nodes():
        raise RunError(
            "unsupported",
            f"the run needs {nodes} nodes. Use --profile slurm or a larger allocation, with "
            "--retry unsupported",
        )
    folders = _folders_in_use(folder, run)
    command = containers.python(folders, folder.notes)
    command += ["-m", "shardbench.launch.node", str(folder.settings)]
    environment = dict(os.environ)
    srun_options = containers.srun_options(folders)
    if nodes > 1 or srun_options:
        srun = allocation.step_command(nodes, cores, allocation.claimed_nodes())
        command = [*srun, *srun_options, *command]
        environment = allocation.step_environment()
        if allocation.is_own_job():
            environment[SIGTERM_IS_A_WARNING] = "1"
    with (
        node.rendezvous(nodes, len(node.phases(run)), cores) as meeting,
        processes.child([*command, meeting.model_dump_json()], environment, grace=10) as process,
    ):
        code = interruptions.wait(process, folder, run)
    if code:
        raise first_cause(folder.read_notes("fault"), code)


def _folders_in_use(folder: RunFolder, run: Run) -> list[Path]:
    """What a container must see."""
    settings = run.settings
    folders = [folder.results]
    for setting in (settings.checkpoint_dir, settings.nvme_dir):
        folders.append(nearest_existing(folder.scratch(setting, "disk").parent))
    if run.program:
        folders.append(run.program.path.parent)
    if model := settings.model.hf:
        files = [model.config, *(model.weights.iterdir() if model.weights else ())]
        for file in files:  # the hub's cache keeps them as links into another folder
            folders += [file.parent, file.resolve().parent]
    return [path for path in folders if path != Path("/")]


def first_cause(faults: list[dict[str, Any]], code: int) -> RunError:
    """The fault that caused the others. When a rank dies, its peers' connections fail too."""
    if not faults:
        return RunError("failed", f"the ranks' launcher exited with code {code}")
    # A specific status comes before `failed`, then a sudden death, then the earliest fault.
    fault = min(faults, key=lambda one: (one["status"] == "failed", not one["sudden"], one["time"]))
    return RunError(fault["status"], fault["reason"])
