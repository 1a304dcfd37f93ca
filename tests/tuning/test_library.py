"""`shardbench.tuned` in somebody's own loop, on two ranks, trains as plain PyTorch does."""

import pytest
import torch

from support.families import FAMILIES
from support.own_loop import DROPOUT, KEEPS_NOTHING, Case, check, run

pytestmark = pytest.mark.ranks

LIBRARIES = ("zero3", "fsdp2")
DEEP = {"num_hidden_layers": 17}  # so that a unit has two blocks, and the last has one
ON_HOST = {"device": "cpu"}

BY_FAMILY = [Case(library, family) for library in LIBRARIES for family in FAMILIES]
BY_USE = [
    *(
        Case(library, **case)
        for library in LIBRARIES
        for case in (
            {"model": DEEP, "uses": "groups masks lengths evaluation"},
            {"model": DEEP, "uses": "frozen checkpointing"},
            {"uses": "lora masks evaluation"},
            {"family": "qwen3_moe", "uses": "lora masks"},
            {"family": "gpt2", "model": DROPOUT, "uses": "checkpointing masks sgd"},
            {"family": "mixtral", "model": {"output_router_logits": True}, "uses": "groups masks"},
        )
    ),
    Case("zero3", model=DEEP, uses="reentrant groups", zero=KEEPS_NOTHING),
    Case("zero3", uses="frozen evaluation", zero=KEEPS_NOTHING | {"overlap_comm": False}),
    Case("zero3", uses="groups evaluation", zero={"offload_optimizer": ON_HOST}),
    Case("zero3", uses="frozen evaluation", zero={"offload_param": ON_HOST} | KEEPS_NOTHING),
    Case("zero3", uses="groups", zero={"stage": 2}),
    Case("fsdp2", uses="groups evaluation reloaded", options={"offload": True}),
    Case("fsdp2", uses="sgd reloaded", options={"reshard_after_forward": False}),
    Case("fsdp2", model=DEEP, uses="staged groups frozen evaluation reloaded"),
    # Last, since zero.Init leaves its own F.linear in the process.
    Case("zero3", uses="zero.Init groups frozen masks evaluation"),
    Case("zero3", "qwen3_moe", uses="zero.Init checkpointing"),
]
IN_BF16 = [Case(library, uses="groups", dtype=torch.bfloat16) for library in LIBRARIES]
COMPILED = [
    Case("fsdp2", uses="groups", options={"compile": True}),
    Case("fsdp2", uses="groups", options={"compile": True, "offload": True}),
    Case(
        "zero3",
        uses="zero.Init groups checkpointing",
        zero=KEEPS_NOTHING,
        options={"compile": True},
    ),
]
IN_PIECES = Case("zero3", uses="checkpointing graph_break", options={"compile": True})


@pytest.fixture(scope="module")
def results():
    return run([*BY_FAMILY, *IN_BF16, *BY_USE])


@pytest.mark.parametrize("case", [*BY_FAMILY, *BY_USE], ids=str)
def test_losses_and_saved_weights_are_those_of_plain_pytorch(results, case):
    not_tuned = check(results, case)
    keeps_padding = case.has("masks") and case.model == DROPOUT
    assert (
        list(not_tuned) == ["units"] * ("offload_param" in case.zero) + ["padding"] * keeps_padding
    )


@pytest.mark.parametrize("case", IN_BF16, ids=str)
def test_bf16_follows_fp32(results, case):
    check(results, case, tolerance=0.02)


def test_a_lone_rank_offloads_gradients_whose_memory_is_reused_meanwhile():
    case = Case("zero3", uses="late_offload", zero={"offload_optimizer": ON_HOST})
    assert check(run([case], count=1), case) == {}


@pytest.mark.needs("compiler")
def test_compiled_blocks_loss_and_update_change_nothing():
    results = run([*COMPILED, IN_PIECES])
    for case in COMPILED:
        assert check(results, case) == {}
    assert "graph breaks" in check(results, IN_PIECES)["blocks"]
