"""A step of Mobius is that of transformers' Trainer and of torch's AdamW, or changes nothing."""

import copy
from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from shardbench.mobius import Mobius
from support import mobius, ranks
from support import mobius_models as models

pytestmark = pytest.mark.usefixtures("here", "without_gpu")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def assert_same(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=tolerance, rtol=0)


def under_trainer(model, step):
    arguments = transformers.TrainingArguments(
        "trainer",
        max_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=len(step),
        learning_rate=0.1,
        adam_epsilon=models.EPS,
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        remove_unused_columns=False,
    )
    trainer = transformers.Trainer(model, arguments, lambda rows: rows[0], step)
    return trainer.train().training_loss


@pytest.mark.parametrize(
    ("labelled", "extra", "accepts"),
    [
        ((11, 2), {}, True),
        ((11, 2), {"num_items_in_batch": 26}, True),
        ((11, 0, 3), {}, True),
        ((11, 2), {}, False),
    ],
    ids=["unequal", "with their count", "one all masked", "a model that takes no count"],
)
def test_tokens_weigh_what_they_do_under_trainer(labelled, extra, accepts):
    step = [models.batch("llama", n, labelled=count) | extra for n, count in enumerate(labelled)]
    theirs, ours = models.build("llama"), models.build("llama")
    theirs.accepts_loss_kwargs = ours.accepts_loss_kwargs = accepts
    expected = under_trainer(theirs, step)
    with closing(models.streaming(ours, step, weight_decay=0)) as engine:
        assert engine.step(step, 0.1).item() == pytest.approx(expected, abs=1e-5)
    assert_same(ours, theirs)


@pytest.mark.parametrize("accepts", [True, False])
def test_a_step_without_any_labelled_token_has_no_nan(accepts):
    model, step = models.build("llama", 2), [models.batch("llama", 0, labelled=0)]
    model.accepts_loss_kwargs = accepts
    with closing(Mobius(model, step, weight_decay=0, clip=1)) as engine:
        assert engine.step(step, 0.1) == 0
    assert_same(model, models.build("llama", 2), 0)


def test_a_model_that_ignores_the_count_gets_the_mean_of_its_losses():
    model = transformers.LlamaForSequenceClassification(models.build("llama", 2).config)
    step = [batch | {"labels": torch.tensor([0, 1])} for batch in models.example("llama", 3)]
    expected = sum(model(**batch).loss.item() for batch in step) / 3
    with closing(Mobius(model, step)) as engine:
        assert engine.step(step, 0.1).item() == pytest.approx(expected, abs=1e-6)


def test_a_tower_trains_if_any_example_has_an_image_and_rests_on_steps_without():
    theirs, ours = (models.build("llava", is_unusual=True) for _ in range(2))
    text, image = models.example("llava")
    plain = models.Plain(theirs, weight_decay=1)
    with closing(models.streaming(ours, [text, image], weight_decay=1)) as engine:
        for step in ([text], [text, image], [text], [image, text]):
            assert abs(engine.step(step, 0.01) - plain.step(step, 0.01)) < 1e-5
    assert_same(ours, theirs)


@pytest.mark.parametrize("nothing", [{}, {"pixel_values": None}], ids=str)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_image_is_refused_if_no_example_had_one(nothing, is_frozen):
    model, (_, image) = models.build("llava", 2), models.example("llava")
    model.model.vision_tower.requires_grad_(not is_frozen)
    text = models.batch("llama", 0) | nothing
    with closing(Mobius(model, [text])) as engine:
        with pytest.raises(ValueError, match=r"has no pixel_values.* model\.vision_tower"):
            engine.step([text, image], 0.1)
        with pytest.raises(ValueError, match="has no pixel_values"):
            engine.evaluate([image])
    assert_same(model, models.build("llava", 2), 0)


@DTYPES
@pytest.mark.parametrize("state", ["full", "compact"])
def test_an_unused_parameter_stays_and_resumes_with_its_own_count_of_steps(dtype, state):
    even, odd = ([models.batch("llama", 0, length)] for length in (12, 11))

    def train(steps, model):
        options = {"dtype": dtype, "optimizer_state": state, "weight_decay": 1}
        with closing(models.streaming(model, even, **options)) as engine:
            engine.load("saves")
            extra = model.model.layers[1].mlp.extra.weight
            for number, step in enumerate(steps):
                before = extra.clone()
                engine.step(step, 0.01)
                assert extra.equal(before) == (step is odd)
                if number == 2:
                    engine.save("saves", 3)
        return model

    steps = [odd, even, odd, odd + even, even]
    whole, resumed, theirs = (models.build("llama", 16, dtype, is_unusual=True) for _ in range(3))
    assert_same(train(steps, whole), train(steps[3:], resumed), 0)
    if (dtype, state) == (torch.float32, "full"):
        plain = models.Plain(theirs, weight_decay=1)
        for step in steps:
            plain.step(step, 0.01)
        assert_same(whole, theirs)


