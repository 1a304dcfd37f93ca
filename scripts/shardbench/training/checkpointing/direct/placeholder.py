"""The optimizer.pt that our Trainer leaves beside a checkpoint of the direct writer.

Without that file, transformers' own Trainer would resume with a new optimizer in silence.
"""

from pathlib import Path

import torch

_NAME = "optimizer.pt"
_NOTE = "Resume with shardbench.trainer.Trainer"


def write(folder: Path) -> None:
    torch.save({"note": _NOTE}, folder / _NAME)


def is_in(folder: Path) -> bool:
    file = folder / _NAME
    return file.exists() and file.stat().st_size < 4096 and _NOTE.encode() in file.read_bytes()
