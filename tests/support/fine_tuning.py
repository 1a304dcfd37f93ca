"""One fine-tuning of a transformers model, in plain PyTorch and under Mobius."""

from contextlib import closing

import peft
import torch
import transformers

from shardbench.mobius import Mobius
from support import families

STEPS, LR, CLIP = 4, 2e-3, 0.5
EPS = 1e-4  # a smaller one turns the rounding of a gradient near 0 into a whole step
TIGHT = 420_000


def model_of(family, lora=False, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 2 if family == "gemma3_text" else 4}
    narrow = {"n_inner": 48, "n_positions": 32} if family == "gpt2" else {}
    config = families.config(family, **layers | narrow | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if not lora:
        return model
    targets = ["c_attn", "c_fc"] if family == "gpt2" else ["q_proj", "o_proj"]
    config = peft.LoraConfig(
        r=4, target_modules=targets, task_type="CAUSAL_LM", fan_in_fan_out=family == "gpt2"
    )
    return peft.get_peft_model(model, config)


def batches(step):
    """Of changing length, and padded on the right or on the left."""
    generator, found = torch.Generator().manual_seed(step), []
    for length in (14 - step, 9 + step):
        tokens = torch.randint(3, 200, (2, length), generator=generator)
        mask = torch.ones_like(tokens)
        mask[0, slice(-3, None) if length % 2 else slice(2)] = 0
        # The first token after padding on the left has nothing to be predicted from.
        is_counted = (mask * mask.roll(1, 1)).bool()
        labels = tokens.where(is_counted, -100)
        found.append({"input_ids": tokens, "attention_mask": mask, "labels": labels})
    return found


def groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    matrices = [p for p in trained if p.dim() > 1 and len(p) > 4]
    others = [p for p in trained if p.dim() == 1 or len(p) <= 4]
    return [
        {"params": matrices, "weight_decay": 2.0},
        {"params": others, "weight_decay": 0.0, "lr_scale": 3.0},
    ]


def trainers_loss(model, step):
    """The mean over all labelled tokens of the step's micro-batches."""
    count = sum((batch["labels"][:, 1:] != -100).sum() for batch in step)
    return sum(model(**batch, num_items_in_batch=count).loss for batch in step)


def plain(model):
    with_lr = [group | {"lr": LR * group.get("lr_scale", 1)} for group in groups(model)]
    optimizer, losses = torch.optim.AdamW(with_lr, eps=EPS), []
    for step in range(STEPS):
        loss = trainers_loss(model, batches(step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def engine_of(model, **options):
    options = {"memory_limit": TIGHT, "clip": CLIP, "eps": EPS} | options
    return Mobius(model, batches(0), param_groups=groups(model), **options)


def train(family, lora, save_at=None, **options):
    """Goes on from a save if there is one. Returns the losses and the plan."""
    losses = []
    with closing(engine_of(model_of(family, lora), **options)) as engine:
        for step in range((engine.load("saves") or {"step": 0})["step"], STEPS):
            losses.append(engine.step(batches(step), LR).item())
            if step + 1 == save_at:
                engine.save("saves", step + 1)
                engine.save_pretrained("trained")
        engine.save_pretrained("trained")
    return losses, engine._trainer.layout.plan


def loaded(family, lora, folder="trained"):
    if lora:
        return peft.PeftModel.from_pretrained(model_of(family), folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def check(family, lora, losses, folder="trained", tolerance=1e-5):
    model = model_of(family, lora)
    torch.testing.assert_close(losses, plain(model), atol=tolerance, rtol=0)
    tokens = batches(9)[1]["input_ids"]
    ours = loaded(family, lora, folder)(tokens).logits
    torch.testing.assert_close(ours, model(tokens).logits, atol=tolerance, rtol=0)
    assert (ours - model_of(family)(tokens).logits).abs().max() > 1e-3


def refusal_of_own_batches():
    with closing(engine_of(model_of("llama"))) as engine:
        try:
            engine.step(batches(torch.distributed.get_rank()), LR)
        except ValueError as error:
            return str(error)
    return ""
