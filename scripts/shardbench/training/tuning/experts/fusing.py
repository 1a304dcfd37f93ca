"""Puts the fused pass in place of a model's own experts, and names those that must stay."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

from shardbench.training.internals import private_transformers
from shardbench.training.tuning import fallbacks, patches
from shardbench.training.tuning.experts import adapters as lora
from shardbench.training.tuning.experts import stack, trial

_STOCK = (None, "auto", "eager", "batched_mm", "grouped_mm")


def fuse(model: nn.Module) -> None:
    """Call it after PEFT. It leaves alone what is fused already."""
    for reason in _fuse(model, patches.of(model)):
        fallbacks.attach(model).add("experts", reason)


@contextmanager
def fused(model: nn.Module) -> Iterator[None]:
    """For a trial that comes before the tuning, since transformers' kernel refuses some widths."""
    own = patches.Patches()
    try:
        _fuse(model, own)
        yield
    finally:
        own.remove()


def _fuse(model: nn.Module, model_patches: patches.Patches) -> list[str]:
    """Returns what stays as it is, and why."""
    reasons = []
    for path, module in model.named_modules():
        kind = type(module).__name__
        if stack.is_experts(module):
            if reason := _fuse_experts(module, model_patches):
                reasons.append(f"{kind} run as they are, since {reason}")
        elif _holds_other_experts(path, module):
            reasons.append(f"{kind} does not use transformers' experts interface")

    wrappers: list[Any] = list(filter(lora.is_wrapper, model.modules()))
    wrappers = [own for own in wrappers if _takes_adapters(own.get_base_layer())]
    # A wrapper hands its adapters to the next one, so all change or none.
    if reason := next(filter(None, map(lora.why_not, wrappers)), None):
        return [*reasons, f"PEFT adds its adapters to their whole weights, since {reason}"]
    for wrapper in wrappers:
        if "forward" not in vars(wrapper):
            model_patches.set(wrapper, "forward", MethodType(lora.forward, wrapper))
    return reasons


def _fuse_experts(module: Any, model_patches: patches.Patches) -> str | None:
    if "forward" in vars(module):
        return "their forward has been replaced" if is_replaced(module) else None
    chosen = private_transformers.experts_implementation(module.config)
    if chosen not in _STOCK:
        return f"the model was given the implementation {chosen}"
    reason = trial.why_not(module)
    if not reason:
        model_patches.set(module, "forward", MethodType(forward, module))
    return reason


def is_replaced(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that is not one of ours."""
    own = vars(module).get("forward", forward)
    return not getattr(own, "__globals__", {}).get("__name__", "").startswith("shardbench.")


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
