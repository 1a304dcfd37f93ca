"""A small state for the direct writer, and what ranks do with it in tests of faults."""

import itertools
import os
import random
import signal
import threading
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from shardbench.system import host
from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import state
from shardbench.training.checkpointing.direct import store
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer

ROOT = Path("saves")
MEMORY = 1 << 17  # in chunks of 8 KiB


class Toy:
    """Each value follows from the step, so any mixture of two steps shows."""

    device, transient = torch.device("cpu"), False

    def __init__(self, step=0, sizes=(30_001, 1, 7_000)):
        self.tensors = {f"w{n}": torch.empty(size) for n, size in enumerate(sizes)}
        self.copy = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.go_to(step)

    def go_to(self, step):
        self.step = step
        for tensor in self.tensors.values():
            tensor.copy_(torch.arange(len(tensor)) + step / 256)

    def is_at(self, step):
        expected = Toy(step, map(len, self.tensors.values())).tensors.values()
        return self.step == step and all(map(torch.equal, self.tensors.values(), expected))

    def units(self):
        return (state.unsharded(*item)._replace(copy=self.copy) for item in self.tensors.items())

    def units_to_fill(self):
        yield list(self.units())

    def buffers(self):
        return {}

    def size(self):
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def header(self):
        return {"step": self.step}

    def restore(self, header):
        self.step = header["step"]


def save(*steps, keep=None, tag=None, root=ROOT):
    toy = Toy()
    saver = Checkpointer(toy, MEMORY, keep)
    for step in steps:
        saver.before_update()
        toy.go_to(step)
        saver.save(root, tag or f"step {step}", {})
    saver.close()


def load(root=ROOT, tag=None):
    """The step that was loaded, and why newer ones were not."""
    toy = Toy(255)
    loader = Checkpointer(toy, MEMORY)
    try:
        loaded = loader.load(root, tag)
    finally:
        loader.close()
    assert toy.is_at(toy.step)
    return toy.step, loaded.damaged


def default_memory_without_a_launchers_variables():
    del os.environ["LOCAL_WORLD_SIZE"], os.environ["LOCAL_SIZE"]
    with mock.patch.object(host, "memory", return_value=1 << 28):
        transfers = Checkpointer(Toy()).transfers
    transfers.reserve(1 << 30)
    return transfers.allocated_bytes


def die_at_call(number):
    """SIGKILL comes before the call with this number that changes the disk, or within it."""
    calls, lock = itertools.count(), threading.Lock()

    def patch(name):
        original = getattr(os, name)

        def call(*arguments, **keywords):
            with lock:
                if next(calls) == number:
                    if name == "pwritev":
                        original(arguments[0], [arguments[1][0][:4096]], arguments[2])
                    os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **keywords)

        setattr(os, name, call)

    for name in ("mkdir", "ftruncate", "pwritev", "fsync", "rename", "unlink", "rmdir"):
        patch(name)


def killed_saves(trials):
    """Each trial starts from what the one before left. Returns how each ended."""
    save(0)
    current, endings = 0, []
    for step in range(1, trials + 1):
        draw = random.Random(step)
        if (child := os.fork()) == 0:
            die_at_call(draw.randrange(80))
            save(step, keep=draw.choice([1, 2]), tag=draw.choice([None, "same"]))
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        found, damaged = load()
        assert not damaged
        assert found in ((current, step) if code == -signal.SIGKILL else (step,))
        endings.append("finished" if code == 0 else "new" if found == step else "old")
        current = found
    return endings


def save_with_a_fault_on_the_last_rank(fault):
    """Returns the error, and what then loads."""
    toy = Toy(1)
    saver = Checkpointer(toy, MEMORY)
    saver.save(ROOT, "good", {})
    saver.wait()
    toy.go_to(2)
    last = dist.get_rank() == dist.get_world_size() - 1
    effects = {"full": OSError(28, "No space left on device"), "writer dies": SystemExit(1)}
    if last and fault == "rank dies":
        die_at_call(2)
    broken = mock.patch(
        "os.pwritev", side_effect=effects.get(fault) if last else None, wraps=os.pwritev
    )
    try:
        with broken if fault in effects else mock.MagicMock():
            saver.save(ROOT, "bad", {"object": object() if last and fault == "object" else 0})
            saver.before_update()
            saver.wait()
    except CheckpointError as error:
        if fault != "rank dies":
            assert saver.load(ROOT).path == store.entries(ROOT)[0].path.absolute()
            assert toy.is_at(1)
            toy.go_to(3)
            saver.save(ROOT, "after", {})
            dist.destroy_process_group()
            saver.wait()
        return str(error)
