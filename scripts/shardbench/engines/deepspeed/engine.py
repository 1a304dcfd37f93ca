"""The engine itself."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from shardbench.engines.deepspeed import config, operators, readback, tuning, workarounds
from shardbench.engines.protocol import Batch, Mark, Setup, Update
from shardbench.engines.updater import torch_optimizer
from shardbench.errors import RunError
from shardbench.models import factory
from shardbench.models.base import Model

_TAG = "state"


class DeepSpeedEngine:
    splits_batch = True

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        if settings.precision == "fp16" and not get_accelerator().is_fp16_supported():
            raise RunError("unsupported", "DeepSpeed refuses fp16 on this CPU. Use bf16 or a GPU")
        workarounds.install()
        operators.load(setup)
        deepspeed.init_distributed(torch.distributed.get_backend())
        keys = config.flat_config(setup)
        model = _model(setup, config.nest(keys))
        self._engine, *_ = deepspeed.initialize(
            model=model,
            model_parameters=list(model.parameters()),
            optimizer=None
            if config.uses_deepspeed_adam(setup)
            else torch_optimizer(model.parameters(), settings),
            config=config.nest(keys),
        )
        if tuning.applies(settings):
            tuning.adjust(self._engine)
        config.check_users_keys(settings, readback.configuration(self._engine))

    def train_step(self, batches: Sequence[Batch], lr: float, mark: Mark) -> Update:
        engine = self._engine
        for group in engine.optimizer.param_groups:
            group["lr"] = lr
        skipped_before = engine.skipped_steps
        losses = []
        for batch in batches:
            loss = engine(*batch)
            mark("forward")
            engine.backward(loss)
            mark("backward")
            engine.step()  # updates only after the last micro-batch
            mark("optimizer")
            losses.append(loss.detach())
        return Update(
            loss=torch.stack(losses).mean(),
            lr=engine.basic_optimizer.param_groups[0]["lr"],
            skipped=engine.skipped_steps > skipped_before,
        )

    def in_force(self) -> dict[str, object]:
        return readback.columns(self._engine)

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), _TAG)

    def load(self, folder: Path) -> None:
        loaded, _ = self._engine.load_checkpoint(str(folder), _TAG)
        if loaded is None:  # DeepSpeed only warns
            raise RunError("failed", f"DeepSpeed found no checkpoint in {folder}")

    def state(self) -> Iterator[tuple[str, object]]:
        return readback.state(self._engine)


def _model(setup: Setup, ds_config: dict[str, object]) -> Model:
    """At stage 3 each layer is sharded as it is made, so no device ever holds the whole model."""
    settings, device = setup.settings, setup.device
    if settings.zero_stage == 3:
        flat = factory.layout(settings.model) if tuning.applies(settings) else None
        with deepspeed.zero.Init(
            config_dict_or_path=ds_config, dtype=factory.DTYPES[settings.precision]
        ):
            model = factory.build(settings.model, flat)
    else:
        with device:
            model = factory.build(settings.model)
    factory.prepare(model, settings, device)
    for name, parameter in model.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0), torch.no_grad():
            parameter.copy_(factory.initial_weight(settings, model, name, device))
    return model
