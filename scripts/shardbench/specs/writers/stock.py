"""DeepSpeed's own writers."""

from dataclasses import KW_ONLY, dataclass

from shardbench.settings.declaration import SAVING_JOBS, Job, setting
from shardbench.settings.values import Size, Switch
from shardbench.specs import costs
from shardbench.specs.engines import deepspeed
from shardbench.specs.engines.deepspeed import DeepSpeedSettings
from shardbench.specs.writers.interface import WriterSpec


class StockSettings(DeepSpeedSettings):
    checkpoint_zip: Switch = setting(True, "`torch.save`'s zip format", jobs=SAVING_JOBS)
    repair_resume: Switch = setting(
        True,
        "[work around faults in DeepSpeed's loading](checkpoints.md#the-resume-job)",
        jobs=SAVING_JOBS,
        column_before="resume_ranks_per_node",
    )


class BufferedSettings(StockSettings):
    writer_buffer: Size = setting(
        2**26, "the size of the pinned host buffer", jobs=SAVING_JOBS, is_size=True
    )
    double_buffer: Switch = setting(
        True, "fill one half of that buffer while the other is written", jobs=SAVING_JOBS
    )
    patched_save: Switch = setting(
        False,
        "`torch.save` [passes whole tensors](checkpoints.md#writers), as its authors' patch "
        "does; needs `checkpoint_zip: false`",
        jobs=SAVING_JOBS,
    )


@dataclass
class StockWriterSpec(WriterSpec[StockSettings]):
    name: str
    _: KW_ONLY
    deepspeed_type: str | None
    """The value of DeepSpeed's key `checkpoint.writer.type`. None leaves that section out."""
    uses_aio: bool = False
    uses_gds: bool = False
    writes_files: bool = True
    has_second_process: bool = False

    constructor = "shardbench.engines.construction:stock"

    def __post_init__(self) -> None:
        self.settings = BufferedSettings if self.uses_aio else StockSettings

    def why_unsupported(self, job: Job, settings: StockSettings) -> str | None:
        if settings.engine != deepspeed.SPEC.name:
            return (
                f"the writer {self.name} needs the engine deepspeed, not {settings.engine}. "
                "Use direct or dcp"
            )
        if self.uses_gds and settings.device == "cpu":
            return f"{self.name} needs a GPU"
        assert isinstance(settings, BufferedSettings)
        if settings.patched_save and settings.checkpoint_zip:
            return "patched_save needs checkpoint_zip: false"
        if job == "resume" and not self.writes_files:
            return f"{self.name} writes nothing to resume from"
        converts = settings.resume_ranks_per_node and settings.zero_stage > 0
        if converts and (settings.uses_nvme or not settings.optimizer_spec.is_adam):
            return (
                "DeepSpeed changes the number of ranks only with adamw and without NVMe. Use direct"
            )
        return None

    def checkpoint_bytes(self, settings: StockSettings) -> int:
        """Below stage 3 it saves the module's weights too, unless those are the fp32 ones."""
        total = costs.fp32_state_bytes(settings)
        has_no_master = settings.zero_stage == 0 and settings.precision == "fp32"
        if settings.zero_stage < 3 and not has_no_master:
            total += costs.trained_parameters(settings) * costs.weight_bytes(settings)
        return total

    def host_bytes(self, settings: StockSettings) -> float:
        return 0


# DeepSpeed's default, `torch.save`.
TORCH = StockWriterSpec("torch", deepspeed_type=None)
# It serialises the state, and writes nothing.
MOCK = StockWriterSpec("mock", deepspeed_type="mock", writes_files=False)
# Through Python's buffered files.
PYTHON = StockWriterSpec("python", deepspeed_type="python")
# FastPersist: direct I/O from a pinned buffer, or through GPUDirect Storage.
FAST = StockWriterSpec("fast", deepspeed_type="fast", uses_aio=True)
GDS = StockWriterSpec("gds", deepspeed_type="fast", uses_aio=True, uses_gds=True)
DECOUPLED = StockWriterSpec("decoupled", deepspeed_type="python", has_second_process=True)
