"""The private names of torch.compile that we rely on. It has no public ones for these."""

import os
from collections.abc import Callable
from typing import Any

import torch._dynamo
import torch._functorch.config
from torch import Tensor, nn
from torch._dynamo.variables import higher_order_ops, misc

CompilerError = torch._dynamo.exc.TorchDynamoException
RecompileLimitError = torch._dynamo.exc.FailOnRecompileLimitHit
_RECOMPILE_LIMIT = 32
# A norm's two gradients are fused only above some sizes, so crossing one would compile again.
WITHOUT_SIZE_GUARDS = {"triton.mix_order_reduction_non_strict_mode": True}


def _mend_custom_gradients() -> None:
    """Before torch 2.13, a traced `autograd.Function` returns all that its `forward` has made. If
    its result is there twice, as after a write in place or a cast that changes nothing, the
    gradient goes to the other one, and `backward` silently gets zeros."""
    tracing: Any = higher_order_ops
    stock = tracing.speculate_subgraph_with_auto_output_flattening

    def trace(*args: Any, **options: Any) -> Any:
        if tracing.AutogradFunctionApplyVariable._HOP_NAME in args[4:5]:
            options["filter_aliased_intermediates"] = True
        return stock(*args, **options)

    tracing.speculate_subgraph_with_auto_output_flattening = trace


if torch.__version__ < "2.13":  # at once, since a program may compile our layers itself
    _mend_custom_gradients()


def break_the_graph_at(is_left_out: Callable[[type], bool]) -> None:
    """Those autograd functions then run as Python, between the compiled pieces."""
    variable: Any = misc.AutogradFunctionVariable
    stock = variable.call_apply

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if is_left_out(function.fn_cls):
            cause = f"{function.fn_cls.__name__} is an autograd function of your own"
            torch._dynamo.exc.unimplemented(gb_type=cause, context="", explanation="", hints=[])
        return stock(function, *args, **kwargs)

    variable.call_apply = apply


def is_compiled(module: nn.Module) -> bool:
    """Through `torch.compile(module)` or `module.compile()`."""
    wrapped = isinstance(module, torch._dynamo.eval_frame.OptimizedModule)
    return wrapped or module._compiled_call_impl is not None


def is_switched_off() -> bool:
    """By `set_stance` or a variable, so that a compiled function may run as Python."""
    config, stance = torch._dynamo.config, torch._dynamo.eval_frame._stance.stance
    by_variable = config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return bool(by_variable or stance not in ("default", "fail_on_recompile"))


def configure_compiler() -> None:
    config = torch._dynamo.config
    # Training and evaluation, masks, lengths and kinds of block each need a variant of their own.
    config.recompile_limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
    # By default compiled code ignores a hook that is added later. transformers adds those that
    # collect router logits only when they are first asked for.
    config.skip_nnmodule_hook_guards = False
    # transformers checkpoints inside a block's `forward`, and sets a variable there and back again.
    # By default that leaves the whole block uncompiled.
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # By default a backward pass overwrites the saved tensors, and refuses `retain_graph=True`.
    torch._functorch.config.donated_buffer = False
    # By default a backward pass runs under the forward's autocast, also where a block has left it.
    torch._functorch.config.backward_pass_autocast = "off"


def compiler_errors_suppressed() -> Any:
    """A context in which a piece of code that fails to compile runs as it is."""
    return torch._dynamo.config.patch(suppress_errors=True)


def allow_any_length(tensor: Tensor) -> None:
    """The compiled function takes any size in the first dimension, without compiling again."""
    torch._dynamo.mark_dynamic(tensor, 0)


def prefer_any_size(tensor: Tensor, dimension: int) -> None:
    """As `allow_any_length`, but code that fixes the size compiles all the same."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def graph_breaks() -> int:
    """In this process so far."""
    return sum(torch._dynamo.utils.counters["graph_break"].values())


def compilations() -> int:
    """The graphs that this process has compiled so far."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def run_cuda_graphs_as_kernels() -> None:
    """For the rest of this step, as before the graphs were recorded. Their memory stays valid."""
    from torch._inductor.cudagraph_trees import get_manager

    if manager := get_manager(torch.cuda.current_device(), create_if_none_exists=False):
        manager.warmed_up_functions.clear()


def free_cuda_graphs() -> None:
    """`torch.compiler.reset` would free their memory too, but drop all compiled code."""
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()
