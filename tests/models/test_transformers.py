"""From the same weights, our models give the logits of Hugging Face's."""

import pytest
import torch
import transformers

from shardbench.models import factory
from shardbench.settings.shapes import Shape

SIZES = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def gpt2_weights(model):
    for name, weight in model.named_parameters():
        yield weight.T if ".h." in name and weight.dim() == 2 else weight


def gptj_weights(model):
    body = model.transformer
    yield body.wte.weight
    for block in body.h:
        attention = block.attn
        yield from block.ln_1.parameters()
        yield torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
        yield attention.out_proj.weight
        yield from block.mlp.parameters()
    yield from (*body.ln_f.parameters(), *model.lm_head.parameters())


def llama_weights(model):
    yield model.model.embed_tokens.weight
    for block in model.model.layers:
        attention, mlp = block.self_attn, block.mlp
        yield block.input_layernorm.weight
        yield torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
        yield from (attention.o_proj.weight, block.post_attention_layernorm.weight)
        yield from (torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight)
    yield from (model.model.norm.weight, model.lm_head.weight)


def bert_weights(model):
    embeddings = model.bert.embeddings
    yield from embeddings.parameters()
    for block in model.bert.encoder.layer:
        attention = block.attention.self
        for kind in ("weight", "bias"):
            parts = (attention.query, attention.key, attention.value)
            yield torch.cat([getattr(part, kind) for part in parts])
        for part in (block.attention.output, block.intermediate, block.output):
            yield from part.parameters()
    yield from (*model.cls.predictions.transform.parameters(), model.cls.predictions.bias)


@pytest.mark.parametrize(
    ("fields", "config", "weights"),
    [
        ({"arch": "gpt2"}, {"n_positions": 64}, gpt2_weights),
        ({"arch": "gptj", "tied": False}, {"rotary_dim": 8}, gptj_weights),
        (
            {"arch": "llama", "tied": False, "kv_heads": 1},
            {"num_key_value_heads": 1, "intermediate_size": 256, "rms_norm_eps": 1e-5},
            llama_weights,
        ),
        ({"arch": "bert"}, {"max_position_embeddings": 64, "intermediate_size": 256}, bert_weights),
    ],
    ids=["gpt2", "gptj", "llama", "bert"],
)
def test_logits(fields, config, weights):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(fields["arch"], **SIZES, **config)
    masked = fields["arch"] == "bert"
    kind = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    theirs = kind.from_config(config).eval()
    ours = factory.build(Shape(layers=2, hidden=64, heads=2, vocab=300, **fields))
    tokens = torch.randint(300, (3, 40))
    with torch.no_grad():
        for weight in theirs.parameters():
            weight.normal_(std=0.3)
        for own, other in zip(ours.parameters(), weights(theirs), strict=True):
            assert own.shape == other.shape
            own.copy_(other)
        torch.testing.assert_close(
            ours.head.logits(ours.head.norm(ours(tokens))),
            theirs(tokens).logits,
            atol=1e-5,
            rtol=1e-4,
        )
