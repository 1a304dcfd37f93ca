"""Somebody's scripts for Trainer's own FSDP2. Each takes the class, and returns what it saw."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardbench import trainer, tuned
from shardbench.training.tuning.merging import Merger
from support import own_trainer

STOCK, OURS = transformers.Trainer, trainer.Trainer


def on_cpus(fsdp_config=None, with_deepspeed=False):
    """Accelerate leaves FSDP out on CPUs, so it is told that they are GPUs. None is for no FSDP."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        os.environ.pop(name, None)
    arguments = own_trainer.on_cpus(with_deepspeed)
    # A move to its own `cpu:0` would copy each batch, as no GPU does, and prevent the merging.
    accelerate.PartialState._shared_state["device"] = torch.device("cpu")
    if fsdp_config is None:
        return arguments
    accelerate.PartialState._shared_state["distributed_type"] = accelerate.DistributedType.MULTI_GPU
    return arguments | {"fsdp": True, "fsdp_config": dict(fsdp_config)}


def rows(count, seed=0):
    """Of unequal lengths."""
    found = own_trainer.rows(count, seed)
    lengths = [4 + 5 * index % 9 for index in range(count)]
    return [{k: v[:n] for k, v in row.items()} for row, n in zip(found, lengths, strict=True)]


def pad(samples):
    tokens = [sample["input_ids"] for sample in samples]
    labels = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-100)
    mask = (labels != -100).long()
    return {"input_ids": labels.clamp(min=0), "attention_mask": mask, "labels": labels}


def build(kind, config=None, model=None, plugin=None, **changes):
    """`plugin` has settings that only Accelerate offers."""
    usual = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    usual |= {"learning_rate": 0.01, "adam_epsilon": 1e-4, "weight_decay": 0.1, "warmup_steps": 1}
    usual |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    usual |= {"max_grad_norm": 0.5, "output_dir": "ours" if kind is OURS else "stock"}
    args = transformers.TrainingArguments(**on_cpus(config or {}) | usual | changes)
    made = kind(
        model=model or own_trainer.model(),
        args=args,
        data_collator=pad,
        train_dataset=rows(20),
        eval_dataset=rows(4, seed=1),
    )
    assert made.accelerator.is_fsdp2
    vars(made.accelerator.state.fsdp_plugin).update(plugin or {})
    made.remove_callback(transformers.PrinterCallback)
    return made


def whole(tensor):
    with tuned._unsharded(tensor) as unsharded:
        return unsharded.detach().clone()


def seen(made):
    """All that was logged, other than times, and the weights."""
    found = {}
    for entry in made.state.log_history:
        for name, value in entry.items():
            if not name.endswith(("runtime", "per_second")):
                found[f"{name} at step {entry['step']}"] = torch.tensor(float(value))
    for module in made.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return found | {
        name: whole(value) for name, value in made.model.state_dict(keep_vars=True).items()
    }


def train(kind, config=None, model=None, why_stock=None, **changes):
    made = build(kind, config, model, **changes)
    made.train()
    assert isinstance(made.model, FSDPModule)
    if kind is OURS:
        reason = tuned.not_tuned(made.model).get("all")
        assert why_stock in reason if why_stock else reason is None, reason
    return seen(made)


def defaults(kind):
    """Ours never takes the gradients or the weights through DTensor's dispatch in a step."""
    if kind is STOCK:
        return train(kind)
    with (
        mock.patch.object(torch.optim.Adam, "_init_group", side_effect=AssertionError),
        mock.patch.object(torch.linalg, "vector_norm", _without_dtensors(torch.linalg.vector_norm)),
    ):
        return train(kind)


def a_hook_on_every_optimizer(kind):
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        train(kind, max_steps=2)
    return len(steps)


def merging(kind):
    share_out = Merger.share_out
    with mock.patch.object(Merger, "share_out", autospec=True, side_effect=share_out) as merged:
        found = train(kind, gradient_checkpointing=True, max_steps=2)
    assert merged.called == (kind is OURS)
    return found


def _without_dtensors(function):
    def checked(tensor, *arguments, **keywords):
        assert not isinstance(tensor, DTensor)
        return function(tensor, *arguments, **keywords)

    return checked


def unclipped_and_kept_gathered(kind):
    config = {"reshard_after_forward": False, "auto_wrap_policy": "NO_WRAP"}
    return train(kind, config, max_grad_norm=0, optim="adamw_torch", lr_scheduler_type="cosine")


def another_optimizer(kind):
    return train(kind, optim="sgd", model=own_trainer.model("llama"))


def offload(kind):
    policy = torch.distributed.fsdp.CPUOffloadPolicy(pin_memory=False)
    return train(kind, {"cpu_offload": True}, plugin={"cpu_offload": policy})


def lora_with_transformers_checkpointing(kind):
    return train(kind, model=own_trainer.model(lora=True), gradient_checkpointing=True)


