"""DeepSpeed's own checkpoint writers."""

import threading
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from shardbench.engines.protocol import Setup
from shardbench.specs.engines.deepspeed import DeepSpeedSettings
from shardbench.specs.writers import WRITERS
from shardbench.specs.writers.stock import BufferedSettings, StockSettings, StockWriterSpec
from shardbench.system.errors import CheckpointError, RunError
from shardbench.training.checkpointing import randomness, restoring
from shardbench.training.checkpointing.deepspeed.source import DeepSpeedSource
from shardbench.training.checkpointing.state import WEIGHT, tensors_of
from shardbench.training.internals import deepspeed_workarounds as workarounds
from shardbench.training.internals import private_deepspeed, private_torch, private_zero_state
from shardbench.writers.writer import Writer

_TAG = "state"
_UNIVERSAL_TAG = "universal"


def spec_of(setup: Setup[DeepSpeedSettings]) -> StockWriterSpec | None:
    """None unless the engine will save with one of DeepSpeed's writers."""
    spec = WRITERS[setup.settings.writer]
    return spec if setup.saves and isinstance(spec, StockWriterSpec) else None


def keys(setup: Setup[DeepSpeedSettings]) -> dict[str, Any]:
    """The writer's part of the engine's configuration, with dotted keys."""
    spec, settings = spec_of(setup), setup.settings
    if spec is None:
        return {}
    assert isinstance(settings, BufferedSettings)
    found: dict[str, Any] = {"checkpoint.checkpoint_serialization": settings.checkpoint_zip}
    if spec.deepspeed_type:
        found["checkpoint.writer"] = {
            "type": spec.deepspeed_type,
            "decoupled": spec.has_second_process,
            "io_buffer_size": settings.writer_buffer,
            "io_buffer_double": settings.double_buffer,
            "data_parallel": "replica",
        }
    if spec.uses_gds:
        found["aio.use_gds"] = True
    return found


