"""A person's own loops under expert parallelism, each beside plain PyTorch. For four ranks."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor

from shardbench import direct, tuned
from shardbench.training import export
from support.layout_loops import (
    PIPELINE,
    TENSOR,
    adam,
    batch_of,
    close,
    compare,
    device,
    laid_out,
    model_of,
    refused,
    sgd,
    step_of,
    weights_of,
)

TWO, FOUR = {"expert_parallel": 2}, {"expert_parallel": 4}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def ragged(*seed):
    """Each rank has another number of tokens, and only some have padding."""
    return batch_of(*seed, width=9 + sum(seed), padded=sum(seed) % 2 == 1)


@case
def a_deep_balanced_model_recomputed_on_ragged_batches():
    plain = model_of("qwen3_moe", layers=16, **BALANCED)
    recompute = transformers.PreTrainedModel.gradient_checkpointing_enable
    model, _ = compare(plain, TWO, batch=ragged, prepare=recompute, steps=1)
    assert tuned.not_tuned(model) == {}

    seen, batch = [], batch_of(dist.get_rank())
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda module, _: seen.append(len(module.down_proj)))
    with torch.no_grad():
        close(model.eval()(**batch).logits, plain.eval()(**batch).logits)
    assert seen == [4]
    assert len(experts.down_proj) == 8


@case
def ranks_that_receive_no_token_and_shared_experts():
    plain = model_of("deepseek_v3")
    plain.model.layers[1].mlp.gate.e_score_correction_bias[:2] = 9
    model, _ = compare(plain, FOUR, adam)
    model(**batch_of(0)).loss.backward()
    gradient = model.model.layers[1].mlp.experts.down_proj.grad.full_tensor()
    assert gradient.flatten(1).any(1).tolist() == [True, True, False, False]
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor() > 0


@case
def with_the_other_axes_and_in_bf16():
    compare(model_of("mixtral"), TWO | TENSOR, steps=1, sequence_parallel=False)
    compare(model_of("qwen3_moe", **BALANCED), FOUR | {"context_parallel": 2}, steps=1)
    compare(model_of("mixtral", **BALANCED), TWO | PIPELINE, steps=1)
    compare(model_of("qwen3_moe"), TWO | {"replicas": 2}, dtype=torch.bfloat16, steps=1)


@case
def experts_that_the_shards_do_not_divide():
    def selectively(model):
        tuned.recompute_selectively(model.model.layers)

    compare(model_of("mixtral", num_local_experts=6), TWO, prepare=selectively)
    odd_rows = model_of("qwen3_moe", num_experts=6, hidden_size=33)
    odd_rows.set_experts_implementation("eager")
    compare(odd_rows, TWO, steps=1)

    plain = model_of("mixtral", num_local_experts=6)
    model, _ = compare(plain, {}, adam)
    experts = model.model.layers[0].mlp.experts
    assert experts.down_proj.to_local().shape == (6, 8, 48)
    model.model.layers[0].unshard()
    with torch.no_grad():
        experts.down_proj.mul_(2)
    model.model.layers[0].reshard()
    close(experts.down_proj.full_tensor(), 2 * plain.model.layers[0].mlp.experts.down_proj.detach())


@case
def lora_on_the_experts():
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    options = {"target_modules": [], "target_parameters": stacks, "init_lora_weights": False}
    plain = peft.get_peft_model(model_of("qwen3_moe"), peft.LoraConfig(r=2, **options))
    compare(plain, TWO, batch=ragged, steps=1)


@case
def checkpoints_resume_on_any_layout():
    def fresh(layout, seed=1):
        model = model_of("mixtral", seed=seed, num_local_experts=6)
        return laid_out(model, adam(model), layout)

    def goes_on(model, optimizer):
        return [step_of(model, optimizer, [batch_of(9)] * 2) for _ in range(2)]

    model, optimizer = fresh(TWO, seed=0)
    goes_on(model, optimizer)
    weights = weights_of(model)
    with direct.Saver(model, optimizer) as saver:
        saver.save("experts", 1)
    dcp.save(model.state_dict(), checkpoint_id="experts-dcp")
    tuned.save_pretrained(model, "experts-folder")
    own_state = copy.deepcopy(optimizer.state_dict())
    expected = goes_on(model, optimizer)
    saved = transformers.AutoModelForCausalLM.from_pretrained("experts-folder").to(device())
    close(saved.state_dict(), weights, atol=0)

    model, optimizer = fresh(TWO)
    optimizer.load_state_dict(own_state)
    assert goes_on(model, optimizer) == expected

    source = "experts"
    for number, layout in enumerate([TWO, TWO | PIPELINE, {}, TWO | {"replicas": 2}]):
        model, optimizer = fresh(layout)
        with direct.Saver(model, optimizer) as saver:
            saver.load(source)
            saver.save(source := f"experts-{number}", 1)
        assert goes_on(model, optimizer) == pytest.approx(expected, abs=1e-5 if number else 0)
    if dist.get_rank() == 0:
        export.export("safetensors", Path("experts"), Path("experts-exported"))
        close(load_file("experts-exported/model.safetensors", device()), weights, atol=0)

    model, optimizer = fresh({})
    dcp.load(model.state_dict(), checkpoint_id="experts-dcp")
    close(weights_of(model), weights, atol=0)
    goes_on(model, optimizer)

    def by_whole_experts(value):
        """As a rank's own file has them, if FSDP2 was left to shard them."""
        if not value.dim():
            return value.clone()
        return distribute_tensor(value.full_tensor(), value.device_mesh, [Shard(0)])

    state = torch.utils._pytree.tree_map_only(
        torch.Tensor, by_whole_experts, optimizer.state_dict()
    )
    expected = goes_on(model, optimizer)
    model, optimizer = fresh({})
    optimizer.load_state_dict(state)
    assert goes_on(model, optimizer) == expected


@case
def mistakes_are_errors():
    for model, layout, message in [
        (model_of("llama"), TWO, "no experts"),
        (model_of("mixtral", num_local_experts=6), FOUR, "divide the 6 experts. Valid: 1, 2"),
        (model_of("mixtral"), FOUR | {"replicas": 2}, "does not divide the 4 rank"),
        (model_of("mixtral"), {"expert_parallel": 0}, "expert_parallel must be a whole number"),
    ]:
        with refused(model, message):
            laid_out(model, sgd(model), layout)


def compiled():
    """In pieces, and with a number of rows that changes in every pass."""
    plain = model_of("qwen3_moe", hidden_size=64)
    dtype = torch.bfloat16 if device() == "cuda" else None
    model, _ = compare(plain, TWO, compile=True, dtype=dtype)
    reasons = tuned.not_tuned(model)
    assert reasons.keys() == {"expert parallelism", "blocks", "update"}, reasons
    assert "in pieces" in reasons["blocks"]
