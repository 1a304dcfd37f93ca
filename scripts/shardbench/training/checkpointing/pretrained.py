"""What a checkpoint must hold of a transformers or PEFT model, so that its export loads as one."""

import contextlib
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardbench.training.checkpointing.state import Source, tied_names, unwrapped_name
from shardbench.training.tuning.causal_lm import pretrained_models

_ADAPTER_FILE = "adapter_config.json"
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")
_NO_ADAPTER = (
    "PEFT cannot load this export, which has the parameters' own names. For this kind of adapter, "
    "load the checkpoint into the model, and call save_pretrained"
)


def describe(root: nn.Module, names: Iterable[str]) -> dict[str, Any] | None:
    """None unless `root` holds exactly one such model. `names` are those of its parameters.

    `files` has the texts to put beside the weights. `prefix` is the model's place in `root`. With
    an adapter, `keys` has each of its tensors' names, and the key that PEFT reads it under, and
    `tied` has further keys, each with the key whose tensor it repeats. `note` says why an export
    will not load as an adapter.
    """
    models = pretrained_models(root)
    if not models or not set(models) <= set(models[0].modules()):
        return None
    paths = {module: path for path, module in root.named_modules()}
    adapted = [module for module in paths if hasattr(module, "peft_config")]
    # A wrapper, such as that of torch.compile, passes the attribute on from the model in it.
    adapted = [module for module in adapted if hasattr(type(module), "save_pretrained")]
    model: Any = adapted[0] if adapted else models[0]
    prefix = unwrapped_name(f"{paths[model]}.").removeprefix(".")
    if adapted:
        adapter = _adapter(model, prefix, names, is_injected=model is models[0])
        return adapter or {"prefix": "", "files": {}, "note": _NO_ADAPTER}
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    config.pop("dtype", None)  # so that the model gets that of the exported weights
    files = {"config.json": json.dumps(config, indent=2)}
    if getattr(model, "generation_config", None):
        files["generation_config.json"] = model.generation_config.to_json_string()
    return {"prefix": prefix, "files": files}


def warn_of_other_scaling(saved: Mapping[str, Any], source: Source) -> None:
    """`saved` is a header. An adapter's weights fit under any scaling, but act differently."""

    def settings(header: Mapping[str, Any]) -> Any:
        files = (header.get("pretrained") or {}).get("files", {})
        return json.loads(files.get(_ADAPTER_FILE, "{}"))

    then = settings(saved)
    now = then and settings(source.header())
    for name in _SCALING:
        if name in then and name in now and then[name] != now[name]:
            warnings.warn(
                f"the adapter was saved with {name} {then[name]}, and this model's is "
                f"{now[name]}. So it will not compute what the saved one did",
                stacklevel=2,
            )


def is_adapter(header: Mapping[str, Any]) -> bool:
    return bool({"keys", "note"} & set(header.get("pretrained") or ()))


def embedding_names(root: nn.Module) -> list[str]:
    """Of the parameters that `resize_token_embeddings` changes."""
    resizable: set[nn.Parameter] = set()
    model: Any
    for model in pretrained_models(root)[:1]:
        with contextlib.suppress(NotImplementedError):  # it takes no tokens
            layers = model.get_input_embeddings(), model.get_output_embeddings()
            for layer in filter(None, layers):
                resizable.update(layer.parameters())
    return [unwrapped_name(name) for name, own in root.named_parameters() if own in resizable]


def _adapter(
    model: Any, prefix: str, names: Iterable[str], is_injected: bool
) -> dict[str, Any] | None:
    """An adapter that `add_adapter` has injected lacks the two modules that PEFT wraps it in."""
    from peft import get_peft_model_state_dict

    adapter, config = next(iter(model.peft_config.items()))
    if len(model.peft_config) > 1 or config.is_prompt_learning:
        return None
    # PEFT picks and renames the adapter's entries of a state dict. Placeholders show us how.
    name_of = {torch.empty(1, 1, device="meta"): unwrapped_name(name) for name in names}
    state = {name.removeprefix(prefix): placeholder for placeholder, name in name_of.items()}
    for name, first in tied_names(model).items():  # in `modules_to_save`, PEFT wants both names
        if ".modules_to_save." in name and unwrapped_name(first) in state:
            state[unwrapped_name(name)] = state[unwrapped_name(first)]
    # With another vocabulary than its base's, an adapter needs the embeddings too. PEFT's own check
    # asks the hub, which a cluster's nodes may not reach.
    is_resized = False
    if base := config.base_model_name_or_path:
        with contextlib.suppress(Exception):  # the base may be gone, and no save may fail for that
            own = model.config
            original = type(own).from_pretrained(base, local_files_only=True)
            is_resized = original.get_text_config().vocab_size != own.get_text_config().vocab_size
    try:
        picked = get_peft_model_state_dict(model, state, adapter, save_embedding_layers=is_resized)
    except Exception:  # some kinds want buffers or real values, and no save may fail for that
        return None
    if not all(placeholder in name_of for placeholder in picked.values()):
        return None
    wrappers = "base_model.model." if is_injected else ""
    # Of a resized embedding in `modules_to_save`, PEFT also picks the frozen original, and the
    # trained copy under a second key. It reads neither of these.
    names_by_key = {
        wrappers + key: name_of[placeholder]
        for key, placeholder in picked.items()
        if not {"original_module", "modules_to_save"} & set(key.split("."))
    }
    keys = {name: key for key, name in names_by_key.items()}
    tied = {key: keys[name] for key, name in names_by_key.items() if key != keys[name]}
    settings = config.to_dict() | {"inference_mode": True}
    text = json.dumps(settings, indent=2, default=sorted)  # its sets become lists
    return {"prefix": prefix, "keys": keys, "tied": tied, "files": {_ADAPTER_FILE: text}}
