"""The private names of FSDP2 and DTensor that we rely on.

FSDP2 has no public way to replace its hooks, or to read back what its setters were given.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed.utils
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """FSDP2 casts a module's arguments so. Unlike torch's pytrees, it goes into dataclasses."""
    return torch.distributed.utils._apply_to_tensors(function, value)


def _setting(name: str, without_parameters: object) -> Any:
    """Read anew each time, since the setters may be called between any two passes."""
    return property(lambda self: getattr(self._group, name) if self._group else without_parameters)


class ModuleSettings:
    """What is in force for a module, after `fully_shard` and the setters of `FSDPModule`."""

    mesh_after_forward = _setting("post_forward_mesh_info", None)  # None if it stays unsharded
    reshards_after_backward: bool = _setting("reshard_after_backward", True)
    reduces: bool = _setting("reduce_grads", True)
    all_reduces: bool = _setting("all_reduce_grads", True)
    divisor: float | None = _setting("gradient_divide_factor", None)
    all_reduce_hook: Callable[[Tensor], None] | None = _setting("_all_reduce_hook", None)

    def __init__(self, module: nn.Module) -> None:
        self._state = fully_shard.state(module)  # type: ignore[attr-defined]
        self._group = self._state._fsdp_param_group
        self.reduce_dtype: torch.dtype | None = self._state._mp_policy.reduce_dtype

    @property
    def policies(self) -> tuple[Any, Any]:
        """Of the offload, and of the mixed precision."""
        return self._group.offload_policy, self._state._mp_policy


def replace_hooks(
    module: nn.Module,
    before_method: Callable[[], None],
    after_method: Callable[[], None],
    end_backward: Callable[[], None],
) -> None:
    """Removes the hooks that gather a module's parameters and reduce their gradients.

    `register_fsdp_forward_method` and torch's pipeline stages call them by name, and get these.
    """
    state = fully_shard.state(module)  # type: ignore[attr-defined]
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()

    def pre_forward(_module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        before_method()
        return args, kwargs

    def post_forward(_module: nn.Module, _args: Any, output: Any) -> Any:
        after_method()
        return output

    state._pre_forward, state._post_forward = pre_forward, post_forward
    state._root_post_backward_final_callback = end_backward


def leave_outputs_uncast(module: nn.Module) -> None:
    """FSDP2 has no setter for the policy's `output_dtype`."""
    state = fully_shard.state(module)  # type: ignore[attr-defined]
    state._mp_policy = replace(state._mp_policy, output_dtype=None)


def compile_as_plain_modules(block: nn.Module) -> None:
    """The compiler takes it that FSDP2's modules never change, and leaves out their guards."""
    for module in block.modules():
        vars(module).pop("_is_fsdp_managed_module", None)


def shard_of(tensor: Tensor) -> Tensor:
    """As `to_local`, which takes ten times as long since autograd follows it."""
    shard: Tensor = tensor._local_tensor  # type: ignore[attr-defined]
    return shard


def sharded_like(parameter: Tensor, shard: Tensor) -> Tensor:
    """As `DTensor.from_local`, which takes ten times as long. The dtypes must be the same."""
    return DTensor(shard, parameter._spec, requires_grad=False)  # type: ignore[attr-defined]


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """`setattr` takes thirty times as long as a write to this."""
    return module._parameters


def post_accumulate_grad_hooks(parameter: Tensor) -> list[Callable[[Tensor], None]]:
    """Autograd calls them only for a gradient that it has accumulated itself."""
    hooks = parameter._post_accumulate_grad_hooks
    return list(hooks.values()) if hooks else []
