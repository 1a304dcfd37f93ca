"""Cuts a model into the stages of a pipeline."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardbench.training.checkpointing.state import persistent_buffers
from shardbench.training.contract import Call, SplitError, SplitModel
from shardbench.training.contract.chain import Chain
from shardbench.training.parallel import collectives


class PipelineStage(nn.Module):
    """Consecutive layers of the split model. Its parameters are all that the rank holds of it."""

    def __init__(
        self,
        split: SplitModel,
        chain: Chain,
        blocks: Sequence[range],
        number: int,
        dtype: torch.dtype,
    ) -> None:
        """`blocks` are those of every stage, and `dtype` is that of what passes between them."""
        super().__init__()
        self._chain, self.dtype, self.number, self.count = chain, dtype, number, len(blocks)
        split.shell.skips_hooks = True

        # The entry is layer 0, and goes with the first blocks. The head goes with the last.
        bounds = [0, *(own.stop + 1 for own in blocks[:-1]), len(split.layers)]
        stages = [nn.ModuleList(chain.layers[start:stop]) for start, stop in pairwise(bounds)]
        self._numbers, self.layers = range(*bounds[number : number + 2]), stages[number]
        self.blocks = [split.shell.blocks[index] for index in blocks[number]]
        self.is_last = number == len(stages) - 1

        self.at_both_ends: set[nn.Parameter] = set()
        """Tied weights, of which the first and the last stage each hold a copy."""
        self.unused = nn.ParameterList()
        """Such as a vision tower's. The first stage holds them, so that a save does."""
        held = [set(stage.parameters()) for stage in stages]
        for name, parameter in split.model.named_parameters():
            holders = [index for index, own in enumerate(held) if parameter in own]
            if holders == [0, len(stages) - 1]:
                self.at_both_ends.add(parameter)
            elif len(holders) > 1:
                raise SplitError(name, "it is shared between stages of the pipeline")
            elif not holders and number == 0:
                self.unused.append(parameter)

        # A buffer belongs to the stage that may update it, or else to the first.
        owners: dict[int, int] = {}
        for layer in reversed(range(len(split.layers))):
            owners |= {id(buffer.tensor): layer for buffer in chain.buffers(layer)}
        self.buffer_names = []
        for name, buffer in persistent_buffers(split.model).items():
            if owners.get(id(buffer), 0) in self._numbers:
                self.buffer_names.append(name)

        self.micro_batch: Call
        """The one that the next call is for."""
        self.message_size = 0
        """Stages exchange vectors of one size, so that micro-batches may differ in shape."""
        self.results: list[Tensor] = []

    def hidden_size(self, micro_batch: Call) -> int:
        return self._chain.prepare(micro_batch).size

    def forward(self, hidden: Tensor) -> Tensor:
        _, arguments, shape = self._chain.prepare(self.micro_batch)
        assert shape is not None
        if self.number:
            hidden = hidden[: shape.numel()].view(shape)
        for number, layer in zip(self._numbers, self.layers, strict=True):
            hidden = layer(hidden, *arguments[number])
        if not self.is_last:
            return collectives.padded(hidden.to(self.dtype).flatten(), self.message_size, 0)
        self.results.append(hidden.detach())
        return hidden.sum()  # an output must keep its shape, also when it is scores


def own_stages(
    split: SplitModel, chain: Chain, blocks: Sequence[range], mesh: DeviceMesh, dtype: torch.dtype
) -> list[PipelineStage]:
    """With two on each rank, a pass goes round the ranks twice."""
    numbers = range(mesh.get_local_rank("stage"), len(blocks), mesh["stage"].size())
    return [PipelineStage(split, chain, blocks, number, dtype) for number in numbers]
