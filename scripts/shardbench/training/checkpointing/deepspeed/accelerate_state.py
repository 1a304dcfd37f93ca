"""Makes Accelerate's `save_state` atomic for an attached engine.

By itself it deletes old checkpoints first, and then writes the engine, the scheduler and the
random state one after the other, in place. It has no hook around that, so its method is wrapped.
"""

import contextlib
import functools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardbench.system import disk
from shardbench.system.files import local_path
from shardbench.system.patching import replaced
from shardbench.training.checkpointing.direct import store
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer

_NUMBERED = re.compile(r"checkpoint_(\d+)")


@functools.cache
def protect(writer_of: Callable[[Any], Checkpointer | None]) -> None:
    """An Accelerator saves as before if its engine has no checkpointer."""
    from accelerate import Accelerator

    stock = Accelerator.save_state

    @functools.wraps(stock)
    def save_state(self: Any, output_dir: Any = None, *arguments: Any, **keywords: Any) -> Any:
        writer = writer_of(getattr(self.deepspeed_engine_wrapped, "engine", None))
        if writer is None:
            return stock(self, output_dir, *arguments, **keywords)
        project = self.project_configuration
        return _save(lambda f: stock(self, f, *arguments, **keywords), project, output_dir, writer)

    Accelerator.save_state = save_state


def _save(stock: Callable[[str], Any], project: Any, output_dir: Any, writer: Checkpointer) -> Path:
    """Has `stock` save in a folder that then becomes the one that was asked for."""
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
            stock(staged)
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
                older = {}
                for folder in target.parent.iterdir():
                    if (number := _NUMBERED.fullmatch(folder.name)) and folder != target:
                        older[int(number[1])] = folder
                for index in sorted(older, reverse=True)[max(0, project.total_limit - 1) :]:
                    shutil.rmtree(older[index])

        writer.peers.run_on_first(publish)
    return target
