"""The script job: starts a person's own program under `watch/`, and collects what that has seen."""

import contextlib
import json
import os
import shlex
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from shardbench.records import parquet, summary, traces, watched
from shardbench.records.layout import RunFolder
from shardbench.runs.program import Program
from shardbench.runs.run import Run
from shardbench.settings.common import Settings
from shardbench.system import energy_meter, packages
from shardbench.system.errors import InputError, RunError, Status
from shardbench.system.files import PACKAGE, expanded
from shardbench.watch import notes

_MODULE = "shardbench_watch"
_START = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {_MODULE}.main import main; main()"
_SOFTWARE = ("python_version", "torch_version", "deepspeed_version", "transformers_version")
_LAST_LINES, _LAST_BYTES, _LONGEST_LINE = 6, 1 << 13, 300


# Before and after the ranks, in the run's launcher.


def prepare(folder: RunFolder, run: Run) -> None:
    """The watcher is copied among the run's files, which a script's own container must see."""
    assert run.program
    folder.write_note("columns", "0-software", dict.fromkeys(_SOFTWARE))  # not the launcher's
    try:
        now = Program.read(run.program.path, run.settings.arguments)
    except (OSError, InputError) as error:
        raise RunError("failed", f"cannot read the script: {error}") from None
    if now != run.program:
        raise RunError("failed", "the script has changed since the run was planned. Start it again")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE / "watch", folder.notes / _MODULE, ignore=ignored, dirs_exist_ok=True)


def collect(folder: RunFolder, run: Run) -> None:
    """Writes the table of steps, and notes the columns."""
    settings, ranks = run.settings, _by_rank(folder, notes.RESULT)
    if len(ranks) < settings.ranks:
        raise RunError("failed", "the script left Python unseen, as by os._exit or exec")
    platform = watched.platform_of(ranks)
    folder.write_note("columns", "platform", platform)
    steps = watched.steps_of(ranks, settings)
    table = parquet.from_rows("steps", [row | {"run_id": run.id} for row in steps])
    parquet.write(folder.table("steps"), table)
    if settings.device == "cuda" and platform.get("device") == "cpu":
        raise RunError("failed", "device should be cuda, but the script trained on the CPU")

    columns = platform | watched.speeds(ranks, steps, settings)
    gpus = _by_rank(folder, "gpu")
    if len(gpus) == settings.ranks:
        columns |= energy_meter.columns([energy_meter.GpuState(*own["state"]) for own in gpus])
        columns["driver_version"] = gpus[0]["driver"]
    if settings.profile_steps:
        columns |= _profile(folder, settings, platform.get("device") == "cuda")
    columns |= summary.shares_of_the_step({"device": settings.device} | columns)
    folder.write_note("columns", "speeds", columns)


def _by_rank(folder: RunFolder, kind: str) -> list[dict[str, Any]]:
    return sorted(folder.read_notes(kind), key=lambda note: note["rank"])


def _profile(folder: RunFolder, settings: Settings, on_gpu: bool) -> dict[str, float]:
    steps = []
    try:
        for rank in range(settings.ranks):
            source = notes.trace_file(folder.notes, rank)
            if not source.exists():
                raise ValueError("the script ended first, or its profiler failed")
            events = traces.with_steps_marked(traces.read(source, keep_as=folder.trace(rank)))
            own = traces.parts_of_steps(events, on_gpu, offloads_optimizer=False)
            if len(own) != settings.profile_steps:
                raise ValueError("the profiler recorded none of the device's work")
            steps += own
    except ValueError as error:
        print(f"shardbench: no profile of these steps: {error}", flush=True)
        return {}
    columns = {name: fmean(parts[name] for parts in steps) for name in traces.PARTS}
    return columns | {"profiled_step_seconds": sum(columns.values())}


# On each node.


def _interpreter(settings: Settings) -> list[str]:
    first, *rest = shlex.split(settings.python) if settings.python else [sys.executable]
    return [str(expanded(first).absolute()) if os.sep in first else first, *rest]


def command(folder: RunFolder, run: Run) -> list[str]:
    assert run.program
    settings, place = run.settings, str(folder.notes.absolute())
    orders = {name: getattr(settings, name) for name in notes.Orders.of_settings()}
    words = ["-c", _START, place, json.dumps(orders | {"notes": place}), str(run.program.path)]
    return [*_interpreter(settings), *words, *shlex.split(settings.arguments)]


