"""The `measure` rule: python -m shardbench.launch <settings.json> <cores>."""

import os
import sys
from pathlib import Path

from shardbench.launch import allocation, interruptions, placement, processes, supervisor
from shardbench.records.layout import RunFolder
from shardbench.system.variables import CONDA, restore_thread_counts


def main(folder: RunFolder, cores: int) -> int:
    processes.exit_on_signals()
    if not allocation.is_own_job():
        # If it outlived a killed Snakemake, the next one's runs would share the machine with it.
        processes.end_with_parent()
    # In a job of its own a run starts without Snakemake's shell, unless it needs conda.
    if not allocation.is_own_job() or CONDA in os.environ:
        restore_thread_counts()
    interruptions.stop_on_warnings(folder)

    run = folder.read_run()
    can_run = not run.unsupported and run.as_launched.nodes <= allocation.job_nodes()
    if can_run and placement.is_needed():
        return placement.launch(folder, run.as_launched.nodes)

    row = supervisor.measure(folder, cores)
    print(f"{row['status']}: {row['reason']}" if row["reason"] else row["status"])
    return 0


if __name__ == "__main__":
    sys.exit(main(RunFolder(Path(sys.argv[1]).parent), int(sys.argv[2])))
