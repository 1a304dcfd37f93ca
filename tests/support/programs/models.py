"""Deep and narrow models for the drawn programs, each with habits that the others lack."""

from dataclasses import dataclass

import peft
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.programs import batches

VOCAB, WIDTH = 37, 16  # an odd vocabulary, so that shards have padding
OWN = ("tensors", "tuples", "dataclasses")
"""Somebody's own model, by what its blocks return."""
_SIZES = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_attention_heads": 2, "pad_token_id": 0}
_LLAMA = {"intermediate_size": 24, "num_key_value_heads": 1, "initializer_range": 0.1}
FAMILIES = {
    "llama": _LLAMA,
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": WIDTH, "dropout": 0.1, "layerdrop": 0.2},
    "mixtral": _LLAMA | {"num_local_experts": 3, "output_router_logits": True},
    "mistral": _LLAMA | {"sliding_window": 3},
    "granite": _LLAMA | {"logits_scaling": 0.5},
    "llava": _LLAMA,
}
_TOWER = {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 4, "hidden_size": 8}
_TOWER |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@dataclass
class Hidden:
    states: torch.Tensor


class Block(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.returns = returns
        self.up, self.down = nn.Linear(WIDTH, 21), nn.Linear(21, WIDTH, bias=False)
        self.probe = nn.Linear(WIDTH, 3, bias=False)

    def forward(self, hidden, mask, probes):
        hidden = hidden + self.down(self.up(F.rms_norm(hidden, [WIDTH])).tanh()) * mask
        if probes:  # it runs after the output exists, and is not returned
            self.aside = self.probe(hidden).float().square().mean()
        return {"tensors": hidden, "tuples": (hidden, mask), "dataclasses": Hidden(hidden)}[
            self.returns
        ]


class Own(nn.Module):
    def __init__(self, returns, layers, is_tied):
        super().__init__()
        self.embed, self.tower = nn.Embedding(VOCAB, WIDTH), nn.Linear(5, WIDTH)
        self.gate = nn.Linear(WIDTH, 1)  # one row, so that a rank's shard may be empty
        self.layers = nn.ModuleList(Block(returns) for _ in range(layers))
        self.lm_head = None if is_tied else nn.Linear(WIDTH, VOCAB)
        self.recomputes = None

    def forward(self, input_ids, labels, pixels=None, skipped=(), probed=None):
        hidden = self.embed(input_ids)
        if self.recomputes == "reentrant":  # or the blocks would get no gradients
            hidden.requires_grad_()
        if pixels is not None:
            hidden = hidden + self.tower(pixels.to(hidden.dtype))
        mask = self.gate(hidden).sigmoid()
        for index, block in enumerate(self.layers):
            if index in skipped:
                continue
            if self.recomputes and index != probed and torch.is_grad_enabled():
                is_reentrant = self.recomputes == "reentrant"
                output = checkpoint(block, hidden, mask, False, use_reentrant=is_reentrant)
            else:
                output = block(hidden, mask, index == probed)
            hidden = output[0] if isinstance(output, tuple) else getattr(output, "states", output)
        hidden = F.rms_norm(hidden, [WIDTH])
        logits = self.lm_head(hidden) if self.lm_head else F.linear(hidden, self.embed.weight) / 4
        loss = F.cross_entropy(logits.float().flatten(0, 1), labels.roll(-1, 1).flatten())
        return {"loss": loss, "logits": logits}


def build(program):
    """The model and its blocks."""
    torch.manual_seed(program.seed)
    if program.model in OWN:
        model = Own(program.model, program.layers, program.is_tied)
        model.recomputes = program.recomputes
        blocks, targets, saved = model.layers, ["up", "down"], ["gate"]
    else:
        config = transformers.AutoConfig.for_model(
            "llama" if program.model == "llava" else program.model,
            num_hidden_layers=program.layers,
            tie_word_embeddings=program.is_tied,
            **_SIZES | FAMILIES[program.model],
        )
        if program.model == "opt" and program.batches and program.engine != "prepare":
            config.layerdrop = 0.0  # after dropout on other shapes, the ranks would drop others
        if program.model == "llava":  # an image takes one token
            config = transformers.LlavaConfig(
                vision_config=dict(_TOWER),
                text_config=config,
                image_token_index=batches.IMAGE,
                vision_feature_layer=-1,
                tie_word_embeddings=program.is_tied,
            )
            model = transformers.LlavaForConditionalGeneration(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config)
        if program.recomputes:
            model.gradient_checkpointing_enable(
                {"use_reentrant": program.recomputes == "reentrant"}
            )
        blocks, targets = model.get_decoder().layers, ["q_proj", "v_proj"]
        saved = [] if program.is_tied else ["lm_head"]
    if program.adapters:
        lora = peft.LoraConfig(
            r=2,
            target_modules=targets,
            init_lora_weights=False,  # so that a merge changes the weights from the start
            lora_alpha=1,
            modules_to_save=saved if program.adapters == "with saved modules" else None,
        )
        model = peft.get_peft_model(model, lora)
    return model.train(), list(blocks)
