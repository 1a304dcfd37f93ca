"""Builds a rank's part of the model: cut into stages, divided by the inner axes, then sharded."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardbench.engines.mesh.axes import DIVIDERS, divide_tokens
from shardbench.engines.protocol import Setup
from shardbench.engines.updater import torch_optimizer
from shardbench.models import factory
from shardbench.models.weights import Weights
from shardbench.settings.common import Settings
from shardbench.specs.engines import ENGINES
from shardbench.specs.layouts import PipelineSettings
from shardbench.specs.stages import stage_blocks
from shardbench.training.checkpointing import pretrained
from shardbench.training.optim.master import MasterOptimizer
from shardbench.training.parallel import placement
from shardbench.training.parallel.partition import Partition
from shardbench.training.parallel.stages import own_stages
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.fsdp import sharding


class Part:
    def __init__(self, setup: Setup[Settings], mesh: DeviceMesh, fallbacks: Fallbacks) -> None:
        settings, device = setup.settings, setup.device
        dtype, is_sharded = (
            factory.DTYPES[settings.precision],
            ENGINES[settings.engine].splits_batch,
        )
        is_tuned = settings.tuned and is_sharded
        self.network = network = factory.build_on_meta(
            settings, device, setup.packs_records, not is_tuned, fallbacks
        )
        weights = Weights(settings, network, device)  # not kept, as it may hold a whole model
        weights.fill_buffers()
        self.pretrained = pretrained.describe(network, dict(network.named_parameters()))

        stages = []
        if mesh["stage"].size() > 1:
            count = mesh["stage"].size() * cast(PipelineSettings, settings).stages_per_rank
            one_sample = {name: value[:1] for name, value in setup.example.items()}
            split, chain = network.split(one_sample, dtype, device)
            stages = own_stages(split, chain, stage_blocks(settings, count), mesh, dtype)
            network.has_fused_its_head = network.makes_own_loss  # only the last stage would know
        divisions = {}
        for axis, divide in DIVIDERS.items():
            if mesh[axis].size() > 1:
                divisions[axis] = divide(network, setup, mesh.get_group(axis))
        if settings.context_parallel > 1:
            divisions["context"] = divide_tokens(network, setup, mesh)
        self.partition = partition = Partition(
            network, mesh, divisions, stages, settings.expert_parallel
        )

        self.optimizer: MasterOptimizer | None = None
        """The tuning's own."""
        if is_tuned:  # as for a person's own loop
            self.optimizer = sharding.shard(
                network,
                torch_optimizer(network, settings),
                settings.clip,
                partition=partition,
                values=weights.starting_value,
                dtype=dtype,
                offload=settings.offload_param == "cpu",
                **factory.switches(settings, device),
            )
            return
        partition.apply(is_sharded, is_tuned=False)
        if is_sharded:
            _shard_as_torch_documents(partition, weights, setup)
        else:
            for root in partition.roots:
                weights.fill(root, dtype)
        partition.finish()
        partition.wrap_blocks()


def _shard_as_torch_documents(
    partition: Partition, weights: Weights, setup: Setup[Settings]
) -> None:
    """Into fp32 shards, which are cast for each pass."""
    policy = fsdp.MixedPrecisionPolicy(factory.DTYPES[setup.settings.precision])
    options: dict[str, Any] = {"mesh": partition.data_mesh, "mp_policy": policy}
    if setup.settings.offload_param == "cpu":
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=setup.device.type == "cuda")
    for root, blocks in partition.roots.items():
        for block in blocks:  # no device ever holds the whole model
            weights.fill(block, torch.float32)
            if experts := partition.experts:
                for module in filter(experts.modules.__contains__, block.modules()):
                    _shard_experts(module, experts.data_mesh, not partition.stages, options)
            # A stage runs many micro-batches in a row, so it stays gathered, as in torchtitan.
            fsdp.fully_shard(block, reshard_after_forward=not partition.stages, **options)
        weights.fill(root, torch.float32)
        fsdp.fully_shard(root, **options)


def _shard_experts(
    module: nn.Module, mesh: DeviceMesh, reshards: bool, options: dict[str, Any]
) -> None:
    """As in torchtitan, a rank's own experts are a unit by themselves, on a mesh of their own."""

    def along(parameter: nn.Parameter) -> Shard:
        own = placement.of(parameter)
        return Shard(own.shard_dim if own else 0)

    policy = replace(options["mp_policy"], cast_forward_inputs=False)  # a router's may be in fp32
    options = options | {"mesh": mesh, "mp_policy": policy, "shard_placement_fn": along}
    fsdp.fully_shard(module, reshard_after_forward=reshards, **options)
