"""recommend and compare, on made-up results whose right answer is known."""

import json
import math
import random
from pathlib import Path

import pytest

from shardbench.advice import goodput
from shardbench.analysis import cells, noise, tables
from shardbench.system.errors import InputError
from support.experiments import MEASURED, ROOT
from support.results import made_up, say

SWEEP = """
    defaults: {model: gpt2, precision: bf16}
    studies:
      speed:
        include: [{zero_stage: 1}, {zero_stage: 2}, {zero_stage: 3}, {offload_method: zenflow}]
        repeats: 3
      saving: {job: checkpoint, grid: {writer: [torch, direct]}, repeats: 2}
      links: {job: probe, set: {nodes: 2}}
"""


def is_exact(run):
    return run.settings.offload_method != "zenflow"


def outcome(run):
    settings = run.settings
    if run.job != "train":
        return {"seconds": 0.2 if settings.writer == "direct" else 1}
    seconds = {1: 1, 2: 1.005, 3: 2}[settings.zero_stage] if is_exact(run) else 0.5
    return {"seconds": seconds, "peak_device_bytes": (40 - 10 * settings.zero_stage) << 30}


@pytest.mark.parametrize(
    ("confidence", "freedom", "t"), [(0.95, 1, 12.706), (0.95, 4, 2.776), (0.99, 30, 2.750)]
)
def test_students_t_is_that_of_the_tables(confidence, freedom, t):
    assert noise.student(confidence, freedom) == pytest.approx(t, abs=1e-3)


def test_intervals_cover_the_truth_although_steps_are_far_steadier_than_runs():
    draw = random.Random(0)

    def side(level):
        runs = (level * draw.gauss(1, 0.1) for _ in range(4))
        return [[run * draw.gauss(1, 0.005) for _ in range(10)] for run in runs]

    found = [noise.ratio(side(2), side(1)) for _ in range(300)]
    assert sum(ratio.low < 2 < ratio.high for ratio in found) > 0.92 * 300
    assert sum(ratio.beyond() for ratio in found) > 0.98 * 300
    assert not noise.ratio([[9]], [[1]]).beyond()