def environment(run: Run, node: int, shared: Mapping[str, str]) -> dict[str, str]:
    """With the rest of torchrun's variables. Lightning starts ranks of its own without them."""
    settings = run.settings
    variables = dict(shared) | {
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(settings.nodes),
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": str(settings.ranks),
        "TORCHELASTIC_RUN_ID": run.id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    if (handling := "TORCH_NCCL_ASYNC_ERROR_HANDLING") not in os.environ:
        variables.setdefault(handling, "1")
    if settings.python:  # its environment's programs, in place of ours
        beside = os.path.dirname(_interpreter(settings)[0])
        variables["PATH"] = os.pathsep.join(filter(None, [beside, *os.get_exec_path()]))
    return variables


def note_packages(folder: RunFolder, run: Run) -> None:
    """A script without an interpreter of its own has this process's."""
    if not run.settings.python:
        folder.write_note("columns", "packages", {"packages": " ".join(packages.installed())})


def why_it_cannot_start(run: Run, variables: Mapping[str, str]) -> str | None:
    program = _interpreter(run.settings)[0]
    if shutil.which(program, path=variables["PATH"]):
        return None
    return f"python: {program} is no program on this node"


@contextlib.contextmanager
def metering(folder: RunFolder, ranks: Sequence[int]) -> Iterator[None]:
    """Reads these ranks' GPUs during their timed steps. The script's Python may lack NVML."""
    ended = threading.Event()

    def note_of(kind: str, rank: int) -> dict[str, Any] | None:
        path = folder.notes / f"{kind}-{rank}.json"
        while not path.exists():
            if ended.wait(0.05) and not path.exists():
                return None
        return dict(json.loads(path.read_bytes()))

    def meter(rank: int) -> None:
        timing = note_of(notes.TIMING, rank)
        if not timing or not timing["gpu"]:
            return
        own = energy_meter.EnergyMeter(energy_meter.handle_of(timing["gpu"]))
        own.start()
        # A script that ends before `steps` has done other things since its last one.
        is_whole = note_of(notes.TIMED, rank)
        state = own.stop()
        note = {"rank": rank, "driver": energy_meter.driver_version()}
        folder.write_note("gpu", str(rank), note | {"state": state if is_whole else ()})

    threads = [threading.Thread(target=meter, args=(rank,), daemon=True) for rank in ranks]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        for thread in threads:
            thread.join()


def is_finished(folder: RunFolder, run: Run) -> bool:
    """Whether every rank has been stopped, or has come to the script's end without an error."""
    return len(list(folder.notes.glob(f"{notes.RESULT}-*.json"))) == run.settings.ranks


def explain(folder: RunFolder, codes: Mapping[int, int | None], log_start: int) -> None:
    """Writes a fault for each rank whose script has raised an error or chosen to fail."""
    errors = {note["rank"]: note for note in folder.read_notes(notes.ERROR)}
    for rank, code in codes.items():
        status: Status = "failed"
        if error := errors.get(rank):
            cause, text = f"{error['place']}: {error['kind']} on rank {rank}", error["text"]
            if module := error.get("module"):
                cause += f": {module} is not installed"
            elif error["kind"] == "MemoryError" or notes.OUT_OF_MEMORY.search(text):
                status = "out_of_memory"
        elif code and code > 0:
            cause, text = f"the script exited with code {code}", _log_since(folder, log_start)
        else:
            continue
        lines = [line.strip()[:_LONGEST_LINE] for line in text.splitlines() if line.strip()]
        if lines:
            cause += summary.LAST_LINES + " | ".join(lines[-_LAST_LINES:])
        # One that exits by itself has not lost a peer, so it comes before the errors of others.
        folder.write_fault(rank, status, cause, sudden=not error, when=(error or {}).get("time"))


def _log_since(folder: RunFolder, start: int) -> str:
    with contextlib.suppress(OSError), folder.log.open("rb") as log:
        log.seek(max(start, folder.log.stat().st_size - _LAST_BYTES))
        return log.read().decode(errors="replace")
    return ""
