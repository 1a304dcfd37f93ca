"""Compares the model in a Trainer's checkpoint with the one that is to resume from it.

Trainer loads whichever weights have the right names, and only logs the rest.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import fitting, json_values, pretrained
from shardbench.training.checkpointing.state import Unit, unsharded, unwrapped_name
from shardbench.training.internals import private_transformers

Shapes = dict[str, tuple[int, ...]]

# What makes another model. Dropout, the context's length and the like may change on the way.
_MODEL = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "hidden_act"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok"),
    *("n_layer", "n_head", "n_embd"),
)
_ADAPTER = ("peft_type", "r", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora")
_ADAPTER_CONFIG = "adapter_config.json"
_BASE = "base_model_samples.json"
_INJECTED = "base_model.model."


def require_the_same(model: nn.Module, folder: Path) -> None:
    """Reads only the names, shapes and settings in the files that Trainer wrote itself."""
    if difference := next(_differences(getattr(model, "_orig_mod", model), folder), None):
        raise CheckpointError(
            f"{folder} is of another model: {difference}. Nothing was loaded. To train this "
            "model from the start, give it another output_dir"
        )


def _differences(model: Any, folder: Path) -> Iterator[str]:
    config = getattr(model, "config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        yield from _other_settings(folder / "config.json", config.to_dict(), _MODEL)
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        return  # its state dict would gather every weight
    if (folder / "pytorch_model_fsdp_0").is_dir():
        return  # torch checks the names and shapes of its shards
    state = {}  # on the meta device, with the unsharded shapes under ZeRO-3 too
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            state[name] = torch.empty(getattr(tensor, "ds_shape", tensor.shape), device="meta")
    saved = _file_shapes(folder, "model")
    if _is_adapted(model):
        yield from _other_adapters(model, state, folder, has_whole_model=bool(saved))
        if (folder / _BASE).exists():
            samples = json_values.loads((folder / _BASE).read_bytes())
            for unit in _base(model):
                for name in fitting.changed_frozen(unit, samples):
                    yield f"its adapter was trained on another base, with other values in {name}"
    elif (folder / _ADAPTER_CONFIG).exists() and not saved:
        yield "it holds an adapter, and this model has none"
    elif saved and not getattr(model, "hf_quantizer", None):
        as_saved = _shapes(private_transformers.as_saved(model, state))
        yield from _unknown(saved, as_saved | _shapes(state))
        for names in _missing_from(model, saved):
            if model.get_parameter(names[0]).requires_grad and set(names) <= as_saved.keys():
                yield f"it has no {names[0]}"
        renamed = as_saved.keys() - state.keys()
        aliases = sum(len(names) - 1 for names in _names(model))  # a file holds none of those
        if len(renamed - saved.keys()) > aliases and renamed & saved.keys():
            yield f"it has no {min(renamed - saved.keys())}"


def _is_adapted(model: nn.Module) -> bool:
    return hasattr(type(model), "save_pretrained") and bool(getattr(model, "peft_config", None))


def describe_the_base(model: nn.Module, folder: Path) -> None:
    """An adapter's files say nothing of the weights under it. The direct writer does this too."""
    model = getattr(model, "_orig_mod", model)
    if _is_adapted(model):
        samples: dict[str, Any] = {}
        for unit in _base(model):
            samples |= fitting.sample_frozen(unit)
        (folder / _BASE).write_bytes(json_values.dumps(samples))


def _base(model: Any) -> Iterator[Unit]:
    """The frozen weights that are whole on this rank, and that an adapter's files never hold."""
    embeddings = pretrained.embedding_names(model)
    for name, weight in model.named_parameters():
        is_whole = type(weight.data) is Tensor and weight.numel() > 0 and not weight.is_meta
        is_an_adapters = model.peft_config.keys() & name.split(".")
        if is_whole and not (weight.requires_grad or is_an_adapters or name in embeddings):
            yield unsharded(unwrapped_name(name), weight)


