"""A person's own loops under context parallelism, each beside plain PyTorch. For four ranks."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

from shardbench import direct, tuned
from shardbench.training.internals import private_compiler
from support import data, layout_loops
from support.layout_loops import (
    PIPELINE,
    TENSOR,
    adam,
    batch_of,
    close,
    compare,
    laid_out,
    model_of,
    refused,
    sgd,
    step_of,
    weights_of,
)

TWO, FOUR = {"context_parallel": 2}, {"context_parallel": 4}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
CASES = {}
recompute = transformers.PreTrainedModel.gradient_checkpointing_enable


def case(function):
    CASES[function.__name__] = function
    return function


def run(names):
    return layout_loops.run(names, CASES)


def other_model(family, **changes):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 16}
    sizes = data.SIZES | data.SPECIAL | sizes | {"vocab_size": layout_loops.VOCAB} | changes
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes)
    )
    return model.to(layout_loops.device()).train()


def drawn_batch(*seed):
    """Plain, padded on either side or packed, at any width, with some labels left out."""
    draw = random.Random(repr(seed))
    width, kind = draw.randint(9, 21), sum(seed) % 4
    batch = batch_of(*seed, width=width, padded=kind in (1, 2)) | {"use_cache": False}
    if kind == 2:
        batch |= {name: own.flip(1) for name, own in batch.items() if name != "use_cache"}
        batch["labels"][1, : width - width // 2 + 1] = -100
    if kind == 3:
        cuts = [draw.randrange(1, width) for _ in range(2)]
        rows = [[*range(cut), *range(width - cut)] for cut in cuts]
        batch["position_ids"] = torch.tensor(rows, device=layout_loops.device())
    batch["labels"] = batch["labels"].clone()
    batch["labels"][0, : draw.randrange(width - 1)] = -100
    return batch


@case
def a_deep_model_with_fewer_heads_of_keys_than_ranks():
    plain = model_of("qwen3", layers=16, num_key_value_heads=2)
    plain.model.layers[1].requires_grad_(False)
    model, optimizer = compare(plain, FOUR, batch=drawn_batch, prepare=recompute)
    assert tuned.not_tuned(model) == {}
    assert tuned.data_share(model) == (1, 0)
    weight = model.model.layers[0].mlp.up_proj.weight
    for shard in (weight, optimizer.state[weight]["momentum_buffer"]):
        assert 4 * shard.to_local().numel() == weight.numel()
    tuned.save_pretrained(model, "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained("saved").to(layout_loops.device())
    close(saved.state_dict(), plain.state_dict())


@case
def windows_sinks_and_the_balancing_loss():
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5, "head_dim": 8}
    plain = other_model("gpt_oss", **experts | BALANCED)
    for block in plain.model.layers:
        torch.nn.init.normal_(block.self_attn.sinks)
    compare(plain, FOUR, batch=drawn_batch)
    compare(model_of("gemma2"), TWO | {"replicas": 2}, batch=drawn_batch, unpad=False)
    compare(model_of("deepseek_v3"), TWO, batch=drawn_batch, fuse_head=False)
    compare(model_of("gpt2", max_position_embeddings=12), TWO, dtype=torch.bfloat16)


@case
def with_tensor_and_pipeline_parallelism():
    def selectively(model):
        tuned.recompute_selectively(model.model.layers)

    compare(model_of("mistral"), TWO | TENSOR, batch=drawn_batch, prepare=selectively)
    batch = partial(batch_of, width=13, padded=True)
    compare(model_of("qwen3", 4), TWO | PIPELINE, batch=batch, prepare=recompute, steps=1)
    compare(model_of("mixtral", 4, **BALANCED), TWO | PIPELINE, batch=batch, steps=1)


@case
def the_program_sees_whole_tensors():
    def of_inner_values(model, batch):
        """A second pass, of another length, comes before the first one's backward pass."""
        first = model(**batch, output_hidden_states=True)
        second = model(batch["input_ids"][:, :7], use_cache=False).logits
        inner = sum(own[:, ::2].square().mean() for own in (*first.hidden_states, second))
        return first.loss + inner

    plain = model_of("llama")
    model, _ = compare(plain, FOUR, loss_of=of_inner_values, prepare=recompute)
    batch, gradients = batch_of(7, width=13), []
    for own in (model, plain):
        embedded = torch.arange(2 * 13 * 32.0, device=own.device).sin().view(2, 13, 32)
        own(inputs_embeds=embedded.requires_grad_(), labels=batch["labels"]).loss.backward()
        gradients.append(embedded.grad)
    close(*gradients)
    with torch.no_grad():
        close(model.eval()(**batch).loss, plain.eval()(**batch).loss)
    assert "context parallelism" not in tuned.not_tuned(model)
    options = {"inputs": batch["input_ids"], "max_new_tokens": 3, "min_new_tokens": 3}
    options |= {"attention_mask": torch.ones_like(batch["input_ids"]), "pad_token_id": 0}
    assert model.generate(**options).equal(plain.generate(**options))
    close(model(batch["input_ids"]).logits, plain(batch["input_ids"]).logits)
    assert "use_cache=False" in tuned.not_tuned(model)["context parallelism"]


