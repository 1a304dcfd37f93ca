"""The thread that runs a checkpointer's saves, and the waits for it.

Between saves it refers to no model, so a checkpointer that is dropped can be freed.
"""

import atexit
import ctypes
import queue
import sys
import threading
import time
from collections.abc import Callable

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import threads
from shardbench.training.checkpointing.direct.background_save import Save
from shardbench.training.checkpointing.direct.transfers import Transfers


class Worker:
    def __init__(self, transfers: Transfers, timeout: float) -> None:
        """A wait fails after `timeout` seconds in which nothing was written."""
        self.last: Save | None = None
        self.is_stopped = False
        self._transfers, self._timeout = transfers, timeout
        # Unlike a Queue, it can be used from the garbage collector.
        self._saves: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threads.start(self._serve, "checkpoint", transfers.device)
        atexit.register(self._wait_at_exit)

    def _serve(self) -> None:
        while run := self._saves.get():  # `stop` sends None
            run()
            del run
        self._transfers.close()
        if not (self.last and self.last.failure):  # which the exit has yet to report
            atexit.unregister(self._wait_at_exit)

    def start(self, save: Save, run: Callable[[], None]) -> None:
        """Returns once the caller may do anything but update."""
        self.last = save
        self._saves.put(run)
        try:
            self._await(save.caller_released)
        except BaseException:
            save.is_abandoned = True
            raise

    def before_update(self) -> None:
        """Returns once the last save no longer reads the engine's tensors."""
        if self.last:
            self._await(self.last.snapshot_taken)

    def wait(self) -> None:
        """Returns once the last save is durable, or raises why it is not, on every rank."""
        if save := self.last:
            self._await(save.ended)
            failure, save.failure = save.failure, None  # it is raised only once
            if failure:
                raise failure

    def _await(self, event: threading.Event) -> None:
        while not event.wait(min(1, self._timeout)):
            if not self._thread.is_alive() and not event.is_set():
                raise CheckpointError("the background writer has died")
            if time.monotonic() - self._transfers.last_progress > self._timeout:
                raise CheckpointError(
                    f"the checkpoint has made no progress for {self._timeout:g} s"
                )

    def stop(self) -> None:
        """The threads end and the buffers go, once a save that is under way has ended."""
        self.is_stopped = True
        self._saves.put(None)
        is_idle = self.last is None or self.last.ended.is_set()
        # The garbage collector may call this in one of the very threads that are to end.
        if is_idle and not threading.current_thread().name.startswith("checkpoint"):
            self._thread.join()

    def _wait_at_exit(self) -> None:
        try:
            self.wait()
        except CheckpointError as error:
            print(f"shardbench: the last checkpoint is lost: {error}", file=sys.stderr, flush=True)
            _fail_the_process()
        if self.is_stopped:
            self.stop()  # it may still be freeing its buffers


def _fail_the_process() -> None:
    """Makes the exit status 1, once Python has run its other exit handlers and flushed its files.

    An exit handler cannot set the status in Python, so the C library is told to call `_exit(1)`.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
