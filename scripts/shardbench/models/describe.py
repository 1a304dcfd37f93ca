"""Answers planning's questions about Hugging Face models: python -m shardbench.models.describe.

Planning may not import torch, so it asks this process. A question is a line of JSON with a
`config`, for FLOPs a `seq_len`, and for a person's own model a `function`. The answer is a line
with a `result` or an `error`.
"""

import inspect
import io
import json
import math
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from shardbench.models import flops, from_file, hf, lora
from shardbench.system.errors import InputError
from shardbench.training.contract import balancing
from shardbench.training.contract.structure import find_blocks, parameter_count, stacks_of
from shardbench.training.internals import private_torch
from shardbench.training.parallel import expert_parallel, tensor_plan
from shardbench.training.tuning.experts import stack
from shardbench.training.tuning.recurrent import RecurrentLayers

_NO_LIMIT = 2**31 - 1


def answer(config: Path, seq_len: int | None, function: str | None = None) -> dict[str, Any]:
    return _of_a_function(config, function, seq_len) if function else _of_a_family(config, seq_len)


def _sizes(model: nn.Module, table: Tensor, hidden: int, heads: list[int]) -> dict[str, Any]:
    """The fields of a `Shape` that are found in the same way for any model."""
    blocks, total = nn.ModuleList(find_blocks(model)), parameter_count(model)
    linear = [layer.weight for layer in blocks.modules() if isinstance(layer, nn.Linear)]
    stacks: Counter[int] = Counter()
    for parameter in stacks_of([blocks]):
        stacks[len(parameter)] += parameter.numel()
    counts = {
        "stacks": sorted(stacks.items()),
        "stack_rows": math.gcd(*(own.shape[1] for own in stacks_of([blocks]) if own.shape[1] > 1)),
        "linear_parameters": sum(weight.numel() for weight in linear),
        "linear_multiple": math.gcd(*(side for weight in linear for side in weight.shape)),
        "parameters": total,
        "body_parameters": total,
        "block_parameters": max(map(parameter_count, blocks), default=total),
        "largest_parameter": max(parameter.numel() for parameter in model.parameters()),
        "linear_widths": list(lora.linear_widths(blocks).items()),
        "expert_matrices": lora.expert_matrices(blocks),
    }
    uses = sum(own is table for _, own in model.named_parameters(remove_duplicate=False))
    return {
        "layers": max(1, len(blocks)),
        "hidden": hidden,
        "heads": heads[0] if heads else 1,
        "vocab": len(table),
        "positions": _NO_LIMIT,
        "tied": uses > 1,
        "hf": counts | tensor_plan.describe(model, heads) | expert_parallel.describe(model),
    }


def _flops(counted: flops.Count, seq_len: int, head_flops: int = 0) -> dict[str, Any]:
    """Of one token's forward pass."""
    return {
        "block_flops": counted.blocks // seq_len,
        "attention_flops": counted.attention // seq_len,
        "other_flops": (counted.total - counted.blocks) // seq_len - head_flops,
    }


def _watch_experts(model: nn.Module, seq_len: int) -> Counter[str]:
    """Has the field `routed_values` after a pass. Families differ in what they call their top k."""
    found: Counter[str] = Counter()

    def add(_module: nn.Module, args: Any, kwargs: Any) -> None:
        hidden, chosen = [*args, *kwargs.values()][:2]
        found["routed_values"] += chosen.numel() * hidden.shape[-1] // seq_len

    for module in filter(stack.is_experts, model.modules()):
        module.register_forward_pre_hook(add, with_kwargs=True)
    return found


class _LossSpy:
    """Shows whether the family hands `shift_labels` and a count to transformers' causal loss, and
    returns that loss as it is. Some shift the labels themselves, or drop those two."""

    def __init__(self, model: Any, seq_len: int) -> None:
        self.arguments: dict[str, Any] = {}
        self._loss, self._was_told = torch.zeros(()), False
        forward = inspect.unwrap(type(model).forward)
        calls_it = "loss_function" in forward.__code__.co_names
        if (
            calls_it
            and inspect.getfullargspec(forward).varkw
            and model.loss_function is ForCausalLMLoss
        ):
            labels = torch.ones(1, seq_len, dtype=torch.long)
            self.arguments = hf.loss_arguments(labels)
            model.loss_function = self._called

    def _called(self, *_args: Any, **given: Any) -> Tensor:
        names = ("shift_labels", "num_items_in_batch")
        self._was_told = all(given.get(name) is self.arguments[name] for name in names)
        return self._loss

    def made_the_loss(self, output: Any) -> bool:
        is_unchanged = not private_torch.writes_to(self._loss)
        return self._was_told and output.loss is self._loss and is_unchanged