@pytest.mark.parametrize("costs", [goodput.Costs(30, 30, 60), goodput.Costs(2, 200, 60)])
def test_goodput_is_that_of_a_simulation(costs):
    plan, draw = goodput.schedule(costs, 1.0, 7200, 300), random.Random(0)
    assert plan.seconds == pytest.approx(
        max(math.sqrt(2 * costs.save * 7200), costs.durable), rel=0.05
    )
    lives = [draw.expovariate(1 / 7200) for _ in range(50_000)]
    waiting = 300 + costs.load + costs.durable - costs.save
    saved = sum(max(0, life - waiting) // (plan.seconds + costs.save) for life in lives)
    assert plan.goodput == pytest.approx(saved * plan.seconds / sum(lives), abs=0.003)


def test_the_interval_takes_a_saves_whole_cost_where_that_was_measured(here):
    found = tables.read(made_up(SWEEP, outcome, noise=0))
    found.checkpoints["cost_seconds"] = found.checkpoints["stall_seconds"] + 3
    trained, *others = cells.cells(found.runs)
    saves = goodput.measured_costs(trained, others, found)
    assert {cell.key["writer"]: costs.save for cell, costs in saves} == {"torch": 13, "direct": 5}


def test_recommend_heeds_limits_noise_and_exactness(here):
    made_up(SWEEP, outcome)
    text = say("recommend")
    assert ("within noise" in text, "Fastest: ZeRO-3" in text) == (True, False)
    assert "1 that change the mathematics" in text
    text = say("recommend", "experiment.yaml", "--device-memory", "25GiB")
    assert ("Fastest: ZeRO-2" in text, "beyond noise" in text) == (True, True)
    assert "zenflow (changes the mathematics), at" in say("recommend", "experiment", "--inexact")
    with pytest.raises(InputError, match="3 over the limit on device memory"):
        say("recommend", "--device-memory=1GiB")
    with pytest.raises(InputError, match="Did you mean 'engine'"):
        say("recommend", "--where=engin=fsdp2")


def test_recommend_gives_the_interval_and_marks_its_projection(here):
    made_up(SWEEP, outcome, noise=0)
    text = say("recommend", "--where", "zero_stage=3", "--node-mtbf=100", "--project=10")
    # Young: sqrt(2 x 2 s x 100 h) = 1,200 s, less the save, in steps of 2 s.
    assert "save with direct every 599 steps" in text
    # Twice the 249 MB of weights, nine tenths of them, take 45 ms at 10 GB/s. Of those the
    # token table and one block, there and back, are not hidden: 17 ms, and 15% of the rest. The
    # slowest of ten GPUs takes 3% longer than the usual one.
    assert "PROJECTION, not measured" in text
    assert "10 GPU(s), as 10 node(s) of 1 at 10 GB/s, projected: 1,229 tokens/s, 96% of the" in text
    assert "ideal; save with direct every 181" in text
    assert "but measured" not in text
    assert "but measured with zero_stage=3)" in say(
        "recommend", "--where=zero_stage=1", "--node-mtbf=100"
    )


def test_recommend_writes_a_config_for_one_workload_and_overwrites_nothing(here):
    reference = MEASURED / "mobius"
    with pytest.raises(InputError, match="there are 3"):
        say("recommend", reference, "-o", "ds_config.json")
    text = say("recommend", reference, "--study=shape-b", "-o", "ds_config.json")
    assert "Fastest: mobius" in text
    assert "config=config, compile=True, auto_recompute=False)" in text
    zero = json.loads(Path("ds_config.json").read_text())["zero_optimization"]
    assert (zero["stage"], zero["offload_param"]["device"], "reflow" in zero) == (3, "cpu", True)
    with pytest.raises(InputError, match="exists"):
        say("recommend", reference, "--study=shape-b", "--where=tuned=no", "-o", "ds_config.json")


@pytest.mark.parametrize(
    ("change", "regressions"),
    [
        ({}, 0),
        ({"seconds": 1.0}, 0),
        ({"seconds": 2.6}, 2),
        ({"status": "hang"}, 1),
        ({"peak_device_bytes": 11 << 30}, 1),
    ],
)
def test_compare_fails_only_on_what_is_worse_beyond_noise(here, change, regressions):
    def after(run):
        struck = run.job == "train" and run.settings.zero_stage == 3 and is_exact(run)
        return outcome(run) | {"cpu_name": "another"} | (change if struck else {})

    made_up(SWEEP, outcome, "a/results")
    made_up(SWEEP.replace("bf16", "bf16, checkpoint_dir: /b, label: b"), after, "b/results", seed=1)
    text = say("compare", "a", "b", expect=min(1, regressions))
    assert text.count("REGRESSION") == regressions
    assert ("cpu_name: a CPU in A, another in B" in text, "Only in" in text) == (True, False)
    assert ("better" in text) == (change == {"seconds": 1.0})


def test_compare_pairs_across_versions_peaks_and_settings_that_did_not_exist(here):
    old = {"bind_cores": None, "torch_version": "2.11.0"}
    made_up(SWEEP, lambda run: outcome(run) | old, "a/results")
    with_peak = SWEEP.replace("bf16", "bf16, device_peak_tflops: 500")
    made_up(with_peak, lambda run: outcome(run) | {"torch_version": "2.12.0"}, "b/results")
    text = say("compare", "a", "b")
    assert ("Only in" in text, "torch_version: 2.11.0 in A, 2.12.0 in B" in text) == (False, True)
    assert "Fastest" in say("recommend", "a", "--where=bind_cores=true")


def test_a_lead_across_versions_gets_no_interval(here):
    made_up(SWEEP, lambda run: outcome(run) | {"nccl_version": str(run.settings.zero_stage)})
    text = say("recommend")
    assert ("with another nccl_version" in text, "95% interval" in text) == (True, False)


def test_a_comma_inside_an_options_number_is_refused(here):
    made_up("studies: {a: }")
    for option in ("--project=1,024", "--where=seq_len=2,048"):
        with pytest.raises(InputError, match="would be read as several values"):
            say("recommend", option)


def test_compare_refuses_sets_with_nothing_in_common(here):
    with pytest.raises(InputError, match="no configuration in common"):
        say("compare", MEASURED / "mobius", ROOT / "results/reference/workloads")


def test_lora_is_a_workload_of_its_own_and_the_winners_layout_is_named(here):
    report = made_up(
        """
        defaults: {model: gpt2, engine: fsdp2, ranks_per_node: 2, env: {NCCL_ALGO: Ring}}
        studies: {a: {grid: {lora_rank: [0, 8], pipeline_parallel: [1, 2]}}}
        """,
        lambda run: {"seconds": 3 - run.settings.pipeline_parallel - run.settings.lora_rank / 16},
    )
    text = say("recommend", report)
    assert text.count("Fastest: pipeline \N{MULTIPLICATION SIGN}2,") == 2
    assert 'pipeline_parallel: 2, env: {"NCCL_ALGO": "Ring"}}' in text
    assert 'pipeline_parallel: 2, lora_rank: 8, env: {"NCCL_ALGO": "Ring"}}' in text
    assert "LoRA of rank 8" in text
    assert "tuned.pipeline(model, optimizer, example, pipeline_parallel=2," in text
