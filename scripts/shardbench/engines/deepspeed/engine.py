"""DeepSpeed as an engine of the benchmark, stock or with our tuning."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from shardbench.engines.deepspeed import auto_ep, auto_tp, config, operators, readback, ulysses
from shardbench.engines.protocol import HeldTensors, Setup
from shardbench.engines.updater import torch_optimizer
from shardbench.models import factory
from shardbench.models.network import Network
from shardbench.models.weights import Weights
from shardbench.specs.engines.deepspeed import (
    GPU_METHODS,
    QUANTISING_NEEDS,
    DeepSpeedSettings,
)
from shardbench.system.errors import RunError
from shardbench.training.checkpointing.deepspeed.source import DeepSpeedSource
from shardbench.training.checkpointing.state import Source
from shardbench.training.contract import records
from shardbench.training.internals import deepspeed_workarounds as workarounds
from shardbench.training.internals import private_deepspeed, private_transformers
from shardbench.training.optim import zero_muon
from shardbench.training.step import Arguments, Mark, Step, Update
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.zero.initialize import initialize as tuned_initialize


class DeepSpeedEngine:
    def __init__(self, setup: Setup[DeepSpeedSettings]) -> None:
        settings = setup.settings
        if settings.precision == "fp16" and not get_accelerator().is_fp16_supported():
            raise RunError("unsupported", "DeepSpeed refuses fp16 on this CPU. Use bf16 or a GPU")
        if settings.offload_method in GPU_METHODS and setup.device.type == "cpu":
            raise RunError("unsupported", f"{settings.offload_method} needs a GPU")
        if settings.quantises and setup.device.type == "cpu":
            raise RunError("unsupported", QUANTISING_NEEDS)
        workarounds.install()
        operators.load(setup)
        deepspeed.init_distributed(torch.distributed.get_backend())

        keys, self._micro_batches = config.flat_config(setup), settings.micro_batches
        self.network = model = _build_model(setup, config.nest(keys))
        weights = Weights(settings, model, setup.device)
        for parameter in model.parameters():  # zero.Init may have sharded them
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0), torch.no_grad():
                parameter.copy_(weights.starting_value(parameter))
        weights.fill_buffers()
        self.fallbacks = fallbacks.attach(model)

        if settings.tensor_parallel > 1:  # DeepSpeed reads the plan from the outermost module
            private_transformers.copy_tensor_plan(model.body, model)
        if settings.expert_parallel > 1:
            keys |= auto_ep.show_the_experts(model)
        mpu = ulysses.split_tokens(model, setup) if settings.context_parallel > 1 else None

        initialize = deepspeed.initialize
        if settings.tuned:
            initialize = partial(tuned_initialize, **factory.switches(settings, setup.device))
        optimizer: Any = None  # DeepSpeed then makes the one that its configuration names
        if not config.uses_deepspeed_adam(setup):
            if settings.expert_parallel > 1:
                optimizer = partial(auto_ep.optimizer, settings)
            else:
                optimizer = torch_optimizer(model, settings)
        self.inner, *_ = initialize(
            model=model,
            model_parameters=[p for p in model.parameters() if p.requires_grad],
            optimizer=optimizer,
            mpu=mpu,
            config=config.nest(keys),
        )
        if not settings.tuned:
            zero_muon.follow(self.inner)
        if settings.has_split_dropout:
            auto_tp.split_the_dropout(self.inner)
        config.check_users_keys(settings, readback.configuration(self.inner))

    def train_step(self, step: Step, lr: float, mark: Mark) -> Update:
        engine = self.inner
        for group in engine.optimizer.param_groups:
            group["lr"] = lr
        skipped_before = engine.skipped_steps
        scale = private_deepspeed.loss_scale(engine)
        losses = []
        # DeepSpeed takes the mean over the micro-batches of all ranks.
        weight = self._micro_batches / step.labelled_tokens
        for batch in step.micro_batches:
            loss = engine(**batch) * weight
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
            loss_scale=scale,
        )

    def evaluate(self, micro_batches: Sequence[Arguments]) -> Tensor:
        return torch.cat([self.inner(**batch) for batch in micro_batches])

    def held_tensors(self) -> HeldTensors:
        return readback.held_tensors(self.inner)

    def in_force(self) -> dict[str, object]:
        return readback.columns(self.inner)

    def findings(self, folder: Path) -> dict[str, object]:
        return {}

    def source(self) -> Source:
        # A run builds its frozen weights again, from the model's files or from the seed.
        return DeepSpeedSource(self.inner, with_frozen=False)

    def call_before_update(self, function: Callable[[], None]) -> None:
        private_deepspeed.call_before_update(self.inner, function)

    def state(self) -> Iterator[tuple[str, object]]:
        return readback.state(self.inner)


def _build_model(setup: Setup[DeepSpeedSettings], ds_config: dict[str, object]) -> Network:
    """At stage 3 each layer is sharded as it is made, so no device ever holds the whole model."""
    settings, device = setup.settings, setup.device
    if settings.is_built_sharded:
        if settings.model.hf:  # what transformers imports on first use fails inside zero.Init
            with torch.device("meta"):
                factory.build(settings.model)
        with deepspeed.zero.Init(
            config_dict_or_path=ds_config, dtype=factory.DTYPES[settings.precision]
        ):
            model = factory.build(settings.model, settings.task)
    else:
        with device:
            model = factory.build(settings.model, settings.task)
    factory.prepare(model, settings, device, setup.packs_records, not settings.tuned)
    if model.records and settings.zero_stage == 3:
        # Ranks call their parts unequally often, so each such layer must be gathered as a whole.
        kinds = {type(layer) for layer in records.recurrent_layers(model.blocks)}
        deepspeed.utils.set_z3_leaf_modules(model, list(kinds))
    return model
