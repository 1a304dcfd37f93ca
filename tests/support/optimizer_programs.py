"""Seeded programs that train, save, evaluate and resume, under the stock Trainer and under ours."""

import random
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.training_args import ParallelMode

from shardbench import trainer
from support import families, own_trainer


@dataclass(frozen=True)
class Program:
    optim: str
    bf16: bool = False
    lora: bool = False
    stage: int | None = None
    steps: int = 4
    save_steps: int = 2
    stops: tuple[int, ...] = (2,)
    """After the saves of these steps, a new model and a new Trainer resume."""
    eval_steps: int | None = None
    accumulation: int = 1
    swaps_weights: bool = False
    keeps_the_best: bool = False


def draw(optim, bf16, lora, stage, seed=0):
    choose = random.Random(f"{optim} {bf16} {lora} {stage} {seed}").choice
    save_steps = choose([1, 2, 2])
    eval_steps = choose([None, save_steps])
    return Program(
        optim,
        bf16,
        lora,
        stage,
        steps=2 * save_steps + 1,
        save_steps=save_steps,
        stops=choose([(save_steps,), (2 * save_steps,), (save_steps, 2 * save_steps)]),
        eval_steps=eval_steps,
        accumulation=1 if "layerwise" in optim else choose([1, 1, 2]),
        swaps_weights=stage is None and choose([False, True]),
        keeps_the_best=eval_steps is not None and choose([False, False, True]),
    )


class SwapsWeights(transformers.TrainerCallback):
    """Changes the weights right after a save, unseen by autograd, and back before the update."""

    def on_step_begin(self, args, state, control, model, **_):
        for parameter in model.parameters():
            parameter.data.neg_()

    on_pre_optimizer_step = on_step_begin


class TunedWithTheStockWriter(trainer.Trainer):
    """The tuning rounds otherwise than the stock path, which would hide a writer's small error."""

    def _open_writer(self, _with_memory):
        pass


def _model(program):
    unset_hf_deepspeed_config()  # or the model would be made under the last engine's zero.Init
    transformers.set_seed(0)
    # bitsandbytes and torchao quantise only the state of tensors with 4,096 values or more.
    config = families.config("llama", num_hidden_layers=16, intermediate_size=128)
    dtype = torch.bfloat16 if program.bf16 else torch.float32
    built = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if program.lora:
        built = own_trainer.with_lora(built, target_modules=["up_proj"], r=32)
    return built


def _trainer(kind, program, folder):
    accelerate.state.AcceleratorState._reset_state()
    built = _model(program)
    options = {"optim": program.optim, "max_steps": program.steps, "logging_strategy": "no"}
    options |= {"save_steps": program.save_steps, "save_total_limit": 2, "weight_decay": 0.1}
    options |= {"gradient_accumulation_steps": program.accumulation, "learning_rate": 0.003}
    if program.bf16 and program.stage is not None:
        config = own_trainer.deepspeed_config(program.stage) | {"bf16": {"enabled": True}}
        options |= {"deepspeed": config, "bf16": True}
    if program.optim.startswith("schedule_free"):
        options["lr_scheduler_type"] = "constant"
    if program.optim.startswith(("galore", "apollo")):
        options |= {"optim_target_modules": ["mlp"], "optim_args": "rank=4"}
    if program.eval_steps:
        options |= {"eval_strategy": "steps", "eval_steps": program.eval_steps}
        options["load_best_model_at_end"] = program.keeps_the_best
    # The arguments allow bf16 only on a GPU or with `use_cpu`, which would leave DeepSpeed out.
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        made = own_trainer.build(
            program.stage, kind=kind, built=built, output_dir=folder, **options
        )
    if program.swaps_weights:
        made.add_callback(SwapsWeights())
    return made


def _weights(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return torch.cat([weight.detach().float().flatten() for weight in model.parameters()])


def _play(kind, program):
    """The last weights, and whether the direct writer saved. Or the error."""
    names = [tempfile.mkdtemp(dir=".") if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(names)
    try:
        for number, stop in enumerate([*program.stops, None]):
            made = _trainer(kind, program, names[0])
            made.add_callback(own_trainer.Stop(stop))
            made.train(resume_from_checkpoint=number > 0)
            dist.barrier()
        return _weights(made.model), any(Path(names[0]).glob("*/*.direct"))
    except Exception as error:
        return error, False


def _are_equal(one, other):
    is_tensor = isinstance(other, torch.Tensor)
    return is_tensor and torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def compare(program):
    """The verdict, and the writer that ours used or the error. A verdict in capitals is a fault."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    if "layerwise" in program.optim and dist.get_world_size() == 1:  # they refuse even one DDP rank
        transformers.TrainingArguments.parallel_mode = ParallelMode.NOT_PARALLEL
    expected, _ = _play(transformers.Trainer, program)
    if isinstance(expected, Exception) and program.stops:  # it may still train and save
        verdict, detail = compare(replace(program, stops=(), keeps_the_best=False))
        return verdict, f"without a resume: {detail}"
    if isinstance(expected, Exception):
        return "stock fails", f"{type(expected).__name__}: {str(expected)[:100]}"
    weights, is_direct = _play(trainer.Trainer, program)
    if isinstance(weights, Exception):
        return "OURS FAILS", repr(weights)
    writer = "direct" if is_direct else "stock"
    if _are_equal(weights, expected):
        return "as stock", writer
    reference = TunedWithTheStockWriter
    distance = (weights - expected).norm() / (expected - _weights(_model(program))).norm()
    if _are_equal(weights, _play(reference, program)[0]):
        if distance < (0.25 if program.bf16 else 0.02):
            return "as the stock writer", writer
    # The stock Trainer's resume loses something with some optimizers, and ours need not.
    elif _are_equal(weights, _play(reference, replace(program, stops=()))[0]):
        return "as without a resume", writer
    return "DIFFERENT", f"{writer}, by {distance:.3g} of the update"
