"""Builds one stage of one rank: cut from the model, divided by the inner axes, then sharded."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardbench.engines.mesh.axes import DIVIDERS
from shardbench.engines.mesh.pipeline import PipelineStage
from shardbench.engines.protocol import Setup
from shardbench.engines.updater import torch_optimizer
from shardbench.models import factory
from shardbench.models.weights import Weights
from shardbench.settings.common import Settings
from shardbench.specs.engines import ENGINES
from shardbench.training.checkpointing import pretrained
from shardbench.training.checkpointing.state import Cut, part_name
from shardbench.training.optim.master import MasterOptimizer
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.fsdp import sharding
from shardbench.training.tuning.fsdp.units import FsdpScheduler
from shardbench.training.tuning.fsdp.weight import Ranks
from shardbench.training.tuning.model import Parts


class Placement(NamedTuple):
    """What a rank's parameter is of the whole model."""

    name: str
    """In a checkpoint."""
    start: int
    """The index of its first element in the tensor of that name."""
    copy: tuple[int, int]
    """This rank's index among those that hold the same values, and their count."""
    summed_over: list[str]
    """The axes whose ranks each compute a part of its gradient, and `ends` for a tied table."""


class Part:
    def __init__(
        self,
        setup: Setup[Settings],
        blocks: list[range],
        number: int,
        mesh: DeviceMesh,
        run_fallbacks: fallbacks.Fallbacks,
    ) -> None:
        """`blocks` are those of every stage, and `number` is this one's."""
        self._setup, self.mesh = setup, mesh
        settings, device = setup.settings, setup.device
        is_sharded = ENGINES[settings.engine].splits_batch
        compile_blocks = not (settings.tuned and is_sharded)
        self.network = network = factory.build_on_meta(
            settings, device, setup.packs_records, compile_blocks, run_fallbacks
        )
        weights = Weights(settings, network, device)  # not kept, as it may hold a whole model
        weights.fill_buffers()
        names = {parameter: name for name, parameter in network.named_parameters()}
        self.pretrained = pretrained.describe(network, names.values())

        self.root: nn.Module = network
        """What this rank runs."""
        own_blocks, at_both_ends = list(network.blocks), set()
        if len(blocks) > 1:
            self.root = stage = PipelineStage(network, blocks, number, setup)
            own_blocks, at_both_ends = stage.blocks, stage.at_both_ends
            fallbacks.attach(stage, run_fallbacks)

        self.cuts: dict[str, Cut] = {}
        """Of the whole model, by name."""
        divisions = {}
        for axis, divide in DIVIDERS.items():
            if mesh[axis].size() > 1:
                divisions[axis] = divide(network, setup, mesh.get_group(axis))
                for parameter, cut in divisions[axis].cuts.items():
                    weights.cuts[parameter] = partial(cut.take, index=mesh.get_local_rank(axis))
                    parameter.data = weights.cuts[parameter](parameter.data)
                    self.cuts[names[parameter]] = cut

        # Sharding replaces the parameters, which keep their paths.
        originals = dict(self.root.named_parameters())
        self.optimizer: MasterOptimizer | None = None
        self.scheduler: FsdpScheduler | None = None
        if is_sharded:
            self._shard(own_blocks, weights)
        else:
            weights.fill(self.root, factory.DTYPES[settings.precision])

        self.placements: dict[nn.Parameter, Placement] = {}
        for path, parameter in self.root.named_parameters():
            original, start, summed_over = originals[path], 0, []
            name, copied_over = names[original], ["replica"]
            if original is not parameter:  # the model's own code around the blocks still holds it
                original.data = original.new_empty(0)
            if isinstance(parameter, DTensor) and parameter.placements[-1].is_shard():
                rows = math.ceil(len(parameter) / mesh["shard"].size())  # as torch.chunk splits
                start = mesh.get_local_rank("shard") * rows * parameter.shape[1:].numel()
            else:
                copied_over.append("shard")
            for axis, division in divisions.items():
                if original in division.cuts:
                    name = part_name(name, mesh.get_local_rank(axis), mesh[axis].size())
                else:
                    copied_over.append(axis)
                if original in division.partial_gradients:
                    summed_over.append(axis)
            index, count = self.place_among(copied_over)
            if original in at_both_ends:
                index, count = 2 * index + (number > 0), 2 * count
                summed_over.append("ends")
            self.placements[parameter] = Placement(name, start, (index, count), summed_over)

    def place_among(self, axes: list[str]) -> tuple[int, int]:
        """This rank's index among those that differ from it only in these axes, and their count."""
        index, count = 0, 1
        for axis in axes:
            size = self.mesh[axis].size()
            index, count = index * size + self.mesh.get_local_rank(axis), count * size
        return index, count

    def _shard(self, blocks: list[nn.Module], weights: Weights) -> None:
        """Into fp32 shards, which are cast for each pass."""
        settings, device, root = self._setup.settings, self._setup.device, self.root
        dtype, offload = factory.DTYPES[settings.precision], settings.offload_param == "cpu"
        mesh = (
            self.mesh["replica", "shard"] if self.mesh["replica"].size() > 1 else self.mesh["shard"]
        )
        # A stage runs many micro-batches in a row, so it stays gathered, as in torchtitan.
        reshards = root is self.network

        if not settings.tuned:  # as torch documents it
            options: dict[str, Any] = {"mesh": mesh, "mp_policy": fsdp.MixedPrecisionPolicy(dtype)}
            if offload:
                options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=device.type == "cuda")
            for block in blocks:  # no device ever holds the whole model
                weights.fill(block, torch.float32)
                fsdp.fully_shard(block, reshard_after_forward=reshards, **options)
            weights.fill(root, torch.float32)
            fsdp.fully_shard(root, **options)
            return

        compiled = factory.compiles(settings, device)
        values = weights.starting_value
        if mesh.size() == settings.ranks:  # the call that a person's own loop would make
            inner = torch_optimizer(root.parameters(), settings)
            options = {"values": values, "dtype": dtype, "mesh": mesh, "offload": offload}
            _, self.optimizer = sharding.fully_shard(
                root, inner, clip=settings.clip, **options | factory.switches(settings, device)
            )
            return
        ranks = Ranks(mesh, offload)
        sharding.shard_parameters(root, blocks, values, dtype, ranks, reshards)
        # A replay holds one micro-batch's activations, and no collective.
        parts = Parts(compiled, cuda_graphs=False, unpad=False, auto_recompute=False)
        self.scheduler = sharding.tune(root, blocks, dtype, ranks, parts)
