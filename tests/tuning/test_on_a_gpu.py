"""The library where it compiles, replays CUDA graphs and overlaps NCCL's collectives."""

import pytest

from support import on_a_gpu, own_loop, ranks
from support.own_loop import DROPOUT, KEEPS_NOTHING, Case
from support.programs.comparing import SAME

pytestmark = [pytest.mark.ranks, pytest.mark.needs("gpu")]
DEEP = {"num_hidden_layers": 17, "head_dim": 16}
OFFLOADED = {"offload_optimizer": {"device": "cpu"}}
# The ranks, the case, and the parts that cannot be tuned.
CASES = [
    (1, Case("zero3", model=DEEP, uses="groups evaluation"), []),
    (2, Case("zero3", model=DEEP, uses="zero.Init frozen", zero=KEEPS_NOTHING), []),
    (3, Case("zero3", "gemma2", uses="groups masks"), ["attention"]),
    (1, Case("zero3", "gpt2", model=DROPOUT), []),
    (1, Case("zero3", uses="lengths"), ["CUDA graphs"]),
    (2, Case("zero3", uses="lengths masks checkpointing"), []),
    (2, Case("zero3", uses="checkpointing", zero=OFFLOADED), ["CUDA graphs"]),
    (1, Case("zero3", model=DEEP, uses="late_offload", zero=OFFLOADED), []),
    (2, Case("zero3", model=DEEP, uses="late_offload", zero=OFFLOADED), []),
    (2, Case("fsdp2", model=DEEP, uses="groups evaluation"), []),
    (1, Case("fsdp2", "gemma2", uses="frozen masks"), ["attention"]),
    (2, Case("fsdp2", uses="checkpointing"), ["CUDA graphs"]),
    (3, Case("fsdp2", model=DEEP, uses="groups", options={"offload": True, "compile": False}), []),
]


@pytest.mark.parametrize(("count", "case", "not_tuned"), CASES, ids=str)
def test_losses_and_saved_weights_are_those_of_plain_pytorch(count, case, not_tuned):
    results = own_loop.run([case], count, "cuda")
    assert list(own_loop.check(results, case)) == not_tuned


REPLAYED = list(on_a_gpu.HABITS)[:6]
KEEPS_LITTLE = {"stage3_max_live_parameters": 6000, "stage3_max_reuse_distance": 0}
WITH_REPLICAS = {"replicas": True, "reshard_after_forward": False}


@pytest.mark.parametrize(
    ("count", "engine", "options", "habits"),
    [
        (1, "fsdp2", {}, [*REPLAYED, "only an inner value", "two backward passes"]),
        (2, "fsdp2", {}, [*REPLAYED, "skipped blocks"]),
        (4, "fsdp2", WITH_REPLICAS, ["edits", "two forward passes"]),
        (2, "zero3", KEEPS_LITTLE, [*REPLAYED, "two forward passes"]),
    ],
    ids=["fsdp2-1", "fsdp2-2", "fsdp2-4", "zero3-2"],
)
def test_replayed_blocks_train_as_the_stock_engine_does(count, engine, options, habits):
    programs = on_a_gpu.replayed_programs, engine, options, habits
    found = ranks.call(*programs, ranks=count, device="cuda")[0]
    for habit, (outcome, replays) in found.items():
        print(f"{habit}, after {replays} replays: {outcome.partition('Program(')[0]}")
    assert {outcome for outcome, _ in found.values()} == {SAME}
    assert min(replays for _, replays in found.values()) > 30


def test_two_tuned_models_share_a_process():
    ((expected, found),) = ranks.call(on_a_gpu.two_models, device="cuda")
    assert found == pytest.approx(expected, rel=1e-4)


def test_an_overflow_in_fp16_skips_only_its_own_step():
    ((expected, found),) = ranks.call(on_a_gpu.skipped_steps_in_fp16, device="cuda")
    assert found == expected == ([3], 256)


def test_cuda_graphs_leave_the_weights_sharded():
    """Two blocks of the 16 are a unit. Its weights and its gradients are whole, and little else."""
    ((share, not_tuned),) = ranks.call(on_a_gpu.memory_of_replayed_blocks, device="cuda")
    assert list(not_tuned) == ["update"]  # it is SGD
    assert share < 0.7, share
