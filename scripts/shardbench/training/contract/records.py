"""Keeps the records that share a sample from seeing each other.

A model learns where they start from `position_ids`, from which transformers makes attention's mask.
Recurrent layers ignore those, so each gets the records as rows of their own. A trial then shows
whether that is all that this model needs.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardbench.training.contract.stand_ins import StandIns
from shardbench.training.record_groups import by_length
from shardbench.training.tuning import passes
from shardbench.training.tuning.compiling import never_compiled

# The first is long enough for layers that pool 128 tokens at a time. The others are short.
_TRIAL_LENGTHS = (259, 5, 5, 5, 5, 5, 5)
_TOLERANCE = 1e-3


def recurrent_layers(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """State-space and linear-attention layers are known by their short convolution."""
    found = []
    for block in blocks:
        for layer in block.children():
            if any(isinstance(part, nn.Conv1d) for part in list(layer.modules())[1:]):
                found.append(layer)
    return found


class _Rows:
    """A micro-batch's records as rows."""

    def __init__(self, position_ids: Tensor) -> None:
        self.shape = position_ids.shape
        starts = (position_ids.flatten() == 0).nonzero().flatten().tolist()
        self.groups, self.back = by_length([*starts, position_ids.numel()], position_ids.device)

    def is_by_token(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self.shape

    def take(self, value: Any, indices: Tensor) -> Any:
        return value.flatten(0, 1)[indices] if self.is_by_token(value) else value


class RecordsApart:
    """Runs a model's recurrent layers on one record to a row."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self._position_ids: Tensor | None = None
        self._rows: _Rows | None = None
        for layer in layers:
            layer.forward = partial(self._forward, layer.forward)

    def begin(self, position_ids: Tensor | None) -> None:
        """Before blocks run for a micro-batch."""
        if position_ids is not self._position_ids:
            self._position_ids = position_ids
            self._rows = None if position_ids is None else _Rows(position_ids)

    def checkpoint_contexts(
        self,
    ) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        """For torch's `checkpoint`. A pipeline recomputes after other micro-batches have begun."""
        return nullcontext(), self._resumed(self._position_ids, self._rows)

    @contextmanager
    def _resumed(self, position_ids: Tensor | None, rows: _Rows | None) -> Iterator[None]:
        self._position_ids, self._rows = position_ids, rows
        yield

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # On a flat row the tuning's kernels keep them apart, inside the compiled block.
        if passes.current.row or self._rows is None:
            return forward(*args, **kwargs)
        return self._by_rows(forward, *args, **kwargs)

    @never_compiled
    def _by_rows(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        rows = self._rows
        if rows is None or not any(map(rows.is_by_token, (*args, *kwargs.values()))):
            return forward(*args, **kwargs)
        outputs = []
        for indices in rows.groups:
            own = {name: rows.take(value, indices) for name, value in kwargs.items()}
            output = forward(*(rows.take(value, indices) for value in args), **own)
            outputs.append((output[0] if isinstance(output, tuple) else output).flatten(0, 1))
        hidden = torch.cat(outputs)[rows.back].unflatten(0, rows.shape)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def rotate_by_record(model: nn.Module) -> bool:
    """LongRoPE has other frequencies beyond a length, and chooses by the batch's longest record.

    Returns whether the model has it.
    """

    def by_record(forward: Any, limit: int, hidden: Tensor, position_ids: Tensor) -> Any:
        record = (position_ids == 0).flatten().cumsum(0)
        is_long = (record.bincount()[record] > limit).view(*position_ids.shape, 1)
        short = forward(hidden, position_ids.clamp(max=limit - 1))
        long = forward(hidden, position_ids)
        return tuple(torch.where(is_long, *pair) for pair in zip(long, short, strict=True))

    found: list[Any] = [m for m in model.modules() if getattr(m, "rope_type", None) == "longrope"]
    for module in found:
        limit = module.config.rope_parameters["original_max_position_embeddings"]
        module.forward = partial(by_record, module.forward, limit)
    return bool(found)


@torch.no_grad()
def interact(
    model: nn.Module, blocks: Iterable[nn.Module], vocab: int, seq_len: int, device: torch.device
) -> bool:
    """Whether a record gives other values behind another record than alone, after any block.

    `model` takes `input_ids` and `position_ids`, and runs in fp32 on stand-ins for its weights.
    """
    first, *later = _TRIAL_LENGTHS
    length = min(later[0], seq_len // 2)
    count = min(len(later), (seq_len - 1) // length)
    first = min(first, seq_len - count * length)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocab, (1, first + count * length), generator=generator).to(device)
    positions = torch.cat([torch.arange(first), torch.arange(length).repeat(count)]).to(device)
    weights = StandIns(torch.float32, device, keeps_scale=True).of(model)

    def values(**arguments: Tensor) -> list[Tensor]:
        """(record, position, width) after each block, and at the end."""
        seen: list[Any] = []
        with ExitStack() as hooks, sdpa_kernel(SDPBackend.MATH):
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(lambda *io: seen.append(io[-1])))
            seen.append(
                torch.func.functional_call(model, weights, (), arguments, tie_weights=False)
            )
        found = []
        for output in seen:
            hidden = output[0] if isinstance(output, tuple | list) else output
            if isinstance(hidden, Tensor) and hidden.shape[:2] == arguments["input_ids"].shape:
                found.append(hidden.flatten(0, 1)[-count * length :].reshape(count, length, -1))
        return found

    packed = values(input_ids=tokens, position_ids=positions[None])
    alone = values(input_ids=tokens[0, first:].view(count, length))
    differs = torch.zeros(count, dtype=torch.bool, device=device)
    for ours, theirs in zip(packed, alone, strict=True):
        differs |= ~((ours - theirs).norm(dim=-1) <= _TOLERANCE * theirs.norm(dim=-1)).all(1)
    # Rounding may send a token of one record to another expert.
    return int(differs.sum()) >= min(2, count)
