"""torch's FSDP2. Like ZeRO-3, it gathers each block for each pass and reduces each micro-batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from shardbench.engines.protocol import Batch, Mark, Setup, Update
from shardbench.engines.updater import Updater, accumulate
from shardbench.models import factory


class Fsdp2Engine:
    splits_batch = True

    def __init__(self, setup: Setup) -> None:
        settings, device = setup.settings, setup.device
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (settings.ranks,)),
            "mp_policy": MixedPrecisionPolicy(param_dtype=factory.DTYPES[settings.precision]),
        }
        if settings.offload_param == "cpu":
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        self._model = model = factory.outline(settings, device)
        for index, block in enumerate(model.blocks):  # no device ever holds the whole model
            factory.fill(settings, model, [f"blocks.{index}"], device, torch.float32)
            fully_shard(block, **options)
        factory.fill(settings, model, ["embedding", "head"], device, torch.float32)
        fully_shard(model, **options)
        self._updater = Updater(setup, dict.fromkeys(model.parameters(), 1))

    def train_step(self, batches: Sequence[Batch], lr: float, mark: Mark) -> Update:
        return accumulate(self._model, self._updater, batches, lr, mark)

    def in_force(self) -> dict[str, object]:
        group = fully_shard.state(self._model)._fsdp_param_group  # type: ignore[attr-defined]
        place = "cpu" if isinstance(group.offload_policy, CPUOffloadPolicy) else "none"
        return self._updater.in_force() | {
            "precision": factory.PRECISIONS[group.mp_policy.param_dtype],
            "offload_param": place,
            "offload_optimizer": place,
        }
