"""Splits a model, once a trial has shown that its layers compute what its forward pass does.

The trial runs the whole model on random weights. Weights of one shape share their values, so it
takes the device memory of about one block, the embedding and the logits, however deep the model is.
Autograd shows what depends on what, and then each layer must give the values that the whole pass
had at that point.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardbench.training.contract import chain, replay, structure
from shardbench.training.contract.balancing import Balancing
from shardbench.training.contract.layers import (
    HAS_CACHE,
    NOT_CHAINED,
    Call,
    Entry,
    Exit,
    Shell,
    SplitError,
    SplitModel,
    on_demand,
    result_of,
)
from shardbench.training.contract.stand_ins import StandIns
from shardbench.training.internals.private_torch import tree_leaves, writes_to
from shardbench.training.tuning import causal_lm


def split(
    model: nn.Module,
    examples: Call | Sequence[Call],
    dtype: torch.dtype,
    device: torch.device,
    balancing: Balancing | None = None,
) -> SplitModel:
    """Raises `SplitError` unless only hidden states pass from block to block, and the routers'
    logits that `balancing` carries.

    The layers get the weights that any example uses. These are not read, so they may be on the
    meta device.
    """
    blocks = structure.find_blocks(model)
    if not blocks:
        raise SplitError(type(model).__name__, "it has no ModuleList or Sequential of blocks")
    paths = {module: path for path, module in model.named_modules()}
    names = [paths[block] for block in blocks]
    in_blocks = tuple(f"{name}." for name in names)
    parameters = chain.owned_parameters(model)
    blanks = {}
    for name, parameter in parameters.items():
        if not name.startswith(in_blocks):
            blanks[name] = torch.zeros((), dtype=dtype, device=device).expand(parameter.shape)
    chain.move_buffers(model, device)
    inside = set(chain.buffers_of(nn.ModuleList(blocks)))
    buffers = [buffer for buffer in chain.buffers_of(model) if buffer not in inside]
    shell = Shell(model, blocks, names, [], blanks, buffers)

    def joined(shell: Shell, uses: _Uses) -> SplitModel:
        before = {name: parameters[name] for name in blanks if name in uses.before}
        after = {name: parameters[name] for name in blanks if name in uses.after}
        entry = Entry(shell, before, [own for own in buffers if own in uses.before])
        end = Exit(shell, after, [own for own in buffers if own in uses.after])
        return SplitModel(shell, entry, end, device)

    uses, kinds, unreached = _Uses(set(), set()), [], set(blanks)
    with (
        replay.in_mode(model, training=True),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
    ):
        for example in [examples] if isinstance(examples, Call) else examples:
            if example.kind in kinds and not _touched(shell, example, unreached):
                continue
            trial = _Trial(shell, example, dtype, device, balancing)
            shell = replace(shell, extra_outputs=trial.extra_outputs)
            trial.compare(joined(shell, trial.uses))
            uses = _Uses(uses.before | trial.uses.before, uses.after | trial.uses.after)
            del trial  # with its weights on the device
            kinds.append(example.kind)
            unreached -= uses.before | uses.after
            # The result does not depend on these, as on the pooler of a masked language model.
            unreached -= _touched(shell, example, unreached)
    shell = replace(shell, unreached={name: parameters[name] for name in unreached}, kinds=kinds)
    return joined(shell, uses)


class _Uses(NamedTuple):
    """The names of the weights that the code around the blocks uses, and the buffers it changes."""

    before: set[str | chain.Buffer]
    after: set[str | chain.Buffer]


def _touched(shell: Shell, example: Call, names: set[str]) -> set[str]:
    """Those of the weights outside the blocks that the model's code computes with."""
    touched = set()

    def note(name: str) -> Tensor:
        touched.add(name)
        return shell.blanks[name]

    if names:
        weights = {name: on_demand(shell.blanks[name], partial(note, name)) for name in names}
        shell.without_blocks(example, weights)
    return touched


