"""The libraries on versions that they do not know, some of which behave otherwise."""

import contextlib
import copy
import itertools
import random
import warnings
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
import transformers.trainer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3
from transformers.loss import loss_utils

from shardbench import tuned
from shardbench.direct import CheckpointError, Saver, attach
from shardbench.trainer import Trainer
from shardbench.training.checkpointing import restoring
from support import habits, own_loop
from support.habits import habit
from support.own_loop import Case

_numbers = itertools.count()
SMALL = {"num_hidden_layers": 2}


@contextlib.contextmanager
def untested(package, *changes):
    """Yields the warnings. Each change is the arguments of `mock.patch.object`."""
    with contextlib.ExitStack() as stack:
        version = f"99.{next(_numbers)}.0"  # a verdict is kept for its version
        for change in ((package, "__version__", version), *changes):
            stack.enter_context(mock.patch.object(*change))
        yield stack.enter_context(warnings.catch_warnings(record=True, action="always"))


def said(caught):
    return [str(warning.message) for warning in caught if "untested" in str(warning.message)]


def not_tuned_after_training(library, **case):
    """The losses and the saved weights must be plain PyTorch's, tuned or not."""
    found = own_loop.compare(Case(library, model=SMALL, **case))
    assert found["losses"] == pytest.approx(found["expected"], abs=1e-5)
    assert found.get("weight_error", 0) < 1e-5
    return found["not_tuned"]


@habit
def a_version_that_behaves_is_tuned():
    on_host = {"offload_optimizer": {"device": "cpu"}}
    with untested(torch), untested(transformers), untested(deepspeed) as caught:
        assert not_tuned_after_training("fsdp2") == {}
        assert not_tuned_after_training("zero3", zero=on_host) == {}
        assert not_tuned_after_training("zero3", options={"compile": True}) == {}
    assert not said(caught)


@habit
def the_programs_autocast_does_not_fail_the_check():
    model = torch.nn.Linear(2, 2)
    with untested(torch) as caught, torch.autocast("cpu", torch.bfloat16):
        Saver(model, torch.optim.AdamW(model.parameters())).close()
    assert not said(caught)


@habit
def the_check_leaves_no_trace():
    def observe():
        return torch.get_rng_state().tolist(), random.getstate(), torch.nn.functional.linear

    with untested(deepspeed):
        config = own_loop.ds_config(Case("zero3", zero={"memory_efficient_linear": False}))
        with deepspeed.zero.Init(config_dict_or_path=config, mem_efficient_linear=False):
            model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2)))
            before = observe(), deepspeed.zero.Init.param_id
            tuned.initialize(model=model, optimizer=habits.adamw(model), config=config)
            assert (observe(), deepspeed.zero.Init.param_id) == before
            assert hasattr(torch.nn.Linear(2, 2).weight, "ds_id")
        assert tuned.not_tuned(model) == {}


def _with_a_warning_on_rank_0(caught, reasons, cause):
    assert list(reasons) == ["all"]
    assert cause in reasons["all"]
    assert said(caught) == ([] if dist.get_rank() else [f"not tuned: all: {reasons['all']}"])


@habit
def a_deepspeed_that_keeps_other_books_runs_stock():
    """Every name is still there. But it zeroes the gradients that it has not reduced itself."""
    fill, reduce = Stage3._fill_missing_grad_partitions, Stage3.partition_grads

    def reduce_and_note(zero, *arguments):
        zero.has_reduced = True
        return reduce(zero, *arguments)

    def fill_otherwise(zero):
        if not hasattr(zero, "has_reduced"):
            zero._offload_boundary_param_ids.clear()
        fill(zero)

    changes = [(Stage3, "partition_grads", reduce_and_note)]
    changes += [(Stage3, "_fill_missing_grad_partitions", fill_otherwise)]
    with untested(deepspeed, *changes) as caught:
        reasons = not_tuned_after_training("zero3")
    _with_a_warning_on_rank_0(caught, reasons, "wrong after training")


@habit
def a_torch_that_packs_otherwise_runs_its_own_fsdp2():
    pack = torch._chunk_cat

    def pack_otherwise(tensors, dim, num_chunks, out):
        pack(tensors, dim=dim, num_chunks=num_chunks, out=out)
        if len(tensors[-1]) == 2 and tensors[-1].eq(1).all():  # only our call has such marks
            out.copy_(out.flip(0))

    with untested(torch, (torch, "_chunk_cat", pack_otherwise)) as caught:
        reasons = not_tuned_after_training("fsdp2", uses="groups evaluation")
        _with_a_warning_on_rank_0(caught, reasons, "torch 99")
        model = habits.pretrained(**SMALL).bfloat16()
        model, optimizer = tuned.fully_shard(model, habits.adamw(model))
        assert model(**habits.BATCH).logits.dtype == torch.bfloat16
        assert {weight.dtype for weight in optimizer.state_dict()["weights"].values()} == {
            torch.float32
        }


