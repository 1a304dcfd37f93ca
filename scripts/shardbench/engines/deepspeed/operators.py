"""Builds DeepSpeed's C++ operators once, before anything is timed."""

import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from shardbench.engines.deepspeed import stock_writer
from shardbench.engines.deepspeed.config import uses_deepspeed_adam
from shardbench.engines.protocol import Setup
from shardbench.specs.engines.deepspeed import DeepSpeedSettings
from shardbench.system import locks
from shardbench.system.errors import RunError
from shardbench.system.files import digest_value, user_cache
from shardbench.system.host import cpu_info
from shardbench.training.internals import deepspeed_workarounds

_REQUIREMENTS = {
    "AsyncIOBuilder": "NVMe offload and the fast writer need a C++ compiler and libaio-dev",
    "GDSBuilder": "gds needs the CUDA toolkit with cuFile",
    "UtilsBuilder": "the fast writer needs a C++ compiler",
    "CPUAdamBuilder": "an offloaded AdamW needs a C++ compiler and the CUDA toolkit",
    "ReflowCPUAdamBuilder": "reflow needs a C++ compiler and an x86 CPU with AVX2",
    "QuantizerBuilder": "ZeRO++'s quantisation needs a C++ compiler and the CUDA toolkit",
    "FusedAdamBuilder": "stock DeepSpeed's AdamW needs a C++ compiler and the CUDA toolkit",
}


def load(setup: Setup[DeepSpeedSettings]) -> None:
    """Builds the operators that this run needs, or raises `RunError` with what is missing."""
    writer, on_gpu = stock_writer.spec_of(setup), setup.device.type == "cuda"
    builders = []
    if setup.settings.uses_nvme or (writer and writer.uses_aio):
        builders.append("AsyncIOBuilder")
    if writer and writer.uses_aio and on_gpu:
        builders.append("UtilsBuilder")
    elif writer and writer.uses_aio:
        deepspeed_workarounds.let_fast_writer_run_on_a_cpu()
    if writer and writer.uses_gds:
        # Without its driver, cuFile would copy through the host under the name of GDS.
        if not on_gpu or not Path("/proc/driver/nvidia-fs").exists():
            raise RunError("unsupported", "gds needs a GPU and the kernel module nvidia-fs")
        os.environ["CUFILE_ALLOW_COMPAT_MODE"] = "false"
        builders.append("GDSBuilder")
    if setup.settings.offload_method == "reflow":
        builders.append("ReflowCPUAdamBuilder")
    elif uses_deepspeed_adam(setup):
        offloaded = setup.settings.offload_optimizer != "none"
        builders.append("CPUAdamBuilder" if offloaded else "FusedAdamBuilder")
    if setup.settings.quantises:
        builders.append("QuantizerBuilder")
    for builder in builders:
        _load(builder, setup.device)
    # From 0.20.4 on, the timed conversion for another number of ranks builds this one if it can.
    converts = writer and setup.settings.resume_ranks_per_node and setup.settings.zero_stage > 0
    if converts and find_spec("deepspeed.checkpoint.aio_io"):
        with suppress(RunError):
            _load("AsyncIOBuilder", setup.device)


def _cache(device: torch.device) -> Path:
    """One folder for each installation and kind of node: operators are built with -march=native."""
    if "TORCH_EXTENSIONS_DIR" not in os.environ:
        chip = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        software = [sys.version, torch.__version__, deepspeed.__version__, deepspeed.__file__]
        key = digest_value([software, cpu_info("flags") or cpu_info("Features"), chip])
        os.environ["TORCH_EXTENSIONS_DIR"] = str(user_cache("operators") / key)
    return Path(os.environ["TORCH_EXTENSIONS_DIR"])


def _load(name: str, device: torch.device) -> None:
    cache = _cache(device)
    cache.mkdir(parents=True, exist_ok=True)
    builder = get_accelerator().create_op_builder(name)
    operators = [builder.name]
    if name == "AsyncIOBuilder":
        operators.append("pin_memory")
    # torch guards a build with a plain file, which outlives a killed build and makes the next one
    # wait for ever. This lock dies with its process, so whoever holds it may remove that file.
    with locks.exclusive(cache / f"{builder.name}.lockf"):
        for operator in operators:
            (cache / operator / "lock").unlink(missing_ok=True)
        try:
            builder.load()
        except Exception as error:  # DeepSpeed raises bare Exception for a toolkit mismatch
            print(error, file=sys.stderr)
            raise RunError(
                "unsupported",
                f"cannot build DeepSpeed's {builder.name} operator: {_REQUIREMENTS[name]}",
            ) from error
