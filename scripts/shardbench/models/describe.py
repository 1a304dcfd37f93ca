"""Prints a Hugging Face model's sizes: python -m shardbench.models.describe <config.json>.

Planning may not import torch, so it asks this process.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardbench.models import hf

_NO_LIMIT = 2**31 - 1


def describe(file: Path) -> dict[str, Any]:
    with torch.device("meta"):
        model = hf.unfilled(file)
    config, blocks = model.config.get_text_config(), hf.blocks_of(model)
    tokens, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    own_head = sum(p.numel() for p in head.parameters() if p is not tokens)
    total = sum(p.numel() for p in model.parameters())
    heads = getattr(config, "num_attention_heads", 0)
    kinds = getattr(config, "layer_types", None) or ["attention"] * len(blocks)
    attending = sum("attention" in kind and "linear" not in kind for kind in kinds)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // max(1, heads)
    inside = _matrices(blocks, config)
    return {
        "layers": len(blocks),
        "hidden": config.hidden_size,
        "heads": max(1, heads),
        "vocab": len(tokens),
        "positions": getattr(config, "max_position_embeddings", None) or _NO_LIMIT,
        "tied": head.weight is tokens,
        "hf": {
            "parameters": total,
            "body_parameters": total - own_head,
            "largest_parameter": max(p.numel() for p in model.parameters()),
            "block_weights": inside,
            "other_weights": _matrices(model, config) - inside - head.weight.numel(),
            "head_width": head.weight.shape[1],
            "attention_width": attending * heads * head_size,
            "family": config.model_type,
            "can_recompute": model.supports_gradient_checkpointing,
        },
    }


def _matrices(root: nn.Module, config: Any) -> int:
    """The weights that multiply each token: no tables, and only the experts that it is sent to."""
    count = 0
    for path, module in root.named_modules():
        for parameter in module.parameters(recurse=False):
            if parameter.dim() < 2 or isinstance(module, nn.Embedding):
                continue
            size = parameter.numel()
            if "experts" in path.split("."):
                pool = root.get_submodule(path[: path.rindex("experts") + len("experts")])
                experts = len(pool) if isinstance(pool, nn.ModuleList) else len(parameter)
                size = size * config.num_experts_per_tok // experts
            count += size
    return count


if __name__ == "__main__":
    try:
        print(json.dumps(describe(Path(sys.argv[1]))))
    except Exception as error:  # the last line is the user's message
        sys.exit(" ".join(str(error).split())[:300] or type(error).__name__)