@case
def a_rank_saves_only_its_share():
    def saved_bytes(model, width):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own.nbytes), id):
            model(**batch_of(0, width=width))
        return sum(saved)

    growth = []
    for layout in ({}, FOUR):
        model, _ = laid_out(model := model_of("llama"), sgd(model), layout)
        growth.append(saved_bytes(model, 128) - saved_bytes(model, 64))  # without the weights
    assert growth[1] < 0.28 * growth[0], growth  # the head keeps the hidden states of all tokens


@case
def ranks_drop_other_values_and_recompute_the_same():
    gradients = []
    for recomputes in (False, True):
        model = model_of("gpt2", resid_pdrop=0.5, attn_pdrop=0.3)
        if recomputes:
            recompute(model)
        model, _ = laid_out(model, sgd(model), FOUR)
        torch.manual_seed(dist.get_rank())
        model(**batch_of(0)).loss.backward()
        gradients.append([own.grad.full_tensor() for own in model.parameters()])
    close(*gradients)
    states = model(**batch_of(0), output_hidden_states=True).hidden_states
    by_rank = (states[1] == states[0]).chunk(4, 1)  # where both of the block's layers were dropped
    assert by_rank[0].any()
    assert not by_rank[0].equal(by_rank[1])


@case
def a_checkpoint_resumes_under_another_layout():
    def goes_on(model, optimizer):
        return [step_of(model, optimizer, [batch_of(9)]) for _ in range(2)]

    model, optimizer = laid_out(model := model_of("qwen3"), adam(model), FOUR)
    goes_on(model, optimizer)
    with direct.Saver(model, optimizer) as saver:
        saver.save("direct", 1)
    weights, expected = weights_of(model), goes_on(model, optimizer)
    for layout, tolerance in ((FOUR, 0), (TWO | {"replicas": 2}, 1e-5), ({}, 1e-5)):
        model, optimizer = laid_out(model := model_of("qwen3", seed=1), adam(model), layout)
        with direct.Saver(model, optimizer) as saver:
            saver.load("direct")
        close(weights_of(model), weights, atol=0)
        assert goes_on(model, optimizer) == pytest.approx(expected, abs=tolerance, rel=0)


class Centred(torch.nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(1, keepdim=True)


class Penalised(torch.nn.Module):
    def forward(self, hidden):
        self.penalty = hidden.square().sum()
        return hidden


@case
def what_would_change_the_result_is_refused():
    centred, penalised, hooked = (model_of("llama") for _ in range(3))
    centred.model.layers[1].mlp, penalised.model.layers[0].mlp = Centred(), Penalised()
    hooked.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    for model, layout, message in [
        (
            other_model("lfm2", layer_types=["full_attention", "conv"]),
            TWO,
            "layers.1.conv .* mixes",
        ),
        (centred, TWO, r"layers.1.mlp \(Centred\) mixes positions"),
        (penalised, TWO, r"layers.0.mlp \(Penalised\) keeps penalty"),
        (other_model("bloom"), TWO, "without transformers' attention function"),
        (hooked, TWO, "would see only this rank's tokens"),
        (other_model("llama", hidden_size=36, num_attention_heads=6), FOUR, "valid: 3 or 6"),
        (layout_loops.Penalised().to(layout_loops.device()), TWO, "needs a decoder of transf"),
        (model_of("llama"), FOUR | TENSOR, "does not divide the 4 rank"),
    ]:
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
        with refused(model, message):
            laid_out(model, sgd(model), layout)
    model, optimizer = laid_out(model := model_of("llama"), sgd(model), TWO)
    with pytest.raises(tuned.TuningError, match="data_share"):
        step_of(model, optimizer, [batch_of(dist.get_rank())])


def compiled_in_bf16(layout):
    """The blocks are one graph each, with their all-to-alls, and serve any length."""

    def batch(*seed):
        return batch_of(*seed, width=256 + 130 * seed[0] + 2 * seed[-1], padded=True)

    wide = {"hidden_size": 128, "head_dim": 64, "num_key_value_heads": 1}
    plain, breaks = model_of("qwen3", **wide), private_compiler.graph_breaks()
    options = {"dtype": torch.bfloat16, "compile": True, "prepare": recompute, "steps": 3}
    model, _ = compare(plain, layout, batch=batch, **options)
    reasons = tuned.not_tuned(model)
    del reasons["update"]  # SGD has no fused one
    return reasons, private_compiler.graph_breaks() - breaks
