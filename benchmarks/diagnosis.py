"""Plants causes of slowness on the test cluster. Each must be the report's first finding, and a
healthy run must get none, in each of 20 repeats."""

from pathlib import Path

from shardbench.analysis import diagnosis, tables
from shardbench.analysis.cells import cells
from support.cluster import Cluster
from support.workflow import SHARDBENCH

EXPERIMENT = """
name: {name}
defaults: {{nodes: 2, model: {{layers: 4, hidden: 256, heads: 4}}, seq_len: 128, label: {name}}}
studies:
  training: {{repeats: {repeats}}}
"""
# Every Python process of the jobs imports this, and the ranks slow themselves down.
PLANT = """
import os, socket, time

if "RANK" in os.environ and (cause := os.environ.get("PLANTED")):
    from shardbench.jobs.feed import Feed
    from shardbench.models.network import Head

    owner, name = (Feed, "shuffled") if cause == "data" else (Head, "forward")
    original = getattr(owner, name)
    if cause == "data" or socket.gethostname() == "node2":
        setattr(owner, name, lambda *args: (time.sleep(0.2), original(*args))[1])
"""


def findings(cluster, name, planted="", repeats=1):
    """Those of each run by itself."""
    Path(f"{name}.yaml").write_text(EXPERIMENT.format(name=name, repeats=repeats))
    variables = (f"PLANTED={planted}", f"PYTHONPATH={Path('plant').absolute()}")
    options = ("--profile=slurm", "--jobs=1", "--submitit-cpus-per-task=1")
    cluster.run("env", *variables, SHARDBENCH, "run", f"{name}.yaml", *options)
    results = tables.read(Path("results/reports", name))
    assert [run["status"] for run in results.runs] == ["ok"] * repeats
    return [diagnosis.of_cell(cells([run])[0], results) for run in results.runs]


def expect(found, *words):
    ((first, *_),) = found
    print(f"RESULT {first}", flush=True)
    assert all(word in str(first) for word in words)


if __name__ == "__main__":
    Path("plant").mkdir(exist_ok=True)
    Path("plant/sitecustomize.py").write_text(PLANT)
    with Cluster(accounting=False) as cluster:
        expect(findings(cluster, "slow-rank", planted="rank"), "A slow rank", "rank 1 on node2")
        expect(findings(cluster, "slow-data", planted="data"), "Slow data")
        healthy = findings(cluster, "healthy", repeats=20)
        print(f"RESULT {sum(map(bool, healthy))} of 20 healthy runs have a finding", flush=True)
        cluster.limit_link("200mbit")
        expect(findings(cluster, "slow-link"), "A slow link")
        assert not any(healthy), healthy
