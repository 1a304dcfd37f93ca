"""Shows whether tensor parallelism may split a model, on a few tokens and fp32 stand-in weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardbench.models.network import Network
from shardbench.training.checkpointing.state import Cut
from shardbench.training.contract import Call, chain, replay
from shardbench.training.contract.stand_ins import StandIns
from shardbench.training.contract.trial import leaves

_TOKENS = 16


class TensorTrial:
    def __init__(self, network: Network, tokens: Tensor) -> None:
        self._network, self._tokens = network, tokens[:1, :_TOKENS]
        self._stand_ins = StandIns(torch.float32, tokens.device, keeps_scale=True)

    def _run(self, weights: Mapping[str, Tensor], *labels: Tensor) -> Tensor:
        with (
            replay.in_mode(self._network, training=False),
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),
        ):
            result: Tensor = torch.func.functional_call(
                self._network, dict(weights), (self._tokens, *labels), tie_weights=False
            )
        return result

    def can_split_logits(self, layer: nn.Module) -> bool:
        """Whether the model treats each of the layer's outputs by itself, and without a weight.

        Of a weight that acts on them, a rank would get only its own logits' share of the gradient.
        """
        weights = {n: w.requires_grad_() for n, w in self._stand_ins.of(self._network).items()}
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

    def loss_and_gradient(self, cuts: Mapping[nn.Parameter, Cut], index: int) -> list[Tensor]:
        """The gradient is that of the first block's input, so it has come through all blocks."""
        weights = self._stand_ins.of(self._network)
        parts: dict[object, Tensor] = {}  # so that equal stand-ins go on sharing their memory
        for name, parameter in chain.owned_parameters(self._network).items():
            if cut := cuts.get(parameter):
                key = parameter.shape, cut
                if key not in parts:
                    parts[key] = cut.take(weights[name], index)
                weights[name] = parts[key]
        inputs: list[Tensor] = []

        def watch(_block: nn.Module, args: Any, kwargs: Any) -> None:
            inputs.append(Call(args, kwargs).values[0].requires_grad_())

        with self._network.blocks[0].register_forward_pre_hook(watch, with_kwargs=True):
            loss = self._run(weights, self._tokens)[0, 0]
        return [loss.detach(), *torch.autograd.grad(loss, inputs[0])]
