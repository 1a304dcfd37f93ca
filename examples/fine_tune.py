"""Fine-tunes a causal LM with TRL: alone, with Liger, with Unsloth or with shardbench's Trainer.

    python examples/fine_tune.py MODEL SAMPLES.json --library shardbench

The samples are a list of records. With `chosen` and `rejected` they train by DPO, and else by SFT.
workflow/experiments/rivals.yaml compares the libraries.
"""

# ruff: noqa: E402  (torch reads its variables as it is imported, and Unsloth must precede TRL)

import argparse
import importlib
import json
import os
import shutil
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
add = parser.add_argument
add("model", help="a name on the hub, or a folder")
add("samples", type=Path)
add("--library", choices=["trl", "liger", "unsloth", "shardbench"], default="trl")
add("--batch", type=int, default=8)
add("--accumulation", type=int, default=2)
add("--lora", action="store_true")
add("--keep", action="store_true", help="no gradient checkpointing")
add("--flat", action="store_true", help="padding-free batches, which Unsloth chooses by itself")
add("--no-cudnn", action="store_true", help="its attention builds a plan for each new shape")
add("--fp32", action="store_true", help="fp32 weights under autocast, as ZeRO-3 and FSDP2 have")
add("--sharding", choices=["zero3", "fsdp2"])
add("--memory-gib", type=float, help="the most that torch may reserve on the GPU")
add("--cold", action="store_true", help="first empty this library's cache of compiled kernels")
args = parser.parse_args()
samples = json.loads(args.samples.read_text(encoding="utf-8"))
is_dpo = "chosen" in samples[0]

scratch = Path("results/cache/fine-tune", args.library).absolute()
if args.cold and scratch.exists():
    shutil.rmtree(scratch)
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "inductor")
os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
os.environ["TRITON_CACHE_AUTOTUNING"] = "1"
if os.environ.get("WORLD_SIZE") == "1" and not args.sharding:
    # Under a launcher, Trainer would wrap the model in DDP even for one rank.
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)

if args.library == "unsloth":
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(scratch / "unsloth_compiled_cache")
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    if is_dpo:  # its fp32 norms need its own forward, which TRL's DPO passes by
        os.environ["UNSLOTH_DISABLE_FLOAT32_UPCAST"] = "1"
    from unsloth import FastLanguageModel
elif args.library == "liger":
    importlib.import_module("liger_kernel")  # or its absence would show only after the loading

import datasets
import peft
import torch
import transformers
import trl

if args.library == "shardbench":
    from shardbench.trainer import Trainer
else:
    from transformers import Trainer

try:
    from shardbench_watch import state  # there only in a script job
except ImportError:

    def state(**values):
        pass


class StateLoss(transformers.TrainerCallback):
    def on_log(self, *_, logs, **__):
        state(loss=logs.get("loss"))


class FineTuner(trl.DPOTrainer if is_dpo else trl.SFTTrainer, Trainer): ...


ON_GPU = torch.cuda.is_available()
MATRICES = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
LORA = {"r": 16, "lora_alpha": 16, "target_modules": MATRICES}
ZERO3 = {
    "zero_optimization": {"stage": 3},
    "bf16": {"enabled": "auto"},
    "gradient_clipping": "auto",
    "gradient_accumulation_steps": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def load():
    torch.manual_seed(0)
    if args.library == "unsloth":
        recompute = {"use_gradient_checkpointing": False if args.keep else "unsloth"}
        options = {"max_seq_length": 4096, "load_in_4bit": False, "full_finetuning": not args.lora}
        model, _ = FastLanguageModel.from_pretrained(args.model, **options, **recompute)
        return FastLanguageModel.get_peft_model(model, **LORA, **recompute) if args.lora else model
    dtype = torch.bfloat16 if ON_GPU and not args.fp32 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    if args.lora:
        return peft.get_peft_model(model, peft.LoraConfig(**LORA, task_type="CAUSAL_LM"))
    return model


if args.no_cudnn:
    torch.backends.cuda.enable_cudnn_sdp(False)
if args.memory_gib:
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(args.memory_gib * 2**30 / total)
models = {"model": load()}
if is_dpo and not args.lora:
    models["ref_model"] = load().requires_grad_(False).eval()

optional = {"padding_free": True} if args.flat else {}
if args.sharding == "zero3":
    optional["deepspeed"] = ZERO3
elif args.sharding == "fsdp2":
    optional |= {"fsdp": True, "fsdp_config": {"version": 2}}
config = (trl.DPOConfig if is_dpo else trl.SFTConfig)(
    output_dir=str(scratch / "output"),
    per_device_train_batch_size=args.batch,
    gradient_accumulation_steps=args.accumulation,
    num_train_epochs=1,
    train_sampling_strategy="sequential",  # Unsloth has another seed
    max_length=None,
    bf16=ON_GPU,
    optim="adamw_torch_fused",
    learning_rate=1e-6 if is_dpo else 2e-5,
    lr_scheduler_type="constant",
    warmup_steps=0,
    weight_decay=0.0,
    max_grad_norm=1.0,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_liger_kernel=args.library == "liger",
    gradient_checkpointing=not args.keep,
    **optional,
)
trainer = FineTuner(
    **models,
    args=config,
    train_dataset=datasets.Dataset.from_list(samples),
    processing_class=transformers.AutoTokenizer.from_pretrained(args.model),
    callbacks=[StateLoss()],
)
if args.sharding and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
    raise SystemExit(f"--sharding {args.sharding} needs a GPU, and a launcher such as torchrun")
trainer.train()
