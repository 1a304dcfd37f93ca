"""Runs the decoder once for several micro-batches of a step, to spare Python's work and gathers.

Each micro-batch still gets its own call, outputs, loss and backward pass. The first call computes
the hidden states of all. The backward passes stop at those, but for the last, which takes the
others' gradients along through the decoder. So it suits only a loop that, between the
micro-batches, neither changes the model nor reads its gradients.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardbench.training.tuning import passes, patches
from shardbench.training.tuning.padding import FlatRow, Tokens, Unpadded
from shardbench.training.tuning.recompute import AutoRecompute

Arguments = Mapping[str, Any]
_TokensOf = Callable[[Arguments, passes.Targets | None], Tokens | None]

_FOR_THE_DECODER = ("input_ids", "attention_mask", "position_ids")
_FOR_THE_LOSS = (
    "labels",
    "shift_labels",
    "completion_mask",
    "ref_chosen_logps",
    "ref_rejected_logps",
)
_ATTRIBUTE = "_shardbench_merger"
_MOST_TOKENS = 1 << 14  # a longer row keeps a GPU busy anyway


class Merger:
    def __init__(self, model: nn.Module, memory: AutoRecompute) -> None:
        """It does nothing until a loop tells it what to expect."""
        patches.of(model).set(model, _ATTRIBUTE, self)
        self.agrees_on: torch.device | None = None
        """Where the blocks hold collectives, all ranks merge alike. This is the device for that."""
        self._memory = memory
        self._batches: Sequence[Arguments] = []
        self._waiting: deque[Arguments] = deque()
        """The micro-batches whose hidden states are computed, and not yet asked for."""
        self._outputs: deque[Callable[[], Any]] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model runs untuned."""
        return tuple, ()

    def expect(self, batches: Sequence[Arguments]) -> None:
        """The micro-batches of the next step, on the device."""
        self._batches, self._memory.measures_flat_rows = batches, bool(batches)
        self._waiting.clear()
        self._outputs.clear()

    def following(
        self, arguments: Arguments, tokens: Tokens | None, tokens_of: _TokensOf
    ) -> list[tuple[Arguments, Tokens]]:
        """The micro-batches after this call's that join its pass. Without `tokens` none may."""
        found = [] if tokens is None else self._that_fit(arguments, tokens, tokens_of)
        if self.agrees_on and len(self._batches) > 1:
            fewest = torch.tensor(len(found), device=self.agrees_on)
            dist.all_reduce(fewest, dist.ReduceOp.MIN)
            del found[int(fewest) :]
        self._waiting.extend(later for later, _ in found)
        return found

    def _that_fit(
        self, arguments: Arguments, tokens: Tokens, tokens_of: _TokensOf
    ) -> list[tuple[Arguments, Tokens]]:
        places = [
            place for place, batch in enumerate(self._batches) if _is_call_of(batch, arguments)
        ]
        found: list[tuple[Arguments, Tokens]] = []
        if len(places) != 1:
            return found
        keys = self._batches[places[0]].keys() & _FOR_THE_DECODER
        length, slots = len(tokens), tokens.is_real.size
        for batch in self._batches[places[0] + 1 :]:
            if batch.keys() - _FOR_THE_LOSS != keys:
                break
            later = {**arguments, **{name: batch[name] for name in keys}}
            targets = None
            if "labels" in batch:
                targets = passes.Targets(batch["labels"], batch.get("shift_labels"))
            if (own := tokens_of(later, targets)) is None:
                break
            length, slots = length + len(own), max(slots, own.is_real.size)
            if length > _MOST_TOKENS or not self._memory.fits(
                length, slots, later["input_ids"].device
            ):
                break
            found.append((later, own))
        return found

    def share_out(self, output: Any, row: FlatRow) -> Any:
        """Returns the first micro-batch's output, and keeps the others."""
        hidden = output.last_hidden_state.squeeze(0)[: row.length - row.filler]  # (token, width)
        earlier = hidden.detach().split([len(batch.tokens) for batch in row.batches])[:-1]
        ends = [piece.detach().requires_grad_(hidden.requires_grad) for piece in earlier]

        def output_of(batch: Unpadded, piece: Tensor | None) -> Callable[[], Any]:
            def make() -> Any:
                flat = _Last.apply(hidden, ends) if piece is None else piece.clone()
                padded = batch.restore(flat).unflatten(0, batch.tokens.shape)
                return type(output)(last_hidden_state=padded)

            return make

        self._outputs.extend(map(output_of, row.batches, [*ends, None]))
        return self._outputs.popleft()()

    def take(self, arguments: Arguments) -> Any:
        """This call's output, if an earlier one has computed it."""
        if not self._outputs:
            return None
        if not _is_call_of(self._waiting.popleft(), arguments):
            raise RuntimeError(
                "a merged micro-batch has changed. Set trainer.tuning = {'merge': False}"
            )
        return self._outputs.popleft()()


def of(model: nn.Module) -> Merger | None:
    """If the model's engine allows merging."""
    return vars(model).get(_ATTRIBUTE) or None


def _is_call_of(batch: Arguments, arguments: Arguments) -> bool:
    has_ids = "input_ids" in arguments and arguments.get("return_dict", True)
    return has_ids and all(batch.get(name) is arguments.get(name) for name in _FOR_THE_DECODER)


class _Last(torch.autograd.Function):
    """The last micro-batch's hidden states. Its gradient is that of all."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, earlier: list[Tensor]) -> Tensor:
        ctx.earlier = earlier
        return hidden[sum(map(len, earlier)) :].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        earlier = [torch.zeros_like(end) if end.grad is None else end.grad for end in ctx.earlier]
        return torch.cat([*earlier, gradients[0]]), None
