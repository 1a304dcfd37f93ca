"""Presets that transformers builds: the published sizes of Llama 3 and Qwen3, without weights."""

import json
from pathlib import Path
from typing import Any

from shardbench.specs.architectures import OWN_ARCHITECTURES
from shardbench.system.errors import InputError
from shardbench.system.files import digest_value, user_cache, write_text

# What a `model.` setting is called in a config.json.
_KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "mlp": "intermediate_size",
    "vocab": "vocab_size",
    "positions": "max_position_embeddings",
    "tied": "tie_word_embeddings",
}
_LLAMA3 = {"model_type": "llama", "rope_theta": 500000.0, "rms_norm_eps": 1e-5}
_LLAMA3 |= {"vocab_size": 128256, "max_position_embeddings": 131072}
_QWEN3 = {"model_type": "qwen3", "head_dim": 128, "rope_theta": 1000000.0}
_QWEN3 |= {"vocab_size": 151936, "max_position_embeddings": 40960}


def _sized(family: dict[str, Any], *sizes: int, **others: Any) -> dict[str, Any]:
    """`sizes` are the layers, the hidden size, the heads and the MLP's width."""
    settings = dict(zip(("layers", "hidden", "heads", "mlp"), sizes, strict=True))
    settings |= {"kv_heads": 8, "tied": False} | others
    return family | {_KEYS[name]: value for name, value in settings.items()}


def _with_experts(dense: dict[str, Any], width: int) -> dict[str, Any]:
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    return dense | experts | {"model_type": "qwen3_moe", "moe_intermediate_size": width}


PRESETS = {
    "llama3-1b": _sized(_LLAMA3, 16, 2048, 32, 8192, tied=True),
    "llama3-3b": _sized(_LLAMA3, 28, 3072, 24, 8192, tied=True),
    "llama3-8b": _sized(_LLAMA3, 32, 4096, 32, 14336),
    "llama3-70b": _sized(_LLAMA3, 80, 8192, 64, 28672),
    "llama3-405b": _sized(_LLAMA3, 126, 16384, 128, 53248),
    "qwen3-0.6b": _sized(_QWEN3, 28, 1024, 16, 3072, tied=True),
    "qwen3-1.7b": _sized(_QWEN3, 28, 2048, 16, 6144, tied=True),
    "qwen3-4b": _sized(_QWEN3, 36, 2560, 32, 9728, tied=True),
    "qwen3-8b": _sized(_QWEN3, 36, 4096, 32, 12288),
    "qwen3-14b": _sized(_QWEN3, 40, 5120, 40, 17408),
    "qwen3-32b": _sized(_QWEN3, 64, 5120, 64, 25600),
    "qwen3-30b-a3b": _with_experts(_sized(_QWEN3, 48, 2048, 32, 6144, kv_heads=4), 768),
    "qwen3-235b-a22b": _with_experts(_sized(_QWEN3, 94, 4096, 64, 12288, kv_heads=4), 1536),
}
_ALIASES = {
    "llama3.2-1b": "llama3-1b",
    "llama3.2-3b": "llama3-3b",
    "llama3.1-8b": "llama3-8b",
    "llama3.1-70b": "llama3-70b",
    "llama3.1-405b": "llama3-405b",
}


def find(name: str) -> str | None:
    """The key in PRESETS that this spelling stands for, if any."""
    key = name.strip().lower().replace("llama-3", "llama3")
    key = _ALIASES.get(key, key)
    return key if key in PRESETS else None


def _refuse_own_presets_of_these_names() -> None:
    """These are looked up first, and would be measured in place of the architecture's."""
    for spec in OWN_ARCHITECTURES.values():
        for name in (*spec.presets, *spec.preset_spellings):
            if find(name):
                raise TypeError(f"{__name__} and {spec.name} both have a preset {name}")


_refuse_own_presets_of_these_names()


def config_file(name: str, changes: dict[str, Any]) -> Path:
    """Writes the preset's config.json to the user's cache, with the `model.` settings changed."""
    if "arch" in changes:
        raise InputError(f"model.arch cannot change {name}, which transformers builds")
    config = PRESETS[name] | {_KEYS[key]: value for key, value in changes.items()}
    heads, kv_heads = config[_KEYS["heads"]], config[_KEYS["kv_heads"]]
    if heads % kv_heads:
        raise InputError(f"model.kv_heads {kv_heads} does not divide model.heads {heads}")
    path = user_cache("presets") / digest_value(config) / "config.json"
    if not path.exists():
        try:
            write_text(path, json.dumps(config, sort_keys=True))
        except OSError as error:
            raise InputError(f"model: cannot write {path}: {error.strerror}") from None
    return path
