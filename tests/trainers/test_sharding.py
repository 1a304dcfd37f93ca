"""Our Trainer under Trainer's own FSDP2, beside the stock Trainer."""

import pytest

from support import ranks
from support import sharded_trainer as scripts

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here")]

# Each with its number of ranks.
IN_FP32 = {
    scripts.defaults: 2,
    scripts.a_hook_on_every_optimizer: 1,
    scripts.merging: 2,
    scripts.unclipped_and_kept_gathered: 1,
    scripts.another_optimizer: 1,
    scripts.offload: 1,
    scripts.weights_only_on_rank_0: 2,
    scripts.accelerates_mesh: 2,
    scripts.lora_with_transformers_checkpointing: 1,
    scripts.finer_wrapping: 1,
    scripts.ignored_modules: 1,
    scripts.evaluating_generating_and_training_again: 1,
    scripts.evaluating_before_training: 1,
    scripts.the_best_model_is_saved: 2,
    scripts.resuming_from_full_state: 2,
    scripts.resuming_from_sharded_state: 2,
    scripts.resuming_lora_from_full_state: 1,
    scripts.resuming_lora_from_sharded_state: 1,
}
IN_16_BITS = {
    scripts.mixed_precision_upcasts: 1,
    scripts.pure_bf16: 1,
    scripts.lora_on_a_bf16_base: 1,
    scripts.reduced_in_fp32: 2,
    scripts.fp16_with_an_overflow: 2,
}


@pytest.mark.parametrize(("script", "count"), IN_FP32.items())
def test_it_trains_as_the_stock_trainer_does(script, count):
    ranks.call(scripts.compare, script, 1e-5, ranks=count, seconds=120)


@pytest.mark.parametrize(("script", "count"), IN_16_BITS.items())
def test_it_keeps_the_precision_that_was_chosen(script, count):
    """The comparison covers every weight's dtype."""
    ranks.call(scripts.compare, script, 2e-2, ranks=count, seconds=120)
