"""Our convolution and linear attention, in place of the functions that transformers' layers call.

Every family with such layers has its own copy of those functions, under the same names. They know
nothing of records, and compiled blocks would unroll their loops. A trial shows whether a family
means the same by them.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.system.patching import replaced
from shardbench.training.contract import records
from shardbench.training.internals import private_transformers
from shardbench.training.tuning import passes
from shardbench.training.tuning.kernels import linear_attention

_Function = Callable[..., Any]
# With any of these a caller asks for more than ours do.
_ASKS_MORE = (
    *("initial_state", "initial_states", "output_final_state", "return_final_states"),
    *("cu_seqlens", "seq_idx", "z"),
)


class RecurrentLayers:
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._kinds = {type(layer) for layer in records.recurrent_layers(blocks)}
        homes = {sys.modules[base.__module__] for kind in self._kinds for base in kind.__mro__}
        self._homes = [home for home in homes if home.__name__.startswith("transformers.models.")]

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def _calls(self, name: str) -> bool:
        return any(hasattr(home, name) for home in self._homes)

    def take_records(self) -> bool:
        """Whether ours stand for all that they do along a row. A run's trial decides."""
        return self._calls("causal_conv1d_fn") and not self._calls("mamba_selective_scan")

    @cached_property
    def have_their_kernel(self) -> bool:
        """transformers gives Mamba 2 to its authors' package, where that is installed."""
        return self._calls("mamba2_chunk_scan") and find_spec("mamba_ssm") is not None

    @cached_property
    def why_slow(self) -> str | None:
        """Of those that keep their own scan."""
        names = " and ".join(sorted(kind.__name__ for kind in self._kinds))
        if self._calls("mamba_selective_scan"):
            advice = f"{names} runs its reference scan. On a GPU, pip install mamba-ssm"
            return None if find_spec("mamba_ssm") else advice
        return None if self.take_records() else f"{names} runs its own code, and no known kernel"

    @contextmanager
    def with_our_kernels(self) -> Iterator[None]:
        with ExitStack() as stack:
            # torch 2.11 tells compiled code that it is being exported, so it would take references.
            stack.enter_context(private_transformers.taking_references(passes.current.is_trial))
            for home in self._homes:
                for name in _OURS.keys() & vars(home).keys():
                    stack.enter_context(replaced(home, name, _in_place_of(home, name)))
            yield


@cache  # compiled code is guarded by the function's identity
def _in_place_of(home: ModuleType, name: str) -> _Function:
    stock, ours = getattr(home, name), _OURS[name]

    def either(*args: Any, **kwargs: Any) -> Any:
        for option in _ASKS_MORE:
            if kwargs.get(option) is not None and kwargs[option] is not False:
                return stock(*args, **kwargs)
        return ours(stock, *args, **kwargs)

    return either


def _bounds() -> Tensor | None:
    return passes.current.row.records.bounds if passes.current.row else None


def _convolution(
    stock: _Function,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **others: Any,
) -> Any:
    """Of (row, channel, token). As a sum of shifted copies, which the compiler fuses into one
    kernel with what follows, and without the two transposes around cuDNN's."""
    row = passes.current.row
    is_known = activation in (None, "silu", "swish") and others.get("dilation", 1) == 1
    if not is_known or not (row or torch.compiler.is_compiling() or passes.current.is_trial):
        return stock(hidden, weight, bias, activation=activation, **others)
    length, taps = hidden.shape[-1], weight.shape[-1]
    padded = F.pad(hidden.transpose(1, 2), (0, 0, taps - 1, 0))
    output = padded[:, taps - 1 :] * weight[:, -1].float()
    for back in range(1, taps):
        earlier = padded.narrow(1, taps - 1 - back, length)
        if row:
            earlier = earlier.where(row.places[:, None] >= back, 0)
        output = output + earlier * weight[:, -1 - back].float()
    if bias is not None:
        output = output + bias
    return (F.silu(output) if activation else output).to(hidden.dtype).transpose(1, 2)


def _delta_rule(
    _stock: _Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **_others: Any,
) -> tuple[Tensor, None]:
    """`g` has one decay for each head, or for each channel of its keys."""
    dtype, query, key = query.dtype, query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (own * (own.square().sum(-1, True) + 1e-6).rsqrt() for own in (query, key))
    query, decay = query * query.shape[-1] ** -0.5, g if g.dim() == 4 else g[..., None]
    output = linear_attention.attend(query, key, value, decay, beta[..., None], _bounds())
    return output.to(dtype), None


def _mamba2_scan(
    _stock: _Function,
    hidden: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **_others: Any,
) -> Tensor:
    """It is linear attention in which C asks, B is the key, and the step scales the rest."""
    step = dt.float() if dt_bias is None else dt.float() + dt_bias
    step = (F.softplus(step) if dt_softplus else step).clamp(*dt_limit)[..., None]
    value = (hidden * step).to(hidden.dtype)
    output = linear_attention.attend(C, B, value, A[:, None] * step, None, _bounds()).float()
    return output if D is None else output + D[:, None] * hidden.float()


_OURS: dict[str, _Function] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    # Without an output from this one, a layer calls the convolution and the scan.
    "mamba2_split_conv1d_scan_combined": lambda *_args, **_kwargs: None,
}
