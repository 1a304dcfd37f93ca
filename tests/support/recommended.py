"""Follows the lines that `recommend` prints, in a loop of one's own."""

import deepspeed
import transformers

from support import plain


def train(lines, folder, run):
    """The losses on the run's samples."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # slow to build
    model, settings = (
        transformers.AutoModelForCausalLM.from_pretrained(folder).train(),
        run.settings,
    )
    names = {"model": model, "blocks": model.model.layers}
    exec(lines, names)
    assert model.is_gradient_checkpointing == settings.recompute
    samples, losses = plain.samples(run, run.corpus), []
    for step in range(settings.steps):
        batch = samples.take(step * settings.global_batch, settings.global_batch)
        inputs, targets = plain.tensors(batch).values()
        loss = names.get("engine", model)(inputs, labels=targets, shift_labels=targets).loss
        if "engine" in names:
            names["engine"].backward(loss)
            names["engine"].step()
        else:
            loss.backward()
            names["optimizer"].step()
            names["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses
