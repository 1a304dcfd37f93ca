"""Context parallelism in the workflow, beside one rank of plain PyTorch.

benchmarks/layouts.py has every pair of it with another axis.
"""

from functools import partial

import pytest

from shardbench.runs import footprint
from shardbench.specs.memory import Machine
from shardbench.system.errors import InputError
from support import data, layouts, plain, ranks
from support.experiments import one_run
from support.layouts import CONTEXT

ULYSSES = {"engine": "deepspeed", "ranks_per_node": 2, "global_batch": 2} | CONTEXT


@pytest.mark.ranks
def test_stock_fsdp2_shares_out_packed_records_and_their_evaluation(here, described):
    files = {"data": data.chats("train.jsonl", 40), "eval_data": data.chats("dev.jsonl", 6)}
    settings = {"tuned": False, "seq_len": 64, "global_batch": 2, "steps": 2, "recompute": True}
    result = layouts.trained("gemma2", CONTEXT | files | settings)
    assert result.row["context_parallel"] == 2
    layouts.assert_as_on_one_rank(result)


@pytest.mark.ranks
def test_ulysses_trains_on_padded_batches_as_one_rank_does(here, described, monkeypatch):
    files = {"data": data.chats("train.jsonl", 40), "eval_data": data.chats("dev.jsonl", 6)}
    settings = layouts.FOUR | layouts.CLIPPED | ULYSSES | files
    settings |= {"batching": "padded", "seq_len": 64, "micro_batch": 2}
    result = ranks.measure(model=layouts.model_of("qwen3"), **settings)
    monkeypatch.setattr(plain, "samples", partial(plain.samples, one_per_sample=True))
    losses, network = plain.train(run := result.folder.read_run())
    assert result.losses == pytest.approx(losses, abs=1e-5)
    assert result.row["eval_loss"] == pytest.approx(plain.evaluation(network, run)[0], abs=1e-5)
    assert result.row["context_parallel"] == 2


@pytest.mark.ranks
def test_ulysses_is_refused_a_window_that_it_would_drop(here, described):
    row = ranks.measure(model=layouts.model_of("mistral"), **layouts.FOUR | ULYSSES).row
    assert row["status"] == "unsupported"
    assert "drops the mask of a window" in row["reason"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranks_per_node": 8, "context_parallel": 8}, r"4 attention heads.*: \(1, 1, 1, 4\)"),
        ({"context_parallel": 4, "seq_len": 18}, r"seq_len 18.*: \(1, 1, 1, 2\)"),
        ({"context_parallel": 3}, r"does not divide the 4 rank.*: \(1, 1, 1, 4\)"),
    ],
)
def test_a_size_that_does_not_divide_is_refused(here, described, settings, message):
    with pytest.raises(InputError, match=message):
        one_run(**layouts.FOUR | {"model": layouts.model_of("llama"), "seq_len": 16} | settings)


def test_planning_knows_what_it_cannot_split(here, described):
    hybrid = data.hf_folder("lfm2", layer_types=["conv", "full_attention"], num_key_value_heads=2)
    for model, settings, reason in [
        (layouts.model_of("own llama"), CONTEXT, "needs a causal model of transformers"),
        (hybrid, CONTEXT, "mix positions outside attention"),
        (layouts.model_of("llama"), ULYSSES | {"dropout": 0.1}, "Ulysses is measured"),
    ]:
        assert reason in one_run(model=model, **layouts.FOUR | settings).unsupported


def test_a_long_sample_is_predicted_to_fit_a_smaller_gpu(here, described):
    def gib(**settings):
        long = {"model": "llama3-8b", "seq_len": 131072, "precision": "bf16", "recompute": True}
        run = one_run(**layouts.FOUR | long | {"ranks_per_node": 8} | settings)
        return footprint.device_bytes(run.settings, Machine("cuda", None, None)) / 2**30

    assert gib(context_parallel=8) < 40 < gib(context_parallel=2) < gib()
