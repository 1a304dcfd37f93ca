"""What cannot be saved in pieces goes to the stock writer, and resumes as exactly."""

import argparse
import collections
import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from shardbench.direct import CheckpointError, Saver
from shardbench.training.export import export
from support import odd_state, ranks

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore:.*torch.save")]


@pytest.mark.parametrize("kind", odd_state.OPTIMIZERS)
def test_an_optimizer_with_state_of_its_own_resumes_exactly(kind):
    with pytest.warns(UserWarning, match="torch.save writes that"):
        expected = odd_state.train(kind, seed=0)
    assert odd_state.train(kind, seed=1) == expected
    export("safetensors", Path("saves"), Path("weights"))
    assert len(load_file("weights/model.safetensors")) == 4
    with pytest.raises(CheckpointError, match=r"torch\.save wrote"):
        export("deepspeed", Path("saves"), Path("universal"))


@pytest.mark.ranks
def test_also_on_several_ranks_and_under_deepspeed():
    for folder, layout in enumerate(("ddp", "fsdp2")):
        expected = ranks.call(odd_state.train, "own state_dict", 0, layout, str(folder), ranks=2)
        again = ranks.call(odd_state.train, "own state_dict", 1, layout, str(folder), ranks=2)
        assert again == expected
    assert odd_state.train("own state_dict", 1, folder="0") == pytest.approx(expected[0])
    with pytest.raises(CheckpointError, match="sharded over 2 rank"):
        odd_state.train("own state_dict", 1, folder="1")
    for expected, again, files in ranks.call(odd_state.under_deepspeed, ranks=2)[0]:
        assert again == expected
        assert any(name.endswith("optim_states.pt") for name in files)


def test_a_quantised_weight_comes_back():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 1))
        quantize_(model[0].requires_grad_(False), Int8WeightOnlyConfig())
        return model, Saver(model, torch.optim.AdamW(model[1].parameters()))

    (first, saver), (second, loader) = build(0), build(1)
    saver.save("saves", 1)
    saver.wait()
    loader.load("saves")
    assert torch.equal(second(torch.ones(1, 32)), first(torch.ones(1, 32)))


def test_odd_values_are_saved_and_load_once_they_are_allowed():
    model = nn.Linear(2, 2)
    saver = Saver(model, torch.optim.AdamW(model.parameters()))
    saver.save("saves", 0)
    extra = {"dtype": torch.bfloat16, "arguments": argparse.Namespace(lr=1)}
    with pytest.warns(UserWarning, match="argparse.Namespace"):
        saver.save("saves", 1, **extra)
    model.weight.data.fill_(7)
    with pytest.raises(CheckpointError, match=r"argparse\.Namespace.*add_safe_globals"):
        saver.load("saves")
    assert (model.weight == 7).all()
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert saver.load("saves") == {"step": 1, **extra}
    with pytest.raises(CheckpointError, match="cannot save 'function'"):
        saver.save("saves", 2, function=lambda: 0)
    manifests = sorted(Path("saves").glob("*/manifest.json"))
    assert [json.loads(file.read_text())["format_version"] for file in manifests] == [2, 3]


def test_the_third_format_loads():
    model = nn.Linear(3, 2)
    optimizer = torch.optim.Adafactor(model.parameters())
    loaded = Saver(model, optimizer).load(Path(__file__).with_name("format-3"))
    assert loaded == {"step": 5, "dtype": torch.bfloat16}
    assert (model.weight == 5).all()
    assert optimizer.state[model.weight]["row_var"].tolist() == [[1], [1]]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("stage", "dtype"), [(0, "bfloat16"), (1, "float32"), (2, "bfloat16"), (3, "bfloat16")]
)
def test_weights_that_were_swapped_in_load_as_deepspeeds_do(stage, dtype):
    for theirs, ours, tags in ranks.call(odd_state.with_swapped_weights, stage, dtype, ranks=2):
        assert ours == theirs
        assert (ours == [7] * 3) == (stage < 3)
        assert tags == (["trained"] if stage < 3 else ["swapped", "trained"])


@pytest.mark.ranks
def test_a_parameter_outside_the_model_is_saved_and_not_exported():
    expected = ranks.call(odd_state.with_a_temperature, True, ranks=2)
    assert expected[0] != expected[1]
    assert ranks.call(odd_state.with_a_temperature, False, ranks=2) == expected
    assert ranks.call(odd_state.with_a_temperature, False) == expected[:1]
    export("safetensors", Path("saves"), Path("weights"))
    assert load_file("weights/model.safetensors").keys() == {"weight", "bias"}


Point = collections.namedtuple("Point", "x")


def test_client_state_keeps_its_types_or_says_so():
    model = nn.Linear(2, 2)
    saver = Saver(model, torch.optim.AdamW(model.parameters()))
    extra = {
        "counts": collections.defaultdict(list, a=[torch.Size([1])]),
        "ordered": collections.OrderedDict(b=nn.Parameter(torch.ones(1)), a=1j),
        "state": model.state_dict(),
        "parameter": model.bias,
        "views": [torch.tensor([1j]).conj(), torch.tensor([1j]).conj().imag],
    }
    with warnings.catch_warnings(action="error"):
        saver.save("saves", **extra)
    assert repr(saver.load("saves")) == repr(extra)
    with pytest.warns(UserWarning, match="'point' holds a subclass"):
        saver.save("saves", point=Point(1))
    assert saver.load("saves") == {"point": (1,)}
    with torch.serialization.safe_globals([Point]):
        saver.save("saves", point=Point(1))
        assert saver.load("saves")["point"].x == 1