def _of_a_family(file: Path, seq_len: int | None) -> dict[str, Any]:
    """Its sizes, or with `seq_len` its FLOPs and the trace of its blocks."""
    with torch.device("meta"):
        model = hf.unfilled(file, attn_implementation="eager" if seq_len else None)
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    if seq_len and hf.needs_encoder(model.config):
        return {"why_no_flops": "it has an encoder, and only causal models are counted"}
    if seq_len:
        try:
            model.set_experts_implementation("batched_mm")  # far fewer operators than a loop
            # In 16 bits, so that the trace shows what the family computes in fp32 regardless.
            spy, routed = _LossSpy(model, seq_len), _watch_experts(model, seq_len)
            counted, output = flops.count(model.bfloat16(), seq_len, **spy.arguments)
        except Exception as error:  # an answer too, since it may well run on real tensors
            return {"why_no_flops": f"its pass fails on fake tensors ({_one_line(error)})"}
        trace = counted.traced if counted.traced["compiled_values"] else None
        found = {"trace": trace, "takes_shifted_labels": spy.made_the_loss(output)}
        return _flops(counted, seq_len, 2 * head.weight.numel()) | found | dict(routed)

    config = model.config.get_text_config()
    # From the dictionary: a configuration refuses to give a value that differs between layers.
    values = config.to_dict()

    def positive(name: str) -> int:
        value = values.get(config.attribute_map.get(name, name))  # families differ in their names
        return max(0, value) if isinstance(value, int) else 0

    heads = list(filter(None, map(positive, ["num_attention_heads", "num_key_value_heads"])))
    sizes = _sizes(model, table, positive("hidden_size") or table.shape[1], heads)
    sizes["positions"] = positive("max_position_embeddings") or _NO_LIMIT
    recurrent = RecurrentLayers(find_blocks(model))
    sizes["tied"] = head.weight is table
    sizes["hf"]["body_parameters"] -= sum(p.numel() for p in head.parameters() if p is not table)
    sizes["hf"] |= {
        "head_width": head.weight.shape[1],
        "family": config.model_type,
        "can_recompute": model.supports_gradient_checkpointing,
        "has_encoder": hf.needs_encoder(model.config),
        "notes": hf.notes_on(file),
        "has_dropout": hf.has_dropout(model.config),
        "is_eager": hf.has_eager_attention(model.config, find_blocks(model)),
        "is_recurrent": bool(recurrent),
        "key_heads": positive("num_key_value_heads"),
        "head_size": positive("head_dim"),
        "is_balanced": hf.asks_for_router_logits(file) and balancing.is_offered(model),
    }
    if hf.has_odd_experts(model):
        sizes["hf"]["notes"].append(
            "a width of its experts is no multiple of 8, so untuned runs loop over the experts, "
            "and tuned ones pad their weights in every pass"
        )
    has_own_attention = sizes["hf"]["is_eager"] and not model.is_backend_compatible()
    sizes["hf"]["keeps_padding"] = bool(
        has_own_attention
        or values.get("attention_chunk_size")
        or (recurrent and not recurrent.take_records())
    )
    is_capped = values.get("attn_logit_softcapping")
    sizes["hf"]["gets_kernels"] = bool(sizes["hf"]["is_eager"] or is_capped or recurrent)
    if sizes["hf"]["is_balanced"]:
        try:
            balancing.Balancing(model)
        except NotImplementedError as error:
            reason = f"the balancing loss, since {error}. Set output_router_logits to false"
            sizes["hf"]["why_not_its_loss"] = reason
    if getattr(model, "z_loss_coefficient", 0):
        sizes["hf"]["why_not_its_loss"] = "a z-loss. Set z_loss_coefficient to 0"
    return sizes


def _of_a_function(file: Path, function: str, seq_len: int | None) -> dict[str, Any]:
    """The same for a person's own model, whose head is counted with all else outside its blocks."""
    with torch.device("meta"):
        model = from_file.make(file, function)
    if seq_len:
        routed = _watch_experts(model, seq_len)
        try:
            counted, output = flops.count_plain(model, seq_len)
        except Exception as error:
            return {"why_no_flops": f"its pass fails on fake tensors ({_one_line(error)})"}
        _, positions, tokens = from_file.logits_of(output).shape
        if positions != seq_len:
            raise InputError("its forward pass must return logits for every position")
        return _flops(counted, seq_len) | {"scored_tokens": tokens} | dict(routed)

    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    if not tables:
        raise InputError(
            "it has no torch.nn.Embedding, whose rows would say how many tokens it knows"
        )
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:  # FLOPs and memory would be counted as if it were trained
            raise InputError(f"{name} is frozen. To train only a part of a model, use lora_rank")
    sizes = _sizes(model, tables[0].weight, tables[0].embedding_dim, heads=[])
    family, has_blocks = type(model).__name__, bool(find_blocks(model))
    sizes["hf"] |= {"head_width": 0, "family": family, "can_recompute": has_blocks}
    return sizes


def _one_line(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    message = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    place = from_file.their_line(error)
    return f"{place}: {message}" if place else message


def _serve() -> None:
    transformers.logging.set_verbosity_error()
    # Whatever a library prints must not be taken for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # Nor may a person's file read our questions.
    questions, sys.stdin = sys.stdin, io.StringIO()
    for line in questions:
        question = json.loads(line)
        reply: dict[str, Any]
        try:
            reply = {"result": answer(Path(question.pop("config")), **question)}
        except (Exception, SystemExit) as error:
            reply = {"error": _one_line(error)}
        print(json.dumps(reply), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
