"""Small families whose layers need more than causal attention."""

from itertools import accumulate

import torch

from shardbench.training.tuning.kernels.attention import Records
from support.padded import batch, model_of

_NARROW = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2}
_MAMBA2 |= {"mamba_chunk_size": 16, "intermediate_size": 48, "num_key_value_heads": 1}
ATTENDING = {
    "gpt_oss": _NARROW | {"num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 6},
    "gemma2": {"attn_logit_softcapping": 0.05, "attn_implementation": "eager"},
    "gemma3_text": {"head_dim": 264},
}
RECURRENT = {
    "qwen3_5_text": _NARROW | _LINEAR | _HYBRID,
    "olmo_hybrid": _LINEAR | _HYBRID | {"intermediate_size": 48, "num_key_value_heads": 2},
    "kimi_linear": _HYBRID
    | {"intermediate_size": 48, "num_key_value_heads": 2, "mlp_layer_types": ["dense"] * 2}
    | {"linear_head_dim": 8, "linear_num_heads": 2, "kv_lora_rank": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "lfm2": _NARROW | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


def model_with(family, **changes):
    settings = (ATTENDING | RECURRENT).get(family, {}) | {"use_cache": False} | changes
    if len(kinds := settings.get("layer_types", ())) == 2:
        settings["layer_types"] = kinds * (settings.get("num_hidden_layers", 2) // 2)
    model = model_of(family, **settings)
    with torch.no_grad():  # as they start, these hide the sinks and what a state remembers
        for name, weight in model.named_parameters():
            if name.endswith(("sinks", "A_log")):
                weight.normal_(0 if name.endswith("sinks") else -3)
    return model


def whole_rows(rows, length):
    ids = batch((length,) * rows)["input_ids"]
    return {"input_ids": ids, "labels": ids}


def distance(found, expected, each=True):
    """Between two sets of tensors, relative to the second: the largest, or that of all as one."""
    assert found.keys() == expected.keys()
    pairs = [
        ((found[key] - own).float().norm(), own.float().norm()) for key, own in expected.items()
    ]
    errors, norms = torch.tensor(
        [pair for key, pair in zip(expected, pairs, strict=True) if each or key != "loss"]
    ).T
    return (errors / (norms + 1e-6)).max().item() if each else (errors.norm() / norms.norm()).item()


def records_of(lengths, window=0, device="cpu"):
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return Records(bounds, torch.empty(max(lengths), 0), window)


def dense_attention(query, key, value, records, scale, softcap=0.0, sinks=None):
    """By its definition, with all the scores."""
    shared, tokens = query.shape[1] // key.shape[1], torch.arange(key.shape[2], device=key.device)
    scores = query @ key.repeat_interleave(shared, 1).mT * scale
    weights = (torch.tanh(scores / softcap) * softcap if softcap else scores).exp()
    back = tokens[:, None] - tokens
    sees = (back >= 0) & (back < (records.window or len(tokens)))
    if records.bounds is not None:
        record = (tokens[:, None] >= records.bounds).sum(1)
        sees &= record[:, None] == record
    total = (weights * sees).sum(-1, True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights * sees / total @ value.repeat_interleave(shared, 1)).transpose(1, 2)


def with_gradients(function, inputs):
    leaves = [own.detach().requires_grad_() for own in inputs]
    output = function(*leaves)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return [output, *torch.autograd.grad(output, leaves, gradient.to(output))]
