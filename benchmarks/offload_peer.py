"""Shape B with clipping under 12 GiB: Mobius beside RoundPipe, on the same layers and batch.

RoundPipe is under the LGPL and is no dependency of shardbench. Install it for this script only:
`pip install roundpipe==0.1.1`. Each side runs in a process of its own, with nothing compiled.
"""

import statistics
import subprocess
import sys
import time

import torch
from torch import nn

from shardbench.mobius import Mobius
from shardbench.models import attention, factory
from shardbench.training.optim.clipping import squared_norms
from shardbench.watch.notes import host_peak
from support.experiments import one_run

SHAPE = {"layers": 32, "hidden": 2560, "heads": 32, "vocab": 50304, "tied": False}
BATCH = 16, 512
LIMIT = 12 << 30
LR, CLIP = 1e-4, 1.0
WARM_UP, STEPS = 3, 11


class Positioned(nn.Module):
    """A layer of the model, as one from a tensor to a tensor."""

    def __init__(self, layer, is_block):
        super().__init__()
        self.layer, self.is_block = layer, is_block

    def forward(self, values):
        places = attention.places(values, None)
        return self.layer(values, places if self.is_block else places.positions)


def mean_loss(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class Loss(nn.Sequential):
    def forward(self, hidden, labels):
        return mean_loss(super().forward(hidden), labels)


def build():
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = factory.build(one_run(model=SHAPE, seq_len=BATCH[1]).settings.model)
    model.to("cpu", torch.bfloat16)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(LIMIT / total)
    body = [
        Positioned(model.embedding, False),
        *(Positioned(block, True) for block in model.blocks),
    ]
    return body, (model.head.norm, model.head.logits), *torch.randint(SHAPE["vocab"], (2, *BATCH))


def time_steps(name, step):
    """From one step's start to the next one's, so that updates in the background count."""
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = float(step())
        seconds.append(time.perf_counter() - start)
    print(
        f"RESULT {name}: {statistics.median(seconds[WARM_UP:]):.3f} s a step, loss {loss:.3f}, "
        f"GPU {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB, "
        f"host {host_peak() / 2**30:.0f} GiB",
        flush=True,
    )


def with_mobius():
    body, head, inputs, targets = build()
    batches = list(zip(inputs.chunk(2), targets.chunk(2), strict=True))
    engine = Mobius(
        [*body, Loss(*head)], batches, dtype=torch.bfloat16, memory_limit=LIMIT, clip=CLIP
    )
    time_steps("Mobius", lambda: engine.step(batches, lr=LR))
    engine.close()


def with_roundpipe():
    import roundpipe

    body, head, inputs, targets = build()
    piped = roundpipe.RoundPipe(
        nn.Sequential(*body, nn.Sequential(*head)), optim_dtype=torch.float32
    )
    masters = list(piped.optim_parameters())
    adamw = roundpipe.optim.Adam(masters, lr=LR, weight_decay=0.01, decoupled_weight_decay=True)
    config = roundpipe.RoundPipeRunConfig(num_microbatch=2)

    def update():
        # On a CPU, clip_grad_norm_ takes each norm on one thread, which would slow RoundPipe.
        norm = squared_norms([master.grad for master in masters]).sum().sqrt()
        nn.utils.clip_grads_with_norm_(masters, CLIP, norm.float())
        adamw.step()
        adamw.zero_grad()

    def step():
        loss = piped.forward_backward(
            (inputs,),
            label=targets,
            loss_fn=lambda logits, labels: mean_loss(logits, labels) / 2,
            run_config=config,
        )
        piped.step(update, is_async=False)  # its default trains on weights that are one step old
        return loss

    time_steps("RoundPipe with its default plan", step)
    # It plans from the timings of the steps so far. Its own default is 0.6 of the GPU's memory.
    config.execute_plan = roundpipe.ModelExecutePlan.auto(
        "fused", piped, model_memory_limit=0.6 * LIMIT / 2**30
    )
    time_steps("RoundPipe with its automatic plan", step)
    piped.synchronize()


SIDES = {"mobius": with_mobius, "roundpipe": with_roundpipe}

if __name__ == "__main__":
    if sys.argv[1:]:
        SIDES[sys.argv[1]]()
    else:
        for side in SIDES:
            subprocess.run([sys.executable, __file__, side], check=True)
