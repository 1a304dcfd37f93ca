"""A toy engine: every rank holds the whole model, and they average their gradients."""

import torch
import torch.distributed as dist

from shardbench.engines.native.torch_engine import TorchEngine
from shardbench.engines.updater import Updater
from shardbench.models import factory
from shardbench.models.weights import Weights
from shardbench.training.tuning import fallbacks


class ReplicaEngine(TorchEngine):
    def __init__(self, setup):
        settings = setup.settings
        self.network = factory.build_on_meta(settings, setup.device)
        self.fallbacks = fallbacks.attach(self.network)
        weights = Weights(settings, self.network, setup.device)
        weights.fill(self.network, factory.DTYPES[settings.precision])
        weights.fill_buffers()
        copies = dict.fromkeys(self.network.parameters(), settings.ranks)
        self._updater = Updater.of(setup, copies, self.fallbacks)
        self._dtype = getattr(torch, settings.reduce_dtype)
        self.call_before_update(self._average_gradients)

    def _average_gradients(self):
        for parameter in self.network.parameters():
            total = parameter.grad.to(self._dtype)
            dist.all_reduce(total)
            parameter.grad.copy_(total / dist.get_world_size())

    def in_force(self):
        return self._updater.in_force() | {"reduce_dtype": str(self._dtype).removeprefix("torch.")}
