"""Our Trainer loses nothing, and resumes nothing wrong, where the stock Trainer may."""

import pytest
import transformers

from shardbench.trainer import Trainer
from support import optimizer_programs, own_trainer, ranks, trainer_mishaps
from support.optimizer_programs import Program

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.ranks]


@pytest.mark.parametrize(
    ("kind", "stage"), [(Trainer, None), (transformers.Trainer, None), (Trainer, 2)]
)
def test_a_resume_into_another_model_is_refused_before_anything_changes(kind, stage):
    ranks.call(trainer_mishaps.resume_into_other_models, kind, stage)


def test_an_adapter_is_refused_on_another_base_under_either_writer():
    ranks.call(trainer_mishaps.resume_onto_another_base)


def test_experts_are_resumed_where_trainer_writes_the_checkpoint():
    ranks.call(trainer_mishaps.resume_experts_without_the_direct_writer)


@pytest.mark.parametrize("lora", [False, True])
def test_a_resume_trains_from_weights_that_were_edited_in_their_file(lora):
    ((theirs, ours),) = ranks.call(own_trainer.resume_from_edited_files, lora)
    assert ours == theirs


def test_a_step_that_is_saved_again_is_whole_at_every_moment():
    ranks.call(trainer_mishaps.save_a_step_again)


def test_a_callback_that_copies_the_folder_finds_it_whole():
    ranks.call(trainer_mishaps.copy_in_on_save)


def test_a_model_is_saved_whole_or_every_rank_hears_why_not():
    ranks.call(trainer_mishaps.save_models, ranks=2)


def test_nodes_are_all_durable_before_a_deletion_and_resume_from_one_step():
    ranks.call(trainer_mishaps.on_both_kinds_of_nodes, ranks=2)


@pytest.mark.parametrize("stage", [None, 2])
def test_training_again_leaves_no_writer_behind(stage):
    ranks.call(trainer_mishaps.train_again, stage)


@pytest.mark.parametrize(
    ("program", "writer"),
    [
        (Program("schedule_free_adamw", eval_steps=2), "direct"),
        (Program("adamw_torch", bf16=True, lora=True, swaps_weights=True), "direct"),
        (Program("adamw_8bit", bf16=True), "stock"),
        (Program("paged_adamw_8bit", stage=2), "stock"),
        (Program("schedule_free_adamw", bf16=True, stage=2, eval_steps=2), "stock"),
        (Program("adagrad", stage=2), "direct"),  # which ZeRO replaces by another
    ],
    ids=lambda value: getattr(value, "optim", None),
)
def test_a_resumed_run_ends_with_the_stock_trainers_weights(program, writer):
    ((verdict, used),) = ranks.call(optimizer_programs.compare, program)
    assert (verdict in ("as stock", "as the stock writer"), used) == (True, writer)
