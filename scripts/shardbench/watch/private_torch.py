"""The private names of torch that watching relies on. All date from torch 2.0 or before."""

from __future__ import annotations

import torch
from torch import Tensor, nn

# A profiler that ends inside another ends both, and the outer one cannot tell.
profiler_is_running = torch.autograd._profiler_enabled  # type: ignore[attr-defined]
# Where torch.compile, FSDP and then DDP and DeepSpeed keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "module")


def with_its_base(tensor: Tensor) -> list[Tensor]:
    """A write to a view takes the view's own node out of the graph, and leaves its base's."""
    return [tensor] if tensor._base is None else [tensor, tensor._base]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module whose `forward` names the arguments. Wrappers forward `getattr` to it, and
    DeepSpeed hides it from `children`, so this looks into their own tables."""
    for name in _WRAPPED:
        inner = module._modules.get(name, vars(module).get(name))
        if isinstance(inner, nn.Module):
            return unwrapped(inner)
    return module
