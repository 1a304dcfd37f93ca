"""Divides a model by its tokens, once a trial has shown that only its attention mixes them.

The trial needs no other rank. It runs the decoder on all tokens, and then as the last rank would.
In place of each collective that rank gets what the first pass had there, and its own part must
equal that.
"""

from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.system.errors import RunError, TuningError
from shardbench.training.contract import Call, replay, structure
from shardbench.training.contract.balancing import Balancing
from shardbench.training.internals import private_torch
from shardbench.training.parallel import context_attention, trials
from shardbench.training.parallel.context import SplitContext
from shardbench.training.parallel.context_attention import ContextGroup
from shardbench.training.parallel.partition import Division
from shardbench.training.parallel.stages import PipelineStage
from shardbench.training.tuning import causal_lm, padding_trial, patches

_TOKENS = 300  # enough for layers that pool 128 at a time
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 5e-2


def divide(
    model: nn.Module,
    group: Any,
    device: torch.device,
    tensor_parallel: int,
    balancing: Balancing | None,
) -> Division:
    """Nothing changes until the division is applied. Raises `RunError` if it cannot be."""
    ranks = ContextGroup(group)
    require_only_attention_to_mix(model, ranks.size, device, tensor_parallel)
    split = SplitContext(model, ranks)

    def apply() -> None:
        split.wrap_decoder(patches.of(model))
        causal_lm.train_without_cache(model, split.blocks, also_in_evaluation=True)
        if balancing:
            balancing.of_all_tokens = split.whole

    def wrap_blocks(root: nn.Module, blocks: list[nn.Module]) -> None:
        gathering = blocks[-1:] if split.norm is None else []
        if isinstance(root, PipelineStage):  # it hands on all tokens, and so do routers' statistics
            gathering = blocks if balancing else blocks[-1:]
        split.wrap_blocks(blocks, gathering, patches.of(root))

    return Division({}, set(), apply, wrap_blocks, group)


class _RefusalError(Exception):
    """With the cause."""


class _Recording(ContextGroup):
    """A group of one rank."""

    def __init__(self) -> None:
        self.index, self.size = 0, 1
        self.seen: deque[Tensor] = deque()
        self.head_counts: set[int] = set()
        self._exchanges = 0

    def own_tokens(self, hidden: Tensor) -> Tensor:
        return hidden

    def all_tokens(self, own: Tensor, length: int) -> Tensor:
        self.seen.append(own.to("cpu", copy=True))
        return own

    def exchange(self, tensor: Tensor) -> Tensor:
        if self._exchanges % 4 == 0:  # queries, keys, values, and the output
            self.head_counts.add(tensor.shape[1])
        self._exchanges += 1
        return self.all_tokens(tensor, 0)


class _Replaying(ContextGroup):
    def __init__(self, size: int, seen: deque[Tensor], tolerance: float) -> None:
        self.index, self.size, self._seen, self._tolerance = size - 1, size, seen, tolerance

    def own_part(self, whole: Tensor, dim: int) -> Tensor:
        return whole.chunk(self.size, dim)[-1].contiguous()  # `arange` would count as the model's

    def own_tokens(self, hidden: Tensor) -> Tensor:
        return self.own_part(hidden, 1)

    def all_tokens(self, own: Tensor, length: int) -> Tensor:
        whole = self._seen.popleft()
        self.compare(own, self.own_part(whole, 1))
        return whole.to(own.device)

    def exchange(self, tensor: Tensor) -> Tensor:
        whole = context_attention.with_enough_heads(self._seen.popleft(), self.size)
        self.compare(tensor.transpose(1, 2), self.own_part(whole, 2).transpose(1, 2))
        return self.own_part(whole, 1).to(tensor.device)

    def compare(self, found: Tensor, expected: Tensor) -> None:
        """Rounding may send a token to another expert. But whatever looks back across the cut
        changes the first token behind it."""
        if found.shape == expected.shape:
            errors, sizes = (
                own.flatten(2).norm(dim=-1)[0] for own in (found.cpu() - expected, expected)
            )
            differs = ~(errors <= self._tolerance * sizes)
            if not differs[0] and 2 * differs.sum() <= len(differs):
                return
        raise _RefusalError("mixes positions outside transformers' attention function")


