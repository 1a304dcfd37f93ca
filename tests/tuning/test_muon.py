"""Muon is torch's on one rank, and the same on several, where each matrix has one owner."""

import copy
import random

import pytest
import torch
from torch import nn

from shardbench import tuned
from shardbench.specs import costs
from shardbench.training.optim import owners
from support import muon_loops, ranks
from support.experiments import TINY, one_run
from support.muon_loops import ours, torch_s_pair
from support.padded import model_of


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}]
)
def test_one_rank_has_torch_s_update_under_a_scheduler_and_after_a_load(options):
    torch.manual_seed(0)
    theirs = [nn.Parameter(torch.randn(shape)) for shape in [(24, 16), (16, 40), (8, 8), (4, 4)]]
    own = copy.deepcopy(theirs)
    stock, member = (torch.optim.Muon(weights, 0.02, **options) for weights in (theirs, own))
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in (stock, member)]
    combined = tuned.Combined([member])
    for _ in range(3):
        for one, other in zip(theirs[:3], own, strict=False):  # the last has no gradient
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for stepping in (stock, combined, *schedulers):
            stepping.step()
        combined.load_state_dict(copy.deepcopy(combined.state_dict()))
    torch.testing.assert_close(own, theirs, rtol=0, atol=3e-7)


def test_each_expert_is_a_matrix_and_the_rest_is_adamw_s():
    model = model_of("gpt_oss").cpu()
    optimizer, references = tuned.Muon(model, 0.01), []
    for name, parameter in model.named_parameters():
        parameter.grad = torch.randn_like(parameter)
        is_matrix = ".layers." in name and parameter.dim() > 1 and "bias" not in name
        parts = zip(parameter, parameter.grad, strict=True)
        for part, gradient in parts if parameter.dim() == 3 else [(parameter, parameter.grad)]:
            twin = nn.Parameter(part.detach().clone())
            twin.grad = gradient.clone()
            if is_matrix:
                torch.optim.Muon([twin], 0.01, 0.01, adjust_lr_fn="match_rms_adamw").step()
            else:
                torch.optim.AdamW([twin], 0.01).step()
            references.append((name, part.detach(), twin, part.detach().clone()))
    optimizer.step()
    for name, found, expected, start in references:
        assert (found - expected).norm() < 0.03 * (expected - start).norm(), name


def test_the_pieces_of_any_ranges_cover_a_stack_once_and_lie_in_order():
    draw = random.Random(0)
    for _ in range(200):
        shape = tuple(draw.randint(1, 5) for _ in range(3))
        stack = torch.arange(torch.Size(shape).numel()).view(shape)
        length, first = draw.randint(1, 40), -draw.randint(0, 9)
        starts = range(first, stack.numel() + length, length)
        ranges = tuple((rank, range(at, at + length)) for rank, at in enumerate(starts))
        seen, done = [], 0
        for batch in owners._batches(owners.in_ranges(shape, ranges)):
            for piece in batch.pieces:
                values = piece.of(stack[done : done + batch.shape[0]]).flatten().tolist()
                start = max(0, starts[piece.rank]) + piece.offset
                assert values == list(range(start, start + piece.size))
                seen += values
            done += batch.shape[0]
        assert sorted(seen) == list(range(stack.numel()))


def test_members_keep_their_schedules_when_an_engine_steps_one_group_at_a_time():
    """As ZeRO-1 and ZeRO-2 do."""
    members = torch_s_pair(model_of())
    schedulers = [torch.optim.lr_scheduler.LambdaLR(own, lambda step: 0.5**step) for own in members]
    combined = tuned.Combined(members)
    groups = combined.param_groups
    for group in groups:
        combined.param_groups = [group]
        combined.step()
    for scheduler in schedulers:
        scheduler.step()
    assert [group["lr"] for group in groups] == [0.01, 5e-4]


@pytest.mark.ranks
def test_an_optimizer_that_is_left_out_of_the_sharding_raises():
    (message,) = ranks.call(muon_loops.left_out, ranks=1)
    assert "this AdamW has parameters from before the sharding" in message


