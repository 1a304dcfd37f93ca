"""What planning makes of layouts, `env`, LoRA and a person's own model."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from shardbench.analysis import labels
from shardbench.launch import node
from shardbench.models import factory
from shardbench.runs import catalog
from shardbench.settings.layout import Layout
from shardbench.specs import costs
from shardbench.specs.engines import ENGINES
from shardbench.system import datasheets, variables
from shardbench.system.errors import InputError
from shardbench.training.checkpointing.state import Cut
from support import data, published
from support.experiments import ROOT, load, one_run
from support.families import FAMILIES

pytestmark = pytest.mark.usefixtures("here")
FOUR = {"engine": "fsdp2", "ranks_per_node": 4}
OWN = "py:own_model.py:build"
DEGREES = st.integers(1, 4)


def runs_of(study):
    return list(load(f"studies: {{a: {study}}}").runs.values())


@given(DEGREES, DEGREES, DEGREES, DEGREES)
def test_coordinates_are_those_of_a_row_major_mesh(pipeline, replicas, shards, tensor):
    degrees = {"tensor": tensor, "stage": pipeline, "replica": replicas}
    layout = Layout(pipeline * replicas * shards * tensor, degrees)
    assert list(layout.sizes.values()) == [pipeline, replicas, shards, tensor]
    mesh = torch.arange(layout.ranks).view(pipeline, replicas * shards, tensor)
    for share in range(replicas * shards):
        assert {layout.data_index(rank) for rank in mesh[:, share].flatten().tolist()} == {share}


@given(st.integers(0, 1), DEGREES, st.lists(DEGREES, max_size=3), st.integers(0, 3))
def test_the_parts_of_a_cut_join_to_the_whole(dim, parts, multiples, uneven):
    widths = [parts * multiple for multiple in multiples]
    length = sum(widths) or parts + uneven
    whole, cut = torch.arange(length**2).view(length, -1), Cut(dim, parts, widths)
    assert torch.equal(cut.join([cut.take(whole, index) for index in range(parts)]), whole)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 3}, r"does not divide the 4 rank.*: \(4, 1, 1\), \(2, 1, 1\)"),
        ({"tensor_parallel": 4, "model.heads": 2}, r"at most 2 equal part.*: \(2, 1, 1\)"),
        ({"pipeline_parallel": 4}, r"2 layers are too few.*: \(1, 2, 1\)"),
        ({"replicas": 8}, r"does not divide the 4 rank.*: \(1, 1, 4\)"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused_with_the_nearest(settings, message):
    with pytest.raises(InputError, match=message):
        one_run(**FOUR | settings)


def test_a_grid_marks_impossible_layouts_and_keeps_one_global_batch():
    grid = "{tensor_parallel: [1, 2, 4], pipeline_parallel: [1, 2]}"
    runs = runs_of(f"{{set: {{engine: fsdp2, ranks_per_node: 4}}, grid: {grid}}}")
    *possible, impossible = runs
    assert "does not divide the 4 rank(s)" in impossible.unsupported
    assert {(run.unsupported, run.settings.global_batch) for run in possible} == {(None, 16)}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"engine": "deepspeed", "pipeline_parallel": 2}, "has no pipeline_parallel. Valid: fsdp2"),
        ({"engine": "tensor", "tensor_parallel": 2}, "has no tensor_parallel"),
        ({"engine": "deepspeed", "tensor_parallel": 2}, "needs a model of transformers"),
        ({"engine": "pipeline", "lora_rank": 4}, "has no lora_rank"),
        ({"engine": "pipeline", "precision": "fp8"}, "has no fp8"),
        ({"pipeline_parallel": 2, "accumulation": 1}, "an accumulation of 2 or more"),
        ({"pipeline_parallel": 2, "pipeline_schedule": "interleaved"}, "too few for 4 pipeline"),
        ({"engine": "deepspeed", "tensor_parallel": 2, "model": "hf:gpt2"}, "has no tp_plan"),
        ({"engine": "deepspeed", "tensor_parallel": 2, "model": "hf:phi3"}, "Use engine: fsdp2"),
        ({"attention": "eager"}, "For our models use math"),
        ({"precision": "fp8", "device": "cpu"}, "need a GPU"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_unsupported_and_never_ignored(settings, reason):
    family = settings.get("model", "").removeprefix("hf:")
    if family:
        data.hf_folder(family, **FAMILIES.get(family, {}))
    with data.described_here():
        assert reason in one_run(**FOUR | settings).unsupported


def test_the_largest_micro_batch_leaves_a_pipeline_enough_of_them():
    run = one_run(**FOUR, pipeline_parallel=2, micro_batch="max", global_batch=16)
    assert (run.unsupported, run.settings.micro_batch, run.settings.accumulation) == (None, 4, 2)


def test_zero_plus_plus_is_not_exact_and_a_ds_config_that_turns_it_off_keeps_its_id():
    key = "deepspeed.zero_optimization.zero_quantized_weights"
    assert not ENGINES["deepspeed"].is_exact(one_run(precision="bf16", **{key: True}).settings)
    assert "only on a GPU" in one_run(**{key: True}).unsupported
    data.save("off.json", '{"zero_optimization": {"stage": 3, "zero_quantized_weights": false}}')
    data.save("silent.json", '{"zero_optimization": {"stage": 3}}')
    assert one_run(ds_config="off.json").id == one_run(ds_config="silent.json").id


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"betas": [0.9, 0.999], "eps": "1E-8"}, {}),
        ({"betas": "(0.90, 0.95)"}, {"betas": [0.9, 0.95]}),
        ({"optimizer": "sgd", "weight_decay": 0.1}, {"optimizer": "sgd"}),
        ({"lora_targets": "qkv", "lora_alpha": 3}, {}),
        (
            {"lora_rank": 2, "lora_targets": ["qkv", "mlp_in"]},
            {"lora_rank": 2, "lora_targets": "mlp_in, qkv"},
        ),
        ({"engine": "fsdp2", "pipeline_schedule": "gpipe"}, {"engine": "fsdp2"}),
        ({"env": {"A": 1, "B": "x"}}, {"env.B": "x", "env.A": 1, "env.C": None}),
    ],
    ids=str,
)
def test_one_measurement_has_one_id(one, other):
    assert one_run(**one).id == one_run(**other).id


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"betas": [0.9, 1]}, "two numbers from 0 to below 1"),
        ({"betas": 0.9}, "two numbers"),
        ({"dropout": 1}, "less than 1"),
        ({"lora_rank": 2, "lora_targets": "q_proj"}, "q_proj.*qkv"),
        ({"env.RANK": 1}, "cannot set RANK: shardbench sets it"),
        ({"env": {"CUDA_VISIBLE_DEVICES": 0}}, "devices of its own"),
        ({"env": {"A B": 1}}, "no name of a variable"),
        ({"env.A": ["x", "y"]}, "expected one value"),
    ],
    ids=str,
)
def test_a_bad_value_names_its_cause(settings, message):
    with pytest.raises(InputError, match=message):
        one_run(**settings)


def test_env_is_an_axis_that_reaches_the_ranks_and_cannot_replace_ours(monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "inherited")
    runs = runs_of("{grid: {env.NCCL_ALGO: [null, Ring, 'a:True,b']}}")
    meeting = node.Rendezvous(host="here", ports=[], cores=1)
    found = [node.rank_environment(run.settings, 0, meeting, 1)["NCCL_ALGO"] for run in runs]
    assert found == ["inherited", "Ring", "a:True,b"]
    assert catalog.as_columns(runs[1].settings, "train")["env"] == '{"NCCL_ALGO": "Ring"}'

    monkeypatch.setattr(node.os, "environ", {})
    ours = node.rank_environment(one_run(device="cpu").settings, 0, meeting, 1)
    allowed = {name for name in ours if not variables.why_reserved(name)}
    assert allowed == {"OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME"}


def counted_by_torch(network, seq_len):
    tokens = torch.zeros(1, seq_len, dtype=torch.long)
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math, FlopCounterMode(display=False) as counter:
        network(tokens, tokens).backward()
    return counter.get_total_flops() / seq_len


@pytest.mark.parametrize("family", ["own", "qwen3", "bloom"])
def test_loras_flops_are_those_that_torch_counts(family):
    model = (
        {"arch": "llama"} if family == "own" else data.hf_folder(family, **FAMILIES.get(family, {}))
    )
    with data.described_here():
        settings = one_run(model=model, lora_rank=4, tuned=False).settings
    network = factory.build(settings.model)
    factory.prepare(network, settings, torch.device("cpu"), packs_records=False)
    # The convention counts the gradient of the first block's input too.
    network.vocabulary()[0].register_forward_hook(lambda *call: call[2].requires_grad_())
    expected = counted_by_torch(network, settings.seq_len)
    assert costs.flops_of(settings) == pytest.approx(expected, rel=0.002)


def test_fp8s_peak_is_stated_only_for_gpus_that_have_it():
    names = ("NVIDIA H100 80GB HBM3", "NVIDIA L40S", "NVIDIA A100-SXM4-80GB", "Tesla T4")
    assert [datasheets.peak_tflops(name, "fp8") for name in names] == [1978, 724, None, None]


def test_their_file_and_its_neighbours_decide_the_id_and_the_driver_never_imports_it():
    source = (ROOT / "examples/own_model.py").read_text()
    data.save("models/mine.py", "import sizes\n" + source.replace("width=64", "width=sizes.WIDTH"))
    data.save("models/sizes.py", "WIDTH = 32\nprint('imported')\n")
    run = one_run(model="py:models/mine.py:build")
    assert "sizes" not in sys.modules
    assert run.settings.model.hidden == 32
    shutil.copytree("models", "moved")
    assert one_run(model="py:moved/mine.py:build").id == run.id
    data.save("models/sizes.py", "WIDTH = 16\n")
    changed = one_run(model="py:models/mine.py:build")
    assert (changed.id != run.id, changed.settings.model.hidden) == (True, 16)
    with pytest.raises(InputError, match="has changed since the run was planned"):
        factory.build(run.settings.model)


def test_a_head_that_is_too_narrow_for_the_tokenizer_is_refused():
    source = (ROOT / "examples/own_model.py").read_text()
    data.save("own_model.py", source.replace("nn.Linear(width, vocab)", "nn.Linear(width, 100)"))
    with data.described_here(), pytest.raises(InputError, match="100 is too small for the token"):
        one_run(model=OWN)


def test_their_models_flops_are_those_that_torch_counts():
    shutil.copy(ROOT / "examples/own_model.py", ".")
    with data.described_here():
        settings = one_run(model=OWN).settings
    expected = counted_by_torch(factory.build(settings.model), settings.seq_len)
    assert costs.flops_of(settings) == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("d\0e\0f\0", "Save it as UTF-8"),
        ("def build(:\n", r"own_model.py, line 1: "),
        ("def build():\n    return wide\n", r"own_model.py, line 2 \(`return wide`\): NameError"),
    ],
)
def test_an_error_in_their_file_shows_their_line(source, message):
    Path("own_model.py").write_text(source)
    with pytest.raises(InputError, match=message):
        one_run(model=OWN)


def shipped_runs(name):
    with data.described_here():
        runs = load((ROOT / f"workflow/experiments/{name}.yaml").read_text()).runs.values()
    return [run for run in runs if run.job == "train"]


def test_every_layout_of_llama_3_on_four_nodes_is_possible():
    assert [run.unsupported for run in shipped_runs("layouts")] == [None] * 16


def test_the_bytes_between_nodes_are_those_that_its_small_twin_counted():
    counted = [run["network_bytes_per_step"] for run in published.study("layouts-small", "layout")]
    predicted = [published.between_nodes(run.settings) for run in shipped_runs("layouts-small")]
    assert predicted == pytest.approx(counted, rel=0.07)


STOCK_LAYERS = """
import torch
from torch import nn

