"""Keeps Python's garbage collector from stalling a step.

A full collection visits every object of torch, transformers and the compiler. That takes about
0.3 s, longer than a tuned step, and comes every few dozen steps.
"""

import gc

_FROZEN_BY_PYTHON = 2000  # 3.12 keeps a few hundred objects of its own there


class FrozenHeap:
    """Between `freeze` and `close`, the collector visits only objects that are newer."""

    def __init__(self) -> None:
        self._is_frozen = False
        # A program that manages the collector itself is left to it.
        self._is_ours = gc.isenabled() and gc.get_freeze_count() < _FROZEN_BY_PYTHON

    def freeze(self) -> None:
        if self._is_ours and not self._is_frozen:
            gc.collect()  # garbage that holds tensors would otherwise stay until the end
            gc.freeze()
            self._is_frozen = True

    def close(self) -> None:
        if self._is_frozen:
            gc.unfreeze()
