"""Counts the FLOPs of a transformers model by running its forward pass on fake tensors.

So the count follows from the family's own code, whatever its attention or its experts look like.
Weights and activations are fake: they have a shape, but no memory and no values. Token ids,
positions and a router's choices are real, so that code which branches on them still runs.
"""

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import flop_registry

from shardbench.models.activations import Activations
from shardbench.training.contract import structure
from shardbench.training.internals import private_torch
from shardbench.training.internals.private_torch import (
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
)
from shardbench.training.tuning.experts import stack

aten = torch.ops.aten
ATTENTION = "shardbench_counted"
"""The name under which transformers finds our stand-in for its attention."""
_TIMEOUT_SECONDS = 120
_MANY_OPERATORS = 500  # a block that runs more counts as slow
_LARGEST_REAL = 1 << 22  # in elements; a larger tensor is made fake
_FACTORIES = (aten.zeros, aten.ones, aten.full, aten.empty)
_COPIES_OR_NORMS = re.compile("embedding|index|gather|copy|cat|stack|repeat|norm|softmax|mean|sum")
_PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)


class Count(NamedTuple):
    """The FLOPs of one sample's forward pass."""

    blocks: int
    total: int
    attention: int
    """The part in which no weight takes part."""
    traced: dict[str, float]
    """The fields of `BlockTrace`, from the same pass. `count_plain` traces no activations."""


class _Routing(NamedTuple):
    tokens: int
    experts: int
    chosen: int


