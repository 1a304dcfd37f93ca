"""Shows whether tensor parallelism may split a model, on a few tokens and fp32 stand-in weights."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardbench.system.errors import RunError
from shardbench.training.checkpointing.state import Cut
from shardbench.training.contract import Call, chain, replay, structure
from shardbench.training.contract.layers import result_of
from shardbench.training.contract.stand_ins import StandIns
from shardbench.training.contract.trial import leaves
from shardbench.training.internals import private_torch, private_transformers
from shardbench.training.tuning import causal_lm

TOKENS = 16
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 5e-2
_CHANGES_THE_MODEL = (
    "split by tensor parallelism, the model computes other values or gradients. It must use a "
    "linear layer only by calling it. Under a tp_plan it must take its number of heads from the "
    "width of what the layer returns, and use that for nothing but the next split layer"
)


class TensorTrial:
    def __init__(self, model: nn.Module, example: Call, device: torch.device) -> None:
        self.model, self._example, self._device = model, example, device
        self._stand_ins = StandIns(torch.float32, device, keeps_scale=True)

    @contextmanager
    def _on_stand_ins(self, weights: Mapping[str, Tensor], training: bool) -> Iterator[None]:
        """The model's passes inside it leave no trace."""
        buffers = chain.owned_buffers(self.model).items()
        copies = {name: buffer.to(self._device, copy=True) for name, buffer in buffers}
        with (
            ExitStack() as attention,
            replay.keeping_attributes(self.model),
            replay.in_mode(self.model, training),
            replay.drawing_from(replay.random_state(self._device)),
            private_torch.with_tensors(self.model, {**weights, **copies}),
            torch.compiler.set_stance("force_eager"),
            torch.autocast(self._device.type, enabled=False),
            torch.enable_grad(),
            sdpa_kernel(SDPBackend.MATH),
        ):
            for inner in causal_lm.pretrained_models(self.model):  # flash has no fp32
                if private_transformers.attention_implementation(inner.config) != "eager":
                    attention.enter_context(
                        private_transformers.attending_with(inner.config, "sdpa")
                    )
            yield

    @contextmanager
    def in_evaluation(self) -> Iterator[None]:
        with self._on_stand_ins(self._stand_ins.of(self.model), training=False), torch.no_grad():
            yield

    def _run(self, weights: Mapping[str, Tensor], training: bool = False) -> Tensor:
        with self._on_stand_ins(weights, training):
            return result_of(self.model(*self._example.args, **self._example.kwargs))

    def in_training(self) -> Tensor:
        """The model's result, with a gradient for every weight, and always the same dropout."""
        weights = {n: w.requires_grad_() for n, w in self._stand_ins.of(self.model).items()}
        return self._run(weights, training=True).detach()

    def can_split_logits(self, layer: nn.Module) -> bool:
        """Whether the model treats each of the layer's outputs by itself, and without a weight.

        Of a weight that acts on them, a rank would get only its own logits' share of the gradient.
        """
        weights = {n: w.requires_grad_() for n, w in self._stand_ins.of(self.model).items()}
        halves: list[Tensor] = []

        def second_half(_layer: nn.Module, _args: object, logits: Tensor) -> Tensor:
            halves.append(logits.detach().chunk(2, -1)[1].requires_grad_())
            return halves[0].clone()

        try:
            expected = self._run(weights).detach().chunk(2, -1)[1]
            with layer.register_forward_hook(second_half):
                found = self._run(weights)
            return leaves([found]) == set(halves) and torch.allclose(found, expected, 1e-4, 1e-4)
        except (RuntimeError, IndexError, ValueError):  # it expects all of them
            return False

    def values_and_gradient(self, cuts: Mapping[nn.Parameter, Cut], index: int) -> list[Tensor]:
        """The gradient is that of the first block's input, so it has come through all blocks."""
        weights = self._stand_ins.of(self.model)
        parts: dict[object, Tensor] = {}  # so that equal stand-ins go on sharing their memory
        for name, parameter in chain.owned_parameters(self.model).items():
            if cut := cuts.get(parameter):
                key = parameter.shape, cut
                if key not in parts:
                    parts[key] = cut.take(weights[name], index)
                weights[name] = parts[key]
        inputs: list[Tensor] = []

        def watch(_block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
            call = Call(args, kwargs)
            inputs.append(call.values[0].detach().requires_grad_())
            return call.with_first(inputs[-1].clone())

        first_block = structure.find_blocks(self.model)[0]
        with (  # also for the backward pass, which may run blocks again
            first_block.register_forward_pre_hook(watch, with_kwargs=True),
            self._on_stand_ins(weights, training=False),
        ):
            result = result_of(self.model(*self._example.args, **self._example.kwargs))
            # Not their plain sum, whose gradient a final norm would cancel.
            factors = torch.arange(result.numel(), device=result.device).view_as(result).cos()
            return [result.detach(), *torch.autograd.grad((result * factors).sum(), inputs[0])]

    def require(self, expected: list[Tensor], cuts: Mapping[nn.Parameter, Cut], group: Any) -> None:
        """Raises on all ranks of the group, unless the split model gives what the whole one did."""
        try:
            found = self.values_and_gradient(cuts, dist.get_rank(group))
        except (RuntimeError, IndexError, ValueError) as error:  # the same shapes on every rank
            raise RunError("unsupported", f"{_CHANGES_THE_MODEL} ({error})") from error
        differs = torch.tensor(int(not all(map(agree, found, expected))), device=self._device)
        dist.all_reduce(differs, group=group)
        if differs:
            raise RunError("unsupported", _CHANGES_THE_MODEL)


def agree(ours: Tensor, theirs: Tensor) -> bool:
    tolerance = _ROUNDED_TOLERANCE if replay.rounds_matmuls(ours.device) else _TOLERANCE
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= tolerance * theirs.norm())
