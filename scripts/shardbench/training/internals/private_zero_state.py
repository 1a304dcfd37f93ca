"""The private names under which DeepSpeed's optimizers keep their state. `zero` is any of them.

DeepSpeed's public way to the state gathers one whole parameter at a time, on every rank. To save,
load and count the state where it lies, we need each optimizer's own names.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, Literal

from torch import Tensor

# Each optimizer has only some of the names in these lists.
_MASTER_WEIGHTS = (
    "fp32_partitioned_groups_flat",
    "single_partition_of_fp32_groups",
    "fp32_groups_flat",
    "fp32_groups_flat_partition",
    "fp32_groups",
)
_GRADIENT_BUFFERS = (
    "grad_partitions_flat_buffer",
    "averaged_gradients",
    "accumulated_grads_in_cpu",
    "fp32_groups_gradients_flat",
    "_cpu_grad_double_buffers",
)

# The classes in which DeepSpeed wraps the basic optimizer, by name.
STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
PARTITIONED = ("DeepSpeedZeroOptimizer", "BF16_Optimizer")  # each rank has a part of the masters
REPLICATED = ("FP16_Optimizer", "FP16_UnfusedOptimizer")  # each rank has all of them
UNWRAPPED = ""  # as in fp32 at stage 0, where the parameters are their own masters
# Where a master is flat: the attributes with the masters, and with the parameters of each.
_FLAT = {
    STAGE_3: ("fp32_partitioned_groups_flat", "fp16_groups"),
    "DeepSpeedZeroOptimizer": ("single_partition_of_fp32_groups", "bit16_groups"),
    "BF16_Optimizer": ("fp32_groups_flat_partition", "bf16_groups"),
    "FP16_Optimizer": ("fp32_groups_flat", "fp16_groups"),
}

Place = Literal["none", "cpu", "nvme"]


def kind_of(engine: Any) -> str:
    is_wrapped = engine.optimizer is not engine.basic_optimizer
    return type(engine.optimizer).__name__ if is_wrapped else UNWRAPPED


def why_masters_are_unknown(engine: Any) -> str | None:
    kind = kind_of(engine)
    if engine.basic_optimizer is None:
        return "an engine without an optimizer"
    if engine.mp_world_size > 1 or engine.pipeline_parallelism or engine.has_moe_layers:
        return "DeepSpeed's pipeline, tensor or expert parallelism"
    if engine.zenflow:
        return "the state of ZenFlow"
    if kind not in (UNWRAPPED, STAGE_3, *PARTITIONED, *REPLICATED):
        return f"the state of {kind}"
    if has_second_optimizer(engine.optimizer):
        return "an optimizer that is offloaded in part, or DeepSpeed's own Muon"
    return None


def masters(engine: Any) -> list[tuple[Tensor, list[Any]]]:
    """This rank's master tensors, each with the parameters that it holds a fragment of."""
    zero, kind = engine.optimizer, kind_of(engine)
    if kind in _FLAT:
        masters_name, groups_name = _FLAT[kind]
        return list(zip(getattr(zero, masters_name), getattr(zero, groups_name), strict=True))
    found = [master for group in engine.basic_optimizer.param_groups for master in group["params"]]
    weights = found if kind == UNWRAPPED else chain.from_iterable(zero.fp16_groups)
    return [(master, [weight]) for master, weight in zip(found, weights, strict=True)]


def master_weights(zero: Any) -> list[object]:
    """Its fp32 weights, in the lists and dictionaries that it keeps them in."""
    return [getattr(zero, name, None) for name in _MASTER_WEIGHTS]


def gradients(zero: Any, tensors: Iterable[Tensor]) -> list[object]:
    """Its buffers, and the gradients that it hangs on parameters and masters."""
    found: list[object] = [getattr(zero, name, None) for name in _GRADIENT_BUFFERS]
    for tensor in tensors:
        found += [getattr(tensor, name, None) for name in ("grad", "grad_accum", "overlap_grad")]
    return found


def selective_optimizer(zero: Any) -> Any:
    """ZenFlow's second optimizer, which updates the most important columns on the device."""
    return getattr(zero, "selective_optimizer", None)


def loss_scaler(zero: Any) -> Any:
    """None if the optimizer is not wrapped, as in fp32 at stage 0."""
    return getattr(zero, "loss_scaler", getattr(zero, "loss_scale_config", None))


def is_zenflow(zero: Any) -> bool:
    return bool(getattr(zero, "zenflow", False))


def has_second_optimizer(zero: Any) -> bool:
    """A partial offload updates a part of the weights with one, and so does Muon."""
    is_offloaded_in_part = getattr(zero, "backup_optimizer", None) is not None
    return is_offloaded_in_part or bool(getattr(zero, "use_muon", False))


def place_of_parameters(zero: Any) -> Place:
    if getattr(zero, "params_in_nvme_and_cpu", False):
        return "nvme"
    return "cpu" if getattr(zero, "offload_param", False) else "none"


def place_of_optimizer(zero: Any) -> Place:
    if getattr(zero, "swap_optimizer", False):
        return "nvme"
    # Stage 3 has the first name for it, and stages 1 and 2 the second.
    if getattr(zero, "offload_optimizer", False) or getattr(zero, "cpu_offload", False):
        return "cpu"
    return "none"


def own_fragment(parameter: Any) -> tuple[int, int, int]:
    """Below stage 3, the part of a parameter that this rank updates.

    That is its start in the parameter, its length, and its start in the rank's master weights.
    """
    mapping = parameter._hp_mapping
    if not mapping:
        return 0, 0, 0
    fragment = mapping.lp_fragment_address
    return fragment.start, fragment.numel, mapping.hp_fragment_address.start


def publish_partitions(zero: Any) -> None:
    """Below stage 3, makes the model's weights follow master weights that were just loaded."""
    zero.update_lp_params()
    zero._relink_hp_params_optimizer_state()


def publish_subgroup(zero: Any, index: int) -> None:
    """At stage 3, makes a sub-group's weights follow master weights that were just loaded."""
    zero._reassign_or_swap_out_partitioned_parameters(index)


def is_on_nvme(zero: Any, index: int) -> bool:
    """Whether the optimizer state of a sub-group lives in swap files."""
    return bool(zero._swappable_optimizer_subgroup(index))


@contextmanager
def subgroup_readable(zero: Any, index: int) -> Iterator[None]:
    """Inside it the sub-group's state is in memory, even if it lives on NVMe."""
    if not is_on_nvme(zero, index):
        yield
        return
    zero._optimizer_states_and_gradient_swap_in(index)
    try:
        yield
    finally:
        zero._release_swap_buffers(index)


@contextmanager
def subgroup_to_fill(zero: Any, index: int) -> Iterator[None]:
    """Inside it, a sub-group on NVMe has buffers to load into. They then go to its swap files."""
    master = zero.fp32_partitioned_groups_flat[index]
    # The swapper learns of the state tensors anew, as it does in the first step.
    zero.optimizer.state.pop(master, None)
    known = zero.optimizer_swapper.swap_params_info[master.ds_id]
    known.tensors = known.tensors[:1]
    known.has_state_tensors = False
    zero._prepare_sub_group(index, set())
    yield
    publish_subgroup(zero, index)
    zero._release_sub_group(index, set())
