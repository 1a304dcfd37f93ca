"""The private names of transformers that we rely on."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardbench.system.patching import Overridden, replaced


def attention_implementation(config: Any) -> str:
    """The kernel that a model really uses, such as `sdpa` or `eager`. It has no public name."""
    return str(config._attn_implementation)


@contextmanager
def attending_with(config: Any, implementation: str) -> Iterator[None]:
    """The public setter checks the name, walks the model, and sets nested configurations too."""
    attributes, name = vars(config), "_attn_implementation_internal"
    previous, attributes[name] = attributes[name], implementation
    try:
        yield
    finally:
        attributes[name] = previous


def experts_implementation(config: Any) -> str | None:
    """Such as `grouped_mm`. It has no public name."""
    chosen: str | None = config._experts_implementation
    return chosen


def activate_experts(experts: Any, inner: Tensor) -> Tensor:
    """What lies between the two matmuls. The experts interface asks each family for this."""
    output: Tensor = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    return output


def norm_experts(experts: Any, rows: Tensor, of_rows: Tensor) -> Tensor:
    """The interface's step behind the second matmul, given each row's expert."""
    output: Tensor = experts._apply_post_expert_norm(rows, of_rows)
    return output


def with_attention(config: Any, implementation: str) -> Overridden:
    """For one layer. The others, and the code that makes the masks, go on sharing `config`."""
    return Overridden(config, {"_attn_implementation": implementation})


def attention_function(config: Any, eager: Any) -> Any:
    """The one that a layer with this configuration calls. Each family has its own `eager` one."""
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    return functions.get_interface(config._attn_implementation, eager)


@contextmanager
def taking_references(is_taken: bool) -> Iterator[None]:
    """Whether recurrent layers run their plain torch code even where a package has a kernel."""
    from transformers.integrations import hub_kernels

    with ExitStack() as stack:
        if hasattr(hub_kernels, "is_torchdynamo_exporting"):  # early releases do not ask
            answer = _yes if is_taken else _no
            stack.enter_context(replaced(hub_kernels, "is_torchdynamo_exporting", answer))
        yield


def _yes() -> bool:
    return True


def _no() -> bool:
    return False


@contextmanager
def recording_apart(names: set[str]) -> Iterator[None]:
    """Lets a block compile whole while transformers collects outputs, such as routers' logits.

    Its hooks find their lists through a context variable, which cannot be traced, and a list's
    length would be compiled in. So the block gets empty ones, in the compiler's own variable.
    `names` gathers the outputs that have been asked for. They are recorded in every pass, since a
    block that is recomputed must run the same graph again, and by then nothing asks.
    """
    module = sys.modules.get("transformers.utils.output_capturing")
    if module is None:
        yield
        return
    collector = module._active_collector
    collected = collector.get() or {}
    # The first of the hidden states is treated differently, and a block adds its own from outside.
    names.update(name for name in collected if "hidden_states" not in name)
    own: dict[str, list[Any]] = {name: [] for name in sorted(names)}
    with replaced(collector, "compiling", True), replaced(collector, "global_var", collected | own):
        yield
    for name in own.keys() & collected.keys():
        collected[name] += own[name]


def plain_checkpointing(block: Any) -> Callable[..., Any] | None:
    """The function with which transformers would recompute the block now, unless it has a policy
    of its own, such as offloading."""
    if not (block.training and vars(block).get("gradient_checkpointing")):
        return None
    function = getattr(block, "_gradient_checkpointing_func", None)
    if not isinstance(function, partial) or function.func is not checkpoint:
        return None
    from transformers import GradientCheckpointingLayer

    if not isinstance(block, GradientCheckpointingLayer):
        return None
    return function if function.keywords.keys() <= {"use_reentrant"} else None


def input_embedding_modules(decoder: Any) -> list[nn.Module]:
    try:
        return list(decoder.get_input_embeddings().modules())
    except (NotImplementedError, AttributeError):  # as of a model for images
        return []


def initialise_weights(model: Any, part: nn.Module) -> None:
    """Draws the weights of one part as its family does. `init_weights` would draw them all."""
    part.apply(model._init_weights)


def copy_tensor_plan(model: Any, wrapper: Any) -> None:
    """The two attributes in which DeepSpeed looks for a family's plan."""
    wrapper.config, wrapper._tp_plan = model.config, model.tp_plan


def as_saved(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict under the names that `save_pretrained` gives, which differ for some families."""
    from transformers import PreTrainedModel
    from transformers.core_model_loading import revert_weight_conversion

    if not isinstance(model, PreTrainedModel):
        return state
    kept = {name: tensor for name, tensor in state.items() if name not in never_saved(model)}
    return dict(revert_weight_conversion(model, kept))


def never_saved(model: nn.Module) -> set[str]:
    """The keys that `save_pretrained` leaves out. They have no public name."""
    return set(getattr(model, "_keys_to_ignore_on_save", None) or ())


@contextmanager
def globals_set_aside() -> Iterator[None]:
    """A Trainer that is made inside sees nothing of the program's, and leaves no trace."""
    import transformers.trainer
    from accelerate import state

    of_the_launcher = re.compile("ACCELERATE|FSDP|RANK|_SIZE")
    variables = {name: os.environ[name] for name in os.environ if not of_the_launcher.search(name)}
    with (
        replaced(os, "environ", variables),
        replaced(state.PartialState, "_shared_state", {}),
        replaced(state.AcceleratorState, "_shared_state", {}),
        replaced(state.GradientState, "_shared_state", {}),
        replaced(transformers.integrations.deepspeed, "_hf_deepspeed_config_weak_ref", None),
        replaced(transformers.trainer, "set_seed", lambda _: None),
    ):
        yield


@contextmanager
def with_loss(model: nn.Module, function: Callable[..., Tensor]) -> Iterator[None]:
    """The public setter could not be undone, and would leave a function that cannot be pickled."""
    attributes, name = vars(model), "_loss_function"
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = function
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)
