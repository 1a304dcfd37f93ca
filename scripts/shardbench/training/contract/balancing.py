"""The loss with which a mixture of experts keeps its routers from favouring a few experts.

It is the Switch Transformer's, as transformers computes it: the number of experts, times the sum
over experts of the share of tokens that each gets times its mean probability. Both are means over
all routers. So each router leaves two small vectors, and the head makes the loss from those.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardbench.training.tuning.causal_lm import pretrained_models

_FUNCTION = "load_balancing_loss_func"


def is_offered(model: nn.Module) -> bool:
    """Whether the family adds such a loss, once `output_router_logits` switches it on."""
    return _FUNCTION in inspect.unwrap(type(model).forward).__code__.co_names


class _Recorder:
    """A router's hook. It knows nothing of its place, so all blocks share their compiled code."""

    def __init__(self, index: int) -> None:
        self._index = index
        self.logits: Tensor | None = None
        """Since the last `collect`."""

    def __call__(self, _router: object, _args: object, output: Any) -> None:
        self.logits = output[self._index] if isinstance(output, tuple) else output


class Balancing:
    def __init__(self, model: Any) -> None:
        """Raises `NotImplementedError` if the family has a formula of its own."""

        def setting(*names: str) -> Any:
            for owner in (model, model.config.get_text_config()):
                for name in names:
                    if hasattr(owner, name):
                        return getattr(owner, name)
            raise NotImplementedError(f"{model.config.model_type} has no {names[0]}")

        self._weight = setting("router_aux_loss_coef", "aux_loss_coef")
        self._experts = setting("num_experts", "num_local_experts", "moe_num_experts")
        self._top_k = setting("num_experts_per_tok", "moe_k")
        self._require_same_formula(model)

        self._model, self._routers = model, _routers(model)
        if not self._routers:
            raise NotImplementedError(f"{model.config.model_type} does not name its routers")
        self.shape = torch.Size([len(self._routers), 2, self._experts])
        self._recorders = {path: _Recorder(index) for path, index in self._routers.items()}
        self.carried: Tensor | None = None
        """The statistics of routers that ran in earlier stages."""
        self.of_all_tokens: Callable[[Tensor], Tensor] = lambda logits: logits
        """Under context parallelism a router has seen only this rank's."""
        self._hooks: list[RemovableHandle] = []
        self.watch_routers()

    def watch_routers(self) -> None:
        """Call it again after LoRA or fp8, which replace a router that is a linear layer."""
        self.stop_watching()
        for path, recorder in self._recorders.items():
            router = self._model.get_submodule(path)
            self._hooks.append(router.register_forward_hook(recorder))

    def stop_watching(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _require_same_formula(self, model: Any) -> None:
        theirs = getattr(sys.modules[type(model).__module__], _FUNCTION)
        with torch.device("cpu"):
            logits = torch.arange(16.0 * self._experts).square().sin().view(2, 8, -1)
            ours = self._unweighted(torch.stack([self._statistics(own, None) for own in logits]))
            try:
                agrees = torch.allclose(theirs(tuple(logits), self._experts, self._top_k), ours)
            except (RuntimeError, TypeError, ValueError):
                agrees = False
        if not agrees:
            raise NotImplementedError(f"{model.config.model_type} has a formula of its own")

    def detach(self) -> None:
        """Cuts the recorded logits from their blocks, as carrying them to the head does."""
        for recorder in self._recorders.values():
            if recorder.logits is not None:
                recorder.logits = recorder.logits.detach()

    def forget(self, _gradient: object = None) -> None:
        for recorder in self._recorders.values():
            recorder.logits = None

    def _statistics(self, logits: Tensor, is_token: Tensor | None) -> Tensor:
        """(2, expert): how often a token chooses each expert, and its mean probability."""
        probabilities = logits.reshape(-1, self._experts).softmax(-1)
        chosen = probabilities.topk(self._top_k).indices
        is_chosen = torch.zeros_like(probabilities).scatter_(1, chosen, 1)
        by_token = torch.stack([is_chosen, probabilities]).float()  # (2, token, expert)
        # A flat row has lost its padding already.
        if is_token is None or is_token.numel() != len(probabilities):
            return by_token.mean(1)
        return (by_token * is_token.reshape(-1, 1)).sum(1) / is_token.sum()

    def collect(self, is_token: Tensor | None, device: torch.device) -> Tensor:
        """(router, 2, expert), with zeros for the routers that have not run."""
        nothing = torch.zeros(self.shape[1:], dtype=torch.float32, device=device)
        rows = []
        for logits in [recorder.logits for recorder in self._recorders.values()]:
            whole = None if logits is None else self.of_all_tokens(logits)
            rows.append(nothing if whole is None else self._statistics(whole, is_token))
            if logits is not None and logits.requires_grad:
                # A recomputed block records its logits again, which would keep its activations.
                logits.register_hook(self.forget)
        self.forget()
        carried, self.carried = self.carried, None
        return torch.stack(rows) if carried is None else torch.stack(rows) + carried

    def loss(self, statistics: Tensor) -> Tensor:
        weighted: Tensor = self._weight * self._unweighted(statistics)
        return weighted

    def _unweighted(self, statistics: Tensor) -> Tensor:
        routers = statistics[:, 1].any(-1).sum().clamp(min=1)
        shares, probabilities = statistics.sum(0) / routers
        loss: Tensor = self._experts * (shares * probabilities).sum()
        return loss


def _routers(model: nn.Module) -> dict[str, int]:
    """The paths of those whose outputs transformers would record, with the logits' index."""
    found, paths = {}, {module: path for path, module in model.named_modules()}
    for inner in pretrained_models(model):
        recorders = inner.can_record_outputs.get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind: Any = getattr(recorder, "target_class", recorder)  # or a bare class
            place = getattr(recorder, "layer_name", None) or ""
            for path, module in inner.named_modules():
                if isinstance(module, kind) and place.strip(".") in path:
                    found[paths[module]] = getattr(recorder, "index", 1)
    return found
