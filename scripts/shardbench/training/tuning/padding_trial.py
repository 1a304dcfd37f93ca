"""Finds out whether a decoder gives the same values with our layers, as on a flat row.

It runs a few short records both ways, on random weights in fp32, so that it needs no shard of
another rank, and no path is hidden by a weight that starts at zero.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from shardbench.training.contract import chain, replay
from shardbench.training.contract.stand_ins import StandIns, is_quantised
from shardbench.training.internals import private_deepspeed, private_torch, private_transformers
from shardbench.training.tuning import passes
from shardbench.training.tuning.kernels.attention import Records
from shardbench.training.tuning.padding import FlatRow, Tokens
from shardbench.training.tuning.varlen import UnsupportedError

# With the filler they add up to 29, which is unlikely to be any other size in a model.
_LENGTHS, _FILLER, _WIDTH = (4, 7, 3, 5, 4), 6, 8
_WHOLE_ROWS = torch.Size([len(_LENGTHS), _WIDTH])
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 5e-2
_InForce = Callable[[FlatRow | None], AbstractContextManager[None]]


class BatchKind(NamedTuple):
    """What a family's code may treat differently."""

    training: bool
    noise: tuple[bool, ...]
    is_packed: bool
    pads_left: bool
    has_positions: bool


class Verdict(NamedTuple):
    why_not: str | None
    draws_random_numbers: bool = False


def run(
    decoder: Any,
    kind: BatchKind,
    device: torch.device,
    in_force: _InForce,
    is_flat: bool = True,
) -> Verdict:
    """The decoder's `forward` must pass its arguments on as they are."""
    before = replay.random_state(device)
    config = decoder.config
    with ExitStack() as stack:
        for context in (
            replay.drawing_from(before),
            replay.keeping_attributes(decoder),
            private_torch.without_hooks(decoder.modules()),
            private_deepspeed.without_gathering(decoder.modules()),
            passes.changed(compiles=False, is_trial=True),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            sdpa_kernel(SDPBackend.MATH),
            private_transformers.taking_references(True),
        ):
            stack.enter_context(context)
        # flash has no fp32. Unlike sdpa it has sinks and soft-capping, as eager attention does.
        if private_transformers.attention_implementation(config) != "sdpa":
            stack.enter_context(private_transformers.attending_with(config, "eager"))
        try:
            weights = StandIns(torch.float32, device, keeps_scale=True).of(
                decoder, keeps_quantised=True
            )
            weights |= {
                name: own.to(device, copy=True)
                for name, own in chain.owned_buffers(decoder).items()
            }
            stack.enter_context(private_torch.with_tensors(decoder, weights))
            return _compare(decoder, kind, device, in_force, before, is_flat)
        except UnsupportedError as error:
            return Verdict(str(error))
        except Exception as error:  # the model's own code may raise anything
            if Records.__name__ in str(error):
                return Verdict("its attention needs a mask")
            first_line = str(error).strip().partition("\n")[0][:120]
            where = "on a flat row" if is_flat else "with our kernels"
            return Verdict(f"it fails {where} ({type(error).__name__}: {first_line})")


