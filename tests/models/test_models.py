import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardbench.data.sampling import predictions_per_sample
from shardbench.runs.catalog import AllSettings
from shardbench.settings.shapes import Shape
from shardbench.specs import costs
from shardbench.training.tuning import loss, softmax
from shardbench.training.tuning.fallbacks import Fallbacks
from support import plain

SHAPE = Shape(layers=2, hidden=32, heads=4, vocab=300, positions=16)
BATCH = torch.randint(300, (3, 17), generator=torch.Generator().manual_seed(0))
LABELS = BATCH.where(BATCH % 5 > 0, -100).flatten()


def torchs_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"tied": False, "mlp": 48},
        {"arch": "gptj", "tied": False},
        {"arch": "llama", "kv_heads": 2, "mlp": 48},
        {"arch": "bert", "task": "mlm"},
        {"arch": "gptj", "tied": False, "task": "qqp"},
    ],
    ids=str,
)
def test_the_formulas_count_the_real_model(change):
    task = change.get("task", "lm")
    shape = SHAPE.model_copy(update={key: v for key, v in change.items() if key != "task"})
    model = plain.model(AllSettings(model=shape, task=task))
    chosen = torch.ones(3, predictions_per_sample(task, 16), dtype=torch.int64)
    assert sum(p.numel() for p in model.parameters()) == costs.parameters(shape, task)
    assert max(p.numel() for p in model.parameters()) == costs.largest_parameter(shape)
    math_kernel = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math_kernel, FlopCounterMode(display=False) as counter:
        model(BATCH[:, :-1], *([BATCH[:, 1:]] if task == "lm" else [chosen, chosen])).backward()
    assert counter.get_total_flops() == costs.flops_per_token(shape, 16, task) * 3 * 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("in_place", [False, True])
def test_the_chunked_loss_is_the_plain_loss(monkeypatch, in_place, dtype):
    monkeypatch.setattr(softmax, "CHUNK_ELEMENTS", 300 * 7)
    results = []
    for function in (torchs_loss, loss.ChunkedLoss(False, Fallbacks(), in_place).per_token):
        source = torch.randn(
            3, 17, 300, generator=torch.Generator().manual_seed(1)
        ).requires_grad_()
        value = function((source * 5).to(dtype).flatten(0, 1), LABELS).mean()
        (value * 128).backward()
        results.append((value, source.grad))
    torch.testing.assert_close(*results, rtol=1e-5 if dtype == torch.float32 else 1e-2, atol=1e-5)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_compiled_loss_takes_chunks_when_it_is_made_to_run_as_python(monkeypatch, in_place):
    logits = torch.randn(3, 17, 300).bfloat16().requires_grad_()
    monkeypatch.setattr(softmax, "CHUNK_ELEMENTS", 300 * 7)
    with (
        torch.compiler.set_stance("force_eager"),
        torch.profiler.profile(record_shapes=True) as seen,
    ):
        chunked = loss.ChunkedLoss(True, Fallbacks(), in_place)
        chunked.per_token(logits.clone().flatten(0, 1), LABELS).sum().backward()
    for name in ("aten::amax", "aten::exp"):
        assert {event.input_shapes[0][0] for event in seen.events() if event.name == name} == {7, 2}


def test_the_seed_decides_the_weights():
    first, again, other = (
        plain.model(AllSettings(seed=seed)).head.logits.weight for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