def _save_whole_tensors(save: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """Saves one file as FastPersist's patch of torch does: the writer copies each tensor straight
    into its buffer. Without that, torch and the writer each make a copy of their own first."""

    def write(file: Any, storage: torch.UntypedStorage, element_size: int) -> None:
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        # torch's old format has the number of elements, as 64 bits, before each storage.
        length = torch.tensor([len(data) // element_size], device=storage.device)
        private_deepspeed.write_tensor(file, length)
        private_deepspeed.write_tensor(file, data)

    with private_torch.storages_saved_by(write):
        save(*arguments, **options)


class StockWriter(Writer):
    def __init__(self, engine: Any, settings: StockSettings) -> None:
        self._engine, self._settings = engine, settings
        self._committed = threading.Event()  # clear while a background save is under way
        self._committed.set()
        self.background = engine.checkpoint_engine.is_decoupled()
        if not isinstance(engine.checkpoint_engine, TorchCheckpointEngine):
            workarounds.one_writer_for_shared_state(engine)
        assert isinstance(settings, BufferedSettings)
        if settings.patched_save:
            private_deepspeed.replace(engine.checkpoint_engine, "save", _save_whole_tensors)
        if self.background:
            private_deepspeed.wrap_decoupled_commit(engine, self._timed_commit)

    def _timed_commit(self, commit: Callable[[], None]) -> None:
        """DeepSpeed calls it before each update, and waits there for the whole write."""
        if not self._committed.is_set():
            with self.blocking():
                commit()
            self._committed.set()

    def save(self, folder: Path, extra: dict[str, Any]) -> None:
        states: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(states, randomness.capture(torch.device(self._engine.device)))
        self._engine.save_checkpoint(
            str(folder),
            _TAG,
            {"extra": extra, "random": states},
            exclude_frozen_parameters=bool(self._settings.lora_rank),
        )
        if self.background:
            self._committed.clear()

    def wait_as_an_update_would(self) -> None:
        if self.background:
            private_deepspeed.commit_decoupled(self._engine)

    def wait(self) -> None:
        self._committed.wait()

    def convert(self, folder: Path) -> bool:
        from deepspeed.checkpoint import ds_to_universal

        if self._settings.zero_stage == 0:
            return False
        if dist.get_rank() == 0:
            ds_to_universal.main(
                Namespace(
                    input_folder=str(folder / _TAG),
                    output_folder=str(folder / _UNIVERSAL_TAG),
                    num_extract_workers=1,
                    num_merge_workers=1,
                    keep_temp_folder=False,
                    strict=True,
                    inject_missing_state=True,
                )
            )
        private_deepspeed.expect_universal_checkpoint(self._engine)
        return True

    def load(self, folder: Path) -> dict[str, Any]:
        engine, settings = self._engine, self._settings
        # Load with torch's checkpoint engine: DeepSpeed's others refuse what they have written.
        for_saving = engine.checkpoint_engine
        engine.checkpoint_engine = TorchCheckpointEngine()
        try:
            if settings.uses_nvme and settings.repair_resume:
                loaded, client = _load_for_nvme(engine, folder)
            else:
                tag = _UNIVERSAL_TAG if engine.load_universal_checkpoint() else _TAG
                loaded, client = engine.load_checkpoint(
                    str(folder), tag, load_module_strict=not settings.lora_rank
                )
        finally:
            engine.checkpoint_engine = for_saving
        if loaded is None:  # DeepSpeed only warns
            raise RunError("failed", f"DeepSpeed found no checkpoint in {folder}")
        if settings.repair_resume:
            workarounds.replay_cpu_adam(engine.basic_optimizer)
        randomness.restore(client["random"], dist.get_rank(), torch.device(engine.device))
        extra: dict[str, Any] = client["extra"]
        return extra

    def in_force(self) -> dict[str, object]:
        engine = self._engine.checkpoint_engine
        if isinstance(engine, TorchCheckpointEngine):
            zipped = engine.zipfile_serialization
            return {"writer": "torch", "checkpoint_zip": zipped, "writer_io": "buffered"}
        if self.background:
            return {"writer": "decoupled", "writer_io": "buffered"}
        name = private_deepspeed.file_writer_name(engine)
        found = {"writer": name, "checkpoint_zip": engine.serialization_enabled}
        if name == "mock":
            return found | {"writer_io": None}
        if name == "python":
            return found | {"writer_io": "buffered"}
        size, is_double = private_deepspeed.file_writer_buffer(engine)
        return found | {"writer_io": "direct", "writer_buffer": size, "double_buffer": is_double}

    def close(self) -> None:
        if self.background:
            self._engine.checkpoint_engine.cleanup()


@torch.no_grad()
def _load_for_nvme(engine: Any, folder: Path) -> tuple[str | None, Any]:
    """Takes the place of `load_checkpoint` for an engine that swaps to NVMe.

    With the optimizer there, that only copies swap files that a new engine does not know of, so
    Adam starts afresh without a word. With the parameters there, it fails. The files hold all that
    is needed, so we let it restore its counters and fill the ZeRO state ourselves.
    """
    zero, rank = engine.optimizer, dist.get_rank()
    loaded, client, by_rank = private_deepspeed.load_all_but_zero_state(engine, folder, _TAG)
    saved = by_rank[rank]
    for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
        setattr(zero, name, saved[name])
    optimizer = saved["optimizer_state_dict"]
    for group, settings in zip(zero.optimizer.param_groups, optimizer["param_groups"], strict=True):
        group.update(settings, params=group["params"])

    subgroups = {master: index for index, master in enumerate(zero.fp32_partitioned_groups_flat)}
    swap_folders = sorted((folder / _TAG / "offloaded_tensors").glob("rank*"))
    for units in DeepSpeedSource(engine).units_to_fill():
        for unit in units:
            index = subgroups[unit.master]
            state = {WEIGHT: saved["fp32_flat_groups"][index]} | optimizer["state"].get(index, {})
            tensors = {k: v for k, v in state.items() if isinstance(v, torch.Tensor) and v.dim()}
            scalars = {key: value for key, value in state.items() if key not in tensors}
            restoring.set_state(unit, dict.fromkeys(tensors, "float32"), scalars)
            for kind, target in tensors_of(unit).items():
                if not private_zero_state.is_on_nvme(zero, index):
                    target.copy_(tensors[kind])
                    continue
                name = f"{unit.master.ds_id}.tensor.swp"  # type: ignore[attr-defined]
                path = swap_folders[rank] / (name if kind == WEIGHT else f"{kind}-{name}")
                buffer = target.detach().view(torch.uint8).numpy().data
                with path.open("rb") as file:
                    if file.readinto(buffer) != len(buffer):
                        raise CheckpointError(f"{path} is too short")
    return loaded, client