class _Trial:
    """One pass of the whole model, and what it has shown."""

    def __init__(
        self,
        shell: Shell,
        example: Call,
        dtype: torch.dtype,
        device: torch.device,
        balancing: Balancing | None,
    ) -> None:
        self._balancing = balancing
        self._shell, self._example, self._dtype, self._device = shell, example, dtype, device
        self._random_state = replay.random_state(device)
        self._forwards = [block.forward for block in shell.blocks]
        self._stand_ins = StandIns(dtype, device).of
        self._inputs: list[Tensor] = []  # each block's, on the host
        self._output: Tensor | None = None  # of the block that ran last
        self._block_outputs: dict[Tensor, str] = {}  # autograd's leaves, and where each is from
        self.extra_outputs: list[int | None] = []
        self.uses = _Uses(set(), set())
        self._buffers = replay.buffer_state(shell.buffers)

        weights = self._stand_ins(shell.model)
        self._weights = {leaf.requires_grad_(): name for name, leaf in weights.items()}
        buffers: dict[str, Tensor] = {}  # copies, so that a norm's statistics stay as they are
        for block, name in zip(shell.blocks, shell.names, strict=True):
            buffers |= {path: buffer.clone() for path, buffer in block.named_buffers(name)}
        with replay.drawing_from(self._random_state), replay.keeping(shell.buffers):
            result = result_of(shell.run(example, weights | buffers, self._run_block))
            self.uses.after.update(self._changed_buffers())

        last = f"the output of {shell.names[-1]}"
        for leaf in leaves([result]):
            if self._block_outputs.get(leaf, last) != last:
                raise SplitError(shell.name, f"its result also uses {self._block_outputs[leaf]}")
        self.uses.after.update(self._weights_outside_blocks(result))
        self._result = result.detach()

    def _changed_buffers(self) -> list[chain.Buffer]:
        """Of those outside the blocks, since the last call."""
        state, self._buffers = self._buffers, replay.buffer_state(self._shell.buffers)
        return [buffer for buffer, _, values in state if not torch.equal(buffer.tensor, values)]

    def _weights_outside_blocks(self, tensor: Tensor) -> list[str]:
        used = leaves([tensor])
        names = [name for weight, name in self._weights.items() if weight in used]
        for name in names:
            if name not in self._shell.blanks:
                raise SplitError(name, "it is used outside its block")
        return names

    def _run_block(self, number: int, call: Call) -> Any:
        """The real block, but its outputs start a new graph."""
        name = self._shell.names[number]
        hidden, *others = call.values
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
            raise SplitError(name, "its first argument is not the hidden states")
        if number == 0:
            replay.restore_random(self._random_state)  # each layer is compared from this state
            self.uses.before.update(self._weights_outside_blocks(hidden), self._changed_buffers())
        elif hidden is not self._output or writes_to(hidden):
            raise SplitError(name, NOT_CHAINED)
        if causal_lm.holds_cache(others):
            raise SplitError(name, HAS_CACHE)
        tensors = [value for value in tree_leaves(others) if isinstance(value, Tensor)]
        for leaf in (*tensors, *leaves(tensors)):
            if source := self._weights.get(leaf) or self._block_outputs.get(leaf):
                raise SplitError(name, f"beside the hidden states, it gets a value from {source}")

        self._inputs.append(hidden.detach().to("cpu", copy=True))
        # A block or a hook may put a value aside, such as a loss. Its graph then leads here.
        inside = f"something inside {name}"
        with replay.drawing_from(self._random_state):
            args, kwargs = call.with_first(self._marked(hidden, inside))
            output = self._forwards[number](*args, **kwargs)
        if self._balancing:
            self._balancing.detach()

        is_tuple = isinstance(output, tuple | list)
        first, *extra = output if is_tuple else [output]
        if not isinstance(first, Tensor) or first.shape != hidden.shape:
            raise SplitError(name, "it does not return hidden states of the shape that it gets")
        for leaf in leaves([first]):
            if (source := self._block_outputs.get(leaf, inside)) != inside:
                raise SplitError(name, f"beside the hidden states, it uses {source}")
        self.extra_outputs.append(len(extra) if is_tuple else None)
        self._output = self._marked(first, f"the output of {name}")
        extra = [self._marked(value, f"a further output of {name}") for value in extra]
        return (self._output, *extra) if is_tuple else self._output

    def _marked(self, value: Any, source: str) -> Any:
        if not isinstance(value, Tensor):
            return value
        marked = leaf = value.detach()
        if value.is_floating_point():
            leaf = value.new_zeros((), requires_grad=True)  # a scalar, as it outlives the value
            marked = marked + leaf
        self._block_outputs[leaf] = source
        return marked

    @torch.no_grad()
    def compare(self, whole: SplitModel) -> None:
        """Finds what autograd cannot see: hooks, shared dictionaries and auxiliary losses."""
        shell = self._shell
        assert self._output is not None
        with replay.drawing_from(self._random_state):
            batch = whole.prepare(self._example)
        values = [batch.inputs, *self._inputs, self._output.detach(), self._result]
        names = [shell.name, *shell.names, shell.name]
        for number, layer in enumerate(whole.layers):
            buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
            arguments = (values[number].to(self._device, copy=True), *batch.arguments[number])
            try:
                with replay.drawing_from(self._random_state), replay.keeping(shell.buffers):
                    output = torch.func.functional_call(
                        layer, self._stand_ins(layer) | buffers, arguments, tie_weights=False
                    )
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                cause = "it needs more from the blocks before it than their hidden states"
                raise SplitError(names[number], cause) from error
            # On a GPU, experts add their outputs in no fixed order, and 16 bits show that.
            is_block = 0 < number < len(whole.layers) - 1
            tolerance = 1e-2 if is_block and self._dtype != torch.float32 else 1e-5
            if not _agree(output, values[number + 1].to(self._device), tolerance):
                cause = "its part gives other values alone than in the model's forward pass"
                raise SplitError(names[number], cause)


def leaves(values: Iterable[Tensor]) -> set[Tensor]:
    """The leaves of autograd's graph that the values depend on."""
    tensors = [value for value in values if value.requires_grad]
    found = {tensor for tensor in tensors if tensor.is_leaf}
    nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while nodes:
        node = nodes.pop()
        if node not in seen:
            seen.add(node)
            nodes += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                found.add(node.variable)
    return found


def _agree(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    if ours.shape != theirs.shape:
        return False
    ours, theirs = ours.float().nan_to_num(0, 0, 0), theirs.float().nan_to_num(0, 0, 0)
    return bool((ours - theirs).norm() <= tolerance * theirs.norm())
