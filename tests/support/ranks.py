"""Runs real jobs on ranks that are forked from one warm process, which saves importing torch and
DeepSpeed each time. The tests in launch/ and workflow/ start their ranks the ordinary way."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import tempfile
from dataclasses import dataclass
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

from shardbench.launch import node, supervisor
from shardbench.records import parquet
from shardbench.records.layout import RunFolder
from shardbench.runs.catalog import AllSettings
from support import needs
from support.experiments import ROOT, TINY, one_run, run_folder

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["support.warm"])


def _context(device):
    """The warm process has imported DeepSpeed for a CPU."""
    assert needs.ranks_are_allowed, "mark this test with pytest.mark.ranks"
    return multiprocessing.get_context("spawn") if device == "cuda" else _start_server()


@cache
def _start_server():
    """It does not get this process's sys.path."""
    paths = filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        forkserver.ensure_running()
    return _CONTEXT


@dataclass
class Result:
    folder: RunFolder
    row: dict

    @classmethod
    def of(cls, folder):
        (row,) = parquet.read(folder.record, "runs").to_pylist()
        return cls(folder, row)

    def table(self, name):
        return parquet.read(self.folder.table(name), name).to_pandas()

    @property
    def losses(self):
        assert self.row["status"] == "ok", self.row["reason"]
        return list(self.table("steps").query("rank == 0 and phase == 'train'")["loss"])


def measure(job="train", *, before=None, **settings):
    """Each rank first calls `before`, a function from support.hooks, with the phase's name."""
    tiny = {key: value for key, value in TINY.items() if key != "steps" or "epochs" not in settings}
    return measure_run(one_run(job, **(tiny | settings)), before)


def measure_run(run, before=None):
    context, folder = _context(run.settings.device), run_folder(run)

    def run_phase(folder, _run, settings, phase, _node, shared):
        ranks = [
            context.Process(target=_rank, args=(folder, phase, shared, index, os.getcwd(), before))
            for index in node.ranks_of(settings, phase, 0)
        ]
        for rank in ranks:
            rank.start()
        while (alive := [r.sentinel for r in ranks if r.is_alive()]) and not _failed(ranks):
            wait(alive)
        failed = _failed(ranks)
        for rank in ranks:
            rank.kill()
            rank.join()
        return not failed

    def run_nodes(folder, run, cores):
        with node.rendezvous(run.settings.nodes, len(node.phases(run)), cores) as meeting:
            if node.main(folder, meeting):
                raise supervisor.first_cause(folder.read_notes("fault"), 1)

    with (
        mock.patch.object(node, "_run_phase", run_phase),
        mock.patch.object(supervisor, "_run_nodes", run_nodes),
    ):
        supervisor.measure(folder, 1)
    return Result.of(folder)


def launch(job="train", **settings):
    """Through the ordinary launcher, so on ranks that have imported nothing."""
    folder = run_folder(one_run(job, **settings))
    supervisor.measure(folder, 2)
    return Result.of(folder)


def _failed(ranks):
    return any(rank.exitcode for rank in ranks)


def _become_a_rank(environment, index, directory):
    import torch

    os.chdir(directory)
    os.environ.update(environment, RANK=str(index), LOCAL_RANK=str(index))
    torch.set_num_threads(1)
    # ZeRO-3 starts by formatting every parameter and collecting all garbage.
    torch.set_printoptions(threshold=0, edgeitems=1)
    gc.freeze()


def _rank(folder, phase, environment, index, directory, before):
    from shardbench.jobs import profiling
    from shardbench.jobs.__main__ import main

    _become_a_rank(environment, index, directory)
    # Three steps under the profiler are half the work of a short run.
    mock.patch.object(profiling, "_STEPS_FOR_WAITING", 1).start()
    if phase.startswith("rehearse"):
        os.environ["LOCAL_RANK"] = "0"
    if before:
        before(phase)
    main(str(folder.settings), phase)


def call(function, *arguments, ranks=1, exits=None, seconds=600, device="cpu"):
    """What a function of a module in support/ returns on each rank. CUDA ranks share one GPU."""
    context = _context(device)
    with contextlib.ExitStack() as stack:
        out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        meeting = stack.enter_context(node.rendezvous(nodes=1, ports=1, cores=1))
        settings = AllSettings(ranks_per_node=ranks, device=device)
        shared = node.rank_environment(settings, 0, meeting, meeting.ports[0])
        shared["DS_ACCELERATOR"] = device
        processes = [
            context.Process(
                target=_call, args=(function, arguments, shared, n, os.getcwd(), out, seconds)
            )
            for n in range(ranks)
        ]
        for process in processes:
            with mock.patch.dict(os.environ, DS_ACCELERATOR=device):  # read when it is imported
                process.start()
            stack.callback(process.kill)
        for process in processes:
            process.join(seconds)
        assert [process.exitcode for process in processes] == (exits or [0] * ranks)
        return [pickle.loads(path.read_bytes()) for path in sorted(out.iterdir())]


def _call(function, arguments, environment, index, directory, out, seconds):
    import torch

    faulthandler.dump_traceback_later(seconds - 10)  # shows where a rank hangs
    _become_a_rank(environment, index, directory)
    if environment["DS_ACCELERATOR"] == "cuda":
        from support import hooks

        hooks.share_the_gpu(None)
        torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", 0))
    else:
        torch.distributed.init_process_group("gloo")
    (out / str(index)).write_bytes(pickle.dumps(function(*arguments)))
    if environment["DS_ACCELERATOR"] == "cuda":  # NCCL may still be sending for this rank
        torch.distributed.barrier(torch.distributed.new_group(backend="gloo"))
    os._exit(0)