@habit
def a_torch_that_breaks_the_stock_path_too_is_refused():
    model = habits.pretrained(**SMALL)
    before = copy.deepcopy(model.state_dict())
    with (
        untested(torch, (torch.distributed.tensor.DTensor, "full_tensor", lambda _: torch.ones(1))),
        pytest.raises(tuned.TuningError, match="stock path too"),
    ):
        tuned.fully_shard(model, habits.adamw(model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@habit
def a_transformers_with_another_loss_keeps_it():
    loss = loss_utils.fixed_cross_entropy
    change = loss_utils, "fixed_cross_entropy", lambda *given, **named: 2 * loss(*given, **named)
    with untested(transformers, change) as caught:
        reasons = not_tuned_after_training("fsdp2")
    _with_a_warning_on_rank_0(caught, reasons, "transformers 99")


@habit
def all_ranks_fall_back_if_one_has_another_version():
    with mock.patch.object(
        deepspeed, "__version__", "99" if dist.get_rank() else deepspeed.__version__
    ):
        assert "only some of the ranks" in not_tuned_after_training("zero3")["all"]


def _engine(stage, dtype=torch.float32):
    case = Case("zero3", model=SMALL, zero={"stage": stage}, dtype=dtype)
    engine, *steps = own_loop.start_zero3(case, deepspeed.initialize)
    return engine, lambda: own_loop.train(case, engine, *steps, steps=range(2))


@habit
def attach_passes_its_check_at_every_stage():
    with untested(deepspeed) as caught:
        for stage, dtype in ((0, torch.float32), (0, torch.bfloat16), (2, torch.bfloat16)):
            attach(_engine(stage, dtype)[0]).close()
    assert not said(caught)


@habit
def a_deepspeed_that_loads_otherwise_keeps_its_own_writer():
    engine, _ = _engine(2)
    with untested(deepspeed):
        saver = attach(engine)
    engine.save_checkpoint("ours")
    saver.close()
    change = type(engine.optimizer), "update_lp_params", lambda _: None
    (engine, train), (other, train_other) = _engine(2), _engine(2)
    with untested(deepspeed, change) as caught:
        saver, _ = attach(engine), attach(other)
    assert "wrong after a resume" in said(caught)[0]
    train()
    engine.save_checkpoint("theirs")
    saver.wait()
    assert not list(Path("theirs").glob("*.direct"))
    with pytest.raises(CheckpointError, match="only the direct writer can load ours"):
        other.load_checkpoint("ours")
    other.load_checkpoint("theirs")
    assert train_other() == train()


@habit
def a_torch_that_counts_steps_otherwise_saves_the_optimizer_itself():
    def start(seed):
        model = habits.pretrained(seed=seed, **SMALL)
        optimizer = habits.adamw(model)
        return Saver(model, optimizer), lambda: habits.usual_loop(model, optimizer)

    with untested(torch) as caught:
        saver, train = start(0)
        train()
        saver.save("pieces")
        saver.close()
    assert not said(caught)
    # As if the count that we restore no longer meant what it did.
    with untested(torch, (restoring, "scalar", lambda *_: torch.tensor(0.0))) as caught:
        (saver, train), (loader, resume) = start(0), start(1)
        train()
        saver.save("pickled")
        expected = train()
        saver.wait()
        with pytest.raises(CheckpointError, match="in pieces, and a self-check failed"):
            loader.load("pieces")
        loader.load("pickled")
        assert resume() == expected
    assert "torch.save writes that" in said(caught)[0]


def _files_of_a_trainer(folder, resume=None):
    data = [{"input_ids": tokens, "labels": tokens} for tokens in habits.TOKENS.repeat(4, 1)]
    options = {"max_steps": 2, "save_steps": 2, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, report_to="none", **options)
    trainer = Trainer(habits.pretrained(**SMALL), arguments, train_dataset=data)
    trainer.train(resume)
    assert trainer.accelerator.num_processes == 2
    return {path.suffix for path in Path(folder, "checkpoint-2").iterdir()}


@habit
def a_trainer_that_deletes_checkpoints_elsewhere_runs_stock():
    with untested(transformers) as caught:
        assert ".direct" in _files_of_a_trainer("behaves")
    assert not said(caught)
    save, rotate = transformers.Trainer._save_checkpoint, transformers.trainer.rotate_checkpoints

    def save_and_rotate(trainer, model, trial):
        save(trainer, model, trial)
        rotate(trainer.args.output_dir, trainer.args.save_total_limit)

    with untested(
        transformers, (transformers.Trainer, "_save_checkpoint", save_and_rotate)
    ) as caught:
        assert ".direct" not in _files_of_a_trainer("differs")
        with pytest.raises(CheckpointError, match="only the direct writer can load"):
            _files_of_a_trainer("behaves", resume=True)
    assert "written by Trainer itself" in said(caught)[0]
