"""How a model is split between ranks: for transformers' models, by their family's own plans."""

import math
import re
from typing import Any, NamedTuple

from torch import nn

from shardbench.settings.shapes import Shape
from shardbench.specs.architectures import mlp_width
from shardbench.specs.architectures.interface import BLOCK_LAYERS
from shardbench.training.contract import structure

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


class Split(NamedTuple):
    style: str
    widths: tuple[int, ...] = ()
    """Of a layer that fuses several matrices: the outputs of each. A rank gets some of all."""


TensorPlan = dict[nn.Module, Split]


def own_tensor_plan(blocks: nn.ModuleList, shape: Shape) -> TensorPlan:
    """As in Megatron-LM."""
    plan: TensorPlan = {}
    for block in blocks:
        require_splittable(block, shape.hidden)
        qkv, attention_out, mlp_in, mlp_out = map(block.get_submodule, BLOCK_LAYERS)
        matrices = len(mlp_in.get_parameter("weight")) // mlp_width(shape)  # two if it is gated
        plan[qkv] = Split(COLUMNS, (shape.hidden, shape.kv_width, shape.kv_width))
        plan[mlp_in] = Split(COLUMNS, (mlp_width(shape),) * matrices)
        plan[attention_out] = plan[mlp_out] = Split(ROWS)
    return plan


def require_splittable(block: nn.Module, hidden: int) -> None:
    """A parameter that acts on the heads, such as a norm of queries, would get only this rank's
    share of its gradient. One that is as wide as the hidden states acts where they are whole."""
    for name, parameter in block.named_parameters():
        if name.partition(".")[0] not in BLOCK_LAYERS and parameter.shape != (hidden,):
            raise NoPlanError(
                f"cannot train the block's parameter {name}. Beside {', '.join(BLOCK_LAYERS)}, a "
                "block may have only vectors of size model.hidden"
            )


def hf_tensor_plan(model: Any) -> TensorPlan:
    """The family's `tp_plan` for the modules inside its blocks."""
    in_blocks = set(nn.ModuleList(structure.find_blocks(model)).modules())
    styles = model.tp_plan or {}
    plan: TensorPlan = {}
    for path, module in model.named_modules():
        if module not in in_blocks:
            continue
        for name, _ in module.named_parameters(path, recurse=False):
            if _pattern(name) in styles:
                raise NoPlanError(f"its plan splits {_pattern(name)}, which is no linear layer")
        style = styles.get(_pattern(path))
        if style is None:
            continue
        is_split_linear = style in _LINEAR_STYLES and type(module) is nn.Linear
        if not is_split_linear and style != ON_OWN_HEADS:
            raise NoPlanError(f"its plan has {style} for {_pattern(path)}, which we cannot follow")
        plan[module] = Split(style)
    if not plan:
        raise NoPlanError(f"transformers has no tp_plan for {model.config.model_type}")
    _require_all_beside_columns_planned(model, plan)
    return plan


def _pattern(path: str) -> str:
    """The path as a plan writes it, with a star for each index."""
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path)


def _require_all_beside_columns_planned(model: nn.Module, plan: TensorPlan) -> None:
    """A weight that the plan leaves out may act on split outputs, and get a wrong gradient."""
    for path, parent in model.named_modules():
        if not any(plan.get(child) == Split(COLUMNS) for child in parent.children()):
            continue
        planned = set()
        for module in parent.modules():
            if module in plan:
                planned.update(module.parameters())
        for name, parameter in parent.named_parameters(path):
            if parameter not in planned:
                raise NoPlanError(f"its plan does not say how to split {_pattern(name)}")


def hf_tensor_parts(model: Any) -> int:
    """The most equal parts into which the plan's layers split, without cutting a head."""
    config = model.config.get_text_config().to_dict()
    counts = []
    for module, split in hf_tensor_plan(model).items():
        if isinstance(module, nn.Linear):
            by_columns = split.style in (COLUMNS, COLUMNS_GATHERED)
            counts.append(module.out_features if by_columns else module.in_features)
    for name in ("num_attention_heads", "num_key_value_heads"):
        if isinstance(config.get(name), int):
            counts.append(config[name])
    return math.gcd(*counts)


def hf_ends(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """The modules before the blocks and those after them, by the family's `pp_plan`."""
    blocks = structure.find_blocks(model)
    modules = dict(model.named_modules())
    prefix = f"{model.base_model_prefix}."
    # The plan lists the head first, and then the body in the order in which it runs.
    paths = sorted(model.pp_plan or {}, key=lambda path: not path.startswith(prefix))
    planned = [modules[path] for path in paths if path in modules]
    stacks = [module for module in planned if list(module.children()) == blocks]
    if not stacks:
        raise NoPlanError(f"transformers has no pp_plan for {model.config.model_type}")
    covered = set(nn.ModuleList(planned).parameters())
    for name, parameter in model.named_parameters():
        if parameter not in covered:
            raise NoPlanError(f"its plan does not say which stage has {name}")
    place = planned.index(stacks[0])
    before, after = planned[:place], planned[place + 1 :]
    if before != [model.get_input_embeddings()]:
        raise NoPlanError("it has more before its blocks than a token table")
    for parameter, holders in structure.holders(model, blocks).items():
        if len(holders) > 1 and parameter is not model.get_input_embeddings().weight:
            raise NoPlanError("its blocks share weights")
    return before, after
