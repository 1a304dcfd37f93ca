"""Puts the fused pass in place of a model's own experts, and names those that must stay."""

import inspect
from collections.abc import Iterable, Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn

from shardbench.training.internals import private_transformers
from shardbench.training.tuning.experts import adapters as lora
from shardbench.training.tuning.experts import stack
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.patches import Patches

_STOCK = (None, "auto", "eager", "batched_mm", "grouped_mm")


def fuse(blocks: Iterable[nn.Module], patches: Patches, fallbacks: Fallbacks) -> None:
    """Call it after PEFT. Experts that have a `forward` of their own, as fused ones do, stay."""
    modules = [named for block in blocks for named in block.named_modules()]
    for path, module in modules:
        kind = type(module).__name__
        if stack.is_experts(module):
            if reason := _fuse_experts(module, patches):
                fallbacks.add("experts", f"{kind} run as they are, since {reason}")
        elif _holds_other_experts(path, module):
            fallbacks.add("experts", f"{kind} does not use transformers' experts interface")

    wrappers: list[Any] = [module for _, module in modules if lora.is_wrapper(module)]
    wrappers = [own for own in wrappers if _takes_adapters(own.get_base_layer())]
    # A wrapper hands its adapters to the next one, so all change or none.
    if reason := next(filter(None, map(lora.why_not, wrappers)), None):
        fallbacks.add("experts", f"PEFT adds its adapters to their whole weights, since {reason}")
        return
    for wrapper in wrappers:
        if "forward" not in vars(wrapper):
            patches.set(wrapper, "forward", MethodType(lora.forward, wrapper))


def _fuse_experts(module: Any, patches: Patches) -> str | None:
    if own := vars(module).get("forward"):
        is_ours = getattr(own, "__globals__", {}).get("__name__", "").startswith("shardbench.")
        return None if is_ours else "their forward has been replaced"
    chosen = private_transformers.experts_implementation(module.config)
    if chosen not in _STOCK:
        return f"the model was given the implementation {chosen}"
    reason = stack.why_not(module)
    if not reason:
        patches.set(module, "forward", MethodType(forward, module))
    return reason


def _takes_adapters(module: nn.Module) -> bool:
    return "adapters" in inspect.signature(module.forward).parameters


def _holds_other_experts(path: str, module: nn.Module) -> bool:
    is_named_so = path.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts")
    return is_named_so and not any(map(stack.is_experts, module.modules()))


def forward(
    module: nn.Module, *args: Tensor, adapters: Sequence[stack.Adapter] = (), **kwargs: Tensor
) -> Tensor:
    """In place of the module's own. Under this name, a pickled model gets its class's back."""
    if stack.is_transformed():
        output: Tensor = type(module).forward(module, *args, **kwargs)
        return output
    # A family's own names for the arguments fail under transformers' default kernel too.
    names = ("hidden_states", "top_k_index", "top_k_weights")[len(args) :]
    hidden, chosen, weights = *args, *[kwargs[name] for name in names]
    return stack.run(module, hidden, chosen, weights, adapters=adapters)
