"""Runs inside a rehearsed rank. Each public function is a `before` of `support.ranks.measure`."""

import random
from functools import partial


def _before_the_engine(check):
    from shardbench.jobs.rehearsal import private_c10d

    answer_with = private_c10d.answer_with

    def checked(peers):
        answer_with(peers)
        check(peers)

    private_c10d.answer_with = checked


def _recorded(peers, work, device="cpu"):
    import torch

    from shardbench.jobs.rehearsal.timeline import Timeline

    peers.timeline = timeline = Timeline(torch.device(device))
    with timeline.tracing():
        result = work()
    peers.timeline = None
    if device == "cuda":
        torch.cuda.synchronize()
    return result, timeline.rows()


def check_collectives(_phase):
    _before_the_engine(_check_collectives)


def _check_collectives(peers):
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed import _functional_collectives as functional

    world, pair = dist.group.WORLD, dist.new_group([0, 2])
    own = torch.randn(24)

    def summed_in_a_block(tensor):
        total = tensor.sin()
        dist.all_reduce(total, group=pair)
        return total.cos()

    def coalesced():
        outputs = [torch.full((96,), torch.nan) for _ in range(2)]
        with dist._coalescing_manager():
            for output in outputs:
                dist.all_gather_into_tensor(output, own)
        return torch.cat(outputs)

    def exchanged():
        received = torch.zeros(24, requires_grad=True)
        both = [dist.P2POp(dist.isend, own, 2, pair), dist.P2POp(dist.irecv, received, 2, pair)]
        for work in dist.batch_isend_irecv(both):
            work.wait()
        return received.detach()

    def uneven():
        output = torch.full((30,), torch.nan)
        dist.all_to_all_single(output, own, [12, 6, 6, 6], [6] * 4)
        return output

    compiled = torch.compile(summed_in_a_block, backend="aot_eager", fullgraph=True)
    for work, expected in (
        (partial(compiled, own), [("all_reduce", 96, 2, 2)]),
        (lambda: functional.all_gather_tensor(own, 0, world) + 0, [("all_gather", 384, 4, 1)]),
        (
            lambda: functional.reduce_scatter_tensor(own, "sum", 0, world) + 0,
            [("reduce_scatter", 96, 4, 1)],
        ),
        (coalesced, [("all_gather", 768, 4, 1)]),
        (exchanged, [("send", 96, 2, 2), ("receive", 96, 2, 2)]),
        (uneven, [("all_to_all", 96, 4, 1)]),
    ):
        result, rows = _recorded(peers, work)
        assert [tuple(row.values())[:4] for row in rows] == expected, rows
        assert result.isfinite().all()
        assert result.all()
        assert 0.1 < result.square().mean() < 20

    count, most = torch.tensor([5]), torch.tensor([5])
    dist.all_reduce(count)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    assert (count, most) == (20, 5)

    # A gather into the weights themselves leaves the others' shards alone.
    model = nn.ModuleDict({"router": nn.Linear(8, 8, bias=False)})
    peers.meet(model)
    weights = model["router"].weight.data.view(-1)
    before = weights.clone()
    dist.all_gather_into_tensor(weights, weights[:16])
    assert torch.equal(weights, before)

    # Elsewhere, a weight of a mixture has the same values wherever in a buffer it is gathered.
    draw = random.Random(0)
    for _ in range(20):
        dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
        shard, seen = torch.randn(draw.randrange(200, 400)).to(dtype), []
        for offset in (0, draw.randrange(1, 50)):
            flat = torch.cat([torch.ones(offset, dtype=dtype), shard])
            by_rank = torch.full((4, len(flat)), torch.nan, dtype=dtype)
            dist.all_gather_into_tensor(by_rank.view(-1), flat)
            seen.append(by_rank[:, offset:])
        assert torch.equal(*seen)
        assert torch.equal(seen[0][0], shard)
        assert torch.equal(seen[0].abs(), shard.abs().expand(4, -1))
        assert (seen[0].float().corrcoef() - torch.eye(4)).abs().max() < 0.7
    peers.meet(nn.Module())


def check_streams(_phase):
    _before_the_engine(_check_streams)


def _check_streams(peers):
    """A gather on a side stream is needed only when the compute stream follows it, here through
    a third stream."""
    import torch
    import torch.distributed as dist

    side, third = torch.cuda.Stream(), torch.cuda.Stream()
    own = torch.randn(1024, device="cuda")
    output = torch.empty(1024 * dist.get_world_size(), device="cuda")

    def step():
        torch.cuda._sleep(10**8)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_gather_into_tensor(output, own)
        third.wait_event(side.record_event())
        torch.cuda._sleep(10**8)
        torch.cuda.current_stream().wait_stream(third)
        torch.cuda._sleep(10**8)
        dist.all_reduce(own)

    step()  # loads the kernels
    torch.cuda.synchronize()
    _, (gather, reduction) = _recorded(peers, step, "cuda")
    end = reduction["issued_seconds"]
    assert reduction["needed_seconds"] == end
    assert 0 < gather["issued_seconds"] < gather["needed_seconds"] < end


def run_out_of_memory(phase):
    import torch

    if phase != "rehearse-0":
        _before_the_engine(lambda _: torch.empty(2**60, dtype=torch.uint8))