class _Counter(TorchDispatchMode):
    """Sees every operator that runs, and adds up the FLOPs."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.fake_mode = fake_mode
        self.flops = 0
        self.attention_flops = 0
        self.uncounted: set[str] = set()
        self.operators = 0
        self.activations = Activations()
        self._routing: _Routing | None = None
        self._deadline = time.monotonic() + _TIMEOUT_SECONDS

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError(f"one pass on fake tensors takes over {_TIMEOUT_SECONDS} s")
        self.operators += 1
        kwargs = kwargs or {}
        operator = func.overloadpacket
        if operator in _FACTORIES and torch.Size(args[0]).numel() > _LARGEST_REAL:
            with self.fake_mode:
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if operator is aten.topk and isinstance(args[0], FakeTensor):
            values, indices = result  # taken for a router's choice of experts
            return values, self._route(args[0], indices)
        if operator in _PRODUCTS:
            left, right = args[-2:]  # addmm and baddbmm take a bias first
            self.flops += self._product_flops(left, right)
        elif operator is private_torch.grouped_mm:
            self.flops += 2 * args[0].shape[-1] * result.numel()
        elif operator in flop_registry:
            self.flops += flop_registry[operator](*args, **kwargs, out_val=result)
        elif _may_multiply_by_weights(func, args):
            self.uncounted.add(str(operator))
        return result

    def _route(self, scores: Tensor, indices: Tensor) -> Tensor:
        """Real choices in place of fake ones, with the same load on every expert."""
        experts, chosen = scores.shape[-1], indices.shape[-1]
        if indices.shape[:-1] != scores.shape[:-1] or indices.numel() > _LARGEST_REAL:
            return indices
        self._routing = _Routing(scores.shape[:-1].numel(), experts, chosen)
        return (torch.arange(indices.numel()) % experts).view(indices.shape)

    def _product_flops(self, left: Tensor, right: Tensor) -> int:
        if left.shape[-1] == 1:  # an outer product, such as rotary angles, adds nothing up
            return 0
        flops = 2 * left.numel() * right.shape[-1]
        # Some families run every expert on every token, and weigh the unchosen ones with zero.
        routing = self._routing
        viewed = private_torch.viewed_tensor(right)
        is_weight = isinstance(right, nn.Parameter) or isinstance(viewed, nn.Parameter)
        if routing and is_weight and left.shape[:-1] == (routing.experts, routing.tokens):
            return flops * routing.chosen // routing.experts
        if not routing and not is_weight:  # an expert's weights may be copies that it has picked
            self.attention_flops += flops
        return flops


def _may_multiply_by_weights(func: Any, args: Any) -> bool:
    """Whether an operator takes a matrix of weights, and does more than look at or copy it."""
    is_pointwise = torch.Tag.pointwise in func.tags
    if func.is_view or is_pointwise or func.namespace == "prim":
        return False
    if _COPIES_OR_NORMS.search(func.name()):
        return False
    leaves = private_torch.tree_leaves(args)
    return any(isinstance(leaf, nn.Parameter) and leaf.dim() > 1 for leaf in leaves)


class _Attention:
    """Stands in for the attention kernel, since only the mask knows a layer's window."""

    def __init__(self, counter: _Counter) -> None:
        self.calls = 0
        self._counter = counter
        self._windows: dict[Tensor, int | None] = {}

    def mask(self, *, batch_size: int, kv_length: int, **options: Any) -> Tensor:
        with self._counter.fake_mode:
            mask = torch.zeros(batch_size, 1, kv_length, kv_length, dtype=options["dtype"])
        self._windows[mask] = options.get("local_size")
        return mask

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *args: Any,
        **options: Any,
    ) -> tuple[Tensor, None]:
        self.calls += 1
        batch, heads, length, width = query.shape
        if heads % key.shape[1]:
            raise ValueError(f"{key.shape[1]} key-value heads do not divide {heads} heads")
        window = self._windows.get(attention_mask, options.get("sliding_window"))
        keys = min(key.shape[2], window or key.shape[2])
        # Two matmuls: the queries with the keys, and the scores with the values.
        flops = 2 * batch * heads * length * keys * (width + value.shape[-1])
        self._counter.flops += flops
        self._counter.attention_flops += flops
        output = query.new_empty(batch, length, heads, value.shape[-1])
        activations, inputs = self._counter.activations, [query, key, value]
        activations.attention(inputs, output)
        if window and window <= key.shape[2]:
            activations.masked_attention(inputs, flops, flops * key.shape[2] // keys)
        activations.unfused_attention(module, inputs, attention_mask, *args, **options)
        return output, None


def count(model: Any, seq_len: int, **arguments: Any) -> tuple[Count, Any]:
    """Also returns the model's output. Takes one on the meta device, and leaves it unusable."""
    counter = _Counter(FakeTensorMode(allow_non_fake_inputs=True))
    _make_fake(model, counter.fake_mode)
    attention = _Attention(counter)
    transformers.AttentionInterface.register(ATTENTION, attention.attend)
    transformers.AttentionMaskInterface.register(ATTENTION, attention.mask)
    # A family that cannot switch keeps its eager attention, which is counted as it is executed.
    model.set_attn_implementation(ATTENTION)
    blocks = _Blocks(structure.find_blocks(model), counter, attention)
    with torch.no_grad(), counter, counter.activations:
        tokens = torch.ones(1, seq_len, dtype=torch.long)
        output = model.eval()(input_ids=tokens, use_cache=False, **arguments)
    return blocks.count(seq_len), output


def count_plain(model: nn.Module, seq_len: int) -> tuple[Count, Any]:
    """The same for a model that is not transformers'."""
    counter = _Counter(FakeTensorMode(allow_non_fake_inputs=True))
    _make_fake(model, counter.fake_mode)
    blocks = _Blocks(structure.find_blocks(model), counter, _Attention(counter))
    # In training mode and with these kernels, torch's own layers run matmuls that we can count.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False), counter:
        output = model.train()(torch.ones(1, seq_len, dtype=torch.long))
    if counter.uncounted:
        raise NotImplementedError(f"no count of the operator {min(counter.uncounted)}")
    return blocks.count(seq_len), output


def _make_fake(model: nn.Module, mode: FakeTensorMode) -> None:
    for module in model.modules():
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in tensors:
            with mode:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            if isinstance(tensor, nn.Parameter):
                fake = nn.Parameter(fake, requires_grad=False)
            setattr(module, name, fake)


class _Blocks:
    """Adds up the blocks' FLOPs.

    A recurrent block runs operators for each token, which takes long even on fake tensors. So one
    with the `repr` of an earlier one is not run again. A block with attention always runs, since
    its window is not in its `repr`.
    """

    def __init__(
        self, blocks: Sequence[nn.Module], counter: _Counter, attention: _Attention
    ) -> None:
        self.flops = 0
        self._counter, self._attention = counter, attention
        self._slow: dict[str, tuple[int, int, Counter[str], Any]] = {}
        """Of each kind of slow block: its FLOPs, those without weights, its trace and output."""
        self._layers = max(1, len(blocks))
        self._modules = sum(len(list(block.modules())) for block in blocks)
        for block in blocks:
            block.forward = partial(self._forward, repr(block), block.forward)
            for experts in stack.experts_in(block).values():
                experts.register_forward_pre_hook(counter.activations.experts, with_kwargs=True)

    def count(self, seq_len: int) -> Count:
        counter, activations = self._counter, self._counter.activations
        kinds = ["compiled", "dear", "eager", "eager_wide"]
        kinds += ["eager_attention", "eager_attention_wide", "compiled_spared", "eager_spared"]
        tokens = self._layers * seq_len
        traced: dict[str, float] = {}
        for kind in kinds:
            traced[f"{kind}_values"] = activations.totals[kind] // tokens
        if stacked := activations.totals["stacked_experts"]:
            traced["routed_share"] = activations.totals["chosen_experts"] / stacked
        for name in ("scores", "mask_values", "windowed_flops", "masked_flops"):
            traced[name] = activations.totals[name] // tokens
        traced["widest_values"] = activations.widest // seq_len
        traced["operators"] = activations.totals["operators"] // self._layers
        traced["modules"] = self._modules // self._layers
        return Count(self.flops, counter.flops, counter.attention_flops, traced)

    def _forward(self, kind: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        counter = self._counter
        attention_calls_before = self._attention.calls
        flops_before, operators_before = counter.flops, counter.operators
        weightless_before = counter.attention_flops
        totals = counter.activations.totals
        totals_before = totals.copy()
        if kind in self._slow:
            flops, weightless, traced, output = self._slow[kind]
            totals.update(traced)
            counter.flops += flops
            counter.attention_flops += weightless
        else:
            leaves = private_torch.tree_leaves((args, kwargs))
            hidden = next(leaf for leaf in leaves if isinstance(leaf, Tensor))
            with counter.activations.block(hidden):
                output = forward(*args, **kwargs)
            flops = counter.flops - flops_before
        is_slow = counter.operators - operators_before > _MANY_OPERATORS
        has_attention = self._attention.calls != attention_calls_before
        if is_slow and not has_attention:
            weightless = counter.attention_flops - weightless_before
            self._slow[kind] = flops, weightless, totals - totals_before, output
        self.flops += flops
        return output
