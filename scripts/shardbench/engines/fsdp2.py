"""torch's FSDP2. Like ZeRO-3, it gathers each block for each pass and reduces each micro-batch."""

from typing import Any

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from shardbench.engines.protocol import Setup
from shardbench.engines.torch_engine import TorchEngine
from shardbench.engines.updater import Updater
from shardbench.models import factory
from shardbench.models.weights import Weights


class Fsdp2Engine(TorchEngine):
    splits_batch = True

    def __init__(self, setup: Setup) -> None:
        settings, device = setup.settings, setup.device
        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (settings.ranks,)),
            "mp_policy": MixedPrecisionPolicy(param_dtype=factory.DTYPES[settings.precision]),
        }
        if settings.offload_param == "cpu":
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        # Tuned, the shards have the precision that they are used in, as ZeRO-3's do.
        dtype = factory.DTYPES[settings.precision if settings.tuned else "fp32"]
        self.network = model = factory.outline(settings, device, factory.is_flat(settings))
        weights = Weights(settings, model, device)
        for part in (*model.blocks, model):  # no device ever holds the whole model
            weights.fill(part, dtype)
            if part is model:
                weights.fill_buffers()
            fully_shard(part, **options)
        self._updater = Updater(setup, dict.fromkeys(model.parameters(), 1))

    def in_force(self) -> dict[str, object]:
        group = fully_shard.state(self.network)._fsdp_param_group  # type: ignore[attr-defined]
        place = "cpu" if isinstance(group.offload_policy, CPUOffloadPolicy) else "none"
        return self._updater.in_force() | {
            "precision": factory.PRECISIONS[group.mp_policy.param_dtype],
            "offload_param": place,
            "offload_optimizer": place,
        }
