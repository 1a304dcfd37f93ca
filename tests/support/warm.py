"""What the process that ranks are forked from does once, so that each rank need not."""

import gc
import importlib
import sys

# PEFT imports bitsandbytes, which on some CPUs would ask the hub for a kernel through `kernels`.
sys.modules["kernels"] = None
importlib.import_module("bitsandbytes")
del sys.modules["kernels"]
for name in (
    "shardbench.jobs.__main__",
    "shardbench.engines.deepspeed.engine",
    "shardbench.engines.mesh.engine",
    "shardbench.writers.dcp",
    "shardbench.direct",
    "shardbench.mobius",
    "shardbench.tuned",
    "shardbench.trainer",
    "peft",
    "shardbench.models.hf",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "qwen3")),
    "transformers.models.auto.modeling_auto",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.module_inject.auto_ep_layer",
    "shardbench.engines.mobius",
    "shardbench.models.built_in",
    "shardbench.training.tuning.zero.units",
    "torch.utils.cpp_extension",
    "pandas",
    "pytest",
    "support.hooks",
    "support.ranks",
):
    importlib.import_module(name)
assert importlib.import_module("deepspeed.ops").__compatible_ops__  # it probes on first use
gc.freeze()