def _other_adapters(
    model: Any, state: dict[str, Tensor], folder: Path, has_whole_model: bool
) -> Iterator[str]:
    from peft import get_peft_model_state_dict

    is_injected = isinstance(model, transformers.PreTrainedModel)
    active = model.active_adapters() if is_injected else model.active_adapters
    for adapter, config in model.peft_config.items():
        is_at_the_top = adapter in active if is_injected else adapter == "default"
        place = folder if is_at_the_top else folder / adapter
        if not (place / _ADAPTER_CONFIG).exists():
            if adapter in active and not has_whole_model and (folder / _ADAPTER_CONFIG).exists():
                place = folder  # Trainer loads that one, under whichever name
            elif adapter in active:
                yield f"it has no adapter {adapter!r}"
            else:
                continue
        # AdaLoRA changes its ranks as it trains, and prompts are computed, not stored.
        if config.peft_type == "ADALORA" or config.is_prompt_learning:
            yield from _other_settings(place / _ADAPTER_CONFIG, config.to_dict(), ("peft_type",))
            continue
        yield from _other_settings(place / _ADAPTER_CONFIG, config.to_dict(), _ADAPTER)
        saved = _file_shapes(place, "adapter_model")
        if is_injected:
            saved = {key.removeprefix(_INJECTED): shape for key, shape in saved.items()}
        needed = get_peft_model_state_dict(model, dict(state), adapter, save_embedding_layers=False)
        # PEFT may add the embeddings, under their own names.
        yield from _unknown(saved, _shapes(state) | _shapes(needed))
        if saved:
            yield from (f"it has no {key}" for key in needed if key not in saved)


def _other_settings(file: Path, own: Mapping[str, Any], names: tuple[str, ...]) -> Iterator[str]:
    def compare(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[str]:
        for name in (*names, *saved):
            if name not in saved or name not in own:
                continue
            if name in names and saved[name] != json.loads(json.dumps(own[name])):
                yield f"{name} is {saved[name]} there, and {own[name]} here"
            elif isinstance(saved[name], dict) and isinstance(own[name], dict):
                yield from compare(saved[name], own[name])  # such as `text_config`

    if file.exists():
        yield from compare(json.loads(file.read_bytes()), own)


def _unknown(saved: Shapes, own: Shapes) -> Iterator[str]:
    for name, shape in saved.items():
        if name not in own:
            yield f"this one has no {name}"
        elif shape != own[name] and 0 not in shape:  # ZeRO-3 leaves an ungathered tensor empty
            yield f"{name} is {shape} there, and {own[name]} here"


def _shapes(state: Mapping[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def _file_shapes(folder: Path, stem: str) -> Shapes:
    index = folder / f"{stem}.safetensors.index.json"
    files = list(folder.glob(f"{stem}.safetensors"))
    if not files and index.exists():
        files = [folder / name for name in {*json.loads(index.read_bytes())["weight_map"].values()}]
    shapes = {}
    for file in files:
        with safetensors.safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118, it is no mapping
                shapes[name] = tuple(opened.get_slice(name).get_shape())
    return shapes


def _names(model: nn.Module) -> list[list[str]]:
    """Of each parameter. A shared one has several, and a file holds it under one."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return list(names.values())


def _missing_from(model: nn.Module, saved: Shapes) -> list[list[str]]:
    return [names for names in _names(model) if not saved.keys() & names]


def load_renamed_weights(model: Any, folder: Path) -> None:
    """Trainer passes over the weights that transformers renames when saving, as of experts."""
    saved = _file_shapes(folder, "model")
    is_plain = isinstance(model, transformers.PreTrainedModel)
    if not is_plain or getattr(model, "hf_quantizer", None):
        return
    skipped = {names[0] for names in _missing_from(model, saved)}
    skipped -= private_transformers.never_saved(model)
    if skipped and saved.keys() - model.state_dict().keys():
        dtypes = {model.get_parameter(name).dtype for name in skipped}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        state = type(model).from_pretrained(folder, dtype=dtype).state_dict()
        renamed = {name: value for name, value in state.items() if name not in saved}
        model.load_state_dict(renamed, strict=False)


@contextmanager
def record_loads(model: nn.Module) -> Iterator[set[str]]:
    """Collects the names of what `load_state_dict` fills. A file's own keys may differ."""
    loaded: set[str] = set()
    model = getattr(model, "_orig_mod", model)

    def record(_module: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
        given = {unwrapped_name(key.removeprefix(prefix)) for key in state}
        loaded.update(given)
        for names in _names(model):
            if given & (shared := set(map(unwrapped_name, names))):
                loaded.update(shared)

    with model.register_load_state_dict_pre_hook(record):
        yield loaded
