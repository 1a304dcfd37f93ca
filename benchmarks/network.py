"""The network study on the test cluster, at three link speeds."""

from pathlib import Path

from support.cluster import Cluster
from support.experiments import ROOT
from support.workflow import SHARDBENCH

RATES = ("200mbit", "1gbit", "10gbit")

if __name__ == "__main__":
    shipped = (ROOT / "workflow/experiments/network.yaml").read_text()
    with Cluster(accounting=False) as cluster:
        for count, rate in enumerate(RATES, 1):
            cluster.limit_link(rate)
            Path("network.yaml").write_text(shipped.replace("first", ", ".join(RATES[:count])))
            options = ("--profile=slurm", "--jobs=1", "--submitit-cpus-per-task=1")
            cluster.run(SHARDBENCH, "run", "network.yaml", *options)
    print("Report: results/reports/network/index.html")
