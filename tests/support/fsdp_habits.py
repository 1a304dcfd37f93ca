"""How people train a model after `tuned.fully_shard`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed import fsdp

from shardbench import tuned
from support.habits import (
    BATCH,
    SIZES,
    TOKENS,
    adamw,
    as_in_plain_pytorch,
    habit,
    own,
    pretrained,
    train,
    usual_loop,
    weights,
    whole,
)
from support.own_loop import with_fixed_addresses


@habit
def parameters_keep_their_names_shapes_and_requires_grad():
    def described():
        return [(name, p.shape, p.requires_grad) for name, p in model.named_parameters()]

    model = pretrained()
    model.model.layers[3].mlp.requires_grad_(False)
    before = described()
    _, optimizer = tuned.fully_shard(model, adamw(model), dtype=torch.bfloat16)
    usual_loop(model, optimizer)
    assert described() == before
    assert [p for group in optimizer.param_groups for p in group["params"]] == [*model.parameters()]
    assert all(isinstance(module, fsdp.FSDPModule) for module in (model, *model.model.layers))


@habit
def gradients_of_64_micro_batches_add_up_in_fp32():
    model = pretrained(num_hidden_layers=2)
    tuned.fully_shard(model, adamw(model), dtype=torch.bfloat16)
    model(**BATCH).loss.backward()
    of_one = whole(model.lm_head.weight.grad)
    for _ in range(63):
        model(**BATCH).loss.backward()
    torch.testing.assert_close(whole(model.lm_head.weight.grad) / 64, of_one, atol=1e-6, rtol=1e-5)


@habit
def freezing_and_editing_by_name():
    def program(model, optimizer):
        losses = usual_loop(model, optimizer)
        for name in ("model.layers.0", "model.layers.3.mlp", "model.embed_tokens"):
            model.get_submodule(name).requires_grad_(False)
        with torch.no_grad():
            model.model.layers[1].mlp.down_proj.weight.zero_()
            model(**BATCH)  # which leaves the head whole
        model.lm_head.weight.data[:2] = 0.5
        model.model.norm.weight.requires_grad = False
        return losses + usual_loop(model, optimizer)

    as_in_plain_pytorch(pretrained, program)


@habit
def a_weight_that_is_unfrozen_later_gets_a_master():
    model = pretrained().bfloat16()
    norm = model.model.layers[2].input_layernorm.requires_grad_(False)
    _, optimizer = tuned.fully_shard(model, adamw(model, lr=1e-4, eps=1e-8))
    assert norm.weight.dtype == torch.bfloat16
    norm.requires_grad_(True)
    usual_loop(model, optimizer)
    assert 0 < (whole(norm.weight) - 1).abs().max() < 2**-9  # which bf16 would have rounded away


@habit
def blocks_that_are_skipped_or_run_without_gradients():
    opt = {"ffn_dim": 24, "word_embed_proj_dim": 16, "dropout": 0.0, "layerdrop": 0.3}
    as_in_plain_pytorch(lambda: pretrained("opt", **opt), usual_loop)
    as_in_plain_pytorch(lambda: pretrained("hrm_text", num_hidden_layers=2, head_dim=8), usual_loop)

    def without_images():
        torch.manual_seed(0)
        sizes = SIZES | {"num_key_value_heads": 1, "pad_token_id": 0, "num_hidden_layers": 19}
        config = transformers.MllamaTextConfig(cross_attention_layers=[3, 8, 13, 18], **sizes)
        return transformers.MllamaForCausalLM(config).train()

    as_in_plain_pytorch(without_images, usual_loop)


@habit
def unused_weights_neither_decay_nor_move():
    def program(model, optimizer):
        pixels = [torch.ones(2, 8, 5), None, None]
        return train(optimizer, lambda step: model(**BATCH, pixels=pixels[step])["loss"])

    as_in_plain_pytorch(own, program, lambda model: adamw(model, weight_decay=0.5))


@habit
def a_weight_that_only_one_rank_uses_gets_its_share():
    plain, model = own(), own()
    tuned.fully_shard(model, adamw(model))
    pixels = torch.ones(2, 8, 5)
    plain(**BATCH, pixels=pixels)["loss"].backward()
    model(**BATCH, pixels=pixels if dist.get_rank() == 0 else None)["loss"].backward()
    expected = plain.tower.weight.grad / dist.get_world_size()
    torch.testing.assert_close(whole(model.tower.weight.grad), expected)
    assert model.layers[0].probe.weight.grad is None


@habit
def a_reference_pass_before_the_backward_pass():
    def recomputing():
        model = pretrained()
        model.gradient_checkpointing_enable()
        return model

    def program(model, optimizer):
        def loss_of_step(_):
            loss = model(**BATCH).loss
            with torch.no_grad():
                model(input_ids=TOKENS.flip(1))
            return loss

        return train(optimizer, loss_of_step)

    as_in_plain_pytorch(recomputing, program)


@habit
def blocks_that_return_dataclasses_and_take_turns_in_memory():
    def frozen():
        model = own("dataclasses")
        model.layers.requires_grad_(False)
        return model

    with with_fixed_addresses():
        as_in_plain_pytorch(lambda: own("dataclasses"), usual_loop)
        as_in_plain_pytorch(frozen, usual_loop)


@habit
def a_head_that_the_program_applies_itself():
    def program(model, optimizer):
        def loss_of_step(_):
            hidden = model.model(input_ids=TOKENS).last_hidden_state
            return F.linear(hidden, model.lm_head.weight).logsumexp(-1).mean()

        losses = train(optimizer, loss_of_step)
        with torch.no_grad():
            return [*losses, loss_of_step(0).item()]

    as_in_plain_pytorch(pretrained, program)


class Odd(nn.Module):
    """A scalar, a matrix that all blocks share, and a module that keeps a list of its weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.temperature = nn.Embedding(37, 6), nn.Parameter(torch.tensor(0.7))
        shared = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), shared) for _ in range(16))
        self.recurrent = nn.GRU(6, 6)

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return {"loss": (self.recurrent(hidden)[0] / self.temperature).square().mean()}


