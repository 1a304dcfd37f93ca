"""Chooses the attention kernel, and finds out which one really ran."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch.compiler.config
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardbench.engines.protocol import Engine
from shardbench.jobs.profiling import recording
from shardbench.jobs.rank import Rank
from shardbench.models.factory import compiles
from shardbench.models.network import Network
from shardbench.settings.common import SDPA_BACKENDS, Settings
from shardbench.system.errors import RunError
from shardbench.training.internals import private_torch

# torch's operator, or the GPU's kernel: a replayed CUDA graph shows no operators.
_NAMES = {
    "flash": r"_scaled_dot_product_flash_attention|pytorch_flash::flash_fwd",
    "efficient": r"_scaled_dot_product_efficient_attention|fmha_cutlassF",
    "cudnn": r"_scaled_dot_product_cudnn_attention|cudnn.*sdpa",
    "flex": r"triton_tem_fused\w*flex_attention",
    "math": r"_scaled_dot_product_attention_math",
}
REFUSALS = ("no available kernel", "no viable backend")
"""What torch says when the one kernel that is allowed cannot run."""


def only_the_chosen_kernel(settings: Settings) -> AbstractContextManager[object]:
    # The compiler's cache on disk ignores which kernels are allowed. Without a tag, a run would get
    # the kernel of whichever run compiled the same block first.
    torch.compiler.config.cache_key_tag += f"attention={settings.attention}"
    if settings.attention not in SDPA_BACKENDS:
        return nullcontext()
    return sdpa_kernel(getattr(SDPBackend, SDPA_BACKENDS[settings.attention]))


@contextmanager
def kernel_reported(rank: Rank, engine: Engine) -> Iterator[None]:
    """Put it around a step that is not timed."""
    names: set[str] = set()
    with recording(lambda profiler: names.update(private_torch.profiled_names(profiler))):
        yield
    if not all(rank.gather(bool(names))):  # the profiler failed
        return
    seen = {
        kernel for kernel, pattern in _NAMES.items() if any(re.search(pattern, n) for n in names)
    }
    networks = [module for module in engine.network.modules() if isinstance(module, Network)]
    # The tuning's kernels stand in for a family's eager attention.
    is_replaced = bool(seen) and rank.settings.attention == "auto"
    if not is_replaced and any(network.has_eager_attention for network in networks):
        seen.add("eager")
    kernels = "+".join(sorted(set().union(*rank.gather(seen))))

    asked = rank.settings.attention
    if asked == "math" and not kernels and compiles(rank.settings, rank.device):
        kernels = asked  # the compiler takes it apart, and torch was allowed no other
    if asked not in ("auto", kernels):
        ran = kernels or "none of torch's kernels"
        raise RunError("unsupported", f"attention is {asked}, but the model ran {ran}")
    rank.report("attention", {"attention_kernel": kernels or None})
