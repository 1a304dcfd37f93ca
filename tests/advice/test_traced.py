"""Predictions for models of transformers, from the trace of their blocks."""

from statistics import median

import pytest

from shardbench.advice import calibration, forecast
from shardbench.analysis import rows
from shardbench.experiment.sections import Predictions
from shardbench.runs import catalog, footprint
from shardbench.specs import memory
from support import data, published
from support.experiments import MEASURED, ROOT, one_run
from support.families import FAMILIES
from support.ranks import measure

pytestmark = pytest.mark.usefixtures("here", "described")


def predicted(**settings):
    probes = forecast.probes_in([MEASURED / "zero3-tuning"])
    run = one_run(**{"precision": "bf16", "seq_len": 1024, "micro_batch": 4} | settings)
    return forecast.Forecast(Predictions(), probes).of(run)


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2", "mobius"])
def test_one_shape_gets_one_answer_as_ours_and_as_transformers(engine):
    ours = {"arch": "llama", "layers": 4, "hidden": 2048, "heads": 16, "kv_heads": 4, "mlp": 7168}
    theirs = data.hf_folder(
        "llama",
        num_hidden_layers=4,
        hidden_size=2048,
        num_attention_heads=16,
        num_key_value_heads=4,
        intermediate_size=7168,
        vocab_size=32000,
    )
    first = predicted(engine=engine, model=ours | {"vocab": 32000, "tied": False})
    second = predicted(engine=engine, model=theirs)
    seconds, size = first["predicted_step_seconds"], first["predicted_device_bytes"]
    assert second["predicted_step_seconds"] == pytest.approx(seconds, rel=0.01)
    # The runs do differ in this: the tuning fuses the head of transformers' models only.
    logits = 4 * 1024 * 32000 * 2 * (engine != "mobius")
    assert 0.99 * size - logits < second["predicted_device_bytes"] < 1.01 * size


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "precision"), [("qwen3", "bf16"), ("gemma3_text", "fp32"), ("gpt2", "fp32")]
)
def test_activations_are_those_that_autograd_keeps(family, precision):
    model = data.hf_folder(family, **FAMILIES[family] | {"hidden_size": 128})
    result = measure(engine="fsdp2", tuned=False, steps=1, model=model, precision=precision)
    found = memory.activation_bytes(result.folder.read_run().settings, rows.machine_of(result.row))
    assert found == pytest.approx(result.row["activation_bytes"], rel=0.1)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "attention", "precision"),
    [
        ("llama", "eager", "fp32"),
        ("llama", "eager", "bf16"),
        ("llama", "math", "bf16"),
        ("gpt2", "eager", "bf16"),  # its softmax is in 16 bits
        ("gemma2", "auto", "bf16"),  # it caps its scores
        ("mpt", "auto", "bf16"),  # it has no other attention than its own
    ],
)
def test_attention_without_a_fused_kernel_keeps_its_scores(family, attention, precision):
    model = data.hf_folder(family, **FAMILIES.get(family, {}), max_position_embeddings=512)
    settings = {"attention": attention, "precision": precision, "seq_len": 512}
    result = measure(engine="fsdp2", tuned=False, steps=1, model=model, **settings)
    found = memory.activation_bytes(result.folder.read_run().settings, rows.machine_of(result.row))
    assert found == pytest.approx(result.row["activation_bytes"], rel=0.1)


@pytest.mark.ranks
def test_an_unpadded_run_with_a_fused_head_keeps_what_its_real_tokens_need():
    model = data.hf_folder("qwen3", **FAMILIES["qwen3"] | {"vocab_size": 4096})
    records = data.json_lines([{"prompt": "a" * 20, "completion": "b" * 9}] * 8)
    chats = {"data": str(data.save("a.jsonl", records)), "answers_only": True}
    result = measure(engine="fsdp2", steps=1, model=model, batching="padded", seq_len=512, **chats)
    found = memory.activation_bytes(result.folder.read_run().settings, rows.machine_of(result.row))
    assert found == pytest.approx(result.row["activation_bytes"], rel=0.1)


@pytest.mark.ranks
def test_a_sliding_window_keeps_its_mask():
    model = data.hf_folder(
        "mistral", sliding_window=64, num_key_value_heads=1, intermediate_size=64
    )
    result = measure(engine="fsdp2", tuned=False, steps=1, model=model, seq_len=512)
    found = memory.activation_bytes(result.folder.read_run().settings, rows.machine_of(result.row))
    assert found == pytest.approx(result.row["activation_bytes"], rel=0.05)


