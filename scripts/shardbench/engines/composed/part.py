"""Builds one stage of one rank: split by tensor parallelism, cut from the rest, then sharded."""

from functools import partial
from typing import Literal

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardbench.engines import split_dropout
from shardbench.engines.composed import split_layers, split_vocabulary
from shardbench.engines.composed.split_layers import TensorGroup
from shardbench.engines.composed.stage import Stage
from shardbench.engines.native import stock_fsdp
from shardbench.engines.protocol import Setup
from shardbench.models import factory
from shardbench.models.network import Network
from shardbench.models.parallel_plan import NoPlanError
from shardbench.models.weights import Weights
from shardbench.settings.common import Settings
from shardbench.system.errors import RunError
from shardbench.training.checkpointing import cuts, pretrained
from shardbench.training.checkpointing.state import Names, tied_names
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.fsdp import sharding
from shardbench.training.tuning.fsdp.units import FsdpScheduler

Sharing = Literal["cut", "whole", "summed"]
"""Among the ranks of tensor parallelism: each has a part of the parameter; each has all of it, and
the same gradient; or each has all of it, and a part of its gradient."""


class Part:
    def __init__(
        self,
        setup: Setup[Settings],
        layers: range,
        mesh: DeviceMesh,
        run_fallbacks: fallbacks.Fallbacks,
    ) -> None:
        self._setup, self._mesh = setup, mesh
        settings, device = setup.settings, setup.device
        network = factory.build_on_meta(settings, device, not settings.tuned, run_fallbacks)
        weights = Weights(settings, network, device)  # not kept, as it may hold a whole model
        weights.fill_buffers()
        whole_names = {parameter: name for name, parameter in network.named_parameters()}
        self._first_names = tied_names(network)
        self.pretrained = pretrained.describe(network, whole_names.values())

        self._sharing: dict[str, Sharing] = dict.fromkeys(whole_names.values(), "whole")
        self.cuts: dict[str, cuts.Cut] = {}
        """Of the whole model, by name."""
        if mesh["tensor"].size() > 1:
            self._split(network, weights, whole_names, run_fallbacks)

        self.stage = Stage(network, layers)
        fallbacks.attach(self.stage, run_fallbacks)
        self.units: FsdpScheduler | None = None
        self._shard(weights)
        self._whole_names = Names(self.stage, self._whole_name)
        self.names = Names(self.stage, self._saved_name)

    def _split(
        self,
        network: Network,
        weights: Weights,
        names: dict[nn.Parameter, str],
        run_fallbacks: fallbacks.Fallbacks,
    ) -> None:
        settings, ranks = self._setup.settings, TensorGroup(self._mesh.get_group("tensor"))
        try:
            plan = network.tensor_plan(settings.model)
        except NoPlanError as error:
            raise RunError("unsupported", f"tensor parallelism {error}") from None
        compiled = factory.compiles(settings, self._setup.device)
        found = split_layers.split(plan, ranks)
        if settings.has_split_dropout:
            layers = split_layers.splits_outputs, split_layers.sums_outputs
            split_dropout.install(network, *layers, ranks.index, self._setup.device)
        found |= split_vocabulary.split(
            network, ranks, settings.task != "qqp", compiled, run_fallbacks
        )
        for parameter, cut in found.items():
            weights.cuts[parameter] = partial(cut.take, index=ranks.index)
            parameter.data = cut.take(parameter.data, ranks.index)
            self.cuts[names[parameter]] = cut
            self._sharing[names[parameter]] = "cut"
        for parameter in split_layers.on_own_heads(plan):
            self._sharing[names[parameter]] = "summed"

    def _shard(self, weights: Weights) -> None:
        settings, stage = self._setup.settings, self.stage
        mesh = self._mesh["replica", "shard"] if settings.replicas > 1 else self._mesh["shard"]
        # A stage runs many micro-batches in a row, so it stays gathered, as in torchtitan.
        reshards = stage.is_first and stage.is_last
        if not settings.tuned:
            stock_fsdp.shard(stage, stage.own_blocks, self._setup, weights, mesh, reshards)
            return
        self.units = sharding.shard_in_units(
            stage,
            stage.own_blocks,
            weights.starting_value,
            dtype=factory.DTYPES[settings.precision],
            mesh=mesh,
            reshard_after_forward=reshards,
            offload=settings.offload_param == "cpu",
            compiled=factory.compiles(settings, self._setup.device),
            # A replay holds one micro-batch's activations, and no collective.
            cuda_graphs=reshards and not self.cuts,
        )

    def _whole_name(self, name_in_stage: str) -> str:
        """The last stage's copy of a tied table has the name that the first stage's has."""
        name = name_in_stage.removeprefix("network.")
        return self._first_names.get(name, name)

    def _saved_name(self, name_in_stage: str) -> str:
        name = self._whole_name(name_in_stage)
        if name not in self.cuts:
            return name
        return cuts.part_name(name, self._mesh.get_local_rank("tensor"), self.cuts[name].parts)

    def _name_of(self, parameter: torch.Tensor) -> str:
        return self._whole_names.spans(parameter, 0, 0, 0)[0].name

    def sharing(self, parameter: nn.Parameter) -> Sharing:
        return self._sharing[self._name_of(parameter)]

    def is_at_both_ends(self, parameter: nn.Parameter) -> bool:
        """Whether it is a tied table, of which the first and the last stage each have a copy."""
        is_tied = self._name_of(parameter) in self._first_names.values()
        return is_tied and self.stage.is_first != self.stage.is_last
