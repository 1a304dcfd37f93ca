"""From the keywords of `tuned.fully_shard` and `tuned.pipeline` to what this rank is to hold."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from shardbench.system.errors import RunError, TuningError
from shardbench.training.contract import Call, structure
from shardbench.training.contract.balancing import Balancing
from shardbench.training.internals import private_fsdp
from shardbench.training.parallel import (
    context_trial,
    partition,
    sequence,
    tensor_parallel,
    tensor_plan,
    trials,
)
from shardbench.training.parallel.partition import Division
from shardbench.training.tuning import causal_lm, patches

_AXES = {"pipeline_parallel": "stage", "replicas": "replica", "tensor_parallel": "tensor"}
"""The mesh's dimensions by their keywords, in its order. `shard` comes after `replica`."""
_LABELS = {"labels", "label", "targets", "target", "y"}


class DataShare(NamedTuple):
    """By the names of `DistributedSampler`'s arguments, and in their order."""

    num_replicas: int
    rank: int


def data_share(model: nn.Module) -> DataShare:
    """For a sharded model or a pipeline: into how many shares the data goes, and this rank's."""
    if own := partition.find(model):
        (index, count), sharing = own.place_among(["replica", "shard"]), own.degree("context")
        return DataShare(count // sharing, index // sharing)
    sharded = next((p for p in model.parameters() if isinstance(p, DTensor)), None)
    if sharded is None:
        raise ValueError("this model has not been through fully_shard or pipeline")
    ranks = sharded.device_mesh.mesh.flatten().tolist()
    return DataShare(len(ranks), ranks.index(dist.get_rank()))


def device_type() -> str:
    if not dist.is_initialized():
        raise TuningError("call torch.distributed.init_process_group first")
    return "cuda" if torch.cuda.is_available() and dist.get_backend() != "gloo" else "cpu"


def mesh_of(**degrees: int) -> DeviceMesh:
    """Over all ranks. Those that the degrees leave over are the axis `shard`."""
    kind, sizes = device_type(), {"stage": 1, "replica": 1, "shard": dist.get_world_size()}
    for keyword, degree in (dict.fromkeys(_AXES, 1) | degrees).items():
        if type(degree) is not int or degree < 1:
            raise TuningError(f"{keyword} must be a whole number of 1 or more, not {degree!r}")
        if sizes["shard"] % degree:
            asked = " x ".join(f"{name}={size}" for name, size in degrees.items() if size != 1)
            raise TuningError(f"{asked} does not divide the {dist.get_world_size()} rank(s)")
        if keyword in _AXES:  # the groups of the others are made of the ranks that shard
            sizes[_AXES[keyword]] = degree
            sizes["shard"] //= degree
    return init_device_mesh(kind, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def as_call(model: nn.Module, batch: Any, device: torch.device, dtype: torch.dtype) -> Call:
    """A micro-batch as the model's arguments, on the device."""
    if not isinstance(batch, Mapping):
        kind = type(batch).__name__
        raise TuningError(
            f"a micro-batch must be a dictionary of the model's arguments, not {kind}"
        )

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    return Call((), _without_cache(model) | private_fsdp.map_tensors(moved, dict(batch)))


def _without_cache(model: nn.Module) -> dict[str, Any]:
    """The arguments that keep a model of transformers from filling one."""
    is_of_transformers = model in causal_lm.pretrained_models(model) or hasattr(
        model, "peft_config"
    )
    return {"use_cache": False} if is_of_transformers else {}


@contextmanager
def refusals() -> Iterator[None]:
    """What is `unsupported` in the workflow is a `TuningError` for a person's program."""
    try:
        yield
    except RunError as error:
        raise TuningError(str(error)) from error


def divisions(
    model: nn.Module,
    mesh: DeviceMesh,
    device: torch.device,
    example: Mapping[str, Any] | None,
    sequence_parallel: sequence.Wanted,
) -> dict[str, Division]:
    """By inner axis. Every model has a trial, since its owner may have changed it or its plan."""
    if sequence_parallel not in (True, False, "always"):
        known = 'True, False or "always"'
        raise TuningError(f"sequence_parallel must be {known}, not {sequence_parallel!r}")
    size = mesh["tensor"].size()
    if size == 1:
        return {}
    if not structure.find_blocks(model):
        raise TuningError(f"tensor parallelism splits blocks, and {structure.NO_BLOCKS}")
    body, vocabulary = tensor_plan.body_of(model), None
    lm = next(iter(causal_lm.pretrained_models(model)), body)
    # Another library's `forward`, such as Liger's, takes the head's weight for its own loss.
    if hasattr(lm, "get_output_embeddings") and _home(lm.forward) == _home_of_its_class(lm):
        ends = lm.get_input_embeddings(), lm.get_output_embeddings()
        vocabulary = tensor_parallel.plain_vocabulary(model, *ends, size)

    def divide(call: Call) -> Division:
        group, trial = mesh.get_group("tensor"), trials.TensorTrial(model, call, device)
        options = {"is_trusted": False, "keeps_order": True}
        return tensor_parallel.divide(
            model, group, device, vocabulary, trial, sequence_parallel=sequence_parallel, **options
        )

    try:
        if example is not None:
            return {"tensor": divide(as_call(model, example, device, torch.float32))}
        with suppress(RunError):  # rounding may have sent a token to another expert
            return {"tensor": divide(_some_tokens(model, lm, 7, device))}
        return {"tensor": divide(_some_tokens(model, lm, 11, device))}
    except (RunError, TuningError):
        raise
    except Exception as error:  # the model's own code may raise anything
        raise TuningError(
            f"tensor parallelism first tries the model, which failed ({type(error).__name__}: "
            f"{error}). Pass `example`, a small micro-batch for which it returns a loss or logits"
        ) from error


def by_context(
    model: nn.Module,
    mesh: DeviceMesh,
    device: torch.device,
    size: int,
    balancing: Balancing | None = None,
) -> dict[str, Division]:
    if size == 1:
        return {}
    group, tensor = partition.neighbours(mesh, size), mesh["tensor"].size()
    return {"context": context_trial.divide(model, group, device, tensor, balancing)}


def _some_tokens(model: nn.Module, lm: Any, stride: int, device: torch.device) -> Call:
    """With labels for a `forward` of the program's own, whose loss may use more than its logits."""
    tables = [own for own in model.modules() if isinstance(own, nn.Embedding)]
    if hasattr(lm, "get_input_embeddings") and lm.get_input_embeddings() in tables:
        tables = [lm.get_input_embeddings()]
    vocab = min((table.num_embeddings for table in tables), default=1)
    tokens = (torch.arange(1, trials.TOKENS + 1, device=device) * stride % vocab)[None]
    names: Iterable[str] = ()
    if getattr(getattr(lm, "config", None), "is_encoder_decoder", False):
        names = ["labels"]
    elif not patches.is_library_code(model.forward):
        names = _LABELS & inspect.signature(model.forward).parameters.keys()
    return Call((tokens,), _without_cache(model) | dict.fromkeys(names, tokens))


def _home(function: Callable[..., Any]) -> str | None:
    return getattr(inspect.unwrap(function), "__module__", None)


def _home_of_its_class(module: nn.Module) -> str:
    return next(kind for kind in type(module).__mro__ if "forward" in vars(kind)).__module__
