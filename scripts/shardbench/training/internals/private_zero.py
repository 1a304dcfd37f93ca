"""The private names with which the tuning steers ZeRO-3. `zero` is DeepSpeed's ZeRO-3 optimizer.

DeepSpeed has no public way to replace its hooks or its update.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.training.internals import private_torch
from shardbench.training.internals.private_deepspeed import call_before, replace


def remove_module_hooks(zero: Any, modules: Collection[nn.Module]) -> None:
    """Those with which DeepSpeed gathers and releases each module's own parameters."""
    tables: set[int] = set()
    for module in modules:
        tables.update(map(id, private_torch.forward_hook_tables(module)))
    offload = zero.parameter_offload

    def remove() -> None:
        for handle in (*offload.forward_hooks, *offload.backward_hooks):
            if id(handle.hooks_dict_ref()) in tables:
                handle.remove()

    def register(original: Callable[..., None], module: nn.Module, **options: Any) -> None:
        """DeepSpeed and TRL remove all hooks while they generate, and then register them anew."""
        original(module, **options)
        if module is offload.module:
            remove()

    remove()
    replace(offload, "_register_deepspeed_module", register)


def is_in_charge(zero: Any) -> bool:
    """False once the engine has been destroyed, or a later one has taken its parameters."""
    return all(group[0]._z3_optimizer is zero for group in zero.fp16_groups if group)


def leave_gradients_to_us(zero: Any) -> None:
    """Removes the hooks that reduce each parameter's gradient, and frees their buckets."""
    for handle in (*zero._grad_acc_hooks, *zero._leaf_module_hooks):
        handle.remove()
    for bucket in zero.ipg_buckets.values():
        bucket.buffer = None

    # DeepSpeed zeroes the missing gradients, and then looks for an overflow, on its stream for
    # reductions. Ours are written on the compute stream. An earlier wait would stall the host,
    # which synchronises with that stream in every pass.
    def wait() -> None:
        if (stream := zero.reduce_and_partition_stream) is not None:
            stream.wait_stream(torch.cuda.current_stream())

    call_before(zero, "_fill_missing_grad_partitions", wait)


def gradient_partitions(zero: Any) -> dict[int, Tensor]:
    """By `ds_id`. A sub-group's lie end to end."""
    partitions: dict[int, Tensor] = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
    return partitions


def written_this_step(zero: Any) -> set[int]:
    """The `ds_id` of each gradient partition that no longer holds the last step's gradient."""
    written: set[int] = zero._offload_boundary_param_ids
    return written


def offload_gradients(zero: Any, parameters: Sequence[Any], pieces: Sequence[Tensor]) -> None:
    """On DeepSpeed's stream for reductions, which it waits for before the host reads them."""
    if (stream := zero.reduce_and_partition_stream) is not None:
        stream.wait_stream(torch.cuda.current_stream())
        for piece in pieces:
            piece.record_stream(stream)
    with torch.cuda.stream(stream):
        zero.partition_grads(list(parameters), list(pieces))


def set_reuse_distance(zero: Any, distance: int) -> None:
    """Raises `stage3_max_reuse_distance`, which a live engine has no setter for."""
    coordinator = zero.parameter_offload.get_param_coordinator()
    name = "_PartitionedParameterCoordinator__max_reuse_dist_in_numel"
    setattr(coordinator, name, max(distance, getattr(coordinator, name)))


def replace_update(
    zero: Any, applies: Callable[[], bool], update: Callable[[int, Tensor | float], None]
) -> None:
    """`update` gets a sub-group's index and what to divide its gradient by, and writes its weights.

    DeepSpeed would copy the gradient to fp32, scale it, step the optimizer and copy the weights.
    It still does for a step that takes any other course, or of which `applies` says no.
    """
    prepare_gradient = zero._prepare_fp32_grad_for_sub_group
    divisors: dict[int, Tensor | float] = {}
    unprepared: set[int] = set()
    updated: set[int] = set()

    def prepare(original: Callable[[int], None], index: int) -> None:
        if applies():
            unprepared.add(index)
        else:
            original(index)

    def scale(original: Callable[[int, Tensor], None], index: int, norm: Tensor) -> None:
        if index in unprepared:
            divisors[index] = zero._combined_grad_scale(norm)
        else:
            original(index, norm)

    def step(original: Callable[..., None], index: int, **options: Any) -> None:
        if index in divisors:
            update(index, divisors.pop(index))
            zero.averaged_gradients[index] = None
            updated.add(index)
        elif index in unprepared:
            prepare_gradient(index)
        unprepared.discard(index)
        # After our update it finds no gradient. But a scheduler sees that it was called.
        original(index, **options)

    def copy_weights(original: Callable[[int], None], index: int) -> None:
        if index in unprepared:
            raise RuntimeError("DeepSpeed has updated the weights in a way that we do not know")
        if index in updated:
            updated.remove(index)
        else:
            original(index)

    replace(zero, "_prepare_fp32_grad_for_sub_group", prepare)
    replace(zero, "unscale_and_clip_grads", scale)
    replace(zero, "_optimizer_step", step)
    replace(zero, "_reassign_or_swap_out_partitioned_parameters", copy_weights)
