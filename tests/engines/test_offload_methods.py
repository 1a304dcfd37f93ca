"""DeepSpeed's Reflow, SuperOffload and ZenFlow."""

import os

import pytest
import torch

from shardbench.advice import exported_config
from shardbench.engines.deepspeed.config import flat_config
from shardbench.engines.protocol import Setup
from support import hooks, plain
from support.experiments import one_run
from support.ranks import measure


@pytest.mark.ranks
@pytest.mark.needs("compiler")
def test_zenflow_is_marked_and_timed_over_whole_cycles(here):
    result = measure(offload_method="zenflow", steps=17)
    reference = plain.losses(result.folder.read_run())
    assert result.losses[0] == pytest.approx(reference[0], abs=1e-5)
    assert reference[-1] + 0.005 < result.losses[-1] < result.losses[0] - 0.05
    assert (result.row["exact"], result.row["measured_steps"]) == (False, 12)
    cycles = result.table("steps")["seconds"][4:16].to_numpy().reshape(3, 4).mean(1)
    assert result.row["step_seconds"] == pytest.approx(sorted(cycles)[1])


@pytest.mark.ranks
@pytest.mark.needs("compiler")
def test_superoffload_undoes_the_updates_that_clipping_changes(here):
    settings = {"offload_method": "superoffload", "device": "auto", "schedule": "cosine"}
    result = measure(before=hooks.let_superoffload_run_on_a_cpu, clip=0.5, **settings)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run()), abs=1e-5)
    assert (result.row["offload_method"], result.row["peak_host_bytes"]) == ("superoffload", None)
    offload = exported_config.of(result.row)["zero_optimization"]["offload_optimizer"]
    assert (offload["super_offload"], offload["cpuadam_cores_perc"]) == (True, 0.9)


@pytest.mark.parametrize(("cores", "reserved"), [(1, 1), (4, 1), (8, 2), (64, 3)])
def test_reflow_leaves_most_of_a_ranks_cores_to_the_update(here, monkeypatch, cores, reserved):
    settings = one_run(offload_method="reflow", precision="bf16", ranks_per_node=2).settings
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(2 * cores)))
    keys = flat_config(Setup(settings, torch.device("cpu"), here, {}, packs_records=False))
    assert keys["zero_optimization.reflow"] == {"main_thread_cores": reserved}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"offload_method": "reflow"}, "needs bf16 or fp16"),
        ({"offload_method": "reflow", "offload_optimizer": "none"}, "offload_optimizer: cpu"),
        ({"offload_method": "reflow", "precision": "bf16", "device": "cpu"}, "needs a GPU"),
        ({"offload_method": "superoffload", "device": "cpu"}, "superoffload needs a GPU"),
        ({"offload_method": "zenflow", "accumulation": 2}, "cannot accumulate"),
        ({"model": "bert-base", "task": "lm"}, "needs a causal model"),
        ({"model": "gpt2", "task": "mlm"}, "needs the arch bert"),
    ],
    ids=str,
)
def test_what_cannot_run_is_known_when_planning(here, settings, reason):
    assert reason in one_run(**settings).unsupported
