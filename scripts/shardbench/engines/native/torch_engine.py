"""What torch's engines share."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from shardbench.engines.native.torch_source import TorchSource
from shardbench.engines.protocol import Batch, HeldTensors
from shardbench.engines.updater import Updater
from shardbench.training.checkpointing.state import Source, reshard
from shardbench.training.optim.master import local
from shardbench.training.step import Mark, Update


class TorchEngine:
    """A base class, whose step runs one micro-batch after another.

    A subclass sets `network`, `fallbacks` and `_updater`, and adds `in_force`.
    """

    network: nn.Module
    _updater: Updater

    def train_step(self, batches: Sequence[Batch], lr: float, mark: Mark) -> Update:
        losses = []
        for batch in batches:
            loss = self.network(*batch)
            mark("forward")
            self._updater.optimizer.scale(loss / len(batches)).backward()
            mark("backward")
            losses.append(loss.detach())
        update = self._updater.step(torch.stack(losses).mean(), lr)
        mark("optimizer")
        return update

    def evaluate(self, batches: Sequence[Batch]) -> Tensor:
        scores = torch.cat([self.network(*batch) for batch in batches])
        reshard(self.network)
        return scores

    def held_tensors(self) -> HeldTensors:
        return self._updater.held_tensors()

    def _whole_model(self) -> nn.Module:
        """The module that names the parameters in a checkpoint."""
        return self.network

    def findings(self, folder: Path) -> dict[str, object]:
        return {}

    def source(self) -> Source:
        return TorchSource(self._whole_model(), self._updater.optimizer, cuts={})

    def call_before_update(self, function: Callable[[], None]) -> None:
        self._updater.before_update.append(function)

    def state(self) -> Iterator[tuple[str, object]]:
        held = self.held_tensors()
        yield "the loss scale", self._updater.optimizer.loss_scale.state
        for kind, tensors in (("weights", held.model), ("optimizer state", held.optimizer)):
            for index, tensor in enumerate(tensors):
                yield f"{kind} {index}", local(tensor)