def weights_only_on_rank_0(kind):
    model = own_trainer.model(seed=dist.get_rank())
    model.model.norm.register_buffer("kept", torch.tensor([1.0 + dist.get_rank()]))
    if dist.get_rank() > 0:
        for module in (model.model.layers[0], model.model.norm):
            module.to("meta")
    return train(kind, {"cpu_ram_efficient_loading": True}, model)


def accelerates_mesh(kind):
    config = accelerate.ParallelismConfig(dp_shard_size=dist.get_world_size())
    return train(kind, parallelism_config=config)


def mixed_precision_upcasts(kind):
    return train(kind, model=own_trainer.model().bfloat16(), bf16=True)


def pure_bf16(kind):
    return train(kind, model=own_trainer.model().bfloat16())


def lora_on_a_bf16_base(kind):
    return train(kind, model=own_trainer.with_lora(own_trainer.model().bfloat16()), bf16=True)


def reduced_in_fp32(kind):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    with mock.patch.object(dist, "reduce_scatter_tensor", wraps=dist.reduce_scatter_tensor) as call:
        found = train(kind, plugin={"mixed_precision_policy": policy}, bf16=True)
    if kind is OURS and dist.get_world_size() > 1:
        assert {each.args[0].dtype for each in call.call_args_list} == {torch.float32}
    return found


def fp16_with_an_overflow(kind):
    made = build(kind, fp16=True, optim="adamw_torch", max_steps=4)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**34, backoff_factor=2.0**-24)
    made.accelerator.scaler, made.accelerator.native_amp = scaler, True
    made.train()
    found = seen(made)
    assert not found.pop("grad_norm at step 1").isfinite()
    assert scaler.get_scale() == 2.0**10
    return found


def finer_wrapping(kind):
    config = {"transformer_layer_cls_to_wrap": ["Qwen3MLP"]}
    return train(kind, config, why_stock="each Qwen3MLP")


def ignored_modules(kind):
    model = own_trainer.model()
    model.model.norm.requires_grad_(False)
    plugin = {"ignored_modules": [model.model.norm]}
    return train(kind, model=model, plugin=plugin, why_stock="ignored_modules")


def evaluating_generating_and_training_again(kind):
    made = build(kind, eval_strategy="steps", eval_steps=2, eval_on_start=True)
    made.train()
    found = {f"first {name}": value for name, value in seen(made).items()}
    prompt = rows(1)[0]["input_ids"][None]
    found["generated"] = made.model.generate(prompt, max_new_tokens=3, min_new_tokens=3)
    found["logits"] = torch.tensor(made.predict(rows(4, seed=2)).predictions)
    for is_new in (False, True):
        made.optimizer = None if is_new else made.optimizer
        made.model.reshard()
        made.train()
    return found | seen(made)


def evaluating_before_training(kind):
    made = build(kind)
    made.evaluate()
    before = seen(made)["eval_loss at step 0"]
    made.train()
    assert kind is STOCK or not tuned.not_tuned(made.model)
    return seen(made) | {"before": before}


def the_best_model_is_saved(kind):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "closeness"}
    made = build(kind, eval_strategy="steps", save_strategy="steps", save_steps=1, **best)
    made.compute_metrics = lambda _: {"closeness": -abs(made.state.global_step - 2)}
    made.train()
    made.save_model(folder := f"{made.args.output_dir}/final")
    dist.barrier()
    saved = load_file(f"{folder}/model.safetensors")
    return seen(made) | {f"saved {name}": value for name, value in saved.items()}


def _resume_from_the_other(kind, state_dict_type, lora, config=None):
    config = {"state_dict_type": state_dict_type} | (config or {})
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "output_dir": "both"}
    first = build(STOCK if kind is OURS else OURS, config, own_trainer.model(lora=lora), **saving)
    first.add_callback(own_trainer.Stop(2))
    first.train()
    dist.barrier()
    files = sorted(path.name for path in Path("both/checkpoint-2").iterdir())
    made = build(kind, config, own_trainer.model(lora=lora), **saving)
    made.train(resume_from_checkpoint=True)
    return seen(made) | {name: torch.zeros(()) for name in files}


def resuming_from_full_state(kind):
    return _resume_from_the_other(
        kind, "FULL_STATE_DICT", lora=False, config={"activation_checkpointing": True}
    )


def resuming_from_sharded_state(kind):
    return _resume_from_the_other(kind, "SHARDED_STATE_DICT", lora=False)


def resuming_lora_from_full_state(kind):
    return _resume_from_the_other(kind, "FULL_STATE_DICT", lora=True)


def resuming_lora_from_sharded_state(kind):
    return _resume_from_the_other(kind, "SHARDED_STATE_DICT", lora=True)


@contextmanager
def _in_a_new_folder():
    Path("script").mkdir(exist_ok=True)
    os.chdir("script")
    try:
        yield
    finally:
        os.chdir("..")
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree("script")
        dist.barrier()


def compare(script, tolerance):
    results = []
    for kind in (STOCK, OURS):
        with _in_a_new_folder():
            results.append(script(kind))
    torch.testing.assert_close(*results[::-1], rtol=tolerance, atol=tolerance)
