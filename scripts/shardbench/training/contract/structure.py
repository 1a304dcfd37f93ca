"""Finds a model's blocks from its modules alone, and groups them into units."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from torch import Size, Tensor, nn

from shardbench.training import unit_sizes

NO_BLOCKS = "the model has no ModuleList or Sequential of layers, other than single matrices"
PART_SHAPE = "part_shape"
"""The attribute of a parameter of which a layout gives each rank a part to compute with."""


def shape_in_passes(parameter: Tensor) -> Size:
    """Also while ZeRO-3 has it in pieces. Under a layout, that of this rank's part."""
    return Size(getattr(parameter, "ds_shape", getattr(parameter, PART_SHAPE, parameter.shape)))


def full_size(parameter: Tensor) -> int:
    return shape_in_passes(parameter).numel()


def parameter_count(module: nn.Module) -> int:
    return sum(full_size(parameter) for parameter in module.parameters())


def descendants(module: nn.Module) -> list[nn.Module]:
    """The modules inside it, at any depth."""
    return list(module.modules())[1:]  # the first is the module itself


def linear_layers(blocks: nn.ModuleList) -> Iterator[tuple[str, nn.Module]]:
    """Each with the last part of its name. GPT-2's `Conv1D` is a transposed linear layer."""
    for path, module in blocks.named_modules():
        if type(module) is nn.Linear or type(module).__name__ == "Conv1D":
            yield path.rpartition(".")[2], module


def stacks_of(blocks: Sequence[nn.Module]) -> set[nn.Parameter]:
    """The parameters that hold several matrices, such as a block's experts."""
    return {
        parameter for block in blocks for parameter in block.parameters() if parameter.dim() > 2
    }


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the list of layers that holds the most parameters. Empty if there is none."""
    stacks = [module for module in model.modules() if _is_stack(module)]
    if not stacks:
        return []
    return list(max(stacks, key=parameter_count).children())


def _is_stack(module: nn.Module) -> bool:
    if not isinstance(module, nn.ModuleList | nn.Sequential) or not parameter_count(module):
        return False
    # A member without a forward pass is never called, so no hook on it would run.
    if any(type(member).forward is nn.Module.forward for member in module):
        return False
    return not all(isinstance(member, nn.Embedding | nn.Linear) for member in module)


def holders(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[nn.Parameter, list[nn.Module]]:
    """For each parameter, the blocks that contain it and the modules outside them that own it.

    A tied parameter has several.
    """
    found: dict[nn.Parameter, list[nn.Module]] = defaultdict(list)
    inside: set[nn.Module] = set()
    for block in blocks:
        inside.update(block.modules())
    for module in model.modules():
        if module in blocks:
            held = module.parameters()
        elif module in inside:
            continue
        else:
            held = module.parameters(recurse=False)
        for parameter in held:
            found[parameter].append(module)
    return found


def group_blocks(
    blocks: Sequence[nn.Module], most_parameters: int = unit_sizes.MOST_PARAMETERS
) -> list[list[nn.Module]]:
    """Consecutive blocks, in the units that are gathered together."""
    largest = max(map(parameter_count, blocks))
    size = unit_sizes.blocks_per_unit(len(blocks), largest, most_parameters)
    return [list(blocks[first : first + size]) for first in range(0, len(blocks), size)]


def group_parameters(
    model: nn.Module, blocks: Sequence[nn.Module], most_parameters: int = unit_sizes.MOST_PARAMETERS
) -> Iterator[tuple[list[nn.Module], list[nn.Parameter]]]:
    """Each unit's blocks, with the parameters that only one of them holds."""
    held_by = holders(model, blocks)
    for group in group_blocks(blocks, most_parameters) if blocks else []:
        own = []
        for block in group:
            own += [parameter for parameter in block.parameters() if held_by[parameter] == [block]]
        yield group, own


def users(
    model: nn.Module, blocks: Sequence[nn.Module], parameters: Container[nn.Parameter]
) -> list[nn.Module]:
    """The blocks and the modules outside them that have any of the parameters, at any depth."""
    inside = {module for block in blocks for module in descendants(block)}
    found = []
    for module in model.modules():
        if module not in inside and any(p in parameters for p in module.parameters()):
            found.append(module)
    return found


def why_flattening_unties(model: nn.Module) -> str | None:
    """Two parameters may be views of the same memory, as under PEFT's `ensure_weight_tying`."""
    first_at: dict[int, tuple[str, bool]] = {}
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or parameter.is_meta or not parameter.numel():
            continue
        other, is_trained = first_at.setdefault(
            parameter.data_ptr(), (name, parameter.requires_grad)
        )
        if other != name and (is_trained or parameter.requires_grad):
            return (
                f"{name} and {other} are two parameters in the same memory, and would be trained "
                "apart. Tie them as one parameter, or not at all"
            )
    return None
