"""Where things lie under results/."""

import json
import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, ValidationError

from shardbench.data import cache
from shardbench.data.corpus import Corpus
from shardbench.data.sampling import Samples
from shardbench.records import migration
from shardbench.runs.run import Run
from shardbench.runs.variants import with_micro_batch, with_steps
from shardbench.settings.common import Settings
from shardbench.specs.cluster import Cluster
from shardbench.system.errors import InputError, Status
from shardbench.system.files import digest_value, write_text

RESULTS = Path("results")
PLAN_FILE = "plan.json"
STAMP_PREFIX = ".built-"
TOKENISED = "Tokenised"
"""How the log of the rule `tokenize` begins if it succeeded."""
_LOCATIONS_FILE = ".locations.json"
_MOST_IDS_SHOWN = 5


def tokens_file(results: Path, key: str) -> Path:
    return results / "cache" / f"{key}.tokens"


def why_no_tokens(results: Path, run: Run) -> str | None:
    """The last line of the log of the rule `tokenize`, if that failed for the run's data."""
    for corpus in run.corpora:
        with suppress(OSError):
            log = tokens_file(results, corpus.key).with_suffix(".log").read_text(encoding="utf-8")
            if log.strip() and not log.startswith(TOKENISED):
                return log.strip().splitlines()[-1]
    return None


def report_folder(results: Path, name: str) -> Path:
    return results / "reports" / name


def verdict_log(results: Path, name: str) -> Path:
    """It has the failures' whole messages, so it lies outside the report, which is public."""
    return results / "logs" / f"{name}.log"


def origin_file(results: Path, name: str) -> Path:
    """It has the path of the report's experiment file, which is not public either."""
    return results / "logs" / f"{name}.origin"


def some_ids(run_ids: Sequence[str]) -> str:
    """The first few, for a message."""
    shown = ", ".join(run_ids[:_MOST_IDS_SHOWN])
    if len(run_ids) > _MOST_IDS_SHOWN:
        shown += ", ..."
    return shown


class _PlanFile(BaseModel):
    studies: dict[str, list[str]]
    figures: dict[str, dict[str, Any]] = {}
    appearance: dict[str, Any] = {}
    cluster: Cluster = Cluster()
    skipped: dict[str, str] = {}


def read_plan(report: Path) -> dict[str, Any]:
    """`studies` with their run ids, the sections that a report needs, and `skipped` runs."""
    path = report / PLAN_FILE
    try:
        return dict(_PlanFile.model_validate_json(path.read_bytes()))
    except (FileNotFoundError, ValidationError):
        raise InputError(
            f"{path} is damaged or missing. `shardbench run <experiment>` writes it again, and "
            "keeps the finished runs"
        ) from None


def _describe_process(pid: int) -> dict[str, object]:
    """The command tells a process from a later one that was given the same pid."""
    process = psutil.Process(pid)
    ended = process.status() == psutil.STATUS_ZOMBIE
    return {
        "host": socket.gethostname(),
        "pid": pid,
        "command": None if ended else process.cmdline(),
    }


