"""The fused head against whole logits, and the logits that a program reads after all."""

import copy

import pytest
import torch
import torch.nn.functional as F

from shardbench import tuned
from shardbench.training import unit_sizes
from shardbench.training.internals import private_torch
from shardbench.training.tuning import head
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.softmax import SoftmaxKernels, Squash
from support.padded import DEVICE, assert_same, batch, gradients, model_of, twins
from support.padded import small_tiles as small_tiles

pytestmark = pytest.mark.filterwarnings("ignore::shardbench.tuned.TuningWarning")
BATCH = batch((40, 33, 40))
NAMES = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(unit_sizes, "MOST_LOGITS", 256 * 24)


def whole(hidden, weight, bias, targets, squash):
    logits = squash.of(F.linear(hidden, weight, bias))
    log_probs = logits.log_softmax(-1)
    return {
        "log_probs": log_probs.gather(1, targets[:, None])[:, 0],
        "entropy": -(log_probs.exp() * log_probs).sum(-1),
        "log_sum_sq_probs": (2 * log_probs).logsumexp(-1),
        "mean_logits": logits.mean(-1),
        "is_top1": logits.argmax(-1) == targets,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("squash", [Squash(), Squash(0.5), Squash(0.3, cap=2.0)], ids=str)
@pytest.mark.parametrize("tokens", [0, 1, 30, 100])
def test_the_scores_and_their_gradients_are_those_of_whole_logits(tokens, squash, dtype):
    torch.manual_seed(0)
    operands = [
        torch.randn(size, device=DEVICE).to(dtype) for size in ((tokens, 8), (256, 8), (256,))
    ]
    targets, factors = torch.arange(tokens, device=DEVICE), torch.rand(tokens, device=DEVICE)
    kernels = SoftmaxKernels(DEVICE == "cuda", Fallbacks())
    results = []
    for function in (whole, lambda *given: head.scores(*given, kernels, NAMES)):
        leaves = [operand.clone().requires_grad_() for operand in operands]
        scores = function(*leaves, targets, squash)
        loss = (factors * scores["log_probs"] + scores["entropy"]).sum()
        for keeps_graph in (True, False):
            loss.backward(retain_graph=keeps_graph)
        results.append([scores, [leaf.grad for leaf in leaves]])
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-4, atol=1e-4)
    for found, expected in zip(results[1][1], results[0][1], strict=True):
        assert (found - expected).norm() <= (
            1e-5 if dtype == torch.float32 else 1e-2
        ) * expected.norm()


class Largest(private_torch.TorchDispatchMode):
    """The most logits that any matmul makes."""

    logits = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
            and result.shape[1] == 256
        ):
            self.logits = max(self.logits, result.numel())
        return result


@pytest.mark.parametrize(
    ("family", "lora", "changes"),
    [
        ("qwen3", None, {}),
        ("granite", None, {}),
        ("gemma2", None, {"attn_implementation": "eager"}),
        ("phi", None, {"intermediate_size": 48}),  # a bias
        ("cohere", None, {"intermediate_size": 48}),
        ("llama", {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 12}, {}),
        ("llama", {"modules_to_save": ["lm_head"]}, {}),
    ],
)
def test_a_model_never_holds_all_its_logits(family, lora, changes):
    pair = twins(model_of(family, lora, **changes))
    assert_same(pair, [BATCH, BATCH | {"num_items_in_batch": 7}])
    with Largest() as largest:
        gradients(pair[1], BATCH)
    assert 0 < largest.logits <= 256 * 32
    assert tuned.not_tuned(pair[1]).keys() <= {"padding"}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, logits):
        return 2 * logits

    @staticmethod
    def backward(_ctx, gradient):
        return 2 * gradient


def written_to(output):
    output.logits[..., 0] = 0
    return output.logits * 3


@pytest.mark.parametrize(
    "read",
    [
        lambda output: output.logits,
        lambda output: output[1].float()[:, :-1] / 2,
        lambda output: torch.cat([output.logits, output.logits.tanh()]),
        lambda output: Doubled.apply(output.logits),
        lambda output: (
            output.logits * torch.tensor(output.logits.detach().cpu().numpy(), device=DEVICE)
        ),
        lambda output: output.logits + copy.deepcopy(output.logits.detach()),
        written_to,
        lambda output: torch.compile(lambda x: x.logsumexp(-1), backend="aot_eager")(output.logits),
        lambda output: output.logits + torch.nn.Parameter(output.logits.detach()),
    ],
)
def test_a_loss_on_the_logits_gets_their_values_and_gradients(read):
    def loss_of(model, arguments):
        output = model(**arguments)
        return output.loss + read(output).square().mean()

    stock = model_of("gemma2", attn_implementation="eager")
    assert_same(twins(stock), [BATCH] * 4, loss_of)


def test_logits_that_are_read_after_the_update_are_those_of_their_pass():
    found = []
    for model in twins(model_of("granite"), unpad=False):
        output = model(**BATCH)
        output.loss.backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        found.append(output.logits.tolist())
    torch.testing.assert_close(*map(torch.tensor, found), rtol=1e-5, atol=1e-5)


def test_a_second_derivative_and_autocast_go_through_the_head():
    def penalty(model, arguments):
        (gradient,) = torch.autograd.grad(
            model(**arguments).loss, model.lm_head.weight, create_graph=True
        )
        return gradient.square().sum()

    stock, ours = pair = twins(model_of())
    assert_same(pair, [BATCH] * 2, penalty)
    with torch.autocast(DEVICE, torch.bfloat16):
        expected, found = stock(**BATCH), ours(**BATCH)
    assert found.logits.dtype == expected.logits.dtype
    torch.testing.assert_close(found.loss, expected.loss, rtol=1e-3, atol=0)


def test_what_the_fused_head_cannot_give_is_an_error():
    _, ours = twins(model_of())
    with pytest.raises(tuned.TuningError, match="fuse_head=False"):
        ours(**BATCH).logits.retain_grad()
    with pytest.raises(IndexError, match="outside the vocabulary"):
        ours(**BATCH | {"labels": BATCH["input_ids"] + 100})
