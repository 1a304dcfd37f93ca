"""Whose locks a driver clears."""

import subprocess
import sys
from pathlib import Path

from shardbench.workflow import upkeep

OURS = "results/runs/0123456789abcdef/run.parquet\nresults/reports/my report/runs.parquet\n"


def lock_files(**texts):
    Path(".snakemake/locks").mkdir(parents=True)
    for number, text in enumerate(texts.values()):
        Path(f".snakemake/locks/{number}.output.lock").write_text(text)


def left():
    return sorted(path.read_text() for path in Path(".snakemake/locks").iterdir())


def test_a_dead_drivers_lock_goes_and_another_workflows_stays(here):
    lock_files(ours=OURS, theirs="results/aligned/a.bam\n")
    upkeep.join_drivers().close()
    assert left() == ["results/aligned/a.bam\n"]


def test_a_driver_on_another_node_is_seen_where_flock_is_local(here):
    """There, a driver on another node holds only the POSIX lock."""
    lock_files(ours=OURS)
    hold = "import fcntl; f = open('.snakemake/shardbench-drivers', 'a+'); "
    hold += "fcntl.lockf(f, fcntl.LOCK_SH); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as other:
        other.stdout.readline()
        upkeep.join_drivers().close()
        other.communicate(b"\n")
    assert left() == [OURS]
