"""Predictions for hardware that is only described, and the planning of large layouts."""

import json
import re
import runpy
from statistics import fmean

import pytest

from shardbench.advice import forecast
from shardbench.experiment.sections import Predictions
from shardbench.specs import communication, costs, layouts, memory
from shardbench.specs.cluster import Cluster
from shardbench.specs.constants import FITTED_FILE
from shardbench.specs.engines import ENGINES
from shardbench.specs.memory import Machine
from shardbench.system import datasheets
from shardbench.system.errors import InputError
from support import rehearsals
from support.experiments import ROOT, load, one_run
from support.ranks import measure
from support.results import made_up, say

pytestmark = pytest.mark.usefixtures("here", "described")

H100S = {"gpu": "H100", "network_gbit": 3200}
JOB = {"model": "llama2-7b", "engine": "fsdp2", "precision": "bf16", "seq_len": 4096}
JOB |= {"nodes": 8, "ranks_per_node": 8, "global_batch": 512, "micro_batch": 1}


def predicted(cluster=H100S, **settings):
    predictor = forecast.from_reports(Predictions(), cluster=Cluster(**cluster))
    found = predictor.of(one_run(**JOB | settings))
    return {key.removeprefix("predicted_"): value for key, value in found.items()}


def seconds(cluster=H100S, **settings):
    return predicted(cluster, **settings)["step_seconds"]


def cluster_of(text):
    return load(f"cluster: {text}\nstudies: {{s: {{}}}}").cluster


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("h100", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("H100-PCIe", "H100 PCIe"),
        ("H100 SXM", "H100"),
        ("a100_80gb", "A100 80GB"),
        ("rtx4090", "RTX 4090"),
        ("AMD MI300X", "MI300X"),
    ],
)
def test_a_gpu_is_found_as_people_write_it(written, name):
    assert cluster_of(f"{{gpu: {written}}}").datasheet().name == name


def test_every_datasheet_is_found_by_its_own_name():
    assert [datasheets.find(name).name for name in datasheets.names()] == datasheets.names()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{gpu: H1000}", "unknown GPU 'H1000'.*Valid: .*MI300X.*add device_memory, peak_tflops"),
        ("{gpu: A100}", "which A100. Valid: A100 80GB, A100 40GB"),
        ("{gpu: H100, peak_tflops: 989e12}", "cannot use '989e12'"),
        ("{gpu: H100, memory_gb_per_second: 3.35}", "cannot use '3.35'"),
        ("{gpu: X, device_memory: 1GiB, peak_tflops: 1}", "add memory_gb_per_second, link_gb"),
        ("{gpu: H100, network_gbit: 0}", "line 1 .cluster.network_gbit.: cannot use '0'"),
        ("{gpu: H100, network_gbit: .inf}", "cannot use"),
        ("{gpu: H100, nodes: 8}", "Put it under `defaults`"),
        ("{gpu: H100, network: 400}", "Did you mean 'network_gbit'"),
    ],
)
def test_a_bad_description_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        cluster_of(text)


def test_a_gpu_can_be_described_by_its_numbers():
    numbers = {"gpu": "next", "device_memory": "79.1GiB", "peak_tflops": 989, "network_gbit": 3200}
    numbers |= {"memory_gb_per_second": 3350, "link_gb_per_second": 450}
    own = cluster_of(json.dumps(numbers)).model_dump()
    assert seconds(own) == pytest.approx(seconds(), rel=0.01)
    assert seconds(H100S | {"peak_tflops": 2 * 989}) < 0.7 * seconds()


def test_a_time_needs_the_network_and_a_precision_that_the_gpu_has():
    assert seconds({"gpu": "H100"}) is None
    assert seconds({"gpu": "H100"}, nodes=1)
    assert seconds({"gpu": "V100 32GB"}, nodes=1) is None
    assert seconds(device="cpu") is None


def test_replicas_of_a_node_take_little_longer_than_that_node():
    one = seconds(tensor_parallel=8, nodes=1, global_batch=64)
    assert one < seconds(tensor_parallel=8, replicas=8) < 1.05 * one


def test_a_slow_network_costs_sharding_more_than_replicas_and_widens_its_interval():
    slow = H100S | {"network_gbit": 100}
    sharded, replicated = predicted(slow), predicted(slow, replicas=8)
    assert sharded["step_seconds"] > 3 * replicated["step_seconds"]
    fast = predicted()
    assert sharded["step_seconds_high"] > 2.5 * sharded["step_seconds"]
    assert fast["step_seconds_high"] < 1.6 * fast["step_seconds"]


