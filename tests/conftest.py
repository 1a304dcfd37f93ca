import compileall
import os
from pathlib import Path

import pytest
from hypothesis import settings

from support import needs

os.environ.setdefault("DS_ACCELERATOR", "cpu")
# Tests run more threads than there are cores. One that spins while it waits for another takes that
# one's core, which makes small models five times as slow.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's spin from the moment of its import
# Likewise gloo's thread wakes, displaces the sender, and spins for the sender's lock until its time
# slice ends. Under this policy, which every process inherits, a thread that wakes displaces none.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


# Each worker takes whole files. These go first, so that none is left to run alone at the end.
SLOWEST_FILES = (
    "workflow/test_slurm",
    "workflow/test_local",
    "workflow/test_sites",
    "workflow/test_install",
    "launch/test_script",
    "engines/test_losses",
    "jobs/test_resume",
    "engines/test_records",
    "engines/test_contract",
    "executor/test_executor",
    "engines/test_mobius",
    "engines/test_layouts",
    "specs/test_extending",
    "tuning/test_library",
    "engines/test_workloads",
    "engines/test_mobius_fine_tuning",
    "engines/test_mobius_weights",
    "workflow/test_rivals",
    "advice/test_cluster",
    "trainers/test_trainer",
    "models/test_hf",
    "tuning/test_programs",
    "engines/test_mobius_steps",
    "checkpointing/test_direct",
    "workflow/test_reproducing",
    "workflow/test_software",
    "workflow/test_nightly",
    "release/test_release",
)


def pytest_configure(config):
    """Hundreds of processes import the package, and some machines forbid them to cache bytecode."""
    if not hasattr(config, "workerinput"):
        for folder in ("scripts", "tests/support"):
            compileall.compile_dir(config.rootpath / folder, quiet=1)
        paths = [str(config.rootpath / "tests/support/startup"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_modifyitems(items):
    order = {name: place for place, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: order.get(f"{item.path.parent.name}/{item.path.stem}", len(order)))


def pytest_runtest_setup(item):
    """SHARDBENCH_TEST_REQUIRE lists the needs whose absence is a failure instead of a skip."""
    needs.ranks_are_allowed = item.get_closest_marker("ranks") is not None
    for marker in item.iter_markers("needs"):
        (name,) = marker.args
        if reason := getattr(needs, name)():
            required = name in os.environ.get("SHARDBENCH_TEST_REQUIRE", "").split(",")
            (pytest.fail if required else pytest.skip)(reason)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working directory, with a space in its name."""
    folder = tmp_path / "my work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def real_data():
    return Path(os.environ["SHARDBENCH_TEST_DATA"]).resolve()


@pytest.fixture
def described():
    """Models are counted in this process, which saves starting another."""
    from support import data

    with data.described_here():
        yield
