"""The direct writer's faults. Each ends in a clear error or a reported fall-back."""

import errno
import fcntl
import gc
import os
import random
import shutil
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardbench.system import host
from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import json_values
from shardbench.training.checkpointing.direct import manifest, store
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer
from support import ranks, toy
from support.toy import MEMORY, ROOT, Toy
from support.workflow import call

pytestmark = pytest.mark.usefixtures("here")


def tags():
    return [entry.tag for entry in store.entries(ROOT)]


def leftovers():
    return [path.name for path in ROOT.glob(".*") if path.is_dir()]


@pytest.mark.ranks
def test_a_kill_at_any_point_leaves_the_old_or_the_new_checkpoint():
    (endings,) = ranks.call(toy.killed_saves, 240)
    counts = Counter(endings)
    assert counts["old"] + counts["new"] >= 200
    assert min(counts["old"], counts["new"]) >= 20
    toy.save(1, keep=1)
    assert (tags(), leftovers()) == (["step 1"], [])


def test_everything_is_durable_before_the_commit_and_the_old_one_goes_after_it():
    toy.save(1)
    events = []

    def watched(name, describe):
        original = getattr(os, name)

        def call(*arguments):
            events.append((name, describe(arguments[0]).partition("-direct-")[0]))
            return original(*arguments)

        return mock.patch.object(os, name, call)

    with (
        watched("fsync", lambda descriptor: Path(os.readlink(f"/proc/self/fd/{descriptor}")).name),
        watched("rename", lambda path: Path(path).name),
    ):
        toy.save(2, keep=1)
    data = {("fsync", path.name) for path in ROOT.glob("*/*.data")}
    assert (len(data), set(events[:8])) == (8, data)
    assert events[8:] == [
        *(("fsync", name) for name in ("rank-0.json", "manifest.json", ".unfinished")),
        ("rename", ".unfinished"),
        ("fsync", "saves"),
        ("rename", "00000001-step%201.direct"),
    ]


@pytest.fixture(scope="module")
def two_saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved") / "by two ranks"
    with mock.patch("os.getcwd", return_value=str(root.parent)):
        ranks.call(toy.save, 1, 2, ranks=2)
    return root.parent / ROOT


def flip(path, draw):
    content = bytearray(path.read_bytes())
    content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
    path.write_bytes(content)


def truncate(path, draw):
    os.truncate(path, draw.randrange(path.stat().st_size))


@pytest.mark.ranks
@pytest.mark.parametrize("damage", [flip, truncate, lambda path, _: path.unlink()])
@pytest.mark.parametrize("name", ["rank-0.data", "rank-1.7.data", "rank-1.json", "manifest.json"])
def test_damage_is_reported_and_the_save_before_it_loads(two_saves, capsys, damage, name):
    for seed in range(8):
        shutil.copytree(two_saves, ROOT, dirs_exist_ok=True)
        newer, older = store.entries(ROOT)
        damage(newer.path / name, random.Random(seed))
        step, (reason,) = toy.load()
        assert step == 1
        assert name in reason
        assert reason in capsys.readouterr().err
    with pytest.raises(CheckpointError, match=name):
        toy.load(tag="step 2")
    damage(older.path / name, random.Random(0))
    with pytest.raises(CheckpointError, match="No older one is left"):
        toy.load()


@pytest.mark.ranks
def test_damage_that_one_rank_sees_makes_all_fall_back(two_saves):
    shutil.copytree(two_saves, ROOT)
    flip(store.entries(ROOT)[0].path / "rank-1.data", random.Random(0))
    assert [step for step, _ in ranks.call(toy.load, ranks=3)] == [1, 1, 1]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("full", "rank 1: [Errno 28] No space left on device"),
        ("writer dies", "rank 1: SystemExit"),
        ("object", "cannot save a object"),
    ],
)
def test_one_ranks_failure_reaches_all_and_the_next_save_works(fault, message):
    errors = ranks.call(toy.save_with_a_fault_on_the_last_rank, fault, ranks=2)
    assert [message in error for error in errors] == [True, True]
    assert (tags(), leftovers(), toy.load()) == (["after", "good"], [], (3, []))


@pytest.mark.ranks
def test_a_rank_that_dies_is_an_error_on_the_others():
    (error,) = ranks.call(
        toy.save_with_a_fault_on_the_last_rank, "rank dies", ranks=2, exits=[0, -9]
    )
    assert "a rank has died" in error
    assert (toy.load(), leftovers()) == ((1, []), [])


@pytest.mark.needs("slurm")  # for its namespaces
def test_a_disk_that_really_is_full():
    ROOT.mkdir()
    mount = f"mount -t tmpfs -o size=250k none {ROOT} && echo && read _"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-m", "sh", "-c", mount], **pipes) as holder:
        holder.stdout.readline()
        root = Path(f"/proc/{holder.pid}/cwd") / ROOT
        toy.save(1, keep=1, root=root)
        with pytest.raises(CheckpointError, match="No space left on device"):
            toy.save(2, keep=1, root=root)
        assert toy.load(root) == (1, [])
        assert len([path for path in root.iterdir() if path.is_dir()]) == 1


def test_a_writer_that_is_stuck_or_gone_does_not_hang_training():
    released = threading.Event()
    saver = Checkpointer(Toy(), MEMORY, timeout=0.2)
    with mock.patch("os.pwritev", side_effect=lambda *_: released.wait() and 0):
        with pytest.raises(CheckpointError, match="no progress"):
            saver.save(ROOT, "stuck", {})
        released.set()
        saver.last.ended.wait()
    with pytest.raises(CheckpointError, match="failed"):
        saver.wait()
    saver.close()  # which ends its thread
    with pytest.raises(CheckpointError, match="is closed"):
        saver.save(ROOT, "gone", {})
    assert tags() == []