def test_a_parameter_in_both_optimizers_is_refused():
    model = model_of()
    with pytest.raises(tuned.TuningError, match="updated twice"):
        tuned.Combined([torch_s_pair(model)[0], torch.optim.AdamW(model.parameters())])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engine": "tensor"}, "tensor parallelism of the engine tensor"),
        ({"engine": "fsdp2", "tuned": False, "tensor_parallel": 2}, "untuned tensor parallelism"),
        ({"tensor_parallel": 2}, "DeepSpeed's tensor or expert parallelism"),
        ({"engine": "mobius"}, "none for muon"),
        ({"offload_optimizer": "nvme"}, "only Adam's state"),
    ],
)
def test_planning_refuses_what_cannot_find_the_matrices(here, settings, cause):
    assert cause in one_run(**TINY | settings, optimizer="muon", ranks_per_node=2).unsupported


@pytest.mark.ranks
def test_the_workflow_s_engines_agree_and_hold_the_state_that_plan_expects(here):
    settings = {"optimizer": "muon", "precision": "bf16", "ranks_per_node": 2, "lr": 0.01}
    results = [
        ranks.measure(engine=name, tuned=False, **settings) for name in ("deepspeed", "fsdp2")
    ]
    assert results[0].losses == pytest.approx(results[1].losses, rel=2e-3)
    planned = one_run(**TINY | settings).settings
    expected = costs.optimizer_bytes(planned) * costs.trained_parameters(planned) / 2
    assert results[0].row["optimizer_bytes"] == pytest.approx(expected, rel=0.01)


KEEPS_NOTHING = {"stage": 3, "stage3_param_persistence_threshold": 0, "sub_group_size": 300}
RESUMED = {
    "zero3": ("experts", 3, ours, "zero", {"zero": KEEPS_NOTHING}),
    "fsdp2": ("experts", 3, ours, "fsdp2", {}),
}
CASES = RESUMED | {
    "zero0": ("experts", 3, ours, "zero", {"zero": {"stage": 0}}),
    "zero2": ("dense", 16, torch_s_pair, "zero", {"zero": {"stage": 2}, "bf16": {"enabled": True}}),
    "replicas": ("dense", 16, torch_s_pair, "fsdp2", {"replicas": 3}),
}


def assert_as_one_rank(by_rank, tolerance):
    for name in by_rank[0]:
        errors, shares = zip(*(found[name] for found in by_rank), strict=True)
        assert max(errors) < tolerance, (name, errors)
        assert sum(shares) == pytest.approx(1), (name, shares)
        assert min(shares) > 0.1, (name, shares)


@pytest.mark.ranks
def test_three_ranks_train_as_one_and_resume_exactly_also_on_two(tmp_path):
    on_three = ranks.call(muon_loops.trained_and_resumed, CASES, RESUMED, tmp_path, True, ranks=3)
    assert_as_one_rank([found for found, _, _ in on_three], 1e-3)
    _, saved, resumed = on_three[0]
    torch.testing.assert_close(resumed, saved, rtol=0, atol=0)

    split = {"tensor": ("phi3", 2, ours, "fsdp2", {"tensor_parallel": 2})}
    on_two = ranks.call(muon_loops.trained_and_resumed, split, RESUMED, tmp_path, False, ranks=2)
    torch.testing.assert_close(on_two[0][2], saved, rtol=0, atol=1e-6)
    assert_as_one_rank([found for found, _, _ in on_two], 0.05)  # its gradients round otherwise


@pytest.mark.ranks
def test_trainer_trains_alike_under_each_engine(tmp_path):
    found = ranks.call(muon_loops.under_trainer, tmp_path, ranks=2)[0]
    assert found["fsdp2"] == pytest.approx(found["ddp"], abs=5e-4)
    assert found["zero3"] == pytest.approx(found["ddp"], abs=5e-4)


@pytest.mark.ranks
@pytest.mark.needs("gpu")
def test_nccl_ranks_train_as_one():
    cases = CASES | {"offload": ("experts", 3, ours, "fsdp2", {"offload": True})}
    by_rank = ranks.call(muon_loops.against_one_rank, cases, ranks=3, device="cuda")
    print(by_rank)
    assert_as_one_rank(by_rank, 0.05)  # a GPU's matmuls round by the size of their batch