@pytest.mark.ranks
@pytest.mark.parametrize(("family", "count"), [("list", 3), ("llava", 2)])
def test_on_several_ranks_each_ends_with_the_model_of_plain_pytorch(family, count):
    results = ranks.call(models.train_unusual, family, True, ranks=count)
    losses, weights, _ = models.train_unusual(family, False)
    for own_losses, own_weights, refusal in results:
        assert own_losses == pytest.approx(losses, abs=1e-5)
        torch.testing.assert_close(own_weights, weights, atol=1e-5, rtol=0)
        assert "each trains only its own layers" in refusal


def test_many_micro_batches_in_bf16_add_up_as_exactly_as_one():
    def first_moments(count):
        step = [models.batch("llama", 0)] * count
        model = models.build("llama", 2, torch.bfloat16)
        with closing(Mobius(model, step, dtype=torch.bfloat16)) as engine:
            engine.step(step, 0)
        return [state["exp_avg"] for state in engine._trainer.optimizer.state.values()]

    torch.testing.assert_close(first_moments(64), first_moments(1), atol=0, rtol=0)


def test_a_recomputed_norm_updates_its_statistics_once():
    def layers():
        torch.manual_seed(0)
        spectral = nn.utils.parametrizations.spectral_norm
        blocks = [nn.Sequential(spectral(nn.Linear(8, 8)), nn.BatchNorm1d(8)) for _ in range(16)]
        return nn.ModuleList([nn.Linear(5, 8), *blocks, mobius.Last(8, 1)])

    theirs, ours = layers(), layers()
    plain = models.Plain(theirs)
    with closing(models.streaming(ours, mobius.batches(0))) as engine:
        for step in range(2):
            plain.step(mobius.batches(step), 0.01)
            engine.step(mobius.batches(step), 0.01)
    assert engine._trainer.layout.plan.kept < 16
    assert ours[1][1].num_batches_tracked == 6
    assert_same(ours, theirs, 1e-4)


def interrupt(_gradient):
    raise KeyboardInterrupt


def test_an_error_before_any_update_leaves_the_buffers_too_as_they_were():
    model, step = models.build("llama", is_unusual=True), models.example("llama")
    before = copy.deepcopy(model)
    with closing(models.streaming(model, step, clip=1)) as engine:
        hook = model.get_input_embeddings().weight.register_hook(interrupt)
        with hook, pytest.raises(KeyboardInterrupt):
            engine.step(step, 0.01)
        assert_same(model, before, 0)
        engine.step(step, 0.01)
    models.Plain(before, clip=1).step(step, 0.01)
    assert_same(model, before)


def test_after_an_error_between_updates_only_a_load_goes_on():
    model, step = models.build("llama"), models.example("llama")
    with closing(models.streaming(model, step)) as engine:
        engine.save("saves", 0)
        expected = engine.step(step, 0.01)
        hook = model.get_input_embeddings().weight.register_hook(interrupt)
        with hook, pytest.raises(KeyboardInterrupt):
            engine.step(step, 0.01)
        for attempt in (
            lambda: engine.step(step, 0.01),
            lambda: engine.evaluate(step),
            lambda: engine.save("saves", 1),
            lambda: engine.save_pretrained("trained"),
            model.state_dict,
        ):
            with pytest.raises(RuntimeError, match=r"partly changed.*KeyboardInterrupt"):
                attempt()
        assert engine.load("saves") == {"step": 0}
        assert engine.step(step, 0.01) == expected
    assert not Path("trained").exists()


def test_a_hook_or_a_cache_that_comes_later_is_refused():
    model, step = models.build("llama", 3), models.example("llama")
    with closing(Mobius(model, step)) as engine:
        with pytest.raises(ValueError, match="key-value cache"):
            engine.step([step[0] | {"past_key_values": transformers.DynamicCache()}], 0.1)
        model.model.layers[0].register_forward_hook(lambda _block, _args, output: output + 1)
        with pytest.raises(ValueError, match="not the output of the block before it"):
            engine.step(step, 0.1)
