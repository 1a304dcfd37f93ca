"""NVIDIA's asynchronous writer, of nvidia-resiliency-ext. It writes DCP's format."""

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.specs import costs
from shardbench.specs.writers.interface import WriterSpec


class Nvrx(WriterSpec[Settings]):
    name = "nvrx"
    constructor = "shardbench.engines.writers:nvrx"
    settings = Settings
    writes_files = True
    has_second_process = True

    def why_unsupported(self, job: Job, settings: Settings) -> str | None:
        return None

    def checkpoint_bytes(self, settings: Settings) -> int:
        return costs.saved_state_bytes(settings)

    def host_bytes(self, settings: Settings) -> float:
        return self.checkpoint_bytes(settings) / settings.ranks


SPEC = Nvrx()
