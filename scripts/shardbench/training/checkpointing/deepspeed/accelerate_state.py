"""Makes Accelerate's `save_state` atomic for an attached engine.

By itself it deletes old checkpoints first, and then writes the engine, the scheduler and the
random state one after the other, in place. It has no hook around that, so its method is wrapped.
"""

import contextlib
import functools
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardbench.system import disk
from shardbench.system.files import local_path
from shardbench.system.patching import replaced
from shardbench.training.checkpointing.direct import store
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer

_NUMBERED = re.compile(r"checkpoint_(\d+)")

WriterOf = Callable[[Any], Checkpointer | None]
"""An engine's checkpointer, if it is attached."""


def protect(writer_of: WriterOf) -> None:
    """An Accelerator without an attached engine saves as before."""
    if "accelerate" in sys.modules:
        _wrap(writer_of)


@functools.cache
def _wrap(writer_of: WriterOf) -> None:
    from accelerate import Accelerator

    stock = Accelerator.save_state

    @functools.wraps(stock)
    def save_state(self: Any, output_dir: Any = None, *arguments: Any, **keywords: Any) -> Any:
        writer = writer_of(getattr(self.deepspeed_engine_wrapped, "engine", None))
        if writer is None:
            return stock(self, output_dir, *arguments, **keywords)
        with _staging(self.project_configuration, output_dir, writer) as (staged, target):
            stock(self, staged, *arguments, **keywords)
        return target

    Accelerator.save_state = save_state


@contextlib.contextmanager
def _staging(project: Any, output_dir: Any, writer: Checkpointer) -> Iterator[tuple[str, Path]]:
    """Yields the folder to save in, and the one that it becomes."""
    is_numbered = project.automatic_checkpoint_naming
    if is_numbered:
        target = local_path(project.project_dir) / "checkpoints" / f"checkpoint_{project.iteration}"
        if any(writer.peers.gather(target.exists())):
            raise ValueError(f"{target} already exists. Set the project's `iteration` past it")
        partial = target.parent.with_name(".checkpoint.part")  # Accelerate would load a sibling
    else:
        target = local_path(output_dir)
        place = Path(os.path.realpath(target))
        partial = place.with_name(f".{place.name}.part")

    with contextlib.ExitStack() as stack:  # only rank 0 puts anything on it
        filling = disk.filling(target, partial)
        staged = writer.peers.run_on_first(lambda: str(stack.enter_context(filling)))
        with replaced(project, "automatic_checkpoint_naming", False):
            yield staged, target
        writer.wait()
        writer.peers.gather(None)  # each rank has written its random state

        def publish() -> None:
            for entry in store.entries(Path(staged)):
                store.renumber(entry, after=target)
            stack.close()
            if len(store.entries(target)) > 1:
                with store.staging(target):
                    store.Store(keep=None).rotate(target)  # the earlier save of each engine
            if is_numbered and project.total_limit is not None:
                _keep_the_last(target, project.total_limit)

        writer.peers.run_on_first(publish)


def _keep_the_last(newest: Path, count: int) -> None:
    older = {}
    for folder in newest.parent.iterdir():
        if (number := _NUMBERED.fullmatch(folder.name)) and folder != newest:
            older[int(number[1])] = folder
    for index in sorted(older, reverse=True)[max(0, count - 1) :]:
        shutil.rmtree(older[index])