def test_a_probe_replaces_what_it_measured_and_no_more():
    described = seconds()
    probe = "name: {0}\nstudies: {{p: {{job: probe, set: {{precision: bf16, {1}}}}}}}"
    other = {"device_name": "NVIDIA A100-SXM4-80GB"}
    made_up(probe.format("other", "seed: 1"), lambda _: other, noise=0)
    assert seconds() == described

    made_up(probe.format("two", "nodes: 2, ranks_per_node: 8"), noise=0)  # of 10 GB/s
    assert seconds() != described
    assert seconds() == pytest.approx(described, rel=0.05)
    assert seconds(nodes=2, global_batch=128) > 3 * described
    assert seconds({"gpu": "H100"}) > 3 * described
    # The network's pace is not NVLink's.
    one = seconds(tensor_parallel=8, nodes=1, global_batch=64)
    assert seconds({}, tensor_parallel=8, replicas=2, nodes=2, global_batch=128) < 1.3 * one


def test_a_projection_from_one_gpu_agrees_with_plan():
    alone = JOB | {"nodes": 1, "ranks_per_node": 1, "global_batch": 8}
    step = seconds(**alone)
    made_up(json.dumps({"studies": {"s": {"set": alone}}}), lambda _: {"seconds": step}, noise=0)
    text = say("recommend", "--project=8x8,8", "--network=360")
    assert "8 GPU(s), as 8 node(s) of 1" in text
    rate = re.search(r"64 GPU.s., as 8 node.s. of 8 at 360 GB/s, projected: ([\d,]+)", text)[1]
    # On one GPU the update is not shared out, and a projection keeps that time.
    assert int(rate.replace(",", "")) == pytest.approx(512 * 4096 / seconds(), rel=0.05)


def test_every_rank_of_a_tensor_group_holds_and_runs_all_experts():
    job = {"model": "qwen3-30b-a3b", "replicas": 8, "recompute": True}
    whole, split = predicted(**job), predicted(**job, tensor_parallel=2)
    experts = 48 * 128 * 3 * 2048 * 768
    assert 16 * experts / 4 < split["device_bytes"] < 1.15 * 16 * experts / 4
    assert split["step_seconds"] > 1.3 * whole["step_seconds"]


def test_fp8_gains_only_in_compiled_linear_layers():
    def gains(**job):
        plain, fp8 = predicted(**job), predicted(**job, precision="fp8")
        return [plain[key] / fp8[key] for key in ("step_seconds", "device_bytes")]

    assert min(gains()) > 1.15
    assert gains(compile=False) == pytest.approx([1, 1], abs=0.01)
    assert 1 < gains(model="qwen3-30b-a3b", replicas=8)[0] < 1.1
    odd = one_run(model={"hidden": 120, "heads": 4}, precision="fp8")
    assert "multiples of 16" in odd.unsupported


def test_deepspeed_needs_room_for_the_whole_model_unless_it_builds_it_sharded():
    job = {"engine": "deepspeed", "lora_rank": 8, "recompute": True, "seq_len": 128}
    in_fp32 = 4 * 6_738_415_616
    assert predicted(**job, zero_stage=2)["device_bytes"] == in_fp32
    assert predicted(**job, zero_stage=3)["device_bytes"] < in_fp32 / 4


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_moe", {"tensor_parallel": 2, "replicas": 2, "tuned": False}),
        ("mixtral", {}),  # it has fewer experts than there are ranks
        ("llama", {"tensor_parallel": 2, "recompute": True}),
        ("llama", {"pipeline_parallel": 2, "tuned": False}),
    ],
    ids=str,
)
def test_state_activations_and_traffic_are_those_of_a_rehearsal(family, layout):
    model = rehearsals.model_of(family, hidden_size=64, vocab_size=1024)
    job = {"engine": "fsdp2", "nodes": 4, "ranks_per_node": 4, "accumulation": 2, "seq_len": 32}
    result = measure("rehearsal", **job | layout, model=model, steps=2, warmup_steps=1)
    settings, engine = result.folder.read_run().settings, ENGINES["fsdp2"]
    held = sum(result.row[f"{kind}_bytes"] for kind in ("model", "gradient", "optimizer"))
    state = engine.state_bytes(costs.parameters_of(settings), settings)
    assert state == pytest.approx(held, rel=0.03)
    splits, machine = layouts.splits(settings, settings.layout), Machine("cpu", None, None)
    saved = max(memory.activation_bytes(settings, machine, split) for split in splits)
    assert saved == pytest.approx(result.row["activation_bytes"], rel=0.15)
    traffic = engine.traffic(settings, Machine("cuda", None, None))
    sent = communication.sent_bytes(traffic.collectives)
    assert sent == pytest.approx(fmean(rehearsals.recorded_bytes(result).values()), rel=0.1)


def test_the_constants_are_those_that_the_stored_runs_give_and_the_thin_ones_are_named():
    stored = json.loads(FITTED_FILE.read_text())
    for name, own in runpy.run_path(ROOT / "scripts/refit.py")["fit"]().items():
        assert own == pytest.approx(stored[name], rel=0.02), f"{name}: run `make refit`"
    page = (ROOT / "docs/answers.md").read_text()
    for runs in (0, 1):
        names = ", ".join(f"`{name}`" for name, own in stored.items() if own["runs"] == runs)
        assert f"| {names} |" in page
