"""The sizes and FLOPs of a person's own model, for models/describe.py."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardbench.models import flops, from_file, lora, tensor_plan
from shardbench.system.errors import InputError
from shardbench.training.contract import structure


def answer(file: Path, function: str, seq_len: int | None) -> dict[str, Any]:
    with torch.device("meta"):
        model = from_file.make(file, function)
    return _sizes(model) if seq_len is None else _forward_flops(model, seq_len)


def _token_table(model: nn.Module) -> nn.Embedding:
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            return module
    raise InputError("it has no torch.nn.Embedding, whose rows would say how many tokens it knows")


def _sizes(model: nn.Module) -> dict[str, Any]:
    blocks, table = nn.ModuleList(structure.find_blocks(model)), _token_table(model)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:  # FLOPs and memory would be counted as if it were trained
            raise InputError(f"{name} is frozen. To train only a part of a model, use lora_rank")
    uses = [p for _, p in model.named_parameters(remove_duplicate=False) if p is table.weight]
    total = structure.parameter_count(model)
    return {
        "layers": max(1, len(blocks)),
        "hidden": table.embedding_dim,
        "heads": 1,
        "vocab": table.num_embeddings,
        "positions": 2**31 - 1,
        "tied": len(uses) > 1,
        "hf": {
            "parameters": total,
            "body_parameters": total,
            "block_parameters": max(map(structure.parameter_count, blocks), default=total),
            "largest_parameter": max(p.numel() for p in model.parameters()),
            "head_width": 0,  # the head is counted with all else outside the blocks
            "family": type(model).__name__,
            "can_recompute": bool(blocks),
            "linear_widths": list(lora.linear_widths(blocks).items()),
            **tensor_plan.describe(model, table.embedding_dim, heads=[]),
        },
    }


def _forward_flops(model: nn.Module, seq_len: int) -> dict[str, Any]:
    try:
        counted, output = flops.count_plain(model, seq_len)
    except Exception as error:  # it may well run on real tensors
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        if place := from_file.their_line(error):
            cause = f"{place}: {cause}"
        return {"why_no_flops": f"its pass fails on fake tensors ({cause})"}
    _, positions, tokens = from_file.logits_of(output).shape
    if positions != seq_len:
        raise InputError("its forward pass must return logits for every position")
    return {
        "scored_tokens": tokens,
        "block_flops": counted.blocks // seq_len,
        "attention_flops": counted.attention // seq_len,
        "other_flops": (counted.total - counted.blocks) // seq_len,
    }
