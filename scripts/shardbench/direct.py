"""The direct checkpoint writer, for your own training. See docs/checkpoints.md.

from shardbench.direct import Saver, attach
attach(engine)                     # with DeepSpeed
saver = Saver(model, optimizer)    # with plain torch, DDP or FSDP2
"""

from typing import Any

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing.deepspeed.attachment import (
    Attachment,
    NoAttachment,
    why_not_attach,
)
from shardbench.training.checkpointing.direct.checkpointer import memory_in_bytes
from shardbench.training.checkpointing.direct.saver import Saver

__all__ = ["CheckpointError", "Saver", "attach"]


def attach(
    engine: Any, *, keep: int | None = None, memory: int | str | None = None
) -> Attachment | NoAttachment:
    """From now on `engine.save_checkpoint` and `engine.load_checkpoint` use the direct writer.

    Call it on every rank. With `keep`, a folder keeps only its last `keep` checkpoints. `memory`
    bounds each rank's host buffers, in bytes or as text such as "8GiB".
    """
    if reason := why_not_attach(engine):
        return NoAttachment(engine, reason)
    return Attachment(engine, keep, memory_in_bytes(memory))
