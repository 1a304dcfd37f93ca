"""Every place where we reach into DeepSpeed to avoid a fault.

Each has a test that fails once the fault is gone, in tests/engines/test_workarounds.py or, for
loading, tests/jobs/test_resume.py.
"""

import os
from types import SimpleNamespace
from typing import Any

import torch


def install() -> None:
    skip_shared_memory_operator()
    skip_dummy_step()


def skip_shared_memory_operator() -> None:
    """On CPU, DeepSpeed compiles a shared-memory collective even for one rank.

    That takes minutes and a compiler, and its segments outlive a killed rank. Gloo serves instead.
    """
    import deepspeed

    # Reading the table would first probe every operator, and nothing asks about the others.
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False


def skip_dummy_step() -> None:
    """In 16 bits, stage 0 takes one step with zero gradients to allocate the optimizer's state.

    That advances Adam's bias correction, so the losses part from those of every other stage.
    """
    from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
    from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

    for wrapper in (FP16_Optimizer, FP16_UnfusedOptimizer):
        wrapper.initialize_optimizer_states = lambda _: None


def let_fast_writer_run_on_a_cpu() -> None:
    """It needs page-locked memory. DeepSpeed 0.20.3 also loads an operator that the CPU accelerator
    lacks, for a method that we never call."""
    from deepspeed.io import fast_file_writer

    os.environ["DS_PIN_MEMORY_BACKEND"] = "native"
    operator = SimpleNamespace(cast_to_byte_tensor=None)
    fast_file_writer.UtilsBuilder = lambda: SimpleNamespace(load=lambda: operator)


def one_writer_for_shared_state(engine: Any) -> None:
    """Below stage 3 the ranks are meant to share the writing of each file, but only a patched
    torch.save does. Otherwise all write all of it, and `fast` under names that nothing loads."""
    if engine.zero_optimization_stage() < 3:
        engine.checkpoint_engine.optimize_dp_state = False
        engine.save_non_zero_checkpoint = engine.global_rank == 0


def replay_cpu_adam(optimizer: Any) -> None:
    """CPUAdam multiplies up the powers of its betas step by step, outside its saved state. After a
    load it takes them with pow, which rounds otherwise. So take it through the steps again."""
    if type(optimizer).__name__ != "DeepSpeedCPUAdam":
        return
    steps = max((int(state.get("step", 0)) for state in optimizer.state.values()), default=0)
    dummies = [torch.zeros(1) for _ in range(4)]  # a weight, its gradient and its two moments
    lr, eps, weight_decay, bias_correction = 0, 1, 0, True
    distinct_betas = dict.fromkeys(tuple(group["betas"]) for group in optimizer.param_groups)
    for step in range(1, steps + 1):
        for betas in distinct_betas:
            optimizer.ds_opt_adam.adam_update(
                optimizer.opt_id, step, lr, *betas, eps, weight_decay, bias_correction, *dummies
            )
