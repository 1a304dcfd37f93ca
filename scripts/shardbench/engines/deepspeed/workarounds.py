"""Every place where we reach into DeepSpeed to avoid a fault. Each has a test that fails once
DeepSpeed no longer needs it (tests/engines/test_workarounds.py)."""

import deepspeed


def skip_shared_memory_operator() -> None:
    """On CPU, DeepSpeed compiles a shared-memory collective even for one rank.

    That takes minutes and a compiler, and its segments outlive a killed rank. Gloo serves instead.
    """
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