def test_the_same_tag_twice_keeps_the_later():
    toy.save(1, 2, tag="../a/b")
    assert (tags(), toy.load(tag="../a/b")) == (["../a/b"], (2, []))


def test_a_hundred_saves_in_rotation_leak_nothing():
    source, process = Toy(sizes=[1 << 18]), psutil.Process()
    saver = Checkpointer(source, 1 << 19, keep=3)
    used = []
    for step in range(110):
        source.go_to(step)
        saver.save(ROOT, str(step), {})
        saver.wait()
        if step in (9, 109):
            gc.collect()
            counts = process.num_fds(), process.num_threads(), len(gc.get_objects())
            used.append(np.array([*counts, process.memory_info().rss]))
    assert saver.transfers.allocated_bytes <= 1 << 19
    saver.close()
    # Each save is 1 MiB. The threads' heaps settle by a few.
    assert (used[1] - used[0] <= [0, 0, 50, 20 << 20]).all()
    assert (tags(), leftovers()) == (["109", "108", "107"], [])


@pytest.mark.parametrize("refused", ["open", "pwritev"])
def test_where_direct_io_is_refused_it_writes_buffered(refused):
    original = getattr(os, refused)

    def call(first, second, *rest, **keywords):
        flags = second if refused == "open" else fcntl.fcntl(first, fcntl.F_GETFL)
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return original(first, second, *rest, **keywords)

    saver = Checkpointer(Toy(7), MEMORY)
    with mock.patch.object(os, refused, call):
        saver.save(ROOT, "a", {})
        saver.close()
    assert (saver.last.direct, toy.load()) == (False, (7, []))


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_loads(version):
    source = Toy(sizes=(1500, 1))
    Checkpointer(source).load(Path(__file__).with_name(f"format-{version}"))
    assert source.is_at(5)


def test_folders_that_we_did_not_name_are_neither_loaded_nor_deleted():
    toy.save(1)
    (first,) = store.entries(ROOT)
    shutil.copytree(first.path, ROOT / "00000000-my best.direct")
    mine = ROOT / "20261226-myrun.direct"
    mine.mkdir()
    (mine / "manifest.json").write_text("mine")
    toy.save(2, 3, keep=1)
    assert (tags(), toy.load()) == (["step 3", "my best"], (3, []))
    assert (mine / "manifest.json").read_text() == "mine"


def test_too_little_disk_or_memory_is_refused_before_the_first_write():
    usage = shutil.disk_usage(".")
    with (
        mock.patch("shutil.disk_usage", return_value=usage._replace(free=148_007)),
        mock.patch("os.pwritev", side_effect=AssertionError),
        pytest.raises(CheckpointError, match="it needs 148,008 bytes, and 148,007 are free"),
    ):
        toy.save(1)
    with (
        mock.patch.object(host, "memory", return_value=100_000),
        pytest.raises(CheckpointError, match="lower `memory`"),
    ):
        Checkpointer(Toy(), MEMORY)
    assert (tags(), leftovers()) == ([], [])


@pytest.mark.ranks
def test_the_ranks_on_a_node_share_its_memory_whatever_started_them():
    limits = ranks.call(toy.default_memory_without_a_launchers_variables, ranks=2)
    assert limits == [(1 << 28) // 4 // 2] * 2


def test_a_last_save_that_fails_makes_the_exit_status_non_zero():
    Path("saves").touch()
    script = (
        "import atexit; atexit.register(print, 'handlers still run'); from support.toy import *; "
        "Checkpointer(Toy(), MEMORY).save(ROOT, 'a', {})"
    )
    paths = os.pathsep.join([*sys.path, os.environ.get("PYTHONPATH", "")])
    said = call(sys.executable, "-c", script, expect=1, PYTHONPATH=paths)
    assert "the last checkpoint is lost" in said
    assert "handlers still run" in said


def test_another_model_or_a_later_format_is_refused_without_falling_back():
    toy.save(1)
    for sizes, message in (
        ((30_001, 2), r"w1 is \(1,\) there"),
        ((30_001, 1), "this one has no w2"),
    ):
        with pytest.raises(CheckpointError, match=message):
            Checkpointer(Toy(sizes=sizes)).load(ROOT)
    with mock.patch.object(manifest, "VERSION_WITHOUT_TORCH_SAVE", 4):
        toy.save(2)
    with pytest.raises(CheckpointError, match=r"format version 4, .* Upgrade"):
        toy.load()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.integers(0, 5000), min_size=1, max_size=5), *[st.integers(1, 1 << 18)] * 2)
def test_any_sizes_load_under_any_memory_bound(sizes, saving, loading):
    saver, target = Checkpointer(Toy(3, sizes), saving, keep=1), Toy(0, sizes)
    saver.save(ROOT, "a", {})
    saver.close()
    loader = Checkpointer(target, loading)
    loader.load(ROOT)
    loader.close()
    assert target.is_at(3)


KEYS = st.none() | st.integers() | st.text("$a") | st.tuples(st.integers())
LEAVES = KEYS | st.floats(allow_nan=False) | st.binary() | st.booleans() | st.sets(st.integers())


@given(st.recursive(LEAVES, lambda v: st.lists(v) | st.tuples(v) | st.dictionaries(KEYS, v)))
def test_plain_values_come_back_as_they_were(value):
    assert json_values.loads(json_values.dumps(value)) == value


def test_tensors_and_arrays_come_back_as_they_were():
    given = [torch.tensor(1.5, dtype=torch.bfloat16), torch.eye(3)[:, :2], np.eye(2), np.int8(3)]
    for before, after in zip(given, json_values.loads(json_values.dumps(given)), strict=True):
        assert (type(after), after.dtype) == (type(before), before.dtype)
        assert (after == before).all()
