"""The writers of torch's distributed checkpoint (DCP)."""

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.specs import costs
from shardbench.specs.writers.interface import SourceWriterSpec, WriterSpec


class _WritesDcp(WriterSpec[Settings]):
    settings = Settings
    writes_files = True

    def why_unsupported(self, job: Job, settings: Settings) -> str | None:
        return None

    def checkpoint_bytes(self, settings: Settings) -> int:
        return costs.saved_state_bytes(settings)

    def host_bytes(self, settings: Settings) -> float:
        return self.checkpoint_bytes(settings) / settings.ranks


class Dcp(_WritesDcp, SourceWriterSpec[Settings]):
    name = "dcp"
    constructor = "shardbench.engines.construction:dcp"

    def storage_job_bytes(self, settings: Settings) -> float:
        return 0  # it writes straight from the tensors


class AsyncDcp(Dcp):
    """It writes beside training, from a copy on the host."""

    name = "dcp_async"
    constructor = "shardbench.engines.construction:dcp_async"

    def storage_job_bytes(self, settings: Settings) -> float:
        return self.host_bytes(settings)


class Nvrx(_WritesDcp):
    """NVIDIA's asynchronous writer, of nvidia-resiliency-ext."""

    name = "nvrx"
    constructor = "shardbench.engines.construction:nvrx"
    has_second_process = True


DCP, DCP_ASYNC, NVRX = Dcp(), AsyncDcp(), Nvrx()
