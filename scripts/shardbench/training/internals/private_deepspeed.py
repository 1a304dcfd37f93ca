"""The private names of DeepSpeed's engine that we rely on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardbench.system.patching import replaced


def replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of the method go to `wrapper`, with the original first.

    Unlike a bare assignment, this fails if the method is gone.
    """
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def call_before(owner: Any, name: str, function: Callable[[], None]) -> None:
    def both(original: Callable[..., None], *arguments: Any) -> None:
        function()
        original(*arguments)

    replace(owner, name, both)


@contextmanager
def globals_set_aside() -> Iterator[None]:
    """An engine that is made inside sees nothing of the program's, and leaves no trace."""
    from deepspeed.runtime.zero import partition_parameters as partitions
    from deepspeed.utils import groups

    with ExitStack() as stack:
        partitions.shutdown_init_context()  # the program may be inside `zero.Init`
        stack.callback(partitions.restore_init_context)
        stack.enter_context(replaced(partitions, "top_level_context", None))
        stack.enter_context(replaced(groups, "mpu", None))
        stack.enter_context(replaced(groups, "mesh_device", None))
        for name, value in list(vars(partitions.Init).items()):
            if isinstance(value, int):  # its counts of parameters, and its thresholds
                stack.enter_context(replaced(partitions.Init, name, value))
        yield


def parsed_config(engine: Any) -> Any:
    """With its defaults filled in. `engine.config` is only the dictionary that it was given."""
    return engine._config


def loss_scale(engine: Any) -> float:
    """Each of DeepSpeed's optimizers keeps it under another name."""
    if not engine.fp16_enabled():
        return 1.0
    return float(engine._get_optimizer_loss_scale() or 1)


def call_after_backward(engine: Any, function: Callable[[], None]) -> None:
    """After `engine.backward(loss)` and `loss.backward()`, before DeepSpeed reads the gradients."""
    call_before(engine, "_backward_epilogue", function)


def call_before_update(engine: Any, function: Callable[[], None]) -> None:
    """Only where the weights change. `engine.step` is called for each micro-batch."""
    call_before(engine, "_take_model_step", function)


def wrap_decoupled_commit(engine: Any, wrapper: Callable[[Callable[[], None]], None]) -> None:
    """The commit is where training waits for the decoupled writer, and so where we time it."""
    replace(engine, "_commit_decoupled_checkpoint", wrapper)


def commit_decoupled(engine: Any) -> None:
    """Ends the decoupled writer's save. Otherwise only an update or the next save does."""
    engine._commit_decoupled_checkpoint()


def expect_universal_checkpoint(engine: Any) -> None:
    """A live engine has no switch for it, and the configuration is read only once."""
    config = parsed_config(engine)
    assert hasattr(config, "load_universal_checkpoint")
    config.load_universal_checkpoint = True


def load_all_but_zero_state(engine: Any, folder: Path, tag: str) -> tuple[Any, Any, list[Any]]:
    """Returns what `load_checkpoint` does, and the ZeRO state that each rank saved."""
    with (
        replaced(engine, "_load_zero_checkpoint", lambda *_, **__: True),
        replaced(engine, "zero_nvme_offload_optimizer", lambda: False),
    ):
        path, client_state = engine.load_checkpoint(str(folder), tag)
    # Only DeepSpeed knows what it named the files.
    return path, client_state, engine._get_all_zero_checkpoints(str(folder), tag)


def file_writer_name(checkpoint_engine: Any) -> str:
    """`mock`, `python`, `fast` or `gds`: what the engine built, whatever it was asked for."""
    factory = checkpoint_engine._writer
    return "gds" if factory._use_gds else str(factory._type).lower()


def file_writer_buffer(checkpoint_engine: Any) -> tuple[int, bool]:
    """The bytes that the fast writer really allocated, and whether it uses them as two halves."""
    factory = checkpoint_engine._writer
    return factory._io_buffer.nbytes, factory._io_buffer_double


def write_tensor(fast_writer: Any, tensor: Tensor) -> None:
    """Straight into its buffer, from any device. `write` takes bytes, and copies them first."""
    fast_writer._write_from_tensor(tensor.view(torch.uint8))


@contextmanager
def without_gathering(modules: Iterable[Any]) -> Iterator[None]:
    """During a forward pass, ZeRO-3 gathers any weight that is read, which takes all the ranks."""
    with ExitStack() as stack:
        for module in modules:
            table = vars(module)["_parameters"]
            if hasattr(table, "_in_forward"):
                stack.enter_context(replaced(table, "_in_forward", False))
        yield
