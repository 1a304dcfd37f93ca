"""Our own writer. See docs/checkpoints.md."""

from typing import Annotated

from shardbench.settings.common import Settings
from shardbench.settings.declaration import WRITER_JOBS, Job, setting
from shardbench.settings.values import Size, unset
from shardbench.specs import costs
from shardbench.specs.writers.interface import SourceWriterSpec


class DirectSettings(Settings):
    checkpoint_memory: Annotated[Size | None, unset("auto")] = setting(
        None,
        "bound on each rank's host buffers; auto shares a quarter of the node's memory, and "
        "is 512 MiB in a storage job",
        default_text="auto",
        jobs=WRITER_JOBS,
        is_size=True,
    )


class Direct(SourceWriterSpec[DirectSettings]):
    name = "direct"
    constructor = "shardbench.engines.construction:direct"
    settings = DirectSettings
    writes_files = True

    def why_unsupported(self, job: Job, settings: DirectSettings) -> str | None:
        return None

    def checkpoint_bytes(self, settings: DirectSettings) -> int:
        return costs.saved_state_bytes(settings)

    def host_bytes(self, settings: DirectSettings) -> float:
        own_share = self.checkpoint_bytes(settings) / settings.ranks
        return min(own_share, settings.checkpoint_memory or own_share)

    def storage_job_bytes(self, settings: DirectSettings) -> float:
        return self.host_bytes(settings)


SPEC = Direct()
