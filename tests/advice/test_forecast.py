"""Predictions against the reference runs and against real ranks."""

import json
import re

import pytest

from shardbench.advice import forecast, listing
from shardbench.analysis import rows, tables
from shardbench.experiment.sections import Predictions
from shardbench.records import parquet
from shardbench.runs import footprint
from shardbench.specs import costs, memory
from shardbench.specs.communication import sent_bytes
from shardbench.specs.constants import FITTED
from shardbench.specs.engines import ENGINES
from shardbench.specs.memory import Machine
from shardbench.system.errors import InputError
from support import data
from support.experiments import MEASURED, ROOT, load, one_run
from support.ranks import measure
from support.results import made_up, run_folders

SHAPE_A = {"model": {"layers": 24, "hidden": 2048, "heads": 16, "vocab": 50304, "tied": False}}
SHAPE_A |= {"seq_len": 2048, "precision": "bf16"}


def on_an_h100(**options):
    probes = forecast.probes_in([MEASURED / "zero3-tuning"])
    return forecast.Forecast(Predictions(**options), probes)


def test_no_measured_run_would_have_been_skipped_and_its_request_would_have_held_it():
    runs = [run for report in MEASURED.iterdir() for run in tables.read(report).runs]
    for run in (run for run in runs if run["peak_device_bytes"]):
        settings, machine = rows.settings_of(run), rows.machine_of(run)
        device, host = ENGINES[settings.engine].least_bytes(settings, machine)
        assert device <= run["peak_device_bytes"]
        assert (
            host
            <= run["peak_host_bytes"]
            < 1.5 * footprint.host_bytes(run["job"], settings, machine)
        )
    lost = tables.read(MEASURED / "mobius").studies()["gptj-6b"][-1]
    assert "on a GPU of 24 GiB" in footprint.why_it_cannot_fit(rows.settings_of(lost), machine)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "settings",
    [{"model.arch": arch} for arch in ("gpt2", "gptj", "llama", "bert")] + [{"recompute": True}],
    ids=str,
)
def test_activations_are_those_that_autograd_keeps(here, settings):
    row = measure(engine="fsdp2", steps=1, **settings, **{"model.hidden": 256}).row
    predicted = memory.activation_bytes(rows.settings_of(row), rows.machine_of(row))
    assert predicted == pytest.approx(row["activation_bytes"], rel=0.15)


def test_traffic_is_the_zero_papers_but_that_deepspeed_all_reduces_below_stage_3(here):
    machine, large = Machine("cuda", None, None), {"model": "llama2-70b", "precision": "bf16"}
    weights, kept = 2 * 68_976_648_192, 10**9  # ZeRO-3 keeps the last ones for the backward pass
    for stage, moved in enumerate([2 * weights, 3 * weights, 3 * weights, 3 * weights - kept]):
        settings = one_run(**large, nodes=64, zero_stage=stage).settings
        sent = sent_bytes(ENGINES["deepspeed"].traffic(settings, machine).collectives)
        assert sent == pytest.approx(moved * 63 / 64, rel=1e-3)


def test_a_time_needs_probes_of_the_precision_and_the_placement(here):
    def seconds(**settings):
        return on_an_h100().of(one_run(**SHAPE_A | settings))["predicted_step_seconds"]

    assert seconds(micro_batch=8, accumulation=4) == pytest.approx(1.078, rel=0.05)
    assert [seconds(precision="fp32"), seconds(nodes=2), seconds(device="cpu")] == [None] * 3


def test_requests_and_the_likely_micro_batch_follow_from_the_predictions(here):
    run = one_run(**SHAPE_A, micro_batch="max", global_batch=96, steps=1000)
    assert on_an_h100().of(run)["predicted_micro_batch"] == 12
    assert on_an_h100(device_memory=40 << 30).of(run)["predicted_micro_batch"] == 4
    assert on_an_h100().request(run) == {"sized_mem_mb": 10240, "sized_runtime": 120}
    assert on_an_h100().cannot_fit(run) is None
    assert forecast.Forecast(Predictions(), None).request(run)["sized_runtime"] == 0


def test_a_limit_skips_nothing_that_might_run_on_a_cpu(here):
    blind = forecast.Forecast(Predictions(), None)
    assert blind.cannot_fit(one_run(**SHAPE_A, device_memory_limit="2GiB")) is None
    assert blind.cannot_fit(one_run(**SHAPE_A, device_memory_limit="2GiB", device="cuda"))


def test_a_damaged_report_stops_no_plan_unless_it_was_named(here, capsys):
    damaged = made_up("studies: {a: {job: probe}}")
    made_up("name: sound\nstudies: {a: {job: probe, set: {seed: 1}}}")
    (damaged / "probes.parquet").write_text("half")
    assert len(forecast.probes_in().runs) == 1
    assert "no probes from results/reports/experiment" in capsys.readouterr().err
    with pytest.raises(InputError, match="cannot read"):
        forecast.probes_in([damaged])


