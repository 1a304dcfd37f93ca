"""Somebody's fine-tuning script, under transformers' Trainer or ours."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from transformers.trainer_utils import get_last_checkpoint

from shardbench import trainer
from shardbench.direct import CheckpointError, attach
from support import families, hooks, toy

STEPS = 8


def model(family="qwen3", lora=False, seed=0):
    transformers.set_seed(seed)
    built = transformers.AutoModelForCausalLM.from_config(families.config(family))
    if family == "mixtral":
        built.get_input_embeddings().requires_grad_(False)  # which an export must still have
    return with_lora(built) if lora else built


def resized(tokens, seed=0):
    """The model that was saved in `base`."""
    built = transformers.AutoModelForCausalLM.from_pretrained("base")
    transformers.set_seed(seed)
    built.resize_token_embeddings(tokens, mean_resizing=False)
    return built


def with_lora(built, **options):
    import peft

    usual = {"r": 4, "lora_dropout": 0.1, "target_modules": "all-linear"}
    adapter = peft.LoraConfig(**usual | options)
    return peft.get_peft_model(built, adapter)


def rows(count, seed=0):
    tokens = torch.randint(256, (count, 12), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def deepspeed_config(stage):
    sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    buckets = {"reduce_bucket_size": 10_000}  # the default takes 2 GB
    return dict.fromkeys(sizes, "auto") | {"zero_optimization": {"stage": stage} | buckets}


def on_cpus(with_deepspeed):
    """With `use_cpu` Accelerate leaves DeepSpeed out in silence, and without it sees one rank."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ["ACCELERATE_USE_DEEPSPEED"] = str(with_deepspeed)
    accelerate.PartialState(cpu=not with_deepspeed, backend="gloo")
    return {"use_cpu": not with_deepspeed, "accelerator_config": {"use_configured_state": True}}


def arguments(stage, output_dir="out", **changes):
    """`stage` None is without DeepSpeed."""
    return {
        **on_cpus(with_deepspeed=stage is not None),
        "output_dir": output_dir,
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "optim": "adamw_torch",
        "logging_steps": 1,
        "save_steps": 2,
        "save_total_limit": 1,
        "disable_tqdm": True,
        "deepspeed": None if stage is None else deepspeed_config(stage),
    } | changes


def build(stage, lora=False, kind=trainer.Trainer, family="qwen3", built=None, **changes):
    built = built or model(family, lora)  # before the arguments, which would turn zero.Init on
    args = transformers.TrainingArguments(**arguments(stage, **changes))
    made = kind(model=built, args=args, train_dataset=rows(20), eval_dataset=rows(4, seed=1))
    assert made.is_deepspeed_enabled == (stage is not None)
    assert made.args.world_size == dist.get_world_size()
    made.remove_callback(transformers.PrinterCallback)
    return made


def losses(made):
    return [entry["loss"] for entry in made.state.log_history if "loss" in entry]


def with_the_stock_trainer(stage, lora):
    made = build(stage, lora, transformers.Trainer, output_dir="stock", save_strategy="no")
    made.train()
    return losses(made)


def train(stage, lora, output_dir, kill=None):
    """Resumes as transformers' example scripts do. Returns the first step and all losses.

    `kill` is a seed, from which rank 0 draws a step, and a call to the disk or a time after it.
    """
    made = build(stage, lora, output_dir=output_dir)
    first_steps = []

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            first_steps.append(state.global_step)

        def on_step_end(self, args, state, control, **_):
            if kill is not None and state.is_world_process_zero:
                _arm(made, random.Random(kill))

    made.add_callback(Watcher())
    last = get_last_checkpoint(output_dir) if Path(output_dir).is_dir() else None
    made.train(resume_from_checkpoint=last)
    return first_steps[0] if first_steps else STEPS, losses(made)


def train_on_a_slow_disk(*arguments):
    """Each save is still being written when training comes to the next."""
    hooks.slow_disk(None)
    return train(*arguments)


def _arm(made, draw):
    """After the first save, so that there is a checkpoint to lose, and before the last."""
    if made.state.global_step == STEPS:
        time.sleep(60)  # until the timer fires
    if made.state.global_step != draw.choice([4, 6]):
        return
    made.wait_for_checkpoint()  # or the kill could fall in the save before, which may be the first
    if draw.random() < 0.75:
        toy.die_at_call(draw.randrange(30))
    else:
        threading.Timer(draw.random() / 10, os.kill, (os.getpid(), signal.SIGKILL)).start()


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def refusal_to_resume(stage):
    with pytest.raises(CheckpointError) as error:
        build(stage).train(resume_from_checkpoint=True)
    return " ".join([str(error.value), *error.value.__notes__])


def stop_after_four(stage, lora, kind=trainer.Trainer, changes=None):
    made = build(stage, lora, kind, **changes or {})
    made.add_callback(Stop(4))
    made.train()


def logits(network):
    network.eval()
    with torch.no_grad():
        return network(rows(1)[0]["input_ids"][None]).logits


def train_to_the_end(stage, resume, changes):
    """Returns the last step and the logits. The rate is constant, so every step shows in them."""
    made = build(stage, lr_scheduler_type="constant", **changes)
    last_step = made.train(resume_from_checkpoint=resume).global_step
    return last_step, logits(made.model_wrapped).tolist()


def keep_the_best_and_save_it(stage, lora, family):
    """Returns the logits of the best, which is that of step 4."""
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    made = build(stage, lora, family=family, metric_for_best_model="closeness", **best)
    made.compute_metrics = lambda _: {"closeness": -abs(made.state.global_step - 4)}
    seen = {}

    class Look(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            seen[state.global_step] = logits(made.model_wrapped)

    made.add_callback(Look())
    made.train()
    made.save_model("final")
    dist.barrier()
    return seen[4]


def train_with_new_tokens(stage, tokens, trained):
    made = build(stage, built=with_lora(resized(tokens), modules_to_save=trained), max_steps=2)
    made.train()
    return logits(made.model_wrapped)


def stock_trainer_with_attach(die_after_step=None):
    made = build(3, kind=transformers.Trainer)
    import deepspeed

    initialize = deepspeed.initialize

    def attached(**keywords):
        results = initialize(**keywords)
        attach(results[0])
        return results

    class Die(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == die_after_step:
                os.kill(os.getpid(), signal.SIGKILL)

    deepspeed.initialize = attached
    made.add_callback(Die())
    made.train(resume_from_checkpoint=die_after_step is None)
    return losses(made)


def resume_from_edited_files(lora):
    """The logits under the stock Trainer and under ours."""
    found = []
    for kind in (transformers.Trainer, trainer.Trainer):
        folder = f"edited-{len(found)}"
        made = build(None, lora, kind, output_dir=folder, max_steps=2)
        made.tuning = False  # which would round otherwise
        made.train()
        (file,) = Path(folder).glob("checkpoint-2/*.safetensors")
        save_file({k: v / 2 for k, v in load_file(file).items()}, file, {"format": "pt"})
        made = build(None, lora, kind, output_dir=folder, max_steps=3, save_strategy="no")
        made.tuning = False
        made.train(resume_from_checkpoint=True)
        found.append(logits(made.model).tolist())
    return found
