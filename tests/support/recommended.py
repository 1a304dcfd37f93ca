"""Follows the lines that `recommend` prints, in a loop of one's own."""

from functools import partial

import deepspeed
import transformers

from shardbench.trainer import Trainer
from support import own_trainer, plain


def train(lines, folder, run):
    """The losses on the run's samples."""
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # slow to build
    model, settings = (
        transformers.AutoModelForCausalLM.from_pretrained(folder).train(),
        run.settings,
    )
    samples, losses = plain.samples(run, run.corpus), []

    def micro_batch(start, size):
        inputs, targets = plain.tensors(samples.take(start, size)).values()
        return {"input_ids": inputs, "labels": targets, "shift_labels": targets}

    names = {"model": model, "blocks": model.model.layers, "example": micro_batch(0, 1)}
    exec(lines, names)
    assert model.is_gradient_checkpointing == settings.recompute
    shares, share = names.get("share", (1, 0))
    size = settings.global_batch // shares
    for step in range(settings.steps):
        start = step * settings.global_batch + share * size
        if "engine" in names:
            loss = names["engine"](**micro_batch(start, size)).loss
            names["engine"].backward(loss)
            names["engine"].step()
        else:
            if names["model"] is model:
                loss = model(**micro_batch(start, size)).loss
                loss.backward()
            else:
                own = [micro_batch(start + sample, 1) for sample in range(size)]
                loss = names["model"].forward_backward(own)
            names["optimizer"].step()
            names["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def train_under_trainer(line):
    """What the engine has in force, with the printed arguments and others of the user's own."""
    own = {"learning_rate": 3e-5, "weight_decay": 0.1, "max_grad_norm": 0.3, "max_steps": 1}
    own |= own_trainer.on_cpus(with_deepspeed=True) | {"lr_scheduler_type": "constant"}
    model = own_trainer.model()
    arguments = eval(line, {"TrainingArguments": partial(transformers.TrainingArguments, **own)})
    trainer = Trainer(model=model, args=arguments, train_dataset=own_trainer.rows(8))
    trainer.train()
    engine = trainer.deepspeed
    sizes = engine.train_micro_batch_size_per_gpu(), engine.zero_optimization_stage()
    return engine.get_lr()[0], engine.gradient_clipping(), *sizes
