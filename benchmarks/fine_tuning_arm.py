"""One arm of fine_tuning.py, as a process. It imports, and then waits for its turn on the GPU."""

import importlib
import importlib.metadata
import json
import os
import socket
import sys
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fine_tuning_cases import CASES, Case, library_and_flags, real_tokens, samples
from fine_tuning_report import describe_trace

PROFILED_STEPS = 2
PACKAGES = ("torch", "transformers", "trl", "peft", "deepspeed", "liger_kernel", "unsloth")
LORA: dict[str, Any] = {
    "r": 16,
    "lora_alpha": 16,
    "target_modules": [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")],
}
ZERO3 = {
    "zero_optimization": {"stage": 3},
    "bf16": {"enabled": "auto"},
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@dataclass
class Job:
    case: str
    arm: str
    folder: str
    """For this process's own files."""
    model: str
    tokens: str
    """A JSON file with the text's tokens."""
    steps: int
    longest: int
    tuning: Any = None
    profile: bool = False


def import_for(job: Job) -> None:
    """Only what a script has imported before `train`, so that the first step is not flattered."""
    library, _ = library_and_flags(job.arm)
    first = {"unsloth": ["unsloth"], "liger": ["liger_kernel.transformers"]}.get(library, [])
    names = [*first, "datasets", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"]
    if library == "ours":
        names += ["shardbench.trainer", "shardbench.tuned"]
    names.append("deepspeed")  # Accelerate imports it for every Trainer's `__init__`
    for name in names:
        importlib.import_module(name)


def load(job: Job, case: Case) -> Any:
    import torch
    import transformers

    library, flags = library_and_flags(job.arm)
    torch.manual_seed(0)
    if library == "unsloth":
        from unsloth import FastLanguageModel

        recompute = {"use_gradient_checkpointing": False if "keep" in flags else "unsloth"}
        model, _ = FastLanguageModel.from_pretrained(
            job.model,
            max_seq_length=case.longest,
            load_in_4bit=False,
            full_finetuning=case.method != "lora",
            **recompute,
        )
        if case.method == "lora":
            return FastLanguageModel.get_peft_model(model, **LORA, **recompute)
        return model
    is_bf16 = torch.cuda.is_available() and "fp32" not in flags
    dtype = torch.bfloat16 if is_bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)
    if case.method == "lora":
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(**LORA, task_type="CAUSAL_LM"))
    return model


def options_of(job: Job, case: Case) -> dict[str, Any]:
    import torch

    library, flags = library_and_flags(job.arm)
    options = {
        "output_dir": job.folder,
        "per_device_train_batch_size": case.batch,
        "gradient_accumulation_steps": case.accumulation,
        "max_steps": job.steps + PROFILED_STEPS * job.profile,
        "max_length": None,
        "bf16": torch.cuda.is_available(),
        "optim": "adamw_torch_fused",
        "learning_rate": 1e-6 if case.method == "dpo" else 2e-5,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "logging_steps": job.steps // 3,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_liger_kernel": library == "liger",
        "gradient_checkpointing": "keep" not in flags,
    }
    by_flag: dict[str, dict[str, Any]] = {
        "flat": {"padding_free": True},
        "padded": {"padding_free": False},
        "rounded": {"pad_to_multiple_of": 128},
        "zero3": {"deepspeed": ZERO3},
        "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
    }
    for flag in flags:
        options |= by_flag.get(flag, {})
    return options


def make_trainer(job: Job, case: Case, rows: list[dict[str, list[int]]]) -> Any:
    import datasets
    import torch
    import transformers
    import trl

    library, flags = library_and_flags(job.arm)
    if "nocudnn" in flags:
        torch.backends.cuda.enable_cudnn_sdp(False)
    if flags & {"zero3", "fsdp2"}:
        with socket.create_server(("127.0.0.1", 0)) as free:
            os.environ["MASTER_PORT"] = str(free.getsockname()[1])
        os.environ.update(MASTER_ADDR="127.0.0.1", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    models = {"model": load(job, case)}
    members: dict[str, Any] = {"_get_train_sampler": lambda *_: range(len(rows))}
    if case.method == "dpo":
        bases, config = [trl.DPOTrainer], trl.DPOConfig
        models["ref_model"] = load(job, case).requires_grad_(False).eval()
        members["_prepare_dataset"] = lambda _, dataset, *__, **___: dataset  # it takes only text
    else:
        bases, config = [trl.SFTTrainer], trl.SFTConfig
    if library == "ours":
        from shardbench.trainer import Trainer

        bases.append(Trainer)
    trainer = type("InOrder", tuple(bases), members)(
        **models,
        args=config(**options_of(job, case)),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(job.model),
    )
    if library == "ours" and job.tuning is not None:
        trainer.tuning = job.tuning
    in_force = {"zero3": trainer.is_deepspeed_enabled, "fsdp2": trainer.is_fsdp_enabled}
    if missing := [flag for flag in flags if not in_force.get(flag, True)]:
        raise RuntimeError(f"Trainer does not run under {missing[0]} here")
    return trainer


def reading() -> dict[str, Any]:
    """The time once the device is idle, and the totals so far."""
    import torch
    from torch._dynamo.utils import counters

    memory = {}
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        memory = {
            "mallocs": torch.cuda.memory_stats()["num_device_alloc"],
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,
            "allocated_gib": torch.cuda.max_memory_allocated() / 2**30,
        }
    return {"time": time.perf_counter(), "graphs": counters["stats"]["unique_graphs"], **memory}


def facts_of(job: Job, trainer: Any) -> dict[str, Any]:
    """What was in force, read back."""
    import torch

    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    logs = [entry for entry in logs if entry["step"] <= job.steps]
    used = [name for name in PACKAGES if name in sys.modules]
    trained = {str(each.dtype) for each in trainer.model.parameters() if each.requires_grad}
    facts = {
        "losses": [float(entry["loss"]) for entry in logs],
        "tokens_by_trl": logs[-1].get("num_tokens"),
        "padding_free": bool(trainer.args.padding_free),
        "trained_dtype": " ".join(sorted(trained)),
        "layers": trainer.model.config.get_text_config().num_hidden_layers,
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": json.dumps({name: importlib.metadata.version(name) for name in used}),
    }
    if job.arm.startswith("ours"):
        from shardbench import tuned

        try:
            facts["not_tuned"] = json.dumps(tuned.not_tuned(trainer.model))
        except ValueError as error:  # as with `tuning = False`
            facts["not_tuned"] = json.dumps({"all": str(error)})
    return facts


def train(job: Job, memory_gib: float | None) -> None:
    import torch
    import transformers

    if memory_gib:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(memory_gib * 2**30 / total)
    case = replace(CASES[job.case], longest=job.longest)
    rows = samples(case, json.loads(Path(job.tokens).read_text()), job.steps + PROFILED_STEPS)
    trainer = make_trainer(job, case, rows)
    profiler = torch.profiler.profile() if job.profile else None

    def after_step(_args: Any, state: Any, *_: Any, **__: Any) -> None:
        readings.append(reading())
        print(f"step {state.global_step}: {readings[-1]['time'] - readings[-2]['time']:.3f} s")
        if profiler and state.global_step == job.steps:
            profiler.start()
            readings.append(reading())
        elif profiler and state.global_step == job.steps + PROFILED_STEPS:
            profiler.stop()

    clock = transformers.TrainerCallback()
    clock.on_step_end = after_step
    trainer.add_callback(clock)
    readings = [reading()]
    trainer.train()

    size, steps = case.batch * case.accumulation, []
    for step in range(job.steps):
        totals = dict(readings[step + 1])
        seconds = totals.pop("time") - readings[step]["time"]
        tokens = sum(map(real_tokens, rows[step * size : (step + 1) * size]))
        steps.append({"step": step + 1, "seconds": seconds, "tokens": tokens, **totals})
    Path(job.folder, "result.json").write_text(json.dumps(facts_of(job, trainer) | {"log": steps}))
    if profiler:
        trace = Path(job.folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        seconds = readings[-1]["time"] - readings[-1 - PROFILED_STEPS]["time"]
        text = describe_trace(json.loads(trace.read_bytes()), seconds, PROFILED_STEPS)
        Path(job.folder, "profile.txt").write_text(text)


def main(job: Job) -> None:
    try:
        import_for(job)
        Path(job.folder, "ready").touch()
        if turn := sys.stdin.readline():
            train(job, json.loads(turn))
    except Exception as error:
        traceback.print_exc()
        Path(job.folder, "error.txt").write_text(f"{type(error).__name__}: {error}")
    os._exit(0)  # the next arm need not wait for seconds of teardown


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])))
