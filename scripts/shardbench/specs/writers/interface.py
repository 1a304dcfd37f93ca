"""All that planning and reporting ask of a checkpoint writer."""

from abc import abstractmethod
from typing import Generic, TypeVar

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.specs.registry import Spec

Own = TypeVar("Own", bound=Settings)


class WriterSpec(Spec, Generic[Own]):
    """`constructor` takes an `Engine` and the run's settings, and returns a `Writer` of
    writers/writer.py."""

    settings: type[Own]
    """`Settings`, or a subclass that declares the writer's own."""
    writes_files: bool
    """If not, its saves are timed, and never loaded."""
    has_second_process = False
    """If so, a rank's own memory is not all that a save takes, and its peak is not reported."""

    @abstractmethod
    def why_unsupported(self, job: Job, settings: Own) -> str | None:
        """Why no machine could run it. Such a cell is a fair question: a row, not an error."""

    @abstractmethod
    def checkpoint_bytes(self, settings: Own) -> int:
        """Of one save, by all ranks."""

    @abstractmethod
    def host_bytes(self, settings: Own) -> float:
        """A rank's copy of the state, if it keeps one."""


class SourceWriterSpec(WriterSpec[Own]):
    """A writer that asks an engine for nothing but its `source()`. A storage job can use it."""

    @abstractmethod
    def storage_job_bytes(self, settings: Own) -> float:
        """What it takes on a rank whose state is in host memory already."""
