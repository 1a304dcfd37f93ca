"""Which of a model's layers tensor parallelism splits, and how.

A model says so in its `tp_plan`, as transformers' do. One without a plan that we can follow gets
`gathered`, which is right for any model, and sends more.
"""

import math
import re
from collections import Counter
from typing import Any, NamedTuple

from torch import nn

from shardbench.training.contract import records, structure

# The styles of a plan, by transformers' names.
COLUMNS = "colwise"
"""Each rank computes some of the layer's outputs, from all of its inputs."""
ROWS = "rowwise"
"""Each rank has some of the layer's inputs, and the ranks add up their outputs."""
COLUMNS_GATHERED = "colwise_gather_output"
ROWS_OF_WHOLE_INPUT = "rowwise_split_input"
ON_OWN_HEADS = "replicated_with_grad_allreduce"
"""Whole on every rank, but applied only to that rank's heads, as a norm of queries is."""
_LINEAR_STYLES = (COLUMNS, ROWS, COLUMNS_GATHERED, ROWS_OF_WHOLE_INPUT)


class NoPlanError(Exception):
    """Its text is the reason."""


class Style(NamedTuple):
    name: str
    widths: tuple[int, ...] = ()
    """Of a layer that fuses several matrices: the outputs of each. A rank gets some of all."""


TensorPlan = dict[nn.Module, Style]


def body_of(model: nn.Module) -> Any:
    """The outermost module with a plan. A wrapper, such as PEFT's, may only pass that one's on."""
    for module in model.modules():
        if "tp_plan" in vars(module) or hasattr(type(module), "tp_plan"):
            return module
    return model


def declared(model: Any) -> TensorPlan:
    """The model's `tp_plan` for the modules inside its blocks."""
    model = body_of(model)
    blocks = structure.find_blocks(model)
    in_blocks = set(nn.ModuleList(blocks).modules())
    styles = getattr(model, "tp_plan", None) or {}
    plan: TensorPlan = {}
    for path, module in model.named_modules():
        if module not in in_blocks:
            continue
        for name, _ in module.named_parameters(path, recurse=False):
            if _pattern(name) in styles:
                raise NoPlanError(f"its plan splits {_pattern(name)}, which is no linear layer")
        given = styles.get(_pattern(path))
        if given is None:
            continue
        style = Style(given[0], tuple(given[1])) if isinstance(given, tuple) else Style(given)
        is_split_linear = style.name in _LINEAR_STYLES and type(module) is nn.Linear
        if not is_split_linear and style.name != ON_OWN_HEADS:
            raise NoPlanError(f"its plan has {given} for {_pattern(path)}, which we cannot follow")
        plan[module] = style
    if not plan:
        raise NoPlanError("it has no tp_plan")

    # A weight that the plan leaves out may act on split outputs, and get a wrong gradient. But a
    # block's own norms act on the hidden states, which are whole.
    planned = set(nn.ModuleList(plan).parameters())
    for path, parent in model.named_modules():
        splitting = [own for own in parent.children() if own in plan and plan[own].name == COLUMNS]
        for name, parameter in parent.named_parameters(path) if splitting else ():
            is_on_hidden_states = parent in blocks and parameter.shape == features(splitting[0])[:1]
            if parameter not in planned and not is_on_hidden_states:
                raise NoPlanError(f"its plan does not say how to split {_pattern(name)}")
    return plan


def gathered(model: nn.Module) -> TensorPlan:
    """Each linear layer is split by its outputs, which the ranks then gather."""
    blocks = nn.ModuleList(structure.find_blocks(model))
    # Their kernels take the layers' weights themselves.
    whole = set(nn.ModuleList(records.recurrent_layers(blocks)).modules())
    owners = Counter(own for _, own in model.named_parameters(remove_duplicate=False))
    plan = {}
    for _, layer in structure.linear_layers(blocks):
        if layer not in whole and all(owners[own] == 1 for own in layer.parameters()):
            plan[layer] = Style(COLUMNS_GATHERED)
    return plan


def features(layer: Any) -> tuple[int, int]:
    """Its inputs and its outputs. GPT-2's `Conv1D` stores its matrix transposed."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)


def head_counts(model: nn.Module) -> list[int]:
    """Of queries and of keys, where a configuration of transformers has them."""
    config = getattr(body_of(model), "config", None)
    text = config.get_text_config() if config and hasattr(config, "get_text_config") else None
    counts = [getattr(text, name, None) for name in ("num_attention_heads", "num_key_value_heads")]
    return [count for count in counts if isinstance(count, int)]


def most_parts(plan: TensorPlan, heads: list[int]) -> int:
    """The number of ranks must divide it. `heads` are counts of them, of which none may be cut."""
    counts = list(heads)
    for module, style in plan.items():
        if isinstance(module, nn.Linear):
            by_columns = style.name in (COLUMNS, COLUMNS_GATHERED)
            counts += style.widths or [module.out_features if by_columns else module.in_features]
    return math.gcd(*counts)


def describe(model: Any, heads: list[int]) -> dict[str, Any]:
    """For planning: fields of `HfModel`. `heads` are counts of them, of which none may be cut."""
    try:
        plan = declared(model)
    except NoPlanError as error:
        width = sum(sum(features(layer)) for layer in gathered(model))
        found = {"why_no_tensor_plan": str(error), "gathered_width": width}
        return found | _counts(model, gathered(model))
    styles = sorted({style.name for style in plan.values()})
    return {"tensor_parts": most_parts(plan, heads), "tensor_styles": styles} | _counts(model, plan)


def _counts(model: nn.Module, plan: TensorPlan) -> dict[str, int]:
    layers = [module for module, style in plan.items() if style.name != ON_OWN_HEADS]
    split = set(nn.ModuleList(layers).parameters())
    in_blocks = nn.ModuleList(structure.find_blocks(model)).parameters()
    matrices = [own for own in in_blocks if own.dim() > 1]
    return {
        "split_parameters": sum(own.numel() for own in matrices if own in split),
        "unsplit_parameters": sum(own.numel() for own in matrices if own not in split),
    }


def _pattern(path: str) -> str:
    """The path as a plan writes it, with a star for each index."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path)
