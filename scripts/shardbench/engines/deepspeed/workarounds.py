"""Every place where we reach into DeepSpeed to avoid a fault.

Each has a test in tests/engines/test_workarounds.py that fails once the fault is gone.
"""

import deepspeed
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer


def install() -> None:
    skip_shared_memory_operator()
    skip_dummy_step()


def skip_shared_memory_operator() -> None:
    """On CPU, DeepSpeed compiles a shared-memory collective even for one rank.

    That takes minutes and a compiler, and its segments outlive a killed rank. Gloo serves instead.
    """
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def skip_dummy_step() -> None:
    """In 16 bits, stage 0 takes one step with zero gradients to allocate the optimizer's state.

    That advances Adam's bias correction, so the losses part from those of every other stage.
    """
    for wrapper in (FP16_Optimizer, FP16_UnfusedOptimizer):
        wrapper.initialize_optimizer_states = lambda _: None
