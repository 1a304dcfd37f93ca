"""Expert parallelism trains, evaluates and resumes as one rank does.

benchmarks/layouts.py crosses it with every other kind, on more families.
"""

import contextlib
from statistics import median

import pytest

from shardbench.specs import communication, costs
from shardbench.specs.engines import ENGINES
from shardbench.specs.engines.deepspeed import AUTO_EP_FAMILIES
from shardbench.specs.memory import Machine
from shardbench.system.errors import InputError
from support import data, expert_loops, layout_loops, layouts, plain, ranks, rehearsals
from support.experiments import one_run
from support.families import FAMILIES
from support.layouts import CLIPPED, EXPERTS, FOUR

pytestmark = pytest.mark.usefixtures("here", "described")
GPU = Machine("cuda", None, None)


def failures_on(device, cases):
    return ranks.call(layout_loops.run, list(cases), cases, ranks=4, device=device)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("loops")):
        return failures_on("cpu", expert_loops.CASES)


@pytest.mark.ranks
@pytest.mark.parametrize("name", expert_loops.CASES)
def test_a_loop(failures, name):
    for of_a_rank in failures:
        assert not (failure := of_a_rank.get(name, "an earlier case failed")), failure


@pytest.mark.ranks
@pytest.mark.needs("gpu")
@pytest.mark.parametrize(
    "cases", [expert_loops.CASES, {"compiled": expert_loops.compiled}], ids=["eager", "compiled"]
)
def test_loops_with_nccl(cases):
    for of_a_rank in failures_on("cuda", cases):
        assert not any(of_a_rank.values()), "\n".join(filter(None, of_a_rank.values()))


@pytest.mark.ranks
def test_a_stock_run_has_the_losses_weights_and_scores_of_one_rank():
    result = layouts.trained(
        "deepseek_v3", EXPERTS | {"tuned": False, "recompute": True, "steps": 2}
    )
    layouts.assert_as_on_one_rank(result)
    assert result.row["expert_parallel"] == 2


@pytest.mark.ranks
def test_deepspeeds_trains_as_one_rank_does():
    options = FOUR | CLIPPED | EXPERTS | {"engine": "deepspeed", "ranks_per_node": 2, "steps": 2}
    result = ranks.measure(
        model=layouts.model_of("qwen3_moe"), **options | {"global_batch": 2, "zero_stage": 2}
    )
    run = result.folder.read_run()
    assert result.losses == pytest.approx(plain.losses(run), abs=1e-5)
    assert result.row["parameters"] == costs.parameters_of(run.settings)


@pytest.mark.ranks
def test_a_rehearsal_routes_plausibly_and_sends_what_was_predicted():
    model = rehearsals.model_of("qwen3_moe", moe_intermediate_size=64)
    options = FOUR | {"ranks_per_node": 16, "expert_parallel": 4, "global_batch": 16, "seq_len": 64}
    result = ranks.measure("rehearsal", model=model, before=rehearsals.watch_values, **options)
    seen = rehearsals.values_seen(result)
    assert median(seen["busiest"]) < 3.5  # 4 if all tokens choose the same two of eight
    assert max(seen["zeros"]) < 0.1
    sizes = result.table("collectives").groupby("kind")["size_bytes"].sum()
    traffic = ENGINES["fsdp2"].traffic(result.folder.read_run().settings, GPU)
    for kind in ("all_to_all", "all_gather", "reduce_scatter"):
        own = [own for own in (*traffic.beside, *traffic.within) if own.kind == kind]
        assert sizes[kind] == pytest.approx(sum(one.size * one.calls for one in own), rel=0.1), kind


def planned(family="mixtral", **changes):
    return one_run(**FOUR | {"model": data.hf_folder(family, **FAMILIES[family])} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ranks_per_node": 8, "expert_parallel": 8}, r"the 4 experts.*: \(1, 1, 1, 4\)"),
        ({"expert_parallel": 4, "replicas": 2}, r"x expert_parallel 4 does not.*\(1, 1, 2, 2\)"),
        (EXPERTS | {"family": "llama"}, r"no experts.*expert_parallel\): \(1, 1, 1, 1\)"),
    ],
)
def test_what_does_not_divide_is_refused_with_the_nearest(changes, message):
    with pytest.raises(InputError, match=message):
        planned(**changes)


def test_deepspeeds_limits_are_known_at_planning():
    from deepspeed.module_inject.auto_ep_config import PRESET_MODELS

    known = {family for preset in PRESET_MODELS.values() for family in preset.hf_model_types}
    assert set(AUTO_EP_FAMILIES) <= known
    assert "LoRA" in planned(engine="deepspeed", lora_rank=2, **EXPERTS).unsupported


def test_predictions_keep_the_state_and_trade_weights_for_tokens():
    def of(**changes):
        own = planned(ranks_per_node=32, global_batch=32, **changes).settings
        engine, traffic = ENGINES["fsdp2"], ENGINES["fsdp2"].traffic(own, GPU)
        sent = map(communication.sent_bytes, (traffic.beside, traffic.within))
        return engine.state_bytes(costs.parameters_of(own), own), *sent

    sharded, stock, split = of(), of(tuned=False), of(expert_parallel=4)
    assert sharded[0] == split[0] < stock[0] / 3
    assert split[1] < sharded[1] < stock[1] / 3
    assert split[2] > sharded[2] == 0
