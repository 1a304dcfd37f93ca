"""Under tensor parallelism, ranks drop the same of what they all hold, and nothing else alike."""

import pytest
import torch

from shardbench.settings.common import Settings
from support import data, hooks, layouts
from support.experiments import one_run
from support.ranks import measure

pytestmark = pytest.mark.usefixtures("here", "described")
TWO = {"ranks_per_node": 2, "tensor_parallel": 2, "micro_batch": 2, "global_batch": 2, "steps": 3}


def model():
    """StarCoder2 has dropout on the attention's weights, and on the hidden states."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
    return data.hf_folder("starcoder2", **sizes)


def assert_masks(before, **settings):
    options = TWO | {"model": model(), "dropout": 0.5, "attention": "eager"} | settings
    losses = measure(before=before, **options).losses
    first, second = (torch.load(f"masks-{rank}.pt") for rank in range(2))
    of_heads = [number for number, mask in enumerate(first) if mask.dim() == 4]
    assert 0 < len(of_heads) < len(first)
    for number, (own, other) in enumerate(zip(first, second, strict=True)):
        agreement = (own == other).float().mean().item()
        assert agreement == (pytest.approx(0.5, abs=0.07) if number in of_heads else 1)
    assert len({mask.numpy().tobytes() for mask in first}) == len(first)
    recomputed = measure(before=before, recompute=True, **options)
    assert recomputed.losses == pytest.approx(losses, abs=1e-6)


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["fsdp2", "deepspeed"])
def test_masks_differ_for_the_heads_and_agree_for_the_hidden_states(engine):
    assert_masks(hooks.record_dropout, engine=engine)


@pytest.mark.ranks
@pytest.mark.needs("gpu")
def test_so_they_do_with_a_gpus_generator():
    assert_masks(hooks.record_dropout_on_one_gpu, engine="fsdp2", device="cuda", compile=False)


@pytest.mark.ranks
def test_a_resumed_run_draws_the_same_masks():
    layouts.assert_resumes_exactly("qwen3", TWO | {"dropout": 0.3, "steps": 4})


def test_only_the_runs_whose_masks_have_changed_get_another_id(monkeypatch):
    options = TWO | {"engine": "fsdp2", "model": model(), "dropout": 0.1}
    others = [{"dropout": 0}, {"tensor_parallel": 1, "micro_batch": 1}, {"model": {"layers": 2}}]

    def ids():
        return [one_run(**options | change).id for change in ({}, *others)]

    now = ids()
    monkeypatch.setattr(Settings, "has_split_dropout", False)
    assert [old == new for old, new in zip(ids(), now, strict=True)] == [False, True, True, True]
