"""Pipeline parallelism in a person's own loop. `shardbench.tuned` exports it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardbench.system.errors import TuningError
from shardbench.training import stage_sizes
from shardbench.training.checkpointing import state
from shardbench.training.contract import Call, split, structure
from shardbench.training.contract.balancing import Balancing, is_offered
from shardbench.training.contract.carrying import CarryingChain
from shardbench.training.optim.combined import Optimizers
from shardbench.training.parallel import agreement, layouts, sequence, stages
from shardbench.training.parallel.partition import Partition
from shardbench.training.parallel.schedule import SCHEDULES, Schedule
from shardbench.training.tuning import causal_lm, causal_loss, fallbacks, patches
from shardbench.training.tuning.fsdp import sharding
from shardbench.training.tuning.fsdp.optimizer import ShardedOptimizer
from shardbench.training.tuning.fsdp.weight import device_of

MicroBatches = Iterable[Mapping[str, Any]]


def pipeline(
    model: nn.Module,
    optimizer: Optimizers,
    example: Mapping[str, Any],
    *,
    pipeline_parallel: int,
    pipeline_schedule: str = "1f1b",
    tensor_parallel: int = 1,
    context_parallel: int = 1,
    expert_parallel: int = 1,
    replicas: int = 1,
    sequence_parallel: sequence.Wanted = True,
    dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    masters: bool = True,
    clip: float = 0.0,
    compile: bool | None = None,
    fuse_head: bool = True,
    values: Callable[[nn.Parameter], Tensor] | None = None,
) -> tuple["Pipeline", ShardedOptimizer]:
    """Cuts the model into stages, and shards this rank's. Use what it returns from now on.

    `example` is a micro-batch, for which the model returns its loss. The keywords after the first
    two are those of `fully_shard`.
    """
    optimizer = sharding.checked_optimizer(optimizer, clip)
    if pipeline_schedule not in SCHEDULES:
        known = ", ".join(SCHEDULES)
        raise TuningError(f"pipeline_schedule must be one of {known}, not {pipeline_schedule!r}")
    if pipeline_parallel == 1:
        raise TuningError("pipeline_parallel must be 2 or more. Without stages, use fully_shard")
    degrees = {"tensor_parallel": tensor_parallel, "replicas": replicas}
    degrees |= {"context_parallel": context_parallel, "expert_parallel": expert_parallel}
    mesh = layouts.mesh_of(pipeline_parallel=pipeline_parallel, **degrees)
    device = device_of(mesh)

    balancing_patches = patches.Patches()

    def partition_of() -> Partition:
        count = pipeline_parallel * (2 if pipeline_schedule == "interleaved" else 1)
        blocks = structure.find_blocks(model)
        if len(blocks) < count:
            raise TuningError(f"the model's {len(blocks)} block(s) are too few for {count} stages")
        passes_in = dtype or next(p.dtype for p in model.parameters() if p.is_floating_point())
        call = layouts.as_call(model, example, device, passes_in)
        balancing = _add_balancing_ourselves(model, balancing_patches)
        parts = split(model, call, passes_in, device, balancing)
        if parts.shell.without_blocks(call, {}).dim():
            raise TuningError("the model returns no loss for the example. Give it its labels")
        # For each token, in multiplications. Causal attention has about a sample's hidden states.
        shape = parts.prepare(call).hidden_shape or torch.Size()
        in_a_block = structure.parameter_count(blocks[0]) + shape[-2:].numel()
        head_in_blocks = structure.parameter_count(parts.layers[-1]) / in_a_block
        by_stage = stage_sizes.share_out(len(blocks), count, head_in_blocks)
        chain = CarryingChain(parts, balancing, None) if balancing else parts
        own = stages.own_stages(parts, chain, by_stage, mesh, passes_in)
        divisions = layouts.divisions(model, mesh, device, example, sequence_parallel)
        divisions |= layouts.by_context(model, mesh, device, context_parallel, balancing)
        return Partition(model, mesh, divisions, own, expert_parallel)

    options: dict[str, Any] = {"dtype": dtype, "reduce_dtype": reduce_dtype, "masters": masters}
    options |= {"compile": compile, "fuse_head": fuse_head}
    try:
        own, sharded = sharding.shard_checked(
            model, optimizer, partition_of, values, clip, **options
        )
    except TuningError:
        balancing_patches.remove()
        raise
    return Pipeline(own, pipeline_schedule, sharded, set(example)), sharded


def _add_balancing_ourselves(model: nn.Module, own_patches: patches.Patches) -> Balancing | None:
    """transformers makes a mixture's balancing loss from all routers' logits, which no stage has.

    A model that adds more than that, such as a z-loss, is left to the trial, which refuses it.
    """
    lm = next(iter(causal_lm.pretrained_models(model)), None)
    settings = lm.config.get_text_config().to_dict() if lm and is_offered(lm) else {}
    has_z_loss = any("z_loss" in name and value for name, value in settings.items())
    if lm is None or not settings.get("output_router_logits") or has_z_loss:
        return None
    try:
        balancing = Balancing(lm)
    except NotImplementedError as error:
        raise TuningError(f"a pipeline cannot make the balancing loss: {error}") from None

    def with_balancing(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs | {"output_router_logits": False})
        statistics = balancing.collect(kwargs.get("attention_mask"), output.logits.device)
        if output.loss is not None:
            output.loss = output.loss + balancing.loss(statistics)
        return output

    own_patches.on_removal(balancing.stop_watching)
    own_patches.wrap_forward(lm, with_balancing)
    return balancing


class Pipeline(nn.Module):
    """Its parameters, buffers and state dict are those of this rank's stages, by the model's names.

    Every rank makes every call, and the ranks of one share of the data give the same micro-batches.
    """

    def __init__(
        self, partition: Partition, schedule: str, optimizer: ShardedOptimizer, keys: set[str]
    ) -> None:
        super().__init__()
        self._partition, self._optimizer, self._keys = partition, optimizer, keys
        self._device, self._group = optimizer.device, partition.mesh.get_group("stage")
        self._schedule = Schedule(schedule, partition.stages, self._group, self._device)
        self.training = partition.model.training
        self._hold_own_parts()
        partition.show_through(self)
        fallbacks.attach(self, fallbacks.attach(partition.model))

    def _hold_own_parts(self) -> None:
        """Each at the path that it has in the model, under empty modules."""
        partition, model = self._partition, self._partition.model
        blocks = set(structure.find_blocks(model))
        own_blocks = {block for own in partition.roots.values() for block in own}
        held = {own.name: parameter for parameter, own in partition.placements.items()}
        first_names = state.tied_names(model)
        own_buffers = {name for stage in partition.stages for name in stage.buffer_names}

        def parent_of(path: str) -> tuple[nn.Module, str]:
            parent: nn.Module = self
            *ancestors, leaf = path.split(".")
            for name in ancestors:
                if name not in dict(parent.named_children()):
                    parent.add_module(name, nn.Module())
                parent = parent.get_submodule(name)
            return parent, leaf

        def visit(module: nn.Module, path: str) -> None:
            for name, _ in module.named_parameters(path, recurse=False, remove_duplicate=False):
                if (own := held.get(state.unwrapped_name(first_names.get(name, name)))) is not None:
                    nn.Module.register_parameter(*parent_of(name), own)
            for name, buffer in module.named_buffers(path, recurse=False):
                if name in own_buffers:
                    nn.Module.register_buffer(*parent_of(name), buffer)
            for name, child in module.named_children():
                child_path = f"{path}.{name}".lstrip(".")
                if child in own_blocks:
                    nn.Module.add_module(*parent_of(child_path), child)
                elif child not in blocks:
                    visit(child, child_path)

        visit(model, "")

    def forward(self, *_args: object, **_kwargs: object) -> None:
        raise TuningError("a pipeline takes all of a step's micro-batches: call forward_backward")

    def train(self, mode: bool = True) -> Self:
        self._partition.model.train(mode)
        return super().train(mode)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        if assign:
            raise TuningError("a pipeline's stages keep their parameters. Load without `assign`")
        return super().load_state_dict(state_dict, strict)

    def forward_backward(self, micro_batches: MicroBatches) -> Tensor:
        """Adds the gradient of the mean of their losses, and returns that mean on every stage."""
        calls, partition = self._calls(micro_batches), self._partition
        if len(calls) != self._scheduled(len(calls)):
            name, ranks = self._schedule.name, dist.get_world_size(self._group)
            rule = "a multiple of" if len(partition.stages) > 1 else "at least"
            raise TuningError(f"{name} takes {rule} {ranks} micro-batches, not {len(calls)}")
        if partition.stages[-1].is_last:  # the first stage has the sum of all earlier gradients
            for parameter, own in partition.placements.items():
                if own.is_at_both_ends:
                    parameter.grad = None
        with torch.enable_grad():
            loss = self._run(calls, lambda loss: self._optimizer.scale(loss / len(calls)))
        self._optimizer.scale(loss)  # the other stages' gradients have come scaled
        partition.sum_gradients(over_inner_axes=False)
        return loss

    @torch.no_grad()
    def evaluate(self, micro_batches: MicroBatches) -> Tensor:
        """The mean of their losses, on every stage. The mode is yours to set, with `eval()`."""
        loss = self._run(self._calls(micro_batches), lambda loss: loss)
        for stage in self._partition.stages:
            state.reshard(stage)
        return loss

    def _calls(self, micro_batches: MicroBatches) -> list[Call]:
        partition = self._partition
        if isinstance(micro_batches, Mapping):
            raise TuningError("a pipeline takes a list of micro-batches, and this is one")
        dtype = partition.stages[0].dtype
        calls = [
            layouts.as_call(partition.model, own, self._device, dtype) for own in micro_batches
        ]
        groups = [group for group in (partition.sharing, self._group) if group is not None]
        agreement.require_the_same_batch(calls, groups, partition.sharing, self._device)
        if not calls:
            raise TuningError("a pipeline takes a list of micro-batches, and this is empty")
        for call in calls:
            if missing := self._keys - call.kwargs.keys():
                raise TuningError(f"a micro-batch lacks {min(missing)}, which the example has")
        return calls

    def _scheduled(self, count: int) -> int:
        """The least number of micro-batches from `count` up that the schedule takes."""
        ranks = dist.get_world_size(self._group)
        return count + -count % ranks if len(self._partition.stages) > 1 else max(count, ranks)

    def _run(self, calls: list[Call], scaled: Callable[[Tensor], Tensor]) -> Tensor:
        fillers = calls[:1] * (self._scheduled(len(calls)) - len(calls))  # only in evaluation
        with causal_loss.only_the_loss():
            losses = self._schedule.run(calls + fillers, lambda _phase: None, scaled)[: len(calls)]
        loss = (
            torch.stack(losses).float().mean() if losses else torch.zeros((), device=self._device)
        )
        dist.all_reduce(loss, group=self._group)
        return loss
