"""Our Trainer under Trainer's own FSDP2, beside the stock Trainer."""

import pytest

from support import ranks
from support import sharded_trainer as scripts

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here")]

IN_FP32 = [
    scripts.defaults,
    scripts.unclipped_and_kept_gathered,
    scripts.another_optimizer,
    scripts.offload,
    scripts.weights_only_on_rank_0,
    scripts.accelerates_mesh,
    scripts.lora_with_transformers_checkpointing,
    scripts.finer_wrapping,
    scripts.evaluating_generating_and_training_again,
    scripts.the_best_model_is_saved,
    scripts.resuming_from_full_state,
    scripts.resuming_from_sharded_state,
]
IN_16_BITS = [
    scripts.mixed_precision_upcasts,
    scripts.pure_bf16,
    scripts.reduced_in_fp32,
    scripts.fp16_with_an_overflow,
]


@pytest.mark.parametrize("script", IN_FP32)
def test_it_trains_as_the_stock_trainer_does(script):
    ranks.call(scripts.compare, script, 1e-5, ranks=2, seconds=120)


@pytest.mark.parametrize("script", IN_16_BITS)
def test_it_keeps_the_precision_that_was_chosen(script):
    """The comparison covers every weight's dtype."""
    ranks.call(scripts.compare, script, 2e-2, ranks=2, seconds=120)


def test_one_rank_runs_a_steps_micro_batches_as_one_pass():
    ranks.call(scripts.compare, scripts.merging, 1e-5)
