"""Selective recomputation: a block keeps the outputs of its matmuls and its attention, and computes
the rest again in the backward pass.

A compiled block follows torch's own policy. torch's contexts for an uncompiled one give wrong
gradients if a kept output is then changed in place, as ZeRO-3's linear layer adds its bias. So
those are ours.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from shardbench.training.contract import replay
from shardbench.training.internals.private_torch import (
    TorchDispatchMode,
    tree_leaves,
    tree_map_only,
)

# By name, since each device has operators of its own. `bmm` is not among them: it makes unfused
# attention's scores, which are the very values that are too large to keep.
_DEAR = re.compile(r"::(mm|addmm|_scaled_mm\w*|_?grouped_mm)$|attention|attn")
_IN_PLACE = re.compile(r"_(\.\w+)?$")  # also collectives, whose schemas do not say so

Contexts = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]


def recompute_selectively(
    blocks: Iterable[nn.Module], *, contexts: Callable[[], Contexts] | None = None
) -> None:
    """Call it before the blocks are compiled or tuned. `contexts` is a further `context_fn`."""
    context_fn = partial(_contexts, contexts)
    for block in blocks:
        block.forward = partial(
            checkpoint, block.forward, use_reentrant=False, context_fn=context_fn
        )


@cache
def _is_dear(operator: Any) -> bool:
    return bool(_DEAR.search(operator.name()))


def _policy(_context: object, operator: Any, *_args: object, **_kwargs: object) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if _is_dear(operator) else CheckpointPolicy.PREFER_RECOMPUTE


def _contexts(further: Callable[[], Contexts] | None) -> Contexts:
    if torch.compiler.is_compiling() or get_proxy_mode():  # the backward pass is being traced
        return cast(Contexts, create_selective_checkpoint_contexts(_policy))
    kept: deque[_Kept] = deque()
    if further is None:
        return _Keeping(kept), _Reusing(kept)
    forward, again = further()
    return _both(forward, _Keeping(kept)), _both(again, _Reusing(kept))


@contextmanager
def _both(outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]) -> Iterator[None]:
    with outer, inner:
        yield


@dataclass
class _Kept:
    output: Any
    """None once it has been changed."""
    random_state: Any = None
    """After an operator that may draw numbers, so that later dropout draws the same again."""


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Keeping(TorchDispatchMode):
    def __init__(self, kept: deque[_Kept]) -> None:
        super().__init__()
        self._kept = kept
        self._by_storage: dict[UntypedStorage, _Kept] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if _is_dear(func):
            kept = _Kept(tree_map_only(Tensor, Tensor.detach, output))
            if torch.Tag.nondeterministic_seeded in func.tags:
                kept.random_state = replay.random_state(args[0].device)
            self._kept.append(kept)
            self._by_storage |= {tensor.untyped_storage(): kept for tensor in _tensors(output)}
        elif _IN_PLACE.search(func.name()) or "out" in (kwargs or {}):
            for tensor in _tensors((kwargs or {}).get("out", args[:1])):
                if changed := self._by_storage.get(tensor.untyped_storage()):
                    changed.output = None
        return output

    def __exit__(self, *error: Any) -> None:
        self._by_storage.clear()  # or it would hold them all to the end of the backward pass
        super().__exit__(*error)


class _Reusing(TorchDispatchMode):
    def __init__(self, kept: deque[_Kept]) -> None:
        super().__init__()
        self._kept = kept

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept = self._kept.popleft() if _is_dear(func) and self._kept else None
        if kept is None or kept.output is None:
            return func(*args, **(kwargs or {}))
        if kept.random_state:
            replay.restore_random(kept.random_state)
        return kept.output

    def __exit__(self, *error: Any) -> None:
        self._kept.clear()  # torch stops early, and a second backward pass starts from the first
        super().__exit__(*error)