@pytest.mark.parametrize(("asked", "device"), [("cpu", "cuda"), ("auto", "cpu")])
def test_auto_means_a_cpu_only_after_a_probe_that_found_no_gpu(here, asked, device):
    text = f"studies: {{a: {{job: probe, set: {{device: {asked}, probe_bytes: 16MiB}}}}}}"
    made_up(text, lambda _: {"device": "cpu", "device_name": None, "device_bytes": None})
    predictor = forecast.Forecast(Predictions(), forecast.probes_in())
    assert predictor.machine(one_run().settings).device == device
    assert predictor.rates(one_run(device="cpu").settings)


def test_a_secondary_partition_takes_memory_and_spares_traffic(here):
    large = {"model": "llama2-70b", "nodes": 4, "ranks_per_node": 8, "precision": "bf16"}
    plain, second = (
        on_an_h100().of(
            one_run(**large, deepspeed={"zero_optimization.zero_hpz_partition_size": n})
        )
        for n in (1, 8)
    )
    added = second["predicted_device_bytes"] - plain["predicted_device_bytes"]
    assert added == pytest.approx(2 * 68_976_648_192 / 8)
    key = "predicted_internode_bytes_per_step"
    assert second[key] == pytest.approx(plain[key] * 2 / 3, rel=0.005)  # some are not regathered


def test_one_step_needs_the_optimizers_state_too(here):
    run = one_run(model="llama2-70b", precision="bf16", seq_len=8, device="cpu", steps=1)
    assert "on a node of 64 GiB" in on_an_h100(host_memory=64 << 30).cannot_fit(run)


def test_a_run_that_is_predicted_not_to_fit_is_marked_and_not_skipped(here):
    plan = load(
        f"defaults: {json.dumps(SHAPE_A)}\nstudies: {{s: {{grid: {{micro_batch: [8, 20]}}}}}}"
    )
    entries = listing.entries(plan, on_an_h100())
    _, fits, too_large = listing.study(plan, "s", entries)
    assert fits[-1] == ""
    assert re.fullmatch(r"probably does not fit: 8\d.\d GiB on a GPU of 79.2 GiB", too_large[-1])
    assert not any(entry["cannot_fit"] for entry in entries.values())
    *_, last = listing.summary(plan, entries, on_an_h100())
    assert last.startswith("1 run(s) probably do not fit")


def test_clipping_makes_mobius_wait_for_the_host(here):
    settings = SHAPE_A | {"engine": "mobius", "device_memory_limit": "12GiB", "micro_batch": 4}
    free, clipped = (on_an_h100().of(one_run(**settings, clip=clip)) for clip in (0, 1))
    assert 1.05 < clipped["predicted_step_seconds"] / free["predicted_step_seconds"] < 1.5


@pytest.mark.parametrize("model", ["gpt2", "hf"])
def test_measured_runs_correct_those_of_their_kind_and_give_an_interval(here, described, model):
    model = data.hf_folder("llama") if model == "hf" else model
    measured = f"""
        defaults: {{model: "{model}", seq_len: 16, precision: bf16, device: cuda}}
        studies: {{p: {{job: probe}}, s: {{grid: {{micro_batch: [1, 2]}}}}}}
    """
    made_up(measured, lambda run: {"seconds": 3.0} if run.job == "train" else {}, noise=0)
    plain = forecast.Forecast(Predictions(), forecast.probes_in())
    corrected = forecast.from_reports(Predictions())

    def estimate(predictor, **settings):
        run = one_run(model=model, seq_len=16, precision="bf16", device="cuda", **settings)
        found = predictor.of(run)
        keys = ("step_seconds_low", "step_seconds", "step_seconds_high", "from_runs")
        return [found[f"predicted_{key}"] for key in keys]

    assert estimate(corrected, micro_batch=2) == pytest.approx([3 / 1.05, 3, 3.15, 1])
    low, seconds, high, runs = estimate(corrected, micro_batch=4)
    assert low < estimate(plain, micro_batch=4)[1] < 2.9 < seconds < high
    assert runs == 2
    low, seconds, high, runs = estimate(corrected, engine="fsdp2")
    assert [low, seconds, pytest.approx(1.3 * seconds), runs] == estimate(plain, engine="fsdp2")
    assert low < seconds < 2.9 < high


def test_a_run_that_is_almost_the_same_outweighs_distant_ones(here):
    corrected = forecast.from_reports(Predictions(), [MEASURED / "zero3-tuning"])
    for measured in tables.read(MEASURED / "zero3-tuning").studies()["shape-a"]:
        run = one_run(**SHAPE_A, micro_batch=8, accumulation=3, tuned=measured["tuned"])
        seconds = corrected.of(run)["predicted_step_seconds"]
        assert seconds == pytest.approx(3 / 4 * measured["step_seconds"], rel=0.04)


