"""compact-state.yaml on a CPU that has no bf16 instructions. It needs data/wikitext-2/ here.

torch's own bf16 products are up to 70 times slower there than its fp32 ones. So these runs
multiply the bf16 values in fp32 and round the result to bf16, which is what a GPU's kernels do.
"""

import os
from functools import partial

import torch

from shardbench.experiment import plan
from support import needs, ranks
from support.experiments import ROOT

KERNELS = torch.library.Library("aten", "IMPL")


def product(operator, *tensors, **options):
    dtype = tensors[0].dtype
    if dtype == torch.bfloat16:
        tensors = [tensor.float() for tensor in tensors]
    # With `out` it is another operator, which we have not replaced.
    return operator(*tensors, **options, out=tensors[0].new_empty(0)).to(dtype)


def multiply_in_fp32(_phase):
    torch.set_num_threads(os.cpu_count())
    torch.backends.cuda.enable_flash_sdp(False)  # the CPU's too, which has products of its own
    for name in ("mm", "addmm", "bmm"):
        KERNELS.impl(name, partial(product, getattr(torch, name)), "CPU")


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    needs.ranks_are_allowed = True
    for run in plan.load(ROOT / "workflow/experiments/compact-state.yaml").runs.values():
        result = ranks.measure_run(run, before=multiply_in_fp32)
        losses, perplexity = result.losses, result.row["eval_perplexity"]
        print(
            f"RESULT {run.settings.optimizer_state}: perplexity {perplexity:.3f}, and the loss "
            f"went from {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps",
            flush=True,
        )
