"""test_extending.py runs this on its copy of the package, which has the axis `rows`.

Its ranks each take some rows of every micro-batch, much as context parallelism takes some tokens.
"""

import pytest
import torch.distributed as dist

from shardbench.training.parallel.collectives import add_up
from shardbench.training.parallel.partition import Division


def divide(network, _setup, group):
    def own_rows(_network, args, batch):
        size, index = dist.get_world_size(group), dist.get_rank(group)
        return args, {name: value.chunk(size)[index] for name, value in batch.items()}

    network.register_forward_pre_hook(own_rows, with_kwargs=True)
    network.register_forward_hook(lambda _network, _args, loss: add_up(loss, group))
    return Division(cuts={}, partial_gradients=set(network.parameters()))


if __name__ == "__main__":
    from support import layouts, needs, plain, ranks

    needs.ranks_are_allowed = True
    settings = layouts.FOUR | layouts.CLIPPED | {"row_parallel": 2, "micro_batch": 2}
    result = ranks.measure("resume", writer="direct", **settings)
    run = result.folder.read_run()
    assert (result.row["row_parallel"], run.settings.accumulation) == (2, 2)
    assert result.row["resume_loss_error"] == 0
    assert result.losses == pytest.approx(plain.losses(run), abs=1e-5)
