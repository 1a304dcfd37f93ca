"""Shape Q in a plain PyTorch loop on one GPU, with and without `tuned.prepare`.

    python benchmarks/plain_loop.py

The weights are in fp32 under bf16 autocast, which is the precision of ZeRO-3 and FSDP2.
"""

import gc
import statistics
import time

import torch
import transformers
from fine_tuning_cases import SHAPES

from shardbench import tuned

STEPS, WARM_UP, MICRO_BATCHES, SHAPE = 13, 3, 4, (2, 1024)


def measure(is_tuned: bool) -> str:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES["qwen3-1.7b"], tie_word_embeddings=True)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        batches = torch.randint(50257, (STEPS, MICRO_BATCHES, *SHAPE))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if is_tuned:
        model, optimizer = tuned.prepare(model, optimizer)
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for step in batches:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for tokens in step:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            (loss / MICRO_BATCHES).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    low, median, high = statistics.quantiles(seconds[WARM_UP:], method="inclusive")
    return (
        f"{median:.3f} s ({low:.3f}-{high:.3f}), {batches[0].numel() / median:,.0f} tokens/s, "
        f"{torch.cuda.max_memory_allocated() / 2**30:.1f} GiB, loss {loss.item():.3f}"
    )


if __name__ == "__main__":
    for name, is_tuned in (("plain", False), ("tuned.prepare", True)):
        print(f"{name}: {measure(is_tuned)}", flush=True)
        gc.collect()
