"""Cuts what a program does into steps.

A step lasts from the end of one update to the end of the next, so no time falls between steps,
whatever else the program does. Its numbers are read once the device has long passed them.
"""

from __future__ import annotations

import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .device import Device, Stamp, to_host


class Batch(NamedTuple):
    """What a model was given in one pass."""

    model: int
    ids: Any
    """Held until the step ends, so that no other tensor gets their address."""
    tokens: Any
    """None if padding cannot be told from tokens."""
    checksum: Any


@dataclass
class _Step:
    start: Stamp | None = None
    end: Stamp | None = None
    skipped: Any = False
    batches: list[Batch] = field(default_factory=list)
    stated: list[tuple[str, Any]] = field(default_factory=list)

    def read(self) -> dict[str, Any]:
        assert self.start
        assert self.end
        row = {"seconds": self.end.since(self.start), "skipped": bool(self.skipped)}
        stated: dict[str, list[float]] = {}
        for name, value in self.stated:
            stated.setdefault(name, []).append(float(value))

        # A second model that is trained on the first one's ids adds no tokens. What one with other
        # ids adds is anyone's guess.
        own = [batch for batch in self.batches if batch.model == self.batches[0].model]
        addresses = {batch.ids.data_ptr() for batch in own}
        is_known = all(
            batch.tokens is not None and batch.ids.data_ptr() in addresses for batch in self.batches
        )
        tokens = sum(int(batch.tokens) for batch in own) if is_known else None
        checksum = sum(float(batch.checksum) for batch in own)
        return {**row, "tokens": tokens, "checksum": checksum, "stated": stated}


def is_self_check() -> bool:
    """On versions that they have not been tested with, our libraries first train a toy."""
    versions = sys.modules.get("shardbench.training.versions")
    return bool(getattr(versions, "is_checking", bool)())


class Steps:
    def __init__(self) -> None:
        self.device = Device()
        self.count = 0
        self.updates = 0
        """By any optimizer, whether or not they ended a step."""
        self.on_step: Callable[[int], None] = lambda _: None
        self.setup_seconds = 0.0
        """From `set_up` to the first pass. Engines shard, try the model out and compile there."""
        self._set_up_at: float | None = None
        self._has_worked = False
        """Whether a pass has begun since the last step ended."""
        self._work = 0
        self._open = _Step(start=self.device.now())
        self._unread: deque[_Step] = deque()
        self._rows: list[dict[str, Any]] = []
        self._leader: int | None = None
        self._leading: Callable[[], object] = lambda: None
        self._followers: dict[int, tuple[int, int]] = {}
        """Every other optimizer, with the counts of steps and of work at its last update."""
        self._is_stated = False
        self._comes_first: dict[str, bool] = {}

    def set_up(self) -> None:
        """The program has made its first optimizer."""
        self._set_up_at = time.perf_counter()

    def work(self) -> None:
        """A forward pass with gradients, or a backward pass, begins."""
        if is_self_check():
            return
        if not self._work and not self.count:
            self._open.start = now = self.device.now()
            self.setup_seconds = now.host - (self._set_up_at or now.host)
        self._has_worked = True
        self._work += 1

    def trained_on(self, batch: Batch) -> None:
        self._open.batches.append(batch)

    def updated(self, optimizer: object, skipped: Any = False) -> None:
        """Only one optimizer's updates end steps: the first, unless another updates more often."""
        self.updates += 1
        if not self._work or is_self_check():  # libraries update to try an optimizer out
            return
        key = id(optimizer)
        # A program that unfreezes layers makes a new optimizer, and drops the old one.
        if self._leader not in (None, key) and self._leading() is not None:
            count, work = self._followers.get(key, (-1, 0))
            self._followers[key] = self.count, self._work
            if count != self.count or work == self._work:
                return
        self._followers.pop(key, None)
        self._leader, self._leading = key, weakref.ref(optimizer)
        self.passed_over(optimizer, skipped)

    def passed_over(self, optimizer: object, skipped: Any) -> None:
        """The time for an update has come and gone, whether or not `optimizer.step` was called."""
        # With no pass in between, as for each of ZeRO-3's sub-groups, it is still the same update.
        is_new = self._has_worked and not is_self_check()
        if is_new and not self._is_stated and id(optimizer) not in self._followers:
            self._open.skipped = skipped
            self._end_step()

    def state(
        self, *, tokens: Any = None, loss: Any = None, flops: Any = None, step: bool = False
    ) -> None:
        """Tells the benchmark what it cannot see. Each value is a number or a tensor of one."""
        for name, value in (("tokens", tokens), ("loss", loss), ("flops", flops)):
            if value is None:
                continue
            self.device.notice(value)
            # A line at the top of the loop speaks of the step to come, and one after the update of
            # the step that has just ended. The first call shows which it is.
            is_first = self._comes_first.setdefault(name, not (self.count or self._has_worked))
            is_late = self._unread and not (is_first or self._has_worked)
            if step and self._is_stated:
                is_late = False
            (self._unread[-1] if is_late else self._open).stated.append((name, to_host(value)))
        if step:
            if not self._is_stated:
                self._start_again()
            self._is_stated = True
            self._end_step()

    def _start_again(self) -> None:
        """What seemed to be steps so far was the beginning of the first."""
        for step in reversed(self._unread):
            self._open.start = step.start
            self._open.batches[:0] = step.batches
            self._open.stated[:0] = step.stated
        self.count, self._leader = 0, None
        self._unread.clear()
        self._rows.clear()
        self._followers.clear()

    def _end_step(self) -> None:
        self._open.end = now = self.device.now()
        self._unread.append(self._open)
        self._open, self._has_worked = _Step(start=now), False
        self.count += 1
        # Values may be stated after a step's end, so the next one's must have passed.
        while len(self._unread) > 1 and (later := self._unread[1].end) and later.has_passed():
            self._rows.append(self._unread.popleft().read())
        self.on_step(self.count)

    def rows(self) -> list[dict[str, Any]]:
        self.device.wait()
        return [*self._rows, *(step.read() for step in self._unread)]


STEPS = Steps()
