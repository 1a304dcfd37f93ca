"""Somebody's own training of a model of transformers: plain, and with `shardbench.tuned`."""

import contextlib
import gc
import tempfile
import traceback
from dataclasses import dataclass, field, replace
from unittest import mock

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from shardbench import tuned
from shardbench.training.tuning.fsdp import sharding, units
from support import families, ranks

STEPS, ACCUMULATION, CLIP = 3, 2, 0.5
DROPOUT = {"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}
KEEPS_NOTHING = {"stage3_max_live_parameters": 30_000, "stage3_max_reuse_distance": 0}


@dataclass(frozen=True)
class Case:
    library: str
    """zero3 or fsdp2."""
    family: str = "qwen3"
    model: dict = field(default_factory=dict)
    """Changes to the model's configuration."""
    uses: str = ""
    """Any of: groups frozen masks lengths checkpointing reentrant evaluation zero.Init sgd
    staged lora reloaded graph_break late_offload."""
    zero: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    """Further arguments of `initialize` or `fully_shard`."""
    dtype: torch.dtype = torch.float32

    def __str__(self):
        parts = [self.library, self.family, *self.uses.split(), *self.model, *self.zero]
        return "-".join([*parts, *self.options, str(self.dtype).removeprefix("torch.")])

    def has(self, use):
        return use in self.uses.split()


def device():
    return torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")


def ds_config(case):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 100}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": case.dtype == torch.bfloat16},
        "zero_optimization": zero | case.zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def build(case, sharded=False):
    """The model, its optimizer and its scheduler."""
    torch.manual_seed(0)
    config = families.config(case.family, **case.model)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if sharded:
        values = model.state_dict()
        with deepspeed.zero.Init(config_dict_or_path=ds_config(case), dtype=case.dtype):
            model = transformers.AutoModelForCausalLM.from_config(config)
        with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
            model.load_state_dict(values)
    if case.has("lora"):
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    model.to(device())
    for name, parameter in model.named_parameters():
        if case.has("frozen") and ("embed" in name or "mlp" in name):
            parameter.requires_grad_(False)
    if case.has("checkpointing") or case.has("reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": case.has("reentrant")})
    if case.has("graph_break"):
        for block in model.model.layers:
            block.mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [{"params": list(trained.values())}]
    if case.has("groups"):
        norms = [p for name, p in trained.items() if "norm" in name]
        matrices = [p for name, p in trained.items() if "norm" not in name]
        groups = [{"params": matrices}, {"params": norms, "weight_decay": 0, "lr": 0.01}]
    if case.has("sgd"):
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    else:
        # With a smaller eps, Adam turns the rounding of a tiny gradient into a full step.
        optimizer = torch.optim.AdamW(groups, lr=0.002, weight_decay=0.1, eps=1e-5)
    return model.train(), optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def batch(case, index):
    draw = torch.Generator().manual_seed(100 * index + dist.get_rank())
    length = 9 + (3 * index + dist.get_rank()) % 7 if case.has("lengths") else 16
    tokens = torch.randint(1, 256, (2, length), generator=draw).to(device())
    if not case.has("masks"):
        return {"input_ids": tokens, "labels": tokens}
    mask = torch.ones_like(tokens)
    mask[0, -3:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask == 1, -100)}


def start_plain(case):
    """What to call, the backward pass, and the end of a step."""
    model, optimizer, scheduler = build(case)

    def update():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return model, lambda loss: (loss / ACCUMULATION).backward(), update


def start_zero3(case, initialize=tuned.initialize):
    model, optimizer, scheduler = build(case, sharded=case.has("zero.Init"))
    engine, *_ = initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        config=ds_config(case),
        **case.options,
    )
    if case.has("late_offload"):
        delay_offload(engine)

    def backward(loss):
        engine.backward(loss)
        engine.step()

    return engine, backward, lambda: None


def delay_offload(engine):
    """The copies to the host start only after a replay has reused the gradients' memory."""
    offload, computed = engine.optimizer.partition_grads, {}

    def after_a_pause(parameters, pieces):
        torch.cuda._sleep(100_000_000)  # cycles, on the stream of the copies
        return offload(parameters, pieces)

    def after_overwriting(parameters, pieces):  # a CPU has neither streams nor replays
        for parameter in parameters:
            computed.pop(parameter).fill_(torch.nan)
        return offload(parameters, pieces)

    if device().type == "cuda":
        engine.optimizer.partition_grads = after_a_pause
        return
    for parameter in engine.module.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: computed.update({p: p.grad}))
    engine.optimizer.partition_grads = after_overwriting


