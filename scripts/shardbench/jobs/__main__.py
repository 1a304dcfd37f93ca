"""A rank's process: python -m shardbench.jobs <settings.json> <phase>."""

import os
import sys
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from shardbench.jobs import attention, checkpoint, feed, probe, resume, storage, train
from shardbench.jobs.rank import Rank, join, report_binding, report_hardware
from shardbench.jobs.rehearsal import job as rehearsal
from shardbench.models import from_file
from shardbench.records.layout import RunFolder
from shardbench.system.errors import (
    CheckpointError,
    DamagedCheckpointError,
    InputError,
    RunError,
    Status,
)
from shardbench.watch.notes import OUT_OF_MEMORY

PHASES = {
    "train": train.main,
    "rehearse": rehearsal.main,
    "save": checkpoint.save,
    "load": checkpoint.load,
    "first": resume.first,
    "second": resume.second,
    "probe": probe.main,
    "write": storage.write,
    "read": storage.read,
}


def classify(error: BaseException) -> tuple[Status, str]:
    """The status and the reason that an error gives the run."""
    if isinstance(error, RunError):
        return error.status, str(error)
    if isinstance(error, DamagedCheckpointError):
        return "resume_mismatch", str(error)
    if isinstance(error, InputError | CheckpointError):
        return "failed", str(error)
    if isinstance(error.__cause__, Exception):  # torch's pipeline wraps whatever a stage raises
        status, reason = classify(error.__cause__)
        if status != "failed":
            return status, reason
    text = f"{type(error).__name__}: {error}"
    reason = " ".join(text.split())[:400]
    if place := from_file.their_line(error):
        reason = f"{place}: {reason}"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or OUT_OF_MEMORY.search(text):
        return "out_of_memory", reason
    if any(phrase in text.lower() for phrase in attention.REFUSALS):
        return "unsupported", "this `attention` kernel does not run on this device and model"
    return "failed", reason


def main(settings_file: str, phase: str) -> None:
    folder = RunFolder(Path(settings_file).parent)
    # torch 2.13 has new names for two collectives, which 2.11 lacks and DeepSpeed does not use.
    warnings.filterwarnings("ignore", r"`torch.distributed.\w+` is deprecated", FutureWarning)
    try:
        run = folder.read_run()
        probe.ask_nccl_to_log(run, folder)
        device = join(run)
        feed.choose_packing(Rank(run, folder, device, run.settings))  # it decides an epoch's steps
        rank = Rank(run, folder, device, folder.settings_in_steps(run))
        if phase != "second":  # which may have other ranks
            report_hardware(rank)
        with attention.only_the_chosen_kernel(run.settings):
            PHASES[phase.partition("-")[0]](rank)
        if phase != "second":
            report_binding(rank)
        rank.barrier()
        folder.write_note(f"finished_{phase}", str(rank.index), {})
    except (Exception, SystemExit) as error:  # a person's own model may call sys.exit
        status, reason = classify(error)
        if status != "timeout":  # which is an orderly stop
            traceback.print_exc()
        folder.write_fault(int(os.environ["RANK"]), status, reason)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # an orderly exit would wait for ranks that wait for this one
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
