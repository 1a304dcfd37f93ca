"""Trains a public model's shape from random weights on one GPU, with our tuning or a rival.

    python benchmarks/families.py gpt-oss-20b --layers 2 --vocab 8192 --library shardbench

It prints its own figures. workflow/experiments/families.yaml runs it for every family and library.
Ours is tuned ZeRO-3 with fp32 master weights. The rivals update their bf16 weights in a plain loop.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import transformers
from fine_tuning_cases import SHAPES as DENSE

try:
    from shardbench_watch import state  # there only in a script job
except ImportError:

    def state(**values: object) -> None:
        pass


# fmt: off
SHAPES: dict[str, dict[str, Any]] = {
    **{name: shape | {"tie_word_embeddings": True} for name, shape in DENSE.items()},
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3.5-2b": {
        "model_type": "qwen3_5_text", "num_hidden_layers": 24, "hidden_size": 2048,
        "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 2,
        "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16,
        "vocab_size": 248320, "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 768, "vocab_size": 151936,
    },
    "olmo-hybrid-7b": {"model_type": "olmo_hybrid", "num_hidden_layers": 32},
    "olmoe-1b-7b": {"model_type": "olmoe", "num_hidden_layers": 16, "intermediate_size": 1024},
}
# fmt: on


def flops_per_token(model: Any, seq_len: int) -> float:
    """Six for each weight of a matmul that a token meets, and attention up to its window, with no
    discount for the causal mask. A recurrent layer's scan counts as nothing."""
    config = model.config
    weights = config.vocab_size * config.hidden_size
    for name, weight in model.base_model.layers.named_parameters():
        if weight.dim() == 3 and "experts" in name:
            weights += weight[0].numel() * config.num_experts_per_tok
        elif weight.dim() > 1 and "bias" not in name:
            weights += weight.numel()
    keys = 0
    for kind in getattr(config, "layer_types", None) or ["full"] * config.num_hidden_layers:
        if "linear" not in kind:
            keys += min(seq_len, config.sliding_window) if "sliding" in kind else seq_len
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 6 * weights + 12 * keys * heads * width


def build(args: argparse.Namespace) -> Any:
    shape = SHAPES[args.shape] | {"use_cache": False}
    if args.layers:
        shape["num_hidden_layers"] = args.layers
    if args.vocab:
        shape |= {"vocab_size": args.vocab, "pad_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(**shape)
    if args.library == "liger":
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

        if config.model_type not in MODEL_TYPE_TO_APPLY_LIGER_FN:
            sys.exit(f"Liger has no kernels for {config.model_type}")
        MODEL_TYPE_TO_APPLY_LIGER_FN[config.model_type]()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation=args.attention
    )
    if args.recompute:
        model.gradient_checkpointing_enable()
    return model.train()


def stepper(model: Any, args: argparse.Namespace) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that trains on one step's (micro-batch, row, token), and returns the last loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def plain(micro_batches: torch.Tensor) -> torch.Tensor:
        for ids in micro_batches:
            loss = model(input_ids=ids, labels=ids).loss
            (loss / len(micro_batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    if args.library != "shardbench":
        return plain
    from shardbench import tuned

    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    os.environ.update(alone | {"MASTER_PORT": "0"} | dict(os.environ))
    config = {
        "train_micro_batch_size_per_gpu": args.batch,
        "gradient_accumulation_steps": args.accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3},
    }
    engine = tuned.initialize(model=model, optimizer=optimizer, config=config)[0]

    def ours(micro_batches: torch.Tensor) -> torch.Tensor:
        for ids in micro_batches:
            loss = engine(input_ids=ids, labels=ids).loss
            engine.backward(loss)
            engine.step()
        return loss

    return ours


def measure(args: argparse.Namespace) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        model = build(args)
        size = args.steps, args.accumulation, args.batch, args.seq_len
        batches = torch.randint(model.config.vocab_size, size)
    tokens = batches[0].numel()
    flops, marks = tokens * flops_per_token(model, args.seq_len), [time.perf_counter()]
    step = stepper(model, args)
    for micro_batches in batches:
        state(flops=flops)
        loss = step(micro_batches).item()  # the copy waits for the update too
        marks.append(time.perf_counter())
    timed = [after - before for before, after in pairwise(marks[args.warmup_steps :])]
    seconds = statistics.median(timed)
    figures = {
        "step_seconds": [round(own, 4) for own in (min(timed), seconds, max(timed))],
        "tokens_per_second": round(tokens / seconds),
        "mfu": round(flops / seconds / args.peak_tflops / 1e12, 3) if on_gpu else None,
        "startup_seconds": round(marks[1] - marks[0], 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if on_gpu else None,
        "loss": round(loss, 3),
    }
    if args.library == "shardbench":
        figures["not_tuned"] = sys.modules["shardbench.tuned"].not_tuned(model)
    if args.profile:
        with torch.profiler.profile() as profiler:
            step(batches[0]).item()
        order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        print(profiler.key_averages().table(order, row_limit=40, max_name_column_width=90))
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("shape", choices=SHAPES)
    add("--library", choices=["shardbench", "transformers", "liger"], default="shardbench")
    add("--release", help="the folder scripts/ of another release, to import shardbench from")
    add("--attention", help="transformers' attn_implementation, such as flex_attention")
    add("--layers", type=int, help="by default the shape's own")
    add("--vocab", type=int, help="a small one isolates the blocks")
    add("--seq-len", type=int, default=4096)
    add("--batch", type=int, default=1)
    add("--accumulation", type=int, default=4)
    add("--recompute", action="store_true")
    add("--steps", type=int, default=11)
    add("--warmup-steps", type=int, default=4)
    add("--peak-tflops", type=float, default=989, help="by default an H100's")
    add("--cold", action="store_true", help="with empty caches of compiled and chosen kernels")
    add("--profile", action="store_true", help="prints the kernels of one more step")
    arguments = parser.parse_args()
    if not 1 <= arguments.warmup_steps < arguments.steps:
        parser.error("--warmup-steps must be at least 1, and below --steps")
    if arguments.release:
        if not os.path.isdir(os.path.join(arguments.release, "shardbench")):
            parser.error(f"{arguments.release} has no folder shardbench")
        sys.path.insert(0, arguments.release)
    with tempfile.TemporaryDirectory() as empty:
        for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"):
            if arguments.cold:
                os.environ[cache] = os.path.join(empty, cache)
        print(json.dumps({"arguments": " ".join(sys.argv[1:])} | measure(arguments)))
