"""The kernels that only a GPU has, in bf16, against their definitions in fp32."""

import copy
from importlib.util import find_spec

import pytest
import torch

from shardbench import tuned
from shardbench.training.internals import private_compiler
from shardbench.training.tuning.kernels import attention, choice, chunks, linear_attention
from shardbench.training.tuning.model import Parts, tune_blocks
from support.layers import (
    dense_attention,
    distance,
    model_with,
    records_of,
    whole_rows,
    with_gradients,
)
from support.padded import batch, gradients, twins

pytestmark = [
    pytest.mark.needs("gpu"),
    pytest.mark.filterwarnings("ignore::shardbench.tuned.TuningWarning"),
]
LENGTHS = (300, 1, 77, 134)


@pytest.fixture(autouse=True)
def rankings(monkeypatch, tmp_path):
    """Each that was made, which a failure prints."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(attention, "_choices", {})
    made, rank = [], choice.rank

    def noted(problem, names):
        made.append(rank(problem, names))
        print(problem.key, made[-1])
        return made[-1]

    monkeypatch.setattr(choice, "rank", noted)
    return made


def assert_near(found, expected):
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True)]
    assert all(error < 0.03 for error in errors), errors


def assert_attends(records, shape, softcap=0.0, has_sinks=False):
    rows, length, width = shape
    torch.manual_seed(0)
    inputs = [torch.randn(rows, heads, length, width) for heads in (4, 2, 2)]
    inputs = [own.cuda().bfloat16() for own in (*inputs, *[torch.randn(4) + 3] * has_sinks)]
    options = records, width**-0.5, softcap
    found = with_gradients(lambda *own: attention.attend(*own[:3], *options, *own[3:]), inputs)
    exact = [own.float() for own in inputs]
    assert_near(found, with_gradients(lambda *o: dense_attention(*o[:3], *options, *o[3:]), exact))


@pytest.mark.parametrize("is_flat", [True, False], ids=["flat", "rows"])
@pytest.mark.parametrize(
    ("width", "window", "has_sinks"),
    [(128, 0, False), (64, 0, True), (64, 128, True), (256, 50, False)],
)
def test_ready_kernels_pass_their_check(is_flat, width, window, has_sinks, rankings):
    records = records_of(LENGTHS, window, "cuda") if is_flat else attention.Records(window=window)
    assert_attends(records, (1 if is_flat else 2, 512, width), has_sinks=has_sinks)
    assert_attends(records, (1, 512, width), has_sinks=has_sinks)
    (ranking,) = rankings
    assert ("flash" in ranking.names, ranking.rejected) == (True, {})


def test_flex_caps_the_scores_of_any_batch_with_one_compilation(rankings, monkeypatch):
    monkeypatch.setattr(
        attention, "_choose", lambda call, _, choose=attention._choose: choose(call, True)
    )
    assert_attends(records_of(LENGTHS, 100, "cuda"), (1, 512, 64), softcap=2.0)
    compiled = private_compiler.compilations()
    assert_attends(records_of((5, 1200), 100, "cuda"), (1, 1205, 64), softcap=2.0)
    assert rankings == [(["flex", "sdpa"], {})]
    assert private_compiler.compilations() == compiled


@pytest.mark.parametrize("name", ["the compiled scan", "flash-linear-attention"])
def test_linear_attention_gives_the_reference(name):
    if name == "flash-linear-attention" and not find_spec("fla"):
        pytest.skip("it needs the extra `recurrent`")
    shapes = tuple(torch.Size([4, width]) for width in (128, 128, 128, 1, 1))
    need = linear_attention._Need(torch.device("cuda"), torch.bfloat16, shapes, True)
    _, *inputs = linear_attention._example(need)
    bounds = records_of((*LENGTHS, 512), device="cuda").bounds
    exact = [own.float() for own in inputs]
    expected = with_gradients(lambda *own: chunks.reference(bounds, *own), exact)
    try:
        found = with_gradients(lambda *own: linear_attention._KERNELS[name](bounds, *own), inputs)
    except RuntimeError as error:
        if "Hopper" not in str(error):
            raise
        pytest.skip(str(error))
    assert_near(found, expected)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize("is_padded", [False, True], ids=["rows", "flat"])
def test_compiled_blocks_in_bf16_are_as_close_to_fp32_as_stock(family, is_padded, rankings):
    exact = model_with(family, initializer_range=0.02)
    arguments = batch((200, 31, 90)) if is_padded else whole_rows(2, 256)
    expected = {name: own.clone() for name, own in gradients(exact, arguments).items()}
    stock, ours = twins(exact.bfloat16(), compile=True)
    gradients(ours, arguments)
    errors = [distance(gradients(own, arguments), expected, each=False) for own in (stock, ours)]
    print(errors, reasons := tuned.not_tuned(ours))
    assert errors[1] < 2 * errors[0] < 0.2
    assert not reasons.keys() & {"attention", "blocks", "padding"}
    assert all(own.rejected.keys() <= {"flash-linear-attention"} for own in rankings)


def test_kernels_are_chosen_and_replayed_inside_cuda_graphs(rankings):
    stock = model_with("gemma3_text", head_dim=64).bfloat16()
    ours = copy.deepcopy(stock)
    tune_blocks(ours, list(ours.model.layers), Parts(compile=True, cuda_graphs=True))
    for step in range(4):  # a warm-up, a recording, and replays
        ids = whole_rows(2, 128)["input_ids"].roll(step)
        found, expected = (gradients(m, {"input_ids": ids, "labels": ids}) for m in (ours, stock))
        assert distance(found, expected, each=False) < 0.05, step
    assert not tuned.not_tuned(ours)
    assert [sorted(own.names) for own in rankings] == [["flash"], ["cudnn", "flash"]]