@habit
def scalars_and_weights_that_blocks_share():
    def program(model, optimizer):
        def clip_and_step(*_):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        if not hasattr(optimizer, "grad_norm"):
            optimizer.register_step_pre_hook(clip_and_step)
        return usual_loop(model, optimizer)

    as_in_plain_pytorch(Odd, program, clip=0.1)


@habit
def a_penalty_on_the_gradient_of_the_inputs():
    def program(model, optimizer):
        def loss_of_step(_):
            pixels = torch.ones(2, 8, 5, requires_grad=True)
            loss = model(**BATCH, pixels=pixels)["loss"]
            (gradient,) = torch.autograd.grad(loss, pixels, create_graph=True)
            return loss + 100 * gradient.square().sum()

        return train(optimizer, loss_of_step)

    as_in_plain_pytorch(own, program)


@habit
def a_penalty_on_the_weights_themselves():
    def program(model, optimizer):
        def loss_of_step(_):
            squares = [p.square().sum() for p in (*model.gate.parameters(), model.tower.weight)]
            return (
                sum(getattr(s, "full_tensor", s.clone)() for s in squares) + model(**BATCH)["loss"]
            )

        return train(optimizer, loss_of_step)

    as_in_plain_pytorch(own, program)


@habit
def training_goes_on_after_an_error_in_either_pass():
    def fail(*_):
        raise MemoryError

    def program(model, optimizer):
        with model.model.layers[9].mlp.register_forward_hook(fail), pytest.raises(MemoryError):
            model(**BATCH)
        output = model(**BATCH, output_hidden_states=True)
        output.hidden_states[8].register_hook(fail)
        with pytest.raises(MemoryError):
            output.loss.backward()
        optimizer.zero_grad()
        return usual_loop(model, optimizer)

    as_in_plain_pytorch(pretrained, program)


@habit
def optimizers_with_state_closures_and_hooks():
    def started(model):
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.01)
        usual_loop(model, optimizer)
        return optimizer

    def with_a_closure(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := model(**BATCH)["loss"]).backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(2)]

    def hooked(model):
        optimizer = adamw(model)
        optimizer.register_step_pre_hook(lambda *_: setattr(model.embed.weight, "grad", None))
        return optimizer

    as_in_plain_pytorch(own, usual_loop, started)
    as_in_plain_pytorch(own, with_a_closure)
    as_in_plain_pytorch(own, usual_loop, hooked)


@habit
def muon_updates_whole_matrices():
    def muon(model):
        return torch.optim.Muon([block.up.weight for block in model.layers], lr=0.01)

    stock, model = own(), own()
    for module in (*stock.layers, stock):
        fsdp.fully_shard(module)
    expected = usual_loop(stock, muon(stock))
    assert usual_loop(*tuned.fully_shard(model, muon(model))) == pytest.approx(expected, abs=1e-4)


@habit
def unshard_lends_the_whole_weights_and_keeps_what_is_written():
    model = pretrained()
    with with_fixed_addresses():
        tuned.fully_shard(model, adamw(model))
    modules = [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]
    for module in modules:
        module.unshard()
    torch.testing.assert_close(
        dict(model.named_parameters()), dict(pretrained().named_parameters())
    )
    model.model.layers[5].mlp.up_proj.weight.data.fill_(3)
    for module in modules:
        module.reshard()
    assert weights(model)["model.layers.5.mlp.up_proj.weight"].eq(3).all()


@habit
def fp16_needs_a_scaled_loss_and_skips_an_overflow():
    model = own()
    _, optimizer = tuned.fully_shard(model, adamw(model), dtype=torch.float16)
    model(**BATCH)["loss"].backward()
    with pytest.raises(RuntimeError, match=r"optimizer\.scale"):
        optimizer.step()
    optimizer.zero_grad()
    before = weights(model)
    optimizer.scale(model(**BATCH)["loss"] * 1e9).backward()
    optimizer.step()
    assert optimizer.skipped
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)
    losses = train(optimizer, lambda _: optimizer.scale(model(**BATCH)["loss"] / 100) * 1, 2)
    assert not optimizer.skipped
    assert losses[1] < losses[0]