def require_only_attention_to_mix(
    model: nn.Module, size: int, device: torch.device, tensor_parallel: int = 1
) -> None:
    """Of a model that is not split yet. Raises `RunError` with the layer and the cause."""
    blocks = structure.find_blocks(model)
    decoder = causal_lm.decoder_of(model, blocks) if blocks else None
    pretrained = causal_lm.pretrained_models(model)
    if decoder is None or any(own.config.is_encoder_decoder for own in pretrained):
        raise RunError("unsupported", "context_parallel needs a decoder of transformers")
    recording = _Recording()
    SplitContext(model, recording).refuse_hooks()
    names = {module: name for name, module in decoder.named_modules()}
    running: list[nn.Module] = []
    """The block and its layer that are under way."""
    split_blocks: set[nn.Module] = set()
    most = min(_TOKENS, getattr(decoder.config, "max_position_embeddings", None) or _TOKENS)
    share = max(1, (most // size - 1) | 1)  # odd, so that a cut falls inside whatever is pooled
    tokens = torch.arange(share * size, device=device)[None] * 7
    tokens %= structure.shape_in_passes(decoder.get_input_embeddings().weight)[0]
    # transformers adds the hooks that collect these once, and they would go with the trial's own.
    options = {f"output_{name}": False for name in decoder.can_record_outputs}
    trial = trials.TensorTrial(decoder, Call((), {}), device)

    def enter(module: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
        running.append(module)
        if context_attention.NAME in kwargs:
            split_blocks.add(module)

    def leave(ranks: ContextGroup, module: nn.Module, _args: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if module not in blocks and isinstance(hidden, Tensor) and hidden.dim() == 3:
            ranks.all_tokens(hidden[:, -ranks.share_of(share * size) :], 0)
        running.pop()

    def run(ranks: ContextGroup) -> None:
        with ExitStack() as stack:
            stack.enter_context(trial.in_evaluation())
            stack.enter_context(private_torch.without_hooks(decoder.modules()))
            split, own_patches = SplitContext(model, ranks), patches.Patches()
            stack.callback(own_patches.remove)
            split.wrap_decoder(own_patches)
            split.wrap_blocks(blocks, blocks[-1:] if split.norm is None else [], own_patches)
            for module in (own for block in blocks for own in (block, *block.children())):
                module.register_forward_pre_hook(enter, with_kwargs=True)
                module.register_forward_hook(partial(leave, ranks))
            if ranks is not recording:
                stack.enter_context(padding_trial.NoOwnPositions(decoder, share))
            before = {own: dict(vars(own)) for own in nn.ModuleList(blocks).modules()}
            decoder(input_ids=tokens, use_cache=False, **options)
            for module, attributes in before.items():
                for name, value in vars(module).items():
                    if isinstance(value, Tensor) and value is not attributes.get(name):
                        running.append(module)  # a loss that is put aside, for one
                        raise _RefusalError(f"keeps {name}, which would have only a rank's tokens")

    try:
        run(recording)
        for heads in recording.head_counts:
            _require_to_divide(heads, size, tensor_parallel)
        if not recording.head_counts:
            raise _RefusalError("mixes positions without transformers' attention function")
        tolerance = _ROUNDED_TOLERANCE if replay.rounds_matmuls(device) else _TOLERANCE
        run(_Replaying(size, recording.seen, tolerance))
        if not split_blocks >= set(blocks):
            raise _RefusalError("does not hand its keyword arguments on to every block")
    except (RunError, TuningError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the model's own code may raise anything
        cause, first_line = str(error), str(error).strip().partition("\n")[0][:160]
        if not isinstance(error, _RefusalError):
            cause = f"fails on a share of the tokens ({type(error).__name__}: {first_line})"
        culprit = type(decoder).__name__
        if running:
            culprit = f"{names[running[-1]]} ({type(running[-1]).__name__})"
        reason = f"context_parallel would change this model's result: {culprit} {cause}"
        raise RunError("unsupported", reason) from error


def _require_to_divide(heads: int, size: int, tensor_parallel: int) -> None:
    if heads % (size * tensor_parallel):
        valid = [own for own in range(1, heads + 1) if heads % (own * tensor_parallel) == 0]
        nearest = sorted(sorted(valid, key=lambda own: max(own / size, size / own))[:2])
        reason = f"context_parallel={size} does not divide the {heads} attention heads"
        if tensor_parallel > 1:
            reason += f" that tensor_parallel={tensor_parallel} divides too"
        raise RunError("unsupported", f"{reason}. Nearest valid: {' or '.join(map(str, nearest))}")
