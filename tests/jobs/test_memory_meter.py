"""Memory by kind, against the bytes for each parameter that the ZeRO paper counts."""

from types import SimpleNamespace

import pytest
import torch

from shardbench.jobs import memory_meter
from support import data
from support.experiments import one_run
from support.ranks import measure

pytestmark = pytest.mark.ranks

WIDE = {"model": {"layers": 4, "hidden": 128, "heads": 4}, "steps": 2}
KINDS = ("model", "gradient", "optimizer")


@pytest.mark.parametrize(
    ("settings", "per_parameter"),
    [
        ({"precision": "bf16"}, (1, 1, 6)),
        ({"precision": "bf16", "zero_stage": 1}, (2, 2, 6)),
        ({"zero_stage": 0}, (4, 4, 8)),
        ({"engine": "fsdp2", "precision": "bf16"}, (2, 2, 4)),  # a weight is its own master
        ({"engine": "fsdp2", "optimizer": "sgd"}, (2, 2, 0)),
        ({"engine": "tensor", "precision": "bf16"}, (1, 1, 6)),
    ],
    ids=str,
)
def test_state(here, settings, per_parameter):
    row = measure(ranks_per_node=2, accumulation=2, **WIDE, **settings).row
    found = [row[f"{kind}_bytes"] / row["parameters"] for kind in KINDS]
    assert found == pytest.approx(per_parameter, rel=0.03)
    assert row["host_optimizer_bytes"] is None


def test_activations_grow_with_the_batch_and_hold_no_weights(here):
    def activations(**settings):
        return measure(**WIDE | settings).row["activation_bytes"]

    flat = activations(micro_batch=1)
    inputs_of_blocks = 4 * 16 * 128 * 4
    assert 16 * inputs_of_blocks < flat < 18 * inputs_of_blocks
    assert activations(micro_batch=3, tuned=False) == pytest.approx(3 * flat, rel=0.02)
    assert inputs_of_blocks < activations(micro_batch=1, recompute=True) < 2.2 * inputs_of_blocks
    # Each of two stages holds its half for all six micro-batches, and the last one the head's too.
    gpipe = {"engine": "pipeline", "pipeline_schedule": "gpipe", "ranks_per_node": 2}
    assert 3 * flat < activations(micro_batch=1, global_batch=6, **gpipe) < 3.3 * flat


def test_a_hugging_face_models_gathered_weights_are_no_activations(here, described):
    model = data.hf_folder("llama")
    zero, fsdp = (measure(model=model, engine=name).row for name in ("deepspeed", "fsdp2"))
    assert fsdp["activation_bytes"] == pytest.approx(zero["activation_bytes"], rel=0.02)


@pytest.mark.parametrize(
    ("in_warmup", "later", "in_graphs", "expected"),
    [(14, 27, 4, 31), (21, 16, 5, 21), (36, 30, 0, 36), (30, 38, 5, 40)],
    ids=["moments come after the recording", "few moments", "no graphs", "recorded late"],
)
def test_the_peak_includes_the_pool_of_cuda_graphs(
    here, monkeypatch, in_warmup, later, in_graphs, expected
):
    segments = [
        {"segment_pool_id": (0, 0), "total_size": 35, "allocated_size": 10},
        {"segment_pool_id": (0, 1), "total_size": in_graphs + 1, "allocated_size": 1},
    ]
    allocated = [in_warmup, later]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: allocated[0])
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda: 40)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: allocated.pop(0))
    row = {}
    rank = SimpleNamespace(
        device=torch.device("cuda"),
        settings=one_run().settings,
        gather=lambda own: [own],
        report=lambda _, columns: row.update(columns),
    )
    memory_meter.report_peaks(rank, in_warmup=memory_meter.end_warmup(rank))
    assert row["peak_device_bytes"] == expected