class Recurrent(nn.LSTM):
    def forward(self, hidden):
        return super().forward(hidden)[0]

class Unknown(nn.Bilinear):
    def forward(self, hidden):
        return super().forward(hidden, hidden)

class Listed(nn.Embedding):
    def __init__(self):
        super().__init__(256, 32)
        self.blocks = [nn.Linear(32, 32)]

def around(block):
    return nn.Sequential(nn.Embedding(256, 32), block, nn.Linear(32, 256))

def encoder():
    return around(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True))

def recurrent():
    return around(Recurrent(32, 32, batch_first=True))

def unknown():
    return around(Unknown(32, 32, 32))
"""


def test_torchs_own_layers_are_counted_or_null_and_never_left_out():
    data.save("stock.py", STOCK_LAYERS)
    head = 6 * 32 * 256
    expected = {
        "encoder": head + 6 * (4 * 32 * 32 + 2 * 32 * 64) + 12 * 32 * 64,
        "recurrent": head + 6 * 8 * 32 * 32,
        "unknown": None,
    }
    with data.described_here():
        for function, flops in expected.items():
            assert costs.flops_of(one_run(model=f"py:stock.py:{function}").settings) == flops
        with pytest.raises(InputError, match="blocks is a plain list of layers"):
            one_run(model="py:stock.py:Listed")


def test_a_setting_that_no_run_of_a_study_uses_gets_a_note():
    planned = load("""
        defaults: {lora_targets: qkv}
        studies: {forgotten: {}, used: {grid: {lora_rank: [0, 4]}}}
    """)
    assert planned.notes == ["forgotten: lora_targets is set, and has no effect on any of its runs"]


def test_a_label_names_the_model_even_where_the_layout_tells_runs_apart():
    cells = "[{model: gpt2}, {model: gpt2-xl, replicas: 2}]"
    runs = runs_of(f"{{set: {{engine: fsdp2, ranks_per_node: 2}}, include: {cells}}}")
    rows = [catalog.as_columns(run.settings, "train") for run in runs]
    assert labels.worth_naming(rows) == ["model", "replicas"]
