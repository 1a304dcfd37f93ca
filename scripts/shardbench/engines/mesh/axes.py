"""What each of the mesh's inner axes does to a model. settings/layout.py names them."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardbench.engines.protocol import Setup
from shardbench.models.network import Network
from shardbench.settings.common import Settings
from shardbench.training.contract import Call
from shardbench.training.parallel import layouts, tensor_parallel, trials
from shardbench.training.parallel.context_attention import ContextGroup
from shardbench.training.parallel.partition import Division


def _divide_tensors(network: Network, setup: Setup[Settings], group: Any) -> Division:
    settings, head = setup.settings, network.head
    example = Call((setup.example["input_ids"][:1, : trials.TOKENS],), {})
    trial = trials.TensorTrial(network, example, setup.device)
    table, logits = network.vocabulary() or (None, None)
    if settings.task == "qqp":
        logits = None
    vocabulary = tensor_parallel.plain_vocabulary(
        network, table, logits, dist.get_world_size(group)
    )
    # The head's loss takes each rank's own logits. A model's own loss gets the fused head.
    takes_own_logits = logits is not None and not network.makes_own_loss
    if vocabulary and logits and takes_own_logits and logits is not head.logits:
        vocabulary = vocabulary if trial.can_split_logits(logits) else None

    # A person's own code may not expect the split, and nobody has tested it as a family's plan is.
    is_tried = bool(settings.model.hf and settings.model.hf.function)
    division = tensor_parallel.divide(
        network,
        group,
        setup.device,
        vocabulary,
        trial,
        is_trusted=not is_tried,
        keeps_order=False,
        sequence_parallel=settings.tuned,
    )

    def apply() -> None:
        division.apply()
        if vocabulary and takes_own_logits:
            layer: Any = vocabulary.logits
            layer.gathers, head.loss.shard, head.is_stock = False, layer.shard, False

    return division._replace(apply=apply)


def divide_tokens(network: Network, setup: Setup[Settings], mesh: DeviceMesh) -> Division:
    """Context parallelism, whose groups lie within `shard`."""
    size, balancing = setup.settings.context_parallel, network.balancing
    division = layouts.by_context(network, mesh, setup.device, size, balancing)["context"]
    network.context = ContextGroup(division.group)
    return division


DIVIDERS: dict[str, Callable[[Network, Setup[Settings], Any], Division]] = {
    "tensor": _divide_tensors,
}
"""Each gets the model on the meta device and the axis' process group."""