def _compare(
    decoder: Any,
    kind: BatchKind,
    device: torch.device,
    in_force: _InForce,
    random_state: replay.RandomState,
    is_flat: bool,
) -> Verdict:
    mask, positions = _example(kind) if is_flat else (None, None)
    shape = next((own.shape for own in (mask, positions) if own is not None), _WHOLE_ROWS)
    embedding = decoder.get_input_embeddings()
    ids = (torch.arange(shape.numel(), device=device) * 7 % len(embedding.weight)).view(shape)
    given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    arguments = {name: own.to(device) for name, own in given.items() if own is not None}
    # transformers adds the hooks that collect these once, and they would go with the trial's own.
    options = {f"output_{name}": False for name in decoder.can_record_outputs} | {
        "return_dict": True
    }
    padded = decoder(**arguments, use_cache=False, **options).last_hidden_state
    draws = any(not generator.get_state().equal(state) for generator, state in random_state)

    replay.restore_random(random_state)
    if not is_flat:
        with in_force(None):
            found = decoder(**arguments, use_cache=False, **options).last_hidden_state
        differs = _differ(decoder, found, padded)
        return Verdict("it gives other values with our kernels" if differs else None, draws)

    row = FlatRow([Tokens(shape, mask, positions)], device, _FILLER)
    embedded = row.join([embedding(ids)])
    # However little of the first record reaches the others, they become NaN too.
    embedded[: _LENGTHS[0]] = torch.nan
    with in_force(row), NoOwnPositions(decoder, row.length), _NoOwnDraws():
        flat = decoder(**flat_arguments(row, embedded), **options).last_hidden_state

    found, expected = (
        own[_LENGTHS[0] :] for own in (flat[0, :-_FILLER], row.batches[0].flatten(padded))
    )
    if found.isnan().any():
        return Verdict("its layers carry values from one record of a row to the next")
    if _differ(decoder, found.split(_LENGTHS[1:]), expected.split(_LENGTHS[1:])):
        return Verdict("it gives other values for a flat row")
    return Verdict(None, draws)


def _differ(decoder: nn.Module, found: Iterable[Tensor], expected: Iterable[Tensor]) -> bool:
    """Each has a (token, width) for each record."""
    is_rounded, differing = any(map(is_quantised, decoder.parameters())), 0
    for ours, theirs in zip(found, expected, strict=True):
        is_rough = is_rounded or replay.rounds_matmuls(ours.device)
        allowed = (_ROUNDED_TOLERANCE if is_rough else _TOLERANCE) * theirs.norm(dim=-1)
        differing += not ((ours - theirs).norm(dim=-1) <= allowed).all()
    return differing > 1  # rounding may send a token of one record to another expert


def flat_arguments(row: FlatRow, embedded: Tensor) -> dict[str, Any]:
    """Without a mask, transformers would wait for the device, to look for packed records."""
    return {
        "inputs_embeds": embedded[None],
        "position_ids": row.positions,
        "attention_mask": torch.ones_like(row.positions, dtype=torch.bool),
        "use_cache": False,
    }


def _example(kind: BatchKind) -> tuple[Tensor | None, Tensor | None]:
    """Its mask and its positions."""
    if kind.is_packed:
        return None, torch.cat([torch.arange(length) for length in _LENGTHS])[None]
    mask = (torch.arange(_WIDTH) < torch.tensor(_LENGTHS)[:, None]).long()
    if kind.pads_left:
        mask = mask.flip(1)
    return mask, (mask.cumsum(1) - 1).clamp(min=0) if kind.has_positions else None


class NoOwnPositions(TorchFunctionMode):
    """Some attention layers number the row's tokens themselves, to scale queries far into it.

    The trial is too short to show that in the values.
    """

    def __init__(self, decoder: nn.Module, length: int) -> None:
        super().__init__()
        self._length, self._in_attention = length, False
        # These go when the trial gives the modules their own hooks back.
        for module in decoder.modules():
            if hasattr(module, "is_causal"):
                module.register_forward_pre_hook(lambda *_: setattr(self, "_in_attention", True))
                module.register_forward_hook(lambda *_: setattr(self, "_in_attention", False))

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.arange and self._in_attention and len(result) == self._length:
            raise UnsupportedError("its attention counts positions along the row")
        return result


class _NoOwnDraws(private_torch.TorchDispatchMode):
    """Only `nn.Dropout` knows how to draw for the padding too. Noise in a router, for one, would
    go to other tokens, and change too few of the trial's to show."""

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func)
        if is_random and any(own.numel() > 1 for own in private_torch.tree_leaves(result)):
            raise UnsupportedError("it would draw other random numbers for a flat row")
        return result
