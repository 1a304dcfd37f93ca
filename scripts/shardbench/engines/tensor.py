"""torch's tensor parallelism, split as in Megatron-LM. Embedding and head are replicated."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from shardbench.engines.protocol import Batch, Mark, Setup, Update
from shardbench.engines.updater import Updater, accumulate
from shardbench.models import factory


class TensorEngine:
    splits_batch = False

    def __init__(self, setup: Setup) -> None:
        settings, device, shape = setup.settings, setup.device, setup.settings.model
        dtype, ranks = factory.DTYPES[settings.precision], settings.ranks
        mesh = init_device_mesh(device.type, (ranks,))
        self._model = model = factory.outline(settings, device)
        for index, block in enumerate(model.blocks):
            factory.fill(settings, model, [f"blocks.{index}"], device, dtype)
            _deal(block.get_submodule("qkv"), [shape.hidden, shape.kv_width, shape.kv_width], ranks)
            _deal(block.get_submodule("mlp_in"), shape.mlp_width, ranks)
            plan = {
                "qkv": ColwiseParallel(),
                "attention_out": RowwiseParallel(),
                "mlp_in": ColwiseParallel(),
                "mlp_out": RowwiseParallel(),
            }
            parallelize_module(block, mesh, plan, src_data_rank=None)
        factory.fill(settings, model, ["embedding", "head"], device, dtype)
        copies = {p: 1 if _is_sharded(p) else ranks for p in model.parameters()}
        self._updater = Updater(setup, copies)

    def train_step(self, batches: Sequence[Batch], lr: float, mark: Mark) -> Update:
        return accumulate(self._model, self._updater, batches, lr, mark)

    def in_force(self) -> dict[str, object]:
        return self._updater.in_force() | {"precision": factory.precision_of(self._model)}


@torch.no_grad()
def _deal(layer: nn.Module, widths: int | list[int], ranks: int) -> None:
    """Reorders a layer that holds several matrices, so that each rank's slice has some of each."""
    for parameter in layer.parameters():
        shares = [matrix.chunk(ranks) for matrix in parameter.split(widths)]
        parameter.copy_(torch.cat([share[rank] for rank in range(ranks) for share in shares]))


def _is_sharded(parameter: torch.Tensor) -> bool:
    return isinstance(parameter, DTensor) and parameter.placements[0].is_shard()
