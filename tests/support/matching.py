"""TRL's SFT and DPO on samples of unequal length, with our Trainer as a base class and without."""

import gc
import random
import traceback
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from shardbench import trainer, tuned
from shardbench.training.contract import structure
from shardbench.training.internals import private_torch
from support import families, other_trainers, own_trainer, sharded_trainer
from support.data import SIZES, SPECIAL

TOLERANCE, SAME = 1e-5, "the same"
METHODS, ENGINES = ("SFT", "DPO"), ("ddp", "zero3", "fsdp2")


class Case(NamedTuple):
    family: str
    settings: dict
    lora: bool = False
    keeps_padding: str | None = None
    """A part of the reason that it must give."""


_NARROW = families.FAMILIES["llama"]
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.1}
CASES = {
    "llama of 16 layers": Case("llama", {"num_hidden_layers": 16}),
    "qwen3": Case("qwen3", {}),
    "qwen2 with LoRA's dropout": Case("qwen2", _NARROW, lora=True),
    "mistral": Case("mistral", {}),
    "gemma2": Case("gemma2", {"attn_logit_softcapping": None}),
    "gemma3": Case("gemma3_text", {}),
    "granite": Case("granite", {}),
    "mixtral": Case("mixtral", _BALANCED),
    "qwen3_moe": Case("qwen3_moe", _BALANCED),
    "deepseek_v3": Case("deepseek_v3", {}),
    "gpt2 with dropout": Case("gpt2", {"embd_pdrop": 0.1, "resid_pdrop": 0.1}),
    "lfm2": Case(
        "lfm2",
        _NARROW | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    ),
}


def _model(case, lora):
    transformers.set_seed(0)
    settings = SIZES | SPECIAL | families.FAMILIES.get(case.family, {}) | case.settings
    config = transformers.AutoConfig.for_model(case.family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return own_trainer.with_lora(model, task_type="CAUSAL_LM") if lora else model


def _models(case, method):
    models = {"model": _model(case, case.lora)}
    if method == "DPO" and not case.lora:
        models["ref_model"] = _model(case, lora=False)
    return models


def _samples(method, count, seed):
    import datasets

    dice = random.Random(seed)
    names = ["prompt", *(["completion"] if method == "SFT" else ["chosen", "rejected"])]

    def words():
        return "".join(f"{dice.randrange(3, 256)} " for _ in range(dice.randint(1, 9)))

    return datasets.Dataset.from_dict({name: [words() for _ in range(count)] for name in names})


def _arguments(engine):
    """All else is TRL's default. The larger epsilon keeps Adam from making steps of rounding."""
    setup = sharded_trainer.on_cpus({} if engine == "fsdp2" else None, engine == "zero3")
    setup["deepspeed"] = own_trainer.deepspeed_config(3) if engine == "zero3" else None
    batches = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 3}
    quiet = {"output_dir": "out", "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    return setup | batches | quiet | {"bf16": False, "learning_rate": 1e-3, "adam_epsilon": 1e-5}


def build(method, is_ours, arguments, **others):
    import trl

    stock = getattr(trl, f"{method}Trainer")
    kind = type("Own", (stock, trainer.Trainer), {}) if is_ours else stock
    made = kind(args=getattr(trl, f"{method}Config")(**arguments), **others)
    made.remove_callback(transformers.PrinterCallback)
    return made


def train_and_count(made):
    """Returns how many positions the first block computed in forward passes, over all ranks."""
    block, count = structure.find_blocks(made.model)[0], torch.tensor(0)
    call = torch.nn.Module._call_impl

    def counting(module, *arguments, **keywords):
        if module is block and torch.is_grad_enabled() and not private_torch.in_backward():
            count.add_(arguments[0].shape[:-1].numel())
        return call(module, *arguments, **keywords)

    # For a hook, or a wrapper of the block's own code, the tuning would keep the padding.
    with mock.patch.object(torch.nn.Module, "_call_impl", counting):
        made.train()
    dist.all_reduce(count)
    return int(count)


def _run(models, method, engine, is_ours):
    data = {"train_dataset": _samples(method, 36, 0), "eval_dataset": _samples(method, 8, 1)}
    arguments = _arguments(engine) | {"eval_strategy": "steps", "eval_steps": 3}
    tokenizer = other_trainers._tokenizer()
    made = build(method, is_ours, arguments, **models, **data, processing_class=tokenizer)
    assert (made.is_deepspeed_enabled, made.is_fsdp_enabled) == (
        engine == "zero3",
        engine == "fsdp2",
    )
    assert made.args.world_size == dist.get_world_size()
    positions = train_and_count(made)
    found = sharded_trainer.seen(made)
    if engine == "zero3":  # Trainer counts the weights that happen to be gathered
        del found["total_flos at step 3"]
    return found, positions


def compare(name, method, engine):
    """Returns the largest difference, which is relative for values above 1."""
    import datasets

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    case = CASES[name]
    unset_hf_deepspeed_config()  # or an earlier case would have these sharded as they are built
    stock, ours = _models(case, method), _models(case, method)
    start = {key: value.clone() for key, value in stock["model"].state_dict().items()}
    expected, slots = _run(stock, method, engine, is_ours=False)
    found, positions = _run(ours, method, engine, is_ours=True)

    assert max((expected[key] - start[key]).abs().max() for key in start) > 100 * TOLERANCE
    assert {"loss at step 3", "grad_norm at step 3", "eval_loss at step 3"} <= expected.keys()
    torch.testing.assert_close(found, expected, rtol=TOLERANCE, atol=TOLERANCE)
    reasons, tokens = tuned.not_tuned(ours["model"]), expected["num_tokens at step 3"]
    assert slots > 1.1 * tokens
    if case.keeps_padding:
        assert (positions, case.keeps_padding in reasons["padding"]) == (slots, True), reasons
    else:
        assert reasons.keys() <= {"merging"}, reasons
        # The first of six passes shows that the balancing loss reads no padding, and so keeps it.
        kept = (slots - tokens) / 3 if "output_router_logits" in case.settings else 0
        assert tokens <= positions <= tokens + kept, (tokens, positions, slots)
    shares = [(found[key] - value).abs() / (1 + value.abs()) for key, value in expected.items()]
    return max(share.max().item() for share in shares)


def compare_all(cases):
    """In one process, which imports TRL once. DeepSpeed would collect all garbage many times."""
    outcomes = {}
    for case in cases:
        try:
            with mock.patch.object(gc, "collect"):
                outcomes[case] = f"{SAME}, to {compare(*case):.1e}"
        except AssertionError:
            outcomes[case] = f"different\n{traceback.format_exc(-2)}"
    return outcomes
