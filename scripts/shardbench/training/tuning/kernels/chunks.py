"""Linear attention in plain torch, a chunk of tokens at a time.

For each token a head's state S, of (key width, value width), decays and takes in a value:

    S = exp(decay) S;    S += key (value - S' key)' beta;    output = S' query

That is the delta rule. Without `beta` it is S += key value', as in Mamba 2. Over a chunk either
comes to S = transition S + inflow, so only that one product has to run in order.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardbench.training.internals import private_compiler
from shardbench.training.tuning.kernels import opaque

_CHUNK = 64
# It leaves 1e-26 of the state. Sums of a larger one would round the other tokens' decays away.
_FORGET = -60.0


def reference(bounds: Tensor | None, *operands: Tensor) -> Tensor:
    """In fp32. Autograd can go through it."""
    with torch.autocast(operands[0].device.type, enabled=False):
        output = opaque.by_record(_on_rows, [own.float() for own in operands], bounds)
    return output.to(operands[0].dtype)


def compiled(bounds: Tensor | None, *operands: Tensor) -> Tensor:
    """With matmuls in the operands' dtype. A record begins by forgetting the one before."""
    query, key, value, decay, *beta = operands
    if bounds is not None:
        starts = opaque.record_starts(query, bounds)
        is_first = starts == torch.arange(len(starts), device=starts.device)
        decay = decay.masked_fill(is_first[:, None, None], _FORGET)
    return _on_rows(query, key, value, decay, *beta, terms=_compiled_terms)


def _compiled_terms(*chunks: Tensor) -> Any:
    for own in chunks:
        private_compiler.prefer_any_size(own, 0)
        private_compiler.prefer_any_size(own, 1)
    return opaque.compiled(_terms)(*chunks)


def _terms(*chunks: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of each chunk: the transition, the inflow, what reads the state with which it begins, and
    the output if that state were 0.

    From (row, chunk, token, head, width) to (chunk, row * head, ...).
    """
    query, key, value, decay, *beta = (own.permute(1, 0, 3, 2, 4).flatten(1, 2) for own in chunks)
    dtype, width = query.dtype, key.shape[-1]
    total = decay.cumsum(-2)  # (..., token, 1 or key width)
    is_later = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=key.device).triu(1)[..., None]
    between = (total[..., None, :] - total[..., None, :, :]).masked_fill(is_later, -torch.inf).exp()

    def with_earlier_keys(vectors: Tensor) -> Tensor:
        if decay.shape[-1] == 1:
            return (vectors @ key.mT) * between[..., 0]
        return (vectors[..., None, :] * between * key[..., None, :, :]).sum(-1)

    scores = with_earlier_keys(query).to(dtype)
    readers = query * total.exp()
    writers = (key * (total[..., -1:, :] - total).exp()).to(dtype).mT
    transition = total[..., -1, :, None].exp()  # as the diagonal of a matrix
    if beta:
        # Each value is corrected by what the earlier ones have written: a triangular system.
        system = (with_earlier_keys(key) * beta[0]).tril(-1)
        identity = torch.eye(_CHUNK, device=key.device).expand_as(system)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        inverse = inverse * beta[0].mT
        erasers = inverse.to(dtype) @ (key * total.exp()).to(dtype)
        value = inverse.to(dtype) @ value
        readers = readers - scores @ erasers
        transition = transition * torch.eye(width, device=key.device) - writers @ erasers
    return transition, writers @ value, readers.to(dtype), scores @ value


def _on_rows(*operands: Tensor, terms: Callable[..., Any] = _terms) -> Tensor:
    """The query, key, value, decay and perhaps beta, each (row, token, head, width)."""
    rows, length = operands[0].shape[:2]
    count = max(2, -(-length // _CHUNK))  # the compiler takes a size of 1 for a constant
    if missing := count * _CHUNK - length:
        operands = tuple(F.pad(own, (0, 0, 0, 0, 0, missing)) for own in operands)
    transition, inflow, readers, output = terms(*(o.unflatten(1, (-1, _CHUNK)) for o in operands))
    output = output + readers @ _States.apply(transition, inflow, False)
    return torch.unflatten(output, 1, (rows, -1)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length]


class _States(torch.autograd.Function):
    """The state before each chunk. Its gradient is the same recurrence in the other direction."""

    @staticmethod
    def forward(ctx: Any, transition: Tensor, inflow: Tensor, backwards: bool) -> Tensor:
        # In fp32, since 16 bits would round a slow decay to none.
        states = torch.empty_like(
            inflow, dtype=torch.float32, memory_format=torch.contiguous_format
        )
        steps = list(zip(states, transition, strict=True))
        if backwards:
            states[-1], states[:-1] = 0, inflow[1:]
            steps.reverse()
        else:
            states[0], states[1:] = 0, inflow[:-1]
        add_product = Tensor.addcmul_ if transition.shape[-1] == 1 else Tensor.baddbmm_
        for (before, matrix), (after, _) in pairwise(steps):
            add_product(after, matrix, before)
        states, ctx.backwards = states.to(inflow.dtype), backwards
        ctx.save_for_backward(transition, states)
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        transition, states = ctx.saved_tensors
        is_diagonal = transition.shape[-1] == 1
        transposed = transition if is_diagonal else transition.mT
        of_inflow = _States.apply(transposed, gradients[0], not ctx.backwards)
        if is_diagonal:
            return (of_inflow * states).float().sum_to_size(transition.shape), of_inflow, None
        return of_inflow @ states.mT, of_inflow, None
