"""The commands that users type, and the tables that they get."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd

from support.experiments import ROOT

BIN = Path(sys.executable).parent
SNAKEMAKE = str(BIN / "snakemake")
SHARDBENCH = str(BIN / "shardbench")
# On a CPU, DeepSpeed would first spend a minute on building an all-reduce that one rank never uses.
WITHOUT_SHARED_MEMORY = """
import runpy, sys
import deepspeed
deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def copy_checkout(folder):
    """The workflow's files as a clone has them. The package comes from the environment."""
    for name in ("envs", "profiles", "workflow"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "Snakefile", folder)
    (folder / "slurm").symlink_to((ROOT / "slurm").readlink())


def call(*command, expect=0, **environment):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == expect, done.stdout + logs()
    return done.stdout


def logs():
    files = [*Path().glob("results/runs/*/log.txt"), *Path().glob(".snakemake/submitit/*/*.out")]
    return "".join(f"\n--- {path}\n{path.read_text()[-3000:]}" for path in files)


def table(name, experiment="experiment"):
    return pd.read_parquet(f"results/reports/{experiment}/{name}.parquet")


def measured():
    """When each finished run was recorded."""
    return {path: path.stat().st_mtime_ns for path in Path().glob("results/runs/*/run.parquet")}