def test_runs_of_a_hugging_face_model_without_their_folders_get_a_note(here, capsys):
    forecast.from_reports(Predictions(), [ROOT / "results/reference/gpu-causes"])
    assert "3 run(s) of hf: or py: models" in capsys.readouterr().err


def test_runs_on_other_hardware_correct_nothing(here):
    other = {"device_name": "NVIDIA A100-SXM4-80GB"}
    text = "defaults: {device: cuda}\nstudies: {p: {job: probe}, s: {}}"
    made_up(text, lambda run: other if run.job == "train" else {})
    found = forecast.from_reports(Predictions()).of(one_run(device="cuda"))
    assert found == forecast.Forecast(Predictions(), forecast.probes_in()).of(
        one_run(device="cuda")
    )
    assert found["predicted_from_runs"] == 0


def step_seconds_with(probed, run):
    """The run's predicted step, from a made-up probe that has this row too."""
    report = made_up("studies: {p: {job: probe, set: {precision: bf16}}}", noise=0)
    (folder,) = run_folders(report)
    probes = parquet.read(folder.table("probes"), "probes").to_pylist()
    probes.append(probed | {"run_id": probes[0]["run_id"], "rank": 0})
    parquet.write(folder.table("probes"), parquet.from_rows("probes", probes))
    tables.collect(report)
    return forecast.Forecast(Predictions(), forecast.probes_in()).of(run)["predicted_step_seconds"]


@pytest.mark.parametrize(("seq_len", "slower"), [(16, 2**FITTED.launch_power), (8192, 1)])
def test_a_slower_launch_slows_only_a_run_that_python_bounds(here, seq_len, slower):
    run = one_run(**SHAPE_A | {"seq_len": seq_len, "micro_batch": 8}, tuned=False)
    fast, slow = (
        step_seconds_with({"link": "kernel_launch", "size_bytes": 4, "seconds": seconds}, run)
        for seconds in (1e-5, 2e-5)
    )
    assert slow / fast == pytest.approx(slower, rel=0.1)


def test_clipping_costs_superoffload_its_overlap(here):
    launch = {"link": "kernel_launch", "size_bytes": 4, "seconds": 1e-5}
    plain, unclipped, clipped = (
        step_seconds_with(launch, one_run(**SHAPE_A, offload_optimizer="cpu", **settings))
        for settings in (
            {"clip": 1},
            {"offload_method": "superoffload"},
            {"offload_method": "superoffload", "clip": 1},
        )
    )
    assert unclipped < plain < clipped


@pytest.mark.parametrize(("state", "is_used"), [(2**30, True), (2**28, False)])
def test_an_offloaded_update_takes_the_probed_time_unless_it_fitted_a_cache(here, state, is_used):
    run = one_run(**SHAPE_A, engine="fsdp2", offload_param="cpu", offload_optimizer="cpu")
    seconds = []
    for rate in (28e8, 14e8):
        update = {"link": "host_optimizer", "size_bytes": state, "bytes_per_second": rate}
        seconds.append(step_seconds_with(update | {"seconds": state / rate}, run))
    added = seconds[1] - seconds[0]
    at_the_probes_rate = costs.parameters_of(run.settings) / 1e8
    assert at_the_probes_rate < added < 3 * at_the_probes_rate if is_used else added == 0


@pytest.mark.parametrize(
    ("outcome", "family", "attention", "runs"),
    [
        ({}, "llama", "auto", 1),
        ({"straggler_rank": 0}, "llama", "auto", 0),
        ({}, "qwen3", "auto", 0),
        ({}, "llama", "eager", 0),
    ],
    ids=str,
)
def test_only_sound_runs_of_the_same_code_correct(
    here, described, outcome, family, attention, runs
):
    text = f"""
        defaults: {{model: "{data.hf_folder("llama")}", seq_len: 16, device: cuda}}
        studies: {{p: {{job: probe}}, s: {{}}}}
    """
    made_up(text, lambda run: outcome if run.job == "train" else {})
    run = one_run(model=data.hf_folder(family), seq_len=16, device="cuda", attention=attention)
    assert forecast.from_reports(Predictions()).of(run)["predicted_from_runs"] == runs


def test_mobius_on_a_gpu_of_unknown_size_may_keep_all_state_on_the_host(here):
    run = one_run(engine="mobius", model="llama2-7b", precision="bf16")
    found = forecast.Forecast(Predictions(), None).of(run)["predicted_host_bytes"]
    assert found == pytest.approx(14 * costs.parameters_of(run.settings), rel=0.05)
