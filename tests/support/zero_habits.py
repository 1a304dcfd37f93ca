"""What people do with an engine of `tuned.initialize`."""

import copy
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.stage3 import unwrap_model_for_generation

from shardbench import tuned
from support.habits import BATCH, TOKENS, adamw, habit, own, pretrained, train
from support.programs.zero3 import with_fixed_addresses

KEEPS_NOTHING = {"stage3_max_live_parameters": 6_000, "stage3_max_reuse_distance": 0}


def start(model, zero=None, initialize=tuned.initialize, **top):
    settings = {"stage": 3, "stage3_param_persistence_threshold": 20, "reduce_bucket_size": 20_000}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": settings | {"memory_efficient_linear": False} | (zero or {}),
        "zero_force_ds_cpu_optimizer": False,
    }
    return initialize(model=model, optimizer=adamw(model, weight_decay=0), config=config | top)[0]


def with_the_fused_update(**arguments):
    return tuned.initialize(**arguments, compile=True)


def plain_loss(model, _step):
    return model(**BATCH)["loss"]


def steps(engine, loss_of_step=plain_loss, count=3):
    losses = []
    for step in range(count):
        losses.append(loss := loss_of_step(engine, step))
        engine.backward(loss)
        engine.step()
    return [loss.item() for loss in losses]


def in_plain_pytorch(model, loss_of_step=plain_loss, count=3):
    losses = train(adamw(model, weight_decay=0), lambda step: loss_of_step(model, step), count)
    return pytest.approx(losses, abs=2e-5)


def hooks_in(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


@habit
def loss_backward_divides_once_by_the_micro_batches():
    plain, engine = pretrained(), start(pretrained(), gradient_accumulation_steps=4)
    plain(**BATCH).loss.backward()
    for _ in range(4):
        engine(**BATCH).loss.backward()
        engine.step()
    expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1e9).item()
    assert engine.get_global_grad_norm() == pytest.approx(expected, rel=1e-4)


@habit
def states_are_offloaded_and_reloaded_between_steps():
    engine = start(pretrained())
    losses = steps(engine, count=2)
    engine.offload_states(include=[OffloadStateTypeEnum.lp_grads], pin_memory=False)
    engine.reload_states()
    assert losses + steps(engine) == in_plain_pytorch(pretrained(), count=5)


@habit
def a_tied_head_and_a_reference_pass_before_the_backward_pass():
    def loss_of_step(model, _step):
        loss = model(**BATCH)["loss"]
        with torch.no_grad():
            model(TOKENS.flip(1), TOKENS)
        return loss

    found = steps(start(own(is_tied=True)), loss_of_step)
    assert found == in_plain_pytorch(own(is_tied=True), loss_of_step)


@habit
def dataclasses_and_losses_on_inner_values():
    def loss_of_step(model, step):
        loss = model(**BATCH, probed=5 + step)["loss"]
        aside = getattr(model, "module", model).layers[5 + step].aside
        return [aside, loss + aside, loss][step]

    expected = in_plain_pytorch(own("dataclasses"), lambda *call: _with_zeros(loss_of_step, *call))
    with with_fixed_addresses():
        assert steps(start(own("dataclasses"), KEEPS_NOTHING), loss_of_step) == expected


def _with_zeros(loss_of_step, model, step):
    """DeepSpeed gives every weight a gradient."""
    return loss_of_step(model, step) + 0 * sum(p.sum() for p in model.parameters())


class UsesItsBlocksWeights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(37, 32)
        layers = (torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh()) for _ in range(16))
        self.blocks = torch.nn.ModuleList(layers)

    def forward(self, input_ids, labels):
        hidden, penalty = self.embed(input_ids), 0
        for block in self.blocks:
            hidden = hidden + block(hidden) / 4
            hidden = hidden + hidden @ block[0].weight.T / 4
            penalty = penalty + block[0].weight.square().mean()
        return {"loss": hidden.square().mean() / 10 + penalty}


@habit
def the_model_computes_with_a_blocks_weights_after_the_block():
    expected = in_plain_pytorch(UsesItsBlocksWeights())
    assert steps(start(UsesItsBlocksWeights(), KEEPS_NOTHING)) == expected
    with with_fixed_addresses():
        assert steps(start(UsesItsBlocksWeights(), KEEPS_NOTHING)) == expected


@habit
def a_retained_graph():
    def loss_of_step(model, _step):
        output = model(**BATCH)
        backward = getattr(model, "backward", torch.Tensor.backward)
        backward(output["loss"], retain_graph=True)
        return output["logits"].square().mean()

    found = steps(start(own(), KEEPS_NOTHING), loss_of_step)
    assert found == in_plain_pytorch(own(), loss_of_step)


@habit
def deepspeeds_hooks_stay_away_after_generation():
    for zero in (KEEPS_NOTHING, {"offload_param": {"device": "cpu"}}):
        with with_fixed_addresses():
            engine = start(model := pretrained(), zero)
        losses, hooks = steps(engine, count=1), hooks_in(model)
        with unwrap_model_for_generation(engine):
            model.generate(TOKENS[:, :2], max_new_tokens=2, pad_token_id=0)
        assert hooks_in(model) == hooks
        assert losses + steps(engine, count=2) == in_plain_pytorch(pretrained())


@habit
def our_hooks_leave_with_their_engine():
    plain, model = pretrained(), pretrained()
    engine = start(model, initialize=with_the_fused_update)
    assert steps(engine) == in_plain_pytorch(plain)
    engine.destroy()
    assert hooks_in(model) == 0
    assert not any("forward" in vars(module) for module in model.modules())
    assert model.loss_function is plain.loss_function
    # Each of these takes the model from an engine that is still alive.
    for initialize in (tuned.initialize, tuned.initialize, deepspeed.initialize):
        earlier, engine = engine, start(model, initialize=initialize)
        assert steps(engine, count=2) == in_plain_pytorch(plain, count=2)
        with pytest.raises(RuntimeError, match="has been destroyed, or its model has a later"):
            earlier.step()


@habit
def a_copy_of_the_model_has_its_own_weights():
    engine = start(model := pretrained(), {"stage": 1}, with_the_fused_update)
    average = copy.deepcopy(model)
    losses = steps(engine)
    with torch.no_grad():
        assert average(**BATCH).loss.item() == pytest.approx(losses[0])


@habit
def the_update_is_made_whatever_course_deepspeeds_step_takes():
    engine = start(pretrained(), initialize=with_the_fused_update)
    losses = steps(engine, count=1)
    with mock.patch.object(engine.optimizer, "unscale_and_clip_grads"):
        losses += steps(engine, count=2)
    assert losses == in_plain_pytorch(pretrained())


@habit
def a_feature_that_we_do_not_know_leaves_deepspeed_as_it_is():
    stock = start(pretrained(), initialize=deepspeed.initialize)
    for zero, top, name in (
        ({"enable_sanity_checks": True}, {}, "zero_optimization.enable_sanity_checks"),
        ({}, {"next_years": {"enabled": True}}, "next_years"),
    ):
        engine = start(pretrained(), zero, **top)
        assert hooks_in(engine.module) == hooks_in(stock.module)
        assert tuned.not_tuned(engine)["blocks"] == f"the tuning does not know DeepSpeed's {name}"
    assert tuned.not_tuned(start(pretrained(), next_years={"enabled": False}, _note="mine")) == {}
