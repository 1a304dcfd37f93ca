"""How people fill, save and restore a model after `tuned.fully_shard`."""

import copy
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import distribute_tensor

from shardbench import tuned
from shardbench.direct import CheckpointError
from support.habits import (
    BATCH,
    adamw,
    as_in_plain_pytorch,
    habit,
    own,
    pretrained,
    train,
    usual_loop,
    weights,
)

FLAT_STATE = Path(__file__).parents[1] / "tuning/flat-state"


def shared_folder():
    folders = [tempfile.mkdtemp(dir=".")]
    dist.broadcast_object_list(folders)
    return folders[0]


@habit
def weights_that_the_program_has_loaded_outlast_a_load_of_the_optimizer():
    def program(model, optimizer):
        best = copy.deepcopy(model.state_dict())
        losses = usual_loop(model, optimizer)
        moments = copy.deepcopy(optimizer.state_dict())
        model.load_state_dict(best)
        optimizer.state = defaultdict(dict)
        optimizer.load_state_dict(moments)
        return losses + usual_loop(model, optimizer)

    as_in_plain_pytorch(own, program)


@habit
def a_load_in_bf16_is_not_undone_by_the_next_step():
    good, model = pretrained(), pretrained().bfloat16()
    expected = train(adamw(good), lambda _: good(**BATCH).loss, 12)[-1]
    _, optimizer = tuned.fully_shard(model, adamw(model, lr=1e-6))
    assert usual_loop(model, optimizer)[-1] > expected + 1
    head = model.lm_head.weight
    layout = head.device_mesh, head.placements
    model.load_state_dict({k: distribute_tensor(v, *layout) for k, v in good.state_dict().items()})
    assert max(usual_loop(model, optimizer)) < expected


@habit
def every_way_to_restore_restores_all():
    def sharded(seed):
        model = pretrained(seed=seed)
        return tuned.fully_shard(model, adamw(model))

    @torch.no_grad()
    def evaluate(model):
        return model(**BATCH).loss.item()

    model, optimizer = sharded(0)
    usual_loop(model, optimizer)
    best, expected, folder = copy.deepcopy(optimizer.state_dict()), evaluate(model), shared_folder()
    dcp.save(model.state_dict(), checkpoint_id=folder)
    torch.save(optimizer.state_dict(), f"{folder}/{dist.get_rank()}.pt")
    further = usual_loop(model, optimizer)
    evaluate(model)
    optimizer.load_state_dict(best)
    assert (evaluate(model), usual_loop(model, optimizer)) == (expected, further)

    model, optimizer = sharded(1)
    evaluate(model)
    dcp.load(model.state_dict(), checkpoint_id=folder)
    assert evaluate(model) == expected
    optimizer.load_state_dict(torch.load(f"{folder}/{dist.get_rank()}.pt"))
    assert usual_loop(model, optimizer) == further
    dist.barrier()
    with pytest.raises(CheckpointError, match="another rank saved the state"):
        optimizer.load_state_dict(torch.load(f"{folder}/{1 - dist.get_rank()}.pt"))

    other = pretrained(seed=2)
    set_model_state_dict(model, other.state_dict(), options=StateDictOptions(full_state_dict=True))
    assert evaluate(model) == pytest.approx(evaluate(other))


def for_the_flat_state():
    """The files in `FLAT_STATE` are of this model, after three steps on two ranks."""
    sizes = {"hidden_size": 6, "intermediate_size": 12, "num_attention_heads": 1}
    model = pretrained(tie_word_embeddings=True, **sizes).bfloat16()
    for parameter in model.model.layers[4].mlp.parameters():
        parameter.requires_grad_(False).data.fill_(0.01)
    parameters = list(model.parameters())
    groups = [[p for p in parameters if p.dim() == dimensions] for dimensions in (2, 1)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=0.01, eps=1e-3)
    return tuned.fully_shard(model, optimizer)


@habit
def optimizer_state_in_flat_vectors_still_loads():
    model, optimizer = for_the_flat_state()
    saved = torch.load(FLAT_STATE / f"rank-{dist.get_rank()}.pt")
    optimizer.load_state_dict(saved["optimizer"])
    assert usual_loop(model, optimizer) == pytest.approx(saved["next losses"], abs=2e-3)
    with pytest.raises(CheckpointError, match="another rank saved the state"):
        optimizer.load_state_dict(saved["optimizer"] | {"place": (2, 3)})


@habit
def a_rounded_model_loaded_after_flat_vectors_keeps_their_digits():
    def resumed(loads_the_model):
        model, optimizer = for_the_flat_state()
        optimizer.load_state_dict(
            torch.load(FLAT_STATE / f"rank-{dist.get_rank()}.pt")["optimizer"]
        )
        if loads_the_model:
            model.load_state_dict({k: v.bfloat16() for k, v in model.state_dict().items()})
        return usual_loop(model, optimizer)

    assert resumed(loads_the_model=True) == resumed(loads_the_model=False)


@habit
def weights_that_are_not_the_optimizer_states_are_kept_with_a_warning():
    model, optimizer = for_the_flat_state()
    base = copy.deepcopy(model.state_dict())
    usual_loop(model, optimizer)
    saved = copy.deepcopy(optimizer.state_dict())
    model.load_state_dict(base)
    with pytest.warns(UserWarning, match="keeps the weights that you gave it"):
        optimizer.load_state_dict(saved)
    assert all(v.to_local().equal(base[k].to_local()) for k, v in model.state_dict().items())


@habit
def a_merged_adapter_is_saved_with_its_model_in_the_given_dtype():
    def trained(shard):
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], lora_alpha=32)
        model = peft.get_peft_model(pretrained().bfloat16(), lora)  # with fp32 adapters
        optimizer = tuned.fully_shard(model, adamw(model))[1] if shard else adamw(model)
        usual_loop(model, optimizer)
        return model.merge_and_unload()

    folder = shared_folder()
    tuned.save_pretrained(trained(shard=True), folder)
    loaded, report = transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(weights(loaded), weights(trained(shard=False)), atol=0.01, rtol=0)
    assert loaded(**BATCH).loss < pretrained()(**BATCH).loss - 0.1

    model = pretrained().bfloat16()
    tuned.fully_shard(model, adamw(model))
    tuned.save_pretrained(model, folder)
    assert json.loads(Path(folder, "config.json").read_text())["dtype"] == "bfloat16"
    loaded = transformers.LlamaForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(weights(loaded), weights(pretrained().bfloat16()), atol=0, rtol=0)


@habit
def a_model_on_the_meta_device_gets_its_buffers_too():
    real = pretrained()
    with torch.device("meta"):
        model = pretrained()
        model.model.norm.register_buffer("counts", torch.ones(3))
    values = {p: real.get_parameter(name) for name, p in model.named_parameters()}
    with pytest.raises(tuned.TuningError, match=r"buffer model\.norm\.counts is on the meta"):
        tuned.fully_shard(model, adamw(model), values=values.__getitem__)
    values[model.model.norm.counts] = torch.ones(3)
    tuned.fully_shard(model, adamw(model), values=values.__getitem__)
    assert model(**BATCH).loss.item() == pytest.approx(real(**BATCH).loss.item())
