"""The formulas against published figures."""

import pytest

from shardbench.runs.catalog import AllSettings
from shardbench.settings.shapes import Shape
from shardbench.specs import costs
from shardbench.specs.architectures import PRESETS
from shardbench.specs.engines import ENGINES
from shardbench.system.datasheets import peak_tflops


def test_gpt2_small_as_llm_c_counts_it():
    assert costs.parameters(PRESETS["gpt2"]) == 124_439_808


@pytest.mark.parametrize(("layers", "hidden", "billions"), [(24, 2304, 1.7), (80, 12288, 145.6)])
def test_megatron_lm_table_1(layers, hidden, billions):
    shape = Shape(layers=layers, hidden=hidden, vocab=51200, positions=2048)
    assert round(costs.parameters(shape) / 1e9, 1) == billions


@pytest.mark.parametrize(("stage", "gigabytes"), [(0, 120), (1, 31.4), (2, 16.6), (3, 1.88)])
def test_the_zero_paper(stage, gigabytes):
    settings = AllSettings(precision="fp16", zero_stage=stage, nodes=8, ranks_per_node=8)
    found = ENGINES["deepspeed"].state_bytes(7_500_000_000, settings) / 1e9
    assert float(f"{found:.3g}") == gigabytes


def test_dt_fm_with_recomputation_and_no_head():
    shape = Shape(layers=24, hidden=2048).model_copy(update={"vocab": 0})
    step = costs.hardware_flops(AllSettings(model=shape, seq_len=2048), recomputed=1) * 2048 * 1024
    assert round(step / 1e15, 2) == 23.64


def test_llm_foundry_mfu():
    """It counts 6N + 12lhs, where N includes norms and positions, which multiply no matrix."""
    theirs = 6 * 6_658_859_008 + 12 * 32 * 4096 * 2048
    assert round(100 * costs.utilisation(theirs, 85_144, 8, 989.5e12), 2) == 46.44
    shape = Shape(layers=32, hidden=4096, vocab=50368, positions=2048)
    assert costs.parameters(shape) == 6_658_859_008
    assert costs.flops_per_token(shape, 2048) == pytest.approx(theirs, rel=0.002)


@pytest.mark.parametrize("name", [name for name in PRESETS if name.startswith("gpt3")])
def test_gpt3_presets_have_the_size_in_their_name(name):
    size = float(name[5:-1]) * {"m": 1e6, "b": 1e9}[name[-1]]
    assert costs.parameters(PRESETS[name]) == pytest.approx(size, rel=0.02)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("gptj-6b", 6_050_882_784),
        ("llama2-7b", 6_738_415_616),
        ("llama2-13b", 13_015_864_320),
        ("llama2-70b", 68_976_648_192),
    ],
)
def test_presets_have_the_released_models_parameters(name, count):
    assert costs.parameters(PRESETS[name]) == count


def test_offload_takes_state_off_the_device():
    both = AllSettings(precision="bf16", offload_param="cpu", offload_optimizer="nvme")
    assert ENGINES["deepspeed"].state_bytes(1000, both) == 0
    assert ENGINES["deepspeed"].state_bytes(1000, AllSettings(offload_optimizer="cpu")) == 4000


def test_an_unlisted_device_has_no_peak():
    assert peak_tflops("NVIDIA H100 80GB HBM3", "bf16") == 989
    assert peak_tflops("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "bf16") is None
