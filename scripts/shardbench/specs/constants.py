"""The predictions' constants that come from measurements.

The defaults are starting values, from counts of what the kernels read and write, or from a timing
of the part alone. scripts/refit.py moves them as far as the stored GPU runs ask, and writes
fitted.json, which also says on how many runs each rests.
"""

import json
from dataclasses import dataclass
from pathlib import Path

FITTED_FILE = Path(__file__).with_name("fitted.json")


@dataclass
class Constants:
    # Shares of the probed matmul's rate.
    attention: float = 0.5
    fp8_matmuls: float = 1.6
    flash_attention: float = 326 / 535  # of cuDNN's, in TFLOP/s on an H100 at 32,768 tokens

    # Memory traffic outside the matmuls, in bytes for each byte of a block's saved activations.
    compiled_traffic: float = 5
    eager_traffic: float = 7
    score_traffic: float = 6  # unfused scores, their softmax and its gradient are written and read
    # The same for one logit, for one weight in one pass, and for one weight in the update.
    fused_loss_bytes: float = 8
    plain_loss_bytes: float = 44
    trained_weight_bytes: float = 16  # to gather it, and to add up its gradient
    frozen_weight_bytes: float = 6
    fused_update_bytes: float = 38
    tuned_update_bytes: float = 73
    stock_update_bytes: float = 137
    block_gap_seconds: float = 2e-4  # a GPU is partly idle as a block's kernels start and end

    # Python's time for one block and micro-batch, first from a model too small to compute anything.
    eager_block_seconds: float = 1.6e-3
    operator_seconds: float = 2.4e-5  # for each further operator and its backward pass
    zero3_module_seconds: float = 5.4e-4  # stock ZeRO-3's hooks
    fsdp_hook_seconds: float = 1.5e-3  # stock FSDP2's, for a whole block
    launching: float = 2.05  # times those four, with a GPU's kernels to launch
    zero_compiled_block_seconds: float = 2.1e-3
    fsdp_compiled_block_seconds: float = 2.8e-3
    launch_power: float = 1  # they all grow with the probed time of a launch, to this power
    p_norm: float = 8
    """A GPU computes while Python launches the next kernels, but each has stretches in which it is
    the slower one. So their times are joined by this norm: at 8, up to 9% above their maximum."""

    # Parameters that one core of the host updates in a second, if no probe tells.
    fused_adam_rate: float = 2.8e8  # torch's own, as the probe times it
    mobius_adam_rate: float = 2.8e8
    cpu_adam_rate: float = 1.9e8  # DeepSpeed's
    undone_update_rate: float = 3.3e7  # SuperOffload updates, undoes that and updates again
    fsdp_fused_rate: float = 2.2e8
    fsdp_unfused_rate: float = 1.2e8
    copies_not_hidden: float = 1 / 3  # of those between host and device

    # Memory.
    fp8_activations: float = 0.68  # the matmuls save their inputs in 8 bits
    offloaded_gradient_bytes: float = 10  # copied to be reduced, brought back up, cast to fp32
    pinning: float = 1.2  # pinned buffers are rounded up

    # What a GPU that is only described is taken to do. These are statistics of the stored probes.
    sustained: float = 0.87
    """The share of the best matmul's rate that it keeps up under its power limit."""
    host_copies: float = 0.86
    """The share of PCIe's rate that pinned copies reach."""
    launch_seconds: float = 1e-5
    """In which Python launches a kernel."""
    spread: float = 0.02
    """Between GPUs of one kind: the standard deviation of their matmuls' speed, as a share."""


FITTED = Constants(
    **{name: own["value"] for name, own in json.loads(FITTED_FILE.read_bytes()).items()}
)
