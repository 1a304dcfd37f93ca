"""A rank of a script job: runs the program as `python program.py` would, and ends it in time."""

from __future__ import annotations

import gc
import importlib.util
import io
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from . import notes, private_python
from .notes import Orders
from .steps import STEPS

_THREADS_SECONDS = 60


class _AfterImport:
    """Calls a function once the program has imported a module. To import it for the program would
    be too early: many set variables first, which torch reads only as it is imported."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._is_asking = name, then, False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: Any) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = execute_and_call
        return spec


class Watcher:
    def __init__(self, orders: Orders) -> None:
        self._orders, self._pid = orders, os.getpid()
        self._passes: Any = None
        self._profiler: Any = None
        self._peaks: dict[str, int | None] | None = None
        STEPS.on_step = self._on_step
        _AfterImport("torch", self._on_torch)
        _AfterImport("deepspeed.runtime.engine", self._on_deepspeed)
        _AfterImport("accelerate.optimizer", self._on_accelerate)

    def _on_torch(self, _torch: Any) -> None:
        from . import updates

        def begin() -> None:
            from .passes import Passes

            STEPS.set_up()
            updates.watch_torch(STEPS)
            self._passes = Passes(STEPS, self._orders.ranks)
            self._passes.search(True)

        updates.on_first_optimizer(begin)

    def _on_deepspeed(self, module: Any) -> None:
        from . import updates

        updates.watch_deepspeed(STEPS, module)

    def _on_accelerate(self, module: Any) -> None:
        from . import updates

        updates.watch_accelerate(STEPS, module)

    def _on_step(self, number: int) -> None:
        orders = self._orders
        if os.getpid() != self._pid:  # a process that the program has forked
            return
        if self._passes:
            self._passes.search(False)
        if orders.rank == 0 and number <= orders.steps:
            # For records/progress.py, and as a sign of life. The program may redirect `print`.
            os.write(1, f"step {number}/{orders.steps}\n".encode())
        if number == orders.warmup_steps:
            note = {"gpu": STEPS.device.uuid()}
            threading.Thread(target=orders.write, args=(notes.TIMING, note)).start()
        if number == orders.steps:
            self._peaks = STEPS.device.peaks()
            orders.write(notes.TIMED, {})
        if orders.profile_steps and number >= orders.steps:
            self._profile(number - orders.steps)

        # It is stopped an update late, so that a save or a log that follows the last step is whole.
        if number > orders.steps + orders.profile_steps:
            self.finish()
            while not orders.all_have_written(notes.RESULT):  # its end would break their links
                time.sleep(0.05)
            _finish_writing()
            _exit(0)

    def _profile(self, done: int) -> None:
        """Whatever goes wrong with the profiler costs its columns, and never the run."""
        try:
            from torch.profiler import profile, record_function

            if done == 0:
                os.environ.setdefault("KINETO_LOG_LEVEL", "6")
                self._profiler = profile()
                self._profiler.start()
            elif self._profiler:
                STEPS.device.wait()
                with record_function(notes.BOUNDARY):
                    pass
            if self._profiler and done > self._orders.profile_steps:
                from .private_torch import profiler_is_running

                if not profiler_is_running():  # reading it now would crash the process
                    raise RuntimeError("the script's own profiler has ended ours")
                self._profiler.stop()
                path = notes.trace_file(Path(self._orders.notes), self._orders.rank)
                self._profiler.export_chrome_trace(str(path))
        except Exception as error:
            self._profiler = None
            print(f"shardbench: no profile of these steps: {error}", file=sys.stderr)

    def finish(self) -> None:
        if os.getpid() != self._pid:
            return
        result = {
            "steps": STEPS.rows()[: self._orders.steps],
            "setup_seconds": STEPS.setup_seconds,
            "sharing": self._passes and self._passes.sharing,
            "peaks": self._peaks or STEPS.device.peaks(),
            "platform": STEPS.device.describe(),
        }
        self._orders.write(notes.RESULT, result)


def _finish_writing() -> None:
    """The program may have a save under way in a thread, and lines in the buffers of its files."""

    def flush() -> None:
        for candidate in gc.get_objects():
            if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(OSError, ValueError):  # it is closed, or its reader has gone
                    candidate.flush()

    # A thread that feeds the loop would wait for ever.
    limit = threading.Timer(_THREADS_SECONDS, _exit, [0])
    limit.daemon = True
    limit.start()
    flush()
    if threading.current_thread() is threading.main_thread():
        private_python.join_threads()
        flush()


def _exit(code: int) -> None:
    """An orderly exit would wait for ranks that wait for this one."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(code)


def _note_error(orders: Orders, error: Exception, program: str) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == program]
    place = Path(program).name + (f", line {lines[-1]}" if lines else "")
    # Its deepest line, and the message.
    text = "".join(
        [*traceback.format_list(frames[-1:]), *traceback.format_exception_only(type(error), error)]
    )
    note = {"place": place, "kind": type(error).__name__, "text": text, "time": time.time()}
    if isinstance(error, ModuleNotFoundError):
        note["module"] = error.name
    orders.write(notes.ERROR, dict(note))


def main() -> None:
    """The arguments are the orders as JSON, the program, and its own."""
    orders = Orders(rank=int(os.environ["RANK"]), **json.loads(sys.argv[1]))
    sys.argv = sys.argv[2:]
    program = sys.argv[0]
    # In place of our own folder, and of the working one that `python -c` adds.
    del sys.path[: 2 if sys.path[1] == "" else 1]
    sys.path.insert(0, str(Path(program).resolve().parent))
    watcher = Watcher(orders)
    # It stays `__main__` after its last line, so that a thread or `atexit` can pickle its classes.
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = program
    try:
        exec(compile(Path(program).read_bytes(), program, "exec", dont_inherit=True), vars(module))
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
    except Exception as error:
        _note_error(orders, error, program)
        traceback.print_exc()
        _exit(1)
    watcher.finish()
