"""The private names of torch that we rely on, but for its compiler's. It has no public ones."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from shardbench.system.patching import replaced

# The first three count FLOPs without memory or arithmetic. The others find the tensors in
# whatever a block returns, transformers' own output classes included.
__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

# One kernel launch for a list of tensors. torch's own optimizers are built on these.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
fused_adamw_ = torch._fused_adamw_

# What `F.linear` is until DeepSpeed's ZeRO-3 replaces it with a function of its own.
linear = torch._C._nn.linear
# The matmul that mixtures of experts use, for which torch's FLOP counter has no formula.
grouped_mm = torch.ops.aten._grouped_mm
# The public functions hide the log-sum-exp, or give it no gradient. A sink needs both.
flash_attention = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

# What `Tensor.to` and `Tensor.float` come to in `__torch_dispatch__`.
to_copy = torch.ops.aten._to_copy.default
# A context in which a subclass's `__torch_function__` is passed over.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass

# A context in which no `TorchDispatchMode` sees the operators.
outside_dispatch_modes = _disable_current_modes
# A profiler that ends inside another ends both, and the outer one cannot tell.
profiler_is_running = torch._C._autograd._profiler_enabled

SavedTensorsHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


def in_backward() -> bool:
    """Also while a checkpointed block is being recomputed."""
    return bool(torch._C._current_graph_task_id() != -1)


def in_function_transform() -> bool:
    """Within `torch.func.grad`, `vmap` and their like."""
    return bool(torch._C._are_functorch_transforms_active())


@contextmanager
def with_autograd() -> Iterator[None]:
    """For the body of a custom operator, where the dispatcher has switched it off."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluding(keys.AutogradFunctionality, False), excluding(keys.ADInplaceOrView, False):
        yield


def only_returns(operator: Any) -> bool:
    """Whether it is a plain operator of the dispatcher that changes none of its arguments."""
    return isinstance(operator, torch._ops.OpOverload) and not operator._schema.is_mutable


def tensor_without_storage(kind: type, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Of a subclass whose `__torch_dispatch__` does all the work."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def with_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> Any:
    """A context in which the module has other weights, as during `functional_call`."""
    return torch.nn.utils.stateless._reparametrize_module(module, tensors)


def tensors_in_use(module: nn.Module) -> list[Tensor]:
    """Its weights as its code finds them. Under our FSDP2, `parameters()` gives the shards."""
    return [
        getattr(own, name)
        for own in module.modules()
        for name, weight in own._parameters.items()
        if weight is not None
    ]


def call_after_backward(function: Callable[[], None]) -> None:
    """Once the backward pass that is under way has ended, and only if it ends well."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def backward_keeps_graph() -> bool:
    """Whether the backward pass that is under way was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which a thread makes them."""
    return int(torch._C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def saved_tensors_hooks_are_allowed() -> bool:
    """They are not within `torch.func.grad` and its like."""
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


def saved_tensors_hooks_in_force() -> SavedTensorsHooks | None:
    """Such hooks do not nest, so ours must call those that they would hide."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks or None


def pack_by_rank(tensors: Sequence[Tensor], out: Tensor) -> None:
    """Row r of `out` gets part r of every vector, each padded with zeros to equal parts."""
    torch._chunk_cat(list(tensors), dim=0, num_chunks=len(out), out=out)


def has_forward_hooks(module: nn.Module) -> bool:
    """torch has no public way to list a module's hooks."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


@contextmanager
def without_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """torch has no public way to suspend a module's forward hooks."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(replaced(module, "_forward_hooks", OrderedDict()))
            stack.enter_context(replaced(module, "_forward_pre_hooks", OrderedDict()))
        yield


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Such a hook may read or change the gradients."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def update_muon_groups_with(
    muon: torch.optim.Optimizer, update: Callable[[dict[str, Any], Any], None]
) -> None:
    """`update` gets each group and the state, in place of torch's own update.

    A scheduler may have wrapped `step` already. So we stand in for the method with which that
    collects a group's tensors, and give it none.
    """

    def collect(group: dict[str, Any], *_lists: object) -> bool:
        update(group, muon.state)
        return False

    muon._init_group = collect  # type: ignore[attr-defined]


def share_state_dict_hooks(inner: torch.optim.Optimizer, wrapper: torch.optim.Optimizer) -> None:
    """Hooks that the wrapper is given then run in the inner optimizer's saves and loads."""
    wrapper._optimizer_state_dict_pre_hooks = inner._optimizer_state_dict_pre_hooks
    wrapper._optimizer_state_dict_post_hooks = inner._optimizer_state_dict_post_hooks
    wrapper._optimizer_load_state_dict_pre_hooks = inner._optimizer_load_state_dict_pre_hooks
    wrapper._optimizer_load_state_dict_post_hooks = inner._optimizer_load_state_dict_post_hooks


def forward_hook_tables(module: nn.Module) -> tuple[object, object]:
    """The dictionaries that the handles of its forward hooks refer to."""
    return module._forward_hooks, module._forward_pre_hooks


def hook_tables(module: nn.Module) -> list[Any]:
    """The dictionaries of its hooks, of both passes."""
    return [*forward_hook_tables(module), module._backward_hooks, module._backward_pre_hooks]


def children_table(module: nn.Module) -> dict[str, Any]:
    """`children()` takes twenty times as long."""
    return module._modules


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def module_of_hook(hook: Any) -> str:
    """The Python module that defines it."""
    while isinstance(hook, partial):
        hook = hook.func
    return str(getattr(hook, "__module__", ""))


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    """Whether `state_dict` would hold the buffer. Calling that would gather a sharded model."""
    return buffer_name not in module._non_persistent_buffers_set


def writes_to(tensor: Tensor) -> int:
    """A count that every operation in place raises."""
    return tensor._version


def viewed_tensor(tensor: Tensor) -> Tensor | None:
    """The tensor that it is a view of, such as the weight behind a transposed weight."""
    return tensor._base


@contextmanager
def storages_saved_by(write: Callable[[Any, torch.UntypedStorage, int], None]) -> Iterator[None]:
    """Inside it, `torch.save` without zip leaves each storage and its length to `write`, which
    also gets the file and the size of an element. torch has no hook for that."""

    def write_file(storage: Any, file: Any, _is_real: bool, _with_length: bool, size: int) -> None:
        write(file, storage, size)

    with replaced(torch.UntypedStorage, "_write_file", write_file):
        yield


def default_store() -> dist.Store:
    """The key-value store at which the ranks met. A new group can meet there without a port."""
    return dist.distributed_c10d._get_default_store()


def use_expandable_segments() -> None:
    """The documented way is a variable that must be set before CUDA starts, which may be past."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def profiled_names(profiler: Any) -> set[str]:
    """Of the operators and kernels that ran. `events()` takes fifty times as long to list them."""
    return {event.name() for event in profiler.profiler.kineto_results.events()}