def with_fixed_addresses():
    """As for CUDA graphs."""
    return mock.patch.object(
        sharding, "FsdpScheduler", lambda *given, **_: units.FsdpScheduler(*given, True)
    )


def start_fsdp2(case):
    model, optimizer, scheduler = build(case)
    with contextlib.ExitStack() as stack:
        if case.has("staged"):  # as if the blocks were replayed, which needs a GPU
            stack.enter_context(with_fixed_addresses())
        model, optimizer = tuned.fully_shard(
            model, optimizer, dtype=case.dtype, clip=CLIP, **case.options
        )

    def update():
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return model, lambda loss: (loss / ACCUMULATION).backward(), update


START = {"zero3": start_zero3, "fsdp2": start_fsdp2}


def train(case, model, backward, update, steps=range(STEPS)):
    losses = []
    for step in steps:
        for index in range(step * ACCUMULATION, (step + 1) * ACCUMULATION):
            torch.manual_seed(index + 10 * dist.get_rank())  # for dropout
            loss = model(**batch(case, index)).loss
            backward(loss)
            losses.append(loss.item())
        update()
        if case.has("evaluation"):
            losses += evaluate(case, model)
    return losses


@torch.no_grad()
def evaluate(case, model):
    """The loss, and the scores of generated tokens."""
    model.eval()
    inputs = batch(case, 99)
    generated = model.generate(
        inputs["input_ids"][:, :4],
        min_new_tokens=2,
        max_new_tokens=2,
        output_logits=True,
        return_dict_in_generate=True,
    )
    loss = model(**inputs).loss  # second, or it would gather the weights for `generate`
    model.train()
    return [loss.item(), *(logits.max().item() for logits in generated.logits)]


def compare(case):
    reference, *steps = start_plain(case)
    expected = train(case, reference, *steps)
    model, *steps = START[case.library](case)
    losses = train(case, model, *steps)
    found = {"losses": losses, "expected": expected, "not_tuned": tuned.not_tuned(model)}
    if case.has("reloaded"):
        forget_and_reload(case, model)
    with tempfile.TemporaryDirectory() as folder:
        tuned.save_pretrained(model, folder)
        if dist.get_rank() == 0:
            found["weight_error"] = weight_error(case, folder, reference)
    return found


def forget_and_reload(case, model):
    saved = {name: value.clone() for name, value in model.state_dict().items()}
    model.load_state_dict({name: torch.zeros_like(value) for name, value in saved.items()})
    with torch.no_grad():
        assert not model(**batch(case, 0)).logits.any()
    model.load_state_dict(saved)


def weight_error(case, folder, reference):
    if case.has("lora"):  # the folder holds the adapters alone
        base, *_ = build(replace(case, uses=""))
        loaded = peft.PeftModel.from_pretrained(base.cpu(), folder, torch_device="cpu")
    else:
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(report.values()), report
    pairs = zip(loaded.state_dict().values(), reference.state_dict().values(), strict=True)
    return max((own - other.cpu()).abs().max().item() for own, other in pairs)


def each(function, cases):
    """One pair of ranks serves many cases. A failure is returned, so that the others still run."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    transformers.utils.logging.disable_progress_bar()
    results = {}
    for name, case in cases.items():
        # DeepSpeed collects all garbage many times, and would walk all earlier cases' engines.
        gc.collect()
        gc.freeze()
        try:
            results[name] = function(case)
        except Exception:
            results[name] = traceback.format_exc()
    return results


def run(cases, count=2, device="cpu"):
    named = {str(case): case for case in cases}
    return ranks.call(each, compare, named, ranks=count, seconds=600, device=device)


def check(results, case, tolerance=1e-5):
    """Returns what was not tuned."""
    for on_rank in results:
        found = on_rank[str(case)]
        assert not isinstance(found, str), found
        assert found["losses"] == pytest.approx(found["expected"], abs=tolerance), found
    assert results[0][str(case)]["weight_error"] < tolerance, results[0][str(case)]
    return results[0][str(case)]["not_tuned"]