def test_a_sliding_window_costs_more_time_than_full_attention():
    """transformers passes it as a mask, and the kernel then runs all pairs of tokens."""
    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "max_position_embeddings": 16384}
    full, windowed = (
        predicted(model=data.hf_folder("mistral", sliding_window=window, **sizes), seq_len=16384)
        for window in (None, 512)
    )
    assert windowed["predicted_step_seconds"] > 1.25 * full["predicted_step_seconds"]


@pytest.mark.parametrize("tuned", [False, True])
def test_activations_are_those_of_the_stored_gpu_runs(tuned):
    run = published.study("hugging-face", "shape-q")[tuned]
    shape = one_run(model="qwen3-1.7b", seq_len=1024).settings.model
    settings = catalog.from_columns(run).model_copy(update={"model": shape})
    found = memory.activation_bytes(settings, rows.machine_of(run))
    assert found == pytest.approx(run["activation_bytes"], rel=0.02)


@pytest.mark.parametrize(
    ("report", "study", "model"),
    [
        ("hugging-face", "shape-q", {"model": "qwen3-1.7b"}),
        ("lora-and-fp8", "lora", {"model": "llama3-8b"}),
        (
            "lora-and-fp8",
            "fp8-losses",
            {"model": "llama3-8b", "model.layers": 8, "model.vocab": 50304},
        ),
    ],
)
def test_the_stored_h200_runs_are_predicted_from_another_h200s_probe(report, study, model):
    probes = forecast.probes_in([ROOT / "results/reference/writers"])
    for run in published.study(report, study):
        shape = one_run(**model, seq_len=run["seq_len"]).settings.model
        settings = catalog.from_columns(run).model_copy(update={"model": shape})
        rates = forecast.Forecast(Predictions(), probes).rates(settings)
        seconds = calibration.formula_seconds(settings, rates)
        assert seconds == pytest.approx(run["step_seconds"], rel=0.07)
        if not memory.replays_blocks(settings, rates.machine):  # those rows lack the graphs' pool
            size = footprint.device_bytes(settings, rates.machine)
            assert size == pytest.approx(run["peak_device_bytes"], rel=0.02)


@pytest.mark.parametrize("probed", ["writers", "blind"])
def test_the_runs_of_the_blind_test_are_still_predicted_within_its_limits(probed):
    probes = forecast.probes_in([ROOT / "results/reference" / probed])
    times, sizes = [], []
    for run in published.blind_runs():
        model = f"hf:{ROOT / run['model'].removeprefix('hf:')}"
        shape = one_run(model=model, seq_len=run["seq_len"]).settings.model
        settings = catalog.from_columns(run).model_copy(update={"model": shape})
        rates = forecast.Forecast(Predictions(), probes).rates(settings)
        seconds = calibration.formula_seconds(settings, rates)
        size = footprint.device_bytes(settings, rates.machine)
        times.append(abs(seconds / run["step_seconds"] - 1))
        sizes.append(abs(size / run["peak_device_bytes"] - 1))
    assert median(times) < 0.1
    assert max(times) < 0.25
    assert median(sizes) < 0.05
    assert max(sizes) < 0.1
    assert published.median_and_worst(times) in (ROOT / "docs/figures.md").read_text()


def test_stock_zero3_pays_for_each_module_of_a_block():
    """Qwen3's block is Llama's with two more norms. At so few tokens, Python sets the pace."""
    models = [data.hf_folder(family, num_key_value_heads=2) for family in ("llama", "qwen3")]
    llama, qwen = (
        predicted(model=model, tuned=False, seq_len=16)["predicted_step_seconds"]
        for model in models
    )
    assert 1.1 < qwen / llama < 1.25


def test_unfused_attention_takes_longer():
    fused, eager = (
        predicted(model="llama3-1b", seq_len=8192, micro_batch=1, attention=attention)
        for attention in ("auto", "eager")
    )
    assert eager["predicted_step_seconds"] > 1.5 * fused["predicted_step_seconds"]


def test_a_family_whose_dropout_is_an_integer_is_planned():
    assert predicted(model=data.hf_folder("mpt"), seq_len=16)["predicted_step_seconds"] > 0
