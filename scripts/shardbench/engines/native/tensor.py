"""torch's tensor parallelism, split as in Megatron-LM: the blocks' matrices and the vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from shardbench.engines.native.torch_engine import TorchEngine
from shardbench.engines.native.torch_source import TorchSource
from shardbench.engines.protocol import Batch, Setup
from shardbench.engines.updater import Updater
from shardbench.models import cross_entropy, factory
from shardbench.models.network import Network
from shardbench.models.parallel_plan import NoPlanError, TensorPlan
from shardbench.models.weights import Weights
from shardbench.settings.common import Settings
from shardbench.system.errors import RunError
from shardbench.training.checkpointing.cuts import Cut
from shardbench.training.checkpointing.state import Source
from shardbench.training.step import Mark, Update
from shardbench.training.tuning import fallbacks

_SPLIT_LAYERS = {
    "qkv": ColwiseParallel(),
    "attention_out": RowwiseParallel(),
    "mlp_in": ColwiseParallel(),
    "mlp_out": RowwiseParallel(),
}


class TensorEngine(TorchEngine):
    def __init__(self, setup: Setup[Settings]) -> None:
        settings, device, shape = setup.settings, setup.device, setup.settings.model
        dtype, ranks = factory.DTYPES[settings.precision], settings.ranks
        self.network = model = factory.build_on_meta(settings, device)
        try:
            plan = model.tensor_plan(shape) if ranks > 1 else {}
        except NoPlanError as error:
            raise RunError("unsupported", f"the engine tensor {error}") from None
        mesh = init_device_mesh(device.type, (ranks,))
        self.fallbacks = fallbacks.attach(model)
        weights = Weights(settings, model, device)
        for block in model.blocks:
            weights.fill(block, dtype)
            for layer in block.children():
                if layer in plan and plan[layer].widths:
                    _interleave_rows(layer, Cut(0, ranks, plan[layer].widths))
            # Every rank has made the same weights, so none has to send them.
            parallelize_module(block, mesh, _SPLIT_LAYERS, src_data_rank=None)
        weights.fill(model, dtype)
        if ranks > 1 and shape.vocab >= ranks**2:  # so that no rank's share is empty
            _split_vocabulary(model, mesh, head_too=settings.task != "qqp")
        copies = {parameter: _copies(parameter, ranks) for parameter in model.parameters()}
        self._updater = Updater.of(setup, copies, self.fallbacks)
        self._cuts = _cuts(model, plan, ranks) if ranks > 1 else {}

    def source(self) -> Source:
        return TorchSource(self.network, self._updater.optimizer, self._cuts)

    def train_step(self, batches: Sequence[Batch], lr: float, mark: Mark) -> Update:
        with loss_parallel():
            return super().train_step(batches, lr, mark)

    def in_force(self) -> dict[str, object]:
        return self._updater.in_force() | {"precision": factory.precision_of(self.network)}


def _split_vocabulary(model: Network, mesh: DeviceMesh, head_too: bool) -> None:
    head, table = model.head, model.get_submodule("embedding.tokens")
    tied = head.logits.weight is table.weight
    parallelize_module(table, mesh, RowwiseParallel(input_layouts=Replicate()), src_data_rank=None)
    # The lookup's gradient comes whole, and must be sharded like the table.
    table.get_parameter("weight").register_hook(lambda grad: grad.redistribute(mesh, [Shard(0)]))
    if not head_too:
        return
    parallelize_module(
        head.logits, mesh, ColwiseParallel(use_local_output=False), src_data_rank=None
    )
    if tied:
        head.logits.weight = table.weight
    head.loss = _sharded_loss
    head.scores = lambda logits, *targets: cross_entropy.scores(_whole(logits), *targets)


def _sharded_loss(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    if weights is None:
        return _whole(cross_entropy.plain(logits, targets))
    return (_whole(cross_entropy.per_token(logits, targets)) * weights.flatten()).mean()


def _whole(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.full_tensor()


@torch.no_grad()
def _interleave_rows(layer: nn.Module, cut: Cut) -> None:
    """Reorders a layer that fuses several matrices, so that each rank's shard has some of each.

    On two ranks, the rows Q K V become Q0 K0 V0 Q1 K1 V1.
    """
    for parameter in layer.parameters():
        parameter.copy_(torch.cat([cut.take(parameter, rank) for rank in range(cut.parts)]))


def _cuts(model: nn.Module, plan: TensorPlan, ranks: int) -> dict[str, Cut]:
    cuts = {}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) and isinstance(parameter.placements[0], Shard):
            layer = model.get_submodule(name.rpartition(".")[0])
            widths = plan[layer].widths if layer in plan else ()
            cuts[name] = Cut(parameter.placements[0].dim, ranks, widths)
    return cuts


def _copies(parameter: Tensor, ranks: int) -> int:
    """How many ranks hold the same values."""
    is_sharded = isinstance(parameter, DTensor) and parameter.placements[0].is_shard()
    return 1 if is_sharded else ranks
