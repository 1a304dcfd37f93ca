"""The ranks' transfers finish even if every send blocks until it is received, as under NCCL."""

from collections import deque
from types import SimpleNamespace
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardbench.training.contract.chain import MicroBatch
from shardbench.training.mobius import exchange
from shardbench.training.mobius.planning import StageLayout
from shardbench.training.mobius.schedule import StagePlan


def groups_of(layout, rank, stages, batches):
    """What the rank posts in a pass: for each group, its (sender, receiver, shape)s."""
    groups = deque()

    def post(operations):
        groups.append(list(operations))
        return []

    def operation(kind, tensor, peer):
        return (rank, peer, tensor.shape) if kind == "send" else (peer, rank, tensor.shape)

    recorder = SimpleNamespace(isend="send", irecv="recv", P2POp=operation, batch_isend_irecv=post)
    with mock.patch.object(exchange, "dist", recorder):
        own = exchange.Exchange(layout, rank, torch.device("cpu"), stages, batches)
        for place, stage in enumerate(stages):
            for batch in batches if layout.rank_of(stage) == rank else ():
                if place > 0:
                    own.receive()
                if place < len(stages) - 1:
                    own.send(torch.ones(batch.hidden_shape))
    return groups


@given(
    st.integers(2, 5).flatmap(lambda n: st.permutations(range(n))),
    st.integers(0, 9),
    st.integers(1, 7),
    st.booleans(),
)
def test_each_ranks_next_group_can_always_finish(order, more_stages, micro_batches, trains):
    count = len(order) + more_stages
    problem = SimpleNamespace(layers=range(count))
    layout = StageLayout(
        problem, StagePlan(tuple(range(1, count))), order, [([], "float32")] * count, 0
    )
    stages = [*range(count), *reversed(range(count - 1) if trains else [])]
    batches = [MicroBatch(None, [], torch.Size([2 + n])) for n in range(micro_batches)]
    waiting = [groups_of(layout, rank, stages, batches) for rank in range(len(order))]
    while any(waiting):
        # A transfer runs only while it is in the first unfinished group of both its ranks.
        firsts = [groups[0] if groups else [] for groups in waiting]
        ready = [
            own
            for group in firsts
            for own in group
            if own in firsts[own[0]] and own in firsts[own[1]]
        ]
        assert ready
        for rank in ready[0][:2]:
            firsts[rank].remove(ready[0])
            if not firsts[rank]:
                waiting[rank].popleft()
