"""The library where it compiles, replays CUDA graphs and overlaps NCCL's collectives."""

import pytest

from support import own_loop
from support.own_loop import DROPOUT, KEEPS_NOTHING, Case

pytestmark = [pytest.mark.ranks, pytest.mark.needs("gpu")]
DEEP = {"num_hidden_layers": 17, "head_dim": 16}
OFFLOADED = {"offload_optimizer": {"device": "cpu"}}
# The ranks, the case, and the parts that cannot be tuned.
CASES = [
    (1, Case("zero3", model=DEEP, uses="groups evaluation"), []),
    (2, Case("zero3", model=DEEP, uses="zero.Init frozen", zero=KEEPS_NOTHING), []),
    (3, Case("zero3", "gemma2", uses="groups masks"), []),
    (1, Case("zero3", "gpt2", model=DROPOUT), []),
    (1, Case("zero3", uses="lengths masks"), ["CUDA graphs"]),
    (2, Case("zero3", uses="checkpointing", zero=OFFLOADED), ["CUDA graphs"]),
    (1, Case("zero3", model=DEEP, uses="late_offload", zero=OFFLOADED), []),
    (2, Case("zero3", model=DEEP, uses="late_offload", zero=OFFLOADED), []),
    (2, Case("fsdp2", model=DEEP, uses="groups evaluation"), []),
    (1, Case("fsdp2", "gemma2", uses="frozen masks"), []),
    (2, Case("fsdp2", uses="checkpointing"), ["CUDA graphs"]),
]


@pytest.mark.parametrize(("count", "case", "not_tuned"), CASES, ids=str)
def test_losses_and_saved_weights_are_those_of_plain_pytorch(count, case, not_tuned):
    results = own_loop.run([case], count, "cuda")
    assert list(own_loop.check(results, case)) == not_tuned
