"""A person's own model: `model: py:<file>:<function>`. docs/workloads.md has the contract."""

import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.data.sampling import Task
from shardbench.models.network import Inputs, WrappingNetwork
from shardbench.settings.shapes import HfModel, Shape
from shardbench.specs.architectures import py
from shardbench.system.errors import InputError
from shardbench.training.contract import structure

_MODULE = "shardbench_users_model"


@functools.cache
def _function(file: Path, name: str) -> Callable[[], object]:
    sys.path.append(str(file.parent))  # last, so that no file there shadows a library
    spec = importlib.util.spec_from_file_location(_MODULE, file)
    assert spec and spec.loader  # noqa: PT018
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    with torch.device("cpu"):  # what the file makes as it is imported must be real
        spec.loader.exec_module(module)
    function: Callable[[], object] | None = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{file} has no function {name}")
    return function


def make(file: Path, name: str) -> nn.Module:
    model = _function(file, name)()
    if not isinstance(model, nn.Module):
        raise InputError(f"{name}() returns a {type(model).__name__}, and not a torch.nn.Module")
    known = set(model.modules())
    for path, module in model.named_modules():
        for attribute, value in vars(module).items():
            # No engine would move these, or give them values.
            where = f"{path}.{attribute}".removeprefix(".")
            if isinstance(value, Tensor):
                raise InputError(f"{where} is a plain tensor. Make it a buffer: register_buffer")
            members = value if isinstance(value, list | tuple) else ()
            if any(isinstance(member, nn.Module) and member not in known for member in members):
                raise InputError(
                    f"{where} is a plain list of layers. Make it a torch.nn.ModuleList"
                )
    return model


def logits_of(output: Any) -> Tensor:
    logits = getattr(output, "logits", output)
    if isinstance(logits, dict):
        logits = logits.get("logits")
    elif isinstance(logits, tuple):
        logits = logits[0]
    if not isinstance(logits, Tensor) or logits.dim() != 3:
        raise InputError("its forward pass must return logits of shape (batch, position, token)")
    return logits


def their_line(error: BaseException) -> str | None:
    """The last place in the person's own files that the error came through."""
    module = sys.modules.get(_MODULE)
    if module is None:
        return None
    folder = Path(str(module.__file__)).parent
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        is_installed = "site-packages" in path.parts or Path(__file__).parents[1] in path.parents
        if folder in path.parents and not is_installed:
            return f"{path}, line {frame.lineno} (`{frame.line}`)"
    return None


class FileNetwork(WrappingNetwork):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__(inner)
        # A causal model is right without one, since the padding comes last.
        self._takes_mask = "attention_mask" in inspect.signature(inner.forward).parameters

    def outputs(self, inputs: Inputs) -> Tensor:
        arguments = {}
        if inputs.position_ids is not None:
            arguments["position_ids"] = inputs.position_ids
        if inputs.attention_mask is not None and self._takes_mask:
            arguments["attention_mask"] = inputs.attention_mask
        return logits_of(self.inner(inputs.input_ids, **arguments))


def _as_planned(model: HfModel) -> nn.Module:
    assert model.function is not None
    if py.digest(model.config, model.function) != model.digest:
        raise InputError(f"{model.config} has changed since the run was planned. Plan it again")
    made = make(model.config, model.function)
    if (count := structure.parameter_count(made)) != model.parameters:
        raise InputError(
            f"{model.function}() gave {count:,} parameters here, and {model.parameters:,} when the "
            "run was planned. The model must not depend on the machine, on `env` or on chance"
        )
    return made


def build(shape: Shape, _task: Task) -> FileNetwork:
    assert shape.hf is not None
    return FileNetwork(_as_planned(shape.hf))


class FileStartingValues:
    """What the function gives in host memory, after `torch.manual_seed(seed)`."""

    def __init__(self, model: HfModel, seed: int, device: torch.device) -> None:
        self._device = device
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            real = _as_planned(model)
        self._values: dict[str, Tensor] = dict(real.named_parameters(remove_duplicate=False))
        self._values.update(real.named_buffers(remove_duplicate=False))

    def get(self, name: str) -> Tensor:
        return self._values[name].detach().to(self._device, copy=True)

    def forget(self, name: str) -> None:
        del self._values[name]
