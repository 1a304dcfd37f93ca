"""The lean loss against transformers' own, in its value and its derivatives."""

import pytest
import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.loss import ChunkedLoss

VOCAB = 11
LEAN = ChunkedLoss(compiled=False, fallbacks=Fallbacks()).for_causal_lm
LOGITS = torch.randn(2, 6, VOCAB, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(12).view(2, 6) % (VOCAB - 1)
CASES = {
    "plain": (LOGITS, LABELS, {}),
    "bf16": (LOGITS.bfloat16(), LABELS, {}),
    "a count": (LOGITS, LABELS, {"num_items_in_batch": 7}),
    "a count in a tensor": (LOGITS, LABELS, {"num_items_in_batch": torch.tensor(7)}),
    "shifted labels": (LOGITS, None, {"shift_labels": LABELS}),
    "another ignore_index": (LOGITS, LABELS, {"ignore_index": 3}),
    "all ignored": (LOGITS, torch.full_like(LABELS, -100), {}),
    "a banned token": (LOGITS.index_fill(2, torch.tensor(VOCAB - 1), -torch.inf), LABELS, {}),
}


def derivatives(loss_function, logits, labels, options, order):
    logits = logits.clone().requires_grad_()
    loss = loss_function(logits, labels, VOCAB, **options)
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=order == 2)
    if order == 2:
        (gradient,) = torch.autograd.grad(gradient.float().square().sum(), logits)
    return loss, gradient


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_the_loss_and_its_derivatives(name, order):
    found, expected = (derivatives(loss, *CASES[name], order) for loss in (LEAN, ForCausalLMLoss))
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        (LOGITS[:, -2:], LABELS),
        (LOGITS, LABELS[:1, :1]),
        (LOGITS, LABELS + VOCAB),
        (LOGITS, -LABELS),
    ],
    ids=["too few logits", "one label", "too large", "negative"],
)
def test_labels_that_do_not_fit_are_an_error(logits, labels):
    with pytest.raises((ValueError, RuntimeError), match=r"rows of logits|out of bounds"):
        LEAN(logits, labels, VOCAB)
