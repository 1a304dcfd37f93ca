"""Answers planning's questions about Hugging Face models: python -m shardbench.models.describe.

Planning may not import torch, so it asks this process. A question is a line of JSON with a
`config`, for FLOPs a `seq_len`, and for a person's own model a `function`. The answer is a line
with a `result` or an `error`.
"""

import io
import json
import os
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from shardbench.models import describe_file, flops, from_file, hf, lora, tensor_plan
from shardbench.system.errors import InputError
from shardbench.training.contract import balancing
from shardbench.training.contract.structure import parameter_count

_NO_LIMIT = 2**31 - 1


def answer(config: Path, seq_len: int | None, function: str | None = None) -> dict[str, Any]:
    if function:
        return describe_file.answer(config, function, seq_len)
    if seq_len is None:
        return sizes(config)
    return forward_flops(config, seq_len)


def sizes(file: Path) -> dict[str, Any]:
    with torch.device("meta"):
        model = hf.unfilled(file)
    config = model.config.get_text_config()
    blocks = hf.blocks_of(model)
    # From the dictionary: a configuration refuses to give a value that differs between layers.
    values = config.to_dict()
    embedding = model.get_input_embeddings().weight
    head = model.get_output_embeddings()
    untied_head_parameters = sum(p.numel() for p in head.parameters() if p is not embedding)
    total = parameter_count(model)

    def positive_int(name: str) -> int | None:
        value = values.get(config.attribute_map.get(name, name))  # families differ in their names
        if isinstance(value, int) and value > 0:
            return value
        return None

    hidden = positive_int("hidden_size") or embedding.shape[1]
    heads = [positive_int("num_attention_heads"), positive_int("num_key_value_heads")]
    return {
        "layers": len(blocks),
        "hidden": hidden,
        "heads": heads[0] or 1,
        "vocab": len(embedding),
        "positions": positive_int("max_position_embeddings") or _NO_LIMIT,
        "tied": head.weight is embedding,
        "hf": {
            "parameters": total,
            "body_parameters": total - untied_head_parameters,
            "block_parameters": max(map(parameter_count, blocks), default=0),
            "largest_parameter": max(p.numel() for p in model.parameters()),
            "head_width": head.weight.shape[1],
            "family": config.model_type,
            "can_recompute": model.supports_gradient_checkpointing,
            "has_encoder": hf.needs_encoder(model.config),
            "notes": hf.notes_on(file),
            "has_dropout": hf.has_dropout(model.config),
            "is_eager": hf.has_eager_attention(model.config, blocks),
            "linear_widths": list(lora.linear_widths(blocks).items()),
            **tensor_plan.describe(model, hidden, [count for count in heads if count]),
            **_balancing(model, file),
        },
    }


def _balancing(model: Any, file: Path) -> dict[str, Any]:
    if not hf.asks_for_router_logits(file) or not balancing.is_offered(model):
        return {}
    try:
        balancing.Balancing(model)
    except NotImplementedError as error:
        return {"is_balanced": True, "why_no_balancing": str(error)}
    return {"is_balanced": True}


def forward_flops(file: Path, seq_len: int) -> dict[str, Any]:
    """The FLOPs of one token's forward pass, without the head's, and the trace of its blocks.

    A failure is an answer too, since the model may well run on real tensors.
    """
    with torch.device("meta"):
        model = hf.unfilled(file, attn_implementation="eager")
    if hf.needs_encoder(model.config):
        return {"why_no_flops": "it has an encoder, and only causal models are counted"}
    head_flops = 2 * model.get_output_embeddings().weight.numel()
    try:
        model.set_experts_implementation("batched_mm")  # far fewer operators than a loop
        # In 16 bits, so that the trace shows what the family computes in fp32 regardless.
        counted = flops.count(model.bfloat16(), seq_len)
    except Exception as error:  # the family's code may raise anything
        return {"why_no_flops": f"its pass fails on fake tensors ({_one_line(error)})"}
    return {
        "block_flops": counted.blocks // seq_len,
        "attention_flops": counted.attention // seq_len,
        "other_flops": (counted.total - counted.blocks) // seq_len - head_flops,
        "trace": counted.traced if counted.traced["compiled_values"] else None,
    }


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
