"""Joins torch's fake process group, and answers its collectives ourselves.

Every collective ends in one of the dispatcher's `c10d` operators, whether it began in
torch.distributed, in DeepSpeed, in a functional collective or in compiled code. So that is the one
place that sees them all. The fake backend's own kernels would not do: what they write differs from
one release to the next, and a receive writes nothing.
"""

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from shardbench.jobs.rehearsal.peers import Peers

_kept: list[object] = []
"""torch holds these only weakly."""


class _EchoStore(dist.Store):
    """Whatever this rank asks of another one, that one has said what this one said last."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}
        self._last = b""

    def set(self, key: str, value: Any) -> None:
        self._values[key] = self._last = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        return self._values.get(key, self._last)


def join_fake_group() -> None:
    """As the rank, and of as many ranks, as the usual variables say."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (it registers the backend)

    _kept.append(store := _EchoStore())
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=store)


class _Work(dist.Work):
    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._finish: Callable[[], None] | None = finish

    def wait(self, timeout: object = None) -> bool:
        finish, self._finish = self._finish, None
        if finish:
            finish()
            _unwaited.discard(self)
        return True

    def is_completed(self) -> bool:
        return self.wait()


_unwaited: set[_Work] = set()
"""Without its Python half, a `Work` would lose our `wait`."""


def _work(finish: Callable[[], None] | None) -> Any:
    if finish is None:
        return torch._C._distributed_c10d.FakeWork().boxed()
    work = _Work(finish)
    _unwaited.add(work)
    return work.boxed()


class _Operators:
    """Each method has the name and the schema of an operator. A default is never passed."""

    def __init__(self, peers: "Peers") -> None:
        self._peers = peers

    def _call(self, method: Callable[..., Any], group: Any, overlaps: bool, *args: Any) -> Any:
        with torch.no_grad():
            return _work(method(dist.ProcessGroup.unbox(group), overlaps, *args))

    def allreduce_(
        self, tensors: Any, group: Any, op: Any, _sparse: Any, async_op: bool = True, *_: Any
    ) -> Any:
        return tensors, self.allreduce_coalesced_(tensors, group, op, async_op)

    def allreduce_coalesced_(
        self, tensors: Any, group: Any, op: Any, async_op: bool = True, *_: Any
    ) -> Any:
        return self._call(self._peers.all_reduce, group, async_op, tensors, _sums(op))

    def reduce_(
        self, tensors: Any, group: Any, op: Any, _r: int, _t: int, async_op: bool = True, *_: Any
    ) -> Any:
        return self._call(self._peers.all_reduce, group, async_op, tensors, _sums(op), "reduce")

    def _allgather_base_(
        self, output: Tensor, own: Tensor, group: Any, async_op: bool = True, *_: Any
    ) -> Any:
        return output, self.allgather_into_tensor_coalesced_([output], [own], group, async_op)

    def allgather_into_tensor_coalesced_(
        self, outputs: Any, own: Any, group: Any, async_op: bool = True
    ) -> Any:
        return self._call(self._peers.all_gather, group, async_op, outputs, own)

    def allgather_(self, outputs: Any, own: Any, group: Any, async_op: bool = True, *_: Any) -> Any:
        return outputs, self._call(self._peers.all_gather, group, async_op, outputs, own)

    def allgather_coalesced_(
        self, by_rank: Any, own: Any, group: Any, async_op: bool = True
    ) -> Any:
        outputs = list(map(list, zip(*by_rank, strict=True)))
        return self._call(self._peers.all_gather, group, async_op, outputs, own)

    def _reduce_scatter_base_(
        self, output: Tensor, whole: Tensor, group: Any, op: Any, async_op: bool = True, *_: Any
    ) -> Any:
        return output, self.reduce_scatter_tensor_coalesced_([output], [whole], group, op, async_op)

    def reduce_scatter_tensor_coalesced_(
        self, outputs: Any, inputs: Any, group: Any, op: Any, async_op: bool = True, *_: Any
    ) -> Any:
        return self._call(self._peers.reduce_scatter, group, async_op, outputs, inputs, _sums(op))

    def reduce_scatter_(
        self, outputs: Any, inputs: Any, group: Any, op: Any, async_op: bool = True, *_: Any
    ) -> Any:
        return outputs, self.reduce_scatter_tensor_coalesced_(outputs, inputs, group, op, async_op)

    def alltoall_base_(
        self, output: Any, own: Any, group: Any, _o: Any, _i: Any, async_op: bool = True, *_: Any
    ) -> Any:
        return self._call(self._peers.all_to_all, group, async_op, [output], [own])

    def alltoall_(self, outputs: Any, own: Any, group: Any, async_op: bool = True, *_: Any) -> Any:
        return outputs, self._call(self._peers.all_to_all, group, async_op, outputs, own)

    def broadcast_(
        self, tensors: Any, group: Any, _root: int, _tensor: int, async_op: bool = True, *_: Any
    ) -> Any:
        return tensors, self._call(self._peers.unchanged, group, async_op, tensors, "broadcast")

    def send(self, tensors: Any, group: Any, _peer: int, _tag: int) -> Any:
        return self._call(self._peers.unchanged, group, True, tensors, "send")

    def recv_(self, tensors: Any, group: Any, *_: int) -> Any:
        return self._call(self._peers.receive, group, True, tensors)

    def gather_(self, *_: Any) -> Any:
        raise NotImplementedError("a rehearsal has no gather to one rank, and no scatter from one")

    recv_any_source_, scatter_ = recv_, gather_


def _sums(op: Any) -> bool:
    return bool(op.op() == dist.ReduceOp.SUM.value)


def answer_with(peers: "Peers") -> None:
    """For the rest of the process."""
    operators, library = _Operators(peers), torch.library.Library("c10d", "IMPL")
    _kept.append(library)
    with warnings.catch_warnings(action="ignore"):  # that the kernels are replaced
        for name in vars(_Operators):
            if not name.startswith("__") and name != "_call":
                for key in ("CPU", "CUDA"):
                    library.impl(name, getattr(operators, name), key, allow_override=True)
