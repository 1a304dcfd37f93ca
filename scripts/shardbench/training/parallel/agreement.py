"""Ranks that split one model must start from the same weights, and be given the same batches.

Nothing else would notice if they did not: each would add its share to the others' all the same.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from shardbench.system.errors import TuningError
from shardbench.training.contract import replay, structure
from shardbench.training.internals import private_torch
from shardbench.training.parallel.layers import ColumnLinear
from shardbench.training.tuning import causal_lm, patches
from shardbench.training.tuning.backward_hooks import tensors_in
from shardbench.training.tuning.compiling import never_compiled

_OTHER_BATCHES = (
    "ranks that split one model between them were given different batches. They must read the same "
    "share of the data, in the same order. Give the sampler the one that tuned.data_share(model) "
    "names, in place of the rank and the world size"
)


def _checksum(tensor: Tensor, by_position: bool) -> Tensor:
    """Of its bits, modulo 2^64, and so the same on every device."""
    flat = tensor.detach().to_dense().reshape(-1).contiguous().view(torch.uint8)
    if len(flat) % 8 or flat.storage_offset() % 8:
        flat = torch.cat([flat, flat.new_zeros(-len(flat) % 8)])
    words = flat.view(torch.int64)
    if by_position:
        places = torch.arange(len(words), device=words.device)
        words = (words ^ (words >> 29) ^ places) * (places * 0x2545F4914F6CDD1D | 1)
    return words.sum()


def _digest(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1


class StartingWeights:
    """Compares them by name, between all ranks that have each."""

    def __init__(self, model: nn.Module, values: Callable[[Any], Tensor] | None) -> None:
        self._given, self._checksums = values, {}
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        known = chain(model.named_buffers(), () if values else model.named_parameters())
        for name, tensor in known:
            self._checksums[name] = _checksum(tensor, by_position=False)

    def value_of(self, parameter: nn.Parameter) -> Tensor:
        """In place of `values`, which may draw anew each time that it is asked."""
        assert self._given is not None
        value = self._given(parameter)
        self._checksums[self._names[parameter]] = _checksum(value, by_position=False)
        return value

    def require_the_same(self) -> None:
        """Of those that have been seen since the last call."""
        own = {name: int(checksum) for name, checksum in self._checksums.items()}
        self._checksums = {}
        first: dict[str, tuple[int, int]] = {}
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, own)
        for rank, checksums in enumerate(by_rank):
            for name, checksum in checksums.items():
                other, expected = first.setdefault(name, (rank, checksum))
                if checksum != expected:
                    raise TuningError(
                        f"ranks {other} and {rank} start from different values of {name}. Under a "
                        "layout all must have the same: load them, or call torch.manual_seed with "
                        "one seed on every rank before you build the model"
                    )


def require_the_same_batch(
    batch: object, groups: Sequence[Any], sharing: Any, device: torch.device
) -> None:
    """Raises on all ranks of the groups. It waits for the device.

    It also gives the group `sharing` its first rank's random state, if a program has seeded
    them apart. They must drop the same of the hidden states, and sample the same tokens.
    """
    tensors = list(tensors_in(batch))
    generator, state = replay.random_state(device)[-1]
    shapes = repr([(own.shape, own.dtype) for own in tensors]).encode()
    digests = torch.tensor([_digest(shapes), _digest(state.numpy().tobytes())]).to(device)
    for number, tensor in enumerate(tensors):
        digests[0] += _checksum(tensor, by_position=True).to(device) * (2 * number + 1)
    extremes, draws_apart = torch.stack([digests, ~digests]), False
    for group in groups:
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        has_other_batches, has_other_state = (extremes[0] != ~extremes[1]).tolist()
        draws_apart |= has_other_state and group is sharing
    if has_other_batches:
        raise TuningError(_OTHER_BATCHES)
    if draws_apart:
        state = state.to(device)
        dist.broadcast(state, group=sharing, group_src=0)
        generator.set_state(state.cpu())


def check_every_pass(model: nn.Module, group: Any, device: torch.device) -> None:
    """A pass may begin at any module around the blocks. The outermost one compares."""
    outermost: nn.Module | None = None
    splits_heads = any(isinstance(module, ColumnLinear) for module in model.modules())

    @never_compiled
    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal outermost
        by_default = getattr(getattr(module, "config", None), "output_attentions", False)
        if splits_heads and (kwargs.get("output_attentions") or by_default):
            raise TuningError("output_attentions would have only this rank's heads")
        if (outermost is None or module is model) and not private_torch.in_backward():
            outermost = module
            # A key-value cache has each rank's own heads.
            given = [own for own in (*args, *kwargs.values()) if not causal_lm.holds_cache([own])]
            require_the_same_batch(given, [group], group, device)

    @never_compiled
    def after(module: nn.Module, _args: object, _output: object) -> None:
        nonlocal outermost
        if module is outermost:
            outermost = None

    first_block, model_patches = structure.find_blocks(model)[0], patches.of(model)
    for module in model.modules():
        if first_block in structure.descendants(module):
            model_patches.add_hook(module.register_forward_pre_hook(before, with_kwargs=True))
            model_patches.add_hook(module.register_forward_hook(after, always_call=True))
