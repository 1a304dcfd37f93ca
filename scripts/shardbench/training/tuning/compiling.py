"""`torch.compile` with fallbacks, so that a failure to compile never ends a run."""

import traceback
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch

from shardbench.training.internals import private_compiler
from shardbench.training.tuning import patches
from shardbench.training.tuning.fallbacks import Fallbacks

OPTIONS: dict[str, Any] = {
    # These two debugging aids cost host time at every kernel launch.
    "size_asserts": False,
    "alignment_asserts": False,
    # Dropout draws the same numbers as it does without the compiler.
    "fallback_random": True,
}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def never_compiled(function: _Function) -> _Function:
    """It runs as Python even inside something that the user compiles."""
    return cast(_Function, torch.compiler.disable(function))


class Compiled:
    """Runs a function as one compiled graph if possible, else with graph breaks, else eagerly.

    Only the first attempt can raise, and it does so before any of the function has run.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        part: str,
        fallbacks: Fallbacks,
        *,
        dynamic: bool | None = None,
        cuda_graphs: bool = False,
        autotune: bool = True,
    ) -> None:
        private_compiler.configure_compiler()
        self._function, self._part, self._fallbacks = function, part, fallbacks
        options = OPTIONS if autotune else OPTIONS | {"triton.autotune_pointwise": False}
        if dynamic is not False:
            options = options | private_compiler.WITHOUT_SIZE_GUARDS
        with_graphs = options | {"triton.cudagraphs": cuda_graphs}
        self._full_graph = torch.compile(
            function, fullgraph=True, dynamic=dynamic, options=with_graphs
        )
        self._pieces = torch.compile(function, dynamic=dynamic, options=options)
        self.state: Literal["whole", "pieces", "eager"] = "whole"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.state == "whole":
            try:
                return self._full_graph(*args, **kwargs)
            except (private_compiler.CompilerError, private_compiler.RecompileLimitError) as error:
                self._fall_back(error)
        if self.state == "pieces":
            with private_compiler.compiler_errors_suppressed():
                return self._pieces(*args, **kwargs)
        return self._function(*args, **kwargs)

    def _fall_back(self, error: Exception) -> None:
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line[:200] or type(error).__name__
        if isinstance(error, private_compiler.RecompileLimitError):
            self.state, reason = "pieces", "too many variants, so further ones are not compiled"
        elif hasattr(error, "inner_exception"):  # it was traced, and the backend failed
            self.state, reason = "eager", f"the compiler failed ({cause})"
        else:
            self.state, reason = "pieces", f"compiled in pieces, with graph breaks ({cause})"
        self._fallbacks.add(self._part, reason)


def _is_the_programs(function: type) -> bool:
    """The compiler traces an autograd function's `backward` once, ahead of time. Its gradients are
    then wrong if it gets one tensor twice, writes to its input, or reads what changes later."""
    if patches.is_of_a_library(function.__module__) or "flash_attn" in function.__module__:
        return False
    # What the program compiles itself stays as torch has it.
    return any(own.f_code is Compiled.__call__.__code__ for own, _ in traceback.walk_stack(None))


private_compiler.break_the_graph_at(_is_the_programs)
