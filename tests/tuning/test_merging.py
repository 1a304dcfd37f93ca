"""Under Trainer on one device, a step's micro-batches share one pass and train as they did."""

import copy
import functools

import pytest
import torch
import transformers

from shardbench import tuned
from shardbench.trainer import Trainer
from shardbench.training.tuning.padding import FlatRow
from support.padded import DEVICE, batch, model_of
from support.padded import small_tiles as small_tiles

pytestmark = pytest.mark.filterwarnings("ignore::shardbench.tuned.TuningWarning")
DATA = [{"seed": seed} for seed in range(22)]  # so the last step has fewer micro-batches


def collate(samples, odd=None):
    seed = samples[0]["seed"]
    arguments = batch([5 + sample["seed"] * 7 % 23 for sample in samples], seed=seed)
    if odd and (seed == 8 or odd is tag_everything):
        odd(arguments)
    return {name: tensor.cpu() for name, tensor in arguments.items()}


def train(kind, model, folder, odd=None, tuning=True, saves=False, resume=None, **others):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "optim": "sgd"}
    options |= {
        "logging_steps": 1,
        "num_train_epochs": 1,
        "learning_rate": 0.02,
        "save_strategy": "no",
    }
    options |= {"remove_unused_columns": False, "report_to": "none", "disable_tqdm": True}
    options |= {"save_strategy": "steps", "save_steps": 2} if saves else {}
    arguments = transformers.TrainingArguments(folder, **options)
    trainer = kind(
        copy.deepcopy(model), arguments, functools.partial(collate, odd=odd), DATA, **others
    )
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(DATA)
    trainer.tuning = tuning
    trainer.train(resume)
    logs = [
        [log[key] for key in ("loss", "grad_norm", "epoch")]
        for log in trainer.state.log_history[:-1]
    ]
    return trainer, [torch.tensor(logs), trainer.state.total_flos, trainer.model.state_dict()]


@pytest.fixture
def rows(monkeypatch):
    """How many micro-batches each flat row has had, the trial's first."""
    counts, make = [], FlatRow.__init__

    def counting(row, batches, *others):
        counts.append(len(batches))
        make(row, batches, *others)

    monkeypatch.setattr(FlatRow, "__init__", counting)
    return counts


def make_a_hole(arguments):
    arguments["attention_mask"][0, 1] = 0


def tag_everything(arguments):
    arguments["labels"] = arguments["input_ids"] % 2


def take_the_labels(arguments):
    arguments["labels"].fill_(-100)


@pytest.mark.parametrize(
    ("lora", "odd", "expected"),
    [
        (None, None, [3, 3, 3, 2]),
        ({}, take_the_labels, [3, 3, 3, 2]),
        (None, make_a_hole, [3, 1, 1, 3, 2]),
        ({"lora_dropout": 0.2}, None, [1] * 11),
    ],
)
def test_merged_micro_batches_train_as_the_stock_trainer_s(tmp_path, rows, lora, odd, expected):
    model = model_of("qwen3", lora, num_hidden_layers=16)
    _, stock = train(transformers.Trainer, model, tmp_path, odd)
    trainer, ours = train(Trainer, model, tmp_path, odd)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)
    assert rows[1:] == expected
    assert trainer.args.logging_nan_inf_filter
    assert not any("forward" in vars(module) for module in trainer.model.modules())


class Watching(transformers.TrainerCallback):
    def on_substep_end(self, *_, model, **__):
        assert all(parameter.grad is not None for parameter in model.parameters())


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.square().mean()


def test_code_between_the_micro_batches_keeps_them_apart(tmp_path, rows):
    trainer, _ = train(Trainer, model_of(), tmp_path, callbacks=[Watching()])
    assert "Watching" in tuned.not_tuned(trainer.model)["merging"]
    trainer, _ = train(OwnLoss, model_of(), tmp_path)
    assert tuned.not_tuned(trainer.model).keys() == {"merging", "padding"}
    assert set(rows) == {1}


def test_a_loss_that_is_not_finite_is_logged_as_the_stock_trainer_does(tmp_path):
    def loss(output, labels, **_):
        return output.logits[:, 0].square().mean() + (torch.nan if (labels < 0).all() else 0)

    results = [
        train(kind, model_of(), tmp_path, take_the_labels, compute_loss_func=loss)[1]
        for kind in (transformers.Trainer, Trainer)
    ]
    assert results[0][0].isfinite().all()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_resumed_run_merges_alike_and_ends_with_the_same_bits(tmp_path):
    whole, _ = train(Trainer, model_of(), tmp_path, saves=True)
    resumed, _ = train(Trainer, model_of(), tmp_path, resume=str(tmp_path / "checkpoint-2"))
    exact = {"rtol": 0, "atol": 0 if DEVICE == "cpu" else 1e-6}  # a GPU's sums have no fixed order
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), **exact)


def test_other_heads_and_a_wrapped_forward_get_their_padded_positions(tmp_path):
    def with_z_loss(kind):
        def make(model, *arguments):
            stock = model.forward

            @functools.wraps(stock)
            def forward(**inputs):
                output = stock(**inputs)
                output.loss = output.loss + output.logits.logsumexp(-1).square().mean()
                return output

            model.forward = forward
            return kind(model, *arguments)

        return make

    kinds = transformers.Trainer, Trainer
    results = [train(with_z_loss(kind), model_of(), tmp_path)[1] for kind in kinds]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)

    tagger = transformers.AutoModelForTokenClassification.from_config(model_of().config)
    results = [train(kind, tagger, tmp_path, tag_everything)[1] for kind in kinds]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_switches(tmp_path, rows):
    train(Trainer, model_of(), tmp_path, tuning={"unpad": False})
    trainer, _ = train(Trainer, model_of(), tmp_path, tuning=False)
    assert not rows
    assert "all" in tuned.not_tuned(trainer.model)
    train(Trainer, model_of(), tmp_path, tuning={"merge": False})
    assert set(rows) == {1}
    with pytest.raises(tuned.TuningError, match="fuse_head"):
        train(Trainer, model_of(), tmp_path, tuning={"fused_head": False})