@dataclass(frozen=True)
class RunFolder:
    """results/runs/<run_id>/. The run is finished if and only if `record` exists."""

    path: Path

    @classmethod
    def of(cls, results: Path, run_id: str) -> "RunFolder":
        return cls(results / "runs" / run_id)

    @property
    def run_id(self) -> str:
        is_set_aside = self.path.parent.name == "attempts"
        return self.path.parents[1].name if is_set_aside else self.path.name

    @property
    def results(self) -> Path:
        return self.path.parent.parent

    @property
    def settings(self) -> Path:
        return self.path / "settings.json"

    @property
    def record(self) -> Path:
        return self.table("runs")

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def model(self) -> Path:
        """What `save_model` keeps."""
        return self.path / "model"

    def trace(self, rank: int) -> Path:
        """What `profile_steps` leaves."""
        return self.path / f"trace-rank{rank}.json.gz"

    def nccl_log(self, rank: int) -> Path:
        return self.path / f"nccl-rank{rank}.txt"

    @property
    def notes(self) -> Path:
        """Messages between the run's processes, removed when it ends."""
        return self.path / "notes"

    @property
    def starts(self) -> Path:
        """Counts the starts of an attempt that has not ended."""
        return self.path / "starts.txt"

    @property
    def micro_batch(self) -> Path:
        """The size that `micro_batch: max` has come down to. It lasts as long as the saves."""
        return self.path / "micro-batch.txt"

    def restart_folder(self, settings: Settings) -> Path:
        """A train job's saves. They outlive an interrupted job."""
        return self.scratch(settings.checkpoint_dir, "restart")

    def table(self, name: str) -> Path:
        return self.path / ("run.parquet" if name == "runs" else f"{name}.parquet")

    def read_run(self) -> Run:
        try:
            stored = json.loads(self.settings.read_bytes())
            return Run.model_validate(migration.settings_file(stored))
        except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            raise InputError(
                f"{self.settings} is damaged or missing. `shardbench run` writes it again"
            ) from None

    def settings_as_tried(self, run: Run) -> Settings:
        """The run's settings, at the size that `micro_batch: max` has come down to."""
        if not (run.settings.largest_micro_batch and self.micro_batch.exists()):
            return run.settings
        return with_micro_batch(run.settings, int(self.micro_batch.read_text()))

    def settings_in_steps(self, run: Run) -> Settings:
        """The same, with `epochs` turned into steps. That needs the run's tokens in the cache."""
        settings, corpus = self.settings_as_tried(run), run.corpus
        if corpus is None or not settings.epochs:
            return settings
        return with_steps(settings, run.job, self.samples(settings, corpus).per_epoch)

    def samples(self, settings: Settings, corpus: Corpus) -> Samples:
        """The launcher and the ranks all get them here, so that they count the same ones."""
        path = tokens_file(self.results, corpus.key)
        one_per_sample = settings.batching == "padded" or bool(self.why_not_packed())
        return cache.samples(
            corpus, path, settings.task, settings.seq_len, settings.seed, one_per_sample
        )

    def why_not_packed(self) -> str | None:
        """The ranks try the model as they start, and note if it cannot keep records apart."""
        return next((note["reason"] for note in self.read_notes("unpacked")), None)

    def write_run(self, run: Run) -> None:
        text = run.model_dump_json(indent=2) + "\n"
        if not self.settings.exists() or self.settings.read_bytes() != text.encode():
            write_text(self.settings, text)

    def write_note(self, kind: str, name: str, note: Mapping[str, object]) -> None:
        write_text(self.notes / f"{kind}-{name}.json", json.dumps(note))

    def read_notes(self, kind: str) -> list[dict[str, Any]]:
        return [json.loads(path.read_bytes()) for path in sorted(self.notes.glob(f"{kind}-*.json"))]

    def reported_columns(self, rank: int | None = None) -> dict[str, Any]:
        """What the ranks have added to the row with `Rank.report`, or one of a rehearsal's has."""
        columns: dict[str, Any] = {}
        for note in self.read_notes("columns" if rank is None else f"columns-{rank}"):
            columns |= note
        return columns

    def note_launcher(self) -> None:
        self.write_note("launcher", "process", _describe_process(os.getpid()))

    def launcher_is_alive(self) -> bool:
        """Whether its launcher is alive on this host."""
        with suppress(OSError, psutil.Error):
            for note in self.read_notes("launcher"):
                if note == _describe_process(note["pid"]):
                    return True
        return False

    def write_fault(
        self,
        rank: int,
        status: Status,
        reason: str,
        sudden: bool = False,
        when: float | None = None,
    ) -> None:
        """Notes why a rank ended. `sudden` means that it had no chance to say so itself."""
        fault = {"status": status, "reason": reason, "sudden": sudden, "time": when or time.time()}
        self.write_note("fault", str(rank), fault | {"rank": rank})

    def scratch(self, setting: str, purpose: str) -> Path:
        """This run's own folder under `checkpoint_dir` or `nvme_dir`, as this node expands it.

        The name follows from the run's absolute path. So two working folders can share such a
        directory, and the next attempt removes what a killed one left. results/ remembers where it
        has been, so that after a move a folder with a former name is found and renamed.
        """
        base = Path(os.path.expanduser(os.path.expandvars(setting))).absolute()
        results, run = self.results.resolve(), self.path.resolve()

        def folder_of(path: Path) -> Path:
            return base / f"shardbench-{purpose}-{digest_value(str(path))}"

        locations = []  # of results/runs/, the latest first
        with suppress(OSError, ValueError, TypeError):
            locations = list(map(Path, json.loads((results / _LOCATIONS_FILE).read_bytes())))
        former = [location for location in locations if location != run.parent]
        if locations[:1] != [run.parent]:
            with suppress(OSError):
                text = json.dumps([run.parent, *former], default=str)
                write_text(results / _LOCATIONS_FILE, text)

        for location in former:
            with suppress(OSError):  # there is no such folder, or another rank has renamed it
                # If the run is still there, this is a copy, which owns only what was copied too.
                if not (location / run.name).exists() or base.resolve().is_relative_to(results):
                    folder_of(location / run.name).rename(folder_of(run))
        return folder_of(run)
