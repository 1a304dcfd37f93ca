"""Dropout under tensor parallelism, as in Megatron-LM.

The ranks of a group share one stream of random numbers, so they drop the same of the hidden states,
which they all hold. Between a layer that splits its outputs and the one that sums them again, each
rank has other heads or channels. There it draws from a stream of its own.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from shardbench.training.tuning import patches, survey
from shardbench.training.tuning.compiling import never_compiled

_SEEDS = 2**31  # the CPU's generator takes only 32 bits of a seed


def may_drop(blocks: Iterable[nn.Module]) -> bool:
    """A person's own code may draw numbers without any sign of it."""
    modules = list(nn.ModuleList(blocks).modules())
    if any(map(patches.is_own_code, modules)):
        return True
    return any(attributes[name] for attributes, name in survey.noise_rates(modules))


def shared_seed() -> int:
    return int(torch.randint(_SEEDS, (), device="cpu"))


def install(
    model: nn.Module,
    splits: Callable[[nn.Module], bool],
    sums: Callable[[nn.Module], bool],
    index: int,
    device: torch.device,
) -> None:
    """`index` is this rank's in its group."""
    stream = _OwnStream(index, device)
    for parent in model.modules():
        splitting = list(filter(splits, parent.children()))
        summing = list(filter(sums, parent.children()))
        if not splitting or not summing:  # such as the parent of the output head
            continue
        for layer in splitting:
            layer.register_forward_hook(stream.enter)
        for layer in summing:
            layer.register_forward_pre_hook(stream.leave)
        # Recomputation ends a pass with an exception, once it has all that it needs.
        parent.register_forward_hook(stream.leave, always_call=True)


class _OwnStream:
    """Its seed comes from the shared stream each time. So it has no state of its own that
    recomputation or a checkpoint would have to restore."""

    def __init__(self, index: int, device: torch.device) -> None:
        self._index = index
        self._generator = torch.default_generator
        if device.type == "cuda":
            self._generator = torch.cuda.default_generators[torch.cuda.current_device()]
        self._shared_state: Tensor | None = None

    @never_compiled
    def enter(self, layer: nn.Module, *_: object) -> None:
        if layer.training and self._shared_state is None:
            seed = shared_seed()
            self._shared_state = self._generator.get_state()
            self._generator.manual_seed(seed + self._index)

    @never_compiled
    def leave(self, *_: object) -> None:
        if self._shared_state is not None:
            self._generator.set_state(self._shared_state)
            self._shared_state = None
