"""Tiny, deep models for Mobius, their micro-batches, and plain PyTorch to compare it with."""

import copy

import peft
import torch
import transformers
from torch import nn

from shardbench.mobius import Mobius

VOCABULARY, WIDTH, LONGEST, IMAGE = 48, 16, 12, 3
EPS = 1e-2  # a smaller one turns the rounding of a gradient near 0 into a whole step
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_attention_heads": 2}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1}
_NARROW = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
_FAMILIES = {
    "llama": _NARROW,
    "qwen3": _NARROW | {"tie_word_embeddings": True},
    "mistral": _NARROW | {"sliding_window": 5},
    "mixtral": _NARROW | {"num_local_experts": 3},
    "gpt2": {"n_inner": 24, "n_positions": 32, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
}
FAMILIES = [*_FAMILIES, "llava", "list"]


class Optional(nn.Module):
    """A part of a block that some steps leave out, and that micro-batches of odd length do."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.extra, self.is_on = inner, nn.Linear(WIDTH, WIDTH), True

    def forward(self, hidden):
        if self.is_on and hidden.shape[1] % 2 == 0:
            hidden = hidden + self.extra(hidden)
        return self.inner(hidden)


class Centred(nn.Module):
    """Its output depends on a buffer that it updates in place, and it replaces another."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("passes", torch.zeros((), dtype=torch.long))

    def forward(self, hidden):
        output = self.inner(hidden)
        if self.training:
            self.mean.lerp_(output.detach().flatten(0, -2).mean(0).to(self.mean.dtype), 0.3)
            self.passes = self.passes + 1
        return output - self.mean.to(output.dtype, copy=True)


class Residual(nn.Sequential):
    detaches = False

    def forward(self, hidden):
        hidden = hidden.detach() if self.detaches else hidden
        return hidden + 0.5 * super().forward(hidden)


class Head(nn.Linear):
    def forward(self, hidden, targets):
        logits = super().forward(hidden).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def build(family, layers=16, dtype=torch.float32, seed=0, is_unusual=False):
    """If it `is_unusual`, it has optional parts, and changing buffers in and around its blocks."""
    torch.manual_seed(seed)
    if family == "list":
        blocks = [Residual(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers)]
        model = nn.ModuleList([nn.Embedding(VOCABULARY, WIDTH), *blocks, Head(WIDTH, VOCABULARY)])
        if is_unusual:
            blocks[2][0], blocks[5][0] = Optional(blocks[2][0]), Centred(blocks[5][0])
            blocks[9][0] = blocks[2][0]
        return model.to(dtype)
    text = "llama" if family == "llava" else family
    sizes = _TEXT | _FAMILIES[text] | {"num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(text, **sizes)
    if family == "llava":
        vision = transformers.CLIPVisionConfig(
            hidden_size=8,
            intermediate_size=8,
            num_hidden_layers=2,
            num_attention_heads=1,
            image_size=4,
            patch_size=2,
        )
        config = transformers.LlavaConfig(
            text_config=config, vision_config=vision, image_token_index=IMAGE
        )
        model = transformers.LlavaForConditionalGeneration(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    if is_unusual and family not in ("gpt2", "mixtral"):
        decoder = model.get_decoder()
        for number, kind in ((1, Optional), (4, Centred), (layers - 1, Optional)):
            decoder.layers[number].mlp = kind(decoder.layers[number].mlp)
        decoder.norm = Centred(decoder.norm)
        if family == "llava":
            model.model.multi_modal_projector = Centred(model.model.multi_modal_projector)
    for parameter in model.parameters():  # the buffers stay in fp32, as after from_pretrained
        parameter.data = parameter.data.to(dtype)
    return model.train()


def with_lora(model, saves_head=False):
    """PEFT makes the adapter in fp32, whatever the base's type."""
    is_gpt2 = model.config.model_type == "gpt2"
    config = peft.LoraConfig(
        r=2,
        target_modules=["c_attn"] if is_gpt2 else ["q_proj", "v_proj"],
        fan_in_fan_out=is_gpt2,
        modules_to_save=["lm_head"] if saves_head else None,
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)


def batch(family, seed, length=LONGEST, labelled=LONGEST, has_image=False):
    """Two rows, of which the last `labelled` tokens count."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(IMAGE + 1, VOCABULARY, (2, length), generator=generator)
    if family == "list":
        return tokens, tokens.roll(-1, 1)
    labels = tokens.masked_fill(torch.arange(length) < length - labelled, -100)
    found = {"input_ids": tokens, "labels": labels}
    if family == "llava":
        found["pixel_values"] = None
        if has_image:
            tokens[:, :4], labels[:, :4] = IMAGE, -100
            found["pixel_values"] = torch.randn(2, 3, 4, 4, generator=generator)
    return found


def example(family, count=2):
    """As long as any, and with an image only in its last."""
    return [batch(family, n, has_image=n == count - 1) for n in range(count)]


def streaming(model, example, spare=1.0, **options):
    """An engine with `spare` times about the least memory in which it runs."""
    limit = 30_000
    while True:
        try:
            return Mobius(model, example, memory_limit=int(limit * spare), eps=EPS, **options)
        except MemoryError:
            limit *= 1.6


class Plain:
    """Mobius' methods in plain PyTorch: fp32 master weights, and Trainer's objective."""

    def __init__(self, model, clip=0.0, param_groups=None, weight_decay=0.01):
        self.model, self._clip = model, clip
        trained = [p for p in model.parameters() if p.requires_grad]
        self._masters = {p: p.detach().to(torch.float32, copy=True) for p in trained}
        groups = [
            {"lr_scale": 1.0} | group | {"params": [self._masters[p] for p in group["params"]]}
            for group in param_groups or [{"params": trained}]
        ]
        self._optimizer = torch.optim.AdamW(groups, eps=EPS, weight_decay=weight_decay)

    def _result(self, batch, **extra):
        if isinstance(batch, tuple):
            *body, head = self.model
            return head(nn.Sequential(*body)(batch[0]), batch[1])
        output = self.model(**batch, **extra, use_cache=False)
        return output.logits if output.loss is None else output.loss

    def _take_edits(self):
        for parameter, master in self._masters.items():
            master.copy_(master.where(master.to(parameter.dtype) == parameter, parameter.detach()))

    def step(self, batches, lr):
        self._take_edits()
        self.model.zero_grad()
        total = 0
        for own in batches:
            if isinstance(own, tuple):
                loss = self._result(own) / len(batches)
            else:
                count = sum((other["labels"][:, 1:] != -100).sum() for other in batches)
                loss = self._result(own, num_items_in_batch=max(1, count))
            loss.backward()
            total += loss.detach()
        for parameter, master in self._masters.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()
        if self._clip:
            nn.utils.clip_grad_norm_(self._masters.values(), self._clip)
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        self._optimizer.step()
        self.model.zero_grad()
        for parameter, master in self._masters.items():
            parameter.data.copy_(master)
        return total

    @torch.no_grad()
    def evaluate(self, batches):
        self.model.eval()
        results = list(map(self._result, batches))
        self.model.train()
        return results

    def updated(self):
        """The names of the parameters that have had a gradient."""
        state = self._optimizer.state
        return {name for name, p in self.model.named_parameters() if self._masters.get(p) in state}

    def state(self):
        self._take_edits()
        masters = list(self._masters.values())
        return copy.deepcopy([self.model.state_dict(), masters, self._optimizer.state_dict()])

    def restore(self, state):
        weights, masters, optimizer = copy.deepcopy(state)
        self.model.load_state_dict(weights)
        for own, saved in zip(self._masters.values(), masters, strict=True):
            own.copy_(saved)
        self._optimizer.load_state_dict(optimizer)

    def close(self):
        pass


def train_unusual(family, with_mobius):
    """Returns the losses, the state after closing, and why that was unreadable before."""
    model, refusal = build(family, is_unusual=True), ""
    engine = streaming(model, example(family)) if with_mobius else Plain(model)
    losses = []
    for step in range(4):
        for module in model.modules():
            if isinstance(module, Optional):
                module.is_on = step % 2
        if family == "list":
            model[12].detaches = step == 2
        batches = [batch(family, n, labelled=4 * n, has_image=n == step) for n in range(1, 5)]
        losses.append(engine.step(batches, 0.01).item())
    try:
        model.state_dict()
    except RuntimeError as error:
        refusal = str(error)
    engine.close()
    return losses, {name: value.numpy() for name, value in model.state_dict().items()}, refusal
